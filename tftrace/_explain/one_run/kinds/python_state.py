"""Words the kinds about Python state that a graph does not follow: `stale-state` and `lost-side-effect`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Optional

from tftrace._explain.finding import DIVERGENCE, NOTE, WARNING, Finding, Fix, related_lines
from tftrace._explain.one_run.proof import Words, finding_from
from tftrace._explain.one_run.run import Run
from tftrace._explain.wording import code_at, listed
from tftrace._log import causes
from tftrace._log.comparison import Fit
from tftrace._log.events import Holder, StateAccess, StateChange, Trace, Update
from tftrace._log.evidence import Evidence, Rule
from tftrace._log.kinds import Kind

_READER_NOT_SHOWN = "The line that seems to read it has the same name, but may mean another object."


def stale_state_findings(run: Run) -> Iterator[Finding]:
    """Reports Python state that changed after a trace had read it."""
    accounted_for: set[tuple[Optional[int], str]] = set()
    for evidence in run.evidence_of(Kind.STALE_STATE):
        cause = evidence.cause
        if isinstance(cause, causes.StaleValue):
            accounted_for.update((evidence.trace, path) for path in cause.covers)
            if not run.is_keras_stage(evidence.trace):
                severity = WARNING if is_undated(evidence) else DIVERGENCE
                yield finding_from(evidence, _stale_value(run, evidence, cause), severity)
        elif isinstance(cause, causes.UnseenChange):
            yield finding_from(evidence, _unseen_change(cause, evidence.function))
    by_suspect: defaultdict[tuple[int, str], list[StateChange]] = defaultdict(list)
    for change in run.of(StateChange):
        if change.differs and not run.is_keras_stage(change.trace):
            by_suspect[change.trace, change.read.path].append(change)
    for suspect, changes in by_suspect.items():
        if suspect not in accounted_for:
            yield _suspected_change(run, changes)


def _stale_value(run: Run, evidence: Evidence, cause: causes.StaleValue) -> Words:
    if is_undated(evidence):
        moment = "At the end of the block"
    elif _is_for_dataset(run, evidence.trace):
        moment = f"At read {cause.call} of the dataset"
    elif run.of(Update):
        moment = f"At step {evidence.at_step}"
    else:
        moment = f"At call {cause.call}"
    result = "eager code then gives another result"
    if not cause.shows_in_a_call:
        result = "a new trace then gives another graph"
        if cause.op:
            result += f", from its {cause.op} on"
    message = (
        f"{cause.path} was {cause.traced} when {evidence.function} was traced, and the graph keeps that value. "
        f"{moment} it is {cause.now}, and {result}"
    )
    message += f", together with the change to {', '.join(cause.together_with)}." if cause.together_with else "."
    if cause.last_clean_call is not None:
        message += f" The two part somewhere after call {cause.last_clean_call}."
    elif cause.first_change != cause.call:
        message += f" It first changed at call {cause.first_change}, which made no difference yet."
    changed = listed((cause.path, *cause.together_with))
    observation = (
        f"A recorded call was run eagerly with {changed} as traced, and again as it was later. Nothing else was "
        "changed, and the results differed."
    )
    if not cause.shows_in_a_call:
        message += " The few calls that were tried give the same results either way, so it matters for other inputs."
        observation = f"New traces with {changed} as it was at first, and as it was later, give different graphs."
    return Words(
        cause.path,
        message,
        _stale_value_fix(run, evidence.trace, cause.path, cause.holder, evidence.at_step),
        intervention=f"Run eagerly with {changed} put back to what the trace read",
        observation=observation,
        doubt="It is too large to check at every call: if it changed after the last one, nothing is wrong.",
    )


def _is_for_dataset(run: Run, trace: Optional[int]) -> bool:
    return trace in run.traces and run.traces[trace].for_dataset


def _stale_value_fix(run: Run, trace: Optional[int], path: str, holder: Holder, step: int) -> Fix:
    again = _way_to_a_new_trace(run, trace, step)
    takes_arguments = trace not in run.traces or (run.traces[trace].user_defined and not _is_for_dataset(run, trace))
    if holder is Holder.TRAINABLE_FLAG:
        return Fix(f"After changing trainable, {again}.")
    if holder is Holder.KERAS_SETTING:
        return Fix(
            "Keras reads this setting only while tracing. Use a layer that keeps it in a variable. Or, after changing "
            f"it, {again}."
        )
    if holder is Holder.VARIABLE:
        return Fix(
            "Update the variable with assign. Binding the name to a new variable leaves the graph with the old one."
        )
    if holder is Holder.NUMBERS:
        as_argument = ", or pass it in as a tensor" if takes_arguments else ""
        return Fix(
            f"Keep it in a variable, by `{path} = tf.Variable({path}, trainable=False)` before the first call, and "
            f"change it with `{path}.assign(...)`{as_argument}. Or, after changing it, {again}."
        )
    if holder is Holder.OBJECT or not takes_arguments:
        # As an argument an object would need a second trace, in which it may not create its variables.
        return Fix(f"After replacing {path}, {again}.")
    return Fix(f"Pass {path} in as an argument. Or, after changing it, {again}.")


def _way_to_a_new_trace(run: Run, trace: Optional[int], step: int) -> Fix:
    """Says how to get the function traced again, as the end of the sentence "After changing it, ..."."""
    if _is_for_dataset(run, trace):
        return Fix("build the dataset again")
    if trace not in run.traces or run.traces[trace].user_defined:
        return Fix("make a new tf.function")
    # A `fit` that is under way holds on to its step, and raises if a callback compiles the model.
    latest_fit = max((fit.step for fit in run.of(Fit) if fit.step <= step), default=step)
    if latest_fit == step:
        return Fix("call compile again")
    return Fix("compile the model and start a new fit, which a callback cannot do: end the fit there")


def _unseen_change(cause: causes.UnseenChange, function: str) -> Words:
    return Words(
        cause.statement,
        f"Tracing {function} again gives another graph than the one that ran. A value that `{cause.statement}` uses "
        "has changed since the function was traced. tftrace could not see when: if it was after the last call, nothing "
        "is wrong.",
        Fix("Keep the value in a tf.Variable, or make a new tf.function after changing it."),
        intervention="With the function traced again",
        doubt="The replay could use only today's value.",
    )


def _suspected_change(run: Run, changes: list[StateChange]) -> Finding:
    """Words a change that was recorded, and that no replay has blamed."""
    first, read = changes[0], changes[0].read
    function = run.traces[first.trace].function if first.trace in run.traces else "a function"
    values = listed(dict.fromkeys(change.value for change in changes), 3)
    message = (
        f"{read.path} was {read.value} when {function} was traced, and has since been {values} (first at "
        f"step {first.step}). "
    )
    severity = NOTE
    fix = Fix("Nothing, unless a later value is meant to matter; then keep it in a tf.Variable.")
    if run.is_cleared(Kind.STALE_STATE, first.trace, read.path):
        message += "With those values the function computes the same."
    elif read.only_printed:
        message += "It is only printed, and that happens only while tracing."
    else:
        message += "The graph keeps the old value. No replay has tested whether that changes a result."
        if not run.is_explained(first.trace):
            severity, fix = DIVERGENCE, _stale_value_fix(run, first.trace, read.path, first.holder, first.step)
    related = related_lines(read.location, first.written_at)
    return Finding(Kind.STALE_STATE.value, severity, read.path, message, fix, read.location, related, step=first.step)


def is_undated(evidence: Evidence) -> bool:
    """Tells whether a change was found only when the block ended, and so may have come after the last call."""
    return isinstance(evidence.cause, causes.StaleValue) and isinstance(evidence.basis, Rule)


def note_on_keras(run: Run) -> Optional[Finding]:
    """Returns one note for stale state in Keras's own input pipeline, however many calls of `fit` have it."""
    for evidence in run.evidence_of(Kind.STALE_STATE):
        if isinstance(evidence.cause, causes.StaleValue) and run.is_keras_stage(evidence.trace):
            return finding_from(evidence, _in_keras_stage(evidence.cause), NOTE)
    return None


def _in_keras_stage(cause: causes.StaleValue) -> Words:
    return Words(
        cause.path,
        "Keras's own input pipeline repeats its first epoch's choices, such as the order of the rows, in every epoch.",
        Fix("For a new order each time, pass tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(32)."),
        intervention=f"With {cause.path} put back from {cause.now} to {cause.traced}",
    )


def lost_side_effect_findings(run: Run) -> Iterator[Finding]:
    """Reports Python state that every eager call changes, and a graph changes only while it is traced."""
    for evidence in run.evidence_of(Kind.LOST_SIDE_EFFECT):
        yield finding_from(evidence, _lost_write_words(evidence))
    for root, trace in run.untested_traces():
        for write in trace.writes:
            if write.accumulates or write.holds_tensor or write.changed:
                yield from _suspected_write(run, root, write)


def _lost_write_words(evidence: Evidence) -> Words:
    cause, function = evidence.cause, evidence.function
    if isinstance(cause, causes.LostCount):
        return Words(
            cause.path,
            f"{function} changes {cause.path} in Python, which happens only while it is traced: {cause.calls} calls "
            f"left it at {cause.traced}. Eagerly every call changes it: from {cause.start} to {cause.once}, then to "
            f"{cause.twice}.",
            _variable_fix(cause.path),
            observation=f"A recorded call was run twice eagerly, and each run changed {cause.path}.",
        )
    if isinstance(cause, causes.LostTensor):
        return Words(
            cause.path,
            f"{function} stores a tensor in {cause.path}, which happens only while it is traced. What is left there is "
            "a symbolic tensor with no value; eagerly it would hold the result of each call.",
            _variable_fix(cause.path),
            observation=f"Run again eagerly, a recorded call put a real tensor in {cause.path}. The trace left a "
            "symbolic one.",
            doubt=_READER_NOT_SHOWN,
        )
    if isinstance(cause, causes.LostLatest):
        return Words(
            cause.path,
            f"{function} sets {cause.path} in Python, which happens only while it is traced, and other code reads it. "
            "Eagerly it would follow every call.",
            _variable_fix(cause.path),
            observation=f"Run again eagerly, a recorded call set {cause.path} to another value than the graph's call "
            "left, and the related line reads that very object.",
            doubt=_READER_NOT_SHOWN,
        )
    if isinstance(cause, causes.LostFirstCall):
        return Words(
            cause.path,
            f"{function} changes {cause.path} from {cause.before} to {cause.traced} and acts on it. Eagerly only the "
            f"first call sees {cause.before}; the graph was traced then, so all {cause.calls} calls do what the first "
            "one did.",
            Fix(f"Keep {cause.path} in a tf.Variable, or do the first-time work outside the function."),
            observation=f"With {cause.path} put back to {cause.before}, one call was run twice eagerly from the same "
            "variables, and the second run gave other results than the first.",
        )
    if isinstance(cause, causes.LostChangeInPlace):
        return Words(
            cause.name,
            f"Eagerly {cause.name} is the caller's own NumPy array, which this line changes, and the caller passes "
            f"that array again. Under tf.function, {function} gets a copy, and the array stays as it was.",
            Fix(f"Write `{cause.rewritten}`. If the caller needs the new values, return them."),
            observation="Run again eagerly, a recorded call changed its array argument.",
        )
    assert isinstance(cause, causes.LostOutput)
    call = cause.call or code_at(evidence.location)
    return Words(
        call,
        f"`{call}` writes outside the program only while {function} is traced, not on each of its {cause.calls} calls.",
        Fix("Return the value and write it in the calling loop, or use tf.print or tf.py_function."),
        observation="Run again eagerly, a recorded call reached this write, and was stopped before it. The graph ran "
        "to its end without it.",
    )


def _variable_fix(path: str) -> Fix:
    return Fix(
        f"Keep {path} in a tf.Variable and update it with assign, or return the value and store it in the calling loop."
    )


def _suspected_write(run: Run, root: Trace, write: StateAccess) -> Iterator[Finding]:
    """Words a write that was recorded, and that no replay has blamed."""
    cleared = run.is_cleared(Kind.LOST_SIDE_EFFECT, root.id, write.path)
    if cleared and not write.holds_tensor:
        return
    is_read = write.holds_tensor and write.read_outside is not None
    matters = not cleared and (write.accumulates or is_read)
    change = "stores a symbolic tensor, which has no value, in" if write.holds_tensor else "changes"
    message = (
        f"{root.function} {change} {write.path} only while it is traced, not on each of its {run.calls[root.id]} calls."
    )
    if not write.holds_tensor:
        message += f" Tracing took it from {write.before} to {write.value}."
    yield Finding(
        kind=Kind.LOST_SIDE_EFFECT.value,
        severity=DIVERGENCE if matters else NOTE,
        subject=write.path,
        message=message,
        fix=_variable_fix(write.path) if matters else Fix("Nothing, unless code outside the function reads it."),
        location=write.location,
        related=related_lines(write.location, write.under, write.read_outside),
        step=root.step,
    )
