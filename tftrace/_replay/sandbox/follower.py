"""Follows replayed Python: saves its state, notes its lines, and stops it before a step that cannot be undone."""

import dis
import inspect
import sys
import threading
from collections.abc import Sequence
from types import CodeType, FrameType, TracebackType
from typing import Any, Callable, NoReturn, Optional, TypeVar, cast

import numpy as np

from tftrace._compat import replaying, tensors
from tftrace._compat.aliases import Tensor
from tftrace._compat.replaying import UNCONVERTED_CALL_CODE
from tftrace._replay.limits import Stop
from tftrace._replay.ops.stand_ins import Playback
from tftrace._replay.sandbox import trust
from tftrace._replay.sandbox.frames import Depth, ScreenedFrame
from tftrace._replay.sandbox.python_values import ValueLog
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._replay.sandbox.screen import AccessCheck, Screen
from tftrace._replay.sandbox.trust import Trust
from tftrace._replay.sandbox.undoing import Journal
from tftrace._state import impure, places, slots
from tftrace._state.frames import is_replica_thread
from tftrace._state.observer import Observer, is_boilerplate
from tftrace._state.places import Line, Owner, Spot
from tftrace._state.reach import Reach
from tftrace._state.scopes import Visits, is_inert
from tftrace._state.slots import is_a
from tftrace._state.source import syntax
from tftrace._state.source.paths import Access, Path, Use
from tftrace._state.source.statements import COMPREHENSIONS, changes_anything

T = TypeVar("T")
# What `sys.settrace` takes. It returns the function that is to get the frame's later events.
TraceFunction = Callable[[FrameType, str, Any], Optional["TraceFunction"]]
_STAGING_FILES = frozenset(code.co_filename for code in replaying.STAGING_CODE)
# When a frame that no screened code has called needs a look. An enum's members would be slower to read.
_ALWAYS, _NEVER, _IF_UNCONVERTED = "always", "never", "if AutoGraph calls it without converting it"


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
        self._sandbox, self._in_detail = sandbox, in_detail
        self._deadline = sandbox.deadline
        self.observer = Observer(list(roots), sandbox.converted, sandbox.room.python_arrays, for_guards=False)
        self._scopes = self.observer.scopes
        self._visits = Visits(self._scopes, trust.is_unknown)
        self._screen = Screen(journal, self._scopes, playback)
        self._passed_by = self._screen.passed_by
        # The frames that are screened. That of a comprehension goes with the frame whose statement it is a part of.
        self._screened: dict[FrameType, ScreenedFrame] = {}
        self._comprehensions: set[FrameType] = set()
        # By the id of each code object. The list holds those, so that their ids are not given to others.
        self._interests: dict[int, str] = {}
        self._seen_code: list[CodeType] = []
        # The frame of the innermost `follow`, beyond which lies only the code that asked for an explanation.
        self._base: Optional[FrameType] = None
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
        self.values = ValueLog()
        # The local variables when the first exception passed through each line of the user's.
        self.locals_at_errors: dict[Line, dict[str, object]] = {}
        # The globals that the code of each file ran with.
        self.namespaces: dict[str, dict[str, object]] = {}
        # The statements that AutoGraph turned into ops, because their condition or range is a tensor.
        self.staged: dict[Spot, None] = {}
        # The tensor-dependent statements that were being traced when the user's code last raised.
        self.staged_at_raise: list[Spot] = []
        # What the Python conditions on each line came to, where AutoGraph has converted them.
        self.conditions: set[tuple[Line, bool]] = set()
        self.stop: Optional[Stop] = None
        self.frames_screened = 0
        self._awaits_line: Optional[FrameType] = None
        self._importing: Optional[FrameType] = None
        self._last_error: Optional[BaseException] = None

    @places.entry_of_a_replay
    def follow(self, work: Callable[[], T]) -> T:
        """Runs the work under the trace function.

        One frame swaps the trace function in and out, so that coverage sees as many returns as calls.
        """
        outer, self._base = self._base, sys._getframe()
        if outer is not None:
            try:
                return work()
            finally:
                self._base = outer
        previous, for_threads = sys.gettrace(), vars(threading).get("_trace_hook")
        try:
            threading.settrace(lambda *event: self._on_call(*event) if is_replica_thread() else sys.settrace(None))
            sys.settrace(self._on_call)
            return work()
        finally:
            self._base, self._deadline.line = None, None
            sys.settrace(previous)
            while self._screened:
                frame, screened = self._screened.popitem()
                if frame not in self._comprehensions:
                    screened.end()
            self._comprehensions.clear()
            threading.settrace(for_threads)

    def stack_from(self, frame: Optional[FrameType]) -> Callable[[], list[Spot]]:
        """Notes the stack of the replayed code. Few stacks are ever read, so its lines are looked up only then."""
        raw = []
        while frame is not None and frame is not self._base:
            code = frame.f_code
            raw.append((code.co_filename, frame.f_lineno or 0, code.co_name))
            frame = frame.f_back
        return lambda: [places.original(spot) for spot in raw]

    def ran_statement_at(self, line: Line) -> bool:
        return syntax.has_statement(self.lines, line)

    def close(self) -> None:
        self._screen.locks.release_all()
        self.values.close()
        self._interests.clear()
        self._seen_code.clear()
        # An outcome keeps this object, and must not keep alive all that the run has reached.
        self._scopes.forget_insides()

    def screen_call(self, function: object) -> None:
        """Screens a callable that TensorFlow is about to call. What it may change is watched until the scope ends."""
        self._scopes.mark_lasting(function)
        reach = Reach(self._scopes, {"function": function}, {})
        try:
            AccessCheck(self._screen, lambda _: None).check(Access(Path("function"), Use.CALL, 0), reach)
        except Stop as stop:
            self.halt(Stop(stop.reason, spot=places.user_spot(places.stack(sys._getframe()))))

    def _on_call(self, frame: FrameType, event: str, _: object) -> Optional[TraceFunction]:
        # Nearly every frame is one part of TensorFlow calling another. Reading its code would call the audit hook.
        module = frame.f_globals.get("__name__")
        has_screened_caller = frame.f_back in self._screened
        if module in self._passed_by and not has_screened_caller:
            return None
        try:
            code = frame.f_code
            if has_screened_caller:
                return self._enter(frame, code)
            interest = self._interests.get(id(code)) or self._look_at(code, module)
            if interest is _NEVER:
                return None
            if interest is _IF_UNCONVERTED and getattr(frame.f_back, "f_code", None) is not UNCONVERTED_CALL_CODE:
                return None
            return self._enter(frame, code)
        except BaseException as error:
            self._raise_in(frame, error, None)

    def _look_at(self, code: CodeType, module: object) -> str:
        """Decides once in a run when a frame of this code needs a look, though no screened code has called it."""
        if self._is_of_no_interest(code):
            # This is noted by module, since expecting a procedure makes its module of interest again.
            self._screen.pass_by(module)
        self._seen_code.append(code)
        self._interests[id(code)] = _interest_in(code, self._in_detail)
        return self._interests[id(code)]

    def _is_of_no_interest(self, code: CodeType) -> bool:
        """Says whether no function of the code's module needs a look, unless screened code calls it."""
        file = code.co_filename
        is_noted = file in _STAGING_FILES or (self._in_detail and file == replaying.STATIC_SHAPE_CODE.co_filename)
        return trust.trust_of(file) is Trust.UNSCREENED and not is_noted

    def _raise_in(self, frame: FrameType, error: BaseException, local: Optional[TraceFunction]) -> NoReturn:
        """Raises an error in a frame, and keeps the trace function in place.

        Python drops a trace function that raises. The `finally` blocks that run next must be screened too.
        """
        frame.f_trace = cast(TraceFunction, _Reinstalling(frame, self._on_call, local))
        # Python 3.9 would go on to report the instruction, and lose the error.
        frame.f_trace_opcodes = False
        if not isinstance(error, (Exception, Stop)):
            raise error
        spot = places.user_spot(places.stack(frame))
        if isinstance(error, Stop):
            error.spot = error.spot or spot
            self.halt(error)
        # The code might catch an ordinary error, and go on.
        self.halt(Stop(f"tftrace could not follow {frame.f_code.co_name}", spot=spot, detail=repr(error)))

    def _enter(self, frame: FrameType, code: CodeType) -> Optional[TraceFunction]:
        if self._importing or not self._sandbox.is_replaying_thread():
            return None
        if code.co_name == "<module>" and "__spec__" in frame.f_locals:
            # What a first import sets up has to stay.
            self._importing = frame
            return self._in_import
        trusted, caller = trust.trust_of(code.co_filename), self._caller_of(frame)
        if code.co_name in COMPREHENSIONS and (caller or trusted is Trust.SCREENED):
            return self._enter_comprehension(frame, caller)
        if trusted is Trust.WRITES:
            return self._enter_keras(frame, code)
        if trusted is Trust.UNSCREENED:
            return self._enter_tensorflow(frame, code, caller)
        is_called_by_screened = caller is not None and caller.depth is not Depth.WRITES
        is_called_seen = is_called_by_screened or getattr(frame.f_back, "f_code", None) is UNCONVERTED_CALL_CODE
        if trusted in (Trust.HELPER, Trust.REFUSED) and not is_called_seen:
            return None
        if trusted is Trust.WRITES_FILES:
            if not replaying.only_reads_files(frame):
                raise Stop("it writes a file through tf.io", impure.OUTPUT)
            return None
        if trusted is Trust.REFUSED:
            if not trust.only_looks(code.co_name):
                module = trust.module_of(places.generated_from(code.co_filename) or code.co_filename)
                raise Stop(f"it calls {code.co_name} of {module}, which may have an effect that cannot be undone")
            return None
        return self._enter_screened(frame, code)

    def _caller_of(self, frame: FrameType) -> Optional[ScreenedFrame]:
        caller = frame.f_back
        return None if caller is None else self._screened.get(caller)

    def _own_screen(self, frame: FrameType) -> Optional[ScreenedFrame]:
        return None if frame in self._comprehensions else self._screened.get(frame)

    def _enter_comprehension(self, frame: FrameType, caller: Optional[ScreenedFrame]) -> TraceFunction:
        """Makes a comprehension's frame a part of its statement.

        Its accesses were checked with the statement that it is in, and what its callees return goes there too.
        """
        maker = frame.f_back
        while caller is None and maker is not None:
            caller, maker = self._own_screen(maker), maker.f_back
        if caller is not None:
            self._screened[frame] = caller
            self._comprehensions.add(frame)
        return self._on_event

    def _enter_keras(self, frame: FrameType, code: CodeType) -> Optional[TraceFunction]:
        self._scopes.note_constructor(frame)
        is_noted = self._in_detail and places.owner_of(code.co_filename) is Owner.KERAS
        if is_noted:
            self.namespaces.setdefault(code.co_filename, frame.f_globals)
        if _may_write(code):
            return self._screen_frame(frame, code, Depth.WRITES)
        return self._line_noter(code.co_filename) if is_noted else self._await_result(frame)

    def _line_noter(self, file: str) -> TraceFunction:
        """Makes the trace function for a frame of Keras that changes nothing.

        Most lines of a step are such, and need only be listed.
        """

        def on_event(frame: FrameType, event: str, argument: object) -> Optional[TraceFunction]:
            if event == "line":
                self._deadline.line = file, frame.f_lineno
                self.lines[self._deadline.line] = None
            else:
                self._on_event(frame, event, argument)
            return frame.f_trace

        return on_event

    def _enter_tensorflow(
        self, frame: FrameType, code: CodeType, caller: Optional[ScreenedFrame]
    ) -> Optional[TraceFunction]:
        if self._in_detail and code in replaying.CHOOSING_CODE:
            self._note_condition(frame)
        is_in_procedure = caller is not None and caller.is_procedure
        if self._screen.expects(code) or (is_in_procedure and trust.is_procedure(code)):
            return self._screen_frame(frame, code, Depth.PROCEDURE)
        if code in replaying.STAGING_CODE and (spot := places.user_spot(places.stack(frame))):
            self.staged[spot] = None
        elif self._in_detail and code is replaying.STATIC_SHAPE_CODE:
            self._note_shape(frame)
        return self._await_result(frame)

    def _await_result(self, frame: FrameType) -> Optional[TraceFunction]:
        """Asks for the return of a frame whose lines are not screened, if its caller needs the result."""
        caller = self._caller_of(frame)
        if caller is None or caller.running is None:
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _enter_screened(self, frame: FrameType, code: CodeType) -> Optional[TraceFunction]:
        owner = places.owner_of(code.co_filename)
        if is_boilerplate(code) and code.co_name in ("<lambda>", "__init__"):
            # It only fills a new object, and its lines are none of the user's.
            self.observer.enter(frame)
            return None
        if owner is Owner.PLUMBING:
            self._scopes.note_constructor(frame)
            return self._screen_frame(frame, code, Depth.HELPER)
        if self._in_detail:
            self.namespaces.setdefault(code.co_filename, frame.f_globals)
        if owner is not Owner.LIBRARY:
            self.observer.enter(frame)
        elif self._visits.is_repeat(frame):
            return self._screen_frame(frame, code, Depth.REPEAT)
        else:
            self._scopes.note_closure(frame, function=None)
        return self._screen_frame(frame, code, Depth.FULL)

    def _screen_frame(self, frame: FrameType, code: CodeType, depth: Depth) -> TraceFunction:
        screened = ScreenedFrame(self._screen, frame, code, depth, self._sandbox.converted.get(code))
        self._screened[frame] = screened
        self.frames_screened += 1
        if code.co_flags & inspect.CO_GENERATOR:
            screened.resume()
        return self._on_event

    def _note_shape(self, frame: FrameType) -> None:
        tensor = frame.f_locals[frame.f_code.co_varnames[0]]
        shape = tensors.static_shape(tensor)
        if shape is None or None in shape:
            if spot := places.user_spot(places.stack(frame)):
                self.vague_tensors[spot[:2]] = tensor
            file, line, _ = next(places.stack(frame.f_back))
            self.unknown_shapes.add((file, line))

    def _note_condition(self, frame: FrameType) -> None:
        condition = frame.f_locals[frame.f_code.co_varnames[0]]
        # Asking any other object for its truth could run the user's code.
        if condition is None or type(condition) in (bool, int, np.bool_):
            file, line, _ = next(places.stack(frame.f_back))
            self.conditions.add(((file, line), bool(condition)))

    def _in_import(self, frame: FrameType, event: str, _: object) -> Optional[TraceFunction]:
        if event == "return":
            self._importing = None
        return self._in_import

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Optional[TraceFunction]:
        try:
            if event == "line":
                self._on_line(frame, frame.f_lineno)
            elif event == "return":
                self._on_return(frame, argument)
            elif event == "opcode":
                self._on_instruction(frame)
            elif event == "exception" and frame.f_trace_lines:
                self._note_error(frame, argument[1], argument[2])
                screened = self._own_screen(frame)
                if screened is not None and not is_a(argument[1], StopIteration):
                    screened.is_unwinding = True
                if sys.version_info < (3, 10):
                    # After a stop, this version may give no event for the first line of a `finally`.
                    frame.f_trace_opcodes, self._awaits_line = True, frame
        except BaseException as error:
            self._raise_in(frame, error, self._on_event)
        return self._on_event

    def _on_line(self, frame: FrameType, number: int) -> None:
        self._awaits_line = None
        screened = self._own_screen(frame)
        if screened is not None and screened.is_leaving_a_block(number):
            screened.end()
            return
        if screened is None or screened.depth is not Depth.WRITES or self._in_detail:
            self._note_line(frame, number)
        if screened is not None:
            screened.on_line(number)
            _report_instructions(frame, screened.awaits_a_name)

    def _on_instruction(self, frame: FrameType) -> None:
        if frame is self._awaits_line:
            self._awaits_line = None
            line = max(start for start in dis.findlinestarts(frame.f_code) if start[0] <= frame.f_lasti)[1] or 0
            if syntax.begins_a_finally(frame.f_code.co_filename, line):
                self._on_line(frame, line)
        if screened := self._own_screen(frame):
            screened.on_instruction()

    def _on_return(self, frame: FrameType, returned: object) -> None:
        self.values.on_end(frame, returned)
        screened = self._screened.pop(frame, None)
        is_followed = frame in self._comprehensions
        if is_followed:
            self._comprehensions.remove(frame)
        elif screened is not None:
            screened.end()
            is_followed = screened.depth is not Depth.WRITES
        caller = self._caller_of(frame)
        if caller is None or caller.running is None:
            return
        if not is_followed and is_a(returned, slots.HOLDING) and caller.depth is not Depth.WRITES:
            # Nothing tells whether TensorFlow or Keras has made what it returns, or holds on to it.
            self._scopes.inside(returned, True)
        caller.running.note_result(returned, matters=not is_inert(type(returned)))

    def _note_line(self, frame: FrameType, number: int) -> None:
        file = frame.f_code.co_filename
        line = None if places.owner_of(file) is Owner.PLUMBING else places.exact_original(file, number)
        if line is None:
            return
        self._deadline.line = line
        if self._deadline.is_over() and not _is_at_a_jump(frame):
            self._deadline.check()
        if self._in_detail and places.owner_of(line[0]) is Owner.USER:
            if line not in self.lines:
                self.first_locals[line] = dict(frame.f_locals)
            self.values.on_line(frame, line)
        self.lines[line] = None

    def _note_error(self, frame: FrameType, error: BaseException, traceback: Optional[TracebackType]) -> None:
        if self._in_detail:
            file, line, _ = next(places.stack(frame))
            if (file, line) not in self.errors and places.owner_of(file) is Owner.USER:
                self.locals_at_errors[file, line] = dict(frame.f_locals)
            self.errors.setdefault((file, line), error)
        was_raised_here = traceback is not None and traceback.tb_next is None
        if was_raised_here and error is not self._last_error:
            self._last_error = error
            self.staged_at_raise = _staged_around(frame) if self.staged else []

    def halt(self, stop: Stop) -> NoReturn:
        self.stop = self.stop or stop
        raise stop


class _Reinstalling:
    """Stands as a frame's trace function, and puts the real ones back at the moment when Python drops it."""

    def __init__(self, frame: FrameType, for_calls: TraceFunction, for_frame: Optional[TraceFunction]) -> None:
        self._frame, self._for_calls, self._for_frame = frame, for_calls, for_frame

    def __del__(self) -> None:
        sys.settrace(self._for_calls)
        self._frame.f_trace = self._for_frame


def _interest_in(code: CodeType, in_detail: bool) -> str:
    if code.co_name in ("<module>", "__init__"):
        return _ALWAYS
    trusted = trust.trust_of(code.co_filename)
    if trusted in (Trust.HELPER, Trust.REFUSED):
        return _IF_UNCONVERTED
    if trusted is Trust.WRITES and not in_detail and not _may_write(code):
        return _NEVER
    return _NEVER if is_boilerplate(code) and code.co_name == "<lambda>" else _ALWAYS


def _may_write(code: CodeType) -> bool:
    return code.co_name not in COMPREHENSIONS and changes_anything(code)


def _is_at_a_jump(frame: FrameType) -> bool:
    """Says whether the frame is about to jump.

    Python 3.13 passes by the handlers of an exception that a trace function raises at a jump back.
    """
    return frame.f_code.co_code[frame.f_lasti] in dis.hasjrel


def _report_instructions(frame: FrameType, is_wanted: bool) -> None:
    if frame.f_trace_opcodes != is_wanted:
        frame.f_trace_opcodes = is_wanted
        if is_wanted and sys.version_info[:2] == (3, 12):
            # This version notices that flag only when a trace function is set.
            sys.settrace(sys.gettrace())


def _staged_around(frame: Optional[FrameType]) -> list[Spot]:
    found = []
    while frame is not None:
        if frame.f_code in replaying.STAGING_CODE and (spot := places.user_spot(places.stack(frame))):
            found.append(spot)
        frame = frame.f_back
    return found
