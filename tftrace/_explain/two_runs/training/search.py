"""Goes through two runs step by step, and says where they differ enough to need a cause."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Optional

from tftrace._explain.finding import Finding, FindingText
from tftrace._explain.two_runs.logs.pair import RunPair, Side, step_numbers
from tftrace._explain.two_runs.logs.steps import LoggedStep

# Rounding grows from step to step. Only a jump by more than this needs a cause of its own.
_JUMP = 30
# Where rounding flips a ReLU for one row, a gradient moves by up to about this much while the loss stays.
_RELU_FLIP = 0.1
MOST_STEPS_SEARCHED = 300


@dataclass(frozen=True)
class Parting:
    """Says between which two samples the weights of two runs part. Each is named by the step that follows it."""

    # Whatever differed before this step has cancelled.
    last_agreement: int
    # None where the weights never differ.
    first_difference: Optional[int]


class When(enum.Flag):
    """Lists the occasions on which a check is asked for a cause."""

    # Before the first step.
    START = enum.auto()
    # The gradients differ by more than the tolerance, which grown rounding can do too.
    GRADIENTS_DIFFER = enum.auto()
    # They differ by far more than at any earlier step, so there must be a cause.
    GRADIENTS_JUMP = enum.auto()
    # The weights part later on, and this step came in pieces or gave no values.
    NO_GRADIENTS = enum.auto()
    # The weights differ before this step.
    WEIGHTS_DIFFER = enum.auto()
    # They do so at once and by much, although all gradients until then agreed.
    WEIGHTS_JUMP = enum.auto()
    # No step gave a cause. The step is the last that both runs have.
    END = enum.auto()
    # A cause was found. Weights and gradients now differ anyway, so only settings, flags, shapes and batches count.
    SECOND_CAUSE = enum.auto()


@dataclass(frozen=True)
class SearchPoint:
    """Describes one occasion to look for a cause: the step, what differs there, and what the search knows by then."""

    when: When
    pair: RunPair
    index: int
    parting: Parting
    # A factor between the gradients that the optimizer is known to undo.
    undone_factor: float = 1.0
    # The earlier steps whose updates no check has looked at yet.
    unexamined_updates: range = range(0)

    @property
    def steps(self) -> tuple[LoggedStep, LoggedStep]:
        return self.pair.steps(self.index)

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.pair.sides(self.index)

    @property
    def same_predictions(self) -> Optional[bool]:
        return self.pair.same_predictions(self.index)

    @property
    def may_follow_an_update(self) -> bool:
        """Tells whether the weights may differ by now: neither the predictions nor a sample show them equal."""
        return not self.same_predictions and self.index != self.parting.last_agreement

    def finding(self, text: FindingText, proof: Optional[str]) -> Finding:
        """Completes a text to a finding at this step, with the step's losses and gradients as its numbers."""
        return text.finding(self.index, proof, step_numbers(self.pair, self.index))


class StepSearch:
    """Makes one pass over two runs. It remembers how far rounding has grown, so make a new one for each pass."""

    def __init__(self, pair: RunPair, parting: Parting) -> None:
        self._pair = pair
        self._parting = parting
        self._undone_factor = 1.0
        # The largest distance between gradients that has passed without a cause.
        self._rounding = 0.0
        self._steps_searched = 0
        self._first_unexamined_update = parting.last_agreement

    def points(self) -> Iterator[SearchPoint]:
        """Yields the occasions to look for a cause, in the order of time.

        Asking for the next says that the last had none.
        """
        pair, start = self._pair, self._parting.last_agreement
        yield SearchPoint(When.START, pair, pair.indices[0], self._parting)
        if start - 1 in pair.indices:
            self._undone_factor = pair.common_factor(start - 1) or 1.0
        for index in pair.indices:
            if index >= start:
                yield from self._in_gradients(index)
                yield from self._in_weights(index + 1)
        yield SearchPoint(When.END, pair, pair.indices[-1], self._parting)

    def _point(self, when: When, index: int) -> SearchPoint:
        unexamined = range(self._first_unexamined_update, index)
        self._first_unexamined_update = max(self._first_unexamined_update, index - 1)
        return SearchPoint(when, self._pair, index, self._parting, self._undone_factor, unexamined)

    def _in_gradients(self, index: int) -> Iterator[SearchPoint]:
        pair, apart = self._pair, self._gradient_distance(index)
        may_search = self._steps_searched < MOST_STEPS_SEARCHED
        if apart is None:
            if may_search and self._parting.first_difference is not None:
                self._steps_searched += 1
                yield SearchPoint(When.NO_GRADIENTS, pair, index, self._parting)
            return
        is_jump = apart > max(pair.tolerance, _JUMP * self._rounding)
        if is_jump or (may_search and apart > pair.tolerance):
            self._steps_searched += 1
            yield self._point(When.GRADIENTS_DIFFER, index)
        if is_jump and not self._is_relu_flip(index, apart):
            yield self._point(When.GRADIENTS_JUMP, index)
        self._rounding = max(self._rounding, apart)

    def _gradient_distance(self, index: int) -> Optional[float]:
        """Returns how far the gradients are apart, beyond a factor that the optimizer undoes."""
        pair = self._pair
        apart = max(pair.gradient_distances(index, self._undone_factor).values(), default=None)
        if apart is None or apart <= pair.tolerance:
            return apart
        factor = pair.common_factor(index)
        if factor and not pair.close(factor, 1.0, 100) and self._is_undone(index, factor):
            self._undone_factor = factor
            return 0.0
        return apart

    def _is_undone(self, index: int, factor: float) -> bool:
        """Tells whether a loss scaler or the learning rates make up for a factor between the gradients."""
        pair = self._pair
        if any(update.optimizer.scales_loss for step in pair.steps(index) for update in step.updates):
            return pair.close(factor, 2.0 ** round(math.log2(factor)), 10)
        return pair.close(factor * (pair.rate_ratio(index) or 0.0), 1.0, 10)

    def _is_relu_flip(self, index: int, apart: float) -> bool:
        pair = self._pair
        own, other = pair.steps(index)
        if apart >= _RELU_FLIP or not pair.close(own.loss, other.loss):
            return False
        recent = [earlier for earlier in pair.indices if earlier < index][-8:]
        return any(any(pair.gradient_distances(earlier).values()) for earlier in recent)

    def _in_weights(self, index: int) -> Iterator[SearchPoint]:
        pair = self._pair
        weights = pair.weight_distances.get(index)
        if weights is None or not pair.differ(weights):
            return
        yield self._point(When.WEIGHTS_DIFFER, index)
        if index != self._parting.first_difference or self._rounding > pair.tolerance:
            return
        before = pair.weight_distances.get(self._parting.last_agreement)
        grew_slowly = before is not None and weights.overall < _JUMP * before.overall
        if pair.differ(weights, 10) and not grew_slowly:
            yield self._point(When.WEIGHTS_JUMP, index)


def parting_of(pair: RunPair) -> Parting:
    """Finds the last sample at which the weights agree, and the first at which they differ."""
    distances = pair.weight_distances
    differs = next((index for index, weights in distances.items() if pair.differ(weights)), None)
    agrees = max((index for index in distances if differs is None or index < differs), default=0)
    # Adam's first update keeps only the signs of the gradients, so equal weights after it prove little.
    only_first_agrees = differs is not None and agrees == 1 and 0 in pair.indices
    if only_first_agrees and pair.norm_pairs(0) and not pair.common_factor(0):
        agrees = 0
    return Parting(agrees, differs)
