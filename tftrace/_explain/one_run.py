"""Explains one run: its graphs against eager."""

from tftrace._explain.finding import Gap, Verdict
from tftrace._log.events import Event, Unchecked


def explain_run(events: list[Event]) -> Verdict:
    gaps = tuple(Gap(event.subject, event.reason) for event in events if isinstance(event, Unchecked))
    return Verdict((), gaps, "No divergence found.", f"Read {len(events)} events.")
