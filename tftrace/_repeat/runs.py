"""Starts each run of the script, waits for it, and leaves no process behind."""

import contextlib
import os
import pickle
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Callable, NamedTuple, Optional

from tftrace._log.chance import Inlet
from tftrace._log.disk import reader
from tftrace._log.events import Event
from tftrace._repeat.pins import LOG_FILE, PLAN_FILE, USES_FILE, InletUse, InletUses, Plan
from tftrace._repeat.python_pins import HASH_SEED
from tftrace._state.places import PACKAGE_DIR

_HASH_VARIABLE = "PYTHONHASHSEED"
_LONGEST_ERROR = 8000
# `-c` puts the working folder first on the path, where a file of the user's could hide a module.
_PROGRAM = (
    f"import sys; sys.path = [folder or {str(Path(PACKAGE_DIR).parent)!r} for folder in sys.path]; "
    "from tftrace._repeat import child; child.main()"
)


class ScriptFailed(Exception):
    """A run gave no log. `printed` is the end of its output, unless that was shown already."""

    def __init__(self, reason: str, printed: str = "") -> None:
        super().__init__(reason)
        self.printed = printed


class BudgetSpent(Exception):
    """A run was ended, or never begun, because the time was up."""


class ScriptRun(NamedTuple):
    """Holds what one run of the script gave."""

    events: list[Event]
    uses: dict[Inlet, InletUse]
    # The step before which it was ended. None if it ended by itself.
    cut_at: Optional[int]


class Script:
    """Runs the user's script, within the time budget of one command."""

    def __init__(self, argv: list[str], is_module: bool, seconds: float, tell: Callable[[str], None]) -> None:
        self._argv, self._is_module, self._tell = argv, is_module, tell
        self.name, self.seconds = argv[0], seconds
        self._deadline = time.time() + seconds
        self._has_own_hash_seed = os.environ.get(_HASH_VARIABLE, "") not in ("", "random")
        self.runs = 0

    def run(
        self,
        purpose: str,
        answers: Mapping[Inlet, list[object]],
        serial: frozenset[Inlet] = frozenset(),
        last_step: Optional[int] = None,
        share_of_time: float = 1.0,
    ) -> ScriptRun:
        """Runs the script once with these pins. Raises ScriptFailed and BudgetSpent."""
        if time.time() >= self._deadline:
            raise BudgetSpent
        self.runs += 1
        self._tell(f"run {self.runs}: {purpose}")
        last_time = time.time() + share_of_time * self.seconds
        shuffles_sets = not self._has_own_hash_seed
        plan = Plan(self._argv, self._is_module, dict(answers), serial, shuffles_sets, last_step, last_time)
        hash_seeds = answers.get(HASH_SEED) or [secrets.randbelow(2**32)]
        with tempfile.TemporaryDirectory(prefix="tftrace-") as name:
            folder = Path(name)
            (folder / PLAN_FILE).write_bytes(pickle.dumps(plan))
            uses = self._execute(folder, {_HASH_VARIABLE: str(hash_seeds[0])} if shuffles_sets else {})
            events = reader.read(folder / LOG_FILE)
        if shuffles_sets:
            noted = uses.by_inlet.get(HASH_SEED, InletUse(0))
            uses.by_inlet[HASH_SEED] = InletUse(0, hash_seeds, noted.lines)
        return ScriptRun(events, uses.by_inlet, uses.cut_at)

    def _execute(self, folder: Path, variables: dict[str, str]) -> InletUses:
        """Starts the process and waits for it. Only the first run's output is shown, and on standard error."""
        output = folder / "output"
        with output.open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(folder)],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__ if self.runs == 1 else file,
                stderr=subprocess.STDOUT,
                env={**os.environ, **variables},
                start_new_session=True,
            )
        try:
            status = process.wait(min(self._deadline - time.time(), 2**31))
        except subprocess.TimeoutExpired:
            raise BudgetSpent from None
        finally:
            _end_with_its_children(process)
        if status or not (folder / USES_FILE).exists():
            how = f"was killed by signal {-status}" if status < 0 else f"ended with exit status {status}"
            printed = output.read_bytes()[-_LONGEST_ERROR:].decode(errors="replace")
            raise ScriptFailed(f"{self.name} {how} in run {self.runs}, and left no log", printed)
        uses: InletUses = pickle.loads((folder / USES_FILE).read_bytes())
        if uses.obstacle:
            raise ScriptFailed(f"nothing was recorded: {uses.obstacle}")
        return uses


def _end_with_its_children(process: "subprocess.Popen[bytes]") -> None:
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
