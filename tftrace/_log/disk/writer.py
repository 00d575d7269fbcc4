"""Turns events into the bytes of one file, within a budget, and accounts for what it leaves out."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from tftrace._log.disk import codec, files
from tftrace._log.disk.privacy import check_omit
from tftrace._log.events import Dropped, Event, is_per_step

# Shares of the budget. Steps are thinned between the two; the rest is kept for rarer events.
_THIN_FROM, _STEPS_UNTIL = 0.75, 0.9
_OVER_BUDGET = "the log file reached its disk budget"
_TOO_LARGE = "too large for the log file"


class Writer:
    """Turns the events of one file into lines until the budget is spent."""

    def __init__(self, omit: frozenset[str], budget: float = math.inf) -> None:
        self.header = codec.header(omit)
        self._encoder = codec.Encoder(omit)
        self._budget = budget
        self._used = len(self.header)
        self._last = Event()
        self._stride = 1
        self._dropped: Counter[tuple[str, str]] = Counter()
        self._reported: Counter[tuple[str, str]] = Counter()

    def encode(self, event: Event, *, always: bool = False) -> bytes:
        """The lines for an event, or none if it is dropped. `always` exempts it from the budget."""
        if event.step != self._last.step:
            # Chosen between steps, so that thinning keeps or drops a step whole.
            self._stride = self._stride_now()
        self._last = event
        room = math.inf if always else self._room(event)
        lines = self._encoder.encode(event, room) if room > 0 else None
        if lines is None and room > 0:
            lighter = codec.without_arrays(event)
            lines = None if lighter is None else self._encoder.encode(lighter, room)
            if lines:
                self.count_dropped(f"arrays of {type(event).__name__} events", _TOO_LARGE)
        if lines is None:
            self.count_dropped(f"{type(event).__name__} events", _TOO_LARGE if room == math.inf else _OVER_BUDGET)
            return b""
        self._used += len(lines)
        return lines

    def count_dropped(self, what: str, reason: str, count: int = 1) -> None:
        self._dropped[what, reason] += count

    def notices(self, *, final: bool = False) -> bytes:
        """Gives `Dropped` events for new losses: the first at once, then ever more rarely, and the rest at the end."""
        last, lines = self._last, []
        for (what, reason), total in self._dropped.items():
            reported = self._reported[what, reason]
            if total > (reported if final else 10 * reported):
                notice = Dropped(what, total - reported, reason, order=last.order, time=last.time, step=last.step)
                lines.append(self._encoder.encode(notice) or b"")
                self._reported[what, reason] = total
        self._used += sum(map(len, lines))
        return b"".join(lines)

    def _room(self, event: Event) -> float:
        if not is_per_step(event):
            return self._budget - self._used
        return 0 if event.step % self._stride else self._budget * _STEPS_UNTIL - self._used

    def _stride_now(self) -> int:
        """Quadruples each time the room for steps halves, so that a longer run is covered more thinly."""
        if self._used <= self._budget * _THIN_FROM:
            return 1
        left = max(self._budget * _STEPS_UNTIL - self._used, 1)
        halvings = int(math.log2(max(self._budget * (_STEPS_UNTIL - _THIN_FROM) / left, 1)))
        return 4 ** (halvings + 1)


def save(events: Iterable[Event], path: Path, *, overwrite: bool, omit: Iterable[str]) -> None:
    writer = Writer(check_omit(omit))
    with files.written_whole(path, overwrite=overwrite) as file:
        file.write(writer.header)
        file.writelines(map(writer.encode, events))
        file.write(writer.notices(final=True) + codec.END)
