"""Finds the statements at which two runs of the same Python went different ways."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Optional

from tftrace._state import places, syntax
from tftrace._state.places import Owner, Spot

Lines = Collection[tuple[str, int]]
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
_KNOWS_THE_MODE = {"shape", "executing_eagerly", "inside_function", "get_static_value", "is_tensor"}
_KNOWS_THE_MODE |= {"isinstance", "type", "hasattr", "getattr", "str", "repr"}


@dataclass(frozen=True)
class Branch:
    spot: Spot
    # The condition of an `if` or `while`, what a `for` runs over, or the body of a `try`.
    text: str
    # Whether the first run went into the body; for a `try`, into the handler.
    first_took: bool
    handler: Optional[Spot] = None
    # The assignments that the condition's names come from.
    origins: tuple[tuple[str, Spot], ...] = ()


def differing_branches(first: Lines, second: Lines) -> list[Branch]:
    """In the order in which the first run met them."""
    one_sided = {file for file, _ in set(first) ^ set(second)}
    order = {line: index for index, line in enumerate(first)}
    found: list[Branch] = []
    for file in one_sided:
        if places.owner_of(file) is not Owner.GENERATED:
            found += _in_file(file, *({line for name, line in lines if name == file} for lines in (first, second)))
    return sorted(found, key=lambda branch: (order.get(branch.spot[:2], len(order)), branch.spot))


def _in_file(file: str, first: set[int], second: set[int]) -> Iterator[Branch]:
    source = syntax.source_file(file)

    def spot(node: ast.AST) -> Spot:
        line = getattr(node, "lineno", 0)
        return file, line, getattr(source.enclosing(line), "name", "<module>")

    for node in source.nodes:
        if isinstance(node, (ast.If, ast.While, ast.For)):
            head = node.iter if isinstance(node, ast.For) else node.test
            reached = all(_ran([head], lines) or node.lineno in lines for lines in (first, second))
            if reached and _ran(node.body, first) != _ran(node.body, second):
                origins = _origins(source.enclosing(node.lineno), head, first | second, node.lineno)
                named = tuple((syntax.text_of(origin), spot(origin)) for origin in origins)
                yield Branch(spot(node), syntax.text_of(head), _ran(node.body, first), origins=named)
        elif isinstance(node, ast.Try) and _ran(node.body, first) and _ran(node.body, second):
            for handler in node.handlers:
                if _ran(handler.body, first) != _ran(handler.body, second):
                    ran = [statement for statement in node.body if _ran([statement], first)]
                    yield Branch(spot(ran[-1]), syntax.text_of(ran[-1]), _ran(handler.body, first), spot(handler))


def _ran(nodes: list, lines: set[int]) -> bool:
    return not lines.isdisjoint(range(nodes[0].lineno, nodes[-1].end_lineno + 1))


def _origins(function: Optional[ast.AST], head: ast.AST, lines: set[int], before: int) -> list[ast.Assign]:
    names = {node.id for node in ast.walk(head) if isinstance(node, ast.Name)}
    found: list[ast.Assign] = []
    assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign)] if function else []
    for node in sorted(assignments, key=lambda node: -node.lineno):
        targets = {part.id for target in node.targets for part in ast.walk(target) if isinstance(part, ast.Name)}
        if node.lineno < before and node.lineno in lines and targets & names and len(found) < 2:
            found.append(node)
            names = (names - targets) | {part.id for part in ast.walk(node.value) if isinstance(part, ast.Name)}
    return found


def inline_choices(stack: list[Spot], lines: Lines) -> list[tuple[str, Spot]]:
    """Statements on the way to an op that can go two ways within one line."""
    found = []
    for file, line, function in [spot for spot in stack if places.owner_of(spot[0]) is Owner.USER]:
        source, ran = syntax.source_file(file), {number for name, number in lines if name == file}
        first = syntax.statement_lines(file, line)[0]
        for node in syntax.statements_at(file, first) if line in ran or first in ran else ():
            if isinstance(node, _SIMPLE):
                for statement in (node, *_origins(source.enclosing(line), node, ran, first)):
                    if any(map(_may_choose, ast.walk(statement))):
                        found.append((syntax.text_of(statement), (file, statement.lineno, function)))
    return list(dict.fromkeys(found))[:2]


def _may_choose(node: ast.AST) -> bool:
    name = node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None
    return isinstance(node, (ast.IfExp, ast.BoolOp, ast.JoinedStr)) or name in _KNOWS_THE_MODE


def contains(statement: Spot, inner: Spot) -> bool:
    """Whether a line lies in the body of the statement that starts on another."""
    nodes = syntax.source_file(statement[0]).nodes if statement[0] == inner[0] else []
    blocks = [node for node in nodes if isinstance(node, (ast.If, ast.While, ast.For)) and node.lineno == statement[1]]
    return any(node.lineno < inner[1] <= (node.end_lineno or 0) for node in blocks)
