"""control-flow: traces a function again with a tensor loop or branch left to Python."""

from collections.abc import Sequence

from tftrace._log import causes
from tftrace._log.evidence import Basis, Rule
from tftrace._replay.experiments.python_mismatch import PythonMismatch, one_by_one_then_together
from tftrace._replay.outcomes import branches
from tftrace._replay.outcomes.outcome import ResultRole
from tftrace._replay.running.unstaging import Unstaging, own_spot
from tftrace._state import places
from tftrace._state.places import Spot
from tftrace._state.source import syntax


def unstaged_statement(mismatch: PythonMismatch) -> bool:
    """Traces again with each tensor loop or branch left to Python, and reports the one that ends the difference."""
    if not mismatch.is_reproduced:
        return False
    replayer, turns = mismatch.replayer, mismatch.graph.graph_path.turns
    for group in one_by_one_then_together(_nearest_first(mismatch)):
        lines = {spot[:2] for spot in group}
        unstaging = Unstaging(lines, turns, replayer.sandbox.is_replaying_thread)
        with unstaging.entered():
            graph = replayer.retrace(mismatch.call).graph
        if graph is None:
            continue
        if removed := mismatch.removed_in_graph(graph):
            _report(mismatch, group, removed)
            return True
        if unstaging.was_complete:
            mismatch.ruled_out |= lines
    return False


def nearest_statement(mismatch: PythonMismatch) -> bool:
    """Names a statement that could not be left to Python, unless a branch of the user's is the likelier cause."""
    untested = [spot for spot in _nearest_first(mismatch) if spot[:2] not in mismatch.ruled_out]
    if not untested:
        return False
    own = [branch for branch in mismatch.branches if branch.is_users and branch.spot[:2] not in mismatch.ruled_out]
    is_outside = bool(own) and not any(branches.contains(spot, own[0].spot) for spot in untested)
    if is_outside and not _zeros_for_none(mismatch):
        return False
    _report(mismatch, untested[:1], Rule())
    return True


def _nearest_first(mismatch: PythonMismatch) -> list[Spot]:
    """Lists the tensor loops and branches, beginning at the first op that differs and going up."""
    at = mismatch.op_location
    above = [(file, line, name) for file, line, name in mismatch.staged if at and file == at.file and line <= at.line]
    return list(dict.fromkeys([*sorted(above, reverse=True), *mismatch.staged]))


def _report(mismatch: PythonMismatch, statements: Sequence[Spot], basis: Basis) -> None:
    statement, *related = map(places.locate, statements)
    related += [places.locate(branch.spot) for branch in mismatch.branches[:1] if branch.is_users]
    if variables := _zeros_for_none(mismatch):
        mismatch.report(causes.ZeroGradient(statement.source, variables[:4]), basis, statement, related)
        return
    if _loses_gradients_in_a_dataset_loop(mismatch, statements[0]):
        mismatch.report(causes.DatasetLoop(statement.source), basis, statement, related)
        return
    changed = list(syntax.mutations_under(statement.file, statement.line))[:2]
    related += [places.locate((statement.file, line, statement.function)) for _, line in changed]
    mismatch.report(causes.StagedBody(statement.source, tuple(dict(changed))), basis, statement, related)


def _loses_gradients_in_a_dataset_loop(mismatch: PythonMismatch, statement: Spot) -> bool:
    loops = [own_spot(turn.step.stack()) for turn in mismatch.graph.graph_path.turns if turn.elements is not None]
    roles = {each.role for each in mismatch.mismatches}
    is_over_a_dataset = any(spot is not None and spot[:2] == statement[:2] for spot in loops)
    return is_over_a_dataset and ResultRole.GRADIENT in roles and ResultRole.LOSS not in roles


def _zeros_for_none(mismatch: PythonMismatch) -> tuple[str, ...]:
    """Returns the sources whose gradient is None eagerly and a tensor in the graph."""
    in_graph = mismatch.graph.results
    missing = {name: result for name, result in mismatch.eager.results.items() if result.array is None}
    return tuple(result.of for name, result in missing.items() if name in in_graph and in_graph[name].array is not None)
