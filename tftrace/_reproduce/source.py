"""Writes a snippet and its inputs as Python source."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import internals, replaying
from tftrace._compat.aliases import DType, Tensor, TensorKey
from tftrace._reproduce.snippet import Leaf, Operand, Snippet, SnippetStep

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
_WIDTH = 110


def names_of(snippet: Snippet) -> dict[TensorKey, str]:
    """Chooses the script's name for each tensor."""
    names = {key: f"x{number}" for number, key in enumerate(snippet.parameters, 1)}
    constants = [key for key, leaf in snippet.leaves.items() if leaf.is_constant and not leaf.is_part_of_the_code]
    names.update((key, f"c{number}") for number, key in enumerate(constants, 1))
    used = {snippet.result, *(key for step in snippet.steps for key in step.inputs)}
    numbers = itertools.count(1)
    for step in snippet.steps:
        for key in step.outputs:
            names[key] = f"y{next(numbers)}" if key in used else "_"
    return names


def definition(snippet: Snippet, dtypes: Mapping[TensorKey, DType]) -> str:
    """Defines `compute` and `inputs`."""
    names = names_of(snippet)
    lines = [f"def compute({', '.join(names[key] for key in snippet.parameters)}):"]
    for key, leaf in snippet.leaves.items():
        if leaf.is_constant and key in names:
            lines.append(f"    {names[key]} = {_tensor_literal(leaf, '    ')}")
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
    lines += ["", "", *(f"{names[key]} = {_tensor_literal(snippet.leaves[key])}" for key in snippet.parameters)]
    return "\n".join([*lines, f"inputs = [{', '.join(names[key] for key in snippet.parameters)}]"])


class _Spelling:
    """Writes the steps of one snippet as people would, wherever that makes the very same op."""

    def __init__(self, snippet: Snippet, names: Mapping[TensorKey, str], dtypes: Mapping[TensorKey, DType]) -> None:
        self._leaves, self._names, self._dtypes = snippet.leaves, names, dtypes

    def of(self, step: SnippetStep) -> str:
        keys = step.inputs
        is_simple = not step.attrs and len(keys) == len(step.operands) and any(key in self._names for key in keys)
        form = _usual_form(step.op, tuple(self._dtypes[key] for key in keys)) if is_simple else None
        if form is not None:
            # A number takes the type of the tensor after which it stands.
            texts = [self._text(key, has_type=at > 0 or "(" not in form) for at, key in enumerate(keys)]
            return form.format(*texts)
        parameters = replaying.raw_op_parameters(step.op)
        given = [f"{parameters[name]}={self._operand(operand)}" for name, operand in step.operands.items()]
        given += [f"{name}={literal(value)}" for name, value in step.attrs.items()]
        call = f"tf.raw_ops.{step.op}({', '.join(given)})"
        return f"{call}[0]" if len(step.outputs) == 1 and _gives_a_list(step.op) else call

    def _operand(self, operand: Operand) -> str:
        return f"[{', '.join(map(self._text, operand))}]" if isinstance(operand, tuple) else self._text(operand)

    def _text(self, key: TensorKey, has_type: bool = False) -> str:
        if key in self._names:
            return self._names[key]
        leaf: Leaf = self._leaves[key]
        is_bare = leaf.array.size and (leaf.dtype in _DEFAULT_TYPES or (has_type and not leaf.array.ndim))
        return literal(leaf.array) if is_bare else _tensor_literal(leaf)


def _gives_a_list(op_type: str) -> bool:
    return any(arg.number_attr or arg.type_list_attr for arg in internals.op_def(op_type).output_arg)


@functools.cache
def _usual_form(op_type: str, dtypes: tuple[DType, ...]) -> Optional[str]:
    """Returns an operator or a public function that makes this op and no other, with a `{}` for each input."""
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


def comment(text: str) -> str:
    """Writes text as a comment that it cannot break out of."""
    return "# " + "".join(letter if " " <= letter <= "~" else ascii(letter)[1:-1] for letter in text)


def literal(item: object) -> str:
    """Writes a value as Python source. Text stays inside its quotes, whatever it holds."""
    if isinstance(item, tf.DType):
        return f"tf.{item.name}"
    if isinstance(item, (list, tuple, np.ndarray)):
        return literal(item[()]) if np.shape(item) == () and isinstance(item, np.ndarray) else _listed(item)
    if isinstance(item, (str, bytes)):
        return ascii(item.decode() if isinstance(item, bytes) and item.isascii() else item)
    if item is None or isinstance(item, (bool, int, np.bool_, np.integer)):
        return str(item)
    if isinstance(item, (complex, np.complexfloating)):
        return f"complex({literal(item.real)}, {literal(item.imag)})"
    return _float(item)


def _listed(items: "list[object] | tuple[object, ...] | np.ndarray") -> str:
    return f"[{', '.join(map(literal, items))}]"


def _float(item: object) -> str:
    """Writes a float with the fewest digits that give the same bits."""
    number = item if isinstance(item, (float, np.float32)) else np.asarray(item, np.float32)[()]
    if math.isnan(number):
        return "np.nan"
    if math.isinf(number):
        return "np.inf" if number > 0 else "-np.inf"
    return repr(float(str(number)))


def _tensor_literal(leaf: Leaf, indent: str = "") -> str:
    """Writes a leaf as Python source. It may take several lines, of which the later ones are indented."""
    dtype, array = literal(leaf.dtype), leaf.array
    if leaf.recipe is not None:
        return f"tf.cast({leaf.recipe}, {dtype})"
    if not array.size:
        return f"tf.zeros({literal(array.shape)}, {dtype})"
    if len(nested := literal(array)) <= _WIDTH - 30 or not array.ndim:
        return f"tf.constant({nested}, {dtype})"
    lines = [""]
    for text in map(literal, array.flat):
        if len(lines[-1]) + len(text) > _WIDTH:
            lines.append("")
        lines[-1] += f"{text}, "
    body = "".join(f"{indent}    {line.rstrip()}\n" for line in lines)
    return f"tf.constant([\n{body}{indent}], {dtype}, {literal(array.shape)})"
