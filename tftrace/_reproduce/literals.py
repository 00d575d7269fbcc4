"""Writes values as Python source. Text stays inside its quotes, or its comment, whatever it holds."""

import math

import numpy as np
import tensorflow as tf

from tftrace._reproduce.snippet import Leaf

_WIDTH = 110


def comment(text: str) -> str:
    return "# " + "".join(letter if " " <= letter <= "~" else ascii(letter)[1:-1] for letter in text)


def value(item: object) -> str:
    if isinstance(item, tf.DType):
        return f"tf.{item.name}"
    if isinstance(item, (list, tuple, np.ndarray)):
        return value(item[()]) if np.shape(item) == () and isinstance(item, np.ndarray) else _listed(item)
    if isinstance(item, (str, bytes)):
        return ascii(item.decode() if isinstance(item, bytes) and item.isascii() else item)
    if item is None or isinstance(item, (bool, int, np.bool_, np.integer)):
        return str(item)
    if isinstance(item, (complex, np.complexfloating)):
        return f"complex({value(item.real)}, {value(item.imag)})"
    return _float(item)


def _listed(items: "list[object] | tuple[object, ...] | np.ndarray") -> str:
    return f"[{', '.join(map(value, items))}]"


def _float(item: object) -> str:
    """With the fewest digits that give the same bits."""
    number = item if isinstance(item, (float, np.float32)) else np.asarray(item, np.float32)[()]
    if math.isnan(number):
        return "np.nan"
    if math.isinf(number):
        return "np.inf" if number > 0 else "-np.inf"
    return repr(float(str(number)))


def tensor(leaf: Leaf, indent: str = "") -> str:
    """It may take several lines, of which the later ones are indented."""
    dtype, array = value(leaf.dtype), leaf.array
    if leaf.recipe is not None:
        return f"tf.cast({leaf.recipe}, {dtype})"
    if not array.size:
        return f"tf.zeros({value(array.shape)}, {dtype})"
    if len(nested := value(array)) <= _WIDTH - 30 or not array.ndim:
        return f"tf.constant({nested}, {dtype})"
    lines = [""]
    for text in map(value, array.flat):
        if len(lines[-1]) + len(text) > _WIDTH:
            lines.append("")
        lines[-1] += f"{text}, "
    body = "".join(f"{indent}    {line.rstrip()}\n" for line in lines)
    return f"tf.constant([\n{body}{indent}], {dtype}, {value(array.shape)})"
