"""One run's events, indexed for the questions that findings ask."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Optional, TypeVar

from tftrace._log import evidence
from tftrace._log.events import Call, Event, Occasion, Progress, SavedCall, Section, Trace
from tftrace._log.kinds import Kind

E = TypeVar("E", bound=Event)
_FROM_REPLAY = (evidence.ReplayStarted, evidence.Replayed, evidence.Cleared, evidence.Evidence, evidence.NotReplayed)


class Run:
    """The events of one log by type, without those of a replay that a later one has superseded."""

    def __init__(self, events: list[Event]) -> None:
        self._by_type: defaultdict[type, list] = defaultdict(list)
        live: list[Event] = []
        # The events of the latest `tftrace replay`. It ran no Python, so it settles nothing about any.
        self.from_disk: list[Event] = []
        # The calls on disk that no replay has had.
        self.unreplayed: list[SavedCall] = []
        latest = live
        for event in events:
            if isinstance(event, evidence.ReplayStarted):
                latest = self.from_disk if event.from_disk else live
                latest.clear()
                self.unreplayed.clear()
            elif isinstance(event, SavedCall) and event.file and event.occasion is not Occasion.FINDING:
                self.unreplayed.append(event)
            (latest if isinstance(event, _FROM_REPLAY) else self._by_type[type(event)]).append(event)
        for event in live:
            self._by_type[type(event)].append(event)
        self.traces = {trace.id: trace for trace in self.of(Trace)}
        self.calls: Counter[Optional[int]] = Counter(call.trace for call in self.of(Call))
        totals = self.of(Progress)[-1].calls_by_trace if self.of(Progress) else {}
        for trace, count in totals.items():
            # Totals cover the whole recording, and a part of it must not claim them.
            if trace in self.traces and (self.traces[trace].for_dataset or not self.of(Section)):
                self.calls[trace] = max(count, self.calls[trace])
        self._cleared = {(event.kind, event.trace, event.subject) for event in self.of(evidence.Cleared)}
        self._explained = {event.trace for event in self.of(evidence.Evidence) if not event.cause.is_note}
        self._by_type[evidence.Evidence] += [event for event in self.from_disk if isinstance(event, evidence.Evidence)]

    def of(self, event_type: type[E]) -> list[E]:
        return self._by_type.get(event_type, [])

    def evidence_of(self, kind: Kind) -> list[evidence.Evidence]:
        return [event for event in self.of(evidence.Evidence) if event.kind is kind]

    def untested_traces(self) -> Iterator[tuple[Trace, Trace]]:
        """Each trace, after its outermost one, where that served several calls and no replay found a cause in it."""
        for trace in self.traces.values():
            root = self._root_of(trace)
            if self.calls[root.id] >= 2 and not self.is_explained(root.id):
                yield root, trace

    def _root_of(self, trace: Trace) -> Trace:
        """The outermost trace that this one was made in."""
        for _ in self.traces:
            if trace.parent not in self.traces or self.calls[trace.id]:
                break
            trace = self.traces[trace.parent]
        return trace

    def is_keras_stage(self, trace: Optional[int]) -> bool:
        return trace in self.traces and self.traces[trace].is_keras_stage

    def is_cleared(self, kind: Kind, trace: int, subject: str) -> bool:
        return (kind, trace, subject) in self._cleared

    def is_explained(self, trace: int) -> bool:
        """A replay found a cause in this trace, so its other suspects could not be tested apart."""
        return trace in self._explained
