"""Limits the time and the memory of a replay, and defines the exceptions that end one early.

Those exceptions pass through the user's `except Exception`.
"""

import time
from typing import Optional

from tftrace._interrupts import HeldInterrupt
from tftrace._log.ledger import Account
from tftrace._state.places import Line, Spot
from tftrace._state.source import syntax

_SECONDS_TO_UNWIND = 2.0


class Stop(BaseException):
    """Ends a run, because going on would do something that cannot be undone, or needs something that was not kept."""

    def __init__(self, reason: str, source: str = "", spot: Optional[Spot] = None, detail: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        # Kept apart from the reason, because it may quote the user's data.
        self.detail = detail
        # `impure.ITERATOR` or `impure.OUTPUT`, where the user's Python was about to use one.
        self.source = source
        self.spot = spot


class TooLong(Stop):
    """A call's loops would take more of the time budget than one run may have."""


class OutOfTime(BaseException):
    """The explanation's time budget is spent."""


class Deadline:
    """Ends an explanation when its time is up or Ctrl-C has come. It acts only at a check, so never while undoing."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.interrupt = HeldInterrupt(self._on_second_interrupt)
        self.is_in_a_run = False
        # The latest line of the Python that is being replayed, if any.
        self.line: Optional[Line] = None
        self._end = time.monotonic() + seconds
        self._next_stop = 0.0

    def is_over(self) -> bool:
        return self.interrupt.arrived or time.monotonic() > self._end

    def check(self) -> None:
        """Raises OutOfTime or KeyboardInterrupt if the explanation is to end."""
        if not self.is_over():
            return
        now = time.monotonic()
        if self.is_in_a_run and now < self._next_stop:
            # The run is unwinding from the last stop, through the user's `finally` and `__exit__`.
            return
        if self.line is not None and syntax.cleans_up(*self.line):
            # A `with` line runs again on the way out, and an exception raised there would skip its `__exit__`.
            return
        self._next_stop = now + _SECONDS_TO_UNWIND
        raise KeyboardInterrupt if self.interrupt.arrived else OutOfTime

    def _on_second_interrupt(self) -> None:
        """Ends code that never reaches a check."""
        if self.is_in_a_run:
            raise KeyboardInterrupt


class Room:
    """Divides the memory that one explanation may fill.

    About four outcomes are alive at once, or two with their logs of ops. Each gets a share of `memory_mb`.
    """

    def __init__(self, memory_bytes: int) -> None:
        self.for_results = memory_bytes // 5
        self.for_log = memory_bytes // 3
        # The largest array that is copied so that a write to it can be undone.
        self.for_undoing = memory_bytes // 4
        # For the copies by which a run's writes to Python arrays are noticed.
        self.python_arrays = Account(memory_bytes // 8)
        # The largest constant that stays one in a compiled copy.
        self.for_a_constant = memory_bytes // 32
        self.for_constants_of_a_new_trace = memory_bytes // 5
        # Set when some values were left out, until that has been reported.
        self.was_short = False
