"""Stamps events, counts steps, and contains tftrace's own errors."""

import contextlib
import copy
import threading
import time
import warnings
from collections import deque
from typing import Callable, NamedTuple, Optional, TypeVar

from tftrace._capture.options import Options
from tftrace._errors import DivergenceWarning
from tftrace._log.buffer import EventBuffer
from tftrace._log.disk.stream import Stream
from tftrace._log.events import Event, InternalError, Location, Unchecked, Update, Value
from tftrace._log.ledger import Ledger
from tftrace._state import places

T = TypeVar("T")
_LONGEST_LAG = 64
# A stream is at most a second behind. The program's own thread catches up first; the writer does where that stalls.
_STREAM_LAG_SECONDS, _STALLED_SECONDS = 0.3, 0.6


class Stamp(NamedTuple):
    """The moment of something whose events are emitted only later."""

    step: int
    call: Optional[int]
    time: float
    thread: int

    @classmethod
    def now(cls, step: int, call: Optional[int] = None) -> "Stamp":
        return cls(step, call, time.time(), threading.get_ident())


# The fields of a stamp, the updates expected, the bytes held, the work and its arguments. A named tuple would cost a
# routine call more.
_PutOff = tuple[int, Optional[int], float, int, int, int, Callable[..., Optional[int]], tuple[object, ...]]


class _ThreadState(threading.local):
    """The number of the tf.function call that is running on this thread."""

    call: Optional[int] = None


class Timeline:
    """Puts the events of one recording in order, into the buffer and the stream. `order` only grows."""

    # So many of the latest calls may still be running on a device.
    CALLS_IN_FLIGHT = 2

    def __init__(self, options: Options) -> None:
        self.options = options
        self.ledger = Ledger(options.memory_bytes)
        self.buffer = EventBuffer(self.ledger)
        self.stream: Optional[Stream] = None
        self.step = 0
        self.thread = _ThreadState()
        self.order = 0
        self._lock = threading.RLock()
        self._pending: deque[_PutOff] = deque()
        self._said: set[object] = set()

    def open_stream(self) -> None:
        path = self.options.path
        if path is None:
            return
        self.stream = Stream(
            path,
            omit=self.options.omit,
            disk_bytes=self.options.disk_bytes - self.options.disk_bytes_for_calls,
            queue_bytes=self.ledger.unwritten_arrays.limit,
            on_loss=self._lose_disk,
            catch_up=self._catch_up,
        )
        if self.stream.path.name != path.name:
            warnings.warn(f"tftrace: {path} exists and is kept; writing to {self.stream.path}", stacklevel=5)

    def _lose_disk(self, message: str) -> None:
        self.unchecked("the log file", message)
        warnings.warn(f"tftrace: {message}", stacklevel=1)

    def _catch_up(self, is_ending: bool) -> None:
        """Emits overdue calls from the stream's thread.

        There, a warning that a filter has made an error could reach nobody.
        """
        if self._pending:
            latest = time.time() - (0 if is_ending else _STALLED_SECONDS)
            with self._lock, contextlib.suppress(DivergenceWarning):
                self.flush(leaving=sum(due > latest for _, _, due, *_ in self._pending))

    def emit(self, event: Event, stamp: Optional[Stamp] = None) -> None:
        """Adds an event to the log. Without a stamp the event happens now, and an update ends the step."""
        with self._lock:
            if stamp is not None:
                event.step, event.call, event.time, event.thread = stamp
            else:
                if self._pending:
                    self.flush()
                event.step, event.call, event.time = self.step, self.thread.call, time.time()
                event.thread = threading.get_ident()
                if type(event) is Update:
                    self.step += 1
            event.order = self.order
            self.order += 1
            if self.stream:
                # The buffer may take a watched array out of its event before the stream has written it.
                self.stream.put(copy.copy(event) if type(event) is Value else event)
            self.buffer.add(event)

    def later(self, updates: int, size: int, work: Callable[..., Optional[int]], *args: object) -> None:
        """Puts off work that holds `size` bytes and will emit this many updates, keeping its place among the events.

        The work is called with a `Stamp` and then the arguments, and must emit its events with that stamp. If
        `updates` is only a guess, it returns the true number.

        Reading a value from an accelerator now would wait for the device, and on a CPU, Python that runs
        between two short graphs finds its caches cold: a batch of it costs much less.
        """
        with self._lock:
            pending, now = self._pending, time.time()
            pending.append((self.step, self.thread.call, now, threading.get_ident(), updates, size, work, args))
            self.step += updates
            held = self.ledger.unread_calls
            held.used += size
            if held.used > held.limit:
                self.flush(leaving=1)
            elif len(pending) >= _LONGEST_LAG or (self.stream and now - pending[0][2] > _STREAM_LAG_SECONDS):
                self.flush_finished()

    @property
    def calls_put_off(self) -> int:
        return len(self._pending)

    def flush_finished(self) -> None:
        """Leaves the calls that a device may still be working on."""
        self.flush(self.CALLS_IN_FLIGHT)

    def flush(self, leaving: int = 0) -> None:
        with self._lock:
            # Work may emit an event of the present, which flushes again and must not overtake the rest.
            pending, self._pending = self._pending, deque()
            correction = 0
            while len(pending) > leaving:
                step, call, due, thread, expected, size, work, args = pending.popleft()
                self.ledger.unread_calls.used -= size
                updates = self.safely(work, Stamp(step + correction, call, due, thread), *args)
                correction += 0 if updates is None else updates - expected
            self.step += correction
            self._pending.extendleft((entry[0] + correction, *entry[1:]) for entry in reversed(pending))

    def events(self) -> list[Event]:
        with self._lock:
            self.flush()
            return self.buffer.events()

    def first_time(self, key: object) -> bool:
        seen = key in self._said
        self._said.add(key)
        return not seen

    def unchecked(self, subject: str, reason: str) -> None:
        if self.first_time((subject, reason)):
            self.emit(Unchecked(subject, reason))

    def suspect(self, kind: str, message: str, location: Optional[Location]) -> None:
        if self.options.warn and self.first_time((kind, location)):
            file, line = (location.file, location.line) if location else ("<unknown>", 0)
            warnings.warn_explicit(f"tftrace suspects {kind}: {message}", DivergenceWarning, file, line)

    def safely(self, work: Callable[..., T], *args: object) -> Optional[T]:
        """Runs a piece of tftrace's own work. If it fails, the log says so and training goes on."""
        try:
            return work(*args)
        except DivergenceWarning:
            raise
        except Exception as error:
            # With the stack used up, the user's code is about to fail in the same way.
            if self.options.strict and not isinstance(error, RecursionError):
                raise RuntimeError(f"tftrace failed in {work.__qualname__}: {error!r}") from error
            if self.first_time((work.__qualname__, type(error))):
                spot = places.traceback_spots(error.__traceback__)[0]
                stamp = next((arg for arg in args if type(arg) is Stamp), None)
                self.emit(InternalError(work.__qualname__, places.failure_of(error, places.locate(spot))), stamp)
            return None
