"""loss-reduction: the gradients differ by one factor."""

import math
from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, wording
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.stages.loss import penalized_keys
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.wording import FindingText, Fix
from tftrace._explain.wording import count
from tftrace._log.events import Location, Shape
from tftrace._log.kinds import Kind

REDUCING_OPS = {"Sum", "Mean", "RealDiv", "DivNoNan", "L2Loss"}


def scaled_loss(symptom: Symptom) -> Optional[Finding]:
    """The main term of one run's loss is the other's times a number."""
    pair, index = symptom.pair, symptom.index
    in_pieces = any(step.is_split for step in symptom.steps)
    factor = _factor_of_pieces(pair, index) if in_pieces else _factor_of_gradients(pair, index)
    if factor is None or pair.close(factor, 1.0, 10) or pair.close(factor, symptom.undone_factor, 10):
        return None
    if in_pieces:
        pieces = " and ".join(str(len(step.parts)) for step in symptom.steps)
        proof = (
            f"The runs take {pieces} gradients at step {index}. The sums of their losses have the ratio {factor:.4g}"
        )
        same_update = pair.close(factor, pair.update_ratio(index), 100)
        proof += ", and so do the changes of the weights." if same_update else ", as the counts of replicas do."
    else:
        distances = pair.gradient_distances(index, factor)
        fitting = [apart for apart in distances.values() if apart <= 10 * pair.tolerance]
        within = wording.percent(max([*fitting, pair.tolerance]))
        proof = (
            f"Multiplying the {pair.reference.name}'s gradients by {factor:.4g} gives the {pair.candidate.name}'s to "
            f"within {within}, for {len(fitting)} of {count(len(distances), 'variable')}."
        )
    return words_for(pair, index, factor).finding(index, proof, wording.step_numbers(pair, index))


def _loss_ratio(pair: Pair, index: int) -> Optional[float]:
    own, other = pair.steps(index)
    return own.loss / other.loss if own.loss and other.loss else None


def _factor_of_pieces(pair: Pair, index: int) -> Optional[float]:
    own, other = pair.steps(index)
    ratio = _loss_ratio(pair, index)
    if pair.close(ratio, pair.update_ratio(index), 100):
        return ratio
    on_replicas = any(part.replica for part in own.parts + other.parts)
    return ratio if on_replicas and pair.close(ratio, len(own.parts) / len(other.parts), 10) else None


def _factor_of_gradients(pair: Pair, index: int) -> Optional[float]:
    penalized = frozenset().union(*penalized_keys(pair, index))
    # A penalty has no slope at zero, where biases start.
    weights = pair.candidate.weights.get(index, {})
    pulled = frozenset(key for key in penalized if key not in weights or weights[key].any())
    factor = pair.common_factor(index) or pair.common_factor(index, pulled)
    return factor if penalized or pair.close(_loss_ratio(pair, index), factor, 10) else None


def elements_of(shape: Shape) -> int:
    return math.prod(size or 1 for size in shape or ())


def words_for(pair: Pair, index: int, factor: float, is_whole: bool = True) -> FindingText:
    """`factor` is the candidate's over the reference's: for the whole loss, or for one of its terms."""
    sides = pair.sides(index)
    larger = sides[1] if factor < 1 else sides[0]
    why, fix = _why_larger(pair, larger, max(factor, 1 / factor))
    gradients = "gradients" if is_whole else "gradients from one term of the loss"
    message = (
        f"At step {index} the {pair.candidate.name}'s {gradients} are {wording.times(factor)} the "
        f"{pair.reference.name}'s. The {larger.run.name}'s are the larger: {why}."
    )
    return FindingText(Kind.LOSS_REDUCTION, "loss", message, fix, list(lines.alternate(*map(_reducing_lines, sides))))


def _reducing_lines(side: Side) -> list[Optional[Location]]:
    reducing = [op.location for op in reversed(side.step.loss_ops) if op.type in REDUCING_OPS]
    return [*(lines.as_written(side, line) for line in reducing), *lines.loss_lines(side)]


def _why_larger(pair: Pair, side: Side, factor: float) -> tuple[str, Fix]:
    """What the factor matches in the run with the larger gradients, and the fix."""
    step = side.step
    pieces, rows, shape = len(step.parts), step.rows, step.parts[0].gradient.target_shape
    if step.is_split and step.parts[-1].replica:
        why = f"each of its {pieces} replicas averages over its own rows, and their gradients are then summed"
        return why, Fix("Divide by the global batch size on each replica, with tf.nn.compute_average_loss.")
    if step.is_split and pair.close(factor, pieces, 100):
        why = f"it adds up the gradients of {pieces} pieces of the batch and does not average them"
        return why, Fix("Divide each piece's loss by the number of pieces.")

    fix = Fix("Reduce the loss alike in both runs. fit, like tf.reduce_mean, takes the mean over all its elements.")
    shapes = [dims or () for op in step.loss_ops + side.other_step.loss_ops for dims in op.input_shapes]
    axes = {size for dims in shapes for size in dims[1:] if size}
    if shape and pair.close(factor, elements_of(shape), 10):
        summed = f"its loss has shape {shape} and the tape sums it"
    elif rows and pair.close(factor, rows, 10):
        summed = f"it sums over the {rows} rows of the batch"
    elif any(pair.close(factor, size, 10) for size in axes):
        summed = f"it sums over an axis of size {round(factor)}"
    elif rows and any(pair.close(factor, size * rows, 10) for size in axes):
        summed = f"it sums over all {round(factor)} elements"
    else:
        why = (
            "it scales the same loss by a constant, or divides its sum by another count, such as a fixed batch size,"
            " the sum of the weights or the number of unmasked elements"
        )
        return why, fix
    return f"{summed}, where the {side.other.name} takes the mean", fix
