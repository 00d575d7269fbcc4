"""stale-state: Python state changed after a trace had read it."""

from collections import defaultdict
from collections.abc import Iterator

from tftrace._explain.finding import DIVERGENCE, NOTE, Finding
from tftrace._explain.run import Run
from tftrace._explain.wording import finding_from, listed, others
from tftrace._log.events import StateChange, Update
from tftrace._log.evidence import Evidence

_UNSEEN = (
    "Tracing {function} again gives another graph than the one that is running, and eager code agrees with the new "
    "one. A Python value that `{subject}` uses has changed since the function was traced. No guard saw when: if it "
    "was after the last call, nothing is wrong."
)


def findings(run: Run) -> Iterator[Finding]:
    proven = run.evidence_of("stale-state")
    yield from (_proven(run, evidence) for evidence in proven)
    by_suspect = defaultdict(list)
    for change in run.of(StateChange):
        if change.value != change.read.value or change.value.startswith("array"):
            by_suspect[change.trace, change.read.path].append(change)
    for (trace, path), changes in by_suspect.items():
        # Keras hands a setting such as `trainable` down to everything inside a layer.
        name = path.rsplit(".", 1)[-1]
        if not any(
            e.trace == trace and (e.subject.endswith(name) or path in e.facts.get("together_with", "")) for e in proven
        ):
            yield _suspect(run, changes)


def _proven(run: Run, evidence: Evidence) -> Finding:
    if evidence.variant == "unseen":
        fix = "Keep the value in a tf.Variable, or make a new tf.function after changing it."
        return finding_from(evidence, _UNSEEN, fix)
    facts, trace = evidence.facts, run.traces.get(evidence.trace or 0)
    for_dataset = bool(trace and trace.for_dataset)
    unit = (
        "read {call} of the dataset" if for_dataset else f"step {evidence.at_step}" if run.of(Update) else "call {call}"
    )
    message = "{subject} was {traced} when {function} was traced, and the graph keeps that value. "
    message += f"At {unit} it is {{now}}, and eager code then gives another result"
    message += ", together with the change to {together_with}." if "together_with" in facts else "."
    if "last_clean" in facts:
        message += " The two part somewhere after call {last_clean}."
    elif facts.get("first_change") != facts.get("call"):
        message += " It first changed at call {first_change}, which made no difference yet."
    return finding_from(evidence, message, _fix(evidence.subject, facts.get("form", ""), evidence.variant, for_dataset))


def _fix(path: str, form: str, variant: str, for_dataset: bool) -> str:
    again = "build the dataset again" if for_dataset else "make a new tf.function (under fit, call compile again)"
    if path.endswith(".trainable"):
        return f"After changing trainable, {again}."
    if variant == "setting":
        return (
            f"Keras reads this setting only while tracing. After changing it, {again}, or use a layer "
            "that keeps it in a variable."
        )
    if "Variable" in form:
        return "Update the variable with assign. Binding the name to a new variable leaves the graph with the old one."
    if form in ("int", "float", "bool", "ndarray", "EagerTensor", "") or form.startswith(("float", "int")):
        return (
            f"Keep {{subject}} in a tf.Variable and change it with assign, or pass it in as a tensor; or "
            f"{again} after changing it."
        )
    return f"Pass {{subject}} in as an argument, or {again} after changing it."


def _suspect(run: Run, changes: list[StateChange]) -> Finding:
    first, read = changes[0], changes[0].read
    trace = run.traces.get(first.trace)
    function = trace.function if trace else "a function"
    values = listed(dict.fromkeys(change.value for change in changes), 3)
    message = (
        f"{read.path} was {read.value} when {function} was traced, and has since been {values} (first at "
        f"step {first.step}). "
    )
    if run.is_cleared("stale-state", first.trace, read.path):
        severity, message = NOTE, message + "Run eagerly with those values, the function gives the same results."
    elif read.only_printed:
        severity, message = NOTE, message + "It is only printed, and that happens only while tracing."
    else:
        severity = NOTE if run.is_explained(first.trace) else DIVERGENCE
        message += "The graph keeps the old value. No replay has tested whether that changes a result."
    fix = _fix(read.path, "", "value", bool(trace and trace.for_dataset)).replace("{subject}", read.path)
    if severity == NOTE:
        fix = "Nothing, unless a later value is meant to matter; then keep it in a tf.Variable."
    related = others(read.location, first.written_at)
    return Finding("stale-state", severity, read.path, message, fix, read.location, related, step=first.step)
