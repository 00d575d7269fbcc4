"""Stands in for what a call takes from outside: its iterators, its Python calls and its variables.

Batches and the answers of a `py_function` or `numpy_function` come from the recorded call. Such a body runs on every
call in both modes, so only what it is given can differ. Variables are private copies.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import internals, python_calls, tensors
from tftrace._compat.aliases import DType, Handle, Tensor, TensorKey, Variable
from tftrace._compat.python_calls import Body
from tftrace._compat.replaying import OpCall
from tftrace._replay.limits import Stop
from tftrace._witness.calls import Batch, PythonCall


class Feed:
    """One run's place in the recorded batches. Where none of them marks the end of the data, they repeat."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches = batches
        self.taken = 0
        self.ends = not all(batches)
        # What each of the user's iterators gave, by the key of its handle.
        self.served: dict[TensorKey, list[Batch]] = {}
        self._served_to_own: dict[TensorKey, list[Batch]] = {}

    def begin(self, iterator: Tensor) -> list[Batch]:
        """Returns a list that will hold what an iterator of the run's own making gives."""
        batches: list[Batch] = []
        self._served_to_own[tensors.key_of(iterator)] = batches
        return batches

    def take(self, dtypes: Sequence[DType]) -> Batch:
        """Returns the next batch, which is empty at the end of the data."""
        if not self._batches:
            raise Stop("it reads from an iterator, and the batch was not kept")
        is_past_the_end = self.ends and self.taken >= len(self._batches)
        batch = () if is_past_the_end else self._batches[self.taken % len(self._batches)]
        self.taken += 1
        if batch and [tensor.dtype for tensor in batch] != list(map(tf.as_dtype, dtypes)):
            raise Stop("it reads from its iterators in another order than the graph did")
        return tuple(map(tensors.alias_of, batch))

    def read(self, op: OpCall, iterator: Tensor, is_users: bool) -> list[Tensor]:
        """Stands in for an op that reads from an iterator."""
        dtypes = op.settings["output_types"]
        batch = self.take(dtypes)
        if batch:
            served = self.served if is_users else self._served_to_own
            served.setdefault(tensors.key_of(iterator), []).append(batch)
        if op.type == "IteratorGetNextAsOptional":
            if not batch:
                return internals.execute("OptionalNone", [], (), 1)
            return internals.execute("OptionalFromValue", list(batch), ("Toutput_types", dtypes), 1)
        if not batch:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        return list(batch)


class Playback:
    """One run's place in the recorded calls."""

    def __init__(self, calls: Sequence[PythonCall]) -> None:
        self._calls = calls
        self._played: set[PythonCall] = set()

    def answer(self, body: Body, token: Optional[str], inputs: Sequence[np.ndarray]) -> Optional[PythonCall]:
        """Returns the recorded call that answers for this one, if any.

        Eager code makes new tokens, so its calls are known by their bodies.
        """
        shapes = [array.shape for array in inputs]
        fitting = [call for call in self._calls if [array.shape for array in call.inputs] == shapes]
        same = [call for call in fitting if call.token == token]
        if not same:
            same = [call for call in fitting if python_calls.is_same_body(call.body, body)]
        # A loop may take more passes than the recorded call did.
        waiting = [call for call in same if call not in self._played] or same[-1:]
        if not waiting:
            return None
        # The graph may have run two calls of one body in another order than the Python does.
        chosen = next((call for call in waiting if all(map(np.array_equal, call.inputs, inputs))), waiting[0])
        self._played.add(chosen)
        return chosen

    def knows(self, function: object) -> bool:
        """Says whether this native callable is the body of a recorded call, and so will not be run."""
        return bool(self._calls) and any(call.body == python_calls.body_of(function) for call in self._calls)

    def knows_method(self, receiver: object, name: str) -> bool:
        return any(call.body.receiver == id(receiver) and call.body.name == name for call in self._calls)


class _Copy(NamedTuple):
    """A private variable, and the value that it started from."""

    handle: Handle
    start: Tensor


class PrivateVariables:
    """Gives one run its own copies of the user's variables, so that no thread sees the real ones change.

    A copy shares the memory of its starting value until it is written.
    """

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
        """Returns the first and the last value of a variable that was written. Its copy is freed."""
        handle, start = self._copies.pop(key)
        return start, tensors.read_last(handle, start.dtype)

    def clear(self) -> None:
        self._copies.clear()


class ZeroVariables:
    """Provides zeros for the variables that a failed trace created, which never got their values.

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
