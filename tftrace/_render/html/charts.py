"""Draws values by step as inline SVG.

Any number of steps becomes a few hundred points, and no spike or NaN is hidden.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Callable, NamedTuple, Optional, TypeVar

import numpy as np

from tftrace._log.events import Event, Gradient, Value
from tftrace._render import text
from tftrace._render.html.markup import Markup, join, tag
from tftrace._render.overview import GradientSeries

E = TypeVar("E", bound=Event)
POINTS = 240
# Keeps differences of coordinates finite.
_HUGE = 1e300
_RUN_STYLES = ("run", "reference")


class Curve(NamedTuple):
    """Holds, for each group of steps, the first step, the range and mean of the finite values, and if any was not."""

    steps: np.ndarray
    low: np.ndarray
    mean: np.ndarray
    high: np.ndarray
    broken: np.ndarray

    def shifted(self, by: int) -> "Curve":
        return self._replace(steps=self.steps + by)


class GradientCurves(NamedTuple):
    """Holds the loss and the gradient norms of one run, by step."""

    target: Curve
    total: Curve
    # By position among the sources; a missing gradient has no entry.
    sources: dict[int, Curve]


class StepAxis(NamedTuple):
    """Holds the steps that every chart of a page spans, and the first divergent one."""

    first: int
    last: int
    divergent: Optional[int]
    # The field of an event that the axis measures.
    field: str = "step"


class Frame:
    """Places steps along the plotting area of one SVG."""

    def __init__(self, axis: StepAxis, left: int, top: int, width: int, height: int) -> None:
        self.axis = axis
        self.left, self.top, self.right, self.bottom = left, top, left + width, top + height

    def x(self, step: float) -> float:
        share = (step - self.axis.first) / max(self.axis.last - self.axis.first, 1)
        return round(self.left + min(max(share, 0), 1) * (self.right - self.left), 1)

    def step_labels(self) -> Iterator[Markup]:
        first, last = self.axis.first, self.axis.last
        spacing = max(int(_round_spacing(max(last - first, 1) / 5)), 1)
        for step in range(math.ceil(first / spacing) * spacing, last + 1, spacing):
            yield tag("text", f"{step:,}", x=self.x(step), y=self.bottom + 16, text_anchor="middle")
        yield tag("text", self.axis.field, x=self.left - 14, y=self.bottom + 16, text_anchor="end")

    def divergence_mark(self, *, labelled: bool) -> Iterator[Markup]:
        if self.axis.divergent is None:
            return
        x = self.x(self.axis.divergent)
        yield tag("path", d=f"M{x},{self.top}V{self.bottom}", class_="divergent")
        if labelled:
            anchor = "start" if x < (self.left + self.right) / 2 else "end"
            label = f"first divergent step: {self.axis.divergent:,}"
            yield tag("text", label, x=x, y=self.top - 5, text_anchor=anchor, class_="alarm")


def gradient_curves(series: GradientSeries) -> GradientCurves:
    present = [index for index, source in enumerate(series.site.sources) if not source.missing]
    measured = [g for g in series.gradients if g.target is not None and len(g.packed_norms) == 8 * len(present)]

    def rows(group: list[Gradient]) -> np.ndarray:
        norms = np.frombuffer(b"".join(g.packed_norms for g in group), "<f8").reshape(len(group), len(present))
        return np.column_stack([[g.target for g in group], np.sqrt(np.square(norms).sum(axis=1)), norms])

    target, total, *sources = _reduce(measured, rows, 2 + len(present))
    return GradientCurves(target, total, dict(zip(present, sources)))


def _reduce(events: Sequence[E], rows_of: Callable[[list[E]], np.ndarray], columns: int) -> list[Curve]:
    """Makes a curve of each column.

    It takes one group at a time, since all steps by all variables may not fit in memory.
    """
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


def value_curve(values: list[Value]) -> Curve:
    def rows(group: list[Value]) -> np.ndarray:
        summaries = [value.summary for value in group]
        return np.array([(s.minimum, s.mean, s.maximum, np.nan if s.non_finite else 0) for s in summaries], float)

    low, mean, high, health = _reduce(values, rows, 4)
    return Curve(mean.steps, low.low, mean.mean, high.high, health.broken)


def grouped(events: Sequence[E], position: Callable[[Event], int] = attrgetter("step")) -> list[list[E]]:
    """Divides events into at most `POINTS` groups of equal width."""
    positions = list(map(position, events))
    first = min(positions, default=0)
    width = (max(positions, default=0) - first) // POINTS + 1
    groups = defaultdict(list)
    for event, at in zip(events, positions):
        groups[(at - first) // width].append(event)
    return [groups[index] for index in sorted(groups)]


def _round_spacing(at_least: float) -> float:
    decade = 10.0 ** math.floor(math.log10(at_least))
    return next(factor * decade for factor in (1, 2, 5, 10, 20) if factor * decade >= at_least)


def chart(title: str, curves: Sequence[Curve], axis: StepAxis) -> Markup:
    """Draws this run's curve, over the reference's if there is one."""
    frame = Frame(axis, left=62, top=20, width=410, height=150)
    scale = _Scale(curves, frame)
    grid = (
        join(
            tag("path", d=f"M{frame.left},{scale.y(tick)}H{frame.right}", class_="grid"),
            tag("text", f"{tick:.5g}", x=frame.left - 6, y=scale.y(tick) + 4, text_anchor="end"),
        )
        for tick in scale.ticks()
    )
    marks = [frame.step_labels(), frame.divergence_mark(labelled=True), _lines(curves, frame, scale)]
    picture = tag("svg", grid, marks, _tooltips(curves, frame), viewBox="0 0 496 194", role="img", aria_label=title)
    caption = [title]
    if scale.logarithmic:
        caption.append(" (log scale)")
    if any(curve.broken.any() for curve in curves):
        caption.append(tag("span", " (red ticks: NaN or Inf)", class_="alarm"))
    return tag("figure", tag("figcaption", caption), picture)


class _Scale:
    """Places values up a frame. It is logarithmic when they are positive and span more than two decades."""

    def __init__(self, curves: Sequence[Curve], frame: Frame) -> None:
        values = np.concatenate([part for curve in curves for part in (curve.low, curve.high)])
        values = values[np.isfinite(values)].clip(-_HUGE, _HUGE)
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
        self.logarithmic = low > 0 and high > 100 * low
        self._low, self._high = (math.log10(low), math.log10(high)) if self.logarithmic else (low, high)
        if self._high - self._low <= max(1e-9 * abs(self._high), 1 / _HUGE):
            margin = max(abs(self._high) / 10, 1e-12)
            self._low, self._high = self._low - margin, self._high + margin
        self._frame = frame

    def y(self, value: float) -> float:
        level = math.log10(max(value, 1 / _HUGE)) if self.logarithmic else value
        share = min(max((level - self._low) / (self._high - self._low), 0), 1)
        return round(self._frame.bottom - share * (self._frame.bottom - self._frame.top), 1)

    def ticks(self) -> list[float]:
        spacing = _round_spacing((self._high - self._low) / 5)
        spacing = max(spacing, 1) if self.logarithmic else spacing
        levels = [n * spacing for n in range(math.ceil(self._low / spacing), math.floor(self._high / spacing) + 1)]
        return [10.0**level for level in levels] if self.logarithmic else levels


def _lines(curves: Sequence[Curve], frame: Frame, scale: _Scale) -> Iterator[Markup]:
    for curve, style in reversed(list(zip(curves, _RUN_STYLES))):
        drawn = np.isfinite(curve.mean) & np.isfinite(curve.low) & np.isfinite(curve.high)
        xs = [frame.x(step) for step in curve.steps[drawn].tolist()]
        low, mean, high = (_points(xs, part[drawn], scale) for part in (curve.low, curve.mean, curve.high))
        if low != high:
            yield tag("path", d=f"M{' '.join(low + high[::-1])}Z", class_=f"band {style}")
        if mean:
            # The closing stroke of no length shows a lone point as a dot.
            classes = f"line {style} lone" if len(mean) == 1 else f"line {style}"
            yield tag("path", d=f"M{' '.join(mean)}h0", class_=classes)
        if curve.broken.any():
            ticks = "".join(f"M{frame.x(step):g},{frame.top}v6" for step in curve.steps[curve.broken].tolist())
            yield tag("path", tag("title", "NaN or Inf"), d=ticks, class_="broken")


def _points(xs: list[float], values: np.ndarray, scale: _Scale) -> list[str]:
    return [f"{x:g},{scale.y(value):g}" for x, value in zip(xs, values.tolist())]


def _tooltips(curves: Sequence[Curve], frame: Frame) -> Iterator[Markup]:
    run = curves[0]
    xs = [frame.x(step) for step in run.steps.tolist()]
    edges = [frame.left, *((left + right) / 2 for left, right in zip(xs, xs[1:])), frame.right]
    for index, step in enumerate(run.steps.tolist()):
        lines = [f"step {step:,}: {_reading(run, index)}"]
        for reference in curves[1:]:
            same_step = np.flatnonzero(reference.steps == step).tolist()
            lines += [f"reference: {_reading(reference, at)}" for at in same_step]
        box = {"x": f"{edges[index]:.1f}", "y": frame.top, "width": f"{edges[index + 1] - edges[index]:.1f}"}
        yield tag("rect", tag("title", "\n".join(lines)), **box, height=frame.bottom - frame.top, class_="hover")


def _reading(curve: Curve, index: int) -> str:
    low, mean, high = (text.number(part[index]) for part in (curve.low, curve.mean, curve.high))
    reading = mean if low == high else f"{mean} ({low} to {high})"
    return f"{reading}, NaN or Inf" if curve.broken[index] else reading


def sparkline(curves: Sequence[Curve], axis: StepAxis) -> Markup:
    """Draws the same as `chart`, small and without labels."""
    frame = Frame(axis, left=3, top=3, width=254, height=24)
    lines = _lines(curves, frame, _Scale(curves, frame))
    return tag("svg", frame.divergence_mark(labelled=False), lines, viewBox="0 0 260 30", class_="sparkline")
