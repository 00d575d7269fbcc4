"""Finds the lasting slot behind a name in a running frame."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Optional

import numpy as np

from tftrace._state.heap import every_function
from tftrace._state.impure import RANDOM_GENERATORS
from tftrace._state.slots import CONTAINERS, MISSING, Slot, attributes_of, is_a, is_scalar

# Python gives no sign when one of these is created, so one counts as lasting only if lasting state leads to it.
_SILENTLY_MADE = (*CONTAINERS, tuple, np.ndarray, SimpleNamespace, FunctionType, MethodType, functools.partial)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# A search walks the whole heap, so what it found serves later traces too.
_searched: "weakref.WeakKeyDictionary[CodeType, weakref.WeakSet[FunctionType]]" = weakref.WeakKeyDictionary()


class Scopes:
    """What one run of Python has shown about which objects were there before it."""

    def __init__(self) -> None:
        self._lasting: dict[int, object] = {}
        self._created: dict[int, object] = {}
        self._functions: defaultdict[CodeType, list[FunctionType]] = defaultdict(list)
        self._inherited_cells: dict[CodeType, dict[str, CellType]] = {}

    def mark_created(self, value: object) -> None:
        if id(value) not in self._lasting:
            self._created[id(value)] = value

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
        if callable(value) and not is_a(value, type):
            inner.append((attributes_of(value) or {}).get("__wrapped__"))
        for part in inner:
            self.mark_lasting(part)

    def is_lasting(self, value: object) -> bool:
        if id(value) in self._lasting:
            return True
        if id(value) in self._created or is_scalar(value) or is_a(value, (*_SILENTLY_MADE, *RANDOM_GENERATORS)):
            return False
        return is_a(value, (type, ModuleType)) or type(value).__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE

    def cells(
        self, code: CodeType, local_values: dict[str, object], function: Optional[FunctionType]
    ) -> dict[str, CellType]:
        """The closure cells of a frame that outlive the run. A frame does not say which function it runs."""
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
                found = self._matching(_searched.get(code, ()), local_values) or self._search(code, local_values)
            cells = found or {}
        self._hand_down(code, cells)
        return cells

    def _search(self, code: CodeType, local_values: dict[str, object]) -> Optional[dict[str, CellType]]:
        _searched[code] = weakref.WeakSet(other for other in every_function() if other.__code__ is code)
        return self._matching(_searched[code], local_values)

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


def _closure(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
