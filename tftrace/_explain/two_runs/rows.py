"""Tells whether two runs saw the same rows. Rows match when they are close, so a cast or a rounding is no change."""

from dataclasses import dataclass
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.two_runs.training import Step, TrainingRun
from tftrace._log.comparison import Column

_CLOSE = 3e-6
_NEIGHBOURS = 4


@dataclass(eq=False)
class Table:
    """One tensor of a step's batch, its pieces put together."""

    is_input: bool
    shape: tuple[int, ...]
    rows: np.ndarray
    low: float
    high: float
    scale: float
    # See `Column.step`.
    step: float = 0.0

    @property
    def width(self) -> int:
        return int(np.prod(self.shape[1:]))


def tables_of(step: Step) -> list[Table]:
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


def table_of(pieces: list[Column]) -> Table:
    rows = np.nan_to_num(np.concatenate([piece.rows for piece in pieces if piece.rows is not None]).astype(np.float64))
    extents = np.nan_to_num(np.array([piece.extent for piece in pieces]))
    low, high, scale = float(extents[:, 0].min()), float(extents[:, 1].max()), float(extents[:, 2].max())
    return Table(pieces[0].is_input, (len(rows), *pieces[0].shape[1:]), rows, low, high, scale, pieces[0].step)


def inputs_of(tables: list[Table]) -> np.ndarray:
    """The rows of all inputs as one, whatever order the inputs come in."""
    inputs = [table for table in tables if table.is_input and len(table.rows) == len(tables[0].rows)]
    return sum((table.rows for table in inputs[1:]), inputs[0].rows)


def scale_of(tables: list[Table]) -> float:
    return sum(table.scale for table in tables if table.is_input)


def found_in(rows: np.ndarray, others: np.ndarray, scale: float) -> np.ndarray:
    """For each row, whether it is among the others."""
    if not len(others):
        return np.zeros(len(rows), bool)
    others = np.unique(others, axis=0)
    around = np.searchsorted(others[:, 0], rows[:, 0])[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS)
    nearby = others[np.clip(around, 0, len(others) - 1)]
    return (np.abs(nearby - rows[:, None]) <= _CLOSE * scale).all(axis=2).any(axis=1)


def same_rows(own: np.ndarray, other: np.ndarray, scale: float) -> bool:
    """In any order."""
    return own.shape == other.shape and bool((np.abs(np.sort(own, 0) - np.sort(other, 0)) <= _CLOSE * scale).all())


def same_in_order(own: Table, other: Table) -> bool:
    return own.rows.shape == other.rows.shape and bool((np.abs(own.rows - other.rows) <= _CLOSE * other.scale).all())


def all_inputs(run: TrainingRun, last: int) -> np.ndarray:
    """The inputs of every kept batch up to a step."""
    tables = [tables_of(step) for index, step in run.steps.items() if index <= last]
    return np.concatenate([inputs_of(batch) for batch in tables if batch])


def same_inputs(own: list[Table], other: list[Table]) -> bool:
    if input_count(own) != input_count(other):
        # One run's model takes as an input what only the other's loss reads, or has no Keras model at all.
        few, many = sorted((own, other), key=input_count)
        return all(any(same_rows(a.rows, b.rows, a.scale) for b in many) for a in few if a.is_input)
    return same_rows(inputs_of(own), inputs_of(other), scale_of(other))


def input_count(tables: list[Table]) -> int:
    return sum(table.is_input for table in tables)


def label_count(tables: list[Table]) -> int:
    """Weights and masks of rows count too: the loss reads them all alike."""
    return len(tables) - input_count(tables)


def distinct_count(rows: np.ndarray) -> int:
    return len(np.unique(rows, axis=0))


class Rescaling(NamedTuple):
    """How one table follows from another."""

    factor: float
    is_shifted: bool


def linear_relation(own: Table, other: Table) -> Optional[Rescaling]:
    """None unless one table is the other rescaled."""
    mine, theirs = own.rows[:, 0], other.rows[:, 0]
    if mine.shape != theirs.shape or len(mine) < 3 or not theirs.std() or not mine.std():
        return None
    factor = float(np.mean((mine - mine.mean()) * (theirs - theirs.mean())) / theirs.var())
    rest = mine - factor * theirs
    if rest.std() <= 1e-3 * mine.std():
        return Rescaling(factor, bool(abs(rest.mean()) > 1e-3 * own.scale))
    return None
