"""Small summaries of arrays that stay close when the arrays are close, unlike hashes."""

import functools

import numpy as np

BUCKETS = 127
MOST_VALUES = 1 << 18
_MOST_ROW_VALUES = 1024
_MOST_PRINTED_ROWS = 32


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


def _projected(table: np.ndarray) -> np.ndarray:
    """Not `@`: the threads of BLAS would go on spinning, and take cores from the training."""
    return np.einsum("rc,dc->rd", table, _directions(table.shape[1]))


@functools.lru_cache(maxsize=64)
def _directions(width: int) -> np.ndarray:
    """From a formula, since NumPy does not promise the same random stream in every version."""
    directions = np.cos(np.arange(width)[:, None] ** 2 * np.array([0.7548776662, 1.3247179572]))
    return np.ascontiguousarray((directions / np.linalg.norm(directions, axis=0)).T)
