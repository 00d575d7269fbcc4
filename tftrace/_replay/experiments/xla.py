"""xla: runs the real graph with XLA off."""

from tftrace._compat import op_traits
from tftrace._log import causes
from tftrace._log.evidence import Intervention, Observation
from tftrace._replay.experiments.compiler_mismatch import CompilerMismatch
from tftrace._replay.experiments.reporter import Reporter, shown
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.compiled_copy import EVERY_PASS, clusters_automatically
from tftrace._replay.running.executors import RecordedCall
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._replay.running.replayer import Replayer


def explain(mismatch: CompilerMismatch) -> bool:
    """Reports XLA as the cause if a copy without it agrees, or if no other compiler can be the cause."""
    by_request = mismatch.runs.replayer.uses_xla(mismatch.call)
    if not by_request and not clusters_automatically():
        return False
    removed = mismatch.removed_by(xla=False)
    if mismatch.is_error:
        if removed is not None:
            _report_error(mismatch, removed, by_request)
        return removed is not None
    if removed is None and (not by_request or mismatch.removed_by(xla=True, passes_off=(EVERY_PASS,))):
        return False
    # If both compilers change the value, XLA is blamed: switching a pass off would not help while it is on.
    ops = mismatch.changed_ops(xla=True)
    call = mismatch.call.witness.call
    cause = causes.XlaValue(
        removed is None,
        call=call,
        ops=ops.types,
        node=ops.node,
        special_input=ops.special_input,
        automatic=not by_request,
    )
    mismatch.report(cause, removed or Observation(), ops.location, ops.related)
    return True


def weights_drawn_in_graph(
    replayer: Replayer, reporter: Reporter, call: PreparedCall, eager: Outcome, graph: Outcome
) -> None:
    """Reports initial weights that XLA drew otherwise than eager code does.

    It is for a call in which eager code agrees with the graph's ops, though only those draw random numbers. They then
    draw what some variables were initialised with. XLA draws otherwise, which only the real call shows.
    """
    result = call.witness.result
    in_eager, in_graph = (any(map(op_traits.draws_numbers, each.ops.types)) for each in (eager, graph))
    if result is None or in_eager or not in_graph or not replayer.uses_xla(call):
        return
    real = replayer.run(call, RecordedCall(result))
    if found := replayer.reference(call, graph, for_compilers=True).from_real(eager, real):
        draw = next(op for op in replayer.interpreted(call, log=True).ops.log or () if op_traits.draws_numbers(op.type))
        cause = causes.WeightsDrawnInGraph()
        reporter.report(cause, Observation(), draw.location, differences=shown(found), step=call.witness.step)


def _report_error(mismatch: CompilerMismatch, removed: Intervention, by_request: bool) -> None:
    failed = mismatch.failed_op
    if failed is not None:
        mismatch.report(
            causes.XlaSkipsError(failed.type, mismatch.call.witness.call, not by_request), removed, failed.location
        )
    else:
        op, location = mismatch.raising_op()
        needs_constant = "compile-time constant" in str(mismatch.compiled.error)
        mismatch.report(causes.XlaRaises(op, needs_constant, not by_request), removed, location)
