"""Tells whether two runs saw the same rows, and describes how they differ.

Rows match when they are close, so a cast or a rounding is no change.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.finding import NumbersRow
from tftrace._explain.two_runs.logs.steps import LoggedStep, TrainingRun
from tftrace._explain.wording import few_names, plural, times
from tftrace._log import sketches
from tftrace._log.comparison import Column
from tftrace._log.same_step import LoggedColumn

_CLOSE = 3e-6
_NEIGHBOURS = 4
# Fewer rows could match another tensor by chance.
_FEWEST_LOOKED_UP = 4
_DETAILS = ("values", "units", "top", "channels")
# Rounding to a grid moves a fingerprint by about 0.3 steps.
STEPS = 1.5
# Whole numbers are compared as if they were no larger than this, so that a change by one always shows.
_LARGEST_EXACT_SCALE = 30.0
_SAME_VALUE = 1e-4
_MOST_DESCRIBED = 3


@dataclass(eq=False)
class RowTable:
    """Holds one tensor of a batch, or of several batches put together. `rows` has a fingerprint of each row."""

    is_input: bool
    shape: tuple[int, ...]
    rows: np.ndarray
    low: float
    high: float
    scale: float
    # See `Column.step`.
    step: float = 0.0
    name: str = ""
    is_exact: bool = False
    # As in `Column`, with a row for each of `rows`.
    values: Optional[np.ndarray] = None
    units: Optional[np.ndarray] = None
    top: Optional[np.ndarray] = None
    channels: Optional[np.ndarray] = None

    @property
    def is_whole(self) -> bool:
        """Tells whether `values` are the rows themselves, and not summaries of them."""
        return self.values is not None and self.top is None

    @property
    def columns(self) -> Optional[np.ndarray]:
        """Returns the rows themselves where they were kept, and otherwise the mean of each of their channels."""
        return self.values if self.is_whole else self.channels

    def take(self, indices: np.ndarray) -> "RowTable":
        arrays = {name: getattr(self, name) for name in ("rows", *_DETAILS)}
        return dataclasses.replace(self, **{name: each[indices] for name, each in arrays.items() if each is not None})

    @property
    def width(self) -> int:
        return int(np.prod(self.shape[1:]))


class Rescaling(NamedTuple):
    """Says how one table follows from another."""

    factor: float
    is_shifted: bool


def tables_of(step: LoggedStep) -> list[RowTable]:
    """Returns a table for each tensor of a step's batch, or nothing where the batch was not kept."""
    batches = step.batches
    if not batches or not all(is_whole(column) for batch in batches for column in batch.columns):
        return []
    if step.is_split:
        tables = joined_tables(batch.columns for batch in batches)
    else:
        tables = [_table_of([column]) for batch in batches for column in batch.columns]
    # Losses make tensors of zeros and ones for their own use. Labels can be constant too, in a batch of one class.
    varied = [table for table in tables if table.is_input or table.low != table.high]
    return tables if all(table.is_input for table in varied) else varied


def _table_of(pieces: Sequence[Column]) -> RowTable:
    """Joins the pieces of one tensor into a table."""
    rows = np.nan_to_num(np.concatenate([piece.rows for piece in pieces if piece.rows is not None]).astype(np.float64))
    extents = np.nan_to_num(np.array([piece.extent for piece in pieces]))
    low, high, scale = float(extents[:, 0].min()), float(extents[:, 1].max()), float(extents[:, 2].max())
    first = pieces[0]
    shape = (len(rows), *first.shape[1:])
    table = RowTable(first.is_input, shape, rows, low, high, scale, first.step, first.name, first.is_exact)
    if first.is_exact:
        table.scale = min(scale, _LARGEST_EXACT_SCALE)
    for name in _DETAILS:
        arrays = [getattr(piece, name) for piece in pieces]
        if all(_fits(array, arrays[0], piece, name) for array, piece in zip(arrays, pieces)):
            setattr(table, name, np.concatenate(arrays))
    if any(piece.top is not None for piece in pieces) and table.top is None:
        table.values = None
    return table


def _fits(array: Optional[np.ndarray], first: Optional[np.ndarray], piece: Column, name: str) -> bool:
    """Tells whether an array can be joined with the first. Batches may have other lengths, or a file be damaged."""
    if array is None or first is None or piece.rows is None or array.dtype.kind not in "fi":
        return False
    rank = 1 if name in ("units", "top") else 2
    return array.ndim == rank and array.shape == (len(piece.rows), *first.shape[1:]) and bool(array.size)


def is_whole(column: Column) -> bool:
    """Tells whether a column is usable: neither left out as private nor damaged."""
    rows, extent = column.rows, column.extent
    if rows is None or extent is None or rows.dtype.kind != "f" or extent.dtype.kind != "f":
        return False
    return extent.shape == (3,) and rows.shape[1:] == (2,) and len(rows) > 0


def joined_tables(batches: Iterable[Sequence[Column]]) -> list[RowTable]:
    """Returns one table for each tensor of several batches that have the same tensors."""
    return [_table_of(pieces) for pieces in zip(*batches)]


def errors(own: RowTable, other: RowTable) -> np.ndarray:
    """Returns, for each row of two aligned tables, how far its worst element is off against its own size."""
    return element_errors(own, other).max(axis=1)


def element_errors(own: RowTable, other: RowTable) -> np.ndarray:
    """Returns the error of each element of two aligned tables, or of each sum that a long row is kept as."""
    roughly = rough_errors(own, other)[:, None]
    mine, theirs = own.values, other.values
    if mine is None or theirs is None or mine.shape != theirs.shape or own.is_whole != other.is_whole:
        return roughly
    if own.is_exact and other.is_exact:
        return (mine != theirs).astype(float)
    if own.is_whole:
        # An element near zero has the rounding of the larger numbers that it was made from.
        typical = 3 * max(sketches.typical_size(mine), sketches.typical_size(theirs))
        sizes = np.maximum(np.maximum(np.abs(mine), np.abs(theirs)), typical or 1.0)
        apart = np.nan_to_num(np.abs(mine.astype(np.float64) - theirs) / sizes, nan=1.0)
        return np.where((mine == theirs) | (np.isnan(mine) & np.isnan(theirs)), 0, apart)
    if own.units is None or other.units is None:
        return roughly
    # A unit lies between one and four typical sizes. Rows whose units are further apart differ.
    apart = np.maximum(own.units / other.units, other.units / own.units)[:, None]
    in_other_units = np.where(apart <= 4, roughly, 1.0)
    return np.where(apart == 1, np.abs(mine - theirs) / 3, in_other_units)


def rough_errors(own: RowTable, other: RowTable) -> np.ndarray:
    """Returns how far each row's fingerprints are apart, beyond quantization, against the tensor's size."""
    apart = np.abs(own.rows - other.rows).max(axis=1)
    return np.maximum(apart - STEPS * (own.step + other.step), 0) / (max(own.scale, other.scale) or 1.0)


def top_classes(table: RowTable) -> Optional[np.ndarray]:
    """Returns the place of each row's largest score, or None unless each row is a vector of scores."""
    if len(table.shape) != 2 or table.width < 2 or table.is_exact:
        return None
    return table.values.argmax(axis=1) if table.values is not None and table.is_whole else table.top


def inputs_of(tables: list[RowTable]) -> np.ndarray:
    """Adds up the fingerprints of all inputs, so that the order of the inputs does not matter."""
    inputs = [table for table in tables if table.is_input and len(table.rows) == len(tables[0].rows)]
    return sum((table.rows for table in inputs[1:]), inputs[0].rows)


def scale_of(tables: list[RowTable]) -> float:
    """Returns the size against which the fingerprints of `inputs_of` are compared."""
    return sum(table.scale for table in tables if table.is_input)


def found_in(rows: np.ndarray, others: np.ndarray, scale: float) -> np.ndarray:
    """Tells for each row whether it is among the others."""
    return places_in(rows, others, scale) >= 0


def places_in(rows: np.ndarray, others: np.ndarray, scale: float) -> np.ndarray:
    """Returns for each row its place among the others, or -1."""
    if not len(others):
        return np.full(len(rows), -1)
    distinct, places = np.unique(others, axis=0, return_index=True)
    around = np.searchsorted(distinct[:, 0], rows[:, 0])[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS)
    around = np.clip(around, 0, len(distinct) - 1)
    apart = np.abs(distinct[around] - rows[:, None]).max(axis=2)
    nearest = around[np.arange(len(rows)), apart.argmin(axis=1)]
    return np.where((apart <= _CLOSE * scale).any(axis=1), places[nearest], -1)


def tables_of_all(run: TrainingRun, like: list[RowTable]) -> list[RowTable]:
    """Joins the fingerprints of every kept batch that has the same tensors as this one."""
    batches = [tables_of(step) for step in run.steps.values()]
    alike = [batch for batch in batches if _widths(batch) == _widths(like)]
    joined = []
    for first, column in zip(like, zip(*alike)):
        low, high = min(table.low for table in column), max(table.high for table in column)
        rows = np.vstack([table.rows for table in column])
        joined.append(RowTable(first.is_input, first.shape, rows, low, high, first.scale, is_exact=first.is_exact))
    return joined


def logged_columns(logs: Sequence[list[RowTable]], steps: Sequence[LoggedStep]) -> tuple[LoggedColumn, ...]:
    """Looks the rows of two steps up in both runs. `logs` has each run's `tables_of_all`."""
    batches = list(map(tables_of, steps))
    if not all(batches) or not all(logs):
        return ()
    found = []
    for side, tables in enumerate(logs):
        places = [places_in(inputs_of(batch), inputs_of(tables), scale_of(tables)) for batch in batches]
        if min(np.count_nonzero(each >= 0) for each in places) < _FEWEST_LOOKED_UP:
            continue
        for table in tables:
            rows = tuple(np.where(each[:, None] >= 0, table.rows[each], np.nan) for each in places)
            found.append(LoggedColumn(side, table.is_input, rows, _CLOSE * table.scale))
    return tuple(found)


def _widths(tables: list[RowTable]) -> list[int]:
    return [table.width for table in tables]


def same_rows(own: np.ndarray, other: np.ndarray, scale: float) -> bool:
    """Tells whether two arrays of fingerprints hold the same rows, in any order."""
    return own.shape == other.shape and bool((np.abs(np.sort(own, 0) - np.sort(other, 0)) <= _CLOSE * scale).all())


def same_in_order(own: RowTable, other: RowTable) -> bool:
    return own.rows.shape == other.rows.shape and bool((np.abs(own.rows - other.rows) <= _CLOSE * other.scale).all())


def all_inputs(run: TrainingRun, last: int) -> np.ndarray:
    """Returns the fingerprints of the inputs of every kept batch up to a step."""
    tables = [tables_of(step) for index, step in run.steps.items() if index <= last]
    return np.concatenate([inputs_of(batch) for batch in tables if batch])


def same_inputs(own: list[RowTable], other: list[RowTable]) -> bool:
    """Tells whether two batches have the same input rows, in any order."""
    if len(only_inputs(own)) != len(only_inputs(other)):
        # One run's model takes as an input what only the other's loss reads, or has no Keras model at all.
        few, many = sorted((own, other), key=lambda tables: len(only_inputs(tables)))
        return all(_has_equal(table, many) for table in only_inputs(few))
    return same_rows(inputs_of(own), inputs_of(other), scale_of(other))


def _has_equal(table: RowTable, others: list[RowTable]) -> bool:
    return any(same_rows(table.rows, other.rows, table.scale) for other in others)


def distinct_count(rows: np.ndarray) -> int:
    return len(np.unique(rows, axis=0))


def linear_relation(own: RowTable, other: RowTable) -> Optional[Rescaling]:
    """Returns how one table is the other rescaled, or None if it is not."""
    mine, theirs = own.rows[:, 0], other.rows[:, 0]
    if mine.shape != theirs.shape or len(mine) < 3 or not theirs.std() or not mine.std():
        return None
    factor = float(np.mean((mine - mine.mean()) * (theirs - theirs.mean())) / theirs.var())
    rest = mine - factor * theirs
    if rest.std() <= 1e-3 * mine.std():
        return Rescaling(factor, bool(abs(rest.mean()) > 1e-3 * own.scale))
    return None


def describe_change(names: tuple[str, str], noun: str, own: RowTable, other: RowTable) -> str:
    """Says in a sentence or two how one run's inputs or labels differ. The tables must be aligned row by row."""
    mine, theirs = f"The {names[0]}'s {noun}", f"the {names[1]}'s"
    if own.width != other.width:
        return f"{mine} have shape {own.shape}, and {theirs} {other.shape}."
    rescaling = linear_relation(own, other)
    if rescaling is None:
        ranges = (
            f"{mine} range from {own.low:.4g} to {own.high:.4g}, and {theirs} from {other.low:.4g} to {other.high:.4g}."
        )
        return _by_column(theirs, own, other) or ranges
    if abs(rescaling.factor - 1) >= 1e-3:
        shift = ", and shifted" if rescaling.is_shifted else ""
        return f"{mine} are on another scale: {times(rescaling.factor)} {theirs}{shift}."
    return _by_column(theirs, own, other) or f"{mine} are {theirs} shifted by {own.low - other.low:.4g}."


def _by_column(theirs: str, own: RowTable, other: RowTable) -> str:
    """Says which columns differ and how. It is empty where they were not kept, or nothing can be said of any."""
    word = "column" if own.is_whole else "channel"
    mine, others = own.columns, other.columns
    if mine is None or others is None or mine.shape != others.shape:
        return ""
    mine, others = mine.T.astype(np.float64), others.T.astype(np.float64)
    by_change: dict[str, list[str]] = {}
    for index, (column, partner) in enumerate(zip(mine, others)):
        if not _equal(column, partner).all():
            by_change.setdefault(_change_in_column(word, theirs, column, partner, others) or "", []).append(str(index))
    differing = [index for indices in by_change.values() for index in indices]
    if not differing or (len(differing) == len(mine) and list(by_change) == [""]):
        return ""
    clauses = []
    for change, indices in list(by_change.items())[:_MOST_DESCRIBED]:
        which = f"{plural(word, len(indices))} {few_names(indices)}"
        clauses.append(f"in {which}, {change or 'the values differ'}")
    rest = f" The other {word}s are equal." if len(differing) < len(mine) else ""
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}.{rest}"


def _equal(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    near_zero = _SAME_VALUE * np.nanmedian(np.abs(other)) / 100
    return np.isclose(own, other, rtol=_SAME_VALUE, atol=near_zero, equal_nan=True)


def _change_in_column(
    word: str, theirs: str, column: np.ndarray, partner: np.ndarray, others: np.ndarray
) -> Optional[str]:
    source = next((index for index, each in enumerate(others) if _equal(column, each).all()), None)
    if source is not None:
        return f"the values are those of {theirs} {word} {source}, as if swapped"
    changed = ~_equal(column, partner)
    for values, whose in ((column, "the rows"), (partner, f"{theirs} rows")):
        if len(np.unique(values[changed])) == 1 and (changed.sum() > 1 or not changed.all()):
            return f"{changed.sum()} of {whose} hold {values[changed][0]:.6g} in place of their value"
    if _equal(np.sort(column), np.sort(partner)).all():
        return "the same values stand in other rows"
    if len(column) < 3 or not np.isfinite([column, partner]).all() or not partner.std():
        return None
    factor = float(np.cov(column, partner, bias=True)[0, 1] / partner.var())
    shift = float((column - factor * partner).mean())
    if np.abs(column - factor * partner - shift).max() > 1e-3 * column.std():
        return None
    parts = [f"{times(factor)} {theirs}" if abs(factor - 1) > 1e-3 else theirs]
    if abs(shift) > 1e-3 * column.std():
        parts.append(f"shifted by {shift:.4g}")
    return f"the values are {' '.join(parts)}"


def extents_row(names: tuple[str, str], noun: str, own: RowTable, other: RowTable) -> NumbersRow:
    """Returns the shape and range of both tables, for the numbers of a finding."""
    texts = [f"{table.shape}, {table.low:.4g} to {table.high:.4g}" for table in (own, other)]
    return noun, f"{names[0]} {texts[0]}", f"{names[1]} {texts[1]}"


def only_inputs(tables: list[RowTable]) -> list[RowTable]:
    return [table for table in tables if table.is_input]


def only_labels(tables: list[RowTable]) -> list[RowTable]:
    """Returns the tensors that only the loss reads: labels, and weights and masks of rows."""
    return [table for table in tables if not table.is_input]


def label_count(tables: list[RowTable]) -> int:
    return len(only_labels(tables))
