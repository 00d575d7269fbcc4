"""Puts the findings about two runs in order, and says how far the runs were compared."""

import dataclasses
from typing import Optional

import numpy as np

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import DIVERGENCE, NOTE, TWO_RUN_KINDS, Finding
from tftrace._explain.one_run import explain_run
from tftrace._explain.two_runs import data, forward, loss, rows, variables, walk, wording
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.wording import counted
from tftrace._log.events import Dropped, Event, InternalError, Unchecked

# No difference between graph and eager leads to these.
_NEVER_A_SYMPTOM = ("initial-weights", "loss-broadcast")
_EXPLAINING_WARNINGS = ("wrong-gradient", "missing-gradient", "non-finite")
_NEGLIGIBLE = 0.02


def explain_pair(
    candidate: list[Event], reference: list[Event], names: tuple[str, str] = ("candidate", "reference")
) -> Explanation:
    with np.errstate(all="ignore"):
        pair = Pair(candidate, reference, names)
        if not pair.indices:
            return _nothing_to_compare(pair)
        findings = _findings(pair)
        first = next((finding for finding in findings if finding.severity == DIVERGENCE), None)
        headlines = Headlines("the runs agree", _headline(pair, None), _headline(pair, first))
        return Explanation(tuple(findings), tuple(_gaps(pair)), headlines, _coverage(pair))


def _nothing_to_compare(pair: Pair) -> Explanation:
    reason = (
        "it holds no gradient of a variable; train inside the record() block, with functions first traced inside one"
    )
    empty = [run.name for run in pair.runs if not run.steps]
    headline = f"Nothing was compared: the {' and the '.join(empty)} recorded no training."
    return Explanation(
        (),
        tuple(Gap(f"the {name}", reason) for name in empty),
        Headlines("the runs agree", "", "", nothing_to_judge=headline),
        "Compared 0 steps.",
    )


def _findings(pair: Pair) -> list[Finding]:
    unmatched = variables.unmatched_variables(pair)
    if unmatched and variables.are_unrelated(pair):
        return [unmatched]
    search = walk.Walk(pair)
    # Other layers shift the seeds of those that follow, so other starting values are then no second cause.
    cause = unmatched or variables.initial_weights(pair) or search.first_cause()
    drift = max((gap.overall for gap in pair.weight_gaps.values()), default=None)
    if cause and cause.kind == "loss-reduction" and drift is not None and drift < _NEGLIGIBLE and _adapts(pair):
        return [_as_cancelled(cause)]
    cause = cause or data.dropped_remainder(pair) or forward.moving_statistics(pair)
    if cause is None:
        return _notes(pair, search, drift)
    causes = {cause.kind: cause}
    index = cause.step if cause.step in pair.indices else pair.indices[-1]
    for other in filter(None, walk.other_causes(pair, index or 0)):
        if _is_a_second_cause(cause, other, search):
            causes.setdefault(other.kind, other)
    ranked = sorted(causes.values(), key=_causal_order)
    return _with_one_run_causes(pair, [wording.with_callers(pair, finding) for finding in ranked])


def _is_a_second_cause(first: Finding, other: Finding, search: walk.Walk) -> bool:
    if first.kind == "loss-broadcast" and other.kind == "loss-reduction":
        return False
    if first.kind == "variable-set" and other.kind == "training-flag" and first.location == other.location:
        return False
    if {first.kind, other.kind} == {"optimizer-config", "optimizer-state"} and first.step == other.step:
        return False
    # A difference that the weights have outlived is harmless.
    return (other.step or 0) >= search.settled or (other.kind == "optimizer-config" and search.settled < 3)


def _causal_order(finding: Finding) -> tuple[int, int]:
    return finding.step or 0, (*TWO_RUN_KINDS, "unexplained").index(finding.kind)


def _adapts(pair: Pair) -> bool:
    """Such an optimizer divides by the size of the gradients."""
    updates = [update for step in pair.steps(pair.indices[0]) for update in step.updates]
    return bool(updates) and all(update.optimizer.class_name != "SGD" for update in updates)


def _as_cancelled(finding: Finding) -> Finding:
    message = f"{finding.message} The update undoes this, so the weights agree."
    return dataclasses.replace(finding, severity=NOTE, message=message, fix="Nothing, unless the optimizer changes.")


def _notes(pair: Pair, search: walk.Walk, drift: Optional[float]) -> list[Finding]:
    first = pair.indices[0]
    scaled = loss.reduction(pair, first, loss.loss_factor(pair, first))
    notes = [_as_cancelled(scaled)] if scaled else []
    if drift is not None and search.parted is not None and drift > _NEGLIGIBLE:
        message = (
            f"The weights drift apart little by little from about step {search.parted}, by up to {drift:.0%} of their "
            "movement, with no jump and no difference in settings or data. Training magnifies rounding in this way."
        )
        lines = [wording.training_line(run, step) for run, step, _, _ in pair.sides(first)]
        note = wording.finding("rounding", "weights", message, "To be sure, compare in float64.", lines, search.parted)
        notes.append(dataclasses.replace(note, severity=NOTE))
    return notes


def _with_one_run_causes(pair: Pair, causes: list[Finding]) -> list[Finding]:
    """A fault of one run alone, such as a stale value in its graph, is the root of what the stages see."""
    own, other = (explain_run(run.events).findings for run in pair.runs)
    unexplained = causes[0].kind == "unexplained"
    roots = []
    for run, findings, others in ((pair.candidate, own, other), (pair.reference, other, own)):
        shared = {(finding.kind, finding.subject, finding.location) for finding in others}
        roots += [
            dataclasses.replace(finding, severity=DIVERGENCE, message=f"In the {run.name}: {finding.message}")
            for finding in findings
            if (finding.kind, finding.subject, finding.location) not in shared and finding.kind != "unexplained"
            if finding.severity == DIVERGENCE or (unexplained and finding.kind in _EXPLAINING_WARNINGS)
        ]
    if not roots or causes[0].kind in _NEVER_A_SYMPTOM:
        return causes + roots
    earlier = [root for root in roots if unexplained or (root.step or 0) <= (causes[0].step or 0) + 1]
    return earlier + causes[unexplained:] + [root for root in roots if root not in earlier]


def _headline(pair: Pair, first: Optional[Finding]) -> str:
    if first is None:
        return f"The runs agree over {counted(pair.indices[-1] + 1, 'step')}."
    when = f"at step {first.step}" if first.step else "from the start"
    return f"The {pair.candidate.name} parts from the {pair.reference.name} {when}: {first.subject}."


def _coverage(pair: Pair) -> str:
    gradients = sum(all(step.norms for step in pair.steps(index)) for index in pair.indices)
    batches = sum(all(step.batches for step in pair.steps(index)) for index in pair.indices)
    samples = len(pair.weight_gaps) + all(0 in run.weights for run in pair.runs)
    return (
        f"Compared {counted(len(pair.matched), 'variable')} over {counted(pair.indices[-1] + 1, 'step')}: gradients at "
        f"{gradients}, batches at {batches}, and the weights {counted(samples, 'time')}."
    )


def _gaps(pair: Pair) -> list[Gap]:
    gaps, last = [], pair.indices[-1]
    for run, step, other, _ in pair.sides(pair.indices[0]):
        if max(run.steps) > last:
            why = f"the {other.name} ends there" if pair.both_move else "only one of the runs updates its weights"
            steps = f"steps {last + 1} to {max(run.steps)}" if max(run.steps) > last + 1 else f"step {last + 1}"
            gaps.append(Gap(f"{steps} of the {run.name}", why))
        if not run.weights.get(0):
            gaps.append(Gap(f"the starting weights of the {run.name}", "this log, or part of one, does not hold them"))
        if not rows.tables_of(step):
            gaps.append(Gap(f"the first batch of the {run.name}", "this log, or part of one, does not hold it"))
        gaps += [Gap(f"{event.subject}, in the {run.name}", event.reason) for event in run.of(Unchecked)]
        gaps += [Gap(f"{event.count} {event.what} of the {run.name}", event.reason) for event in run.of(Dropped)]
        gaps += [
            Gap(f"part of the {run.name}", f"tftrace failed in {event.where} with {event.failure.type}")
            for event in run.of(InternalError)
        ]
    return list(dict.fromkeys(gaps))
