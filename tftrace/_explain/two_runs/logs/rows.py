"""Tells whether two runs saw the same rows. Rows match when they are close, so a cast or a rounding is no change."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.finding import NumbersRow
from tftrace._explain.two_runs.logs.steps import TrainingRun, TrainingStep
from tftrace._explain.wording import few_names, times
from tftrace._log import sketches
from tftrace._log.comparison import Column

_CLOSE = 3e-6
_NEIGHBOURS = 4
_DETAILS = ("values", "units", "top", "channels")
# Rounding to a grid moves a fingerprint by about 0.3 steps.
STEPS = 1.5
# Whole numbers are compared as if they were no larger than this, so that a change by one always shows.
_LARGEST_EXACT_SCALE = 30.0
_SAME_VALUE = 1e-4
_MOST_TOLD = 3


@dataclass(eq=False)
class RowTable:
    """One tensor of a step's batch, its pieces put together."""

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
        """`values` are the rows themselves."""
        return self.values is not None and self.top is None

    def take(self, indices: np.ndarray) -> "RowTable":
        arrays = {name: getattr(self, name) for name in ("rows", *_DETAILS)}
        return dataclasses.replace(self, **{name: each[indices] for name, each in arrays.items() if each is not None})

    @property
    def width(self) -> int:
        return int(np.prod(self.shape[1:]))


def tables_of(step: TrainingStep) -> list[RowTable]:
    """Empty where the batch was not kept."""
    batches = step.batches
    if not batches or not all(is_whole(column) for batch in batches for column in batch.columns):
        return []
    if step.is_split:
        tables = [table_of(list(pieces)) for pieces in zip(*(batch.columns for batch in batches))]
    else:
        tables = [table_of([column]) for batch in batches for column in batch.columns]
    # Losses make tensors of zeros and ones for their own use. Labels can be constant too, in a batch of one class.
    varied = [table for table in tables if table.is_input or table.low != table.high]
    return tables if all(table.is_input for table in varied) else varied


def is_whole(column: Column) -> bool:
    """Neither left out as private nor damaged."""
    rows, extent = column.rows, column.extent
    if rows is None or extent is None or rows.dtype.kind != "f" or extent.dtype.kind != "f":
        return False
    return extent.shape == (3,) and rows.shape[1:] == (2,) and len(rows) > 0


def table_of(pieces: list[Column]) -> RowTable:
    rows = np.nan_to_num(np.concatenate([piece.rows for piece in pieces if piece.rows is not None]).astype(np.float64))
    extents_row = np.nan_to_num(np.array([piece.extent for piece in pieces]))
    low, high, scale = float(extents_row[:, 0].min()), float(extents_row[:, 1].max()), float(extents_row[:, 2].max())
    first = pieces[0]
    table = RowTable(
        first.is_input, (len(rows), *first.shape[1:]), rows, low, high, scale, first.step, first.name, first.is_exact
    )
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
    """Batches may be padded to other lengths, and a file may be damaged."""
    if array is None or first is None or piece.rows is None or array.dtype.kind not in "fi":
        return False
    rank = 1 if name in ("units", "top") else 2
    return array.ndim == rank and array.shape == (len(piece.rows), *first.shape[1:]) and bool(array.size)


def errors(own: RowTable, other: RowTable) -> np.ndarray:
    """For each row of two tables laid side by side: how far its furthest element is off, against its own size."""
    return element_errors(own, other).max(axis=1)


def element_errors(own: RowTable, other: RowTable) -> np.ndarray:
    """A column for each element, or for each sum of elements that a long row is kept as."""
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
    return np.where(apart == 1, np.abs(mine - theirs) / 3, np.where(apart <= 4, roughly, 1.0))


def rough_errors(own: RowTable, other: RowTable) -> np.ndarray:
    """How far each row's fingerprints are apart beyond the steps of a grid, against the size of the whole tensor."""
    apart = np.abs(own.rows - other.rows).max(axis=1)
    return np.maximum(apart - STEPS * (own.step + other.step), 0) / (max(own.scale, other.scale) or 1.0)


def top_classes(table: RowTable) -> Optional[np.ndarray]:
    """None unless each row is a vector of scores."""
    if len(table.shape) != 2 or table.width < 2 or table.is_exact:
        return None
    return table.values.argmax(axis=1) if table.values is not None and table.is_whole else table.top


def inputs_of(tables: list[RowTable]) -> np.ndarray:
    """The rows of all inputs as one, whatever order the inputs come in."""
    inputs = [table for table in tables if table.is_input and len(table.rows) == len(tables[0].rows)]
    return sum((table.rows for table in inputs[1:]), inputs[0].rows)


def scale_of(tables: list[RowTable]) -> float:
    return sum(table.scale for table in tables if table.is_input)


def found_in(rows: np.ndarray, others: np.ndarray, scale: float) -> np.ndarray:
    """For each row, whether it is among the others."""
    return places_in(rows, others, scale) >= 0


def places_in(rows: np.ndarray, others: np.ndarray, scale: float) -> np.ndarray:
    """For each row, its place among the others, or -1."""
    if not len(others):
        return np.full(len(rows), -1)
    distinct, places = np.unique(others, axis=0, return_index=True)
    around = np.searchsorted(distinct[:, 0], rows[:, 0])[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS)
    around = np.clip(around, 0, len(distinct) - 1)
    apart = np.abs(distinct[around] - rows[:, None]).max(axis=2)
    nearest = around[np.arange(len(rows)), apart.argmin(axis=1)]
    return np.where((apart <= _CLOSE * scale).any(axis=1), places[nearest], -1)


def tables_of_all(run: TrainingRun, like: list[RowTable]) -> list[RowTable]:
    """The fingerprints of every kept batch that has the same tensors as this one, put together."""
    batches = [tables_of(step) for step in run.steps.values()]
    alike = [each for each in batches if [table.width for table in each] == [table.width for table in like]]
    joined = []
    for first, column in zip(like, zip(*alike)):
        low, high = min(table.low for table in column), max(table.high for table in column)
        joined.append(
            RowTable(first.is_input, first.shape, np.vstack([t.rows for t in column]), low, high, first.scale)
        )
    return joined


def same_rows(own: np.ndarray, other: np.ndarray, scale: float) -> bool:
    """In any order."""
    return own.shape == other.shape and bool((np.abs(np.sort(own, 0) - np.sort(other, 0)) <= _CLOSE * scale).all())


def same_in_order(own: RowTable, other: RowTable) -> bool:
    return own.rows.shape == other.rows.shape and bool((np.abs(own.rows - other.rows) <= _CLOSE * other.scale).all())


def all_inputs(run: TrainingRun, last: int) -> np.ndarray:
    """The inputs of every kept batch up to a step."""
    tables = [tables_of(step) for index, step in run.steps.items() if index <= last]
    return np.concatenate([inputs_of(batch) for batch in tables if batch])


def same_inputs(own: list[RowTable], other: list[RowTable]) -> bool:
    if input_count(own) != input_count(other):
        # One run's model takes as an input what only the other's loss reads, or has no Keras model at all.
        few, many = sorted((own, other), key=input_count)
        return all(any(same_rows(a.rows, b.rows, a.scale) for b in many) for a in few if a.is_input)
    return same_rows(inputs_of(own), inputs_of(other), scale_of(other))


def input_count(tables: list[RowTable]) -> int:
    return sum(table.is_input for table in tables)


def label_count(tables: list[RowTable]) -> int:
    """Weights and masks of rows count too: the loss reads them all alike."""
    return len(tables) - input_count(tables)


def distinct_count(rows: np.ndarray) -> int:
    return len(np.unique(rows, axis=0))


class Rescaling(NamedTuple):
    """How one table follows from another."""

    factor: float
    is_shifted: bool


def linear_relation(own: RowTable, other: RowTable) -> Optional[Rescaling]:
    """None unless one table is the other rescaled."""
    mine, theirs = own.rows[:, 0], other.rows[:, 0]
    if mine.shape != theirs.shape or len(mine) < 3 or not theirs.std() or not mine.std():
        return None
    factor = float(np.mean((mine - mine.mean()) * (theirs - theirs.mean())) / theirs.var())
    rest = mine - factor * theirs
    if rest.std() <= 1e-3 * mine.std():
        return Rescaling(factor, bool(abs(rest.mean()) > 1e-3 * own.scale))
    return None


def describe_change(names: tuple[str, str], noun: str, own: RowTable, other: RowTable) -> str:
    """A sentence or two. The tables hold the same rows in the same order."""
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


def extents_row(names: tuple[str, str], noun: str, own: RowTable, other: RowTable) -> NumbersRow:
    texts = [f"{table.shape}, {table.low:.4g} to {table.high:.4g}" for table in (own, other)]
    return noun, f"{names[0]} {texts[0]}", f"{names[1]} {texts[1]}"


def _by_column(theirs: str, own: RowTable, other: RowTable) -> str:
    """Empty where the columns were not kept, or nothing can be said of any."""
    word = "column" if own.is_whole else "channel"
    mine, others = (table.values if table.is_whole else table.channels for table in (own, other))
    if mine is None or others is None or mine.shape != others.shape:
        return ""
    mine, others = mine.T.astype(np.float64), others.T.astype(np.float64)
    by_way: dict[str, list[str]] = {}
    for index, (column, partner) in enumerate(zip(mine, others)):
        if not _equal(column, partner).all():
            by_way.setdefault(_way(word, theirs, column, partner, others) or "", []).append(str(index))
    differing = [index for indices in by_way.values() for index in indices]
    if not differing or (len(differing) == len(mine) and list(by_way) == [""]):
        return ""
    told = []
    for way, indices in list(by_way.items())[:_MOST_TOLD]:
        which = f"{word}{'s' * (len(indices) > 1)} {few_names(indices)}"
        told.append(f"in {which}, {way or 'the values differ'}")
    rest = f" The other {word}s are equal." if len(differing) < len(mine) else ""
    sentence = "; ".join(told)
    return f"{sentence[0].upper()}{sentence[1:]}.{rest}"


def _way(word: str, theirs: str, column: np.ndarray, partner: np.ndarray, others: np.ndarray) -> Optional[str]:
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
    ways = [f"{times(factor)} {theirs}" if abs(factor - 1) > 1e-3 else theirs]
    if abs(shift) > 1e-3 * column.std():
        ways.append(f"shifted by {shift:.4g}")
    return f"the values are {' '.join(ways)}"


def _equal(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.isclose(
        own, other, rtol=_SAME_VALUE, atol=_SAME_VALUE * np.nanmedian(np.abs(other)) / 100, equal_nan=True
    )
