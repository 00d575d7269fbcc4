"""Holds a recording's events in memory, inside a budget."""

import operator
from collections import Counter, deque

import msgspec
import numpy as np

from tftrace._log.events import Dropped, Event, Gradient, Raised, Section, Seeded, Trace, Value, is_per_step
from tftrace._log.ledger import Ledger

# Measured with tracemalloc: a struct, its boxed numbers and its slot in a list.
_EVENT_BYTES = 240
_ACCESS_BYTES = 600
_LEAST_FOR_TRACES = 1 << 20


class EventBuffer:
    """Holds events in memory.

    Past the budget, it keeps the first and the latest steps and an even sample of those between.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._permanent: list[Event] = []
        self._per_step: list[Event] = []
        self._stride = 1
        self._latest_values: deque[Value] = deque()
        self._open_sections: list[Section] = []
        self._latest_sections: deque[tuple[Section, ...]] = deque()
        self._dropped: Counter[str] = Counter()
        self._reports: dict[str, Dropped] = {}

    def add(self, event: Event) -> None:
        if isinstance(event, Section):
            self._keep_section(event)
        elif not is_per_step(event):
            self._permanent.append(self._fitted(event) if isinstance(event, Trace) else event)
        else:
            self._per_step.append(event)
            steps = self._ledger.steps
            steps.used += _size(event)
            if isinstance(event, Value):
                self._keep_value(event)
            if steps.used > steps.limit:
                self._thin(event)

    def count_dropped(self, what: str, count: int, latest: Event) -> None:
        self._dropped[what] += count
        self._reports[what] = Dropped(
            what, self._dropped[what], "memory budget", order=latest.order, time=latest.time, step=latest.step
        )

    def events(self) -> list[Event]:
        sections = [*self._open_sections, *(event for pair in self._latest_sections for event in pair)]
        return sorted(
            [*self._permanent, *self._per_step, *sections, *self._reports.values()], key=operator.attrgetter("order")
        )

    def _fitted(self, trace: Trace) -> Trace:
        """What a trace read is most of its size, and no finding of one run needs that list."""
        account = self._ledger.traces
        size = _ACCESS_BYTES * len(trace.reads)
        if account.used + size <= max(account.limit, _LEAST_FOR_TRACES):
            account.add(size)
            return trace
        self.count_dropped("lists of what a trace read", 1, trace)
        return msgspec.structs.replace(trace, reads=())

    def _keep_section(self, event: Section) -> None:
        """The first and the latest sections stay, each with both of its ends."""
        if event.opens:
            self._open_sections.append(event)
            return
        places = [index for index, begun in enumerate(self._open_sections) if begun.name == event.name]
        pair = (*(self._open_sections.pop(index) for index in places[-1:]), event)
        account = self._ledger.sections
        account.add(_section_bytes(event))
        if not self._latest_sections and account.used <= account.limit // 2:
            self._permanent += pair
            return
        self._latest_sections.append(pair)
        while account.used > account.limit and len(self._latest_sections) > 1:
            account.give_back(_section_bytes(self._latest_sections.popleft()[-1]))
            self.count_dropped("sections", 1, event)

    def _keep_value(self, value: Value) -> None:
        """Counts a watched array. Half of the account is for the first arrays, and the rest for the latest."""
        size, account = _array_bytes(value), self._ledger.arrays
        if size > account.limit // 2:
            value.array = None
            self.count_dropped("watched arrays", 1, value)
            return
        account.add(size)
        if self._latest_values or account.used > account.limit // 2:
            self._latest_values.append(value)
        while account.used > account.limit:
            oldest = self._latest_values.popleft()
            account.give_back(_array_bytes(oldest))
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
        self._ledger.steps.used = sum(map(_size, self._per_step))
        self.count_dropped("per-step events", len(middle) - len(kept), latest)


def _size(event: Event) -> int:
    if isinstance(event, Gradient):
        return _EVENT_BYTES + 64 + len(event.packed_norms)
    return _EVENT_BYTES * (3 if isinstance(event, (Value, Raised, Seeded)) else 1)


def _section_bytes(section: Section) -> int:
    return 2 * _EVENT_BYTES + len(section.name)


def _array_bytes(value: Value) -> int:
    if value.array is None:
        return 0
    return _deep_bytes(value.array) + 128


def _deep_bytes(array: np.ndarray) -> int:
    items = array.flat if array.dtype == object else ()
    return array.nbytes + sum(_deep_bytes(item) if isinstance(item, np.ndarray) else len(item) for item in items)
