"""Walks back through a graph that was being traced, to the op at which a tensor's rank or a size became unknown."""

import math
from typing import Optional

import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import Operation, Tensor


def op_that_lost_shape(tensor: Tensor) -> Optional[Operation]:
    """None where the tensor came into the graph like that, as a batch of any size does."""
    while tensor.op.inputs:
        op, vaguest = tensor.op, max(tensor.op.inputs, key=_unknown_sizes)
        unknown_before = _unknown_sizes(vaguest)
        # An op that broadcasts has more unknown sizes than any one input, and yet has lost none.
        may_lose = not unknown_before or tensor.shape.rank is None or any(map(_is_computed_size, op.inputs))
        if unknown_before < _unknown_sizes(tensor) and may_lose:
            return op
        tensor = vaguest
    return None


def _unknown_sizes(tensor: Tensor) -> float:
    shape = tensors.static_shape(tensor)
    return math.inf if shape is None else shape.count(None)


def _is_computed_size(tensor: Tensor) -> bool:
    return tensor.dtype.is_integer and tensor.shape.is_fully_defined() and tf.get_static_value(tensor) is None
