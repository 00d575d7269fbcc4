"""Plans and runs the jobs of one `explain_divergence`, within the time budget."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Callable

from tftrace._compat import internals
from tftrace._log import health
from tftrace._log.comparison import ForwardPass
from tftrace._log.events import Event, Trace
from tftrace._log.evidence import NotReplayed, Obstacle, ReplayStarted
from tftrace._replay.examination import Examination
from tftrace._replay.experiments import non_finite, stale_state, trace_error, wrong_gradient
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.experiments.stale_state import NewTraces
from tftrace._replay.health import losses, updates, zero_gradient
from tftrace._replay.health.kept_steps import KeptSteps
from tftrace._replay.jobs import LATER, Job, JobRunner, Sink
from tftrace._replay.running.replayer import Replayer
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._witness.calls import Reason
from tftrace._witness.recorded import Recorded, Steps
from tftrace._witness.traces import TraceFacts

# Traces of one function differ only in their arguments, so a few stand for all.
_TRACES_PER_FUNCTION = 8
_TRACES_NAMED = 3


def require_eager_code() -> None:
    """Raises RuntimeError inside a tf.function or a tape, where no replay can run."""
    if not internals.executing_eagerly() or internals.under_tape():
        raise RuntimeError("explain_divergence cannot replay inside a tf.function or a tape; call it between steps")


def replay(recorded: Recorded, events: list[Event], seconds: float, sink: Sink) -> None:
    """Replays the traces that `events` hold, which may be a part of the recording."""
    _Session(recorded, events, Sandbox(seconds, recorded.memory_bytes), sink).run()


class _Session:
    """Plans the jobs of one replay, and runs them."""

    def __init__(self, recorded: Recorded, events: list[Event], sandbox: Sandbox, sink: Sink) -> None:
        self._recorded, self._events, self._sandbox = recorded, events, sandbox
        self._runner = JobRunner(sandbox, sink)
        self._emit = self._runner.emit
        self._replayers: dict[TraceFacts, Replayer] = {}
        self._tensor_stores = [store.route for trace in recorded.traces for store in trace.tensor_stores]

    def run(self) -> None:
        self._emit(ReplayStarted())
        self._runner.run(self._jobs())

    def _replayer(self, trace: TraceFacts) -> Replayer:
        if trace not in self._replayers:
            self._replayers[trace] = Replayer(self._sandbox, trace, self._recorded.variable_names, self._tensor_stores)
        return self._replayers[trace]

    def _jobs(self) -> list[Job]:
        recorded, jobs = self._recorded, []
        wanted = {event.id for event in self._events if isinstance(event, Trace)}
        for trace in recorded.refused:
            if trace.event.id in wanted:
                reporter = Reporter(trace, self._emit)
                work = functools.partial(trace_error.refused_call, self._replayer(trace), reporter, recorded)
                jobs.append(Job(trace.event.function, work, trace.event.id))
        examinations = {
            trace: Examination(self._replayer(trace), recorded, self._events, self._emit)
            for trace in self._chosen(wanted)
        }
        for trace, examination in examinations.items():
            jobs.append(Job(trace.event.function, examination.begin, trace.event.id))
        find_non_finite = functools.partial(self._find_non_finite, examinations.values())
        if recorded.run_up is not None:
            jobs.append(Job("the first NaN or Inf", find_non_finite))
        if recorded.first_eager_steps:
            reporter = Reporter(None, self._emit)
            work = functools.partial(wrong_gradient.in_eager_code, self._sandbox, reporter, recorded)
            jobs.append(Job("eager gradients", work))
        for trace, examination in examinations.items():
            jobs.append(Job(f"{LATER}{trace.event.function}", examination.go_on))
        for trace in recorded.traces:
            if trace.event.is_keras_stage and trace.witnesses and trace.event.id in wanted:
                jobs.append(Job("Keras's input pipeline", functools.partial(self._check_keras_stage, trace)))
        if examinations and recorded.run_up is None:
            jobs.append(Job("updates that may write NaN", find_non_finite))
        return [*jobs, *_health_jobs(self._sandbox, recorded.steps, self._events, self._emit)]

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
                left_out = _in_a_list(ranked[_TRACES_PER_FUNCTION:])
                self._emit(NotReplayed(ranked[0].event.function, reason, Obstacle.SAMPLED, detail=left_out))
        # If time runs out, the training step must not be what is left.
        return sorted(chosen, key=lambda trace: (not trace.trains, not _has_suspects(trace), trace.event.id))

    def _check_keras_stage(self, trace: TraceFacts) -> None:
        replayer = self._replayer(trace)
        stale_state.changed_reads(replayer, NewTraces(replayer), Reporter(trace, self._emit), needs_a_graph=False)

    def _find_non_finite(self, examinations: Iterable[Examination]) -> None:
        spoiling = {witness for examination in examinations for witness in examination.spoiling}
        non_finite.first_origins(self._sandbox, self._recorded, spoiling, self._replayer, self._emit)


def _in_a_list(left_out: list[TraceFacts]) -> str:
    """Names each trace by the arguments for which it was made."""
    names = [
        ", ".join(f"{name}={shown}" for name, shown in trace.event.inputs.items()) for trace in left_out[:_TRACES_NAMED]
    ]
    more = f", and {len(left_out) - len(names)} more" if len(left_out) > len(names) else ""
    return f"not those for ({'), ('.join(names)}){more}"


def _has_suspects(trace: TraceFacts) -> bool:
    has_changed = any(read.history for read in trace.reads)
    return has_changed or any(witness.reason in (Reason.RAISED, Reason.TRIPPED) for witness in trace.witnesses)


def _health_jobs(sandbox: Sandbox, witnesses: Steps, events: list[Event], emit: Callable[[Event], None]) -> list[Job]:
    """Plans a job for each sign that a training is not learning. A run without one gets no job."""
    reporter, trainings = Reporter(None, emit), health.trainings_in(events)
    doubted = {event.site for event in events if isinstance(event, ForwardPass) and event.has_doubtful_loss}
    dead = dict(health.zero_gradients(trainings))
    found = []
    for training in trainings:
        steps = KeptSteps(sandbox, witnesses, events, training)
        climb = health.climb_in(training)
        if climb is not None and health.odd_batch(climb, events) is None:
            found.append(Job("why the loss climbs", functools.partial(updates.overshoot, reporter, steps, climb)))
        is_doubted = not doubted.isdisjoint(training.site_ids)
        if training in dead or is_doubted:
            work = functools.partial(zero_gradient.dead_ends, reporter, steps, dead.get(training, []))
            found.append(Job("why gradients are zero", work))
        if health.stands_still(training, events):
            found.append(Job("why the weights do not move", functools.partial(updates.lost_update, reporter, steps)))
        if is_doubted:
            found.append(Job("the form of the loss", functools.partial(losses.mistakes, reporter, steps)))
    return found
