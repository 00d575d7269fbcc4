"""What the logs show of two losses: a broadcast, a mask or a penalty in one only, or merely another value."""

import itertools
from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import layers, lines, rows, wording
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.stages.labels import row_weights_given
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.wording import FindingText, Fix
from tftrace._explain.wording import count
from tftrace._log.events import Location, Shape
from tftrace._log.kinds import Kind

_ELEMENTWISE = {"Add", "AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "SquaredDifference", "Maximum", "Minimum", "Pow"}
_ELEMENTWISE |= {"SelectV2", "Xlogy", "Xdivy", "MulNoNan"}
DEFINITION_FIX = Fix("Compute the loss with the same function and arguments in both runs.")


def _finding(symptom: Symptom, words: FindingText, proof: Optional[str]) -> Finding:
    return words.finding(symptom.index, proof, wording.step_numbers(symptom.pair, symptom.index))


def mixed_rows(symptom: Symptom) -> Optional[Finding]:
    for side in symptom.sides:
        own, others = (
            [op for op in step.loss_ops if mixes_rows(op.type, op.input_shapes, step.rows)]
            for step in (side.step, side.other_step)
        )
        # A contrastive loss, for one, pairs the rows on purpose in both runs.
        if len(own) > len(others) and not (others and own[0].location == others[0].location):
            words = broadcast_words(side, own[0].type, (*own[0].input_shapes, own[0].shape), own[0].location)
            seen = f"The shapes were read from the ops of both losses at step {symptom.index}."
            return _finding(
                symptom, words, wording.sentences(seen, wording.effect_on_gradients(symptom.pair, symptom.index))
            )
    return None


def broadcast_words(side: Side, op_type: str, shapes: tuple[Shape, ...], line: Optional[Location]) -> FindingText:
    """`shapes` are those of the two operands and of the result."""
    first, second, result = (wording.shape_text(shape, side.step.rows) for shape in shapes)
    message = (
        f"In the {side.run.name}'s loss, {op_type} combines shapes {first} and {second}, which broadcast to "
        f"{result}: each row is paired with the values of other rows. The {side.other.name} keeps rows apart."
    )
    fix = Fix("Give both operands the same shape, with tf.squeeze(..., -1) on one or [:, None] on the other.")
    shown = [lines.as_written(side, line), *lines.loss_lines(side.opposite)[:1]]
    return FindingText(Kind.LOSS_BROADCAST, f"{first} with {second}", message, fix, shown)


def mixes_rows(op_type: str, shapes: tuple[Shape, ...], row_count: Optional[int]) -> bool:
    """Whether the op lines the batch axis of one operand up with another axis of the other."""
    if op_type not in _ELEMENTWISE or len(shapes) < 2 or not shapes[0] or not shapes[1]:
        return False
    first, second = shapes[0], shapes[1]
    if len(first) != len(second) and row_count not in (None, 1) and first[0] == second[0] == row_count:
        return True
    axes = list(itertools.zip_longest(first[::-1], second[::-1], fillvalue=1))
    # The sizes that each operand is stretched to. An unknown size is the batch's.
    first_grows_to = {row_count if b is None else b for a, b in axes if a == 1 and b != 1}
    second_grows_to = {row_count if a is None else a for a, b in axes if b == 1 and a != 1}
    return bool(first_grows_to & second_grows_to)


def unread_mask(symptom: Symptom) -> Optional[Finding]:
    pair, index = symptom.pair, symptom.index
    words = mask_words(pair, index)
    if words is None or not symptom.same_predictions or pair.close(symptom.steps[0].loss, symptom.steps[1].loss):
        return None
    proof = f"The ops of both losses were followed back. At step {index} the predictions agree and the losses do not."
    return _finding(symptom, words, proof)


def mask_words(pair: Pair, index: int) -> Optional[FindingText]:
    """None unless only one loss reads the Keras mask, and the other reads no mask or weights of its own."""
    own, other = (any(forward.masks_loss for forward in step.passes) for step in pair.steps(index))
    side = pair.sides(index)[own]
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
    message = wording.sentences(message, *(f"{call.name} does not pass it on." for call in droppers))
    return FindingText(Kind.MASK, "loss", message, layers.MASK_FIX, [*(call.created_at for call in droppers), *shown])


def _label_count(side: Side) -> int:
    return rows.label_count(rows.tables_of(side.step))


def penalized_keys(pair: Pair, index: int) -> tuple[frozenset[int], frozenset[int]]:
    """The variables that a penalty reaches in each run, by the candidate's keys."""
    own, other = ({key for penalty in step.penalties for key in penalty.variables} for step in pair.steps(index))
    return frozenset(own & pair.matched.keys()), frozenset(key for key in pair.matched if pair.matched[key] in other)


def missing_penalty(symptom: Symptom) -> Optional[Finding]:
    pair = symptom.pair
    own, other = penalized_keys(pair, symptom.index)
    if own == other:
        return None
    proof = (
        f"The ops of both losses were followed back from step {symptom.index}. Terms that do not read the labels "
        f"reach {count(len(own), 'variable')} in the {pair.candidate.name} and {len(other)} in the "
        f"{pair.reference.name}."
    )
    return _finding(symptom, penalty_words(pair, symptom.index), proof)


def penalty_words(pair: Pair, index: int) -> FindingText:
    own, other = penalized_keys(pair, index)
    side, affected = pair.sides(index)[len(other) > len(own)], (own ^ other) or own
    names = wording.few_names(
        wording.short_name(info) for key, info in pair.candidate.variables.items() if key in affected
    )
    regularizers = [
        (call, name)
        for call in side.step.layers
        for name, value in call.settings.items()
        if name.endswith("_regularizer") and value != "None"
    ]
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
    lacking, written = _penalty_lines(side.opposite) or lines.loss_lines(side.opposite), _penalty_lines(side)
    shown = [*lacking[:1], *written[:1], *(call.created_at for call, _ in regularizers[:1])]
    return FindingText(Kind.REGULARIZATION, names or "a penalty", message, fix, [*shown, side.other_step.gradient_line])


def _penalty_lines(side: Side) -> list[Location]:
    written = lines.alternate(each.location for each in side.step.penalties)
    return [line for line in written if not side.fit or line != side.fit.location]


def other_loss(symptom: Symptom) -> Optional[Finding]:
    """The logs show that the losses differ, and not at which op."""
    pair, sides = symptom.pair, symptom.sides
    if symptom.same_predictions is False or pair.close(sides[0].step.loss, sides[1].step.loss):
        return None
    known = "The predictions" if symptom.same_predictions else "As far as they were kept, the weights"
    opening = f"{known} and the labels match at step {symptom.index}, but the losses are different functions of them."
    shown = lines.alternate(*map(lines.loss_lines, sides))
    return _finding(symptom, definition_words(pair, symptom.index, opening, list(shown)), wording.SUSPECT)


def definition_words(pair: Pair, index: int, opening: str, shown: list[Optional[Location]]) -> FindingText:
    told, fix = [opening], DEFINITION_FIX
    for side in pair.sides(index):
        given, reads_more = row_weights_given(side), _label_count(side) > _label_count(side.opposite) > 0
        if reads_more or (given and not row_weights_given(side.opposite)):
            told.append(
                f"Only the {side.run.name}'s loss applies {wording.few_names(given) or 'a weight'} to each row."
            )
            fix = Fix("Weight the rows alike in both runs. A train_step must pass sample_weight on to compute_loss.")
            shown = [*shown[:2], lines.training_line(side), *shown[2:]]
        term_weights = side.fit_argument("loss_weights")
        if term_weights and term_weights != side.opposite.fit_argument("loss_weights"):
            told.append(f"The {side.run.name} is compiled with loss_weights={term_weights}.")
    own, other = (any("Logits" in op.type or op.type == "Log1p" for op in step.loss_ops) for step in pair.steps(index))
    if own != other:
        told.append("One run takes the outputs as logits and the other does not: check from_logits.")
    return FindingText(Kind.LOSS_DEFINITION, "loss", wording.sentences(*told), fix, shown)
