"""Checks a trace's guards when it is used, and records what has changed."""

import sys
import weakref
from typing import Any, Callable, Optional

from tftrace._capture.holders import holder_of
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._log.events import Location, StateChange
from tftrace._state import impure, places, syntax
from tftrace._state.guards import Guard, GuardSet
from tftrace._state.places import Owner

_CHANGES_LISTED = 16
_THOROUGH_CALLS = 4
LONGEST_UNCHECKED = 1024


class StateWatcher:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        # id(layer) -> attribute -> the line that last set it. Keras 2 layers cannot always be hashed.
        self._layer_writes: dict[int, dict[str, Optional[Location]]] = {}
        self._write_lines: weakref.WeakKeyDictionary[Guard, Optional[Location]] = weakref.WeakKeyDictionary()

    def follow_layers(self, traced: Traced) -> None:
        for guard in traced.guards:
            if guard.owner is not None:
                self._layer_writes.setdefault(id(guard.owner), {})

    def on_layer_set(self, wrapped: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if id(layer) in self._layer_writes and not args[0].startswith("_"):
            self._timeline.safely(self._note_write, layer, args[0])
        return wrapped(*args, **kwargs)

    def _note_write(self, layer: Any, name: str) -> None:
        self._layer_writes[id(layer)][name] = places.here()

    def check(self, traced: Traced) -> bool:
        """Whether something has changed that had not changed before."""
        calls = traced.calls
        if traced.guard_set is None:
            traced.guard_set = GuardSet([guard for _, guard in traced.owned_guards()])
        if calls == 1 and self._timeline.options.warn:
            self._warn_of_skipped_python(traced)
        fresh = False
        for guard in traced.guard_set.changed(thorough=calls == next_thorough_call(calls)):
            fresh = fresh or not guard.changes
            guard.remember(self._timeline.step, calls)
            if guard.changes <= _CHANGES_LISTED or guard.changes & (guard.changes - 1) == 0:
                self._report(traced, guard)
        return fresh

    def _report(self, traced: Traced, guard: Guard) -> None:
        value, access = guard.current.describe(), guard.access
        written_at = self.written_at(traced, guard)
        differs = not guard.current.equals(guard.traced)
        self._timeline.emit(StateChange(traced.event.id, access, value, written_at, differs, holder_of(guard)))
        if differs and not access.only_printed:
            message = f"{access.path} is now {value}, but the graph of {traced.event.function} keeps {access.value}"
            self._timeline.suspect("stale-state", message, (guard.owner is not None and written_at) or access.location)

    def written_at(self, traced: Traced, guard: Guard) -> Optional[Location]:
        if guard not in self._write_lines:
            hooked = self._layer_writes.get(id(guard.owner), {}).get(guard.name)
            self._write_lines[guard] = hooked or _search_for_write(traced, guard)
        return self._write_lines[guard]

    def _warn_of_skipped_python(self, traced: Traced) -> None:
        name = traced.event.function
        for member in traced.family():
            for call in member.event.impure_calls:
                if call.value != impure.OUTPUT:
                    self._timeline.suspect(
                        "frozen-value", f"{call.path} ran only when {name} was traced", call.location
                    )
            for write in member.event.writes:
                if write.accumulates:
                    message = f"{write.path} was written only when {name} was traced"
                    self._timeline.suspect("lost-side-effect", message, write.location)


def next_thorough_call(calls: int) -> int:
    """The first call, from this one on, that checks whole containers."""
    if calls < _THOROUGH_CALLS:
        return calls
    return min(1 << (calls - 1).bit_length(), calls + -calls % LONGEST_UNCHECKED)


def _search_for_write(traced: Traced, guard: Guard) -> Optional[Location]:
    """Nothing sees an ordinary write happen, so this reads the source, and answers only if one line fits."""
    running = [spot for spot in places.stack(sys._getframe()) if places.owner_of(spot[0]) is Owner.USER]
    files = sorted({spot[0] for spot in running}.union(*(member.user_files for member in traced.family())))
    lines = sorted(spot for spot in set(syntax.mentions(files, guard.name, writing=True)) if spot[2] != "__init__")
    if len(lines) > 1 and not guard.route.hops and guard.owner is None:
        # A variable's first assignment is its definition.
        lines = lines[1:]
    active = {(file, function) for file, _, function in running}
    lines = [spot for spot in lines if (spot[0], spot[2]) in active] or lines if len(lines) > 1 else lines
    return places.locate(lines[0]) if len(lines) == 1 else None
