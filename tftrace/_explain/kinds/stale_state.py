"""stale-state: Python state changed after a trace had read it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Optional

from tftrace._explain.finding import DIVERGENCE, NOTE, Finding
from tftrace._explain.proof import Words, finding_from
from tftrace._explain.run import Run
from tftrace._explain.wording import listed, others
from tftrace._log import causes
from tftrace._log.events import Holder, StateChange, Update
from tftrace._log.evidence import Evidence
from tftrace._log.kinds import Kind


def findings(run: Run) -> Iterator[Finding]:
    accounted_for: set[tuple[Optional[int], str]] = set()
    for evidence in run.evidence_of(Kind.STALE_STATE):
        cause = evidence.cause
        if isinstance(cause, causes.StaleValue):
            accounted_for.update((evidence.trace, path) for path in cause.covers)
            if run.is_keras_stage(evidence.trace):
                yield finding_from(evidence, _in_keras_stage(evidence, cause), NOTE)
            else:
                yield finding_from(evidence, _stale_value(run, evidence, cause))
        elif isinstance(cause, causes.UnseenChange):
            yield finding_from(evidence, _unseen_change(cause, evidence.function))
    by_suspect: defaultdict[tuple[int, str], list[StateChange]] = defaultdict(list)
    for change in run.of(StateChange):
        if change.differs and not run.is_keras_stage(change.trace):
            by_suspect[change.trace, change.read.path].append(change)
    for suspect, changes in by_suspect.items():
        if suspect not in accounted_for:
            yield _suspect(run, changes)


def _unseen_change(cause: causes.UnseenChange, function: str) -> Words:
    return Words(
        cause.statement,
        f"Tracing {function} again gives another graph than the one that is running, and eager code agrees with the "
        f"new one. A Python value that `{cause.statement}` uses has changed since the function was traced. No guard "
        "saw when: if it was after the last call, nothing is wrong.",
        "Keep the value in a tf.Variable, or make a new tf.function after changing it.",
        intervention="With the function traced again",
        doubt="The replay could use only today's Python state.",
    )


def _stale_value(run: Run, evidence: Evidence, cause: causes.StaleValue) -> Words:
    for_dataset = _is_for_dataset(run, evidence.trace)
    if for_dataset:
        moment = f"read {cause.call} of the dataset"
    elif run.of(Update):
        moment = f"step {evidence.at_step}"
    else:
        moment = f"call {cause.call}"
    message = (
        f"{cause.path} was {cause.traced} when {evidence.function} was traced, and the graph keeps that value. "
        f"At {moment} it is {cause.now}, and eager code then gives another result"
    )
    message += f", together with the change to {', '.join(cause.together_with)}." if cause.together_with else "."
    if cause.last_clean_call is not None:
        message += f" The two part somewhere after call {cause.last_clean_call}."
    elif cause.first_change != cause.call:
        message += f" It first changed at call {cause.first_change}, which made no difference yet."
    changed = listed((cause.path, *cause.together_with))
    return Words(
        cause.path,
        message,
        _fix(cause.path, cause.holder, for_dataset),
        intervention=f"Run eagerly with {changed} put back to what the trace read",
        observation=f"A recorded call was run eagerly with {changed} as traced, and again as it was later. Nothing "
        "else was changed, and the results differed.",
    )


def _in_keras_stage(evidence: Evidence, cause: causes.StaleValue) -> Words:
    return Words(
        cause.path,
        f"Keras reads your data through a tf.data function of its own, {evidence.function}, which keeps {cause.path} "
        f"at {cause.traced} although it moves on. So what that function decides, such as the order of the rows, is the "
        "same in every epoch. The fault is in Keras, and run_eagerly does not change it.",
        "Pass a tf.data.Dataset that you shuffle yourself, such as "
        "tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(32).",
        intervention=f"Run eagerly with {cause.path} put back from {cause.now} to {cause.traced}",
    )


def _is_for_dataset(run: Run, trace: Optional[int]) -> bool:
    return trace in run.traces and run.traces[trace].for_dataset


def _fix(path: str, holder: Holder, for_dataset: bool) -> str:
    again = "build the dataset again" if for_dataset else "make a new tf.function (under fit, call compile again)"
    if holder is Holder.TRAINABLE_FLAG:
        return f"After changing trainable, {again}."
    if holder is Holder.KERAS_SETTING:
        return (
            f"Keras reads this setting only while tracing. After changing it, {again}, or use a layer that keeps it in "
            "a variable."
        )
    if holder is Holder.VARIABLE:
        return "Update the variable with assign. Binding the name to a new variable leaves the graph with the old one."
    if holder is Holder.NUMBERS:
        as_argument = "" if for_dataset else ", or pass it in as a tensor"
        return f"Keep {path} in a tf.Variable and change it with assign{as_argument}; or {again} after changing it."
    if holder is Holder.OBJECT or for_dataset:
        # As an argument an object would need a second trace, in which it may not create its variables.
        return f"After replacing {path}, {again}."
    return f"Pass {path} in as an argument, or {again} after changing it."


def _suspect(run: Run, changes: list[StateChange]) -> Finding:
    first, read = changes[0], changes[0].read
    function = run.traces[first.trace].function if first.trace in run.traces else "a function"
    values = listed(dict.fromkeys(change.value for change in changes), 3)
    message = (
        f"{read.path} was {read.value} when {function} was traced, and has since been {values} (first at "
        f"step {first.step}). "
    )
    severity = NOTE
    fix = "Nothing, unless a later value is meant to matter; then keep it in a tf.Variable."
    if run.is_cleared(Kind.STALE_STATE, first.trace, read.path):
        message += "Run eagerly with those values, the function gives the same results."
    elif read.only_printed:
        message += "It is only printed, and that happens only while tracing."
    else:
        message += "The graph keeps the old value. No replay has tested whether that changes a result."
        if not run.is_explained(first.trace):
            severity, fix = DIVERGENCE, _fix(read.path, first.holder, _is_for_dataset(run, first.trace))
    related = others(read.location, first.written_at)
    return Finding(Kind.STALE_STATE.value, severity, read.path, message, fix, read.location, related, step=first.step)
