"""Finds the causes that two logs of training show by themselves, with no replay.

`CHECKS` lists the checks in the order in which their causes take effect. To add one, write a function from a
`SearchPoint` to a finding or None, and put its row in that order.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Callable, NamedTuple, Optional

from tftrace._explain.finding import NOTE, TWO_RUN_KINDS, Finding, Fix
from tftrace._explain.two_runs.logs.pair import RunPair
from tftrace._explain.two_runs.training import batches, forward, labels, loss, loss_scaling, updates, variables
from tftrace._explain.two_runs.training.search import Parting, SearchPoint, StepSearch, When
from tftrace._explain.two_runs.training.updates import family_of
from tftrace._log.kinds import Kind

# The logs only suggest these, and a replay knows better.
IN_THE_STEP = (
    Kind.TRAINING_FLAG,
    Kind.MASK,
    Kind.LAYER_CONFIG,
    Kind.LOSS_BROADCAST,
    Kind.LOSS_REDUCTION,
    Kind.REGULARIZATION,
    Kind.LOSS_DEFINITION,
    Kind.UNEXPLAINED,
)
# Weights that stay within this share of their movement still count as the same training.
NEGLIGIBLE = 0.02
_ANY_STEP = When.GRADIENTS_DIFFER | When.NO_GRADIENTS


class TrainingCheck(NamedTuple):
    """Pairs a check with the occasions on which it is asked."""

    find: Callable[[SearchPoint], Optional[Finding]]
    when: When


CHECKS = (
    # Before the first step. Other layers shift the seeds of those that follow, so the variables come first.
    TrainingCheck(variables.unmatched_variables, When.START),
    TrainingCheck(variables.other_start, When.START),
    TrainingCheck(variables.left_out_from_the_start, When.SECOND_CAUSE),
    TrainingCheck(updates.settings_from_the_start, When.SECOND_CAUSE),
    TrainingCheck(updates.early_state_or_rate, When.SECOND_CAUSE),
    # What goes into the step.
    TrainingCheck(batches.other_batch, _ANY_STEP | When.SECOND_CAUSE),
    TrainingCheck(labels.behind_another_order, When.SECOND_CAUSE),
    TrainingCheck(forward.frozen_layer, _ANY_STEP),
    TrainingCheck(forward.flag_of_a_keras_layer, _ANY_STEP | When.SECOND_CAUSE),
    TrainingCheck(loss_scaling.unbalanced, When.GRADIENTS_JUMP | When.WEIGHTS_DIFFER | When.NO_GRADIENTS),
    TrainingCheck(loss_scaling.overflow, When.GRADIENTS_JUMP),
    # The updates that led to this step's weights.
    TrainingCheck(updates.earlier_updates, When.GRADIENTS_DIFFER | When.WEIGHTS_DIFFER),
    TrainingCheck(updates.clipping_or_decay, When.GRADIENTS_JUMP | When.WEIGHTS_DIFFER),
    TrainingCheck(variables.lost_in_rebuilding, When.WEIGHTS_DIFFER),
    TrainingCheck(batches.next_kept_batch, When.GRADIENTS_JUMP),
    TrainingCheck(updates.assigned_state, When.GRADIENTS_JUMP | When.WEIGHTS_JUMP),
    # Faults of the loss that leave a mark of their own, which is surer than any difference in the outputs.
    TrainingCheck(loss.mixed_rows, When.GRADIENTS_JUMP | When.NO_GRADIENTS | When.SECOND_CAUSE),
    TrainingCheck(loss.unread_mask, When.GRADIENTS_JUMP),
    TrainingCheck(loss.scaled_loss, When.GRADIENTS_JUMP | When.NO_GRADIENTS),
    TrainingCheck(loss.missing_penalty, When.GRADIENTS_JUMP | When.NO_GRADIENTS | When.SECOND_CAUSE),
    # The forward pass.
    TrainingCheck(forward.other_mask, When.GRADIENTS_JUMP),
    TrainingCheck(forward.other_draws, When.GRADIENTS_JUMP),
    TrainingCheck(batches.swapped_inputs, When.GRADIENTS_JUMP),
    TrainingCheck(forward.other_layer, When.GRADIENTS_JUMP),
    # The rest of the loss.
    TrainingCheck(loss_scaling.underflow, When.GRADIENTS_JUMP),
    TrainingCheck(loss.other_loss, When.GRADIENTS_JUMP),
    TrainingCheck(updates.unexplained_gradients, When.GRADIENTS_JUMP),
    # The update itself.
    TrainingCheck(updates.other_update, When.WEIGHTS_JUMP),
    TrainingCheck(updates.unexplained_weights, When.WEIGHTS_JUMP),
    # After the last common step.
    TrainingCheck(batches.dropped_remainder, When.END),
    TrainingCheck(forward.moving_statistics, When.END),
)


def causes_in_logs(pair: RunPair, parting: Parting) -> list[Finding]:
    """Returns the first cause that the logs show, and any further ones that do not follow from it."""
    causes = itertools.chain.from_iterable(map(causes_of, StepSearch(pair, parting).points()))
    first = next(causes, None)
    if first is None:
        scaled = loss.scaled_loss(SearchPoint(When.END, pair, pair.indices[0], parting))
        return [as_cancelled(scaled)] if scaled else []
    if first.kind == Kind.VARIABLE_SET and variables.are_unrelated(pair):
        return [first]
    if first.kind == Kind.LOSS_REDUCTION and _scale_cancels(pair):
        return [as_cancelled(first)]
    by_kind = {first.kind: first}
    index = first.step if first.step is not None and first.step in pair.indices else pair.indices[-1]
    for other in causes_of(SearchPoint(When.SECOND_CAUSE, pair, index, parting)):
        if _is_a_second_cause(pair, parting, first, other):
            by_kind.setdefault(other.kind, other)
    return sorted(by_kind.values(), key=_causal_order)


def _scale_cancels(pair: RunPair) -> bool:
    """Tells whether a factor on the loss had no effect, as under any optimizer that divides by the gradients' size."""
    drift = largest_drift(pair)
    updates = [update for step in pair.steps(pair.indices[0]) for update in step.updates]
    adapts = bool(updates) and all(family_of(update) != "SGD" for update in updates)
    return adapts and drift is not None and drift < NEGLIGIBLE


def _is_a_second_cause(pair: RunPair, parting: Parting, first: Finding, other: Finding) -> bool:
    kinds = Kind(first.kind), Kind(other.kind)
    if kinds == (Kind.VARIABLE_SET, Kind.TRAINING_FLAG) and is_at_a_freeze(pair, other):
        return False
    if set(kinds) == {Kind.OPTIMIZER_CONFIG, Kind.OPTIMIZER_STATE} and first.step == other.step:
        return False
    if kinds[1] is Kind.OPTIMIZER_CONFIG and parting.last_agreement < 3:
        # A setting such as momentum takes a few steps to show.
        return True
    # A difference that the weights have outlived is harmless.
    return (other.step or 0) >= parting.last_agreement


def _causal_order(finding: Finding) -> tuple[int, int]:
    return finding.step or 0, TWO_RUN_KINDS.index(finding.kind)


def causes_of(point: SearchPoint) -> Iterator[Finding]:
    """Yields what the checks find, in the order of the table. A check runs only when the next finding is asked for."""
    for check in CHECKS:
        if point.when in check.when:
            finding = check.find(point)
            if finding is not None:
                yield finding


def is_at_a_freeze(pair: RunPair, flag: Finding) -> bool:
    """Tells whether a finding about a flag points at a line that freezes a layer.

    Freezing a batch normalization also switches its mode, which is then the same cause.
    """
    freezes = [call.frozen_at for step in pair.steps(flag.step or 0) for call in step.layers]
    return flag.location is not None and flag.location in freezes


def largest_drift(pair: RunPair) -> Optional[float]:
    """Returns how far the weights ever are apart, relative to their movement."""
    return max((weights.overall for weights in pair.weight_distances.values()), default=None)


def as_cancelled(finding: Finding) -> Finding:
    """Turns a finding into a note, for a difference that never reaches the weights."""
    message = f"{finding.message} The update undoes this, so the weights agree."
    fix = Fix("Nothing, unless the optimizer changes.")
    return dataclasses.replace(finding, severity=NOTE, message=message, fix=fix)
