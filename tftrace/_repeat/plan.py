"""What the command tells one run of the script, and what that run tells it."""

from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from tftrace._log.chance import Inlet
from tftrace._log.events import Location

# In the folder that the command makes for a run.
PLAN_FILE, USES_FILE, LOG_FILE = "plan", "uses", "run.tftrace"


class Plan(NamedTuple):
    """How one run is to go."""

    argv: list[str]
    is_module: bool
    # The answers of an earlier run, which each of these inlets gives again.
    answers: dict[Inlet, list[object]]
    # The inlets whose work is to be done one piece at a time.
    serial: frozenset[Inlet]
    # False where the user has fixed the hash seed, so that sets have one order.
    shuffles_sets: bool
    # The run is ended before this step, or before the first that begins after this time.
    last_step: Optional[int]
    last_time: float


@dataclass
class Use:
    """How one run used one inlet."""

    first_step: int
    answers: list[object] = field(default_factory=list)
    # Further lines that belong to it, such as those that go through a set.
    lines: dict[Location, None] = field(default_factory=dict)


class Uses(NamedTuple):
    """What a run leaves beside its log."""

    by_inlet: dict[Inlet, Use]
    # The step before which the run was ended. None if it ended by itself.
    cut_at: Optional[int]
    # Why there is no log.
    obstacle: str
