"""Checks the guards of each call that is not routine, and has the calls kept that matter for a replay."""

from collections.abc import Iterator
from typing import Optional

from tftrace._capture.calls.listening import Listener, RunningCall
from tftrace._capture.calls.saver import CallSaver
from tftrace._capture.calls.under_xla import TrippedCalls
from tftrace._capture.calls.witnesses import Witnesses
from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.sampling import Sampler
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Inputs, KeptCall, Traced
from tftrace._capture.tracing.state_changes import StateWatcher
from tftrace._capture.tracing.traces import TraceRecorder
from tftrace._compat.aliases import Arguments, Function
from tftrace._log.events import Location, Raised
from tftrace._state import places
from tftrace._witness.calls import Reason

_MOST_REFUSALS = 16


class CallKeeper:
    """Does what the sampler asks for. Some calls are chosen before they run, and others by how they ended."""

    def __init__(
        self,
        timeline: Timeline,
        sampler: Sampler,
        traces: TraceRecorder,
        state: StateWatcher,
        eager_ops: EagerOps,
        tripped: TrippedCalls,
        saver: CallSaver,
    ) -> None:
        self._timeline, self._sampler, self._traces, self._state = timeline, sampler, traces, state
        self._eager_ops, self._tripped, self._saver = eager_ops, tripped, saver
        self._witnesses = Witnesses(timeline, traces.known)
        # Calls that raised before any graph ran, each with its witness.
        self.refused: list[Traced] = []

    def listeners_for(self, traced: Traced) -> Iterator[Listener]:
        yield Listener(on_start=self._look_closely, hears_routine_calls=False)
        yield Listener(on_return=self._note_result, on_error=self._note_failure)

    def note_use(self, traced: Traced, arguments: Optional[Arguments], inputs: Inputs) -> Optional[KeptCall]:
        """Checks the guards of a trace that is about to run, keeps the call if it is worth keeping, and counts it."""
        changed = self._state.check(traced, thorough=self._sampler.wants_thorough_check(traced))
        reason = self._sampler.reason_to_keep(traced, changed)
        kept = None
        if reason is not None:
            kept = self._witnesses.keep(traced, reason, arguments, inputs, call=traced.usage.calls)
        self._sampler.count_call(traced)
        return kept

    def note_use_of_keras_stage(self, traced: Traced) -> None:
        """Keeps a tf.data function of Keras's own only once its state has changed after the first pass."""
        if traced.usage.calls and self._state.check(traced, thorough=True):
            self._witnesses.keep(traced, Reason.STATE_CHANGED, None, [], call=traced.usage.calls)
        self._sampler.count_call(traced)

    def _look_closely(self, call: RunningCall) -> None:
        call.kept = self.note_use(call.traced, call.arguments, call.inputs)
        if call.kept is not None:
            self._witnesses.add_ops_before(call.traced, call.kept, self._eager_ops.program_so_far())

    def _note_result(self, call: RunningCall) -> None:
        kept = call.kept
        if kept is not None:
            self._add_reads(call, kept)
            self._witnesses.add_result(call.traced, kept, call.result)
        if self._sampler.saw_non_finite:
            self._sampler.saw_non_finite = False
            kept = self._keep_afterwards(call, Reason.NON_FINITE)
            self._saver.save_run_up()
        if kept is not None:
            self._saver.note_finished(call.traced, kept)
        if self._tripped.to_keep:
            self._keep_tripped()

    def _note_failure(self, call: RunningCall, error: Exception) -> None:
        traced = call.traced
        if call.failure is None:
            # The graph could not start, so no call of it can be replayed.
            self._witnesses.drop(traced)
            return
        reason = self._sampler.reason_to_keep_failure(traced, error, is_kept=call.kept is not None)
        kept = None if reason is None else self._keep_afterwards(call, reason)
        if call.kept is not None:
            self._add_reads(call, call.kept)
        if kept is not None:
            kept.failure = call.failure
            if reason is Reason.RAISED:
                self._saver.note_finished(traced, kept)

    def note_refusal(self, function: Function, arguments: Arguments, error: Exception, at: Optional[Location]) -> None:
        """Records a call that raised before any graph ran, and keeps the first of each such failure."""
        traced = self._traces.failed_trace(function, error, at)
        event = traced.event
        self._timeline.emit(Raised(event.failure or places.failure_of(error), event.function, event.id))
        is_known = any(other.event.failure == event.failure for other in self.refused)
        if is_known or len(self.refused) >= _MOST_REFUSALS:
            return
        if self._witnesses.keep(traced, Reason.RAISED, arguments, [], call=0):
            self.refused.append(traced)

    def catch_up(self) -> None:
        """Reads the numbers of all calls, and keeps those that set off a tripwire."""
        self._timeline.flush()
        self._keep_tripped()
        self._tripped.forget_calls()

    def _keep_tripped(self) -> None:
        while self._tripped.to_keep:
            held = self._tripped.to_keep.popleft()
            call = held.call
            if call.kept is None or call.kept.reason is Reason.SAMPLE:
                call.kept = self._keep_afterwards(call, Reason.TRIPPED)
            if call.kept is not None:
                # Later calls may have run since.
                call.kept.call, call.kept.step = held.number_in_trace, held.step
                self._saver.note_finished(call.traced, call.kept)

    def _keep_afterwards(self, call: RunningCall, reason: Reason) -> Optional[KeptCall]:
        """Keeps a call that has ended. Unless it was kept already, its variables are as it left them."""
        traced = call.traced
        if call.kept is not None:
            call.kept.reason = reason
            return call.kept
        if not traced.replayable:
            return None
        kept = self._witnesses.keep(traced, reason, call.arguments, call.inputs, call=traced.usage.calls - 1)
        if kept is not None:
            self._add_reads(call, kept)
        return kept

    def _add_reads(self, call: RunningCall, kept: KeptCall) -> None:
        # The batches are known once the call's outputs have been read.
        self._timeline.flush()
        self._witnesses.add_reads(call.traced, kept, call.batches, call.python_calls)
