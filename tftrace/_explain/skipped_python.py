"""frozen-value and lost-side-effect: Python that ran only while tracing."""

from collections.abc import Iterator

from tftrace._explain.finding import DIVERGENCE, NOTE, Finding
from tftrace._explain.run import Run
from tftrace._explain.wording import from_table, others
from tftrace._log.events import StateAccess, Trace
from tftrace._log.evidence import Evidence

_FROZEN = {
    "random": (
        "{subject} ran only while {function} was traced, so its draw became a constant that all {calls} calls share. "
        "Eagerly each call draws anew.",
        "Draw with tf.random or a tf.random.Generator, or draw outside the function and pass the "
        "result in as a tensor.",
    ),
    "clock": (
        "{subject} read the time only while {function} was traced, so all {calls} calls see that one moment. "
        "Eagerly each call reads the clock.",
        "Use tf.timestamp(), or read the clock outside the function and pass it in as a tensor.",
    ),
    "iterator": (
        "{subject} ran only while {function} was traced, so the item that it gave became a constant that all {calls} "
        "calls share. Eagerly each call takes the next item.",
        "Fetch the item outside the function and pass it in as a tensor, or pass in a tf.data iterator.",
    ),
    "in-loop": (
        "The body of `{loop}` is traced once, so {subject} ran once, and its result became a constant that all passes "
        "of the loop share. Eagerly it runs in every pass.",
        "Use a TensorFlow op, such as one of tf.random, or pass in a tensor with one value for each pass.",
    ),
    "unseen": (
        "Python that `{subject}` calls answers differently each time, but it ran only while {function} was traced, so "
        "all {calls} calls share its first answer.",
        "Compute the value with TensorFlow ops, or outside the function, and pass it in as a tensor.",
    ),
}
_VARIABLE_FIX = (
    "Keep {subject} in a tf.Variable and update it with assign, or return the value and store it in the calling loop."
)
_LOST = {
    "count": (
        "{function} changes {subject} in Python, which happens only while it is traced: {calls} calls left it at "
        "{traced}. Eagerly every call changes it: from {start} to {once}, then to {twice}.",
        _VARIABLE_FIX,
    ),
    "tensor": (
        "{function} stores a tensor in {subject}, which happens only while it is traced. What is left there is a "
        "symbolic tensor with no value; eagerly it would hold the result of each call.",
        _VARIABLE_FIX,
    ),
    "latest": (
        "{function} sets {subject} in Python, which happens only while it is traced, and other code reads it. "
        "Eagerly it would follow every call.",
        _VARIABLE_FIX,
    ),
    "first-call": (
        "{function} changes {subject} from {before} to {traced} and acts on it. Eagerly only the first call sees "
        "{before}; the graph was traced then, so all {calls} calls do what the first one did.",
        "Keep {subject} in a tf.Variable, or do the first-time work outside the function.",
    ),
    "outside": (
        "`{subject}` writes outside the program only while {function} is traced, not on each of its {calls} calls.",
        "Return the value and write it in the calling loop, or use tf.print or tf.py_function.",
    ),
}


def findings(run: Run) -> Iterator[Finding]:
    yield from (from_table(evidence, _FROZEN) for evidence in run.evidence_of("frozen-value"))
    yield from (from_table(evidence, _LOST) for evidence in run.evidence_of("lost-side-effect"))
    for trace in run.traces.values():
        root = run.root_of(trace)
        if run.calls[root.id] < 2 or run.is_explained(root.id):
            continue
        for call in trace.impure_calls:
            if call.value in _FROZEN and not run.is_cleared("frozen-value", root.id, call.path):
                yield _suspected_call(run, root, call)
        for write in trace.writes:
            if write.accumulates or write.holds_tensor or write.before != write.value:
                yield from _suspected_write(run, root, write)


def _suspected_call(run: Run, root: Trace, call: StateAccess) -> Finding:
    facts = {"calls": str(run.calls[root.id])}
    return from_table(
        Evidence("frozen-value", call.value, call.path, root.function, root.id, call.location, facts=facts), _FROZEN
    )


def _suspected_write(run: Run, root: Trace, write: StateAccess) -> Iterator[Finding]:
    cleared = run.is_cleared("lost-side-effect", root.id, write.path)
    if cleared and not write.holds_tensor:
        return
    matters = not cleared and (write.accumulates or (write.holds_tensor and write.read_outside))
    change = "stores a symbolic tensor, which has no value, in" if write.holds_tensor else "changes"
    message = (
        f"{root.function} {change} {write.path} only while it is traced, not on each of its {run.calls[root.id]} calls."
    )
    if not write.holds_tensor:
        message += f" Tracing took it from {write.before} to {write.value}."
    yield Finding(
        "lost-side-effect",
        DIVERGENCE if matters else NOTE,
        write.path,
        message,
        _VARIABLE_FIX.replace("{subject}", write.path)
        if matters
        else "Nothing, unless code outside the function reads it.",
        write.location,
        others(write.location, write.under, write.read_outside),
        step=root.step,
    )
