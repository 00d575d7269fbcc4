"""pruned-op: finds ops that eager code runs and the real graph leaves out."""

from tftrace._compat import python_calls
from tftrace._graphs import library
from tftrace._log import causes
from tftrace._log.evidence import Basis, Observation, Rule
from tftrace._replay.experiments.compiler_mismatch import CompiledRuns, CompilerMismatch
from tftrace._replay.experiments.python_mismatch import PythonMismatch, one_by_one_then_together
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.limits import Stop
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._replay.running.unstaging import array_writes_left_out, own_spot
from tftrace._state import places
from tftrace._state.source import syntax

_ARRAY_WRITES = ("TensorListSetItem", "TensorListScatter")


def skipped_error(mismatch: CompilerMismatch) -> bool:
    """Reports an op that raises in the interpreter, and that the real graph leaves out."""
    failed = mismatch.failed_op
    if not mismatch.is_error or failed is None:
        return False
    mismatch.report(causes.PrunedError(failed.type), Observation(), failed.location)
    return True


def discarded_write(mismatch: PythonMismatch) -> bool:
    """Reports a write to a TensorArray whose result is thrown away.

    An eager TensorArray is changed in place. In a graph, `write` only returns a changed one.
    """
    replayer, call = mismatch.replayer, mismatch.call
    source = replayer.graph_of(call).program.source
    unused = [
        own_spot(source.stack(function, node.name))
        for function in source.names()
        for node in library.unneeded_nodes(source.definition(function), _ARRAY_WRITES)
    ]
    spots = list(dict.fromkeys(filter(None, unused)))
    for group in one_by_one_then_together(spots):
        lines = {(file, number) for file, line, _ in group for number in syntax.statement_lines(file, line)}
        with array_writes_left_out(lines, replayer.sandbox.is_replaying_thread):
            changed = replayer.eager(call)
        if removed := mismatch.removed_in_eager(changed):
            first, *others = map(places.locate, group)
            mismatch.report(causes.DiscardedWrite(), removed, first, others)
            return True
    return False


def skipped_python(runs: CompiledRuns, reporter: Reporter, call: PreparedCall, interpreted: Outcome) -> None:
    """Reports the Python calls that the real graph leaves out.

    A Python call whose result nothing uses was there for its effect, so no result can show that it is gone.
    """
    source = runs.replayer.graph_of(call).program.source
    for function, name in interpreted.graph_path.unrepeatable:
        definition = source.definition(function)
        op_type = next(node.op for node in definition.node_def if node.name == name)
        if op_type not in python_calls.OPS or name in library.needed_nodes(definition):
            continue
        basis: Basis = Observation()
        try:
            if runs.run(call, runs.pinned(call, interpreted), tripwires=frozenset({(function, name)})).error:
                continue
        except Stop:
            basis = Rule()
        location = places.user_location(source.stack(function, name))
        reporter.report(causes.PrunedPython(op_type), basis, location, made_up_input=call.is_made_up)
