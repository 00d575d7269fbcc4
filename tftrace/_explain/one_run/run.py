"""Indexes one run's events for the questions that findings ask."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Optional

from tftrace._explain.finding import Finding
from tftrace._explain.wording import listed
from tftrace._log import evidence, health
from tftrace._log.causes import CAUSE_TYPES
from tftrace._log.events import Call, Event, Location, Occasion, Progress, SavedCall, Section, Trace
from tftrace._log.evidence import Evidence
from tftrace._log.kinds import Kind
from tftrace._log.parts import EventsByType

_FROM_REPLAY = (evidence.ReplayStarted, evidence.Replayed, evidence.Cleared, evidence.Evidence, evidence.NotReplayed)
_RESULTS = (evidence.Replayed, evidence.Cleared, evidence.Evidence)
_KINDS_WITH_SCRIPTS = tuple(dict.fromkeys(cause.kind.value for cause in CAUSE_TYPES if cause.fits_a_script))


class Run(EventsByType):
    """Holds the events of one log by type, without those of a replay that a later one has superseded."""

    def __init__(self, events: list[Event]) -> None:
        self.events = events
        # The calls on disk that no replay has run.
        self.unreplayed = _unreplayed_calls(events)
        replays = _replays_in(events)
        live = _what_stands([replay for replay in replays if not replay.from_disk])
        # The events of `tftrace replay`. It ran no Python, so it settles nothing about any.
        self.from_disk = _what_stands([replay for replay in replays if replay.from_disk])
        recording = [event for event in events if not isinstance(event, _FROM_REPLAY)]
        causes_from_disk = [event for event in self.from_disk if isinstance(event, evidence.Evidence)]
        super().__init__([*recording, *live, *causes_from_disk])
        self.traces = {trace.id: trace for trace in self.of(Trace)}
        self.calls: Counter[Optional[int]] = Counter(call.trace for call in self.of(Call))
        totals = self.of(Progress)[-1].calls_by_trace if self.of(Progress) else {}
        for trace, count in totals.items():
            # Totals cover the whole recording, and a part of it must not claim them.
            if trace in self.traces and (self.traces[trace].for_dataset or not self.of(Section)):
                self.calls[trace] = max(count, self.calls[trace])
        self._cleared = {(event.kind, event.trace, event.subject) for event in self.of(evidence.Cleared)}
        live_causes = [event for event in live if isinstance(event, evidence.Evidence)]
        self._explained = {event.trace for event in live_causes if not event.cause.is_note}

    @functools.cached_property
    def trainings(self) -> list[health.Training]:
        return health.trainings_in(self.events)

    @functools.cached_property
    def last_call_time(self) -> float:
        return max((call.time for call in self.of(Call)), default=0.0)

    def line_of(self, trace_id: Optional[int]) -> Optional[Location]:
        """Returns where the user wrote a trace's function, or else where they called it."""
        if trace_id not in self.traces:
            return None
        trace = self.traces[trace_id]
        return trace.definition if trace.user_defined else trace.call_site

    def evidence_of(self, kind: Kind) -> list[evidence.Evidence]:
        return [event for event in self.of(evidence.Evidence) if event.kind is kind]

    def untested_traces(self) -> Iterator[tuple[Trace, Trace]]:
        """Yields (outermost trace, trace) wherever the outermost served several calls and no replay found a cause."""
        for trace in self.traces.values():
            root = self._root_of(trace)
            if self.calls[root.id] >= 2 and not self.is_explained(root.id):
                yield root, trace

    def _root_of(self, trace: Trace) -> Trace:
        """Returns the outermost trace that this one was made in."""
        for _ in self.traces:
            if trace.parent not in self.traces or self.calls[trace.id]:
                break
            trace = self.traces[trace.parent]
        return trace

    def is_keras_stage(self, trace: Optional[int]) -> bool:
        return trace in self.traces and self.traces[trace].is_keras_stage

    def is_cleared(self, kind: Kind, trace: int, subject: str) -> bool:
        """Tells whether an experiment showed that this suspect changes nothing."""
        return (kind, trace, subject) in self._cleared

    def is_explained(self, trace: Optional[int]) -> bool:
        """Tells whether a replay found a cause in this trace. Its other suspects could then not be tested apart."""
        return trace in self._explained


def _unreplayed_calls(events: list[Event]) -> list[SavedCall]:
    calls: list[SavedCall] = []
    for event in events:
        if isinstance(event, evidence.ReplayStarted):
            calls.clear()
        elif isinstance(event, SavedCall) and event.file and event.occasion not in (Occasion.FINDING, Occasion.STEP):
            calls.append(event)
    return calls


class _Replay(NamedTuple):
    """Holds the events of one replay."""

    from_disk: bool
    # How many calls and traces the recording had by then.
    recorded: int
    events: list[Event]


def _replays_in(events: list[Event]) -> list[_Replay]:
    replays: list[_Replay] = []
    recorded = 0
    for event in events:
        if isinstance(event, (Call, Trace)):
            recorded += 1
        elif isinstance(event, evidence.ReplayStarted):
            replays.append(_Replay(event.from_disk, recorded, [event]))
        elif isinstance(event, _FROM_REPLAY):
            if not replays:
                replays.append(_Replay(False, recorded, []))
            replays[-1].events.append(event)
    return replays


def _what_stands(replays: list[_Replay]) -> list[Event]:
    """Returns the events of the latest replay, and what earlier ones showed about whatever it did not reach."""
    standing: list[Event] = []
    for earlier, replay in zip([None, *replays], replays):
        results = [event for event in replay.events if isinstance(event, _RESULTS)]
        reached = {event.trace for event in results}
        found = {_subject(event) for event in results if isinstance(event, evidence.Evidence)}
        gaps = [event for event in replay.events if isinstance(event, evidence.NotReplayed)]
        was_cut_short = any(gap.obstacle.cut_it_short for gap in gaps)
        # An earlier agreement says nothing about calls that came after it.
        has_same_calls = earlier is not None and earlier.recorded == replay.recorded
        kept: list[Event] = []
        for event in standing:
            if isinstance(event, evidence.Evidence):
                if _subject(event) not in found and (was_cut_short or event.trace not in reached):
                    kept.append(event)
            elif isinstance(event, (evidence.Replayed, evidence.Cleared, evidence.NotReplayed)):
                is_unreached = event.trace is not None and event.trace not in reached
                if has_same_calls and is_unreached and _is_news(event, gaps):
                    kept.append(event)
        standing = [*replay.events, *kept]
    return standing


def _subject(found: evidence.Evidence) -> object:
    return found.kind, found.trace, found.location


def _is_news(event: Event, later_gaps: list[evidence.NotReplayed]) -> bool:
    """Tells whether an earlier event still matters. A later reason for leaving a trace out replaces an earlier one."""
    return not isinstance(event, evidence.NotReplayed) or all(gap.trace != event.trace for gap in later_gaps)


def evidence_for_script(run: Run, finding: Finding) -> Optional[Evidence]:
    """Returns the evidence behind a finding, if its cause needs none of the user's Python."""
    for event in run.of(Evidence):
        if event.cause.fits_a_script and (event.kind.value, event.location) == (finding.kind, finding.location):
            return event
    return None


def why_no_script(finding: Finding) -> str:
    """Says why a finding cannot become a reproducer."""
    opening = f"this {finding.kind} finding cannot become a script"
    if finding.kind not in _KINDS_WITH_SCRIPTS:
        return f"{opening}: only findings of the kinds {listed(_KINDS_WITH_SCRIPTS, most=9)} can"
    if finding.kind == Kind.WRONG_GRADIENT:
        return f"{opening}: it lies in your own Python, and only the gradient of a fused op can"
    return f"{opening}: no replay of this log has shown it; explain with replay on, or run tftrace replay"
