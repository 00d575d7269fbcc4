"""frozen-value: Python that answers differently each time ran only while tracing, and its answer became a constant."""

from collections.abc import Iterator

from tftrace._explain.finding import Finding
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._explain.wording import code_at
from tftrace._log import causes
from tftrace._log.evidence import Evidence, Rule
from tftrace._log.kinds import Kind

_SUSPECTED = {impurity.value: impurity for impurity in causes.Impurity}
_RUNS_DIFFER = (
    "A recorded call was run several times eagerly, from the same inputs and variables, and its results differed. The "
    "graph holds no such call."
)
_ADVANCES = "Run again eagerly, a recorded call went on to the next item here. The graph ran to its end without that."


def findings(run: Run) -> Iterator[Finding]:
    for evidence in run.evidence_of(Kind.FROZEN_VALUE):
        yield finding_from(evidence, _words(evidence))
    for root, trace in run.untested_traces():
        for call in trace.impure_calls:
            if call.value in _SUSPECTED and not run.is_cleared(Kind.FROZEN_VALUE, root.id, call.path):
                cause = causes.FrozenCall(call.path, _SUSPECTED[call.value], run.calls[root.id])
                suspect = Evidence(cause, Rule(), root.function, root.id, call.location)
                yield finding_from(suspect, _words(suspect))


def _words(evidence: Evidence) -> Words:
    cause = evidence.cause
    if isinstance(cause, causes.FrozenCall):
        return _frozen_call(cause, cause.call or code_at(evidence.location), evidence.function)
    if isinstance(cause, causes.FrozenInLoop):
        call = cause.call or code_at(evidence.location)
        return Words(
            call,
            f"The body of `{cause.loop}` is traced once, so {call} ran once, and its result became a constant that all "
            "passes of the loop share. Eagerly it runs in every pass.",
            Fix("Use a TensorFlow op, such as one of tf.random, or pass in a tensor with one value for each pass."),
            # Eager runs can be compared only where the replay was not stopped before an iterator.
            observation=_RUNS_DIFFER if evidence.differences else _ADVANCES,
        )
    assert isinstance(cause, causes.UnseenImpurity)
    return Words(
        cause.statement,
        f"Python that `{cause.statement}` calls answers differently each time, but it ran only while "
        f"{evidence.function} was traced, so all {cause.calls} calls share its first answer.",
        Fix("Compute the value with TensorFlow ops, or outside the function, and pass it in as a tensor."),
        observation="Two eager runs of a recorded call gave different results. This line's op is the first whose value "
        "the graph never had.",
    )


def _frozen_call(cause: causes.FrozenCall, call: str, function: str) -> Words:
    if cause.impurity is causes.Impurity.RANDOM:
        return Words(
            call,
            f"{call} ran only while {function} was traced, so its draw became a constant that all {cause.calls} calls "
            "share. Eagerly each call draws anew.",
            Fix(
                "Draw with tf.random or a tf.random.Generator, or draw outside the function and pass the result in as "
                "a tensor."
            ),
            observation=_RUNS_DIFFER,
        )
    if cause.impurity is causes.Impurity.CLOCK:
        return Words(
            call,
            f"{call} read the time only while {function} was traced, so all {cause.calls} calls see that one moment. "
            "Eagerly each call reads the clock.",
            Fix("Use tf.timestamp(), or read the clock outside the function and pass it in as a tensor."),
            observation="A recorded call was run eagerly at two different times, and its results differed. The graph "
            "holds no such call.",
        )
    return Words(
        call,
        f"{call} ran only while {function} was traced, so the item that it gave became a constant that all "
        f"{cause.calls} calls share. Eagerly each call takes the next item.",
        Fix("Fetch the item outside the function and pass it in as a tensor, or pass in a tf.data iterator."),
        observation=_ADVANCES,
    )
