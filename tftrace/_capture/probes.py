"""One way to ask for values, whether the code is running eagerly or being traced."""

import functools
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Optional, Protocol

import tensorflow as tf

from tftrace._capture.timeline import Timeline
from tftrace._compat import internals, tensors
from tftrace._graphs import layout, taps
from tftrace._graphs.draft import BatchRead
from tftrace._graphs.layout import Layout, Opener
from tftrace._graphs.taps import BATCHES, Number


class Handler(Protocol):
    def wants_tensors(self, receiver: Any) -> bool: ...

    def receive(self, receiver: Any, numbers: Optional[list[float]], opener: Opener) -> None:
        """`numbers` is None, and `opener()` None or empty, where no values came out."""


class Probes:
    """A receiver is plain data that says what a tap is for; its type picks the handler."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.handlers: dict[type, Handler] = {}
        # The type of receiver whose handler emits an update, and so ends a step.
        self.update_type: Optional[type] = None

    def take(self, receiver: Any, numbers: list[Number], kept: list[Any]) -> None:
        if not tf.executing_eagerly():
            taps.place_tap(internals.default_graph(), receiver, numbers, kept)
            return
        handler = self.handlers[type(receiver)]
        wanted = bool(kept) and handler.wants_tensors(receiver)
        with internals.stop_recording():
            values = list(map(taps.eager_number, numbers))
            held = list(map(taps.eager_tensor, kept)) if wanted else None

        def deliver() -> None:
            handler.receive(receiver, list(map(float, values)), lambda: held)

        if not wanted and any(map(tensors.is_eager, values)):
            self._timeline.later(type(receiver) is self.update_type, deliver)
        else:
            self._timeline.flush()
            deliver()

    def deliver(self, shape: Layout, outputs: list[Any], batches: list[tuple[BatchRead, Opener]]) -> None:
        """Hands a twin's extra outputs to the handlers, and adds what it read from iterators to `batches`."""
        for tap, numbers, opener in layout.firings(shape, tensors.host_view(outputs[0]).tolist(), outputs[1:]):
            if tap.channel == BATCHES:
                batches.append((tap.receiver, opener))
            handler = self.handlers.get(type(tap.receiver))
            if handler:
                handler.receive(tap.receiver, numbers, opener)

    def deliver_numbers(self, plan: "Plan", outputs: list[Any], batches: list[tuple[BatchRead, Opener]]) -> None:
        """Like `deliver`, for a call whose tensors no handler wanted."""
        numbers = tensors.host_view(outputs[0]).tolist()
        for receive, receiver, span in plan.readers:
            receive(receiver, numbers[span], layout.nothing)
        for receiver, index in plan.batches:
            batches.append((receiver, functools.partial(layout.open_firing, plan.layout, numbers, outputs[1:], index)))

    def plan(self, shape: Layout) -> Optional["Plan"]:
        """None where the number of updates in a call is not known before its numbers are read."""
        placed = list(shape.taps())
        updates = sum(type(tap.receiver) is self.update_type for tap in placed)
        if not updates or not shape.is_straight():
            return None
        askers = {type(tap.receiver): tap.receiver for tap in placed if tap.tensors}
        questions = [functools.partial(self.handlers[kind].wants_tensors, asker) for kind, asker in askers.items()]
        readers, start = [], 0
        for tap in placed:
            span, start = slice(start, start + len(tap.numbers)), start + len(tap.numbers)
            if type(tap.receiver) in self.handlers:
                readers.append((self.handlers[type(tap.receiver)].receive, tap.receiver, span))
        batches = [(tap.receiver, index) for index, tap in enumerate(placed) if tap.channel == BATCHES]
        return Plan(shape, updates, questions, 1 + shape.width(BATCHES), readers, batches)


class Plan(NamedTuple):
    """What it takes to read a twin's outputs later."""

    layout: Layout
    updates: int
    # Each says whether a handler wants this step's tensors, which cannot wait.
    questions: Sequence[Callable[[], bool]]
    # How many outputs to hold: the numbers and the batches.
    held: int
    # For each tap: its handler's `receive`, its receiver, and its share of the numbers.
    readers: Sequence[tuple[Callable[..., None], Any, slice]]
    # The taps on iterators, each with its place among the firings.
    batches: Sequence[tuple[BatchRead, int]]
