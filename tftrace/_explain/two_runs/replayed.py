"""Puts into words the places at which two replayed steps part. A label never finds a place; it only names one."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Optional

from tftrace._explain.explanation import OpChart, OpRow
from tftrace._explain.finding import SUSPECT, Finding, FindingText, Fix
from tftrace._explain.two_runs.logs import lines
from tftrace._explain.two_runs.logs.layers import LayerPair, ModelLayers
from tftrace._explain.two_runs.logs.pair import RunPair
from tftrace._explain.two_runs.training import forward, labels, loss, updates
from tftrace._explain.wording import percent, sentences
from tftrace._log.comparison import LayerCall
from tftrace._log.events import Location
from tftrace._log.kinds import Kind
from tftrace._log.same_step import OpDifference, ShownOp, StepComparison, StepPhase

# A loss that differs only in these is the same loss, added up or scaled in another way.
_ADDING_OPS = {"Add", "AddV2", "AddN", "Pack"}
_SCALING_OPS = loss.REDUCING_OPS | _ADDING_OPS | {"Mul"}
_MOST_NAMED = 4
# Lines that have less in common than this are all alike by chance.
_UNLIKE_LINES = 0.6


def in_training(pair: RunPair, index: int, comparison: StepComparison, difference: OpDifference) -> list[Finding]:
    """One place in the loss can have two causes, such as a sum for a mean beside a missing penalty."""
    shown = _lines_of(difference)
    if difference.phase in (StepPhase.LOSS, StepPhase.UPDATE):
        sides = pair.sides(index)
        shown = [(side, lines.as_written(sides[side], line)) for side, line in shown]
    named = _labels(pair, index, comparison, difference)
    return [_finding(pair.names, index, difference, words, shown) for words in named]


def in_inference(models: ModelLayers, comparison: StepComparison) -> list[Finding]:
    labelled = [(each, _in_a_layer(models, each)) for each in comparison.differences]
    return [_finding(models.names, None, each, words, _lines_of(each)) for each, words in labelled]


# Labels.


def _labels(
    pair: RunPair, index: int, comparison: StepComparison, difference: OpDifference
) -> Sequence[Optional[FindingText]]:
    """A label of None leaves the difference a plain `computation`."""
    if difference.phase is StepPhase.UPDATE:
        return [_in_the_update(pair, index)]
    if difference.phase is StepPhase.BACKWARD:
        return [None]
    models = forward.models_at(pair, index)
    words = _in_a_layer(models, difference)
    if words is not None or difference.phase is not StepPhase.LOSS:
        return [words]
    if difference.reads_lone_input and (difference.has_like_ops or labels.only_one_has_labels(pair, index)):
        return [labels.lone_label_words(pair, index)]
    # An op after the last weight can also be the model's last activation.
    plain = None if _layers_of(models, difference) else loss.definition_words(pair, index, "", [])
    return _in_the_loss(pair, index, comparison, difference) or [plain]


def _ops_of(difference: OpDifference, side: int) -> tuple[ShownOp, ...]:
    own, other = difference.trails[side], difference.trails[1 - side]
    return own.unlike or (() if other.unlike else own.ops)


def _layers_of(models: ModelLayers, difference: OpDifference) -> list[tuple[int, LayerCall]]:
    """The layers that ran the unlike ops, each after its run's place in the pair."""
    names = [(side, op.layer) for side in (0, 1) for op in _ops_of(difference, side)]
    found = [(side, call) for side, name in dict.fromkeys(names) for call in models.layers[side] if call.name == name]
    return [(side, call) for side, call in found if not call.is_model]


def _in_a_layer(models: ModelLayers, difference: OpDifference) -> Optional[FindingText]:
    pairs = models.pairs()
    for side, call in _layers_of(models, difference):
        # A recurrent layer holds the settings and takes the mask for its cell.
        around = [each for each in models.layers[side] if each.created_at == call.created_at and call.created_at]
        partners: list[LayerPair] = [both for both in pairs if both[side] is call]
        partners += [
            both for both in pairs if both[side] in around and both[side].depth < call.depth and not both[side].is_model
        ]
        words = next(filter(None, map(models.cause_in, partners)), None) or models.lone_layer(side, call)
        if words is not None:
            return words
    return None


def _in_the_loss(pair: RunPair, index: int, comparison: StepComparison, difference: OpDifference) -> list[FindingText]:
    sides, ops = pair.sides(index), [_ops_of(difference, side) for side in (0, 1)]
    mixing = [
        [op for op in each.ops if loss.mixes_rows(op.type, op.input_shapes, side.step.rows)]
        for each, side in zip(difference.trails, sides)
    ]
    for side, own, other in zip(sides, mixing, mixing[::-1]):
        if len(own) > len(other):
            return [loss.broadcast_words(side, own[0].type, (*own[0].input_shapes[:2], own[0].shape), own[0].location)]
    masking = loss.mask_words(pair, index)
    if masking is not None:
        return [masking]
    found = []
    reach = loss.penalized_keys(pair, index)
    penalty_lines = {term.location for side in sides for term in side.step.penalties}
    everything = [op for each in ops for op in each]
    reads_labels = any(op.reads_labels for op in everything)
    reads_only_weights = any(op.reads_weights and not op.reads_data for op in everything)
    adds_a_term = any(op.type in _ADDING_OPS for op in everything) and reach[0] != reach[1]
    is_in_a_penalty = any(op.location in penalty_lines or op.called_at in penalty_lines for op in everything)
    if (reads_only_weights and difference.variable is None) or adds_a_term or (is_in_a_penalty and not reads_labels):
        found.append(loss.penalty_words(pair, index))
    factor = _factor_of_the_loss(pair, index, comparison, difference, has_penalty=bool(found))
    if factor is not None:
        is_whole = comparison.gradient_ratio is not None
        found.insert(0, loss.reduction_words(pair, index, factor, is_whole))
    return found


def _factor_of_the_loss(
    pair: RunPair, index: int, comparison: StepComparison, difference: OpDifference, has_penalty: bool
) -> Optional[float]:
    """Set where the candidate's loss, or one term of it, is the reference's added up in another way."""
    sizes = [loss.elements_of(step.parts[0].gradient.target_shape) for step in pair.steps(index)]
    if has_penalty:
        return sizes[0] / sizes[1] if min(sizes) == 1 < max(sizes) else None
    whole, own = comparison.gradient_ratio, difference.ratio
    if own is None or own <= 0:
        return None
    if whole and abs(whole / own - 1) < 0.02:
        # A factor on the predictions can scale the gradients too, but not the loss.
        return own if math.isclose(difference.before, 1 - min(own, 1 / own), rel_tol=0.05) else None
    types = [{op.type for op in _ops_of(difference, side)} for side in (0, 1)]
    size = max(own, 1 / own)
    is_a_count = abs(size - round(size)) < 1e-3 * size
    weights = [side.fit_argument("loss_weights") for side in pair.sides(index)]
    # A factor on one term, without another sum or mean, is a weight.
    reduces = not loss.REDUCING_OPS.isdisjoint(types[0] ^ types[1]) and weights[0] == weights[1]
    return own if reduces and is_a_count and types[0] | types[1] <= _SCALING_OPS else None


def _in_the_update(pair: RunPair, index: int) -> FindingText:
    message = "From the same gradients, the runs change the weights differently."
    for side in pair.sides(index):
        settings = [setting for call in side.step.layers for setting in call.settings.items()]
        constraints = [
            f"{name}={value}" for name, value in settings if name.endswith("_constraint") and value != "None"
        ]
        if not side.run.has_updates:
            message += f" The {side.run.name} updates them by hand."
            message += f" Only an optimizer applies {constraints[0]}." if constraints else ""
    made = [update.optimizer.created_at for step in pair.steps(index) for update in step.updates]
    return FindingText(Kind.OPTIMIZER_CONFIG, "the update", message, updates.UPDATE_FIX, made)


# The finding.


def _lines_of(difference: OpDifference) -> list[tuple[int, Optional[Location]]]:
    """Each after its run's place in the pair. The candidate's come first, with the reference's beside them."""
    own, other = (
        [(side, op.location) for op in _ops_of(difference, side)] or [(side, _line_of_a_missing_op(difference, side))]
        for side in (0, 1)
    )
    callers = [(side, op.called_at) for side in (0, 1) for op in _ops_of(difference, side)[:1]]
    own, other = (list(dict.fromkeys(each)) for each in (own, other))
    return [*own[:1], *other[:1], *own[1:], *other[1:], *callers]


def _line_of_a_missing_op(difference: OpDifference, side: int) -> Optional[Location]:
    """Of this run's lines before and after the gap, the one that the other run's line holds most of."""
    trail = difference.trails[side]
    around = [*trail.ops[:1], *trail.neighbours, *reversed(trail.before)]
    options = [line for op in around for line in (op.location, op.called_at) if line]
    longer = [_words_of(op.location) for op in _ops_of(difference, 1 - side) if op.location]

    def share_held(line: Location) -> float:
        words = _words_of(line)
        return max([_UNLIKE_LINES, *(len(words & each) / (len(words) or 1) for each in longer)])

    return max(options, key=share_held, default=None)


def _words_of(line: Location) -> set[str]:
    return set(re.findall(r"\w+", line.source))


def _finding(
    names: tuple[str, str],
    index: Optional[int],
    difference: OpDifference,
    words: Optional[FindingText],
    shown: list[tuple[int, Optional[Location]]],
) -> Finding:
    found = _what_each_computes(names, difference)
    if words is None:
        op = (_ops_of(difference, 0) or _ops_of(difference, 1))[0]
        subject = f"{op.type} in {op.layer}" if op.layer else op.type
        words = FindingText(Kind.COMPUTATION, subject, "", Fix("Compute the same at these lines in both runs."), [])
    op_lines = [line for _, line in shown]
    # The line of a flag, a mask or a setting is not that of the op in which it takes effect.
    is_elsewhere = words.kind in (Kind.TRAINING_FLAG, Kind.MASK, Kind.LAYER_CONFIG, Kind.LOSS_BROADCAST)
    is_elsewhere |= words.kind is Kind.DATA_VALUES and difference.reads_lone_input
    if words.kind is Kind.REGULARIZATION:
        is_elsewhere = not _ops_of(difference, 0) or op_lines[0] != _ops_of(difference, 0)[0].location
    ordered = [*words.lines, *op_lines] if is_elsewhere else [*op_lines[:2], *words.lines, *op_lines[2:]]
    words = words._replace(message=sentences(words.message, found), lines=ordered)
    own, other = (f"{name} {each.values}" for name, each in zip(names, difference.trails))
    numbers = [("values there", own, other)]
    finding = words.finding(index, _proof(names, index, difference), numbers)
    runs_by_line = {line: {names[side] for side, each in shown if each == line} for line in op_lines}
    owners = [
        "".join(runs) if len(runs := runs_by_line.get(line, set())) < 2 else "both runs"
        for line in (finding.location, *finding.related)
    ]
    return dataclasses.replace(finding, owners=tuple(owners))


def _what_each_computes(names: tuple[str, str], difference: OpDifference) -> str:
    texts = [[op.text for op in _ops_of(difference, side)] for side in (0, 1)]
    own, other = (", ".join(each[:_MOST_NAMED]) + " and more" * (len(each) > _MOST_NAMED) for each in texts)
    openings = {StepPhase.INPUT: "From the same values", StepPhase.UPDATE: "In the update"}
    where = openings.get(difference.phase, f"From the same values in the {difference.phase.value}")
    if not own or not other:
        return f"{where}, only the {names[0] if own else names[1]} computes {own or other}."
    if own == other:
        return f"{where}, both runs compute {own}, but of other tensors."
    return f"{where}, the {names[0]} computes {own} and the {names[1]} {other}."


def _proof(names: tuple[str, str], index: Optional[int], difference: OpDifference) -> Optional[str]:
    if not difference.is_located:
        return SUSPECT
    if index is None:
        opening = "Both calls were run again with the same weights and inputs"
    else:
        opening = f"Step {index} of both runs was run again from the same weights, batch and random bits"
    told = f"{opening}, and {difference.result} differed by {percent(difference.before)}."
    if not difference.was_exchanged:
        return f"{told} All that these ops take is equal in both."
    outcome = "the two agree" if not difference.after else "the ops that follow agree"
    return f"{told} With the {names[1]}'s value put in here, {outcome}."


def chart_of(names: tuple[str, str], difference: OpDifference) -> OpChart:
    """The ops of both runs side by side, up to where they part."""
    own, other = difference.trails
    shared = zip(*(each.before[-min(len(own.before), len(other.before)) :] for each in (own, other)))
    rows = [OpRow(mine, theirs, differs=False) for mine, theirs in shared]
    for at in range(max(len(own.ops), len(other.ops))):
        mine, theirs = (each.ops[at] if at < len(each.ops) else None for each in (own, other))
        rows.append(OpRow(mine, theirs, differs=True))
    return OpChart(names, tuple(rows))
