"""Replays saved calls in a process of their own, because a graph can crash TensorFlow's native code."""

import time
from collections.abc import Iterable
from pathlib import Path

from tftrace._child import Child, ChildDied, Crashes, past_crashes
from tftrace._errors import LogError
from tftrace._log.events import Event, Occasion, SavedCall, Trace
from tftrace._log.same_step import SAME_START, StepComparison, StepPair
from tftrace._replay.same_step.session import run_saved
from tftrace._replay.saved import session
from tftrace._replay.saved.session import SavedReplay

# For a process that is starting, or is inside a kernel, when the time budget ends.
_GRACE_SECONDS = 120


def replay(log: Path, events: list[Event], seconds: float) -> SavedReplay:
    """Replays the calls that were saved beside a log.

    After a crash it begins again, and refuses the file that was running.
    """
    deadline = time.monotonic() + seconds
    latest = Event(order=max(event.order for event in events), step=max(event.step for event in events))
    needed = [*(event for event in events if isinstance(event, (Trace, SavedCall))), latest]

    def attempt(crashes: Crashes) -> SavedReplay:
        left = deadline - time.monotonic()
        return child.call(max(left, 0) + _GRACE_SECONDS, session.replay, log, needed, left, crashes)

    try:
        with Child(is_heard=True) as child:
            return past_crashes(attempt)
    except ChildDied:
        raise LogError(f"the process that replays {log} died before it had opened a saved call") from None


class SavedExperiment:
    """Runs the steps that were saved beside two logs against each other, in a child process."""

    def __init__(self, child: Child, logs: tuple[Path, Path], events: Iterable[list[Event]], seconds: float) -> None:
        self._child, self._logs, self._deadline = child, logs, time.monotonic() + seconds
        saved = [[event for event in each if isinstance(event, SavedCall) and event.file] for each in events]
        self._saved = [{each.trace: each for each in calls if each.occasion is Occasion.STEP} for calls in saved]
        self.kept = frozenset(self._saved[0]), frozenset(self._saved[1])

    def run(self, pair: StepPair) -> StepComparison:
        """Compares one pair of steps. It raises LogError for a file that is missing or damaged."""
        saved = self._saved[0][pair.ids[0]], self._saved[1][pair.ids[1]]
        left = self._deadline - time.monotonic()
        try:
            return self._child.call(max(left, 0) + _GRACE_SECONDS, run_saved, self._logs, saved, pair, left)
        except ChildDied:
            return StepComparison(obstacle="the process that ran the two steps died", remedy=SAME_START)
