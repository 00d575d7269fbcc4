"""The ops of two steps side by side, up to where they part."""

from typing import Optional

from tftrace._explain.explanation import OpChart
from tftrace._log.same_step import ShownOp
from tftrace._render import text
from tftrace._render.html.markup import Markup, highlighted, join, tag

_LEGEND = "Both steps were run from the same state. The values above the marked rows occur in both."


def ops_section(chart: Optional[OpChart]) -> Markup:
    if chart is None:
        return Markup()
    head = tag("tr", tag("th", ""), (tag("th", name) for name in chart.names))
    rows = [
        tag(
            "tr",
            tag("td", tag("b", "differs", class_="alarm") if row.differs else tag("span", "same", class_="quiet")),
            (tag("td", _cell(op)) for op in (row.own, row.other)),
        )
        for row in chart.rows
    ]
    title, legend = tag("h2", "The two steps, op by op"), tag("p", _LEGEND, class_="quiet")
    return tag("section", title, legend, tag("table", head, rows, class_="ops"))


def _cell(op: Optional[ShownOp]) -> Markup:
    if op is None:
        return tag("span", "no op", class_="quiet")
    where = " ".join(filter(None, (str(op.shape), op.layer, text.place(op.location))))
    source = tag("pre", highlighted(op.location.source)) if op.location and op.location.source else ""
    return join(tag("b", op.text), " ", tag("span", where, class_="quiet"), source)
