"""Remembers the user's line that made a layer, variable or dataset, froze a layer, or compiled a model."""

import sys
import weakref
from typing import Any, Callable, Optional

from tftrace._capture.timeline import Timeline
from tftrace._log.events import Location
from tftrace._state import places
from tftrace._state.places import Owner, Spot


class Lines:
    """By identity, as variables and some layers cannot be hashed. Keeps no object alive."""

    def __init__(self) -> None:
        self._spots: dict[int, tuple[Any, Spot]] = {}

    def put(self, thing: Any, spot: Optional[Spot]) -> None:
        spots, key = self._spots, id(thing)
        if spot is not None:
            spots[key] = weakref.ref(thing, lambda _: spots.pop(key, None)), spot

    def forget(self, thing: Any) -> None:
        self._spots.pop(id(thing), None)

    def get(self, thing: Any) -> Optional[Location]:
        found = self._spots.get(id(thing))
        return places.locate(found[1]) if found else None


class Origins:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.created, self.frozen, self.compiled = Lines(), Lines(), Lines()

    def on_new(self, wrapped: Callable[..., Any], thing: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        self._timeline.safely(self._note, self.created, thing)
        return wrapped(*args, **kwargs)

    def on_new_layer(self, wrapped: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if kwargs.get("trainable") is False:
            self._timeline.safely(self._note, self.frozen, layer)
        return self.on_new(wrapped, layer, args, kwargs)

    def on_add_weight(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        weight = wrapped(*args, **kwargs)
        self._timeline.safely(self._note_weight, weight)
        return weight

    def on_compile(self, wrapped: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        self._timeline.safely(self._note, self.compiled, model)
        return wrapped(*args, **kwargs)

    def note_trainable(self, layer: Any) -> None:
        self._note(self.frozen, layer)

    @staticmethod
    def _note(lines: Lines, thing: Any) -> None:
        lines.put(thing, places.user_spot(places.stack(sys._getframe())))

    def _note_weight(self, weight: Any) -> None:
        """A built-in layer's weight is better shown at the line that made the layer."""
        self.created.forget(weight)
        spots = places.stack(sys._getframe())
        caller = next((spot for spot in spots if places.owner_of(spot[0]) is not Owner.PLUMBING), None)
        if caller is not None and places.owner_of(caller[0]) is not Owner.KERAS:
            self.created.put(weight, caller)
