"""Serves the experiments on a call in which eager code and its own trace differ, though both use the same kernels."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Optional, TypeVar

from tftrace._log import causes
from tftrace._log.causes import Cause
from tftrace._log.events import Location
from tftrace._log.evidence import Basis, Intervention, Obstacle, Rule
from tftrace._replay.experiments.reporter import Reporter, intervention, shown
from tftrace._replay.ops.runner import RanOp
from tftrace._replay.outcomes import branches
from tftrace._replay.outcomes.branches import Branch
from tftrace._replay.outcomes.comparison import Mismatch, Reference
from tftrace._replay.outcomes.differing_ops import first_unmatched
from tftrace._replay.outcomes.outcome import Outcome, ResultRole
from tftrace._replay.running.executors import InterpretedGraph
from tftrace._replay.running.prepared_call import BoundGraph, PreparedCall
from tftrace._replay.running.replayer import TOO_LARGE_TO_RETRACE, Replayer, Retrace
from tftrace._replay.running.unstaging import own_spot
from tftrace._state import places
from tftrace._state.places import Line, Owner, Spot

T = TypeVar("T")
# Each try is a run of the whole function, or a new trace of it.
_MOST_TRIED_ALONE = 8


class PythonMismatch:
    """One such call, with the runs that the experiments on it share. An experiment returns whether it explained it."""

    def __init__(
        self, replayer: Replayer, reporter: Reporter, call: PreparedCall, reference: Reference, found: list[Mismatch]
    ) -> None:
        self.replayer, self.reporter, self.call = replayer, reporter, call
        # The interpreted graph, and the results in which eager code differs from it.
        self.reference, self.mismatches = reference, found
        self.eager = replayer.eager(call, log=True)
        self.graph = replayer.interpreted(call, log=True)
        # The first op of each mode whose result the other never had.
        self.eager_op, self.graph_op = self._first_ops()
        # Lines that an experiment has changed, and that were not the cause.
        self.ruled_out: set[Line] = set()

    def _first_ops(self) -> tuple[Optional[RanOp], Optional[RanOp]]:
        eager, graph, first = self.eager, self.graph, self.mismatches[0]
        if first.role is ResultRole.ERROR:
            return eager.ops.failed, graph.ops.failed
        return first_unmatched(eager, first.key_in(eager), graph), first_unmatched(graph, first.key_in(graph), eager)

    @property
    def first_ops(self) -> list[RanOp]:
        return [op for op in (self.eager_op, self.graph_op) if op is not None]

    @property
    def op_location(self) -> Optional[Location]:
        return next((op.location for op in self.first_ops if op.location), None)

    @cached_property
    def op_stacks(self) -> list[Spot]:
        return [spot for op in self.first_ops for spot in op.stack()]

    @cached_property
    def retrace(self) -> Retrace:
        if not self.replayer.has_room_to_retrace:
            self.reporter.leave_out(Obstacle.SAMPLED, f"{TOO_LARGE_TO_RETRACE}, so some causes could not be tested")
        return self.replayer.retrace(self.call)

    @cached_property
    def retraced(self) -> Optional[Outcome]:
        """Returns what a new trace of the function gives, or None if none could be made and run."""
        if self.retrace.graph is None:
            return None
        outcome = self.replayer.run(self.call, InterpretedGraph(self.retrace.graph))
        return None if outcome.stop else outcome

    @cached_property
    def is_reproduced(self) -> bool:
        """Says whether a new trace gives the old graph's results.

        If so, what that tracing did shows how the old graph came about.
        """
        return self.retraced is not None and self.reference.agrees(self.retraced)

    @cached_property
    def staged(self) -> list[Spot]:
        """Returns the user's loops and branches that depend on a tensor."""
        by_autograph = [spot for spot in self.retrace.tracing.python.staged if places.owner_of(spot[0]) is Owner.USER]
        in_graph = [own_spot(turn.step.stack()) for turn in self.graph.graph_path.turns]
        return list({spot[:2]: spot for spot in (*by_autograph, *filter(None, in_graph))}.values())

    @cached_property
    def branches(self) -> list[Branch]:
        """Returns the Python branches at which eager code and tracing part, the likeliest cause first."""
        if not self.is_reproduced:
            return []
        staged = {spot[:2] for spot in self.staged}
        differing = branches.differing_branches(self.eager.python.lines, self.retrace.tracing.python.lines)
        fitting = [
            branch
            for branch in differing
            if branch.spot[:2] not in staged and (branch.is_users or self.leads_to_first_op(branch))
        ]
        return sorted(fitting, key=lambda branch: (not branch.is_users, not self.leads_to_first_op(branch)))

    def leads_to_first_op(self, branch: Branch) -> bool:
        file, _, function = branch.spot
        return any((op_file, op_function) == (file, function) for op_file, _, op_function in self.op_stacks)

    def removed_in_eager(self, changed: Outcome) -> Optional[Intervention]:
        """Returns the proof if an eager run that was changed now agrees with the graph."""
        if not self.reference.agrees(changed):
            return None
        return intervention(self.mismatches[0], changed, self.reference.outcome)

    def removed_in_graph(self, graph: BoundGraph) -> Optional[Intervention]:
        """Returns the proof if eager code agrees with this other graph of the same function."""
        outcome = self.replayer.run(self.call, InterpretedGraph(graph))
        if outcome.stop or self.eager.stop:
            return None
        # Tracing may have made variables, such as an optimizer's, of which eager code makes its own.
        made = outcome.written.keys() - self.eager.written.keys() - self.replayer.variable_names.keys()
        found = self.replayer.reference(self.call, outcome, graph=graph).mismatches(self.eager)
        if any(mismatch.id not in made for mismatch in found):
            return None
        return intervention(self.mismatches[0], self.eager, outcome)

    def report(
        self, cause: Cause, basis: Basis, location: Optional[Location], related: Iterable[Optional[Location]] = ()
    ) -> None:
        self.reporter.report(
            cause,
            basis,
            location,
            related=[*related, *(op.location for op in self.first_ops)],
            differences=shown(self.mismatches),
            step=self.call.witness.step,
            made_up_input=self.call.is_made_up,
        )


def one_by_one_then_together(candidates: Sequence[T]) -> list[Sequence[T]]:
    """Lists the groups of candidates to try, the likeliest first.

    A difference may need several of them to be changed at once.
    """
    alone: list[Sequence[T]] = [[candidate] for candidate in candidates[:_MOST_TRIED_ALONE]]
    return [*alone, candidates] if len(candidates) > 1 else alone


def unexplained(mismatch: PythonMismatch) -> bool:
    """Reports a difference that every other experiment has left open. It is never confirmed."""
    location = mismatch.op_location
    where = location.source if location else mismatch.mismatches[0].name
    mismatch.report(
        causes.UnexplainedPython(where, mismatch.eager_op.type if mismatch.eager_op else None), Rule(), location
    )
    return True
