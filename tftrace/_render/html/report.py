"""Builds the sections of a page that show an explanation: its findings, and where two runs' ops or layers part."""

import math
from typing import Optional

from tftrace._explain.explanation import Explanation, Gap, LayerChart, LayerPoint, OpChart, Verdict
from tftrace._explain.finding import Finding, lines_with_owners
from tftrace._log.events import Location
from tftrace._log.same_step import ShownOp
from tftrace._render import text
from tftrace._render.html.markup import Markup, highlighted, join, left_out, table, tag
from tftrace._render.terminal import remarks_on

_HEADLINE_CLASSES = {Verdict.DIVERGE: "alarm", Verdict.INCONCLUSIVE: "doubt"}
_OPS_LEGEND = "Both steps were run from the same state. The values above the marked rows occur in both."
# The scale runs from this power of ten to 100%.
_LOWEST = -8
_WIDTH = 260
_MOST_ROWS = 400
_LAYERS_LEGEND = (
    "Each bar is the error relative to the output's size, from 1e-8 to 1. The tick is what rounding explains."
)


def findings_section(explanation: Explanation) -> Markup:
    gaps = list(map(_gap, explanation.unchecked))
    return join(
        tag("h1", explanation.headline, class_=_HEADLINE_CLASSES.get(explanation.verdict)),
        tag("p", explanation.summary, class_="quiet"),
        map(_finding_article, explanation.findings_in_full),
        tag("article", tag("h3", "Not checked"), tag("ul", gaps), class_="finding") if gaps else "",
    )


def _gap(gap: Gap) -> Markup:
    where = tag("span", f" {text.place(gap.location)}", class_="quiet") if gap.location else ""
    return tag("li", tag("b", gap.subject), ": ", gap.reason, where)


def _finding_article(finding: Finding) -> Markup:
    remarks = (tag("span", remark, class_="remark") for remark in remarks_on(finding))
    return tag(
        "article",
        tag("h3", tag("span", f"{finding.severity}[{finding.kind}]", class_="kind"), " ", finding.subject, remarks),
        (_source(line, owner, line is finding.location) for line, owner in lines_with_owners(finding)),
        tag("p", finding.message, class_="prose"),
        table(finding.numbers),
        tag("p", tag("b", "Proof: "), finding.proof, class_="prose") if finding.proof else "",
        tag("p", tag("b", "Fix: "), finding.fix, class_="prose") if finding.fix else "",
        class_=f"finding {finding.severity}",
    )


def _source(location: Location, owner: str, is_primary: bool) -> Markup:
    role = "primary" if is_primary else "related"
    where = text.place(location) + (f" in {location.function}" if location.function else "")
    where += f" ({owner})" if owner else ""
    code = tag("pre", highlighted(location.source)) if location.source else ""
    return tag("div", tag("div", where, class_="quiet", title=location), code, class_=f"source {role}")


def ops_section(chart: Optional[OpChart]) -> Markup:
    """Shows the ops of two steps side by side, up to where they part."""
    if chart is None:
        return Markup()
    head = tag("tr", tag("th", ""), (tag("th", name) for name in chart.names))
    rows = []
    for row in chart.rows:
        mark = tag("b", "differs", class_="alarm") if row.differs else tag("span", "same", class_="quiet")
        rows.append(tag("tr", tag("td", mark), tag("td", _cell(row.own)), tag("td", _cell(row.other))))
    title, legend = tag("h2", "The two steps, op by op"), tag("p", _OPS_LEGEND, class_="quiet")
    return tag("section", title, legend, tag("table", head, rows, class_="ops"))


def _cell(op: Optional[ShownOp]) -> Markup:
    if op is None:
        return tag("span", "no op", class_="quiet")
    where = " ".join(filter(None, (str(op.shape), op.layer, text.place(op.location))))
    source = tag("pre", highlighted(op.location.source)) if op.location and op.location.source else ""
    return join(tag("b", op.text), " ", tag("span", where, class_="quiet"), source)


def layers_section(chart: Optional[LayerChart]) -> Markup:
    """Shows the error of each layer's output against the other run's, as bars on a logarithmic scale."""
    if chart is None or not chart.points:
        return Markup()
    first = next((index for index, point in enumerate(chart.points) if point.differs), None)
    start = max(0, min((first or 0) - _MOST_ROWS // 2, len(chart.points) - _MOST_ROWS))
    shown = list(enumerate(chart.points))[start : start + _MOST_ROWS]
    head = tag("tr", (tag("th", title) for title in ("layer", "error", "", "")))
    rows = (_layer_row(point, is_first=index == first) for index, point in shown)
    return tag(
        "section",
        tag("h2", "Error layer by layer"),
        tag("p", f"{chart.title}. {_LAYERS_LEGEND}", class_="quiet"),
        tag("table", head, rows, class_="layers"),
        left_out(len(chart.points) - len(shown), "layer"),
    )


def _layer_row(point: LayerPoint, is_first: bool) -> Markup:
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
