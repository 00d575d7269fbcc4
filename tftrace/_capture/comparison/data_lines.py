"""Finds the statements that made a batch, by following its names backwards through the source.

No hook sees NumPy shuffle or scale an array, so this is all that can be known of such a line.
"""

import ast
import builtins
import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._log.events import Location
from tftrace._state import places
from tftrace._state.places import Owner
from tftrace._state.slots import is_a
from tftrace._state.source import syntax
from tftrace._state.source.bindings import local_values

_MOST_LINES = 24
_MOST_FRAMES = 6
_DATA = (np.ndarray, np.generic, tf.Tensor, tf.data.Dataset, slice, range, int, float, list, tuple, dict)


class _Callee(NamedTuple):
    """The user's function that a frame has called, and those of its parameters that the batch was made from."""

    code: CodeType
    # Empty where that is not known.
    parameters: frozenset[str]


class SourceStatement(NamedTuple):
    """A statement that led to a batch or a seed, with the values that its names have now."""

    file: str
    node: ast.stmt
    values: dict[str, object]

    def expressions(self) -> list[ast.expr]:
        """The expressions in the statement. Of a loop, only those of its first line count."""
        whole = self.node.iter if isinstance(self.node, ast.For) else self.node
        return [node for node in ast.walk(whole) if isinstance(node, ast.expr)]

    def value_of(self, node: ast.expr) -> object:
        """The value of a name or of its attributes, found without running any code. None for any other expression."""
        if isinstance(node, ast.Name):
            return self.values.get(node.id, vars(builtins).get(node.id))
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(self.value_of(node.value), node.attr, None)
        return None


def lines_of(statements: list[SourceStatement]) -> tuple[Location, ...]:
    distinct = dict.fromkeys((each.file, each.node.lineno, "") for each in statements)
    return tuple(map(places.locate, list(distinct)[:_MOST_LINES]))


def statements_behind(
    frame: FrameType, is_at_a_gradient: bool = False, takes_numbers: bool = False
) -> list[SourceStatement]:
    """Finds the statements that made the data of a call, nearest first.

    It goes out through the user's frames for as far as the data was handed in.
    """
    found: list[SourceStatement] = []
    frames = [each for each in _outwards(frame) if places.owner_of(each.f_code.co_filename) is Owner.USER]
    callee = None
    for current in frames[:_MOST_FRAMES]:
        code = current.f_code
        search = _Slice(code.co_filename, {**current.f_globals, **local_values(current)}, takes_numbers)
        nodes = search.behind(current.f_lineno, callee, takes_data=not is_at_a_gradient or callee is not None)
        found += [SourceStatement(code.co_filename, node, search.values) for node in nodes]
        callee = _Callee(code, frozenset(search.names.intersection(_parameters_of(code))))
        if nodes and not callee.parameters:
            break
    return found


def with_helpers(statements: list[SourceStatement]) -> list[SourceStatement]:
    """Adds the statements behind the result of each function of the user's that these call, with its own values."""
    found = list(statements)
    entered: set[CodeType] = set()
    # The list grows on the way, since a helper may call another.
    for statement in found:
        for call in statement.expressions():
            if not isinstance(call, ast.Call):
                continue
            function, bound = _function_called(statement, call.func)
            if function is None or function.__code__ in entered:
                continue
            code = function.__code__
            entered.add(code)
            arguments = dict(zip(_parameters_of(code), [*bound, *map(statement.value_of, call.args)]))
            arguments.update((each.arg, statement.value_of(each.value)) for each in call.keywords if each.arg)
            values = _values_in(function, arguments)
            nodes = _Slice(code.co_filename, values, takes_numbers=False).behind_the_result(code)
            found += [SourceStatement(code.co_filename, node, values) for node in nodes]
    return found


def _function_called(statement: SourceStatement, node: ast.expr) -> tuple[Optional[FunctionType], list[object]]:
    """Returns the function of the user's that an expression names, if any, and the object that it is bound to."""
    callee = statement.value_of(node)
    bound: list[object] = []
    if type(callee) is functools.partial:
        bound, callee = list(callee.args), callee.func
    if type(callee) is MethodType:
        bound, callee = [callee.__self__, *bound], callee.__func__
    elif type(method := inspect.getattr_static(type(callee), "__call__", None)) is FunctionType:
        bound, callee = [callee, *bound], method
    elif isinstance(node, ast.Attribute):
        owner = statement.value_of(node.value)
        if inspect.getattr_static(type(owner), node.attr, None) is callee:
            bound = [owner]
    if type(callee) is FunctionType and places.owner_of(callee.__code__.co_filename) is Owner.USER:
        return callee, bound
    return None, []


def _values_in(function: FunctionType, arguments: dict[str, object]) -> dict[str, object]:
    """Returns the values that a function's names have as a call of it begins."""
    code = function.__code__
    values = {name: value for name, value in function.__globals__.items() if name not in code.co_varnames}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        # A cell is empty until its variable is set.
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))
    return {**values, **dict(defaults), **(function.__kwdefaults__ or {}), **arguments}


def _parameters_of(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _arguments_in(statement: ast.stmt, callee: Optional[_Callee]) -> list[ast.expr]:
    """The arguments that a statement passes for the callee's parameters, or else all of its outermost call."""
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    named = [call for call in calls if callee and ast.unparse(call.func).rpartition(".")[2] == callee.code.co_name]
    if not calls:
        return []
    if not named or callee is None or not callee.parameters:
        first = (named or calls)[0]
        return [*first.args, *(keyword.value for keyword in first.keywords if keyword.arg)]
    call, parameters = named[0], _parameters_of(callee.code)
    # A method's first parameter is not among the arguments.
    is_bound = isinstance(call.func, ast.Attribute) and parameters[0] in ("self", "cls")
    given = [*zip(parameters[is_bound:], call.args), *((one.arg, one.value) for one in call.keywords)]
    return [value for name, value in given if name in callee.parameters or isinstance(value, ast.Starred)]


def _outwards(frame: Optional[FrameType]) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


class _Slice:
    """One search through a file, with the values that one function sees."""

    def __init__(self, file: str, values: dict[str, object], takes_numbers: bool) -> None:
        self._takes_numbers = takes_numbers
        self._source, self.values = syntax.source_file(file), values
        self._found: list[ast.stmt] = []
        self._seen: set[tuple[ast.AST, str]] = set()
        # All that were followed.
        self.names: set[str] = set()

    def behind(self, line: int, callee: Optional[_Callee], takes_data: bool) -> list[ast.stmt]:
        around = [node for node in self._source.nodes if isinstance(node, ast.stmt) and line in _span(node)]
        scopes = [self._source.tree, *(node for node in around if isinstance(node, ast.FunctionDef))]
        loops = [node for node in reversed(around[:-1]) if isinstance(node, ast.For) and _is_in(node, scopes[-1])]
        data = list(filter(self._is_data, _arguments_in(around[-1], callee))) if around and takes_data else []
        if any(isinstance(node, (ast.BinOp, ast.Subscript)) for argument in data for node in ast.walk(argument)):
            self._found.append(around[-1])
        for loop in loops:
            self._found.append(loop)
            self._follow(loop.iter, scopes, loop.lineno)
            # What the loop computes from its items, before this line, is part of the batch.
            for statement in loop.body:
                if statement.lineno < line and any(map(self._holds_data, _changed_by(statement))):
                    self._take(statement, scopes)
        for argument in data:
            self._follow(argument, scopes, line)
        nearest_first = sorted(self._found, key=lambda statement: abs(statement.lineno - line))
        # A call that only hands on what it was given made nothing.
        return nearest_first + around[-1:] * any(not isinstance(argument, ast.Name) for argument in data)

    def behind_the_result(self, code: CodeType) -> list[ast.stmt]:
        """Finds the statements of a function that make what it returns or yields."""
        for node in self._source.definitions(code.co_name, code.co_firstlineno):
            if isinstance(node, ast.Lambda):
                self._found.append(ast.copy_location(ast.Return(node.body), node.body))
            elif isinstance(node, ast.FunctionDef):
                self._take(node, [])
        return self._found

    def _holds_data(self, name: str) -> bool:
        value = self.values.get(name)
        return is_a(value, _DATA) or hasattr(type(value), "__next__") or hasattr(type(value), "__getitem__")

    def _is_data(self, expression: ast.expr) -> bool:
        """Whether an expression may give data.

        A call may make anything, so it counts. A lone number is a setting, unless it is a seed.
        """
        names = [
            name
            for name in _names_in(expression)
            if self._takes_numbers or not is_a(self.values.get(name), (int, float))
        ]
        return any(isinstance(node, ast.Call) for node in ast.walk(expression)) or any(map(self._holds_data, names))

    def _follow(self, expression: ast.AST, scopes: list[ast.AST], line: int) -> None:
        for name in _names_in(expression):
            for depth in reversed(range(len(scopes))):
                if self._follow_name(name, scopes[: depth + 1], line if depth == len(scopes) - 1 else None):
                    break

    def _follow_name(self, name: str, scopes: list[ast.AST], line: Optional[int]) -> bool:
        """Whether the innermost of the scopes has a statement, up to this line, that makes or changes the name."""
        value, scope = self.values.get(name), scopes[-1]
        self.names.add(name)
        if name in self.values and not self._holds_data(name) and not hasattr(value, "__code__"):
            return True
        found = [each for each in _statements(scope) if name in _changed_by(each)]
        if (scope, name) not in self._seen:
            self._seen.add((scope, name))
            for statement in reversed(found):
                if line is None or statement.lineno <= line:
                    self._take(statement, scopes)
        return any(not isinstance(each, ast.Expr) for each in found)

    def _take(self, statement: ast.stmt, scopes: list[ast.AST]) -> None:
        if not isinstance(statement, ast.FunctionDef):
            self._found.append(statement)
            self._follow(statement.iter if isinstance(statement, ast.For) else statement, scopes, statement.lineno)
            return
        for inner in _statements(statement):
            gives = isinstance(inner, ast.Expr) and isinstance(inner.value, (ast.Yield, ast.YieldFrom))
            if gives or isinstance(inner, ast.Return):
                self._take(inner, [*scopes, statement])


def _span(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _is_in(statement: ast.stmt, scope: ast.AST) -> bool:
    return statement in _statements(scope)


@functools.lru_cache(maxsize=256)
def _statements(scope: ast.AST) -> list[ast.stmt]:
    """The statements of a function or a module, in order, without those of the functions inside it."""
    found = []
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.stmt):
            found.append(node)
            if not isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                found += _statements(node)
    return found


def _names_in(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)]


def _changed_by(statement: ast.stmt) -> list[str]:
    """The names that a statement sets or changes.

    A call whose result is dropped is there to change its only argument, as a shuffle is.
    """
    if isinstance(statement, ast.FunctionDef):
        return [statement.name]
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        call = statement.value
        changes_one = isinstance(call.func, ast.Attribute) and len(call.args) == 1 and not call.keywords
        return [each.id for each in call.args if changes_one and isinstance(each, ast.Name)]
    targets = list(getattr(statement, "targets", None) or filter(None, [getattr(statement, "target", None)]))
    for target in targets:
        if isinstance(target, (ast.Tuple, ast.List)):
            targets += target.elts
        elif isinstance(target, (ast.Subscript, ast.Starred)):
            targets.append(target.value)
    return [target.id for target in targets if isinstance(target, ast.Name)]
