"""Puts made-up values in place of the user's data, wherever the fault stays."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tftrace._compat.aliases import TensorKey
from tftrace._replay.engine.arrays import not_finite
from tftrace._reproduce.fewer_ops import Test
from tftrace._reproduce.snippet import Leaf, Snippet

# More values than this are written as the expression that makes them.
_MOST_WRITTEN_OUT = 8
_MOST_ROUNDED = 1024
# The first and the last value of an even run, from the ordinary to the extreme.
_FLOAT_RUNS = [(0.5, 2.0), (1.0, 1.0), (-2.0, -0.5), (-1.0, 2.0), (0.0, 0.0), (2.0, 0.5)]
_FLOAT_RUNS += [
    (sign * 10.0**power, sign * 10.0**power * 2) for power in (2, -4, 4, -8, 8, -20, 20) for sign in (1, -1)
]
_WHOLE_RUNS = [(0, 0), (1, 1), (0, 1), (2, 2), (1000, 1000), (-1, -1)]
_TEXTS = [b"a", b"", b"1"]


def with_made_up_inputs(snippet: Snippet, still_fails: Test) -> Snippet:
    """All leaves at once come first, for a fault that needs two of them to be equal."""
    for keys in (_real(snippet), *([key] for key in _real(snippet))):
        if keys and set(keys) <= set(_real(snippet)):
            snippet = next(filter(still_fails, _attempts(snippet, keys)), snippet)
    for key in _real(snippet):
        snippet = next(filter(still_fails, _rounded(snippet, key)), snippet)
    return snippet


def _real(snippet: Snippet) -> list[TensorKey]:
    return [key for key, leaf in snippet.leaves.items() if leaf.is_real_data]


def _attempts(snippet: Snippet, keys: list[TensorKey]) -> Iterator[Snippet]:
    for made in zip(*(_stand_ins(snippet.leaves[key]) for key in keys)):
        yield snippet.with_leaves(dict(zip(keys, made)))


def _stand_ins(leaf: Leaf) -> Iterator[Leaf]:
    if leaf.dtype == tf.string:
        yield from (leaf._replace(array=np.full(leaf.array.shape, text, object), is_made_up=True) for text in _TEXTS)
        return
    is_small = leaf.array.size <= _MOST_WRITTEN_OUT
    for first, last in _FLOAT_RUNS if leaf.dtype.is_floating or leaf.dtype.is_complex else _WHOLE_RUNS:
        run = np.linspace(first, last, leaf.array.size).reshape(leaf.array.shape)
        recipe = None if is_small else f"np.linspace({first}, {last}, {run.size}).reshape({list(run.shape)})"
        if leaf.dtype.is_floating and (is_small or (leaf.array.size <= _MOST_ROUNDED and not_finite([leaf.array]))):
            yield _with_values(leaf, _with_special_values(_to_digits(run, 2), leaf))
        else:
            yield _with_values(leaf, run)._replace(recipe=recipe)


def _with_values(leaf: Leaf, values: np.ndarray) -> Leaf:
    return leaf._replace(array=np.asarray(tf.cast(values, leaf.dtype).numpy()), is_made_up=True)


def _with_special_values(values: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Zeros, NaN and Inf stay where they are: they are often the point, and they are nobody's secret."""
    real = leaf.array.astype(np.float64)
    return np.where(np.isfinite(real) & (real != 0), values, real)


def _to_digits(values: np.ndarray, digits: int) -> np.ndarray:
    return np.array([float(f"{value:.{digits}g}") for value in values.astype(np.float64).flat]).reshape(values.shape)


def _rounded(snippet: Snippet, key: TensorKey) -> Iterator[Snippet]:
    """It is still the user's data, and easier to read."""
    leaf = snippet.leaves[key]
    for digits in (1, 2, 3, 4) if leaf.dtype.is_floating and leaf.array.size <= _MOST_ROUNDED else ():
        yield snippet.with_leaves({key: _with_values(leaf, _to_digits(leaf.array, digits))._replace(is_made_up=False)})
