"""Holds a compiled copy of the real graph against the interpreted graph, and both against the recorded call."""

from typing import Callable, NamedTuple

from tftrace._log.evidence import Obstacle
from tftrace._replay.engine.comparison import Mismatch, Reference, stop_for
from tftrace._replay.engine.outcome import Outcome
from tftrace._replay.engine.prepared_call import PreparedCall
from tftrace._replay.engine.replayer import Replayer
from tftrace._replay.engine.stops import Stop
from tftrace._replay.experiments import control, graph_rewrite, pruned_op, unexplained, xla
from tftrace._replay.experiments.compiler_mismatch import CompiledRuns, CompilerMismatch, with_bounded_loops
from tftrace._replay.experiments.reporter import Reporter

# Tried in this order until one has explained the difference.
_WHY_A_COMPILER_DIFFERS: tuple[Callable[[CompilerMismatch], bool], ...] = (
    xla.explain,
    pruned_op.skipped_error,
    graph_rewrite.explain,
    unexplained.in_compiler,
)


class Checked(NamedTuple):
    """What the check of one call came to. For a difference, a cause or an obstacle has been reported."""

    was_compiled: bool = True
    differs: bool = False
    # The differences that rounding explains.
    rounding: tuple[Mismatch, ...] = ()


class CompilerCheck:
    """Lives for one explanation, and checks the witnesses of one trace."""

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
        if not control.has_the_traces_constants(replayer, call):
            return self._unfaithful()
        real = control.real_outcome(replayer, call, graph)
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
        """A graph's ops run on many threads, so a difference counts only if a second run has one too."""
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
        """The copy agrees with the interpreter, and the real call with neither."""
        if not control.is_swappable(self._replayer, call):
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
