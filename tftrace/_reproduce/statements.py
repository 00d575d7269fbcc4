"""Writes a snippet as a function, and its inputs."""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Optional

import tensorflow as tf

from tftrace._compat import internals, replaying
from tftrace._compat.aliases import DType, Tensor, TensorKey
from tftrace._reproduce import literals
from tftrace._reproduce.snippet import Leaf, Operand, Snippet, Step

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# TensorFlow gives a Python value one of these types unasked.
_DEFAULT_TYPES = (tf.float32, tf.int32, tf.bool, tf.string)


def names_of(snippet: Snippet) -> dict[TensorKey, str]:
    names = {key: f"x{number}" for number, key in enumerate(snippet.parameters, 1)}
    constants = [key for key, leaf in snippet.leaves.items() if leaf.is_constant and not leaf.is_part_of_the_code]
    names.update((key, f"c{number}") for number, key in enumerate(constants, 1))
    used = {snippet.result, *(key for step in snippet.steps for key in step.inputs)}
    numbers = itertools.count(1)
    names.update((key, f"y{next(numbers)}" if key in used else "_") for step in snippet.steps for key in step.outputs)
    return names


def definition(snippet: Snippet, dtypes: Mapping[TensorKey, DType]) -> str:
    """Defines `compute` and `inputs`."""
    names = names_of(snippet)
    lines = [f"def compute({', '.join(names[key] for key in snippet.parameters)}):"]
    for key, leaf in snippet.leaves.items():
        if leaf.is_constant and key in names:
            lines.append(f"    {names[key]} = {literals.tensor(leaf, '    ')}")
    for step in snippet.steps:
        targets = [names[key] for key in step.outputs]
        expression = _Spelling(snippet, names, dtypes).of(step)
        if set(targets) <= {"_"}:
            lines.append(f"    {expression}")
        elif step.outputs == (snippet.result,):
            lines.append(f"    return {expression}")
        else:
            lines.append(f"    {', '.join(targets)} = {expression}")
    if snippet.result is not None and snippet.steps[-1].outputs != (snippet.result,):
        lines.append(f"    return {names[snippet.result]}")
    lines += ["", "", *(f"{names[key]} = {literals.tensor(snippet.leaves[key])}" for key in snippet.parameters)]
    return "\n".join([*lines, f"inputs = [{', '.join(names[key] for key in snippet.parameters)}]"])


class _Spelling:
    """Writes the steps of one snippet as people would, wherever that makes the very same op."""

    def __init__(self, snippet: Snippet, names: Mapping[TensorKey, str], dtypes: Mapping[TensorKey, DType]) -> None:
        self._leaves, self._names, self._dtypes = snippet.leaves, names, dtypes

    def of(self, step: Step) -> str:
        keys = step.inputs
        is_simple = not step.attrs and len(keys) == len(step.operands) and any(key in self._names for key in keys)
        form = _usual_form(step.op, tuple(self._dtypes[key] for key in keys)) if is_simple else None
        if form is not None:
            # A number takes the type of the tensor after which it stands.
            texts = [self._text(key, has_type=at > 0 or "(" not in form) for at, key in enumerate(keys)]
            return form.format(*texts)
        parameters = replaying.raw_op_parameters(step.op)
        given = [f"{parameters[name]}={self._operand(operand)}" for name, operand in step.operands.items()]
        given += [f"{name}={literals.value(value)}" for name, value in step.attrs.items()]
        call = f"tf.raw_ops.{step.op}({', '.join(given)})"
        return f"{call}[0]" if len(step.outputs) == 1 and _gives_a_list(step.op) else call

    def _operand(self, operand: Operand) -> str:
        return f"[{', '.join(map(self._text, operand))}]" if isinstance(operand, tuple) else self._text(operand)

    def _text(self, key: TensorKey, has_type: bool = False) -> str:
        if key in self._names:
            return self._names[key]
        leaf: Leaf = self._leaves[key]
        is_bare = leaf.array.size and (leaf.dtype in _DEFAULT_TYPES or (has_type and not leaf.array.ndim))
        return literals.value(leaf.array) if is_bare else literals.tensor(leaf)


def _gives_a_list(op_type: str) -> bool:
    return any(arg.number_attr or arg.type_list_attr for arg in internals.op_def(op_type).output_arg)


@functools.cache
def _usual_form(op_type: str, dtypes: tuple[DType, ...]) -> Optional[str]:
    """An operator or a public function that makes this op and no other, with a `{}` for each input."""
    forms: dict[str, Callable[..., Tensor]] = {}
    if len(dtypes) == 2:
        forms.update((f"{{}} {sign} {{}}", function) for sign, function in _OPERATORS.items())
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", op_type).lower()
    for prefix, module in (("tf.math", tf.math), ("tf.nn", tf.nn)):
        if callable(getattr(module, name, None)):
            forms[f"{prefix}.{name}({', '.join('{}' for _ in dtypes)})"] = getattr(module, name)
    return next((form for form, function in forms.items() if _ops_made_by(function, dtypes) == [op_type]), None)


def _ops_made_by(function: Callable[..., Tensor], dtypes: tuple[DType, ...]) -> list[str]:
    with tf.Graph().as_default() as graph:
        try:
            function(*(tf.compat.v1.placeholder(dtype) for dtype in dtypes))
        except (TypeError, ValueError):
            return []
    return [op.type for op in graph.get_operations() if op.type != "Placeholder"]
