"""mode-dependent-path: makes eager code go the way that tracing went."""

import ast
from collections.abc import Iterable, Sequence
from typing import Optional

import msgspec

from tftrace._compat import functions
from tftrace._log import causes
from tftrace._log.causes import Mode
from tftrace._log.events import Location
from tftrace._log.evidence import Basis, Intervention, Observation, Rule
from tftrace._replay.engine import branches
from tftrace._replay.engine.branches import Branch, Piece
from tftrace._replay.engine.executors import EagerPython
from tftrace._replay.engine.forcing import Forced, forcing
from tftrace._replay.engine.mode_tests import mode_test_in
from tftrace._replay.experiments.candidates import one_by_one_then_together
from tftrace._replay.experiments.gradient_dispute import settle_dispute
from tftrace._replay.experiments.python_mismatch import PythonMismatch
from tftrace._replay.experiments.reporter import on_real_input
from tftrace._state import places


def lost_attribute(mismatch: PythonMismatch) -> bool:
    replayer, call = mismatch.replayer, mismatch.call

    def removed_without(names: list[str]) -> Optional[Intervention]:
        return mismatch.removed_in_eager(replayer.run(call, EagerPython(call, stripped_attributes=names)))

    needed = list(dict.fromkeys(carried.attribute for carried in mismatch.eager.carried))
    removed = removed_without(needed) if needed else None
    if removed is None:
        return False
    for name in list(needed):
        rest = [other for other in needed if other != name]
        if rest and (still_removed := removed_without(rest)):
            needed, removed = rest, still_removed
    attribute = needed[0]
    stripped = replayer.run(call, EagerPython(call, log=True, stripped_attributes=needed))
    differing = branches.differing_branches(mismatch.eager.python.lines, stripped.python.lines)
    # Which of these is shown decides nothing: they all part because the attribute is gone.
    asking = [branch for branch in differing if attribute in branch.head.text]
    branch = next(iter(asking or filter(mismatch.leads_to_first_op, differing)), None)
    where = places.locate(branch.spot) if branch else None
    boundary = next(carried.function for carried in mismatch.eager.carried if carried.attribute == attribute)
    cause = causes.LostAttribute(attribute, functions.name_of(boundary), branch.head.text if branch else None)
    _report(mismatch, cause, removed, where if branch and branch.is_users else mismatch.op_location, [where])
    return True


def uncaught_in_graph(mismatch: PythonMismatch) -> bool:
    """Eagerly a handler catches an op's error. No handler can be put into a graph, so this is observed."""
    failed = mismatch.graph.ops.failed
    if failed is None or mismatch.graph.error is None:
        return False
    for branch in mismatch.branches:
        file, first_line, _ = branch.spot
        lines = range(first_line, (branch.head.node.end_lineno or 0) + 1)
        if branch.handler and branch.first_took and any(at[0] == file and at[1] in lines for at in failed.stack()):
            _report_branches(mismatch, [branch], on_real_input(Observation(), mismatch.call))
            return True
    return False


def forced_branch(mismatch: PythonMismatch) -> bool:
    forcible = {branch: forced for branch in mismatch.branches if (forced := _as_traced(mismatch, branch))}
    for group in one_by_one_then_together(list(forcible)):
        with forcing([forcible[branch] for branch in group], mismatch.replayer.sandbox) as switches:
            changed = mismatch.replayer.eager(mismatch.call)
        used = [branch for branch, switch in zip(group, switches) if switch.uses]
        if used and (removed := mismatch.removed_in_eager(changed)):
            _report_branches(mismatch, used, removed)
            return True
        if not changed.error and not changed.stop:
            mismatch.ruled_out.update(branch.spot[:2] for branch in used)
    return False


def nearest_branch(mismatch: PythonMismatch) -> bool:
    """Names a branch that could not be forced."""
    untested = [branch for branch in mismatch.branches if branch.spot[:2] not in mismatch.ruled_out]
    if untested:
        _report_branches(mismatch, untested[:1], Rule())
    return bool(untested)


def other_value(mismatch: PythonMismatch) -> bool:
    """With the branches ruled out, the line of the first op that differs got another Python value."""
    location = mismatch.op_location
    if location is None or not mismatch.is_reproduced:
        return False
    eager, tracing = mismatch.eager.python, mismatch.retrace.tracing.python
    behind = branches.statements_behind(mismatch.op_stacks, eager.lines)
    choosing = [piece for piece in behind if _has_inline_choice(piece) or mode_test_in([piece], eager, tracing)][:2]
    origins = [piece for piece in choosing if piece.spot[:2] != (location.file, location.line)]
    test = mode_test_in(choosing, eager, tracing)
    cause = causes.OtherValue(location.source, tuple(piece.text for piece in origins), test)
    _report(mismatch, cause, Observation(), location, [places.locate(piece.spot) for piece in origins])
    return True


def _has_inline_choice(piece: Piece) -> bool:
    return any(isinstance(node, (ast.IfExp, ast.BoolOp)) for node in ast.walk(piece.node))


def _as_traced(mismatch: PythonMismatch, branch: Branch) -> Optional[Forced]:
    file, line, _ = branch.spot
    if branch.handler is None:
        return Forced(file, line, condition=not branch.first_took)
    if branch.first_took:
        return None
    errors = mismatch.retrace.tracing.python.errors
    lines = range(line, (branch.head.node.end_lineno or 0) + 1)
    error = next((errors[file, number] for number in lines if (file, number) in errors), None)
    return None if error is None else Forced(file, line, error=error)


def _report_branches(mismatch: PythonMismatch, group: Sequence[Branch], basis: Basis) -> None:
    branch, *others = group
    where = places.locate(branch.spot)
    taken_in = Mode.EAGER if branch.first_took else Mode.GRAPH
    cause: causes.OtherPath
    if branch.handler:
        cause, spots = causes.CaughtInOneMode(branch.head.text, taken_in), [branch.handler]
    else:
        test = mode_test_in([branch.head, *branch.origins], mismatch.eager.python, mismatch.retrace.tracing.python)
        origins = tuple(piece.text for piece in branch.origins)
        library_function = None if branch.is_users else branch.spot[2]
        cause = causes.OtherBranch(branch.head.text, taken_in, origins, library_function, test)
        spots = [piece.spot for piece in branch.origins]
    related = [where, *map(places.locate, [*spots, *(other.spot for other in others)])]
    _report(mismatch, cause, basis, where if branch.is_users else mismatch.op_location, related)


def _report(
    mismatch: PythonMismatch,
    cause: causes.OtherPath,
    basis: Basis,
    location: Optional[Location],
    related: Iterable[Optional[Location]],
) -> None:
    whole = msgspec.structs.replace(
        cause,
        eager_op=mismatch.eager_op.type if mismatch.eager_op else None,
        graph_op=mismatch.graph_op.type if mismatch.graph_op else None,
        dispute=settle_dispute(mismatch),
    )
    mismatch.report(whole, basis, location, related)
