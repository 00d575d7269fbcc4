"""rounding: graph and eager differ, by no more than another correct kernel might."""

from collections.abc import Iterator

from tftrace._explain.finding import NOTE, Finding
from tftrace._explain.proof import Fix
from tftrace._explain.run import Run
from tftrace._explain.wording import listed
from tftrace._log.evidence import Agreement, Replayed
from tftrace._log.kinds import Kind


def findings(run: Run) -> Iterator[Finding]:
    rounded = [
        event for event in run.of(Replayed) if event.outcome is Agreement.ROUNDING and not run.is_explained(event.trace)
    ]
    if not rounded:
        return
    first, names = rounded[0], listed(dict.fromkeys(event.function for event in rounded))
    example = "" if first.largest is None else f" (for one, by {first.largest:.1e} in {first.largest_in})"
    location = None
    if first.trace in run.traces:
        trace = run.traces[first.trace]
        location = trace.definition if trace.user_defined else trace.call_site
    yield Finding(
        kind=Kind.ROUNDING.value,
        severity=NOTE,
        subject=first.function,
        message=f"Graph and eager differ in their last bits in {names}{example}. That is within the measured rounding "
        "of the same ops, but over many steps it lets two runs drift apart.",
        fix=Fix("Nothing. Compare such runs with a tolerance, and over few steps."),
        location=location,
    )
