"""stale-state: finds the changed values with which a new trace gives another graph, and shows their effect."""

import time
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from functools import cached_property
from typing import NamedTuple, Optional

from tftrace._graphs.structure import GraphOp, Structure
from tftrace._log import causes
from tftrace._log.evidence import Basis, Observation, Obstacle, Rule
from tftrace._log.kinds import Kind
from tftrace._replay.experiments.python_mismatch import PythonMismatch
from tftrace._replay.experiments.reporter import Reporter, intervention, shown
from tftrace._replay.limits import Stop
from tftrace._replay.outcomes.comparison import Mismatch
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.executors import EagerPython, InterpretedGraph
from tftrace._replay.running.prepared_call import BoundGraph, PreparedCall
from tftrace._replay.running.replayer import TOO_LARGE_TO_RETRACE, Replayer
from tftrace._state import places
from tftrace._state.guards import MOST_LINES, Moment
from tftrace._state.places import Line
from tftrace._state.saved import described_apart
from tftrace._state.source import syntax
from tftrace._witness.calls import Held, Witness
from tftrace._witness.traces import Read

# Shares of the time budget. A history is first gone through with a trace for each value, then with a cheaper eager
# run for each, and then in ever longer strides.
_SHARE_FOR_TRACES, _SHARE_FOR_EVERY_VALUE = 1 / 60, 1 / 24
# After this share, the first call that a change matters to is given as a range.
_SHARE_FOR_THE_ONSET = 1 / 3
_MOST_CAUSES = 8
# The reads that are one cause.
Group = list[Read]


class NewGraph(NamedTuple):
    """How a new trace compares."""

    differs: bool
    # The first op that computes something else. None where the new graph only lacks ops.
    op: Optional[GraphOp] = None
    # For an equal graph, the lines of Python that tracing ran.
    lines: Optional[Container[Line]] = None


class NewTraces:
    """Traces one function again in other Python states, and holds each new graph against the one that ran.

    Equal graphs give equal results for every input.
    """

    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        # A new trace has given the running graph, so tracing repeats itself.
        self._was_reproduced = False

    @property
    def _call(self) -> PreparedCall:
        return self._replayer.prepare(self._replayer.trace.witnesses[0])

    @cached_property
    def _running(self) -> Structure:
        return _structure_of(self._replayer.graph_of(self._call))

    def with_changes(self, changes: Iterable[Held]) -> Optional[NewGraph]:
        """Compares a new trace, made with these changes, with the old one.

        It returns None if the new one fails, is too large, or gives another graph each time.
        """
        tracing, graph = self._replayer.retrace(self._call, changes)
        if graph is None:
            return None
        new = _structure_of(graph)
        if new.whole == self._running.whole:
            self._was_reproduced = True
            return NewGraph(differs=False, lines=tracing.python.lines)
        unchanged = self._running if self._was_reproduced else self._without_changes
        if unchanged is None:
            return None
        return NewGraph(new.whole != unchanged.whole, new.first_op_lacking_in(unchanged, graph.program.source))

    def op_with_other_constant(self) -> Optional[GraphOp]:
        """Traces again with all known state as it was, and returns the first op that is given another number."""
        if self._was_reproduced:
            return None
        graph = self._replayer.retrace(self._call).graph
        if graph is None:
            return None
        new = _structure_of(graph)
        if new.whole == self._running.whole or new.form != self._running.form or not self._comes_again(new):
            return None
        return new.first_op_lacking_in(self._running, graph.program.source)

    @cached_property
    def _without_changes(self) -> Optional[Structure]:
        """Traces again with nothing changed, as a control.

        It may differ from the running graph, as where tracing first built a layer.
        """
        first = self._trace_unchanged()
        if first is None or first.whole == self._running.whole:
            self._was_reproduced = first is not None
            return first
        return first if self._comes_again(first) else None

    def _comes_again(self, first: Structure) -> bool:
        second = self._trace_unchanged()
        return second is not None and second.whole == first.whole

    def _trace_unchanged(self) -> Optional[Structure]:
        graph = self._replayer.retrace(self._call).graph
        return None if graph is None else _structure_of(graph)


def _structure_of(graph: BoundGraph) -> Structure:
    return Structure(graph.program.source, graph.inputs)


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


def changed_reads(replayer: Replayer, traces: NewTraces, reporter: Reporter, needs_a_graph: bool) -> None:
    """Reports the changed values with which a new trace gives another graph, and clears the others."""
    search = _Search(replayer, traces, needs_a_graph)
    changed = _groups([read for read in replayer.trace.reads if read.history and read.can_be_put_back])
    holders = _holders_of(changed)
    # Those listed first are blamed first: one item, and not the whole container that holds it.
    groups = sorted(changed, key=lambda group: _contains(group, holders))
    for _ in range(_MOST_CAUSES):
        onset = search.onset(groups) if groups else None
        if onset is None:
            _clear(search, reporter, groups)
            return
        guilty = search.needed(groups, onset.call)
        # A report shows one finding for a line and a name, as for `task.weight` in a loop over tasks.
        uses, holders = set(map(_use_of, guilty)), _holders_of(guilty)
        alike = [group for group in groups if _use_of(group) in uses]
        _report(replayer, reporter, search, guilty, alike, onset)
        groups = [group for group in groups if _use_of(group) not in uses and not _contains(group, holders)]


def _clear(search: "_Search", reporter: Reporter, groups: list[Group]) -> None:
    if not groups or search.gave_up:
        return
    for group in groups:
        for read in group:
            reporter.clear(Kind.STALE_STATE, read.access.path)
    paths = ", ".join(group[0].access.path for group in groups[:5])
    if search.could_not_trace:
        reason = f"{paths} changed. That did nothing to the calls that were kept, and no new trace could show more"
        reporter.leave_out(Obstacle.UNSETTLED, reason)
    elif not search.traced_all:
        reporter.leave_out(Obstacle.SAMPLED, f"{paths} took too many values to try each; those tried changed nothing")


def unseen_change(mismatch: PythonMismatch) -> bool:
    """Reports an unseen change: with all known state put back, eager code agrees with a new trace only."""
    graph, trace = mismatch.retrace.graph, mismatch.replayer.trace
    removed = None if graph is None or mismatch.is_reproduced else mismatch.removed_in_graph(graph)
    if removed is None:
        return False
    replaced = next((read for read in trace.reads if read.history and not read.can_be_put_back), None)
    if replaced is not None:
        moment = replaced.history[0]
        cause = _stale_value(replaced, moment, _Onset(moment.call, None), [[replaced]], [[replaced]])
        mismatch.report(cause, removed, replaced.access.location, [replaced.written_at])
        return True
    # The replay used today's value, which may have changed only after the last call.
    location = mismatch.op_location
    mismatch.report(causes.UnseenChange(location.source if location else trace.event.function), Rule(), location)
    return True


def unseen_constant(replayer: Replayer, traces: NewTraces, reporter: Reporter) -> None:
    """Looks for a changed constant in a trace whose kept calls all agree.

    A value that no guard can reach may matter to other calls only.
    """
    trace = replayer.trace
    if not trace.runs_users_code or not trace.is_reused or trace.impurities:
        return
    if not replayer.has_room_to_retrace:
        reporter.leave_out(Obstacle.SAMPLED, f"{TOO_LARGE_TO_RETRACE}, so a change inside them could be missed")
        return
    op = traces.op_with_other_constant()
    location = None if op is None else places.user_location(op.stack)
    if location is not None:
        reporter.report(causes.UnseenChange(location.source), Rule(), location)


def _groups(reads: list[Read]) -> list[Group]:
    """Groups the reads by cause.

    One slot read in several places is one cause, and so is a setting that Keras hands down to sublayers.
    """
    grouped: defaultdict[Hashable, Group] = defaultdict(list)
    for read in reads:
        key = (read.name, read.history[0].call) if read.is_keras_setting else read.route.slots()[-1].identity
        grouped[key].append(read)
    return list(grouped.values())


def _use_of(group: Group) -> Hashable:
    return id(group) if group[0].is_keras_setting else (group[0].access.location, group[0].name)


def _holders_of(groups: list[Group]) -> set[int]:
    return {id(group[0].route.slots()[-1].holder) for group in groups}


def _contains(group: Group, holders: set[int]) -> bool:
    """Says whether the group guards one of these containers as a whole."""
    return any(id(part.container) in holders for part in group[0].traced.contents)


def _moments(groups: list[Group], call: int) -> dict[Read, Moment]:
    """Returns the latest change of each read that had changed by this call."""
    latest = {}
    for read in _reads_in(groups):
        for moment in read.history:
            if moment.call <= call:
                latest[read] = moment
    return latest


def _reads_in(groups: list[Group]) -> list[Read]:
    return [read for group in groups for read in group]


def _changes(groups: list[Group], call: int) -> list[Held]:
    moments = _moments(groups, call).items()
    return [(read.route, moment.value) for read, moment in moments if not moment.value.equals(read.traced)]


def _calls_with_a_change(groups: list[Group]) -> list[int]:
    return sorted({moment.call for read in _reads_in(groups) for moment in read.history})


def _are_unread(groups: list[Group], new: Optional[NewGraph]) -> bool:
    """Says whether a new trace ran none of the lines that name these values, as in a branch that is switched off."""
    reads = _reads_in(groups)
    if new is None or new.lines is None or not all(0 < len(read.lines) < MOST_LINES for read in reads):
        return False
    return not any(syntax.has_statement(new.lines, spot[:2]) for read in reads for spot in read.lines)


class _Search:
    """Tries the values that state took against those that the trace read."""

    def __init__(self, replayer: Replayer, traces: NewTraces, needs_a_graph: bool) -> None:
        self._replayer, self._traces, self._needs_a_graph = replayer, traces, needs_a_graph
        self._as_traced: dict[Witness, Outcome] = {}
        self._new_graphs: dict[Hashable, Optional[NewGraph]] = {}
        self._started = time.monotonic()
        # A run was stopped, or eager runs differ by themselves, so no change can be blamed or cleared.
        self.gave_up = False
        self.could_not_trace = False
        self.traced_all = True

    def _has_used(self, share: float) -> bool:
        return time.monotonic() - self._started > share * self._replayer.sandbox.deadline.seconds

    def onset(self, groups: list[Group]) -> Optional[_Onset]:
        """Finds the first call that the changes matter to, if any. The first and the last value always get a trace."""
        calls = _calls_with_a_change(groups)
        is_whole = all(read.history_is_whole and read.traced.complete for read in _reads_in(groups))
        self.traced_all, self._started = is_whole, time.monotonic()
        clean, index, stride = -1, 0, 1
        while not self._matters_at(groups, calls, index):
            if index == len(calls) - 1 or self.gave_up:
                return None
            if index == 0 and _are_unread(groups, self.new_graph(groups, calls[0])):
                # No value can matter then. The last is still tried, in case a line that is not known reads it.
                stride = len(calls)
            elif self._has_used(_SHARE_FOR_EVERY_VALUE):
                stride, self.traced_all = stride * 2, False
            clean, index = index, min(index + stride, len(calls) - 1)
        while index - clean > 1 and not self._has_used(_SHARE_FOR_THE_ONSET):
            middle = (clean + index) // 2
            if self._matters_at(groups, calls, middle):
                index = middle
            else:
                clean = middle
        has_untried_calls = clean >= 0 and (index - clean > 1 or (not is_whole and calls[clean] < calls[index] - 1))
        return _Onset(calls[index], calls[clean] if has_untried_calls else None)

    def _matters_at(self, groups: list[Group], calls: list[int], index: int) -> bool:
        is_inner = 0 < index < len(calls) - 1
        if is_inner and not self._needs_a_graph and self._has_used(_SHARE_FOR_TRACES):
            self.traced_all = False
            if not self._effect_on(self._nearest_witnesses(calls[index])[0], groups, calls[index]):
                return False
        return self._matters(groups, calls[index])

    def _matters(self, groups: list[Group], call: int) -> bool:
        new = self.new_graph(groups, call)
        self.could_not_trace |= new is None
        # A pipeline is built by binding one name again and again, which is no change to a stage that it has already.
        is_while_building = self._replayer.trace.stage is not None and not call
        if new is None or (new.differs and is_while_building):
            return self.effect(groups, call) is not None
        return new.differs

    def new_graph(self, groups: list[Group], call: int) -> Optional[NewGraph]:
        changes = _changes(groups, call)
        # A flag that goes back and forth needs one trace.
        key = tuple((route, repr(value.comparable())) for route, value in changes)
        if key not in self._new_graphs:
            self._new_graphs[key] = self._traces.with_changes(changes) if changes else NewGraph(differs=False)
        return self._new_graphs[key]

    def needed(self, groups: list[Group], call: int) -> list[Group]:
        """Narrows groups whose changes matter together down to the first few that do, with none to spare."""
        guilty: list[Group] = []
        while groups and not (guilty and self._matters(guilty, call)):
            # The first `enough` of them matter beside the guilty ones, and the first `too_few` do not.
            too_few, enough = 0, len(groups)
            while enough - too_few > 1:
                tried = min(2 * too_few + 1, (too_few + enough) // 2)
                if self._matters([*guilty, *groups[:tried]], call):
                    enough = tried
                else:
                    too_few = tried
            guilty.insert(0, groups[enough - 1])
            groups = groups[: enough - 1]
        return guilty

    def effect(self, groups: list[Group], call: int) -> Optional[_Effect]:
        """Finds a kept call whose results the changes alter.

        A value may matter for some inputs only, so it is tried on several.
        """
        nearest = self._nearest_witnesses(call)
        effects = (self._effect_on(witness, groups, call) for witness in dict.fromkeys([*nearest[:3], nearest[-1]]))
        return next(filter(None, effects), None)

    def _nearest_witnesses(self, call: int) -> list[Witness]:
        return sorted(self._replayer.trace.witnesses, key=lambda other: (other.call < call, abs(other.call - call)))

    def _run(self, call: PreparedCall, changes: Iterable[Held] = ()) -> Outcome:
        """Returns what the Python gives in this state. Where it cannot run eagerly, a new trace of it stands in."""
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
            self._as_traced[witness] = replayer.interpreted(call) if self._needs_a_graph else self._run(call)
        as_traced, changed = self._as_traced[witness], self._run(call, _changes(groups, call_number))
        found = replayer.apart(call, changed, as_traced)
        is_unsteady = bool(found) and not self._needs_a_graph and replayer.apart(call, self._run(call), as_traced)
        if changed.stop or as_traced.stop or is_unsteady:
            self.gave_up = True
            return None
        return _Effect(call, as_traced, changed, found) if found else None


def _report(
    replayer: Replayer, reporter: Reporter, search: _Search, guilty: list[Group], alike: list[Group], onset: _Onset
) -> None:
    new, effect = search.new_graph(guilty, onset.call), search.effect(guilty, onset.call)
    moments = _moments(guilty, onset.call)
    # A layer's own setting reads better than its variables' copies of it, whose paths have a slash.
    read = min(moments, key=lambda read: (read.is_keras_setting, "/" in read.access.path))
    op = new.op if new else None
    location, related = read.access.location, [read.written_at, read.access.location]
    if read.is_keras_setting:
        # The user's line only called the layer, so the line that changed the setting says more.
        location = read.written_at or location
    else:
        related += map(places.locate, read.lines)
    if op is not None and effect is None:
        related.append(places.user_location(op.stack))
    # A change that was found only when the block ended may have come after the last call.
    was_in_use = onset.call < replayer.trace.calls
    basis: Basis = Rule()
    if was_in_use:
        basis = _basis(replayer, effect) if effect else Observation()
    reporter.report(
        _stale_value(read, moments[read], onset, guilty, alike, op.type if op else None, effect is not None),
        basis,
        location,
        related=related,
        differences=shown(effect.mismatches) if effect else (),
        step=moments[read].step,
        made_up_input=effect is not None and effect.call.is_made_up,
    )


def _stale_value(
    read: Read,
    moment: Moment,
    onset: _Onset,
    guilty: list[Group],
    alike: list[Group],
    op: Optional[str] = None,
    shows_in_a_call: bool = True,
) -> causes.StaleValue:
    traced, now = described_apart(read.traced, moment.value)
    return causes.StaleValue(
        path=read.access.path,
        holder=read.holder,
        traced=traced if read.can_be_put_back else read.access.value,
        now=now,
        call=onset.call,
        first_change=read.history[0].call,
        last_clean_call=onset.last_clean_call,
        together_with=tuple(group[0].access.path for group in guilty if read not in group),
        covers=tuple(dict.fromkeys(other.access.path for other in _reads_in(alike))),
        op=op,
        shows_in_a_call=shows_in_a_call,
    )


def _basis(replayer: Replayer, effect: _Effect) -> Basis:
    """Returns the proof for a stale value.

    Where a second cause keeps eager code from agreeing with the graph, only the change's effect is shown.
    """
    graph = replayer.interpreted(effect.call)
    if graph.stop:
        return Observation()
    reference = replayer.reference(effect.call, graph)
    before = reference.mismatches(effect.changed) if reference.agrees(effect.as_traced) else []
    return intervention(before[0], effect.as_traced, graph) if before else Observation()
