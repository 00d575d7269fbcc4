"""The stages in causal order. For each symptom, the first row that is asked on that occasion and answers is the cause.

To add a stage, write a function from a `Symptom` to a finding or None, and put its row where its cause takes effect.
"""

from collections.abc import Iterator
from typing import Callable, NamedTuple, Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs.stages import (
    batch,
    between_steps,
    forward,
    initial_weights,
    inputs,
    labels,
    loss,
    loss_scaling,
    optimizer,
    reduction,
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
    Stage(labels.behind_another_order, When.SECOND_CAUSE),
    Stage(forward.frozen_layer, _ANY_STEP),
    Stage(forward.flag_of_a_keras_layer, _ANY_STEP | When.SECOND_CAUSE),
    Stage(loss_scaling.unbalanced, When.GRADIENTS_JUMP | When.WEIGHTS_DIFFER | When.NO_GRADIENTS),
    Stage(loss_scaling.overflow, When.GRADIENTS_JUMP),
    # The updates that led to this step's weights.
    Stage(optimizer.earlier_updates, When.GRADIENTS_DIFFER | When.WEIGHTS_DIFFER),
    Stage(optimizer.clipping_or_decay, When.GRADIENTS_JUMP | When.WEIGHTS_DIFFER),
    Stage(initial_weights.lost_in_rebuilding, When.WEIGHTS_DIFFER),
    Stage(batch.next_kept_batch, When.GRADIENTS_JUMP),
    Stage(between_steps.assigned_state, When.GRADIENTS_JUMP | When.WEIGHTS_JUMP),
    # Faults of the loss that leave a mark of their own, which is surer than any difference in the outputs.
    Stage(loss.mixed_rows, When.GRADIENTS_JUMP | When.NO_GRADIENTS | When.SECOND_CAUSE),
    Stage(loss.unread_mask, When.GRADIENTS_JUMP),
    Stage(reduction.scaled_loss, When.GRADIENTS_JUMP | When.NO_GRADIENTS),
    Stage(loss.missing_penalty, When.GRADIENTS_JUMP | When.NO_GRADIENTS | When.SECOND_CAUSE),
    # The forward pass.
    Stage(forward.other_mask, When.GRADIENTS_JUMP),
    Stage(forward.other_draws, When.GRADIENTS_JUMP),
    Stage(inputs.swapped_inputs, When.GRADIENTS_JUMP),
    Stage(forward.other_layer, When.GRADIENTS_JUMP),
    # The rest of the loss.
    Stage(loss_scaling.underflow, When.GRADIENTS_JUMP),
    Stage(loss.other_loss, When.GRADIENTS_JUMP),
    Stage(between_steps.unexplained_gradients, When.GRADIENTS_JUMP),
    # The update itself.
    Stage(between_steps.other_update, When.WEIGHTS_JUMP),
    Stage(between_steps.unexplained_weights, When.WEIGHTS_JUMP),
    # After the last common step.
    Stage(batch.dropped_remainder, When.END),
    Stage(forward.moving_statistics, When.END),
)


def causes_of(symptom: Symptom) -> Iterator[Finding]:
    """In the order of the table. A check runs only when the next finding is asked for."""
    for stage in STAGES:
        if symptom.when in stage.when:
            finding = stage.check(symptom)
            if finding is not None:
                yield finding
