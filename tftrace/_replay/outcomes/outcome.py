"""Collects what one run of a witness gave, with its large arrays in forms that fit the memory budget."""

import enum
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import Function, Nest, Tensor, TensorKey
from tftrace._graphs.dataflow import Flow
from tftrace._graphs.gradients import densify
from tftrace._log.events import Shape
from tftrace._replay.arrays import EPSILON
from tftrace._replay.limits import Room, Stop
from tftrace._replay.ops.interpreter import GraphPath, NamedOutputs
from tftrace._replay.ops.runner import OpRunner
from tftrace._replay.sandbox.follower import PythonFollower
from tftrace._witness.calls import named_outputs
from tftrace._witness.gradients import CustomGradient

_ALWAYS_WHOLE_BYTES = 16 << 10
_SPARSE_FROM_BYTES = 1 << 20
# Powers of two, so that the extremes of small blocks give those of large ones.
_BLOCK, _LAST_BLOCK = 64, 4096


class Rows(NamedTuple):
    """The array holds only these rows. The others are as in `base`."""

    base: np.ndarray
    indices: np.ndarray


class Extremes(NamedTuple):
    """The array holds the least and the greatest of each block of values, which a NaN or an Inf always reaches."""

    block: int


# None for an array that is whole.
Form = Union[Rows, Extremes, None]


class Compact(NamedTuple):
    """An array, or what stands for it."""

    array: np.ndarray
    form: Form = None

    def whole(self) -> np.ndarray:
        """Returns the whole array. That is not possible where only its extremes were kept."""
        if not isinstance(self.form, Rows):
            return self.array
        whole = self.form.base.copy()
        whole[self.form.indices] = self.array
        return whole


class Keeper:
    """Keeps the results of one run within its room, in forms that can still be compared.

    Without a room it leaves no value out.
    """

    def __init__(self, room: Optional[Room]) -> None:
        self._room = room
        self._bytes = 0

    def dense(self, array: np.ndarray) -> Compact:
        kept, room = Compact(array), self._room
        is_large = array.nbytes > _ALWAYS_WHOLE_BYTES and array.dtype.name in EPSILON and array.dtype.kind != "c"
        if room is not None and is_large and self._bytes + array.nbytes > room.for_results * 3 // 4:
            fits = self._bytes + 2 * array.nbytes // _BLOCK <= room.for_results
            kept, room.was_short = _extremes(kept, _BLOCK if fits else _LAST_BLOCK), True
        self._bytes += kept.array.nbytes
        return kept

    def sparse(self, values: np.ndarray, indices: np.ndarray, shape: Shape) -> Compact:
        """Keeps a gradient that has only some rows."""
        rows = shape[0] if shape else None
        if rows is None or rows * values[:1].nbytes < _SPARSE_FROM_BYTES:
            return self.dense(densify(values, indices, shape))
        distinct, places = np.unique(indices, return_inverse=True)
        zeros = np.broadcast_to(np.zeros((), values.dtype), (rows, *values.shape[1:]))
        return self._rows(densify(values, places, (len(distinct),)), Rows(zeros, distinct))

    def changed(self, before: np.ndarray, after: np.ndarray) -> Compact:
        """Keeps a variable after a run, which may have written only some of its rows."""
        if after.nbytes < _SPARSE_FROM_BYTES or before.shape != after.shape:
            return self.dense(after)
        indices = np.flatnonzero((before != after).reshape(len(after), -1).any(axis=1))
        if len(indices) > len(after) // 4:
            return self.dense(after)
        return self._rows(after[indices], Rows(before, indices))

    def _rows(self, array: np.ndarray, form: Rows) -> Compact:
        self._bytes += array.nbytes + form.indices.nbytes
        return Compact(array, form)


def aligned(one: Compact, other: Compact) -> tuple[Compact, Compact]:
    """Brings two arrays into one form, so that their arrays can be compared value by value."""
    forms = one.form, other.form
    if one.form is None and other.form is None:
        return one, other
    blocks = [form.block for form in forms if isinstance(form, Extremes)]
    if blocks:
        return _extremes(one, max(blocks)), _extremes(other, max(blocks))
    shapes = {kept.form.base.shape if isinstance(kept.form, Rows) else kept.array.shape for kept in (one, other)}
    if not isinstance(one.form, Rows) or not isinstance(other.form, Rows) or len(shapes) > 1:
        return Compact(one.whole()), Compact(other.whole())
    indices = np.union1d(one.form.indices, other.form.indices)
    return _at(one.array, one.form, indices), _at(other.array, other.form, indices)


def unchanged(before: np.ndarray, like: Compact) -> Compact:
    """Prepares a variable that a run did not write for being held against one that another run did."""
    return Compact(before[:0], Rows(before, np.empty(0, int))) if isinstance(like.form, Rows) else Compact(before)


def _at(held: np.ndarray, form: Rows, indices: np.ndarray) -> Compact:
    array = form.base[indices]
    array[np.searchsorted(indices, form.indices)] = held
    return Compact(array, Rows(form.base, indices))


def _extremes(kept: Compact, block: int) -> Compact:
    if isinstance(kept.form, Extremes):
        least, greatest = kept.array.T
        starts = np.arange(0, len(least), block // kept.form.block)
    else:
        least = greatest = kept.whole().ravel()
        starts = np.arange(0, len(least), block)
    pairs = np.stack([np.minimum.reduceat(least, starts), np.maximum.reduceat(greatest, starts)], axis=1)
    return Compact(pairs, Extremes(block))


class ResultRole(enum.IntEnum):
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

    role: ResultRole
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
        """Returns the target of the first gradient that was taken."""
        return next((result for result in self.results.values() if result.role is ResultRole.LOSS), None)


_RESULT, _LOSS, _GRADIENTS = "tftrace result", "tftrace loss", "tftrace gradients"


def with_gradients(result: Nest, loss: Tensor, gradients: dict[str, Tensor]) -> dict[str, Nest]:
    """Packs a return value that `Results.add_outputs` takes apart again. A graph can return only plain structures."""
    return {_RESULT: result, _LOSS: loss, _GRADIENTS: gradients}


class Results:
    """Collects a run's results under names that are the same in every mode."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self.by_name: dict[str, Result] = {}
        self._counts: Counter[str] = Counter()

    def add_tensor(self, role: ResultRole, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in (tf.resource, tf.variant):
            array, form = self._keeper.dense(tensors.host_view(tensor))
            self._add(name, Result(role, array, tensors.key_of(tensor), name, form))

    def add_gradient(self, source: str, shape: Shape, parts: Optional[list[Tensor]]) -> None:
        name = f"gradient of {source}"
        if not parts:
            self._add(name, Result(ResultRole.GRADIENT, None, None, source))
        elif parts[0].dtype not in (tf.resource, tf.variant):
            values, *indices = map(tensors.host_view, parts)
            array, form = self._keeper.sparse(values, indices[0], shape) if indices else self._keeper.dense(values)
            self._add(name, Result(ResultRole.GRADIENT, array, tensors.key_of(parts[0]), source, form))

    def add_outputs(self, returned: Nest) -> None:
        """Adds what the function returned. Python values count as the tensors that tf.function would make of them."""
        if isinstance(returned, dict) and set(returned) == {_RESULT, _LOSS, _GRADIENTS}:
            self.add_tensor(ResultRole.LOSS, "loss", returned[_LOSS])
            for source, gradient in returned[_GRADIENTS].items():
                self.add_gradient(source, None, [gradient])
            returned = returned[_RESULT]
        if isinstance(returned, NamedOutputs):
            outputs = list(returned.items())
        else:
            outputs = list(named_outputs(tf.nest.map_structure(_as_output, returned)))
        for name, leaf in outputs:
            if tensors.is_eager(leaf):
                self.add_tensor(ResultRole.OUTPUT, name, leaf)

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
