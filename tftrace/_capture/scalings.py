"""Notes the lines at which a loss scaler is asked to scale a loss, or to unscale gradients."""

import weakref
from typing import Callable, NamedTuple, Optional

from tftrace._capture.timeline import Timeline
from tftrace._compat import keras, tensors
from tftrace._compat.aliases import Optimizer
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._log.events import Location
from tftrace._state import places

_MOST_LINES = 8
_Lines = weakref.WeakKeyDictionary[Optimizer, list[Optional[Location]]]


class Scaling(NamedTuple):
    """What a loss scaler did for one update; see `OptimizerInfo`."""

    scale: Optional[float] = None
    scaled_at: tuple[Optional[Location], ...] = ()
    unscaled_at: tuple[Optional[Location], ...] = ()


class Scalings:
    """The hooks on a scaler's methods, and each scaler's calls since its last update."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._scaled: _Lines = weakref.WeakKeyDictionary()
        self._unscaled: _Lines = weakref.WeakKeyDictionary()

    def on_scale(self, wrapped: Callable[..., T], scaler: Optimizer, args: Args, kwargs: Kwargs) -> T:
        self._timeline.safely(self._note, self._scaled, scaler)
        return wrapped(*args, **kwargs)

    def on_unscale(self, wrapped: Callable[..., T], scaler: Optimizer, args: Args, kwargs: Kwargs) -> T:
        self._timeline.safely(self._note, self._unscaled, scaler)
        return wrapped(*args, **kwargs)

    @staticmethod
    def _note(lines: _Lines, scaler: Optimizer) -> None:
        noted = lines.setdefault(scaler, [])
        if len(noted) < _MOST_LINES and not tensors.replica_index():
            noted.append(places.here())

    def take(self, scaler: Optimizer) -> Scaling:
        """Call it from the scaler's update."""
        unscaled = self._unscaled.pop(scaler, [])
        if keras.unscales_in_update(scaler):
            unscaled.append(places.here())
        return Scaling(keras.loss_scale(scaler), tuple(self._scaled.pop(scaler, ())), tuple(unscaled))
