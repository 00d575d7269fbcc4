"""Checks gradients against the slope of the values that they are gradients of."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Callable, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, tensors
from tftrace._graphs.dataflow import Flow
from tftrace._graphs.eager_program import EagerOp, parse
from tftrace._log.events import Location
from tftrace._replay.bench import Bench
from tftrace._replay.differences import Gap, widened
from tftrace._replay.op_runner import RanOp
from tftrace._replay.outcome import GRADIENT, Outcome
from tftrace._replay.subject import Subject
from tftrace._state import places
from tftrace._witness.gradients import CustomGradient

# The step, relative to the size of the input, and the disagreement that counts.
_STEP = {"float64": (1e-6, 1e-3), "float32": (3e-3, 3e-2)}
_MOST_VARIABLES = 8
_OWN_GRADIENT_OUTPUTS = {"backprop", "gradient"}


@dataclass(frozen=True)
class Slip:
    subject: str
    location: Optional[Location]
    variant: str
    stated: float
    measured: float
    hint: Optional[str] = None


def slope_mismatch(
    function: Callable[[Any], Any], point: Any, weights: Any = None, source: Any = None
) -> Optional[tuple[float, float]]:
    """(The tape's slope, the measured slope) along one direction, if the function is smooth there and they differ."""
    step, tolerance = _STEP[point.dtype.name]
    generator = np.random.default_rng(0)
    with tf.GradientTape() as tape:
        tape.watch(point)
        value = function(point)
    if weights is None:
        # Small, so that a gradient which clips what it is given is not mistaken for a wrong one.
        weights = 1e-3 * generator.uniform(0.5, 1.5, value.shape)
        # Passing a gradient on where the value is flat, as through a clip, is a straight-through estimator.
        weights = weights * (function(point + step * (tf.abs(point) + 1) * _uneven(point)) != value).numpy()
    gradient = tape.gradient(value, point if source is None else source, output_gradients=tf.cast(weights, value.dtype))
    if gradient is None or np.array_equal(value, point):
        # A gradient that is withheld, reversed or scaled around an identity is meant.
        return None
    stated = tensors.host_view(tf.convert_to_tensor(gradient)).astype(float)
    at = tensors.host_view(point).astype(float)
    size = step * np.maximum(np.abs(at), 1e-2 * np.abs(at).max(initial=0) or 1e-2)
    for signs in (np.where(stated < 0, -1, 1), generator.choice([-1, 1], at.shape)):
        direction = size * signs * generator.uniform(0.5, 1, at.shape)
        below, above = (tensors.host_view(function(tf.cast(at + s * direction, point.dtype))) for s in (-1, 1))
        middle = tensors.host_view(value).astype(float)
        left, right = np.sum((middle - below) * weights), np.sum((above - middle) * weights)
        measured, claimed = (left + right) / 2, np.sum(stated * direction)
        rounding = 8 * np.finfo(below.dtype).eps * np.sum(np.abs(middle * weights))
        scale = max(np.sum(np.abs(stated * direction)), abs(measured))
        # Unequal sides mean a kink.
        if measured and abs(measured - claimed) > tolerance * scale + 2 * abs(left - right) + rounding:
            length = np.linalg.norm(direction) * np.abs(weights).mean()
            return float(claimed / length), float(measured / length)
    return None


def _uneven(point: Any) -> Any:
    return tf.cast(np.random.default_rng(1).uniform(0.5, 1, point.shape), point.dtype)


def custom_gradient_slips(found: Iterable[CustomGradient]) -> list[Slip]:
    """Runs the user's code, so call it inside a trial."""
    slips = []
    for custom in found:
        floats = [index for index, arg in enumerate(custom.args) if tensors.is_eager(arg) and arg.dtype.name in _STEP]
        pairs = itertools.chain((_check_argument(custom, index) for index in floats), _check_variables(custom))
        if pair := next(filter(None, pairs), None):
            slips.append(Slip(custom.function.__name__, places.locate_code(custom.function.__code__), "custom", *pair))
    return slips


def _check_variables(custom: CustomGradient) -> Iterator[Optional[tuple[float, float]]]:
    """A custom gradient also answers for the variables that its function reads."""
    function = tf.custom_gradient(custom.function)

    def value(variable: Any, point: Any) -> Any:
        variable.assign(point)
        return _as_one(function(*custom.args, **custom.kwargs))

    with tf.GradientTape() as tape:
        custom.function(*custom.args, **custom.kwargs)
    for variable in [found for found in tape.watched_variables() if found.dtype.name in _STEP][:_MOST_VARIABLES]:
        start = variable.read_value()
        pair = slope_mismatch(functools.partial(value, variable), start, source=variable)
        variable.assign(start)
        yield pair


def _check_argument(custom: CustomGradient, index: int) -> Optional[tuple[float, float]]:
    function = tf.custom_gradient(custom.function)
    wide = [tf.cast(a, tf.float64) if tensors.is_eager(a) and a.dtype == tf.float32 else a for a in custom.args]
    for args in (wide, list(custom.args)):

        def value(point: Any, args: list[Any] = args) -> Any:
            return _as_one(function(*args[:index], point, *args[index + 1 :], **custom.kwargs))

        try:
            return slope_mismatch(value, args[index])
        except (TypeError, ValueError, tf.errors.OpError):
            # It mixes its argument with float32 values of its own.
            continue
    return None


def _as_one(outputs: Any) -> Any:
    first, *rest = tf.nest.flatten(outputs)
    alike = [output for output in rest if output.dtype == first.dtype]
    return tf.concat([tf.reshape(output, [-1]) for output in (first, *alike)], 0) if alike else first


def fused_op_slips(flow: Flow, losses: list[int]) -> list[Slip]:
    """Ops that compute their own gradient along with their value may assume things about their inputs."""
    fused = [op for op in flow.ancestors(losses) if computes_own_gradient(op.type)]
    slips = []
    for op in {(op.type, op.location): op for op in map(rerunnable, fused) if op}.values():
        weights = _upstream(flow, op, losses)
        if weights is not None and (pair := _check_op(op, weights)):
            slips.append(Slip(op.type, op.location, "op", *pair, _hint(op)))
    return slips


def _check_op(op: EagerOp, weights: np.ndarray) -> Optional[tuple[float, float]]:
    wide = {tensors.key_of(t): tf.cast(t, tf.float64) for t in op.input_values if t.dtype.is_floating}
    return slope_mismatch(lambda point: op.rerun({**wide, op.inputs[0]: point})[0], wide[op.inputs[0]], weights)


def computes_own_gradient(op_type: str) -> bool:
    definition = internals.op_def(op_type)
    return definition is not None and any(arg.name in _OWN_GRADIENT_OUTPUTS for arg in definition.output_arg[1:])


def rerunnable(op: Any) -> Optional[EagerOp]:
    if isinstance(op, RanOp) and op.type != "Const":
        call = (None, None, op.type, op.input_values, op.attrs)
        op = parse((False, call, list(op.output_values), op.stack()), op.position)[-1]
    return op if isinstance(op, EagerOp) and not functions.is_stateful(op.type) else None


def _upstream(flow: Flow, op: EagerOp, losses: list[int]) -> Optional[np.ndarray]:
    """How much the loss depends on each element of the op's value: a row that is masked out does no harm."""
    on_the_way = set(flow.ancestors(losses))
    values = {op.outputs[0]: op.output_values[0]}
    with tf.GradientTape() as tape:
        tape.watch(op.output_values[0])
        for later in filter(None, map(rerunnable, flow.descendants(op.outputs[:1], on_the_way.__contains__))):
            values.update(zip(later.outputs, later.rerun(values)))
    targets = [values[key] for key in losses if key in values]
    gradient = tape.gradient(targets, op.output_values[0]) if targets else None
    return None if gradient is None else widened(tensors.host_view(tf.convert_to_tensor(gradient))).astype(float)


def _hint(op: EagerOp) -> Optional[str]:
    if op.type != "SoftmaxCrossEntropyWithLogits":
        return None
    sums = widened(tensors.host_view(op.input_values[1])).sum(axis=-1)
    return (
        f"{op.type} needs each row of labels to sum to 1, and here they sum to between {sums.min():.3g} "
        f"and {sums.max():.3g}"
    )


def loss_keys(outcome: Outcome) -> list[int]:
    return [result.key for result in outcome.results.values() if result.role == "loss" and result.key is not None][:1]


def arbitrate(bench: Bench, subject: Subject, gaps: list[Gap], eager: Outcome, graph: Outcome) -> dict[str, str]:
    """Where the loss is the same and its gradients are not, asks which gradient fits the loss."""
    slips = fused_op_slips(eager.flow, loss_keys(eager)) + fused_op_slips(graph.flow, loss_keys(graph))
    facts = {"hint": slips[0].hint} if slips and slips[0].hint else {}
    gap = next(gap for gap in gaps if gap.role == GRADIENT)
    one, other = gap.first.array, gap.second.array
    if one is None or other is None or not np.isfinite(gap.size):
        return facts
    direction = (widened(one) - widened(other)) / gap.size
    losses = [_loss_nudged(bench, subject, gap.name.removeprefix("gradient of "), sign * direction) for sign in (-1, 1)]
    if losses[0] is None or losses[1] is None:
        return facts
    measured = (losses[1] - losses[0]) / (2 * _STEP["float32"][0])
    errors = [abs(float(np.vdot(widened(gradient), direction)) - measured) for gradient in (one, other)]
    if min(errors) < 0.2 * max(errors):
        facts["right_side"] = "eager" if errors[0] < errors[1] else "graph"
    return facts


def _loss_nudged(bench: Bench, subject: Subject, source: str, direction: np.ndarray) -> Optional[float]:
    def nudged(value: Any) -> Any:
        return value + tf.cast(_STEP["float32"][0] * direction, value.dtype)

    tape = subject.outer_tape
    with bench.trial(subject) as trial:
        if tape is not None and source in tape.sources:
            leaves = [nudged(leaf) if i == tape.sources[source] else leaf for i, leaf in enumerate(tape.leaves)]
            outcome = trial.python(lambda: tape.run(subject.function, leaves))[0]
        else:
            held = [
                pair for pair in subject.witness.variables or () if bench.names.get(tensors.key_of(pair[0])) == source
            ]
            if not held:
                return None
            trial.set_variables([(handle, nudged(value)) for handle, value in held])
            outcome = bench.eager_in(trial, subject)
    loss = outcome.results.get("loss")
    return None if loss is None or loss.array is None else float(widened(loss.array).sum())
