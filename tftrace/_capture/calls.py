"""Records each call of a tf.function. This is the hot path."""

import threading
import time
from collections import Counter
from typing import Any, Callable, Optional

import tensorflow as tf

from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.state_changes import LONGEST_UNCHECKED, StateWatcher, next_thorough_call
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import KeptCall, Traced
from tftrace._capture.tracing import TraceRecorder
from tftrace._capture.twins import Twins
from tftrace._capture.witnesses import FIRST_CALLS, Witnesses
from tftrace._compat import functions, internals, tensors
from tftrace._log.events import Call, Location, Raised
from tftrace._state import places
from tftrace._witness.calls import Reason


class _ThreadState(threading.local):
    # (function, args, kwargs) of a call that has not reached its graph yet.
    entering: Optional[tuple[Any, tuple[Any, ...], dict[str, Any]]] = None


class _Running:
    __slots__ = ("arguments", "batches", "inputs", "outer_call", "routine", "started", "traced", "witness")

    def __init__(self, traced: Traced, arguments: Any, inputs: list[Any], outer_call: Optional[int]) -> None:
        self.traced, self.arguments, self.inputs, self.outer_call = traced, arguments, inputs, outer_call
        self.batches: list[Any] = []
        self.witness: Optional[KeptCall] = None
        self.started = 0.0
        self.routine = False


class CallRecorder:
    def __init__(
        self, timeline: Timeline, traces: TraceRecorder, state: StateWatcher, twins: Twins, eager_ops: EagerOps
    ) -> None:
        self._timeline, self._traces, self._state, self._twins = timeline, traces, state, twins
        self._eager_ops = eager_ops
        self.witnesses = Witnesses(timeline, traces.known)
        self.calls_by_trace: Counter[int] = Counter()
        # Calls that raised before any graph ran, each with its witness.
        self.refused: list[Traced] = []
        # Not run for a routine call.
        self.before_call: Callable[[Traced], None] = lambda _: None
        self.before_iterator_read: Callable[[list[Any]], None] = lambda _: None
        self.steps_to_next_look: Callable[[], int] = lambda: 0
        self._thread = _ThreadState()
        self._is_eager = internals.eager_context().executing_eagerly
        self._count = 0
        self._non_finite_pending = False

    def on_call(self, wrapped: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_eager():
            return wrapped(*args, **kwargs)
        if internals.functions_run_eagerly():
            self._timeline.safely(self._note_eager_call, function)
            return wrapped(*args, **kwargs)
        thread = self._thread
        outer, thread.entering = thread.entering, (function, args, kwargs)
        try:
            return wrapped(*args, **kwargs)
        except Exception as error:
            if thread.entering is not None:
                self._timeline.safely(self._note_refusal, function, (args, kwargs), error)
            raise
        finally:
            thread.entering = outer

    def on_run(self, wrapped: Callable[..., Any], concrete: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        safely = self._timeline.safely
        if not self._is_eager():
            safely(self._note_nested_call, concrete)
            return wrapped(*args, **kwargs)
        if functions.is_tape_backward(concrete):
            return wrapped(*args, **kwargs)
        running = safely(self._begin, concrete, *args, *kwargs.values())
        if running is None:
            return wrapped(*args, **kwargs)
        try:
            result = wrapped(*args, **kwargs)
        except Exception as error:
            safely(self._note_failure, running, error)
            raise
        else:
            safely(self._end, running)
            return result
        finally:
            self._timeline.thread.call = running.outer_call

    def saw_non_finite(self) -> None:
        self._non_finite_pending = True
        self.witnesses.pin_run_up()

    def note_use(self, traced: Traced, arguments: Any, inputs: list[Any]) -> Optional[KeptCall]:
        """Checks the guards of a trace that is about to run, and keeps the call if it is worth keeping."""
        changed = self._state.check(traced)
        reason = Reason.FIRST if not traced.calls else Reason.STATE_CHANGED if changed else None
        witness = None
        if traced.replayable and (reason or self.witnesses.wants_sample(traced)):
            witness = self.witnesses.keep(traced, reason or Reason.SAMPLE, arguments, inputs)
        self._count_use(traced)
        return witness

    def _count_use(self, traced: Traced) -> None:
        traced.calls += 1
        traced.last_call = self._timeline.order
        self.calls_by_trace[traced.event.id] += 1

    def _begin(self, concrete: Any, given: list[Any], captured: list[Any]) -> _Running:
        entering, function, arguments = self._thread.entering, None, None
        traced = self._traces.known.get(id(concrete))
        # Tracing can run other graphs first, such as the one that initialises new variables.
        if entering is not None and (traced is None or traced.function is entering[0]):
            function, arguments, self._thread.entering = entering[0], entering[1:], None
        traced = traced or self._traces.lookup(concrete, function)
        if not traced.calls:
            self._prepare(traced)
        timeline = self._timeline
        running = _Running(traced, arguments, given + captured, timeline.thread.call)
        if traced.reads_iterator:
            self.before_iterator_read(running.inputs)
        is_due = traced.calls >= traced.routine_calls or timeline.step >= timeline.routine_steps
        running.routine = not is_due and traced.guard_set is not None and traced.guard_set.seems_unchanged()
        if not running.routine:
            self.before_call(traced)
        timeline.thread.call = self._count
        self._count += 1
        if running.routine:
            self._count_use(traced)
        else:
            self._look_closely(running)
        if traced.takes_gradients and traced.updates_variables:
            self.witnesses.extend_run_up(traced, running.inputs, running.batches)
        running.started = time.perf_counter()
        return running

    def _look_closely(self, running: _Running) -> None:
        witness = running.witness = self.note_use(running.traced, running.arguments, running.inputs)
        if witness is not None:
            witness.batches = running.batches
            witness.before = self._eager_ops.program_so_far()
        self._twins.before_call(running.traced)

    def _prepare(self, traced: Traced) -> None:
        traced.variables = [
            part for whole in functions.variables_of(traced.concrete) for part in tensors.components(whole)
        ]
        traced.variable_bytes = sum((part.shape.num_elements() or 0) * part.dtype.size for part in traced.variables)
        self._timeline.safely(self._twins.prepare, traced)
        if traced.takes_gradients:
            self._eager_ops.settle()

    def _end(self, running: _Running) -> None:
        seconds = time.perf_counter() - running.started
        if self._twins.after_call(running.traced, seconds, running.batches, running.routine) and not running.routine:
            self._plan_routine(running.traced)
        if self._non_finite_pending:
            self._non_finite_pending = False
            self._keep_late(running, Reason.NON_FINITE)

    def _plan_routine(self, traced: Traced) -> None:
        """Between two short graphs Python finds its caches cold, so asking each part on each call is dear."""
        if traced.calls >= FIRST_CALLS and traced.takes_gradients:
            timeline = self._timeline
            ahead = range(timeline.step, timeline.step + min(self.steps_to_next_look(), LONGEST_UNCHECKED))
            timeline.routine_steps = next(filter(timeline.options.gradient_steps.__contains__, ahead), ahead.stop)
            # Samples are taken at powers of two, which are among these.
            traced.routine_calls = next_thorough_call(traced.calls)

    def _keep_late(self, running: _Running, reason: Reason) -> None:
        """Only now is the call known to matter; its variables are as it left them."""
        if running.witness is not None:
            running.witness.reason = reason
        elif running.traced.replayable:
            witness = self.witnesses.keep(running.traced, reason, running.arguments, running.inputs)
            if witness is not None:
                witness.batches, witness.call = running.batches, witness.call - 1

    def _note_failure(self, running: _Running, error: Exception) -> None:
        traced, event = running.traced, running.traced.event
        stray = functions.stray_capture_stack(traced.concrete)
        if stray is not None and running.arguments is not None:
            self.witnesses.drop(traced)
            self._note_refusal(traced.function, running.arguments, error, places.user_location(stray))
            return
        self._timeline.emit(Call(event.function, event.id, False, time.perf_counter() - running.started))
        self._timeline.emit(Raised(places.failure_of(error, places.here()), event.function, event.id))
        if not isinstance(error, tf.errors.OutOfRangeError):
            self._keep_late(running, Reason.RAISED)
            return
        self._twins.after_end_of_data(traced)
        if running.witness or (
            event.user_defined and all(kept.reason != Reason.EXHAUSTED for kept in traced.witnesses)
        ):
            self._keep_late(running, Reason.EXHAUSTED if traced.reads_iterator else Reason.RAISED)

    def _note_refusal(self, function: Any, arguments: Any, error: Exception, at: Optional[Location] = None) -> None:
        traced = self._traces.failed_trace(function, error, at)
        self._timeline.emit(
            Raised(traced.event.failure or places.failure_of(error), traced.event.function, traced.event.id)
        )
        seen = any(other.event.failure == traced.event.failure for other in self.refused)
        if not seen and len(self.refused) < 16 and self.witnesses.keep(traced, Reason.RAISED, arguments, []):
            self.refused.append(traced)

    def _note_eager_call(self, function: Any) -> None:
        self._timeline.emit(Call(functions.name_of(function), None, True))

    def _note_nested_call(self, concrete: Any) -> None:
        tracing = self._traces.current
        if tracing is not None and not functions.is_tape_backward(concrete):
            callee = self._traces.lookup(concrete, functions.function_being_traced(depth=12))
            if callee not in tracing.traced.callees:
                tracing.traced.callees.append(callee)
