"""Keeps the calls that lead up to the first non-finite value, so that a replay can find where it arose."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Optional

from tftrace._capture.calls.listening import Listener, RunningCall
from tftrace._capture.calls.witnesses import snapshot
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import BatchReads, Inputs, Traced
from tftrace._compat import functions
from tftrace._compat.aliases import TensorKey
from tftrace._witness.calls import PythonCall, VariableValue, size_of

# A search for the first NaN runs every op of a run-up, so a small graph can have a longer one.
_CALLS = 64
_OPS = 50_000
_LEAST_OPS_PER_CALL = 200


@dataclass
class KeptRunUp:
    """A snapshot of the variables and every training call since. `handover` freezes it."""

    first_step: int
    variables: dict[TensorKey, VariableValue] = field(default_factory=dict)
    # Each begins with its trace and step. A routine call adds one, and a named tuple would cost it a Python call.
    calls: list[tuple[Traced, int, Inputs, BatchReads, list[PythonCall]]] = field(default_factory=list)
    # The bytes of one call's arguments, for each trace that the snapshot covers.
    input_bytes: dict[Traced, int] = field(default_factory=dict)
    bytes: int = 0
    # It has this many bytes from the ledger, which it asks for seldom.
    granted: int = 0
    ops: int = 0
    non_finite_step: int = 0


class RunUpKeeper:
    """Keeps the current run-up, and begins a new one when that is full.

    One snapshot serves many calls, since holding the variables before every call would make each update copy them.
    The run-up before the current one stays until the numbers of its last calls have been read.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._account = timeline, timeline.ledger.run_up
        self._current = KeptRunUp(0)
        self._previous: Optional[KeptRunUp] = None
        self.before_non_finite: Optional[KeptRunUp] = None

    def listeners_for(self, traced: Traced) -> Iterator[Listener]:
        if traced.graph.takes_gradients and traced.graph.updates_variables:
            yield Listener(on_start=self._extend)

    def _extend(self, call: RunningCall) -> None:
        traced, inputs = call.traced, call.inputs
        if self.before_non_finite or traced.variables.bytes > self._account.limit:
            return
        if self._previous is not None and len(self._current.calls) >= Timeline.CALLS_IN_FLIGHT:
            self._timeline.flush_finished()
            self._forget_previous()
        is_long = self._current.ops >= _OPS and len(self._current.calls) >= _CALLS
        if (not is_long and self._admit(traced, inputs)) or self._begin_again(traced, inputs):
            run_up = self._current
            run_up.calls.append((traced, self._timeline.step, inputs, call.batches, call.python_calls))
            run_up.ops += max(traced.event.ops, _LEAST_OPS_PER_CALL)

    def _admit(self, traced: Traced, inputs: Inputs) -> bool:
        run_up = self._current
        input_bytes = run_up.input_bytes.get(traced)
        is_new = input_bytes is None
        if input_bytes is None:
            input_bytes = size_of(functions.without_captures(traced.concrete, inputs))
        size = input_bytes + traced.usage.read_bytes + (traced.variables.bytes if is_new else 0)
        missing = run_up.bytes + size - run_up.granted
        if missing > 0:
            # Half of the account is left for the next run-up, unless one call alone needs more.
            is_full = bool(run_up.calls) and run_up.bytes + size > self._account.limit // 2 + traced.variables.bytes
            wanted = max(missing, min(self._account.limit // 64, self._account.room))
            if is_full or not self._account.take(wanted):
                return False
            run_up.granted += wanted
        run_up.bytes += size
        if is_new:
            run_up.variables = {**snapshot(traced, inputs), **run_up.variables}
            run_up.input_bytes[traced] = input_bytes
        return True

    def _begin_again(self, traced: Traced, inputs: Inputs) -> bool:
        if not self._current.calls:
            return False
        self._forget_previous(after_flush=True)
        self._previous, self._current = self._current, KeptRunUp(self._timeline.step)
        if self._admit(traced, inputs):
            return True
        self._forget_previous(after_flush=True)
        return not self.before_non_finite and self._admit(traced, inputs)

    def _forget_previous(self, after_flush: bool = False) -> None:
        if self._previous is None:
            return
        if after_flush:
            self._timeline.flush()
        if self._previous is not self.before_non_finite:
            self._account.give_back(self._previous.granted)
        self._previous = None

    def pin(self, step: int, in_loss: bool) -> None:
        """Keeps the run-up that led to a non-finite value at this step.

        A loss scaler expects some in the gradients, and goes on.
        """
        run_up = self._previous if self._previous and step < self._current.first_step else self._current
        is_expected = not in_loss and any(traced.graph.scales_loss for traced in run_up.input_bytes)
        if self.before_non_finite is None and not is_expected:
            run_up.non_finite_step = step
            self.before_non_finite = run_up

    def forget_unpinned(self) -> None:
        self._current, self._previous = KeptRunUp(self._timeline.step), None
