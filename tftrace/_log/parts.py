"""Picks events out of a run: by type, by section or by steps."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar, Union, cast

from tftrace._log import evidence
from tftrace._log.comparison import Fit, ForwardPass, Hints, Pipeline
from tftrace._log.events import (
    Call,
    Dropped,
    Event,
    Gradient,
    InternalError,
    SavedCall,
    Section,
    Started,
    Trace,
    Unchecked,
    Watching,
)

E = TypeVar("E", bound=Event)
# These describe the recording as a whole, so every part keeps them.
_CONTEXT = (Started, Watching, Dropped, Unchecked, InternalError, evidence.ReplayStarted, evidence.NotReplayed)
_ABOUT_A_TRACE = (SavedCall, evidence.Replayed, evidence.Cleared, evidence.Evidence)


class EventsByType:
    """Sorts events by their type once, for readers that ask for one type again and again."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._by_type: defaultdict[type, list[Event]] = defaultdict(list)
        for event in events:
            self._by_type[type(event)].append(event)

    def of(self, event_type: type[E]) -> list[E]:
        """Returns the events of one type, in order. The list is shared, so do not change it."""
        return cast(list[E], self._by_type[event_type])


def select(events: list[Event], selector: Union[str, slice]) -> list[Event]:
    """Returns a part's own events, with the traces that served it and what replays found about it."""
    if isinstance(selector, str):
        own = _section(events, selector)
    elif isinstance(selector, slice):
        own = _steps(events, selector)
    else:
        raise TypeError(f"index a log by a section name or a range of steps such as [10:20], not by {selector!r}")
    own = [event for event in own if not isinstance(event, _ABOUT_A_TRACE)]
    orders = {event.order for event in own}
    if isinstance(selector, slice):
        orders |= _setup_before(events, own)
    steps = {event.step for event in own}
    traces = {event.trace for event in own if isinstance(event, Call)}
    traces |= {event.id for event in own if isinstance(event, Trace)}

    def belongs(event: Event) -> bool:
        if isinstance(event, evidence.Evidence) and event.trace is None:
            return event.at_step in steps
        if isinstance(event, _ABOUT_A_TRACE):
            return event.trace in traces
        return event.order in orders or isinstance(event, _CONTEXT) or (isinstance(event, Trace) and event.id in traces)

    return [event for event in events if belongs(event)]


def _setup_before(events: list[Event], own: list[Event]) -> set[int]:
    """Returns the orders of the events that describe a training which was under way when a range of steps began."""
    first = next((event for event in own if isinstance(event, Gradient)), None)
    if first is None:
        return set()
    passes = [event for event in own if isinstance(event, ForwardPass) and event.order < first.order]
    if any(forward.site == first.site.id for forward in passes):
        return set()
    orders = set()
    for event in events:
        if not isinstance(event, (ForwardPass, Fit, Hints, Pipeline)) or event.order >= first.order:
            continue
        # A call of fit says nothing about a loop that came after it.
        if not isinstance(event, Fit) or first.site.location in (None, event.location) or first.site.in_graph:
            orders.add(event.order)
    return orders


def _section(events: list[Event], name: str) -> list[Event]:
    own, depth = [], 0
    for event in events:
        marks = isinstance(event, Section) and event.name == name
        if marks or depth:
            own.append(event)
        if isinstance(event, Section) and marks:
            depth += 1 if event.opens else -1
    if not own:
        known = sorted({event.name for event in events if isinstance(event, Section)})
        raise KeyError(f"no section named {name!r}; known sections: {', '.join(known) or 'none'}")
    return own


def _steps(events: list[Event], steps: slice) -> list[Event]:
    if steps.step not in (None, 1):
        raise ValueError("a range of steps cannot have a stride")
    last = max((event.step for event in events), default=0)
    start, stop, _ = steps.indices(last)
    return [event for event in events if start <= event.step and (steps.stop is None or event.step < stop)]
