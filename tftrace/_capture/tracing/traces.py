"""Records each trace: its signature, its graph, and the Python state that it touched."""

import contextlib
import itertools
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Callable, Optional

from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import PythonFacts, Traced, python_function_of
from tftrace._capture.tracing import earlier_blocks, signatures
from tftrace._capture.tracing.known_traces import KnownTraces
from tftrace._capture.tracing.open_trace import OpenTrace, TraceStart
from tftrace._compat import functions, internals, keras, pipelines, tensors, training
from tftrace._compat.aliases import ConcreteFunction, FuncGraph, Function, Signature, TracingOptions
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._graphs import bulk
from tftrace._graphs.library import Library
from tftrace._log.events import Location, StateAccess, Trace
from tftrace._state import places
from tftrace._state.frames import Collector, FrameHook, is_replica_thread, unprofiled
from tftrace._state.observer import Observer
from tftrace._state.places import Owner, Spot
from tftrace._witness.traces import DatasetStage

_MOST_TRACE_EVENTS = 5000
_SIGNATURES_COMPARED = 50
_MOST_LISTED = 500
_SUSPECT_TRACES = 5
_EARLIER_FAILURES = 8


@dataclass
class _Lineage:
    """The latest signatures of one tf.function object, each after its trace's id."""

    first_trace: int
    earlier: deque[tuple[int, dict[str, signatures.ArgumentLeaf]]] = field(
        default_factory=lambda: deque(maxlen=_SIGNATURES_COMPARED)
    )


class _ThreadState(threading.local):
    """The traces that are under way on this thread, outermost first."""

    def __init__(self) -> None:
        self.open: list[OpenTrace] = []


class TraceRecorder:
    """Makes a `Traced` and a `Trace` event for each trace, and holds the traces by the id of their concrete function.

    `converted` is filled with the function behind each piece of AutoGraph's code. `on_traced` is told of each new
    trace. `on_frame_start` and `on_frame_end`, if given, are told of every frame of the user's, in a trace or not.
    """

    def __init__(
        self,
        timeline: Timeline,
        converted: dict[CodeType, FunctionType],
        on_traced: Callable[[Traced], None],
        on_frame_start: Optional[Callable[[FrameType], None]],
        on_frame_end: Optional[Callable[[FrameType], None]],
    ) -> None:
        self._timeline = timeline
        self._converted = converted
        self._on_traced = on_traced
        self._on_frame_start = on_frame_start
        self._on_frame_end = on_frame_end
        self.known = KnownTraces(timeline)
        self.failed: list[Traced] = []
        # (file, name) of every Python function that any trace ran.
        self.python_functions: set[tuple[str, str]] = set()
        self.frame_hook = FrameHook(self._on_enter, self._on_leave, with_all_of_keras=on_frame_start is not None)
        self._collector = Collector()
        self._thread = _ThreadState()
        # A strategy's replica threads trace into the graph that was opened last.
        self._latest_open: list[OpenTrace] = []
        self._ids = itertools.count()
        self._lineages: weakref.WeakKeyDictionary[Function, _Lineage] = weakref.WeakKeyDictionary()

    @property
    def current(self) -> Optional[OpenTrace]:
        opened = self._thread.open
        if not opened and is_replica_thread():
            opened = self._latest_open
        return opened[-1] if opened else None

    def on_trace(
        self, wrapped: Callable[..., ConcreteFunction], _: object, args: Args, kwargs: Kwargs
    ) -> ConcreteFunction:
        safely = self._timeline.safely
        tracing = unprofiled(safely, self._begin, *args)
        if tracing is None:
            return wrapped(*args, **kwargs)
        try:
            with self._observing(tracing):
                concrete = wrapped(*args, **kwargs)
        except Exception as error:
            safely(self._fail, tracing, error)
            raise
        unprofiled(safely, self._finish, tracing, concrete)
        return concrete

    def on_convert(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        converted = wrapped(*args, **kwargs)
        self._timeline.safely(self._note_conversion, converted, *args)
        return converted

    def _note_conversion(self, converted: FunctionType, original: FunctionType, *_: object) -> None:
        functions.register_conversion(original, converted, self._converted)

    def lookup(
        self, concrete: ConcreteFunction, function: Optional[Function] = None, stage: Optional[DatasetStage] = None
    ) -> Traced:
        """The record of a trace, made now if the trace is older than the block."""
        traced = self.known.find(concrete)
        if traced is not None:
            return traced
        start = self._start(function, concrete.graph.name, concrete.function_type, stage)
        start.event.observed = False
        start.event.jit_compile = functions.is_compiled(concrete)
        python = earlier_blocks.recall(concrete)
        _list_reads(start.event, python)
        return self._register(start, concrete, python, ())

    def failed_trace(self, function: Function, error: Exception, location: Optional[Location]) -> Traced:
        """The trace that a call failed in. A call can also fail before tracing, as on a wrong signature."""
        if self.failed and self.failed[-1].function is function:
            return self.failed.pop()
        start = self._start(function, functions.name_of(function), None, None)
        start.event.failure = places.failure_of(error, location or places.here())
        self._emit(start.event)
        return _traced(start, None, start.replayable, PythonFacts(), ())

    @contextlib.contextmanager
    def _observing(self, tracing: OpenTrace) -> Iterator[None]:
        opened = self._latest_open if is_replica_thread() else self._thread.open
        self._latest_open = opened
        opened.append(tracing)
        try:
            with internals.hiding_own_frames(), self._collector.followed(), self.frame_hook.listening() as works:
                if not works:
                    self._timeline.unchecked("Python state", "a profiler was active while functions were traced")
                yield
        finally:
            opened.pop()
            if not opened and not self._on_frame_end:
                self._converted.clear()

    def _on_enter(self, frame: FrameType) -> None:
        if self._on_frame_start:
            self._timeline.safely(self._on_frame_start, frame)
        tracing = self.current
        if tracing is not None and not self._collector.is_running_here():
            self._timeline.safely(tracing.enter, frame)

    def _on_leave(self, frame: FrameType, returned: object) -> None:
        tracing = self.current
        if tracing is not None:
            self._timeline.safely(tracing.leave, frame, returned)
        if self._on_frame_end:
            self._timeline.safely(self._on_frame_end, frame)

    def _begin(self, signature: Signature, _: object, graph: FuncGraph, options: TracingOptions) -> OpenTrace:
        function = functions.function_being_traced() if functions.traces_for_function(options) else None
        stage = None
        if functions.traces_for_dataset(options):
            wrapper, source = functions.dataset_stage_being_traced()
            stage = DatasetStage(wrapper, source, self._timeline.ledger.earlier_models.limit) if wrapper else None
        start = self._start(function, graph.name, signature, stage)
        start.event.jit_compile = functions.traces_for_xla(options)
        roots: list[object] = [pipelines.user_function(stage.function)] if stage else []
        roots += [None if function is None else function.python_function, start.instance]
        is_keras_own = stage is not None and pipelines.is_keras_stage(stage.function)
        observer = Observer(roots, self._converted, self._timeline.ledger.python_arrays, is_keras_own=is_keras_own)
        outer = self.current
        if outer:
            start.event.parent = outer.start.event.id
            observer.scopes = outer.observer.scopes
        return OpenTrace(start, graph, observer, outer)

    def _start(
        self, function: Optional[Function], name: str, signature: Optional[Signature], stage: Optional[DatasetStage]
    ) -> TraceStart:
        python_function = python_function_of(function, stage)
        wraps_an_op = stage is None and functions.is_public_op(python_function)
        python_function, instance = functions.innermost(python_function)
        code = getattr(python_function, "__code__", None)
        owner = places.owner_of(code.co_filename) if code else Owner.PLUMBING
        spots = list(places.stack(sys._getframe()))
        if code and stage:
            name = code.co_name
        keras_method = _keras_entry_point(spots) if owner is Owner.KERAS else ""
        if keras_method:
            name = f"{keras_method}/{name}"
        trace_id = next(self._ids)
        lineage = _Lineage(trace_id)
        if function is not None:
            lineage = self._lineages.setdefault(function, lineage)
        event = Trace(
            trace_id,
            name,
            lineage.first_trace,
            definition=places.locate_code(code) if code else None,
            call_site=places.user_location(spots),
            for_dataset=stage is not None,
            user_defined=owner in (Owner.USER, Owner.LIBRARY),
            for_user=owner in (Owner.USER, Owner.LIBRARY) or (owner is Owner.KERAS and stage is None) or wraps_an_op,
            in_users_reach=Owner.USER in (owner, _direct_caller(spots)),
            keras_method=keras_method,
        )
        _describe_signature(event, function, signature, lineage)
        return TraceStart(event, function, instance, stage, event.for_user, signature)

    def _conclude(self, tracing: OpenTrace, failed: bool) -> PythonFacts:
        event = tracing.start.event
        event.seconds = time.perf_counter() - tracing.started
        python = tracing.conclude(failed)
        self.python_functions.update(tracing.observer.functions)
        _list_reads(event, python)
        event.writes = tuple(write.access for write in python.writes)
        event.impure_calls = tuple(
            StateAccess(item.text, item.source, places.locate(item.spot)) for item in python.impurities if item.is_users
        )
        return python

    def _finish(self, tracing: OpenTrace, concrete: ConcreteFunction) -> None:
        python = self._conclude(tracing, failed=False)
        traced = self._register(tracing.start, concrete, python, tuple(tracing.callees))
        if self.current and traced.stage:
            # No call will link it to the function that it runs in.
            self.current.add_callee(traced)

    def _fail(self, tracing: OpenTrace, error: Exception) -> None:
        start, python = tracing.start, self._conclude(tracing, failed=True)
        start.event.failure = places.failure_of(error, places.user_location(functions.error_stack(error)))
        traced = _traced(start, None, _runs_users_code(start, python), python, tuple(tracing.callees))
        if self.current:
            self.current.add_callee(traced)
        else:
            self.failed = [*self.failed[-_EARLIER_FAILURES:], traced]
        self._emit(start.event)

    def _register(
        self, start: TraceStart, concrete: ConcreteFunction, python: PythonFacts, callees: tuple[Traced, ...]
    ) -> Traced:
        _describe_graph(start.event, concrete)
        replayable = _runs_users_code(start, python)
        # Replaying a collective would wait for the other workers, and even tracing one again uses up its key.
        is_collective = replayable and bool(self._timeline.safely(training.talks_to_other_workers, concrete))
        traced = _traced(start, concrete, replayable and not is_collective, python, callees)
        self._emit(start.event)
        self.known.add(traced)
        self._on_traced(traced)
        if is_collective:
            self._timeline.unchecked(start.event.function, "it talks to other workers, so it cannot be replayed alone")
        return traced

    def _emit(self, event: Trace) -> None:
        if event.id < _MOST_TRACE_EVENTS:
            self._timeline.emit(event)
        else:
            self._timeline.buffer.count_dropped("traces", 1, event)
        if event.user_defined and event.in_users_reach and event.changes:
            siblings = 1 + sum(other.event.function_id == event.function_id for other in self.known.all())
            if siblings >= _SUSPECT_TRACES:
                message = f"{event.function} is traced again whenever {event.changes[0].argument} changes"
                self._timeline.suspect("retracing", message, event.call_site)


def _list_reads(event: Trace, python: PythonFacts) -> None:
    event.for_user = event.for_user or bool(python.user_files)
    users_first = sorted(python.guards, key=lambda guard: guard.owner is not None)
    event.reads = tuple(guard.access for guard in users_first[:_MOST_LISTED])


def _traced(
    start: TraceStart,
    concrete: Optional[ConcreteFunction],
    replayable: bool,
    python: PythonFacts,
    callees: tuple[Traced, ...],
) -> Traced:
    return Traced(
        start.event, concrete, start.signature, start.function, start.instance, start.stage, replayable, python, callees
    )


def _runs_users_code(start: TraceStart, python: PythonFacts) -> bool:
    """Whether a trace is worth replaying. One that TensorFlow wrote is too when it calls the user's code."""
    can_be_called = start.function is not None or start.stage is not None
    return start.replayable or (can_be_called and bool(python.user_files))


def _direct_caller(spots: list[Spot]) -> Optional[Owner]:
    """The owner of the code that called into TensorFlow."""
    owners = (places.owner_of(file) for file, _, _ in spots)
    return next((owner for owner in owners if owner not in (Owner.PLUMBING, Owner.GENERATED)), None)


def _keras_entry_point(spots: list[Spot]) -> str:
    """The innermost of `fit`, `evaluate` and the like on the stack. It is empty if there is none."""
    for file, _, name in spots:
        if name in keras.ENTRY_POINTS and places.owner_of(file) is Owner.KERAS:
            return name
    return ""


def _describe_signature(
    event: Trace, function: Optional[Function], signature: Optional[Signature], lineage: _Lineage
) -> None:
    """Fills in the inputs and how they differ from the closest earlier trace, and adds the trace to its lineage."""
    leaves = signatures.input_leaves(signature) if signature else {}
    event.inputs = {path: leaf.shown for path, leaf in leaves.items()}
    if lineage.earlier:
        compared = [(signatures.changes(old, leaves), trace) for trace, old in reversed(lineage.earlier)]
        event.changes, event.closest = min(compared, key=lambda pair: len(pair[0]))
        _, first_leaves = lineage.earlier[0]
        if len(lineage.earlier) == 1 and first_leaves == leaves and functions.made_variables(function):
            # A first call that creates variables is always traced twice.
            event.changes = ()
    lineage.earlier.append((event.id, leaves))


def _describe_graph(event: Trace, concrete: ConcreteFunction) -> None:
    source = Library(functions.atomic_of(concrete))
    event.ops = sum(inner.version for inner in source.graphs())
    if event.user_defined:
        event.digest = source.digest()
    event.outputs = signatures.outputs_text(concrete.graph)
    variables = functions.variables_of(concrete)
    event.variables = tuple(map(tensors.variable_name, variables))
    weights = [tensors.components(variable)[0] for variable in variables if variable.trainable]
    event.weights = tuple(sorted(tensors.key_of(part.handle) for part in weights))
    if event.parent is None and event.for_user and event.observed:
        ops = [op for graph in source.graphs() for op in graph.get_operations()]
        event.unrolled = bulk.unrolled_loop(ops, len(concrete.inputs))
        event.constants = bulk.large_constants(ops)
    constants = [tensor for tensor in concrete.graph.external_captures if tensor.dtype.name != "resource"]
    event.tensors = tuple(map(signatures.spec_text, constants[:_MOST_LISTED]))
