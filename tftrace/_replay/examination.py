"""Takes one trace through every experiment."""

from typing import Callable, Optional

import tensorflow as tf

from tftrace._log.events import Event
from tftrace._log.evidence import Agreement, Obstacle, Replayed
from tftrace._replay.engine import comparison
from tftrace._replay.engine.comparison import Mismatch, error_text
from tftrace._replay.engine.outcome import Outcome
from tftrace._replay.engine.prepared_call import PreparedCall
from tftrace._replay.engine.replayer import Replayer
from tftrace._replay.engine.stops import Stop
from tftrace._replay.experiments import (
    control_flow,
    frozen_value,
    graph_rewrite,
    lost_side_effect,
    mode_dependent_path,
    non_finite,
    pruned_op,
    random_seed,
    stale_state,
    unexplained,
    wrong_gradient,
    xla,
)
from tftrace._replay.experiments.compiler_mismatch import CompiledRuns, CompilerMismatch
from tftrace._replay.experiments.python_mismatch import PythonMismatch
from tftrace._replay.experiments.reporter import Reporter
from tftrace._state import places, syntax
from tftrace._state.places import Owner
from tftrace._witness.calls import Reason, Witness
from tftrace._witness.recorded import Recorded

# Tried in this order until one has explained the difference. Those that can only name a suspect come last.
_WHY_PYTHON_DIFFERS: tuple[Callable[[PythonMismatch], bool], ...] = (
    mode_dependent_path.lost_attribute,
    pruned_op.discarded_write,
    frozen_value.unseen_impurity,
    stale_state.unseen_change,
    mode_dependent_path.uncaught_in_graph,
    control_flow.unstaged_statement,
    mode_dependent_path.forced_branch,
    control_flow.nearest_statement,
    mode_dependent_path.nearest_branch,
    random_seed.different_random_ops,
    mode_dependent_path.other_value,
    unexplained.in_python,
)
_WHY_A_COMPILER_DIFFERS: tuple[Callable[[CompilerMismatch], bool], ...] = (
    xla.explain,
    pruned_op.skipped_error,
    graph_rewrite.explain,
    unexplained.in_compiler,
)
# Calls that were only sampled are replayed until this many ops have run for the trace.
_SAMPLE_OPS = 12_000


class Examination:
    """Lives for one explanation. Every trace gets its `begin` before any gets its `go_on`."""

    def __init__(
        self, replayer: Replayer, recorded: Recorded, events: list[Event], emit: Callable[[Event], None]
    ) -> None:
        self._replayer, self._recorded, self._events, self._emit = replayer, recorded, events, emit
        self._trace = replayer.trace
        self._reporter = Reporter(self._trace, emit)
        self._compiled_runs = CompiledRuns(replayer)
        self._first, *later = self._trace.witnesses
        self._later = sorted(later, key=lambda witness: (witness.reason is Reason.SAMPLE, witness.call))
        self._first_call_agreed = False
        self._ops_before = 0
        # The witnesses whose replay turned a weight into NaN.
        self.spoiling: list[Witness] = []

    def begin(self) -> None:
        """The first call, and every suspect."""
        replayer, reporter = self._replayer, self._reporter
        call = replayer.prepare(self._first)
        eager = self._eager(call)
        if eager is None:
            return
        if frozen_value.impure_calls(replayer, reporter, call, eager):
            self._note(call, Agreement.DIFFERS)
            return
        stale_state.changed_reads(replayer, reporter)
        found_before = reporter.causes_found
        others = [*self._later[:6], *self._later[-1:]] if self._trace.writes else []
        lost_side_effect.python_writes(replayer, reporter, [call, *map(replayer.prepare, others)], self._recorded)
        if reporter.causes_found > found_before:
            self._note(call, Agreement.DIFFERS)
            return
        self._ops_before = replayer.ops_run
        graph = self._compare(call, eager)
        if graph is not None:
            self._first_call_agreed = True
            random_seed.repeated_draws(replayer, reporter, call, graph, self._recorded, self._events)
            wrong_gradient.in_call(replayer, reporter, call, eager)

    def go_on(self) -> None:
        """Later calls: a fault may need a particular input."""
        if not self._first_call_agreed:
            return
        for witness in self._later:
            if witness.reason is Reason.SAMPLE and self._replayer.ops_run - self._ops_before > _SAMPLE_OPS:
                return
            call = self._replayer.prepare(witness)
            eager = self._eager(call)
            if eager is None or self._compare(call, eager) is None:
                return

    def _eager(self, call: PreparedCall) -> Optional[Outcome]:
        """None if the run had to be stopped. What it was about to do may itself be the divergence."""
        outcome = self._replayer.eager(call)
        stop = outcome.stop
        if stop is None:
            return outcome
        where = f" ({stop.spot[0]}:{stop.spot[1]})" if stop.spot else ""
        self._reporter.leave_out(Obstacle.STOPPED, f"the replay stopped because {stop.reason}{where}")
        frozen_value.advanced_iterator(self._replayer, self._reporter, call, stop)
        lost_side_effect.outside_write(self._replayer, self._reporter, call, stop)
        return None

    def _compare(self, call: PreparedCall, eager: Outcome) -> Optional[Outcome]:
        """The interpreted graph's outcome, if eager code and the compiled graph agree with it."""
        replayer, reporter = self._replayer, self._reporter
        if call.witness.variables is None:
            reason = "its variables did not fit the memory budget, so both modes ran from today's values"
            reporter.leave_out(Obstacle.SAMPLED, reason)
        graph = replayer.interpreted(call)
        _require_comparable(call, eager, graph)
        reference = replayer.reference(call, graph)
        if found := reference.mismatches(eager):
            mismatch = PythonMismatch(replayer, reporter, call, reference, found)
            any(experiment(mismatch) for experiment in _WHY_PYTHON_DIFFERS)
            self._note(call, Agreement.DIFFERS)
            return None
        if call.witness.reason is Reason.EXHAUSTED:
            self._note(call, Agreement.SAME, graph)
            return graph
        rounding, compiled = comparison.mismatches(eager, graph, replayer.variable_names), True
        try:
            in_compiler = self._compare_compiled(call, graph)
        except Stop as stop:
            reporter.leave_out(Obstacle.NOT_COMPILED, f"Grappler and XLA were not checked: {stop.reason}")
            in_compiler, compiled = [], False
        if in_compiler is None:
            self._note(call, Agreement.DIFFERS, compiled=True)
            return None
        if non_finite.spoils_a_weight(self._trace, graph):
            self.spoiling.append(call.witness)
        sized = [mismatch for mismatch in (*rounding, *in_compiler) if mismatch.scale]
        largest = max(sized, key=lambda mismatch: mismatch.size, default=None)
        self._note(call, Agreement.ROUNDING if largest else Agreement.SAME, graph, compiled, largest)
        return graph

    def _compare_compiled(self, call: PreparedCall, graph: Outcome) -> Optional[list[Mismatch]]:
        """The differences that rounding explains; None if there are others, for which a cause has been reported."""
        replayer, runs = self._replayer, self._compiled_runs
        pruned_op.skipped_python(runs, self._reporter, call, graph)
        interpreted = runs.pinned(call, graph)
        compiled = runs.run(call, interpreted)
        every = comparison.mismatches(compiled, interpreted, replayer.variable_names)
        if self._trace.scales_loss and any(mismatch.id in self._trace.loss_scales for mismatch in every):
            raise Stop("rounding made a loss scale overflow in one mode only, which then skipped its update")
        reference = replayer.reference(call, interpreted, runs.pins)
        found = [mismatch.swapped() for mismatch in reference.mismatches(compiled)]
        if not found:
            return every
        mismatch = CompilerMismatch(runs, self._reporter, call, reference, compiled, found)
        any(experiment(mismatch) for experiment in _WHY_A_COMPILER_DIFFERS)
        return None

    def _note(
        self,
        call: PreparedCall,
        agreement: Agreement,
        graph: Optional[Outcome] = None,
        compiled: bool = False,
        largest: Optional[Mismatch] = None,
    ) -> None:
        self._emit(
            Replayed(
                trace=self._trace.event.id,
                function=self._trace.event.function,
                outcome=agreement,
                compiled=compiled,
                raised=graph is not None and graph.error is not None,
                made_up_input=call.is_made_up,
                largest=largest.size if largest else None,
                largest_in=largest.name if largest else "",
            )
        )


def _require_comparable(call: PreparedCall, eager: Outcome, graph: Outcome) -> None:
    if graph.stop:
        raise graph.stop
    if eager.error and not graph.error and _needs_a_graph(eager.error):
        raise Stop(f"it cannot run eagerly: it {error_text(eager.error)}")
    if graph.error and not isinstance(graph.error, tf.errors.OpError):
        raise graph.error
    if eager.error and graph.error and call.is_made_up:
        raise Stop("both modes reject the element that stood in for its data")


def _needs_a_graph(error: BaseException) -> bool:
    """Neither a failed op nor a check of the user's own: code such as `tf.gradients` or `tensor.op`."""
    file, line, _ = places.traceback_spots(error.__traceback__)[0]
    is_own_check = places.owner_of(file) is Owner.USER and syntax.raises(file, line)
    return not isinstance(error, tf.errors.OpError) and not is_own_check
