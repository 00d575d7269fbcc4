"""Finds the places in a loss that may be a mistake. Recording notes that there are some, and a replay tests them."""

from typing import Optional

from tftrace._compat.aliases import TensorKey
from tftrace._graphs.dataflow import PASSING, Flow, Node
from tftrace._log.events import Shape

# These give the same values in another shape or type.
_REFORMING = PASSING | {"Reshape", "Squeeze", "ExpandDims", "Cast", "Transpose", "StridedSlice", "EnsureShape"}
_SQUASHING = ("Softmax", "Sigmoid")
# Each takes logits as its first input. TensorFlow's loss for the logits of a sigmoid begins with an Exp.
_EXPONENTIAL = (
    *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"),
    *("LogSoftmax", "Softmax", "Softplus", "Exp"),
)
_BOUNDS = {"Minimum", "Maximum"}


def is_doubtful(flow: Flow, op: Node) -> bool:
    found = short_operand(op), squashing_before(flow, op), clip_before(flow, op)
    return is_softmax_of_one(op) or any(each is not None for each in found)


def is_softmax_of_one(op: Node) -> bool:
    """Its gradient is zero, but some CPUs round its result to just below 1, and then the norms do not show that."""
    is_softmax = op.type in ("Softmax", "LogSoftmax", "SparseSoftmaxCrossEntropyWithLogits")
    return is_softmax and bool(op.input_shapes) and (op.input_shapes[0] or ())[-1:] == (1,)


def short_operand(op: Node) -> Optional[TensorKey]:
    """For an op that lines up the rows of one operand with an axis of size 1 of the other, the one with fewer axes."""
    if len(op.inputs) != 2 or len(op.input_shapes) != 2 or not op.output_shapes:
        return None
    (short, key), (long, _) = sorted(zip(op.input_shapes, op.inputs), key=lambda pair: len(pair[0] or ()))
    result: Shape = op.output_shapes[0]
    if not short or not long or not result or not len(short) < len(long) == len(result):
        return None
    axis = len(long) - len(short)
    have_same_rows = None in (short[0], long[0]) or short[0] == long[0]
    is_stretched = long[axis] == 1 and result[axis] == short[0] and 1 not in (short[0], long[0])
    return key if have_same_rows and is_stretched else None


def reforming_ops(flow: Flow, key: TensorKey) -> list[Node]:
    """The ops that only handed a tensor's values on to it, the latest first."""
    ops = []
    while (op := flow.producers.get(key)) is not None and op.type in _REFORMING and op.inputs and op not in ops:
        ops.append(op)
        key = op.inputs[0]
    return ops


def origin_of(flow: Flow, key: TensorKey) -> TensorKey:
    """The tensor whose values these are."""
    ops = reforming_ops(flow, key)
    return ops[-1].inputs[0] if ops else key


def maker_of(flow: Flow, key: TensorKey) -> Optional[Node]:
    return flow.producers.get(origin_of(flow, key))


def squashing_before(flow: Flow, op: Node) -> Optional[Node]:
    """The softmax or sigmoid whose result this op takes for logits."""
    if op.type not in _EXPONENTIAL or not op.inputs:
        return None
    maker = maker_of(flow, op.inputs[0])
    if op.type in ("Exp", "Softplus", "Softmax") and not _is_part_of_a_loss(flow, op):
        return None
    # A loss for the logits of a sigmoid picks their sign, so as not to overflow.
    while maker is not None and maker.type in ("Neg", "Abs", "Select", "SelectV2") and maker.inputs:
        maker = maker_of(flow, maker.inputs[-1])
    return maker if maker is not None and maker.type in _SQUASHING else None


def _is_part_of_a_loss(flow: Flow, op: Node) -> bool:
    """Models use these ops too. A loss takes the logarithm of the result, which Softplus does by itself."""
    later = flow.descendants(op.outputs, lambda each: each.type in (*_REFORMING, *_BOUNDS, "RealDiv", "Log", "Log1p"))
    is_negated = any(each.type == "Neg" for each in flow.consumers.get(op.outputs[0], ()))
    return any(each.type in ("Log", "Log1p") for each in later) or (op.type == "Softplus" and is_negated)


def clip_before(flow: Flow, op: Node) -> Optional[tuple[Node, Node]]:
    """For the logarithm of clipped values that no softmax or sigmoid made: the first and the last op of the clip."""
    last = maker_of(flow, op.inputs[0]) if op.type == "Log" and op.inputs else None
    if last is not None and last.type == "AddV2" and last.inputs:
        last = maker_of(flow, last.inputs[0])
    first = maker_of(flow, last.inputs[0]) if last is not None and last.inputs else None
    if first is None or last is None or not first.inputs or {first.type, last.type} != _BOUNDS:
        return None
    maker = maker_of(flow, unnormalized(flow, first.inputs[0]))
    return None if maker is not None and maker.type in _SQUASHING else (first, last)


def unnormalized(flow: Flow, key: TensorKey) -> TensorKey:
    """A loss for probabilities may first divide them by their sum. This is what it was given."""
    division = maker_of(flow, key)
    if division is None or division.type != "RealDiv" or len(division.inputs) != 2:
        return key
    total = maker_of(flow, division.inputs[1])
    return division.inputs[0] if total is not None and total.type == "Sum" else key
