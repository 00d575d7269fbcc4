"""Stands in for the symbolic tensors that tracing left in Python state. An eager program would have real ones there."""

import tensorflow as tf

from tftrace._compat import tensors
from tftrace._state.saved import SavedValue


def holds_leftover(saved: SavedValue) -> bool:
    return any(map(tensors.is_symbolic, saved.leaves()))


def with_real_tensors(saved: SavedValue) -> SavedValue:
    """Zeros will do: a trace that had computed with a leftover would have failed."""
    if not holds_leftover(saved):
        return saved
    with saved.contents_put_back():
        return SavedValue(tf.nest.map_structure(_real, saved.value))


def _real(value: object) -> object:
    if not isinstance(value, tf.Tensor) or tensors.is_eager(value) or value.dtype in (tf.variant, tf.resource):
        return value
    return tf.zeros([1 if size is None else size for size in tensors.static_shape(value) or ()], value.dtype)
