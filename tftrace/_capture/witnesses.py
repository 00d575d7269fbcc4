"""Keeps the calls that the sampler chose for replay, inside the memory budget."""

from dataclasses import dataclass, field
from typing import Optional

import tensorflow as tf

from tftrace._capture import sampling
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import BatchReads, Inputs, KeptCall, Traced
from tftrace._compat import internals, tensors
from tftrace._compat.aliases import Arguments, Nest, TensorKey
from tftrace._graphs.eager_program import EagerProgram
from tftrace._log.events import Failure
from tftrace._witness.calls import CallResult, Reason, VariableValue, detached, size_of

_MOST_PER_REASON = 4
_MOST_LATER_SAMPLES = 6
_MOST_TRACES = 256
_RECENT_TRACES = 8
# A search for the first NaN runs every op of a run-up, so a small graph can have a longer one.
_RUN_UP_CALLS = 64
_RUN_UP_OPS = 50_000
_LEAST_OPS_PER_CALL = 200


class Witnesses:
    """Fills and thins each trace's `kept`, and lets old traces go, so that all of them fit one budget."""

    def __init__(self, timeline: Timeline, known: dict[int, Traced]) -> None:
        self._timeline = timeline
        self._known = known
        self._budget = timeline.options.witness_bytes * 3 // 4
        self._bytes = 0

    def keep(
        self,
        traced: Traced,
        reason: Reason,
        arguments: Optional[Arguments],
        inputs: Inputs,
        batches: BatchReads,
        *,
        call: int,
    ) -> Optional[KeptCall]:
        """Saves a call with the variables and the Python state as they are now. None if there is no room."""
        alike = [kept for kept in traced.kept if kept.reason == reason]
        if reason == Reason.SAMPLE:
            # Half of the budget is left for the calls that matter more.
            if self._bytes > self._budget // 2:
                return None
            later = alike[sampling.lasting_samples(traced) :]
            if len(later) >= _MOST_LATER_SAMPLES:
                self._remove(traced, later[0])
        elif len(alike) >= _MOST_PER_REASON:
            return None
        size = _input_bytes(inputs)
        if not self._make_room(size):
            self._timeline.unchecked(traced.event.function, "its arguments did not fit the memory budget")
            return None
        variables = None
        if self._make_room(size + traced.variables.bytes):
            variables = tuple(_snapshot(traced, inputs).values())
            size += traced.variables.bytes
        state = [(guard.route, guard.current) for guard in traced.all_guards()]
        state += [(write.route, write.route.save()) for write in traced.all_writes()]
        kept = KeptCall(
            reason=reason,
            step=self._timeline.step,
            call=call,
            arguments=detached(arguments),
            inputs=[tensors.to_host(value) if tensors.is_eager(value) else value for value in inputs],
            variables=variables,
            state=tuple(state),
            batches=batches,
            ops_before=None,
            bytes=size,
            device=internals.eager_context().device_name,
        )
        traced.kept.append(kept)
        self._bytes += size
        return kept

    @staticmethod
    def add_ops_before(kept: KeptCall, ops: Optional[EagerProgram]) -> None:
        """Apart from `keep`, because reading the ops is dear and most calls are not kept."""
        kept.ops_before = ops

    def add_result(self, traced: Traced, kept: KeptCall, returned: Nest) -> None:
        """A replay is checked against this. It takes only room that is free."""
        size = size_of(tf.nest.flatten(returned, expand_composites=True))
        if kept in traced.kept and self._bytes + size <= self._budget:
            on_host = tf.nest.map_structure(
                lambda leaf: tensors.to_host(leaf) if tensors.is_eager(leaf) else leaf, returned
            )
            kept.result = CallResult(on_host)
            kept.bytes += size
            self._bytes += size

    @staticmethod
    def add_failure(kept: KeptCall, failure: Failure) -> None:
        kept.failure = failure

    @staticmethod
    def change_reason(kept: KeptCall, reason: Reason) -> None:
        """For a call that turned out to matter for more than it was kept for."""
        kept.reason = reason

    def limit_traces(self) -> None:
        """A trace keeps its model alive, so those not called for a long time are let go."""
        called = [traced for traced in self._known.values() if traced.usage.calls]
        called.sort(key=lambda traced: (traced.usage.last_call, traced.event.id))
        pinned = sum(traced.variables.bytes for traced in called)
        for traced in called[:-_RECENT_TRACES]:
            if pinned > self._budget:
                pinned -= traced.variables.bytes
                self._let_go(traced)
        remaining = sorted(self._known.values(), key=lambda traced: max(traced.usage.last_call, traced.event.order))
        for traced in remaining[:-_MOST_TRACES]:
            self._let_go(traced)

    def _let_go(self, traced: Traced) -> None:
        del self._known[id(traced.concrete)]
        if traced.kept:
            self._timeline.unchecked(traced.event.function, "older traces were let go to stay in the memory budget")
        self.drop(traced)

    def drop(self, traced: Traced) -> None:
        self._bytes -= sum(kept.bytes for kept in traced.kept)
        traced.kept.clear()

    def _remove(self, traced: Traced, kept: KeptCall) -> None:
        traced.kept.remove(kept)
        self._bytes -= kept.bytes

    def _make_room(self, size: int) -> bool:
        """Gives up samples, oldest trace first, until this many more bytes fit."""
        if size > self._budget:
            return False
        if self._bytes + size <= self._budget:
            return True
        for traced in list(self._known.values()):
            for sample in [kept for kept in traced.kept if kept.reason == Reason.SAMPLE]:
                self._remove(traced, sample)
                if self._bytes + size <= self._budget:
                    return True
        return False


@dataclass
class KeptRunUp:
    """A snapshot of the variables and every training call since. `handover` freezes it."""

    variables: dict[TensorKey, VariableValue] = field(default_factory=dict)
    # Each is (trace, step, inputs, batches). A routine call adds one, and a named tuple would cost it a Python call.
    calls: list[tuple[Traced, int, Inputs, BatchReads]] = field(default_factory=list)
    # The bytes of one call's tensors, for each trace that the snapshot covers.
    call_bytes: dict[Traced, int] = field(default_factory=dict)
    bytes: int = 0
    ops: int = 0


class RunUpKeeper:
    """Keeps the calls that lead up to the first non-finite value, so that a replay can find where it arose.

    Holding the variables before every call would make each update copy them. So one snapshot serves many calls,
    and a new run-up begins when the current one is full.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._budget = timeline.options.witness_bytes // 4
        self._current = KeptRunUp()
        self.before_non_finite: Optional[KeptRunUp] = None

    def extend(self, traced: Traced, inputs: Inputs, batches: BatchReads) -> None:
        if self.before_non_finite or traced.variables.bytes > self._budget:
            return
        run_up = self._current
        is_long = run_up.ops >= _RUN_UP_OPS and len(run_up.calls) >= _RUN_UP_CALLS
        if is_long or run_up.bytes > self._budget:
            # A call that was put off may hold the first non-finite value, and then pins the old run-up.
            self._timeline.flush()
            run_up = self._current = KeptRunUp()
        size = run_up.call_bytes.get(traced)
        if size is None:
            self._timeline.flush()
            run_up.variables = {**_snapshot(traced, inputs), **run_up.variables}
            size = run_up.call_bytes[traced] = _input_bytes(inputs) + _batch_bytes(traced)
        run_up.calls.append((traced, self._timeline.step, inputs, batches))
        run_up.bytes += size
        run_up.ops += max(traced.event.ops, _LEAST_OPS_PER_CALL)

    def pin(self) -> None:
        self.before_non_finite = self.before_non_finite or self._current

    def forget_unpinned(self) -> None:
        self._current = KeptRunUp()


def _batch_bytes(traced: Traced) -> int:
    """What one call reads from iterators, judged by the first batch of the trace's first witness."""
    if not traced.kept or not traced.kept[0].batches:
        return 0
    batches = traced.kept[0].batches
    read, opener = batches[0]
    return len(batches) * sum(map(tensors.byte_size, read.tensors(opener) or ()))


def _input_bytes(inputs: Inputs) -> int:
    return sum(tensors.byte_size(value) for value in inputs if tensors.is_eager(value))


def _snapshot(traced: Traced, inputs: Inputs) -> dict[TensorKey, VariableValue]:
    """The trace's variables and any among the inputs, in host memory, by the key of each handle."""
    handles = {tensors.key_of(part.handle): (part.handle, part.dtype) for part in traced.variables.parts}
    for value in inputs:
        handle = value.handle if isinstance(value, tf.Variable) else value
        if tensors.is_eager(handle) and tensors.key_of(handle) not in handles and tensors.variable_dtype(handle):
            handles[tensors.key_of(handle)] = handle, tensors.variable_dtype(handle)
    values = {}
    for key, (handle, dtype) in handles.items():
        try:
            values[key] = VariableValue(handle, tensors.to_host(tensors.read(handle, dtype)))
        except tf.errors.OpError:
            # Not initialised yet, or deleted.
            continue
    return values
