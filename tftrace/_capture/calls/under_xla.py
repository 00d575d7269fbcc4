"""Follows what is particular to calls that XLA compiles: tripwires that go off, and new shapes of arguments."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple, Optional

from tftrace._capture.calls.listening import Listener, RunningCall
from tftrace._capture.timeline import Stamp, Timeline
from tftrace._capture.traced import Traced
from tftrace._compat import functions, tensors
from tftrace._graphs.twin.layout import Opener
from tftrace._graphs.twin.tripwires import Tripwire
from tftrace._log.events import NewShapes, Shape, Tripped
from tftrace._witness.calls import detached

_MOST_SHAPES = 1000


class HeldCall(NamedTuple):
    """A call that has ended, and whose numbers are not read yet."""

    call: RunningCall
    number_in_recording: Optional[int]
    number_in_trace: int
    step: int


class TrippedCalls:
    """Collects, in `to_keep`, the calls in which a tripwire went off.

    A call's numbers may be read many calls later and on another thread, where no witness can be made.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._unread: deque[HeldCall] = deque()
        self.to_keep: deque[HeldCall] = deque()

    def listeners_for(self, traced: Traced) -> Iterator[Listener]:
        if traced.graph.has_tripwires:
            yield Listener(on_return=self._hold)

    def _hold(self, call: RunningCall) -> None:
        timeline = self._timeline
        call.arguments = detached(call.arguments)
        self._unread.append(HeldCall(call, timeline.thread.call, call.traced.usage.calls - 1, timeline.step))
        while len(self._unread) > timeline.calls_put_off + 1:
            self._unread.popleft()

    def forget_calls(self) -> None:
        self._unread.clear()

    def wants_tensors(self, _: Tripwire) -> bool:
        return False

    def receive(self, wire: Tripwire, numbers: Optional[list[float]], _: Opener, stamp: Optional[Stamp]) -> None:
        if not numbers or not numbers[0] > 0:
            return
        number = self._timeline.thread.call if stamp is None else stamp.call
        for held in list(self._unread):
            trace = held.call.traced.event.id
            if held.number_in_recording == number and self._timeline.first_time((Tripped, trace, wire)):
                self._timeline.emit(Tripped(trace, wire.op, wire.location), stamp)
                self.to_keep.append(held)


class ShapeRecorder:
    """Emits each new set of shapes among the arguments of a trace, since XLA compiles it again for each."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._seen: defaultdict[int, set[tuple[Shape, ...]]] = defaultdict(set)

    def listeners_for(self, traced: Traced) -> Iterator[Listener]:
        if traced.graph.compiles_for_each_shape:
            yield Listener(on_start=self._note_shapes)

    def _note_shapes(self, call: RunningCall) -> None:
        trace = call.traced.event.id
        shapes = tuple(map(tensors.static_shape, functions.without_captures(call.traced.concrete, call.inputs)))
        seen = self._seen[trace]
        if shapes not in seen and len(seen) < _MOST_SHAPES:
            seen.add(shapes)
            self._timeline.emit(NewShapes(trace, shapes))
