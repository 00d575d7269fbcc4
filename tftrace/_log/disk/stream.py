"""Writes a log to disk while training runs, from a thread of its own."""

import atexit
import contextlib
import os
import threading
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Callable, Optional

from tftrace._log.disk import codec, files
from tftrace._log.disk.privacy import check_omit
from tftrace._log.disk.writer import Writer
from tftrace._log.events import Event, Progress, Raised, SavedCall, Value, is_per_step

_WRITE_EVERY_SECONDS = 0.2
_CHUNK_BYTES = 2**16
# Past these, per-step events are dropped; past twice as many events, all are.
MAX_QUEUED_EVENTS = 50_000


class Stream:
    """An append-only log file. It never overwrites: `path` says which name it got."""

    def __init__(
        self,
        path: Path,
        *,
        omit: Iterable[str],
        disk_bytes: float,
        queue_bytes: int,
        on_loss: Callable[[str], None],
        catch_up: Callable[[bool], None],
    ) -> None:
        """`catch_up` may put events that are overdue. It is called before each write, and told if that is the last."""
        self._writer = Writer(check_omit(omit), disk_bytes)
        self._on_loss, self._catch_up = on_loss, catch_up
        self.path, self._file = files.create_at_free_name(Path(path).absolute())
        try:
            _write_all(self._file, self._writer.header)
        except OSError as error:
            self._file.close()
            self.path.unlink()
            raise type(error)(f"cannot write {self.path}: {error.strerror}") from None
        self._identity, self._folder = os.fstat(self._file.fileno()), self.path.parent.stat()
        self._pid = os.getpid()
        self._queue: deque[Event] = deque()
        self._queued_bytes, self._most_queued_bytes = 0, queue_bytes
        self._overflow: Counter[type] = Counter()
        self._overflow_counted: Counter[type] = Counter()
        self._lost = False
        self._closed = False
        # Never held while `on_loss` runs, since that takes the recorder's lock and may put an event.
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tftrace-writer", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def put(self, event: Event) -> None:
        """Queues an event. It waits for the disk only after `close`, or when the queued arrays pass their share."""
        if self._lost or os.getpid() != self._pid:
            return
        waiting = len(self._queue)
        if waiting >= MAX_QUEUED_EVENTS and (is_per_step(event) or waiting >= 2 * MAX_QUEUED_EVENTS):
            self._overflow[type(event)] += 1
            return
        if type(event) is Value and event.array is not None:
            self._queued_bytes += event.array.nbytes
        self._queue.append(event)
        if self._closed:
            self._append_after_close()
        elif self._queued_bytes > self._most_queued_bytes:
            self.write_queued()

    def close(self) -> None:
        """Writes what is queued, marks the file as finished and stops the thread."""
        if os.getpid() != self._pid or self._stop.is_set():
            return
        self._stop.set()
        atexit.unregister(self.close)
        self._thread.join()
        self._catch_up(True)
        try:
            with self._lock, contextlib.ExitStack() as closing:
                self._closed = True
                closing.callback(lambda: self._file.close())
                self._replace_if_removed(is_ending=True)
                self._drain(self._file, ending=codec.END)
        except OSError as error:
            self._lose(error)

    def _run(self) -> None:
        while not self._lost and not self._stop.wait(_WRITE_EVERY_SECONDS):
            self._catch_up(False)
            self.write_queued()

    def write_queued(self) -> None:
        try:
            with self._lock:
                if not self._closed:
                    self._replace_if_removed(is_ending=False)
                    self._drain(self._file)
        except OSError as error:
            self._lose(error)

    def _replace_if_removed(self, is_ending: bool) -> None:
        """Writes the log again if the job has emptied its output folder. The open file still has everything.

        A new file in a folder that is being removed would make that fail, so this waits for a new folder or the end.
        """
        if self._lost or os.fstat(self._file.fileno()).st_nlink:
            return
        folder = self.path.parent
        if not is_ending and (not folder.is_dir() or os.path.samestat(folder.stat(), self._folder)):
            return
        if not folder.is_dir():
            raise OSError("its folder was removed, and with it the log")
        with self._file as removed:
            self.path, self._file = files.create_at_free_name(self.path)
            self._identity, self._folder = os.fstat(self._file.fileno()), folder.stat()
            removed.seek(0)
            while chunk := removed.read(_CHUNK_BYTES):
                _write_all(self._file, chunk)

    def _append_after_close(self) -> None:
        try:
            with self._lock, open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as file:
                if not os.path.samestat(os.fstat(file.fileno()), self._identity):
                    raise OSError("another file has taken its place")
                self._drain(file, ending=b"", always=True)
        except OSError as error:
            self._lose(error)

    def _drain(self, file: BinaryIO, ending: Optional[bytes] = None, always: bool = False) -> None:
        if self._lost:
            return
        self._queued_bytes = 0
        chunk = bytearray()
        for _ in range(len(self._queue)):
            chunk += self._encode(self._queue.popleft(), always)
            if len(chunk) >= _CHUNK_BYTES:
                _write_all(file, chunk)
                chunk = bytearray()
        overflow = Counter(dict(self._overflow))
        for event_type, count in (overflow - self._overflow_counted).items():
            self._writer.count_dropped(
                f"{event_type.__name__} events", "they came faster than the disk took them", count
            )
        self._overflow_counted = overflow
        _write_all(file, chunk + self._writer.notices(final=ending is not None) + (ending or b""))

    def _encode(self, event: Event, always: bool) -> bytes:
        # How the run ended, and where its calls are, is worth a few bytes over the budget.
        last_word = (isinstance(event, Progress) and event.finished) or (isinstance(event, Raised) and event.left_block)
        try:
            return self._writer.encode(event, always=always or last_word or isinstance(event, SavedCall))
        except Exception as error:  # one bad event must not end the log
            self._writer.count_dropped(
                f"{type(event).__name__} events", f"could not be encoded ({type(error).__name__})"
            )
            return b""

    def _lose(self, error: OSError) -> None:
        """Stops for good: writing on after a partial record would damage the part that is readable."""
        with self._lock:
            if self._lost:
                return
            self._lost = True
            self._queue.clear()
        # The callback may be a warning that a filter has turned into an error.
        with contextlib.suppress(Exception):
            self._on_loss(f"cannot write {self.path} ({error.strerror or error}); later events are not in that file")


def _write_all(file: BinaryIO, data: "bytes | bytearray") -> None:
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[file.write(remaining) :]
