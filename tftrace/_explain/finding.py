"""One cause, in words."""

from dataclasses import dataclass
from typing import Optional

from tftrace._log.events import Location
from tftrace._log.kinds import Kind

DIVERGENCE, WARNING, NOTE = SEVERITIES = ("divergence", "warning", "note")

KINDS = tuple(kind.value for kind in Kind)
ONE_RUN_KINDS = KINDS[: KINDS.index(Kind.INITIAL_WEIGHTS.value)]
TWO_RUN_KINDS = KINDS[len(ONE_RUN_KINDS) :]


@dataclass(frozen=True)
class Finding:
    """One cause, as a report gives it. A finding without a proof is a suspect."""

    kind: str
    severity: str
    subject: str
    message: str
    fix: str
    location: Optional[Location] = None
    related: tuple[Location, ...] = ()
    # Follows from `proof`.
    confirmed: bool = False
    # The first step at which the cause shows, where that is known.
    step: Optional[int] = None
    # Rows of (what, one side, the other side), such as ("loss", "eager 1.5", "graph 1.7").
    numbers: tuple[tuple[str, str, str], ...] = ()
    # What was run or measured, and what came of it.
    proof: Optional[str] = None
    # For two runs: whose line `location` is, and then each of `related`. Empty where that is not known.
    owners: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.proof is not None:
            object.__setattr__(self, "confirmed", True)


def lines_with_owners(finding: Finding) -> list[tuple[Location, str]]:
    shown = [line for line in (finding.location, *finding.related) if line is not None]
    return list(zip(shown, (*finding.owners, *[""] * len(shown))))
