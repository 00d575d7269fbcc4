"""Follows replayed Python: saves its state, notes its lines, and stops it before a step that cannot be undone."""

import io
import socket
import sys
import threading
from types import CodeType, FrameType
from typing import Any, Callable, Optional, TypeVar

from tftrace._compat import internals
from tftrace._replay.journal import Journal
from tftrace._replay.stops import Stop
from tftrace._state import impure, places
from tftrace._state.accesses import Use
from tftrace._state.frames import is_replica_thread
from tftrace._state.observer import Observer
from tftrace._state.places import Owner, Spot
from tftrace._state.resolver import Reached
from tftrace._state.slots import is_a

T = TypeVar("T")
# AutoGraph's ways of staging a statement whose condition or range is a tensor.
_STAGING = ("_tf_if_stmt", "_tf_while_stmt", "_tf_if_exp", "_for_stmt")


class Tracer:
    def __init__(self, journal: Journal, roots: list[Any], converted: dict[CodeType, Any], check: Callable[[], None]):
        self._journal, self._check = journal, check
        self.observer = Observer(roots, converted, for_guards=False)
        self.observer.on_touch = self._on_touch
        # (file, line) in the order first run. Keras's lines are noted only when asked for.
        self.lines: dict[tuple[str, int], None] = {}
        self.with_keras_lines = False
        self.staged: dict[Spot, None] = {}
        # The tensor-dependent statements that were being traced when the user's code last raised.
        self.staged_at_raise: list[Spot] = []
        self.stop: Optional[Stop] = None
        self._forbidden: dict[tuple[str, int], Stop] = {}
        self._file_writes = internals.file_system_writes()
        self._importing: Optional[FrameType] = None
        self._last_error: Optional[BaseException] = None
        self._impurities_seen = 0

    def follow(self, work: Callable[[], T]) -> T:
        """One frame swaps the trace function in and out, so that coverage sees as many returns as calls."""
        previous, for_threads = sys.gettrace(), vars(threading).get("_trace_hook")
        threading.settrace(lambda *event: self._on_call(*event) if is_replica_thread() else sys.settrace(None))
        sys.settrace(self._on_call)
        try:
            return work()
        finally:
            sys.settrace(previous)
            threading.settrace(for_threads)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        try:
            return self._enter(frame)
        except Exception as error:
            # Python drops a trace function that raises, and the code might catch the error and go on unwatched.
            self.halt(Stop(f"tftrace could not follow {frame.f_code.co_name}: {error!r}"))

    def _enter(self, frame: FrameType) -> Any:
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
            if _stages(code) and (spot := places.user_spot(places.stack(frame))):
                self.staged[spot] = None
            return None
        self.observer.enter(frame)
        self._journal.save_frame(frame, self.observer.scopes.was_created)
        if len(self.observer.impurities) != self._impurities_seen:
            self._protect_sources()
        return self._on_event if owner is not Owner.KERAS or self.with_keras_lines else None

    def _in_import(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._importing = None
        return self._in_import

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._check()
            line = places.exact_original(frame.f_code.co_filename, frame.f_lineno)
            if line:
                self.lines[line] = None
                if line in self._forbidden:
                    self.halt(self._forbidden[line])
        elif event == "exception" and argument[1] is not self._last_error and argument[2] and not argument[2].tb_next:
            self._last_error = argument[1]
            self.staged_at_raise = _staged_around(frame)
        return self._on_event

    def halt(self, stop: Stop) -> None:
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


def _stages(code: CodeType) -> bool:
    return code.co_name.endswith(_STAGING) and "tf_" in code.co_name


def _staged_around(frame: Optional[FrameType]) -> list[Spot]:
    found = []
    while frame is not None:
        if _stages(frame.f_code) and (spot := places.user_spot(places.stack(frame))):
            found.append(spot)
        frame = frame.f_back
    return found


def _is_own_iterator(value: Any) -> bool:
    """Its `__next__` is the user's Python, whose state the journal can put back."""
    code = getattr(getattr(type(value), "__next__", None), "__code__", None)
    return code is not None and places.owner_of(code.co_filename) is Owner.USER


def _is_outlet(value: Any) -> bool:
    if is_a(value, io.IOBase):
        return not value.closed and value.writable()
    return is_a(value, socket.socket) or type(value).__module__ in ("_csv", "csv", "sqlite3", "tempfile")
