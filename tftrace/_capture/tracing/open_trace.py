"""Follows the Python of one function while it is being traced."""

import dis
import time
from types import FrameType
from typing import NamedTuple, Optional

from tftrace._capture.traced import PythonFacts, Traced
from tftrace._compat import functions, internals, tensors
from tftrace._compat.aliases import FuncGraph, Function, Signature
from tftrace._log.events import Location, Trace
from tftrace._state import places
from tftrace._state.frames import is_signal_handler
from tftrace._state.observer import Observer
from tftrace._state.places import Line, Owner
from tftrace._witness.traces import DatasetStage


class TraceStart(NamedTuple):
    """What is known about a trace before its Python has run. The event is completed and emitted afterwards."""

    event: Trace
    function: Optional[Function]
    instance: Optional[object]
    stage: Optional[DatasetStage]
    # Whether the function is one that a replay runs, judged by who wrote it.
    replayable: bool
    signature: Optional[Signature]


class OpenTrace:
    """Collects what one trace's Python does, until `TraceRecorder` makes a `Traced` of it."""

    def __init__(self, start: TraceStart, graph: FuncGraph, observer: Observer, outer: Optional["OpenTrace"]) -> None:
        self.start = start
        self.observer = observer
        self.callees: list[Traced] = []
        self.started = time.perf_counter()
        self._graph = graph
        # The body of a `for` over a dataset is traced as a function of its own.
        self._is_dataset_loop = start.stage is not None and outer is not None
        # For each line, the tensor-dependent `if` or loop that it was traced directly under.
        self._under: dict[Line, Optional[Location]] = outer._under if outer and start.stage else {}
        self._loops: dict[Line, Optional[Location]] = {}
        # By the id of a branch's or loop's graph, the statement that made it.
        self._statements: dict[int, Optional[Location]] = {}
        # A signal handler that has interrupted the trace. What it does is no part of the function.
        self._handler: Optional[FrameType] = None

    def add_callee(self, callee: Traced) -> None:
        if callee not in self.callees:
            self.callees.append(callee)

    def enter(self, frame: FrameType) -> None:
        if self._handler is not None:
            return
        if places.owner_of(frame.f_code.co_filename) is Owner.KERAS:
            self.observer.enter(frame)
            return
        if is_signal_handler(frame):
            self._handler = frame
            return
        self.observer.enter(frame)
        graph = internals.default_graph()
        if self._is_dataset_loop or (graph is not self._graph and functions.is_control_flow_graph(graph)):
            self._note_control_flow(frame, graph)

    def leave(self, frame: FrameType, returned: object) -> None:
        if frame is self._handler:
            self._handler = None
        self.observer.leave(frame, returned)

    def _note_control_flow(self, frame: FrameType, graph: FuncGraph) -> None:
        """Notes the branch and the loop that a frame's lines are traced under.

        A line is directly under a loop exactly when `_under` and `_loops` give the same statement for it.
        """
        if id(graph) not in self._statements:
            self._statements[id(graph)] = places.user_location(places.stack(frame.f_back))
        statement, code = self._statements[id(graph)], frame.f_code
        lines = [places.original((code.co_filename, line or 0, ""))[:2] for _, line in dis.findlinestarts(code)]
        self._under.update(dict.fromkeys(lines, statement))
        loop_graph = functions.enclosing_loop(graph)
        if loop_graph is None and self._is_dataset_loop:
            loop_graph = self._graph
        if loop_graph is not None:
            self._loops.update(dict.fromkeys(lines, self._statements.get(id(loop_graph), statement)))

    def conclude(self, failed: bool) -> PythonFacts:
        observer = self.observer
        guards, writes = observer.conclude(tensors.is_symbolic, lambda spot: self._under.get(spot[:2]))
        return PythonFacts(
            guards=tuple(guards),
            writes=tuple(writes),
            impurities=tuple(observer.impurities.values()),
            loops=self._loops,
            user_files=frozenset(file for file, _ in observer.functions if places.owner_of(file) is Owner.USER),
            models=tuple(observer.keras.compiled_models()),
            kept_by_keras=tuple(observer.keras.kept_tensors(tensors.is_symbolic)),
            context_caches=tuple(observer.keras.context_caches()),
            unbuilt=tuple(observer.keras.unbuilt.values()) if failed else (),
        )
