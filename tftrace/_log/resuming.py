"""What a recording keeps of saves and restores, so that a resumed run can be held against an uninterrupted one."""

from typing import Annotated, Optional

import numpy as np
from msgspec import Struct

from tftrace._log.events import Event, Location
from tftrace._log.marks import WEIGHTS, Names


class Saved(Event):
    """A model, its weights or a checkpoint was written to a file."""

    location: Optional[Location] = None
    is_checkpoint: bool = False
    # The variables that the saved layers train and the file does not hold, and the line that made the first.
    left_out: Names = ()
    left_out_at: Optional[Location] = None


class Restored(Event):
    """A model, its weights or a checkpoint was read from a file."""

    location: Optional[Location] = None


class HeldVariable(Struct, frozen=True):
    """A variable that is no weight, and yet carries a training on from step to step."""

    key: int
    is_scalar: bool
    summary: Annotated[Optional[np.ndarray], WEIGHTS] = None


class TrainingState(Event):
    """Such variables before the first step of a training, and before one that follows a save, a restore or an epoch."""

    # The id of the optimizer that they belong to. None for the states of random streams.
    optimizer: Optional[int]
    variables: tuple[HeldVariable, ...]
