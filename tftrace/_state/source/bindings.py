"""Which function a name in the source belongs to, and what the name holds while that function is on the stack."""

import ast
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple, Optional

from tftrace._state import places
from tftrace._state.places import Owner
from tftrace._state.source import syntax
from tftrace._state.source.syntax import Definition

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_CO_OPTIMIZED = 1


class NameScope(NamedTuple):
    """A function of the user's, or the top level of a file."""

    file: str
    definition: Optional[Definition]

    @classmethod
    def at(cls, file: str, line: int) -> "NameScope":
        return cls(file, syntax.source_file(file).enclosing(line))

    @property
    def node(self) -> syntax.Body:
        return self.definition or syntax.source_file(self.file).tree

    @property
    def parameters(self) -> list[str]:
        """The parameters that can be given by position."""
        if self.definition is None:
            return []
        return [argument.arg for argument in (*self.definition.args.posonlyargs, *self.definition.args.args)]

    def lines_that_bind(self, name: str) -> list[int]:
        return _bindings(self.node).get(name, [])

    def owner_of(self, name: str) -> "NameScope":
        """The scope in which a name that is used here is a variable."""
        if self.definition is not None:
            around = syntax.source_file(self.file).around(self.definition.lineno)
            for definition in reversed(around):
                if not isinstance(definition, ast.Lambda) and name in _bindings(definition):
                    return NameScope(self.file, definition)
        return NameScope(self.file, None)


@functools.lru_cache(maxsize=256)
def _bindings(scope: syntax.Body) -> dict[str, list[int]]:
    """The lines that bind each variable of a scope. Parameters of its lambdas count as its own."""
    found: dict[str, list[int]] = {}
    declared_elsewhere = set()
    for node in _own_nodes(scope):
        if isinstance(node, (ast.Global, ast.Nonlocal)):
            declared_elsewhere.update(node.names)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.setdefault(node.id, []).append(node.lineno)
        elif isinstance(node, ast.arg):
            found.setdefault(node.arg, []).append(node.lineno)
        elif isinstance(node, _SCOPES):
            found.setdefault(node.name, []).append(node.lineno)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                found.setdefault(alias.asname or alias.name.partition(".")[0], []).append(node.lineno)
    return {name: lines for name, lines in found.items() if name not in declared_elsewhere}


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a scope, without the insides of the functions and classes that it defines."""
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


class RunningScope(NamedTuple):
    """A scope of the user's that is on the stack."""

    scope: NameScope
    frame: FrameType

    def values(self) -> dict[str, object]:
        return local_values(self.frame)


def running_scopes() -> list[RunningScope]:
    """The user's scopes on the stack, innermost first. A lambda or a comprehension has no scope of its own here."""
    found = []
    frame: Optional[FrameType] = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if places.owner_of(code.co_filename) is Owner.USER:
            definitions = syntax.source_file(code.co_filename).definitions(code.co_name, frame.f_lineno or 0)
            if code.co_name == "<module>":
                found.append(RunningScope(NameScope(code.co_filename, None), frame))
            elif definitions and code.co_name != "<lambda>":
                found.append(RunningScope(NameScope(code.co_filename, definitions[0]), frame))
        frame = frame.f_back
    return found


def local_values(frame: FrameType) -> dict[str, object]:
    """Copies the frame's variables."""
    snapshot = frame.f_locals
    values = dict(snapshot)
    # Before Python 3.13 the frame keeps that snapshot, which would keep alive what the function later lets go.
    # It is emptied unless a debugger or a call of `locals()` holds it too.
    is_snapshot = type(snapshot) is dict and frame.f_code.co_flags & _CO_OPTIMIZED
    if is_snapshot and frame.f_trace is None and sys.getrefcount(snapshot) <= 3:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            snapshot.pop(name, None)
    return values
