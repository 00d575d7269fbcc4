"""Finds the op at which a gradient dies: nudges a variable, and sees how far towards the loss the change gets."""

from typing import Optional

import numpy as np

from tftrace._compat import tensors
from tftrace._compat.aliases import TensorKey
from tftrace._graphs import loss_forms
from tftrace._log import causes
from tftrace._log.evidence import Observation
from tftrace._replay.arrays import widened
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.health.kept_steps import KeptSteps, TrainingStep
from tftrace._replay.same_step.step_run import StepOp, StepRun

# The first outlasts rounding in half precision. The second crosses fewer kinks and steps.
_NUDGES = (1e-2, 1e-4)
_MOST_TRIES = 4


def dead_ends(reporter: Reporter, steps: KeptSteps, variables: list[TensorKey]) -> None:
    """Reports the ops at which gradients die.

    `variables` are those whose gradient the log shows to be zero throughout.
    """
    step = steps.last
    if not step.training.updates and not any(op.writes for op in step.run.ops):
        # The gradient is taken for another purpose than training.
        return
    flow, behind_loss = step.run.flow, set(step.ops)
    suspects = {*variables, *_only_behind_a_softmax_of_one(step)}
    pending = list(dict.fromkeys(key for op in step.ops for key in op.variables if key in suspects))
    for _ in range(min(len(pending), _MOST_TRIES)):
        op = _dead_end(step, pending[0]) if pending else None
        if op is None:
            pending = pending[1:]
            continue
        # The variables before the op get no gradient through it, and those after it may be multiplied by its zeros.
        later = flow.descendants(op.outputs, behind_loss.__contains__)
        near = flow.ancestors([key for each in (op, *later) for key in each.inputs], behind_loss.__contains__)
        affected = {key for each in near for key in each.variables}
        names = tuple(step.training.names[key] for key in pending if key in affected)
        cause = _cause(step, op, names, step.training.names[pending[0]])
        reporter.report(cause, Observation(), op.location, related=[step.training.site.location], step=step.number)
        pending = [key for key in pending if key not in affected]


def _only_behind_a_softmax_of_one(step: TrainingStep) -> set[TensorKey]:
    others = {op for op in step.ops if not loss_forms.is_softmax_of_one(op)}
    reaching = step.run.flow.ancestors(step.ops[-1].outputs, others.__contains__)
    return step.training.names.keys() - {key for op in reaching for key in op.variables}


def _dead_end(step: TrainingStep, variable: TensorKey) -> Optional[StepOp]:
    """Returns the last op on the way to the loss whose input changes and whose output does not."""
    start = widened(tensors.host_view(step.step.value_of(variable)))
    size = float(np.abs(start).mean()) or 1.0
    for nudge in _NUDGES:
        shift = np.random.default_rng(0).standard_normal(start.shape, np.float32) * np.float32(nudge * size)
        changed = _changed(step.run, step.run_from({variable: start + shift}))
        reached = [op for op in step.ops if not changed.isdisjoint(op.inputs)]
        if reached and changed.isdisjoint(step.ops[-1].outputs[:1]) and _could_pass_it_on(step.run, reached[-1]):
            return reached[-1]
    return None


def _could_pass_it_on(run: StepRun, op: StepOp) -> bool:
    """Says whether the op's output would show a nudge.

    A cast to fewer bits may round a nudge away, and a list of tensors does not show whether it has changed.
    """
    return op.type != "Cast" and op.outputs[0] in run.marks and run.marks[op.outputs[0]].is_float


def _changed(run: StepRun, other: StepRun) -> set[TensorKey]:
    """Returns the floats of the first run that have other values in the second."""
    theirs = {port: other.marks[key] for key, port in other.ports.items() if key in other.marks}
    own = {key: run.marks[key] for key, port in run.ports.items() if port in theirs and key in run.marks}
    return {key for key, mark in own.items() if mark.is_float and mark.distance(theirs[run.ports[key]])}


def _cause(step: TrainingStep, op: StepOp, names: tuple[str, ...], nudged: str) -> causes.DeadEnd:
    run = step.run
    zeros = [key for key in op.inputs if key in run.marks and run.marks[key].is_float and not run.marks[key].length]
    how = causes.Flatness.OTHER
    if loss_forms.is_softmax_of_one(op):
        how = causes.Flatness.ONE_UNIT
    elif op.type.startswith("Relu") and not run.marks[op.outputs[0]].length:
        how = causes.Flatness.DEAD_UNITS
    elif op.type in ("Minimum", "Maximum", "ClipByValue", "Relu6"):
        how = causes.Flatness.CLIPPED
    elif any(run.lineage(key).is_learned for key in zeros):
        how = causes.Flatness.ZERO_WEIGHTS
    elif zeros:
        how = causes.Flatness.TIMES_ZERO
    return causes.DeadEnd(*step.site_and_step, names, nudged, op.type, how)
