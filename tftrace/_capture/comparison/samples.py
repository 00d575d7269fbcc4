"""Turns tensors and variables into the sketches that a log keeps."""

from collections.abc import Iterable
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.comparison.leaves import Data
from tftrace._compat import internals, tensors
from tftrace._compat.aliases import Variable
from tftrace._graphs.taps import Corner
from tftrace._log import sketches
from tftrace._log.comparison import Column

CORNER_WIDTH = 8


def on_host(value: Data) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else tensors.host_view(value)


def corner_of(value: Data) -> np.ndarray:
    slices = Corner(value, CORNER_WIDTH).slices(len(value.shape))
    if isinstance(value, np.ndarray) or tensors.on_host(value):
        return on_host(value)[slices]
    with internals.stop_recording():
        return on_host(value[slices])


def columns_of(inputs: list[np.ndarray], others: list[np.ndarray]) -> tuple[Column, ...]:
    """Without a Keras model, the first tensor to enter the tape counts as the input."""
    others = [array for array in others if array.size]
    if not inputs:
        inputs, others = others[:1], others[1:]
    columns: list[Column] = []
    for index, array in enumerate([*inputs, *others]):
        is_input = index < len(inputs)
        if not array.size or len(array) != len(inputs[0]):
            continue
        table = sketches.as_table(array)
        rows, extent = sketches.of_rows(table), extent_of(table)
        # Neither a recurrent layer's empty state nor a converted copy is news.
        is_blank = table.shape[1] > 1 and not extent[2]
        if is_input or not (is_blank or any(_same(rows, column) for column in columns)):
            columns.append(Column(is_input, array.shape, rows, extent))
    return tuple(columns)


def extent_of(table: np.ndarray) -> np.ndarray:
    root_mean_square = np.sqrt(np.einsum("rc,rc->", table, table) / table.size)
    return np.array([table.min(), table.max(), root_mean_square], np.float32)


def _same(rows: np.ndarray, column: Column) -> bool:
    assert column.rows is not None and column.extent is not None
    return bool(np.abs(rows - column.rows).max() <= 1e-6 * column.extent[2])


def weight_sketches(variables: Iterable[tuple[int, Variable]]) -> dict[int, np.ndarray]:
    found = ((key, values_of(variable)) for key, variable in variables)
    return {key: sketches.of_weights(values).astype(np.float32) for key, values in found if values is not None}


def values_of(variable: Variable) -> Optional[np.ndarray]:
    """From a device, only those that a sketch reads. Let go of them before the variable is next written."""
    try:
        with tf.device(variable.device):
            value = tensors.read(variable.handle, variable.dtype)
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        # The call that is about to run will initialise it.
        return None
    if not tensors.on_host(value):
        with internals.stop_recording():
            value = tf.reshape(value, [-1])[:: sketches.stride_for(value.shape.num_elements())]
    return tensors.host_view(value)
