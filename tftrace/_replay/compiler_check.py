"""Holds a compiled copy of the real graph against the interpreted graph, and both against the recorded call.

A replay that cannot repeat what the recorded call gave has lost something, so nothing is concluded from it.
"""

from typing import Callable, NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import functions, op_traits, python_calls, replaying
from tftrace._compat.op_traits import Randomness
from tftrace._graphs.library import Library
from tftrace._log.evidence import Obstacle
from tftrace._replay.experiments import graph_rewrite, pruned_op, xla
from tftrace._replay.experiments.compiler_mismatch import (
    CompiledRuns,
    CompilerMismatch,
    unexplained,
    with_bounded_loops,
)
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.limits import Stop
from tftrace._replay.ops.runner import OUTSIDE_EFFECTS
from tftrace._replay.outcomes.comparison import Mismatch, Reference, stop_for
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.executors import RecordedCall
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._replay.running.replayer import Replayer
from tftrace._witness.calls import Witness

# Tried in this order until one has explained the difference.
_WHY_A_COMPILER_DIFFERS: tuple[Callable[[CompilerMismatch], bool], ...] = (
    xla.explain,
    pruned_op.skipped_error,
    graph_rewrite.explain,
    unexplained,
)
# Stateful ops whose names start so do the same in a replay as they did, given the witness.
_RESTORED = (
    *("ReadVariableOp", "Assign", "Resource", "Variable", "VarIsInitializedOp", "DisableCopyOnRead", "Rng"),
    *("Iterator", "Optional", "Assert", "CheckNumerics", "Print"),
)


class Checked(NamedTuple):
    """What the check of one call came to. For a difference, a cause or an obstacle has been reported."""

    was_compiled: bool = True
    differs: bool = False
    # The differences that rounding explains.
    rounding: tuple[Mismatch, ...] = ()


class CompilerCheck:
    """Checks the witnesses of one trace against Grappler and XLA, for one explanation."""

    def __init__(self, replayer: Replayer, reporter: Reporter) -> None:
        self._replayer, self._reporter = replayer, reporter
        self._runs = CompiledRuns(replayer)

    def release(self) -> None:
        """Frees the compiled copies, and the draws that they hold."""
        self._runs = CompiledRuns(self._replayer)

    def check(self, call: PreparedCall, graph: Outcome) -> Checked:
        try:
            return self._check(call, graph)
        except Stop as stop:
            reason = f"Grappler and XLA were not checked: {stop.reason}"
            self._reporter.leave_out(Obstacle.NOT_COMPILED, reason, detail=stop.detail)
            return Checked(was_compiled=False)

    def _check(self, call: PreparedCall, graph: Outcome) -> Checked:
        replayer, runs, trace = self._replayer, self._runs, self._replayer.trace
        if not _has_the_traces_constants(replayer, call):
            return self._unfaithful()
        real = _real_outcome(replayer, call, graph)
        call = with_bounded_loops(call, graph)
        pruned_op.skipped_python(runs, self._reporter, call, graph)
        interpreted = runs.pinned(call, graph)
        reference = replayer.reference(call, interpreted, runs.pins, for_compilers=True)
        compiled = self._run_compiled(call, reference)
        every = reference.inexact(compiled)
        if trace.scales_loss and any(mismatch.id in trace.loss_scales for mismatch in every):
            raise Stop("rounding made a loss scale overflow in one mode only, which then skipped its update")
        if compiled.error and not interpreted.error and call.witness.failure is None:
            raise stop_for("the real call returned, and a copy of its graph", compiled.error)
        if compiled.error and call.witness.result is not None:
            return self._unfaithful()
        if call.witness.failure is not None and not compiled.error:
            # A draw or a Python call that is a constant can spare XLA the very thing that it failed on.
            drawing = runs.run(call, interpreted, really_draws=True)
            if type(drawing.error).__name__ == call.witness.failure.type:
                compiled = drawing
        if reference.mismatches(compiled):
            if real is not None and interpreted is graph and reference.from_real(compiled, real):
                return self._unfaithful()
            mismatch = self._mismatch(call, reference, compiled)
            any(experiment(mismatch) for experiment in _WHY_A_COMPILER_DIFFERS)
            return Checked(differs=True)
        if real is not None and replayer.reference(call, graph, for_compilers=True).from_real(graph, real):
            return self._explain_real(call, reference, real) if interpreted is graph else self._unfaithful()
        return Checked(rounding=tuple(every))

    def _run_compiled(self, call: PreparedCall, reference: Reference) -> Outcome:
        """Runs the compiled copy.

        A graph's ops run on many threads, so a difference counts only if a second run has one too.
        """
        first = self._runs.run(call, reference.outcome)
        if self._replayer.trace.scales_loss or not reference.mismatches(first):
            return first
        second = self._runs.run(call, reference.outcome)
        if reference.mismatches(second):
            return first
        reason = "one run of a copy of its graph gave another result than the next, which agreed with eager"
        self._reporter.leave_out(Obstacle.SAMPLED, reason)
        return second

    def _explain_real(self, call: PreparedCall, reference: Reference, real: Outcome) -> Checked:
        """Looks for a cause where the copy agrees with the interpreter, and the real call with neither."""
        if not _is_swappable(self._replayer, call):
            # A further copy could match the real call only by the same accident of timing.
            return self._unfaithful()
        swappable = self._runs.run(call, reference.outcome, swappable=True)
        if reference.from_real(swappable, real) or not reference.mismatches(swappable):
            return self._unfaithful()
        graph_rewrite.swapped_function(self._mismatch(call, reference, swappable))
        return Checked(differs=True)

    def _mismatch(self, call: PreparedCall, reference: Reference, compiled: Outcome) -> CompilerMismatch:
        found = [mismatch.swapped() for mismatch in reference.mismatches(compiled)]
        return CompilerMismatch(self._runs, self._reporter, call, reference, compiled, found)

    def _unfaithful(self) -> Checked:
        reason = (
            "a replay of its graph does not give what the recorded call returned, so it has lost something, "
            "or the result depends on the timing of TensorFlow's threads"
        )
        self._reporter.leave_out(Obstacle.UNFAITHFUL, reason)
        return Checked(differs=True)


def _real_outcome(replayer: Replayer, call: PreparedCall, interpreted: Outcome) -> Optional[Outcome]:
    """Returns what the recorded call gave, if the witness holds that and everything that it depended on."""
    witness = call.witness
    if witness.result is None or witness.variables is None or call.is_made_up or call.outer_tape is not None:
        return None
    if call.short_loops or interpreted.graph_path.elements or not _had_real_batches(witness, interpreted):
        return None
    ops = interpreted.ops
    if ops.randomness & {Randomness.KERNEL, Randomness.DATASET} or not all(map(_repeats, ops.types)):
        return None
    # XLA, or another implementation that Grappler swaps in, makes other numbers from the same seed.
    if Randomness.INPUT in ops.randomness and (_is_swappable(replayer, call) or replayer.uses_xla(call)):
        return None
    return replayer.run(call, RecordedCall(witness.result))


def _is_swappable(replayer: Replayer, call: PreparedCall) -> bool:
    """Says whether Grappler may put another implementation in place of one of the graph's functions."""
    source = replayer.graph_of(call).program.source
    return any(replaying.implements_api(source.definition(name)) for name in source.names())


def _has_the_traces_constants(replayer: Replayer, call: PreparedCall) -> bool:
    """Says whether the replayed graph has the real one's float constants.

    Where a new trace stands in for the real one, it may have read Python state that changed unseen.
    """
    if not replayer.joins_devices:
        return True
    real, new = replayer.program(replayer.trace.concrete), replayer.graph_of(call).program
    return _float_constants(new.source) <= _float_constants(real.source)


def _float_constants(source: Library) -> set[bytes]:
    values = [node.attr["value"].tensor for _, node in source.nodes() if node.op == "Const"]
    return {value.SerializeToString() for value in values if tf.as_dtype(value.dtype).is_floating}


def _had_real_batches(witness: Witness, interpreted: Outcome) -> bool:
    """Says whether the run read the batches that the real call read.

    Without taps another batch stands in for the real one, and a loop keeps those of its first passes only.
    """
    taken = interpreted.ops.feed.taken
    if not taken:
        return True
    has_loop = any(turn.is_loop for turn in interpreted.graph_path.turns)
    return witness.batches is not None and taken <= len(witness.batches) and not has_loop


def _repeats(op_type: str) -> bool:
    """Says whether an op does in a replay what it did in the real call, apart from any numbers that it draws."""
    if op_traits.draws_numbers(op_type):
        return True
    if op_type in python_calls.OPS:
        return False
    return not functions.is_stateful(op_type) or op_type in OUTSIDE_EFFECTS or op_type.startswith(_RESTORED)
