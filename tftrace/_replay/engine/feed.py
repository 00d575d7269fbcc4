"""Serves a replay the batches that the recorded call read, in place of the user's iterators."""

from collections.abc import Sequence

import tensorflow as tf

from tftrace._compat import internals, tensors
from tftrace._compat.aliases import DType, Tensor, TensorKey
from tftrace._compat.replaying import OpCall
from tftrace._replay.engine.stops import Stop
from tftrace._witness.calls import Batch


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
        """For an iterator that the run has made: a list that will hold what it gives."""
        batches: list[Batch] = []
        self._served_to_own[tensors.key_of(iterator)] = batches
        return batches

    def take(self, dtypes: Sequence[DType]) -> Batch:
        """The next batch, which is empty at the end of the data."""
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
