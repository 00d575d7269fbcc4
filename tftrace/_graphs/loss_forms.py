"""Finds the places in a loss that may be a mistake. Recording notes that there are some, and a replay tests them."""

from typing import Optional

from tftrace._compat.aliases import TensorKey
from tftrace._graphs.dataflow import PASSING, Flow, Node, is_call
from tftrace._log.events import Shape

# These give the same values in another shape or type.
_REFORMING = PASSING | {"Reshape", "Squeeze", "ExpandDims", "Cast", "Transpose", "StridedSlice", "EnsureShape"}
_SQUASHING = ("Softmax", "Sigmoid")
_FOR_LOGITS = ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits", "LogSoftmax")
_BOUNDS = {"Minimum", "Maximum"}


def has_doubtful_op(pieces: list[tuple[Flow, list[Node]]]) -> bool:
    """Each piece is the ops behind a loss in one function. Values may pass from one piece to another."""
    ops = [(flow, op) for flow, own in pieces for op in own]
    for flow, op in ops:
        if is_softmax_of_one(op) or _may_pair_rows(op) or squashing_before(flow, op) or clip_before(flow, op):
            return True
    if len(pieces) == 1:
        return False
    takes_in_logits = any(_takes_logits(flow, op) and _is_border(_maker_of_logits(flow, op)) for flow, op in ops)
    forward = (Flow(own) for _, own in pieces if takes_in_logits)
    return any(op.type in _SQUASHING and _is_handed_out(flow, op) for flow in forward for op in flow.nodes)


def _is_border(op: Optional[Node]) -> bool:
    return op is None or op.type == "Placeholder" or is_call(op)


def _is_handed_out(flow: Flow, op: Node) -> bool:
    later = [op, *flow.descendants(op.outputs, lambda each: each.type in _REFORMING)]
    return any(all(map(is_call, flow.consumers.get(each.outputs[0], ()))) for each in later)


def is_softmax_of_one(op: Node) -> bool:
    """Whether an op is a softmax over one value.

    Its result is constant, but some CPUs round it to just below 1, and then its gradient is not quite zero.
    """
    return "Softmax" in op.type and bool(op.input_shapes) and (op.input_shapes[0] or ())[-1:] == (1,)


def _may_pair_rows(op: Node) -> bool:
    """Whether an op may combine each row with every other.

    An eager op may take a NumPy array as its other operand, which is then not among its inputs.
    """
    if len(op.input_shapes) != 1 or not op.output_shapes:
        return short_operand(op) is not None
    given, result = op.input_shapes[0] or (1,), op.output_shapes[0] or ()
    return given[0] != 1 and given[1:] in ((), (1,)) and result == (given[0], given[0])


def short_operand(op: Node) -> Optional[TensorKey]:
    """The operand with fewer axes, where an op lines up its rows with an axis of size 1 of the other operand."""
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
    maker = _maker_of_logits(flow, op) if _takes_logits(flow, op) else None
    return maker if maker is not None and maker.type in _SQUASHING else None


def _maker_of_logits(flow: Flow, op: Node) -> Optional[Node]:
    maker = maker_of(flow, op.inputs[0])
    # A loss for the logits of a sigmoid picks their sign, so as not to overflow.
    while maker is not None and maker.type in ("Neg", "Abs", "Select", "SelectV2") and maker.inputs:
        maker = maker_of(flow, maker.inputs[-1])
    return maker


def _takes_logits(flow: Flow, op: Node) -> bool:
    """Whether an op treats its input as logits.

    Models use Exp and Softmax too. Only in a loss is the logarithm of the result taken.
    """
    if op.type not in (*_FOR_LOGITS, "Exp", "Softmax") or not op.inputs:
        return False
    later = flow.descendants(op.outputs, lambda each: each.type in (*_REFORMING, *_BOUNDS, "RealDiv", "Log", "Log1p"))
    return op.type in _FOR_LOGITS or any(each.type in ("Log", "Log1p") for each in later)


def clip_before(flow: Flow, op: Node) -> Optional[tuple[Node, Node]]:
    """The first and the last op of the clip before a logarithm.

    None where there is none, or a softmax or sigmoid made the values.
    """
    last = maker_of(flow, op.inputs[0]) if op.type == "Log" and op.inputs else None
    if last is not None and last.type == "AddV2" and last.inputs:
        last = maker_of(flow, last.inputs[0])
    first = maker_of(flow, last.inputs[0]) if last is not None and last.inputs else None
    if first is None or last is None or not first.inputs or {first.type, last.type} != _BOUNDS:
        return None
    maker = maker_of(flow, unnormalized(flow, first.inputs[0]))
    return None if maker is not None and maker.type in _SQUASHING else (first, last)


def unnormalized(flow: Flow, key: TensorKey) -> TensorKey:
    """The tensor that a loss for probabilities was given, since it may first divide them by their sum."""
    division = maker_of(flow, key)
    if division is None or division.type != "RealDiv" or len(division.inputs) != 2:
        return key
    total = maker_of(flow, division.inputs[1])
    return division.inputs[0] if total is not None and total.type == "Sum" else key
