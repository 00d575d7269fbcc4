"""A call that raised before its graph ran: does the same call work eagerly?"""

import functools
from collections.abc import Iterator
from typing import Optional

from tftrace._explain.trace_errors import is_graph_only
from tftrace._log.events import Location, StateAccess
from tftrace._replay.bench import Bench
from tftrace._replay.differences import error_text
from tftrace._replay.python_path import before_tracing, retrace
from tftrace._replay.stops import Stop
from tftrace._state import places, syntax
from tftrace._state.observer import Write
from tftrace._state.saved import Saved

_CACHED = type(functools.cache(id))


def examine(bench: Bench) -> None:
    traced = bench.traced
    failure = traced.event.failure
    assert failure is not None
    subject = bench.subject(traced.witnesses[0])
    is_leak = failure.type == "InaccessibleTensorError" or "out of scope" in failure.message
    stores = list(_stores_of_tensors(bench)) if is_leak else []
    state = [*before_tracing(traced), *((store.route, store.before) for store in stores)]
    eager = bench.eager(subject, state, after_failure=True)
    if eager.stop:
        raise eager.stop
    if eager.error:
        other = places.failure_of(eager.error)
        if is_graph_only(failure) or (other.type != failure.type and other.location != failure.location):
            raise Stop(f"eagerly it {error_text(eager.error)}")
        bench.clear("trace-error", traced.event.function)
        return
    tracer = retrace(bench, subject)[0].tracer
    assert tracer is not None
    staged, location = [places.locate(spot) for spot in tracer.staged], failure.location
    step = subject.witness.step
    if location and syntax.raises(location.file, location.line) and tracer.staged_at_raise:
        condition = places.locate(tracer.staged_at_raise[0])
        bench.report(
            "control-flow",
            "raise",
            location.source,
            location,
            related=[condition],
            step=step,
            condition=condition.source,
        )
        return
    leak = _leak(stores, tracer.staged) if is_leak else None
    related = [leak[1] if leak else None, *staged[-1:], traced.event.call_site]
    bench.report(
        "trace-error", "failure", traced.event.function, location, related=related, step=step, leaked=leak and leak[0]
    )


def _stores_of_tensors(bench: Bench) -> Iterator[Write]:
    """Where this trace or an earlier one may have left a symbolic tensor, and what eager code would find there."""
    latest_first = [bench.traced, *reversed(bench.recorded.traces)]
    yield from (write for traced in latest_first for write in traced.writes if write.access.holds_tensor)
    for guard in (guard for traced in latest_first for guard in traced.reads):
        if type(guard.traced.value) is _CACHED and hasattr(guard.traced.value.__wrapped__, "__code__"):
            uncached = guard.traced.value.__wrapped__
            access = StateAccess(f"the cache of {guard.access.path}", "", places.locate_code(uncached.__code__))
            yield Write(guard.route, Saved(uncached), access)


def _leak(stores: list[Write], staged: dict) -> Optional[tuple[str, Location]]:
    """The Python container through which a tensor left the loop, branch or function that made it."""
    if stores:
        return stores[0].access.path, stores[0].access.location
    for file, line, function in staged:
        for name, at in syntax.mutations_under(file, line):
            return name, places.locate((file, at, function))
    return None
