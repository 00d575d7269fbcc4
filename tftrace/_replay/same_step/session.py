"""Runs the experiment on the steps of two live recordings, or on those saved beside two logs."""

import time
from pathlib import Path

import numpy as np

from tftrace._log.events import SavedCall
from tftrace._log.same_step import SAME_START, StepComparison, StepPair
from tftrace._replay.jobs import ProgressLine
from tftrace._replay.limits import OutOfTime, Stop
from tftrace._replay.same_step.common_state import Unpairable
from tftrace._replay.same_step.comparison import compare_steps
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._replay.saved import loading
from tftrace._replay.saved.graphs import ForbiddenOp
from tftrace._witness.recorded import Steps


class LiveExperiment:
    """Runs the steps in this process, until its time is up."""

    def __init__(self, candidate: Steps, reference: Steps, seconds: float, memory_bytes: int) -> None:
        self._steps, self._memory_bytes = (candidate, reference), memory_bytes
        self._deadline = time.monotonic() + seconds
        self._progress = ProgressLine()
        self.kept = frozenset(candidate), frozenset(reference)

    def run(self, pair: StepPair) -> StepComparison:
        sandbox = Sandbox(self._deadline - time.monotonic(), self._memory_bytes)
        try:
            self._progress.show("tftrace: running a step of each run from the same state")
            with sandbox.entered(), np.errstate(all="ignore"):
                sandbox.deadline.check()
                own, other = (steps[number]() for steps, number in zip(self._steps, pair.ids))
                return compare_steps(sandbox, pair, (own, other))
        except Unpairable as stop:
            return StepComparison(obstacle=stop.reason, remedy=stop.detail)
        except Stop as stop:
            why = f"{stop.reason}: {stop.detail}" if stop.detail else stop.reason
            return StepComparison(obstacle=f"a replay stopped because {why}", remedy=SAME_START)
        except OutOfTime:
            return StepComparison(obstacle="the time budget ran out", remedy="Give it a larger time budget.")
        finally:
            self._progress.close()


def run_saved(
    logs: tuple[Path, Path], saved: tuple[SavedCall, SavedCall], pair: StepPair, seconds: float
) -> StepComparison:
    """Compares two saved steps, in a process of tftrace's own.

    It raises LogError for a file that is missing or damaged.
    """
    try:
        own, other = (loading.load_step(*each) for each in zip(logs, saved))
    except ForbiddenOp as error:
        return StepComparison(obstacle=f"a saved step holds {error}", remedy=SAME_START)
    steps = [{number: lambda witness=witness: witness} for number, witness in zip(pair.ids, (own, other))]
    return LiveExperiment(steps[0], steps[1], seconds, loading.MEMORY_BYTES).run(pair)
