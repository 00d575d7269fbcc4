"""Traces a function again in another Python state, and holds the new graph against the one that ran."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple, Optional

from tftrace._graphs.structure import GraphOp, Structure
from tftrace._replay.engine.prepared_call import BoundGraph, PreparedCall
from tftrace._replay.engine.replayer import Replayer
from tftrace._witness.calls import Held


class NewGraph(NamedTuple):
    """How a new trace compares."""

    differs: bool
    # The first op that computes something else. None where the new graph only lacks ops.
    op: Optional[GraphOp] = None


class NewTraces:
    """Lives for one explanation of one trace. Equal graphs give equal results for every input."""

    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        # A new trace has given the running graph, so tracing repeats itself.
        self._was_reproduced = False

    @property
    def _call(self) -> PreparedCall:
        return self._replayer.prepare(self._replayer.trace.witnesses[0])

    @cached_property
    def _running(self) -> Structure:
        return _structure_of(self._replayer.graph_of(self._call))

    def with_changes(self, changes: Iterable[Held]) -> Optional[NewGraph]:
        """None where a trace cannot tell: it fails, is too large, or gives another graph each time."""
        graph = self._replayer.retrace(self._call, changes).graph
        if graph is None:
            return None
        new = _structure_of(graph)
        if new.whole == self._running.whole:
            self._was_reproduced = True
            return NewGraph(differs=False)
        unchanged = self._running if self._was_reproduced else self._without_changes
        if unchanged is None:
            return None
        return NewGraph(new.whole != unchanged.whole, new.first_op_lacking_in(unchanged, graph.program.source))

    def op_with_other_constant(self) -> Optional[GraphOp]:
        """With all known state as it was traced: the first op that is given another number, in an equal graph."""
        if self._was_reproduced:
            return None
        graph = self._replayer.retrace(self._call).graph
        if graph is None:
            return None
        new = _structure_of(graph)
        if new.whole == self._running.whole or new.form != self._running.form or not self._comes_again(new):
            return None
        return new.first_op_lacking_in(self._running, graph.program.source)

    @cached_property
    def _without_changes(self) -> Optional[Structure]:
        """The control. It may differ from the running graph, as where tracing first built a layer."""
        first = self._trace_unchanged()
        if first is None or first.whole == self._running.whole:
            self._was_reproduced = first is not None
            return first
        return first if self._comes_again(first) else None

    def _comes_again(self, first: Structure) -> bool:
        second = self._trace_unchanged()
        return second is not None and second.whole == first.whole

    def _trace_unchanged(self) -> Optional[Structure]:
        graph = self._replayer.retrace(self._call).graph
        return None if graph is None else _structure_of(graph)


def _structure_of(graph: BoundGraph) -> Structure:
    return Structure(graph.program.source, graph.inputs)
