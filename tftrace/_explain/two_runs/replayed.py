"""Words the places at which two replayed steps part.

The replay finds each place. What the logs know of its layer or loss only gives it a kind.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple, Optional

from tftrace._explain.explanation import OpChart, OpRow
from tftrace._explain.finding import SUSPECT, Finding, FindingText, Fix
from tftrace._explain.two_runs.logs import lines
from tftrace._explain.two_runs.logs.layers import LayerPair, ModelLayers, settings_in_use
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
    """Words one place at which two training steps part.

    A place in the loss can have two causes, such as a sum for a mean beside a missing penalty.
    """
    shown = _lines_of(difference)
    if difference.phase in (StepPhase.LOSS, StepPhase.UPDATE):
        sides = pair.sides(index)
        shown = [_OwnedLine(side, lines.as_written(sides[side], line)) for side, line in shown]
    named = _named_causes(pair, index, comparison, difference)
    return [_finding(pair.names, index, difference, words, shown) for words in named]


class _OwnedLine(NamedTuple):
    """Pairs a line with the place of its run: 0 for the candidate, and 1 for the reference."""

    side: int
    line: Optional[Location]


def _lines_of(difference: OpDifference) -> list[_OwnedLine]:
    """Returns the lines of the ops that differ: the first of each run, then the others, then the layers' callers."""
    own, other = _op_lines(difference, 0), _op_lines(difference, 1)
    callers = []
    for side in (0, 1):
        callers += [_OwnedLine(side, op.called_at) for op in _unlike_ops(difference, side)[:1]]
    return [own[0], other[0], *own[1:], *other[1:], *callers]


def _op_lines(difference: OpDifference, side: int) -> list[_OwnedLine]:
    found = [op.location for op in _unlike_ops(difference, side)] or [_line_of_a_missing_op(difference, side)]
    return [_OwnedLine(side, line) for line in dict.fromkeys(found)]


def _unlike_ops(difference: OpDifference, side: int) -> tuple[ShownOp, ...]:
    """Returns one run's ops that the other has no like of. Where neither has such ops, it returns its whole trail."""
    own, other = difference.trails[side], difference.trails[1 - side]
    if own.unlike or other.unlike:
        return own.unlike
    return own.ops


def _line_of_a_missing_op(difference: OpDifference, side: int) -> Optional[Location]:
    """Picks the line at which this run lacks an op: of its lines around there, the one most like the other run's."""
    trail = difference.trails[side]
    around = [*trail.ops[:1], *trail.neighbours, *reversed(trail.before)]
    options = [line for op in around for line in (op.location, op.called_at) if line]
    longer = [_words_of(op.location) for op in _unlike_ops(difference, 1 - side) if op.location]

    def share_held(line: Location) -> float:
        words = _words_of(line)
        return max([_UNLIKE_LINES, *(len(words & each) / (len(words) or 1) for each in longer)])

    return max(options, key=share_held, default=None)


def _words_of(line: Location) -> set[str]:
    return set(re.findall(r"\w+", line.source))


def _named_causes(
    pair: RunPair, index: int, comparison: StepComparison, difference: OpDifference
) -> Sequence[Optional[FindingText]]:
    """Returns the causes that fit a difference. None stands for a plain `computation`."""
    if difference.phase is StepPhase.UPDATE:
        return [_in_the_update(pair, index)]
    if difference.phase is StepPhase.BACKWARD:
        return [None]
    models = forward.layers_at(pair, index)
    words = _in_a_layer(models, difference)
    if words is not None or difference.phase is not StepPhase.LOSS:
        return [words]
    if difference.reads_lone_input and (difference.has_like_ops or labels.only_one_has_labels(pair, index)):
        return [labels.lone_label_words(pair, index)]
    # An op after the last weight can also be the model's last activation.
    plain = None
    if not _layers_of(models, difference):
        plain = loss.definition_words(pair, index, "", [], may_be_row_weights=difference.reads_lone_input)
    return _in_the_loss(pair, index, comparison, difference) or [plain]


def _in_the_update(pair: RunPair, index: int) -> FindingText:
    message = "From the same gradients, the runs change the weights differently."
    for side in pair.sides(index):
        if not side.run.has_updates:
            message += f" The {side.run.name} updates them by hand."
            for call, name in settings_in_use(side.step.layers, "_constraint")[:1]:
                message += f" Only an optimizer applies {name}={call.settings[name]}."
    made = [update.optimizer.created_at for step in pair.steps(index) for update in step.updates]
    return FindingText(Kind.OPTIMIZER_CONFIG, "the update", message, updates.UPDATE_FIX, made)


def _in_a_layer(models: ModelLayers, difference: OpDifference) -> Optional[FindingText]:
    pairs = models.pairs()
    for side, call in _layers_of(models, difference):
        # A recurrent layer holds the settings and takes the mask for its cell.
        around = [each for each in models.layers[side] if each.created_at == call.created_at and call.created_at]
        partners: list[LayerPair] = [both for both in pairs if both[side] is call]
        holders = [each for each in around if each.depth < call.depth and not each.is_model]
        partners += [both for both in pairs if both[side] in holders]
        words = next(filter(None, map(models.cause_in, partners)), None) or models.lone_layer(side, call)
        if words is not None:
            return words
    return None


def _layers_of(models: ModelLayers, difference: OpDifference) -> list[tuple[int, LayerCall]]:
    """Returns the layers that ran the unlike ops, each with its run's place in the pair."""
    found = []
    for side, layers in enumerate(models.layers):
        for name in dict.fromkeys(op.layer for op in _unlike_ops(difference, side)):
            found += [(side, call) for call in layers if call.name == name and not call.is_model]
    return found


def _in_the_loss(pair: RunPair, index: int, comparison: StepComparison, difference: OpDifference) -> list[FindingText]:
    sides = pair.sides(index)
    mixing = []
    for trail, side in zip(difference.trails, sides):
        mixing.append([op for op in trail.ops if loss.mixes_rows(op.type, op.input_shapes, side.step.rows)])
    for side, own, other in zip(sides, mixing, mixing[::-1]):
        if len(own) > len(other):
            op = own[0]
            return [loss.broadcast_words(side, op.type, (*op.input_shapes[:2], op.shape), op.location)]
    masking = loss.mask_words(pair, index)
    if masking is not None:
        return [masking]
    found = []
    reach = loss.penalized_keys(pair, index)
    penalty_lines = {term.location for side in sides for term in side.step.penalties}
    everything = [*_unlike_ops(difference, 0), *_unlike_ops(difference, 1)]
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
    """Returns the factor by which the candidate's loss, or one term of it, is the reference's added up otherwise."""
    sizes = [loss.elements_of(step.parts[0].gradient.target_shape) for step in pair.steps(index)]
    if has_penalty:
        return sizes[0] / sizes[1] if min(sizes) == 1 < max(sizes) else None
    whole, own = comparison.gradient_ratio, difference.ratio
    if own is None or own <= 0:
        return None
    if whole and abs(whole / own - 1) < 0.02:
        # A factor on the predictions can scale the gradients too, but not the loss.
        return own if math.isclose(difference.before, 1 - min(own, 1 / own), rel_tol=0.05) else None
    own_types = {op.type for op in _unlike_ops(difference, 0)}
    other_types = {op.type for op in _unlike_ops(difference, 1)}
    size = max(own, 1 / own)
    is_a_count = abs(size - round(size)) < 1e-3 * size
    weights = [side.fit_argument("loss_weights") for side in pair.sides(index)]
    # A factor on one term, without another sum or mean, is a weight.
    reduces = not loss.REDUCING_OPS.isdisjoint(own_types ^ other_types) and weights[0] == weights[1]
    return own if reduces and is_a_count and own_types | other_types <= _SCALING_OPS else None


def _finding(
    names: tuple[str, str],
    index: Optional[int],
    difference: OpDifference,
    words: Optional[FindingText],
    shown: list[_OwnedLine],
) -> Finding:
    found = _what_each_computes(names, difference)
    if words is None:
        op = (_unlike_ops(difference, 0) or _unlike_ops(difference, 1))[0]
        subject = f"{op.type} in {op.layer}" if op.layer else op.type
        words = FindingText(Kind.COMPUTATION, subject, "", Fix("Compute the same at these lines in both runs."), [])
    op_lines = [line for _, line in shown]
    # The line of a flag, a mask or a setting is not that of the op in which it takes effect.
    is_elsewhere = words.kind in (Kind.TRAINING_FLAG, Kind.MASK, Kind.LAYER_CONFIG, Kind.LOSS_BROADCAST)
    is_elsewhere |= words.kind is Kind.DATA_VALUES and difference.reads_lone_input
    if words.kind is Kind.REGULARIZATION:
        is_elsewhere = not _unlike_ops(difference, 0) or op_lines[0] != _unlike_ops(difference, 0)[0].location
    ahead = 0 if is_elsewhere else 2
    ordered = [*op_lines[:ahead], *words.lines, *op_lines[ahead:]]
    words = words._replace(message=sentences(words.message, found), lines=ordered)
    own, other = (f"{name} {each.values}" for name, each in zip(names, difference.trails))
    # Only the first few values are kept, and the difference may lie in others.
    numbers = [("values there", own, other)] if len({each.values for each in difference.trails}) > 1 else []
    finding = words.finding(index, _proof(names, index, difference), numbers)
    owners = []
    for line in (finding.location, *finding.related):
        owners.append(lines.owner_among({names[each.side] for each in shown if each.line == line}))
    return dataclasses.replace(finding, owners=tuple(owners))


def _what_each_computes(names: tuple[str, str], difference: OpDifference) -> str:
    own, other = _op_list(_unlike_ops(difference, 0)), _op_list(_unlike_ops(difference, 1))
    openings = {StepPhase.INPUT: "From the same values", StepPhase.UPDATE: "In the update"}
    where = openings.get(difference.phase, f"From the same values in the {difference.phase.value}")
    if not own:
        return f"{where}, only the {names[1]} computes {other}."
    if not other:
        return f"{where}, only the {names[0]} computes {own}."
    if own == other:
        return f"{where}, both runs compute {own}, but of other tensors."
    return f"{where}, the {names[0]} computes {own} and the {names[1]} {other}."


def _op_list(ops: tuple[ShownOp, ...]) -> str:
    named = ", ".join(op.text for op in ops[:_MOST_NAMED])
    return f"{named} and more" if len(ops) > _MOST_NAMED else named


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


def in_inference(models: ModelLayers, comparison: StepComparison) -> list[Finding]:
    """Words each place at which two calls of a model part."""
    named = [(each, _in_a_layer(models, each)) for each in comparison.differences]
    return [_finding(models.names, None, each, words, _lines_of(each)) for each, words in named]


def chart_of(names: tuple[str, str], difference: OpDifference) -> OpChart:
    """Lays the ops of both runs side by side, up to where they part."""
    own, other = difference.trails
    shared = min(len(own.before), len(other.before))
    rows = [OpRow(mine, theirs, differs=False) for mine, theirs in zip(own.before[-shared:], other.before[-shared:])]
    rows += [OpRow(mine, theirs, differs=True) for mine, theirs in itertools.zip_longest(own.ops, other.ops)]
    return OpChart(names, tuple(rows))
