"""Says how far the explanation of one run went, and where a divergence could still hide."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Optional

from tftrace._explain.explanation import Gap
from tftrace._explain.one_run.kinds.python_state import is_undated
from tftrace._explain.one_run.run import Run
from tftrace._explain.wording import count, listed, quoted
from tftrace._log.events import (
    Dropped,
    Gradient,
    InternalError,
    Raised,
    Trace,
    Tripped,
    Unchecked,
    dropped_totals,
)
from tftrace._log.evidence import Agreement, Evidence, NotReplayed, Obstacle, Replayed, ReplayStarted
from tftrace._log.kinds import Kind

_COMPARE = "Try tftrace.compare, which runs the whole program in both modes."
_REMEDIES = {
    Obstacle.STOPPED: _COMPARE,
    Obstacle.OUT_OF_TIME: "Explain again with a larger time_budget.",
    Obstacle.UNREPEATABLE: "For one run, pass those values in as arguments.",
    Obstacle.NOT_COMPILED: _COMPARE,
    Obstacle.UNFAITHFUL: _COMPARE,
    Obstacle.UNSETTLED: _COMPARE,
}
_REPLAY = (
    "Call explain_divergence() with replay on, in the process that trains, and save the log after that; "
    "on a loaded log it does not replay."
)
_REPLAY_PYTHON = "Only explain_divergence() in the process that trains can run it."
# Reading to the end of a dataset is how a loop over it ends.
_END_OF_DATA = "OutOfRangeError"
_MOST_EXCEPTIONS = 3


def gaps(run: Run) -> tuple[Gap, ...]:
    """Returns all that was not checked, each gap once."""
    found = [*_of_replay(run), *_of_replay_from_disk(run), *_of_recording(run)]
    # What can hide a divergence comes first, and each gap once.
    by_text: dict[str, Gap] = {}
    for gap in sorted(found, key=lambda gap: gap.remedy is None):
        by_text.setdefault(str(gap), gap)
    return tuple(by_text.values())


def _of_replay(run: Run) -> Iterator[Gap]:
    traces = _users_traces(run)
    if not run.of(ReplayStarted):
        if traces:
            names = listed(dict.fromkeys(trace.function for trace in traces))
            what = "its Python was not replayed" if run.from_disk else "not replayed"
            reason = f"{what}, so nothing compared its results with eager execution"
            yield Gap(names, reason, _REPLAY_PYTHON if run.from_disk else _REPLAY, run.line_of(traces[0].id))
        return
    comparisons = _Comparisons(run)
    for event in run.of(NotReplayed):
        is_open = event.obstacle.cut_it_short and comparisons.is_open(event.trace)
        is_open |= event.obstacle is Obstacle.UNSETTLED and not run.is_explained(event.trace)
        yield _not_replayed(run, event, _REMEDIES[event.obstacle] if is_open else None)
    obstacles = [event for event in run.of(NotReplayed) if event.obstacle.cut_it_short]
    # An open gap on a function already speaks for all of its traces.
    blocked = {event.subject for event in obstacles if comparisons.is_open(event.trace)}
    for trace in traces:
        if trace.function not in blocked and (why := comparisons.why_open(trace)):
            yield Gap(trace.function, why, _COMPARE, run.line_of(trace.id))
    yield from _unreproduced_errors(run, comparisons)
    for evidence in filter(is_undated, run.of(Evidence)):
        reason = "a large value that it reads has changed, perhaps before its last call"
        yield Gap(evidence.function, reason, "See the warning below.", evidence.location)
    for tripped in run.of(Tripped):
        if not run.is_explained(tripped.trace) and tripped.trace in run.traces:
            reason = f"at step {tripped.step} XLA let an input through {tripped.op} that eager code should refuse"
            function = run.traces[tripped.trace].function
            yield Gap(function, f"{reason}, and no replay showed a difference", _COMPARE, tripped.location)
    for replayed in run.of(Replayed):
        if replayed.made_up_input:
            reason = "its real input was not at hand, so it was replayed on made-up numbers"
            yield Gap(replayed.function, reason, location=run.line_of(replayed.trace))


def _users_traces(run: Run) -> list[Trace]:
    """Returns the traces of the user's code that served a call, or that failed in one."""
    replayed = {event.trace for event in run.of(Replayed)}
    used = [trace for trace in run.traces.values() if run.calls[trace.id] or (trace.failure and trace.parent is None)]
    return [trace for trace in used if trace.for_user or trace.id in replayed]


class _Comparisons:
    """Knows which traces of a run were compared with eager execution, and how that came out."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._replays: defaultdict[int, list[Replayed]] = defaultdict(list)
        for event in run.of(Replayed):
            self._replays[event.trace].append(event)
        self._settled = {trace.id for trace in run.traces.values() if self._is_settled(trace)}
        self._settled_functions = {_function_of(run.traces[trace]) for trace in self._settled}

    def _is_settled(self, trace: Trace) -> bool:
        if self._run.is_explained(trace.id) or self._run.is_cleared(Kind.TRACE_ERROR, trace.id, trace.function):
            return True
        replays = self._replays[trace.id]
        differs = any(event.outcome is Agreement.DIFFERS for event in replays)
        return not differs and any(event.compiled for event in replays)

    def is_open(self, trace: Optional[int]) -> bool:
        return trace in self._run.traces and trace not in self._settled

    def why_open(self, trace: Trace) -> Optional[str]:
        """Says why a divergence could hide in a trace.

        It is None if this trace or another of its function is settled.
        """
        if trace.id in self._settled:
            return None
        replays = self._replays[trace.id]
        if any(event.outcome is Agreement.DIFFERS for event in replays):
            return "a replay differed, and no experiment found why"
        if _function_of(trace) in self._settled_functions:
            return None
        if replays:
            return "no call of it was run through Grappler or XLA"
        return "no call of it could be replayed"


def _function_of(trace: Trace) -> object:
    """Returns what is equal for the traces of one function.

    A program may make a new tf.function from the same code for each call, while Keras's code serves every model.
    """
    return trace.definition if trace.user_defined and trace.definition else trace.function_id


def _not_replayed(run: Run, event: NotReplayed, remedy: Optional[str]) -> Gap:
    reason = f"{event.reason}: {event.detail}" if event.detail else event.reason
    return Gap(event.subject, reason, remedy, event.location or run.line_of(event.trace))


def _unreproduced_errors(run: Run, comparisons: "_Comparisons") -> Iterator[Gap]:
    """Yields a gap for each call that raised where no replay raised too."""
    reproduced = {event.trace for event in run.of(Replayed) if event.raised}
    for event in run.of(Raised):
        trace = None if event.trace is None else run.traces.get(event.trace)
        if trace is None or not trace.for_user or trace.failure or event.failure.type == _END_OF_DATA:
            continue
        if trace.id not in reproduced and not run.is_explained(trace.id) and not comparisons.is_open(trace.id):
            reason = f"a call raised {event.failure.type}, and no replay raised it again"
            yield Gap(trace.function, reason, _COMPARE, event.failure.location)


def _of_replay_from_disk(run: Run) -> Iterator[Gap]:
    """Yields what `tftrace replay` left out.

    These gaps have no remedy. The one in which a divergence could hide is that the Python was not replayed.
    """
    for event in run.from_disk:
        if isinstance(event, NotReplayed):
            yield _not_replayed(run, event, remedy=None)
        elif isinstance(event, Replayed) and event.made_up_input:
            reason = "its batch was not saved, so it was replayed on made-up numbers"
            yield Gap(event.function, reason, location=run.line_of(event.trace))


def _of_recording(run: Run) -> Iterator[Gap]:
    yield from (Gap(event.subject, event.reason) for event in run.of(Unchecked))
    for error in run.of(InternalError):
        reason = f"it failed with {error.failure.type}: {error.failure.message[:200]}"
        yield Gap(
            f"tftrace's own {error.where}", reason, "This is a fault in tftrace; strict=True gives its traceback."
        )
    for dropped in dropped_totals(run.of(Dropped)):
        yield Gap(dropped.what, f"{dropped.count:,} were dropped ({dropped.reason})")
    for trace in run.traces.values():
        if not trace.observed and trace.for_user and not trace.reads:
            reason = "it was traced before the block, so changes to the Python state that it read were not watched"
            if not run.of(Gradient):
                reason += ", and no gradient inside it is recorded"
            yield Gap(trace.function, reason, location=run.line_of(trace.id))


def summary(run: Run) -> str:
    """Returns the sentences that say how much was checked."""
    traces = _users_traces(run)
    gradients = count(len(run.of(Gradient)), "gradient")
    if not traces:
        return f"No graph ran. Checked {gradients}.{_exceptions(run)}"
    functions = count(len({trace.function_id for trace in traces}), "function")
    calls = sum(run.calls[trace.id] for trace in traces)
    replayed = f"{len(run.of(Replayed))} of {count(calls, 'call')} replayed"
    if run.from_disk and not run.of(ReplayStarted):
        replayed = "the calls saved on disk were replayed without your Python"
    checked = f"Checked {functions}, {count(len(traces), 'trace')} and {gradients}; {replayed}.{_exceptions(run)}"
    if run.unreplayed:
        checked += " `tftrace replay LOG` would say more, from the calls saved beside the log."
    return checked


def _exceptions(run: Run) -> str:
    """Returns a sentence on each exception that no finding is about, so that none goes unmentioned."""
    explained = set()
    for event in run.of(Raised):
        if event.trace is not None and run.is_explained(event.trace):
            explained.add(event.failure.type)
    for trace in run.traces.values():
        if trace.failure and _has_finding(run, trace):
            explained.add(trace.failure.type)
    sentences: dict[str, str] = {}
    for event in run.of(Raised):
        error = event.failure.type
        if error not in explained and (event.left_block or error != _END_OF_DATA):
            what = "The block ended with" if event.left_block else f"A call of {event.function} raised"
            sentences.setdefault(error, f" {what} {error} at {quoted(event.failure.location)}.")
    return "".join(list(sentences.values())[:_MOST_EXCEPTIONS])


def _has_finding(run: Run, failed: Trace) -> bool:
    is_suspect = failed.failure is not None and failed.failure.problem is not None
    is_cleared = run.is_cleared(Kind.TRACE_ERROR, failed.id, failed.function)
    return run.is_explained(failed.id) or (is_suspect and not is_cleared)
