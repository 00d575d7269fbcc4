"""Records saves and restores, and the state beside the weights that a resumed run would need."""

import threading
import weakref
from collections.abc import Container, Iterable
from typing import Callable, Optional

import tensorflow as tf

from tftrace._capture.comparison import samples
from tftrace._capture.comparison.layers import variable_key
from tftrace._capture.comparison.origins import Origins
from tftrace._capture.sampling import Schedule
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._compat import internals, keras, tensors, training
from tftrace._compat.aliases import Layer, Optimizer, TensorKey, Variable
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._log import sketches
from tftrace._log.comparison import HeldVariable, Restored, Saved, TrainingState
from tftrace._state import places

_MOST_FILES = 256
_MOST_EPOCHS = 32
_SUMMARY_WIDTH = 7
_BYTES_PER_VARIABLE = 250
# A seed and a counter, or the state of a tf.random.Generator.
_STREAM_SHAPES = ([2], [3])


class _ThreadState(threading.local):
    """One way of saving calls another, and only the outermost counts."""

    is_in_a_file = False


class ResumeRecorder:
    """Samples that state at each *boundary*: a save, a restore, the end of an epoch, or the start of a training."""

    def __init__(self, timeline: Timeline, schedule: Schedule, origins: Origins, trained: Container[TensorKey]) -> None:
        self._timeline, self._schedule, self._origins, self._trained = timeline, schedule, origins, trained
        self._thread = _ThreadState()
        self._files = self._epochs = 0
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        # By the id of each optimizer, and None for the streams: the boundary at which it was last sampled.
        self._sampled: dict[object, int] = {}

    def on_save(self, wrapped: Callable[..., T], saver: object, args: Args, kwargs: Kwargs) -> T:
        saved = saver if saver is not None else next(iter((*args, *kwargs.values())), None)
        return self._around_file(wrapped, args, kwargs, self._note_save, saved)

    def on_restore(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        # A script restores the latest checkpoint, which is None on its first start.
        if next(iter((*args, *kwargs.values())), None) is None:
            return wrapped(*args, **kwargs)
        return self._around_file(wrapped, args, kwargs, self._note_restore)

    def _around_file(
        self, wrapped: Callable[..., T], args: Args, kwargs: Kwargs, note: Callable[..., None], *noted: object
    ) -> T:
        if self._thread.is_in_a_file or self._files >= _MOST_FILES or not internals.executing_eagerly():
            return wrapped(*args, **kwargs)
        self._thread.is_in_a_file = True
        try:
            result = wrapped(*args, **kwargs)
        finally:
            self._thread.is_in_a_file = False
        self._files += 1
        self._timeline.safely(note, *noted)
        self._timeline.safely(self._schedule.mark_boundary)
        return result

    def _note_save(self, saved: object) -> None:
        spot, is_checkpoint = self._origins.acting_spot(), isinstance(saved, tf.train.Checkpoint)
        left_out: list[tuple[Layer, Variable]] = []
        if is_checkpoint and self._timeline.first_time((Saved, spot)):
            left_out = list(training.left_out_of_checkpoint(saved))
        for model in keras.layers_among([saved]):
            unsaved = training.left_out_of_keras_file(model)
            left_out = [(layer, each) for layer, each in unsaved if variable_key(each) in self._trained]
        lines = [self._origins.created.get(each) or self._origins.created.get(layer) for layer, each in left_out]
        made_at = next(filter(None, lines), None)
        names = tuple(f"{layer.name}/{tensors.variable_name(each).rpartition('/')[2]}" for layer, each in left_out)
        self._timeline.emit(Saved(spot and places.locate(spot), is_checkpoint, names, made_at))

    def _note_restore(self) -> None:
        spot = self._origins.acting_spot()
        self._timeline.emit(Restored(spot and places.locate(spot)))

    def on_epoch_end(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        self._epochs += 1
        if self._epochs <= _MOST_EPOCHS:
            self._timeline.safely(self._schedule.mark_boundary)
        return wrapped(*args, **kwargs)

    def before_update(self, optimizer: Optimizer, number: int) -> None:
        """Samples an eager optimizer's state, if that is due. `number` is the optimizer's id in the log."""
        if number not in self._sampled:
            self._optimizers[optimizer] = number
        if internals.executing_eagerly() and self._is_due(number):
            self._emit(number, keras.optimizer_variables(optimizer))

    def before_graph(self, traced: Traced) -> None:
        if not self._schedule.is_at_a_boundary:
            return
        parts = {tensors.key_of(part.handle): part for part in traced.variables.parts}
        for optimizer, number in list(self._optimizers.items()):
            variables = keras.optimizer_variables(optimizer)
            if any(tensors.key_of(each.handle) in parts for each in variables[:1]) and self._is_due(number):
                self._emit(number, variables)
        streams = [part for part in parts.values() if part.dtype.is_integer and list(part.shape) in _STREAM_SHAPES]
        if streams and self._is_due(None):
            self._emit(None, streams)

    def _is_due(self, owner: object) -> bool:
        boundary = self._schedule.boundaries
        is_due = self._sampled.get(owner) != boundary
        self._sampled[owner] = boundary
        return is_due and self._schedule.has_room_for_boundaries

    def _emit(self, optimizer: Optional[int], variables: Iterable[Variable]) -> None:
        held = []
        for variable in variables:
            sample = samples.summary_of(variable)
            if sample is not None:
                summary = sketches.of_values(sample[0][None], _SUMMARY_WIDTH)[0]
                held.append(HeldVariable(tensors.key_of(variable.handle), not variable.shape.rank, summary))
        self._schedule.spend(_BYTES_PER_VARIABLE * len(held))
        self._timeline.emit(TrainingState(optimizer, tuple(held)))
