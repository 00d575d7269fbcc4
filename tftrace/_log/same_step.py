"""Defines the question and the answer of the experiment that runs the steps of two runs from one state.

The answer belongs to neither log, so these are not events. Whatever comes in twos has the candidate first.
"""

import enum
from typing import NamedTuple, Optional, Protocol

import numpy as np

from tftrace._log.events import Location

SAME_START = "Give both runs the same weights, order and seeds, so that their logs can be compared as they are."


class LoggedColumn(NamedTuple):
    """Says what one run's log has, in one tensor of its batches, for the rows of both steps.

    The rows are looked up by their inputs. A tensor of either step with these values is that column, wherever the step
    makes it.
    """

    # Whose log it is: 0 for the candidate's.
    side: int
    is_input: bool
    # For each step, the fingerprints of its rows. They are NaN for a row that the log does not have.
    rows: tuple[np.ndarray, ...]
    tolerance: float


class StepPair(NamedTuple):
    """Names two kept steps that should compute the same."""

    ids: tuple[int, int]
    # The reference's key for each of the candidate's variables.
    variables: dict[int, int]
    # The variables' values are equal in both runs, so no other pairing need be tried.
    is_paired_by_value: bool
    # The size of each batch, where that is known.
    rows: tuple[Optional[int], Optional[int]]
    # Of a step on several replicas, the first replica stands for all. `rows` and `losses` are then its own.
    replicas: tuple[int, int] = (1, 1)
    # The sum of the losses that each run really had. A replay that gives another proves nothing.
    losses: tuple[Optional[float], Optional[float]] = (None, None)
    columns: tuple[LoggedColumn, ...] = ()


class StepPhase(enum.Enum):
    """Names the part of a step that an op belongs to."""

    # It prepares the model's inputs.
    INPUT = "input"
    FORWARD = "forward pass"
    # It lies after the last weight, on the way to the loss.
    LOSS = "loss"
    BACKWARD = "backward pass"
    UPDATE = "update"
    # It leads only to a variable that is not trained, such as a moving mean.
    STATE = "state"


class ShownOp(NamedTuple):
    """Describes an op of a replayed step."""

    type: str
    # With its small constants and its attributes, such as "Mul(0.3)".
    text: str
    shape: tuple[int, ...]
    input_shapes: tuple[tuple[int, ...], ...]
    location: Optional[Location]
    # The innermost Keras layer that ran it, and the line that called that, where `location` is the one that made it.
    layer: str = ""
    called_at: Optional[Location] = None
    # What its result depends on.
    reads_data: bool = True
    reads_labels: bool = False
    reads_weights: bool = False


class Trail(NamedTuple):
    """Holds the ops of one run from values that both runs have to the value that was exchanged."""

    ops: tuple[ShownOp, ...]
    # Those for which the other run has no like op.
    unlike: tuple[ShownOp, ...]
    # The last ops before these whose values both runs have.
    before: tuple[ShownOp, ...]
    # The ops that take the last value, and those that made what these ops take.
    neighbours: tuple[ShownOp, ...]
    # A few of the numbers that the last op gave.
    values: str


class OpDifference(NamedTuple):
    """Describes a place at which the two steps make different values of the same."""

    phase: StepPhase
    trails: tuple[Trail, Trail]
    # The result that differed, with the candidate's key if it belongs to a variable.
    result: str
    variable: Optional[int]
    # How far apart that result was, relative to its size: before the reference's value was put in, and afterwards.
    before: float
    after: float
    # False where no value could be put in, as the trails go on up to the result itself.
    was_exchanged: bool
    # The candidate's value over the reference's, where one number turns one into the other.
    ratio: Optional[float]
    # False where the ops that differ could not be narrowed down to a few lines.
    is_located: bool
    # One run has an input here for which the other has no counterpart.
    reads_lone_input: bool = False

    @property
    def has_like_ops(self) -> bool:
        """Tells whether both runs do the same here, to other tensors."""
        own, other = ([op.text for op in trail.unlike] for trail in self.trails)
        return own == other

    @property
    def is_in_a_layers_constants(self) -> bool:
        """Tells whether one Keras layer runs the same ops in both, as one does whose state is built into its graph."""
        differing = [trail.unlike for trail in self.trails]
        if not any(differing):
            # What differs is no argument of the ops, as the contents of a table are not.
            differing = [trail.ops for trail in self.trails]
        own, other = ([(op.type, bool(op.layer)) for op in ops] for ops in differing)
        return own == other and bool(own) and all(is_in_a_layer for _, is_in_a_layer in own)


class StepComparison(NamedTuple):
    """Holds what came of running two steps from one state."""

    differences: tuple[OpDifference, ...] = ()
    # How many outputs, losses, gradients and updated variables were compared.
    tally: tuple[int, int, int, int] = (0, 0, 0, 0)
    # All of the candidate's gradients over the reference's, where that is one number.
    gradient_ratio: Optional[float] = None
    # The steps differ on the way, and yet change the weights alike.
    cancels: bool = False
    # The first op of the candidate that, from its own state, drew other numbers than the reference's.
    other_draws: Optional[ShownOp] = None
    # One step prepares what the other is given, and the logs' columns have shown where the two meet.
    meets_inside: bool = False
    # The logs have other labels only because one step makes the other run's labels from its own.
    makes_the_same_labels: bool = False
    # Why the steps could not be compared, and what the user can do about it.
    obstacle: str = ""
    remedy: str = ""


class Experiment(Protocol):
    """Runs kept steps of two recordings."""

    @property
    def kept(self) -> tuple[frozenset[int], frozenset[int]]:
        """Returns the ids of the steps that each run still has."""

    def run(self, pair: StepPair) -> StepComparison: ...
