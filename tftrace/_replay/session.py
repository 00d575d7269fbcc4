"""One `explain_divergence`: decides what to replay, within the time budget."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Callable, NamedTuple, Optional, Protocol, TypeVar

from tftrace._compat import internals
from tftrace._log.events import Event, Trace
from tftrace._log.evidence import NotReplayed, Obstacle, ReplayStarted
from tftrace._replay.engine.replayer import Replayer
from tftrace._replay.engine.sandbox import Sandbox
from tftrace._replay.engine.stops import OutOfTime, Stop
from tftrace._replay.examination import Examination
from tftrace._replay.experiments import non_finite, stale_state, trace_error, wrong_gradient
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.progress import ProgressLine
from tftrace._state import places
from tftrace._witness.calls import Reason
from tftrace._witness.recorded import Recorded
from tftrace._witness.traces import TraceFacts

T = TypeVar("T")
# Traces of one function differ only in their arguments, so a few stand for all.
_TRACES_PER_FUNCTION = 8
_LATER = "later calls of "


class Sink(Protocol):
    """Where a replay's events go, and what turns a failure of tftrace's own into one."""

    def emit(self, event: Event) -> None: ...
    def safely(self, work: Callable[..., T], *args: object) -> Optional[T]: ...


class _Job(NamedTuple):
    """A piece of a replay that is done, or left out, as a whole."""

    subject: str
    work: Callable[[], None]
    trace: Optional[int] = None


def require_eager_code() -> None:
    if not internals.executing_eagerly() or internals.under_tape():
        raise RuntimeError("explain_divergence cannot replay inside a tf.function or a tape; call it between steps")


def replay(recorded: Recorded, events: list[Event], seconds: float, sink: Sink) -> None:
    """Replays the traces that `events` hold, which may be a part of the recording."""
    _Session(recorded, events, Sandbox(seconds, recorded.memory_bytes), sink).run()


class _Session:
    """Lives for one replay: plans its jobs, and runs them in one sandbox."""

    def __init__(self, recorded: Recorded, events: list[Event], sandbox: Sandbox, sink: Sink) -> None:
        self._recorded, self._events, self._sandbox, self._sink = recorded, events, sandbox, sink
        self._replayers: dict[TraceFacts, Replayer] = {}
        self._tensor_stores = [store.route for trace in recorded.traces for store in trace.tensor_stores]
        self._left_out: set[Hashable] = set()

    def run(self) -> None:
        self._emit(ReplayStarted())
        jobs, progress = self._jobs(), ProgressLine()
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

    def _attempt(self, job: _Job) -> None:
        try:
            self._sandbox.check()
            job.work()
        except Stop as stop:
            reason = f"the replay stopped because {stop.reason}"
            location = places.locate(stop.spot) if stop.spot else None
            self._emit(NotReplayed(job.subject, reason, Obstacle.STOPPED, job.trace, location, stop.detail))
        finally:
            self._sandbox.todays_values.clear()
            if self._sandbox.room.was_short:
                self._sandbox.room.was_short = False
                reason = "its results do not all fit memory_mb, so of the largest only some values were compared"
                self._emit(NotReplayed(job.subject.removeprefix(_LATER), reason, Obstacle.SAMPLED, job.trace))

    def _give_up(self, jobs: list[_Job], reason: str) -> None:
        for job in jobs:
            self._emit(NotReplayed(job.subject, reason, Obstacle.OUT_OF_TIME, job.trace))

    def _emit(self, event: Event) -> None:
        if isinstance(event, NotReplayed):
            key = event.subject, event.reason, event.trace
            if key in self._left_out:
                return
            self._left_out.add(key)
        self._sink.emit(event)

    def _replayer(self, trace: TraceFacts) -> Replayer:
        if trace not in self._replayers:
            self._replayers[trace] = Replayer(self._sandbox, trace, self._recorded.variable_names, self._tensor_stores)
        return self._replayers[trace]

    def _jobs(self) -> list[_Job]:
        recorded, jobs = self._recorded, []
        wanted = {event.id for event in self._events if isinstance(event, Trace)}
        for trace in recorded.refused:
            if trace.event.id in wanted:
                reporter = Reporter(trace, self._emit)
                work = functools.partial(trace_error.refused_call, self._replayer(trace), reporter, recorded)
                jobs.append(_Job(trace.event.function, work, trace.event.id))
        examinations = {
            trace: Examination(self._replayer(trace), recorded, self._events, self._emit)
            for trace in self._chosen(wanted)
        }
        for trace, examination in examinations.items():
            jobs.append(_Job(trace.event.function, examination.begin, trace.event.id))
        find_non_finite = functools.partial(self._find_non_finite, examinations.values())
        if recorded.run_up is not None:
            jobs.append(_Job("the first NaN or Inf", find_non_finite))
        if recorded.first_eager_steps:
            reporter = Reporter(None, self._emit)
            work = functools.partial(wrong_gradient.in_eager_code, self._sandbox, reporter, recorded)
            jobs.append(_Job("eager gradients", work))
        for trace, examination in examinations.items():
            jobs.append(_Job(f"{_LATER}{trace.event.function}", examination.go_on))
        for trace in recorded.traces:
            if trace.event.is_keras_stage and trace.witnesses and trace.event.id in wanted:
                jobs.append(_Job("Keras's input pipeline", functools.partial(self._check_keras_stage, trace)))
        if examinations and recorded.run_up is None:
            jobs.append(_Job("updates that may write NaN", find_non_finite))
        return jobs

    def _chosen(self, wanted: set[int]) -> list[TraceFacts]:
        by_function: defaultdict[int, list[TraceFacts]] = defaultdict(list)
        for trace in self._recorded.traces:
            if trace.witnesses and trace.event.id in wanted and not trace.event.is_keras_stage:
                by_function[trace.event.function_id].append(trace)
        chosen = []
        for traces in by_function.values():
            ranked = sorted(traces, key=lambda trace: (not _has_suspects(trace), -trace.calls))
            chosen += ranked[:_TRACES_PER_FUNCTION]
            if len(ranked) > _TRACES_PER_FUNCTION:
                reason = f"{_TRACES_PER_FUNCTION} of its {len(ranked)} traces were replayed"
                self._emit(NotReplayed(ranked[0].event.function, reason, Obstacle.SAMPLED))
        # If time runs out, the training step must not be what is left.
        return sorted(chosen, key=lambda trace: (not trace.trains, not _has_suspects(trace), trace.event.id))

    def _check_keras_stage(self, trace: TraceFacts) -> None:
        stale_state.changed_reads(self._replayer(trace), Reporter(trace, self._emit), needs_a_graph=False)

    def _find_non_finite(self, examinations: Iterable[Examination]) -> None:
        spoiling = {witness for examination in examinations for witness in examination.spoiling}
        non_finite.first_origins(self._sandbox, self._recorded, spoiling, self._replayer, self._emit)


def _has_suspects(trace: TraceFacts) -> bool:
    has_changed = any(read.history for read in trace.reads)
    return has_changed or any(witness.reason is Reason.RAISED for witness in trace.witnesses)
