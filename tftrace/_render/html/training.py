"""Losses, gradient norms and watched values by step, over a reference run's where there is one."""

from collections.abc import Iterator, Sequence
from typing import Optional

import numpy as np

from tftrace._render import text
from tftrace._render.html import curves
from tftrace._render.html.charts import StepAxis, chart, sparkline
from tftrace._render.html.curves import Curve
from tftrace._render.html.markup import Content, Markup, join, left_out, table, tag
from tftrace._render.outline import GradientSeries, Outline

_SERIES, _SOURCES, _VALUES = 8, 1000, 200


def gradients_section(run: Outline, reference: Optional[Outline], axis: StepAxis) -> Markup:
    own = run.gradient_series()
    others = reference.gradient_series() if reference else []
    shift = run.first_step - reference.first_step if reference else 0
    only_pair = len(own) == len(others) == 1
    blocks = []
    for series in own[:_SERIES]:
        # Names are numbered anew in each model, so runs are paired by the shapes of their variables.
        match = next((other for other in others if only_pair or _shapes(other) == _shapes(series)), None)
        others = [other for other in others if other is not match]
        blocks.append(_series(series, match, shift, axis))
    return join(_key() if reference and own else "", blocks, left_out(len(own) - _SERIES, "gradient call"))


def values_section(run: Outline, reference: Optional[Outline], axis: StepAxis) -> Markup:
    watched, others = run.watched(), reference.watched() if reference else {}
    rows: list[Sequence[Content]] = []
    for name, values in list(watched.items())[:_VALUES]:
        lines = [curves.of_values(values)]
        if reference and name in others:
            lines.append(curves.of_values(others[name]).shifted(run.first_step - reference.first_step))
        last = values[-1]
        broken = next((f"NaN or Inf at step {value.step:,}" for value in values if value.summary.non_finite), "")
        contents = "" if last.array is None else tag("details", tag("summary", "last value"), _array(last.array))
        rows.append(
            (
                (name, contents),
                f"{last.summary.dtype} {last.summary.shape}",
                sparkline(lines, axis),
                *_extremes(lines[0]),
                tag("span", broken, class_="alarm"),
            )
        )
    head = ("name", "type", "mean and range by step", "least", "greatest", "")
    return join(table(rows, head, limit=None), left_out(len(watched) - _VALUES, "value"))


def _series(series: GradientSeries, match: Optional[GradientSeries], shift: int, axis: StepAxis) -> Markup:
    title = tag("h3", series.title)
    own, other = curves.of_gradients(series), curves.of_gradients(match) if match else None
    if not own.target.steps.size:
        return join(title, tag("p", "No values came out of the graph for this gradient.", class_="quiet"))

    def overlaid(curve: Curve, reference: Optional[Curve]) -> list[Curve]:
        return [curve] if reference is None else [curve, reference.shifted(shift)]

    comparable = other.sources if other and match and _shapes(match) == _shapes(series) else {}
    rows: list[Sequence[Content]] = []
    for index, source in enumerate(series.site.sources[:_SOURCES]):
        if source.missing:
            cells: Sequence[Content] = (tag("span", "no gradient (None)", class_="alarm"), "", "", "")
        else:
            curve = own.sources[index]
            line = sparkline(overlaid(curve, comparable.get(index)), axis)
            cells = (line, *_extremes(curve), tag("span", "NaN or Inf", class_="alarm") if curve.broken.any() else "")
        rows.append((source.name, text.shape(source.shape), *cells))
    charts = (
        chart("loss, as the tape differentiates it", overlaid(own.target, other.target if other else None), axis),
        chart("norm of all gradients", overlaid(own.total, other.total if other else None), axis),
    )
    by_variable = tag(
        "details",
        tag("summary", "Norm for each variable"),
        table(rows, ("variable", "shape", "norm by step", "least", "greatest", ""), limit=None),
        left_out(len(series.site.sources) - _SOURCES, "variable"),
        open="" if len(rows) <= 24 else None,
    )
    return join(title, tag("div", charts, class_="charts"), by_variable)


def _shapes(series: GradientSeries) -> list:
    return [source.shape for source in series.site.sources]


def _extremes(curve: Curve) -> Iterator[str]:
    for extreme in (np.fmin.reduce(curve.low, initial=np.nan), np.fmax.reduce(curve.high, initial=np.nan)):
        yield "" if np.isnan(extreme) else text.number(extreme)


def _array(array: np.ndarray) -> Markup:
    # NumPy abbreviates each axis separately, which does not bound an array with many of them.
    shown = array if array.ndim <= 3 and array.size else array.ravel()
    with np.errstate(all="ignore"):
        return tag("pre", np.array2string(shown, precision=4, threshold=64, edgeitems=3))


def _key() -> Markup:
    return tag("p", tag("span", "this run", class_="key calls"), tag("span", "reference", class_="key eager"))
