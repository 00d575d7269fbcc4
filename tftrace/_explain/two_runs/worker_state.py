"""replica-drift in Python: the state that the workers' traces read, and how often they trace."""

import re
from collections.abc import Iterator
from typing import NamedTuple, Optional

from tftrace._explain.finding import NOTE, WARNING, Finding
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs import wording
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._log.events import Started, StateAccess, StateChange, Trace
from tftrace._log.kinds import Kind

SHARE_IT = "from something that all workers share, such as the step, or all-reduce it first."
# How a log describes an object, or a value that it leaves out. Such text differs from process to process.
_NOT_A_VALUE = re.compile(r"^<|0x[0-9a-f]{6}")


class _Reading(NamedTuple):
    """The value of some state from one step on."""

    step: int
    access: StateAccess
    text: str
    fingerprint: Optional[str]

    def differs_from(self, other: "_Reading") -> bool:
        if self.fingerprint and other.fingerprint:
            return self.fingerprint != other.fingerprint
        # A description is cut short, so it can show a difference and never rule one out.
        return self.text != other.text


def differing_state(pair: Pair) -> list[Finding]:
    """Earliest first. State that only says which worker this is gets a note, and the rest a warning."""
    own, other = map(_histories, pair.runs)
    findings = []
    for key in own:
        finding = _first_difference(pair, own[key], other[key]) if key in other else None
        if finding is not None:
            findings.append(finding)
    return sorted(findings, key=lambda finding: finding.step or 0)


def _histories(run: TrainingRun) -> dict[tuple[int, str], list[_Reading]]:
    """By line and path, each value that a graph was traced with or went stale against."""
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


def _first_difference(pair: Pair, own: list[_Reading], other: list[_Reading]) -> Optional[Finding]:
    for step in sorted({reading.step for reading in own + other}):
        mine, theirs = _value_at(own, step), _value_at(other, step)
        if mine.differs_from(theirs):
            is_identity = len(own) == len(other) == 1 and _names_the_worker(pair, mine.text, theirs.text)
            return _state_finding(pair, step, mine, theirs, is_identity)
    return None


def _value_at(history: list[_Reading], step: int) -> _Reading:
    return next((reading for reading in reversed(history) if reading.step <= step), history[0])


def _names_the_worker(pair: Pair, own: str, chief: str) -> bool:
    """Whether the values are the workers' own indices, text that differs only in those, or true on the chief alone."""
    tasks = [next((event.worker for event in run.of(Started)), None) for run in pair.runs]
    if not tasks[0] or not tasks[1] or own == chief:
        return False
    if (own, chief) == ("False", "True"):
        return True
    (own_type, _, own_index), (chief_type, _, chief_index) = (task.partition(" ") for task in map(str, tasks))
    if not own.startswith(("'", '"')):
        return (own, chief) == (own_index, chief_index)
    renamed = {own_type: chief_type, own_index: chief_index}
    own_words, chief_words = (re.findall(r"[0-9]+|[A-Za-z]+|.", text) for text in (own, chief))
    return len(own_words) == len(chief_words) and all(b in (a, renamed.get(a)) for a, b in zip(own_words, chief_words))


def _state_finding(pair: Pair, step: int, mine: _Reading, theirs: _Reading, is_identity: bool) -> Finding:
    name, chief, path = pair.candidate.name, pair.reference.name, mine.access.path
    if mine.text == theirs.text:
        values = f"has other contents on {name} than on {chief}, though it prints as {mine.text} on both"
    else:
        values = f"is {mine.text} on {name} and {theirs.text} on {chief}"
    message = f"From step {step}, {path} {values}, and a traced function reads it."
    if is_identity:
        message += " That fits a value which only says which worker this is."
    fix = Fix(f"If it is meant to differ, ignore this. If not: compute it {SHARE_IT}")
    proof = (
        f"Each worker's value was read from its process, at step {mine.step} on {name} and {theirs.step} on {chief}."
    )
    shown, severity = [mine.access.location], NOTE if is_identity else WARNING
    subject = f"{path} on {name}"
    return wording.finding(Kind.REPLICA_DRIFT, subject, message, fix, shown, step, proof=proof, severity=severity)


def extra_traces(pair: Pair) -> list[Finding]:
    """Each trace of a function with collectives gets new keys, so a worker that traces alone can hang the job."""
    traces = [[trace for trace in run.of(Trace) if trace.user_defined and not trace.for_dataset] for run in pair.runs]
    for function in dict.fromkeys(trace.function for trace in traces[0] + traces[1]):
        sides = [(run.name, [t for t in each if t.function == function]) for run, each in zip(pair.runs, traces)]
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
            wording.finding(Kind.REPLICA_DRIFT, subject, message, fix, shown, extra.step, proof=proof, severity=WARNING)
        ]
    return []
