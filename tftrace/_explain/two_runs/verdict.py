"""The explanation of two runs: its findings, its gaps, and the words for each verdict."""

from typing import Optional

import numpy as np

from tftrace._explain.explanation import Explanation, Headlines
from tftrace._explain.finding import DIVERGENCE, Finding
from tftrace._explain.two_runs import causes, coverage, wording
from tftrace._explain.two_runs.inference.comparison import Compared, compare_inference
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.wording import count
from tftrace._log.events import Event

_QUESTION = "the runs agree"


def explain_pair(
    candidate: list[Event],
    reference: list[Event],
    names: tuple[str, str] = ("candidate", "reference"),
    *,
    training_only: bool = False,
) -> Explanation:
    """Where the training differs, so must all that comes of it, which is then not compared."""
    with np.errstate(all="ignore"):
        pair = Pair(candidate, reference, names)
        findings = causes.findings_of(pair) if pair.indices else []
        parted = first_divergence(findings)
        inference = Compared() if parted or training_only else compare_inference(pair)
        if inference.diverges:
            findings = [*causes.with_one_run_causes(pair, inference.findings), *findings]
        else:
            findings += inference.findings
        gaps = [*inference.gaps, *coverage.gaps(pair, has_inference=bool(inference.pairs or inference.gaps))]
        headlines = Headlines(
            _QUESTION,
            agree=_agreement(pair, inference),
            diverge=_where_they_part(pair, first_divergence(findings), is_in_training=parted is not None),
            nothing_to_judge=_nothing_to_judge(pair),
        )
        summary = (
            wording.sentences(coverage.summary(pair), inference.summary(bool(pair.indices))) or "Compared 0 steps."
        )
        return Explanation(tuple(findings), tuple(gaps), headlines, summary, layers=inference.chart())


def first_divergence(findings: list[Finding]) -> Optional[Finding]:
    return next((finding for finding in findings if finding.severity == DIVERGENCE), None)


def _agreement(pair: Pair, inference: Compared) -> str:
    steps = f"over {count(pair.indices[-1] + 1, 'step')}" if pair.indices else ""
    rows = f"on {count(inference.row_count, 'row')} of inference" if inference.pairs else ""
    return f"The runs agree {' and '.join(filter(None, (steps, rows)))}."


def _where_they_part(pair: Pair, first: Optional[Finding], is_in_training: bool) -> str:
    if first is None:
        return ""
    own, other = pair.names
    if not is_in_training:
        trained = "The runs train alike, but the" if pair.indices else "The"
        return f"{trained} {own} gives other results than the {other}: {first.subject}."
    when = f"at step {first.step}" if first.step else "from the start"
    return f"The {own} parts from the {other} {when}: {first.subject}."


def _nothing_to_judge(pair: Pair) -> Optional[str]:
    idle = " and the ".join(run.name for run in pair.runs if not coverage.did_work(run.events))
    return f"Nothing was compared: the {idle} recorded no training, evaluation or prediction." if idle else None
