"""Saves the Python state that replayed code is about to change, and puts it back.

Only what the replay itself may write is saved, so that the writes of other threads stay.
"""

import array
import contextlib
import functools
import io
import random
import sys
from collections.abc import Collection, Hashable
from types import MemberDescriptorType, ModuleType
from typing import Any, Callable, Optional

import numpy as np

from tftrace._state.saved import Contents
from tftrace._state.slots import CONTAINERS, Slot, attributes_of, class_member, is_a, unwrapped

Undo = Callable[[], object]


class Journal:
    """The ways to undo what the Python of one scope may have changed."""

    def __init__(self, most_array_bytes: int) -> None:
        self._most_array_bytes = most_array_bytes
        # Each holds its object, so that the id is not given to another.
        self._saved: dict[Hashable, object] = {}
        self._undo: list[Undo] = []

    def _is_new(self, key: Hashable, holder: object) -> bool:
        is_new = key not in self._saved
        self._saved[key] = holder
        return is_new

    def save_slot(self, slot: Slot) -> None:
        if self._is_new(slot.identity, slot.holder):
            self._undo.append(functools.partial(slot.set, slot.get()))

    def save_item(self, mapping: dict[object, object], key: object) -> None:
        if type(mapping) is dict:
            self.save_slot(Slot(mapping, key))
        else:
            # An OrderedDict keeps its order apart from its items.
            self.save_contents(mapping)

    def save_attributes(self, value: object, names: Optional[Collection[str]]) -> None:
        """All of them if `names` is None."""
        own = attributes_of(value)
        # The `__setattr__` of a layer or a tf.Module also notes the value in the object's own lists.
        if not is_a(value, (type, ModuleType)) and (names is None or hasattr(type(value).__setattr__, "__code__")):
            self.save_object(value)
        for name in names or ():
            member = class_member(value, name)
            if is_a(value, type):
                self.save_slot(Slot(value, name))
            elif type(member) is MemberDescriptorType and "__slots__" in vars(member.__objclass__):
                self.save_slot(Slot(value, member))
            elif own is not None:
                self.save_slot(Slot(own, name))

    def save_object(self, value: object) -> None:
        """Its attributes and the containers in them. For objects whose methods are not screened, as Keras's are not."""
        if not self._is_new(("object", id(value)), value):
            return
        own = value if type(value) is dict else attributes_of(value) or {}
        for part in map(unwrapped, (value, own, *dict.values(own))):
            if is_a(part, (*CONTAINERS, random.Random)):
                self.save_contents(part)

    def save_contents(self, value: Any) -> bool:
        """For a container, a buffer or a random generator. False if it is too large to copy."""
        value = unwrapped(value)
        if is_a(value, (np.ndarray, memoryview)) and value.nbytes > self._most_array_bytes:
            return False
        if self._is_new(id(value), value):
            self._undo += _undoing(value)
        return True

    def restore(self) -> None:
        """Latest first, so that the earliest copy of anything saved twice wins."""
        with contextlib.ExitStack() as every:
            for undo in self._undo:
                every.callback(undo)
            self._undo, self._saved = [], {}


def _undoing(value: Any) -> list[Undo]:
    if is_a(value, memoryview):
        return _undoing(value.obj)
    if is_a(value, (array.array, bytearray)):
        return [functools.partial(value.__setitem__, slice(None), value[:])]
    if is_a(value, (*CONTAINERS, np.ndarray)):
        return [Contents(value, sys.maxsize, sys.maxsize).restore]
    if is_a(value, (io.BytesIO, io.StringIO)) and not value.closed:
        return [functools.partial(_refill, value, value.getvalue(), value.tell())]
    return _undoing_draws(value)


def _refill(stream: Any, contents: object, position: int) -> None:
    if not stream.closed:
        if stream.getvalue() != contents:
            stream.seek(0)
            stream.truncate()
            stream.write(contents)
        stream.seek(position)


def _undoing_draws(value: Any) -> list[Undo]:
    if is_a(value, random.Random) and not is_a(value, random.SystemRandom):
        return [functools.partial(random.Random.setstate, value, random.Random.getstate(value))]
    if is_a(value, np.random.RandomState):
        return [functools.partial(value.set_state, value.get_state(legacy=False))]
    if is_a(value, np.random.Generator):
        return _undoing_draws(value.bit_generator)
    if is_a(value, np.random.BitGenerator):
        spawning = _undoing_draws(getattr(value, "seed_seq", None))
        return [functools.partial(setattr, value, "state", value.state), *spawning]
    if is_a(value, np.random.SeedSequence):
        # Its count of children can be set in no other way.
        return [functools.partial(np.random.SeedSequence.__init__, value, **value.state)]
    return []
