"""Takes one trace through every experiment."""

from typing import Any, Optional

import tensorflow as tf

from tftrace._compat import tensors
from tftrace._log.events import Event
from tftrace._log.evidence import Replayed
from tftrace._replay import differences, finite_differences, random_streams, skipped_python, stale_state
from tftrace._replay.bench import Bench
from tftrace._replay.compiler import CompilerCheck
from tftrace._replay.differences import Gap
from tftrace._replay.finite_differences import Slip
from tftrace._replay.outcome import Outcome
from tftrace._replay.python_path import Inquiry
from tftrace._replay.stops import Stop
from tftrace._replay.subject import Subject
from tftrace._state import places, syntax
from tftrace._witness.calls import Reason, Witness

# Calls that were only sampled are replayed until this many ops have run for the trace.
_SAMPLE_OPS = 12_000


class Examination:
    def __init__(self, bench: Bench, events: list[Event]) -> None:
        self._bench, self._events = bench, events
        self._compiler: Optional[CompilerCheck] = CompilerCheck(bench)
        witnesses = bench.traced.witnesses
        self._waiting = sorted(witnesses, key=lambda w: (w is not witnesses[0], w.reason is Reason.SAMPLE, w.call))
        self._ops_before = 0

    def begin(self) -> None:
        """The first call, and every suspect."""
        bench = self._bench
        witness = self._waiting.pop(0)
        waiting, self._waiting = self._waiting, []
        subject = bench.subject(witness)
        eager = bench.eager(subject)
        if eager.stop:
            skipped_python.examine_stop(bench, subject, eager.stop)
            return
        if skipped_python.examine_impurities(bench, subject, eager):
            self._note(witness, "differs")
            return
        stale_state.examine(bench)
        found = len(bench.found)
        spread = [bench.subject(other) for other in [*waiting[:6], *waiting[-1:]]] if bench.traced.writes else []
        skipped_python.examine_writes(bench, [subject, *spread])
        if len(bench.found) > found:
            self._note(witness, "differs")
            return
        self._ops_before = bench.ops_run
        graph = self._compare(subject, eager)
        if graph is not None:
            self._waiting = waiting
            random_streams.examine(bench, subject, graph, self._events)
            self._check_gradients(subject, eager)

    def go_on(self) -> None:
        """Later calls: a fault may need a particular input."""
        bench = self._bench
        for witness in self._waiting:
            if witness.reason is Reason.SAMPLE and bench.ops_run - self._ops_before > _SAMPLE_OPS:
                return
            subject = bench.subject(witness)
            eager = bench.eager(subject)
            if eager.stop:
                skipped_python.examine_stop(bench, subject, eager.stop)
                return
            if self._compare(subject, eager) is None:
                return

    def _compare(self, subject: Subject, eager: Outcome) -> Optional[Outcome]:
        """The interpreted graph's outcome, if all three agree."""
        bench, witness = self._bench, subject.witness
        if witness.variables is None:
            bench.skip("its variables did not fit the memory budget, so both modes ran from today's values")
        graph = bench.graph(subject)
        if graph.stop:
            raise graph.stop
        if eager.error and not graph.error and _needs_a_graph(eager.error):
            raise Stop(f"it cannot run eagerly: it {differences.error_text(eager.error)}")
        if graph.error and not isinstance(graph.error, tf.errors.OpError):
            raise graph.error
        if eager.error and graph.error and subject.is_made_up:
            raise Stop("both modes reject the element that stood in for its data")
        judge = bench.judge(subject, graph)
        if gaps := judge(eager):
            Inquiry(bench, subject, gaps, judge).explain()
            self._note(witness, "differs")
            return None
        if witness.reason is Reason.EXHAUSTED:
            self._note(witness, "same")
            return graph
        every: list[Gap] = differences.all_gaps(eager, graph, bench.names)
        try:
            compiled, gaps = self._compiler.examine(subject, graph) if self._compiler else ([], [])
        except Stop as stop:
            bench.skip(f"Grappler and XLA were not checked: {stop.reason}")
            compiled = []
        if gaps:
            self._note(witness, "differs")
            return None
        if _spoils_a_weight(bench, graph):
            bench.spoiled.append(witness)
        sized = [gap for gap in [*every, *compiled] if gap.scale]
        largest = max(sized, key=lambda gap: gap.size, default=None)
        self._note(
            witness, "rounding" if largest else "same", f"{largest.size:.1e} in {largest.name}" if largest else ""
        )
        return graph

    def _check_gradients(self, subject: Subject, eager: Outcome) -> None:
        bench = self._bench
        if not finite_differences.loss_keys(eager):
            return
        with bench.trial(subject) as trial:
            slips = trial.python(
                lambda: finite_differences.custom_gradient_slips(eager.custom_gradients.values()), bare=True
            )[1]
        if any(map(finite_differences.computes_own_gradient, eager.runner.types)):
            logged = bench.eager(subject, log=True)
            slips = [
                *(slips or ()),
                *finite_differences.fused_op_slips(logged.flow, finite_differences.loss_keys(logged)),
            ]
        for slip in slips or ():
            bench.report("wrong-gradient", slip.variant, slip.subject, slip.location, **slip_facts(slip))

    def _note(self, witness: Witness, outcome: str, detail: str = "") -> None:
        event = self._bench.traced.event
        self._bench.emit(Replayed(event.id, event.function, outcome, detail))


def slip_facts(slip: Slip) -> dict[str, Any]:
    facts = {"stated": f"{slip.stated:.4g}", "measured": f"{slip.measured:.4g}"}
    return {**facts, "hint": slip.hint} if slip.hint else facts


def _spoils_a_weight(bench: Bench, graph: Outcome) -> bool:
    """Recording notices a NaN in a loss or a gradient, which the last update, or one by hand, may never reach."""
    keys = [tensors.key_of(variable.handle) for variable in bench.traced.variables if variable.trainable]
    written = [graph.written[key] for key in keys if key in graph.written]
    word = differences.non_finite_word
    return any(word([after]) == "NaN" and not word([before]) for before, after, _ in written)


def _needs_a_graph(error: BaseException) -> bool:
    """Neither a failed op nor a check of the user's own: code such as `tf.gradients` or `tensor.op`."""
    file, line, _ = places.traceback_spots(error.__traceback__)[0]
    is_own_check = places.owner_of(file) is places.Owner.USER and syntax.raises(file, line)
    return not isinstance(error, tf.errors.OpError) and not is_own_check
