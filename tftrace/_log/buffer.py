"""Holds a recording's events in memory, inside a budget."""

import operator
from collections import Counter, deque

import numpy as np

from tftrace._log.events import Dropped, Event, Gradient, Raised, Seeded, Value, is_per_step

# Measured with tracemalloc: a struct, its boxed numbers and its slot in a list.
_EVENT_BYTES = 240


class EventBuffer:
    """Past the budget, keeps the first and the latest steps and an even sample of those between."""

    def __init__(self, event_bytes: int, value_bytes: int) -> None:
        self._event_budget = event_bytes
        self._value_budget = value_bytes
        self._lasting: list[Event] = []
        self._per_step: list[Event] = []
        self._event_bytes = 0
        self._stride = 1
        self._first_value_bytes = 0
        self._latest_values: deque[Value] = deque()
        self._latest_value_bytes = 0
        self._dropped: Counter[str] = Counter()
        self._reports: dict[str, Dropped] = {}

    def add(self, event: Event) -> None:
        if not is_per_step(event):
            self._lasting.append(event)
            return
        self._per_step.append(event)
        self._event_bytes += _size(event)
        if isinstance(event, Value):
            self._keep_value(event)
        if self._event_bytes > self._event_budget:
            self._thin(event)

    def count_dropped(self, what: str, count: int, latest: Event) -> None:
        self._dropped[what] += count
        self._reports[what] = Dropped(
            what, self._dropped[what], "memory budget", order=latest.order, time=latest.time, step=latest.step
        )

    def events(self) -> list[Event]:
        return sorted([*self._lasting, *self._per_step, *self._reports.values()], key=operator.attrgetter("order"))

    def _keep_value(self, value: Value) -> None:
        size = _array_bytes(value)
        half = self._value_budget // 2
        if size > half:
            value.array = None
            self.count_dropped("watched arrays", 1, value)
        elif not self._latest_values and self._first_value_bytes + size <= half:
            self._first_value_bytes += size
        else:
            self._latest_values.append(value)
            self._latest_value_bytes += size
            while self._latest_value_bytes > half:
                oldest = self._latest_values.popleft()
                self._latest_value_bytes -= _array_bytes(oldest)
                oldest.array = None
                self.count_dropped("watched arrays", 1, value)

    def _thin(self, latest: Event) -> None:
        events = self._per_step
        edge = len(events) // 5
        head, middle, tail = events[:edge], events[edge : len(events) - edge], events[len(events) - edge :]
        # Whole steps stay together, also where they straddle an edge.
        edges = {middle[0].step, middle[-1].step}
        wanted = len(middle) * 2 // 3
        kept = [event for event in middle if event.step % self._stride == 0 or event.step in edges]
        while len(kept) > wanted and self._stride <= latest.step:
            self._stride *= 2
            kept = [event for event in kept if event.step % self._stride == 0 or event.step in edges]
        if len(kept) > wanted:
            # A run without updates has all its events in one step.
            kept = kept[::2]
        self._per_step = head + kept + tail
        self._event_bytes = sum(map(_size, self._per_step))
        self.count_dropped("per-step events", len(middle) - len(kept), latest)


def _size(event: Event) -> int:
    if isinstance(event, Gradient):
        return _EVENT_BYTES + 64 + len(event.packed_norms)
    return _EVENT_BYTES * (3 if isinstance(event, (Value, Raised, Seeded)) else 1)


def _array_bytes(value: Value) -> int:
    if value.array is None:
        return 0
    return _deep_bytes(value.array) + 128


def _deep_bytes(array: np.ndarray) -> int:
    items = array.flat if array.dtype == object else ()
    return array.nbytes + sum(_deep_bytes(item) if isinstance(item, np.ndarray) else len(item) for item in items)
