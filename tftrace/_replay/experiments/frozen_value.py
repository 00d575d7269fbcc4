"""frozen-value: runs a call several times eagerly, to see whether its Python answers differently."""

from collections.abc import Iterable
from typing import Optional

from tftrace._compat import python_calls
from tftrace._log import causes
from tftrace._log.causes import Cause
from tftrace._log.events import Location
from tftrace._log.evidence import Difference, Observation, Obstacle
from tftrace._log.kinds import Kind
from tftrace._replay.experiments.python_mismatch import PythonMismatch
from tftrace._replay.experiments.reporter import Reporter, shown
from tftrace._replay.limits import Stop
from tftrace._replay.outcomes.comparison import Mismatch
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.executors import EagerPython
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._replay.running.replayer import Replayer
from tftrace._state import impure, places
from tftrace._state.observer import ImpureCall
from tftrace._state.places import Spot

# A draw may matter only now and then, as in `if random.random() < 0.05`, so a small function gets many runs.
_FEWEST_RUNS, _MOST_RUNS, _MOST_OPS = 12, 200, 15_000
_LATER_SECONDS = 4321.7


def impure_calls(replayer: Replayer, reporter: Reporter, call: PreparedCall, first: Outcome) -> bool:
    """Reports a call that makes eager runs differ among themselves, and says whether they do.

    None of them can then be compared with the graph.
    """
    trace = replayer.trace
    candidates = {(item.text, item.spot): item for item in (*trace.impurities, *trace.library_impurities)}
    candidates.update(first.python.observer.impurities)
    ran = [item for item in candidates.values() if item.spot[:2] in first.python.lines]
    if ran and replayer.holds_any(call, python_calls.OPS):
        # The body of a py_function runs on every call of the graph too.
        in_graph = replayer.interpreted(call).python
        ran = [item for item in ran if not in_graph.ran_statement_at(item.spot[:2])]
    guilty = [item for item in ran if item.source == impure.CLOCK]
    found = _at_a_later_time(replayer, call, first) if guilty else []
    if not found:
        guilty = [item for item in ran if item.source != impure.CLOCK]
        found = _in_further_runs(replayer, call, first, guilty) if guilty else []
    for item in candidates.values():
        if not found or item not in guilty:
            reporter.clear(Kind.FROZEN_VALUE, item.text)
    if not found:
        return False
    item, *others = guilty
    if trace.is_reused or item.spot[:2] in trace.loops:
        differences = shown(replayer.apart(call, first, replayer.interpreted(call)) or found)
        related = [places.locate(other.spot) for other in others]
        _report(reporter, call, item.text, item.source, item.spot, related, differences)
    else:
        reason = f"{item.text} answers differently each time, so its one call cannot be compared"
        reporter.leave_out(Obstacle.UNREPEATABLE, reason, item.spot)
    return True


def _at_a_later_time(replayer: Replayer, call: PreparedCall, first: Outcome) -> list[Mismatch]:
    with replayer.sandbox.clock_moved(_LATER_SECONDS):
        return replayer.apart(call, replayer.eager(call), first)


def _in_further_runs(replayer: Replayer, call: PreparedCall, first: Outcome, items: list[ImpureCall]) -> list[Mismatch]:
    # What the function writes is put back after each run, or a counter would get an idle draw blamed. An iterator of
    # the user's own moves on by such a write.
    only_draws = all(item.source == impure.RANDOM for item in items)
    runs = min(_MOST_RUNS, max(_FEWEST_RUNS, _MOST_OPS // (first.ops.count + 1)))
    with replayer.scope(call) as scope:
        # A replay draws from private streams in place of the global ones.
        generators = [*(item.receiver for item in items), *replayer.sandbox.streams.generators]
        before = list(map(impure.generator_state, generators))
        for _ in range(runs):
            outcome = EagerPython(call).run(scope)
            if only_draws:
                scope.undo_writes()
            if found := replayer.apart(call, outcome, first):
                return found
            if None not in before and before == list(map(impure.generator_state, generators)):
                # Their lines ran and the draws did not, as in `draw() if noisy else 0`.
                break
    return []


def advanced_iterator(replayer: Replayer, reporter: Reporter, call: PreparedCall, stop: Stop) -> None:
    """Reports an iterator that eager code was about to advance when it was stopped, if the graph runs without it."""
    trace = replayer.trace
    if stop.source != impure.ITERATOR or stop.spot is None:
        return
    if (trace.is_reused or stop.spot[:2] in trace.loops) and not replayer.interpreted(call).stop:
        _report(reporter, call, trace.impure_call_at(stop.spot), stop.source, stop.spot)


def unseen_impurity(mismatch: PythonMismatch) -> bool:
    """Reports a frozen value where a new trace differs from the old one, and each eager run from the last."""
    replayer, call = mismatch.replayer, mismatch.call
    if mismatch.retraced is None or mismatch.is_reproduced:
        return False
    with replayer.scope(call) as scope:
        if not replayer.apart(call, EagerPython(call).run(scope), EagerPython(call).run(scope)):
            return False
    if replayer.trace.calls == 1:
        reason = "its Python answers differently each time, so its one call cannot be compared"
        mismatch.reporter.leave_out(Obstacle.UNREPEATABLE, reason)
    else:
        location = mismatch.op_location
        statement = location.source if location else replayer.trace.event.function
        mismatch.report(causes.UnseenImpurity(statement, replayer.trace.calls), Observation(), location)
    return True


def _report(
    reporter: Reporter,
    call: PreparedCall,
    text: Optional[str],
    source: str,
    spot: Spot,
    related: Iterable[Location] = (),
    differences: Iterable[Difference] = (),
) -> None:
    trace = call.trace
    loop = trace.loops.get(spot[:2])
    cause: Cause
    if loop is not None and not trace.is_reused:
        cause = causes.FrozenInLoop(text, loop.source)
    else:
        cause = causes.FrozenCall(text, causes.Impurity(source), trace.calls)
    reporter.report(
        cause,
        Observation(),
        places.locate(spot),
        related=[loop, *related],
        differences=differences,
        made_up_input=call.is_made_up,
    )
