"""A call that raised before its graph ran: does the same call work eagerly?"""

from typing import Optional

from tftrace._explain.trace_errors import is_graph_only
from tftrace._log.events import Location
from tftrace._replay.bench import Bench
from tftrace._replay.differences import error_text
from tftrace._replay.python_path import before_tracing, retrace
from tftrace._replay.stops import Stop
from tftrace._state import places, syntax


def examine(bench: Bench) -> None:
    traced = bench.traced
    failure = traced.event.failure
    assert failure is not None
    subject = bench.subject(traced.witnesses[0])
    eager = bench.eager(subject, before_tracing(traced), after_failure=True)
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
    leak = _leak(bench, tracer.staged, failure.type, failure.message)
    related = [leak[1] if leak else None, *staged[-1:], traced.event.call_site]
    bench.report(
        "trace-error", "failure", traced.event.function, location, related=related, step=step, leaked=leak and leak[0]
    )


def _leak(bench: Bench, staged: dict, error_type: str, message: str) -> Optional[tuple[str, Location]]:
    """The Python container through which a tensor left the loop or branch that made it."""
    if error_type != "InaccessibleTensorError" and "out of scope" not in message:
        return None
    for write in bench.traced.all_writes():
        if write.access.holds_tensor:
            return write.access.path, write.access.location
    for file, line, function in staged:
        for name, at in syntax.mutations_under(file, line):
            return name, places.locate((file, at, function))
    return None
