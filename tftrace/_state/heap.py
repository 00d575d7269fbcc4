"""Lists every Python function in the process."""

import gc
import itertools
import operator
import os
import sys
import weakref
from types import FunctionType
from typing import cast


def every_function() -> list[FunctionType]:
    """Not `gc.get_referrers`, which crashes the interpreter when a collection starts during its walk."""
    listed = _functions_among(gc.get_objects())
    frozen = _frozen.functions(listed)
    return list({*listed, *frozen}) if frozen else listed


def young_functions() -> list[FunctionType]:
    """Those that no full collection has met yet. They are few, and so quickly found."""
    return _functions_among([*gc.get_objects(0), *gc.get_objects(1)])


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
