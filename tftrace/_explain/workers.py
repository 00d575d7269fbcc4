"""Explains the logs of one job's workers: where they drift apart (`replica-drift`), and what each gets wrong alone."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import NOTE, SEVERITIES, WARNING, Finding, Fix, first_divergence, make_finding, with_lines
from tftrace._explain.one_run.verdict import explain_run
from tftrace._explain.two_runs import verdict
from tftrace._explain.two_runs.logs.pair import RunPair
from tftrace._explain.two_runs.logs.steps import TrainingRun
from tftrace._explain.two_runs.training import updates
from tftrace._explain.two_runs.training.checks import causes_of
from tftrace._explain.two_runs.training.search import Parting, SearchPoint, When
from tftrace._explain.wording import count, few_names, percent, short_name
from tftrace._log.events import Event, Location, Started, StateAccess, StateChange, Trace
from tftrace._log.kinds import Kind

# Workers apply the same all-reduced gradients, so their weights should be equal to the last bit.
_SAME_WEIGHTS = 1e-5
_SHARE_IT = "from something that all workers share, such as the step, or all-reduce it first."
# How a log describes an object, or a value that it leaves out. Such text differs from process to process.
_NOT_A_VALUE = re.compile(r"^<|0x[0-9a-f]{6}")


def explain_workers(logs: list[list[Event]]) -> Explanation:
    """Compares each worker with the chief. Batches, losses and local gradients differ by design, and are left out."""
    if len(logs) < 2:
        raise ValueError(f"comparing workers takes at least two logs, not {len(logs)}")
    workers = sorted(zip(_names(logs), logs), key=lambda worker: _chief_first(worker[0]))
    chief, chief_events = workers[0]
    findings: list[Finding] = []
    gaps: list[Gap] = []
    step_counts = []
    with np.errstate(all="ignore"):
        for name, events in workers[1:]:
            pair = RunPair(events, chief_events, (name, chief))
            findings += _drift(pair)
            gaps += _gaps(pair)
            step_counts.append(pair.indices[-1] + 1 if pair.indices else 0)
    explanations = {name: explain_run(events) for name, events in workers}
    findings += _own_findings(explanations)
    for name, explanation in explanations.items():
        gaps += [dataclasses.replace(gap, subject=f"{gap.subject}, on {name}") for gap in explanation.unchecked]
    findings.sort(key=_rank)
    steps = min(step_counts)
    is_idle = not any(map(verdict.ran_anything, logs))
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
    """Sorts the workers.

    A name is a task's type and index. Sorting by length first puts "worker 2" before "worker 10".
    """
    return not name.startswith("chief"), len(name), name


def _drift(pair: RunPair) -> list[Finding]:
    """Returns at most one finding about two workers.

    A difference in Python that has not reached the weights is a warning.
    """
    state = _differing_state(pair)
    warnings = [finding for finding in state if finding.severity != NOTE] + _extra_traces(pair)
    weights = _parted_weights(pair) if pair.indices else None
    if weights is None:
        return (warnings or state)[:1]
    earlier = next((finding for finding in warnings if (finding.step or 0) <= (weights.step or 0)), None)
    if earlier is None:
        return [weights]
    shown = [earlier.location, *earlier.related[:1], weights.location, *weights.related]
    message = f"{weights.message} Before that: {earlier.message}"
    return [with_lines(dataclasses.replace(weights, message=message, step=weights.step or 0), shown)]


def _differing_state(pair: RunPair) -> list[Finding]:
    """Finds Python state that two workers' traces read with other values, earliest first.

    State that only says which worker this is gets a note, and the rest a warning.
    """
    own, other = map(_histories, pair.runs)
    findings = []
    for key in own:
        finding = _first_difference(pair, own[key], other[key]) if key in other else None
        if finding is not None:
            findings.append(finding)
    return sorted(findings, key=lambda finding: finding.step or 0)


class _Reading(NamedTuple):
    """Holds the value of some Python state from one step on."""

    step: int
    access: StateAccess
    text: str
    fingerprint: Optional[str]

    def differs_from(self, other: "_Reading") -> bool:
        if self.fingerprint and other.fingerprint:
            return self.fingerprint != other.fingerprint
        # A description is cut short, so it can show a difference and never rule one out.
        return self.text != other.text


def _histories(run: TrainingRun) -> dict[tuple[int, str], list[_Reading]]:
    """Returns, by line and path, each value that a graph was traced with or went stale against."""
    found: dict[tuple[int, str], list[_Reading]] = {}
    for reading in _readings(run):
        is_comparable = reading.fingerprint or not _NOT_A_VALUE.search(reading.text)
        if is_comparable and not reading.access.only_printed:
            history = found.setdefault((reading.access.location.line, reading.access.path), [])
            if not history or reading.differs_from(history[-1]):
                history.append(reading)
    return found


def _readings(run: TrainingRun) -> Iterator[_Reading]:
    for event in run.events:
        if isinstance(event, Trace) and not event.for_dataset:
            yield from (_Reading(event.step, read, read.value, read.fingerprint) for read in event.reads)
        elif isinstance(event, StateChange):
            yield _Reading(event.step, event.read, event.value, event.fingerprint)


def _first_difference(pair: RunPair, own: list[_Reading], other: list[_Reading]) -> Optional[Finding]:
    for step in sorted({reading.step for reading in own + other}):
        mine, theirs = _value_at(own, step), _value_at(other, step)
        if mine.differs_from(theirs):
            is_identity = len(own) == len(other) == 1 and _names_the_worker(pair, mine.text, theirs.text)
            return _state_finding(pair, step, mine, theirs, is_identity)
    return None


def _value_at(history: list[_Reading], step: int) -> _Reading:
    return next((reading for reading in reversed(history) if reading.step <= step), history[0])


def _names_the_worker(pair: RunPair, own: str, chief: str) -> bool:
    """Tells whether two values only say which worker this is.

    They may be the workers' indices, text that differs only in those, or a flag that is true on the chief alone.
    """
    tasks = [run.started.worker for run in pair.runs]
    if not tasks[0] or not tasks[1] or own == chief:
        return False
    if (own, chief) == ("False", "True"):
        return True
    own_type, _, own_index = tasks[0].partition(" ")
    chief_type, _, chief_index = tasks[1].partition(" ")
    if not own.startswith(("'", '"')):
        return (own, chief) == (own_index, chief_index)
    renamed = {own_type: chief_type, own_index: chief_index}
    own_words, chief_words = (re.findall(r"[0-9]+|[A-Za-z]+|.", text) for text in (own, chief))
    return len(own_words) == len(chief_words) and all(b in (a, renamed.get(a)) for a, b in zip(own_words, chief_words))


def _state_finding(pair: RunPair, step: int, mine: _Reading, theirs: _Reading, is_identity: bool) -> Finding:
    name, chief, path = pair.candidate.name, pair.reference.name, mine.access.path
    if mine.text == theirs.text:
        values = f"has other contents on {name} than on {chief}, though it prints as {mine.text} on both"
    else:
        values = f"is {mine.text} on {name} and {theirs.text} on {chief}"
    message = f"From step {step}, {path} {values}, and a traced function reads it."
    if is_identity:
        message += " That fits a value which only says which worker this is."
    fix = Fix(f"If it is meant to differ, ignore this. If not: compute it {_SHARE_IT}")
    proof = (
        f"Each worker's value was read from its process, at step {mine.step} on {name} and {theirs.step} on {chief}."
    )
    shown = [mine.access.location]
    severity = NOTE if is_identity else WARNING
    subject = f"{path} on {name}"
    return make_finding(Kind.REPLICA_DRIFT, subject, message, fix, shown, step, proof=proof, severity=severity)


def _extra_traces(pair: RunPair) -> list[Finding]:
    """Finds a function that one worker traces more often. Its collectives then get new keys, which can hang the job."""
    traces = [_users_traces(run) for run in pair.runs]
    for function in {**traces[0], **traces[1]}:
        sides = [(run.name, each.get(function, [])) for run, each in zip(pair.runs, traces)]
        (other_name, fewer), (name, more) = sorted(sides, key=lambda side: len(side[1]))
        if not fewer or len(fewer) == len(more):
            continue
        extra, why = more[len(fewer)], ""
        if extra.changes:
            change = extra.changes[0]
            why = f", as {change.argument} went from {change.before} to {change.after}"
        message = f"At step {extra.step}, {name} traces {function} again{why}; {other_name} does not."
        fix = Fix("Call the function with the same Python arguments and shapes on every worker, or pass tensors.")
        proof = f"The log of {name} holds {len(more)} traces of {function}, and that of {other_name} {len(fewer)}."
        subject, shown = f"{function} on {name}", [extra.call_site, extra.definition]
        return [
            make_finding(Kind.REPLICA_DRIFT, subject, message, fix, shown, extra.step, proof=proof, severity=WARNING)
        ]
    return []


def _users_traces(run: TrainingRun) -> dict[str, list[Trace]]:
    by_function: dict[str, list[Trace]] = {}
    for trace in run.of(Trace):
        if trace.user_defined and not trace.for_dataset:
            by_function.setdefault(trace.function, []).append(trace)
    return by_function


def _parted_weights(pair: RunPair) -> Optional[Finding]:
    distances = pair.weight_distances
    parted = next((index for index, weights in distances.items() if weights.overall > _SAME_WEIGHTS), None)
    since = max((index for index in distances if parted is None or index < parted), default=0)
    cause = next(causes_of(SearchPoint(When.START, pair, pair.indices[0], Parting(since, parted))), None)
    if cause is not None:
        fix = Fix("Load or set the weights alike on every worker. Only those made in strategy.scope() are shared.")
    elif parted is not None:
        cause = _update_cause(pair, since, parted) or _unshared_write(pair, since, parted)
        fix = Fix(f"Every worker must make the same update. Compute it {_SHARE_IT}")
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


def _update_cause(pair: RunPair, since: int, parted: int) -> Optional[Finding]:
    for index in pair.indices:
        if since <= index < parted:
            cause = updates.cause_in_update(pair, index, by_hand_too=True)
            if cause is not None:
                return cause
    return None


def _unshared_write(pair: RunPair, since: int, parted: int) -> Finding:
    """Words weights that drift although the optimizers agree. The message leaves the cause open."""
    weights = pair.weight_distances[parted]
    name = short_name(pair.candidate.variables[weights.worst_key])
    when = f"step {since}" if parted == since + 1 else f"steps {since} to {parted - 1}"
    message = (
        f"They last agree before {when}, and {name} differs most. The optimizers agree, so one worker assigns its "
        "weights by itself, or the gradients are applied without being all-reduced."
    )
    step = pair.candidate.steps[max(index for index in pair.indices if index < parted)]
    first_values = pair.candidate.assigned_between(0, 0)
    assigned = pair.candidate.assigned_between(0, math.inf)
    shown: list[Optional[Location]] = [
        each.location for each in assigned if each not in first_values and not each.are_scalars
    ]
    shown += [update.optimizer.location for update in step.updates]
    proof = (
        f"Both workers' weights were sampled after step {parted - 1}. They differ by "
        f"{percent(weights.overall)} of how far they have moved."
    )
    return make_finding(Kind.REPLICA_DRIFT, name, message, Fix(""), shown, since, proof=proof)


def _about_workers(pair: RunPair, text: str) -> str:
    """Rewrites "in the worker 1", as the checks for two runs word it, to "on worker 1"."""

    def reworded(match: "re.Match[str]") -> str:
        words = f"on {match['name']}" if match["preposition"] else match["name"]
        return words.capitalize() if match[0][0].isupper() else words

    names = "|".join(re.escape(run.name) for run in pair.runs)
    return re.sub(rf"\b(?P<preposition>[Ii]n )?[Tt]he (?P<name>{names})\b", reworded, text)


def _gaps(pair: RunPair) -> list[Gap]:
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


def _own_findings(explanations: dict[str, Explanation]) -> list[Finding]:
    """Returns each worker's own findings. A cause that several share is reported once."""
    grouped: dict[object, tuple[Finding, list[str]]] = {}
    for name, explanation in explanations.items():
        for finding in explanation.findings:
            key = finding.kind, finding.subject, finding.location and finding.location.line
            grouped.setdefault(key, (finding, []))[1].append(name)
    return [
        dataclasses.replace(finding, message=f"On {few_names(names)}: {finding.message}")
        for finding, names in grouped.values()
    ]


def _rank(finding: Finding) -> tuple[int, bool, int]:
    return SEVERITIES.index(finding.severity), finding.kind != Kind.REPLICA_DRIFT, finding.step or 0


def _divergence_headline(first: Optional[Finding], steps: int) -> str:
    if first is None:
        return ""
    if first.kind == Kind.REPLICA_DRIFT:
        return f"The workers drift apart at step {first.step}: {first.subject}."
    together = "The workers stay together" if steps else "The workers' training could not be compared"
    return f"{together}, but graph and eager diverge: {first.subject}."
