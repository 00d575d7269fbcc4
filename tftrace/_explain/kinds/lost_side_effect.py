"""lost-side-effect: Python changes lasting state on every eager call, and in a graph only while it is traced."""

from collections.abc import Iterator

from tftrace._explain.finding import DIVERGENCE, NOTE, Finding
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._explain.wording import code_at, others
from tftrace._log import causes
from tftrace._log.events import StateAccess, Trace
from tftrace._log.evidence import Evidence
from tftrace._log.kinds import Kind

_READER_NOT_SHOWN = "The line that seems to read it has the same name, but may mean another object."


def findings(run: Run) -> Iterator[Finding]:
    for evidence in run.evidence_of(Kind.LOST_SIDE_EFFECT):
        yield finding_from(evidence, _words(evidence))
    for root, trace in run.untested_traces():
        for write in trace.writes:
            if write.accumulates or write.holds_tensor or write.changed:
                yield from _suspect(run, root, write)


def _variable_fix(path: str) -> Fix:
    return Fix(
        f"Keep {path} in a tf.Variable and update it with assign, or return the value and store it in the calling loop."
    )


def _words(evidence: Evidence) -> Words:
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


def _suspect(run: Run, root: Trace, write: StateAccess) -> Iterator[Finding]:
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
        related=others(write.location, write.under, write.read_outside),
        step=root.step,
    )
