"""Turns the events of a format 1 log into today's. What format 1 did not record is worked out as it was then."""

import re
from collections import defaultdict
from typing import Optional

import msgspec

from tftrace._log import evidence
from tftrace._log.events import Event, Gradient, GradientSite, Holder, Source, StateAccess, StateChange, Trace
from tftrace._log.evidence import Agreement, Obstacle, Unrecorded
from tftrace._log.format_1 import records
from tftrace._log.format_1.causes import cause_of, parsed
from tftrace._log.trace_problems import problem_of

_NOT_COMPILED = "Grappler and XLA were not checked"
# By words of the reason. Any other reason was about sampling.
_OBSTACLES = {
    _NOT_COMPILED: Obstacle.NOT_COMPILED,
    "the replay stopped": Obstacle.STOPPED,
    "the time budget ran out": Obstacle.OUT_OF_TIME,
    "the replay was interrupted": Obstacle.OUT_OF_TIME,
    "cannot be compared": Obstacle.UNREPEATABLE,
    "cannot be made the same": Obstacle.UNREPEATABLE,
}


class Upgrade:
    """Upgrades the events of one file, in order."""

    def __init__(self) -> None:
        self._changed_paths: defaultdict[Optional[int], dict[str, None]] = defaultdict(dict)
        self._latest_traces: dict[str, int] = {}
        self._not_compiled: set[str] = set()
        self._sites: dict[GradientSite, GradientSite] = {}
        self._variables: dict[str, int] = {}

    def event(self, old: Event) -> Event:
        """Raises ValueError for evidence that format 1 never wrote."""
        if isinstance(old, Trace):
            self._latest_traces[old.function] = old.id
            return _trace(old)
        if isinstance(old, StateChange):
            self._changed_paths[old.trace][old.read.path] = None
            return _state_change(old)
        if isinstance(old, Gradient):
            return msgspec.structs.replace(old, site=self._site(old.site))
        if isinstance(old, evidence.ReplayStarted):
            self._not_compiled.clear()
        if isinstance(old, records.Replayed):
            return _stamped_like(old, self._replayed(old))
        if isinstance(old, records.NotReplayed):
            return _stamped_like(old, self._not_replayed(old))
        if isinstance(old, records.Evidence):
            return _stamped_like(old, self._evidence(old))
        return old

    def _site(self, old: GradientSite) -> GradientSite:
        if old not in self._sites:
            self._sites[old] = msgspec.structs.replace(old, sources=tuple(map(self._source, old.sources)))
        return self._sites[old]

    def _source(self, old: Source) -> Source:
        """Format 1 knew a variable by its name, where it had one of its own."""
        if old.name.startswith(("Variable", "source ", "argument ")):
            return old
        return msgspec.structs.replace(old, variable=self._variables.setdefault(old.name, len(self._variables)))

    def _replayed(self, old: records.Replayed) -> Event:
        size, _, result = old.detail.partition(" in ")
        compiled = old.function not in self._not_compiled
        outcome = Agreement(old.outcome)
        return evidence.Replayed(
            old.trace, old.function, outcome, compiled=compiled, largest=parsed(float, size), largest_in=result
        )

    def _not_replayed(self, old: records.NotReplayed) -> Event:
        obstacle = next((obstacle for words, obstacle in _OBSTACLES.items() if words in old.reason), Obstacle.SAMPLED)
        if obstacle is Obstacle.NOT_COMPILED:
            self._not_compiled.add(old.subject)
        # Format 1 has an error's message inside the reason, where `omit` would not find it.
        with_message = re.fullmatch(r"(.*? raises \w+): (.*)", old.reason, re.DOTALL)
        reason, detail = with_message.groups() if with_message else (old.reason, "")
        return evidence.NotReplayed(old.subject, reason, obstacle, self._latest_traces.get(old.subject), detail=detail)

    def _evidence(self, old: records.Evidence) -> Event:
        return evidence.Evidence(
            cause=cause_of(old, self._changed_paths[old.trace]),
            basis=Unrecorded(old.confirmed),
            function=old.function,
            trace=old.trace,
            location=old.location,
            related=old.related,
            differences=old.differences,
            at_step=old.at_step,
        )


def repair(record: object) -> None:
    """Format 1 wrote null for the function of a line in a lambda that raised, and then refused its own file."""
    if isinstance(record, dict):
        if "line" in record and record.get("function", "") is None:
            record["function"] = "<lambda>"
        for value in record.values():
            repair(value)
    elif isinstance(record, list):
        for item in record:
            repair(item)


def _trace(old: Trace) -> Trace:
    failure = old.failure
    if failure is not None:
        failure = msgspec.structs.replace(failure, problem=problem_of(failure.type, failure.message))
    changes = tuple(
        msgspec.structs.replace(change, is_number=change.how == "value" and change.after.lstrip("-")[:1].isdigit())
        for change in old.changes
    )
    return msgspec.structs.replace(
        old,
        failure=failure,
        changes=changes,
        writes=tuple(map(_write, old.writes)),
        # Keras's functions were named as "fit/one_step" is.
        for_user=old.user_defined or "/" in old.function,
    )


def _state_change(old: StateChange) -> StateChange:
    differs = old.value != old.read.value or old.value.startswith("array")
    holder = Holder.TRAINABLE_FLAG if old.read.path.endswith(".trainable") else Holder.NUMBERS
    return msgspec.structs.replace(old, differs=differs, holder=holder)


def _write(old: StateAccess) -> StateAccess:
    return msgspec.structs.replace(old, changed=old.before != old.value)


def _stamped_like(old: Event, new: Event) -> Event:
    return msgspec.structs.replace(new, **{name: getattr(old, name) for name in Event.__struct_fields__})
