"""Reduces any number of steps to a few hundred points without hiding a spike or a NaN."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Callable, NamedTuple, TypeVar

import numpy as np

from tftrace._log.events import Event, Gradient, Value
from tftrace._render.outline import GradientSeries

E = TypeVar("E", bound=Event)
POINTS = 240


class Curve(NamedTuple):
    """For each group of steps: its first step, the range and mean of its finite values, and whether any was not."""

    steps: np.ndarray
    low: np.ndarray
    mean: np.ndarray
    high: np.ndarray
    broken: np.ndarray

    def shifted(self, by: int) -> "Curve":
        return self._replace(steps=self.steps + by)


class GradientCurves(NamedTuple):
    """The loss and the gradient norms of one run, by step."""

    target: Curve
    total: Curve
    # By position among the sources; a missing gradient has no entry.
    sources: dict[int, Curve]


def of_gradients(series: GradientSeries) -> GradientCurves:
    present = [index for index, source in enumerate(series.site.sources) if not source.missing]
    measured = [g for g in series.gradients if g.target is not None and len(g.packed_norms) == 8 * len(present)]

    def rows(group: list[Gradient]) -> np.ndarray:
        norms = np.frombuffer(b"".join(g.packed_norms for g in group), "<f8").reshape(len(group), len(present))
        return np.column_stack([[g.target for g in group], np.sqrt(np.square(norms).sum(axis=1)), norms])

    target, total, *sources = _reduce(measured, rows, 2 + len(present))
    return GradientCurves(target, total, dict(zip(present, sources)))


def of_values(values: list[Value]) -> Curve:
    def rows(group: list[Value]) -> np.ndarray:
        summaries = [value.summary for value in group]
        return np.array([(s.minimum, s.mean, s.maximum, np.nan if s.non_finite else 0) for s in summaries], float)

    low, mean, high, health = _reduce(values, rows, 4)
    return Curve(mean.steps, low.low, mean.mean, high.high, health.broken)


def grouped(events: Sequence[E], position: Callable[[Event], int] = attrgetter("step")) -> list[list[E]]:
    positions = list(map(position, events))
    first = min(positions, default=0)
    width = (max(positions, default=0) - first) // POINTS + 1
    groups = defaultdict(list)
    for event, at in zip(events, positions):
        groups[(at - first) // width].append(event)
    return [groups[index] for index in sorted(groups)]


def _reduce(events: Sequence[E], rows_of: Callable[[list[E]], np.ndarray], columns: int) -> list[Curve]:
    """One group at a time, because all steps by all variables may not fit in memory."""
    groups = grouped(events)
    low, mean, high = np.full((3, len(groups), columns), np.nan)
    broken = np.zeros((len(groups), columns), bool)
    with np.errstate(all="ignore"):
        for index, group in enumerate(groups):
            rows = rows_of(group)
            finite = np.isfinite(rows)
            broken[index] = ~finite.all(axis=0)
            rows[~finite] = np.nan
            low[index], high[index] = np.fmin.reduce(rows), np.fmax.reduce(rows)
            mean[index] = rows.sum(axis=0, where=finite) / finite.sum(axis=0)
    steps = np.array([group[0].step for group in groups], np.int64)
    return [Curve(steps, low[:, n], mean[:, n], high[:, n], broken[:, n]) for n in range(columns)]
