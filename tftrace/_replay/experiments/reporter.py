"""Writes what experiments find as events."""

from collections.abc import Iterable
from typing import Callable, Optional

from tftrace._log.causes import Cause
from tftrace._log.events import Event, Location
from tftrace._log.evidence import Basis, Cleared, Difference, Evidence, Intervention, NotReplayed, Obstacle, Rule
from tftrace._log.kinds import Kind
from tftrace._replay.outcomes import comparison
from tftrace._replay.outcomes.comparison import Mismatch
from tftrace._replay.outcomes.outcome import Outcome, ResultRole
from tftrace._replay.running.prepared_call import PreparedCall
from tftrace._state import places
from tftrace._state.places import Spot
from tftrace._witness.traces import TraceFacts

_MOST_DIFFERENCES = 3
_MOST_RELATED = 4


class Reporter:
    """Speaks for one trace, or for eager code where there is none. A cause cannot be reported without its basis."""

    def __init__(self, trace: Optional[TraceFacts], emit: Callable[[Event], None]) -> None:
        self._event = trace.event if trace else None
        self._emit = emit
        self.causes_found = 0

    def report(
        self,
        cause: Cause,
        basis: Basis,
        location: Optional[Location],
        *,
        related: Iterable[Optional[Location]] = (),
        differences: Iterable[Difference] = (),
        step: int = 0,
        made_up_input: bool = False,
        on_call: Optional[int] = None,
    ) -> None:
        event = self._event
        if location is None and event is not None:
            location = event.call_site or event.definition
        others = dict.fromkeys(place for place in related if place and place != location)
        self.causes_found += 1
        self._emit(
            Evidence(
                cause=cause,
                basis=basis,
                function=event.function if event else "",
                trace=event.id if event else None,
                location=location,
                related=tuple(others)[:_MOST_RELATED],
                differences=tuple(differences),
                at_step=step,
                made_up_input=made_up_input,
                on_call=on_call,
            )
        )

    def clear(self, kind: Kind, subject: str) -> None:
        assert self._event is not None
        self._emit(Cleared(kind, self._event.id, subject))

    def leave_out(self, obstacle: Obstacle, reason: str, spot: Optional[Spot] = None, detail: str = "") -> None:
        assert self._event is not None
        location = places.locate(spot) if spot else None
        self._emit(NotReplayed(self._event.function, reason, obstacle, self._event.id, location, detail))


def shown(mismatches: Iterable[Mismatch]) -> list[Difference]:
    """Picks the first difference of each role to show.

    Of the gradients it picks the smallest, which is the easiest to read.
    """
    by_role: dict[ResultRole, Mismatch] = {}
    for mismatch in mismatches:
        best = by_role.setdefault(mismatch.role, mismatch)
        if mismatch.role is ResultRole.GRADIENT and _elements(mismatch) < _elements(best):
            by_role[mismatch.role] = mismatch
    loss, output = by_role.get(ResultRole.LOSS), by_role.get(ResultRole.OUTPUT)
    if loss and output and (loss.size, loss.scale) == (output.size, output.scale):
        # The function returns its loss.
        del by_role[ResultRole.LOSS]
    return [mismatch.difference() for mismatch in list(by_role.values())[:_MOST_DIFFERENCES]]


def intervention(before: Mismatch, first: Outcome, second: Outcome) -> Intervention:
    """Measures a difference before and after its cause was taken away.

    The two outcomes are those that were compared after the cause had been taken away.
    """
    result = "how the call ends" if before.role is ResultRole.ERROR else before.name
    return Intervention(result, float(before.size), float(comparison.size_in(before, first, second)))


def on_real_input(basis: Basis, call: PreparedCall) -> Basis:
    """Weakens the basis of a cause that needs a particular input, if the input was made up."""
    return Rule() if call.is_made_up else basis


def _elements(mismatch: Mismatch) -> int:
    return 0 if mismatch.first.array is None else mismatch.first.array.size
