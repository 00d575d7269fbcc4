"""loss-broadcast: an op of the loss pairs each row with the values of other rows."""

import itertools
from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, wording
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.training import Step
from tftrace._log.comparison import LossOp
from tftrace._log.kinds import Kind

_ELEMENTWISE = {"Add", "AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "SquaredDifference", "Maximum", "Minimum", "Pow"}
_ELEMENTWISE |= {"SelectV2", "Xlogy", "Xdivy", "MulNoNan"}


def mixed_rows(symptom: Symptom) -> Optional[Finding]:
    pair, index = symptom.pair, symptom.index
    for side in symptom.sides:
        own, others = _mixing_ops(side.step), _mixing_ops(side.other_step)
        if not own or (others and _both_mean_to(own, others)):
            continue
        op = own[0]
        first, second, result = (wording.shape_text(shape, side.step.rows) for shape in (*op.input_shapes, op.shape))
        message = (
            f"In the {side.run.name}'s loss, {op.type} combines shapes {first} and {second}, which broadcast to "
            f"{result}: each row is paired with the values of other rows. The {side.other.name} keeps rows apart."
        )
        fix = "Give both operands the same shape, with tf.squeeze(..., -1) on one or [:, None] on the other."
        shown = [op.location, *lines.hints(pair, "shape")]
        shown += lines.alternate(lines.loss_lines(side.opposite), lines.loss_lines(side))
        seen = (
            f"The shapes were read from the ops of both losses at step {index}. Ops that broadcast across rows: "
            f"{len(own)} in the {side.run.name}, {len(others)} in the {side.other.name}."
        )
        proof = wording.sentences(seen, wording.effect_on_gradients(pair, index))
        subject, numbers = f"{first} with {second}", wording.step_numbers(pair, index)
        return wording.finding(Kind.LOSS_BROADCAST, subject, message, fix, shown, index, proof=proof, numbers=numbers)
    return None


def _both_mean_to(own: list[LossOp], others: list[LossOp]) -> bool:
    """A contrastive loss, for one, pairs the rows on purpose in both runs."""
    return len(own) <= len(others) or lines.place_of(own[0].location) == lines.place_of(others[0].location)


def _mixing_ops(step: Step) -> list[LossOp]:
    return [op for op in step.loss_ops if _mixes_rows(op, step.rows)]


def _mixes_rows(op: LossOp, rows: Optional[int]) -> bool:
    """Whether the op lines the batch axis of one operand up with another axis of the other."""
    if op.type not in _ELEMENTWISE or len(op.input_shapes) < 2:
        return False
    first, second = op.input_shapes[0], op.input_shapes[1]
    if not first or not second:
        return False
    if len(first) != len(second) and rows not in (None, 1) and first[0] == second[0] == rows:
        return True
    axes = list(itertools.zip_longest(first[::-1], second[::-1], fillvalue=1))
    # The sizes that each operand is stretched to. An unknown size is the batch's.
    first_grows_to = {rows if b is None else b for a, b in axes if a == 1 and b != 1}
    second_grows_to = {rows if a is None else a for a, b in axes if b == 1 and a != 1}
    return bool(first_grows_to & second_grows_to)
