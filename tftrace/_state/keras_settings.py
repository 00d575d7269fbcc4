"""Finds the settings that Keras's own methods read, from the names in their code.

Keras's source is not parsed as the user's is, since that would make a short `fit` take minutes.
"""

from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Callable, NamedTuple, Optional

import numpy as np

from tftrace._state import frameworks, places
from tftrace._state.guards import Route
from tftrace._state.places import Spot
from tftrace._state.resolver import Reached
from tftrace._state.saved import SavedValue
from tftrace._state.scopes import Scopes
from tftrace._state.settings import names_in
from tftrace._state.slots import MISSING, Slot, attributes_of, entries, is_a, is_scalar


class KeptTensor(NamedTuple):
    """An attribute of a Keras object in which a trace left a tensor."""

    text: str
    route: Route
    before: SavedValue
    # The user's line that called the object.
    spot: Optional[Spot]
    # The object's method that empties the attribute, if it has one.
    reset: Optional[str]


class _FirstSeen(NamedTuple):
    """An object as it was when the first of its methods began."""

    owner: object
    attributes: dict[str, object]
    spot: Optional[Spot]


class KerasObjects:
    """The layers, losses and optimizers whose methods ran during one trace."""

    def __init__(self, with_private: bool) -> None:
        """`with_private` counts private attributes as settings, for a function that is Keras's own from end to end."""
        self._with_private = with_private
        self._first_seen: dict[int, _FirstSeen] = {}
        # Objects as they were before the trace built them, which a failed trace leaves half done.
        self.unbuilt: dict[int, tuple[Route, SavedValue]] = {}
        self._attributes: dict[int, dict[str, object]] = {}
        # By the ids of a method's code and its object. Holding the code keeps its id from being given to another.
        self._methods_seen: dict[tuple[int, int], CodeType] = {}

    def settings_read(self, frame: FrameType, owner: object, scopes: Scopes) -> Iterator[Reached]:
        """The settings that a starting method reads. There are none if it has run on this object before."""
        method = frame.f_code
        if (id(method), id(owner)) in self._methods_seen or scopes.was_created(owner):
            return
        attributes = attributes_of(owner)
        if not attributes:
            return
        self._methods_seen[id(method), id(owner)] = method
        scopes.mark_lasting(owner)
        self._attributes[id(owner)] = attributes
        if id(owner) not in self._first_seen and callable(owner):
            spot = places.user_spot(places.stack(frame))
            self._first_seen[id(owner)] = _FirstSeen(owner, dict(attributes), spot)
        if frameworks.is_unbuilt(attributes) and id(owner) not in self.unbuilt:
            self.unbuilt[id(owner)] = _whole(attributes), SavedValue(attributes)
        for name in (frameworks.KERAS_TRAINABLE, *names_in(method)):
            value = attributes.get(name, MISSING)
            if value is MISSING:
                continue
            if callable(value):
                scopes.mark_lasting(value)
            if _is_setting(name, value, self._with_private):
                shown, slot = frameworks.KERAS_PRIVATE_SETTINGS.get(name, name), Slot(attributes, name)
                yield Reached(f"{frameworks.keras_name(owner, attributes)}.{shown}", shown, Route(slot), slot, value)

    def kept_tensors(self, is_graph_tensor: Callable[[object], bool]) -> Iterator[KeptTensor]:
        """The graph tensors that were left on Keras objects, such as the dropout mask of a recurrent cell."""
        for key, (owner, before, spot) in self._first_seen.items():
            attributes = self._attributes[key]
            for name, value in attributes.items():
                if value is before.get(name, MISSING):
                    continue
                if any(map(is_graph_tensor, entries(value) if is_a(value, (list, tuple)) else [value])):
                    text, reset = f"{frameworks.keras_name(owner, attributes)}.{name}", f"reset_{name.lstrip('_')}"
                    route, saved = Route(Slot(attributes, name)), SavedValue(before.get(name, MISSING))
                    yield KeptTensor(text, route, saved, spot, reset if hasattr(type(owner), reset) else None)

    def context_caches(self) -> list[Route]:
        held = [value for key in self._first_seen for value in self._attributes[key].values()]
        caches = [value for value in held if type(value).__name__ == frameworks.CONTEXT_CACHE]
        return [Route(Slot(vars(cache), frameworks.CONTEXT_CACHE_VALUES)) for cache in caches]

    def compiled_models(self) -> list[tuple[Route, SavedValue]]:
        """Saves the attributes of each compiled model.

        A later `compile` replaces a model's optimizer, loss and metrics, and a replay needs those of its trace.
        """
        models = [attributes for attributes in self._attributes.values() if attributes.get("optimizer") is not None]
        return [(_whole(attributes), SavedValue(attributes, depth=1)) for attributes in models]


def _whole(attributes: dict[str, object]) -> Route:
    return Route(Slot((attributes,), 0))


def _is_setting(name: str, value: object, with_private: bool) -> bool:
    is_private = name.startswith("_") and name not in frameworks.KERAS_PRIVATE_SETTINGS
    if (is_private and not with_private) or name in frameworks.KERAS_BOOKKEEPING:
        return False
    if name == "optimizer" or is_scalar(value) or type(value) is FunctionType:
        return True
    if type(value) is np.ndarray:
        return not value.ndim
    return type(value) is tuple and all(map(is_scalar, value))
