"""Notes the calls in which a tripwire of `_graphs/twin/tripwires.py` went off, so that they can be kept."""

from collections import deque
from typing import Callable, Optional

from tftrace._capture.timeline import Stamp, Timeline
from tftrace._graphs.twin.layout import Opener
from tftrace._graphs.twin.tripwires import Tripwire
from tftrace._log.events import Tripped

# Keeps a finished call as a witness.
Keeper = Callable[[], object]


class TrippedCalls:
    """A call's numbers may be read many calls later and on another thread, where no witness can be made."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        # Each call whose numbers are not read yet: its number in the timeline, its trace, and how to keep it.
        self._unread: deque[tuple[Optional[int], int, Keeper]] = deque()
        self.to_keep: deque[Keeper] = deque()

    def hold(self, trace: int, keep: Keeper) -> None:
        """For the call that has just ended on this thread, before its numbers are handed on."""
        self._unread.append((self._timeline.thread.call, trace, keep))
        while len(self._unread) > self._timeline.calls_put_off + 1:
            self._unread.popleft()

    def keep_them(self) -> None:
        while self.to_keep:
            self.to_keep.popleft()()

    def forget_calls(self) -> None:
        self._unread.clear()

    def wants_tensors(self, _: Tripwire) -> bool:
        return False

    def receive(self, wire: Tripwire, numbers: Optional[list[float]], _: Opener, stamp: Optional[Stamp]) -> None:
        if not numbers or not numbers[0] > 0:
            return
        call = self._timeline.thread.call if stamp is None else stamp.call
        for number, trace, keep in list(self._unread):
            if number == call and self._timeline.first_time((Tripped, trace, wire)):
                self._timeline.emit(Tripped(trace, wire.op, wire.location), stamp)
                self.to_keep.append(keep)
