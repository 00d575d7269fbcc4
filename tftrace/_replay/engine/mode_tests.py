"""Finds what a piece of code asks that has another answer while tracing. It goes by objects, never by names."""

import ast
import builtins
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Optional

import tensorflow as tf

from tftrace._log.causes import ModeTest
from tftrace._replay.engine.branches import Piece
from tftrace._replay.engine.follower import PythonFollower
from tftrace._state.slots import is_a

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


def mode_test_in(pieces: Iterable[Piece], eager: PythonFollower, tracing: PythonFollower) -> Optional[ModeTest]:
    """Of several, the one that `ModeTest` lists first."""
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
    """What a global name, or a path from one through modules, stands for. No code is run."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id, vars(builtins).get(node.id))
    if isinstance(node, ast.Attribute):
        holder = _resolved(node.value, namespace)
        return vars(holder).get(node.attr) if is_a(holder, ModuleType) else None
    return None
