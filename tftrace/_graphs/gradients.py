"""Names and takes apart the sources and results of `tape.gradient`, alike for recording and replay."""

from collections import Counter
from collections.abc import Sequence
from typing import Union

import numpy as np
import tensorflow as tf

from tftrace._compat import internals, tensors
from tftrace._compat.aliases import Tensor, Variable
from tftrace._log.events import Shape


def source_names(sources: Sequence[Union[Tensor, Variable]]) -> list[str]:
    """Distinct names: unnamed variables are all called `Variable`."""
    seen: Counter[str] = Counter()
    names = []
    for index, source in enumerate(sources):
        name = f"source {index}" if tensors.as_variable(source) is None else tensors.variable_name(source)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def gradient_parts(gradient: Union[Tensor, tf.IndexedSlices]) -> list[Tensor]:
    """A dense gradient alone, or the values and the indices of a sparse one."""
    if isinstance(gradient, tf.Tensor):
        return [gradient]
    if isinstance(gradient, tf.IndexedSlices):
        return [gradient.values, gradient.indices]
    return internals.differentiable_parts([gradient])[:1]


def densify(values: np.ndarray, indices: np.ndarray, shape: Shape) -> np.ndarray:
    known_rows = shape[0] if shape else None
    rows = known_rows or int(indices.max(initial=-1)) + 1
    dense = np.zeros((rows, *values.shape[1:]), values.dtype)
    np.add.at(dense, indices, values)
    return dense
