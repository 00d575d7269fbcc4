"""Puts a fault of one run alone before the difference between two runs that it leads to."""

import dataclasses
from typing import Optional

from tftrace._explain.finding import DIVERGENCE, Finding, place_of
from tftrace._explain.one_run.verdict import explain_run
from tftrace._explain.two_runs.logs.pair import RunPair
from tftrace._explain.two_runs.training.checks import IN_THE_STEP
from tftrace._log.kinds import Kind

# No difference between graph and eager leads to these.
_NEVER_A_SYMPTOM = (Kind.INITIAL_WEIGHTS, Kind.LOSS_BROADCAST)
_EXPLAINING_WARNINGS = (Kind.WRONG_GRADIENT, Kind.MISSING_GRADIENT, Kind.NON_FINITE)


def with_one_run_causes(pair: RunPair, causes: list[Finding]) -> list[Finding]:
    """Adds the faults of one run alone, such as a stale value in its graph, and drops what they explain."""
    first_kind = Kind(causes[0].kind)
    roots = _faults_of_one_run(pair, causes[0])
    if not roots or first_kind in _NEVER_A_SYMPTOM:
        return causes + roots
    is_wrong_gradient = any(root.kind == Kind.WRONG_GRADIENT for root in roots)
    if first_kind is Kind.UNEXPLAINED or is_wrong_gradient:
        return roots + [each for each in causes[1:] if each.kind != Kind.COMPUTATION]
    proven = {place_of(root.location) for root in roots if root.confirmed}
    earlier = [root for root in roots if (root.step or 0) <= (causes[0].step or 0) + 1]
    causes = [each for each in causes if not _is_an_effect_at(proven, each)]
    later = [root for root in roots if root not in earlier]
    return earlier + causes + later


def _is_an_effect_at(places: set[Optional[tuple[str, int]]], finding: Finding) -> bool:
    is_in_the_step = finding.kind in (*IN_THE_STEP, Kind.COMPUTATION)
    return is_in_the_step and not places.isdisjoint(map(place_of, (finding.location, *finding.related)))


def _faults_of_one_run(pair: RunPair, first: Finding) -> list[Finding]:
    """Returns the divergences that only one of the runs has by itself.

    Its warnings count where no cause was found, and a wrong gradient also where the cause is at one of its lines.
    """
    own, other = (explain_run(run.events).findings for run in pair.runs)
    faults = []
    for run, findings, others in ((pair.candidate, own, other), (pair.reference, other, own)):
        shared = set(map(_identity, others))
        for finding in findings:
            kind = Kind(finding.kind)
            explains = first.kind == Kind.UNEXPLAINED and kind in _EXPLAINING_WARNINGS
            shares_line = kind is Kind.WRONG_GRADIENT and first.location in (finding.location, *finding.related)
            counts = finding.severity == DIVERGENCE or explains or shares_line
            if counts and kind is not Kind.UNEXPLAINED and _identity(finding) not in shared:
                message = f"In the {run.name}: {finding.message}"
                faults.append(dataclasses.replace(finding, severity=DIVERGENCE, message=message))
    return faults


def _identity(finding: Finding) -> tuple[str, object]:
    return finding.kind, place_of(finding.location) or finding.subject
