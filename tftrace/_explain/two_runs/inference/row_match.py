"""Finds which rows of two models' work are the same rows, whatever the batches were."""

from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.two_runs import rows
from tftrace._explain.two_runs.inference.work import Work
from tftrace._explain.two_runs.rows import Table

_CLOSE = 1e-5
_SAME_ELEMENT = 1e-4
_ROWS_AT_ONCE = 256
Tables = list[tuple[Table, Table]]


class RowMatch(NamedTuple):
    """Indices into the candidate's rows and into the reference's."""

    own: np.ndarray
    other: np.ndarray
    inputs: Tables
    # How many of these pairs have other inputs, and are paired only because they stand in the same place.
    differing: int = 0
    # The same tensors go to other inputs.
    is_swapped: bool = False

    @property
    def is_in_order(self) -> bool:
        return bool((np.diff(self.other) >= 0).all())

    def aligned(self, own: Table, other: Table) -> tuple[Table, Table]:
        return own.take(self.own), other.take(self.other)


def paired_tables(own: list[Table], other: list[Table]) -> Tables:
    """By name where one run has all the names of the other, and otherwise by position among those of one width."""
    names = [{table.name: table for table in tables} for tables in (own, other)]
    are_named = all("" not in named and len(named) == len(tables) for named, tables in zip(names, (own, other)))
    if are_named and (names[0].keys() <= names[1].keys() or names[1].keys() <= names[0].keys()):
        return [(table, names[1][name]) for name, table in names[0].items() if name in names[1]]
    pairs, free = [], list(other)
    for table in own:
        partner = next((each for each in free if each.width == table.width), None)
        if partner is not None:
            free.remove(partner)
            pairs.append((table, partner))
    return pairs


def match_rows(own: Work, other: Work) -> Optional[RowMatch]:
    """None where the two have no row in common and cannot be laid side by side either."""
    are_as_many = own.row_count == other.row_count and own.is_whole and other.is_whole
    inputs = paired_tables(own.inputs, other.inputs) or [(own.inputs[0], other.inputs[0])]
    match = _match(inputs, are_as_many)
    if (match is None or match.differing) and max(len(own.inputs), len(other.inputs)) > 1:
        # A function may take labels too, and tensors may have been passed in another order.
        by_value = _paired_by_value(own.inputs, other.inputs)
        second = _match(by_value, are_as_many) if len(by_value) == len(inputs) else None
        if second is not None and not second.differing:
            return second._replace(is_swapped=len(own.inputs) == len(other.inputs))
    return match


def _paired_by_value(own: list[Table], other: list[Table]) -> Tables:
    pairs, free = [], list(other)
    for table in own:
        first = table.take(np.arange(min(len(table.rows), _ROWS_AT_ONCE)))
        counts = [len(_look_up([(first, each)])[0]) if each.width == table.width else 0 for each in free]
        if any(counts):
            pairs.append((table, free.pop(int(np.argmax(counts)))))
    return pairs


def _match(inputs: Tables, are_as_many: bool) -> Optional[RowMatch]:
    counts = [len(table.rows) for table in inputs[0]]
    places = np.arange(min(counts))
    in_place = _are_same(inputs, places, places)
    if in_place.all():
        return RowMatch(places, places, inputs)
    mine, theirs = _look_up(inputs)
    is_shifted = len(mine) > np.count_nonzero(in_place)
    if is_shifted and (not are_as_many or 2 * len(mine) >= counts[0]):
        return RowMatch(mine, theirs, inputs)
    is_rescaled = any(rows.linear_relation(own.take(places), other.take(places)) for own, other in inputs)
    if are_as_many or is_rescaled or 2 * np.count_nonzero(in_place) >= len(places):
        return RowMatch(places, places, inputs, int(np.count_nonzero(~in_place)))
    return RowMatch(mine, theirs, inputs) if len(mine) else None


def _closeness(own: Table, other: Table) -> float:
    """How far the fingerprints of one row may be apart."""
    return _CLOSE * max(own.scale, other.scale) + rows.STEPS * (own.step + other.step) or 1e-30


def are_same(own: Table, other: Table) -> np.ndarray:
    """For each row of two tables that are laid side by side."""
    is_close = (np.abs(own.rows - other.rows) <= _closeness(own, other)).all(axis=1)
    return is_close & (rows.errors(own, other) <= _SAME_ELEMENT) if not (own.step or other.step) else is_close


def _are_same(inputs: Tables, mine: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return np.all([are_same(own.take(mine), other.take(theirs)) for own, other in inputs], axis=0)


def _look_up(inputs: Tables) -> tuple[np.ndarray, np.ndarray]:
    """The candidate's rows that the reference has too, and where it has each."""
    keys = [np.hstack([both[side].rows / _closeness(*both) for both in inputs]) for side in (0, 1)]
    nearest = []
    for start in range(0, len(keys[0]), _ROWS_AT_ONCE):
        block = keys[0][start : start + _ROWS_AT_ONCE]
        apart = sum(np.abs(block[:, [column]] - keys[1][:, column]) for column in range(block.shape[1]))
        nearest.append(np.argmin(apart, axis=1))
    mine, theirs = np.arange(len(keys[0])), np.concatenate(nearest)
    found = _are_same(inputs, mine, theirs)
    return mine[found], theirs[found]
