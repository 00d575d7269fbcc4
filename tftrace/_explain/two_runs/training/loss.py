"""Checks two losses for a broadcast, a mask or a penalty in one only, for another reduction, or for another value."""

import itertools
import math
import re
from typing import Optional

from tftrace._explain.finding import SUSPECT, Finding, FindingText, Fix, alternate
from tftrace._explain.two_runs.logs import lines, rows
from tftrace._explain.two_runs.logs.layers import MASK_FIX, settings_in_use
from tftrace._explain.two_runs.logs.pair import RunPair, Side, effect_on_gradients
from tftrace._explain.two_runs.logs.steps import LoggedStep
from tftrace._explain.two_runs.training.labels import row_weights_given
from tftrace._explain.two_runs.training.search import SearchPoint
from tftrace._explain.wording import count, few_names, percent, sentences, short_name, times
from tftrace._log.comparison import LossOp
from tftrace._log.events import Location, Shape
from tftrace._log.kinds import Kind

_ELEMENTWISE = {"Add", "AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "SquaredDifference", "Maximum", "Minimum", "Pow"}
_ELEMENTWISE |= {"SelectV2", "Xlogy", "Xdivy", "MulNoNan"}
_EXPONENTIAL = re.compile("Softmax|Sigmoid|Softplus|Exp$")
REDUCING_OPS = {"Sum", "Mean", "RealDiv", "DivNoNan", "L2Loss"}


def mixed_rows(point: SearchPoint) -> Optional[Finding]:
    """Finds an op of one run's loss that broadcasts each row against the others."""
    for side in point.sides:
        own, others = _row_mixing_ops(side.step), _row_mixing_ops(side.other_step)
        # A contrastive loss, for one, pairs the rows on purpose in both runs.
        if len(own) > len(others) and not (others and own[0].location == others[0].location):
            words = broadcast_words(side, own[0].type, (*own[0].input_shapes, own[0].shape), own[0].location)
            seen = f"The shapes were read from the ops of both losses at step {point.index}."
            return point.finding(words, sentences(seen, effect_on_gradients(point.pair, point.index)))
    return None


def _row_mixing_ops(step: LoggedStep) -> list[LossOp]:
    return [op for op in step.loss_ops if mixes_rows(op.type, op.input_shapes, step.rows)]


def broadcast_words(side: Side, op_type: str, shapes: tuple[Shape, ...], line: Optional[Location]) -> FindingText:
    """Words such a broadcast. `shapes` are those of the two operands and of the result."""
    first, second, result = (_shape_text(shape, side.step.rows) for shape in shapes)
    message = (
        f"In the {side.run.name}'s loss, {op_type} combines shapes {first} and {second}, which broadcast to "
        f"{result}: each row is paired with the values of other rows. The {side.other.name} keeps rows apart."
    )
    fix = Fix("Give both operands the same shape, with tf.squeeze(..., -1) on one or [:, None] on the other.")
    shown = [lines.as_written(side, line), *lines.loss_lines(side.opposite)[:1]]
    return FindingText(Kind.LOSS_BROADCAST, f"{first} with {second}", message, fix, shown)


def _shape_text(shape: Shape, rows: Optional[int] = None) -> str:
    return str(tuple(rows if size is None else size for size in shape or ()))


def mixes_rows(op_type: str, shapes: tuple[Shape, ...], row_count: Optional[int]) -> bool:
    """Tells whether the op lines the batch axis of one operand up with another axis of the other."""
    if op_type not in _ELEMENTWISE or len(shapes) < 2 or not shapes[0] or not shapes[1]:
        return False
    first, second = shapes[0], shapes[1]
    if len(first) != len(second) and row_count not in (None, 1) and first[0] == second[0] == row_count:
        return True
    # The sizes that each operand is broadcast to. An unknown size is the batch's.
    first_grows_to, second_grows_to = set(), set()
    for own, other in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        if own == 1 and other != 1:
            first_grows_to.add(row_count if other is None else other)
        elif other == 1 and own != 1:
            second_grows_to.add(row_count if own is None else own)
    return bool(first_grows_to & second_grows_to)


def unread_mask(point: SearchPoint) -> Optional[Finding]:
    """Finds losses that differ, from the same predictions, because only one reads the Keras mask."""
    pair, index = point.pair, point.index
    words = mask_words(pair, index)
    if words is None or not point.same_predictions or pair.close(point.steps[0].loss, point.steps[1].loss):
        return None
    proof = f"The ops of both losses were followed back. At step {index} the predictions agree and the losses do not."
    return point.finding(words, proof)


def mask_words(pair: RunPair, index: int) -> Optional[FindingText]:
    """Words a Keras mask that only one loss reads. It is None if the other reads a mask or weights of its own."""
    own, other = (step.masks_loss for step in pair.steps(index))
    candidate, reference = pair.sides(index)
    # The run whose loss does not read the mask.
    side = reference if own else candidate
    if own == other or _label_count(side) > max(1, _label_count(side.opposite)):
        return None
    message = (
        f"The {side.other.name}'s loss leaves out the padding, by the Keras mask that comes with the predictions. "
        f"The {side.run.name}'s does not read that mask."
    )
    shown: list[Optional[Location]] = [*lines.loss_lines(side)[:1], *lines.loss_lines(side.opposite)[:1]]
    if any(call.is_model and call.gives_mask for call in side.step.layers):
        fix = Fix("Pass the predictions to a keras.losses object as they are, or weight each position by the mask.")
        return FindingText(Kind.MASK, "loss", message, fix, shown)
    droppers = [call for call in side.step.layers if call.gets_mask and not (call.gives_mask or call.is_model)][-1:]
    message = sentences(message, *(f"{call.name} does not pass it on." for call in droppers))
    return FindingText(Kind.MASK, "loss", message, MASK_FIX, [*(call.created_at for call in droppers), *shown])


def _label_count(side: Side) -> int:
    return rows.label_count(rows.tables_of(side.step))


def penalized_keys(pair: RunPair, index: int) -> tuple[frozenset[int], frozenset[int]]:
    """Returns the variables that a penalty reaches in each run, by the candidate's keys."""
    own, other = map(_penalized_in, pair.steps(index))
    return frozenset(own & pair.matched.keys()), frozenset(key for key in pair.matched if pair.matched[key] in other)


def _penalized_in(step: LoggedStep) -> set[int]:
    return {key for penalty in step.penalties for key in penalty.variables}


def missing_penalty(point: SearchPoint) -> Optional[Finding]:
    """Finds a regularization term that reaches other variables in each run."""
    pair = point.pair
    own, other = penalized_keys(pair, point.index)
    if own == other:
        return None
    proof = (
        f"The ops of both losses were followed back from step {point.index}. Terms that do not read the labels "
        f"reach {count(len(own), 'variable')} in the {pair.candidate.name} and {len(other)} in the "
        f"{pair.reference.name}."
    )
    return point.finding(penalty_words(pair, point.index), proof)


def penalty_words(pair: RunPair, index: int) -> FindingText:
    """Words a penalty that one run lacks, or that has another strength."""
    own, other = penalized_keys(pair, index)
    candidate, reference = pair.sides(index)
    # The run whose penalties reach more variables.
    side = reference if len(other) > len(own) else candidate
    affected = (own ^ other) or own
    names = few_names(short_name(info) for key, info in pair.candidate.variables.items() if key in affected)
    regularizers = settings_in_use(side.step.layers, "_regularizer")
    if own == other:
        message = f"The regularization penalty on {names or 'the weights'} has another strength or form."
        fix = Fix("Add each penalty once, with one factor. tf.nn.l2_loss halves the sum of squares; L2 does not.")
    else:
        message = (
            f"The {side.run.name}'s loss has a regularization term on {names}, which the {side.other.name}'s lacks."
        )
        fix = Fix("Differentiate one total in both runs. fit adds sum(model.losses); a step of your own must add it.")
    for call, name in regularizers[:1]:
        message += f" The {side.run.name}'s layer {call.name} has {name}={call.settings[name]}."
    lacking = _penalty_lines(side.opposite) or lines.loss_lines(side.opposite)
    written = _penalty_lines(side)
    shown = [*lacking[:1], *written[:1], *(call.created_at for call, _ in regularizers[:1])]
    return FindingText(Kind.REGULARIZATION, names or "a penalty", message, fix, [*shown, side.other_step.gradient_line])


def _penalty_lines(side: Side) -> list[Location]:
    written = alternate(each.location for each in side.step.penalties)
    return [line for line in written if not side.fit or line != side.fit.location]


def other_loss(point: SearchPoint) -> Optional[Finding]:
    """Finds losses that differ for no more particular reason. The logs do not show at which op."""
    pair, sides = point.pair, point.sides
    if point.same_predictions is False or pair.close(sides[0].step.loss, sides[1].step.loss):
        return None
    known = "The predictions" if point.same_predictions else "As far as they were kept, the weights"
    opening = f"{known} and the labels match at step {point.index}, but the losses are different functions of them."
    shown = alternate(*map(lines.loss_lines, sides))
    return point.finding(definition_words(pair, point.index, opening, list(shown)), SUSPECT)


def definition_words(
    pair: RunPair, index: int, opening: str, shown: list[Optional[Location]], may_be_row_weights: bool = True
) -> FindingText:
    """Words losses that are different functions, with what the logs know of their weights and logits.

    A replay rules the weights of rows out, where the ops that differ read nothing that the other run lacks.
    """
    told = [opening]
    fix = Fix("Compute the loss with the same function and arguments in both runs.")
    for side in pair.sides(index):
        given = row_weights_given(side)
        reads_more = _label_count(side) > _label_count(side.opposite) > 0
        other_may_weigh = bool(row_weights_given(side.opposite)) or _label_count(side.opposite) > 1
        if may_be_row_weights and (reads_more or (given and not other_may_weigh)):
            told.append(f"Only the {side.run.name}'s loss applies {few_names(given) or 'a weight'} to each row.")
            fix = Fix("Weight the rows alike in both runs. A train_step must pass sample_weight on to compute_loss.")
            shown = [*shown[:2], lines.training_line(side), *shown[2:]]
        term_weights = side.fit_argument("loss_weights")
        if term_weights and term_weights != side.opposite.fit_argument("loss_weights"):
            told.append(f"The {side.run.name} is compiled with loss_weights={term_weights}.")
    if set(map(_takes_logits, pair.steps(index))) == {True, False}:
        told.append("One run takes the outputs as logits and the other does not: check from_logits.")
    return FindingText(Kind.LOSS_DEFINITION, "loss", sentences(*told), fix, shown)


def _takes_logits(step: LoggedStep) -> Optional[bool]:
    """Tells a loss that takes logits from one that takes the logarithm of its outputs. It is None for any other."""
    types = {op.type for op in step.loss_ops}
    if any(map(_EXPONENTIAL.search, types)):
        return True
    return False if "Log" in types else None


def scaled_loss(point: SearchPoint) -> Optional[Finding]:
    """Finds a loss whose main term is the other's times a number."""
    pair, index = point.pair, point.index
    in_pieces = any(step.is_split for step in point.steps)
    factor = _factor_of_pieces(pair, index) if in_pieces else _factor_of_gradients(pair, index)
    if factor is None or pair.close(factor, 1.0, 10) or pair.close(factor, point.undone_factor, 10):
        return None
    if in_pieces:
        pieces = " and ".join(str(len(step.parts)) for step in point.steps)
        proof = (
            f"The runs take {pieces} gradients at step {index}. The sums of their losses have the ratio {factor:.4g}"
        )
        same_update = pair.close(factor, pair.update_ratio(index), 100)
        proof += ", and so do the changes of the weights." if same_update else ", as the counts of replicas do."
    else:
        distances = pair.gradient_distances(index, factor)
        fitting = [apart for apart in distances.values() if apart <= 10 * pair.tolerance]
        within = percent(max([*fitting, pair.tolerance]))
        proof = (
            f"Multiplying the {pair.reference.name}'s gradients by {factor:.4g} gives the {pair.candidate.name}'s to "
            f"within {within}, for {len(fitting)} of {count(len(distances), 'variable')}."
        )
    return point.finding(reduction_words(pair, index, factor), proof)


def _factor_of_pieces(pair: RunPair, index: int) -> Optional[float]:
    own, other = pair.steps(index)
    ratio = _loss_ratio(pair, index)
    if pair.close(ratio, pair.update_ratio(index), 100):
        return ratio
    on_replicas = any(part.replica for part in own.parts + other.parts)
    return ratio if on_replicas and pair.close(ratio, len(own.parts) / len(other.parts), 10) else None


def _loss_ratio(pair: RunPair, index: int) -> Optional[float]:
    own, other = pair.steps(index)
    return own.loss / other.loss if own.loss and other.loss else None


def _factor_of_gradients(pair: RunPair, index: int) -> Optional[float]:
    penalized = frozenset().union(*penalized_keys(pair, index))
    # A penalty has no slope at zero, where biases start.
    weights = pair.candidate.weights.get(index, {})
    pulled = frozenset(key for key in penalized if key not in weights or weights[key].any())
    factor = pair.common_factor(index) or pair.common_factor(index, pulled)
    return factor if penalized or pair.close(_loss_ratio(pair, index), factor, 10) else None


def elements_of(shape: Shape) -> int:
    return math.prod(size or 1 for size in shape or ())


def reduction_words(pair: RunPair, index: int, factor: float, is_whole: bool = True) -> FindingText:
    """Words such a factor. It is the candidate's over the reference's, for the whole loss or for one term."""
    sides = pair.sides(index)
    larger = sides[1] if factor < 1 else sides[0]
    why, fix = _why_larger(pair, larger, max(factor, 1 / factor))
    gradients = "gradients" if is_whole else "gradients from one term of the loss"
    message = (
        f"At step {index} the {pair.candidate.name}'s {gradients} are {times(factor)} the "
        f"{pair.reference.name}'s. The {larger.run.name}'s are the larger: {why}."
    )
    return FindingText(Kind.LOSS_REDUCTION, "loss", message, fix, list(alternate(*map(_reducing_lines, sides))))


def _why_larger(pair: RunPair, side: Side, factor: float) -> tuple[str, Fix]:
    """Returns what the factor matches in the run with the larger gradients, and the fix."""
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


def _reducing_lines(side: Side) -> list[Optional[Location]]:
    reducing = [op.location for op in reversed(side.step.loss_ops) if op.type in REDUCING_OPS]
    return [*(lines.as_written(side, line) for line in reducing), *lines.loss_lines(side)]
