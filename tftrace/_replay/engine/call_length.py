"""Decides whether a call's loops must be shortened to fit the time budget, and by how much."""

import dataclasses
from typing import Callable

from tftrace._replay.engine import short_loops
from tftrace._replay.engine.interpreter import FEWEST_PASSES
from tftrace._replay.engine.outcome import Outcome
from tftrace._replay.engine.prepared_call import PreparedCall
from tftrace._replay.engine.short_loops import ShortLoops
from tftrace._replay.engine.stops import TooLong

# For each second of the time budget, a call may run this many ops in the later passes of its loops.
_REPEATED_OPS_PER_SECOND = 250
# A call whose loops are shortened gets a part of that, so that a search can afford many runs of it.
_SHARE_WHEN_SHORTENED = 1 / 8
_SHARE_OF_TIME_FOR_ONE_RUN = 1 / 10
_PASSES_TRIED = (64, 16, 4, FEWEST_PASSES)

# Interprets a call, and stops it once its loops have repeated so many ops.
Probe = Callable[[PreparedCall, float], Outcome]


class CallLength:
    """Lives for one explanation, and serves the calls of one trace."""

    def __init__(self, budget_seconds: float) -> None:
        self.seconds_for_one_run = budget_seconds * _SHARE_OF_TIME_FOR_ONE_RUN
        self._most_ops = budget_seconds * _REPEATED_OPS_PER_SECOND
        # A call has been seen whose loops could be shorter.
        self.has_long_loops = False

    def allow_only(self, ops: int) -> None:
        self._most_ops = min(self._most_ops, ops)

    def within_reach(self, call: PreparedCall, probe: Probe) -> PreparedCall:
        """The call itself, or with its loops shortened."""
        outcome = probe(call, self._most_ops)
        self.has_long_loops |= any(turn.is_loop and turn.taken > FEWEST_PASSES for turn in outcome.graph_path.turns)
        if not isinstance(outcome.stop, TooLong):
            return call
        for passes in _PASSES_TRIED:
            batches = short_loops.first_batches(call.batches, passes)
            shorter = dataclasses.replace(call, batches=batches, short_loops=ShortLoops(passes))
            outcome = probe(shorter, self._most_ops * _SHARE_WHEN_SHORTENED)
            if not isinstance(outcome.stop, TooLong):
                break
        spots = short_loops.spots_of(outcome.graph_path.turns)
        return dataclasses.replace(shorter, short_loops=ShortLoops(passes, spots))
