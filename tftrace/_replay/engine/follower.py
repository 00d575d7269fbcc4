"""Follows replayed Python: saves its state, notes its lines, and stops it before a step that cannot be undone."""

import functools
import io
import socket
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, TracebackType
from typing import Any, Callable, NoReturn, Optional, TypeVar, cast

import tensorflow as tf

from tftrace._compat import replaying, tensors
from tftrace._compat.aliases import Tensor
from tftrace._compat.replaying import UNCONVERTED_CALL_CODE
from tftrace._replay.engine.forbidden import ForbiddenUses, Line
from tftrace._replay.engine.journal import Journal
from tftrace._replay.engine.playback import Playback
from tftrace._replay.engine.sandbox import Sandbox
from tftrace._replay.engine.screening import natives, trust
from tftrace._replay.engine.screening.lines import CodeFacts, LineFacts, facts_of, jumps_back, leaves_a_block, line_at
from tftrace._replay.engine.screening.screen import Refusal, Screen
from tftrace._replay.engine.screening.trust import Trust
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
# What `sys.settrace` takes. It returns the function that is to get the frame's later events.
TraceFunction = Callable[[FrameType, str, Any], Optional["TraceFunction"]]
# The names of the code in TensorFlow whose frames are looked at, whoever calls it.
_NOTED = frozenset({"<module>", *(code.co_name for code in (*replaying.STAGING_CODE, replaying.STATIC_SHAPE_CODE))})


@dataclass
class _ScreenedFrame:
    """A running frame whose lines are screened."""

    facts: CodeFacts
    # It can reach nothing that an earlier frame could not, so only the lines that change something need a look.
    is_repeat: bool
    # The line that is running, if that was screened.
    line: Optional[LineFacts] = None


class PythonFollower:
    """The trace function of one run, and afterwards the record of what its Python did."""

    def __init__(
        self,
        sandbox: Sandbox,
        journal: Journal,
        roots: Sequence[object],
        playback: Playback,
        in_detail: bool,
    ) -> None:
        """`in_detail` also notes Keras's lines, and what is needed to say why a condition depends on the mode."""
        self._sandbox, self._journal, self._playback, self._in_detail = sandbox, journal, playback, in_detail
        self._latest_line: Optional[Line] = None
        self.observer = Observer(list(roots), sandbox.converted, for_guards=False)
        self.observer.on_touch = self._on_touch
        self._visits = Visits(self.observer.scopes, natives.is_unknown)
        self._screen = Screen(journal, self.observer.scopes, playback.knows)
        self._screened: dict[FrameType, _ScreenedFrame] = {}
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
        self._forbidden = ForbiddenUses()
        self._awaits_line: Optional[FrameType] = None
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
            self._screened.clear()
            threading.settrace(for_threads)

    def ran_statement_at(self, line: Line) -> bool:
        return any((line[0], number) in self.lines for number in syntax.statement_lines(*line))

    def close(self) -> None:
        self._screen.close()

    def screen_call(self, function: object) -> None:
        try:
            self._screen.call(function)
        except Refusal as refusal:
            self.halt(Stop(str(refusal), spot=places.user_spot(places.stack(sys._getframe()))))

    def _on_call(self, frame: FrameType, event: str, _: object) -> Optional[TraceFunction]:
        try:
            # Each read of `f_code` calls the audit hook, so it is read once and passed on.
            code = frame.f_code
            # Nearly every frame is one part of TensorFlow calling another.
            if _is_plumbing(code.co_filename) and code.co_name not in _NOTED and frame.f_back not in self._screened:
                return None
            return self._enter(frame, code)
        except BaseException as error:
            self._raise_in(frame, error, None)

    def _raise_in(self, frame: FrameType, error: BaseException, local: Optional[TraceFunction]) -> NoReturn:
        """Python drops a trace function that raises. The `finally` blocks that run next must be screened too."""
        frame.f_trace = cast(TraceFunction, _Reinstalling(frame, self._on_call, local))
        # Python 3.9 would go on to report the instruction, and lose the error.
        frame.f_trace_opcodes = False
        if not isinstance(error, Exception):
            raise error
        # The code might catch an ordinary error, and go on.
        spot = places.user_spot(places.stack(frame))
        if isinstance(error, Refusal):
            self.halt(Stop(str(error), spot=spot))
        self.halt(Stop(f"tftrace could not follow {frame.f_code.co_name}", spot=spot, detail=repr(error)))

    def _enter(self, frame: FrameType, code: CodeType) -> Optional[TraceFunction]:
        if self._importing:
            return None
        if code.co_name == "<module>" and "__spec__" in frame.f_locals:
            # What a first import sets up has to stay.
            self._importing = frame
            return self._in_import
        trusted = trust.trust_of(code.co_filename)
        if trusted is Trust.UNSCREENED:
            return self._enter_framework(frame, code)
        caller = frame.f_back
        is_called_unseen = caller not in self._screened and getattr(caller, "f_code", None) is not UNCONVERTED_CALL_CODE
        if (is_called_unseen and trusted in (Trust.HELPER, Trust.REFUSED)) or not self._sandbox.is_replaying_thread():
            return None
        if trusted is Trust.WRITES_FILES:
            if not replaying.only_reads_files(frame):
                self.halt(Stop("it writes a file through tf.io", impure.OUTPUT, places.user_spot(places.stack(frame))))
            return None
        if trusted is Trust.REFUSED:
            if not trust.only_looks(code.co_name):
                module = trust.module_of(places.generated_from(code.co_filename) or code.co_filename)
                raise Refusal(f"it calls {code.co_name} of {module}, which may have an effect that cannot be undone")
            return None
        return self._enter_screened(frame, code)

    def _enter_framework(self, frame: FrameType, code: CodeType) -> Optional[TraceFunction]:
        if places.owner_of(code.co_filename) is Owner.KERAS:
            if code.co_varnames[:1] == ("self",) or code.co_name == "__init__":
                self._enter_keras_method(frame, code)
            if self._in_detail:
                self.namespaces.setdefault(code.co_filename, frame.f_globals)
                return self._on_event
        elif code in replaying.STAGING_CODE and (spot := places.user_spot(places.stack(frame))):
            self.staged[spot] = None
        elif self._in_detail and code is replaying.STATIC_SHAPE_CODE:
            self._note_shape(frame)
        if frame.f_back not in self._screened:
            return None
        frame.f_trace_lines = False
        return self._on_framework_event

    def _enter_keras_method(self, frame: FrameType, code: CodeType) -> None:
        if code.co_name == "__init__":
            self.observer.enter(frame)
        owner = frame.f_locals.get("self")
        if owner is not None and not self.observer.scopes.was_created(owner):
            self._journal.save_object(owner)

    def _enter_screened(self, frame: FrameType, code: CodeType) -> Optional[TraceFunction]:
        owner = places.owner_of(code.co_filename)
        if is_boilerplate(code) and code.co_name in ("<lambda>", "__init__"):
            # It only fills a new object, and its lines are none of the user's.
            self.observer.enter(frame)
            return None
        is_repeat = owner in (Owner.LIBRARY, Owner.PLUMBING) and self._visits.is_repeat(frame)
        self._screened[frame] = _ScreenedFrame(facts_of(code), is_repeat)
        if self._in_detail and owner is not Owner.PLUMBING:
            self.namespaces.setdefault(code.co_filename, frame.f_globals)
        if not is_repeat and owner is not Owner.PLUMBING:
            self.observer.enter(frame)
            if len(self.observer.impurities) != self._impurities_seen:
                self._protect_sources()
        return self._on_event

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
        try:
            if event == "line":
                self._on_line(frame, frame.f_lineno)
            elif event == "return":
                self._on_return(frame, argument, is_lasting=self._screened.pop(frame, None) is None)
            elif event == "opcode":
                self._on_instruction(frame)
            elif event == "exception":
                self._note_error(frame, argument[1], argument[2])
                if sys.version_info < (3, 10):
                    # After a stop, this version may give no event for the first line of a handler.
                    frame.f_trace_opcodes, self._awaits_line = True, frame
        except BaseException as error:
            self._raise_in(frame, error, self._on_event)
        return self._on_event

    def _on_line(self, frame: FrameType, number: int) -> None:
        self._awaits_line = None
        if frame.f_trace_opcodes:
            frame.f_trace_opcodes = False
        if not leaves_a_block(frame):
            self._note_line(frame, number)
            self._screen_line(frame, number)

    def _on_instruction(self, frame: FrameType) -> None:
        if frame is self._awaits_line:
            self._on_line(frame, line_at(frame))
        if stop := self._forbidden.before_instruction(frame):
            self.halt(stop)

    def _on_framework_event(self, frame: FrameType, event: str, argument: Any) -> Optional[TraceFunction]:
        try:
            if event == "return":
                # Nothing tells whether TensorFlow or Keras has made what it returns, or holds on to it.
                self._on_return(frame, argument, is_lasting=True)
        except BaseException as error:
            self._raise_in(frame, error, None)
        return self._on_framework_event

    def _on_return(self, frame: FrameType, returned: object, is_lasting: bool) -> None:
        caller = frame.f_back and self._screened.get(frame.f_back)
        if caller and caller.line and returned is not None and not is_a(returned, tf.Tensor):
            self._screen.result(returned, is_lasting, caller.line)

    def _screen_line(self, frame: FrameType, number: int) -> None:
        screened = self._screened.get(frame)
        if screened is None:
            return
        screened.line = None
        if not screened.is_repeat or number in screened.facts.changing:
            line = screened.facts.by_line.get(number)
            if line and line.iterates and frame.f_trace_opcodes and self._forbidden.are_on(self._latest_line):
                line = line._replace(iterates=False)
            screened.line = line and self._screened_line(frame, line)

    def _screened_line(self, frame: FrameType, line: LineFacts) -> LineFacts:
        try:
            return self._screen.line(frame, line)
        except Refusal:
            # The same use may be known by name, and can then be a finding.
            if stop := self._forbidden.certain_on(frame):
                self.halt(stop)
            raise

    def _note_line(self, frame: FrameType, number: int) -> None:
        file = frame.f_code.co_filename
        line = None if places.owner_of(file) is Owner.PLUMBING else places.exact_original(file, number)
        if line is None:
            return
        self._latest_line = line
        if self._sandbox.is_over() and not jumps_back(frame):
            self.check_where_safe()
        if self._in_detail and line not in self.lines and places.owner_of(line[0]) is Owner.USER:
            self.first_locals[line] = dict(frame.f_locals)
        self.lines[line] = None
        if self._forbidden.are_on(line) and (stop := self._forbidden.before_line(frame, number, line)):
            self.halt(stop)

    def check_where_safe(self) -> None:
        """A `with` line runs again on the way out, and an exception raised there would skip its `__exit__`."""
        line = self._latest_line if self._following else None
        if self._sandbox.is_over() and not (line and syntax.cleans_up(*line)):
            self._sandbox.check()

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
        if use in (Use.WRITE, Use.MUTATE) and type(reached.slot.holder) is CellType:
            # No frame tells which cell a name stands for, and the observer has found that out.
            self._journal.save_slot(reached.slot)
        value = reached.value
        if use is Use.PRINT or impure.is_console(value) or self._is_passed_to_python_call(reached):
            return
        if _is_outlet(value):
            stop = Stop(f"it uses {reached.text}, which is open for writing", impure.OUTPUT, spot)
            self._forbidden.add(reached.text, stop)
        elif impure.is_python_iterator(value) and not _is_own_iterator(value) and use is not Use.WRITE:
            self._forbidden.add(reached.text, Stop(f"it would advance {reached.text}", impure.ITERATOR, spot))

    def _is_passed_to_python_call(self, reached: Reached) -> bool:
        """As the file is in `tf.py_function(file.write, ...)`."""
        name = reached.rest[1] if reached.rest else None
        return type(name) is str and self._playback.knows_method(reached.value, name)

    def _protect_sources(self) -> None:
        self._impurities_seen = len(self.observer.impurities)
        for item in self.observer.impurities.values():
            if self._playback.knows_method(item.receiver, item.text.rpartition(".")[2]):
                continue
            if item.source not in (impure.RANDOM, impure.CLOCK) and not _is_own_iterator(item.receiver):
                self._forbidden.add(item.text, Stop(f"{item.text} cannot be undone", item.source, item.spot))


class _Reinstalling:
    """Stands as a frame's trace function, and puts the real ones back at the moment when Python drops it."""

    def __init__(self, frame: FrameType, for_calls: TraceFunction, for_frame: Optional[TraceFunction]) -> None:
        self._frame, self._for_calls, self._for_frame = frame, for_calls, for_frame

    def __del__(self) -> None:
        sys.settrace(self._for_calls)
        self._frame.f_trace = self._for_frame


@functools.cache
def _is_plumbing(file: str) -> bool:
    """Whether its lines are not screened, and it is no part of Keras, whose objects a run has to save."""
    return trust.trust_of(file) is Trust.UNSCREENED and places.owner_of(file) is not Owner.KERAS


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
