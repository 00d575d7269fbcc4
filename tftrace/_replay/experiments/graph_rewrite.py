"""graph-rewrite: runs the real graph with Grappler's passes off, one by one."""

from typing import Callable

from tftrace._compat import replaying
from tftrace._graphs import library
from tftrace._log import causes
from tftrace._log.evidence import Observation, Rule
from tftrace._replay.experiments.compiler_mismatch import CompilerMismatch
from tftrace._replay.running.compiled_copy import EVERY_PASS, IMPLEMENTATION_SELECTOR, PASSES
from tftrace._state import places


def explain(mismatch: CompilerMismatch) -> bool:
    """Reports the passes of Grappler, and the ops, behind a value that the compiled graph changes."""
    if mismatch.is_error:
        return False
    passes = _guilty_passes(lambda off: mismatch.removed_by(xla=False, passes_off=off) is not None)
    removed = mismatch.removed_by(xla=False, passes_off=passes) if passes else None
    ops = mismatch.changed_ops(xla=False)
    if not passes and not ops.types:
        return False
    call = mismatch.call.witness.call
    cause = causes.RewrittenValue(passes, call=call, ops=ops.types, node=ops.node, special_input=ops.special_input)
    mismatch.report(cause, removed or Observation(), ops.location, ops.related)
    return True


def swapped_function(mismatch: CompilerMismatch) -> None:
    """Reports a function that Grappler exchanged, where only a copy that allows this gives what the real call gave."""
    removed = mismatch.removed_by(xla=True)
    source = mismatch.runs.replayer.graph_of(mismatch.call).program.source
    calls = [
        places.user_location(source.stack(function, node.name))
        for function, node in source.nodes()
        if any(replaying.implements_api(source.definition(ref.name)) for ref in library.callee_refs(node))
    ]
    cause = causes.RewrittenValue((IMPLEMENTATION_SELECTOR,), call=mismatch.call.witness.call, ops=("a function call",))
    mismatch.report(cause, removed or Rule(), next(filter(None, calls), None), calls)


def _guilty_passes(agrees_without: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
    """Returns the fewest passes that must be off. Two passes can each make the same rewrite."""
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
