"""Describes the places at which chance can enter a run, so that the same code gives other numbers the next time."""

import enum
from typing import Annotated, Optional

from msgspec import Struct

from tftrace._log.events import Event, Location
from tftrace._log.marks import DATA


class ChanceSource(enum.Enum):
    """Says what is different each time."""

    # A generator of its own that took its seed from the system.
    GENERATOR = "generator"
    # The global generators, while no seed is set.
    PYTHON_RANDOM = "python-random"
    NUMPY_RANDOM = "numpy-random"
    TENSORFLOW_RANDOM = "tensorflow-random"
    SET = "set"
    HASH_SEED = "hash-seed"
    FOLDER = "folder"
    # The time, the id of the process, or random bytes of the system.
    CLOCK = "clock"
    # Stages of a tf.data pipeline.
    UNORDERED_STAGE = "unordered-stage"
    PARALLEL_STAGE = "parallel-stage"
    KERNELS = "kernels"
    THREADS = "threads"


class Inlet(Struct, frozen=True):
    """Names a source of chance at one line. A source that belongs to the whole process has no line."""

    source: ChanceSource
    location: Optional[Location] = None
    # Where the user's line leads into a library: the library's own line.
    inside: Optional[Location] = None


class Chance(Event):
    """The program used a source of chance. That does not say whether the training depends on it."""

    inlet: Inlet
    # Two runs in which this is equal got the same from the source. None where that is not known.
    state: Annotated[Optional[str], DATA] = None
