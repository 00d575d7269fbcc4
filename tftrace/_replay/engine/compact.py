"""Keeps the arrays that a run gave within its room, in forms that can still be compared."""

from typing import NamedTuple, Optional, Union

import numpy as np

from tftrace._graphs.gradients import densify
from tftrace._log.events import Shape
from tftrace._replay.engine.arrays import EPSILON
from tftrace._replay.engine.room import Room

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
        """Not for extremes."""
        if not isinstance(self.form, Rows):
            return self.array
        whole = self.form.base.copy()
        whole[self.form.indices] = self.array
        return whole


class Keeper:
    """Lives for one run, and counts the bytes that its results hold. Without a room it leaves no value out."""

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
        """A gradient that has only some rows."""
        rows = shape[0] if shape else None
        if rows is None or rows * values[:1].nbytes < _SPARSE_FROM_BYTES:
            return self.dense(densify(values, indices, shape))
        distinct, places = np.unique(indices, return_inverse=True)
        zeros = np.broadcast_to(np.zeros((), values.dtype), (rows, *values.shape[1:]))
        return self._rows(densify(values, places, (len(distinct),)), Rows(zeros, distinct))

    def changed(self, before: np.ndarray, after: np.ndarray) -> Compact:
        """A variable after a run, which may have written only some of its rows."""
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
    """The two in one form, so that their arrays can be compared value by value."""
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
    """A variable that a run did not write, ready to be held against one that another run did."""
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
