"""Turns tensors and variables into the summaries that a log keeps."""

import math
import zlib
from collections.abc import Iterable
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.comparison.leaves import Array
from tftrace._compat import internals, tensors
from tftrace._compat.aliases import Variable
from tftrace._graphs.twin.taps import Corner
from tftrace._log import sketches
from tftrace._log.comparison import Column

CORNER_WIDTH = 8
_MOST_CHANNELS = 16
# A variable on a device comes to the host in pieces of this many blocks.
_BLOCKS_AT_ONCE = 1 << 15
_EXACT_BITS = 40
_GLIMPSED_ELEMENTS = 256


def on_host(value: Array) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else tensors.host_view(value)


def corner_of(value: Array) -> np.ndarray:
    slices = Corner(value, CORNER_WIDTH).slices(len(value.shape))
    if isinstance(value, np.ndarray) or tensors.on_host(value):
        return on_host(value)[slices]
    with internals.stop_recording():
        return on_host(value[slices])


def glimpse_of(array: np.ndarray) -> bytes:
    """Takes some elements from all over an array, by which it can be seen that the array was filled again."""
    return array.flat[:: array.size // _GLIMPSED_ELEMENTS | 1].tobytes()


def columns_of(inputs: list[np.ndarray], others: list[np.ndarray], in_detail: bool) -> tuple[Column, ...]:
    """Summarises the batch of a training step.

    Without a Keras model, the first tensor to enter the tape counts as the input.
    """
    others = [array for array in others if array.size]
    if not inputs:
        inputs, others = others[:1], others[1:]
    columns: list[Column] = []
    for index, array in enumerate([*inputs, *others]):
        if array.size and len(array) == len(inputs[0]):
            column = column_of(array, is_input=index < len(inputs), in_detail=in_detail)
            # Neither a recurrent layer's empty state nor a converted copy is news.
            is_blank = array[0].size > 1 and not array.any()
            if column.is_input or not (is_blank or any(_same(column, other) for other in columns)):
                columns.append(column)
    return tuple(columns)


def column_of(array: np.ndarray, *, is_input: bool, in_detail: bool = True, name: str = "", step: float = 0) -> Column:
    is_exact = array.dtype.kind in "biuSUO"
    table = as_numbers(array).reshape(len(array), -1)
    rows, extent = sketches.of_rows(table), _extent_of(table)
    if not np.isfinite(rows).all():
        finite = np.nan_to_num(table, nan=-0.123, posinf=4.56, neginf=-7.89)
        rows, extent = sketches.of_rows(finite), _extent_of(finite)
    details = _details_of(table, array.shape, is_exact) if in_detail else {}
    return Column(is_input, array.shape, rows, extent, step, name, is_exact, **details)


def as_numbers(array: np.ndarray) -> np.ndarray:
    """Each string becomes its checksum, between 0 and 1."""
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind not in "SUO":
        return array.astype(np.float32)
    encoded = (item if isinstance(item, bytes) else str(item).encode(errors="replace") for item in array.flat)
    return np.fromiter(map(zlib.crc32, encoded), np.float64, array.size).reshape(array.shape) / 2**32


def _details_of(table: np.ndarray, shape: tuple[int, ...], is_exact: bool) -> dict[str, np.ndarray]:
    width = table.shape[1]
    fits_a_float = table.dtype.kind not in "iu" or np.abs(table.astype(np.float64)).max() < 2.0**_EXACT_BITS
    if width <= sketches.ROW_BUCKETS and fits_a_float:
        return {"values": table.astype(np.float64 if is_exact or table.itemsize > 4 else np.float32)}
    details = {"top": table.argmax(axis=1).astype(np.int32)}
    if len(shape) > 2 and shape[-1] <= _MOST_CHANNELS:
        details["channels"] = table.reshape(len(table), -1, shape[-1]).mean(axis=1, dtype=np.float64)
    if is_exact:
        rows = np.ascontiguousarray(table if table.dtype.kind == "f" else table.astype(np.int64))
        return {**details, "values": np.array([[zlib.crc32(row.data)] for row in rows], np.float64)}
    units, buckets = sketches.units_for(table), max(sketches.ROW_BUCKETS, math.isqrt(width) | 1)
    folded = sketches.of_values(sketches.evened(table, units[:, None]), buckets)
    return {**details, "values": folded.astype(np.float32), "units": units}


def _extent_of(table: np.ndarray) -> np.ndarray:
    root_mean_square = np.sqrt(np.einsum("rc,rc->", table, table, dtype=np.float64) / table.size)
    return np.array([table.min(), table.max(), root_mean_square], np.float32)


def _same(one: Column, other: Column) -> bool:
    assert one.rows is not None and other.rows is not None and other.extent is not None
    return bool(np.abs(one.rows - other.rows).max() <= 1e-6 * other.extent[2])


def bytes_of(columns: Iterable[Column]) -> int:
    arrays = (part for each in columns for part in (each.rows, each.values, each.units, each.top, each.channels))
    return sum(400 + array.nbytes for array in arrays if array is not None)


def summary_of(variable: Variable) -> Optional[tuple[np.ndarray, float]]:
    """A variable's sketch and its root mean square. None for one that has no values."""
    try:
        with tf.device(variable.device):
            value = tensors.read(variable.handle, variable.dtype)
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        # The call that is about to run will initialise it.
        return None
    size, at_once = value.shape.num_elements(), _BLOCKS_AT_ONCE * sketches.BUCKETS
    if not size:
        return None
    is_whole = tensors.on_host(value) or size <= at_once
    with internals.stop_recording():
        flat = tensors.host_view(value).reshape(-1) if is_whole else tf.reshape(value, [-1])
        sums, squares = np.zeros(min(size, sketches.BUCKETS)), 0.0
        for start in range(0, size, at_once):
            piece = as_numbers(on_host(flat[start : start + at_once]))
            sums += sketches.fold(piece[None], sketches.BUCKETS, start // sketches.BUCKETS)[0]
            squares += np.einsum("c,c->", piece, piece, dtype=np.float64)
    return (sums / math.sqrt(size / len(sums))).astype(np.float32), math.sqrt(squares / size)
