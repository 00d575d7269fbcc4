"""xla: runs the real graph with XLA off."""

from tftrace._log import causes
from tftrace._log.basis import Intervention, Observation
from tftrace._replay.engine.compiled_copy import EVERY_PASS, clusters_automatically
from tftrace._replay.experiments.compiler_mismatch import CompilerMismatch


def explain(mismatch: CompilerMismatch) -> bool:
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
