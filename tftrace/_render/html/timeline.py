"""When each function was traced and called, and when state changed."""

from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from tftrace._log.events import Call, Event, Raised, StateChange, Trace
from tftrace._render import text
from tftrace._render.html import curves
from tftrace._render.html.charts import Frame, StepAxis
from tftrace._render.html.markup import Markup, join, left_out, tag
from tftrace._render.outline import Outline

_ROWS, _ROW_HEIGHT = 30, 22
_MARKS = {
    "calls": "calls",
    "eager": "calls run eagerly",
    "traced": "traced",
    "changed": "state changed",
    "raised": "raised",
}


def timeline(outline: Outline, axis: StepAxis) -> Markup:
    rows = _rows(outline)
    if not rows:
        return Markup()
    if axis.first == axis.last:
        # Without optimizer updates everything happens in one step, so events are spread out by their order.
        orders = [event.order for event in outline.events]
        axis = StepAxis(min(orders), max(orders), None, field="order")
    plumbing = {function.name for function in outline.functions() if function.is_plumbing}
    names = [name for name in rows if name not in plumbing or list(rows[name]) != ["traced"]][:_ROWS]
    frame = Frame(axis, left=230, top=20, width=750, height=_ROW_HEIGHT * len(names))
    picture = tag(
        "svg",
        (_row(name, rows[name], frame, frame.top + _ROW_HEIGHT * (index + 0.5)) for index, name in enumerate(names)),
        frame.step_labels(),
        frame.divergence_mark(labelled=True),
        viewBox=f"0 0 1010 {frame.bottom + 24}",
        role="img",
        aria_label="timeline",
    )
    used = {mark for name in names for mark in rows[name]}
    key = (tag("span", label, class_=f"key {mark}") for mark, label in _MARKS.items() if mark in used)
    return join(tag("p", key), picture, left_out(len(rows) - len(names), "function"))


def _rows(outline: Outline) -> dict[str, dict[str, list[Event]]]:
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


def _row(name: str, marks: dict[str, list[Event]], frame: Frame, y: float) -> Iterator[Markup]:
    yield tag("text", text.shortened(name, 34), tag("title", name), x=frame.left - 14, y=y + 4, text_anchor="end")
    yield tag("path", d=f"M{frame.left},{y}H{frame.right}", class_="grid")
    position = attrgetter(frame.axis.field)
    for mark in _MARKS:
        for group in curves.grouped(marks.get(mark, []), position):
            x = frame.x(position(group[0]))
            more = f" and {len(group) - 1:,} more" * (len(group) > 1)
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
