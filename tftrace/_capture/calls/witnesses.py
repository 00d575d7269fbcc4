"""Keeps the calls that the sampler chose for replay, inside the memory budget."""

import itertools
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._capture import sampling
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import BatchReads, Inputs, KeptCall, Traced, Usage
from tftrace._capture.tracing.known_traces import KnownTraces
from tftrace._compat import functions, internals, pipelines, tensors
from tftrace._compat.aliases import Arguments, Nest, TensorKey
from tftrace._graphs.eager_program import EagerProgram
from tftrace._witness.calls import Batch, CallResult, PythonCall, Reason, VariableValue, detached, leaves_of, size_of

_MOST_PER_REASON = 4
_MOST_LATER_SAMPLES = 6


class Witnesses:
    """Fills and thins each trace's `kept`, so that all of them fit one account."""

    def __init__(self, timeline: Timeline, known: KnownTraces) -> None:
        self._timeline = timeline
        self._known = known
        self._account = timeline.ledger.witnesses

    def keep(
        self, traced: Traced, reason: Reason, arguments: Optional[Arguments], inputs: Inputs, *, call: int
    ) -> Optional[KeptCall]:
        """Saves a call with the variables and the Python state as they are now. None if there is no room."""
        given = functions.without_captures(traced.concrete, inputs)
        written = [(write.route, write.route.save()) for write in traced.all_writes()]
        size = size_of([*given, *leaves_of(arguments)]) + sum(saved.bytes for _, saved in written)
        if traced.graph.has_tripwires:
            traced.usage.argument_bytes = size
        if not self._may_keep(traced, reason, size):
            return None
        if not self._take(size):
            self._timeline.unchecked(traced.event.function, "its arguments did not fit the memory budget")
            return None
        variables = None
        if self._take(traced.variables.bytes):
            values = snapshot(traced, inputs).values()
            variables = tuple(VariableValue(handle, tensors.to_host(value)) for handle, value in values)
            size += traced.variables.bytes
        kept = KeptCall(
            reason=reason,
            step=self._timeline.step,
            call=call,
            arguments=detached(arguments),
            inputs=inputs,
            variables=variables,
            state=(*((guard.route, guard.current) for guard in traced.all_guards()), *written),
            bytes=size,
            device=internals.eager_context().device_name,
        )
        traced.kept.append(kept)
        _note_arrays(traced.usage, arguments)
        return kept

    def _may_keep(self, traced: Traced, reason: Reason, size: int) -> bool:
        alike = [kept for kept in traced.kept if kept.reason == reason]
        if reason != Reason.SAMPLE:
            return len(alike) < _MOST_PER_REASON
        # Half of the account is left for the calls that matter more.
        if self._account.used > self._account.limit // 2 or size + traced.usage.read_bytes > self._account.room:
            return False
        later = alike[sampling.permanent_samples(traced) :]
        if len(later) >= _MOST_LATER_SAMPLES:
            self._remove(traced, later[0])
        return True

    def add_ops_before(self, traced: Traced, kept: KeptCall, ops: Optional[EagerProgram]) -> None:
        """Adds the eager ops that led to a kept call.

        This is apart from `keep`, because reading them is slow and most calls are not kept.
        """
        if ops is not None and self._add(kept, size_of(ops.tensors())):
            kept.ops_before = ops
        elif ops is not None:
            self._timeline.unchecked(traced.event.function, "the tape around its call did not fit the memory budget")

    def add_reads(self, traced: Traced, kept: KeptCall, reads: BatchReads, python_calls: list[PythonCall]) -> None:
        """What the finished call took from its iterators and from Python."""
        batches = opened(reads)
        answers = sum(call.bytes for call in python_calls)
        traced.usage.read_bytes = max(traced.usage.read_bytes, sum(map(size_of, batches)) + answers)
        if kept not in traced.kept:
            return
        if self._add(kept, answers):
            kept.python_calls = tuple(python_calls)
        fitting = list(itertools.takewhile(lambda batch: self._add(kept, size_of(batch)), batches))
        if batches and not fitting:
            self._timeline.unchecked(traced.event.function, "the batches that it read did not fit the memory budget")
        elif reads:
            kept.batches = tuple(tuple(map(_on_host, batch)) for batch in fitting)
        if kept.batches or kept.reason is Reason.EXHAUSTED or not self._add(kept, _bytes_behind_iterators(kept)):
            _let_iterators_go(kept)

    def add_result(self, traced: Traced, kept: KeptCall, returned: Nest) -> None:
        """Adds what the call returned, against which a replay is checked. It takes only room that is free."""
        size = size_of(tf.nest.flatten(returned, expand_composites=True))
        if kept in traced.kept and self._account.take(size):
            kept.result = CallResult(tf.nest.map_structure(_on_host, returned))
            kept.bytes += size

    def drop(self, traced: Traced) -> None:
        for kept in list(traced.kept):
            self._remove(traced, kept)

    def _remove(self, traced: Traced, kept: KeptCall) -> None:
        traced.kept.remove(kept)
        self._account.give_back(kept.bytes)

    def _add(self, kept: KeptCall, size: int) -> bool:
        fits = self._take(size, spared=kept)
        kept.bytes += size if fits else 0
        return fits

    def _take(self, size: int, spared: Optional[KeptCall] = None) -> bool:
        """Gives up samples, oldest trace first, until this many more bytes fit."""
        if self._account.take(size):
            return True
        traces = list(self._known.held.values())
        samples = [(t, kept) for t in traces for kept in t.kept if kept.reason == Reason.SAMPLE and kept is not spared]
        if self._account.room + sum(kept.bytes for _, kept in samples) < size:
            return False
        while size > self._account.room:
            self._remove(*samples.pop(0))
        return self._account.take(size)


def _note_arrays(usage: Usage, arguments: Optional[Arguments]) -> None:
    given = [leaf for leaf in leaves_of(arguments) if type(leaf) is np.ndarray]
    owners = [array.base if type(array.base) is np.ndarray else array for array in given]
    usage.is_passed_an_array_again |= any(id(owner) in usage.arrays for owner in owners)
    usage.arrays.update((id(owner), owner) for owner in owners)


def opened(reads: BatchReads) -> list[Batch]:
    batches = [read.tensors(opener) for read, opener in reads]
    return [tuple(batch) for batch in batches if batch is not None]


def _on_host(value: Nest) -> Nest:
    return tensors.to_host(value) if tensors.is_eager(value) else value


def _bytes_behind_iterators(kept: KeptCall) -> int:
    """The bytes of the datasets behind a call's iterators.

    Without its batches, a witness keeps the iterator's dataset, from which a replay takes one.
    """
    iterators = filter(pipelines.is_plain_iterator, leaves_of(kept.arguments))
    datasets = [pipelines.iterator_parts(iterator)[1] for iterator in iterators]
    return sum(pipelines.bytes_held_by(dataset) for dataset in datasets if dataset is not None)


def _let_iterators_go(kept: KeptCall) -> None:
    """Replaces a kept call's iterators by empty ones.

    An iterator holds its buffers and its dataset, and a replay is served the kept batches instead.
    """
    for iterator in [leaf for leaf in leaves_of(kept.arguments) if pipelines.is_plain_iterator(leaf)]:
        empty = pipelines.empty_iterator(iterator)
        handle, empty_handle = (pipelines.iterator_parts(one)[0] for one in (iterator, empty))
        kept.arguments = detached(kept.arguments, {id(iterator): empty})
        kept.inputs = [empty_handle if value is handle else value for value in kept.inputs]


def snapshot(traced: Traced, inputs: Inputs) -> dict[TensorKey, VariableValue]:
    """The trace's variables and any among the inputs, by the key of each handle. They stay on their devices."""
    handles = {tensors.key_of(part.handle): (part.handle, part.dtype) for part in traced.variables.parts}
    for value in inputs:
        handle = value.handle if isinstance(value, tf.Variable) else value
        if tensors.is_eager(handle) and tensors.key_of(handle) not in handles and tensors.variable_dtype(handle):
            handles[tensors.key_of(handle)] = handle, tensors.variable_dtype(handle)
    values = {}
    for key, (handle, dtype) in handles.items():
        try:
            values[key] = VariableValue(handle, tensors.read(handle, dtype))
        except tf.errors.OpError:
            # Not initialised yet, or deleted.
            continue
    return values
