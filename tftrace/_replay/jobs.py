"""Runs the pieces of a replay in turn, shows their progress, and notes those that were stopped or not reached."""

import contextlib
import sys
import time
from collections.abc import Hashable
from typing import Callable, NamedTuple, Optional, Protocol, TypeVar

from tftrace._log.events import Event
from tftrace._log.evidence import NotReplayed, Obstacle
from tftrace._replay.limits import OutOfTime, Stop
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._state import places

T = TypeVar("T")
# Begins the subject of a job that goes on with a function.
LATER = "later calls of "
_WHO_WROTE = "another thread changed it meanwhile, or the replay did in a way that could not be undone"
_QUIET_SECONDS = 2.0


class Sink(Protocol):
    """Where a replay's events go, and what turns a failure of tftrace's own into one."""

    def emit(self, event: Event) -> None: ...
    def safely(self, work: Callable[..., T], *args: object) -> Optional[T]: ...


class Job(NamedTuple):
    """A piece of a replay that is done, or left out, as a whole."""

    subject: str
    work: Callable[[], None]
    trace: Optional[int] = None


class JobRunner:
    """Runs the jobs of one replay in one sandbox."""

    def __init__(self, sandbox: Sandbox, sink: Sink) -> None:
        self._sandbox, self._sink = sandbox, sink
        self._left_out: set[Hashable] = set()

    def run(self, jobs: list[Job]) -> None:
        progress = ProgressLine()
        with contextlib.closing(progress), self._sandbox.entered():
            for index, job in enumerate(jobs):
                with self._sandbox.aloud():
                    progress.show(f"tftrace: replaying {job.subject} ({index + 1} of {len(jobs)})")
                try:
                    self._sink.safely(self._attempt, job)
                except OutOfTime:
                    self._give_up(jobs[index:], "the time budget ran out")
                    return
                except KeyboardInterrupt:
                    self._give_up(jobs[index:], "the replay was interrupted")
                    raise

    def _attempt(self, job: Job) -> None:
        try:
            self._sandbox.deadline.check()
            job.work()
        except Stop as stop:
            reason = f"the replay stopped because {stop.reason}"
            location = places.locate(stop.spot) if stop.spot else None
            self.emit(NotReplayed(job.subject, reason, Obstacle.STOPPED, job.trace, location, stop.detail))
        finally:
            self._sandbox.todays_values.clear()
            while self._sandbox.residue:
                reason = f"{self._sandbox.residue.pop()} is not as it was before the replay: {_WHO_WROTE}"
                self.emit(NotReplayed(job.subject.removeprefix(LATER), reason, Obstacle.RESIDUE, job.trace))
            if self._sandbox.room.was_short:
                self._sandbox.room.was_short = False
                reason = "its results do not all fit memory_mb, so of the largest only some values were compared"
                self.emit(NotReplayed(job.subject.removeprefix(LATER), reason, Obstacle.SAMPLED, job.trace))

    def _give_up(self, jobs: list[Job], reason: str) -> None:
        for job in jobs:
            self.emit(NotReplayed(job.subject, reason, Obstacle.OUT_OF_TIME, job.trace))

    def emit(self, event: Event) -> None:
        if isinstance(event, NotReplayed):
            key = event.subject, event.reason, event.trace
            if key in self._left_out:
                return
            self._left_out.add(key)
        self._sink.emit(event)


class ProgressLine:
    """One line that is written over, and only once the work has proved long."""

    def __init__(self) -> None:
        # Taken now, since the sandbox replaces the standard streams.
        self._stream = sys.stderr
        self._started = time.monotonic()
        self._width = 0

    def show(self, text: str) -> None:
        if time.monotonic() - self._started > _QUIET_SECONDS and self._stream and self._stream.isatty():
            self._write("".join(filter(str.isprintable, text))[:79])

    def close(self) -> None:
        if self._width:
            self._write("")

    def _write(self, text: str) -> None:
        self._stream.write(f"\r{' ' * self._width}\r{text}")
        self._stream.flush()
        self._width = len(text)
