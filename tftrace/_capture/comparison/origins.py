"""Remembers the user's lines that made, froze, compiled or assigned each layer, variable and dataset."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable
from types import FrameType
from typing import Callable, Optional

from tftrace._capture.timeline import Timeline
from tftrace._compat import tensors, training
from tftrace._compat.aliases import Handle, Layer, TensorKey
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._log.comparison import Assignment
from tftrace._log.events import Location
from tftrace._state import places
from tftrace._state.places import Owner, Spot

_MOST_VARIABLES = 8192
_MOST_LINES = 8


class LinesByObject:
    """A line for each object. By identity, as variables and some layers cannot be hashed. Keeps no object alive."""

    def __init__(self) -> None:
        self._spots: dict[int, tuple[weakref.ref[object], Spot]] = {}

    def put(self, thing: object, spot: Optional[Spot]) -> None:
        spots, key = self._spots, id(thing)
        if spot is not None:
            spots[key] = weakref.ref(thing, lambda _: spots.pop(key, None)), spot

    def forget(self, thing: object) -> None:
        self._spots.pop(id(thing), None)

    def spot(self, thing: object) -> Optional[Spot]:
        found = self._spots.get(id(thing))
        return found[1] if found else None

    def get(self, thing: object) -> Optional[Location]:
        spot = self.spot(thing)
        return places.locate(spot) if spot else None


class Origins:
    """The hooks that note those lines, and the lines, for the length of one recording."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.created, self.frozen, self.compiled = LinesByObject(), LinesByObject(), LinesByObject()
        # For a layer that was rebuilt from its config: the user's `get_config`.
        self.configured = LinesByObject()

    def on_new(self, wrapped: Callable[..., T], thing: object, args: Args, kwargs: Kwargs) -> T:
        self._timeline.safely(self._note, self.created, thing)
        return wrapped(*args, **kwargs)

    def on_new_layer(self, wrapped: Callable[..., T], layer: Layer, args: Args, kwargs: Kwargs) -> T:
        if kwargs.get("trainable") is False:
            self._timeline.safely(self._note, self.frozen, layer)
        self._timeline.safely(self._note_layer, layer)
        return wrapped(*args, **kwargs)

    def _note_layer(self, layer: Layer) -> None:
        """The line that matters is the one that called the class, and not its own `super().__init__()`."""
        frame: Optional[FrameType] = sys._getframe()
        while frame is not None and (_is_plumbing(frame) or _initializes(frame, layer)):
            frame = frame.f_back
        self.created.put(layer, places.user_spot(places.stack(frame)))
        if frame is not None and frame.f_code.co_name == "from_config":
            self.configured.put(layer, training.config_spot(layer))

    def on_add_weight(self, wrapped: Callable[..., T], _: Layer, args: Args, kwargs: Kwargs) -> T:
        weight = wrapped(*args, **kwargs)
        self._timeline.safely(self._note_weight, weight)
        return weight

    def on_compile(self, wrapped: Callable[..., T], model: Layer, args: Args, kwargs: Kwargs) -> T:
        self._timeline.safely(self._note, self.compiled, model)
        return wrapped(*args, **kwargs)

    def note_trainable(self, layer: Layer) -> None:
        self._note(self.frozen, layer)

    def acting_spot(self) -> Optional[Spot]:
        """The user's line behind this call. For one of Keras's callbacks, that is the line that made it."""
        frame: Optional[FrameType] = sys._getframe()
        while frame is not None:
            code = frame.f_code
            owner = places.owner_of(code.co_filename)
            if owner is Owner.USER:
                return code.co_filename, frame.f_lineno, code.co_name
            if owner is Owner.KERAS and code.co_name.startswith("on_"):
                created = self.created.spot(frame.f_locals.get("self"))
                if created is not None:
                    return created
            frame = frame.f_back
        return None

    @staticmethod
    def _note(lines: LinesByObject, thing: object) -> None:
        lines.put(thing, places.user_spot(places.stack(sys._getframe())))

    def _note_weight(self, weight: object) -> None:
        """Notes the line that made a weight.

        A built-in layer's weight is better shown at the line that made the layer.
        """
        self.created.forget(weight)
        spots = places.stack(sys._getframe())
        caller = places.caller_spot(spots)
        if caller is not None and places.owner_of(caller[0]) is not Owner.KERAS:
            self.created.put(weight, caller)


def _is_plumbing(frame: FrameType) -> bool:
    return places.owner_of(frame.f_code.co_filename) is Owner.PLUMBING


def _initializes(frame: FrameType, layer: Layer) -> bool:
    code = frame.f_code
    return code.co_name == "__init__" and bool(code.co_argcount) and frame.f_locals.get(code.co_varnames[0]) is layer


class Assignments:
    """Remembers the user's line that last assigned each variable, outside any optimizer and forward pass.

    It keeps no variable alive.
    """

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._latest: dict[TensorKey, Spot] = {}
        # Those since `take` was last called, each with whether the variable is a single number.
        self._new: dict[TensorKey, tuple[Spot, bool]] = {}

    def note(self, handle: Handle) -> None:
        spot = self._origins.acting_spot()
        if spot is not None and tensors.variable_dtype(handle):
            if len(self._latest) >= _MOST_VARIABLES:
                self._latest.clear()
                self._new.clear()
            self._latest[tensors.key_of(handle)] = spot
            self._new[tensors.key_of(handle)] = spot, not tensors.variable_shape(handle)

    def line_of(self, handle: Handle) -> Optional[Location]:
        spot = self._latest.get(tensors.key_of(handle))
        return None if spot is None else places.locate(spot)

    def take(self) -> tuple[Assignment, ...]:
        """The assignments since this was last called."""
        new, self._new = self._new, {}
        return _by_line(new)

    def of(self, keys: Iterable[TensorKey]) -> tuple[Assignment, ...]:
        return _by_line({key: (self._latest[key], False) for key in keys if key in self._latest})


def _by_line(places_by_key: dict[TensorKey, tuple[Spot, bool]]) -> tuple[Assignment, ...]:
    by_line: defaultdict[tuple[Spot, bool], list[TensorKey]] = defaultdict(list)
    for key, place in places_by_key.items():
        by_line[place].append(key)
    latest = list(by_line.items())[-_MOST_LINES:]
    return tuple(Assignment(tuple(keys), places.locate(spot), is_scalar) for (spot, is_scalar), keys in latest)
