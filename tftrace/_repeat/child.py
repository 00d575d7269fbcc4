"""Runs the script once, in a process that the command has started for it."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Optional

from tftrace._deferred import DeferredRecording
from tftrace._program import Program, wait_for_threads
from tftrace._record import steps_recorded
from tftrace._repeat import python_pins
from tftrace._repeat.pins import LOG_FILE, PLAN_FILE, USES_FILE, InletUses, Pins, Plan

_SECONDS_BETWEEN_LOOKS = 0.5


def main() -> None:
    folder = Path(sys.argv[1])
    threading.Thread(target=_end_with_the_command, args=(os.getppid(),), daemon=True).start()
    _PinnedRun(folder, pickle.loads((folder / PLAN_FILE).read_bytes())).run()


def _end_with_the_command(parent: int) -> None:
    """Kills this process group once the command is gone. A command that is killed outright cannot do that itself."""
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os.killpg(0, signal.SIGKILL)


class _PinnedRun:
    """Records the script with the plan's pins, and leaves the log and the uses in the folder."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self._folder, self._plan, self._process = folder, plan, os.getpid()
        self._pins = Pins(plan)
        self._recording = DeferredRecording(on_begin=self._pin_tensorflow)

    def run(self) -> None:
        python_pins.install(self._pins, self._plan.shuffles_sets)
        self._recording.start()
        ending = Program(self._plan.argv, is_module=self._plan.is_module).run()
        if isinstance(ending, SystemExit) and ending.code not in (None, 0):
            raise ending
        if ending is not None and not isinstance(ending, SystemExit):
            sys.excepthook(type(ending), ending, ending.__traceback__)
            sys.exit(1)
        # A forked child that runs to the end of the script also arrives here.
        if os.getpid() == self._process:
            wait_for_threads()
            self._hand_in(cut_at=None)

    def _pin_tensorflow(self) -> None:
        from tftrace._repeat import tensorflow_pins

        tensorflow_pins.install(self._pins, self._end_if_due)

    def _end_if_due(self) -> None:
        """Ends the run at the plan's last step or time.

        It exits at once, as a pre-empted job does, so that no handler of the script saves a half-trained model.
        """
        step, plan = steps_recorded(), self._plan
        is_due = (plan.last_step is not None and step >= plan.last_step) or time.time() > plan.last_time
        if is_due and step and os.getpid() == self._process:
            self._hand_in(cut_at=step)
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(0)

    def _hand_in(self, cut_at: Optional[int]) -> None:
        uses, recording = dict(self._pins.uses), self._recording
        recording.stop()
        obstacle = ""
        if recording.log is None or recording.error:
            obstacle = str(recording.error or "the program never imported TensorFlow")
        else:
            recording.log.save(self._folder / LOG_FILE)
        (self._folder / USES_FILE).write_bytes(pickle.dumps(InletUses(uses, cut_at, obstacle)))
