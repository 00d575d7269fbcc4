"""One way to ask for values, whether the code is running eagerly or being traced."""

from typing import Any, Optional, Protocol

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

        self._schedule(deliver, waits=not wanted and any(map(tensors.is_eager, values)))

    def deliver(self, shape: Layout, outputs: list[Any], batches: list[tuple[BatchRead, Opener]]) -> None:
        """Hands a twin's extra outputs to the handlers, and adds what it read from iterators to `batches`."""
        vector, held = outputs[0], outputs[1:]
        waits = not tensors.on_host(vector) and not shape.width(BATCHES) and not self._wants_tensors(shape)
        held = [] if waits else held

        def deliver() -> None:
            for tap, numbers, opener in layout.firings(shape, tensors.host_view(vector).tolist(), held):
                if tap.channel == BATCHES:
                    batches.append((tap.receiver, opener))
                handler = self.handlers.get(type(tap.receiver))
                if handler:
                    handler.receive(tap.receiver, numbers, opener)

        self._schedule(deliver, waits)

    def _wants_tensors(self, shape: Layout) -> bool:
        return any(self.handlers[type(tap.receiver)].wants_tensors(tap.receiver) for tap in shape.taps() if tap.tensors)

    def _schedule(self, deliver: Any, waits: bool) -> None:
        if waits:
            self._timeline.later(deliver)
        else:
            self._timeline.flush()
            deliver()
