"""Cuts the leaves of a snippet down while its fault stays."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from tftrace._compat.aliases import TensorKey
from tftrace._reproduce.fewer_ops import Test
from tftrace._reproduce.snippet import Leaf, Snippet

# Axes of one size that are cut together: each is a leaf and an axis of it.
_Group = tuple[tuple[TensorKey, int], ...]


def with_smaller_inputs(snippet: Snippet, still_fails: Test) -> Snippet:
    """Nothing says which axes belong together, so wider and narrower guesses are tried in turn."""
    while True:
        before = snippet
        for group in _groups(snippet):
            snippet = _cut_down(snippet, group, still_fails)
        if snippet is before:
            return snippet


def _groups(snippet: Snippet) -> list[_Group]:
    by_trait: list[defaultdict[Hashable, list[tuple[TensorKey, int]]]] = [defaultdict(list) for _ in range(4)]
    for key, leaf in snippet.leaves.items():
        shape = () if leaf.is_part_of_the_code or leaf.recipe else leaf.array.shape
        for axis, size in enumerate(shape):
            traits = size, (size, axis - len(shape)), (size, axis), (key, axis)
            for groups, trait in zip(by_trait, traits if size > 1 else ()):
                groups[trait].append((key, axis))
    ordered = [sorted(groups.values(), key=lambda group: -_size(snippet, group[0])) for groups in by_trait]
    return list(dict.fromkeys(tuple(group) for groups in ordered for group in groups))


def _size(snippet: Snippet, axis: tuple[TensorKey, int]) -> int:
    return snippet.leaves[axis[0]].array.shape[axis[1]]


def _cut_down(snippet: Snippet, group: _Group, still_fails: Test) -> Snippet:
    while len(sizes := {_size(snippet, axis) for axis in group}) == 1 and (size := sizes.pop()) > 1:
        smaller = next(filter(still_fails, _parts(snippet, group, size)), None)
        if smaller is None:
            break
        snippet = smaller
    return snippet


def _selections(size: int) -> Iterator[tuple[int, ...]]:
    """The first element, and then all but a half, a quarter or an eighth."""
    yield (0,)
    for pieces in (2, 4, 8):
        length = -(-size // pieces)
        for start in reversed(range(0, size, length)):
            yield (*range(start), *range(start + length, size))


def _parts(snippet: Snippet, group: _Group, size: int) -> Iterator[Snippet]:
    for kept in dict.fromkeys(_selections(size)):
        leaves = dict(snippet.leaves)
        for key, axis in group:
            leaves[key] = leaves[key]._replace(array=leaves[key].array.take(kept, axis))
        yield snippet.with_leaves(leaves)
        shapes = {key: _resized(leaf, size, len(kept)) for key, leaf in leaves.items() if _names_size(leaf, size)}
        if shapes:
            yield snippet.with_leaves({**leaves, **shapes})


def _names_size(leaf: Leaf, size: int) -> bool:
    return leaf.may_be_a_shape and size in leaf.array


def _resized(leaf: Leaf, old: int, new: int) -> Leaf:
    return leaf._replace(array=np.where(leaf.array == old, new, leaf.array).astype(leaf.array.dtype))
