"""Groups a log's events by function, gradient and value, and prints them as the text of `tftrace show`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Optional, TypeVar

from tftrace._explain.wording import count
from tftrace._log.events import (
    Call,
    Dropped,
    Event,
    Gradient,
    GradientSite,
    InternalError,
    Location,
    Progress,
    Raised,
    Started,
    StateChange,
    Trace,
    Unchecked,
    Update,
    Value,
    dropped_totals,
)
from tftrace._log.parts import EventsByType
from tftrace._render import text
from tftrace._render.terminal import Painter, columns, wrapped

T = TypeVar("T")
_SHOWN = 12


@dataclass
class FunctionOutline:
    """Holds one tf.function of a log, with its traces."""

    name: str
    definition: Optional[Location]
    traces: list[Trace] = field(default_factory=list)

    @property
    def is_internal(self) -> bool:
        """Tells whether it is a library's own function, traced only for tf.data or inside another function."""
        return not any(
            trace.user_defined or trace.failure or (trace.parent is None and not trace.for_dataset)
            for trace in self.traces
        )


@dataclass
class GradientSeries:
    """Holds the gradients from one line for one set of sources, however often that line was traced."""

    site: GradientSite
    gradients: list[Gradient] = field(default_factory=list)

    @property
    def title(self) -> str:
        where = f" at {text.place(self.site.location)}" if self.site.location else ""
        replica = "" if self.site.replica is None else f", replica {self.site.replica}"
        return f"gradient of {count(len(self.site.sources), 'source')}{where}{replica}"


class Outline(EventsByType):
    """Holds the functions and totals of one log, which the overview and the HTML page both show."""

    def __init__(self, events: list[Event]) -> None:
        super().__init__(events)
        self.events = events
        self.traces = {trace.id: trace for trace in self.of(Trace)}
        # A part of a log also holds earlier traces, which say nothing of where the part begins.
        steps = [event.step for kind in (Call, Gradient, Update, Value) for event in self.of(kind)]
        self.first_step, self.last_step = min(steps, default=0), max(steps, default=0)
        self.eager_calls = Counter(call.function for call in self.of(Call) if call.eager)
        self.calls_by_trace = self._count_calls()

    def functions(self) -> list[FunctionOutline]:
        functions: dict[tuple[str, Optional[Location]], FunctionOutline] = {}
        for trace in self.of(Trace):
            key = (trace.function, trace.definition)
            functions.setdefault(key, FunctionOutline(*key)).traces.append(trace)
        return sorted(functions.values(), key=lambda function: function.is_internal)

    def gradient_series(self) -> list[GradientSeries]:
        by_meaning: dict[tuple, GradientSeries] = {}
        by_site: dict[int, GradientSeries] = {}
        for gradient in self.of(Gradient):
            site = gradient.site
            if id(site) not in by_site:
                key = (site.location, site.replica, tuple((source.name, source.missing) for source in site.sources))
                by_site[id(site)] = by_meaning.setdefault(key, GradientSeries(site))
            by_site[id(site)].gradients.append(gradient)
        return list(by_meaning.values())

    def watched(self) -> dict[str, list[Value]]:
        values = defaultdict(list)
        for value in self.of(Value):
            values[value.name].append(value)
        return values

    def sentence(self) -> str:
        """Counts the log's steps, functions, traces, calls and gradients, in words."""
        updates = self.of(Update)
        counts = {
            "step": max((update.step + 1 - self.first_step for update in updates), default=0),
            "function": len(self.functions()),
            "trace": len(self.of(Trace)),
            "call": sum(self.calls_by_trace.values()) + sum(self.eager_calls.values()),
            "gradient": len(self.of(Gradient)),
        }
        return ", ".join(count(number, noun) for noun, number in counts.items())

    def _count_calls(self) -> Counter[int]:
        """Counts the calls that the log holds, unless it was thinned and has the exact totals."""
        calls = Counter(call.trace for call in self.of(Call) if call.trace is not None and not call.eager)
        if self.first_step == 0:
            for progress in self.of(Progress)[-1:]:
                calls |= Counter(progress.calls_by_trace)
        return calls


def render_overview(events: list[Event], *, colour: bool = False, everything: bool = False) -> str:
    """Returns the overview of a log. Long lists are cut short unless `everything` is set."""
    return _Overview(Outline(events), Painter(colour), everything).render()


def trace_facts(trace: Trace, previous: Optional[Trace]) -> list[tuple[str, str]]:
    """Returns labelled lines about one trace, apart from its inputs.

    What it shares with the one before takes one line.
    """
    facts = _facts(trace)
    known = set(_facts(previous)) if previous else set()
    new = [fact for fact in facts if fact not in known]
    if previous is None or len(facts) - len(new) <= 3:
        return facts
    return [*new, ("and", f"{len(facts) - len(new)} more lines as in trace {previous.id}")]


def _facts(trace: Trace) -> list[tuple[str, str]]:
    facts = [("returns", trace.outputs), ("variables", ", ".join(trace.variables))]
    facts.append(("tensors", ", ".join(trace.tensors)))
    for label, accesses in (("writes", trace.writes), ("impure", trace.impure_calls), ("reads", trace.reads)):
        facts += [(label, f"{each.path} = {each.value}  ({text.place(each.location)})") for each in accesses]
    if trace.failure:
        facts.insert(0, ("failed", f"{trace.failure.type}: {trace.failure.message}"))
    return [(label, fact) for label, fact in facts if fact]


def trace_title(trace: Trace, calls: int) -> str:
    made = f"at step {trace.step} in {text.duration(trace.seconds)}" if trace.observed else "before the recording"
    remarks = [f"trace {trace.id}, made {made}", count(trace.ops, "op")]
    if calls or (trace.parent is None and not trace.for_dataset):
        remarks.append(count(calls, "call"))
    if trace.jit_compile:
        remarks.append("XLA")
    if trace.for_dataset:
        remarks.append("for tf.data")
    if trace.parent is not None:
        remarks.append(f"inside trace {trace.parent}")
    return ", ".join(remarks)


def state_changes(outline: Outline) -> list[tuple[str, ...]]:
    return [
        (f"step {change.step}", change.read.path, f"{change.read.value} -> {change.value}", f"trace {change.trace}")
        for change in outline.of(StateChange)
    ]


def problems(outline: Outline) -> list[tuple[str, ...]]:
    """Returns a row for each exception, and for each thing that the recording failed at, skipped or dropped."""
    rows: list[tuple[str, ...]] = []
    for raised in outline.of(Raised):
        rows.append(("raised", f"step {raised.step}: {raised.failure.type}: {raised.failure.message}"))
    for error in outline.of(InternalError):
        rows.append(("tftrace error", f"{error.where}: {error.failure.type}: {error.failure.message}"))
    for unchecked in outline.of(Unchecked):
        rows.append(("unchecked", f"{unchecked.subject}: {unchecked.reason}"))
    for dropped in dropped_totals(outline.of(Dropped)):
        rows.append(("dropped", f"{dropped.what} ({dropped.count:,}): {dropped.reason}"))
    return rows


def versions(outline: Outline) -> str:
    starts = outline.of(Started)
    if not starts:
        return ""
    return ", ".join(f"{name} {version}" for name, version in starts[0].versions.items())


class _Overview:
    """Builds the text of one overview, section by section."""

    def __init__(self, outline: Outline, paint: Painter, everything: bool) -> None:
        self._outline = outline
        self._paint = paint
        self._everything = everything

    def render(self) -> str:
        outline = self._outline
        sections = {
            "Functions": list(self._functions()),
            "State that changed after tracing": self._table(state_changes(outline)),
            "Gradients": list(self._gradients()),
            "Optimizers": self._table(self._optimizers()),
            "Watched values": self._table(self._values()),
            "Problems and gaps": self._table(problems(outline)),
        }
        blocks = [[self._paint("strong", outline.sentence()), *wrapped(versions(outline))]]
        blocks += [[self._paint("strong", title), *lines] for title, lines in sections.items() if lines]
        return "\n\n".join("\n".join(block) for block in blocks)

    def _functions(self) -> Iterator[str]:
        functions = self._outline.functions()
        wanted = sum(not function.is_internal for function in functions)
        functions, more = self._some(functions, "  ", limit=min(wanted, 4 * _SHOWN))
        for function in functions:
            name = self._paint("frame", text.printable(function.name))
            yield f"  {name}  {text.printable(text.place(function.definition))}".rstrip()
            traces, more_traces = self._some(function.traces, "    ")
            for trace, previous in zip(traces, [None, *traces]):
                yield "    " + trace_title(trace, self._outline.calls_by_trace[trace.id])
                rows: list[tuple[str, ...]] = [("takes", f"{name}: {spec}") for name, spec in trace.inputs.items()]
                rows += [
                    ("retraced", f"{change.how} of {change.argument}: {change.before} -> {change.after}")
                    for change in trace.changes
                ]
                yield from self._table([*rows, *trace_facts(trace, previous)], "      ")
            yield from more_traces
        yield from more
        eager = self._outline.eager_calls.items()
        yield from self._table([(name, f"run eagerly, {count(calls, 'call')}") for name, calls in eager])

    def _gradients(self) -> Iterator[str]:
        shown, more = self._some(self._outline.gradient_series(), "  ")
        for series in shown:
            yield f"  {text.printable(series.title)}, {count(len(series.gradients), 'time')}"
            yield from self._table(_norm_rows(series), "    ")
        yield from more

    def _optimizers(self) -> list[tuple[str, ...]]:
        latest = {update.optimizer.id: update for update in self._outline.of(Update)}
        return [
            (
                update.optimizer.class_name,
                count(len(update.optimizer.variables), "variable"),
                f"learning rate {text.number(update.learning_rate)} at step {update.step}",
            )
            for update in latest.values()
        ]

    def _values(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for name, values in self._outline.watched().items():
            last = values[-1].summary
            spread = f"{text.number(last.minimum)} to {text.number(last.maximum)} at step {values[-1].step}"
            broken = next((f"not finite at step {value.step}" for value in values if value.summary.non_finite), "")
            rows.append((name, f"{last.dtype} {last.shape}", count(len(values), "value"), spread, broken))
        return rows

    def _table(self, rows: list[tuple[str, ...]], indent: str = "  ") -> list[str]:
        shown, more = self._some(rows, indent)
        if not self._everything:
            shown = [tuple(text.shortened(cell, 160) for cell in row) for row in shown]
        return columns(shown, indent) + more

    def _some(self, items: list[T], indent: str, limit: int = _SHOWN) -> tuple[list[T], list[str]]:
        """Returns the items to show, and a line that counts the rest if there are any."""
        if self._everything or len(items) <= limit + 1:
            return items, []
        return items[:limit], [f"{indent}and {len(items) - limit:,} more (tftrace show --all)"]


def _norm_rows(series: GradientSeries) -> list[tuple[str, ...]]:
    measured = [gradient for gradient in series.gradients if gradient.target is not None]
    if not measured:
        sources = series.site.sources
        return [(each.name, text.shape(each.shape), "None" if each.missing else "not measured") for each in sources]
    first, last = measured[0], measured[-1]
    first_norms, last_norms = first.norms, last.norms

    def is_healthy(name: str) -> bool:
        norm = last_norms[name]
        return norm is not None and math.isfinite(norm)

    rows: list[tuple[str, ...]] = [
        ("", "shape", f"step {first.step}", f"step {last.step}"),
        ("target", text.shape(last.target_shape), text.number(first.target), text.number(last.target)),
    ]
    # Trouble comes first, since a long table is cut short.
    for source in sorted(series.site.sources, key=lambda source: is_healthy(source.name)):
        at_first, at_last = text.number(first_norms[source.name]), text.number(last_norms[source.name])
        rows.append((source.name, text.shape(source.shape), at_first, at_last))
    return rows
