"""Runs compiled copies of a graph, and serves the experiments on a call in which one differs from the interpreter."""

import dataclasses
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import op_traits, python_calls, tensors
from tftrace._compat.aliases import Tensor
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._log import causes
from tftrace._log.causes import Cause, NotFinite
from tftrace._log.events import Location
from tftrace._log.evidence import Basis, Intervention, Rule
from tftrace._replay.arrays import not_finite
from tftrace._replay.experiments.reporter import Reporter, intervention, on_real_input, shown
from tftrace._replay.limits import OutOfTime, Stop
from tftrace._replay.ops.interpreter import NodeId, Pins
from tftrace._replay.ops.runner import RanOp
from tftrace._replay.outcomes.comparison import Mismatch, Reference
from tftrace._replay.outcomes.differing_ops import rewritten_ops
from tftrace._replay.outcomes.outcome import Outcome, ResultRole
from tftrace._replay.running.compiled_copy import CompiledCopy, config_without
from tftrace._replay.running.executors import CompiledGraph
from tftrace._replay.running.forcing import ShortLoops
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._replay.running.replayer import Replayer
from tftrace._state import places
from tftrace._witness.calls import Batch

_MOST_STARTS = 4


class CompiledRuns:
    """Runs compiled copies of one trace. One set of draws serves every witness that it fits, so each compiles once."""

    def __init__(self, replayer: Replayer) -> None:
        self.replayer = replayer
        self.pins: Pins = {}
        self._copies: dict[Hashable, CompiledCopy] = {}

    def pinned(self, call: PreparedCall, interpreted: Outcome) -> Outcome:
        """Returns the interpreted outcome with the draws that the copies hold as constants."""
        seen = interpreted.graph_path.unrepeatable
        if any(_shapes(run) != _shapes(runs[0]) for runs in seen.values() for run in runs):
            raise Stop("one random op draws tensors of several shapes in a call")
        own = {node: runs[0] for node, runs in seen.items()}
        fit = own.keys() == self.pins.keys() and all(_shapes(own[node]) == _shapes(self.pins[node]) for node in own)
        if not fit:
            self.pins, self._copies = own, {}
        ran_once = all(len(runs) == 1 for runs in seen.values())
        if not own or (not fit and ran_once):
            return interpreted
        return self.replayer.interpreted(call, pins=self.pins)

    def run(
        self,
        call: PreparedCall,
        interpreted: Outcome,
        *,
        xla: bool = True,
        passes_off: tuple[str, ...] = (),
        tripwires: frozenset[NodeId] = frozenset(),
        swappable: bool = False,
        really_draws: bool = False,
    ) -> Outcome:
        """Runs a compiled copy, and compiles it first if it is new.

        A copy that `really_draws` has no draws as constants, so only whether it raises can be compared.
        """
        graph, batches = self.replayer.graph_of(call), interpreted.ops.feed.served
        most_passes = dict.fromkeys(interpreted.graph_path.shortened, interpreted.ops.most_passes or 0)
        key = id(graph.concrete), xla, passes_off, tripwires, swappable, really_draws, frozenset(most_passes.items())
        elements = _elements_read(interpreted)
        if key not in self._copies or elements:
            source, pins = graph.program.source, self.pins
            if really_draws:
                real = {(name, node.name) for name, node in source.nodes() if _may_trouble_xla(source, name, node.op)}
                pins = {node: values for node, values in pins.items() if node not in real}
            # A function with further arguments could not be swapped for another.
            large = {} if swappable else graph.program.constants_over(self.replayer.sandbox.room.for_a_constant)
            self._copies[key] = CompiledCopy(source, pins, elements, xla, tripwires, swappable, most_passes, large)
        if self.replayer.trace.reads_iterator and not batches and not elements:
            raise Stop("no batch was read from its iterator")
        outcome = self.replayer.run(
            call, CompiledGraph(graph, self._copies[key], batches, config_without(passes_off, xla))
        )
        if outcome.stop:
            raise outcome.stop
        return outcome


def _may_trouble_xla(source: Library, function: str, op_type: str) -> bool:
    """Says whether an op that the copies hold as a constant could make XLA fail.

    XLA refuses a Python call when it compiles, so that one never runs.
    """
    if op_type in python_calls.OPS:
        return library.is_compiled(source.definition(function))
    return op_traits.draws_numbers(op_type)


def with_bounded_loops(call: PreparedCall, interpreted: Outcome) -> PreparedCall:
    """Limits the call's loops to the passes that the interpreter took.

    A loop that waits for a draw, or for what Python returns, may never end once that is a constant.
    """
    path = interpreted.graph_path
    longest = max((turn.taken for turn in path.turns if turn.is_loop), default=None)
    if call.short_loops or longest is None or not path.unrepeatable:
        return call
    reduced = [len(elements) for passes in path.elements.values() for elements in passes]
    return dataclasses.replace(call, short_loops=ShortLoops(max(1, longest, *reduced)))


def _elements_read(interpreted: Outcome) -> dict[NodeId, list[Batch]]:
    """Returns the elements that each dataset gave. A copy holds these as constants, so it serves one witness only."""
    read = interpreted.graph_path.elements
    longest = {node: max(passes, key=len) for node, passes in read.items()}
    if not all(_starts_alike(one, longest[node]) for node, passes in read.items() for one in passes):
        raise Stop("one loop goes over a dataset several times in a call, and gets other elements each time")
    if not all(longest.values()):
        raise Stop("a dataset that it reads gave no element")
    return longest


def _starts_alike(one: list[Batch], other: list[Batch]) -> bool:
    pairs = [pair for batches in zip(one, other) for pair in zip(*batches)]
    return one is other or all(
        first.dtype != tf.variant and np.array_equal(tensors.host_view(first), tensors.host_view(second))
        for first, second in pairs
    )


def _shapes(values: list[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(value.shape) for value in values]


class RewrittenOps(NamedTuple):
    """The ops at which a compiled graph first goes wrong, as far as they could be singled out."""

    types: tuple[str, ...]
    # Compilers differ most in how they treat NaN and Inf.
    special_input: Optional[NotFinite]
    location: Optional[Location]
    related: list[Optional[Location]]
    # The name of the last one's node, or failing that, of the node that gives the wrong result.
    node: Optional[str] = None


@dataclass(frozen=True, eq=False)
class CompilerMismatch:
    """One such call, with what the experiments on it share. An experiment returns whether it explained it."""

    runs: CompiledRuns
    reporter: Reporter
    call: PreparedCall
    # The interpreted graph, which stands for eager code.
    reference: Reference
    compiled: Outcome
    mismatches: list[Mismatch]

    @property
    def is_error(self) -> bool:
        return self.mismatches[0].role is ResultRole.ERROR

    @property
    def failed_op(self) -> Optional[RanOp]:
        """Returns the op that raises when the graph is run op by op."""
        return self.reference.outcome.ops.failed

    def removed_by(self, *, xla: bool, passes_off: tuple[str, ...] = ()) -> Optional[Intervention]:
        """Runs a copy with these stages switched off, and returns the proof if it agrees."""
        interpreted = self.reference.outcome
        changed = self.runs.run(self.call, interpreted, xla=xla, passes_off=passes_off)
        return intervention(self.mismatches[0], changed, interpreted) if self.reference.agrees(changed) else None

    def raising_op(self) -> tuple[Optional[str], Optional[Location]]:
        """Returns the type and the line of the node that the compiled copy's error names."""
        named = re.search(r"\{\{node ([^}]+)\}\}", str(self.compiled.error))
        source = self.runs.replayer.graph_of(self.call).program.source
        # Inlining puts the names of the calling nodes in front.
        fitting = [(function, node) for function, node in source.nodes() if named and named[1].endswith(node.name)]
        if not fitting:
            return None, None
        function, node = max(fitting, key=lambda pair: len(pair[1].name))
        return node.op, places.user_location(source.stack(function, node.name))

    def changed_ops(self, xla: bool) -> RewrittenOps:
        """Searches for the ops that the compiler changed.

        The search is long in a large graph. If the time ends in it, the compiler can still be named.
        """
        try:
            return self._search_for_ops(xla)
        except OutOfTime:
            return RewrittenOps((), None, None, [])

    def _search_for_ops(self, xla: bool) -> RewrittenOps:
        replayer = self.runs.replayer
        logged = replayer.interpreted(self.call, log=True, pins=self.runs.pins)
        flow, key = logged.flow, self.mismatches[0].key_in(logged)
        # A metric passes through a variable, where the search ends, so other results are tried too.
        others = [logged.loss and logged.loss.key, *(mismatch.key_in(logged) for mismatch in self.mismatches[1:])]
        starts = list(dict.fromkeys([key, *others]))[:_MOST_STARTS]
        ops: list[RanOp] = []
        for start in starts:
            ops = ops or rewritten_ops(flow, start, xla, replayer.sandbox.deadline.check)
        if not ops:
            producer = None if key is None else flow.producers.get(key)
            if producer is None:
                return RewrittenOps((), None, None, [])
            return RewrittenOps((), None, producer.location, [], producer.node.name)
        nearby = ops[::-1]
        if len(ops) == 1:
            nearby += filter(None, map(flow.producers.get, ops[0].inputs))
        related = [op.location for op in nearby if op.type != "Const"]
        types, last = tuple(op.type for op in ops), ops[-1]
        return RewrittenOps(
            types, not_finite(ops[0].input_values), last.location, related, last.node and last.node.name
        )

    def report(
        self, cause: Cause, basis: Basis, location: Optional[Location], related: Iterable[Optional[Location]] = ()
    ) -> None:
        self.reporter.report(
            cause,
            on_real_input(basis, self.call),
            location,
            related=related,
            differences=shown(self.mismatches),
            step=self.call.witness.step,
            made_up_input=self.call.is_made_up,
            on_call=self.call.witness.call,
        )


def unexplained(mismatch: CompilerMismatch) -> bool:
    """Reports a difference that every other experiment has left open. It is never confirmed."""
    if mismatch.is_error:
        op, location = mismatch.raising_op()
        mismatch.report(causes.GraphRaises(op), Rule(), location)
    else:
        cause = causes.UnexplainedCompiled(call=mismatch.call.witness.call)
        mismatch.report(cause, Rule(), mismatch.changed_ops(xla=False).location)
    return True
