"""random-seed: finds two draws that are equal in one mode only, from their seeds, and then runs their kernels."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Callable, NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import internals, op_traits, replaying, tensors
from tftrace._compat.aliases import Tensor
from tftrace._log import causes
from tftrace._log.causes import SeedPattern
from tftrace._log.events import Call, Event, Location, Seeded
from tftrace._log.evidence import Basis, Difference, Observation, Obstacle, Rule
from tftrace._replay.arrays import excerpt
from tftrace._replay.experiments.python_mismatch import PythonMismatch
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.ops.draws import UNSEEDED, KernelDraw, Reseeding
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.executors import EagerPython
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._replay.running.replayer import Replayer
from tftrace._replay.running.unstaging import own_spot
from tftrace._state import places
from tftrace._state.saved import SavedValue
from tftrace._witness.recorded import Recorded
from tftrace._witness.traces import TraceFacts

# A second trace, as for a short last batch, is everyday use.
_FEWEST_RESTARTS = 3
_MOST_DRAWS_PAIRED = 256

# What eager code did, in order.
Schedule = list[Union[KernelDraw, Reseeding]]
# One draw can equal another by chance, as a coin's does, so this many in a row are compared.
_DRAWS = 24
_SHUFFLED_ITEMS = 32


class DrawPair(NamedTuple):
    """Two draws, each with the draws that its kernel would give next."""

    first: list[np.ndarray]
    second: list[np.ndarray]

    @property
    def are_equal(self) -> bool:
        return all(map(np.array_equal, self.first, self.second))


class _Candidate(NamedTuple):
    """Two draws that the seeds say are equal in one mode only."""

    cause: causes.RepeatedDraws
    draw: KernelDraw
    # The eager runs, and the two draws in them.
    schedule: Schedule
    eager: tuple[KernelDraw, KernelDraw]
    run_in_graph: Callable[[], DrawPair]
    # The line to show, if not that of the draw, and a second one.
    location: Optional[Location] = None
    related: Optional[Location] = None


def kept_from_earlier_call(mismatch: PythonMismatch) -> bool:
    """Reports a draw of the graph that eager code finds in a Keras object's cache, from an earlier call."""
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


def _kept(draw: KernelDraw) -> causes.RepeatedDraws:
    caller = places.caller_spot(draw.stack)
    drawn_in = caller[2] if caller else None
    return causes.RepeatedDraws(SeedPattern.KEPT_DRAW, _name(draw), draw.seeds, drawn_in=drawn_in)


def different_random_ops(mismatch: PythonMismatch) -> bool:
    """Reports a gap where the two modes use different random ops.

    No other experiment can tell anything where the modes cannot be given the same numbers.
    """
    eager, graph = (Counter(draw.form for draw in _draws(run.ops.draws)) for run in (mismatch.eager, mismatch.graph))
    if eager != graph:
        reason = "the two modes use different random ops, so their draws cannot be made the same"
        mismatch.reporter.leave_out(Obstacle.UNREPEATABLE, reason)
    return eager != graph


def repeated_draws(
    replayer: Replayer, reporter: Reporter, call: PreparedCall, graph: Outcome, recorded: Recorded, events: list[Event]
) -> None:
    """Reports two draws that are equal in one mode only. Their seeds pick them, and their real kernels confirm it."""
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
            eager = DrawPair(*(_run_eagerly(candidate.schedule, draw) for draw in candidate.eager))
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

    def __init__(self, replayer: Replayer, call: PreparedCall, drawn: list[KernelDraw]) -> None:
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

    def kept_draw(self) -> Optional[KernelDraw]:
        """Returns a draw of the graph that eager code makes in its first call only."""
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

    def _equal_eagerly(self, one: KernelDraw, other: KernelDraw) -> bool:
        return self._eager_places[one] == self._eager_places[other]

    def _from_call_to_call(self) -> Iterator[_Candidate]:
        for_dataset = self._trace.event.for_dataset
        for draw, first, second in zip(self._drawn, self._first, self._second):
            # A dataset, and the function of one, gets new kernels for each pass over it.
            restarts = (for_dataset or draw.is_dataset) and draw.seeds != UNSEEDED
            if restarts == self._equal_eagerly(first, second):
                continue
            cause = _cause(SeedPattern.EVERY_PASS if restarts else SeedPattern.SEED_INSIDE, draw)
            run = functools.partial(_in_two_passes if for_dataset else _in_two_calls, draw)
            yield _Candidate(cause, draw, self._schedule, (first, second), run, None if restarts else self._reseeded_at)

    def _within_a_call(self) -> Iterator[_Candidate]:
        graph_places = _places_in_stream(list(self._drawn))
        both_modes = list(zip(self._drawn, self._first))[:_MOST_DRAWS_PAIRED]
        for (one, eager_one), (other, eager_other) in itertools.combinations(both_modes, 2):
            equal_eagerly = self._equal_eagerly(eager_one, eager_other)
            if equal_eagerly == (graph_places[one] == graph_places[other]):
                continue
            run = functools.partial(_in_two_nodes, one, other)
            if one.kernel == other.kernel:
                run = functools.partial(_in_two_calls, one)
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
            yield _Candidate(cause, draw, self._schedule, eager, functools.partial(_in_two_graphs, draw))

    def _random_nodes(self, trace: TraceFacts) -> list[tuple[int, int, str]]:
        """Returns the seeds and the output shape of each random node of the trace."""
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
        repeated = []
        if None not in seeds:
            repeated = [seed for seed, times in Counter(seeds).items() if times > 1]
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
                run = functools.partial(_in_two_graphs, draw, self._uses_xla)
                yield _Candidate(cause, draw, [*first, *second], eager, run, reseedings[-1].location)
                return

    def _eagerly_after_seed(self, seed: Optional[int]) -> Schedule:
        with self._replayer.scope(self._call) as scope:
            scope.set_seed(seed)
            return [Reseeding(None), *EagerPython(self._call).run(scope).ops.draws]


def _cause(pattern: SeedPattern, draw: KernelDraw) -> causes.RepeatedDraws:
    return causes.RepeatedDraws(pattern, _name(draw), draw.seeds)


def _name(draw: KernelDraw) -> str:
    return "Shuffle" if draw.is_dataset else draw.op.type


def _draws(schedule: Schedule) -> list[KernelDraw]:
    """Returns the draws of a schedule.

    Of the stages of tf.data that draw, only those that shuffle through a buffer can be run apart.
    """
    draws = [item for item in schedule if isinstance(item, KernelDraw)]
    return [draw for draw in draws if not draw.is_dataset or "buffer_size" in draw.op.named_inputs]


def _places_in_stream(schedule: Schedule) -> dict[KernelDraw, Hashable]:
    """Gives each draw its place in its random stream. Draws with equal places give equal numbers."""
    positions: Counter[Hashable] = Counter()
    found: dict[KernelDraw, Hashable] = {}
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


def _run_eagerly(schedule: Schedule, draw: KernelDraw) -> list[np.ndarray]:
    """Returns the numbers that a draw really gives eagerly.

    Eager ops of one type with the same attributes share a kernel, until `set_seed` drops it.
    """
    earlier: list[KernelDraw] = []
    for item in schedule[: schedule.index(draw)]:
        if isinstance(item, Reseeding):
            earlier.clear()
        elif (item.op.type, item.op.attrs) == (draw.op.type, draw.op.attrs):
            earlier.append(item)
    return _draws_after(earlier, draw)


def _seeds_before_calls(events: list[Event], trace: int) -> list[Seeded]:
    """Returns the last `set_seed` before each call of the trace that had one."""
    found, latest = [], None
    for event in events:
        if isinstance(event, Seeded):
            latest = event
        elif isinstance(event, Call) and event.trace == trace and latest is not None:
            found.append(latest)
            latest = None
    return found


def _draws_after(earlier: Sequence[KernelDraw], draw: KernelDraw) -> list[np.ndarray]:
    """Draws from one kernel that has first made the `earlier` draws, which may have other sizes."""
    if draw.is_dataset:
        return _in_two_graphs(draw).first
    signature = [tf.TensorSpec(None, tensor.dtype) for tensor in draw.op.inputs]
    kernel = tf.function(lambda *inputs: _add_op(draw, inputs), input_signature=signature, autograph=False)
    for other in earlier:
        kernel(*other.op.inputs)
    return [tensors.host_view(kernel(*draw.op.inputs)) for _ in range(_DRAWS)]


def _in_two_calls(draw: KernelDraw) -> DrawPair:
    """Draws in successive calls of one graph."""
    graph = tf.function(lambda: _add_op(draw), autograph=False)
    numbers = [tensors.host_view(graph()) for _ in range(_DRAWS + 1)]
    return DrawPair(numbers[:-1], numbers[1:])


def _in_two_nodes(first: KernelDraw, second: KernelDraw) -> DrawPair:
    """Draws from two nodes of one graph."""
    graph = tf.function(lambda: (_add_op(first), _add_op(second)), autograph=False)
    calls = [graph() for _ in range(_DRAWS)]
    return DrawPair([tensors.host_view(one) for one, _ in calls], [tensors.host_view(other) for _, other in calls])


def _in_two_graphs(draw: KernelDraw, xla: bool = False) -> DrawPair:
    """Draws in two graphs, as two traces do, or as one does before and after `set_seed` has dropped its kernels."""
    graphs = [tf.function(lambda: _add_op(draw), autograph=False, jit_compile=xla) for _ in range(2)]
    return DrawPair(*([tensors.host_view(graph()) for _ in range(_DRAWS)] for graph in graphs))


def _in_two_passes(draw: KernelDraw) -> DrawPair:
    """Draws in the function of a dataset, in two passes over it."""
    dataset = tf.data.Dataset.range(_DRAWS).map(tf.autograph.experimental.do_not_convert(lambda _: _add_op(draw)))
    return DrawPair(*([tensors.host_view(element) for element in dataset] for _ in range(2)))


def _add_op(draw: KernelDraw, inputs: Sequence[Tensor] = ()) -> Tensor:
    """Adds the op to the graph that is being traced, and gives its first output."""
    if draw.is_dataset:
        return _shuffled_range(*draw.seeds)
    op = draw.op._replace(inputs=list(inputs or draw.op.inputs))
    return replaying.call_raw_op(op.type, {**op.settings, **op.named_inputs})[0]


def _shuffled_range(seed: int, op_seed: int) -> Tensor:
    """Shuffles a range with exactly these seeds. `Dataset.shuffle` would make seeds of its own."""
    ops, size = tf.raw_ops, _SHUFFLED_ITEMS
    items = {"output_types": [tf.int64], "output_shapes": [[]]}
    batch = {"output_types": [tf.int64], "output_shapes": [[None]]}
    shuffled = ops.ShuffleDatasetV3(
        input_dataset=ops.RangeDataset(start=0, stop=size, step=1, **items),
        buffer_size=size,
        seed=seed,
        seed2=op_seed,
        seed_generator=ops.DummySeedGenerator(),
        **items,
    )
    whole = ops.BatchDataset(input_dataset=shuffled, batch_size=size, **batch)
    return ops.DatasetToSingleElement(dataset=whole, **batch)[0]
