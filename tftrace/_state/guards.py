"""Notices when Python state that a trace read has changed."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Optional

from tftrace._log.events import StateAccess
from tftrace._log.ledger import Account
from tftrace._state.places import Spot
from tftrace._state.saved import SavedValue
from tftrace._state.slots import MISSING, Slot, attribute_slots, is_a, item_slots, unwrapped
from tftrace._state.source.paths import Hop, Hops

# A guard knows this many of the lines that read its value.
MOST_LINES = 3
_HISTORY_LENGTH = 256
_HISTORY_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Route:
    """A way from a lasting slot to a value, which can be walked again."""

    start: Slot
    hops: Hops = ()
    # How a report speaks of it.
    name: str = "an attribute of a Keras object"

    def slots(self) -> list[Slot]:
        """Every slot on the way. The last one holds the value, or MISSING where the way is broken."""
        slots = [self.start]
        for hop, key in self.hops:
            holder = unwrapped(slots[-1].get())
            step = attribute_slots(holder, str(key)) if hop is Hop.ATTRIBUTE else item_slots(holder, key)
            if not step:
                return [*slots, Slot({}, None)]
            slots += step
        return slots

    @property
    def ends_at_a_variable(self) -> bool:
        """Whether some code knows the value by a plain name, as a module knows each of its attributes."""
        return not self.hops or is_a(Route(self.start, self.hops[:-1]).slots()[-1].get(), ModuleType)

    def save(self, room: Optional[Account] = None) -> SavedValue:
        return SavedValue(self.slots()[-1].get(), room=room)

    def holds(self, saved: SavedValue) -> bool:
        return self.slots()[-1].get() is saved.value and all(part.is_same() for part in saved.contents)


@dataclass(frozen=True)
class Moment:
    """What a guarded value had become by a call."""

    step: int
    call: int
    value: SavedValue


class Guard:
    """One value that a trace read, and a thinned history of what it became."""

    def __init__(
        self,
        route: Route,
        traced: SavedValue,
        access: StateAccess,
        name: str,
        owner: object = None,
        reads: Sequence[Spot] = (),
        is_surely_read: bool = False,
    ) -> None:
        # Otherwise it lies in a branch that may not have run, and a log must not show its text.
        self.is_surely_read = is_surely_read
        self.route = route
        self.traced = self.current = traced
        self.access = access
        # The last attribute, key or variable name on the route, and the Keras object that has it, if any.
        self.name = name
        self.owner = owner
        # The first lines that read it; `access` has the one that uses it.
        self.reads = list(reads)
        self.changes = 0
        self._history: list[Moment] = []
        self._latest: Optional[Moment] = None
        self._stride = 1
        self.seen: list[tuple[Slot, object]] = []
        # A trace can be adopted by a later one after its state has changed; the first check must then look.
        self._look(traced.value)

    def _look(self, value: object) -> None:
        *way, last = self.route.slots()
        self.seen = [*((slot, slot.get()) for slot in way), (last, value)]

    def seems_unchanged(self) -> bool:
        """The check that every call makes. Of a large container it reads only a part."""
        same_objects = all(slot.get() is value for slot, value in self.seen)
        return same_objects and all(part.seems_same() for part in self.current.contents)

    def refresh(self, thorough: bool) -> bool:
        """Whether the value differs from the last time."""
        if self.seems_unchanged() and (not thorough or all(part.is_same() for part in self.current.contents)):
            return False
        before, self.current = self.current, self.route.save(self.traced.room)
        self._look(self.current.value)
        return not self.current.equals(before)

    def remember(self, step: int, call: int) -> None:
        self._latest = Moment(step, call, self.current)
        if self.changes % self._stride == 0:
            self._history.append(self._latest)
            if len(self._history) > max(2, min(_HISTORY_LENGTH, _HISTORY_BYTES // self.current.bytes)):
                self._history, self._stride = self._history[::2], self._stride * 2
        self.changes += 1

    @property
    def history(self) -> list[Moment]:
        if self._latest is None or self._history[-1] is self._latest:
            return list(self._history)
        return [*self._history, self._latest]

    @property
    def history_is_whole(self) -> bool:
        return self._stride == 1


class GuardSet:
    """Checks many guards at the speed of C: most are dict entries that still hold the same object."""

    def __init__(self, guards: list[Guard]) -> None:
        self.guards = guards
        self._steady = list(guards)
        self._restless: list[Guard] = []
        self._index()

    def _index(self) -> None:
        seen = {slot.identity: (slot, value) for guard in self._steady for slot, value in guard.seen}
        in_dicts = [(slot, value) for slot, value in seen.values() if is_a(slot.holder, dict)]
        self._holders = [slot.holder for slot, _ in in_dicts]
        self._keys = [slot.key for slot, _ in in_dicts]
        self._values = [value for _, value in in_dicts]
        others = [(slot, value) for slot, value in seen.values() if not is_a(slot.holder, (dict, tuple))]
        self._others = [(slot.get, value) for slot, value in others]
        self._probes = [part.seems_same for guard in self._steady for part in guard.current.contents]

    def _seems_steady(self) -> bool:
        found = map(dict.get, self._holders, self._keys, itertools.repeat(MISSING))
        if not all(map(operator.is_, found, self._values)):
            return False
        for read, value in self._others:
            if read() is not value:
                return False
        return not self._probes or all(probe() for probe in self._probes)

    def seems_unchanged(self) -> bool:
        return not self._restless and self._seems_steady()

    def changed(self, thorough: bool) -> list[Guard]:
        """The guards whose value differs from the last check. A thorough check reads whole containers."""
        changed = [guard for guard in self._restless if guard.refresh(thorough)] if self._restless else []
        if not thorough and self._seems_steady():
            return changed
        before = [guard.current for guard in self._steady]
        changed += [guard for guard in self._steady if guard.refresh(thorough)]
        moved = [guard.current is not saved for guard, saved in zip(self._steady, before)]
        if any(moved):
            self._restless += itertools.compress(self._steady, moved)
            self._steady = [guard for guard, has_moved in zip(self._steady, moved) if not has_moved]
            self._index()
        return changed
