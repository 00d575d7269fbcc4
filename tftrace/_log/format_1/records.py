"""The replay events of format 1, as its files hold them."""

from typing import Optional

from msgspec import field

from tftrace._log.events import Event, Location
from tftrace._log.evidence import Difference
from tftrace._log.kinds import Kind


class Replayed(Event):
    """One witness was run in both modes."""

    trace: int
    function: str
    outcome: str
    detail: str = ""


class Evidence(Event):
    """A cause that a replay found."""

    kind: Kind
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
    """Something that a replay left out."""

    subject: str
    reason: str


EVENT_TYPES: tuple[type[Event], ...] = (Replayed, Evidence, NotReplayed)
