"""Small summaries of arrays that stay close when the arrays are close, unlike hashes.

All are made by `fold`, so each depends on every element and on its place.
"""

import functools
import math

import numpy as np

# For `Started.summaries`.
EDITION = 2
# The numbers in the summary of a variable, and the fewest in that of a row. Primes, so that no axis lines up.
BUCKETS, ROW_BUCKETS = 127, 61
_ACTIVATION_BUCKETS = 31
_MOST_PRINTED_ROWS = 32
_MOST_SAMPLED = 256


def fold(table: np.ndarray, buckets: int, first_block: int = 0) -> np.ndarray:
    """Adds each row's values up in buckets, each with a weight of its own. The row keeps about its length.

    A row that is folded in pieces gives each piece the number of its first block of `buckets` values.
    """
    if table.dtype.kind not in "biu" and table.itemsize < 4:
        table = table.astype(np.float32)
    width = table.shape[1]
    if width <= buckets and not first_block:
        return table.astype(np.float64)
    blocks, rest = divmod(width, buckets)
    weights = _weights(first_block + blocks + 1)[first_block:]
    whole = table[:, : width - rest].reshape(len(table), blocks, buckets)
    with np.errstate(all="ignore"):
        # Not `@`: the threads of BLAS would go on spinning, and take cores from the training.
        sums = np.einsum("rbk,b->rk", whole, weights[:blocks], dtype=np.float64)
        sums[:, :rest] += weights[blocks] * table[:, width - rest :]
    return sums


def of_values(table: np.ndarray, buckets: int) -> np.ndarray:
    """Each row's values, or sums of them that have the same typical size."""
    return fold(table, buckets) / math.sqrt(max(table.shape[1] / buckets, 1))


def of_rows(table: np.ndarray) -> np.ndarray:
    """Gives two numbers for each row, by which it is looked up. For rows of one value, both are that value."""
    values = of_values(table, ROW_BUCKETS)
    return np.einsum("rc,dc->rd", values, _directions(values.shape[1]))


@functools.lru_cache(maxsize=ROW_BUCKETS)
def _directions(width: int) -> np.ndarray:
    directions = _weights(2 * ROW_BUCKETS).reshape(2, -1)[:, :width]
    return directions / np.linalg.norm(directions, axis=1, keepdims=True) * np.sign(directions[:, :1])


def fingerprint(array: np.ndarray) -> np.ndarray:
    """Summarises a batch in a way that tells which row has which values."""
    return of_values(of_rows(array.reshape(len(array), -1))[None, :, 0], _MOST_PRINTED_ROWS)[0].astype(np.float32)


def of_activation(table: np.ndarray) -> np.ndarray:
    """Each row's minimum and maximum, and then its summary."""
    ends = [table.min(axis=1).astype(np.float64), table.max(axis=1).astype(np.float64)]
    return np.column_stack([*ends, of_values(table, _ACTIVATION_BUCKETS)]).astype(np.float32)


def of_scattered(row_count: int, rows: np.ndarray, positions: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Makes a table of a ragged or sparse tensor, given each value's row and place. No row depends on the longest."""
    weighted = [_weights_at(2 * positions + offset) * values for offset in (0, 1)]
    return np.column_stack([np.bincount(rows, column, row_count) for column in (np.ones(len(rows)), *weighted)])


def typical_size(array: np.ndarray) -> float:
    """The size below which an element's rounding no longer shrinks with it. A few large elements do not move it."""
    return float(_typical_sizes(array.reshape(1, -1))[0]) if array.size else 0.0


def _typical_sizes(table: np.ndarray) -> np.ndarray:
    """The lower quartile of the distinct sizes in a sample of each row's elements."""
    sizes = np.abs(table[:, :: table.shape[1] // _MOST_SAMPLED | 1], dtype=np.result_type(table, np.float32))
    sizes[~np.isfinite(sizes)] = 0
    sizes.sort(axis=1)
    is_new = sizes > 0
    is_new[:, 1:] = sizes[:, 1:] > sizes[:, :-1]
    ranks = np.cumsum(is_new, axis=1, dtype=np.int16)
    quartiles = np.argmax(ranks > np.maximum(ranks[:, -1:] - 1, 0) // 4, axis=1)
    typical, largest = sizes[np.arange(len(table)), quartiles].astype(np.float64), table.max(axis=1)
    # A small probability comes from a large logit, and has all the error of that.
    are_probabilities = (table.min(axis=1) >= 0) & (largest > 0.1) & (largest <= 1)
    return np.where(are_probabilities, np.maximum(typical, 1e-3), typical)


def evened(array: np.ndarray, unit: "float | np.ndarray") -> np.ndarray:
    """Maps the elements so that a change of any one by a share of its own size, or of `unit`, counts alike."""
    with np.errstate(all="ignore"):
        mapped = np.arcsinh(np.divide(array, unit, dtype=np.float64 if array.itemsize > 4 else np.float32))
    if np.isfinite(mapped).all():
        return mapped
    return np.nan_to_num(mapped, copy=False, nan=-1000.0, posinf=2000.0, neginf=-2000.0)


def units_for(table: np.ndarray) -> np.ndarray:
    """Gives each row a power of four near its typical size, which rounding hardly ever changes."""
    typical = _typical_sizes(table)
    exponents = np.ceil(np.log2(np.where(typical > 0, typical, 0.5)) / 2 + 0.37)
    return 4.0**exponents


def _weights(count: int) -> np.ndarray:
    return _first_weights(1 << (count - 1).bit_length())[:count]


@functools.lru_cache(maxsize=24)
def _first_weights(count: int) -> np.ndarray:
    return _weights_at(np.arange(count))


def _weights_at(places: np.ndarray) -> np.ndarray:
    """Gives each place a weight between 0.5 and 1.5, of either sign.

    They come from a hash, as NumPy does not promise one random stream for good.
    """
    bits = (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    spread = (bits >> np.uint64(40)) / 2.0**23 - 1
    return spread + np.copysign(0.5, spread)
