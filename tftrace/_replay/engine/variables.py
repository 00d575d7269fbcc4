"""Keeps a replay's writes to TensorFlow variables from lasting."""

import tensorflow as tf

from tftrace._compat import internals, tensors
from tftrace._compat.aliases import DType, Handle, TensorKey, Variable
from tftrace._witness.calls import VariableValue


class SavedVariables:
    """The value of each variable before a replay first wrote it."""

    def __init__(self) -> None:
        self.by_key: dict[TensorKey, VariableValue] = {}

    def save(self, handle: Handle, dtype: DType) -> None:
        if tensors.key_of(handle) not in self.by_key:
            self.by_key[tensors.key_of(handle)] = VariableValue(handle, tensors.read(handle, dtype))

    def restore(self) -> None:
        for handle, value in reversed(self.by_key.values()):
            tensors.assign(handle, value)


class StandIns:
    """Zeros for the variables that a failed trace created, which never got their values.

    A half-built Keras object is put back to its unbuilt state instead, and builds itself again. These are for the
    variables that the user's own objects still hold.
    """

    def __init__(self) -> None:
        self._by_key: dict[TensorKey, Variable] = {}

    def initialised(self, handle: Handle) -> Handle:
        key, dtype = tensors.key_of(handle), tensors.variable_dtype(handle)
        if key not in self._by_key and dtype and not internals.execute("VarIsInitializedOp", [handle], (), 1)[0]:
            self._by_key[key] = tf.Variable(tf.zeros(tensors.variable_shape(handle), dtype))
        return self._by_key[key].handle if key in self._by_key else handle
