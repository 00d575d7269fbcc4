"""What the experiments on one trace share: ways to run it, and a place to write what they find."""

import contextlib
from collections.abc import Container, Iterable, Iterator
from typing import Any, Callable, Optional

from tftrace._compat import functions, pipelines, tensors
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._log.events import Event, Location
from tftrace._log.evidence import Cleared, Evidence, NotReplayed
from tftrace._replay import differences
from tftrace._replay.differences import Gap
from tftrace._replay.interpreter import Program
from tftrace._replay.noise import Noise
from tftrace._replay.outcome import Outcome
from tftrace._replay.sandbox import Sandbox
from tftrace._replay.stops import Stop
from tftrace._replay.subject import Subject, subject_of
from tftrace._replay.trial import State, Trial
from tftrace._state.saved import Saved
from tftrace._witness.calls import Witness
from tftrace._witness.recorded import Recorded
from tftrace._witness.traces import TraceFacts

_MOST_DIFFERENCES = 3


class Bench:
    def __init__(self, sandbox: Sandbox, traced: TraceFacts, recorded: Recorded, emit: Callable[[Event], None]) -> None:
        self.sandbox, self.traced, self.emit = sandbox, traced, emit
        self.recorded = recorded
        self.spoiled: list[Witness] = []
        names = dict(recorded.variable_names)
        self.names = {tensors.key_of(part.handle): tensors.variable_name(part) for part in traced.variables} | names
        self.found: list[Evidence] = []
        self.ops_run = 0
        self._subjects: dict[Witness, Subject] = {}
        self._programs: dict[int, tuple[Any, Program]] = {}

    def subject(self, witness: Witness) -> Subject:
        if witness not in self._subjects:
            subject = self._subjects[witness] = subject_of(self.traced, witness, self.names)
            error = self.eager(subject).error if subject.has_loose_arguments else None
            if isinstance(error, (TypeError, AttributeError)) and self.traced.concrete is not None:
                self._subjects[witness] = subject.with_tensor_arguments()
        return self._subjects[witness]

    @contextlib.contextmanager
    def trial(self, subject: Subject, state: State = ()) -> Iterator[Trial]:
        """From the witness's variables, with what the trace read as it was when traced, unless `state` differs."""
        traced, witness = self.traced, subject.witness
        held: dict[Any, Saved] = dict(traced.models)
        held.update(witness.state)
        held.update((guard.route, guard.traced) for guard in traced.reads)
        # A tensor that tracing left in Python state is of no use to eager code.
        held.update((write.route, write.before) for write in traced.writes if write.access.holds_tensor)
        changed = dict(state)
        ordered = [*((route, saved) for route, saved in held.items() if route not in changed), *changed.items()]
        roots = [subject.function, getattr(subject.function, "python_function", None), traced.instance]
        roots += [pipelines.user_function(traced.stage[0])] if traced.stage else []
        trial = Trial(self.sandbox, subject.feed, subject.random_draws, roots)
        with trial.entered(witness.variables or (), ordered):
            yield trial

    def eager_in(self, trial: Trial, subject: Subject, **options: Any) -> Outcome:
        outcome = trial.python(lambda: subject.call(subject.function), **options)[0]
        self.ops_run += outcome.runner.count
        return outcome

    def eager(self, subject: Subject, state: State = (), **options: Any) -> Outcome:
        with self.trial(subject, state) as trial:
            return self.eager_in(trial, subject, **options)

    def graph_of(self, subject: Subject) -> tuple[Any, list[Any]]:
        if subject.graph is None:
            with self.trial(subject) as trial:
                outcome, subject.graph = trial.python(lambda: subject.as_graph(self.traced.concrete), tracing=True)
            if subject.graph is None:
                raise outcome.stop or Stop(f"its gradient could not be traced: {outcome.error}")
        return subject.graph

    def program(self, concrete: Any) -> Program:
        if id(concrete) not in self._programs:
            self._programs[id(concrete)] = concrete, Program(Library(functions.atomic_of(concrete)))
        return self._programs[id(concrete)][1]

    def uses_xla(self, subject: Subject) -> bool:
        source = self.program(self.graph_of(subject)[0]).source
        return any(library.is_compiled(source.definition(name)) for name in source.names())

    def holds_any(self, subject: Subject, op_types: Container[str]) -> bool:
        return any(node.op in op_types for _, node in self.program(self.graph_of(subject)[0]).source.nodes())

    def graph(self, subject: Subject, other: Optional[tuple[Any, list[Any]]] = None, **options: Any) -> Outcome:
        """The trace, interpreted."""
        concrete, inputs = other or self.graph_of(subject)
        with self.trial(subject) as trial:
            outcome = trial.interpret(self.program(concrete), concrete, inputs, **options)
        self.ops_run += outcome.runner.count
        return outcome

    def judge(self, subject: Subject, graph: Outcome, **options: Any) -> Callable[[Outcome], list[Gap]]:
        """Gives the gaps beyond rounding between an outcome and the interpreted graph."""
        noisy: dict[int, Outcome] = {}

        def noisy_run(noise: Noise, index: int) -> Outcome:
            if index not in noisy:
                noisy[index] = self.graph(subject, noise=noise, **options)
            return noisy[index]

        return lambda other: differences.beyond_rounding(
            differences.all_gaps(other, graph, self.names), graph, noisy_run
        )

    def apart(self, first: Outcome, second: Outcome) -> list[Gap]:
        """For two runs in one mode, which share their kernels and so their rounding."""
        return differences.above_floor(differences.all_gaps(first, second, self.names, effects=True))

    def report(
        self,
        kind: str,
        variant: str,
        subject: str,
        location: Optional[Location],
        *,
        related: Iterable[Optional[Location]] = (),
        gaps: Iterable[Gap] = (),
        confirmed: bool = True,
        step: int = 0,
        **facts: Any,
    ) -> None:
        event = self.traced.event
        location = location or event.call_site or event.definition
        evidence = Evidence(
            kind,
            variant,
            subject,
            event.function,
            event.id,
            location,
            tuple(dict.fromkeys(place for place in related if place and place != location))[:4],
            {name: str(value) for name, value in facts.items() if value is not None},
            tuple(gap.difference() for gap in _varied(list(gaps))),
            confirmed,
            step,
        )
        self.found.append(evidence)
        self.emit(evidence)

    def clear(self, kind: str, subject: str) -> None:
        self.emit(Cleared(kind, self.traced.event.id, subject))

    def skip(self, reason: str) -> None:
        self.emit(NotReplayed(self.traced.event.function, reason))


def _varied(gaps: list[Gap]) -> list[Gap]:
    """One of each role, the smallest tensor of each, which is the easiest to read."""
    by_role: dict[str, Gap] = {}
    for gap in gaps:
        best = by_role.setdefault(gap.role, gap)
        if gap.role == "gradient" and _size(gap) < _size(best):
            by_role[gap.role] = gap
    chosen = [gap for gap in by_role.values() if gap.role != "loss" or not _repeats(gap, by_role.get("output"))]
    return chosen[:_MOST_DIFFERENCES]


def _size(gap: Gap) -> int:
    return 0 if gap.first.array is None else gap.first.array.size


def _repeats(gap: Gap, other: Optional[Gap]) -> bool:
    return other is not None and (gap.size, gap.scale) == (other.size, other.scale)
