"""wrong-gradient: checks gradients against the slope of the values that they are gradients of."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Callable, NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, op_traits, tensors
from tftrace._compat.aliases import Nest, Tensor, TensorKey, Variable
from tftrace._graphs.dataflow import Flow
from tftrace._graphs.eager_program import EagerOp
from tftrace._log import causes
from tftrace._log.events import Location
from tftrace._log.evidence import Observation
from tftrace._replay.arrays import distance, widened
from tftrace._replay.experiments.reporter import Reporter, on_real_input
from tftrace._replay.ops.draws import Reseeding
from tftrace._replay.ops.kernels import TENSOR_FLOAT_EPSILON
from tftrace._replay.ops.runner import RunOptions, rerunnable
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._replay.running.replayer import Replayer
from tftrace._replay.running.scope import Scope
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._state import places
from tftrace._witness.gradients import CustomGradient
from tftrace._witness.recorded import Recorded

_MOST_VARIABLES = 8
# Two runs of a block that are this close, for their size, may differ only in the order of their sums.
_STEADY = 0.02
# An op that has an output of this name computes its own gradient along with its value.
_OWN_GRADIENT_OUTPUTS = {"backprop", "gradient"}


class WrongGradient(NamedTuple):
    """A cause, and its line."""

    cause: causes.Cause
    location: Optional[Location]
    related: tuple[Location, ...] = ()


class Precision(NamedTuple):
    """How finely a slope can be measured in one dtype."""

    # Relative to the size of the input.
    step: float
    # The disagreement that counts.
    tolerance: float


PRECISIONS = {"float64": Precision(1e-6, 1e-3), "float32": Precision(3e-3, 3e-2)}
_TENSOR_FLOAT = Precision(5e-2, 6e-2)


class Slopes(NamedTuple):
    """Holds what the tape says and what finite differences measure, along one direction."""

    stated: float
    measured: float


def in_call(replayer: Replayer, reporter: Reporter, call: PreparedCall, eager: Outcome, graph: Outcome) -> None:
    """Checks the custom gradients and the fused ops of a call in which eager code agrees with the graph."""
    if eager.loss is None:
        return
    found = []
    if eager.custom_gradients:
        with replayer.scope(call) as scope:
            found = _custom_gradients(replayer.sandbox, scope, eager.custom_gradients.values())
    if _may_misuse_a_fused_op(replayer, call, eager, graph):
        found += fused_ops_in(replayer.eager(call, log=True))
    _report(reporter, call, found)


def _may_misuse_a_fused_op(replayer: Replayer, call: PreparedCall, eager: Outcome, graph: Outcome) -> bool:
    """Says whether the fused ops need a logged eager run.

    Where the graph has the same fused ops, they are tried there first, since it runs without any Python.
    """
    fused = set(filter(_computes_own_gradient, eager.ops.types))
    if not fused:
        return False
    if graph.loss is None or not fused <= graph.ops.types:
        return True
    logged = replayer.interpreted(call, log=True)
    losses = [] if logged.loss is None or logged.loss.key is None else [logged.loss.key]
    by_line = {(op.type, op.location): op for op in logged.flow.ancestors(losses) if op.type in fused}
    if {op_type for op_type, _ in by_line} != fused:
        return True
    for op in map(rerunnable, by_line.values()):
        # A graph may hand the op's value on in a way that a tape cannot follow, as through a variable.
        weights = None if op is None else _upstream(logged.flow, op, losses)
        if op is None or weights is None or _check_op(op, weights):
            return True
    return False


def in_graph(replayer: Replayer, reporter: Reporter, call: PreparedCall, graph: Outcome) -> None:
    """Checks the fused ops of a call that has no Python, and so no custom gradients."""
    if graph.loss is not None and any(map(_computes_own_gradient, graph.ops.types)):
        _report(reporter, call, fused_ops_in(replayer.interpreted(call, log=True)))


def _report(reporter: Reporter, call: PreparedCall, found: list[WrongGradient]) -> None:
    basis, number = on_real_input(Observation(), call), call.witness.call
    for cause, location, related in found:
        reporter.report(cause, basis, location, related=related, made_up_input=call.is_made_up, on_call=number)


def in_eager_code(sandbox: Sandbox, reporter: Reporter, recorded: Recorded) -> None:
    """Checks the custom gradients and the fused ops of the first eager steps."""
    with Scope(sandbox).entered() as scope:
        found = _custom_gradients(sandbox, scope, recorded.custom_gradients)
    for step in recorded.first_eager_steps:
        found += _fused_ops(step.program, list(map(tensors.key_of, step.targets)))
    for cause, location, related in found:
        reporter.report(cause, Observation(), location, related=related)


def _custom_gradients(sandbox: Sandbox, scope: Scope, customs: Collection[CustomGradient]) -> list[WrongGradient]:
    check = functools.partial(_check_custom, sandbox.multiplies_coarsely)
    written = [custom for custom in customs if custom.recomputed_at is None]
    found = scope.evaluate(lambda: list(filter(None, map(check, written))))[1] or []
    return [*found, *filter(None, (_check_recomputed(scope, custom) for custom in customs if custom.recomputed_at))]


def _check_recomputed(scope: Scope, custom: CustomGradient) -> Optional[WrongGradient]:
    """Reports a recomputed block that gives another result each time.

    The backward pass runs the block again, and takes it for granted that this gives the same.
    """

    def run_twice() -> list[np.ndarray]:
        return [tensors.host_view(_as_one(custom.function(*custom.args, **custom.kwargs))) for _ in range(2)]

    outcome, results = scope.evaluate(run_twice, RunOptions(log=True))
    # A block that seeds its own draws repeats them, though the bits that a replay gives it do not.
    if results is None or any(isinstance(item, Reseeding) for item in outcome.ops.draws):
        return None
    change, scale = distance(*results)
    if change <= _STEADY * scale:
        return None
    draw = next((op for op in outcome.ops.log or () if op_traits.draws_numbers(op.type)), None)
    function, instance = functions.innermost(custom.function)
    name = function.__name__ if instance is None else type(instance).__name__
    cause = causes.UnsteadyBlock(name, draw.type if draw else None, float(change))
    assert custom.recomputed_at is not None
    return WrongGradient(cause, (draw and draw.location) or custom.recomputed_at, (custom.recomputed_at,))


def _check_custom(coarse: bool, custom: CustomGradient) -> Optional[WrongGradient]:
    floats = [index for index, arg in enumerate(custom.args) if tensors.is_eager(arg) and arg.dtype.name in PRECISIONS]
    checks = itertools.chain(
        (_check_argument(custom, index, coarse) for index in floats), _check_variables(custom, coarse)
    )
    slopes = next(filter(None, checks), None)
    if slopes is None:
        return None
    cause = causes.WrongCustomGradient(custom.function.__name__, stated=slopes.stated, measured=slopes.measured)
    return WrongGradient(cause, places.locate_code(custom.function.__code__))


def _check_argument(custom: CustomGradient, index: int, coarse: bool) -> Optional[Slopes]:
    function = tf.custom_gradient(custom.function)

    def value(args: Sequence[Nest], point: Tensor) -> Tensor:
        return _as_one(function(*args[:index], point, *args[index + 1 :], **custom.kwargs))

    for args in ([_widened(arg) for arg in custom.args], custom.args):
        try:
            return slope_mismatch(functools.partial(value, args), args[index], coarse_products=coarse)
        except (TypeError, ValueError, tf.errors.OpError):
            # It mixes its argument with float32 values of its own.
            continue
    return None


def _widened(value: Nest) -> Nest:
    return tf.cast(value, tf.float64) if tensors.is_eager(value) and value.dtype == tf.float32 else value


def _check_variables(custom: CustomGradient, coarse: bool) -> Iterator[Optional[Slopes]]:
    """Checks a custom gradient for the variables that its function reads."""
    function = tf.custom_gradient(custom.function)

    def value(variable: Variable, point: Tensor) -> Tensor:
        variable.assign(point)
        return _as_one(function(*custom.args, **custom.kwargs))

    with tf.GradientTape() as tape:
        custom.function(*custom.args, **custom.kwargs)
    variables = [variable for variable in tape.watched_variables() if variable.dtype.name in PRECISIONS]
    for variable in variables[:_MOST_VARIABLES]:
        start = variable.read_value()
        slopes = slope_mismatch(functools.partial(value, variable), start, source=variable, coarse_products=coarse)
        variable.assign(start)
        yield slopes


def _as_one(outputs: Nest) -> Tensor:
    first, *rest = tf.nest.flatten(outputs)
    alike = [output for output in rest if output.dtype == first.dtype]
    if not alike:
        return first
    return tf.concat([tf.reshape(output, [-1]) for output in (first, *alike)], 0)


def _computes_own_gradient(op_type: str) -> bool:
    definition = internals.op_def(op_type)
    return definition is not None and any(arg.name in _OWN_GRADIENT_OUTPUTS for arg in definition.output_arg[1:])


def fused_ops_in(logged: Outcome) -> list[WrongGradient]:
    """Checks the fused ops behind the loss of a logged run."""
    return [] if logged.loss is None or logged.loss.key is None else _fused_ops(logged.flow, [logged.loss.key])


def _fused_ops(flow: Flow, losses: list[TensorKey]) -> list[WrongGradient]:
    """Checks the ops that compute their own gradient, since they may assume things about their inputs."""
    fused = filter(None, (rerunnable(op) for op in flow.ancestors(losses) if _computes_own_gradient(op.type)))
    found = []
    for op in {(op.type, op.location): op for op in fused}.values():
        weights = _upstream(flow, op, losses)
        if weights is not None and (slopes := _check_op(op, weights)):
            cause = causes.WrongOpGradient(op.type, _label_sums(op), stated=slopes.stated, measured=slopes.measured)
            found.append(WrongGradient(cause, op.location))
    return found


def _check_op(op: EagerOp, weights: np.ndarray) -> Optional[Slopes]:
    wide = {tensors.key_of(t): tf.cast(t, tf.float64) for t in op.input_values if t.dtype.is_floating}
    return slope_mismatch(lambda point: op.rerun({**wide, op.inputs[0]: point})[0], wide[op.inputs[0]], weights)


def _upstream(flow: Flow, op: EagerOp, losses: list[TensorKey]) -> Optional[np.ndarray]:
    """Returns how much the loss depends on each element of the op's value. A row that is masked out does no harm."""
    on_the_way = set(flow.ancestors(losses))
    values = {op.outputs[0]: op.output_values[0]}
    with tf.GradientTape() as tape:
        tape.watch(op.output_values[0])
        for later in filter(None, map(rerunnable, flow.descendants(op.outputs[:1], on_the_way.__contains__))):
            values.update(zip(later.outputs, later.rerun(values)))
    targets = [values[key] for key in losses if key in values]
    gradient = tape.gradient(targets, op.output_values[0]) if targets else None
    return None if gradient is None else widened(tensors.host_view(tf.convert_to_tensor(gradient))).astype(float)


def _label_sums(op: EagerOp) -> Optional[causes.LabelSums]:
    """Returns the sums of the labels, if the op needs rows that sum to 1 and got others."""
    if op.type != "SoftmaxCrossEntropyWithLogits":
        return None
    sums = widened(tensors.host_view(op.input_values[1])).sum(axis=-1)
    return None if np.allclose(sums, 1, atol=1e-3) else causes.LabelSums(op.type, float(sums.min()), float(sums.max()))


def slope_mismatch(
    function: Callable[[Tensor], Tensor],
    point: Tensor,
    weights: Optional[np.ndarray] = None,
    source: Union[Tensor, Variable, None] = None,
    coarse_products: bool = False,
) -> Optional[Slopes]:
    """Returns both slopes if the function is smooth at the point and its gradient is not its measured slope.

    `weights` say how much each element of the value counts. `source` is what to differentiate by, if not the point.
    """
    is_coarse = coarse_products and point.dtype == tf.float32
    step, tolerance = _TENSOR_FLOAT if is_coarse else PRECISIONS[point.dtype.name]
    generator = np.random.default_rng(0)
    with tf.GradientTape() as tape:
        tape.watch(point)
        value = function(point)
    if weights is None:
        # Small, so that a gradient which clips what it is given is not mistaken for a wrong one.
        weights = 1e-3 * generator.uniform(0.5, 1.5, value.shape)
        # Passing a gradient on where the value is flat, as through a clip, is a straight-through estimator.
        uneven = tf.cast(np.random.default_rng(1).uniform(0.5, 1, point.shape), point.dtype)
        weights = weights * (function(point + step * (tf.abs(point) + 1) * uneven) != value).numpy()
    gradient = tape.gradient(value, point if source is None else source, output_gradients=tf.cast(weights, value.dtype))
    if gradient is None or np.array_equal(value, point):
        # A gradient that is withheld, reversed or scaled around an identity is meant.
        return None
    stated = tensors.host_view(tf.convert_to_tensor(gradient)).astype(float)
    at, middle = tensors.host_view(point).astype(float), tensors.host_view(value).astype(float)
    size = step * np.maximum(np.abs(at), 1e-2 * np.abs(at).max(initial=0) or 1e-2)
    for signs in (np.where(stated < 0, -1, 1), generator.choice([-1, 1], at.shape)):
        direction = size * signs * generator.uniform(0.5, 1, at.shape)
        below = tensors.host_view(function(tf.cast(at - direction, point.dtype)))
        above = tensors.host_view(function(tf.cast(at + direction, point.dtype)))
        left, right = np.sum((middle - below) * weights), np.sum((above - middle) * weights)
        measured, claimed = (left + right) / 2, np.sum(stated * direction)
        scale = max(np.sum(np.abs(stated * direction)), abs(measured))
        rounding = 8 * np.finfo(below.dtype).eps * np.sum(np.abs(middle * weights))
        if is_coarse:
            # These errors are independent, and so mostly cancel in the sum.
            rounding += 8 * TENSOR_FLOAT_EPSILON * np.linalg.norm(middle * weights)
        # Unequal sides mean a kink.
        kink = 2 * abs(left - right)
        if measured and abs(measured - claimed) > tolerance * scale + kink + rounding:
            length = np.linalg.norm(direction) * np.abs(weights).mean()
            return Slopes(float(claimed / length), float(measured / length))
    return None
