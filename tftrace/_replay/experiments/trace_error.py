"""trace-error: a call raised before its graph ran. Does the same call work eagerly?"""

import functools
from collections.abc import Iterator
from typing import Optional

from tftrace._compat import functions
from tftrace._compat.aliases import Operation
from tftrace._log import causes
from tftrace._log.basis import Observation
from tftrace._log.causes import Cause
from tftrace._log.events import Location, StateAccess
from tftrace._log.kinds import Kind
from tftrace._log.trace_problems import GRAPH_ONLY, TraceProblem
from tftrace._replay.engine.comparison import error_text
from tftrace._replay.engine.executors import EagerPython
from tftrace._replay.engine.follower import PythonFollower
from tftrace._replay.engine.lost_rank import op_that_lost_rank
from tftrace._replay.engine.replayer import Replayer
from tftrace._replay.engine.stops import Stop
from tftrace._replay.experiments.reporter import Reporter
from tftrace._state import places, syntax
from tftrace._state.observer import Write
from tftrace._state.places import Spot
from tftrace._state.saved import Saved
from tftrace._witness.recorded import Recorded
from tftrace._witness.traces import TraceFacts

_CACHED_FUNCTION = type(functools.cache(id))


def refused_call(replayer: Replayer, reporter: Reporter, recorded: Recorded) -> None:
    trace = replayer.trace
    failure = trace.event.failure
    assert failure is not None
    call = replayer.prepare(trace.witnesses[0])
    is_leak = failure.problem is TraceProblem.LEAKED_TENSOR
    stores = list(_stores_of_tensors(trace, recorded)) if is_leak else []
    state = [*replayer.state_before_tracing(), *((store.route, store.before) for store in stores)]
    eager = replayer.run(call, EagerPython(call, after_failed_trace=True), state)
    if eager.stop:
        raise eager.stop
    if eager.error:
        other = places.failure_of(eager.error)
        if failure.problem in GRAPH_ONLY or (other.type != failure.type and other.location != failure.location):
            raise Stop(f"eagerly it {error_text(eager.error)}")
        reporter.clear(Kind.TRACE_ERROR, trace.event.function)
        return
    tracing, location = replayer.retrace(call).tracing.python, failure.location
    staged = list(tracing.staged)
    cause: Cause
    related: list[Optional[Location]]
    if location and syntax.raises(location.file, location.line) and tracing.staged_at_raise:
        condition = places.locate(tracing.staged_at_raise[0])
        cause, related = causes.RaiseInBranch(location.source, condition.source), [condition]
    elif failure.problem is TraceProblem.UNKNOWN_SIZE and (lost := _lost_rank(tracing, location)):
        cause, related = causes.TraceFailed(rank_lost_by=lost.type), [location, trace.event.call_site]
        location = places.user_location(functions.op_stack(lost)) or location
    else:
        container, stored_at = _leak(stores, staged) if is_leak else (None, None)
        cause = causes.TraceFailed(container)
        related = [stored_at, *map(places.locate, staged[-1:]), trace.event.call_site]
    step = call.witness.step
    reporter.report(cause, Observation(), location, related=related, step=step, made_up_input=call.is_made_up)


def _lost_rank(tracing: PythonFollower, raised_at: Optional[Location]) -> Optional[Operation]:
    tensor = None if raised_at is None else tracing.unknown_ranks.get((raised_at.file, raised_at.line))
    return None if tensor is None else op_that_lost_rank(tensor)


def _stores_of_tensors(failed: TraceFacts, recorded: Recorded) -> Iterator[Write]:
    """Where this trace or an earlier one may have left a symbolic tensor, and what eager code would find there."""
    latest_first = [failed, *reversed(recorded.traces)]
    yield from (write for trace in latest_first for write in trace.writes if write.access.holds_tensor)
    for read in (read for trace in latest_first for read in trace.reads):
        uncached = read.traced.value.__wrapped__ if type(read.traced.value) is _CACHED_FUNCTION else None
        if uncached is not None and hasattr(uncached, "__code__"):
            access = StateAccess(f"the cache of {read.access.path}", "", places.locate_code(uncached.__code__))
            yield Write(read.route, Saved(uncached), access)


def _leak(stores: list[Write], staged: list[Spot]) -> tuple[Optional[str], Optional[Location]]:
    """The Python container through which a tensor left the loop, branch or function that made it."""
    if stores:
        return stores[0].access.path, stores[0].access.location
    for file, line, function in staged:
        for name, at in syntax.mutations_under(file, line):
            return name, places.locate((file, at, function))
    return None, None
