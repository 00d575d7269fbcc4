"""Measures and describes the arrays that runs give."""

import math
from collections.abc import Iterable
from typing import Optional, Union

import numpy as np

from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor
from tftrace._log.causes import NotFinite

EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
EPSILON.update(complex64=EPSILON["float32"], complex128=EPSILON["float64"])
# Larger arrays are compared in pieces, so that no temporary is as large as they are.
_CHUNK = 1 << 21


def distance(first: Optional[np.ndarray], second: Optional[np.ndarray]) -> tuple[float, float]:
    """Returns the largest difference and the largest value. A gradient of None counts as zeros."""
    if first is None or second is None:
        other = second if first is None else first
        return (0.0, 0.0) if other is None else distance(np.zeros_like(other), other)
    if first.shape != second.shape:
        return np.inf, 0.0
    if first.dtype.kind in "OSU" or second.dtype.kind in "OSU":
        return (0.0 if np.array_equal(first, second) else np.inf), 0.0
    if first.size > _CHUNK:
        return _distance_in_chunks(first.reshape(-1), second.reshape(-1))
    first, second = widened(first), widened(second)
    if np.array_equal(first, second):
        return 0.0, 0.0
    with np.errstate(all="ignore"):
        size, scale = np.abs(first - second).max(), max(np.abs(first).max(), np.abs(second).max())
        if np.isfinite(size) and np.isfinite(scale):
            return float(size), float(scale)
        finite = np.isfinite(first)
        if not np.array_equal(finite, np.isfinite(second)) or not np.array_equal(first[~finite], second[~finite], True):
            return np.inf, 0.0
    return distance(first[finite], second[finite])


def _distance_in_chunks(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    chunks = [slice(start, start + _CHUNK) for start in range(0, first.size, _CHUNK)]
    size = max(distance(first[chunk], second[chunk])[0] for chunk in chunks)
    if not size or not np.isfinite(size):
        return size, 0.0
    # A chunk that is equal in both gives no scale.
    parts = (np.abs(widened(array[chunk])) for array in (first, second) for chunk in chunks)
    return size, max(float(part.max(initial=0, where=np.isfinite(part))) for part in parts)


def sample_of(array: np.ndarray) -> np.ndarray:
    """Returns an even sample of fewer than 8,192 values. The sample of a sample is the same again."""
    return array.ravel()[:: array.size // 4096 | 1]


def widened(array: np.ndarray) -> np.ndarray:
    """Converts whole numbers and 16-bit floats to floats that NumPy can compute with."""
    if array.dtype.kind in "biu":
        return array.astype(np.float64)
    return array.astype(np.float32) if array.itemsize < 4 else array


def clearly_differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Says whether two intermediate values are far apart. The test is coarse, and only places a proven divergence."""
    size, scale = distance(first, second)
    return size > 4 * math.sqrt(EPSILON.get(first.dtype.name, 0.0)) * scale


def excerpts(first: Optional[np.ndarray], second: Optional[np.ndarray]) -> tuple[str, str]:
    """Returns a few values from each, around the largest difference, with enough digits to show it."""
    if first is None or second is None:
        return excerpt(first), excerpt(second)
    if first.shape != second.shape:
        return f"shape {first.shape}", f"shape {second.shape}"
    if first.size > _CHUNK:
        starts = range(0, first.size, _CHUNK)
        pieces = [(first.ravel()[at : at + _CHUNK], second.ravel()[at : at + _CHUNK]) for at in starts]
        return excerpts(*max(pieces, key=lambda pair: distance(*pair)[0]))
    if first.dtype.kind in "OSU" or second.dtype.kind in "OSU":
        apart = (first != second).ravel()
    else:
        with np.errstate(all="ignore"):
            one, other = widened(first).ravel(), widened(second).ravel()
            apart = np.where(np.isnan(one) & np.isnan(other) | (one == other), 0, np.abs(one - other))
    start = max(0, min(int(np.argmax(apart)), first.size - 4))
    texts = [(excerpt(first, start, digits), excerpt(second, start, digits)) for digits in (4, 7, 17)]
    return next((pair for pair in texts if pair[0] != pair[1]), texts[0])


def excerpt(array: Optional[np.ndarray], start: int = 0, digits: int = 4) -> str:
    """Writes up to four values of the array as text."""
    if array is None:
        return "None"
    items = array.ravel()[start : start + 4]
    items = widened(items) if array.dtype.name in EPSILON else items
    text = " ".join(
        f"{item:.{digits}g}" if isinstance(item, (float, complex)) else repr(item)[:40] for item in items.tolist()
    )
    if not array.ndim:
        return text
    if start:
        text = f"... {text}"
    if start + 4 < array.size:
        text = f"{text} ..."
    return f"[{text}]"


def not_finite(values: Iterable[Union[Tensor, np.ndarray]]) -> Optional[NotFinite]:
    """Returns which of NaN and Inf the values hold, if any. NaN counts before Inf."""
    floats = [value for value in values if value.dtype.name in EPSILON]
    arrays = [widened(value if isinstance(value, np.ndarray) else tensors.host_view(value)) for value in floats]
    bad = [array for array in arrays if not np.isfinite(array).all()]
    if not bad:
        return None
    return NotFinite.NAN if any(np.isnan(array).any() for array in bad) else NotFinite.INF
