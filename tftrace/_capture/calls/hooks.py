"""Records each call of a tf.function. This is the hot path."""

import functools
import threading
import time
from collections import defaultdict
from typing import Callable, Optional

import tensorflow as tf

from tftrace._capture.calls.datasets import DatasetRecorder
from tftrace._capture.calls.python_calls import PythonCallRecorder
from tftrace._capture.calls.run_up import RunUpKeeper
from tftrace._capture.calls.saver import CallSaver
from tftrace._capture.calls.tripped_calls import TrippedCalls
from tftrace._capture.calls.witnesses import UseRecorder, Witnesses
from tftrace._capture.comparison.recorder import ComparisonRecorder
from tftrace._capture.comparison.steps import StepKeeper
from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.inference.graphs import KeptInference
from tftrace._capture.inference.recorder import InferenceRecorder
from tftrace._capture.sampling import Sampler
from tftrace._capture.taps.tapping import Tapping
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import BatchReads, Inputs, KeptCall, Traced
from tftrace._capture.tracing.traces import TraceRecorder
from tftrace._compat import functions, internals, tensors
from tftrace._compat.aliases import Arguments, ConcreteFunction, Function, Nest
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._log.events import Call, Location, NewShapes, Raised, Shape
from tftrace._state import places
from tftrace._witness.calls import PythonCall, Reason, detached

_MOST_REFUSALS = 16
_MOST_SHAPES = 1000
# How many frames above a nested call its tf.function can be.
_NESTED_CALL_DEPTH = 12


class _ThreadState(threading.local):
    """The (function, args, kwargs) of a call on this thread that has not reached its graph yet."""

    entering: Optional[tuple[Function, Args, Kwargs]] = None


class _RunningCall:
    """One call of a graph, from just before it runs until it has ended."""

    __slots__ = (
        *("arguments", "batches", "inference", "inputs", "kept"),
        *("outer_call", "python_calls", "is_in_step", "routine", "started", "traced"),
    )

    def __init__(
        self, traced: Traced, arguments: Optional[Arguments], inputs: Inputs, outer_call: Optional[int]
    ) -> None:
        self.traced, self.arguments, self.inputs, self.outer_call = traced, arguments, inputs, outer_call
        self.batches: BatchReads = []
        self.python_calls: list[PythonCall] = []
        self.kept: Optional[KeptCall] = None
        self.inference: Optional[KeptInference] = None
        self.started = 0.0
        self.routine = self.is_in_step = False


class CallRecorder:
    """Has the two hooks of a call: `on_call` sees the user's arguments, and `on_run` the trace that serves them."""

    def __init__(
        self,
        timeline: Timeline,
        *,
        sampler: Sampler,
        traces: TraceRecorder,
        uses: UseRecorder,
        witnesses: Witnesses,
        run_up: RunUpKeeper,
        saver: CallSaver,
        tapping: Tapping,
        eager_ops: EagerOps,
        datasets: DatasetRecorder,
        comparison: ComparisonRecorder,
        inference: InferenceRecorder,
        python_calls: PythonCallRecorder,
        steps: StepKeeper,
        tripped: TrippedCalls,
    ) -> None:
        self._timeline = timeline
        self._sampler = sampler
        self._traces = traces
        self._uses = uses
        self._witnesses = witnesses
        self._run_up = run_up
        self._saver = saver
        self._tapping = tapping
        self._eager_ops = eager_ops
        self._datasets = datasets
        self._comparison = comparison
        self._inference = inference
        self._python_calls = python_calls
        self._steps = steps
        self._tripped = tripped
        self._held = traces.known.held
        # Calls that raised before any graph ran, each with its witness.
        self.refused: list[Traced] = []
        self._thread = _ThreadState()
        self._is_eager = internals.eager_context().executing_eagerly
        self._count = 0
        self._shapes: defaultdict[int, set[tuple[Shape, ...]]] = defaultdict(set)

    def on_call(self, wrapped: Callable[..., T], function: Function, args: Args, kwargs: Kwargs) -> T:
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

    def on_run(self, wrapped: Callable[..., T], concrete: ConcreteFunction, args: Args, kwargs: Kwargs) -> T:
        safely = self._timeline.safely
        if not self._is_eager():
            safely(self._note_nested_call, concrete)
            return wrapped(*args, **kwargs)
        if functions.is_tape_backward(concrete):
            safely(self._steps.note_function, functions.atomic_of(concrete))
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
            safely(self._end, running, result)
            return result
        finally:
            self._timeline.thread.call = running.outer_call
            if running.traced.graph.python_tokens:
                self._python_calls.end(running.traced.graph.python_tokens)

    def _begin(self, concrete: ConcreteFunction, given: Inputs, captured: Inputs) -> _RunningCall:
        entering, function, arguments = self._thread.entering, None, None
        traced = self._held.get(id(concrete)) or self._traces.known.find(concrete)
        # Tracing can run other graphs first, such as the one that initialises new variables.
        if entering is not None and (traced is None or traced.function is entering[0]):
            function, arguments = entering[0], entering[1:]
            self._thread.entering = None
        traced = traced or self._traces.lookup(concrete, function)
        if not traced.usage.calls:
            self._prepare(traced)
        graph, thread = traced.graph, self._timeline.thread
        running = _RunningCall(traced, arguments, given + captured, thread.call)
        if graph.reads_iterator:
            self._datasets.before_graph_reads(running.inputs)
        running.routine = self._sampler.admit_routine(traced)
        if not running.routine and traced.usage.steps > 1:
            # The steps of the calls that were put off are only guessed.
            self._timeline.flush()
        # These events describe the state before the call, and so do not carry the call's number.
        if not (running.routine and graph.takes_gradients):
            self._comparison.before_call(traced)
        if self._steps.open is not None or not running.routine:
            running.is_in_step = self._steps.before_graph(traced, running.inputs)
        if not graph.takes_gradients:
            running.inference = self._inference.before_graph(traced, arguments, running.inputs)
        thread.call = self._count
        self._count += 1
        if not running.routine:
            self._look_closely(running)
        if graph.takes_gradients and graph.updates_variables:
            self._run_up.extend(traced, running.inputs, running.batches, running.python_calls)
        if graph.compiles_for_each_shape:
            self._note_shapes(traced, given)
        if graph.python_tokens:
            self._python_calls.begin(graph.python_tokens, running.python_calls)
        running.started = time.perf_counter()
        return running

    def _note_shapes(self, traced: Traced, given: Inputs) -> None:
        shapes, seen = tuple(map(tensors.static_shape, given)), self._shapes[traced.event.id]
        if shapes not in seen and len(seen) < _MOST_SHAPES:
            seen.add(shapes)
            self._timeline.emit(NewShapes(traced.event.id, shapes))

    def _prepare(self, traced: Traced) -> None:
        self._timeline.safely(self._tapping.prepare, traced)
        self._steps.note_function(functions.atomic_of(traced.concrete))
        if traced.replayable:
            self._traces.known.limit(traced)
        if traced.graph.takes_gradients:
            self._eager_ops.end_detail()

    def _look_closely(self, running: _RunningCall) -> None:
        running.kept = self._uses.note(running.traced, running.arguments, running.inputs)
        if running.kept is not None:
            self._witnesses.add_ops_before(running.traced, running.kept, self._eager_ops.program_so_far())
        self._tapping.before_call(running.traced)

    def _end(self, running: _RunningCall, result: Nest) -> None:
        seconds = time.perf_counter() - running.started
        if running.traced.graph.has_tripwires:
            self._hold_for_tripwires(running)
        self._tapping.after_call(running.traced, seconds, running.batches, running.routine)
        if running.kept is not None:
            self._add_reads(running, running.kept)
            self._witnesses.add_result(running.traced, running.kept, result)
        if running.is_in_step:
            self._steps.after_graph(running.traced, running.batches, running.python_calls)
        if running.inference is not None:
            call = running.traced, running.arguments, running.inputs, running.batches, result
            self._timeline.safely(self._inference.graphs.after_call, running.inference, *call)
        kept = running.kept
        if self._sampler.saw_non_finite:
            kept = self._keep_afterwards(running, self._sampler.reason_to_keep_non_finite())
            self._saver.save_run_up()
        if kept is not None:
            self._saver.note_finished(running.traced, kept)
        if self._tripped.to_keep:
            self._tripped.keep_them()

    def _hold_for_tripwires(self, running: _RunningCall) -> None:
        running.arguments = detached(running.arguments)
        call, step = running.traced.usage.calls - 1, self._timeline.step
        self._tripped.hold(running.traced.event.id, functools.partial(self._keep_tripped, running, call, step))

    def keep_tripped_calls(self) -> None:
        """For the end of a recording, or before a replay."""
        self._timeline.flush()
        self._tripped.keep_them()
        self._tripped.forget_calls()

    def _keep_tripped(self, running: _RunningCall, call: int, step: int) -> None:
        if running.kept is None or running.kept.reason is Reason.SAMPLE:
            running.kept = self._keep_afterwards(running, Reason.TRIPPED)
        if running.kept is not None:
            self._witnesses.date(running.kept, call, step)
            self._saver.note_finished(running.traced, running.kept)

    def _add_reads(self, running: _RunningCall, kept: KeptCall) -> None:
        # The batches are known once the call's outputs have been read.
        self._timeline.flush()
        self._witnesses.add_reads(running.traced, kept, running.batches, running.python_calls)

    def _keep_afterwards(self, running: _RunningCall, reason: Reason) -> Optional[KeptCall]:
        """Only now is the call known to matter. Unless it was kept already, its variables are as it left them."""
        traced = running.traced
        if running.kept is not None:
            self._witnesses.change_reason(running.kept, reason)
            return running.kept
        if not traced.replayable:
            return None
        call = traced.usage.calls - 1
        kept = self._witnesses.keep(traced, reason, running.arguments, running.inputs, call=call)
        if kept is not None:
            self._add_reads(running, kept)
        return kept

    def _note_failure(self, running: _RunningCall, error: Exception) -> None:
        traced, event = running.traced, running.traced.event
        if running.inference is not None and running.inference.step is not None:
            self._steps.end_inference(running.inference.step, None, None)
        stray = functions.stray_capture_stack(traced.concrete)
        if stray is not None and running.arguments is not None:
            self._witnesses.drop(traced)
            self._note_refusal(traced.function, running.arguments, error, places.user_location(stray))
            return
        self._timeline.emit(Call(event.function, event.id, False, time.perf_counter() - running.started))
        failure = places.failure_of(error, places.here())
        self._timeline.emit(Raised(failure, event.function, event.id))
        if isinstance(error, tf.errors.OutOfRangeError):
            self._tapping.after_end_of_data(traced)
        reason = self._sampler.reason_to_keep_failure(traced, error, is_kept=running.kept is not None)
        kept = None if reason is None else self._keep_afterwards(running, reason)
        if running.kept is not None:
            self._add_reads(running, running.kept)
        if kept is not None:
            self._witnesses.add_failure(kept, failure)
            if reason is Reason.RAISED:
                self._saver.note_finished(traced, kept)

    def _note_refusal(
        self, function: Function, arguments: Arguments, error: Exception, at: Optional[Location] = None
    ) -> None:
        traced = self._traces.failed_trace(function, error, at)
        event = traced.event
        self._timeline.emit(Raised(event.failure or places.failure_of(error), event.function, event.id))
        is_known = any(other.event.failure == event.failure for other in self.refused)
        if is_known or len(self.refused) >= _MOST_REFUSALS:
            return
        if self._witnesses.keep(traced, Reason.RAISED, arguments, [], call=0):
            self.refused.append(traced)

    def _note_eager_call(self, function: Function) -> None:
        self._timeline.emit(Call(functions.name_of(function), None, True))

    def _note_nested_call(self, concrete: ConcreteFunction) -> None:
        tracing = self._traces.current
        if tracing is not None and not functions.is_tape_backward(concrete):
            tracing.add_callee(self._traces.lookup(concrete, functions.function_being_traced(_NESTED_CALL_DEPTH)))
