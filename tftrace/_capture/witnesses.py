"""Chooses the calls to keep for replay, inside the memory budget."""

from dataclasses import dataclass, field
from typing import Any, Optional

import tensorflow as tf

from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import KeptCall, Traced
from tftrace._compat import tensors
from tftrace._witness.calls import Reason, detached

# A small function keeps all of its first calls: a fault may need one particular input.
FIRST_CALLS = 32
_SMALL_BYTES = 1 << 20
_SMALL_VARIABLES = 64
_MOST_PER_REASON = 4
_MOST_LATER_SAMPLES = 6
# A search for the first NaN runs every op of a run-up, so a small graph can have a longer one.
_RUN_UP_CALLS = 64
_RUN_UP_OPS = 50_000
_MOST_TRACES = 256
_RECENT_TRACES = 8


@dataclass
class RunUp:
    """A snapshot of the variables and every call since, which lead up to the first non-finite value."""

    variables: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    calls: list[tuple[Traced, int, list[Any], list[Any]]] = field(default_factory=list)
    # The bytes of one call's tensors, for each trace that the snapshot covers.
    call_bytes: dict[Traced, int] = field(default_factory=dict)
    bytes: int = 0
    ops: int = 0


class Witnesses:
    def __init__(self, timeline: Timeline, known: dict[int, Traced]) -> None:
        self._timeline = timeline
        self._known = known
        self._budget = timeline.options.witness_bytes * 3 // 4
        self._run_up_budget = timeline.options.witness_bytes // 4
        self._bytes = 0
        self._run_up = RunUp()
        self.before_non_finite: Optional[RunUp] = None

    def wants_sample(self, traced: Traced) -> bool:
        calls = traced.calls
        if calls >= FIRST_CALLS and calls & (calls - 1):
            return False
        if not traced.witnesses or self._bytes > self._budget // 2:
            return False
        if (
            calls < FIRST_CALLS
            and traced.witnesses[0].bytes < _SMALL_BYTES
            and len(traced.variables) < _SMALL_VARIABLES
        ):
            return True
        return calls == 1 or (calls >= 16 and calls & (calls - 1) == 0)

    def keep(self, traced: Traced, reason: Reason, arguments: Any, inputs: list[Any]) -> Optional[KeptCall]:
        alike = [witness for witness in traced.witnesses if witness.reason == reason]
        if reason == Reason.SAMPLE:
            later = alike[FIRST_CALLS - 1 :] if traced.witnesses[0].bytes < _SMALL_BYTES else alike[1:]
            if len(later) >= _MOST_LATER_SAMPLES:
                traced.witnesses.remove(later[0])
                self._bytes -= later[0].bytes
        elif len(alike) >= _MOST_PER_REASON:
            return None
        size = sum(tensors.byte_size(tensor) for tensor in inputs if tensors.is_eager(tensor))
        if not self._make_room(size):
            self._timeline.unchecked(traced.event.function, "its arguments did not fit the memory budget")
            return None
        variables = None
        if self._make_room(size + traced.variable_bytes):
            variables = list(_snapshot(traced, inputs).values())
            size += traced.variable_bytes
        state = [(guard.route, guard.current) for _, guard in traced.owned_guards()]
        state += [(write.route, write.route.save()) for write in traced.all_writes()]
        inputs = [tensors.to_host(tensor) if tensors.is_eager(tensor) else tensor for tensor in inputs]
        copied = arguments and detached(arguments)
        witness = KeptCall(reason, self._timeline.step, traced.calls, copied, inputs, variables, state, bytes=size)
        traced.witnesses.append(witness)
        self._bytes += size
        return witness

    def extend_run_up(self, traced: Traced, inputs: list[Any], batches: list[Any]) -> None:
        """Holding the variables before every call would make each update copy them."""
        if self.before_non_finite or traced.variable_bytes > self._run_up_budget:
            return
        run_up = self._run_up
        if (run_up.ops >= _RUN_UP_OPS and len(run_up.calls) >= _RUN_UP_CALLS) or run_up.bytes > self._run_up_budget:
            self._timeline.flush()
            run_up = self._run_up = RunUp()
        size = run_up.call_bytes.get(traced)
        if size is None:
            self._timeline.flush()
            run_up.variables = {**_snapshot(traced, inputs), **run_up.variables}
            size = run_up.call_bytes[traced] = _call_bytes(traced, inputs)
        run_up.calls.append((traced, self._timeline.step, inputs, batches))
        run_up.bytes += size
        run_up.ops += max(traced.event.ops, 200)

    def pin_run_up(self) -> None:
        self.before_non_finite = self.before_non_finite or self._run_up

    def forget_run_up(self) -> None:
        self._run_up = RunUp()

    def limit_traces(self) -> None:
        """A trace keeps its model alive, so those not called for a long time are let go."""
        idle = sorted(self._known.values(), key=lambda traced: (traced.last_call, traced.event.id))
        called = [traced for traced in idle if traced.calls]
        pinned = sum(traced.variable_bytes for traced in called)
        for traced in called[:-_RECENT_TRACES]:
            if pinned > self._budget:
                pinned -= traced.variable_bytes
                self._let_go(traced)
        remaining = sorted(self._known.values(), key=lambda traced: max(traced.last_call, traced.event.order))
        for traced in remaining[: max(0, len(remaining) - _MOST_TRACES)]:
            self._let_go(traced)

    def _let_go(self, traced: Traced) -> None:
        del self._known[id(traced.concrete)]
        if traced.witnesses:
            self._timeline.unchecked(traced.event.function, "older traces were let go to stay in the memory budget")
        self.drop(traced)

    def drop(self, traced: Traced) -> None:
        self._bytes -= sum(witness.bytes for witness in traced.witnesses)
        traced.witnesses = []

    def _make_room(self, size: int) -> bool:
        for traced in list(self._known.values()) if self._bytes + size > self._budget else ():
            for witness in [witness for witness in traced.witnesses if witness.reason == Reason.SAMPLE]:
                if size <= self._budget < self._bytes + size:
                    traced.witnesses.remove(witness)
                    self._bytes -= witness.bytes
        return self._bytes + size <= self._budget


def _call_bytes(traced: Traced, inputs: list[Any]) -> int:
    given = sum(tensors.byte_size(tensor) for tensor in inputs if tensors.is_eager(tensor))
    first = traced.witnesses[0].batches if traced.witnesses else []
    read = [tensor for batch, opener in first[:1] for tensor in batch.tensors(opener) or ()]
    return given + len(first) * sum(map(tensors.byte_size, read))


def _snapshot(traced: Traced, inputs: list[Any]) -> dict[int, tuple[Any, Any]]:
    handles = {tensors.key_of(variable.handle): (variable.handle, variable.dtype) for variable in traced.variables}
    for value in inputs:
        handle = value.handle if isinstance(value, tf.Variable) else value
        if tensors.is_eager(handle) and tensors.key_of(handle) not in handles and tensors.variable_dtype(handle):
            handles[tensors.key_of(handle)] = handle, tensors.variable_dtype(handle)
    snapshot = {}
    for key, (handle, dtype) in handles.items():
        try:
            snapshot[key] = handle, tensors.to_host(tensors.read(handle, dtype))
        except tf.errors.OpError:
            # Not initialised yet, or deleted.
            continue
    return snapshot
