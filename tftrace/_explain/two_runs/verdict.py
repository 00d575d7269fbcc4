"""The explanation of two runs: its findings, its gaps, and the words for each verdict."""

from typing import Optional

import numpy as np

from tftrace._explain.explanation import Explanation, Headlines
from tftrace._explain.finding import DIVERGENCE, Finding
from tftrace._explain.two_runs import causes, coverage
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.wording import count
from tftrace._log.events import Event

_QUESTION = "the runs agree"


def explain_pair(
    candidate: list[Event], reference: list[Event], names: tuple[str, str] = ("candidate", "reference")
) -> Explanation:
    with np.errstate(all="ignore"):
        pair = Pair(candidate, reference, names)
        if not pair.indices:
            return _without_common_steps(pair)
        findings = causes.findings_of(pair)
        headlines = Headlines(
            _QUESTION,
            agree=f"The runs agree over {count(pair.indices[-1] + 1, 'step')}.",
            diverge=_where_they_part(pair, first_divergence(findings)),
        )
        return Explanation(tuple(findings), tuple(coverage.gaps(pair)), headlines, coverage.summary(pair))


def first_divergence(findings: list[Finding]) -> Optional[Finding]:
    return next((finding for finding in findings if finding.severity == DIVERGENCE), None)


def _where_they_part(pair: Pair, first: Optional[Finding]) -> str:
    if first is None:
        return ""
    when = f"at step {first.step}" if first.step else "from the start"
    return f"The {pair.candidate.name} parts from the {pair.reference.name} {when}: {first.subject}."


def _without_common_steps(pair: Pair) -> Explanation:
    """Runs that both did something else are inconclusive. With an idle run there is nothing to judge."""
    nothing = None
    if not all(coverage.did_work(run.events) for run in pair.runs):
        untrained = " and the ".join(run.name for run in pair.runs if not run.steps)
        nothing = f"Nothing was compared: the {untrained} recorded no training."
    headlines = Headlines(_QUESTION, agree="", diverge="", nothing_to_judge=nothing)
    return Explanation((), tuple(coverage.gaps_without_steps(pair)), headlines, "Compared 0 steps.")
