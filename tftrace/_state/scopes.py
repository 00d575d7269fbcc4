"""Tells the objects that were there before a run of Python, the *lasting* ones, from those that it has made."""

import contextvars
import functools
import gc
import itertools
import operator
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Callable, NamedTuple, Optional, cast

import numpy as np

from tftrace._state import frameworks, slots
from tftrace._state.caching import once_for_each
from tftrace._state.impure import RANDOM_GENERATORS
from tftrace._state.slots import (
    CONTAINERS,
    MISSING,
    SCALARS,
    Slot,
    attributes_of,
    entries,
    is_a,
    is_scalar,
    length,
    unwrapped,
)

# Python gives no sign when one of these is created, so one counts as lasting only if lasting state leads to it.
_SILENT_DATA = (*CONTAINERS, tuple, np.ndarray, SimpleNamespace, *RANDOM_GENERATORS)
_SILENTLY_MADE = (*_SILENT_DATA, FunctionType, MethodType, functools.partial)
# The closures that have been found, by the id of their code, so that one slow walk of the heap serves many frames.
_closures: dict[int, list["weakref.ref[FunctionType]"]] = {}
# Native objects that hold others, and show them to the garbage collector.
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_SHOWING: tuple[type, ...] = (functools.partial, slots.CACHED_FUNCTION, *_DICT_VIEWS)
_KEYS = (str, int, bool)


def every_function() -> list[FunctionType]:
    """Returns every Python function in the process.

    It avoids `gc.get_referrers`, which crashes the interpreter when a collection starts during its walk.
    """
    listed = _functions_among(gc.get_objects())
    frozen = _frozen.functions(listed)
    return list({*listed, *frozen}) if frozen else listed


def young_functions() -> list[FunctionType]:
    """Returns the functions that no full collection has met yet. They are few, and so quickly found."""
    return _functions_among([*gc.get_objects(0), *gc.get_objects(1)])


def _closures_of(code: CodeType) -> Iterator[FunctionType]:
    """Yields the functions with this code: those that are known, then the young ones, and then all in the process."""
    known = [function for reference in _closures.get(id(code), ()) if (function := reference()) is not None]
    yield from (function for function in known if function.__code__ is code)
    young = [function for function in young_functions() if function.__code__ is code]
    _closures[id(code)] = list(map(weakref.ref, {*known, *young}))
    yield from young
    functions = [function for function in every_function() if function.__closure__]
    _closures.clear()
    for function in functions:
        _closures.setdefault(id(function.__code__), []).append(weakref.ref(function))
    yield from (function for function in functions if function.__code__ is code)


class _FrozenHeap:
    """Finds the functions that `gc.freeze` hides from `gc.get_objects`. That is slow, so it is done once per freeze."""

    def __init__(self) -> None:
        # A function that the next freeze will hide. The first one is older than any program's freeze.
        self._marker: object = os.getenv
        self._found: weakref.WeakSet[FunctionType] = weakref.WeakSet()

    def functions(self, listed: list[FunctionType]) -> list[FunctionType]:
        if self._marker not in listed:
            self._found = weakref.WeakSet(_reachable_functions())
            self._marker = lambda: None
        return list(self._found)


_frozen = _FrozenHeap()


def _reachable_functions() -> list[FunctionType]:
    found: list[FunctionType] = []
    seen: set[int] = set()
    reached = [sys.modules, *gc.get_referents(*gc.get_objects())]
    while reached:
        new = {id(value): value for value in filter(gc.is_tracked, reached) if id(value) not in seen}
        seen.update(new)
        found += _functions_among(list(new.values()))
        reached = gc.get_referents(*new.values())
    return found


def _functions_among(objects: list[object]) -> list[FunctionType]:
    is_function = map(operator.is_, map(type, objects), itertools.repeat(FunctionType))
    return cast(list[FunctionType], list(itertools.compress(objects, is_function)))


class Inside(NamedTuple):
    """All that a value holds, through any depth of containers."""

    # Those that hold values themselves: containers, buffers and arrays.
    containers: list[object]
    objects: list[object]


class Scopes:
    """What one run of Python has shown about which objects were there before it."""

    def __init__(self) -> None:
        self._lasting: dict[int, object] = {}
        self._created: dict[int, object] = {}
        self._functions: defaultdict[CodeType, list[FunctionType]] = defaultdict(list)
        # By the id of a lasting value, and its length if it has one.
        self._insides: dict[tuple[int, int], Inside] = {}
        self._inherited_cells: dict[CodeType, dict[str, CellType]] = {}

    def note_constructor(self, frame: FrameType) -> None:
        """Marks the object that a starting frame initialises, if it is an `__init__`, as made by the run."""
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount:
            made = frame.f_locals.get(code.co_varnames[0])
            if id(made) not in self._lasting:
                self._created[id(made)] = made

    def note_closure(self, frame: FrameType, function: Optional[FunctionType]) -> None:
        """Marks what a starting frame finds in lasting closure cells as lasting too."""
        for cell in self.cells(frame.f_code, frame.f_locals, function).values():
            value = Slot(cell, None).get()
            if not self.was_created(value):
                self.mark_lasting(value)

    def was_created(self, value: object) -> bool:
        return id(value) in self._created

    def mark_lasting(self, value: Any) -> None:
        if id(value) in self._lasting or is_scalar(value):
            return
        self._lasting[id(value)] = value
        inner: list[object] = []
        if type(value) is FunctionType:
            self._functions[value.__code__].append(value)
            inner = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        elif is_a(value, (MethodType, staticmethod, classmethod)):
            inner = [value.__func__]
        elif type(value) is functools.partial:
            inner = [value.func, *value.args, *value.keywords.values()]
        elif is_a(value, np.ndarray):
            inner = slots.owners_of(value)
        if callable(value) and not is_a(value, type):
            inner.append((attributes_of(value) or {}).get("__wrapped__"))
        for part in inner:
            self.mark_lasting(part)

    def is_lasting(self, value: object) -> bool:
        if id(value) in self._lasting:
            return True
        if id(value) in self._created or is_scalar(value) or is_a(value, _SILENTLY_MADE):
            return False
        return is_a(value, (type, ModuleType)) or slots.is_open_class(type(value))

    def inside(self, value: object, is_lasting: bool) -> Inside:
        """Returns all that a value holds. What a lasting value holds is lasting too, and is marked so."""
        value = unwrapped(value)
        key = id(value), length(value) if is_a(value, (*CONTAINERS, tuple)) else 0
        if key in self._insides:
            return self._insides[key]
        inside = _inside(value)
        if is_lasting:
            self.mark_lasting(value)
            self._insides[key] = inside
            for part in (*inside.containers, *inside.objects):
                if id(part) not in self._created:
                    self.mark_lasting(part)
        return inside

    def forget_insides(self) -> None:
        self._insides.clear()

    def cells(
        self, code: CodeType, local_values: dict[str, object], function: Optional[FunctionType]
    ) -> dict[str, CellType]:
        """Returns the closure cells of a frame that outlive the run. A frame does not say which function it runs."""
        names = set(code.co_freevars) - {"__class__"}
        cells: dict[str, CellType] = {}
        if function is not None:
            self.mark_lasting(function)
            cells = _closure(function)
        elif names:
            found = self._matching(self._functions.get(code, []), local_values)
            if found is None and code in self._inherited_cells:
                found = {name: cell for name, cell in self._inherited_cells[code].items() if name in names}
            elif found is None:
                found = self._matching(_closures_of(code), local_values)
            cells = found or {}
        self._hand_down(code, cells)
        return cells

    def _hand_down(self, code: CodeType, cells: dict[str, CellType]) -> None:
        for inner in code.co_consts:
            if type(inner) is CodeType:
                self._inherited_cells[inner] = cells
                self._hand_down(inner, cells)

    @staticmethod
    def _matching(functions: Iterable[FunctionType], local_values: dict[str, object]) -> Optional[dict[str, CellType]]:
        for function in functions:
            cells = _closure(function)
            if all(Slot(cell, None).get() is local_values.get(name, MISSING) for name, cell in cells.items()):
                return cells
        return None


@once_for_each
def is_inert(kind: type) -> bool:
    """Says whether a value of this type never needs undoing, and leads to nothing that does."""
    is_tensorflows = str(kind.__module__).startswith("tensorflow.") and kind.__name__ in frameworks.PLAIN_VALUES
    return is_tensorflows or issubclass(kind, (*SCALARS, slice))


def _inside(value: object) -> Inside:
    inside, seen, pending = Inside([], []), {id(value)}, [value]
    while pending:
        parts = _parts_of(pending.pop())
        if all(map(is_inert, set(map(type, parts)))):
            continue
        for part in parts:
            if id(part) not in seen and not is_inert(type(part)):
                seen.add(id(part))
                pending.append(part)
                is_container = type(part) is tuple or (type(part) in slots.HOLDING)
                (inside.containers if is_container else inside.objects).append(part)
    return inside


def _parts_of(value: Any) -> list[object]:
    inner = unwrapped(value)
    if inner is not value:
        return [inner]
    if is_a(value, (*CONTAINERS, tuple, frozenset)):
        return list(entries(value))
    is_native_iterator = type(value).__module__ in ("builtins", "itertools") and hasattr(type(value), "__next__")
    if is_native_iterator or is_a(value, _SHOWING):
        return gc.get_referents(value)
    if type(value) is weakref.ref:
        return [value()]
    return [value.get(None)] if type(value) is contextvars.ContextVar else []


def _closure(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


class Visits:
    """Recognises the frames of one run that can reach nothing new.

    A library can enter hundreds of small functions for each op, nearly all of them repeats.
    """

    def __init__(self, scopes: Scopes, is_notable: Callable[[type], bool]) -> None:
        """An argument of a notable type makes a frame worth a look even if the run has made it."""
        self._scopes, self._is_notable = scopes, is_notable
        # Each holds its objects, so that their ids are not given to others.
        self._seen: dict[Hashable, list[object]] = {}

    def is_repeat(self, frame: FrameType, function: Optional[FunctionType] = None) -> bool:
        """Says whether a like frame has been seen. `function` is the one that AutoGraph made its code from, if any."""
        self._scopes.note_constructor(frame)
        code, values = frame.f_code, frame.f_locals
        enclosed = (values.get(name) for name in code.co_freevars)
        if any(is_a(value, _SILENT_DATA) and not self._scopes.is_lasting(value) for value in enclosed):
            # Two closures with the same code can each have a lasting list of their own.
            self._scopes.note_closure(frame, function)
        held: list[object] = [code]
        marks: list[Hashable] = [id(code)]
        for value in values.values():
            kind: type = type(value)
            if kind in _KEYS:
                # It may pick an item or an attribute.
                marks.append(value)
            # A replay never puts back the attributes of a tensor or a shape.
            elif not str(kind.__module__).startswith("tensorflow.") and self._scopes.is_lasting(value):
                held.append(value)
                marks.append((id(value),))
            else:
                marks.append((id(kind),) if self._is_notable(kind) else None)
        return self._seen.setdefault(tuple(marks), held) is not held
