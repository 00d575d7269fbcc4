"""Follows the access paths of a running frame to the state that they name."""

import itertools
from collections import deque
from collections.abc import Iterator
from types import CellType, FrameType, ModuleType
from typing import Any, NamedTuple, Optional

from tftrace._state.accesses import Hop, Path
from tftrace._state.guards import Route
from tftrace._state.places import Owner, owner_of
from tftrace._state.scopes import Scopes
from tftrace._state.slots import MISSING, Slot, attribute_slots, attributes_of, is_a, is_scalar, item_slots, unwrapped

_MOST_ELEMENTS = 256


class Reached(NamedTuple):
    text: str
    name: str
    route: Route
    slot: Slot
    value: Any
    # The path goes on past this value, in a way that cannot be followed: a method, a property, an unknown key.
    rest: Optional[tuple[Hop, Any]] = None
    holder: Any = None
    # The slot belongs to TensorFlow, NumPy or the standard library.
    foreign: bool = False


class Resolver:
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
            yield from self._walk(
                Reached(path.root, path.root, Route(start), start, start.get(), None, None, foreign), path.hops
            )

    def _start(self, name: str) -> Optional[Slot]:
        if name in self._cells:
            return Slot(self._cells[name], None)
        if name in self._local_names:
            value = self.locals.get(name, MISSING)
            return Slot((value,), 0) if value is not MISSING and self._scopes.is_lasting(value) else None
        if name not in self._frame.f_globals and name in self._frame.f_builtins:
            return Slot(self._frame.f_builtins, name)
        return Slot(self._frame.f_globals, name)

    def _walk(self, at: Reached, hops: tuple[tuple[Hop, Any], ...]) -> Iterator[Reached]:
        value = unwrapped(at.value)
        if self._scopes.was_created(value):
            return
        self._scopes.mark_lasting(at.value)
        if not hops:
            yield at
            return
        hop, key = hops[0]
        if hop in (Hop.COMPUTED_ITEM, Hop.COMPUTED_ATTRIBUTE):
            key = self._key(key)
            hop = Hop.EACH if key is MISSING else Hop.ITEM if hop is Hop.COMPUTED_ITEM else Hop.ATTRIBUTE
        if hop is Hop.EACH:
            yield at._replace(rest=(hop, None))
            if len(hops) > 1 and is_a(value, (list, tuple, deque, dict)):
                keys = dict.keys(value) if is_a(value, dict) else itertools.count()
                for each in list(itertools.islice(keys, _MOST_ELEMENTS)):
                    if Slot(value, each).get() is MISSING if not is_a(value, dict) else not is_scalar(each):
                        break
                    yield from self._walk(at, ((Hop.ITEM, each), *hops[1:]))
            return
        is_attribute = hop is Hop.ATTRIBUTE and type(key) is str
        slots = attribute_slots(value, key) if is_attribute else item_slots(value, key)
        found = slots[-1].get() if slots else MISSING
        if not slots or (is_a(slots[-1].holder, type) and hasattr(type(found), "__get__")):
            self._scopes.mark_lasting(found)
            yield at._replace(rest=(hop, key))
            return
        text = (
            f"{at.text}.{key}" if is_attribute else f'{at.text}["{key}"]' if type(key) is str else f"{at.text}[{key}]"
        )
        route = Route(at.route.start, (*at.route.hops, (hop, key)))
        name = at.name if type(key) is int else str(key)
        foreign = _is_foreign_module(value) or (at.foreign and not is_a(value, ModuleType))
        yield from self._walk(Reached(text, name, route, slots[-1], found, None, value, foreign), hops[1:])

    def _key(self, path: Optional[Path]) -> Any:
        if path is None:
            return MISSING
        if not path.hops and path.root in self._local_names:
            key = self.locals.get(path.root, MISSING)
        else:
            found = list(self.follow(path))
            key = found[0].value if len(found) == 1 and found[0].rest is None else MISSING
        return key if is_scalar(key) else MISSING


def _is_foreign_module(value: Any) -> bool:
    if not is_a(value, ModuleType):
        return False
    attributes = attributes_of(value) or {}
    file = attributes.get("__file__")
    if type(file) is str:
        return owner_of(file) in (Owner.PLUMBING, Owner.KERAS)
    # Built into the interpreter, unless somebody made the module by hand.
    return attributes.get("__spec__") is not None
