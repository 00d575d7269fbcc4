"""Notes the value that each of the user's statements gives, so that two modes can be followed side by side."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._state.places import Line
from tftrace._state.saved import describe
from tftrace._state.slots import MISSING, is_a, is_scalar
from tftrace._state.source import syntax
from tftrace._state.source.statements import COMPREHENSIONS

_DEEPEST, _MOST_ITEMS, _MOST_RUNS = 3, 32, 256
# Where AutoGraph's code keeps what a function is about to return.
_RETURNED = "retval_"
VARIABLE, TENSOR, ARRAY = "a tf.Variable", "a tensor", "a NumPy array"
Giving = Union[ast.Assign, ast.AugAssign, ast.Return]


class UnreadValue(NamedTuple):
    """A value of which only the sort is compared, such as a tensor."""

    sort: str


# A Python value as it was: a scalar, a TensorShape, an `UnreadValue`, or a list, tuple or dict of such.
Glimpse = object


class ValuePlace(NamedTuple):
    """A statement, for what it gives; or a lambda on a line, for one of the names that it takes from outside."""

    line: Line
    closed_over: str = ""


class ValueParting(NamedTuple):
    """A place at which the two modes have other Python values."""

    place: ValuePlace
    # The first two that differ.
    eager: Glimpse
    traced: Glimpse
    # What each run of the place gave while tracing.
    all_traced: list[Glimpse]


class ValueLog:
    """Notes the values that the user's statements give in one run.

    The follower tells it of each line of the user's, and of the end of each frame.
    """

    def __init__(self) -> None:
        # In the order in which the places first gave a value.
        self.by_place: defaultdict[ValuePlace, list[Glimpse]] = defaultdict(list)
        # The statements such as `x *= 2` that changed an array.
        self.in_place: dict[Line, None] = {}
        self._running: dict[FrameType, tuple[str, Optional[Giving]]] = {}
        # Looking a file up joins all of its lines.
        self._statement_at = functools.cache(statement_at)

    def on_line(self, frame: FrameType, line: Line) -> None:
        if frame.f_code.co_name == "<lambda>":
            if frame not in self._running:
                self._running[frame] = line[0], None
                for name in frame.f_code.co_freevars:
                    self._note(ValuePlace(line, name), frame.f_locals.get(name, MISSING))
            return
        statement = None if frame.f_code.co_name in COMPREHENSIONS else self._statement_at(line)
        if statement is not self._running.get(frame, ("", None))[1]:
            self.on_end(frame, MISSING)
            self._running[frame] = line[0], statement

    def on_end(self, frame: FrameType, returned: object) -> None:
        """Notes what the statement gave that the frame has just finished."""
        file, statement = self._running.pop(frame, ("", None))
        if statement is None:
            return
        line, names = (file, statement.lineno), frame.f_locals
        if isinstance(statement, ast.Return):
            self._note(ValuePlace(line), names.get(_RETURNED, returned))
        elif isinstance(statement, ast.Assign):
            self._note(ValuePlace(line), _value_of(statement.targets[0], names))
        elif is_a(_value_of(statement.target, names), np.ndarray):
            self.in_place[line] = None

    def close(self) -> None:
        self._running.clear()

    def _note(self, place: ValuePlace, value: object) -> None:
        if value is not MISSING and len(self.by_place[place]) < _MOST_RUNS:
            self.by_place[place].append(glimpse_of(value))


def partings(eager: ValueLog, traced: ValueLog) -> Iterator[ValueParting]:
    """Yields the places whose values differ, in the order of the eager run.

    A place in a tensor loop runs once while tracing, and so is not compared.
    """
    for place, own in eager.by_place.items():
        other = traced.by_place.get(place, [])
        differing = [(one, two) for one, two in zip(own, other) if _differ(one, two)]
        if differing and len(own) == len(other):
            yield ValueParting(place, *differing[0], other)


def statement_at(line: Line) -> Optional[Giving]:
    """Returns the assignment or the `return` on a line, if there is one."""
    return _giving_statements(syntax.source_file(line[0])).get(line[1])


@functools.lru_cache(maxsize=16)
def _giving_statements(source: syntax.SourceFile) -> dict[int, Giving]:
    giving = [node for node in source.nodes if isinstance(node, (ast.Assign, ast.AugAssign, ast.Return))]
    return {number: node for node in giving for number in range(node.lineno, (node.end_lineno or 0) + 1)}


def _value_of(target: ast.expr, names: Mapping[str, object]) -> object:
    if isinstance(target, (ast.Tuple, ast.List)):
        return tuple(_value_of(part, names) for part in target.elts)
    return names.get(target.id, MISSING) if isinstance(target, ast.Name) else MISSING


def glimpse_of(value: object, depth: int = _DEEPEST) -> Glimpse:
    """Copies the plain parts of a value, and keeps only the sort of the others."""
    if is_scalar(value) or type(value) is tf.TensorShape:
        return value
    if isinstance(value, (list, tuple, dict)) and type(value) in (list, tuple, dict):
        if not depth or len(value) > _MOST_ITEMS:
            return UnreadValue(f"a {type(value).__name__}")
        if isinstance(value, dict):
            return {key: glimpse_of(item, depth - 1) for key, item in value.items() if is_scalar(key)}
        return type(value)(glimpse_of(item, depth - 1) for item in value)
    if tensors.as_variable(value) is not None:
        return UnreadValue(VARIABLE)
    if is_a(value, (tf.Tensor, np.ndarray)):
        return UnreadValue(TENSOR if is_a(value, tf.Tensor) else ARRAY)
    return UnreadValue(f"a {type(value).__name__}")


def in_words(glimpse: Glimpse) -> str:
    """Describes a noted value for a report."""
    if isinstance(glimpse, UnreadValue):
        return glimpse.sort
    if isinstance(glimpse, dict):
        return f"{{{', '.join(f'{describe(key)}: {in_words(item)}' for key, item in glimpse.items())}}}"
    if isinstance(glimpse, (list, tuple)):
        items = ", ".join(map(in_words, glimpse))
        return f"[{items}]" if isinstance(glimpse, list) else f"({items})"
    return str(glimpse) if isinstance(glimpse, tf.TensorShape) else describe(glimpse)


def lacks_a_size(eager: Glimpse, traced: Glimpse) -> bool:
    """Says whether tracing has None where eager code has a whole number."""
    if isinstance(traced, tf.TensorShape):
        return isinstance(eager, tf.TensorShape) and eager.is_fully_defined() and not traced.is_fully_defined()
    if pairs := _paired_items(eager, traced):
        return any(lacks_a_size(*pair) for pair in pairs)
    return traced is None and type(eager) is int


def overlaid(value: object, glimpse: Glimpse) -> object:
    """Returns the value, with its plain parts replaced by the glimpse's."""
    if isinstance(glimpse, UnreadValue):
        return value
    if isinstance(glimpse, dict) and isinstance(value, dict):
        return {key: overlaid(item, glimpse.get(key, item)) for key, item in value.items()}
    if isinstance(glimpse, (list, tuple)) and isinstance(value, (list, tuple)) and len(value) == len(glimpse):
        return type(glimpse)(overlaid(*pair) for pair in zip(value, glimpse))
    return glimpse


def _paired_items(one: Glimpse, other: Glimpse) -> list[tuple[Glimpse, Glimpse]]:
    if isinstance(one, UnreadValue) or isinstance(other, UnreadValue):
        return []
    if isinstance(one, dict) and isinstance(other, dict):
        return [(item, other[key]) for key, item in one.items() if key in other]
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)) and len(one) == len(other):
        return list(zip(one, other))
    return []


def _differ(one: Glimpse, other: Glimpse) -> bool:
    """Says whether two noted values differ.

    A number or an array that is a tensor while tracing is usual, and no difference.
    """
    if isinstance(one, UnreadValue) or isinstance(other, UnreadValue):
        return False
    if pairs := _paired_items(one, other):
        return any(_differ(*pair) for pair in pairs)
    return in_words(one) != in_words(other) or (type(one) is str and one != other)


def texts_of_change_in_place(line: Line) -> tuple[str, str]:
    """Returns the name in a statement such as `x *= 2`, and that statement as it makes a new array."""
    statement = statement_at(line)
    assert isinstance(statement, ast.AugAssign)
    name = syntax.text_of(statement.target)
    return name, f"{name} = {syntax.text_of(ast.BinOp(statement.target, statement.op, statement.value))}"
