"""stale-state: finds the first call at which a changed value makes eager code act differently."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Optional

from tftrace._log import causes
from tftrace._log.basis import Basis, Observation, Rule
from tftrace._log.evidence import Obstacle
from tftrace._log.kinds import Kind
from tftrace._replay.engine.comparison import Mismatch
from tftrace._replay.engine.executors import EagerPython, InterpretedGraph
from tftrace._replay.engine.outcome import Outcome
from tftrace._replay.engine.prepared_call import PreparedCall
from tftrace._replay.engine.replayer import Replayer
from tftrace._replay.engine.stops import Stop
from tftrace._replay.experiments.python_mismatch import PythonMismatch
from tftrace._replay.experiments.reporter import Reporter, intervention, shown
from tftrace._state import places
from tftrace._state.contrast import described_apart
from tftrace._state.guards import MOST_LINES, Moment
from tftrace._witness.calls import Held, Witness
from tftrace._witness.traces import Read

# After this long, the remaining moments of a history are sampled, not all tried.
_EXHAUSTIVE_SECONDS = 5.0
# The reads that are one cause.
Group = list[Read]


class _Effect(NamedTuple):
    """What a change of state does to one call."""

    call: PreparedCall
    as_traced: Outcome
    changed: Outcome
    mismatches: list[Mismatch]


class _Onset(NamedTuple):
    """The first call that a change makes a difference to."""

    call: int
    # Where not every call was tried: the last one before it that was found the same.
    last_clean_call: Optional[int]


def changed_reads(replayer: Replayer, reporter: Reporter, needs_a_graph: bool) -> None:
    search = _Search(replayer, needs_a_graph)
    changed = _groups([read for read in replayer.trace.reads if read.history])
    # Those listed first are ruled out first, so one item is blamed and not the whole container that holds it.
    groups = sorted(changed, key=lambda group: not _contains(group, changed))
    while groups and (onset := search.first_difference(groups)):
        guilty = list(groups)
        for group in groups:
            rest = [other for other in guilty if other is not group]
            if rest and search.effect(rest, onset.call):
                guilty = rest
        effect = search.effect(guilty, onset.call)
        if effect is None:
            return
        _report(replayer, reporter, guilty, onset, effect)
        groups = [group for group in groups if group not in guilty and not _contains(group, guilty)]
    if search.gave_up or search.may_matter_later:
        return
    for group in groups:
        for read in group:
            reporter.clear(Kind.STALE_STATE, read.access.path)
    if groups and not search.tried_all:
        paths = ", ".join(group[0].access.path for group in groups[:5])
        reporter.leave_out(Obstacle.SAMPLED, f"{paths} took too many values to try each; those tried changed nothing")


def unseen_change(mismatch: PythonMismatch) -> bool:
    """A new trace differs from the old one and agrees with eager code, through something that no guard saw."""
    graph, trace = mismatch.retrace.graph, mismatch.replayer.trace
    removed = None if graph is None or mismatch.is_reproduced else mismatch.removed_in_graph(graph)
    if removed is None:
        return False
    location = mismatch.op_location
    # Without guards the replay used today's Python state, which may have changed only after the last call.
    had_guards = trace.event.observed or bool(mismatch.call.witness.state)
    cause = causes.UnseenChange(location.source if location else trace.event.function)
    mismatch.report(cause, removed if had_guards else Rule(), location)
    return True


def _groups(reads: list[Read]) -> list[Group]:
    """One slot read in several places is one cause, and so is a setting that Keras hands down to sublayers."""
    grouped: defaultdict[Hashable, Group] = defaultdict(list)
    for read in reads:
        key = (read.name, read.history[0].call) if read.is_keras_setting else read.route.slots()[-1].identity
        grouped[key].append(read)
    return list(grouped.values())


def _contains(group: Group, others: list[Group]) -> bool:
    """Whether the group guards a container of which one of the others guards an item."""
    holders = {id(other[0].route.slots()[-1].holder) for other in others if other is not group}
    return any(id(part.container) in holders for part in group[0].traced.contents)


def _moments(groups: list[Group], call: int) -> dict[Read, Moment]:
    """For each read that had changed by this call, its latest change."""
    return {read: moment for group in groups for read in group for moment in read.history if moment.call <= call}


def _may_have_run(read: Read, eager: Outcome) -> bool:
    """A guard follows from a function's source, so its lines can lie in a branch that a call does not take."""
    if read.is_keras_setting or not 0 < len(read.lines) < MOST_LINES:
        return True
    return any(eager.python.ran_statement_at(spot[:2]) for spot in read.lines)


class _Search:
    """Tries the values that state took against the value that the trace read."""

    def __init__(self, replayer: Replayer, needs_a_graph: bool) -> None:
        self._replayer, self._needs_a_graph = replayer, needs_a_graph
        self._as_traced: dict[Witness, Outcome] = {}
        # A run was stopped, or eager runs differ by themselves, so no change can be blamed or cleared.
        self.gave_up = False
        # A change reached an op of a call whose loops were ended early, as a change to their length does.
        self.may_matter_later = False
        self.tried_all = True

    def first_difference(self, groups: list[Group]) -> Optional[_Onset]:
        reads = [read for group in groups for read in group]
        calls = sorted({moment.call for read in reads for moment in read.history})
        is_whole = self.tried_all = all(read.history_is_whole and read.traced.complete for read in reads)
        clean, index, stride, started = -1, 0, 1, time.monotonic()
        while not self.effect(groups, calls[index]):
            if index == len(calls) - 1 or self.gave_up:
                return None
            if time.monotonic() - started > _EXHAUSTIVE_SECONDS:
                stride, self.tried_all = stride * 2, False
            clean, index = index, min(index + stride, len(calls) - 1)
        while index - clean > 1:
            middle = (clean + index) // 2
            clean, index = (clean, middle) if self.effect(groups, calls[middle]) else (middle, index)
        has_untried_calls = clean >= 0 and not is_whole and calls[clean] < calls[index] - 1
        return _Onset(calls[index], calls[clean] if has_untried_calls else None)

    def effect(self, groups: list[Group], call: int) -> Optional[_Effect]:
        """A value may matter for some inputs only, so the first changes and the last are tried on more than one."""
        nearest = sorted(self._replayer.trace.witnesses, key=lambda other: (other.call < call, abs(other.call - call)))
        thorough_calls = {moment.call for group in groups for moment in (*group[0].history[:3], group[0].history[-1])}
        for witness in dict.fromkeys([*nearest[:3], nearest[-1]] if call in thorough_calls else nearest[:1]):
            if effect := self._effect_on(witness, groups, call):
                return effect
        return None

    def _run(self, call: PreparedCall, changes: Iterable[Held] = ()) -> Outcome:
        """What the Python gives in this state. Where it cannot run eagerly, a new trace of it stands in."""
        if not self._needs_a_graph:
            return self._replayer.run(call, EagerPython(call), changes)
        tracing, graph = self._replayer.retrace(call, changes)
        if graph is None:
            raise tracing.stop or Stop("it could not be traced again")
        return self._replayer.run(call, InterpretedGraph(graph))

    def _effect_on(self, witness: Witness, groups: list[Group], call_number: int) -> Optional[_Effect]:
        replayer = self._replayer
        call = replayer.prepare(witness)
        if witness not in self._as_traced:
            self._as_traced[witness] = self._run(call)
        as_traced = self._as_traced[witness]
        moments = _moments(groups, call_number)
        if not (self._needs_a_graph or as_traced.stop or any(_may_have_run(read, as_traced) for read in moments)):
            return None
        changes = [(read.route, moment.value) for read, moment in moments.items()]
        changed = self._run(call, changes)
        found = replayer.apart(call, changed, as_traced)
        if changed.stop or as_traced.stop or (found and replayer.apart(call, self._run(call), as_traced)):
            self.gave_up = True
            return None
        self.may_matter_later |= not found and changed.ops.given != as_traced.ops.given
        return _Effect(call, as_traced, changed, found) if found else None


def _report(replayer: Replayer, reporter: Reporter, groups: list[Group], onset: _Onset, effect: _Effect) -> None:
    moments = _moments(groups, onset.call)
    # A layer's own setting reads better than its variables' copies of it, whose paths have a slash.
    read = min(moments, key=lambda read: (read.is_keras_setting, "/" in read.access.path))
    traced, now = described_apart(read.traced, moments[read].value)
    cause = causes.StaleValue(
        path=read.access.path,
        holder=read.holder,
        traced=traced,
        now=now,
        call=onset.call,
        first_change=read.history[0].call,
        last_clean_call=onset.last_clean_call,
        together_with=tuple(group[0].access.path for group in groups if read not in group),
        covers=tuple(dict.fromkeys(other.access.path for group in groups for other in group)),
    )
    location, related = read.access.location, [read.written_at, read.access.location]
    if read.is_keras_setting:
        # The user's line only called the layer, so the line that changed the setting says more.
        location = read.written_at or location
    else:
        related += map(places.locate, read.lines)
    reporter.report(
        cause,
        _basis(replayer, effect),
        location,
        related=related,
        differences=shown(effect.mismatches),
        step=moments[read].step,
        made_up_input=effect.call.is_made_up,
    )


def _basis(replayer: Replayer, effect: _Effect) -> Basis:
    """Where a second cause keeps eager code from agreeing with the graph, only the change's effect is shown."""
    graph = replayer.interpreted(effect.call)
    if graph.stop:
        return Observation()
    reference = replayer.reference(effect.call, graph)
    before = reference.mismatches(effect.changed) if reference.agrees(effect.as_traced) else []
    return intervention(before[0], effect.as_traced, graph) if before else Observation()
