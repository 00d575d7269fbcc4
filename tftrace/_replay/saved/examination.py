"""Takes a call that was read from disk through the experiments that need no Python."""

from typing import Callable

import tensorflow as tf

from tftrace._log.events import Event
from tftrace._log.evidence import Agreement, Obstacle, Replayed
from tftrace._replay.compiler_check import CompilerCheck
from tftrace._replay.engine.comparison import stop_for
from tftrace._replay.engine.replayer import Replayer
from tftrace._replay.experiments import non_finite, wrong_gradient
from tftrace._replay.experiments.reporter import Reporter
from tftrace._witness.calls import Witness


def examine(replayer: Replayer, witness: Witness, emit: Callable[[Event], None]) -> bool:
    """Returns whether the call turns a weight into NaN."""
    trace, call = replayer.trace, replayer.prepare(witness)
    reporter = Reporter(trace, emit)
    graph = replayer.known_interpreted(call)
    if graph.stop:
        raise graph.stop
    if graph.error and not isinstance(graph.error, tf.errors.OpError):
        raise stop_for("its saved graph", graph.error)
    if call.short_loops:
        reason = f"its loops are long, so each was ended after {call.short_loops.passes} passes"
        reporter.leave_out(Obstacle.SAMPLED, reason)
    checked = CompilerCheck(replayer, reporter).check(call, graph)
    if not checked.differs and graph.error is None:
        wrong_gradient.in_graph(replayer, reporter, call, graph)
    emit(
        Replayed(
            trace=trace.event.id,
            function=trace.event.function,
            outcome=Agreement.DIFFERS if checked.differs else Agreement.SAME,
            compiled=checked.was_compiled,
            eager=False,
            raised=graph.error is not None,
            made_up_input=call.is_made_up,
        )
    )
    return non_finite.spoils_a_weight(trace, graph)
