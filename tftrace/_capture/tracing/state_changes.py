"""Checks a trace's guards when it is used, and records what has changed."""

import sys
import weakref
from typing import Callable, Optional

import numpy as np
from msgspec.structs import replace

from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._compat import tensors
from tftrace._compat.aliases import Layer
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._log.events import Holder, Location, StateChange
from tftrace._state import impure, places
from tftrace._state.fingerprints import fingerprint_of
from tftrace._state.guards import Guard
from tftrace._state.places import Owner
from tftrace._state.slots import CONTAINERS, FREED, is_a, is_scalar
from tftrace._state.source import syntax

_CHANGES_LISTED = 16
_PLAIN = (*CONTAINERS, tuple, np.ndarray)


class StateWatcher:
    """Emits a `StateChange` when a guard's value changes, with the line that wrote it where that can be found."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        # id(layer) -> attribute -> the line that last set it. Keras 2 layers cannot always be hashed.
        self._layer_writes: dict[int, dict[str, Optional[Location]]] = {}
        self._write_lines: weakref.WeakKeyDictionary[Guard, Optional[Location]] = weakref.WeakKeyDictionary()

    def follow_layers(self, traced: Traced) -> None:
        for guard in traced.python.guards:
            if guard.owner is not None:
                self._layer_writes.setdefault(id(guard.owner), {})

    def on_layer_set(self, wrapped: Callable[..., T], layer: Layer, args: Args, kwargs: Kwargs) -> T:
        if id(layer) in self._layer_writes and not args[0].startswith("_"):
            self._timeline.safely(self._note_write, layer, args[0])
        return wrapped(*args, **kwargs)

    def _note_write(self, layer: Layer, name: str) -> None:
        self._layer_writes[id(layer)][name] = places.here()

    def check(self, traced: Traced, thorough: bool) -> bool:
        """Whether something has changed that had not changed before."""
        calls = traced.usage.calls
        if calls == 1 and self._timeline.options.warn:
            self._warn_of_skipped_python(traced)
        if thorough:
            traced.usage.calls_checked_in_full = calls + 1
        fresh = False
        for guard in traced.guard_set.changed(thorough):
            fresh = fresh or not guard.changes
            guard.remember(self._timeline.step, calls)
            is_power_of_two = guard.changes & (guard.changes - 1) == 0
            if guard.changes <= _CHANGES_LISTED or is_power_of_two:
                self._report(traced, guard)
        return fresh

    def check_in_full(self, traced: Traced) -> None:
        """Looks, after the last call, for changes that the calls' own checks would have missed.

        Any other change is known to have come after that call, and so is none of the graph's concern.
        """
        if traced.usage.calls == traced.usage.calls_checked_in_full:
            return
        for guard in traced.all_guards():
            if guard.seems_unchanged() and guard.refresh(thorough=True):
                guard.remember(self._timeline.step, traced.usage.calls)
                self._report(traced, guard)

    def _report(self, traced: Traced, guard: Guard) -> None:
        shows_text = guard.is_surely_read and is_scalar(guard.current.value)
        value = guard.current.describe(guard.traced, shows_text)
        access = guard.access
        if guard.traced.value is not FREED:
            access = replace(access, value=guard.traced.describe(guard.current, shows_text))
        written_at = self.written_at(traced, guard)
        differs = not guard.current.equals(guard.traced)
        fingerprint = fingerprint_of(guard.current.value, guard.is_surely_read)
        self._timeline.emit(
            StateChange(traced.event.id, access, value, written_at, differs, holder_of(guard), fingerprint)
        )
        if differs and not access.only_printed and not traced.event.is_keras_stage:
            message = f"{access.path} is now {value}, but the graph of {traced.event.function} keeps {access.value}"
            # Keras itself reads a layer's setting, so the line that set it says more.
            is_keras_setting = guard.owner is not None
            location = written_at if is_keras_setting and written_at else access.location
            self._timeline.suspect("stale-state", message, location)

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


def _search_for_write(traced: Traced, guard: Guard) -> Optional[Location]:
    """Finds the line that wrote a guarded value.

    Nothing sees an ordinary write happen, so this reads the source, and answers only if one line fits.
    """
    stack = places.stack(sys._getframe())
    running = {(file, function) for file, _, function in stack if places.owner_of(file) is Owner.USER}
    files = {file for file, _ in running}.union(*(member.python.user_files for member in traced.family()))
    writes = set(syntax.lines_that_write(sorted(files), guard.name, guard.route.ends_at_a_variable))
    lines = sorted((file, line, function) for file, line, function in writes if function != "__init__")
    if len(lines) > 1 and not guard.route.hops and guard.owner is None:
        # A variable's first assignment is its definition.
        lines = lines[1:]
    if len(lines) > 1:
        lines = [(file, line, function) for file, line, function in lines if (file, function) in running]
    return places.locate(lines[0]) if len(lines) == 1 else None


def holder_of(guard: Guard) -> Holder:
    """What sort of value a guard watches, which decides the fix when it goes stale."""
    value = guard.traced.value
    if guard.owner is not None:
        return Holder.TRAINABLE_FLAG if guard.name == "trainable" else Holder.KERAS_SETTING
    if tensors.as_variable(value) is not None:
        return Holder.VARIABLE
    is_numbers = is_a(value, (int, float, np.number, np.bool_, np.ndarray)) or tensors.is_eager(value)
    if is_numbers:
        return Holder.NUMBERS
    is_plain = all(is_scalar(leaf) or is_a(leaf, _PLAIN) or tensors.is_eager(leaf) for leaf in guard.traced.leaves())
    return Holder.OTHER if is_plain else Holder.OBJECT
