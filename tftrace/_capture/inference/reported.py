"""Records the losses and metrics that a program was given: by `fit`, by `evaluate`, and by a metric's `result`."""

import sys
from collections import Counter
from typing import Callable, NamedTuple, Optional

import numpy as np
from msgspec.structs import replace

from tftrace._capture.comparison.origins import Assignments, Origins
from tftrace._capture.inference.inferences import Entries, Inferences
from tftrace._capture.sampling import Schedule
from tftrace._capture.timeline import Stamp, Timeline
from tftrace._compat import internals, keras, tensors
from tftrace._compat.aliases import Layer, Tensor
from tftrace._compat.keras import Metric
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._log.events import Location
from tftrace._log.inference import Reading, Reported
from tftrace._state import places
from tftrace._state.places import Owner, Spot

_MOST_REPORTS = 1024
_MOST_OF_ONE_METRIC = 256
_MOST_METRICS = 64
_READING_BYTES = 800


class _Unread(NamedTuple):
    """The latest result of a metric. It stays a tensor, since reading it would wait for the device."""

    metric: Metric
    result: Tensor
    weight: Optional[Tensor]
    spot: Spot
    progress: tuple[int, int]
    order: int
    fed_at: Optional[Location]


class ReportedNumbers:
    """Emits the reported losses and metrics.

    Of the results that a metric gives between two training steps, only the last counts.
    """

    def __init__(
        self,
        timeline: Timeline,
        schedule: Schedule,
        inferences: Inferences,
        entries: Entries,
        origins: Origins,
        assignments: Assignments,
    ) -> None:
        self._timeline, self._schedule, self._inferences = timeline, schedule, inferences
        self._entries, self._origins, self._assignments = entries, origins, assignments
        self._unread: dict[int, _Unread] = {}
        self._counts: Counter[Optional[int]] = Counter()

    def on_epoch_end(self, wrapped: Callable[..., T], callbacks: object, args: Args, kwargs: Kwargs) -> T:
        self._timeline.safely(self._note_logs, callbacks, kwargs.get("logs", args[-1] if args else None), None)
        return wrapped(*args, **kwargs)

    def on_test_end(self, wrapped: Callable[..., T], callbacks: object, args: Args, kwargs: Kwargs) -> T:
        entry = self._entries.current
        logs = kwargs.get("logs", args[-1] if args else None)
        self._timeline.safely(self._note_logs, callbacks, logs, entry.inference if entry else -1)
        return wrapped(*args, **kwargs)

    def _note_logs(self, callbacks: object, logs: object, inference: Optional[int]) -> None:
        model: Optional[Layer] = getattr(callbacks, "model", None)
        if not isinstance(logs, dict) or model is None or self._counts[None] >= _MOST_REPORTS:
            return
        self._counts[None] += 1
        known = keras.metrics_of(model)
        # An epoch's logs also have the numbers of its validation and of callbacks, under names that no metric has.
        numbers = {name: _number(value) for name, value in logs.items() if name in known or name == "loss"}
        readings = [self._reading(name, value, known.get(name)) for name, value in numbers.items() if value is not None]
        compiled_at = self._origins.compiled.get(model)
        self._emit(Reported(tuple(readings[:_MOST_METRICS]), places.here(), compiled_at, inference), None)

    def _reading(self, name: str, value: float, metric: Optional[Metric], weight: Optional[float] = None) -> Reading:
        if metric is None:
            return Reading(name, value)
        settings, created_at = keras.metric_settings(metric), self._origins.created.get(metric)
        return Reading(name, value, type(metric).__name__, settings, weight, created_at)

    def on_result(self, wrapped: Callable[..., T], metric: Metric, args: Args, kwargs: Kwargs) -> T:
        result = wrapped(*args, **kwargs)
        self._timeline.safely(self.note_result, metric, result, 0)
        return result

    def note_result(self, metric: Metric, result: object, keras_frames: int) -> None:
        """Notes a metric's result if the program itself asked for it, through this many frames of Keras."""
        if not tensors.is_eager(result) or not internals.executing_eagerly():
            return
        spots = (spot for spot in places.stack(sys._getframe()) if places.owner_of(spot[0]) is not Owner.PLUMBING)
        caller = next((spot for index, spot in enumerate(spots) if index == keras_frames), None)
        if caller is None or places.owner_of(caller[0]) is Owner.KERAS:
            return
        number, progress = self._entries.number_of(metric), (self._timeline.step, self._schedule.gradients)
        if number in self._unread and self._unread[number].progress != progress:
            self._emit_unread(number)
        if self._counts[number] < _MOST_OF_ONE_METRIC and (number in self._unread or len(self._unread) < _MOST_METRICS):
            counter = keras.metric_weight(metric)
            weight = None if counter is None else tensors.read(counter.handle, counter.dtype)
            fed_at = None if counter is None else self._assignments.line_of(counter.handle)
            self._unread[number] = _Unread(metric, result, weight, caller, progress, self._timeline.order, fed_at)

    def _emit_unread(self, number: int) -> None:
        unread = self._unread.pop(number)
        self._counts[number] += 1
        value = _number(unread.result)
        if value is not None:
            reading = self._reading(unread.metric.name, value, unread.metric, _number(unread.weight))
            event = Reported(
                (replace(reading, fed_at=unread.fed_at),),
                places.locate(unread.spot),
                metric=number,
                read_at=unread.order,
            )
            self._emit(event, Stamp.now(unread.progress[0]))

    def flush(self) -> None:
        for number in list(self._unread):
            self._emit_unread(number)

    def _emit(self, event: Reported, stamp: Optional[Stamp]) -> None:
        if event.readings and self._inferences.has_room:
            self._inferences.spend(_READING_BYTES * len(event.readings))
            self._timeline.emit(event, stamp)


def _number(value: object) -> Optional[float]:
    if tensors.is_eager(value):
        value = tensors.host_view(value)
    is_number = isinstance(value, (int, float, np.number, np.ndarray)) and np.size(value) == 1
    return float(np.asarray(value).item()) if is_number and np.asarray(value).dtype.kind in "iuf" else None
