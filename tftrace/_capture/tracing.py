"""Records each trace: its signature, its graph, and the Python state that it touched."""

import contextlib
import dis
import itertools
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Callable, Optional

from tftrace._capture import signatures
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._compat import functions, internals, keras, pipelines, tensors
from tftrace._graphs.library import Library
from tftrace._log.events import Location, StateAccess, Trace
from tftrace._state import places
from tftrace._state.frames import FrameHook, is_replica_thread, unprofiled
from tftrace._state.observer import Observer
from tftrace._state.places import Owner, Spot

_MOST_TRACE_EVENTS = 5000
_SIGNATURES_COMPARED = 50
_MOST_LISTED = 500
_SUSPECT_TRACES = 5


@dataclass
class _Lineage:
    """The traces of one tf.function object."""

    id: int
    earlier: deque[tuple[int, dict[str, signatures.Leaf]]] = field(
        default_factory=lambda: deque(maxlen=_SIGNATURES_COMPARED)
    )


@dataclass
class _Tracing:
    traced: Traced
    graph: Any
    observer: Observer
    outer: Optional["_Tracing"]
    started: float = field(default_factory=time.perf_counter)
    # (file, line) -> the tensor-dependent statement that the line was traced under.
    staged: dict[tuple[str, int], Optional[Location]] = field(default_factory=dict)
    branches: dict[int, Optional[Location]] = field(default_factory=dict)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.open: list[_Tracing] = []


class TraceRecorder:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.known: dict[int, Traced] = {}
        # (file, name) of every Python function that any trace ran.
        self.python_functions: set[tuple[str, str]] = set()
        self.failed: list[Traced] = []
        self.frame_hook = FrameHook(self._on_enter, self._on_leave)
        # AutoGraph's code -> the function that it was made from.
        self.converted: dict[CodeType, Any] = {}
        self.on_frame_end: Optional[Callable[[FrameType], None]] = None
        self.on_traced: Callable[[Traced], None] = lambda _: None
        self._thread = _ThreadState()
        self._latest_open: list[_Tracing] = []
        self._ids = itertools.count()
        self._lineages: weakref.WeakKeyDictionary[Any, _Lineage] = weakref.WeakKeyDictionary()

    @property
    def current(self) -> Optional[_Tracing]:
        opened = self._thread.open or (self._latest_open if is_replica_thread() else None)
        return opened[-1] if opened else None

    def on_trace(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        safely = self._timeline.safely
        tracing = safely(self._begin, *args)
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

    def on_convert(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        converted = wrapped(*args, **kwargs)
        self._timeline.safely(functions.register_conversion, args[0], converted, self.converted)
        return converted

    def lookup(self, concrete: Any, function: Optional[Any] = None, stage: Optional[tuple[Any, Any]] = None) -> Traced:
        """The record of a trace, made now if the trace is older than the block."""
        traced = self.known.get(id(concrete))
        if traced is None:
            traced = self._new(function, concrete.graph.name, concrete.function_type, stage)
            traced.event.observed = False
            traced.event.jit_compile = functions.is_compiled(concrete)
            self._describe_graph(traced, concrete)
        return traced

    def lineage(self, event: Trace) -> list[Traced]:
        """The traces of the same function that are still held, this one included."""
        return [other for other in self.known.values() if other.event.function_id == event.function_id]

    def failed_trace(self, function: Any, error: Exception, location: Optional[Location]) -> Traced:
        """The trace that a call failed in. A call can also fail before tracing, as on a wrong signature."""
        if self.failed and self.failed[-1].function is function:
            return self.failed.pop()
        traced = self._new(function, functions.name_of(function), None, None)
        traced.event.failure = places.failure_of(error, location or places.here())
        self._emit(traced.event)
        return traced

    @contextlib.contextmanager
    def _observing(self, tracing: _Tracing) -> Iterator[None]:
        opened = self._latest_open if is_replica_thread() else self._thread.open
        self._latest_open = opened
        opened.append(tracing)
        try:
            with internals.hiding_own_frames(), self.frame_hook.listening() as works:
                if not works:
                    self._timeline.unchecked("Python state", "a profiler was active while functions were traced")
                yield
        finally:
            opened.pop()
            if not opened and not self.on_frame_end:
                self.converted.clear()

    def _on_enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_varnames[:1] != ("self",) and places.owner_of(code.co_filename) is Owner.KERAS:
            return
        tracing = self.current
        if tracing is not None:
            self._timeline.safely(self._observe, tracing, frame)

    def _observe(self, tracing: _Tracing, frame: FrameType) -> None:
        tracing.observer.enter(frame)
        code = frame.f_code
        if places.owner_of(code.co_filename) is Owner.KERAS:
            return
        graph = internals.default_graph()
        # The body of a `for` over a dataset is traced as a function of its own.
        in_dataset_loop = tracing.traced.stage is not None and tracing.outer is not None
        if in_dataset_loop or (graph is not tracing.graph and functions.is_control_flow_graph(graph)):
            if id(graph) not in tracing.branches:
                tracing.branches[id(graph)] = places.user_location(places.stack(frame.f_back))
            lines = [places.original((code.co_filename, line or 0, ""))[:2] for _, line in dis.findlinestarts(code)]
            staged = dict.fromkeys(lines, tracing.branches[id(graph)])
            tracing.staged.update(staged)
            if in_dataset_loop or functions.is_in_loop_body(graph):
                tracing.traced.loops.update(staged)

    def _on_leave(self, frame: FrameType, returned: Any) -> None:
        tracing = self.current
        if tracing is not None and places.owner_of(frame.f_code.co_filename) is not Owner.KERAS:
            self._timeline.safely(tracing.observer.leave, frame, returned)
        if self.on_frame_end:
            self._timeline.safely(self.on_frame_end, frame)

    def _begin(self, function_type: Any, _: Any, graph: Any, options: Any) -> _Tracing:
        function = functions.function_being_traced() if options.function_cache is not None else None
        stage = functions.dataset_stage_being_traced() if functions.traces_for_dataset(options) else None
        traced = self._new(function, graph.name, function_type, stage if stage and stage[0] else None)
        traced.event.jit_compile = functions.traces_for_xla(options)
        roots = [pipelines.user_function(traced.stage[0])] if traced.stage else []
        observer = Observer(
            [*roots, None if function is None else function.python_function, traced.instance], self.converted
        )
        if self.current:
            traced.event.parent = self.current.traced.event.id
            observer.scopes = self.current.observer.scopes
        outer = self.current
        return _Tracing(traced, graph, observer, outer, staged=outer.staged if outer and traced.stage else {})

    def _new(self, function: Optional[Any], name: str, function_type: Any, stage: Optional[tuple[Any, Any]]) -> Traced:
        python_function = (
            pipelines.user_function(stage[0]) if stage else None if function is None else function.python_function
        )
        python_function, instance = functions.innermost(python_function)
        code = getattr(python_function, "__code__", None)
        owner = places.owner_of(code.co_filename) if code else Owner.PLUMBING
        spots = list(places.stack(sys._getframe()))
        name = code.co_name if code and stage else name
        entry = next((spot[2] for spot in spots if spot[2] in keras.ENTRY_POINTS and _is_keras(spot)), None)
        lineage = _Lineage(0) if function is None else self._lineages.setdefault(function, _Lineage(0))
        event = Trace(
            next(self._ids),
            f"{entry}/{name}" if entry and owner is Owner.KERAS else name,
            lineage.id,
            definition=places.locate_code(code) if code else None,
            call_site=places.user_location(spots),
            for_dataset=stage is not None,
            user_defined=owner in (Owner.USER, Owner.LIBRARY),
            for_user=owner in (Owner.USER, Owner.LIBRARY) or (owner is Owner.KERAS and stage is None),
        )
        leaves = signatures.input_leaves(function_type) if function_type else {}
        event.inputs = {path: leaf.text for path, leaf in leaves.items()}
        if lineage.earlier:
            compared = [(signatures.changes(old, leaves), trace) for trace, old in reversed(lineage.earlier)]
            event.changes, event.closest = min(compared, key=lambda pair: len(pair[0]))
            if len(lineage.earlier) == 1 and lineage.earlier[0][1] == leaves and functions.made_variables(function):
                # A first call that creates variables is always traced twice.
                event.changes = ()
        else:
            lineage.id = event.function_id = event.id
        lineage.earlier.append((event.id, leaves))
        replayable = event.user_defined or (owner is Owner.KERAS and stage is None)
        return Traced(event, None, function, instance, stage=stage, replayable=replayable)

    def _conclude(self, tracing: _Tracing) -> None:
        traced, observer = tracing.traced, tracing.observer
        event = traced.event
        event.seconds = time.perf_counter() - tracing.started
        traced.guards, traced.writes = observer.conclude(tensors.is_symbolic, lambda at: tracing.staged.get(at[:2]))
        traced.impurities = [
            item for item in observer.impurities.values() if places.owner_of(item.spot[0]) is Owner.USER
        ]
        traced.models = observer.compiled_models()
        self.python_functions.update(observer.functions)
        traced.user_files = {file for file, _ in observer.functions if places.owner_of(file) is Owner.USER}
        traced.replayable = traced.replayable or bool(traced.user_files and (traced.function or traced.stage))
        event.for_user = event.for_user or bool(traced.user_files)
        listed = sorted(traced.guards, key=lambda guard: guard.owner is not None)[:_MOST_LISTED]
        event.reads = tuple(guard.access for guard in listed)
        event.writes = tuple(write.access for write in traced.writes)
        event.impure_calls = tuple(
            StateAccess(item.text, item.source, places.locate(item.spot)) for item in traced.impurities
        )

    def _finish(self, tracing: _Tracing, concrete: Any) -> None:
        self._conclude(tracing)
        self._describe_graph(tracing.traced, concrete)
        if self.current and tracing.traced.stage:
            # No call will link it to the function that it runs in.
            self.current.traced.callees.append(tracing.traced)

    def _fail(self, tracing: _Tracing, error: Exception) -> None:
        self._conclude(tracing)
        traced = tracing.traced
        traced.unbuilt = list(tracing.observer.unbuilt.values())
        traced.event.failure = places.failure_of(error, places.user_location(functions.error_stack(error)))
        if self.current:
            self.current.traced.callees.append(traced)
        else:
            self.failed = [*self.failed[-8:], traced]
        self._emit(traced.event)

    def _describe_graph(self, traced: Traced, concrete: Any) -> None:
        event, graph = traced.event, concrete.graph
        traced.concrete = concrete
        source = Library(functions.atomic_of(concrete))
        event.ops = sum(inner.version for inner in source.graphs())
        if event.user_defined:
            event.digest = source.digest()
        event.outputs = signatures.outputs_text(graph)
        event.variables = tuple(map(tensors.variable_name, functions.variables_of(concrete)))
        constants = [tensor for tensor in graph.external_captures if tensor.dtype.name != "resource"]
        event.tensors = tuple(map(signatures.spec_text, constants[:_MOST_LISTED]))
        self.known[id(concrete)] = traced
        self._emit(event)
        self.on_traced(traced)

    def _emit(self, event: Trace) -> None:
        if event.id < _MOST_TRACE_EVENTS:
            self._timeline.emit(event)
        else:
            self._timeline.buffer.count_dropped("traces", 1, event)
        if event.user_defined and event.changes and len(self.lineage(event)) >= _SUSPECT_TRACES:
            message = f"{event.function} is traced again whenever {event.changes[0].argument} changes"
            self._timeline.suspect("retracing", message, event.call_site)


def _is_keras(spot: Spot) -> bool:
    return places.owner_of(spot[0]) is Owner.KERAS
