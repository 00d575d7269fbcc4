"""Explains the logs of one job's workers: where they drift apart, and what each gets wrong alone."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Optional

import numpy as np

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import DIVERGENCE, SEVERITIES, WARNING, Finding
from tftrace._explain.one_run import explain_run
from tftrace._explain.two_runs import optimizer, variables, wording
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.run import Run
from tftrace._log.events import Event, Started, StateAccess, StateChange, Trace

_KIND = "replica-drift"
_SAME_EVERYWHERE = "Compute it from something that all workers share, such as the step, or all-reduce it first."


def explain_workers(logs: list[list[Event]]) -> Explanation:
    """Each worker is held against the first. Batches, losses and local gradients differ by design."""
    if len(logs) < 2:
        raise ValueError(f"comparing workers takes at least two logs, not {len(logs)}")
    named = sorted(zip(_names(logs), logs), key=lambda item: ("chief" not in item[0], len(item[0]), item[0]))
    findings: list[Finding] = []
    gaps: list[Gap] = []
    steps = []
    with np.errstate(all="ignore"):
        for name, events in named[1:]:
            pair = Pair(events, named[0][1], (name, named[0][0]))
            findings += _drift(pair)
            gaps += _gaps(pair)
            steps.append(pair.indices[-1] + 1 if pair.indices else 0)
    explanations = {name: explain_run(events) for name, events in named}
    findings += _own_findings(explanations)
    gaps += [
        Gap(f"{gap.subject}, on {name}", gap.reason) for name, one in explanations.items() for gap in one.unchecked
    ]
    findings.sort(key=lambda finding: (SEVERITIES.index(finding.severity), finding.kind != _KIND, finding.step or 0))
    coverage = f"Compared the weights, optimizers, traces and Python state of {len(logs)} workers"
    return Explanation(
        tuple(findings),
        tuple(dict.fromkeys(gaps)),
        Headlines("the workers stay together", _headline([], min(steps)), _headline(findings, min(steps))),
        f"{coverage} over {wording.counted(min(steps), 'step')}.",
    )


def _names(logs: list[list[Event]]) -> list[str]:
    names = [next((event.worker for event in events if isinstance(event, Started)), None) for events in logs]
    if None in names or len(set(names)) < len(names):
        return [f"log {number}" for number in range(1, len(logs) + 1)]
    return [name or "" for name in names]


def _headline(findings: list[Finding], steps: int) -> str:
    first = findings[0] if findings and findings[0].severity == DIVERGENCE else None
    if first is not None and first.kind == _KIND:
        return f"The workers drift apart at step {first.step}: {first.subject}."
    together = "The workers stay together" if steps else "The workers' training could not be compared"
    return f"{together}, but graph and eager diverge: {first.subject}." if first else f"{together}."


def _drift(pair: Pair) -> list[Finding]:
    """A difference in Python that has not reached the weights is a warning."""
    python = sorted(_python_differences(pair), key=lambda finding: finding.step or 0)
    weights = _weights(pair) if pair.indices else None
    if weights is None:
        return [dataclasses.replace(finding, severity=WARNING) for finding in python[:1] or _extra_traces(pair)]
    earlier = [finding for finding in [*python, *_extra_traces(pair)] if (finding.step or 0) <= (weights.step or 0)]
    if not earlier:
        return [weights]
    lines = [earlier[0].location, *earlier[0].related[:1], weights.location, *weights.related]
    message = f"{weights.message} Before that: {earlier[0].message}"
    return [wording.finding(_KIND, weights.subject, message, weights.fix, lines, weights.step or 0, weights.numbers)]


def _weights(pair: Pair) -> Optional[Finding]:
    name, first = pair.candidate.name, pair.reference.name
    cause = variables.unmatched_variables(pair) or variables.initial_weights(pair)
    fix = "Make the model inside strategy.scope(), and load or set weights alike on every worker."
    if cause is None:
        parted = next((index for index, gap in pair.weight_gaps.items() if gap.overall > 1e-5), None)
        if parted is None:
            return None
        since = max((index for index in pair.weight_gaps if index < parted), default=0)
        window = [index for index in pair.indices if since <= index < parted]
        cause = next(filter(None, (_update_cause(pair, index) for index in window)), None)
        fix = f"Every worker must make the same update. {_SAME_EVERYWHERE}"
        cause = cause or _unshared_write(pair, since, parted)
    # The stages speak of "the candidate"; a worker's name takes no article.
    said = re.sub(rf"\b([Ii]n )?[Tt]he ({re.escape(name)}|{re.escape(first)})\b", _on_worker, cause.message)
    message = f"The weights on {name} part from those on {first}. {said}"
    return dataclasses.replace(cause, kind=_KIND, subject=f"{cause.subject} on {name}", message=message, fix=fix)


def _on_worker(match: "re.Match[str]") -> str:
    words = f"on {match[2]}" if match[1] else match[2]
    return words.capitalize() if match[0][0].isupper() else words


def _update_cause(pair: Pair, index: int) -> Optional[Finding]:
    cause = variables.trained_variables(pair, index) or optimizer.settings(pair, index, True)
    return cause or optimizer.state(pair, index) or optimizer.learning_rate(pair, index)


def _unshared_write(pair: Pair, since: int, parted: int) -> Finding:
    name = wording.short(pair.candidate.variables[pair.weight_gaps[parted].worst_key].name)
    when = f"step {since}" if parted == since + 1 else f"steps {since} to {parted - 1}"
    message = (
        f"They last agree before {when}, and {name} differs most. The optimizers agree, so one worker assigns its "
        "weights by itself, or the gradients are applied without being all-reduced."
    )
    step = pair.candidate.steps[max(index for index in pair.indices if index < parted)]
    lines = [*wording.hints(pair, "writes"), *(update.optimizer.location for update in step.updates)]
    return wording.finding(_KIND, name, message, "", lines, since)


def _history(run: Run) -> dict[tuple[int, str], list[tuple[int, StateAccess]]]:
    """By line and path, each value that a graph was traced with or went stale against."""
    found: dict[tuple[int, str], list[tuple[int, StateAccess]]] = {}
    for event in run.events:
        if isinstance(event, Trace) and not event.for_dataset:
            reads = list(event.reads)
        elif isinstance(event, StateChange):
            reads = [
                StateAccess(event.read.path, event.value, event.read.location, only_printed=event.read.only_printed)
            ]
        else:
            continue
        for read in reads:
            values = found.setdefault((read.location.line, read.path), [])
            if (
                not read.only_printed
                and _is_comparable(read.value)
                and (not values or values[-1][1].value != read.value)
            ):
                values.append((event.step, read))
    return found


def _is_comparable(value: str) -> bool:
    """Objects and omitted values are described in ways that differ from process to process."""
    return not value.startswith("<") and " at 0x" not in value


def _python_differences(pair: Pair) -> Iterator[Finding]:
    own, other = map(_history, pair.runs)
    names = [run.name for run in pair.runs]
    for key in (key for key in own if own[key] and other.get(key)):
        for step in sorted({step for step, _ in own[key] + other[key]}):
            mine, theirs = (
                [side[0][1], *(read for at, read in side if at <= step)][-1] for side in (own[key], other[key])
            )
            values = [mine.value, theirs.value]
            if values[0] != values[1]:
                is_own_number = values == [name.split()[-1] for name in names]
                if not is_own_number and not re.search(r"chief|task|rank|worker|path|dir", mine.path, re.IGNORECASE):
                    message = (
                        f"From step {step}, {mine.path} is {values[0]} on {names[0]} and {values[1]} on {names[1]}, "
                        "and a traced function reads it."
                    )
                    fix = f"If it is meant to differ, ignore this. If not: {_SAME_EVERYWHERE.lower()}"
                    yield wording.finding(_KIND, f"{mine.path} on {names[0]}", message, fix, [mine.location], step)
                break


def _extra_traces(pair: Pair) -> list[Finding]:
    """Each trace of a function with collectives gets new keys, so a worker that traces alone can hang the job."""
    traces = [[trace for trace in run.of(Trace) if trace.user_defined and not trace.for_dataset] for run in pair.runs]
    for function in dict.fromkeys(trace.function for trace in traces[0] + traces[1]):
        sides = [[trace for trace in side if trace.function == function] for side in traces]
        if all(sides) and len(sides[0]) != len(sides[1]):
            more = int(len(sides[1]) > len(sides[0]))
            extra, name = sides[more][len(sides[1 - more])], pair.runs[more].name
            why = "".join(f", as {c.argument} went from {c.before} to {c.after}" for c in extra.changes[:1])
            message = f"At step {extra.step}, {name} traces {function} again{why}; {pair.runs[1 - more].name} does not."
            fix = "Call the function with the same Python arguments and shapes on every worker, or pass tensors."
            lines = [extra.call_site, extra.definition]
            return [wording.finding(_KIND, f"{function} on {name}", message, fix, lines, extra.step)]
    return []


def _own_findings(explanations: dict[str, Explanation]) -> list[Finding]:
    """A cause that several workers share is said once."""
    grouped: dict[object, tuple[Finding, list[str]]] = {}
    for name, explanation in explanations.items():
        for finding in explanation.findings:
            key = finding.kind, finding.subject, finding.location and finding.location.line
            grouped.setdefault(key, (finding, []))[1].append(name)
    return [
        dataclasses.replace(finding, message=f"On {wording.listed(names)}: {finding.message}")
        for finding, names in grouped.values()
    ]


def _gaps(pair: Pair) -> list[Gap]:
    gaps = [Gap(f"the training on {run.name}", "its log holds no gradient") for run in pair.runs if not run.steps]
    for run, other in (pair.runs, pair.runs[::-1]):
        if other.steps and max(run.steps, default=0) > max(other.steps):
            gaps.append(Gap(f"{run.name} after step {max(other.steps)}", f"the log of {other.name} ends there"))
    if pair.indices and not pair.weight_gaps:
        gaps.append(Gap(f"the weights on {pair.candidate.name}", "the logs hold no samples from the same step"))
    return gaps
