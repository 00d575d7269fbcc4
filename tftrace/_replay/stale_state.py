"""Finds the first call at which a changed value makes eager code act differently."""

import time
from collections import defaultdict
from typing import Any, Optional

from tftrace._replay.bench import Bench
from tftrace._replay.differences import Gap
from tftrace._replay.outcome import Outcome
from tftrace._state import places
from tftrace._witness.calls import Witness
from tftrace._witness.traces import Read

# After this long, the remaining moments of a history are sampled, not all tried.
_EXHAUSTIVE_SECONDS = 5.0
Group = list[Read]


def examine(bench: Bench) -> None:
    search = _Search(bench)
    changed = _groups([guard for guard in bench.traced.reads if guard.history])
    # Those listed first are ruled out first, so one item is blamed and not the whole container that holds it.
    groups = sorted(changed, key=lambda group: not _contains(group, changed))
    while groups:
        found = search.first_difference(groups)
        if found is None:
            break
        call, last_clean = found
        guilty = list(groups)
        for group in groups if len(groups) > 1 else ():
            rest = [other for other in guilty if other is not group]
            if rest and search.gaps(rest, call):
                guilty = rest
        _report(bench, guilty, call, last_clean, search.gaps(guilty, call))
        groups = [group for group in groups if group not in guilty and not _contains(group, guilty)]
    for group in groups if not search.stopped else ():
        for guard in group:
            bench.clear("stale-state", guard.access.path)
    if groups and not search.stopped and not search.tried_all:
        paths = ", ".join(group[0].access.path for group in groups[:5])
        bench.skip(f"{paths} took too many values to try each; those tried changed nothing")


def _groups(guards: list[Read]) -> list[Group]:
    """One slot read in several places is one cause, and so is a setting that Keras hands down to sublayers."""
    grouped: defaultdict[Any, Group] = defaultdict(list)
    for guard in guards:
        slot = guard.route.slots()[-1].identity
        grouped[slot if not guard.is_keras_setting else (guard.name, guard.history[0].call)].append(guard)
    return list(grouped.values())


def _contains(group: Group, others: list[Group]) -> bool:
    """Whether the group guards a container of which one of the others guards an item."""
    holders = {id(other[0].route.slots()[-1].holder) for other in others if other is not group}
    return any(id(part.container) in holders for part in group[0].traced.contents)


def _moment(guard: Read, call: int) -> Any:
    return next((moment for moment in reversed(guard.history) if moment.call <= call), None)


class _Search:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._as_traced: dict[Witness, Outcome] = {}
        self.stopped = False
        self.tried_all = True

    def gaps(self, groups: list[Group], call: int) -> list[Gap]:
        """A value may matter for some inputs only, so the first changes are tried on more than one."""
        witnesses = sorted(
            self._bench.traced.witnesses, key=lambda witness: (witness.call < call, abs(witness.call - call))
        )
        thorough = any(
            call == moment.call for group in groups for moment in [*group[0].history[:3], group[0].history[-1]]
        )
        for witness in dict.fromkeys([*witnesses[:3], witnesses[-1]] if thorough else witnesses[:1]):
            if gaps := self._gaps_on(witness, groups, call):
                return gaps
        return []

    def _gaps_on(self, witness: Witness, groups: list[Group], call: int) -> list[Gap]:
        bench = self._bench
        subject = bench.subject(witness)
        if witness not in self._as_traced:
            self._as_traced[witness] = bench.eager(subject)
        moments = [(guard, _moment(guard, call)) for group in groups for guard in group]
        changed = bench.eager(subject, [(guard.route, moment.value) for guard, moment in moments if moment])
        if changed.stop or self._as_traced[witness].stop:
            self.stopped = True
            return []
        return bench.apart(changed, self._as_traced[witness])

    def first_difference(self, groups: list[Group]) -> Optional[tuple[int, Optional[int]]]:
        """The call, and the last one before it that was tried and found the same."""
        guards = [guard for group in groups for guard in group]
        calls = sorted({moment.call for guard in guards for moment in guard.history})
        whole = all(guard.history_is_whole and guard.traced.complete for guard in guards)
        self.tried_all = whole
        clean, index, stride, started = -1, 0, 1, time.monotonic()
        while not self.gaps(groups, calls[index]):
            if index == len(calls) - 1 or self.stopped:
                return None
            if time.monotonic() - started > _EXHAUSTIVE_SECONDS:
                stride, self.tried_all = stride * 2, False
            clean, index = index, min(index + stride, len(calls) - 1)
        while index - clean > 1:
            middle = (clean + index) // 2
            clean, index = (clean, middle) if self.gaps(groups, calls[middle]) else (middle, index)
        return calls[index], calls[clean] if clean >= 0 and not whole and calls[clean] < calls[index] - 1 else None


def _report(
    bench: Bench,
    groups: list[Group],
    call: int,
    last_clean: Optional[int],
    gaps: list[Gap],
) -> None:
    guards = [guard for group in groups for guard in group if _moment(guard, call)]
    # A layer's own setting reads better than its variables' copies of it.
    guard = min(guards, key=lambda guard: (guard.is_keras_setting, "/" in guard.access.path))
    moment, write = _moment(guard, call), guard.written_at
    in_keras = guard.is_keras_setting
    others = [group[0].access.path for group in groups if guard not in group]
    bench.report(
        "stale-state",
        "setting" if in_keras else "value",
        guard.access.path,
        write if in_keras and write else guard.access.location,
        related=[write, guard.access.location, *map(places.locate, guard.lines if not in_keras else ())],
        gaps=gaps,
        step=moment.step,
        traced=guard.access.value,
        now=moment.value.describe(),
        form=type(guard.traced.value).__name__,
        call=call,
        first_change=guard.history[0].call,
        last_clean=last_clean,
        together_with=", ".join(others) or None,
    )
