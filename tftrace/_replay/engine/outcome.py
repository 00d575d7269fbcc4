"""What one run of a witness gave."""

import enum
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import Function, Nest, Tensor, TensorKey
from tftrace._graphs.dataflow import Flow
from tftrace._log.events import Shape
from tftrace._replay.engine.compact import Compact, Form, Keeper
from tftrace._replay.engine.follower import PythonFollower
from tftrace._replay.engine.interpreter import GraphPath
from tftrace._replay.engine.op_runner import OpRunner
from tftrace._replay.engine.saved_graph import NamedOutputs
from tftrace._replay.engine.stops import Stop
from tftrace._witness.calls import named_outputs
from tftrace._witness.gradients import CustomGradient


class Role(enum.IntEnum):
    """What a result is. A difference in one that is listed earlier says more."""

    ERROR = enum.auto()
    OUTPUT = enum.auto()
    LOSS = enum.auto()
    GRADIENT = enum.auto()
    VARIABLE = enum.auto()
    # The input of a print, a summary or a file write.
    EFFECT = enum.auto()


class Result(NamedTuple):
    """One value that a run gave."""

    role: Role
    # None for a gradient of None.
    array: Optional[np.ndarray]
    # The key under which the log of ops knows the value.
    key: Optional[TensorKey] = None
    # Its name without the number that tells repeats apart; for a gradient, the name of its source.
    of: str = ""
    # What part of the value the array holds, if it is large.
    form: Form = None


class Written(NamedTuple):
    """A variable that a run wrote."""

    before: np.ndarray
    after: Compact
    key: Optional[TensorKey]


class Carried(NamedTuple):
    """A Python attribute on a tensor that entered or left a tf.function."""

    attribute: str
    function: Function


@dataclass(frozen=True, eq=False)
class Outcome:
    """The results of a finished run, and what was seen of it on the way."""

    ops: OpRunner
    python: PythonFollower
    # Empty unless a graph was interpreted.
    graph_path: GraphPath
    results: Mapping[str, Result]
    # By the key of each variable's handle.
    written: Mapping[TensorKey, Written]
    carried: tuple[Carried, ...]
    custom_gradients: Mapping[CodeType, CustomGradient]
    error: Optional[BaseException]
    stop: Optional[Stop]

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.ops.log or [])

    @property
    def loss(self) -> Optional[Result]:
        """The target of the first gradient that was taken."""
        return next((result for result in self.results.values() if result.role is Role.LOSS), None)


_RESULT, _LOSS, _GRADIENTS = "tftrace result", "tftrace loss", "tftrace gradients"


def with_gradients(result: Nest, loss: Tensor, gradients: dict[str, Tensor]) -> dict[str, Nest]:
    """A return value that `Results.add_outputs` takes apart again. A graph can return only plain structures."""
    return {_RESULT: result, _LOSS: loss, _GRADIENTS: gradients}


class Results:
    """Collects a run's results under names that are the same in every mode."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self.by_name: dict[str, Result] = {}
        self._counts: Counter[str] = Counter()

    def add_tensor(self, role: Role, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in (tf.resource, tf.variant):
            array, form = self._keeper.dense(tensors.host_view(tensor))
            self._add(name, Result(role, array, tensors.key_of(tensor), name, form))

    def add_gradient(self, source: str, shape: Shape, parts: Optional[list[Tensor]]) -> None:
        name = f"gradient of {source}"
        if not parts:
            self._add(name, Result(Role.GRADIENT, None, None, source))
        elif parts[0].dtype not in (tf.resource, tf.variant):
            values, *indices = map(tensors.host_view, parts)
            array, form = self._keeper.sparse(values, indices[0], shape) if indices else self._keeper.dense(values)
            self._add(name, Result(Role.GRADIENT, array, tensors.key_of(parts[0]), source, form))

    def add_outputs(self, returned: Nest) -> None:
        """Python values count as the tensors that tf.function would make of them."""
        if isinstance(returned, dict) and set(returned) == {_RESULT, _LOSS, _GRADIENTS}:
            self.add_tensor(Role.LOSS, "loss", returned[_LOSS])
            for source, gradient in returned[_GRADIENTS].items():
                self.add_gradient(source, None, [gradient])
            returned = returned[_RESULT]
        is_named = isinstance(returned, NamedOutputs)
        for name, leaf in returned.items() if is_named else named_outputs(tf.nest.map_structure(_as_output, returned)):
            if tensors.is_eager(leaf):
                self.add_tensor(Role.OUTPUT, name, leaf)

    def _add(self, name: str, result: Result) -> None:
        self._counts[name] += 1
        count = self._counts[name]
        self.by_name[name if count == 1 else f"{name} (number {count})"] = result


def _as_output(leaf: object) -> object:
    if isinstance(leaf, (np.ndarray, np.generic, bool, int, float, str, bytes, tf.IndexedSlices)):
        return tf.convert_to_tensor(leaf)
    # A variable that is returned is compared as a variable; a TensorArray has another form in each mode.
    is_opaque = tensors.as_variable(leaf) is not None or isinstance(leaf, (tf.TensorArray, tf.data.Dataset))
    return None if is_opaque else leaf
