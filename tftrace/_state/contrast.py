"""Describes two values so that a reader can see how they differ, though each description is cut short."""

from typing import Optional

import numpy as np

from tftrace._state import frameworks
from tftrace._state.saved import Saved, describe
from tftrace._state.slots import attributes_of, is_a

_MOST_FIELDS = 4


def described_apart(old: Saved, new: Saved) -> tuple[str, str]:
    if fields := _fields_apart(old.value, new.value):
        return fields
    texts = old.describe(new), new.describe(old)
    if texts[0] != texts[1]:
        return texts
    for one, other in zip(old.leaves(), new.leaves()):
        parts = _elements_apart(_array_of(old, one), _array_of(new, other)) or _texts_apart(one, other)
        if parts:
            return f"{texts[0]} with {parts[0]}", f"{texts[1]} with {parts[1]}"
    return texts[0], f"another {texts[1]}"


def _fields_apart(one: object, other: object) -> Optional[tuple[str, str]]:
    """For two plain objects of one class, such as settings: only the numbers in which they differ."""
    first, second = attributes_of(one) or {}, attributes_of(other) or {}
    public = [name for name in first if name in second and not name.startswith("_")]
    numbers = [name for name in public if all(is_a(each[name], (int, float)) for each in (first, second))]
    names = [name for name in numbers if first[name] != second[name]][:_MOST_FIELDS]
    if type(one) is not type(other) or not names or callable(one):
        return None
    texts = (", ".join(f"{name}={describe(each[name])}" for name in names) for each in (first, second))
    return f"{type(one).__name__}({next(texts)})", f"{type(one).__name__}({next(texts)})"


def _array_of(saved: Saved, leaf: object) -> Optional[np.ndarray]:
    if is_a(leaf, np.ndarray):
        return next((part.copy for part in saved.contents if part.container is leaf), None)
    return np.asarray(leaf) if type(leaf).__name__ == frameworks.EAGER_TENSOR else None


def _elements_apart(one: Optional[np.ndarray], other: Optional[np.ndarray]) -> Optional[tuple[str, str]]:
    if one is None or other is None or object in (one.dtype, other.dtype):
        return None
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return f"shape {one.shape} of {one.dtype}", f"shape {other.shape} of {other.dtype}"
    differs = (one != other) & ((one == one) | (other == other))
    if not differs.any():
        return None
    index = tuple(map(int, np.unravel_index(np.argmax(differs), one.shape)))
    return f"{one[index]!s} at {list(index)}", f"{other[index]!s} at {list(index)}"


def _texts_apart(one: object, other: object) -> Optional[tuple[str, str]]:
    texts = describe(one), describe(other)
    return texts if one is not other and texts[0] != texts[1] else None
