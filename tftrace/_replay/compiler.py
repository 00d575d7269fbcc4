"""Compares the real graph with the same graph interpreted, and finds the compiler stage behind a difference."""

import re
from typing import Any, Callable, Optional

from tftrace._graphs import library
from tftrace._replay import differences
from tftrace._replay.bench import Bench
from tftrace._replay.compiled import EVERY_PASS, PASSES, CompiledCopy, config_without
from tftrace._replay.differences import ERROR, Gap
from tftrace._replay.op_runner import PYTHON_CALLS
from tftrace._replay.outcome import Outcome
from tftrace._replay.rewritten_op import rewritten_ops
from tftrace._replay.stops import Stop
from tftrace._replay.subject import Subject
from tftrace._state import places


class CompilerCheck:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._pins: Optional[dict[Any, list[Any]]] = None
        self._copies: dict[Any, CompiledCopy] = {}

    def examine(self, subject: Subject, interpreted: Outcome) -> tuple[list[Gap], list[Gap]]:
        """All gaps between the two, and those beyond rounding, for which it has reported a cause."""
        bench = self._bench
        self._report_pruned_python(subject, interpreted)
        interpreted = self._pinned(subject, interpreted)
        judge = bench.judge(subject, interpreted, pins=self._pins)
        real = self._run(subject, interpreted)
        every = differences.all_gaps(real, interpreted, bench.names)
        if self._loss_scale_overflowed(subject, every):
            raise Stop("rounding made a loss scale overflow in one mode only, which then skipped its update")
        gaps = [_swapped(gap) for gap in judge(real)]
        if gaps:
            self._explain(subject, interpreted, real, gaps, judge)
        return every, gaps

    def _report_pruned_python(self, subject: Subject, interpreted: Outcome) -> None:
        """A Python call whose result nothing uses was there for its effect."""
        bench = self._bench
        source = bench.program(bench.graph_of(subject)[0]).source
        for function, name in interpreted.interpreter.unrepeatable:
            node = next(node for node in source.definition(function).node_def if node.name == name)
            if node.op in PYTHON_CALLS and name not in library.needed_nodes(source.definition(function)):
                bench.report("pruned-op", "python", node.op, places.user_location(source.stack(function, name)))

    def _pinned(self, subject: Subject, interpreted: Outcome) -> Outcome:
        """One set of draws serves every witness that it fits, so that the copy is compiled once."""
        seen = interpreted.interpreter.unrepeatable
        fresh = {node: runs[0] for node, runs in seen.items()}
        if any(_shapes(run) != _shapes(runs[0]) for runs in seen.values() for run in runs):
            raise Stop("one random op draws tensors of several shapes in a call")
        reusable = self._pins is not None and {n: _shapes(v) for n, v in self._pins.items()} == {
            n: _shapes(v) for n, v in fresh.items()
        }
        if not reusable:
            self._pins, self._copies = fresh, {}
        exact = not fresh or (not reusable and all(len(runs) == 1 for runs in seen.values()))
        return interpreted if exact else self._bench.graph(subject, pins=self._pins)

    def _run(self, subject: Subject, interpreted: Outcome, xla: bool = True, without: tuple[str, ...] = ()) -> Outcome:
        bench = self._bench
        concrete, inputs = bench.graph_of(subject)
        key = (id(concrete), xla, without)
        if key not in self._copies:
            self._copies[key] = CompiledCopy(bench.program(concrete).source, self._pins or {}, xla)
        served, config = interpreted.runner.served, config_without(without)
        if bench.traced.reads_iterator and not served:
            raise Stop("no batch was read from its iterator")
        with bench.trial(subject) as trial:
            return trial.compiled(
                lambda: self._copies[key].run(inputs, served, subject.feed.ends, config), concrete, inputs
            )

    def _loss_scale_overflowed(self, subject: Subject, gaps: list[Gap]) -> bool:
        return self._bench.traced.scales_loss and any(
            re.search(r"(dynamic|loss)_scale afterwards", gap.name) for gap in gaps
        )

    def _explain(
        self,
        subject: Subject,
        interpreted: Outcome,
        real: Outcome,
        gaps: list[Gap],
        judge: Callable[[Outcome], list[Gap]],
    ) -> None:
        bench = self._bench
        source = bench.program(bench.graph_of(subject)[0]).source
        xla_is_guilty = bench.uses_xla(subject) and not judge(self._run(subject, interpreted, xla=False))
        details: dict[str, Any] = {"gaps": gaps, "step": subject.witness.step, "call": subject.witness.call}
        failed = interpreted.runner.failed
        if gaps[0].role == ERROR and failed is not None:
            variant = "skips-error" if xla_is_guilty else "error"
            bench.report("xla" if xla_is_guilty else "pruned-op", variant, failed.type, failed.location, **details)
            return
        if gaps[0].role == ERROR:
            named = re.findall(r"\{\{node ([^}]+)\}\}", str(real.error))
            found = [(f, node) for f, node in source.nodes() if any(name.endswith(node.name) for name in named[:1])]
            function, node = max(found, key=lambda pair: len(pair[1].name), default=(None, None))
            location = places.user_location(source.stack(function, node.name)) if function and node else None
            kind = "xla" if xla_is_guilty else "unexplained"
            bench.report(kind, "raises", node.op if node else "the graph", location, confirmed=xla_is_guilty, **details)
            return
        if (
            not xla_is_guilty
            and bench.uses_xla(subject)
            and judge(self._run(subject, interpreted, True, (EVERY_PASS,)))
        ):
            # Switching a pass off would not help while XLA is on.
            xla_is_guilty = details["also_without"] = True
        guilty = (
            "" if xla_is_guilty else _guilty_passes(lambda off: not judge(self._run(subject, interpreted, False, off)))
        )
        logged = bench.graph(subject, log=True, pins=self._pins)
        gap = gaps[0]
        key = logged.results[gap.name].key if gap.handle is None else logged.written.get(gap.handle, (None,) * 3)[2]
        ops = rewritten_ops(logged.flow, key, xla_is_guilty, bench.sandbox.check)
        last = ops[-1] if ops else logged.flow.producers.get(key or 0)
        feeding = [logged.flow.producers.get(given) for given in last.inputs] if last and len(ops) == 1 else []
        details["related"] = [op.location for op in [*reversed(ops), *feeding] if op and op.type != "Const"]
        details["ops"] = ", ".join(op.type for op in ops) or None
        details["inputs"] = _special_inputs(ops[0]) if ops else None
        location = last.location if last else None
        name = ops[-1].type if ops else bench.traced.event.function
        if xla_is_guilty:
            bench.report("xla", "value", name, location, **details)
        else:
            confirmed = bool(guilty or ops)
            kind = "graph-rewrite" if confirmed else "unexplained"
            bench.report(kind, "value", name, location, confirmed=confirmed, grappler_pass=guilty or None, **details)


def _guilty_passes(agrees_without: Callable[[tuple[str, ...]], bool]) -> str:
    """The fewest passes that must be off. Two passes can each make the same rewrite."""
    if not agrees_without((EVERY_PASS,)):
        return ""
    single = next((name for name in PASSES if agrees_without((name,))), None)
    if single or not agrees_without(PASSES):
        return single or EVERY_PASS
    needed: tuple[str, ...] = PASSES
    for name in PASSES:
        rest = tuple(other for other in needed if other != name)
        needed = rest if agrees_without(rest) else needed
    return " ".join(needed)


def _special_inputs(op: Any) -> Optional[str]:
    """Compilers differ most in how they treat NaN and Inf."""
    return differences.non_finite_word(op.input_values)


def _shapes(values: list[Any]) -> list[Any]:
    return [tuple(value.shape) for value in values]


def _swapped(gap: Gap) -> Gap:
    """The interpreted run stands for eager, so it comes first."""
    gap.first, gap.second = gap.second, gap.first
    gap.texts = gap.texts and (gap.texts[1], gap.texts[0])
    return gap
