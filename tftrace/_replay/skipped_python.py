"""Python that runs on every eager call and only once in a graph: impure calls and writes to lasting state."""

from collections.abc import Iterable
from typing import Any, Optional

from tftrace._compat import tensors
from tftrace._log.events import Location
from tftrace._replay.bench import Bench
from tftrace._replay.differences import Gap
from tftrace._replay.op_runner import PYTHON_CALLS
from tftrace._replay.outcome import Outcome
from tftrace._replay.stops import Stop
from tftrace._replay.subject import Subject
from tftrace._state import impure, places, syntax
from tftrace._state.observer import Impurity, Write
from tftrace._state.places import Spot
from tftrace._state.saved import Saved

# A draw may matter only now and then, as in `if random.random() < 0.05`, so a small function gets many runs.
_FEWEST_RUNS, _MOST_RUNS, _MOST_OPS = 12, 200, 15_000
_LATER_SECONDS = 4321.7


def runs_more_than_traced(bench: Bench) -> bool:
    return bench.traced.calls > 1 or bench.traced.event.for_dataset


def examine_stop(bench: Bench, subject: Subject, stop: Stop) -> None:
    """Eager code reached for an iterator or a file. If the graph does not, that is the divergence."""
    bench.skip(f"the replay stopped because {stop.reason}" + (f" ({stop.spot[0]}:{stop.spot[1]})" if stop.spot else ""))
    if not stop.source or not stop.spot:
        return
    loop = _loop_around(bench, stop.spot) if stop.source == impure.ITERATOR else None
    if not (loop or runs_more_than_traced(bench)) or bench.graph(subject).stop:
        return
    location = places.locate(stop.spot)
    known = next((item for item in bench.traced.impurities if item.spot[:2] == stop.spot[:2]), None)
    text, calls = known.text if known else location.source, bench.traced.calls
    if stop.source == impure.ITERATOR:
        _report_frozen(bench, Impurity(stop.source, text, stop.spot, None))
    elif places.owner_of(stop.spot[0]) is places.Owner.USER:
        bench.report("lost-side-effect", "outside", text, location, calls=calls)


def examine_impurities(bench: Bench, subject: Subject, first: Outcome) -> bool:
    """Whether eager calls differ among themselves, which makes any other comparison meaningless."""
    assert first.tracer is not None
    candidates = {(item.text, item.spot): item for item in bench.traced.impurities}
    candidates.update(first.tracer.observer.impurities)
    ran = [item for item in candidates.values() if item.spot[:2] in first.lines]
    if ran and bench.holds_any(subject, PYTHON_CALLS):
        # The body of a py_function runs on every call of the graph too.
        in_graph = bench.graph(subject).lines
        ran = [item for item in ran if not _ran(item.spot[:2], in_graph)]
    guilty: list[Impurity] = []
    gaps: list[Gap] = []
    if clocks := [item for item in ran if item.source == impure.CLOCK]:
        with bench.sandbox.clock_moved(_LATER_SECONDS):
            gaps = bench.apart(bench.eager(subject), first)
        guilty = clocks if gaps else []
    if not guilty and (draws := [item for item in ran if item.source != impure.CLOCK]):
        with bench.trial(subject) as trial:
            for _ in range(min(_MOST_RUNS, max(_FEWEST_RUNS, _MOST_OPS // (first.runner.count + 1)))):
                if gaps := bench.apart(bench.eager_in(trial, subject), first):
                    guilty = draws
                    break
    for item in candidates.values():
        if item not in guilty:
            bench.clear("frozen-value", item.text)
    if guilty and (_loop_around(bench, guilty[0].spot) or runs_more_than_traced(bench)):
        _report_frozen(bench, *guilty, gaps=bench.apart(first, bench.graph(subject)) or gaps)
    elif guilty:
        bench.skip(f"{guilty[0].text} answers differently each time, so its one call cannot be compared")
    return bool(guilty)


def _loop_around(bench: Bench, spot: Spot) -> Optional[Location]:
    return bench.traced.loops.get(spot[:2])


def _report_frozen(bench: Bench, item: Impurity, *others: Impurity, gaps: Iterable[Gap] = ()) -> None:
    loop = _loop_around(bench, item.spot)
    related = [loop, *(places.locate(other.spot) for other in others)]
    facts: dict[str, Any] = {"calls": bench.traced.calls, "loop": loop and loop.source}
    variant = item.source if runs_more_than_traced(bench) else "in-loop"
    bench.report("frozen-value", variant, item.text, places.locate(item.spot), related=related, gaps=gaps, **facts)


def _ran(line: tuple[str, int], lines: dict[tuple[str, int], None]) -> bool:
    return any((line[0], number) in lines for number in syntax.statement_lines(*line))


def examine_writes(bench: Bench, subjects: list[Subject]) -> None:
    traced = bench.traced
    writes = traced.writes if traced.event.observed else _writes_seen_eagerly(bench, subjects[0])
    for write in {(write.access.path, write.access.location): write for write in writes}.values():
        _examine_write(bench, subjects, write)


def _writes_seen_eagerly(bench: Bench, subject: Subject) -> list[Write]:
    """For a trace older than the block. What a py_function writes, the graph writes too."""
    graph = bench.graph(subject)
    with bench.trial(subject) as trial:
        tracer = bench.eager_in(trial, subject).tracer
        assert tracer is not None
        writes = tracer.observer.conclude(tensors.is_eager, lambda _: None)[1]
    return [
        write for write in writes if not _ran((write.access.location.file, write.access.location.line), graph.lines)
    ]


def _examine_write(bench: Bench, subjects: list[Subject], write: Write) -> None:
    access, traced = write.access, bench.traced
    line = (access.location.file, access.location.line)
    facts: dict[str, Any] = {"before": access.before, "traced": access.value, "calls": traced.calls}
    skipped_somewhere, overwritten = False, False
    for subject in subjects:
        with bench.trial(subject) as trial:
            values = [_text(write)]
            outcomes = []
            for _ in range(2):
                outcomes.append(bench.eager_in(trial, subject))
                values.append(_text(write))
        if any(outcome.stop for outcome in outcomes):
            return
        skipped_somewhere = skipped_somewhere or line not in outcomes[0].lines
        overwritten = overwritten or values[0] != values[1]
        if values[1] != values[2] and (runs_more_than_traced(bench) or access.under):
            variant = "branch-write" if _under_condition(write) else "tensor" if access.holds_tensor else "count"
            kind = "control-flow" if _under_condition(write) else "lost-side-effect"
            facts.update(start=values[0][0], once=values[1][0], twice=values[2][0])
            gaps = bench.apart(outcomes[1], outcomes[0])
            bench.report(kind, variant, access.path, access.location, related=[access.under], gaps=gaps, **facts)
            return
    if _under_condition(write) and skipped_somewhere and access.before != access.value:
        bench.report("control-flow", "branch-write", access.path, access.location, related=[access.under], **facts)
    elif runs_more_than_traced(bench) and (gaps := _first_call_differs(bench, subjects[0], write)):
        bench.report("lost-side-effect", "first-call", access.path, access.location, gaps=gaps, **facts)
    elif overwritten and access.read_outside and not _set_or_read_elsewhere(bench, write):
        variant = "tensor" if access.holds_tensor else "latest"
        bench.report("lost-side-effect", variant, access.path, access.location, related=[access.read_outside], **facts)
    else:
        bench.clear("lost-side-effect", access.path)


def _set_or_read_elsewhere(bench: Bench, write: Write) -> bool:
    """The reader may be another traced function, or may follow an eager call, which does store a real tensor."""
    reader = write.access.read_outside
    if reader is not None and (reader.file, reader.function) in bench.recorded.traced_functions:
        return True
    held = [saved for witness in bench.traced.witnesses for route, saved in witness.state if route is write.route]
    return any(tensors.is_eager(leaf) for saved in (*held, write.route.save()) for leaf in saved.leaves())


def _first_call_differs(bench: Bench, subject: Subject, write: Write) -> list[Any]:
    """The graph acts for ever as the call that found the old value; eagerly only the first call does."""
    with bench.trial(subject, [(write.route, write.before)]) as trial:
        first, second = bench.eager_in(trial, subject), bench.eager_in(trial, subject)
    return [] if first.error or first.stop else bench.apart(second, first)


def _under_condition(write: Write) -> bool:
    under = write.access.under
    return under is not None and not syntax.is_loop(under.file, under.line)


def _text(write: Write) -> tuple[str, Any]:
    """A description, and something that is equal for equal values, tensors included."""
    saved = write.route.save()
    held = [tensors.host_view(leaf).tobytes() for leaf in saved.leaves() if tensors.is_eager(leaf)]
    return _describe(saved), (held, len(saved.leaves())) if held else saved.comparable()


def _describe(saved: Saved) -> str:
    if tensors.is_eager(saved.value):
        return Saved(tensors.host_view(saved.value)).describe().removeprefix("array ")
    count = sum(map(tensors.is_eager, saved.leaves()))
    return f"{count} tensor{'s' * (count > 1)}" if count else saved.describe()
