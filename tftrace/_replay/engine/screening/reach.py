"""Finds the objects that a line can get at, without running any of the user's code."""

import functools
import gc
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, MethodDescriptorType, MethodType
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tftrace._replay.engine.screening.caching import once_for_each
from tftrace._replay.engine.screening.lines import LineFacts
from tftrace._state.scopes import Scopes
from tftrace._state.slots import CONTAINERS, SCALARS, attribute_slots, attributes_of, entries, is_a, length, unwrapped

# Callables that hold what they will call, or return.
_HOLDERS = (MethodType, functools.partial, type(functools.cache(len)))
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_LONG = 256


class Reached(NamedTuple):
    """An object that a line can get at."""

    value: Any
    # It was there before the run. Nothing that the run has made needs to be put back.
    is_lasting: bool


@once_for_each
def is_inert(kind: type) -> bool:
    """It cannot be changed, and leads to nothing that can."""
    return issubclass(kind, (*SCALARS, tf.TensorShape, tf.DType, slice))


class Reach:
    """Lives for one run, and remembers which containers lasting state has led to."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._lasting: dict[int, object] = {}
        self._opened: set[tuple[int, int, int]] = set()

    def forget(self) -> None:
        self._lasting.clear()

    def is_lasting(self, value: object) -> bool:
        return id(value) in self._lasting or self._scopes.is_lasting(value)

    def from_roots(self, roots: Iterable[Reached], line: LineFacts) -> Iterator[Reached]:
        """The roots, and all that the line's attributes and items lead to from them."""
        pending, seen = list(roots), set()
        while pending:
            value, is_lasting = pending.pop()
            kind: type = type(value)
            if is_inert(kind) or id(value) in seen:
                continue
            seen.add(id(value))
            is_lasting = (is_lasting and not self._scopes.was_created(value)) or self.is_lasting(value)
            if is_lasting:
                self._lasting[id(value)] = value
            yield Reached(value, is_lasting)
            pending += [Reached(child, is_lasting) for child in self._children(value, line)]

    def _children(self, value: Any, line: LineFacts) -> Iterator[object]:
        if is_a(value, (*_HOLDERS, *_DICT_VIEWS)):
            yield from gc.get_referents(value)
            return
        inner = unwrapped(value)
        if inner is not value:
            yield inner
        elif line.takes_items and is_a(value, (*CONTAINERS, tuple, frozenset)):
            yield from self._items(value, line)
        if type(value) in (*CONTAINERS, tuple, np.ndarray, BuiltinFunctionType):
            return
        if "__dict__" in line.attributes or "vars" in line.globals:
            yield attributes_of(value)
        for name in line.attributes:
            for slot in attribute_slots(value, name)[-1:]:
                # An object's own native methods are judged with the object.
                if type(slot.get()) is not MethodDescriptorType or is_a(value, type):
                    yield slot.get()

    def _items(self, container: Any, line: LineFacts) -> Iterable[object]:
        if is_a(container, dict):
            named = [dict.__getitem__(container, key) for key in line.constants if dict.__contains__(container, key)]
            if named:
                return named
        size = length(container)
        if size > _LONG:
            # Once is enough: a loop over it may run this line for each item.
            visit = id(line), id(container), size
            if visit in self._opened:
                return ()
            self._opened.add(visit)
        items = list(entries(container))
        return () if all(map(is_inert, set(map(type, items)))) else items
