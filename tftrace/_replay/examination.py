"""Takes one trace through every experiment."""

import time
from typing import Callable, Optional

import tensorflow as tf

from tftrace._compat import replaying
from tftrace._log.events import Event
from tftrace._log.evidence import Agreement, Obstacle, Replayed
from tftrace._replay.compiler_check import Checked, CompilerCheck
from tftrace._replay.experiments import (
    control_flow,
    frozen_value,
    lost_side_effect,
    mode_dependent_path,
    non_finite,
    pruned_op,
    python_mismatch,
    random_seed,
    stale_state,
    wrong_gradient,
    xla,
)
from tftrace._replay.experiments.python_mismatch import PythonMismatch
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.experiments.stale_state import NewTraces
from tftrace._replay.later_calls import LaterCalls
from tftrace._replay.limits import Stop
from tftrace._replay.outcomes.comparison import Mismatch, stop_for
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._replay.running.replayer import TOO_LARGE_TO_RETRACE, Replayer
from tftrace._state import impure, places
from tftrace._state.places import Owner
from tftrace._state.source import syntax
from tftrace._witness.calls import Reason, Witness
from tftrace._witness.recorded import Recorded

# Tried in this order until one has explained the difference. Those that can only name a suspect come last.
_WHY_PYTHON_DIFFERS: tuple[Callable[[PythonMismatch], bool], ...] = (
    mode_dependent_path.lost_attribute,
    pruned_op.discarded_write,
    random_seed.kept_from_earlier_call,
    frozen_value.unseen_impurity,
    stale_state.unseen_change,
    mode_dependent_path.uncaught_in_graph,
    control_flow.unstaged_statement,
    mode_dependent_path.forced_branch,
    mode_dependent_path.first_other_value,
    mode_dependent_path.forced_inline_branch,
    mode_dependent_path.array_changed_in_place,
    control_flow.nearest_statement,
    mode_dependent_path.nearest_branch,
    random_seed.different_random_ops,
    mode_dependent_path.other_value,
    python_mismatch.unexplained,
)
# Those that can be tried on a new trace, beside a cause that keeps eager code from agreeing with the graph that ran.
_WHY_A_NEW_TRACE_DIFFERS: tuple[Callable[[PythonMismatch], bool], ...] = (
    mode_dependent_path.lost_attribute,
    pruned_op.discarded_write,
    mode_dependent_path.forced_branch,
    mode_dependent_path.first_other_value,
    mode_dependent_path.forced_inline_branch,
)
# Calls that were only sampled are replayed for this many ops of the trace, or this share of the time budget.
_SAMPLE_OPS = 12_000
_SAMPLE_SHARE_OF_TIME = 1 / 8
_OPS_OF_A_CHEAP_CALL = 500
_NOT_EAGERLY = "it cannot run eagerly: it"


class Examination:
    """Takes one trace through every experiment, for one explanation.

    Every trace gets its `begin` before any gets its `go_on`.
    """

    def __init__(
        self, replayer: Replayer, recorded: Recorded, events: list[Event], emit: Callable[[Event], None]
    ) -> None:
        self._replayer, self._recorded, self._events, self._emit = replayer, recorded, events, emit
        self._trace = replayer.trace
        self._reporter = Reporter(self._trace, emit)
        self._compilers = CompilerCheck(replayer, self._reporter)
        self._new_traces = NewTraces(replayer)
        self._first, *later = self._trace.witnesses
        self._later = sorted(later, key=lambda witness: (witness.reason is Reason.SAMPLE, witness.call))
        self._later_calls = LaterCalls(self._trace.witnesses)
        self._first_call_agreed = False
        # Its Python cannot run eagerly; and that is not known to be its nature.
        self._needs_a_graph = False
        self._has_eager_gap = False
        self._ops_before = 0
        # The witnesses whose replay turned a weight into NaN.
        self.spoiling: list[Witness] = []

    def begin(self) -> None:
        """Examines the first call, and tests every suspect.

        One cause that is found does not end the search for another.
        """
        call, eager = self._replayer.first_eager_run(self._first)
        try:
            self._examine_first(call, eager)
        finally:
            self._replayer.release(call)

    def _examine_first(self, call: PreparedCall, eager: Outcome) -> None:
        replayer, reporter = self._replayer, self._reporter
        if self._was_stopped(call, eager):
            return
        graph = self._interpreted(call)
        self._needs_a_graph = eager.error is not None and graph.error is None and _needs_a_graph(eager.error)
        if self._needs_a_graph:
            self._leave_out_eager(eager)
            stale_state.changed_reads(replayer, self._new_traces, reporter, needs_a_graph=True)
            self._first_call_agreed = self._compare(call, None, graph)
            return
        is_impure = frozen_value.impure_calls(replayer, reporter, call, eager)
        stale_state.changed_reads(replayer, self._new_traces, reporter, needs_a_graph=False)
        found_before = reporter.causes_found
        # An iterator of the user's own moves on by a write, which is then no second cause.
        if not is_impure or all(item.source != impure.ITERATOR for item in self._trace.impurities):
            calls = [call, *map(replayer.prepare, self._calls_for_writes(eager))]
            lost_side_effect.python_writes(replayer, reporter, calls, self._recorded, runs_repeat=not is_impure)
        lost_side_effect.changed_argument(replayer, reporter, call)
        if is_impure or reporter.causes_found > found_before:
            # No eager run can be held against the graph now, but the graph can still be held against its compilers.
            self._compilers.check(call, graph)
            self._compare_with_a_new_trace(call)
            self._note(call, Agreement.DIFFERS)
            return
        self._ops_before = replayer.ops_run
        self._first_call_agreed = self._compare(call, eager, graph)
        if self._first_call_agreed:
            random_seed.repeated_draws(replayer, reporter, call, graph, self._recorded, self._events)
            wrong_gradient.in_call(replayer, reporter, call, eager, graph)
            xla.weights_drawn_in_graph(replayer, reporter, call, eager, graph)

    def _compare_with_a_new_trace(self, call: PreparedCall) -> None:
        """Holds eager code against a new trace.

        A trace that is made now gets the draws and the state that an eager run gets, so any other cause shows.
        """
        trace = self._trace
        # No trace gets the time that an eager run gets, or a draw for each pass of a tensor loop.
        is_unshared = any(each.source == impure.CLOCK or each.spot[:2] in trace.loops for each in trace.impurities)
        if call.outer_tape or trace.stage or is_unshared:
            return
        if not self._replayer.has_room_to_retrace:
            self._reporter.leave_out(Obstacle.SAMPLED, f"{TOO_LARGE_TO_RETRACE}, so a further cause could be missed")
            return
        replayer = self._replayer.for_a_new_trace(call)
        if replayer is None:
            return
        call = replayer.prepare(replayer.trace.witnesses[0])
        eager, graph = replayer.known_eager(call), replayer.known_interpreted(call)
        reference = replayer.reference(call, graph)
        if not eager.stop and not graph.stop and (found := reference.mismatches(eager)):
            mismatch = PythonMismatch(replayer, self._reporter, call, reference, found)
            any(experiment(mismatch) for experiment in _WHY_A_NEW_TRACE_DIFFERS)

    def _calls_for_writes(self, eager: Outcome) -> list[Witness]:
        """Picks the further calls on which a write is tried.

        A write may depend on the input, so it is tried on further calls, unless that is both dear and unlikely.
        """
        writes = self._trace.writes
        is_worth_it = any(write.access.under for write in writes) or eager.ops.count <= _OPS_OF_A_CHEAP_CALL
        return [*self._later[:6], *self._later[-1:]] if writes and is_worth_it else []

    def go_on(self) -> None:
        """Examines the later calls, since a fault may need a particular input."""
        if not self._first_call_agreed:
            return
        deadline = time.monotonic() + self._replayer.sandbox.deadline.seconds * _SAMPLE_SHARE_OF_TIME
        for witness in self._later_by_worth():
            has_had_enough = self._replayer.ops_run - self._ops_before > _SAMPLE_OPS or time.monotonic() > deadline
            if witness.reason is Reason.SAMPLE and has_had_enough:
                continue
            call = self._replayer.prepare_graph(witness)
            try:
                agrees = self._examine_later(call)
            finally:
                self._replayer.release(call)
            if not agrees:
                break
        self._compilers.release()
        if not self._reporter.causes_found:
            stale_state.unseen_constant(self._replayer, self._new_traces, self._reporter)

    def _later_by_worth(self) -> list[Witness]:
        """Puts the unusual samples before the others, where there are too many to examine them all."""
        if self._trace.event.ops * len(self._later) <= _SAMPLE_OPS:
            return self._later
        unusual = self._later_calls.unusual
        return sorted(self._later, key=lambda witness: witness.reason is Reason.SAMPLE and witness not in unusual)

    def _examine_later(self, call: PreparedCall) -> bool:
        graph = self._interpreted(call)
        if self._needs_a_graph:
            return self._compare(call, None, graph)
        if not self._later_calls.deserves_a_run(call.witness, graph):
            return self._check_compilers(call, graph) is not None
        call = self._replayer.prepare(call.witness)
        eager = self._replayer.known_eager(call)
        return not self._was_stopped(call, eager) and self._compare(call, eager, graph)

    def _was_stopped(self, call: PreparedCall, eager: Outcome) -> bool:
        """Reports an eager run that was stopped, and says whether it was.

        What a stopped run was about to do may itself be the divergence.
        """
        stop = eager.stop
        if stop is None:
            return False
        self._reporter.leave_out(Obstacle.STOPPED, f"the replay stopped because {stop.reason}", stop.spot, stop.detail)
        frozen_value.advanced_iterator(self._replayer, self._reporter, call, stop)
        lost_side_effect.outside_write(self._replayer, self._reporter, call, stop)
        return True

    def _interpreted(self, call: PreparedCall) -> Outcome:
        if call.witness.variables is None:
            reason = "its variables did not fit the memory budget, so both modes ran from today's values"
            self._reporter.leave_out(Obstacle.SAMPLED, reason)
        graph = self._replayer.known_interpreted(call)
        if graph.stop:
            raise graph.stop
        if graph.error and not isinstance(graph.error, tf.errors.OpError):
            raise graph.error
        if call.short_loops or graph.ops.cuts:
            self._note_short_loops(call, graph)
        return graph

    def _note_short_loops(self, call: PreparedCall, graph: Outcome) -> None:
        if graph.error and call.witness.failure is None:
            raise Stop("its loops are too long to replay whole, and it raises when they end early")
        loops = call.short_loops
        reason = "a long Dataset.reduce was ended early in every mode"
        if loops:
            reason = f"its loops are long, so each was ended after {loops.passes} passes in every mode"
        self._reporter.leave_out(Obstacle.SAMPLED, reason, places.user_spot(loops.spots) if loops else None)

    def _leave_out_eager(self, eager: Outcome) -> None:
        """Reports why the function was not compared with eager code.

        Code that uses `tf.gradients` has no eager mode to differ from. Any other error may be the replay's own.
        """
        assert eager.error is not None
        spot = places.user_spot(places.traceback_spots(eager.error.__traceback__))
        if replaying.raised_for_graph_gradients(eager.error):
            reason = "it cannot run eagerly, as it uses tf.gradients, so only its graph and compilers were compared"
            self._reporter.leave_out(Obstacle.SAMPLED, reason, spot)
        elif not self._trace.event.in_users_reach and not self._trace.runs_users_code:
            reason = "its library runs it as a graph only, so only that graph and its compilers were compared"
            self._reporter.leave_out(Obstacle.SAMPLED, reason, spot)
        else:
            self._has_eager_gap = True
            stop = stop_for(_NOT_EAGERLY, eager.error)
            self._reporter.leave_out(Obstacle.STOPPED, stop.reason, spot, stop.detail)

    def _compare(self, call: PreparedCall, eager: Optional[Outcome], graph: Outcome) -> bool:
        """Says whether eager code, if it can run, and the compiled graph agree with the interpreted one."""
        replayer, rounding = self._replayer, []
        if eager is not None:
            _require_comparable(call, eager, graph)
            self._later_calls.note_run(call.witness, eager, graph)
            reference = replayer.reference(call, graph)
            if found := reference.mismatches(eager):
                mismatch = PythonMismatch(replayer, self._reporter, call, reference, found)
                any(experiment(mismatch) for experiment in _WHY_PYTHON_DIFFERS)
                if graph.error is None:
                    self._compilers.check(call, graph)
                self._note(call, Agreement.DIFFERS)
                return False
            rounding = reference.inexact(eager)
        if call.witness.reason is Reason.EXHAUSTED:
            self._note(call, Agreement.SAME, graph)
            return True
        checked = self._check_compilers(call, graph)
        if checked is None:
            return False
        sized = [mismatch for mismatch in (*rounding, *checked.rounding) if mismatch.scale]
        largest = max(sized, key=lambda mismatch: mismatch.size, default=None)
        if not self._has_eager_gap:
            self._note(call, Agreement.ROUNDING if largest else Agreement.SAME, graph, checked.was_compiled, largest)
        return True

    def _check_compilers(self, call: PreparedCall, graph: Outcome) -> Optional[Checked]:
        """Holds the compiled graph against the interpreted one. It returns None if they differ."""
        checked = self._compilers.check(call, graph)
        if checked.differs:
            self._note(call, Agreement.DIFFERS, compiled=True)
            return None
        if non_finite.spoils_a_weight(self._trace, graph):
            self.spoiling.append(call.witness)
        return checked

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
                eager=not self._needs_a_graph,
                raised=graph is not None and graph.error is not None,
                made_up_input=call.is_made_up,
                largest=largest.size if largest else None,
                largest_in=largest.name if largest else "",
            )
        )


def _require_comparable(call: PreparedCall, eager: Outcome, graph: Outcome) -> None:
    if eager.error and not graph.error and _needs_a_graph(eager.error):
        raise stop_for(_NOT_EAGERLY, eager.error)
    if call.short_loops and (eager.error or eager.ops.cuts != graph.ops.cuts) and not graph.error:
        raise Stop("its loops are too long to replay whole, and could not be ended at the same points in both modes")
    if eager.error and graph.error and call.is_made_up:
        raise Stop("both modes reject the element that stood in for its data")


def _needs_a_graph(error: BaseException) -> bool:
    """Says whether the error comes from code such as `tf.gradients` or `tensor.op`.

    A failed op does not count, nor does a check of the user's own.
    """
    file, line, _ = places.traceback_spots(error.__traceback__)[0]
    is_own_check = places.owner_of(file) is Owner.USER and syntax.raises(file, line)
    return not isinstance(error, tf.errors.OpError) and not is_own_check
