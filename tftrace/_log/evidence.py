"""Defines the events that a replay writes. Findings about one run are worded from events alone."""

import enum
from typing import Annotated, Optional, Union

from msgspec import Struct

from tftrace._log.causes import AnyCause
from tftrace._log.events import Event, Location
from tftrace._log.kinds import Kind
from tftrace._log.marks import DATA, SOURCE, WEIGHTS, Name, Place


class Intervention(Struct, frozen=True, tag=True, tag_field="basis"):
    """The cause was taken away, and the difference between the modes went with it."""

    # The result that was measured.
    result: Place
    # The largest difference in it: infinite where that is not one of degree, and None where it is omitted.
    before: Annotated[Optional[float], DATA, WEIGHTS]
    after: Annotated[Optional[float], DATA, WEIGHTS]


class Observation(Struct, frozen=True, tag=True, tag_field="basis"):
    """A replay showed the cause at work."""


class Rule(Struct, frozen=True, tag=True, tag_field="basis"):
    """The cause fits what was seen, and no experiment bore it out. It is a suspect."""


class Unrecorded(Struct, frozen=True, tag=True, tag_field="basis"):
    """The evidence was first written in format 1, which says only whether a cause was confirmed."""

    confirmed: bool


Basis = Union[Intervention, Observation, Rule, Unrecorded]


class Difference(Struct, frozen=True):
    """Holds one result of a call, as each mode gave it."""

    what: Place
    eager: Annotated[str, DATA, WEIGHTS]
    graph: Annotated[str, DATA, WEIGHTS]


class ReplayStarted(Event):
    """A replay began. It supersedes earlier replays of its own sort, for each trace that it gets through."""

    # The replay ran calls that were saved on disk, and so had none of the user's Python.
    from_disk: bool = False


class Agreement(str, enum.Enum):
    """Says how the modes compared on one witness."""

    SAME = "same"
    ROUNDING = "rounding"
    DIFFERS = "differs"


class Replayed(Event):
    """One witness was run in both modes."""

    trace: int
    function: Name
    outcome: Agreement
    # Whether a copy of the real graph took part, and so Grappler or XLA.
    compiled: bool = True
    # False for code that cannot run eagerly.
    eager: bool = True
    # Both modes raised.
    raised: bool = False
    # The call's real input was not at hand.
    made_up_input: bool = False
    # For rounding: the largest difference, and the result that has it.
    largest: Annotated[Optional[float], DATA] = None
    largest_in: Place = ""


class Cleared(Event):
    """An experiment showed that a suspect changes nothing."""

    kind: Kind
    trace: int
    subject: Place


class Evidence(Event):
    """Holds a cause that a replay found, and what shows it."""

    cause: AnyCause
    basis: Basis
    function: Name = ""
    trace: Optional[int] = None
    location: Optional[Location] = None
    related: tuple[Location, ...] = ()
    differences: tuple[Difference, ...] = ()
    at_step: int = 0
    made_up_input: bool = False
    # For a fault of an op or a compiler: how many calls the trace had served before the one that shows it.
    on_call: Optional[int] = None

    @property
    def kind(self) -> Kind:
        return self.cause.kind

    @property
    def confirmed(self) -> bool:
        if isinstance(self.basis, Unrecorded):
            return self.basis.confirmed
        return not isinstance(self.basis, Rule)


class Obstacle(enum.Enum):
    """Says why a replay left something out."""

    # Going on would have had an effect outside, or needed something that was not kept.
    STOPPED = "stopped"
    OUT_OF_TIME = "out-of-time"
    # The two modes cannot be given the same random numbers, time or items.
    UNREPEATABLE = "unrepeatable"
    # No copy of the real graph could be run.
    NOT_COMPILED = "not-compiled"
    # The replay did not give what the recorded call gave.
    UNFAITHFUL = "unfaithful"
    # Only some of the calls, traces or values were tried.
    SAMPLED = "sampled"
    # Some Python state could not be put back afterwards.
    RESIDUE = "residue"
    # A suspect could be neither confirmed nor cleared, though the calls that were kept agree.
    UNSETTLED = "unsettled"

    @property
    def cut_it_short(self) -> bool:
        """Tells whether the obstacle kept the replay from getting through."""
        return self not in (Obstacle.SAMPLED, Obstacle.RESIDUE, Obstacle.UNSETTLED)


class NotReplayed(Event):
    """Names something that a replay left out."""

    subject: Name
    reason: Place
    obstacle: Obstacle
    trace: Optional[int] = None
    location: Optional[Location] = None
    # The message of an error, or the name of a file, that the reason is about.
    detail: Annotated[str, DATA, SOURCE] = ""
