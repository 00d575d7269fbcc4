"""Small summaries of arrays that stay close when the arrays are close, unlike hashes."""

import functools

import numpy as np

BUCKETS = 127
MOST_VALUES = 1 << 18
_MOST_ROW_VALUES = 1024
_MOST_PRINTED_ROWS = 32
_ACTIVATION_BUCKETS = 31
_MOST_ACTIVATION_VALUES = 1 << 14
_FREQUENCIES = np.array([0.7548776662, 1.3247179572])


def stride_for(size: int, most: int = MOST_VALUES) -> int:
    """Odd, so that it does not stay in one column of a matrix whose width is a power of two."""
    return 1 if size <= most else -(-size // most) | 1


def of_weights(array: np.ndarray) -> np.ndarray:
    """The values of a small array, or sums of those of a large one. Linear, so changes can be compared too."""
    flat = array.reshape(-1)[:: stride_for(array.size)]
    if flat.size <= BUCKETS:
        return flat.astype(np.float64)
    whole = flat.size - flat.size % BUCKETS
    with np.errstate(all="ignore"):
        sums = flat[:whole].reshape(-1, BUCKETS).sum(axis=0, dtype=np.float64)
        sums[: flat.size - whole] += flat[whole:].astype(np.float64)
        # Keeps the root mean square of values that are centred on zero.
        return sums / np.sqrt(flat.size / BUCKETS)


def as_table(array: np.ndarray) -> np.ndarray:
    table = array.reshape(len(array), -1)
    return table[:, :: stride_for(table.shape[1], _MOST_ROW_VALUES)].astype(np.float64)


def of_rows(table: np.ndarray) -> np.ndarray:
    """Two fixed projections of each row. For rows of one value, both are that value."""
    return _projected(table).astype(np.float32)


def fingerprint(array: np.ndarray) -> np.ndarray:
    """The same for any order of the rows."""
    table = as_table(array)
    projected = np.sort(_projected(table)[:, 0])
    return projected[:: -(-len(projected) // _MOST_PRINTED_ROWS)].astype(np.float32)


def of_activation(table: np.ndarray) -> np.ndarray:
    """Each row's minimum and maximum, and then its values, or signed sums of them with the same root mean square."""
    values = table[:, :: stride_for(table.shape[1], _MOST_ACTIVATION_VALUES)].astype(np.float64)
    ends = [values.min(axis=1), values.max(axis=1)]
    width = values.shape[1]
    if width > _ACTIVATION_BUCKETS:
        signed = np.pad(values * _signs()[:width], [(0, 0), (0, -width % _ACTIVATION_BUCKETS)])
        values = signed.reshape(len(values), -1, _ACTIVATION_BUCKETS).sum(axis=1) / np.sqrt(width / _ACTIVATION_BUCKETS)
    return np.column_stack([*ends, values]).astype(np.float32)


def of_scattered(row_count: int, rows: np.ndarray, positions: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A table for a ragged or sparse tensor, given each value's row and place. No row depends on the longest."""
    weights = np.cos(positions[:, None].astype(np.float64) ** 2 * _FREQUENCIES) * values[:, None]
    sums = [np.bincount(rows, column, row_count) for column in (np.ones(len(rows)), *weights.T)]
    return np.column_stack(sums)


@functools.cache
def _signs() -> np.ndarray:
    return np.where(np.cos(np.arange(_MOST_ACTIVATION_VALUES) ** 2 * _FREQUENCIES[0]) < 0, -1.0, 1.0)


def _projected(table: np.ndarray) -> np.ndarray:
    """Not `@`: the threads of BLAS would go on spinning, and take cores from the training."""
    return np.einsum("rc,dc->rd", table, _directions(table.shape[1]))


@functools.lru_cache(maxsize=64)
def _directions(width: int) -> np.ndarray:
    """From a formula, since NumPy does not promise the same random stream in every version."""
    directions = np.cos(np.arange(width)[:, None] ** 2 * _FREQUENCIES)
    return np.ascontiguousarray((directions / np.linalg.norm(directions, axis=0)).T)
