"""Records each optimizer update, once, however many `apply` methods it passes through."""

import itertools
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any, Callable, Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.probes import Probes
from tftrace._capture.timeline import Timeline
from tftrace._compat import keras, tensors
from tftrace._compat.patching import Hook
from tftrace._graphs import taps
from tftrace._graphs.gradients import source_names
from tftrace._graphs.layout import Opener
from tftrace._graphs.taps import Number
from tftrace._log.events import Location, OptimizerInfo, Update
from tftrace._state import places

_optimizer_ids = itertools.count()
_PLAIN = {bool, int, float, str, type(None), np.float32, np.float64}


@dataclass(frozen=True)
class UpdateSite:
    optimizer: OptimizerInfo
    has_iteration: bool
    has_rate: bool
    fixed_rate: Optional[float]
    # A weak reference to the optimizer's iteration variable.
    counter: Optional[Callable[[], Any]]


@dataclass
class _Known:
    id: int
    created_at: Optional[Location]
    latest: Optional[OptimizerInfo] = None
    # Cheaper to make than `latest`, and different whenever that would be.
    outline: Any = None


class _ThreadState(threading.local):
    updating = False
    computed_rate: Any = None


class UpdateRecorder:
    def __init__(self, timeline: Timeline, probes: Probes, eager_ops: EagerOps) -> None:
        self._timeline, self._probes, self._eager_ops = timeline, probes, eager_ops
        probes.handlers[UpdateSite], probes.update_type = self, UpdateSite
        # Run after each update, with the optimizer and its (gradient, variable) pairs.
        self.listeners: list[Callable[[Any, list[tuple[Any, Any]]], None]] = []
        self._known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        self._thread = _ThreadState()
        # Optimizers inside a loss scaler that is updating: a strategy may call them on other threads.
        self._wrapped: set[int] = set()

    def hook_for(self, method: str) -> Hook:
        def on_update(
            wrapped: Callable[..., Any], optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
        ) -> Any:
            thread, ops_thread = self._thread, self._eager_ops.thread
            if thread.updating or id(optimizer) in self._wrapped:
                return wrapped(*args, **kwargs)
            # Not contained: an error here comes from the user's own iterator.
            args, kwargs, pairs = keras.update_arguments(method, optimizer, args, kwargs)
            inner = {id(keras.inner_optimizer(optimizer))} - {id(optimizer)}
            paused, thread.updating, ops_thread.paused = ops_thread.paused, True, True
            self._wrapped |= inner
            try:
                result = wrapped(*args, **kwargs)
                self._timeline.safely(self._record, optimizer, pairs)
            finally:
                self._wrapped -= inner
                thread.updating, thread.computed_rate, ops_thread.paused = False, None, paused
            return result

        return on_update

    def on_learning_rate(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        rate = wrapped(*args, **kwargs)
        if self._thread.updating:
            self._thread.computed_rate = rate
        return rate

    def on_new_optimizer(self, wrapped: Callable[..., Any], optimizer: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        self._timeline.safely(self._note_new, optimizer)
        return wrapped(*args, **kwargs)

    def _note_new(self, optimizer: Any) -> None:
        self._known[optimizer] = _Known(next(_optimizer_ids), places.here())

    def _record(self, outer: Any, pairs: list[tuple[Any, Any]]) -> None:
        if not pairs or tensors.replica_index() or tensors.building_legacy_graph():
            return
        optimizer = keras.inner_optimizer(outer)
        known = self._known.get(optimizer) or self._known.setdefault(optimizer, _Known(next(_optimizer_ids), None))
        info = known.latest = self._describe(known, optimizer, optimizer is not outer, pairs)
        counter, rate = keras.iteration_variable(optimizer), keras.learning_rate(optimizer)
        iteration = None if counter is None else taps.current_value(counter)
        tapped_rate = taps.current_value(rate) if isinstance(rate, tf.Variable) else self._computed_rate()
        site = UpdateSite(
            info,
            iteration is not None,
            tapped_rate is not None,
            rate if isinstance(rate, float) else None,
            None if counter is None else weakref.ref(counter),
        )
        self._probes.take(
            site, [Number("sum", (value,)) for value in (iteration, tapped_rate) if value is not None], []
        )
        for listener in self.listeners:
            self._timeline.safely(listener, optimizer, pairs)

    def _describe(self, known: _Known, optimizer: Any, scaled: bool, pairs: list[tuple[Any, Any]]) -> OptimizerInfo:
        spot = places.user_spot(places.stack(sys._getframe()))
        names = source_names([variable for _, variable in pairs])
        missing = tuple(name for name, (gradient, _) in zip(names, pairs) if gradient is None)
        outline = spot, names, missing, [value for value in vars(optimizer).values() if type(value) in _PLAIN]
        if known.latest is not None and outline == known.outline:
            return known.latest
        known.outline, location = outline, places.locate(spot) if spot else None
        settings, name = keras.hyperparameters(optimizer), type(optimizer).__name__
        return OptimizerInfo(known.id, name, settings, tuple(names), missing, scaled, location, known.created_at)

    def _computed_rate(self) -> Optional[Any]:
        rate = self._thread.computed_rate
        return rate if tensors.is_local(rate) else None

    def wants_tensors(self, _: UpdateSite) -> bool:
        return False

    def receive(self, site: UpdateSite, numbers: Optional[list[float]], _: Opener) -> None:
        iteration = int(numbers[0]) if numbers and site.has_iteration else None
        self._timeline.emit(
            Update(site.optimizer, iteration, numbers[-1] if numbers and site.has_rate else site.fixed_rate)
        )
