"""Finds code outside a trace that reads what the trace wrote. It follows paths and runs none of the user's code."""

import ast
import enum
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType
from typing import NamedTuple, Optional

from tftrace._log.events import Location
from tftrace._state import places
from tftrace._state.frameworks import KERAS_LAYER_METHODS
from tftrace._state.resolver import Reached
from tftrace._state.slots import CONTAINERS, MISSING, Slot, attribute_slots, entries, is_a, item_slots, unwrapped
from tftrace._state.source import syntax
from tftrace._state.source.accesses import accesses_in
from tftrace._state.source.bindings import NameScope, RunningScope, running_scopes
from tftrace._state.source.paths import Access, Hop, Hops, Path, Use

_MOST_CANDIDATES = 64
_MOST_ELEMENTS = 64
# How many calls an argument is followed back through.
_DEEPEST_CALL = 2


class Reader(NamedTuple):
    """A line that reads a written slot. If it is not certain, its path ends in the same name and was not followed."""

    location: Location
    is_certain: bool


class TracedScopes:
    """The functions that ran in one trace, with the globals and closure cells that they showed."""

    def __init__(self) -> None:
        self.globals: dict[str, dict[str, object]] = {}
        self.cells: dict[NameScope, dict[str, CellType]] = {}


class _Reach(enum.IntEnum):
    """Where a path leads. Of several possibilities the highest counts."""

    ELSEWHERE = 0
    UNKNOWN = 1
    WRITTEN_SLOT = 2


def find_reader(written: Reached, traced: TracedScopes, holds_tensor: bool) -> Optional[Reader]:
    """Finds a line that reads the written slot.

    Failing that, it gives the first line that is not known to read something else.
    """
    search = _Search(written, traced)
    possible = None
    for scope, line, path in itertools.islice(search.candidates(), _MOST_CANDIDATES):
        if search.is_past(scope, line) and scope.owner_of(path.root) == scope:
            # Were its function to run again, the name would stand for another object.
            continue
        if holds_tensor and search.follows_a_call(scope, line, path):
            continue
        reach = search.reach(scope, line, path)
        if reach is _Reach.WRITTEN_SLOT and not search.is_past(scope, line):
            return Reader(_location(scope, line), True)
        if reach is not _Reach.ELSEWHERE and possible is None:
            possible = Reader(_location(scope, line), False)
    return possible


def _location(scope: NameScope, line: int) -> Location:
    return places.locate((scope.file, line, getattr(scope.definition, "name", "<module>")))


class _Search:
    """The search for the readers of one write. It looks at the stack, so it lasts only as long as that call."""

    def __init__(self, written: Reached, traced: TracedScopes) -> None:
        # A write can move the value to another slot, as when an instance first sets an attribute of its class.
        self._written = written._replace(slot=written.route.slots()[-1])
        self._traced = traced
        self._running = running_scopes()
        self._globals = {**{each.scope.file: each.frame.f_globals for each in self._running}, **traced.globals}

    def candidates(self) -> Iterator[tuple[NameScope, int, Path]]:
        """The reads, outside the trace, whose path has the written name."""
        name = self._written.name
        for file, line, function in dict.fromkeys(syntax.lines_that_read(sorted(self._globals), name)):
            scope = NameScope.at(file, line)
            if self._was_traced(scope, line) or function == "__init__":
                continue
            if function in KERAS_LAYER_METHODS and _is_keras_object(self._written.holder):
                continue
            for access in accesses_in(scope.node):
                if access.line == line and _reads_name(access, name):
                    yield scope, line, access.path

    def _was_traced(self, scope: NameScope, line: int) -> bool:
        around = syntax.source_file(scope.file).around(line)
        lambdas = [NameScope(scope.file, each) for each in around if isinstance(each, ast.Lambda)]
        return any(each in self._traced.cells for each in (scope, *lambdas))

    def is_past(self, scope: NameScope, line: int) -> bool:
        """Whether the line is above the running one in its function, with no loop to bring it back."""
        running = self._frame_of(scope)
        if running is None or line >= running.frame.f_lineno:
            return False
        loops = [node for node in ast.walk(scope.node) if isinstance(node, (ast.For, ast.While))]
        return not any(loop.lineno <= line and running.frame.f_lineno <= (loop.end_lineno or 0) for loop in loops)

    def follows_a_call(self, scope: NameScope, line: int, path: Path) -> bool:
        """Whether a function that is not running calls the object before it reads it, as one that plots does.

        That call stores a real tensor, unless it runs a graph; and reading a symbolic one would raise.
        """
        if self._frame_of(scope) is not None or not path.hops:
            return False
        calls = [access for access in accesses_in(scope.node) if access.use is Use.CALL and access.line < line]
        return any(call.path.root == path.root for call in calls)

    def reach(self, scope: NameScope, line: int, path: Path, depth: int = 0) -> _Reach:
        owner = scope.owner_of(path.root)
        if self._is_bound_again(owner, path.root, line if owner == scope else None, bool(path.hops)):
            return _Reach.UNKNOWN
        start = self._variable(owner, path.root)
        if start is not None:
            return self._follow(start, path.hops)
        if path.root in owner.parameters and len(owner.lines_that_bind(path.root)) == 1:
            reach = self._reach_from_parameter(owner, path, depth)
        else:
            reach = _Reach.UNKNOWN
        is_plain_local = owner.definition is not None and not path.hops and not self._writes_a_variable()
        return _Reach.ELSEWHERE if reach is _Reach.UNKNOWN and is_plain_local else reach

    def _writes_a_variable(self) -> bool:
        """Whether a variable was written.

        A bare name can stand for an attribute or an entry only if that is a container.
        """
        return not self._written.route.hops or is_a(unwrapped(self._written.value), CONTAINERS)

    def _frame_of(self, scope: NameScope) -> Optional[RunningScope]:
        return next((running for running in self._running if running.scope == scope), None)

    def _is_bound_again(self, owner: NameScope, name: str, read_at: Optional[int], needs_value: bool) -> bool:
        """Whether the variable may hold another object by the time of the read."""
        running = self._frame_of(owner)
        if running is None or not needs_value:
            return False
        now = running.frame.f_lineno
        return any(now < line and (read_at is None or line <= read_at) for line in owner.lines_that_bind(name))

    def _variable(self, owner: NameScope, name: str) -> Optional[Slot]:
        """The slot of a variable. None for one of a function that is not running, unless a closure shows it."""
        if owner.definition is None:
            return Slot(self._globals[owner.file], name)
        for scope, cells in self._traced.cells.items():
            if name in cells and scope.owner_of(name) == owner:
                return Slot(cells[name], None)
        for running in self._running:
            if running.scope.owner_of(name) == owner:
                value = running.values().get(name, MISSING)
                if value is not MISSING:
                    return Slot((value,), 0)
        return None

    def _reach_from_parameter(self, function: NameScope, path: Path, depth: int) -> _Reach:
        position = function.parameters.index(path.root)
        class_name = syntax.class_of_method(function.file, function.node)
        if class_name is not None and position == 0:
            return self._reach_from_self(function, class_name, path.hops)
        if depth < _DEEPEST_CALL:
            for caller, line, argument in self._arguments(function, position - (class_name is not None)):
                whole = Path(argument.root, argument.hops + path.hops)
                if self.reach(caller, line, whole, depth + 1) is _Reach.WRITTEN_SLOT:
                    return _Reach.WRITTEN_SLOT
        # Callers in other files may pass anything.
        return _Reach.UNKNOWN

    def _arguments(self, function: NameScope, position: int) -> Iterator[tuple[NameScope, int, Path]]:
        """What each call of the function passes at that position, where that is a plain path."""
        name = getattr(function.definition, "name", "")
        for file, line, _ in dict.fromkeys(syntax.lines_that_read(sorted(self._globals), name)):
            caller = NameScope.at(file, line)
            for access in accesses_in(caller.node):
                if access.line == line and access.path.last_name == name and position < len(access.arguments):
                    argument = access.arguments[position]
                    if argument.path.is_plain and not argument.keyword and not argument.is_spread:
                        yield caller, line, argument.path

    def _reach_from_self(self, method: NameScope, class_name: str, hops: Hops) -> _Reach:
        module = self._globals[method.file].get("__name__")
        for value in self._known_objects:
            is_instance = _is_instance(value, module, class_name)
            if is_instance and self._follow(Slot((value,), 0), hops) is _Reach.WRITTEN_SLOT:
                return _Reach.WRITTEN_SLOT
        # The written object is among those, so the same attribute of an instance of this class is another slot.
        is_own_attribute = hops[:1] == ((Hop.ATTRIBUTE, self._written.name),)
        is_shared = is_a(self._written.holder, type) or is_a(unwrapped(self._written.value), CONTAINERS)
        return _Reach.ELSEWHERE if is_own_attribute and not is_shared else _Reach.UNKNOWN

    @functools.cached_property
    def _known_objects(self) -> list[object]:
        """The objects on the way to the write, and what the variables of the running code hold."""
        found = [self._written.holder, *(slot.get() for slot in self._written.route.slots())]
        for running in self._running:
            found += running.values().values()
        for variables in self._globals.values():
            found += list(variables.values())
        return found

    def _follow(self, slot: Slot, hops: Hops, passed_name: bool = False) -> _Reach:
        value = unwrapped(slot.get())
        if self._is_written(slot, value, is_end=not hops):
            return _Reach.WRITTEN_SLOT
        is_named = passed_name or slot.key == self._written.name
        if not hops:
            return _Reach.ELSEWHERE if is_named or value is not MISSING else _Reach.UNKNOWN
        (hop, key), rest = hops[0], hops[1:]
        if value is MISSING or value is None:
            steps = []
        elif hop is Hop.ATTRIBUTE:
            steps = attribute_slots(value, str(key))[-1:]
        elif hop is Hop.ITEM:
            steps = item_slots(value, key)
        elif hop is Hop.EACH and is_a(value, (list, tuple, deque, dict)):
            elements = [Slot((element,), 0) for element in itertools.islice(entries(value), _MOST_ELEMENTS)]
            # The container may have gained elements by the time of the read.
            return max([_Reach.UNKNOWN, *(self._follow(element, rest, is_named) for element in elements)])
        else:
            steps = []
        if steps and not is_a(steps[0].get(), property):
            return self._follow(steps[0], rest, is_named)
        is_other_object = is_named and value is not self._written.holder
        return _Reach.ELSEWHERE if is_other_object else _Reach.UNKNOWN

    def _is_written(self, slot: Slot, value: object, is_end: bool) -> bool:
        written = self._written
        if slot.holder is written.slot.holder and slot.key == written.slot.key:
            return True
        if is_a(value, CONTAINERS) and value is unwrapped(written.value) is unwrapped(written.slot.get()):
            # The trace changed this container in place.
            return True
        # The whole of a list is read, and one of its items was written.
        return is_end and value is written.slot.holder and type(written.slot.key) is int


def _reads_name(access: Access, name: str) -> bool:
    names = [access.path.root, *(str(key) for hop, key in access.path.hops if hop in (Hop.ATTRIBUTE, Hop.ITEM))]
    if access.use is Use.WRITE and access.path.last_name == name:
        return False
    return name in names


def _bases(value: object) -> Iterable[type]:
    return type.__dict__["__mro__"].__get__(type(value))


def _is_instance(value: object, module: object, class_name: str) -> bool:
    return any(base.__name__ == class_name and vars(base).get("__module__") == module for base in _bases(value))


def _is_keras_object(value: object) -> bool:
    modules = (vars(base).get("__module__") for base in _bases(value))
    return any(type(module) is str and module.partition(".")[0] in places.KERAS_PACKAGES for module in modules)
