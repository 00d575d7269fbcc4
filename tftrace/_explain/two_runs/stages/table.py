"""The stages in causal order. For each symptom, the first row that is asked on that occasion and answers is the cause.

To add a stage, write a function from a `Symptom` to a finding or None, and put its row where its cause takes effect.
"""

from collections.abc import Iterator
from typing import Callable, NamedTuple, Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs.stages import (
    batch,
    broadcast,
    definition,
    draws,
    flags,
    initial_weights,
    inputs,
    loss_scaling,
    masks,
    model,
    optimizer,
    reduction,
    regularization,
    unexplained,
    update,
    variable_set,
)
from tftrace._explain.two_runs.symptom import Symptom, When


class Stage(NamedTuple):
    """One row of the table: a check, and the occasions on which it is asked."""

    check: Callable[[Symptom], Optional[Finding]]
    when: When


_ANY_STEP = When.GRADIENTS_DIFFER | When.NO_GRADIENTS

STAGES = (
    # Before the first step. Other layers shift the seeds of those that follow, so the variables come first.
    Stage(variable_set.unmatched_variables, When.START),
    Stage(initial_weights.other_start, When.START),
    Stage(variable_set.left_out_from_the_start, When.SECOND_CAUSE),
    Stage(optimizer.settings_from_the_start, When.SECOND_CAUSE),
    Stage(optimizer.early_state_or_rate, When.SECOND_CAUSE),
    # What goes into the step.
    Stage(batch.other_batch, _ANY_STEP | When.SECOND_CAUSE),
    Stage(flags.frozen_layer, _ANY_STEP),
    Stage(flags.flag_of_a_keras_layer, _ANY_STEP | When.SECOND_CAUSE),
    Stage(loss_scaling.unbalanced, When.GRADIENTS_JUMP | When.WEIGHTS_DIFFER | When.NO_GRADIENTS),
    Stage(loss_scaling.overflow, When.GRADIENTS_JUMP),
    # The updates that led to this step's weights.
    Stage(optimizer.earlier_updates, When.GRADIENTS_DIFFER | When.WEIGHTS_DIFFER),
    Stage(optimizer.clipping_or_decay, When.GRADIENTS_JUMP | When.WEIGHTS_DIFFER),
    Stage(initial_weights.lost_in_rebuilding, When.WEIGHTS_DIFFER),
    Stage(batch.next_kept_batch, When.GRADIENTS_JUMP),
    Stage(flags.flag_of_a_custom_layer, When.GRADIENTS_JUMP),
    # Faults of the loss that leave a mark of their own, which is surer than any difference in the outputs.
    Stage(broadcast.mixed_rows, When.GRADIENTS_JUMP | When.NO_GRADIENTS | When.SECOND_CAUSE),
    Stage(masks.mask_of_the_loss, When.GRADIENTS_JUMP),
    Stage(reduction.scaled_loss, When.GRADIENTS_JUMP | When.NO_GRADIENTS),
    Stage(reduction.unreduced_loss, When.SECOND_CAUSE),
    Stage(regularization.penalty_in_the_gradients, When.GRADIENTS_JUMP),
    Stage(regularization.missing_penalty, When.NO_GRADIENTS | When.SECOND_CAUSE),
    # The forward pass.
    Stage(masks.mask_of_a_layer, When.GRADIENTS_JUMP),
    Stage(draws.other_draws, When.GRADIENTS_JUMP),
    Stage(inputs.swapped_inputs, When.GRADIENTS_JUMP),
    Stage(update.unsampled_update, When.GRADIENTS_JUMP),
    Stage(model.other_outputs, When.GRADIENTS_JUMP),
    # The rest of the loss.
    Stage(loss_scaling.underflow, When.GRADIENTS_JUMP),
    Stage(reduction.one_term_summed, When.GRADIENTS_JUMP),
    Stage(definition.other_loss, When.GRADIENTS_JUMP),
    Stage(unexplained.gradients, When.GRADIENTS_JUMP),
    # The update itself.
    Stage(update.same_gradients_other_weights, When.WEIGHTS_JUMP),
    Stage(unexplained.weights, When.WEIGHTS_JUMP),
    # After the last common step.
    Stage(batch.dropped_remainder, When.END),
    Stage(model.moving_statistics, When.END),
)


def causes_of(symptom: Symptom) -> Iterator[Finding]:
    """In the order of the table. A check runs only when the next finding is asked for."""
    for stage in STAGES:
        if symptom.when in stage.when:
            finding = stage.check(symptom)
            if finding is not None:
                yield finding
