"""Saves Python state just before replayed code can reach it, and puts it back."""

import itertools
import random
import sys
import threading
from collections.abc import Hashable
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any, Callable, Optional

import numpy as np

from tftrace._state.guards import Route
from tftrace._state.places import Owner, owner_of
from tftrace._state.saved import Contents
from tftrace._state.slots import CONTAINERS, Slot, attributes_of, entries, is_a, is_scalar, unwrapped

_PLAIN_HOLDERS = {"types", "argparse", "collections", "builtins"}
_MOST_ITEMS_FOLLOWED = 512
_MOST_ITEMS = 10_000_000
# An array that the code names as the target of a write is copied whatever its size.
_READ_ARRAY_BYTES = 16 << 20


class Journal:
    """The ways to undo what the Python of one scope may have changed."""

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}
        self._held: list[object] = []
        self._undo: list[Callable[[], None]] = []
        self._slots: set[Hashable] = set()
        self._large_arrays: set[int] = set()

    def save_frame(self, frame: FrameType, is_new: Callable[[object], bool]) -> None:
        values = frame.f_locals
        if owner_of(frame.f_code.co_filename) is Owner.KERAS:
            if not is_new(values.get("self")):
                self.save(values.get("self"), 1)
            return
        self.save(frame.f_globals, 0)
        for value in list(values.values()):
            if not is_new(value):
                self.save(value, 2)

    def save_route(self, route: Route, written: bool) -> None:
        slots = route.slots()
        for slot in slots:
            self._save_slot(slot)
        # A write to one element names the array itself.
        value = slots[-1].get()
        if written and is_a(value, np.ndarray) and id(value) not in self._large_arrays:
            self._large_arrays.add(id(value))
            self._undo.append(Contents(value, most_bytes=sys.maxsize).restore)
        self.save(value, 3)

    def _save_slot(self, slot: Slot) -> None:
        if slot.identity not in self._slots:
            self._slots.add(slot.identity)
            value = slot.get()
            self._undo.append(lambda: slot.set(value))

    def save(self, value: Any, depth: int) -> None:
        if is_scalar(value) or self._depths.get(id(value), -1) >= depth:
            return
        first = id(value) not in self._depths
        self._depths[id(value)] = depth
        self._held.append(value)
        value = unwrapped(value)
        if is_a(value, (*CONTAINERS, np.ndarray)) and first:
            self._undo.append(Contents(value, _MOST_ITEMS, _READ_ARRAY_BYTES).restore)
        if is_a(value, (*CONTAINERS, tuple)):
            for item in itertools.islice(entries(value), _MOST_ITEMS_FOLLOWED if depth else 0):
                self.save(item, depth - 1)
        elif first and (undo := _generator_undo(value)):
            self._undo.append(undo)
        elif type(value) is threading.local:
            self.save(attributes_of(value), depth + 1)
        elif not is_a(value, (ModuleType, type)) and _holds_plain_state(type(value)):
            self.save(attributes_of(value), depth)
            for member in (member for base in type(value).__mro__[:-1] for member in vars(base).values()):
                if type(member) is MemberDescriptorType and "__slots__" in vars(member.__objclass__):
                    self._save_slot(Slot(value, member))

    def restore(self) -> None:
        """Latest first, so that the earliest copy of anything saved twice wins."""
        while self._undo:
            self._undo.pop()()


def _generator_undo(value: Any) -> Optional[Callable[[], None]]:
    if is_a(value, random.Random) and not is_a(value, random.SystemRandom):
        state: Any = random.Random.getstate(value)
        return lambda: random.Random.setstate(value, state)
    if is_a(value, np.random.RandomState):
        state = value.get_state(legacy=False)
        return lambda: value.set_state(state)
    if is_a(value, np.random.Generator):
        state = value.bit_generator.state
        return lambda: setattr(value.bit_generator, "state", state)
    return None


def _holds_plain_state(kind: type) -> bool:
    """TensorFlow's objects and the standard library's machinery keep state that must not be rolled back."""
    module = kind.__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    return module in _PLAIN_HOLDERS or file is None or owner_of(file) is not Owner.PLUMBING
