"""Asks the stages for the first cause and for further ones, and puts the findings in order."""

import dataclasses
from typing import Optional

from tftrace._explain.finding import DIVERGENCE, NOTE, TWO_RUN_KINDS, Finding
from tftrace._explain.one_run import explain_run
from tftrace._explain.two_runs import lines, wording
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.search import SymptomSearch, parting_of
from tftrace._explain.two_runs.stages import optimizer, reduction, variable_set
from tftrace._explain.two_runs.stages.table import causes_of
from tftrace._explain.two_runs.symptom import Parting, Symptom, When
from tftrace._log.kinds import Kind

# No difference between graph and eager leads to these.
_NEVER_A_SYMPTOM = (Kind.INITIAL_WEIGHTS, Kind.LOSS_BROADCAST)
_EXPLAINING_WARNINGS = (Kind.WRONG_GRADIENT, Kind.MISSING_GRADIENT, Kind.NON_FINITE)
# Weights that stay within this share of their movement still count as the same training.
_NEGLIGIBLE = 0.02


def findings_of(pair: Pair) -> list[Finding]:
    parting = parting_of(pair)
    first = _first_cause(pair, parting)
    if first is None:
        return _notes(pair, parting)
    if Kind(first.kind) is Kind.VARIABLE_SET and variable_set.are_unrelated(pair):
        return [first]
    if Kind(first.kind) is Kind.LOSS_REDUCTION and _scale_cancels(pair):
        return [_as_cancelled(first)]
    by_kind = {first.kind: first}
    index = first.step if first.step is not None and first.step in pair.indices else pair.indices[-1]
    for other in causes_of(Symptom(When.SECOND_CAUSE, pair, index, parting)):
        if _is_a_second_cause(pair, parting, first, other):
            by_kind.setdefault(other.kind, other)
    ranked = sorted(by_kind.values(), key=_causal_order)
    return with_one_run_causes(pair, [lines.with_callers(pair, finding) for finding in ranked])


def _first_cause(pair: Pair, parting: Parting) -> Optional[Finding]:
    for symptom in SymptomSearch(pair, parting).symptoms():
        for cause in causes_of(symptom):
            return cause
    return None


def _is_a_second_cause(pair: Pair, parting: Parting, first: Finding, other: Finding) -> bool:
    kinds = Kind(first.kind), Kind(other.kind)
    if kinds == (Kind.LOSS_BROADCAST, Kind.LOSS_REDUCTION):
        return False
    if kinds == (Kind.VARIABLE_SET, Kind.TRAINING_FLAG) and _is_at_a_freeze(pair, other):
        return False
    if set(kinds) == {Kind.OPTIMIZER_CONFIG, Kind.OPTIMIZER_STATE} and first.step == other.step:
        return False
    if kinds[1] is Kind.OPTIMIZER_CONFIG and parting.last_agreement < 3:
        # A setting such as momentum takes a few steps to show.
        return True
    # A difference that the weights have outlived is harmless.
    return (other.step or 0) >= parting.last_agreement


def _is_at_a_freeze(pair: Pair, flag: Finding) -> bool:
    """Freezing a batch normalization also switches its mode, which is then the same cause."""
    freezes = [call.frozen_at for step in pair.steps(flag.step or 0) for call in step.layers]
    return flag.location is not None and flag.location in freezes


def _causal_order(finding: Finding) -> tuple[int, int]:
    return finding.step or 0, (*TWO_RUN_KINDS, Kind.UNEXPLAINED.value).index(finding.kind)


def _largest_drift(pair: Pair) -> Optional[float]:
    return max((weights.overall for weights in pair.weight_distances.values()), default=None)


def _scale_cancels(pair: Pair) -> bool:
    """Every optimizer but SGD divides by the size of the gradients, and the weights show that it did."""
    drift = _largest_drift(pair)
    updates = [update for step in pair.steps(pair.indices[0]) for update in step.updates]
    adapts = bool(updates) and all(optimizer.family_of(update) != "SGD" for update in updates)
    return adapts and drift is not None and drift < _NEGLIGIBLE


def _as_cancelled(finding: Finding) -> Finding:
    message = f"{finding.message} The update undoes this, so the weights agree."
    return dataclasses.replace(finding, severity=NOTE, message=message, fix="Nothing, unless the optimizer changes.")


def _notes(pair: Pair, parting: Parting) -> list[Finding]:
    first, drift = pair.indices[0], _largest_drift(pair)
    scaled = reduction.scaled_loss(Symptom(When.END, pair, first, parting))
    notes = [_as_cancelled(scaled)] if scaled else []
    step = parting.first_difference
    if drift is not None and step is not None and drift > _NEGLIGIBLE:
        message = (
            f"The weights drift apart little by little from about step {step}, by up to {drift:.0%} of their "
            "movement, with no jump and no difference in settings or data. Training magnifies rounding in this way."
        )
        fix, shown = "To be sure, compare in float64.", lines.training_lines(pair, first)
        notes.append(
            wording.finding(Kind.ROUNDING, "weights", message, fix, shown, step, proof=wording.SUSPECT, severity=NOTE)
        )
    return notes


def with_one_run_causes(pair: Pair, causes: list[Finding]) -> list[Finding]:
    """A fault of one run alone, such as a stale value in its graph, is the root of what the stages see."""
    first_kind = Kind(causes[0].kind)
    roots = _faults_of_one_run(pair, causes[0])
    if not roots or first_kind in _NEVER_A_SYMPTOM:
        return causes + roots
    is_wrong_gradient = any(Kind(root.kind) is Kind.WRONG_GRADIENT for root in roots)
    if first_kind is Kind.UNEXPLAINED or is_wrong_gradient:
        return roots + causes[1:]
    earlier = [root for root in roots if (root.step or 0) <= (causes[0].step or 0) + 1]
    later = [root for root in roots if root not in earlier]
    return earlier + causes + later


def _faults_of_one_run(pair: Pair, first: Finding) -> list[Finding]:
    """Its warnings count where the stages found no cause, and a wrong gradient also where they point at its line."""
    own, other = (explain_run(run.events).findings for run in pair.runs)
    faults = []
    for run, findings, others in ((pair.candidate, own, other), (pair.reference, other, own)):
        shared = set(map(_identity, others))
        for finding in findings:
            kind = Kind(finding.kind)
            explains = Kind(first.kind) is Kind.UNEXPLAINED and kind in _EXPLAINING_WARNINGS
            shares_line = kind is Kind.WRONG_GRADIENT and finding.location == first.location
            counts = finding.severity == DIVERGENCE or explains or shares_line
            if counts and kind is not Kind.UNEXPLAINED and _identity(finding) not in shared:
                message = f"In the {run.name}: {finding.message}"
                faults.append(dataclasses.replace(finding, severity=DIVERGENCE, message=message))
    return faults


def _identity(finding: Finding) -> tuple[str, object]:
    return finding.kind, lines.place_of(finding.location) or finding.subject
