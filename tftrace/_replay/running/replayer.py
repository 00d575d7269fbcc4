"""Runs the witnesses of one trace with any executor, each from its own state and at a length that fits the budget."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Callable, NamedTuple, Optional, Union

import tensorflow as tf

from tftrace._compat import functions, op_traits, pipelines, tensors
from tftrace._compat.aliases import ConcreteFunction, Tensor, TensorKey, Variable
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._replay.limits import Stop, TooLong
from tftrace._replay.ops.interpreter import FEWEST_PASSES, Pins, PreparedGraph, SavedGraph
from tftrace._replay.ops.kernels import Noise
from tftrace._replay.outcomes import comparison
from tftrace._replay.outcomes.comparison import Mismatch, Reference, Spreads
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running import forcing
from tftrace._replay.running.executors import EagerPython, Executor, InterpretedGraph
from tftrace._replay.running.forcing import ShortLoops
from tftrace._replay.running.prepared_call import BoundGraph, PreparedCall, TraceCall, handles, prepare
from tftrace._replay.running.scope import Scope
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._state.guards import Route
from tftrace._state.saved import SavedValue
from tftrace._state.slots import MISSING
from tftrace._witness.calls import Held, Witness
from tftrace._witness.traces import TraceFacts

TOO_LARGE_TO_RETRACE = "its constants are too large for memory_mb to trace it again"
# For each second of the time budget, a call may run this many ops in the later passes of its loops.
_REPEATED_OPS_PER_SECOND = 250
# A call whose loops are shortened gets a part of that, so that a search can afford many runs of it.
_SHARE_WHEN_SHORTENED = 1 / 8
_SHARE_OF_TIME_FOR_ONE_RUN = 1 / 24
_PASSES_TRIED = (64, 16, 4, FEWEST_PASSES)

# Interprets a call, and stops it once its loops have repeated so many ops.
Probe = Callable[[PreparedCall, float], Outcome]


class Retrace(NamedTuple):
    """What tracing a function again did, and the graph that it gave, if any."""

    tracing: Outcome
    graph: Optional[BoundGraph]


class Replayer:
    """Runs the witnesses of one trace for one explanation, and keeps what all those runs can share."""

    def __init__(
        self,
        sandbox: Sandbox,
        trace: TraceFacts,
        variable_names: Mapping[TensorKey, str],
        tensor_stores: Sequence[Route],
    ) -> None:
        """`tensor_stores` are the places in which any trace has left a symbolic tensor."""
        self.sandbox, self.trace, self._tensor_stores = sandbox, trace, tensor_stores
        own_names = {tensors.key_of(part.handle): tensors.variable_name(part) for part in trace.variables}
        self.variable_names = {**own_names, **variable_names}
        self.ops_run = 0
        self._length = CallLength(sandbox.deadline.seconds)
        self._calls: dict[Witness, PreparedCall] = {}
        self._graph_calls: dict[Witness, PreparedCall] = {}
        self._graphs: dict[Witness, BoundGraph] = {}
        self._without_collectives: dict[Hashable, ConcreteFunction] = {}
        self._unsteady: dict[PreparedCall, Optional[Reference]] = {}
        # What the runs gave by which the latest call was prepared, until they are asked for.
        self._spare_runs: dict[tuple[Witness, type], Outcome] = {}
        # How far rounding moves the results of each outcome that has been a reference.
        self._spreads: weakref.WeakKeyDictionary[Outcome, Spreads] = weakref.WeakKeyDictionary()
        # Holds each trace, so that its id is not given to another.
        self._programs: dict[int, tuple[ConcreteFunction, PreparedGraph]] = {}

    def prepare(self, witness: Witness) -> PreparedCall:
        """Makes a witness ready for any executor. That can take runs of it, which `known_eager` may still use."""
        if witness not in self._calls:
            self._calls[witness] = self._with_usable_arguments(self.prepare_graph(witness))
        return self._calls[witness]

    def prepare_graph(self, witness: Witness) -> PreparedCall:
        """Makes a witness ready for the executors that run none of its Python."""
        if witness not in self._graph_calls:
            call = prepare(self.trace, witness, self.variable_names)
            if self.trace.concrete is not None and self._trace_holds(lambda op: op in (*library.LOOPS, "ScanDataset")):
                call = self._length.within_reach(call, self._probe)
            self._graph_calls[witness] = call
        return self._graph_calls[witness]

    def _with_usable_arguments(self, call: PreparedCall) -> PreparedCall:
        """Turns a call's arrays into tensors, as tf.function does, if its Python fails on arrays."""
        if not call.has_loose_arguments or self.trace.concrete is None:
            return call
        eager = self.eager(call)
        if isinstance(eager.error, (TypeError, AttributeError)):
            return call.with_tensor_arguments()
        self._spare_runs[call.witness, EagerPython] = eager
        return call

    def release(self, call: PreparedCall) -> None:
        """Frees what the runs of one call have shared. Later runs of it get other random bits."""
        call.draws.clear()
        self._unsteady.pop(call, None)
        self._spare_runs.clear()

    def first_eager_run(self, witness: Witness) -> tuple[PreparedCall, Outcome]:
        """Prepares a witness, and runs it eagerly.

        Some libraries run much Python for each op. A run that shows this is given up, and its loops shortened.
        """
        call = self.prepare(witness)
        if not self._length.has_long_loops:
            return call, self.known_eager(call)
        outcome = self.run(call, EagerPython(call, most_seconds=self._length.seconds_for_one_run))
        if not isinstance(outcome.stop, TooLong):
            return call, outcome
        self._length.allow_only(outcome.ops.count)
        del self._calls[witness], self._graph_calls[witness]
        call = self.prepare(witness)
        return call, self.known_eager(call)

    def _probe(self, call: PreparedCall, most_ops: float) -> Outcome:
        self._spare_runs.clear()
        outcome = self.run(call, InterpretedGraph(self.graph_of(call), most_repeated_ops=most_ops))
        if outcome.stop is None:
            self._spare_runs[call.witness, InterpretedGraph] = outcome
        return outcome

    def _trace_holds(self, is_wanted: Callable[[str], bool]) -> bool:
        return any(map(is_wanted, self.program(self.trace.concrete).source.op_types))

    @functools.cached_property
    def joins_devices(self) -> bool:
        """Says whether the graph has collective ops.

        A new trace, in which the sandbox puts plain sums, then stands in for it.
        """
        return self.trace.concrete is not None and self._trace_holds(op_traits.joins_devices)

    @contextlib.contextmanager
    def scope(self, call: PreparedCall, changes: Iterable[Held] = ()) -> Iterator[Scope]:
        """Sets up the witness's variables, and Python state as the trace read it, apart from `changes`."""
        trace = self.trace
        held = dict(trace.models)
        if trace.concrete is not None:
            left = ((route, route.save()) for route in self._tensor_stores)
            held.update((route, saved) for route, saved in left if _holds_leftover(saved))
        models = {route for route, _ in trace.models}
        held.update(call.witness.state)
        held.update((read.route, read.traced) for read in trace.reads if read.can_be_put_back)
        # A tensor that tracing left in Python state is of no use to eager code.
        held.update((store.route, store.before) for store in trace.tensor_stores)
        changed = dict(changes)
        # The changes come last, so that a container which is put back does not undo a change to its item.
        state = [*((route, saved) for route, saved in held.items() if route not in changed), *changed.items()]
        if trace.concrete is not None:
            state = [(at, saved if at in models else _with_real_tensors(saved)) for at, saved in state]
        roots = [call.function, getattr(call.function, "python_function", None), trace.instance]
        if trace.stage:
            roots.append(pipelines.user_function(trace.stage.function))
        passes = call.short_loops.passes if call.short_loops else None
        scope = Scope(self.sandbox, call.batches, call.python_calls, call.draws, roots, passes)
        device = tf.device(call.witness.device) if call.witness.device else contextlib.nullcontext()
        with scope.entered(call.witness.variables or (), state, [write.route for write in trace.writes]), device:
            yield scope

    def run(self, call: PreparedCall, executor: Executor, changes: Iterable[Held] = ()) -> Outcome:
        if any(witness is not call.witness for witness, _ in self._spare_runs):
            self._spare_runs.clear()
        with self.scope(call, changes) as scope:
            outcome = executor.run(scope)
        self.ops_run += outcome.ops.count
        return outcome

    def eager(self, call: PreparedCall, *, log: bool = False) -> Outcome:
        return self.run(call, EagerPython(call, log))

    def interpreted(self, call: PreparedCall, *, log: bool = False, pins: Optional[Pins] = None) -> Outcome:
        return self.run(call, InterpretedGraph(self.graph_of(call), log, pins=pins))

    def known_eager(self, call: PreparedCall) -> Outcome:
        """Returns the eager run that preparing the call has made, or else a new one.

        A run with a forced statement or a moved clock must use `eager`.
        """
        return self._reused(call, EagerPython) or self.eager(call)

    def known_interpreted(self, call: PreparedCall) -> Outcome:
        """Returns the interpreted run that preparing the call has made, or else a new one."""
        return self._reused(call, InterpretedGraph) or self.interpreted(call)

    def _reused(self, call: PreparedCall, executor: type) -> Optional[Outcome]:
        outcome = self._spare_runs.pop((call.witness, executor), None)
        if outcome is not None:
            # It counts as the run that it stands for, or what is saved would be spent on further samples.
            self.ops_run += outcome.ops.count
        return outcome

    def reference(
        self,
        call: PreparedCall,
        interpreted: Outcome,
        pins: Optional[Pins] = None,
        graph: Optional[BoundGraph] = None,
        for_compilers: bool = False,
    ) -> Reference:
        """Makes a reference of an interpreted outcome, which may come from another graph than the call's own."""

        def run_with(noise: Noise) -> Outcome:
            return self.run(call, InterpretedGraph(graph or self.graph_of(call), noise=noise, pins=pins))

        spreads = self._spreads.setdefault(interpreted, {})
        coarse = self.sandbox.multiplies_coarsely
        return Reference(interpreted, self.variable_names, run_with, spreads, coarse, for_compilers)

    def apart(self, call: PreparedCall, first: Outcome, second: Outcome) -> list[Mismatch]:
        """Compares two runs with the same kernels.

        These round alike, unless a kernel does not repeat its own result.
        """
        found = comparison.above_floor(comparison.mismatches(first, second, self.variable_names, effects=True))
        unsteady = self._reference_if_unsteady(call) if found else None
        return found if unsteady is None else unsteady.beyond_rounding(found)

    def _reference_if_unsteady(self, call: PreparedCall) -> Optional[Reference]:
        """Returns a reference if two runs of the graph differ.

        Kernels that add with atomics do so in another order each time. Running the graph twice shows that.
        """
        if call not in self._unsteady:
            self._unsteady[call] = None
            if self.trace.concrete is not None:
                first, second = self.interpreted(call), self.interpreted(call)
                if not first.stop and comparison.mismatches(first, second, {}):
                    self._unsteady[call] = self.reference(call, first)
        return self._unsteady[call]

    def graph_of(self, call: PreparedCall) -> BoundGraph:
        if call.witness not in self._graphs:
            if self.joins_devices:
                graph = self._graph_without_collectives(call)
            else:
                graph = call.graph or self._graph_with_tape(call)
            self._graphs[call.witness] = BoundGraph(graph.concrete, graph.inputs, self.program(graph.concrete))
        return self._graphs[call.witness]

    def program(self, concrete: ConcreteFunction) -> PreparedGraph:
        if isinstance(concrete, SavedGraph):
            return concrete
        if id(concrete) not in self._programs:
            self._programs[id(concrete)] = concrete, _program_of(concrete)
        return self._programs[id(concrete)][1]

    def uses_xla(self, call: PreparedCall) -> bool:
        return self.graph_of(call).program.source.uses_xla

    def holds_any(self, call: PreparedCall, op_types: Iterable[str]) -> bool:
        return not self.graph_of(call).program.source.op_types.isdisjoint(op_types)

    @functools.cached_property
    def has_room_to_retrace(self) -> bool:
        """Says whether the graph's constants are small enough to trace it again.

        Tracing copies each constant about six times.
        """
        constants = 0 if self.trace.concrete is None else self.program(self.trace.concrete).constant_bytes()
        return constants <= self.sandbox.room.for_constants_of_a_new_trace

    def retrace(self, call: PreparedCall, changes: Iterable[Held] = ()) -> Retrace:
        """Traces the Python again, outside the user's caches. Without room for that, the tracing is stopped."""

        def trace() -> TraceCall:
            if not has_room:
                raise Stop(TOO_LARGE_TO_RETRACE)
            if self.trace.stage:
                copy = functions.as_function(call.function)
            else:
                copy = functions.fresh_copy(self.trace.function)
            args, kwargs = call.traced_signature()
            return call.graph_call(copy.get_concrete_function(*args, **kwargs))

        has_room = self.has_room_to_retrace
        with self.scope(call, [*self.state_before_tracing(), *changes]) as scope:
            tracing, graph = scope.trace(trace)
        if graph is None:
            return Retrace(tracing, None)
        # Unlike the trace's own graph, it is freed once its experiment is over.
        return Retrace(tracing, BoundGraph(graph.concrete, graph.inputs, _program_of(graph.concrete)))

    def for_a_new_trace(self, call: PreparedCall) -> Optional["Replayer"]:
        """Returns a replayer for a trace that is made for this call, with all that tracing wrote in place."""
        trace = dataclasses.replace(self.trace, writes=())
        graph = Replayer(self.sandbox, trace, self.variable_names, self._tensor_stores).retrace(call).graph
        if graph is None:
            return None
        witness = dataclasses.replace(call.witness, inputs=tuple(graph.inputs), result=None)
        trace = dataclasses.replace(trace, concrete=graph.concrete, witnesses=(witness,))
        return Replayer(self.sandbox, trace, self.variable_names, self._tensor_stores)

    def graph_for(self, inputs: Sequence[Union[Tensor, Variable]]) -> BoundGraph:
        """Binds the graph for a call that is no witness, given all of its inputs."""
        if not self.joins_devices:
            return BoundGraph(self.trace.concrete, handles(inputs), self.program(self.trace.concrete))
        if not self.trace.witnesses:
            raise Stop("it needs its peers for a collective op")
        graph = self.graph_of(self.prepare(self.trace.witnesses[0]))
        given = handles(functions.without_captures(self.trace.concrete, list(inputs)))
        return graph._replace(inputs=[*given, *graph.inputs[len(given) :]])

    def state_before_tracing(self) -> list[Held]:
        """Undoes what tracing wrote, but not what it added: a built layer needs the attributes that `build` gave it."""
        written = [(write.route, write.before) for write in self.trace.writes if write.before.value is not MISSING]
        return [*written, *self.trace.unbuilt]

    def _graph_with_tape(self, call: PreparedCall) -> TraceCall:
        with self.scope(call) as scope:
            tracing, graph = scope.trace(lambda: call.graph_call(self.trace.concrete))
        if graph is None:
            raise tracing.stop or comparison.stop_for("tracing its gradient", tracing.error)
        return graph

    def _graph_without_collectives(self, call: PreparedCall) -> TraceCall:
        shapes = tuple(map(tensors.static_shape, call.witness.inputs))
        if shapes in self._without_collectives and call.outer_tape is None:
            return call.graph_call(self._without_collectives[shapes])
        tracing, graph = self.retrace(call)
        if graph is None:
            raise tracing.stop or comparison.stop_for("tracing it without its collective ops", tracing.error)
        self._without_collectives[shapes] = graph.concrete
        return TraceCall(graph.concrete, graph.inputs)


def _program_of(concrete: ConcreteFunction) -> PreparedGraph:
    return PreparedGraph(Library(functions.atomic_of(concrete), follows_reduce=True))


class CallLength:
    """Decides by how much the loops of one trace's calls must be shortened to fit the time budget."""

    def __init__(self, budget_seconds: float) -> None:
        self.seconds_for_one_run = budget_seconds * _SHARE_OF_TIME_FOR_ONE_RUN
        self._most_ops = budget_seconds * _REPEATED_OPS_PER_SECOND
        # A call has been seen whose loops could be shorter.
        self.has_long_loops = False
        self._has_shortened = False

    def allow_only(self, ops: int) -> None:
        self._most_ops = min(self._most_ops, ops)

    def within_reach(self, call: PreparedCall, probe: Probe) -> PreparedCall:
        """Returns the call itself, or with its loops shortened."""
        # After one call that was too long, the others are likely to be so too, and less is spent on finding out.
        outcome = probe(call, self._most_ops * (_SHARE_WHEN_SHORTENED if self._has_shortened else 1))
        self.has_long_loops |= any(turn.is_loop and turn.taken > FEWEST_PASSES for turn in outcome.graph_path.turns)
        if not isinstance(outcome.stop, TooLong):
            return call
        self._has_shortened = True
        for passes in _PASSES_TRIED:
            batches = forcing.first_batches(call.batches, passes)
            shorter = dataclasses.replace(call, batches=batches, short_loops=ShortLoops(passes))
            outcome = probe(shorter, self._most_ops * _SHARE_WHEN_SHORTENED)
            if not isinstance(outcome.stop, TooLong):
                break
        spots = forcing.spots_of(outcome.graph_path.turns)
        return dataclasses.replace(shorter, short_loops=ShortLoops(passes, spots))


def _holds_leftover(saved: SavedValue) -> bool:
    """Says whether tracing has left a symbolic tensor in this piece of Python state."""
    return any(map(tensors.is_symbolic, saved.leaves()))


def _with_real_tensors(saved: SavedValue) -> SavedValue:
    """Puts real tensors in place of the symbolic ones that tracing left, as an eager program would have them.

    Zeros will do: a trace that had computed with a leftover would have failed.
    """
    if not _holds_leftover(saved):
        return saved
    with saved.contents_put_back():
        return SavedValue(tf.nest.map_structure(_as_real_tensor, saved.value))


def _as_real_tensor(value: object) -> object:
    if not isinstance(value, tf.Tensor) or tensors.is_eager(value) or value.dtype in (tf.variant, tf.resource):
        return value
    return tf.zeros([1 if size is None else size for size in tensors.static_shape(value) or ()], value.dtype)
