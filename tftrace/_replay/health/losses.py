"""Tests the places in a loss that may be a mistake, on the values of a kept step."""

import math
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._compat.aliases import TensorKey
from tftrace._graphs import loss_forms
from tftrace._graphs.dataflow import Node
from tftrace._log import causes
from tftrace._log.evidence import Observation
from tftrace._replay.arrays import EPSILON, widened
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.health.kept_steps import KeptSteps, TrainingStep
from tftrace._replay.same_step.marks import Mark, mark_of
from tftrace._replay.same_step.step_run import Setup, StepOp

# How far from 0 and 1 rounding, or a clip's own margin, may put a probability.
_MARGIN = 0.02


def mistakes(reporter: Reporter, steps: KeptSteps) -> None:
    """Reports the mistakes in the form of a loss.

    Predictions may start out equal, or inside their range, so the last step is tried too.
    """
    for index in dict.fromkeys((steps.indices[0], steps.indices[-1])):
        step, found_before = steps.open(index), reporter.causes_found
        _paired_rows(reporter, step)
        for op in (op for op in step.ops if step.run.lineage(op.outputs[0]).is_learned):
            if _squashed_logits(reporter, step, op) or _clipped_values(reporter, step, op):
                break
        if reporter.causes_found > found_before:
            return


def _paired_rows(reporter: Reporter, step: TrainingStep) -> None:
    """Reports a loss that pairs every prediction with every label.

    Each prediction meets each label alike if the loss stays the same when the predictions change places.
    """
    trained = _with_gradients(step)
    pairings = [op for op in step.ops if loss_forms.short_operand(op) is not None and not trained.isdisjoint(op.inputs)]
    if not pairings or any(_is_meant(step, op, trained) for op in pairings):
        return
    operands = list(dict.fromkeys(key for op in pairings for key in op.inputs))
    predictions = [key for key in operands if key in trained]
    labels = [key for key in operands if key not in trained]
    # Equal values give the same loss in any order, whatever the loss does with them.
    if any(all(_is_uniform(step.run.marks[key]) for key in keys) for keys in (predictions, labels)):
        return
    values = step.fetch(*predictions)
    pins = {step.run.ports[key]: tf.constant(np.roll(array, 1, axis=0)) for key, array in zip(predictions, values)}
    loss = step.loss_in(step.step.run(Setup(pins=pins)))
    coarsest = max(EPSILON.get(array.dtype.name, 0.0) for array in values)
    if math.isclose(loss, step.loss, rel_tol=max(1e-4, 8 * coarsest), abs_tol=1e-6):
        op = pairings[0]
        shapes = sorted(zip(op.inputs, op.input_shapes), key=lambda pair: pair[0] in trained)
        cause = causes.PairedRows(op.type, shapes[0][1], shapes[1][1], op.output_shapes[0], step.loss)
        reporter.report(cause, Observation(), op.location, step=step.number)


def _is_uniform(mark: Mark) -> bool:
    return mark.matches(mark_of(np.full(mark.shape, mark.first_values[0])))


def _with_gradients(step: TrainingStep) -> set[TensorKey]:
    """Returns the tensors through which a gradient can reach the training's variables."""
    passing = {op for op in step.ops if op.type != "StopGradient"}
    reads = [key for op in step.ops if not step.training.names.keys().isdisjoint(op.variables) for key in op.outputs]
    reached = set(reads)
    for op in step.run.flow.descendants(reads, passing.__contains__):
        reached.update(op.outputs)
    return reached


def _is_meant(step: TrainingStep, op: StepOp, trained: set[TensorKey]) -> bool:
    """Says whether a pairing of rows is meant.

    A loss over pairs sets predictions against each other, makes room for the pairs, or picks among them.
    """
    flow, behind_loss = step.run.flow, set(step.ops)
    if trained.issuperset(op.inputs):
        return True
    long = next(key for key in op.inputs if key != loss_forms.short_operand(op))
    for each in loss_forms.reforming_ops(flow, long):
        adds_an_axis = len(each.input_shapes[0] or ()) < len(each.output_shapes[0] or ())
        if adds_an_axis and each.input_shapes[0] and _function_of(each) == _function_of(op):
            return True
    size = math.prod(step.run.marks[op.outputs[0]].shape)
    later = flow.descendants(op.outputs, behind_loss.__contains__)
    reductions = [each for each in later if _size_of(step, each.inputs[0]) >= size > _size_of(step, each.outputs[0])]
    return any(each.type not in ("Mean", "Sum") for each in reductions)


def _function_of(op: Node) -> Optional[tuple[str, str]]:
    line = op.location
    return (line.file, line.function) if line else None


def _size_of(step: TrainingStep, key: TensorKey) -> int:
    return step.run.marks[key].size if key in step.run.marks else 0


def _squashed_logits(reporter: Reporter, step: TrainingStep, op: StepOp) -> bool:
    squashing = loss_forms.squashing_before(step.run.flow, op)
    if squashing is None or not step.run.lineage(squashing.outputs[0]).is_learned:
        return False
    (given,) = map(widened, step.fetch(squashing.outputs[0]))
    cause = causes.SquashedLogits(squashing.type, float(given.min()), float(given.max()))
    reporter.report(cause, Observation(), op.location, related=[squashing.location], step=step.number)
    return True


def _clipped_values(reporter: Reporter, step: TrainingStep, op: StepOp) -> bool:
    flow = step.run.flow
    clip = loss_forms.clip_before(flow, op)
    if clip is None:
        return False
    first, last = clip
    bounds = [step.run.marks[each.inputs[1]] for each in clip]
    low, high = sorted(float(bound.first_values[0]) for bound in bounds)
    if any(bound.size > 1 for bound in bounds) or abs(low) > _MARGIN or abs(high - 1) > _MARGIN:
        return False
    (taken,) = map(widened, step.fetch(first.inputs[0]))
    outside = int(((taken < -_MARGIN) | (taken > 1 + _MARGIN)).sum())
    if not outside:
        return False
    maker = loss_forms.maker_of(flow, loss_forms.unnormalized(flow, first.inputs[0]))
    cause = causes.ClippedValues(outside, taken.size, float(taken.min()), float(taken.max()))
    reporter.report(cause, Observation(), last.location, related=[maker.location] if maker else [], step=step.number)
    return True
