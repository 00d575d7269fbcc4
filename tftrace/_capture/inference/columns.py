"""Summarises the rows of one call of a model: its inputs, its outputs, and the first rows of the tensors inside it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf
from msgspec.structs import replace

from tftrace._capture.comparison import samples
from tftrace._compat import internals, tensors, training
from tftrace._compat.aliases import Layer, Nest
from tftrace._log import sketches
from tftrace._log.comparison import Column, LayerCall
from tftrace._log.inference import Activation, Role

_MOST_COLUMNS = 32
PROBED_ROWS = 8
MOST_ACTIVATIONS = 2000
_MOST_SOURCES = 16
_MOST_STATISTICS_VALUES = 1 << 18
# With fewer values for each channel, a batch's own statistics say too little.
_FEWEST_STATISTICS_VALUES = 16


class Data(NamedTuple):
    """What one call was given."""

    inputs: Nest
    # What only a loss or a metric reads.
    labels: Nest = None
    # Of a Keras model's inputs.
    names: Sequence[str] = ()


def leaves_with_rows(value: Nest) -> list[Nest]:
    return [leaf for leaf in map(_joined, tf.nest.flatten(value)) if row_count(leaf)][:_MOST_COLUMNS]


def _joined(leaf: Nest) -> Nest:
    if not isinstance(leaf, tf.distribute.DistributedValues):
        return leaf
    parts = getattr(leaf, "values", ())
    has_rows = parts and all(tensors.is_eager(part) and part.shape.rank for part in parts)
    return np.concatenate(list(map(tensors.host_view, parts))) if has_rows else None


def row_count(value: Nest) -> int:
    """How many rows a value has. It is 0 for what is no concrete tensor."""
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim and value.dtype.kind in "biufSUO" else 0
    if isinstance(value, tf.RaggedTensor):
        return len(value.row_splits) - 1 if tensors.is_eager(value.row_splits) else 0
    if isinstance(value, tf.SparseTensor):
        return int(tensors.host_view(value.dense_shape)[0]) if tensors.is_eager(value.dense_shape) else 0
    if not tensors.is_eager(value) or value.dtype in (tf.resource, tf.variant) or value.dtype.is_complex:
        return 0
    return value.shape[0] if value.shape.rank else 0


def scalars_in(value: Nest) -> tuple[float, ...]:
    found = []
    for leaf in tf.nest.flatten(value):
        if tensors.is_eager(leaf) and not leaf.shape.rank and (leaf.dtype.is_floating or leaf.dtype.is_integer):
            found.append(float(tensors.host_view(leaf)))
        elif isinstance(leaf, (int, float, np.floating, np.integer)) and not isinstance(leaf, bool):
            found.append(float(leaf))
    return tuple(found[:_MOST_COLUMNS])


def columns_of(value: Nest, rows: int, most_rows: int, is_input: bool, names: Sequence[str] = ()) -> list[Column]:
    """Summarises the leaves that have this many rows. `names` are for leaves that no dict gives a name."""
    named = [(path, _joined(leaf)) for path, leaf in _with_paths(value)]
    named = [(path, leaf) for path, leaf in named if row_count(leaf) == rows][:_MOST_COLUMNS]
    found = []
    for index, (path, leaf) in enumerate(named):
        name = path or (names[index] if len(names) == len(named) else "")
        found.append(column_of(leaf, most_rows, is_input, name))
    return [column for column in found if column is not None]


def _with_paths(value: Nest, path: str = "") -> Iterator[tuple[str, Nest]]:
    """Each leaf after the key of its innermost dict, in the order of `tf.nest.flatten`."""
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield from _with_paths(value[key], str(key))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _with_paths(item, path if len(value) == 1 else "")
    else:
        yield from ((path, leaf) for leaf in tf.nest.flatten(value))


def column_of(value: Nest, most_rows: int, is_input: bool, name: str, step: float = 0.0) -> Optional[Column]:
    """Summarises the first rows of one tensor. None where its rows are empty."""
    array = _dense(value, most_rows)
    if not array.size:
        return None
    column = samples.column_of(array, is_input=is_input, name=name, step=step)
    return replace(column, shape=(row_count(value), *array.shape[1:]))


def numbers_of(value: Nest, most_rows: int) -> np.ndarray:
    """The first rows of a tensor of any sort, as a dense array of numbers."""
    return samples.as_numbers(_dense(value, most_rows))


def _dense(value: Nest, most_rows: int) -> np.ndarray:
    if isinstance(value, tf.RaggedTensor):
        return _ragged(value)[:most_rows]
    if isinstance(value, tf.SparseTensor):
        indices = tensors.host_view(value.indices)
        positions = (indices[:, 1:] * 31 ** np.arange(indices.shape[1] - 1)).sum(axis=1)
        values = samples.as_numbers(tensors.host_view(value.values))
        return sketches.of_scattered(row_count(value), indices[:, 0], positions, values)[:most_rows]
    if tensors.is_eager(value) and not tensors.on_host(value) and value.shape[0] > most_rows:
        with internals.stop_recording():
            value = value[:most_rows]
    return samples.on_host(value)[:most_rows]


def _ragged(value: tf.RaggedTensor) -> np.ndarray:
    splits, *inner = map(tensors.host_view, value.nested_row_splits)
    for finer in inner:
        splits = finer[splits]
    values = samples.as_numbers(tensors.host_view(value.flat_values))
    splits = splits * int(np.prod(values.shape[1:]))
    rows = np.repeat(np.arange(len(splits) - 1), np.diff(splits))
    return sketches.of_scattered(len(splits) - 1, rows, np.arange(len(rows)) - splits[rows], values.ravel())


class Probe:
    """The layers and activations of one call, each after those that it was computed from."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.layers: list[LayerCall] = []
        self.activations: list[Activation] = []

    def add(
        self, name: str, value: Nest, after: Iterable[int], layer: Optional[int] = None, role: Role = Role.INNER
    ) -> Optional[int]:
        """The activation's index. None where the value does not have the batch's rows, or there is no room."""
        made = activation_of(name, value, self.rows) if len(self.activations) < MOST_ACTIVATIONS else None
        if made is None:
            return None
        self.activations.append(replace(made, after=tuple(sorted(after))[-_MOST_SOURCES:], layer=layer, role=role))
        return len(self.activations) - 1

    def add_all(self, activations: Sequence[Activation]) -> None:
        """Fills an empty probe with activations that were sampled elsewhere."""
        self.activations = [replace(each, after=each.after[-_MOST_SOURCES:]) for each in activations[:MOST_ACTIVATIONS]]

    def change(self, index: int, **fields: object) -> None:
        self.activations[index] = replace(self.activations[index], **fields)


def activation_of(name: str, value: Nest, rows: int) -> Optional[Activation]:
    if not rows or row_count(value) != rows:
        return None
    array = numbers_of(value, PROBED_ROWS)
    if not array.size:
        return None
    table = array.reshape(len(array), -1)
    return Activation(name, table.shape[1], sketches.of_activation(table))


def statistics_gap(layer: Layer, given: Nest) -> Optional[float]:
    """Measures `Activation.statistics_gap` for a batch normalization and its input."""
    statistics = training.moving_statistics(layer)
    if statistics is None or not row_count(given):
        return None
    mean, variance, axis, epsilon = statistics
    moving_mean, moving_variance = (
        tensors.host_view(tensors.read(each.handle, each.dtype)) for each in (mean, variance)
    )
    most_rows = max(1, _MOST_STATISTICS_VALUES // max(1, int(np.prod(given.shape[1:]))))
    array = np.moveaxis(numbers_of(given, most_rows), axis, -1)
    values = array.reshape(-1, array.shape[-1]).astype(np.float64)
    if len(values) < _FEWEST_STATISTICS_VALUES:
        return None
    with_moving = (values - moving_mean.ravel()) / np.sqrt(moving_variance.ravel() + epsilon)
    with_own = (values - values.mean(axis=0)) / np.sqrt(values.var(axis=0) + epsilon)
    return float(np.sqrt(np.mean(np.square(with_moving - with_own))))
