"""Walks back through a log of ops, from a value that is not finite to the op that made it so."""

from typing import NamedTuple, Optional, Union

import msgspec
import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import TensorKey
from tftrace._graphs.dataflow import PASSING, Flow, Node, carries_values
from tftrace._graphs.eager_program import EagerOp
from tftrace._log import causes
from tftrace._log.causes import NotFinite, Phase
from tftrace._log.events import Location
from tftrace._replay.engine.arrays import excerpt, not_finite, widened
from tftrace._replay.engine.op_log import RanOp
from tftrace._replay.engine.outcome import Role

# Ops whose slope is infinite or undefined somewhere.
_SINGULAR = (
    *("Sqrt", "Rsqrt", "Log", "Log1p", "Pow", "RealDiv", "Div", "Reciprocal", "Acos", "Asin", "Atanh", "Acosh"),
    *("Atan2", "Xlogy", "Exp", "Svd", "SelfAdjointEigV2", "Cholesky", "MatrixInverse", "EuclideanNorm"),
)
# Ops whose names start so hand on a value from somewhere else.
_FETCHES = ("Iterator", "Optional", "TensorList", "ResourceGather")
# How many ops a backward op may lie from the forward tensors that it belongs to.
_DEEPEST_GRADIENT = 4

LoggedOp = Union[RanOp, EagerOp]


class Origin(NamedTuple):
    """A cause, and its lines."""

    cause: causes.FirstNonFinite
    location: Optional[Location]
    related: tuple[Optional[Location], ...] = ()
    # The places in the log of the op that the cause names, and of the one that made the value, if that is another.
    positions: tuple[int, ...] = ()


def trace_back(flow: Flow, key: TensorKey, reached: str, role: Role, losses: list[TensorKey]) -> Optional[Origin]:
    """`key` is the spoiled result, which has this `role` and is called `reached`."""
    chain = [op for op in flow.ancestors([key], _passes_it_on) if not_finite([*_inputs(op), *op.output_values])]
    if not chain:
        return None
    first = op = chain[0]
    turning = [other for other in chain if _turns_inf_into_nan(other)]
    if _only_hands_on(first) or not_finite(_inputs(first)):
        is_literal = first.type == "Const" or any(
            not np.ndim(value) and not_finite([value]) for value in _inputs(first)
        )
        if is_literal and not turning and role is Role.VARIABLE:
            # A variable that is filled with NaN or Inf on purpose.
            return None
        is_weight = first.type in ("ReadVariableOp", "ResourceGather")
        if is_weight or not (is_literal and turning):
            return _from_outside(chain, Phase.WEIGHT if is_weight else Phase.INPUT, reached)
        # An Inf that was written on purpose, such as a mask, does harm only where it turns into NaN.
        op = turning[0]
    cause = causes.FirstNonFinite(
        phase=Phase.FORWARD,
        op=op.type,
        value=not_finite(op.output_values) or NotFinite.NAN,
        reached=reached,
        operands=_operands(op),
        in_float16=any(tensor.dtype == tf.float16 for tensor in op.output_values),
    )
    forward = set(flow.ancestors(losses))
    if role is Role.LOSS or op in forward:
        return Origin(cause, op.location, (first.location, *(other.location for other in turning[:1])), (op.position,))
    if role is Role.VARIABLE:
        return Origin(msgspec.structs.replace(cause, phase=Phase.UPDATE), op.location, (), (op.position,))
    source = _differentiated(flow, op, forward) or op
    cause = msgspec.structs.replace(cause, phase=Phase.BACKWARD, op=source.type, backward_op=op.type)
    return Origin(cause, source.location, (op.location,), (source.position, op.position))


def _from_outside(chain: list[LoggedOp], phase: Phase, reached: str) -> Origin:
    """No op made the value, so the first one that computes with it is shown."""
    first = chain[0]
    user = next((op for op in chain if not _only_hands_on(op)), first)
    value = not_finite([*_inputs(first), *first.output_values]) or NotFinite.NAN
    return Origin(causes.FirstNonFinite(phase, user.type, value, reached), user.location, (), (user.position,))


def _only_hands_on(op: LoggedOp) -> bool:
    return op.type in PASSING or op.type.startswith(_FETCHES)


def _turns_inf_into_nan(op: LoggedOp) -> bool:
    return not_finite(op.output_values) is NotFinite.NAN and not_finite(_inputs(op)) is NotFinite.INF


def _passes_it_on(op: Node) -> bool:
    """Its output is not finite, or cannot be looked into, as a list of tensors or a variable cannot."""
    if not isinstance(op, (RanOp, EagerOp)) or not carries_values(op):
        return False
    plain = [tensor for tensor in op.output_values if tensor.dtype not in (tf.variant, tf.resource)]
    return not plain or not_finite(plain) is not None


def _inputs(op: LoggedOp) -> list[np.ndarray]:
    """An eager op can also take Python numbers and arrays."""
    given = (op.arguments or {}).values() if isinstance(op, EagerOp) else ()
    literals = [np.asarray(value) for value in given if isinstance(value, (float, np.ndarray, np.generic))]
    return [*(tensors.host_view(t) for t in op.input_values if t.dtype.is_floating), *literals]


def _differentiated(flow: Flow, op: Node, forward: set[Node]) -> Optional[Node]:
    """The forward op that a backward op belongs to, judged by the forward tensors that it reads."""
    level, fallback = [op], None
    for _ in range(_DEEPEST_GRADIENT):
        keys = [key for current in level for key in current.inputs]
        all_producers = [flow.producers[key] for key in keys if key in flow.producers]
        producers = [other for other in all_producers if other in forward]
        consumers = [other for key in keys for other in flow.consumers.get(key, ()) if other in forward]
        named = [other for other in producers if op.type == f"{other.type}Grad"]
        singular = [other for other in (*consumers, *producers) if other.type in _SINGULAR]
        if named or singular:
            return (named or singular)[0]
        fallback = fallback or next((other for other in producers if other.type not in PASSING), None)
        level = [other for other in all_producers if other not in forward]
    return fallback


def _operands(op: LoggedOp) -> str:
    """The inputs at the first element that went wrong, for an elementwise op."""
    if isinstance(op, RanOp) and not op.is_whole:
        return ""
    output = next((tensors.host_view(t) for t in op.output_values if not_finite([t])), None)
    inputs = [tensors.host_view(t) for t in op.input_values if t.dtype.is_floating]
    if output is None or not inputs or any(array.shape not in ((), output.shape) for array in inputs):
        return ""
    index = int(np.argmin(np.isfinite(widened(output)).ravel()))
    return ", ".join(excerpt(np.asarray(array.ravel()[index if array.ndim else 0])) for array in inputs)
