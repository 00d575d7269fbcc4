"""Stands for a tensor of a replayed step with a few numbers, and finds a tensor among those of the other step."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Optional

import numpy as np

from tftrace._log import sketches
from tftrace._replay.arrays import EPSILON

_BUCKETS = 31
_FEW = 4
# Differences up to so many units in the last place need no measurement.
_FLOOR_ULPS, _HALF_FLOOR_ULPS = 16, 2
_EXACT = 1e-12
# A mask of -1e9 would otherwise hide all beside it.
_HUGE = 1e4


class Mark(NamedTuple):
    """Two marks are about as far apart as their tensors."""

    shape: tuple[int, ...]
    size: int
    sketch: np.ndarray
    length: float
    # How far rounding may move it, if nothing is measured.
    floor: float
    is_float: bool
    first_values: np.ndarray
    is_finite: bool

    def distance(self, other: "Mark") -> float:
        return float(np.linalg.norm(self.sketch - other.sketch)) if self.size == other.size else np.inf

    def share_apart(self, other: "Mark") -> float:
        return min(self.distance(other) / (max(self.length, other.length) or 1.0), 2.0)

    def times(self, factor: int) -> "Mark":
        return self._replace(sketch=self.sketch * factor, length=self.length * factor, floor=self.floor * factor)

    def matches(self, other: "Mark", noise: float = 0.0) -> bool:
        return self.distance(other) <= max(self.floor, other.floor, noise)


def mark_of(array: np.ndarray, shape: Optional[tuple[int, ...]] = None) -> Mark:
    """Makes the mark of an array. `shape` is that of the whole tensor, where the array holds only its first rows."""
    flat = array.reshape(1, -1)
    if array.dtype.kind in "OSU":
        flat = np.array([[hash(item) % 2**31 for item in flat[0].tolist()]], np.int64)
    elif array.dtype.kind == "c":
        flat = np.concatenate([flat.real, flat.imag], axis=1)
    sketch = sketches.fold(flat, _BUCKETS)[0]
    epsilon = EPSILON.get(array.dtype.name, 0.0)
    length = float(np.linalg.norm(sketch))
    is_finite = bool(np.isfinite(length))
    if epsilon and flat.size > 1 and not length < _HUGE:
        unit = float(sketches.units_for(flat)[0])
        if not np.abs(flat).max() < _HUGE * max(unit, 1.0):
            sketch = sketches.fold(sketches.evened(flat, unit), _BUCKETS)[0] * unit
    if not length < _HUGE:
        sketch = np.nan_to_num(sketch, nan=-1e30, posinf=2e30, neginf=-2e30)
        length = float(np.linalg.norm(sketch))
    ulps = _HALF_FLOOR_ULPS if epsilon > EPSILON["float32"] else _FLOOR_ULPS
    floor = length * max(ulps * epsilon, _EXACT)
    return Mark(
        shape or array.shape, array.size, sketch, length, floor, bool(epsilon), array.flat[:_FEW].copy(), is_finite
    )


def ratio_of(own: Iterable[Mark], other: Iterable[Mark], tolerance: float) -> Optional[float]:
    """Returns the one number that turns the other tensors into these, if there is one."""
    mine, theirs = (np.concatenate([np.zeros(1), *(mark.sketch for mark in marks)]) for marks in (own, other))
    if mine.shape != theirs.shape or not theirs.any() or not mine.any():
        return None
    ratio = float(mine @ theirs / (theirs @ theirs))
    return ratio if np.linalg.norm(mine - ratio * theirs) <= tolerance * np.linalg.norm(mine) else None


class MarkIndex:
    """All the values that one step had, each with how far rounding was seen to move it."""

    def __init__(self, marks: Iterable[tuple[Mark, float]]) -> None:
        self._by_size: defaultdict[tuple[int, int], list[tuple[Mark, float]]] = defaultdict(list)
        for mark, noise in marks:
            self._by_size[len(mark.sketch), mark.size].append((mark, noise))
        self._tables: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}

    def has(self, mark: Mark, noise: float) -> bool:
        key = len(mark.sketch), mark.size
        if key not in self._by_size:
            return False
        if key not in self._tables:
            alike = self._by_size[key]
            limits = [max(each.floor, own_noise) for each, own_noise in alike]
            self._tables[key] = np.array([each.sketch for each, _ in alike]), np.array(limits)
        table, allowed = self._tables[key]
        return bool((np.linalg.norm(table - mark.sketch, axis=1) <= np.maximum(allowed, max(mark.floor, noise))).any())
