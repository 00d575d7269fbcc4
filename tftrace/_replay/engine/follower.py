"""Follows replayed Python: saves its state, notes its lines, and stops it before a step that cannot be undone."""

import io
import socket
import sys
import threading
from collections.abc import Sequence
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, Callable, NoReturn, Optional, TypeVar

from tftrace._compat import internals, replaying, tensors
from tftrace._compat.aliases import Tensor
from tftrace._replay.engine.journal import Journal
from tftrace._replay.engine.stops import Stop
from tftrace._state import impure, places, syntax
from tftrace._state.accesses import Use
from tftrace._state.frames import is_replica_thread
from tftrace._state.observer import Observer, is_boilerplate
from tftrace._state.places import Owner, Spot
from tftrace._state.resolver import Reached
from tftrace._state.slots import is_a
from tftrace._state.visits import Visits

T = TypeVar("T")
Line = tuple[str, int]
# What `sys.settrace` takes. It returns the function that is to get the frame's later events.
TraceFunction = Callable[[FrameType, str, Any], Optional["TraceFunction"]]


class PythonFollower:
    """The trace function of one run, and afterwards the record of what its Python did."""

    def __init__(
        self,
        journal: Journal,
        roots: Sequence[object],
        converted: dict[CodeType, FunctionType],
        check: Callable[[], None],
        is_over: Callable[[], bool],
        in_detail: bool,
    ) -> None:
        """`in_detail` also notes Keras's lines, and what is needed to say why a condition depends on the mode."""
        self._journal, self._check, self._in_detail = journal, check, in_detail
        self._is_over = is_over
        self._latest_line: Optional[Line] = None
        self.observer = Observer(list(roots), converted, for_guards=False)
        self.observer.on_touch = self._on_touch
        self._visits = Visits(self.observer.scopes)
        # In the order in which they first ran.
        self.lines: dict[Line, None] = {}
        # The first exception that passed through each line.
        self.errors: dict[Line, BaseException] = {}
        # The lines that asked for a static shape with an unknown size in it.
        self.unknown_shapes: set[Line] = set()
        # For each line of the user's, the last tensor of an unknown rank or size whose shape was asked for under it.
        self.vague_tensors: dict[Line, Tensor] = {}
        # The local variables at the first run of each line of the user's.
        self.first_locals: dict[Line, dict[str, object]] = {}
        # The globals that the code of each file ran with.
        self.namespaces: dict[str, dict[str, object]] = {}
        # The statements that AutoGraph turned into ops, because their condition or range is a tensor.
        self.staged: dict[Spot, None] = {}
        # The tensor-dependent statements that were being traced when the user's code last raised.
        self.staged_at_raise: list[Spot] = []
        self.stop: Optional[Stop] = None
        self._forbidden: dict[Line, Stop] = {}
        self._file_writes = internals.file_system_writes()
        self._importing: Optional[FrameType] = None
        self._last_error: Optional[BaseException] = None
        self._impurities_seen = 0
        self._following = False

    def follow(self, work: Callable[[], T]) -> T:
        """One frame swaps the trace function in and out, so that coverage sees as many returns as calls."""
        if self._following:
            return work()
        previous, for_threads = sys.gettrace(), vars(threading).get("_trace_hook")
        threading.settrace(lambda *event: self._on_call(*event) if is_replica_thread() else sys.settrace(None))
        sys.settrace(self._on_call)
        try:
            self._following = True
            return work()
        finally:
            self._following = False
            sys.settrace(previous)
            threading.settrace(for_threads)

    def ran_statement_at(self, line: Line) -> bool:
        return any((line[0], number) in self.lines for number in syntax.statement_lines(*line))

    def _on_call(self, frame: FrameType, event: str, _: object) -> Optional[TraceFunction]:
        try:
            return self._enter(frame)
        except Exception as error:
            # Python drops a trace function that raises, and the code might catch the error and go on unwatched.
            self.halt(Stop(f"tftrace could not follow {frame.f_code.co_name}: {error!r}"))

    def _enter(self, frame: FrameType) -> Optional[TraceFunction]:
        code = frame.f_code
        if self._importing:
            return None
        if code.co_name == "<module>" and "__spec__" in frame.f_locals:
            # What a first import sets up has to stay.
            self._importing = frame
            return self._in_import
        owner = places.owner_of(code.co_filename)
        if owner is Owner.PLUMBING:
            if code in self._file_writes:
                self.halt(Stop("it writes through tf.io.gfile", impure.OUTPUT, places.user_spot(places.stack(frame))))
            if code in replaying.STAGING_CODE and (spot := places.user_spot(places.stack(frame))):
                self.staged[spot] = None
            if self._in_detail and code is replaying.STATIC_SHAPE_CODE:
                self._note_shape(frame)
            return None
        if self._in_detail:
            self.namespaces.setdefault(code.co_filename, frame.f_globals)
        if is_boilerplate(code) and code.co_name in ("<lambda>", "__init__"):
            # It only fills a new object, and its lines are none of the user's.
            self.observer.enter(frame)
            return None
        if owner is Owner.LIBRARY and self._visits.is_repeat(frame):
            return self._on_event
        self.observer.enter(frame)
        self._journal.save_frame(frame, self.observer.scopes.was_created)
        if len(self.observer.impurities) != self._impurities_seen:
            self._protect_sources()
        return self._on_event if owner is not Owner.KERAS or self._in_detail else None

    def _note_shape(self, frame: FrameType) -> None:
        tensor = frame.f_locals[frame.f_code.co_varnames[0]]
        shape = tensors.static_shape(tensor)
        if shape is None or None in shape:
            if spot := places.user_spot(places.stack(frame)):
                self.vague_tensors[spot[:2]] = tensor
            file, line, _ = next(places.stack(frame.f_back))
            self.unknown_shapes.add((file, line))

    def _in_import(self, frame: FrameType, event: str, _: object) -> Optional[TraceFunction]:
        if event == "return":
            self._importing = None
        return self._in_import

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Optional[TraceFunction]:
        if event == "line":
            line = places.exact_original(frame.f_code.co_filename, frame.f_lineno)
            if line:
                self._latest_line = line
                self.check_where_safe()
                if self._in_detail and line not in self.lines and places.owner_of(line[0]) is Owner.USER:
                    self.first_locals[line] = dict(frame.f_locals)
                self.lines[line] = None
                if line in self._forbidden:
                    self.halt(self._forbidden[line])
        elif event == "exception":
            self._note_error(frame, argument[1], argument[2])
        return self._on_event

    def check_where_safe(self) -> None:
        """A `with` line runs again on the way out, and an exception raised there would skip its `__exit__`."""
        if self._is_over() and not (self._following and self._latest_line and syntax.cleans_up(*self._latest_line)):
            self._check()

    def _note_error(self, frame: FrameType, error: BaseException, traceback: Optional[TracebackType]) -> None:
        if self._in_detail:
            file, line, _ = next(places.stack(frame))
            self.errors.setdefault((file, line), error)
        was_raised_here = traceback is not None and traceback.tb_next is None
        if was_raised_here and error is not self._last_error:
            self._last_error = error
            self.staged_at_raise = _staged_around(frame)

    def halt(self, stop: Stop) -> NoReturn:
        self.stop = self.stop or stop
        raise stop

    def _on_touch(self, reached: Reached, use: Use, spot: Spot) -> None:
        self._journal.save_route(reached.route, use in (Use.WRITE, Use.MUTATE))
        value = reached.value
        if use is Use.PRINT or impure.is_console(value):
            return
        if _is_outlet(value):
            self._forbidden[spot[:2]] = Stop(f"it uses {reached.text}, which is open for writing", impure.OUTPUT, spot)
        elif impure.is_python_iterator(value) and not _is_own_iterator(value) and use is not Use.WRITE:
            self._forbidden[spot[:2]] = Stop(f"it would advance {reached.text}", impure.ITERATOR, spot)

    def _protect_sources(self) -> None:
        self._impurities_seen = len(self.observer.impurities)
        for item in self.observer.impurities.values():
            if item.source == impure.RANDOM:
                self._journal.save(item.receiver, 0)
            elif item.source != impure.CLOCK and not _is_own_iterator(item.receiver):
                self._forbidden[item.spot[:2]] = Stop(f"{item.text} cannot be undone", item.source, item.spot)


def _staged_around(frame: Optional[FrameType]) -> list[Spot]:
    found = []
    while frame is not None:
        if frame.f_code in replaying.STAGING_CODE and (spot := places.user_spot(places.stack(frame))):
            found.append(spot)
        frame = frame.f_back
    return found


def _is_own_iterator(value: object) -> bool:
    """Its `__next__` is the user's Python, whose state the journal can put back."""
    code = getattr(getattr(type(value), "__next__", None), "__code__", None)
    return code is not None and places.owner_of(code.co_filename) is Owner.USER


def _is_outlet(value: Any) -> bool:
    if is_a(value, io.IOBase):
        return not value.closed and value.writable()
    return is_a(value, socket.socket) or type(value).__module__ in ("_csv", "csv", "sqlite3", "tempfile")
