"""Finds draws that repeat in one mode and not in the other, from the seeds that each mode gives its kernels."""

import itertools
from collections import Counter
from typing import Any, Optional

from tftrace._compat import internals
from tftrace._log.events import Call, Event, Location, Seeded
from tftrace._replay.bench import Bench
from tftrace._replay.op_runner import Draw
from tftrace._replay.outcome import Outcome
from tftrace._replay.subject import Subject
from tftrace._state import places

_UNSEEDED = (0, 0)
# A second trace, as for a short last batch, is everyday use.
_RESTARTS = 3
_unique = itertools.count()


def examine(bench: Bench, subject: Subject, graph: Outcome, events: list[Event]) -> None:
    drawn = [draw for draw in graph.runner.draws if isinstance(draw, Draw)]
    if not drawn:
        return
    with bench.trial(subject) as trial:
        trial.set_seed(next((draw.seeds[0] for draw in drawn if draw.seeds != _UNSEEDED), None))
        runs = [bench.eager_in(trial, subject).runner.draws for _ in range(2)]
    traced = bench.traced
    eager = _streams(runs)
    if any(len(run) != len(drawn) for run in eager):
        return
    # A dataset, and the function of one, gets new kernels for each pass over it.
    restarts = [traced.event.for_dataset or draw.type == "Shuffle" for draw in drawn]
    in_graph = _streams([drawn, drawn])
    in_graph[1] = [a if restart and d.seeds != _UNSEEDED else b for a, b, restart, d in zip(*in_graph, restarts, drawn)]
    is_repeated = traced.passes > 1 if traced.event.for_dataset else traced.calls > 1
    reseeded = next((places.locate(item) for item in runs[0] if not isinstance(item, Draw)), None)

    def report(
        variant: str, draw: Draw, at: Optional[Location] = None, also: Optional[Location] = None, **facts: Any
    ) -> None:
        line = places.user_location(draw.stack)
        bench.report("random-seed", variant, draw.type, at or line, related=[line, also], calls=traced.calls, **facts)

    for index, draw in enumerate(drawn if is_repeated else ()):
        eager_repeats, graph_repeats = eager[0][index] == eager[1][index], in_graph[0][index] == in_graph[1][index]
        if eager_repeats and not graph_repeats:
            return report("seed-inside", draw, reseeded)
        if graph_repeats and not eager_repeats:
            return report("every-pass", draw, seeds=draw.seeds)
    for first, second in itertools.combinations(range(min(len(drawn), 256)), 2) if not bench.uses_xla(subject) else ():
        in_eager, in_both = eager[0][first] == eager[0][second], in_graph[0][first] == in_graph[0][second]
        if in_eager != in_both:
            lines = [_callers(drawn[first], drawn[second]), _callers(drawn[second], drawn[first])]
            if in_eager:
                return report("seed-inside", drawn[second], reseeded)
            return report(
                "shared-seed", drawn[second], also=lines[1], seeds=drawn[first].seeds, first=lines[0] and lines[0].line
            )
    siblings = _traces_sharing_a_stream(bench, subject) if eager[0] != eager[1] else 0
    if siblings >= _RESTARTS and drawn[0].seeds != _UNSEEDED:
        return report("every-trace", drawn[0], seeds=drawn[0].seeds, traces=siblings)
    between = _seeds_between_calls(events, traced.event.id)
    for draw in drawn:
        values = [event.seed for event in between]
        follows_seed = draw.seeds[0] != internals.SEED_WITHOUT_GLOBAL_SEED
        if draw.seeds != _UNSEEDED and follows_seed and len(set(values)) > 1 and not bench.uses_xla(subject):
            return report("seed-outside", draw, between[-1].location, traced=draw.seeds[0], later=values[-1])
        if (
            (draw.seeds == _UNSEEDED or bench.uses_xla(subject))
            and len(values) > len(set(values))
            and None not in values
        ):
            variant = "seed-under-xla" if bench.uses_xla(subject) else "seed-too-late"
            return report(variant, draw, between[-1].location, later=values[-1])
    return None


def _traces_sharing_a_stream(bench: Bench, subject: Subject) -> int:
    """How many traces of the function give their random ops the same seeds and shapes as this one."""

    def kernels(traced: Any) -> list[Any]:
        source = bench.program(traced.concrete).source
        found = [(name, node) for name, node in source.nodes() if "seed2" in node.attr]
        ops = [source.op(name, node.name) for name, node in found]
        shapes = [op and str(op.outputs[0].shape) for op in ops]
        return [(node.attr["seed"].i, node.attr["seed2"].i, shape) for (_, node), shape in zip(found, shapes)]

    called = [o for o in bench.recorded.traces if o.witnesses and o.event.function_id == bench.traced.event.function_id]
    return 0 if bench.uses_xla(subject) else list(map(kernels, called)).count(kernels(bench.traced))


def _streams(runs: list[list[Any]]) -> list[list[Any]]:
    """For each draw, its place in its stream: equal places give equal numbers."""
    positions: Counter[Any] = Counter()
    places_by_run = []
    for run in runs:
        found: list[Any] = []
        for item in run:
            if not isinstance(item, Draw):
                # set_seed drops every kernel.
                positions.clear()
            elif item.seeds == _UNSEEDED:
                found.append(next(_unique))
            else:
                found.append(
                    (item.type, item.shape, item.seeds, positions[item.kernel] if item.type != "Shuffle" else 0)
                )
                positions[item.kernel] += 1
        places_by_run.append(found)
    return places_by_run


def _callers(draw: Draw, other: Draw) -> Optional[Location]:
    """The user's line that tells one draw from another made by the same helper."""
    return places.user_location(spot for spot in draw.stack if spot not in other.stack)


def _seeds_between_calls(events: list[Event], trace: int) -> list[Seeded]:
    """The last `set_seed` before each call of the trace that had one."""
    found, latest = [], None
    for event in events:
        if isinstance(event, Seeded):
            latest = event
        elif isinstance(event, Call) and event.trace == trace and latest is not None:
            found.append(latest)
            latest = None
    return found
