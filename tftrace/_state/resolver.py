"""Follows the access paths of a running frame to the state that they name, and guesses where it cannot."""

import builtins
import itertools
import logging
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Optional

from tftrace._state.frameworks import LOGGING_MODULES
from tftrace._state.guards import Route
from tftrace._state.places import Owner, owner_of
from tftrace._state.scopes import Scopes
from tftrace._state.slots import (
    MISSING,
    Slot,
    attribute_slots,
    attributes_of,
    class_member,
    entries,
    is_a,
    is_plain_key,
    is_scalar,
    item_slots,
    length,
    unwrapped,
)
from tftrace._state.source.paths import NO_ROOT, Access, Hop, Hops, Path

_MOST_ELEMENTS = 256
_ONCE_COMPUTED = {Hop.COMPUTED_ITEM: Hop.ITEM, Hop.COMPUTED_ATTRIBUTE: Hop.ATTRIBUTE}
_MEMBERS_LOOKED_AT = 8
_LOGGERS = (logging.Logger, logging.LoggerAdapter)
_LOG_METHODS = ("debug", "info", "warning", "warn", "error", "exception", "critical", "log", "vlog")
_LOGGER_GETTERS = ("getLogger", "get_logger", "get_absl_logger")


class Sequel(NamedTuple):
    """The rest of a path, to be followed from what a function, property or `__getitem__` returns."""

    code: CodeType
    text: str
    hops: Hops


class Reached(NamedTuple):
    """How far a path was followed: its text, its last name, and the slot and the value that it came to."""

    text: str
    name: str
    route: Route
    slot: Slot
    value: Any
    # The path goes on past this value, in a way that cannot be followed: a method, a property, an unknown key.
    rest: Optional[tuple[Hop, object]] = None
    holder: object = None
    # The slot belongs to TensorFlow, NumPy or the standard library.
    foreign: bool = False
    sequel: Optional[Sequel] = None
    # The path has a key that is not known, and this is one of the items that it may pick.
    is_one_of_many: bool = False


class Resolver:
    """Follows paths from the names of one frame, for as long as that frame runs."""

    def __init__(self, frame: FrameType, cells: dict[str, CellType], local_names: set[str], scopes: Scopes) -> None:
        self._frame = frame
        self._cells = cells
        self._local_names = local_names
        self._scopes = scopes
        self.refresh()

    def refresh(self) -> None:
        self.locals = dict(self._frame.f_locals)

    def follow(self, path: Path) -> Iterator[Reached]:
        start = self._start(path.root)
        if start is not None:
            foreign = start.holder is self._frame.f_builtins
            root = Reached(path.root, path.root, Route(start, name=path.root), start, start.get(), foreign=foreign)
            yield from self._walk(root, path.hops)

    def resume(self, sequel: Sequel, returned: object) -> Iterator[Reached]:
        if self._scopes.is_lasting(returned):
            start = Slot((returned,), 0)
            yield from self._walk(Reached(sequel.text, sequel.code.co_name, Route(start), start, returned), sequel.hops)

    def is_local(self, name: str) -> bool:
        """Whether a path from this name starts at something that the function itself makes or picks."""
        start = self._start(name)
        return start is None or start.get() is MISSING

    def guess(self, passed_on: Reached, hops: Hops) -> Iterator[Reached]:
        """Where `hops` would lead if an object that is used whole, or an element of it, came back as a local."""
        is_container = is_a(unwrapped(passed_on.value), (list, tuple, deque, dict))
        found = self._walk(passed_on._replace(rest=None), ((Hop.EACH, None), *hops) if is_container else hops)
        return (end for end in found if end.route is not passed_on.route and end.value is not MISSING)

    def _start(self, name: str) -> Optional[Slot]:
        if name == NO_ROOT:
            return None
        if name in self._cells:
            return Slot(self._cells[name], None)
        if name in self._local_names:
            value = self.locals.get(name, MISSING)
            return Slot((value,), 0) if value is not MISSING and self._scopes.is_lasting(value) else None
        if name not in self._frame.f_globals and name in self._frame.f_builtins:
            return Slot(self._frame.f_builtins, name)
        return Slot(self._frame.f_globals, name)

    def _walk(self, at: Reached, hops: Hops) -> Iterator[Reached]:
        value = unwrapped(at.value)
        if self._scopes.was_created(value):
            return
        self._scopes.mark_lasting(at.value)
        if not hops:
            yield at
            return
        hop, key = hops[0]
        if hop is Hop.RESULT:
            yield at._replace(rest=hops[0], sequel=_sequel(value, f"{at.text}()", hops[1:]))
            return
        if hop in _ONCE_COMPUTED:
            key = self._key(key)
            hop = Hop.EACH if key is MISSING else _ONCE_COMPUTED[hop]
        if hop is Hop.EACH:
            yield at._replace(rest=(hop, None))
            if len(hops) > 1:
                for each in _first_keys(value):
                    found = self._walk(at, ((Hop.ITEM, each), *hops[1:]))
                    yield from (end._replace(is_one_of_many=True) for end in found)
            return
        is_attribute = hop is Hop.ATTRIBUTE and type(key) is str
        slots = attribute_slots(value, str(key)) if is_attribute else item_slots(value, key)
        held = slots[-1].get() if slots else MISSING
        text = _text_after(at.text, is_attribute, key)
        sequel = _computed(value, is_attribute, key, text, hops[1:]) if len(hops) > 1 else None
        is_method = slots and is_a(slots[-1].holder, type) and hasattr(type(held), "__get__")
        if not slots or is_method or (sequel and held is MISSING):
            self._scopes.mark_lasting(held)
            yield at._replace(rest=(hop, key), sequel=sequel)
            return
        route = Route(at.route.start, (*at.route.hops, (hop, key)), text)
        name = at.name if type(key) is int else str(key)
        foreign = _is_foreign_module(value) or (at.foreign and not is_a(value, ModuleType) and value is not os.environ)
        yield from self._walk(Reached(text, name, route, slots[-1], held, None, value, foreign), hops[1:])

    def _key(self, path: object) -> object:
        if not isinstance(path, Path):
            return MISSING
        if not path.hops and path.root in self._local_names:
            key = self.locals.get(path.root, MISSING)
        else:
            found = list(self.follow(path))
            key = found[0].value if len(found) == 1 and found[0].rest is None else MISSING
        return key if is_scalar(key) else MISSING


def _first_keys(container: Any) -> list[object]:
    """The keys or indices of a container, up to the first that is no scalar. Empty for any other value."""
    if is_a(container, dict):
        return list(itertools.takewhile(is_scalar, itertools.islice(dict.keys(container), _MOST_ELEMENTS)))
    if is_a(container, (list, tuple, deque)):
        return list(range(min(length(container), _MOST_ELEMENTS)))
    return []


def _text_after(text: str, is_attribute: bool, key: object) -> str:
    if is_attribute:
        return f"{text}.{key}"
    if type(key) is str:
        return f'{text}["{key}"]'
    return f"{text}[{key}]" if is_plain_key(key) else f"{text}[...]"


def _computed(holder: object, is_attribute: bool, key: object, text: str, hops: Hops) -> Optional[Sequel]:
    """The rest of a path, where a hop runs the holder's own code."""
    member: Any = class_member(holder, str(key)) if is_attribute else MISSING
    if is_a(member, property):
        return _sequel(member.fget, text, hops)
    if member is not MISSING:
        return _sequel(member, f"{text}()", hops[1:]) if hops[0][0] is Hop.RESULT else None
    return _sequel(class_member(holder, "__getattr__" if is_attribute else "__getitem__"), text, hops)


def _sequel(function: Any, text: str, hops: Hops) -> Optional[Sequel]:
    if is_a(function, (MethodType, staticmethod, classmethod)):
        function = function.__func__
    return Sequel(function.__code__, text, hops) if hops and type(function) is FunctionType else None


def _is_foreign_module(value: object) -> bool:
    if not is_a(value, ModuleType):
        return False
    attributes = attributes_of(value) or {}
    file = attributes.get("__file__")
    if type(file) is str:
        return owner_of(file) in (Owner.PLUMBING, Owner.KERAS)
    # Built into the interpreter, unless somebody made the module by hand.
    return attributes.get("__spec__") is not None


def guessed_reads(
    resolver: Resolver, accesses: Iterable[Access], reached: Iterable[Reached]
) -> Iterator[tuple[Access, Reached]]:
    """Guesses at reads whose path cannot be followed, as in `max(heads, key=size).rate`.

    An object that a function uses whole may be the one whose attribute it reads under another name.
    """
    open_ended = [(access, hops) for access in accesses if (hops := _unfollowed(resolver, access))]
    if not open_ended:
        return
    whole = {id(end.value): end for end in reached if _is_used_whole(end)}
    for end in whole.values():
        names = _attribute_names(end.value)
        if not names:
            continue
        for access, hops in open_ended:
            start = next((at for at, (hop, key) in enumerate(hops) if hop is Hop.ATTRIBUTE and key in names), None)
            if start is not None:
                yield from ((access, guess) for guess in resolver.guess(end, hops[start:]))


def _unfollowed(resolver: Resolver, access: Access) -> Hops:
    hops = access.path.hops
    if not hops or resolver.is_local(access.path.root):
        return hops
    return tuple(itertools.dropwhile(lambda step: step[0] is not Hop.RESULT, hops))


def _is_used_whole(end: Reached) -> bool:
    return not end.foreign and not is_scalar(end.value) and (end.rest is None or end.rest[0] is Hop.EACH)


def _attribute_names(value: object) -> set[str]:
    """The names of the attributes of an object, or of the first objects in a container."""
    value = unwrapped(value)
    members = itertools.islice(entries(value), _MEMBERS_LOOKED_AT) if is_a(value, (list, tuple, dict)) else [value]
    plain = [member for member in members if not is_a(member, (ModuleType, type))]
    return {name for member in plain for name in attributes_of(member) or ()}


def is_printer(resolver: Resolver, callee: Path) -> bool:
    """Whether a callee is Python's `print`, `warnings.warn` or a logger.

    `tf.print` is not one, since it runs on every call.
    """
    ends = list(resolver.follow(callee))
    return bool(ends) and all(_prints(end, callee) for end in ends)


def _prints(end: Reached, callee: Path) -> bool:
    value = end.value
    if end.rest is None:
        if type(value) is MethodType:
            return is_a(value.__self__, _LOGGERS) and _is_from_logging(value.__func__, _LOG_METHODS)
        warns = value is warnings.warn or value is getattr(warnings.warn, "__wrapped__", warnings.warn)
        return value is builtins.print or warns or _is_from_logging(value, _LOG_METHODS)
    if callee.hops[-1][1] not in _LOG_METHODS:
        return False
    if end.rest[0] is Hop.RESULT:
        # As in `logging.getLogger().info(...)`.
        return _is_from_logging(value, _LOGGER_GETTERS)
    return is_a(value, _LOGGERS)


def _is_from_logging(function: object, names: tuple[str, ...]) -> bool:
    return type(function) is FunctionType and function.__module__ in LOGGING_MODULES and function.__name__ in names
