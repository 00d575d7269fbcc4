"""loss-broadcast, loss-reduction, regularization and loss-definition."""

import itertools
from typing import Optional

import numpy as np

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import matching, rows, wording
from tftrace._explain.two_runs.optimizer import rate_ratio, update_ratio
from tftrace._explain.two_runs.pair import Pair, distance, size
from tftrace._explain.two_runs.run import Step
from tftrace._explain.two_runs.wording import alternate, loss_lines, shape_text
from tftrace._log import sketches
from tftrace._log.comparison import LossOp, Penalty

_ELEMENTWISE = {"Add", "AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "SquaredDifference", "Maximum", "Minimum", "Pow"}
_ELEMENTWISE |= {"SelectV2", "Xlogy", "Xdivy", "MulNoNan"}
_REDUCING = {"Sum", "Mean", "RealDiv", "DivNoNan", "L2Loss"}
# Every way of writing a loss has some of these, so they tell nothing.
_GENERIC = _REDUCING | {"Add", "AddV2", "AddN", "Sub", "Mul", "Neg", "Pack", "Reshape", "Squeeze", "ExpandDims"}
_GENERIC |= {"StridedSlice", "Fill", "BroadcastTo"}


def _ops(step: Step) -> list[LossOp]:
    return [op for forward in step.passes for op in forward.loss_ops]


def _mixes_rows(op: LossOp, count: Optional[int]) -> bool:
    """Whether the op lines the batch axis of one operand up with another axis of the other."""
    if op.type not in _ELEMENTWISE or len(op.input_shapes) < 2 or not op.input_shapes[0] or not op.input_shapes[1]:
        return False
    first, second = op.input_shapes[0], op.input_shapes[1]
    if len(first) != len(second) and first[0] == second[0] == count != 1 and count is not None:
        return True
    axes = list(itertools.zip_longest(first[::-1], second[::-1], fillvalue=1))
    grown = [{b for a, b in axes if a == 1 != b}, {a for a, b in axes if b == 1 != a}]
    return bool({count if n is None else n for n in grown[0]} & {count if n is None else n for n in grown[1]})


def broadcast(pair: Pair, index: int) -> Optional[Finding]:
    for run, step, other, other_step in pair.sides(index):
        own, others = ([op for op in _ops(s) if _mixes_rows(op, s.rows)] for s in (step, other_step))
        if own and (not others or (len(own) > len(others) and own[0].location != others[0].location)):
            op = own[0]
            first, second, result = (shape_text(shape, step.rows) for shape in (*op.input_shapes, op.shape))
            message = (
                f"In the {run.name}'s loss, {op.type} combines shapes {first} and {second}, which broadcast to "
                f"{result}: each row is paired with the values of other rows. The {other.name} keeps rows apart."
            )
            fix = "Give both operands the same shape, with tf.squeeze(..., -1) on one or [:, None] on the other."
            lines = [
                op.location,
                *wording.hints(pair, "shape"),
                *alternate(loss_lines(other, other_step), loss_lines(run, step)),
            ]
            numbers = wording.step_numbers(pair, index)
            return wording.finding("loss-broadcast", f"{first} with {second}", message, fix, lines, index, numbers)
    return None


def _penalties(step: Step) -> list[Penalty]:
    return [penalty for forward in step.passes for penalty in forward.penalties]


def _penalized(pair: Pair, index: int) -> tuple[frozenset[int], frozenset[int]]:
    """In each run, by the candidate's keys."""
    own, other = ({key for penalty in _penalties(step) for key in penalty.variables} for step in pair.steps(index))
    return frozenset(own & pair.matched.keys()), frozenset(key for key in pair.matched if pair.matched[key] in other)


def loss_factor(pair: Pair, index: int) -> Optional[float]:
    """By how much the candidate's loss is scaled, where that is all that its main term differs by."""
    own, other = pair.steps(index)
    ratio = own.loss / other.loss if own.loss and other.loss else None
    if own.is_split or other.is_split:
        moved = update_ratio(pair, index, index + 1)
        on_replicas = any(part.gradient.site.replica for part in own.parts + other.parts)
        pieces = len(own.parts) / len(other.parts)
        return ratio if pair.close(ratio, moved, 100) or (on_replicas and pair.close(ratio, pieces, 10)) else None
    penalized = frozenset().union(*_penalized(pair, index))
    # A penalty has no slope at zero, where biases start.
    weights = pair.candidate.weights.get(index, {})
    pulled = frozenset(key for key in penalized if key not in weights or weights[key].any())
    factor = pair.common_factor(index) or pair.common_factor(index, pulled)
    return factor if penalized or pair.close(ratio, factor, 10) else None


def reduction(pair: Pair, index: int, factor: Optional[float]) -> Optional[Finding]:
    if factor is None or pair.close(factor, 1.0, 10):
        return None
    return _reduction(pair, index, factor, "gradients")


def _reduction(pair: Pair, index: int, factor: float, what: str) -> Finding:
    run, step, other, other_step = pair.sides(index)[factor < 1]
    larger, count = max(factor, 1 / factor), step.rows
    shape = step.parts[0].gradient.target_shape
    sizes = {n for op in _ops(step) + _ops(other_step) for dims in op.input_shapes for n in (dims or ())[1:] if n}
    fix = "Reduce the loss alike in both runs; fit takes the mean over all its elements (tf.reduce_mean)."
    if step.is_split and step.parts[-1].gradient.site.replica:
        why = f"each of its {len(step.parts)} replicas averages over its own rows, and their gradients are then summed"
        fix = "Divide by the global batch size on each replica, with tf.nn.compute_average_loss."
    elif step.is_split and pair.close(larger, len(step.parts), 100):
        why = f"it adds up the gradients of {len(step.parts)} pieces of the batch and does not average them"
        fix = "Divide each piece's loss by the number of pieces."
    elif shape and pair.close(larger, float(np.prod([n or 1 for n in shape])), 10):
        why = f"its loss has shape {shape} and the tape sums it, where the {other.name} takes the mean"
    elif count and pair.close(larger, count, 10):
        why = f"it sums over the {count} rows of the batch, where the {other.name} takes the mean"
    elif any(pair.close(larger, n, 10) for n in sizes):
        why = f"it sums over an axis of size {round(larger)}, where the {other.name} takes the mean"
    elif count and any(pair.close(larger, n * count, 10) for n in sizes):
        why = f"it sums over all {round(larger)} elements, where the {other.name} takes the mean"
    else:
        why = "it scales the same loss by a constant, or divides its sum by another count, such as a fixed batch size,"
        why += " the sum of the weights or the number of unmasked elements"
    message = (
        f"At step {index} the {pair.candidate.name}'s {what} are {wording.times(factor)} the "
        f"{pair.reference.name}'s. The {run.name}'s are the larger: {why}."
    )
    reducing = [[op.location for op in reversed(_ops(s)) if op.type in _REDUCING] for s in (step, other_step)]
    own, others = loss_lines(run, step), loss_lines(other, other_step)
    own, others = ([*(line for line in first if line in rest), *rest] for first, rest in zip(reducing, (own, others)))
    sides = (own, others) if factor > 1 else (others, own)
    lines = [*alternate(*sides)[:2], *wording.hints(pair, "reduction"), *alternate(*sides)]
    return wording.finding("loss-reduction", "loss", message, fix, lines, index, wording.step_numbers(pair, index))


def partial_reduction(pair: Pair, index: int) -> Optional[Finding]:
    """One of several terms is summed, which shows in the variables that no other term reaches."""
    steps = pair.steps(index)
    shapes = {
        op.input_shapes[0] for step in steps for op in _ops(step) if op.type in ("Sum", "Mean") and op.input_shapes
    }
    sizes = [[steps[0].rows or 1 if n is None else n for n in shape] for shape in shapes if shape]
    counts = {int(n) for dims in sizes for n in (dims[0], dims[-1], np.prod(dims), np.prod(dims[1:]))}
    if any("loss_weights" in line.source for line in wording.hints(pair, "loss_choice")):
        return None
    for factor in (n**power for n in sorted(counts) if n > 2 for power in (1.0, -1.0)):
        gaps = pair.gradient_gaps(index, factor)
        scaled = [key for key, gap in gaps.items() if gap < pair.tolerance and min(pair.norm_pairs(index)[key]) > 1e-6]
        if scaled:
            names = wording.listed(wording.short(pair.candidate.variables[key].name) for key in scaled)
            return _reduction(pair, index, factor, f"gradients of {names}")
    return None


def unreduced(pair: Pair, index: int) -> Optional[Finding]:
    """Seen from shapes alone, where another cause keeps the numbers from being compared."""
    own, other = (float(np.prod([n or 1 for n in s.parts[0].gradient.target_shape or ()])) for s in pair.steps(index))
    averages = any(op.type in ("Mean", "DivNoNan") for op in _ops(pair.steps(index)[own > other])[-3:])
    undone = pair.close(own / other * (rate_ratio(pair, index) or 1.0), 1.0, 10)
    return reduction(pair, index, own / other) if min(own, other) == 1 and averages and not undone else None


def regularization(pair: Pair, index: int, factor: float = 1.0, by_numbers: bool = True) -> Optional[Finding]:
    own, other = _penalized(pair, index)
    penalized, steps = own | other, pair.steps(index)
    gaps = pair.gradient_gaps(index, factor) if by_numbers else {}
    differing = {key for key, gap in gaps.items() if gap > pair.tolerance}
    only_penalized = bool(differing) and differing <= penalized and differing != gaps.keys()
    decays = bool(differing) and _is_along_weights(pair, index, differing, factor)
    if not (decays or only_penalized or (own != other and (not by_numbers or differing <= penalized))):
        return None
    side = int(len(other) > len(own))
    run, step, other_run, other_step = pair.sides(index)[side]
    affected = own ^ other or differing
    names = wording.listed(
        wording.short(info.name) for key, info in pair.candidate.variables.items() if key in affected
    )
    regularizers = [
        (call, f"{call.name} has {name}={text}")
        for call in step.layers
        for name, text in call.settings.items()
        if name.endswith("_regularizer") and text != "None"
    ]
    if own != other:
        message = f"The {run.name}'s loss has a regularization term on {names}, which the {other_run.name}'s lacks."
        message += f" Its layer {regularizers[0][1]}." if regularizers else ""
        fix = "Differentiate the same total in both runs. fit adds sum(model.losses); a loop must add it itself."
    else:
        message = f"The main losses match, but the regularization penalty on {names} has another strength or form."
        changed = [
            row
            for a, b in matching.match_layers(*(s.layers for s in steps))
            for row in matching.differing_settings(a.settings, b.settings)
        ]
        message += "".join(
            f" {name} is {a} against {b}." for name, a, b in changed[:1] if name.endswith("_regularizer")
        )
        fix = (
            "Add each penalty once, with the same factor. tf.nn.l2_loss is half the sum of squares; Keras's L2 is all."
        )
    fit = run.fit_at(step)
    written = [penalty.location for penalty in _penalties(step) if not (fit and penalty.location == fit.location)]
    source = [*written, *(call.created_at for call, _ in regularizers)]
    lines = [*loss_lines(other_run, other_step)[:1], *source[:1], *wording.hints(pair, "penalty")]
    lines += [other_step.parts[0].gradient.site.location, *loss_lines(run, step)]
    return wording.finding("regularization", names, message, fix, lines, index, wording.step_numbers(pair, index))


def _is_along_weights(pair: Pair, index: int, keys: set[int], factor: float) -> bool:
    """Whether the gradients differ by a multiple of the weights, as an L2 penalty makes them."""
    (own, other), weights = (step.tensors for step in pair.steps(index)), pair.candidate.weights.get(index, {})
    for key in keys:
        partner = other.get(pair.matched[key])
        if key not in own or key not in weights or partner is None or partner.size != own[key].size:
            return False
        apart, values = sketches.of_weights(own[key].ravel() - factor * partner.ravel()), weights[key].astype(float)
        if apart.shape != values.shape or not values.any():
            return False
        if distance(apart, values * (apart @ values) / (values @ values)) > 0.02 * size(apart):
            return False
    return any(weights[key].size > 2 for key in keys)


def definition(pair: Pair, index: int) -> Optional[Finding]:
    """None where the losses have the same value and nothing shows why their gradients do not."""
    steps = pair.steps(index)
    kinds = [dict.fromkeys(op.type.replace("SquaredDifference", "Square") for op in _ops(step)) for step in steps]
    only = [[kind for kind in own if kind not in other and kind not in _GENERIC] for own, other in (kinds, kinds[::-1])]
    if pair.close(steps[0].loss, steps[1].loss):
        if not any("StopGradient" in kinds for kinds in only):
            return None
        message = f"The losses match at step {index}, but only one run's has a stop_gradient."
    else:
        known = "The predictions" if pair.same_predictions(index) else "As far as they were kept, the weights"
        message = f"{known} and the labels match at step {index}, but the losses are different functions of them."
    fix = "Compute the loss with the same function and arguments in both runs."
    lines = []
    extras = [sum(not table.is_input for table in rows.tables_of(step)) for step in steps]
    for side, (run, step, other, other_step) in enumerate(pair.sides(index)):
        given = [name for name in ("class_weight", "sample_weight") if run.fit_argument(step, name)]
        if extras[side] > extras[1 - side] > 0 or (given and not any(other.fit_argument(other_step, n) for n in given)):
            ignored = f"; the {other.name}'s does not" if extras[side] > extras[1 - side] else ""
            message += (
                f" The {run.name}'s loss applies {wording.listed(given) or 'a weight or mask'} to each row{ignored}."
            )
            fix = "Weight the rows alike in both runs. A train_step must pass sample_weight on to compute_loss."
            lines = [*loss_lines(other, other_step)[:1], wording.training_line(run, step)]
        if only[side]:
            message += f" Only the {run.name}'s uses {wording.listed(only[side])}."
    if sum(any("CrossEntropyWithLogits" in kind or kind == "Log1p" for kind in kinds) for kinds in only) == 1:
        message += " One run takes the outputs as logits and the other as probabilities: check from_logits."
    written = [wording.own_hints(run, other, "loss_choice") for run, _, other, _ in pair.sides(index)]
    message += "".join(map(wording.quoted, pair.runs, written))
    own, others = (loss_lines(run, step) for run, step, _, _ in pair.sides(index))
    lines += [*alternate(*written)[:2], *alternate(own, others)]
    return wording.finding("loss-definition", "loss", message, fix, lines, index, wording.step_numbers(pair, index))
