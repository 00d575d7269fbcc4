"""Makes tensors, variables and tables from a file's bytes."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import Handle, Tensor, TensorKey, Variable
from tftrace._compat.python_calls import Body
from tftrace._log.disk import call_file
from tftrace._replay.saved.graphs import saved_token
from tftrace._witness.calls import PythonCall, VariableValue


class Values:
    """Lives as long as the calls of one file. Its methods raise ValueError or LookupError where that is malformed."""

    def __init__(self, saved: Sequence[call_file.Value], blobs: Sequence[bytes]) -> None:
        self._unread = dict(enumerate(blobs))
        self.variables: list[Variable] = []
        self.starts: list[VariableValue] = []
        self.names: dict[TensorKey, str] = {}
        self.log_keys: dict[TensorKey, int] = {}
        self.loss_scales: set[TensorKey] = set()
        self.tensors = [self._tensor(value) for value in saved]

    def _take(self, blob: int) -> bytes:
        """Each blob serves once, so that a small file cannot ask for much memory."""
        return self._unread.pop(blob)

    def array(self, saved: call_file.Dense) -> np.ndarray:
        dtype, data = tf.as_dtype(saved.dtype), self._take(saved.blob)
        if dtype == tf.string:
            flat = np.array(msgspec.msgpack.decode(data, type=list[bytes]), object)
        elif dtype.is_numeric or dtype.is_bool:
            flat = np.frombuffer(data, dtype.as_numpy_dtype)
        else:
            raise ValueError(f"a tensor has the type {dtype.name}")
        if flat.size != math.prod(saved.shape):
            raise ValueError("a tensor's data does not fit its shape")
        return flat.reshape(saved.shape)

    def dense(self, saved: call_file.Dense) -> Tensor:
        with tf.device("CPU:0"):
            return tf.constant(self.array(saved), tf.as_dtype(saved.dtype))

    def python_call(self, saved: call_file.Answer) -> PythonCall:
        make = self.dense if saved.gives_tensors else self.array
        returned: object = None
        if isinstance(saved.returned, tuple):
            returned = [make(part) for part in saved.returned]
        elif saved.returned is not None:
            returned = make(saved.returned)
        inputs = tuple(map(self.array, saved.inputs))
        return PythonCall(saved_token(saved.token), Body(saved.name), inputs, returned, saved.error)

    def _tensor(self, saved: call_file.Value) -> Tensor:
        if isinstance(saved, call_file.Dense):
            return self.dense(saved)
        if isinstance(saved, call_file.Variable):
            return self._variable(saved)
        if isinstance(saved, call_file.Table):
            return self._table(saved)
        if isinstance(saved, call_file.Packed):
            return tf.io.parse_tensor(self._take(saved.blob), tf.variant)
        return tensors.placeholder(saved.is_resource)

    def _variable(self, saved: call_file.Variable) -> Handle:
        value = self.dense(saved.value)
        variable = tf.Variable(value, trainable=saved.trainable)
        key = tensors.key_of(variable.handle)
        self.variables.append(variable)
        self.starts.append(VariableValue(variable.handle, value))
        self.names[key] = saved.name
        if saved.key is not None:
            self.log_keys[key] = saved.key
        if saved.is_loss_scale:
            self.loss_scales.add(key)
        return variable.handle

    def _table(self, saved: call_file.Table) -> Handle:
        keys, values = self.dense(saved.keys), self.dense(saved.values)
        types = {"key_dtype": keys.dtype, "value_dtype": values.dtype}
        if values.shape.rank > 1:
            table = tf.raw_ops.AnonymousMutableHashTableOfTensors(value_shape=values.shape[1:], **types)
        else:
            table = tf.raw_ops.AnonymousHashTable(**types)
        tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=values)
        return table
