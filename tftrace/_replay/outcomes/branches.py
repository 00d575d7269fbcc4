"""Finds the statements at which two runs of the same Python went different ways, and what they asked there."""

import ast
import builtins
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, Optional, Union

import tensorflow as tf

from tftrace._log.causes import ModeTest
from tftrace._replay.sandbox.follower import PythonFollower
from tftrace._state import places
from tftrace._state.places import Line, Owner, Spot
from tftrace._state.slots import is_a
from tftrace._state.source import syntax
from tftrace._state.source.syntax import spot_of

_SIMPLE_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
_MOST_ORIGINS = 2
_TESTS = (
    (tf.executing_eagerly, ModeTest.EXECUTING_EAGERLY),
    (tf.compat.v1.executing_eagerly, ModeTest.EXECUTING_EAGERLY),
    (tf.inside_function, ModeTest.INSIDE_FUNCTION),
    (tf.get_static_value, ModeTest.STATIC_VALUE),
    (tf.is_tensor, ModeTest.TYPE),
    (isinstance, ModeTest.TYPE),
    (type, ModeTest.TYPE),
    (hasattr, ModeTest.ATTRIBUTE),
    (getattr, ModeTest.ATTRIBUTE),
    (str, ModeTest.TEXT),
    (repr, ModeTest.TEXT),
)


class Piece(NamedTuple):
    """A statement or an expression of the source, and where it is."""

    node: Union[ast.stmt, ast.expr]
    spot: Spot

    @property
    def text(self) -> str:
        return syntax.text_of(self.node)


@dataclass(frozen=True)
class Branch:
    """A statement at which two runs parted."""

    # The condition of an `if` or `while`, what a `for` runs over, or the statement of a `try` that raised.
    head: Piece
    # Whether the first run went into the body; for a `try`, into the handler.
    first_took: bool
    handler: Optional[Spot] = None
    # The assignments that the condition's names come from.
    origins: tuple[Piece, ...] = ()

    @property
    def spot(self) -> Spot:
        return self.head.spot

    @property
    def is_users(self) -> bool:
        return places.owner_of(self.spot[0]) is Owner.USER


def differing_branches(first: Collection[Line], second: Collection[Line]) -> list[Branch]:
    """Finds the statements at which two runs went different ways, in the order in which the first met them."""
    order = {line: index for index, line in enumerate(first)}
    found: list[Branch] = []
    for file in {file for file, _ in set(first) ^ set(second)}:
        if places.owner_of(file) is not Owner.GENERATED:
            found += _in_file(file, _numbers_in(file, first), _numbers_in(file, second))
    return sorted(found, key=lambda branch: (order.get(branch.spot[:2], len(order)), branch.spot))


def inline_branches(eager: PythonFollower, tracing: PythonFollower) -> list[Branch]:
    """Lists the user's conditions at which eager code may have gone another way than tracing, the likeliest first.

    These are the conditional expressions and the `if` statements of one line, of which the lines that ran tell nothing.
    """
    found = []
    for (file, line), traced in sorted(tracing.conditions):
        if places.owner_of(file) is not Owner.USER:
            continue
        ran, statement = _numbers_in(file, eager.lines), {line, *syntax.statement_lines(file, line)}
        for test in _inline_conditions(file):
            if test.lineno in statement and test.lineno in ran:
                origins = _origins(file, test, ran, test.lineno)
                found.append(Branch(Piece(test, spot_of(file, test.lineno)), not traced, origins=origins))
    distinct = dict.fromkeys(found)
    return sorted(distinct, key=lambda branch: mode_test_in([branch.head, *branch.origins], eager, tracing) is None)


def _inline_conditions(file: str) -> Iterator[ast.expr]:
    for node in syntax.source_file(file).nodes:
        if isinstance(node, ast.IfExp) or (isinstance(node, ast.If) and node.body[0].lineno == node.test.end_lineno):
            yield node.test


def statements_behind(stack: Sequence[Spot], lines: Collection[Line]) -> list[Piece]:
    """Returns the user's simple statements on the way to an op, each followed by the assignments that it uses."""
    found = []
    for file, line, _ in stack:
        if places.owner_of(file) is not Owner.USER:
            continue
        ran, start = _numbers_in(file, lines), syntax.statement_lines(file, line)[0]
        if line in ran or start in ran:
            for node in syntax.statements_at(file, start):
                if isinstance(node, _SIMPLE_STATEMENTS):
                    found += [Piece(node, spot_of(file, node.lineno)), *_origins(file, node, ran, start)]
    return list(dict.fromkeys(found))


def eager_only_statements(eager: PythonFollower, tracing: PythonFollower) -> list[Piece]:
    """Returns the user's simple statements that tracing did not run, in the order in which eager code ran them."""
    own = [line for line in eager.lines if places.owner_of(line[0]) is Owner.USER and line not in tracing.lines]
    return statements_behind([spot_of(*line) for line in own if not tracing.ran_statement_at(line)], eager.lines)


def contains(statement: Spot, inner: Spot) -> bool:
    """Says whether a line lies in the body of the statement that starts on another."""
    (file, line, _), (inner_file, inner_line, _) = statement, inner
    if file != inner_file:
        return False
    blocks = [node for node in syntax.statements_at(file, line) if isinstance(node, (ast.If, ast.While, ast.For))]
    return any(node.lineno < inner_line <= (node.end_lineno or 0) for node in blocks)


def _numbers_in(file: str, lines: Collection[Line]) -> set[int]:
    return {number for name, number in lines if name == file}


def _in_file(file: str, first: set[int], second: set[int]) -> Iterator[Branch]:
    for node in syntax.source_file(file).nodes:
        if isinstance(node, (ast.If, ast.While, ast.For)):
            head = node.iter if isinstance(node, ast.For) else node.test
            both_reached = all(_ran([head], lines) or node.lineno in lines for lines in (first, second))
            if both_reached and _ran(node.body, first) != _ran(node.body, second):
                origins = _origins(file, head, first | second, node.lineno)
                yield Branch(Piece(head, spot_of(file, node.lineno)), _ran(node.body, first), origins=origins)
        elif isinstance(node, ast.Try) and _ran(node.body, first) and _ran(node.body, second):
            for handler in node.handlers:
                first_took = _ran(handler.body, first)
                if first_took != _ran(handler.body, second):
                    raising_run = first if first_took else second
                    last = [part for part in node.body if _ran([part], raising_run)][-1]
                    yield Branch(Piece(last, spot_of(file, last.lineno)), first_took, spot_of(file, handler.lineno))


def _ran(nodes: Sequence[Union[ast.stmt, ast.expr]], lines: set[int]) -> bool:
    return not lines.isdisjoint(range(nodes[0].lineno, (nodes[-1].end_lineno or 0) + 1))


def _origins(file: str, head: ast.AST, ran: set[int], before: int) -> tuple[Piece, ...]:
    """Returns the latest assignments, in the same function, to the names that an expression uses."""
    function = syntax.source_file(file).enclosing(before)
    if function is None:
        return ()
    assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign)]
    names, found = _names(head), []
    for node in sorted(assignments, key=lambda node: -node.lineno):
        targets = set().union(*map(_names, node.targets))
        if node.lineno < before and node.lineno in ran and targets & names:
            found.append(Piece(node, spot_of(file, node.lineno)))
            names = (names - targets) | _names(node.value)
    return tuple(found[:_MOST_ORIGINS])


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def mode_test_in(pieces: Iterable[Piece], eager: PythonFollower, tracing: PythonFollower) -> Optional[ModeTest]:
    """Finds what the code asks that has another answer while tracing.

    It goes by objects, never by names, and of several it returns the one that `ModeTest` lists first.
    """
    found = {test for piece in pieces for test in _tests_in(piece, eager, tracing)}
    return next((test for test in ModeTest if test in found), None)


def _tests_in(piece: Piece, eager: PythonFollower, tracing: PythonFollower) -> Iterator[ModeTest]:
    file, first_line, _ = piece.spot
    if any((file, line) in tracing.unknown_shapes for line in range(first_line, (piece.node.end_lineno or 0) + 1)):
        yield ModeTest.STATIC_SHAPE
    for node in ast.walk(piece.node):
        if isinstance(node, ast.JoinedStr):
            yield ModeTest.TEXT
        elif isinstance(node, ast.Call):
            callee = _resolved(node.func, eager.namespaces.get(file, {}))
            yield from (test for function, test in _TESTS if function is callee)


def _resolved(node: ast.expr, namespace: Mapping[str, object]) -> object:
    """Returns what a global name, or a path from one through modules, stands for. No code is run."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id, vars(builtins).get(node.id))
    if isinstance(node, ast.Attribute):
        holder = _resolved(node.value, namespace)
        return vars(holder).get(node.attr) if is_a(holder, ModuleType) else None
    return None
