"""Keeps the changes that a replay makes to Python state, and undoes them.

An object is watched only while a statement that may write to it is running, so the writes of other threads stay.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Callable, Optional

import numpy as np

from tftrace._replay.engine.changes import Change, SlotChange, change_to, differing_keys
from tftrace._replay.engine.stops import Stop
from tftrace._state import slots
from tftrace._state.guards import Route
from tftrace._state.other_threads import OtherThreads
from tftrace._state.saved import SavedValue, ShallowCopy
from tftrace._state.slots import Slot, is_a, unwrapped

# Each watch copies the object, so one that a loop keeps writing to is watched to the end instead.
_MOST_WATCHES = 16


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
    """Lives for one scope. Its methods raise `Stop` for a write that could not be undone, or would be noticed."""

    def __init__(self, most_array_bytes: int, other_threads: OtherThreads) -> None:
        self._most_array_bytes, self._other_threads = most_array_bytes, other_threads
        # In the order in which they began.
        self._watches: dict[Watch, None] = {}
        self._open: set[Hashable] = set()
        self._counts: Counter[Hashable] = Counter()
        # How many watches have ended with a change.
        self.changes = 0

    def watch_slot(self, slot: Slot, name: str) -> list[Watch]:
        """Empty where an earlier watch is still open, and covers this write too."""
        if self._other_threads.use_slot(slot):
            raise _shared(name)
        return self._begin(slot.identity, slot.holder, name, lambda: SlotChange(slot))

    def watch(self, value: Any, name: str) -> list[Watch]:
        """Likewise, for a container, a buffer or a random generator."""
        value = unwrapped(value)
        if id(value) not in self._open and self._other_threads.use(value):
            raise _shared(name)
        if is_a(value, (np.ndarray, memoryview)) and value.nbytes > self._most_array_bytes:
            raise Stop("it may write to an array that is too large to copy within memory_mb")
        return self.watch_unshared(value, name)

    def watch_unshared(self, value: object, name: str) -> list[Watch]:
        """For an object that is known to be safe from other threads."""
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
        return any(self._other_threads.use_slot(Slot(held, key)) for key in differing_keys(held, part.copy))

    def so_far(self) -> frozenset[Watch]:
        return frozenset(self._watches)

    def undo(self, sparing: frozenset[Watch] = frozenset(), with_draws: bool = True) -> list[str]:
        """Latest first. Returns the names of what is not as it was, because something else has written to it since."""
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
