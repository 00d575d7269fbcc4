"""Finds the causes that two logs show by themselves, with no replay."""

import dataclasses
from typing import Optional

from tftrace._explain.finding import NOTE, TWO_RUN_KINDS, Finding
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.search import SymptomSearch
from tftrace._explain.two_runs.stages import optimizer, reduction, variable_set
from tftrace._explain.two_runs.stages.table import causes_of
from tftrace._explain.two_runs.symptom import Parting, Symptom, When
from tftrace._log.kinds import Kind

# The logs only suggest these, and a replay knows better.
IN_THE_STEP = (
    *(Kind.TRAINING_FLAG, Kind.MASK, Kind.LAYER_CONFIG, Kind.LOSS_BROADCAST, Kind.LOSS_REDUCTION),
    *(Kind.REGULARIZATION, Kind.LOSS_DEFINITION, Kind.UNEXPLAINED),
)
# Weights that stay within this share of their movement still count as the same training.
NEGLIGIBLE = 0.02


def observed(pair: Pair, parting: Parting) -> list[Finding]:
    first = next((cause for symptom in SymptomSearch(pair, parting).symptoms() for cause in causes_of(symptom)), None)
    if first is None:
        scaled = reduction.scaled_loss(Symptom(When.END, pair, pair.indices[0], parting))
        return [as_cancelled(scaled)] if scaled else []
    if Kind(first.kind) is Kind.VARIABLE_SET and variable_set.are_unrelated(pair):
        return [first]
    if Kind(first.kind) is Kind.LOSS_REDUCTION and _scale_cancels(pair):
        return [as_cancelled(first)]
    by_kind = {first.kind: first}
    index = first.step if first.step is not None and first.step in pair.indices else pair.indices[-1]
    for other in causes_of(Symptom(When.SECOND_CAUSE, pair, index, parting)):
        if _is_a_second_cause(pair, parting, first, other):
            by_kind.setdefault(other.kind, other)
    return sorted(by_kind.values(), key=_causal_order)


def _is_a_second_cause(pair: Pair, parting: Parting, first: Finding, other: Finding) -> bool:
    kinds = Kind(first.kind), Kind(other.kind)
    if kinds == (Kind.VARIABLE_SET, Kind.TRAINING_FLAG) and is_at_a_freeze(pair, other):
        return False
    if set(kinds) == {Kind.OPTIMIZER_CONFIG, Kind.OPTIMIZER_STATE} and first.step == other.step:
        return False
    if kinds[1] is Kind.OPTIMIZER_CONFIG and parting.last_agreement < 3:
        # A setting such as momentum takes a few steps to show.
        return True
    # A difference that the weights have outlived is harmless.
    return (other.step or 0) >= parting.last_agreement


def is_at_a_freeze(pair: Pair, flag: Finding) -> bool:
    """Freezing a batch normalization also switches its mode, which is then the same cause."""
    freezes = [call.frozen_at for step in pair.steps(flag.step or 0) for call in step.layers]
    return flag.location is not None and flag.location in freezes


def _causal_order(finding: Finding) -> tuple[int, int]:
    return finding.step or 0, (*TWO_RUN_KINDS, Kind.UNEXPLAINED.value).index(finding.kind)


def largest_drift(pair: Pair) -> Optional[float]:
    return max((weights.overall for weights in pair.weight_distances.values()), default=None)


def _scale_cancels(pair: Pair) -> bool:
    """Every optimizer but SGD divides by the size of the gradients, and the weights show that it did."""
    drift = largest_drift(pair)
    updates = [update for step in pair.steps(pair.indices[0]) for update in step.updates]
    adapts = bool(updates) and all(optimizer.family_of(update) != "SGD" for update in updates)
    return adapts and drift is not None and drift < NEGLIGIBLE


def as_cancelled(finding: Finding) -> Finding:
    message = f"{finding.message} The update undoes this, so the weights agree."
    fix = Fix("Nothing, unless the optimizer changes.")
    return dataclasses.replace(finding, severity=NOTE, message=message, fix=fix)
