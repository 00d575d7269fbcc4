"""Sees each call of a tf.function, and tells the features that listen. This is the hot path."""

import threading
import time
from collections.abc import Sequence
from typing import Callable, NamedTuple, Optional

from tftrace._capture.calls.listening import Audience, Feature, RunningCall
from tftrace._capture.sampling import Sampler
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Inputs, Traced
from tftrace._capture.tracing.traces import TraceRecorder
from tftrace._compat import functions, internals
from tftrace._compat.aliases import Arguments, AtomicFunction, ConcreteFunction, Function
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._log.events import Call, Location, Raised
from tftrace._state import places

# How many frames above a nested call its tf.function can be.
_NESTED_CALL_DEPTH = 12


class _ThreadState(threading.local):
    """The tf.function call on this thread that has not reached its graph yet, if there is one."""

    entering: Optional[tuple[Function, Arguments]] = None


class _Audiences(NamedTuple):
    """Who listens to the calls of one trace."""

    of_routine_calls: Audience
    of_other_calls: Audience


class CallRecorder:
    """Has the two hooks of a call: `on_call` sees the user's arguments, and `on_run` the trace that serves them."""

    def __init__(
        self,
        timeline: Timeline,
        sampler: Sampler,
        traces: TraceRecorder,
        features: Sequence[Feature],
        *,
        on_first_call: Callable[[Traced], None],
        on_refusal: Callable[[Function, Arguments, Exception, Optional[Location]], None],
        on_backward: Callable[[AtomicFunction], None],
    ) -> None:
        """`on_refusal` is told of a call that raised before any graph ran, and `on_backward` of a tape's own calls."""
        self._timeline, self._sampler, self._traces, self._features = timeline, sampler, traces, features
        self._on_first_call, self._on_refusal, self._on_backward = on_first_call, on_refusal, on_backward
        self._held = traces.known.held
        self._audiences: dict[int, _Audiences] = {}
        self._thread = _ThreadState()
        self._is_eager = internals.eager_context().executing_eagerly
        self._count = 0

    def on_call(self, wrapped: Callable[..., T], function: Function, args: Args, kwargs: Kwargs) -> T:
        if not self._is_eager():
            return wrapped(*args, **kwargs)
        if internals.functions_run_eagerly():
            self._timeline.safely(self._note_eager_call, function)
            return wrapped(*args, **kwargs)
        thread = self._thread
        outer, thread.entering = thread.entering, (function, (args, kwargs))
        try:
            return wrapped(*args, **kwargs)
        except Exception as error:
            if thread.entering is not None:
                self._timeline.safely(self._on_refusal, function, (args, kwargs), error, None)
            raise
        finally:
            thread.entering = outer

    def on_run(self, wrapped: Callable[..., T], concrete: ConcreteFunction, args: Args, kwargs: Kwargs) -> T:
        timeline = self._timeline
        if not self._is_eager():
            timeline.safely(self._note_nested_call, concrete)
            return wrapped(*args, **kwargs)
        if id(concrete) not in self._held and functions.is_tape_backward(concrete):
            timeline.safely(self._on_backward, functions.atomic_of(concrete))
            return wrapped(*args, **kwargs)
        outer_call = timeline.thread.call
        try:
            begun = timeline.safely(self._begin, concrete, *args, *kwargs.values())
            if begun is None:
                return wrapped(*args, **kwargs)
            call, audience = begun
            try:
                result = call.result = wrapped(*args, **kwargs)
            except Exception as error:
                timeline.safely(self._fail, call, audience, error)
                raise
            timeline.safely(self._end, call, audience)
            return result
        finally:
            timeline.thread.call = outer_call

    def _begin(self, concrete: ConcreteFunction, given: Inputs, captured: Inputs) -> tuple[RunningCall, Audience]:
        traced = self._held.get(id(concrete)) or self._traces.known.find(concrete)
        function = arguments = None
        entering = self._thread.entering
        # Tracing can run other graphs first, such as the one that initialises new variables.
        if entering is not None and (traced is None or traced.function is entering[0]):
            function, arguments = entering
            self._thread.entering = None
        traced = traced or self._traces.lookup(concrete, function)
        audiences = self._audiences.get(traced.event.id) or self._prepare(traced)
        call = RunningCall(traced, arguments, given + captured, self._sampler.admit_routine(traced))
        audience = audiences.of_routine_calls
        if not call.is_routine:
            audience = audiences.of_other_calls
            if traced.usage.steps > 1:
                # The steps of the calls that were put off are only guessed.
                self._timeline.flush()
        for note in audience.before:
            note(call)
        self._timeline.thread.call = self._count
        self._count += 1
        for note in audience.on_start:
            note(call)
        call.started = time.perf_counter()
        return call, audience

    def _prepare(self, traced: Traced) -> _Audiences:
        self._on_first_call(traced)
        listeners = [listener for feature in self._features for listener in feature.listeners_for(traced)]
        of_routine_calls = [listener for listener in listeners if listener.hears_routine_calls]
        audiences = self._audiences[traced.event.id] = _Audiences(Audience(of_routine_calls), Audience(listeners))
        return audiences

    @staticmethod
    def _end(call: RunningCall, audience: Audience) -> None:
        call.seconds = time.perf_counter() - call.started
        for note in audience.on_return:
            note(call)
        # A listener may hold the call for a while, and must not hold the user's results with it.
        call.result = None

    def _fail(self, call: RunningCall, audience: Audience, error: Exception) -> None:
        traced, event = call.traced, call.traced.event
        call.has_raised = True
        foreign_tensor = functions.foreign_capture_stack(traced.concrete)
        if foreign_tensor is None or call.arguments is None:
            self._timeline.emit(Call(event.function, event.id, False, time.perf_counter() - call.started))
            call.failure = places.failure_of(error, places.here())
            self._timeline.emit(Raised(call.failure, event.function, event.id))
        for note in audience.on_error:
            note(call, error)
        if foreign_tensor is not None and call.arguments is not None:
            # The graph captured a tensor of another graph, and so could not even start.
            self._on_refusal(traced.function, call.arguments, error, places.user_location(foreign_tensor))

    def _note_eager_call(self, function: Function) -> None:
        self._timeline.emit(Call(functions.name_of(function), None, True))

    def _note_nested_call(self, concrete: ConcreteFunction) -> None:
        tracing = self._traces.current
        if tracing is not None and not functions.is_tape_backward(concrete):
            tracing.add_callee(self._traces.lookup(concrete, functions.function_being_traced(_NESTED_CALL_DEPTH)))
