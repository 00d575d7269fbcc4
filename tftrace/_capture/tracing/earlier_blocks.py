"""Carries a trace's guards from the block that made it to later ones, without keeping anything of the user's alive."""

import sys
import weakref
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Callable, NamedTuple, Optional

import numpy as np

from tftrace._capture.traced import PythonFacts, Traced, python_function_of
from tftrace._compat import functions
from tftrace._compat.aliases import ConcreteFunction, FuncGraph
from tftrace._log.events import StateAccess
from tftrace._state.guards import Guard, Route
from tftrace._state.places import Spot
from tftrace._state.saved import SavedValue
from tftrace._state.slots import FREED, MISSING, Slot, attributes_of, is_a, is_scalar, unwrapped
from tftrace._state.source.paths import Hops

_MOST_BYTES = 1 << 20
# Gives an object, or None once the program has let it go.
_Reference = Callable[[], object]


class _WeakGuard(NamedTuple):
    """What it takes to make a guard again."""

    holder: _Reference
    key: object
    hops: Hops
    value: _Reference
    access: StateAccess
    name: str
    owner: _Reference
    reads: list[Spot]
    is_surely_read: bool


_earlier: "weakref.WeakKeyDictionary[FuncGraph, tuple[list[_WeakGuard], frozenset[str]]]" = weakref.WeakKeyDictionary()


def remember(traced: Traced) -> None:
    """Keeps a trace's guards when its block ends. A guard that could only be held strongly is left out."""
    if traced.concrete is None or not traced.event.observed or not traced.replayable:
        return
    guards = list(_weak_guards(traced))
    files = frozenset(file for member in traced.family() for file in member.python.user_files)
    _earlier[traced.concrete.graph] = guards, files


def recall(concrete: ConcreteFunction) -> PythonFacts:
    """Makes the guards of an earlier block's trace again. There are none for a trace that no block has seen."""
    remembered, files = _earlier.get(concrete.graph, ([], frozenset()))
    guards = []
    for each in remembered:
        holder = each.holder()
        if holder is not None:
            route, value = Route(Slot(holder, each.key), each.hops, each.access.path), SavedValue(each.value())
            # A copy would have to be compared at every call, where the object itself needs only a look at its address.
            now = route.save()
            value = now if now.equals(value) else value
            guards.append(Guard(route, value, each.access, each.name, each.owner(), each.reads, each.is_surely_read))
    return PythonFacts(guards=tuple(guards), user_files=files)


def _weak_guards(traced: Traced) -> Iterator[_WeakGuard]:
    function, _ = functions.innermost(python_function_of(traced.function, traced.stage))
    for guard in traced.all_guards():
        start, hops = guard.route.start, guard.route.hops
        holder, value = _way_to_holder(start.holder, guard.owner, function), _way_to_value(guard.traced)
        if holder is not None and value is not None and all(is_scalar(key) for _, key in hops):
            owner = _weakly(guard.owner) or (lambda: None)
            yield _WeakGuard(
                holder, start.key, hops, value, guard.access, guard.name, owner, guard.reads, guard.is_surely_read
            )


def _way_to_holder(holder: object, owner: object, function: object) -> Optional[_Reference]:
    """Refers weakly to the holder of a guarded value.

    Dicts, cells and tuples take no weak reference, so each is found again through an object that does.
    """
    if owner is not None:
        return _through(owner, attributes_of)
    if type(holder) is tuple:
        return _through(holder[0], lambda value: (value,))
    if type(function) is FunctionType and holder is function.__globals__:
        return _through(function, lambda found: found.__globals__)
    if type(function) is FunctionType and type(holder) is CellType:
        index = next((at for at, cell in enumerate(function.__closure__ or ()) if cell is holder), None)
        return None if index is None else _through(function, lambda found: found.__closure__[index])
    module = sys.modules.get(holder.get("__name__", "")) if type(holder) is dict else None
    return _through(module, attributes_of) if attributes_of(module) is holder else None


def _through(value: object, step: Callable[..., object]) -> Optional[_Reference]:
    reference = _weakly(value)
    if reference is None:
        return None
    return lambda: None if reference() is None else step(reference())


def _way_to_value(saved: SavedValue) -> Optional[_Reference]:
    """Refers to a guarded value. Plain data is copied as the trace read it, and any other object is held weakly."""
    if not saved.contents and not _is_plain(saved.value):
        reference = _weakly(saved.value)
        if reference is None:
            return None
        return lambda: FREED if reference() is None else reference()
    if saved.bytes > _MOST_BYTES or not saved.complete or not all(map(_is_plain, saved.leaves())):
        return None
    copy = saved.plain_copy()
    return lambda: copy


def _is_plain(value: object) -> bool:
    if is_a(value, np.ndarray):
        return not np.asarray(value).dtype.hasobject
    return value is MISSING or is_scalar(value) or type(unwrapped(value)) in (list, tuple, dict)


def _weakly(value: object) -> Optional[_Reference]:
    try:
        return weakref.ref(value)
    except TypeError:
        return None
