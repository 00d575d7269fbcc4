"""The events of a run, grouped the way that the views show them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Optional, TypeVar

from tftrace._log.events import Call, Event, Gradient, GradientSite, Location, Progress, Trace, Update, Value
from tftrace._render import text

E = TypeVar("E", bound=Event)


@dataclass
class Function:
    """One tf.function of a log, with its traces."""

    name: str
    definition: Optional[Location]
    traces: list[Trace] = field(default_factory=list)

    @property
    def is_plumbing(self) -> bool:
        """A library's own function that is traced for tf.data or inside another, and is not the user's concern."""
        return not any(
            trace.user_defined or trace.failure or (trace.parent is None and not trace.for_dataset)
            for trace in self.traces
        )


@dataclass
class GradientSeries:
    """The gradients from one line for one set of sources, however often that line was traced."""

    site: GradientSite
    gradients: list[Gradient] = field(default_factory=list)

    @property
    def title(self) -> str:
        where = f" at {text.place(self.site.location)}" if self.site.location else ""
        replica = "" if self.site.replica is None else f", replica {self.site.replica}"
        return f"gradient of {text.counted(len(self.site.sources), 'source')}{where}{replica}"


class Outline:
    """The functions and totals of one log, which the overview and the page both show."""

    def __init__(self, events: list[Event]) -> None:
        self.events = events
        self._by_type: defaultdict[type, list] = defaultdict(list)
        for event in events:
            self._by_type[type(event)].append(event)
        self.traces = {trace.id: trace for trace in self.of(Trace)}
        # A part of a log also holds earlier traces, which say nothing of where the part begins.
        steps = [event.step for kind in (Call, Gradient, Update, Value) for event in self._by_type[kind]]
        self.first_step, self.last_step = min(steps, default=0), max(steps, default=0)
        self.eager_calls = Counter(call.function for call in self.of(Call) if call.eager)
        self.calls_by_trace = self._count_calls()

    def of(self, event_type: type[E]) -> list[E]:
        return self._by_type[event_type]

    def functions(self) -> list[Function]:
        functions: dict[tuple[str, Optional[Location]], Function] = {}
        for trace in self.of(Trace):
            key = (trace.function, trace.definition)
            functions.setdefault(key, Function(*key)).traces.append(trace)
        return sorted(functions.values(), key=lambda function: function.is_plumbing)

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
        updates = self.of(Update)
        counts = {
            "step": max((update.step + 1 - self.first_step for update in updates), default=0),
            "function": len(self.functions()),
            "trace": len(self.of(Trace)),
            "call": sum(self.calls_by_trace.values()) + sum(self.eager_calls.values()),
            "gradient": len(self.of(Gradient)),
        }
        return ", ".join(text.counted(count, noun) for noun, count in counts.items())

    def _count_calls(self) -> Counter[int]:
        """Counts the calls that the log holds, unless it was thinned and has the exact totals."""
        calls = Counter(call.trace for call in self.of(Call) if call.trace is not None and not call.eager)
        if self.first_step == 0:
            for progress in self.of(Progress)[-1:]:
                calls |= Counter(progress.calls_by_trace)
        return calls
