"""What a replay writes. Findings are worded from these events alone."""

from typing import Annotated, Optional

from msgspec import Struct, field

from tftrace._log.events import Event, Location
from tftrace._log.marks import DATA, WEIGHTS


class Difference(Struct, frozen=True):
    """One result of a call, as each mode gave it."""

    what: str
    eager: Annotated[str, DATA, WEIGHTS]
    graph: Annotated[str, DATA, WEIGHTS]


class ReplayStarted(Event):
    """Replay events before the latest of these are superseded."""


class Replayed(Event):
    """One witness was run in both modes."""

    trace: int
    function: str
    outcome: str  # same, rounding, differs or stopped
    detail: Annotated[str, DATA] = ""


class Cleared(Event):
    """An experiment showed that a suspect changes nothing."""

    kind: str
    trace: int
    subject: str


class Evidence(Event):
    """A cause that a replay found. `variant` picks the wording and `facts` fill it in."""

    kind: str
    variant: str
    subject: str
    function: str = ""
    trace: Optional[int] = None
    location: Optional[Location] = None
    related: tuple[Location, ...] = ()
    facts: dict[str, str] = field(default_factory=dict)
    differences: tuple[Difference, ...] = ()
    confirmed: bool = False
    at_step: int = 0


class NotReplayed(Event):
    subject: str
    reason: str
