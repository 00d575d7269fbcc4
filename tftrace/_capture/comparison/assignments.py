"""Remembers the user's line that last assigned each variable, outside any optimizer and forward pass."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Optional

from tftrace._capture.comparison.origins import Origins
from tftrace._compat import tensors
from tftrace._compat.aliases import Handle, TensorKey
from tftrace._log.comparison import Assignment
from tftrace._log.events import Location
from tftrace._state import places
from tftrace._state.places import Spot

_MOST_VARIABLES = 8192
_MOST_LINES = 8


class Assignments:
    """Lives as long as its recording, and keeps no variable alive."""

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
        """Those since the last call."""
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
