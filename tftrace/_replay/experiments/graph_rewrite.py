"""graph-rewrite: runs the real graph with Grappler's passes off, one by one."""

from typing import Callable

from tftrace._log import causes
from tftrace._log.basis import Observation
from tftrace._replay.engine.compiled_copy import EVERY_PASS, PASSES
from tftrace._replay.experiments.compiler_mismatch import CompilerMismatch


def explain(mismatch: CompilerMismatch) -> bool:
    if mismatch.is_error:
        return False
    passes = _guilty_passes(lambda off: mismatch.removed_by(xla=False, passes_off=off) is not None)
    ops = mismatch.changed_ops(xla=False)
    if not passes and not ops.types:
        return False
    removed = mismatch.removed_by(xla=False, passes_off=passes) if passes else None
    call = mismatch.call.witness.call
    cause = causes.RewrittenValue(passes, call=call, ops=ops.types, special_input=ops.special_input)
    mismatch.report(cause, removed or Observation(), ops.location, ops.related)
    return True


def _guilty_passes(agrees_without: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
    """The fewest passes that must be off. Two passes can each make the same rewrite."""
    if not agrees_without((EVERY_PASS,)):
        return ()
    for name in PASSES:
        if agrees_without((name,)):
            return (name,)
    if not agrees_without(PASSES):
        return (EVERY_PASS,)
    needed: tuple[str, ...] = PASSES
    for name in PASSES:
        rest = tuple(other for other in needed if other != name)
        if agrees_without(rest):
            needed = rest
    return needed
