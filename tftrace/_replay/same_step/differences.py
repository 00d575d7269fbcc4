"""Describes a place at which two steps part: the ops of each, and the part of the step that they belong to."""

from collections.abc import Iterator
from typing import Optional

import numpy as np

from tftrace._log.same_step import OpDifference, StepPhase
from tftrace._replay.same_step import walk
from tftrace._replay.same_step.marks import Mark, ratio_of
from tftrace._replay.same_step.step_run import Port, ResultId, Sort, StepOp, StepRun
from tftrace._replay.same_step.walk import Link, Region, View

_MOST_LINES = 3
# Rounding flips a ReLU for some element, and so makes like ops part by up to about this much.
_KINK = 0.05
_ONE_FACTOR = 1e-3
_CUTS = ("StopGradient", "PreventGradient")


def describe(
    result: ResultId,
    regions: tuple[Region, Region],
    exchanged: Optional[tuple[Link, Link]],
    lone_inputs: list[set[Port]],
) -> Optional[OpDifference]:
    """None where like ops take equal inputs, and so differ only by rounding."""
    views = regions[0].view, regions[1].view
    ends = [region.last for region in regions]
    marks = [region.result.mark for region in regions]
    apart = marks[0].share_apart(marks[1])
    if exchanged:
        ends = [value.op for value in exchanged]
        marks = [view.run.marks[value.key] for view, value in zip(views, exchanged)]
    ops = regions[0].trail_to(ends[0]), regions[1].trail_to(ends[1])
    unlike = walk.unlike_ops(views, ops)
    if not any(unlike) and marks[0].share_apart(marks[1]) < _KINK:
        return None
    if not any(ops):
        # Each step has the other's value too, and takes the wrong one.
        ops = unlike = list(filter(None, ends[:1])), list(filter(None, ends[1:]))
    side = 0 if unlike[0] or (ops[0] and not unlike[1]) else 1
    phase = views[side].phase_of((unlike[side] or ops[side])[0], result.sort) if ops[side] else StepPhase.BACKWARD
    if phase is StepPhase.BACKWARD:
        # TensorFlow writes the backward ops. Where only one forward pass cuts the gradient, the user wrote that.
        cuts = list(_cuts_of_one(views[0], views[1])), list(_cuts_of_one(views[1], views[0]))
        if any(cuts):
            ops = unlike = cuts
    own, other = (walk.trail_of(regions[at], ops[at], unlike[at], ends[at], _few(marks[at])) for at in (0, 1))
    lines = {tuple(op.stack()[:1]) for op in unlike[0] or unlike[1]}
    return OpDifference(
        phase=phase,
        trails=(own, other),
        result=regions[0].result.name,
        variable=None if result.sort in (Sort.LOSS, Sort.OUTPUT) else result.subject,
        before=apart,
        after=apart,
        was_exchanged=exchanged is not None,
        ratio=ratio_of(marks[:1], marks[1:], _ONE_FACTOR),
        is_located=0 < len(lines) <= _MOST_LINES,
        reads_lone_input=any(_reads(views[at].run, ops[at], lone_inputs[at]) for at in (0, 1)),
    )


def is_another_cause(later: OpDifference) -> bool:
    """Like ops of an update take other tensors wherever an earlier difference has reached the optimizer's state."""
    return later.is_located and not (later.phase is StepPhase.UPDATE and later.has_like_ops)


def is_same_place(earlier: OpDifference, later: OpDifference) -> bool:
    """A line that runs several times is one cause."""
    for known, new in zip(earlier.trails, later.trails):
        if not {(op.location, op.text) for op in new.unlike} <= {(op.location, op.text) for op in known.unlike}:
            return False
    return True


def _reads(run: StepRun, ops: list[StepOp], inputs: set[Port]) -> bool:
    return any(run.ports[key] in inputs for op in ops for output in op.outputs for key in run.lineage(output).data)


def _cuts_of_one(view: View, other: View) -> Iterator[StepOp]:
    theirs = [other.run.marks[op.outputs[0]] for op in _cuts_in(other.run)]
    for op in _cuts_in(view.run):
        if not any(view.run.marks[op.outputs[0]].matches(mark, view.noise_of(op.outputs[0])) for mark in theirs):
            yield op


def _cuts_in(run: StepRun) -> list[StepOp]:
    return [op for op in run.ops if op.type in _CUTS and op in run.forward and run.lineage(op.outputs[0]).is_learned]


def _few(mark: Mark) -> np.ndarray:
    return mark.first_values.reshape(()) if mark.size == 1 else mark.first_values
