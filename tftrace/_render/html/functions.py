"""Each function's traces, with a retrace's signature beside its closest neighbour's."""

from collections.abc import Sequence
from typing import Optional

from tftrace._log.events import Trace
from tftrace._render import text
from tftrace._render.html.markup import Content, Markup, join, left_out, table, tag
from tftrace._render.outline import Function, Outline
from tftrace._render.overview import trace_facts, trace_title

_FUNCTIONS, _TRACES = 100, 20


def functions_section(outline: Outline) -> Markup:
    functions = outline.functions()
    shown = (_function(function, outline) for function in functions[:_FUNCTIONS])
    return join(shown, left_out(len(functions) - _FUNCTIONS, "function"))


def _function(function: Function, outline: Outline) -> Markup:
    calls = sum(outline.calls_by_trace[trace.id] for trace in function.traces)
    counts = [text.counted(len(function.traces), "trace"), text.counted(calls, "call") if calls else ""]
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
