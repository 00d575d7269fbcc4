"""What the search through two runs hands to the stages: a place where they differ, and how."""

import enum
from dataclasses import dataclass
from typing import Optional

from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.training import Step


class When(enum.Flag):
    """The occasions on which a stage is asked for a cause."""

    # Before the first step.
    START = enum.auto()
    # The gradients differ by more than the tolerance, which grown rounding can do too.
    GRADIENTS_DIFFER = enum.auto()
    # They differ by far more than at any earlier step, so there must be a cause.
    GRADIENTS_JUMP = enum.auto()
    # The weights part later on, and this step came in pieces or gave no values.
    NO_GRADIENTS = enum.auto()
    # The weights differ before this step.
    WEIGHTS_DIFFER = enum.auto()
    # They do so at once and by much, although all gradients until then agreed.
    WEIGHTS_JUMP = enum.auto()
    # No step gave a cause. The step is the last that both runs have.
    END = enum.auto()
    # A cause was found. Weights and gradients now differ anyway, so only settings, flags, shapes and batches count.
    SECOND_CAUSE = enum.auto()


@dataclass(frozen=True)
class Parting:
    """Between which two samples the weights of two runs part. Each is named by the step that follows it."""

    # Whatever differed before this step has cancelled.
    last_agreement: int
    # None where the weights never differ.
    first_difference: Optional[int]


@dataclass(frozen=True)
class Symptom:
    """One occasion to look for a cause, with what the search knows by then."""

    when: When
    pair: Pair
    index: int
    parting: Parting
    # A factor between the gradients that the optimizer is known to undo.
    undone_factor: float = 1.0
    # The earlier steps whose updates no stage has looked at yet.
    unexamined_updates: range = range(0)

    @property
    def steps(self) -> tuple[Step, Step]:
        return self.pair.steps(self.index)

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.pair.sides(self.index)

    @property
    def same_predictions(self) -> Optional[bool]:
        return self.pair.same_predictions(self.index)

    @property
    def may_follow_an_update(self) -> bool:
        """Neither the predictions nor a sample show that the weights are still equal at this step."""
        return not self.same_predictions and self.index != self.parting.last_agreement
