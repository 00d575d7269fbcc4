"""Keeps the changes that a replay makes to Python state, and undoes them.

An object is watched only while a statement that may write to it is running, so the writes of other threads stay.
"""

import array
import functools
import itertools
import operator
import pickle
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Callable, Optional, Protocol

import numpy as np

from tftrace._replay.limits import Stop
from tftrace._state import slots
from tftrace._state.guards import Route
from tftrace._state.other_threads import OtherThreads
from tftrace._state.saved import SavedValue, ShallowCopy
from tftrace._state.slots import MISSING, Slot, entries, is_a, unwrapped

# Each watch copies the object, so one that a loop keeps writing to is watched to the end instead.
_MOST_WATCHES = 16


class Change(Protocol):
    """Notes its object's state when it is made."""

    def close(self) -> bool:
        """Notes what has changed since then. False if nothing has."""

    def undo(self) -> bool:
        """Takes the change back. It returns False where a later write, which is left as it is, stands in the way."""


def change_to(value: Any) -> Change:
    """Begins to watch a container, a buffer or a random generator."""
    if is_a(value, memoryview):
        return change_to(value.obj)
    if is_a(value, np.ndarray):
        return _ArrayChange(value)
    if is_a(value, dict):
        return _DictChange(value)
    if is_a(value, set):
        return _SetChange(value)
    if is_a(value, (list, deque)):
        return _SequenceChange(value)
    if is_a(value, (array.array, bytearray)):
        return _StateChange(lambda: value[:], functools.partial(value.__setitem__, slice(None)))
    return _draws_from(value)


def _differing_keys(first: dict[object, object], second: dict[object, object]) -> list[object]:
    """Returns the keys under which two dicts hold different objects."""
    return [key for key in {**first, **second} if dict.get(first, key, MISSING) is not dict.get(second, key, MISSING)]


class SlotChange:
    """Measures and undoes a change to one attribute, item, global or closure cell."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._before = self._after = slot.get()

    def close(self) -> bool:
        self._after = self._slot.get()
        return self._after is not self._before

    def undo(self) -> bool:
        if self._slot.get() is self._after:
            self._slot.set(self._before)
        return self._slot.get() is self._before


class _DictChange:
    """Measures and undoes a change to a dict, key by key.

    The dict is never emptied on the way, since it may be a module's globals.
    """

    def __init__(self, mapping: dict[object, object]) -> None:
        # An OrderedDict keeps its order apart from its items.
        self._base: Any = OrderedDict if is_a(mapping, OrderedDict) else dict
        self._mapping, self._before = mapping, dict(self._base.items(mapping))
        self._after: dict[object, object] = {}

    def close(self) -> bool:
        before, now = self._before, dict(self._base.items(self._mapping))
        keys = _differing_keys(before, now)
        self._after = {key: now.get(key, MISSING) for key in keys}
        return bool(keys) or not _are_same(list(before), list(now))

    def undo(self) -> bool:
        base, mapping, is_undone = self._base, self._mapping, True
        for key, after in self._after.items():
            now, before = dict.get(mapping, key, MISSING), self._before.get(key, MISSING)
            if now is not after:
                is_undone &= now is before
            elif before is MISSING:
                base.__delitem__(mapping, key)
            else:
                base.__setitem__(mapping, key, before)
        order = [key for key in self._before if dict.__contains__(mapping, key)]
        now_order = list(base.keys(mapping))
        if not _are_same(order, [key for key in now_order if key in self._before]):
            for key in (*order, *(key for key in now_order if key not in self._before)):
                base.__setitem__(mapping, key, base.pop(mapping, key))
        return is_undone


class _SetChange:
    """The members that came and went."""

    def __init__(self, members: set[object]) -> None:
        self._members, self._removed = members, set(entries(members))
        self._added: set[object] = set()

    def close(self) -> bool:
        before, now = self._removed, set(entries(self._members))
        self._added, self._removed = now - before, before - now
        return bool(self._added or self._removed)

    def undo(self) -> bool:
        set.difference_update(self._members, self._added)
        set.update(self._members, self._removed)
        return True


class _SequenceChange:
    """Measures and undoes the replacement of one slice of a list or a deque.

    What others do before and after that slice stays.
    """

    def __init__(self, sequence: Any) -> None:
        self._sequence, self._removed = sequence, list(entries(sequence))
        self._start = 0
        self._inserted: list[object] = []

    def close(self) -> bool:
        before, now = self._removed, list(entries(self._sequence))
        start = self._start = _common_start(before, now)
        end = _common_start(before[start:][::-1], now[start:][::-1])
        self._removed, self._inserted = before[start : len(before) - end], now[start : len(now) - end]
        return bool(self._removed or self._inserted)

    def undo(self) -> bool:
        now, replaced = list(entries(self._sequence)), slice(self._start, self._start + len(self._inserted))
        if not _are_same(now[replaced], self._inserted):
            return False
        if is_a(self._sequence, list):
            list.__setitem__(self._sequence, replaced, self._removed)
        else:
            now[replaced] = self._removed
            deque.clear(self._sequence)
            deque.extend(self._sequence, now)
        return True


class _ArrayChange:
    """Measures and undoes a change to an array, element by element."""

    def __init__(self, values: np.ndarray) -> None:
        self._array = np.ndarray.view(values, np.ndarray)
        self._before = self._after = self._array.copy()
        self._changed = np.zeros((), bool)

    def close(self) -> bool:
        self._changed = _differ(self._array, self._before)
        self._before = self._before[self._changed]
        self._after = self._array[self._changed]
        return bool(self._after.size)

    def undo(self) -> bool:
        now = self._array[self._changed]
        is_ours = ~_differ(now, self._after)
        now[is_ours] = self._before[is_ours]
        self._array[self._changed] = now
        return not _differ(now, self._before).any()


class _StateChange:
    """Measures and undoes a change to an object whose state can be read and set only as a whole."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._read, self._write = read, write
        self._before, self._after = read(), b""

    def close(self) -> bool:
        self._after = pickle.dumps(self._read())
        return self._after != pickle.dumps(self._before)

    def undo(self) -> bool:
        """Sets the earlier state again.

        A generator from which another thread has drawn since is left, or that thread would get its draws again.
        """
        if pickle.dumps(self._read()) != self._after:
            return False
        self._write(self._before)
        return True


def _draws_from(generator: Any) -> Change:
    if is_a(generator, random.SystemRandom):
        return _StateChange(tuple, tuple)
    if is_a(generator, random.Random):
        read, write = random.Random.getstate, random.Random.setstate
        return _StateChange(functools.partial(read, generator), functools.partial(write, generator))
    if is_a(generator, np.random.RandomState):
        return _StateChange(functools.partial(generator.get_state, legacy=False), generator.set_state)
    if is_a(generator, np.random.SeedSequence):
        return _StateChange(lambda: generator.state, functools.partial(_reset_seeds, generator))
    bits = generator.bit_generator if is_a(generator, np.random.Generator) else generator
    seeds = getattr(bits, "seed_seq", None)

    def set_state(state: tuple[Any, Any]) -> None:
        bits.state = state[0]
        if state[1] is not None:
            _reset_seeds(seeds, state[1])

    return _StateChange(lambda: (bits.state, getattr(seeds, "state", None)), set_state)


def _reset_seeds(seeds: Any, state: dict[str, Any]) -> None:
    """Initialises a SeedSequence again. Its count of children can be set in no other way."""
    np.random.SeedSequence.__init__(seeds, **state)


def _common_start(first: Sequence[object], second: Sequence[object]) -> int:
    differing = itertools.compress(itertools.count(), map(operator.is_not, first, second))
    return next(differing, min(len(first), len(second)))


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) == _common_start(first, second)


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compares two arrays by their bits, so that a NaN equals itself."""
    if first.dtype.hasobject:
        return np.asarray(np.frompyfunc(operator.is_not, 2, 1)(first, second), bool)
    size = first.dtype.itemsize
    bits = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    return np.asarray(first.view(bits) != second.view(bits))


@dataclass(eq=False)
class Watch:
    """One object, from just before a write until it is closed."""

    key: Hashable
    # Holding it keeps its id from being given to another.
    holder: object
    name: str
    change: Change
    has_changed: Optional[bool] = None


class Journal:
    """Keeps the watches of one scope, and undoes their changes.

    Its methods raise `Stop` for a write that could not be undone, or would be noticed.
    """

    def __init__(self, most_array_bytes: int, other_threads: OtherThreads) -> None:
        self._most_array_bytes, self._other_threads = most_array_bytes, other_threads
        # In the order in which they began.
        self._watches: dict[Watch, None] = {}
        self._open: set[Hashable] = set()
        self._counts: Counter[Hashable] = Counter()
        # How many watches have ended with a change.
        self.changes = 0

    def watch_slot(self, slot: Slot, name: str) -> list[Watch]:
        """Begins to watch a slot. The list is empty where an earlier watch is still open, and covers this write too."""
        if self._other_threads.use_slot(slot):
            raise _shared(name)
        return self._begin(slot.identity, slot.holder, name, lambda: SlotChange(slot))

    def watch(self, value: Any, name: str) -> list[Watch]:
        """Begins to watch a container, a buffer or a random generator, unless an earlier watch is still open."""
        value = unwrapped(value)
        if id(value) not in self._open and self._other_threads.use(value):
            raise _shared(name)
        if is_a(value, (np.ndarray, memoryview)) and value.nbytes > self._most_array_bytes:
            raise Stop("it may write to an array that is too large to copy within memory_mb")
        return self.watch_unshared(value, name)

    def watch_unshared(self, value: object, name: str) -> list[Watch]:
        """Begins to watch an object that is known to be safe from other threads."""
        return self._begin(id(value), value, name, lambda: change_to(value))

    def _begin(self, key: Hashable, holder: object, name: str, make: Callable[[], Change]) -> list[Watch]:
        if key in self._open:
            return []
        watch = Watch(key, holder, name, make())
        self._watches[watch] = None
        self._open.add(key)
        self._counts[key] += 1
        return [watch] if self._counts[key] < _MOST_WATCHES else []

    def close(self, watches: Iterable[Watch]) -> None:
        for watch in watches:
            if watch.has_changed is None:
                self._open.remove(watch.key)
                watch.has_changed = watch.change.close()
                self.changes += watch.has_changed
                if not watch.has_changed:
                    del self._watches[watch]

    def set_back(self, route: Route, saved: SavedValue) -> None:
        """Gives a slot, and the containers in it, what they held earlier."""
        slot, name = route.slots()[-1], route.name
        parts = [part for part in saved.contents if part.copy is not None and not part.is_same()]
        if any(map(self._is_used_elsewhere, parts)):
            raise _shared(name)
        watches = [] if slot.get() is saved.value else self.watch_slot(slot, name)
        watches += [watch for part in parts for watch in self.watch_unshared(part.container, name)]
        slot.set(saved.value)
        for part in parts:
            part.restore()
        self.close(watches)

    def _is_used_elsewhere(self, part: ShallowCopy) -> bool:
        held = part.container
        if not is_a(held, dict):
            return self._other_threads.use(held)
        return any(self._other_threads.use_slot(Slot(held, key)) for key in _differing_keys(held, part.copy))

    def so_far(self) -> frozenset[Watch]:
        return frozenset(self._watches)

    def undo(self, sparing: frozenset[Watch] = frozenset(), with_draws: bool = True) -> list[str]:
        """Undoes the changes, the latest first.

        It returns the names of what is not as it was, because something else has written to it since.
        """
        chosen = [
            watch
            for watch in reversed(self._watches)
            if watch not in sparing and (with_draws or not is_a(watch.holder, slots.DRAWING))
        ]
        self.close(chosen)
        failed = [watch for watch in chosen if watch.has_changed and not _undo(watch)]
        for watch in chosen:
            self._watches.pop(watch, None)
        # A dict and one of its slots can be watched at once, and undoing the one then also undoes the other.
        return [watch.name for watch in failed if not _undo(watch)]


def _undo(watch: Watch) -> bool:
    try:
        return watch.change.undo()
    except Exception:
        # An array may have been made read-only, say. The other changes must still be undone.
        return False


def _shared(name: str) -> Stop:
    return Stop(f"it would have to change {name}, which another thread uses")
