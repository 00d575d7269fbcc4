"""lost-side-effect: runs a call twice eagerly, and looks at the Python state that tracing wrote.

Under a tensor condition, the same write is a control-flow cause.
"""

import functools
from collections.abc import Iterable
from typing import Callable, NamedTuple, Optional

import numpy as np

from tftrace._compat import tensors
from tftrace._log import causes
from tftrace._log.causes import Cause
from tftrace._log.events import Location
from tftrace._log.evidence import Basis, Observation, Rule
from tftrace._log.kinds import Kind
from tftrace._replay.experiments.reporter import Reporter, shown
from tftrace._replay.limits import Stop
from tftrace._replay.ops.runner import RunOptions
from tftrace._replay.outcomes.comparison import Mismatch
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.executors import EagerPython
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._replay.running.replayer import Replayer
from tftrace._replay.sandbox.python_values import texts_of_change_in_place
from tftrace._state import impure, places
from tftrace._state.observer import Write
from tftrace._state.places import Line, Owner
from tftrace._state.saved import SavedValue
from tftrace._state.source import syntax
from tftrace._witness.calls import detached, leaves_of
from tftrace._witness.recorded import Recorded


class _Snapshot(NamedTuple):
    """What a slot held after a run."""

    text: str
    # Equal for equal values, tensors included.
    content: object


class _TwoRuns(NamedTuple):
    """Two eager runs of one call, which the experiments on all writes share."""

    first: Outcome
    second: Outcome
    # By the id of each write: what its slot held at the start, after one run and after two.
    snapshots: dict[int, tuple[_Snapshot, _Snapshot, _Snapshot]]


def outside_write(replayer: Replayer, reporter: Reporter, call: PreparedCall, stop: Stop) -> None:
    """Reports an outside write that eager code was about to make when it was stopped, if the graph runs without it."""
    trace = replayer.trace
    if stop.source != impure.OUTPUT or stop.spot is None or places.owner_of(stop.spot[0]) is not Owner.USER:
        return
    if trace.is_reused and not replayer.interpreted(call).stop:
        cause = causes.LostOutput(trace.impure_call_at(stop.spot), trace.calls)
        reporter.report(cause, Observation(), places.locate(stop.spot), made_up_input=call.is_made_up)


def changed_argument(replayer: Replayer, reporter: Reporter, call: PreparedCall) -> None:
    """Reports an array argument that the function changes in place.

    tf.function copies an array into a tensor, so only eager code can change the caller's.
    """
    if not replayer.trace.is_passed_an_array_again or call.outer_tape:
        return
    args, kwargs = given = detached(call.arguments)
    with replayer.scope(call) as scope:
        eager, _ = scope.evaluate(lambda: call.function(*args, **kwargs), RunOptions(log=True))
    arrays = [pair for pair in zip(leaves_of(given), leaves_of(call.arguments)) if isinstance(pair[0], np.ndarray)]
    line = next(iter(eager.python.values.in_place), None)
    if line is not None and any(
        np.asarray(after).tobytes() != np.asarray(before).tobytes() for after, before in arrays
    ):
        cause = causes.LostChangeInPlace(*texts_of_change_in_place(line))
        reporter.report(
            cause, Observation(), places.locate(syntax.spot_of(*line)), related=[replayer.trace.event.call_site]
        )


def python_writes(
    replayer: Replayer, reporter: Reporter, calls: list[PreparedCall], recorded: Recorded, runs_repeat: bool
) -> None:
    """Tests each write to Python state that tracing made.

    `runs_repeat` is False where two eager runs give other results anyway.
    """
    trace = replayer.trace
    writes = trace.writes if trace.event.observed else _writes_seen_eagerly(replayer, calls[0])
    distinct = list({(write.access.path, write.access.location): write for write in writes}.values())
    run_twice = functools.cache(functools.partial(_run_twice, replayer, distinct))
    for write in distinct:
        _WriteExperiment(replayer, reporter, write, recorded).run(calls, run_twice, runs_repeat)


def _run_twice(replayer: Replayer, writes: list[Write], call: PreparedCall) -> _TwoRuns:
    with replayer.scope(call) as scope:
        start = [_snapshot(write) for write in writes]
        first, once = EagerPython(call).run(scope), [_snapshot(write) for write in writes]
        second, twice = EagerPython(call).run(scope), [_snapshot(write) for write in writes]
    return _TwoRuns(first, second, dict(zip(map(id, writes), zip(start, once, twice))))


def _snapshot(write: Write) -> _Snapshot:
    saved = write.route.save()
    leaves = saved.leaves()
    held = [tensors.host_view(leaf) for leaf in leaves if tensors.is_eager(leaf)]
    if not held:
        return _Snapshot(saved.describe(write.before), saved.comparable())
    text = f"{len(held)} tensor{'s' if len(held) > 1 else ''}"
    if tensors.is_eager(saved.value):
        text = SavedValue(held[0]).describe().removeprefix("array ")
    return _Snapshot(text, ([array.tobytes() for array in held], len(leaves)))


def _writes_seen_eagerly(replayer: Replayer, call: PreparedCall) -> list[Write]:
    """Finds the writes of a trace that is older than the block, by an eager run.

    What a py_function writes, the graph writes too.
    """
    in_graph = replayer.interpreted(call).python
    with replayer.scope(call) as scope:
        _, writes = EagerPython(call).run(scope).python.observer.conclude(tensors.is_eager, lambda _: None)
    return [write for write in writes if not in_graph.ran_statement_at(_line_of(write))]


def _line_of(write: Write) -> Line:
    return write.access.location.file, write.access.location.line


class _WriteExperiment:
    """Decides whether one write that tracing made is missed by the calls that follow."""

    def __init__(self, replayer: Replayer, reporter: Reporter, write: Write, recorded: Recorded) -> None:
        self._replayer, self._reporter, self._write, self._recorded = replayer, reporter, write, recorded
        self._trace, self._access = replayer.trace, write.access
        under = write.access.under
        self._is_under_condition = under is not None and self._trace.loops.get(_line_of(write)) != under

    def run(self, calls: list[PreparedCall], run_twice: Callable[[PreparedCall], _TwoRuns], runs_repeat: bool) -> None:
        access, trace = self._access, self._trace
        is_skipped_somewhere, is_overwritten = False, False
        for call in calls:
            first, second, snapshots = run_twice(call)
            start, once, twice = snapshots[id(self._write)]
            if first.stop or second.stop:
                return
            is_skipped_somewhere |= _line_of(self._write) not in first.python.lines
            is_overwritten |= start != once
            if once != twice and (trace.is_reused or access.under):
                cause = self._growing(start, once, twice)
                found = self._replayer.apart(call, second, first) if runs_repeat else []
                self._report(cause, Observation(), call, access.under, found)
                return
        if not runs_repeat:
            return
        if self._is_under_condition and is_skipped_somewhere and access.changed:
            self._report(self._in_branch(), Observation(), calls[0], access.under)
        elif trace.is_reused and (found := self._first_call_differs(calls[0])):
            cause = causes.LostFirstCall(access.path, trace.calls, access.before, access.value)
            self._report(cause, Observation(), calls[0], None, found)
        elif is_overwritten and access.read_outside and not self._is_set_or_read_elsewhere():
            cause = causes.LostTensor(access.path) if access.holds_tensor else causes.LostLatest(access.path)
            self._report(cause, Observation() if access.reader_is_certain else Rule(), calls[0], access.read_outside)
        else:
            self._reporter.clear(Kind.LOST_SIDE_EFFECT, access.path)

    def _in_branch(self) -> Cause:
        return causes.WriteInBranch(self._access.path, self._access.before, self._access.value)

    def _growing(self, start: _Snapshot, once: _Snapshot, twice: _Snapshot) -> Cause:
        access = self._access
        if self._is_under_condition:
            return self._in_branch()
        if access.holds_tensor:
            return causes.LostTensor(access.path)
        return causes.LostCount(access.path, self._trace.calls, access.value, start.text, once.text, twice.text)

    def _first_call_differs(self, call: PreparedCall) -> list[Mismatch]:
        """Compares two eager runs that start from the value before the write.

        The graph acts for ever as the call that found the old value; eagerly only the first call does.
        """
        with self._replayer.scope(call, [(self._write.route, self._write.before)]) as scope:
            first, second = EagerPython(call).run(scope), EagerPython(call).run(scope)
        return [] if first.error or first.stop else self._replayer.apart(call, second, first)

    def _is_set_or_read_elsewhere(self) -> bool:
        """Says whether the reader may get a sound value after all.

        The reader may be another traced function, or may follow an eager call, which does store a real tensor.
        """
        reader, route = self._access.read_outside, self._write.route
        if reader is not None and (reader.file, reader.function) in self._recorded.traced_functions:
            return True
        held = [saved for witness in self._trace.witnesses for other, saved in witness.state if other is route]
        return any(tensors.is_eager(leaf) for saved in (*held, route.save()) for leaf in saved.leaves())

    def _report(
        self,
        cause: Cause,
        basis: Basis,
        call: PreparedCall,
        related: Optional[Location],
        found: Iterable[Mismatch] = (),
    ) -> None:
        location = self._access.location
        self._reporter.report(
            cause, basis, location, related=[related], differences=shown(found), made_up_input=call.is_made_up
        )
