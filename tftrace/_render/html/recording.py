"""Builds the sections of a page that show a recording: its gradients, watched values, timeline and functions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Optional

import numpy as np

from tftrace._explain.wording import count
from tftrace._log.events import Call, Event, Raised, StateChange, Trace
from tftrace._render import text
from tftrace._render.html.charts import Curve, Frame, StepAxis, chart, gradient_curves, grouped, sparkline, value_curve
from tftrace._render.html.markup import Content, Markup, join, left_out, table, tag
from tftrace._render.overview import FunctionOutline, GradientSeries, Outline, trace_facts, trace_title

_SERIES, _SOURCES, _VALUES = 8, 1000, 200
_ROWS, _ROW_HEIGHT = 30, 22
_MARKS = {
    "calls": "calls",
    "eager": "calls run eagerly",
    "traced": "traced",
    "changed": "state changed",
    "raised": "raised",
}
_FUNCTIONS, _TRACES = 100, 20


def gradients_section(run: Outline, reference: Optional[Outline], axis: StepAxis) -> Markup:
    """Shows losses and gradient norms by step, over a reference run's where there is one."""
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


def _shapes(series: GradientSeries) -> list:
    return [source.shape for source in series.site.sources]


def _series(series: GradientSeries, match: Optional[GradientSeries], shift: int, axis: StepAxis) -> Markup:
    title = tag("h3", series.title)
    own = gradient_curves(series)
    other = gradient_curves(match) if match else None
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


def _extremes(curve: Curve) -> Iterator[str]:
    for extreme in (np.fmin.reduce(curve.low, initial=np.nan), np.fmax.reduce(curve.high, initial=np.nan)):
        yield "" if np.isnan(extreme) else text.number(extreme)


def _key() -> Markup:
    return tag("p", tag("span", "this run", class_="key calls"), tag("span", "reference", class_="key eager"))


def values_section(run: Outline, reference: Optional[Outline], axis: StepAxis) -> Markup:
    """Shows watched values by step, over a reference run's where there is one."""
    watched = run.watched()
    others = reference.watched() if reference else {}
    rows: list[Sequence[Content]] = []
    for name, values in list(watched.items())[:_VALUES]:
        lines = [value_curve(values)]
        if reference and name in others:
            lines.append(value_curve(others[name]).shifted(run.first_step - reference.first_step))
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


def _array(array: np.ndarray) -> Markup:
    # NumPy abbreviates each axis separately, which does not bound an array with many of them.
    shown = array if array.ndim <= 3 and array.size else array.ravel()
    with np.errstate(all="ignore"):
        return tag("pre", np.array2string(shown, precision=4, threshold=64, edgeitems=3))


def timeline(outline: Outline, axis: StepAxis) -> Markup:
    """Shows when each function was traced and called, and when state changed."""
    rows = _timeline_rows(outline)
    if not rows:
        return Markup()
    if axis.first == axis.last:
        # Without optimizer updates everything happens in one step, so events are spread out by their order.
        orders = [event.order for event in outline.events]
        axis = StepAxis(min(orders), max(orders), None, field="order")
    internal = {function.name for function in outline.functions() if function.is_internal}
    names = [name for name in rows if name not in internal or list(rows[name]) != ["traced"]][:_ROWS]
    frame = Frame(axis, left=230, top=20, width=750, height=_ROW_HEIGHT * len(names))
    picture = tag(
        "svg",
        (
            _timeline_row(name, rows[name], frame, frame.top + _ROW_HEIGHT * (index + 0.5))
            for index, name in enumerate(names)
        ),
        frame.step_labels(),
        frame.divergence_mark(labelled=True),
        viewBox=f"0 0 1010 {frame.bottom + 24}",
        role="img",
        aria_label="timeline",
    )
    used = {mark for name in names for mark in rows[name]}
    key = (tag("span", label, class_=f"key {mark}") for mark, label in _MARKS.items() if mark in used)
    return join(tag("p", key), picture, left_out(len(rows) - len(names), "function"))


def _timeline_rows(outline: Outline) -> dict[str, dict[str, list[Event]]]:
    rows: dict[str, dict[str, list[Event]]] = defaultdict(lambda: defaultdict(list))
    for trace in outline.of(Trace):
        rows[trace.function]["traced"].append(trace)
    for call in outline.of(Call):
        rows[call.function]["eager" if call.eager else "calls"].append(call)
    for change in outline.of(StateChange):
        stale = outline.traces.get(change.trace)
        rows[stale.function if stale else f"trace {change.trace}"]["changed"].append(change)
    for raised in outline.of(Raised):
        rows[raised.function or "the program"]["raised"].append(raised)
    return rows


def _timeline_row(name: str, marks: dict[str, list[Event]], frame: Frame, y: float) -> Iterator[Markup]:
    yield tag("text", text.shortened(name, 34), tag("title", name), x=frame.left - 14, y=y + 4, text_anchor="end")
    yield tag("path", d=f"M{frame.left},{y}H{frame.right}", class_="grid")
    position = attrgetter(frame.axis.field)
    for mark in _MARKS:
        for group in grouped(marks.get(mark, []), position):
            x = frame.x(position(group[0]))
            more = f" and {len(group) - 1:,} more" if len(group) > 1 else ""
            title = tag("title", f"step {group[0].step:,}: {_describe(group[0])}{more}")
            if mark in ("calls", "eager"):
                width = max(frame.x(position(group[-1])) - x, 0) + 3
                yield tag("rect", title, x=f"{x - 1.5:g}", y=y - 3, width=f"{width:.1f}", height=6, class_=mark)
            else:
                # Traces point down from above the line and the rest up from below, so neither hides the other.
                outline = "l-5,-8h10z" if mark == "traced" else "l-5,8h10z"
                yield tag("path", title, d=f"M{x},{y}{outline}", class_=mark)


def _describe(event: Event) -> str:
    if isinstance(event, Trace):
        return f"trace {event.id} in {text.duration(event.seconds)}"
    if isinstance(event, StateChange):
        return text.shortened(f"{event.read.path} went from {event.read.value} to {event.value}", 200)
    return event.failure.type if isinstance(event, Raised) else "a call"


def functions_section(outline: Outline) -> Markup:
    """Shows each function's traces, with a retrace's signature beside that of the closest earlier trace."""
    functions = outline.functions()
    shown = (_function(function, outline) for function in functions[:_FUNCTIONS])
    return join(shown, left_out(len(functions) - _FUNCTIONS, "function"))


def _function(function: FunctionOutline, outline: Outline) -> Markup:
    calls = sum(outline.calls_by_trace[trace.id] for trace in function.traces)
    counts = [count(len(function.traces), "trace"), count(calls, "call") if calls else ""]
    remarks = ", ".join(filter(None, [*counts, text.place(function.definition)]))
    retraced = any(trace.changes for trace in function.traces)
    return tag(
        "details",
        tag("summary", tag("b", function.name), " ", tag("span", remarks, class_="quiet")),
        (_trace(*pair, outline) for pair in zip(function.traces[:_TRACES], [None, *function.traces])),
        left_out(len(function.traces) - _TRACES, "trace"),
        open="" if retraced and len(function.traces) <= 5 else None,
    )


def _trace(trace: Trace, previous: Optional[Trace], outline: Outline) -> Markup:
    title = tag("h4", trace_title(trace, outline.calls_by_trace[trace.id]))
    facts = trace_facts(trace, previous)
    captured = table(facts, limit=100)
    if len(facts) > 6:
        captured = tag("details", tag("summary", f"Results and captured state ({len(facts):,})"), captured)
    return tag("div", title, _signature(trace, outline), captured, class_="trace")


def _signature(trace: Trace, outline: Outline) -> Markup:
    if trace.closest is None and not trace.changes:
        return table(list(trace.inputs.items()), ("argument", "signature"), limit=50)
    closest = outline.traces.get(trace.closest) if trace.closest is not None else None
    before = closest.inputs if closest else {}
    changed = {change.argument for change in trace.changes}
    rows: list[Sequence[Content]] = [
        (change.argument, tag("mark", change.before), tag("mark", change.after), change.how) for change in trace.changes
    ]
    rows += [(name, before.get(name, ""), spec, "") for name, spec in trace.inputs.items() if name not in changed]
    neighbour = "before" if trace.closest is None else f"closest: trace {trace.closest}"
    return table(rows, ("argument", neighbour, "this trace", "differs in"), limit=50)
