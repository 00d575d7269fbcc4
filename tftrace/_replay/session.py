"""One `explain_divergence`: decides what to replay, within the time budget."""

import contextlib
import sys
import time
from functools import partial
from typing import Any, Callable, Optional

from tftrace._compat import internals, tensors
from tftrace._log.events import Event, Trace
from tftrace._log.evidence import Evidence, NotReplayed, ReplayStarted
from tftrace._replay import finite_differences, non_finite, trace_error
from tftrace._replay.bench import Bench
from tftrace._replay.examination import Examination, slip_facts
from tftrace._replay.non_finite import Origin
from tftrace._replay.op_runner import Feed
from tftrace._replay.sandbox import Sandbox
from tftrace._replay.stops import OutOfTime, Stop
from tftrace._replay.trial import Trial
from tftrace._witness.calls import Reason
from tftrace._witness.recorded import Recorded
from tftrace._witness.traces import TraceFacts

# Traces of one function differ only in their arguments, so the first and the last few stand for all.
_TRACES_PER_FUNCTION = 8
_QUIET_SECONDS = 2.0


def require_eager_code() -> None:
    if not internals.executing_eagerly() or internals.under_tape():
        raise RuntimeError("explain_divergence cannot replay inside a tf.function or a tape; call it between steps")


def replay(recorded: Recorded, events: list[Event], seconds: float, timeline: Any) -> None:
    _Session(recorded, events, Sandbox(seconds), timeline).run()


class _Session:
    def __init__(self, recorder: Recorded, events: list[Event], sandbox: Sandbox, timeline: Any) -> None:
        self._timeline = timeline
        self._recorder, self._events, self._sandbox = recorder, events, sandbox
        self._benches: dict[TraceFacts, Bench] = {}
        self._said: set[tuple[str, str]] = set()

    def run(self) -> None:
        self._emit(ReplayStarted())
        jobs, progress = self._jobs(), _Progress()
        with self._sandbox.entered(), contextlib.closing(progress):
            for index, (subject, job) in enumerate(jobs):
                progress.show(f"tftrace: replaying {subject} ({index + 1} of {len(jobs)})")
                try:
                    self._timeline.safely(self._attempt, subject, job)
                except (OutOfTime, KeyboardInterrupt) as halt:
                    reason = "the time budget ran out" if isinstance(halt, OutOfTime) else "the replay was interrupted"
                    for left, _ in jobs[index:]:
                        self._emit(NotReplayed(left, reason))
                    if isinstance(halt, KeyboardInterrupt):
                        raise
                    return

    def _attempt(self, subject: str, job: Callable[[], None]) -> None:
        try:
            self._sandbox.check()
            job()
        except Stop as stop:
            self._emit(NotReplayed(subject, f"the replay stopped because {stop.reason}"))

    def _emit(self, event: Event) -> None:
        if isinstance(event, NotReplayed):
            if (event.subject, event.reason) in self._said:
                return
            self._said.add((event.subject, event.reason))
        self._timeline.emit(event)

    def _bench(self, traced: TraceFacts) -> Bench:
        if traced not in self._benches:
            self._benches[traced] = Bench(self._sandbox, traced, self._recorder, self._emit)
        return self._benches[traced]

    def _jobs(self) -> list[tuple[str, Callable[[], None]]]:
        recorder = self._recorder
        wanted = {event.id for event in self._events if isinstance(event, Trace)}
        jobs: list[tuple[str, Callable[[], None]]] = []
        for traced in recorder.refused:
            if traced.event.id in wanted and traced.witnesses:
                jobs.append((traced.event.function, partial(trace_error.examine, self._bench(traced))))
        examinations = [
            (
                traced.event.function,
                Examination(self._bench(traced), self._events),
            )
            for traced in self._chosen(wanted)
        ]
        jobs += [(name, examination.begin) for name, examination in examinations]
        saw_non_finite = recorder.run_up is not None
        if saw_non_finite:
            jobs.append(("the first NaN or Inf", self._find_non_finite))
        if recorder.first_eager_steps:
            jobs.append(("eager gradients", self._check_eager_gradients))
        jobs += [(f"later calls of {name}", examination.go_on) for name, examination in examinations]
        if examinations and not saw_non_finite:
            jobs.append(("updates that may write NaN", self._find_non_finite))
        return jobs

    def _chosen(self, wanted: set[int]) -> list[TraceFacts]:
        by_function: dict[int, list[TraceFacts]] = {}
        for traced in self._recorder.traces:
            if traced.witnesses and traced.event.id in wanted:
                by_function.setdefault(traced.event.function_id, []).append(traced)
        chosen = []
        for traces in by_function.values():
            ranked = sorted(traces, key=lambda traced: (not _has_suspects(traced), -traced.calls))
            chosen += ranked[:_TRACES_PER_FUNCTION]
            if len(ranked) > _TRACES_PER_FUNCTION:
                reason = f"{_TRACES_PER_FUNCTION} of its {len(ranked)} traces were replayed"
                self._emit(NotReplayed(ranked[0].event.function, reason))
        return sorted(chosen, key=lambda traced: (not _has_suspects(traced), traced.event.id))

    def _find_non_finite(self) -> None:
        recorder = self._recorder
        found: list[tuple[Optional[Bench], Origin]] = []
        for step in recorder.non_finite_eager_steps:
            if origin := non_finite.in_eager_step(self._sandbox, step):
                found.append((None, origin))
        run_up = recorder.run_up
        if run_up and (pair := non_finite.in_run_up(self._sandbox, run_up, self._bench)):
            found.append(pair)
        for traced in recorder.traces:
            spoiled = self._benches[traced].spoiled if traced in self._benches else []
            for witness in [w for w in traced.witnesses if w.reason is Reason.NON_FINITE or w in spoiled]:
                bench = self._bench(traced)
                outcome = bench.graph(bench.subject(witness), log=True)
                if origin := non_finite.in_outcome(outcome, bench.names, witness.step):
                    found.append((bench, origin))
        # A weight that was already NaN only shows that the true origin lies earlier.
        for home, origin in sorted(found, key=lambda pair: (pair[1].variant == "weight", pair[1].step)):
            event = home.traced.event if home else None
            related = tuple(place for place in origin.related if place and place != origin.location)
            self._emit(
                Evidence(
                    "non-finite",
                    origin.variant,
                    origin.op,
                    event.function if event else "",
                    event.id if event else None,
                    origin.location or (event.call_site if event else None),
                    related,
                    origin.facts,
                    confirmed=True,
                    at_step=origin.step,
                )
            )

    def _check_eager_gradients(self) -> None:
        recorder = self._recorder
        customs = recorder.custom_gradients
        with Trial(self._sandbox, Feed(), {}, []).entered() as trial:
            slips = trial.python(lambda: finite_differences.custom_gradient_slips(customs), bare=True)[1] or []
        for step in recorder.first_eager_steps:
            slips += finite_differences.fused_op_slips(step.program, list(map(tensors.key_of, step.targets)))
        for slip in slips:
            facts = slip_facts(slip)
            self._emit(
                Evidence(
                    "wrong-gradient", slip.variant, slip.subject, location=slip.location, facts=facts, confirmed=True
                )
            )


def _has_suspects(traced: TraceFacts) -> bool:
    changed = any(read.history for read in traced.reads)
    return changed or any(witness.reason is Reason.RAISED for witness in traced.witnesses)


class _Progress:
    """One line on a terminal, and only once the work has proved long."""

    def __init__(self) -> None:
        self._stream: Any = sys.stderr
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
