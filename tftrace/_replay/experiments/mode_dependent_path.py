"""mode-dependent-path: gives eager code the branches and the Python values that tracing had, one at a time."""

import ast
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Optional

import msgspec
import numpy as np
import tensorflow as tf

from tftrace._compat import functions, tensors
from tftrace._log import causes
from tftrace._log.causes import Mode, ModeTest
from tftrace._log.events import Location
from tftrace._log.evidence import Basis, Intervention, Observation, Rule
from tftrace._replay.arrays import excerpt, widened
from tftrace._replay.experiments.python_mismatch import PythonMismatch, one_by_one_then_together
from tftrace._replay.experiments.reporter import on_real_input
from tftrace._replay.experiments.wrong_gradient import PRECISIONS, fused_ops_in
from tftrace._replay.outcomes import branches
from tftrace._replay.outcomes.branches import Branch, Piece, mode_test_in
from tftrace._replay.outcomes.comparison import Mismatch
from tftrace._replay.outcomes.outcome import Compact, Extremes, ResultRole
from tftrace._replay.running.executors import EagerPython
from tftrace._replay.running.forcing import Forced, Replacements, forcing
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._replay.running.replayer import Replayer
from tftrace._replay.sandbox import python_values
from tftrace._replay.sandbox.python_values import ValueParting, in_words, texts_of_change_in_place
from tftrace._state import places
from tftrace._state.source import syntax
from tftrace._state.source.syntax import spot_of
from tftrace._witness.calls import VariableValue

# Each try is a run of the whole function.
_MOST_TRIED = 12
_NUDGE = PRECISIONS["float32"].step
# One gradient is right if it misses the measured slope by less than this share of the other's miss.
_CLEARLY_CLOSER = 0.2


def lost_attribute(mismatch: PythonMismatch) -> bool:
    """Takes Python attributes off the tensors at each tf.function, and reports the one that ends the difference."""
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
    """Reports a handler that catches an op's error eagerly. No handler can be put into a graph, so this is observed."""
    failed = mismatch.graph.ops.failed
    if failed is None or mismatch.graph.error is None:
        return False
    for branch in mismatch.branches:
        file, first_line, _ = branch.spot
        lines = range(first_line, (branch.head.node.end_lineno or 0) + 1)
        raised_there = any(name == file and line in lines for name, line, _ in failed.stack())
        if branch.handler and branch.first_took and raised_there:
            _report_branches(mismatch, [branch], on_real_input(Observation(), mismatch.call))
            return True
    return False


def forced_branch(mismatch: PythonMismatch) -> bool:
    """Makes eager code take each branch as tracing did, and reports the one that ends the difference."""
    forcible = {branch: forced for branch in mismatch.branches if (forced := _as_traced(mismatch, branch))}
    groups = one_by_one_then_together(list(forcible))
    return any(_is_ended_by(mismatch, {branch: forcible[branch] for branch in group}) for group in groups)


def forced_inline_branch(mismatch: PythonMismatch) -> bool:
    """Does what `forced_branch` does, for the conditions that share a line with their branches."""
    if not mismatch.is_reproduced:
        return False
    for branch in branches.inline_branches(mismatch.eager.python, mismatch.retrace.tracing.python)[:_MOST_TRIED]:
        forced = Forced(*branch.spot[:2], condition=not branch.first_took, column=branch.head.node.col_offset)
        if _is_ended_by(mismatch, {branch: forced}):
            return True
    return False


def _is_ended_by(mismatch: PythonMismatch, group: dict[Branch, Forced]) -> bool:
    """Runs eager code with these branches forced. It reports them if that ends the difference, or rules them out."""
    with forcing(list(group.values()), mismatch.replayer.sandbox) as switches:
        changed = mismatch.replayer.eager(mismatch.call)
    used = [branch for branch, switch in zip(group, switches) if switch.uses]
    if used and (removed := mismatch.removed_in_eager(changed)):
        _report_branches(mismatch, used, removed)
        return True
    if not changed.error and not changed.stop:
        # One condition inside a line does not clear the whole line.
        mismatch.ruled_out.update(branch.spot[:2] for branch in used if group[branch].column is None)
    return False


def nearest_branch(mismatch: PythonMismatch) -> bool:
    """Names a branch that could not be forced."""
    untested = [branch for branch in mismatch.branches if branch.spot[:2] not in mismatch.ruled_out]
    if untested:
        _report_branches(mismatch, untested[:1], Rule())
    return bool(untested)


def other_value(mismatch: PythonMismatch) -> bool:
    """Reports the line of the first op that differs, once the branches are ruled out.

    That line must have got another Python value. Where another line seems to have chosen it, that one is the suspect.
    """
    location = mismatch.op_location
    if location is None or not mismatch.is_reproduced:
        return False
    eager, tracing = mismatch.eager.python, mismatch.retrace.tracing.python
    behind = branches.statements_behind(mismatch.op_stacks, eager.lines)
    choosing = [piece for piece in behind if _has_inline_choice(piece) or mode_test_in([piece], eager, tracing)][:2]
    choosing = choosing or branches.eager_only_statements(eager, tracing)[:1]
    origins = [piece for piece in choosing if piece.spot[:2] != (location.file, location.line)]
    test = mode_test_in(choosing, eager, tracing)
    cause = causes.OtherValue(location.source, tuple(piece.text for piece in origins), test)
    lines = [places.locate(piece.spot) for piece in origins]
    if origins and origins == choosing:
        _report(mismatch, cause, Rule(), lines[0], lines[1:])
    else:
        _report(mismatch, cause, Observation(), location, lines)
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
        library_function = None if branch.is_users else where.function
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
        dispute=_settle_dispute(mismatch),
    )
    mismatch.report(whole, basis, location, related)


def first_other_value(mismatch: PythonMismatch) -> bool:
    """Gives each line whose Python value differs the traced value, and reports the first that ends the difference."""
    if not mismatch.is_reproduced:
        return False
    found = python_values.partings(mismatch.eager.python.values, mismatch.retrace.tracing.python.values)
    for parting in itertools.islice(found, _MOST_TRIED):
        replacements = Replacements(parting.all_traced, parting.place.closed_over)
        with forcing([Forced(*parting.place.line, values=replacements)], mismatch.replayer.sandbox):
            changed = mismatch.replayer.eager(mismatch.call)
        if removed := mismatch.removed_in_eager(changed):
            _report_value(mismatch, parting, removed)
            return True
    return False


def array_changed_in_place(mismatch: PythonMismatch) -> bool:
    """Reports an array argument whose change in place shows under another name.

    Eagerly `x *= 2` changes an array under all of its names. tf.function makes it a tensor, which stays.
    """
    line = next(iter(mismatch.eager.python.values.in_place), None)
    if line is None or not mismatch.call.has_loose_arguments:
        return False
    removed = mismatch.removed_in_eager(mismatch.replayer.eager(mismatch.call.with_tensor_arguments()))
    if removed is not None:
        mismatch.report(causes.SharedArray(*texts_of_change_in_place(line)), removed, places.locate(spot_of(*line)))
    return removed is not None


def _report_value(mismatch: PythonMismatch, parting: ValueParting, removed: Intervention) -> None:
    line, name = parting.place
    eager, traced = in_words(parting.eager), in_words(parting.traced)
    cause: causes.OtherPath = causes.LateBinding(name, eager, traced)
    if not name:
        statement = python_values.statement_at(line)
        target = syntax.text_of(statement.targets[0]) if isinstance(statement, ast.Assign) else None
        cause = causes.ValueApart(target, eager, traced, _mode_test(mismatch, parting))
    mismatch.report(cause, removed, places.locate(spot_of(*line)))


def _mode_test(mismatch: PythonMismatch, parting: ValueParting) -> Optional[ModeTest]:
    if python_values.lacks_a_size(parting.eager, parting.traced):
        return ModeTest.STATIC_SHAPE
    eager, tracing = mismatch.eager.python, mismatch.retrace.tracing.python
    return mode_test_in(branches.statements_behind([spot_of(*parting.place.line)], eager.lines), eager, tracing)


def _settle_dispute(mismatch: PythonMismatch) -> Optional[causes.GradientDispute]:
    """Finds out which gradient fits the loss, where both modes give the same loss and different gradients."""
    loss, roles = mismatch.eager.loss, {found.role for found in mismatch.mismatches}
    if loss is None or ResultRole.LOSS in roles or ResultRole.GRADIENT not in roles:
        return None
    wrong_ops = [found.cause for run in (mismatch.eager, mismatch.graph) for found in fused_ops_in(run)]
    label_sums = next((cause.label_sums for cause in wrong_ops if isinstance(cause, causes.WrongOpGradient)), None)
    gradient = next(found for found in mismatch.mismatches if found.role is ResultRole.GRADIENT)
    return causes.GradientDispute(excerpt(loss.array), _right_side(mismatch, gradient), label_sums)


def _right_side(mismatch: PythonMismatch, gradient: Mismatch) -> Optional[Mode]:
    if gradient.first.array is None or gradient.second.array is None or not np.isfinite(gradient.size):
        return None
    if isinstance(gradient.first.form, Extremes):
        return None
    eager = widened(Compact(gradient.first.array, gradient.first.form).whole())
    graph = widened(Compact(gradient.second.array, gradient.second.form).whole())
    direction = (eager - graph) / gradient.size
    below = _loss_nudged(mismatch.replayer, mismatch.call, gradient.first.of, -_NUDGE * direction)
    above = _loss_nudged(mismatch.replayer, mismatch.call, gradient.first.of, _NUDGE * direction)
    if below is None or above is None:
        return None
    measured = (above - below) / (2 * _NUDGE)
    eager_miss, graph_miss = (abs(float(np.vdot(side, direction)) - measured) for side in (eager, graph))
    if eager_miss < _CLEARLY_CLOSER * graph_miss:
        return Mode.EAGER
    return Mode.GRAPH if graph_miss < _CLEARLY_CLOSER * eager_miss else None


def _loss_nudged(replayer: Replayer, call: PreparedCall, source: str, nudge: np.ndarray) -> Optional[float]:
    """Returns the eager loss with one source moved a little. It returns None where that source cannot be set."""
    tape = call.outer_tape
    with replayer.scope(call) as scope:
        if tape is not None and source in tape.sources:
            leaves, index = list(tape.leaves), tape.sources[source]
            leaves[index] += tf.cast(nudge, leaves[index].dtype)
            call = dataclasses.replace(call, outer_tape=tape.starting_from(leaves))
        else:
            nudged = [
                VariableValue(handle, value + tf.cast(nudge, value.dtype))
                for handle, value in call.witness.variables or ()
                if replayer.variable_names.get(tensors.key_of(handle)) == source
            ]
            if not nudged:
                return None
            scope.set_variables(nudged)
        loss = EagerPython(call, plays_back=False).run(scope).loss
    return None if loss is None or loss.array is None else float(widened(loss.array).sum())
