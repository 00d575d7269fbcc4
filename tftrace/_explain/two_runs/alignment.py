"""Numbers the steps of a resumed run as the uninterrupted run numbers them."""

import math
from typing import Optional

from tftrace._explain.two_runs.matching import is_distinctive
from tftrace._explain.two_runs.training import Sketches, Step, TrainingRun
from tftrace._log.inference import Reported

_MOST_RESTORES = 16
_SAME_NUMBER = 1e-6


def aligned(run: TrainingRun, other: TrainingRun) -> TrainingRun:
    if not run.steps or not other.steps:
        return run
    first = _first_index(run, other)
    if first:
        run = run.renumbered(0, first)
    for _ in range(_MOST_RESTORES):
        # A job that dies between two saves takes some steps again.
        going_back = next(filter(None, (_step_back(run, other, index) for index in run.restores)), None)
        if going_back is None:
            break
        run = run.renumbered(*going_back)
    return run


def _first_index(run: TrainingRun, other: TrainingRun) -> Optional[int]:
    """The other run's step at which this one begins."""
    step = run.steps[0]
    by_count = next((index for index, each in other.steps.items() if each.count == step.count), None)
    is_restored = 0 in run.restores or _first_epoch(run) > _first_epoch(other)
    if not is_restored and not (step.count and by_count):
        return None
    by_values = _index_of_weights(run.weights.get(0, {}), other)
    if by_values is None:
        by_values = next((index for index, each in other.steps.items() if _have_the_same_numbers(step, each)), None)
    if not is_restored:
        # The restore came before the block. A model that was merely trained before it goes on for longer.
        return by_count if by_values == by_count == max(other.steps) - max(run.steps) else None
    if by_values is not None:
        return by_values
    return by_count if step.count and by_count else _index_of_epoch(_first_epoch(run), other)


def _step_back(run: TrainingRun, other: TrainingRun, index: int) -> Optional[tuple[int, int]]:
    """Only where that brings the runs' lengths closer. Otherwise the old file is the fault itself."""
    earlier = _index_of_weights(run.weights.get(index, {}), run) if index > min(run.steps) else None
    extra = max(run.steps) - max(other.steps)
    if not earlier or abs(extra - (index - earlier)) >= abs(extra):
        return None
    return index, earlier


def _index_of_weights(sample: Sketches, run: TrainingRun) -> Optional[int]:
    """The first of the run's steps before which the most of these values are found."""
    wanted = {sketch.tobytes() for sketch in sample.values() if is_distinctive(sketch)}
    found = {index: {each.tobytes() for each in run.weights[index].values()} for index in sorted(run.weights)}
    # The weights of a frozen layer fit every step.
    lasting = set.intersection(*found.values()) if len(found) > 1 else set()
    counts = {index: len(wanted & each - lasting) for index, each in found.items() if index in run.steps}
    best = max(counts, key=counts.__getitem__, default=None)
    return best if best is not None and counts[best] else None


def _have_the_same_numbers(own: Step, other: Step) -> bool:
    mine, theirs = ([step.loss, *sorted(step.norms.values())] for step in (own, other))
    if not own.loss or not other.loss or len(mine) != len(theirs):
        return False
    return all(math.isclose(a or 0.0, b or 0.0, rel_tol=_SAME_NUMBER) for a, b in zip(mine, theirs))


def _first_epoch(run: TrainingRun) -> int:
    text = run.fit_argument(run.steps[min(run.steps)], "initial_epoch") or ""
    return int(text) if text.isdecimal() else 0


def _index_of_epoch(epoch: int, run: TrainingRun) -> Optional[int]:
    ends = [event for event in run.of(Reported) if event.inference is None and event.metric is None]
    finished = epoch - _first_epoch(run)
    if not 0 < finished <= len(ends):
        return None
    index = run.steps_before(ends[finished - 1].step, ends[finished - 1].order)
    return index if index in run.steps else None
