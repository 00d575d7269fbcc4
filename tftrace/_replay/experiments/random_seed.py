"""random-seed: finds two draws that are equal in one mode only, from their seeds, and then runs their kernels."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Callable, NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import internals, op_traits
from tftrace._log import causes
from tftrace._log.causes import SeedPattern
from tftrace._log.events import Call, Event, Location, Seeded
from tftrace._log.evidence import Basis, Difference, Observation, Obstacle, Rule
from tftrace._replay.engine import real_kernels
from tftrace._replay.engine.arrays import excerpt
from tftrace._replay.engine.draws import UNSEEDED, Draw, Reseeding
from tftrace._replay.engine.executors import EagerPython
from tftrace._replay.engine.outcome import Outcome
from tftrace._replay.engine.prepared_call import PreparedCall
from tftrace._replay.engine.replayer import Replayer
from tftrace._replay.engine.unstaging import own_spot
from tftrace._replay.experiments.python_mismatch import PythonMismatch
from tftrace._replay.experiments.reporter import Reporter
from tftrace._state import places
from tftrace._state.saved import SavedValue
from tftrace._witness.recorded import Recorded
from tftrace._witness.traces import TraceFacts

# A second trace, as for a short last batch, is everyday use.
_FEWEST_RESTARTS = 3
_MOST_DRAWS_PAIRED = 256

# What eager code did, in order.
Schedule = list[Union[Draw, Reseeding]]


class _Candidate(NamedTuple):
    """Two draws that the seeds say are equal in one mode only."""

    cause: causes.RepeatedDraws
    draw: Draw
    # The eager runs, and the two draws in them.
    schedule: Schedule
    eager: tuple[Draw, Draw]
    run_in_graph: Callable[[], real_kernels.Pair]
    # The line to show, if not that of the draw, and a second one.
    location: Optional[Location] = None
    related: Optional[Location] = None


def kept_from_earlier_call(mismatch: PythonMismatch) -> bool:
    """The graph draws what eager code finds in a Keras object's cache, where an earlier eager call put it."""
    replayer, call = mismatch.replayer, mismatch.call
    if not replayer.trace.context_caches:
        return False
    emptied = replayer.run(
        call, EagerPython(call), [(route, SavedValue({})) for route in replayer.trace.context_caches]
    )
    known = {places.user_spot(draw.stack) for draw in _draws(mismatch.eager.ops.draws)}
    draws = sorted(_draws(emptied.ops.draws), key=lambda draw: places.user_spot(draw.stack) in known)
    removed = mismatch.removed_in_eager(emptied) if draws else None
    if removed:
        mismatch.report(_kept(draws[0]), removed, places.user_location(draws[0].stack))
    return removed is not None


def _kept(draw: Draw) -> causes.RepeatedDraws:
    caller = places.caller_spot(draw.stack)
    drawn_in = caller[2] if caller else None
    return causes.RepeatedDraws(SeedPattern.KEPT_DRAW, _name(draw), draw.seeds, drawn_in=drawn_in)


def different_random_ops(mismatch: PythonMismatch) -> bool:
    """No other experiment can tell anything where the modes cannot be given the same numbers."""
    eager, graph = (Counter(draw.form for draw in _draws(run.ops.draws)) for run in (mismatch.eager, mismatch.graph))
    if eager != graph:
        reason = "the two modes use different random ops, so their draws cannot be made the same"
        mismatch.reporter.leave_out(Obstacle.UNREPEATABLE, reason)
    return eager != graph


def repeated_draws(
    replayer: Replayer, reporter: Reporter, call: PreparedCall, graph: Outcome, recorded: Recorded, events: list[Event]
) -> None:
    if not _draws(graph.ops.draws):
        return
    search = _Search(replayer, call, _draws(graph.ops.draws))
    if replayer.trace.calls > 1 and (kept := search.kept_draw()):
        location = places.user_location(kept.stack)
        reporter.report(_kept(kept), Observation(), location, made_up_input=call.is_made_up)
        return
    is_noted = False
    for candidate in search.candidates(recorded, events):
        is_note = candidate.cause.is_note
        if is_note and is_noted:
            continue
        replayer.sandbox.deadline.check()
        basis: Basis = Observation()
        differences = []
        try:
            eager = real_kernels.Pair(*(_run_eagerly(candidate.schedule, draw) for draw in candidate.eager))
            in_graph = candidate.run_in_graph()
        except tf.errors.OpError:
            basis = Rule()
        else:
            if eager.are_equal == in_graph.are_equal:
                continue
            for name, one, other in zip(("first draw", "second draw"), eager, in_graph):
                differences.append(Difference(name, excerpt(one[0]), excerpt(other[0])))
        line = places.user_location(candidate.draw.stack)
        reporter.report(
            candidate.cause,
            basis,
            candidate.location or line,
            related=[line, candidate.related],
            differences=differences,
            made_up_input=call.is_made_up,
        )
        if not is_note:
            return
        is_noted = True


class _Search:
    """Works out from the seeds, without running a kernel, which draws of one call are worth a test."""

    def __init__(self, replayer: Replayer, call: PreparedCall, drawn: list[Draw]) -> None:
        self._replayer, self._call, self._trace = replayer, call, replayer.trace
        # The draws of one run of the graph.
        self._drawn = drawn
        self._uses_xla = replayer.uses_xla(call)
        with replayer.scope(call) as scope:
            scope.set_seed(next((draw.seeds[0] for draw in drawn if draw.seeds != UNSEEDED), None))
            runs = [EagerPython(call).run(scope).ops.draws for _ in range(2)]
        self._schedule: Schedule = [*runs[0], *runs[1]]
        self._first, self._second = map(_draws, runs)
        self._eager_places = _places_in_stream(self._schedule)
        spots = [item.spot for item in runs[0] if isinstance(item, Reseeding) and item.spot]
        self._reseeded_at = places.locate(spots[0]) if spots else None

    def kept_draw(self) -> Optional[Draw]:
        """A draw of the graph that eager code makes in its first call only."""
        if len(self._drawn) != len(self._first):
            return None
        again = Counter(draw.form for draw in self._second)
        first_only = Counter(draw.form for draw in self._first) - again
        repeated = {draw.stack for draw in self._second}
        return next((draw for draw in self._first if first_only[draw.form] and draw.stack not in repeated), None)

    def candidates(self, recorded: Recorded, events: list[Event]) -> Iterator[_Candidate]:
        if not len(self._drawn) == len(self._first) == len(self._second):
            return
        trace = self._trace
        if (trace.passes if trace.event.for_dataset else trace.calls) > 1:
            yield from self._from_call_to_call()
        if not self._uses_xla:
            yield from self._within_a_call()
            yield from self._from_trace_to_trace(recorded)
        yield from self._across_reseeding(_seeds_before_calls(events, trace.event.id))

    def _equal_eagerly(self, one: Draw, other: Draw) -> bool:
        return self._eager_places[one] == self._eager_places[other]

    def _from_call_to_call(self) -> Iterator[_Candidate]:
        for_dataset = self._trace.event.for_dataset
        for draw, first, second in zip(self._drawn, self._first, self._second):
            # A dataset, and the function of one, gets new kernels for each pass over it.
            restarts = (for_dataset or draw.is_dataset) and draw.seeds != UNSEEDED
            if restarts == self._equal_eagerly(first, second):
                continue
            cause = _cause(SeedPattern.EVERY_PASS if restarts else SeedPattern.SEED_INSIDE, draw)
            run = functools.partial(real_kernels.in_two_passes if for_dataset else real_kernels.in_two_calls, draw)
            yield _Candidate(cause, draw, self._schedule, (first, second), run, None if restarts else self._reseeded_at)

    def _within_a_call(self) -> Iterator[_Candidate]:
        graph_places = _places_in_stream(list(self._drawn))
        both_modes = list(zip(self._drawn, self._first))[:_MOST_DRAWS_PAIRED]
        for (one, eager_one), (other, eager_other) in itertools.combinations(both_modes, 2):
            equal_eagerly = self._equal_eagerly(eager_one, eager_other)
            if equal_eagerly == (graph_places[one] == graph_places[other]):
                continue
            run = functools.partial(real_kernels.in_two_nodes, one, other)
            if one.kernel == other.kernel:
                run = functools.partial(real_kernels.in_two_calls, one)
            eager = eager_one, eager_other
            if equal_eagerly:
                cause = _cause(SeedPattern.SEED_INSIDE, other)
                yield _Candidate(cause, other, self._schedule, eager, run, self._reseeded_at)
            else:
                # The line that tells this draw from the other, where one helper made both.
                caller = places.user_location(spot for spot in other.stack if spot not in one.stack)
                # A seed that the program gave would be the same eagerly too.
                is_automatic = eager_one.seeds != eager_other.seeds
                in_library = is_automatic and not any(own_spot(draw.stack) for draw in (one, other))
                cause = _cause(SeedPattern.SHARED_IN_LIBRARY if in_library else SeedPattern.SHARED_SEED, other)
                yield _Candidate(cause, other, self._schedule, eager, run, related=caller)

    def _from_trace_to_trace(self, recorded: Recorded) -> Iterator[_Candidate]:
        draw, eager = self._drawn[0], (self._first[0], self._second[0])
        if draw.seeds == UNSEEDED or self._equal_eagerly(*eager):
            return
        function, own = self._trace.event.function_id, self._random_nodes(self._trace)
        siblings = [trace for trace in recorded.traces if trace.event.function_id == function and trace.witnesses]
        alike = sum(self._random_nodes(trace) == own for trace in siblings)
        if alike >= _FEWEST_RESTARTS:
            cause = causes.RepeatedDraws(SeedPattern.EVERY_TRACE, _name(draw), draw.seeds, traces=alike)
            yield _Candidate(cause, draw, self._schedule, eager, functools.partial(real_kernels.in_two_graphs, draw))

    def _random_nodes(self, trace: TraceFacts) -> list[tuple[int, int, str]]:
        """The seeds and the output shape of each."""
        source, found = self._replayer.program(trace.concrete).source, []
        for function, node in source.nodes():
            if op_traits.randomness_of(node) is op_traits.Randomness.KERNEL:
                op = source.op(function, node.name)
                shape = "" if op is None else str(op.outputs[0].shape)
                found.append((node.attr[op_traits.SEED].i, node.attr[op_traits.OP_SEED].i, shape))
        return found

    def _across_reseeding(self, reseedings: list[Seeded]) -> Iterator[_Candidate]:
        seeds = [event.seed for event in reseedings]
        different = list(dict.fromkeys(seeds))
        repeated = [seed for seed, times in Counter(seeds).items() if times > 1] if None not in seeds else []
        for index, draw in enumerate(self._drawn):
            restarts = draw.seeds != UNSEEDED and not self._uses_xla
            has_global_seed = draw.seeds[0] != internals.SEED_WITHOUT_GLOBAL_SEED
            if restarts and has_global_seed and len(different) > 1:
                pattern, tried = SeedPattern.SEED_OUTSIDE, different[-2:]
            elif not restarts and repeated:
                pattern = SeedPattern.SEED_UNDER_XLA if self._uses_xla else SeedPattern.SEED_TOO_LATE
                tried = [repeated[-1], repeated[-1]]
            else:
                continue
            first, second = map(self._eagerly_after_seed, tried)
            if len(_draws(first)) == len(_draws(second)) == len(self._drawn):
                cause = causes.RepeatedDraws(pattern, _name(draw), draw.seeds, later_seed=seeds[-1])
                eager = _draws(first)[index], _draws(second)[index]
                run = functools.partial(real_kernels.in_two_graphs, draw, self._uses_xla)
                yield _Candidate(cause, draw, [*first, *second], eager, run, reseedings[-1].location)
                return

    def _eagerly_after_seed(self, seed: Optional[int]) -> Schedule:
        with self._replayer.scope(self._call) as scope:
            scope.set_seed(seed)
            return [Reseeding(None), *EagerPython(self._call).run(scope).ops.draws]


def _cause(pattern: SeedPattern, draw: Draw) -> causes.RepeatedDraws:
    return causes.RepeatedDraws(pattern, _name(draw), draw.seeds)


def _name(draw: Draw) -> str:
    return "Shuffle" if draw.is_dataset else draw.op.type


def _draws(schedule: Schedule) -> list[Draw]:
    """Of the stages of tf.data that draw, only those that shuffle through a buffer can be run apart."""
    draws = [item for item in schedule if isinstance(item, Draw)]
    return [draw for draw in draws if not draw.is_dataset or "buffer_size" in draw.op.named_inputs]


def _places_in_stream(schedule: Schedule) -> dict[Draw, Hashable]:
    """Draws with equal places give equal numbers."""
    positions: Counter[Hashable] = Counter()
    found: dict[Draw, Hashable] = {}
    for item in schedule:
        if isinstance(item, Reseeding):
            # set_seed drops every kernel.
            positions.clear()
        elif item.seeds == UNSEEDED:
            found[item] = item
        else:
            found[item] = item.form, item.seeds, 0 if item.is_dataset else positions[item.kernel]
            positions[item.kernel] += 1
    return found


def _run_eagerly(schedule: Schedule, draw: Draw) -> list[np.ndarray]:
    """Eager ops of one type with the same attributes share a kernel, until `set_seed` drops it."""
    earlier: list[Draw] = []
    for item in schedule[: schedule.index(draw)]:
        if isinstance(item, Reseeding):
            earlier.clear()
        elif (item.op.type, item.op.attrs) == (draw.op.type, draw.op.attrs):
            earlier.append(item)
    return real_kernels.after(earlier, draw)


def _seeds_before_calls(events: list[Event], trace: int) -> list[Seeded]:
    """The last `set_seed` before each call of the trace that had one."""
    found, latest = [], None
    for event in events:
        if isinstance(event, Seeded):
            latest = event
        elif isinstance(event, Call) and event.trace == trace and latest is not None:
            found.append(latest)
            latest = None
    return found
