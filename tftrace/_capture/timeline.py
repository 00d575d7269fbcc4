"""Stamps events, counts steps, and contains tftrace's own errors."""

import threading
import time
import warnings
from typing import Any, Callable, Optional, TypeVar

from tftrace._capture.options import Options
from tftrace._errors import DivergenceWarning
from tftrace._log.buffer import EventBuffer
from tftrace._log.events import Event, InternalError, Location, Unchecked, Update
from tftrace._log.store import Stream
from tftrace._state import places

T = TypeVar("T")
_LONGEST_LAG = 64


class _ThreadState(threading.local):
    call: Optional[int] = None


class Timeline:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.buffer = EventBuffer(options.event_bytes, options.value_bytes)
        self.stream: Optional[Stream] = None
        self.step = 0
        # Before this step, nothing wants tensors or weights.
        self.routine_steps = 0
        self.thread = _ThreadState()
        self.order = 0
        self._lock = threading.RLock()
        self._pending: list[tuple[int, Optional[int], float, Callable[..., None], tuple[Any, ...]]] = []
        # While work that was put off runs: when it was due.
        self._time = 0.0
        self._said: set[Any] = set()

    def open_stream(self) -> None:
        path = self.options.path
        if path is None:
            return
        self.stream = Stream(path, omit=self.options.omit, disk_bytes=self.options.disk_bytes, on_loss=self._lose_disk)
        if self.stream.path.name != path.name:
            warnings.warn(f"tftrace: {path} exists and is kept; writing to {self.stream.path}", stacklevel=5)

    def _lose_disk(self, message: str) -> None:
        self.unchecked("the log file", message)
        warnings.warn(f"tftrace: {message}", stacklevel=1)

    def emit(self, event: Event) -> None:
        with self._lock:
            if self._pending:
                self.flush()
            event.order, event.step, event.call = self.order, self.step, self.thread.call
            event.time, event.thread = self._time or time.time(), threading.get_ident()
            self.order += 1
            if type(event) is Update:
                self.step += 1
            self.buffer.add(event)
            if self.stream:
                self.stream.put(event)

    def later(self, updates: int, work: Callable[..., None], *args: Any) -> None:
        """Puts off work that will emit this many updates, keeping its place among the events.

        Reading a value from an accelerator now would wait for the device, and on a CPU, Python that runs
        between two short graphs finds its caches cold: a batch of it costs much less.
        """
        with self._lock:
            self._pending.append((self.step, self.thread.call, time.time(), work, args))
            self.step += updates
            if len(self._pending) >= _LONGEST_LAG:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, []
            step, call = self.step, self.thread.call
            try:
                for self.step, self.thread.call, self._time, work, args in pending:
                    self.safely(work, *args)
            finally:
                self.step, self.thread.call, self._time = max(step, self.step), call, 0.0

    def events(self) -> list[Event]:
        with self._lock:
            self.flush()
            return self.buffer.events()

    def first_time(self, key: Any) -> bool:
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

    def safely(self, work: Callable[..., T], *args: Any) -> Optional[T]:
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
                self.emit(InternalError(work.__qualname__, places.failure_of(error, places.locate(spot))))
            return None
