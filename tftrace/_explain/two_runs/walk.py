"""Walks two runs in causal order, to the first stage that explains why they part."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import data, forward, loss, optimizer, variables, wording
from tftrace._explain.two_runs.pair import Pair

# Rounding grows from step to step. Only a jump by more than this needs a cause of its own.
_JUMP = 30
# Where rounding flips a ReLU for one row, a gradient moves by up to about this much while the loss stays.
_KINK = 0.1
_MOST_STEPS_SEARCHED = 300


class Walk:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        gaps = pair.weight_gaps
        self.parted = next((index for index, gap in gaps.items() if pair.differ(gap)), None)
        # Whatever differs before this step has cancelled.
        self.settled = max((index for index in gaps if self.parted is None or index < self.parted), default=0)
        if self.parted is not None and self.settled == 1 and 0 in pair.indices and not pair.common_factor(0):
            # Adam's first update keeps only the signs of the gradients.
            self.settled = 0 if pair.norm_pairs(0) else 1
        self._factor = 1.0
        self._noise = 0.0
        self._searched = 0
        self._since = self.settled

    def first_cause(self) -> Optional[Finding]:
        pair = self._pair
        for index in pair.indices:
            if index < self.settled:
                self._factor = pair.common_factor(index) or self._factor if index == self.settled - 1 else 1.0
                continue
            cause = self._at_step(index) or self._after_step(index)
            if cause is not None:
                return cause
        return None

    def _gap(self, index: int) -> Optional[float]:
        """How far the gradients are apart, beyond a factor that the optimizer undoes."""
        pair = self._pair
        gap = max(pair.gradient_gaps(index, self._factor).values(), default=None)
        factor = pair.common_factor(index) if gap and gap > pair.tolerance else None
        if factor and not pair.close(factor, 1.0, 100) and self._is_undone(index, factor):
            self._factor = factor
            return 0.0
        return gap

    def _is_undone(self, index: int, factor: float) -> bool:
        steps = self._pair.steps(index)
        if any(update.optimizer.scales_loss for step in steps for update in step.updates):
            return self._pair.close(factor, 2.0 ** round(math.log2(factor)), 10)
        return self._pair.close(factor * (optimizer.rate_ratio(self._pair, index) or 0.0), 1.0, 10)

    def _at_step(self, index: int) -> Optional[Finding]:
        pair, gap = self._pair, self._gap(index)
        if gap is None:
            return self._without_gradients(index) if self.parted is not None else None
        is_jump = gap > max(pair.tolerance, _JUMP * self._noise)
        cause = None
        if is_jump or (gap > pair.tolerance and self._searched < _MOST_STEPS_SEARCHED):
            self._searched += 1
            cause = self._inputs(index) or self._updates_before(index, by_hand_too=False)
        if cause is None and is_jump:
            cause = self._computation(index, gap)
        self._noise = max(self._noise, gap)
        return cause

    def _inputs(self, index: int) -> Optional[Finding]:
        pair = self._pair
        cause = data.batch(pair, index) or forward.training_flag(pair, index)
        # Freezing a batch normalization also switches its mode.
        frozen = variables.trained_variables(pair, index) if cause and cause.kind == "training-flag" else None
        return frozen or cause

    def _without_gradients(self, index: int) -> Optional[Finding]:
        """The step came in pieces, or no values left its graph."""
        pair = self._pair
        self._searched += 1
        if self._searched > _MOST_STEPS_SEARCHED:
            return None
        cause = self._inputs(index) or loss.broadcast(pair, index)
        cause = cause or loss.reduction(pair, index, loss.loss_factor(pair, index))
        return cause or loss.regularization(pair, index, by_numbers=False)

    def _updates_before(self, index: int, by_hand_too: bool) -> Optional[Finding]:
        pair = self._pair
        for earlier in (at for at in range(self._since, index) if all(at in run.steps for run in pair.runs)):
            cause = variables.trained_variables(pair, earlier) or optimizer.settings(pair, earlier, False)
            cause = cause or optimizer.state(pair, earlier) or optimizer.learning_rate(pair, earlier)
            if cause is not None:
                return cause
        if (
            self._since < index
            and index - 1 in pair.candidate.steps.keys() & pair.reference.steps.keys()
            and by_hand_too
        ):
            return optimizer.settings(pair, index - 1, True)
        self._since = max(self._since, index - 1)
        return None

    def _computation(self, index: int, gap: float) -> Optional[Finding]:
        pair = self._pair
        same_outputs = pair.same_predictions(index)
        same_loss = pair.close(pair.candidate.steps[index].loss, pair.reference.steps[index].loss)
        if same_loss and gap < _KINK and index > 0 and self._ever_rounded(index):
            return None
        if not same_outputs and index != self.settled:
            # The weights were not sampled here, so an update may be what differs.
            cause = self._updates_before(index, by_hand_too=True) or self._later_batch(index)
            if cause is not None:
                return cause
        cause = None if same_outputs else forward.training_flag(pair, index, ("unknown",))
        factor = loss.loss_factor(pair, index)
        cause = cause or loss.broadcast(pair, index)
        if cause is None and factor and not pair.close(factor, self._factor, 10):
            cause = loss.reduction(pair, index, factor)
        cause = cause or loss.regularization(pair, index, self._factor) or forward.random_draws(pair, index)
        if cause is None and same_outputs is False:
            cause = data.swapped_inputs(pair, index)
            cause = cause or (self._unsampled_update(index) if index != self.settled else None)
            cause = cause or forward.different_model(pair, index)
        cause = cause or loss.partial_reduction(pair, index)
        return cause or loss.definition(pair, index) or _unexplained(pair, index, "gradients")

    def _ever_rounded(self, index: int) -> bool:
        earlier = [at for at in self._pair.indices if at < index][-8:]
        return any(any(self._pair.gradient_gaps(at).values()) for at in earlier)

    def _later_batch(self, index: int) -> Optional[Finding]:
        """Late batches are only sampled. They do not depend on the weights, so the next sample serves."""
        pair = self._pair
        kept = next((at for at in pair.indices if at >= index and all(step.batches for step in pair.steps(at))), None)
        cause = None if kept is None or kept == index else data.batch(pair, kept)
        if cause is None:
            return None
        message = f"The gradients part at step {index}, whose batch was not kept. {cause.message}"
        return dataclasses.replace(cause, step=index, message=message)

    def _unsampled_update(self, index: int) -> Optional[Finding]:
        pair = self._pair
        if self.parted is None or not all(index - 1 in run.steps for run in pair.runs):
            return None
        return optimizer.different_update(pair, index - 1, pair.weight_gaps[self.parted])

    def _after_step(self, index: int) -> Optional[Finding]:
        pair = self._pair
        gap = pair.weight_gaps.get(index + 1)
        if gap is None or not pair.differ(gap):
            return None
        is_first = index + 1 == self.parted
        cause = self._updates_before(index + 1, by_hand_too=is_first and pair.differ(gap, 3))
        cause = cause or (variables.rebuilt_weights(pair, index + 1) if is_first else None)
        if cause is not None or not is_first or self._noise > pair.tolerance:
            return cause
        before = pair.weight_gaps.get(self.settled)
        if not pair.differ(gap, 10) or (before is not None and gap.overall < _JUMP * before.overall):
            return None
        if not pair.norm_pairs(index):
            return _unexplained(pair, self.settled if self.settled in pair.indices else index, "weights")
        return optimizer.different_update(pair, index, gap)


def other_causes(pair: Pair, index: int) -> Iterator[Optional[Finding]]:
    """Differences that can be seen without equal weights: in settings, flags, shapes and batches."""
    first = pair.indices[0]
    yield variables.trained_variables(pair, first)
    yield optimizer.settings(pair, first, False)
    early = pair.indices[:_MOST_STEPS_SEARCHED]
    yield next(filter(None, (optimizer.state(pair, at) or optimizer.learning_rate(pair, at) for at in early)), None)
    yield data.batch(pair, index)
    yield forward.training_flag(pair, index)
    yield loss.broadcast(pair, index)
    yield loss.unreduced(pair, index)
    yield loss.regularization(pair, index, by_numbers=False)


def _unexplained(pair: Pair, index: int, what: str) -> Finding:
    message = f"The {what} differ from step {index}, and no difference in the start, the optimizer, the batch, the"
    message += " flags or the loss explains it."
    lines = wording.alternate(*(wording.loss_lines(run, step) for run, step, _, _ in pair.sides(index)))
    fix = "Record both runs again with keep_gradients for that step and watch=[model], and compare the values."
    return wording.finding("unexplained", what, message, fix, lines, index, wording.step_numbers(pair, index))
