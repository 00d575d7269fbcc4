"""Says how one run's inputs or labels differ from the other's: in which columns, and in what way."""

from typing import Optional

import numpy as np

from tftrace._explain.two_runs import rows, wording
from tftrace._explain.two_runs.rows import Table

_CLOSE = 1e-4
_MOST_TOLD = 3


def relation(names: tuple[str, str], noun: str, own: Table, other: Table) -> str:
    """A sentence or two. The tables hold the same rows in the same order."""
    mine, theirs = f"The {names[0]}'s {noun}", f"the {names[1]}'s"
    if own.width != other.width:
        return f"{mine} have shape {own.shape}, and {theirs} {other.shape}."
    rescaling = rows.linear_relation(own, other)
    if rescaling is None:
        ranges = (
            f"{mine} range from {own.low:.4g} to {own.high:.4g}, and {theirs} from {other.low:.4g} to {other.high:.4g}."
        )
        return _by_column(theirs, own, other) or ranges
    if abs(rescaling.factor - 1) >= 1e-3:
        shift = ", and shifted" if rescaling.is_shifted else ""
        return f"{mine} are on another scale: {wording.times(rescaling.factor)} {theirs}{shift}."
    return _by_column(theirs, own, other) or f"{mine} are {theirs} shifted by {own.low - other.low:.4g}."


def extents(names: tuple[str, str], noun: str, own: Table, other: Table) -> wording.Row:
    texts = [f"{table.shape}, {table.low:.4g} to {table.high:.4g}" for table in (own, other)]
    return noun, f"{names[0]} {texts[0]}", f"{names[1]} {texts[1]}"


def _by_column(theirs: str, own: Table, other: Table) -> str:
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
        which = f"{word}{'s' * (len(indices) > 1)} {wording.few_names(indices)}"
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
    ways = [f"{wording.times(factor)} {theirs}" if abs(factor - 1) > 1e-3 else theirs]
    if abs(shift) > 1e-3 * column.std():
        ways.append(f"shifted by {shift:.4g}")
    return f"the values are {' '.join(ways)}"


def _equal(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.isclose(own, other, rtol=_CLOSE, atol=_CLOSE * np.nanmedian(np.abs(other)) / 100, equal_nan=True)
