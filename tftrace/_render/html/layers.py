"""The error of each layer's output against the other run's, as bars on a logarithmic scale."""

import math
from typing import Optional

from tftrace._explain.explanation import LayerChart, LayerPoint
from tftrace._render.html.markup import Markup, join, left_out, tag

# The scale runs from this power of ten to 100%.
_LOWEST = -8
_WIDTH = 260
_MOST_ROWS = 400
_LEGEND = "Each bar is the error relative to the output's size, from 1e-8 to 1. The tick is what rounding explains."


def layers_section(chart: Optional[LayerChart]) -> Markup:
    if chart is None or not chart.points:
        return Markup()
    first = next((index for index, point in enumerate(chart.points) if point.differs), None)
    start = max(0, min((first or 0) - _MOST_ROWS // 2, len(chart.points) - _MOST_ROWS))
    shown = list(enumerate(chart.points))[start : start + _MOST_ROWS]
    head = tag("tr", (tag("th", title) for title in ("layer", "error", "", "")))
    rows = (_row(point, is_first=index == first) for index, point in shown)
    return tag(
        "section",
        tag("h2", "Error layer by layer"),
        tag("p", f"{chart.title}. {_LEGEND}", class_="quiet"),
        tag("table", head, rows, class_="layers"),
        left_out(len(chart.points) - len(shown), "layer"),
    )


def _row(point: LayerPoint, is_first: bool) -> Markup:
    remark = tag("b", "first to differ", class_="alarm") if is_first else ""
    if point.error is None:
        absent = "no such tensor" if point.differs else "fused into a later op"
        cells = [point.name, "", tag("span", absent, class_="quiet"), remark]
    else:
        cells = [point.name, f"{point.error:.2g}", _bar(point.error, point.allowed, point.differs), remark]
    return tag("tr", (tag("td", cell) for cell in cells))


def _bar(error: float, allowed: float, differs: bool) -> Markup:
    shapes = join(
        tag("rect", width=_WIDTH, height=10, y=3, class_="track"),
        tag("rect", width=_x(error), height=10, y=3, class_="error differs" if differs else "error"),
        tag("path", d=f"M{_x(allowed)},0v16", class_="allowed"),
    )
    label = f"error {error:.2g}; rounding explains {allowed:.2g}"
    return tag("svg", tag("title", label), shapes, viewBox=f"0 0 {_WIDTH + 2} 16", class_="sparkline", role="img")


def _x(share: float) -> float:
    level = math.log10(share) if share > 0 else _LOWEST
    return round(_WIDTH * min(max(1 - level / _LOWEST, 0.004), 1), 1)
