"""Explains the logs of one job's workers: where they drift apart, and what each gets wrong alone."""

import dataclasses
import re
from typing import Optional

import numpy as np

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import NOTE, SEVERITIES, Finding
from tftrace._explain.one_run import explain_run
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs import coverage, lines, wording, worker_state
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.stages import optimizer
from tftrace._explain.two_runs.stages.table import causes_of
from tftrace._explain.two_runs.symptom import Parting, Symptom, When
from tftrace._explain.two_runs.verdict import first_divergence
from tftrace._explain.wording import count
from tftrace._log.events import Event, Started
from tftrace._log.kinds import Kind

# Workers apply the same all-reduced gradients, so their weights should be equal to the last bit.
_SAME_WEIGHTS = 1e-5


def explain_workers(logs: list[list[Event]]) -> Explanation:
    """Each worker is held against the first. Batches, losses and local gradients differ by design."""
    if len(logs) < 2:
        raise ValueError(f"comparing workers takes at least two logs, not {len(logs)}")
    workers = sorted(zip(_names(logs), logs), key=lambda worker: _chief_first(worker[0]))
    chief, chief_events = workers[0]
    findings: list[Finding] = []
    gaps: list[Gap] = []
    step_counts = []
    with np.errstate(all="ignore"):
        for name, events in workers[1:]:
            pair = Pair(events, chief_events, (name, chief))
            findings += _drift(pair)
            gaps += _gaps(pair)
            step_counts.append(pair.indices[-1] + 1 if pair.indices else 0)
    explanations = {name: explain_run(events) for name, events in workers}
    findings += _own_findings(explanations)
    for name, explanation in explanations.items():
        gaps += [dataclasses.replace(gap, subject=f"{gap.subject}, on {name}") for gap in explanation.unchecked]
    findings.sort(key=_rank)
    steps = min(step_counts)
    is_idle = not any(map(coverage.did_work, logs))
    headlines = Headlines(
        "the workers stay together",
        agree="The workers stay together.",
        diverge=_divergence_headline(first_divergence(findings), steps),
        nothing_to_judge="Nothing was compared: no worker ran a tf.function or took a gradient." if is_idle else None,
    )
    summary = (
        f"Compared the weights, optimizers, traces and Python state of {len(logs)} workers over {count(steps, 'step')}."
    )
    return Explanation(tuple(findings), tuple(dict.fromkeys(gaps)), headlines, summary)


def _names(logs: list[list[Event]]) -> list[str]:
    names = [next((event.worker for event in events if isinstance(event, Started)), None) for events in logs]
    if None in names or len(set(names)) < len(names):
        return [f"log {number}" for number in range(1, len(logs) + 1)]
    return [name or "" for name in names]


def _chief_first(name: str) -> tuple[bool, int, str]:
    """A name is a task's type and index. Sorting by length first puts "worker 2" before "worker 10"."""
    return not name.startswith("chief"), len(name), name


def _rank(finding: Finding) -> tuple[int, bool, int]:
    return SEVERITIES.index(finding.severity), Kind(finding.kind) is not Kind.REPLICA_DRIFT, finding.step or 0


def _divergence_headline(first: Optional[Finding], steps: int) -> str:
    if first is None:
        return ""
    if Kind(first.kind) is Kind.REPLICA_DRIFT:
        return f"The workers drift apart at step {first.step}: {first.subject}."
    together = "The workers stay together" if steps else "The workers' training could not be compared"
    return f"{together}, but graph and eager diverge: {first.subject}."


def _drift(pair: Pair) -> list[Finding]:
    """One finding at most. A difference in Python that has not reached the weights is a warning."""
    state = worker_state.differing_state(pair)
    warnings = [finding for finding in state if finding.severity != NOTE] + worker_state.extra_traces(pair)
    weights = _parted_weights(pair) if pair.indices else None
    if weights is None:
        return (warnings or state)[:1]
    earlier = next((finding for finding in warnings if (finding.step or 0) <= (weights.step or 0)), None)
    if earlier is None:
        return [weights]
    shown = [earlier.location, *earlier.related[:1], weights.location, *weights.related]
    message = f"{weights.message} Before that: {earlier.message}"
    return [lines.showing(dataclasses.replace(weights, message=message, step=weights.step or 0), shown)]


def _parted_weights(pair: Pair) -> Optional[Finding]:
    distances = pair.weight_distances
    parted = next((index for index, weights in distances.items() if weights.overall > _SAME_WEIGHTS), None)
    since = max((index for index in distances if parted is None or index < parted), default=0)
    cause = next(causes_of(Symptom(When.START, pair, pair.indices[0], Parting(since, parted))), None)
    if cause is not None:
        fix = Fix("Load or set the weights alike on every worker. Only those made in strategy.scope() are shared.")
    elif parted is not None:
        cause = _update_cause(pair, since, parted) or _unshared_write(pair, since, parted)
        fix = Fix(f"Every worker must make the same update. Compute it {worker_state.SHARE_IT}")
    else:
        return None
    name, chief = pair.candidate.name, pair.reference.name
    return dataclasses.replace(
        cause,
        kind=Kind.REPLICA_DRIFT.value,
        subject=f"{cause.subject} on {name}",
        message=f"The weights on {name} part from those on {chief}. {_about_workers(pair, cause.message)}",
        fix=fix,
        proof=cause.proof and _about_workers(pair, cause.proof),
    )


def _about_workers(pair: Pair, text: str) -> str:
    """The stages write "in the candidate". Of a worker one says "on worker 1", with no article."""

    def reworded(match: "re.Match[str]") -> str:
        words = f"on {match['name']}" if match["preposition"] else match["name"]
        return words.capitalize() if match[0][0].isupper() else words

    names = "|".join(re.escape(run.name) for run in pair.runs)
    return re.sub(rf"\b(?P<preposition>[Ii]n )?[Tt]he (?P<name>{names})\b", reworded, text)


def _update_cause(pair: Pair, since: int, parted: int) -> Optional[Finding]:
    for index in pair.indices:
        if since <= index < parted:
            cause = optimizer.cause_in_update(pair, index, by_hand_too=True)
            if cause is not None:
                return cause
    return None


def _unshared_write(pair: Pair, since: int, parted: int) -> Finding:
    """The drift is measured. What caused it is left open, and the message says so."""
    weights = pair.weight_distances[parted]
    name = wording.short_name(pair.candidate.variables[weights.worst_key])
    when = f"step {since}" if parted == since + 1 else f"steps {since} to {parted - 1}"
    message = (
        f"They last agree before {when}, and {name} differs most. The optimizers agree, so one worker assigns its "
        "weights by itself, or the gradients are applied without being all-reduced."
    )
    step = pair.candidate.steps[max(index for index in pair.indices if index < parted)]
    shown = [
        *(
            each.location
            for found in pair.candidate.assignments.values()
            for each in found
            if each not in pair.candidate.assignments.get(0, ()) and not each.are_scalars
        ),
        *(update.optimizer.location for update in step.updates),
    ]
    proof = (
        f"Both workers' weights were sampled after step {parted - 1}. They differ by "
        f"{wording.percent(weights.overall)} of how far they have moved."
    )
    return wording.finding(Kind.REPLICA_DRIFT, name, message, Fix(""), shown, since, proof=proof)


def _own_findings(explanations: dict[str, Explanation]) -> list[Finding]:
    """A cause that several workers share is said once."""
    grouped: dict[object, tuple[Finding, list[str]]] = {}
    for name, explanation in explanations.items():
        for finding in explanation.findings:
            key = finding.kind, finding.subject, finding.location and finding.location.line
            grouped.setdefault(key, (finding, []))[1].append(name)
    return [
        dataclasses.replace(finding, message=f"On {wording.few_names(names)}: {finding.message}")
        for finding, names in grouped.values()
    ]


def _gaps(pair: Pair) -> list[Gap]:
    gaps = []
    for run, other in (pair.runs, pair.runs[::-1]):
        if not run.steps:
            remedy = "Train inside the record() block on every worker, with functions first traced inside it."
            gaps.append(Gap(f"the training on {run.name}", "its log holds no gradient", remedy))
        elif other.steps and max(run.steps) > max(other.steps):
            gaps.append(Gap(f"{run.name} after step {max(other.steps)}", f"the log of {other.name} ends there"))
    if pair.indices and not pair.weight_distances:
        remedy = 'Record at least one update on every worker, and save the logs without omit="weights".'
        gaps.append(Gap(f"the weights on {pair.candidate.name}", "the logs hold no samples from the same step", remedy))
    return gaps
