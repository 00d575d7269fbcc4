"""The order in which an experiment tries its candidates."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")
# Each try is a run of the whole function, or a new trace of it.
_MOST_TRIED_ALONE = 8


def one_by_one_then_together(candidates: Sequence[T]) -> list[Sequence[T]]:
    """The likeliest come first. A difference may need several of them to be changed at once."""
    alone: list[Sequence[T]] = [[candidate] for candidate in candidates[:_MOST_TRIED_ALONE]]
    return [*alone, candidates] if len(candidates) > 1 else alone
