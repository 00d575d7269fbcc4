"""Gives a replay private copies of the user's variables, so that no thread ever sees the real ones change."""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from tftrace._compat import internals, tensors
from tftrace._compat.aliases import Handle, Tensor, TensorKey, Variable


class _Copy(NamedTuple):
    """A private variable, and the value that it started from."""

    handle: Handle
    start: Tensor


class PrivateVariables:
    """Lives for one run. A copy shares the memory of its starting value until it is written."""

    def __init__(self, starts: Mapping[TensorKey, Tensor], todays: dict[TensorKey, Tensor]) -> None:
        """A variable that is not in `starts` begins at its present value, which all runs share through `todays`."""
        self._starts, self._todays = starts, todays
        self._copies: dict[TensorKey, _Copy] = {}
        # In the order in which they were first written.
        self.written: dict[TensorKey, None] = {}

    def for_reading(self, handle: Handle) -> Handle:
        key = tensors.key_of(handle)
        return self._copy_of(handle) if key in self._copies or key in self._starts else handle

    def for_writing(self, handle: Handle) -> Handle:
        copy = self._copy_of(handle)
        self.written[tensors.key_of(handle)] = None
        return copy

    def _copy_of(self, handle: Handle) -> Handle:
        key = tensors.key_of(handle)
        if key not in self._copies:
            if key not in self._starts and key not in self._todays:
                self._todays[key] = tensors.to_host(tensors.read(handle, tensors.variable_dtype(handle)))
            start = self._starts[key] if key in self._starts else self._todays[key]
            self._copies[key] = _Copy(tensors.variable_like(handle, start), start)
        return self._copies[key].handle

    def give_up(self, key: TensorKey) -> tuple[Tensor, Tensor]:
        """The first and the last value of a variable that was written. Its copy is freed."""
        handle, start = self._copies.pop(key)
        return start, tensors.read_last(handle, start.dtype)

    def clear(self) -> None:
        self._copies.clear()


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
