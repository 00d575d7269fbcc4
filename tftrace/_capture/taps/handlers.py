"""One way to ask for values, whether the code is running eagerly or being traced.

A *receiver* is plain data that says what the values are for. It stays with a traced graph, and so may outlive the
recording. A *handler* is the part of a recording that turns one type of receiver and its values into events.
"""

from collections.abc import Sequence
from typing import Optional, Protocol, TypeVar

import tensorflow as tf

from tftrace._capture.timeline import Stamp, Timeline
from tftrace._compat import internals, tensors
from tftrace._graphs.twin import taps
from tftrace._graphs.twin.layout import Opener
from tftrace._graphs.twin.taps import Number, Tappable

Receiver = TypeVar("Receiver", contravariant=True)


class Handler(Protocol[Receiver]):
    """Turns the values of one kind of tap into events."""

    def wants_tensors(self, receiver: Receiver, /) -> bool: ...

    def receive(
        self, receiver: Receiver, numbers: Optional[list[float]], opener: Opener, stamp: Optional[Stamp], /
    ) -> None:
        """Turns one tap's values into events.

        `numbers` is None, and `opener()` None or empty, where no values came out. A stamp means that the values are
        from earlier. Their events take it, and only samples have tensors then.
        """


def take(
    timeline: Timeline,
    handler: Handler[Receiver],
    receiver: Receiver,
    numbers: Sequence[Number],
    kept: Sequence[Tappable],
    channel: int = taps.SAMPLES,
    ends_step: bool = False,
) -> None:
    """Asks for values.

    In a graph it places a tap; eagerly it gives the handler the values, now or, if a device still has them, later.
    """
    if not tf.executing_eagerly():
        taps.place_tap(internals.default_graph(), receiver, numbers, kept, channel)
        return
    wanted = bool(kept) and handler.wants_tensors(receiver)
    with internals.stop_recording():
        values = list(map(taps.eager_number, numbers))
        held = list(map(taps.eager_tensor, kept)) if wanted else None

    def deliver(stamp: Optional[Stamp]) -> None:
        handler.receive(receiver, list(map(float, values)), lambda: held, stamp)

    if not wanted and any(map(tensors.is_eager, values)):
        timeline.later(int(ends_step), 0, deliver)
    else:
        timeline.flush()
        deliver(None)
