"""Finds which rows of two models' work are the same rows, whatever the batches were."""

from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.two_runs import rows
from tftrace._explain.two_runs.inference.work import Work
from tftrace._explain.two_runs.rows import Table

_CLOSE = 1e-5
# Rounding to a grid moves a fingerprint by about 0.3 steps.
_STEPS = 1.5
_ROWS_AT_ONCE = 256


class RowMatch(NamedTuple):
    """Indices into the candidate's rows and into the reference's."""

    own: np.ndarray
    other: np.ndarray
    # How many of these pairs have other inputs, and are paired only because they stand in the same place.
    differing: int = 0

    @property
    def is_in_order(self) -> bool:
        return bool((np.diff(self.other) >= 0).all())


def match_rows(own: Work, other: Work) -> Optional[RowMatch]:
    """None where the two have no row in common and cannot be laid side by side either."""
    pairs = paired_inputs(own, other)
    mine, theirs = (sum(pair[side].rows for pair in pairs) for side in (0, 1))
    limit = sum(closeness(*pair) for pair in pairs)
    assert isinstance(mine, np.ndarray) and isinstance(theirs, np.ndarray)
    places = np.arange(min(len(mine), len(theirs)))
    in_place = (np.abs(mine[places] - theirs[places]) <= limit).all(axis=1)
    if in_place.all():
        return RowMatch(places, places)
    found, matched = _look_up(mine, theirs, limit)
    are_as_many = len(mine) == len(theirs) and own.is_whole and other.is_whole
    if len(matched.own) and (found == len(mine) or not are_as_many):
        return matched
    if are_as_many or any(rows.linear_relation(*(first_rows(table, len(places)) for table in pair)) for pair in pairs):
        return RowMatch(places, places, int(np.count_nonzero(~in_place)))
    return None


def paired_inputs(own: Work, other: Work) -> list[tuple[Table, Table]]:
    """A function may take labels too, and an export takes its inputs in an order of its own."""
    is_swapped = len(own.inputs) > len(other.inputs)
    few, many = (other.inputs, list(own.inputs)) if is_swapped else (own.inputs, list(other.inputs))
    pairs = []
    for table in few:
        partner = max(many, key=lambda each: (_shared_count(table, each), each.width == table.width))
        many.remove(partner)
        pairs.append((partner, table) if is_swapped else (table, partner))
    return pairs


def closeness(own: Table, other: Table) -> float:
    """How far the fingerprints of one row may be apart."""
    return _CLOSE * max(own.scale, other.scale) + _STEPS * (own.step + other.step)


def first_rows(table: Table, count: int) -> Table:
    return Table(table.is_input, table.shape, table.rows[:count], table.low, table.high, table.scale, table.step)


def _shared_count(own: Table, other: Table) -> int:
    return _look_up(own.rows[:_ROWS_AT_ONCE], other.rows, closeness(own, other))[0] if own.width == other.width else 0


def _look_up(mine: np.ndarray, theirs: np.ndarray, limit: float) -> tuple[int, RowMatch]:
    """How many rows were found, and those that were found once only. A fingerprint reads only some of a long row."""
    counts, firsts = [], []
    for start in range(0, len(mine), _ROWS_AT_ONCE):
        block = mine[start : start + _ROWS_AT_ONCE]
        close = (np.abs(block[:, :1] - theirs[:, 0]) <= limit) & (np.abs(block[:, 1:] - theirs[:, 1]) <= limit)
        counts.append(close.sum(axis=1))
        firsts.append(close.argmax(axis=1))
    count, first = np.concatenate(counts), np.concatenate(firsts)
    sure = np.flatnonzero(count == 1 if (count == 1).any() else count > 0)
    return int(np.count_nonzero(count)), RowMatch(sure, first[sure])
