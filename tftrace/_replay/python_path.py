"""Explains why eager code and its own trace, run with the same kernels, give different results."""

from typing import Any, Callable, Optional

from tftrace._compat import functions
from tftrace._graphs import library
from tftrace._log.events import Location
from tftrace._replay import branches, finite_differences
from tftrace._replay.bench import Bench
from tftrace._replay.branches import Branch
from tftrace._replay.differences import ERROR, Gap, excerpt
from tftrace._replay.first_op import first_unmatched
from tftrace._replay.op_runner import RanOp
from tftrace._replay.outcome import GRADIENT, LOSS, Outcome
from tftrace._replay.subject import Subject
from tftrace._replay.trial import State
from tftrace._state import places, syntax
from tftrace._state.places import Owner, Spot
from tftrace._state.slots import MISSING
from tftrace._witness.traces import TraceFacts

_LIST_WRITES = ("TensorListSetItem", "TensorListScatter")
Judge = Callable[[Outcome], list[Gap]]


class Inquiry:
    def __init__(self, bench: Bench, subject: Subject, gaps: list[Gap], judge: Judge) -> None:
        self._bench, self._subject, self._gaps, self._judge = bench, subject, gaps, judge
        self._eager = bench.eager(subject, log=True)
        self._graph = bench.graph(subject, log=True)
        self._eager_op, self._graph_op = self._first_ops()

    def explain(self) -> None:
        if self._lost_attribute() or self._discarded_write():
            return
        tracing, fresh = retrace(self._bench, self._subject)
        again = fresh and self._bench.graph(self._subject, fresh)
        if again and not again.stop and self._judge(again):
            self._changed_since_tracing(again)
        else:
            self._other_path(tracing, confirmed=bool(again and not again.stop))

    def _first_ops(self) -> tuple[Optional[RanOp], Optional[RanOp]]:
        eager, graph, gap = self._eager, self._graph, self._gaps[0]
        if gap.role == ERROR:
            return eager.runner.failed, graph.runner.failed

        def key(outcome: Outcome) -> Optional[int]:
            if gap.handle is not None:
                return outcome.written[gap.handle][2] if gap.handle in outcome.written else None
            return outcome.results[gap.name].key

        return first_unmatched(eager, key(eager), graph), first_unmatched(graph, key(graph), eager)

    def _report(self, kind: str, variant: str, subject: str, location: Optional[Location], **details: Any) -> None:
        ops = {"eager_op": self._eager_op, "graph_op": self._graph_op}
        details["related"] = [*details.get("related", ()), *(op.location for op in ops.values() if op)]
        details.update({name: op.type for name, op in ops.items() if op})
        roles = {gap.role for gap in self._gaps}
        loss = self._eager.results.get("loss")
        if GRADIENT in roles and LOSS not in roles and loss is not None:
            details["same_loss"] = excerpt(loss.array)
            details.update(
                finite_differences.arbitrate(self._bench, self._subject, self._gaps, self._eager, self._graph)
            )
        self._bench.report(
            kind, variant, subject, location, gaps=self._gaps, step=self._subject.witness.step, **details
        )

    def _op_location(self) -> Optional[Location]:
        return next((op.location for op in (self._eager_op, self._graph_op) if op and op.location), None)

    def _lost_attribute(self) -> bool:
        bench, subject = self._bench, self._subject
        names = list(dict.fromkeys(name for name, _ in self._eager.attributes))
        if not names or self._judge(bench.eager(subject, strip=names)):
            return False
        for name in list(names):
            rest = [other for other in names if other != name]
            names = rest if rest and not self._judge(bench.eager(subject, strip=rest)) else names
        stripped = bench.eager(subject, strip=names, log=True)
        differing = branches.differing_branches(self._eager.lines, stripped.lines)
        branch = next((item for item in differing if self._leads_to_first_op(item)), None)
        branch = next((item for item in differing if names[0] in item.text), branch)
        where = places.locate(branch.spot) if branch else None
        crossed = [function for name, function in self._eager.attributes if name == names[0]]
        own = where if where and places.owner_of(where.file) is Owner.USER else None
        self._report(
            "mode-dependent-path",
            "attribute",
            names[0],
            own or self._op_location(),
            related=[where],
            boundary=functions.name_of(crossed[0]),
            condition=branch and branch.text,
        )
        return True

    def _discarded_write(self) -> bool:
        """An eager TensorArray is changed in place. In a graph, `write` only returns a changed one."""
        source = self._bench.program(self._bench.graph_of(self._subject)[0]).source
        for function in source.names():
            for node in library.unneeded_nodes(source.definition(function), _LIST_WRITES):
                if spot := _own_spot(source.stack(function, node.name)):
                    self._report("pruned-op", "tensor-array", "TensorArray.write", places.locate(spot))
                    return True
        return False

    def _changed_since_tracing(self, again: Outcome) -> None:
        """A new trace differs from the old one, through something that no guard saw."""
        bench, subject = self._bench, self._subject
        with bench.trial(subject) as trial:
            repeats = not bench.apart(bench.eager_in(trial, subject), bench.eager_in(trial, subject))
        location = self._op_location()
        text = location.source if location else bench.traced.event.function
        if not repeats and bench.traced.calls == 1:
            bench.skip("its Python answers differently each time, so its one call cannot be compared")
        elif not repeats:
            self._report("frozen-value", "unseen", text, location, calls=bench.traced.calls)
        elif bench.traced.event.observed or subject.witness.state:
            self._report("stale-state", "unseen", text, location)
        else:
            # The replay used today's Python state, which may have changed only after the last call.
            self._report("stale-state", "unseen", text, location, confirmed=False)

    def _other_path(self, tracing: Outcome, confirmed: bool) -> None:
        assert tracing.tracer is not None
        staged = [spot for spot in tracing.tracer.staged if places.owner_of(spot[0]) is Owner.USER]
        staged += [spot for step in self._graph.interpreter.control_flow if (spot := _own_spot(step.stack()))]
        differing = branches.differing_branches(self._eager.lines, tracing.lines) if confirmed else []
        differing = [item for item in differing if all(item.spot[:2] != spot[:2] for spot in staged)]
        own = [item for item in differing if places.owner_of(item.spot[0]) is Owner.USER]
        relevant = [item for item in [*own, *differing] if self._leads_to_first_op(item)]
        branch = next(iter([item for item in relevant if item in own] or own or relevant), None)
        zeros = self._zeros_for_none()
        if staged and (zeros or branch not in own or _inside(branch, staged)):
            related = [places.locate(branch.spot)] if branch and branch in own else []
            statement = places.locate(self._nearest(staged))
            variant = "zero-gradient" if zeros else "staged"
            changed = list(syntax.mutations_under(statement.file, statement.line))[:2] if not zeros else []
            related += [places.locate((statement.file, line, statement.function)) for _, line in changed]
            self._report(
                "control-flow",
                variant,
                statement.source,
                statement,
                related=related,
                sources=zeros or ", ".join(dict(changed)) or None,
                confirmed=confirmed,
            )
        elif branch:
            self._report_branch(branch, branch in own)
        elif sorted(_kinds(self._eager)) != sorted(_kinds(self._graph)):
            self._bench.skip("the two modes use different random ops, so their draws cannot be made the same")
        else:
            self._report_op(confirmed)

    def _report_op(self, confirmed: bool) -> None:
        location = self._op_location()
        stacks = [spot for op in (self._eager_op, self._graph_op) if op for spot in op.stack()]
        choices = [(text, places.locate(spot)) for text, spot in branches.inline_choices(stacks, self._eager.lines)]
        choices = [
            (text, at) for text, at in choices if location and (at.file, at.line) != (location.file, location.line)
        ]
        self._report(
            "mode-dependent-path" if confirmed and location else "unexplained",
            "op",
            location.source if location else self._gaps[0].name,
            location,
            related=[at for _, at in choices],
            origins="; ".join(text for text, _ in choices) or None,
            confirmed=confirmed,
        )

    def _report_branch(self, branch: Branch, is_own: bool) -> None:
        where = places.locate(branch.spot)
        related = [where, *(places.locate(spot) for spot in (branch.handler, *dict(branch.origins).values()) if spot)]
        self._report(
            "mode-dependent-path",
            "handler" if branch.handler else "branch",
            branch.text,
            where if is_own else self._op_location(),
            related=related,
            eager_took=branch.first_took,
            origins="; ".join(text for text, _ in branch.origins) or None,
            library=None if is_own else branch.spot[2],
        )

    def _leads_to_first_op(self, branch: Branch) -> bool:
        stacks = [spot for op in (self._eager_op, self._graph_op) if op for spot in op.stack()]
        return any((file, function) == (branch.spot[0], branch.spot[2]) for file, _, function in stacks)

    def _nearest(self, staged: list[Spot]) -> Spot:
        """The last tensor-dependent statement at or above the first op that differs."""
        at = self._op_location()
        above = [spot for spot in staged if at and spot[0] == at.file and spot[1] <= at.line]
        return max(above, key=lambda spot: spot[1]) if above else staged[0]

    def _zeros_for_none(self) -> Optional[str]:
        names = [
            name.removeprefix("gradient of ")
            for name, result in self._eager.results.items()
            if result.role == GRADIENT and result.array is None
            if name in self._graph.results and self._graph.results[name].array is not None
        ]
        return ", ".join(names[:4]) or None


def retrace(bench: Bench, subject: Subject) -> tuple[Outcome, Optional[tuple[Any, list[Any]]]]:
    """Traces the Python again, outside the user's caches. Gives what tracing did, and the graph with its inputs."""
    traced = bench.traced

    def trace() -> tuple[Any, list[Any]]:
        copy = functions.fresh_copy(traced.function) if not traced.stage else functions.as_function(subject.function)
        args, kwargs = subject.traced_signature()
        return subject.as_graph(copy.get_concrete_function(*args, **kwargs))

    with bench.trial(subject, before_tracing(traced)) as trial:
        return trial.python(trace, tracing=True)


def before_tracing(traced: TraceFacts) -> State:
    """Undoes what tracing wrote, but not what it added: a built layer needs the attributes that `build` gave it."""
    unbuilt = list(traced.unbuilt)
    return [(write.route, write.before) for write in traced.writes if write.before.value is not MISSING] + unbuilt


def _own_spot(stack: list[Spot]) -> Optional[Spot]:
    """The user's line, if it called TensorFlow directly: not through a library, and not for a gradient."""
    if any(function == "imperative_grad" for _, _, function in stack):
        return None
    spot = next((spot for spot in stack if places.owner_of(spot[0]) is not Owner.PLUMBING), None)
    return spot if spot and places.owner_of(spot[0]) is Owner.USER else None


def _inside(branch: Optional[Branch], staged: list[Spot]) -> bool:
    """Whether the branch lies in the body of a tensor-dependent statement, which is traced once."""
    return branch is not None and any(branches.contains(spot, branch.spot) for spot in staged)


def _kinds(outcome: Outcome) -> list[str]:
    return [f"{draw.type}{draw.shape}" for draw in outcome.runner.draws if not isinstance(draw, tuple)]
