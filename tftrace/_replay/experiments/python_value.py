"""mode-dependent-path: gives the first line whose Python value differs between the modes the traced value."""

import ast
import itertools
from typing import Optional

from tftrace._log import causes
from tftrace._log.causes import ModeTest
from tftrace._log.evidence import Intervention
from tftrace._replay.engine import branches, python_values
from tftrace._replay.engine.forcing import Forced, Replacements, forcing
from tftrace._replay.engine.mode_tests import mode_test_in
from tftrace._replay.engine.python_values import ValueParting, in_words
from tftrace._replay.experiments.python_mismatch import PythonMismatch
from tftrace._state import places
from tftrace._state.places import Line
from tftrace._state.source import syntax
from tftrace._state.source.syntax import spot_of

# Each try is a run of the whole function.
_MOST_TRIED = 12


def first_other_value(mismatch: PythonMismatch) -> bool:
    if not mismatch.is_reproduced:
        return False
    found = python_values.partings(mismatch.eager.python.values, mismatch.retrace.tracing.python.values)
    for parting in itertools.islice(found, _MOST_TRIED):
        replacements = Replacements(parting.all_traced, parting.place.closed_over)
        with forcing([Forced(*parting.place.line, values=replacements)], mismatch.replayer.sandbox):
            changed = mismatch.replayer.eager(mismatch.call)
        if removed := mismatch.removed_in_eager(changed):
            _report(mismatch, parting, removed)
            return True
    return False


def array_changed_in_place(mismatch: PythonMismatch) -> bool:
    """Eagerly `x *= 2` changes an array under all of its names. tf.function makes it a tensor, which stays."""
    line = next(iter(mismatch.eager.python.values.in_place), None)
    if line is None or not mismatch.call.has_loose_arguments:
        return False
    removed = mismatch.removed_in_eager(mismatch.replayer.eager(mismatch.call.with_tensor_arguments()))
    if removed is not None:
        mismatch.report(causes.SharedArray(*texts_of_change_in_place(line)), removed, places.locate(spot_of(*line)))
    return removed is not None


def texts_of_change_in_place(line: Line) -> tuple[str, str]:
    """The name in a statement such as `x *= 2`, and that statement as it makes a new array."""
    statement = python_values.statement_at(line)
    assert isinstance(statement, ast.AugAssign)
    name = syntax.text_of(statement.target)
    return name, f"{name} = {syntax.text_of(ast.BinOp(statement.target, statement.op, statement.value))}"


def _report(mismatch: PythonMismatch, parting: ValueParting, removed: Intervention) -> None:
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
