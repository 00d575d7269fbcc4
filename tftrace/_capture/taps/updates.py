"""Records each optimizer update, once however many `apply` methods it passes through, and what a loss scaler did."""

import itertools
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Callable, NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.taps import handlers
from tftrace._capture.timeline import Stamp, Timeline
from tftrace._compat import keras, tensors
from tftrace._compat.aliases import Optimizer, Tensor, Variable
from tftrace._compat.keras import GradientPairs
from tftrace._compat.patching import Args, Hook, Kwargs, T
from tftrace._graphs.gradients import source_names
from tftrace._graphs.twin import taps
from tftrace._graphs.twin.layout import Opener
from tftrace._graphs.twin.taps import Number, Reduction
from tftrace._log.events import Location, OptimizerInfo, Update
from tftrace._state import frames, places

_MOST_LINES = 8
_Lines = weakref.WeakKeyDictionary[Optimizer, list[Optional[Location]]]
_optimizer_ids = itertools.count()
_PLAIN = {bool, int, float, str, type(None), np.float32, np.float64}
# A schedule is worked out again for all of the first updates, and then eight times for each doubling.
_DENSE_UPDATES = 128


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
        """What a scaler has done since its last update. Call it from that scaler's update."""
        unscaled = self._unscaled.pop(scaler, [])
        if keras.unscales_in_update(scaler):
            unscaled.append(places.here())
        return Scaling(keras.loss_scale(scaler), tuple(self._scaled.pop(scaler, ())), tuple(unscaled))


@dataclass(frozen=True)
class UpdateSite:
    """The receiver of a tap on an update. Its numbers are the iteration and the learning rate, where it has them."""

    optimizer: OptimizerInfo
    has_iteration: bool
    has_rate: bool
    fixed_rate: Optional[float]
    # A weak reference to the optimizer's iteration variable.
    counter: Optional[Callable[[], Optional[Variable]]]
    # A loss scaler computes the rate inside a branch. A tap there would make every call wait for the device.
    schedule: Optional[Callable[[int], Tensor]] = None


@dataclass
class _KnownOptimizer:
    """An optimizer's identity in the log, and its latest description."""

    id: int
    created_at: Optional[Location]
    latest: Optional[OptimizerInfo] = None
    # Cheaper to make than `latest`, and different whenever that would be.
    outline: object = None


class _ThreadState(threading.local):
    """The update that is under way on this thread."""

    updating = False
    # What a schedule gave for this update.
    computed_rate: object = None


class UpdateRecorder:
    """Emits an `Update` for each outermost call that applies gradients, which ends a step."""

    def __init__(
        self,
        timeline: Timeline,
        eager_ops: EagerOps,
        before_update: Callable[[Optimizer, int], None],
        on_eager_update: Callable[[], None],
    ) -> None:
        self._before_update = before_update
        self._timeline, self._eager_ops, self._on_eager_update = timeline, eager_ops, on_eager_update
        self._known: weakref.WeakKeyDictionary[Optimizer, _KnownOptimizer] = weakref.WeakKeyDictionary()
        self._thread = _ThreadState()
        self.scalings = Scalings(timeline)
        # Optimizers inside a loss scaler that is updating: a strategy may call them on other threads.
        self._wrapped: set[int] = set()

    def hook_for(self, method: str) -> Hook:
        def on_update(wrapped: Callable[..., T], optimizer: Optimizer, args: Args, kwargs: Kwargs) -> T:
            thread, ops_thread = self._thread, self._eager_ops.thread
            if thread.updating or id(optimizer) in self._wrapped:
                return wrapped(*args, **kwargs)
            # Not contained: an error here comes from the user's own iterator.
            args, kwargs, pairs = keras.update_arguments(method, optimizer, args, kwargs)
            inner = {id(keras.inner_optimizer(optimizer))} - {id(optimizer)}
            was_paused = ops_thread.paused
            thread.updating = ops_thread.paused = True
            self._wrapped |= inner
            try:
                self._timeline.safely(self._begin, keras.inner_optimizer(optimizer))
                result = wrapped(*args, **kwargs)
                frames.unprofiled(self._timeline.safely, self._record, optimizer, pairs)
            finally:
                self._wrapped -= inner
                thread.updating, thread.computed_rate = False, None
                ops_thread.paused = was_paused
            return result

        return on_update

    def on_learning_rate(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        rate = wrapped(*args, **kwargs)
        if self._thread.updating:
            self._thread.computed_rate = rate
        return rate

    def on_new_optimizer(self, wrapped: Callable[..., T], optimizer: Optimizer, args: Args, kwargs: Kwargs) -> T:
        self._timeline.safely(self._note_new, optimizer)
        return wrapped(*args, **kwargs)

    def _note_new(self, optimizer: Optimizer) -> None:
        self._known[optimizer] = _KnownOptimizer(next(_optimizer_ids), places.here())

    def _begin(self, optimizer: Optimizer) -> None:
        if optimizer not in self._known:
            self._known[optimizer] = _KnownOptimizer(next(_optimizer_ids), None)
        self._before_update(optimizer, self._known[optimizer].id)

    def _record(self, outer: Optimizer, pairs: GradientPairs) -> None:
        if not pairs or tensors.replica_index() or tensors.building_legacy_graph():
            return
        optimizer = keras.inner_optimizer(outer)
        known = self._known[optimizer]
        scaling = None if optimizer is outer else self.scalings.take(outer)
        info = known.latest = self._describe(known, optimizer, scaling, pairs)
        counter, rate = keras.iteration_variable(optimizer), keras.learning_rate(optimizer)
        iteration = None if counter is None else taps.current_value(counter)
        tapped_rate = taps.current_value(rate) if isinstance(rate, tf.Variable) else self._computed_rate()
        if keras.sub_optimizers(optimizer):
            rate = tapped_rate = None
        is_in_scaler = optimizer is not outer
        site = UpdateSite(
            optimizer=info,
            has_iteration=iteration is not None,
            has_rate=tapped_rate is not None,
            fixed_rate=rate if isinstance(rate, float) else None,
            counter=None if counter is None else weakref.ref(counter),
            schedule=keras.pure_schedule(optimizer) if is_in_scaler and tapped_rate is None else None,
        )
        numbers = [Number(Reduction.SUM, (value,)) for value in (iteration, tapped_rate) if value is not None]
        handlers.take(self._timeline, self, site, numbers, [], ends_step=True)
        if tf.executing_eagerly():
            self._on_eager_update()

    def _describe(
        self, known: _KnownOptimizer, optimizer: Optimizer, scaling: Optional[Scaling], pairs: GradientPairs
    ) -> OptimizerInfo:
        spot = places.user_spot(places.stack(sys._getframe()))
        names = source_names([variable for _, variable in pairs])
        missing = tuple(name for name, (gradient, _) in zip(names, pairs) if gradient is None)
        plain = [value for value in vars(optimizer).values() if type(value) in _PLAIN]
        outline = spot, names, missing, scaling, plain
        if known.latest is not None and outline == known.outline:
            return known.latest
        known.outline = outline
        location = places.locate(spot) if spot else None
        rate = keras.learning_rate(optimizer)
        rate_key = tensors.key_of(tensors.components(rate)[0].handle) if isinstance(rate, tf.Variable) else None
        scale, scaled_at, unscaled_at = scaling or Scaling()
        return OptimizerInfo(
            known.id,
            type(optimizer).__name__,
            keras.hyperparameters(optimizer),
            tuple(names),
            missing,
            scaling is not None,
            location,
            known.created_at,
            scale,
            scaled_at,
            unscaled_at,
            rate_key,
        )

    def _computed_rate(self) -> Optional[Tensor]:
        rate = self._thread.computed_rate
        return rate if tensors.is_local(rate) else None

    def wants_tensors(self, _: UpdateSite) -> bool:
        return False

    def receive(self, site: UpdateSite, numbers: Optional[list[float]], _: Opener, stamp: Optional[Stamp]) -> None:
        iteration = int(numbers[0]) if numbers and site.has_iteration else None
        rate = numbers[-1] if numbers and site.has_rate else site.fixed_rate
        if site.schedule is not None and iteration and _is_sampled(iteration):
            rate = self._timeline.safely(self._scheduled_rate, site.schedule, iteration - 1)
        self._timeline.emit(Update(site.optimizer, iteration, rate), stamp)

    def _scheduled_rate(self, schedule: Callable[[int], Tensor], iteration: int) -> float:
        """Computes a schedule's rate.

        Updates that were put off may be read while the user's code is being traced, or is under a tape.
        """
        ops_thread = self._eager_ops.thread
        was_paused, ops_thread.paused = ops_thread.paused, True
        try:
            with tf.init_scope(), tf.device("CPU:0"):
                return float(schedule(iteration))
        finally:
            ops_thread.paused = was_paused


def _is_sampled(iteration: int) -> bool:
    return iteration <= _DENSE_UPDATES or not iteration % (1 << iteration.bit_length() - 4)
