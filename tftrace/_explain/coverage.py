"""Says how far an explanation went, so that silence does not pass for agreement."""

from collections.abc import Iterator

from tftrace._explain.explanation import Gap
from tftrace._explain.run import Run
from tftrace._explain.wording import count, listed
from tftrace._log.events import Dropped, Gradient, InternalError, Unchecked
from tftrace._log.evidence import NotReplayed, Replayed, ReplayStarted


def gaps(run: Run) -> Iterator[Gap]:
    yield from (Gap(event.subject, event.reason) for event in run.of(Unchecked))
    yield from (Gap(event.subject, event.reason) for event in run.of(NotReplayed))
    for error in run.of(InternalError):
        yield Gap(f"tftrace's own {error.where}", f"it failed with {error.failure.type}: {error.failure.message[:200]}")
    for what, dropped in {event.what: event for event in run.of(Dropped)}.items():
        yield Gap(what, f"{dropped.count:,} were dropped ({dropped.reason})")
    for trace in run.traces.values():
        if not trace.observed and (trace.user_defined or "/" in trace.function):
            reason = "it was traced before the block, so the Python state that it read is not guarded"
            yield Gap(trace.function, reason + ("" if run.of(Gradient) else ", and no gradient inside it is recorded"))
    served = [trace.function for trace in run.traces.values() if run.calls[trace.id]]
    if served and not run.of(ReplayStarted):
        yield Gap(listed(dict.fromkeys(served)), "not replayed, so nothing compared its results with eager execution")


def summary(run: Run) -> str:
    served = [trace for trace in run.traces.values() if run.calls[trace.id] or (trace.failure and trace.parent is None)]
    # TensorFlow runs functions of its own, such as the one that initialises variables.
    replayed_traces = {event.trace for event in run.of(Replayed)}
    served = [trace for trace in served if trace.user_defined or "/" in trace.function or trace.id in replayed_traces]
    gradients = count(len(run.of(Gradient)), "gradient")
    if not served:
        return f"No graph ran. Checked {gradients}."
    functions = count(len({trace.function_id for trace in served}), "function")
    calls = sum(run.calls[trace.id] for trace in served)
    replayed = f"{len(run.of(Replayed))} of {count(calls, 'call')} replayed"
    return f"Checked {functions}, {count(len(served), 'trace')} and {gradients}; {replayed}."
