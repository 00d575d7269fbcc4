"""Builds the explanation of two runs: its findings, its gaps, and the headline for each verdict."""

from collections.abc import Iterator
from typing import Optional

import numpy as np

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import DIVERGENCE, Finding, divergences_in, first_divergence
from tftrace._explain.two_runs.inference.comparison import InferenceComparison, compare_inference
from tftrace._explain.two_runs.logs import lines, rows
from tftrace._explain.two_runs.logs.pair import RunPair, Side
from tftrace._explain.two_runs.logs.steps import TrainingRun
from tftrace._explain.two_runs.logs.variables import in_order_of_making
from tftrace._explain.two_runs.origins import chance, libraries, resume
from tftrace._explain.two_runs.origins.own_faults import with_one_run_causes
from tftrace._explain.two_runs.training import comparison
from tftrace._explain.two_runs.training.comparison import TrainingComparison
from tftrace._explain.wording import count, sentences
from tftrace._log.comparison import Batch, Weights
from tftrace._log.events import (
    Call,
    Dropped,
    Event,
    Gradient,
    InternalError,
    Raised,
    Started,
    Unchecked,
    Update,
    dropped_totals,
)
from tftrace._log.inference import Inference, InferenceBatch
from tftrace._log.kinds import OF_A_SEED, Kind
from tftrace._log.same_step import Experiment

_OTHER_FORMATS = Gap(
    "the weights, the batches and the outputs",
    "one log is of an older format, whose summaries of them are made in another way",
    "Record the older run again with this version of tftrace.",
)
_NOT_HELD = "this log, or part of one, does not hold"


def explain_pair(
    candidate: list[Event],
    reference: list[Event],
    names: tuple[str, str] = ("candidate", "reference"),
    *,
    training_only: bool = False,
    experiment: Optional[Experiment] = None,
) -> Explanation:
    """Explains why a candidate differs from its reference. With an `experiment`, their steps are also replayed.

    Where the training differs, so must all that comes of it, and so inference is then not compared.
    """
    gaps: list[Gap] = []
    if len({event.summaries for event in (*candidate, *reference) if isinstance(event, Started)}) > 1:
        candidate, reference, gaps = _without_summaries(candidate), _without_summaries(reference), [_OTHER_FORMATS]
    with np.errstate(all="ignore"):
        pair, training = _best_pairing(candidate, reference, names, experiment)
        findings, parted = training.findings, first_divergence(training.findings)
        inference = InferenceComparison()
        if not (parted or training_only or gaps):
            inference = compare_inference(pair, experiment)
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
        gaps += [*training.gaps, *inference.gaps, *_coverage_gaps(pair, has_inference)]
        told = _training_summary(pair), training.sentence(), inference.summary(bool(pair.indices))
        return Explanation(
            tuple(lines.with_owners(pair, findings)),
            tuple(gaps),
            _headlines(pair, findings, training, inference),
            sentences(*told) or "Compared 0 steps.",
            layers=inference.chart(),
            ops=training.chart or inference.ops,
        )


def _without_summaries(events: list[Event]) -> list[Event]:
    return [event for event in events if not isinstance(event, (Batch, InferenceBatch, Weights))]


def _best_pairing(
    candidate: list[Event], reference: list[Event], names: tuple[str, str], experiment: Optional[Experiment]
) -> tuple[RunPair, TrainingComparison]:
    """Compares the training, and tries a second pairing of variables that only their order tells apart.

    The one with fewer causes wins, since no wrong pairing makes two steps agree.
    """
    pair = RunPair(candidate, reference, names)
    training = comparison.explain_training(pair, experiment) if pair.indices else TrainingComparison()
    if training.cause_count and not pair.start_alike:
        second = RunPair(candidate, reference, names, in_order_of_making)
        if second.matched != pair.matched:
            explained = comparison.explain_training(second, experiment)
            if explained.comparisons and explained.cause_count < training.cause_count:
                return second, explained
    return pair, training


def _coverage_gaps(pair: RunPair, has_inference: bool) -> list[Gap]:
    """Returns what was not compared. A gap has a remedy where both runs did something that was not.

    `has_inference` says that both runs evaluated or predicted, which has gaps of its own.
    """
    if pair.indices:
        found = list(_uncompared_training(pair))
        for side in pair.sides(pair.indices[0]):
            found += [*_gaps_in_training(pair, side), *_gaps_of_recording(side.run)]
        return list(dict.fromkeys(found))
    found = [gap for run in pair.runs for gap in _gaps_of_recording(run)]
    if has_inference:
        found += [Gap(f"the training of the {run.name}", "only that run trained") for run in pair.runs if run.steps]
        return list(dict.fromkeys(found))
    return [*_with_nothing_in_common(pair), *dict.fromkeys(found)]


def _uncompared_training(pair: RunPair) -> Iterator[Gap]:
    if not pair.weight_distances and not any(pair.norm_pairs(index) for index in pair.indices):
        yield Gap(
            "the training",
            "the logs hold neither gradients nor weights that can be laid side by side",
            'Record both runs with taps, let both update their weights, and save the logs without omit="weights".',
        )


def _gaps_in_training(pair: RunPair, side: Side) -> Iterator[Gap]:
    run, last = side.run, pair.indices[-1]
    if max(run.steps) > last:
        why = f"the {side.other.name} ends there" if pair.move_alike else "only one of the runs updates its weights"
        steps = f"steps {last + 1} to {max(run.steps)}" if max(run.steps) > last + 1 else f"step {last + 1}"
        yield Gap(f"{steps} of the {run.name}", why)
    if min(run.steps) < pair.indices[0]:
        steps = count(pair.indices[0], "step")
        yield Gap(f"the first {steps} of the {run.name}", f"the {side.other.name} resumes after them")
    if not run.weights.get(min(run.steps)):
        yield Gap(f"the starting weights of the {run.name}", f"{_NOT_HELD} them")
    if not rows.tables_of(side.step):
        yield Gap(f"the first batch of the {run.name}", f"{_NOT_HELD} it")


def _gaps_of_recording(run: TrainingRun) -> Iterator[Gap]:
    for raised in run.of(Raised):
        if raised.left_block:
            remedy = "Explain that run by itself, mend the error, and record it again."
            yield Gap(f"the rest of the {run.name}", f"it ended with {raised.failure.type}", remedy)
    for unchecked in run.of(Unchecked):
        yield Gap(f"{unchecked.subject}, in the {run.name}", unchecked.reason)
    for dropped in dropped_totals(run.of(Dropped)):
        yield Gap(f"{dropped.count} {dropped.what} of the {run.name}", dropped.reason)
    for error in run.of(InternalError):
        yield Gap(f"part of the {run.name}", f"tftrace failed in {error.where} with {error.failure.type}")


def _with_nothing_in_common(pair: RunPair) -> Iterator[Gap]:
    if all(ran_anything(run.events) for run in pair.runs):
        reason = "they have neither training nor a model's inputs and outputs in common"
        yield Gap("all that the runs did", reason, "Record both as they train, or as they run on the same rows.")
    reason = (
        "it holds no gradient of a variable; train inside the record() block, with functions first traced inside one"
    )
    yield from (Gap(f"the {run.name}", reason) for run in pair.runs if not run.steps and not run.of(Inference))


def _training_summary(pair: RunPair) -> str:
    """Says how much of the training was compared. It is empty unless both runs trained."""
    if not pair.indices:
        return ""
    gradients = sum(all(step.norms for step in pair.steps(index)) for index in pair.indices)
    batches = sum(pair.both_kept_batches(index) for index in pair.indices)
    samples = len(pair.weight_distances) + all(0 in run.weights for run in pair.runs)
    return (
        f"Compared {count(len(pair.matched), 'variable')} over {pair.span}: gradients at "
        f"{gradients}, batches at {batches}, and the weights {count(samples, 'time')}."
    )


def _headlines(
    pair: RunPair, findings: list[Finding], training: TrainingComparison, inference: InferenceComparison
) -> Headlines:
    is_in_training = bool(divergences_in(training.findings))
    diverge = _where_they_part(pair, first_divergence(findings), is_in_training)
    if is_in_training and training.steps_agree and not training.trains_other_variables:
        diverge = sentences(diverge, f"The {training.what_agrees} agree.")
    return Headlines("the runs agree", _agreement(pair, inference), diverge, _nothing_to_judge(pair))


def _where_they_part(pair: RunPair, first: Optional[Finding], is_in_training: bool) -> str:
    if first is None:
        return ""
    own, other = pair.names
    if not is_in_training:
        trained = "The runs train alike, but the" if pair.indices and pair.shorter is None else "The"
        return f"{trained} {own} gives other results than the {other}: {first.subject}."
    when = f"at step {first.step}" if first.step else "from the start"
    return f"The {own} parts from the {other} {when}: {first.subject}."


def _agreement(pair: RunPair, inference: InferenceComparison) -> str:
    steps = f"over {pair.span}" if pair.indices else ""
    rows = f"on {count(inference.row_count, 'row')} of inference" if inference.pairs else ""
    agreement = f"The runs agree {' and '.join(filter(None, (steps, rows)))}"
    if pair.shorter is None:
        return f"{agreement}."
    longer = next(run for run in pair.runs if run is not pair.shorter)
    return (
        f"{agreement}, but the {pair.shorter.name} ends there, and the {longer.name} takes {max(longer.steps) + 1:,}."
    )


def _nothing_to_judge(pair: RunPair) -> Optional[str]:
    idle = " and the ".join(run.name for run in pair.runs if not ran_anything(run.events))
    return f"Nothing was compared: the {idle} recorded no training, evaluation or prediction." if idle else None


def may_have_a_root_in_one_run(explanation: Explanation) -> bool:
    """Tells whether a fault of one run's graphs could be behind the difference, so that each is worth a replay."""
    kinds = {Kind(finding.kind) for finding in explanation.findings if finding.severity == DIVERGENCE}
    # Runs that are seeded otherwise need no more reason to shuffle and draw otherwise.
    by_chance = set(OF_A_SEED) if Kind.INITIAL_WEIGHTS in kinds else set()
    return bool(explanation.open_gaps) or not kinds <= {*by_chance, Kind.RESUME}


def ran_anything(events: list[Event]) -> bool:
    """Tells whether a log holds a call, a gradient, an update or an inference."""
    return any(isinstance(event, (Call, Gradient, Inference, Update)) for event in events)
