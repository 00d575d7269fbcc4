"""The explanation of two runs: its findings, its gaps, and the words for each verdict."""

from typing import Optional

import numpy as np

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import DIVERGENCE, Finding
from tftrace._explain.two_runs import causes, chance, coverage, libraries, lines, matching, resume, wording
from tftrace._explain.two_runs.causes import Training
from tftrace._explain.two_runs.inference.comparison import Compared, compare_inference
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.roots import with_one_run_causes
from tftrace._explain.wording import count
from tftrace._log.comparison import Batch, Weights
from tftrace._log.events import Event, Started
from tftrace._log.inference import InferenceBatch
from tftrace._log.kinds import OF_A_SEED, Kind
from tftrace._log.same_step import Experiment

_QUESTION = "the runs agree"
_OTHER_FORMATS = Gap(
    "the weights, the batches and the outputs",
    "one log is of an older format, whose summaries of them are made in another way",
    "Record the older run again with this version of tftrace.",
)


def explain_pair(
    candidate: list[Event],
    reference: list[Event],
    names: tuple[str, str] = ("candidate", "reference"),
    *,
    training_only: bool = False,
    experiment: Optional[Experiment] = None,
) -> Explanation:
    """Where the training differs, so must all that comes of it, which is then not compared."""
    gaps: list[Gap] = []
    if len({event.summaries for event in (*candidate, *reference) if isinstance(event, Started)}) > 1:
        candidate, reference, gaps = _without_summaries(candidate), _without_summaries(reference), [_OTHER_FORMATS]
    with np.errstate(all="ignore"):
        pair, training = _best_pairing(candidate, reference, names, experiment)
        findings, parted = training.findings, first_divergence(training.findings)
        inference = Compared() if parted or training_only or gaps else compare_inference(pair, experiment)
        if inference.diverges:
            findings = [*with_one_run_causes(pair, resume.with_partial_save(pair, inference.findings)), *findings]
        else:
            findings = findings + inference.findings
        differences = [each for comparison in training.comparisons.values() for each in comparison.differences]
        findings = libraries.with_versions(pair, lines.with_owners(pair, findings), differences)
        if not (training_only or differences or inference.ops):
            # Steps that differ from one state are not the same code, whatever their lines say.
            findings = chance.with_suspects(pair, findings)
        has_inference = bool(inference.pairs or inference.gaps or gaps)
        gaps += [*training.gaps, *inference.gaps, *coverage.gaps(pair, has_inference)]
        first = first_divergence(findings)
        diverge = _where_they_part(pair, first, is_in_training=parted is not None)
        steps_agree = parted is not None and training.steps_agree and not training.trains_other_variables
        headlines = Headlines(
            _QUESTION,
            agree=_agreement(pair, inference),
            diverge=wording.sentences(diverge, f"The {training.what_agrees} agree." * steps_agree),
            nothing_to_judge=_nothing_to_judge(pair),
        )
        told = coverage.summary(pair), training.sentence(), inference.summary(bool(pair.indices))
        return Explanation(
            tuple(lines.with_owners(pair, findings)),
            tuple(gaps),
            headlines,
            wording.sentences(*told) or "Compared 0 steps.",
            layers=inference.chart(),
            ops=training.chart or inference.ops,
        )


def _best_pairing(
    candidate: list[Event], reference: list[Event], names: tuple[str, str], experiment: Optional[Experiment]
) -> tuple[Pair, Training]:
    """Variables of one shape and other values can be paired in two ways. No wrong pairing makes two steps agree."""
    pair = Pair(candidate, reference, names)
    training = causes.explain_training(pair, experiment) if pair.indices else Training()
    if training.cause_count and not pair.start_alike:
        second = Pair(candidate, reference, names, matching.in_order_of_making)
        if second.matched != pair.matched:
            explained = causes.explain_training(second, experiment)
            if explained.comparisons and explained.cause_count < training.cause_count:
                return second, explained
    return pair, training


def _without_summaries(events: list[Event]) -> list[Event]:
    return [event for event in events if not isinstance(event, (Batch, InferenceBatch, Weights))]


def first_divergence(findings: list[Finding]) -> Optional[Finding]:
    return next((finding for finding in findings if finding.severity == DIVERGENCE), None)


def may_have_a_root_in_one_run(explanation: Explanation) -> bool:
    """Whether a fault of one run's graphs could be behind the difference, so that each run is worth a replay."""
    kinds = {Kind(finding.kind) for finding in explanation.findings if finding.severity == DIVERGENCE}
    # Runs that are seeded otherwise need no more reason to shuffle and draw otherwise.
    by_chance = set(OF_A_SEED) if Kind.INITIAL_WEIGHTS in kinds else set()
    return bool(explanation.open_gaps) or not kinds <= {*by_chance, Kind.RESUME}


def _agreement(pair: Pair, inference: Compared) -> str:
    steps = f"over {pair.span}" if pair.indices else ""
    rows = f"on {count(inference.row_count, 'row')} of inference" if inference.pairs else ""
    agreement = f"The runs agree {' and '.join(filter(None, (steps, rows)))}"
    if pair.shorter is None:
        return f"{agreement}."
    longer = next(run for run in pair.runs if run is not pair.shorter)
    return (
        f"{agreement}, but the {pair.shorter.name} ends there, and the {longer.name} takes {max(longer.steps) + 1:,}."
    )


def _where_they_part(pair: Pair, first: Optional[Finding], is_in_training: bool) -> str:
    if first is None:
        return ""
    own, other = pair.names
    if not is_in_training:
        trained = "The runs train alike, but the" if pair.indices and pair.shorter is None else "The"
        return f"{trained} {own} gives other results than the {other}: {first.subject}."
    when = f"at step {first.step}" if first.step else "from the start"
    return f"The {own} parts from the {other} {when}: {first.subject}."


def _nothing_to_judge(pair: Pair) -> Optional[str]:
    idle = " and the ".join(run.name for run in pair.runs if not coverage.did_work(run.events))
    return f"Nothing was compared: the {idle} recorded no training, evaluation or prediction." if idle else None
