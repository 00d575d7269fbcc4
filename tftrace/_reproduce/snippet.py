"""Holds a few ops in a straight line with the values that they start from, and runs them as a script would."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import replaying
from tftrace._compat.aliases import DType, Tensor, TensorKey

# One tensor, or a list of them.
Operand = Union[TensorKey, tuple[TensorKey, ...]]
_LONGEST_SHAPE = 8


class SnippetStep(NamedTuple):
    """A call of `tf.raw_ops`."""

    op: str
    operands: Mapping[str, Operand]
    # Only those that have no default, or differ from it.
    attrs: Mapping[str, object]
    outputs: tuple[TensorKey, ...]
    # It is the op that the finding names.
    is_anchor: bool = False

    @property
    def inputs(self) -> list[TensorKey]:
        return tf.nest.flatten(list(self.operands.values()))


class Leaf(NamedTuple):
    """A value that no step makes."""

    array: np.ndarray
    dtype: DType
    # A compiler sees its value. Otherwise it is an argument of the function.
    is_constant: bool
    is_made_up: bool = False
    # For a large value that is made up: the NumPy expression that makes it.
    recipe: Optional[str] = None

    @property
    def may_be_a_shape(self) -> bool:
        return self.dtype in (tf.int32, tf.int64) and self.array.ndim <= 1 and self.array.size <= _LONGEST_SHAPE

    @property
    def is_part_of_the_code(self) -> bool:
        """Says whether the value is a setting, such as an axis or an epsilon."""
        return self.is_constant and (self.array.ndim == 0 or self.may_be_a_shape)

    @property
    def is_real_data(self) -> bool:
        return not self.is_made_up and not self.is_part_of_the_code

    def tensor(self) -> Tensor:
        return tf.constant(self.array, self.dtype)


@dataclass(frozen=True, eq=False)
class Snippet:
    """A function of its leaves that are not constant."""

    steps: tuple[SnippetStep, ...]
    leaves: Mapping[TensorKey, Leaf]
    # None where the function runs the anchor and returns nothing.
    result: Optional[TensorKey]

    @property
    def anchor(self) -> Optional[SnippetStep]:
        return next((step for step in self.steps if step.is_anchor), None)

    @property
    def parameters(self) -> list[TensorKey]:
        return [key for key, leaf in self.leaves.items() if not leaf.is_constant]

    def arguments(self) -> list[Tensor]:
        return [self.leaves[key].tensor() for key in self.parameters]

    def function(self) -> Callable[..., Optional[Tensor]]:
        def compute(*arguments: Tensor) -> Optional[Tensor]:
            values: dict[TensorKey, Tensor] = {}
            self.run(arguments, values)
            return None if self.result is None else values[self.result]

        return compute

    def run(self, arguments: Sequence[Tensor], values: dict[TensorKey, Tensor]) -> None:
        """Fills `values` as it goes, so that after an error they show how far it got."""
        values.update(zip(self.parameters, arguments))
        values.update((key, leaf.tensor()) for key, leaf in self.leaves.items() if leaf.is_constant)
        for step in self.steps:
            given = tf.nest.map_structure(values.__getitem__, dict(step.operands))
            values.update(zip(step.outputs, replaying.call_raw_op(step.op, {**given, **step.attrs})))

    def with_leaves(self, leaves: Mapping[TensorKey, Leaf]) -> "Snippet":
        """Returns the snippet with these leaves in place of the steps that made their values."""
        return dataclasses.replace(self, leaves={**self.leaves, **leaves}).pruned()

    def pruned(self) -> "Snippet":
        """Returns the snippet without the steps and the leaves that the result does not need."""
        needed: set[TensorKey] = set() if self.result is None else {self.result}
        kept = []
        for step in reversed(self.steps):
            if (step.is_anchor and self.result is None) or _makes_any(step, needed - self.leaves.keys()):
                kept.append(step)
                needed.update(step.inputs)
        made = {key for step in kept for key in step.outputs}
        leaves = {key: leaf for key, leaf in self.leaves.items() if key in needed - made}
        return Snippet(tuple(reversed(kept)), leaves, self.result)


def _makes_any(step: SnippetStep, keys: Iterable[TensorKey]) -> bool:
    return not set(step.outputs).isdisjoint(keys)


def has_values(tensor: Tensor) -> bool:
    """Says whether a tensor is neither a handle nor a variant. Only such a tensor can be a leaf."""
    return tensor.dtype not in (tf.resource, tf.variant)
