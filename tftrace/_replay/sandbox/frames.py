"""Screens one running frame: checks each statement before it runs, and ends its watches when it has."""

import dis
import enum
import functools
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Optional

from tftrace._replay.limits import Stop
from tftrace._replay.sandbox.screen import AccessCheck, Screen
from tftrace._state.caching import once_for_each
from tftrace._state.reach import Reach
from tftrace._state.slots import Slot, attributes_of
from tftrace._state.source import statements, syntax
from tftrace._state.source.paths import Access
from tftrace._state.source.statements import Statement, statements_of

_MOST_RESULTS = 8


class Depth(enum.Enum):
    """How closely a frame is screened."""

    FULL = enum.auto()
    # For a library's frame that can reach nothing new: a statement that was harmless before is passed by.
    REPEAT = enum.auto()
    # For the standard library and NumPy: in full, but trusted with what they are given.
    HELPER = enum.auto()
    # The same, for a function of TensorFlow's that is called for its effect alone.
    PROCEDURE = enum.auto()
    # For Keras: its writes are watched, and it is never stopped.
    WRITES = enum.auto()


class RunningStatement:
    """One execution of a statement. Its accesses are checked again when a call in it returns."""

    def __init__(
        self, screen: Screen, frame: "ScreenedFrame", statement: Statement, accesses: tuple[Access, ...]
    ) -> None:
        self._screen, self._frame, self.statement = screen, frame, statement
        self._check = AccessCheck(screen, frame.variable_slot, frame.depth in (Depth.HELPER, Depth.PROCEDURE))
        self._accesses = accesses
        self._waiting: list[Access] = []
        self._was_stopped = False
        self._results: deque[object] = deque(maxlen=_MOST_RESULTS)
        self._changes_seen = screen.journal.changes
        # The stops for accesses that the statement may skip, by the name whose loading shows that it does not.
        self.awaited: dict[str, Stop] = {}

    def begin(self) -> None:
        self._check_all(self._accesses)

    def note_result(self, returned: object, matters: bool) -> None:
        """Checks the accesses again that a callee's result may bear on.

        A write by the callee may have changed where any path leads.
        """
        if matters and not any(returned is earlier for earlier in self._results):
            self._results.append(returned)
        if self._screen.journal.changes != self._changes_seen:
            self._changes_seen = self._screen.journal.changes
            self._check_all(dict.fromkeys((*self._waiting, *self.statement.changing)))
        elif matters and self._waiting:
            self._check_all(self._waiting)

    def end(self) -> None:
        self._screen.note_checked(self.statement, is_harmless=not self._check.watches and not self._was_stopped)
        # A generator's writes may come at any later time.
        if not self.statement.has_generator:
            self._screen.journal.close(self._check.watches)

    def _check_all(self, accesses: Iterable[Access]) -> None:
        reach, waiting = self._frame.reach(tuple(self._results)), []
        for access in accesses:
            reach.awaits_a_result = False
            try:
                self._check.check(access, reach)
            except Stop as stop:
                self._was_stopped = True
                if self._frame.depth is Depth.WRITES:
                    continue
                if not access.may_be_skipped or access.spelled is None or self._results:
                    raise
                self.awaited.setdefault(access.spelled, stop)
            if reach.awaits_a_result:
                waiting.append(access)
        self._waiting = waiting


class ScreenedFrame:
    """Screens one frame, from its start until it returns or yields."""

    def __init__(
        self, screen: Screen, frame: FrameType, code: CodeType, depth: Depth, source: Optional[FunctionType] = None
    ) -> None:
        """`source` is the function that AutoGraph made the code from."""
        self._screen, self._frame, self._code, self._source = screen, frame, code, source
        self.depth = depth
        self._statements = statements_of(code)
        self.running: Optional[RunningStatement] = None
        self._line, self._offset = frame.f_lineno, -1
        # From an exception in the frame until its next statement.
        self.is_unwinding = False
        # By its first line, the offset at which each `with` was entered.
        self._entries: dict[int, int] = {}

    @property
    def is_procedure(self) -> bool:
        return self.depth is Depth.PROCEDURE

    @property
    def awaits_a_name(self) -> bool:
        return self.running is not None and bool(self.running.awaited)

    def resume(self) -> None:
        """Screens the statement in which a generator goes on.

        A generator goes on in the middle of the statement that yielded, for which Python reports no line.
        """
        statement = self._statements.get(self._line)
        if statement is not None and statement.changing and not statement.block:
            self.on_line(self._line)

    def is_leaving_a_block(self, line: int) -> bool:
        """Says whether the frame is on its way out of a `with`.

        Python reports the head of a `with` again on the way out. A stop there would skip its `__exit__`.
        """
        if sys.version_info < (3, 10) and self._has_unwound_into(line):
            return True
        statement = self._statements.get(line)
        if statement is None or not statement.is_with:
            return False
        has_entered = self._line in statement.block
        return has_entered and self._entries.get(statement.lines.start) != self._frame.f_lasti

    def _has_unwound_into(self, line: int) -> bool:
        """Says whether an exception is leaving a block at this line.

        Python 3.9 counts the way out for an exception as the middle of the block's last line.
        """
        is_in_the_middle = self.is_unwinding and self._frame.f_lasti not in _line_starts(self._code)
        return is_in_the_middle and not syntax.begins_a_finally(self._code.co_filename, line)

    def on_line(self, line: int) -> None:
        statement, offset = self._statements.get(line), self._frame.f_lasti
        previous_line, has_jumped_back = self._line, offset <= self._offset
        self._line, self._offset, self.is_unwinding = line, offset, False
        if self.running is not None and self.running.statement is statement:
            if has_jumped_back and not self.running.statement.covers_its_passes:
                self.running.begin()
            return
        self.end()
        if statement is None:
            return
        if statement.is_with:
            self._entries.setdefault(statement.lines.start, offset)
        is_next_pass = not statement.is_with and previous_line in statement.block
        accesses = statement.changing if is_next_pass else self._accesses_to_check(statement)
        if accesses:
            self.running = RunningStatement(self._screen, self, statement, accesses)
            self.running.begin()

    def on_instruction(self) -> None:
        """Stops the run if the next instruction loads a name that the running statement awaits."""
        awaited = self.running.awaited if self.running else {}
        for name in statements.names_by_offset(self._code).get(self._frame.f_lasti, ()):
            if name in awaited:
                raise awaited[name]

    def end(self) -> None:
        if self.running is not None:
            running, self.running = self.running, None
            running.end()

    def _accesses_to_check(self, statement: Statement) -> tuple[Access, ...]:
        if self.depth is Depth.WRITES:
            return statement.changing
        if self.depth is Depth.REPEAT and not statement.changing and self._screen.was_harmless(statement):
            return ()
        return statement.accesses

    def reach(self, results: tuple[object, ...]) -> Reach:
        variables = self._frame.f_locals
        if self.depth is Depth.WRITES:
            self._mark_own_containers(variables)
        return Reach(self._screen.scopes, variables, self._frame.f_globals, results)

    def _mark_own_containers(self, variables: Mapping[str, object]) -> None:
        """Marks what `self` holds as lasting.

        Reads are not followed here, and one may have put a container of the object's into a local.
        """
        owner, scopes = variables.get("self"), self._screen.scopes
        if scopes.is_lasting(owner) and (attributes := attributes_of(owner)):
            scopes.inside(attributes, True)

    def variable_slot(self, name: str) -> Optional[Slot]:
        """Returns the slot of a global or a closure variable, and None for a variable that ends with the frame."""
        code = self._code
        if name in code.co_freevars:
            cell = self._cells.get(name)
            return None if cell is None else Slot(cell, None)
        is_own = name in code.co_varnames or name in code.co_cellvars
        return None if is_own else Slot(self._frame.f_globals, name)

    @functools.cached_property
    def _cells(self) -> Mapping[str, object]:
        """Finds the frame's closure cells.

        Finding them can take a search of the heap, which the closures inside frameworks are not worth.
        """
        if self.depth not in (Depth.FULL, Depth.REPEAT):
            return {}
        return self._screen.scopes.cells(self._code, dict(self._frame.f_locals), self._source)


@once_for_each
def _line_starts(code: CodeType) -> frozenset[int]:
    return frozenset(offset for offset, _ in dis.findlinestarts(code))
