"""pruned-op: nothing uses an op's result, so the graph leaves it out, and its effect with it."""

from collections.abc import Iterator

from tftrace._explain.finding import Finding
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._explain.wording import quoted
from tftrace._log import causes
from tftrace._log.kinds import Kind


def findings(run: Run) -> Iterator[Finding]:
    for evidence in run.evidence_of(Kind.PRUNED_OP):
        yield finding_from(evidence, _words(evidence.cause, evidence.function, quoted(evidence.location)))


def _words(cause: causes.Cause, function: str, line: str) -> Words:
    if isinstance(cause, causes.PrunedPython):
        return Words(
            cause.op,
            f"This {cause.op} calls Python for its effect, but it is marked stateless and nothing uses its result, so "
            f"the graph of {function} never runs it. Eagerly it runs on every call.",
            Fix("Leave out stateful=False, or use the result."),
            observation="Run op by op, a recorded call reached it. A copy of the real graph, in which reaching it "
            "would raise, ran to its end.",
            doubt="This follows from the graph's edges; no copy of the real graph could be run.",
        )
    if isinstance(cause, causes.DiscardedWrite):
        return Words(
            "TensorArray.write",
            f"Eagerly TensorArray.write changes the array in place. In a graph it returns a new array, and {line} "
            f"throws that away, so the graph of {function} leaves the write out.",
            Fix("Keep the result: array = array.write(index, value)."),
            intervention="Run eagerly with this write left out",
        )
    assert isinstance(cause, causes.PrunedError)
    return Words(
        cause.op,
        f"Eagerly {cause.op} raises in {line}. Nothing that {function} returns or assigns needs its result, so the "
        "graph leaves the op out and never sees the bad input.",
        Fix("Check the input with an assertion from tf.debugging, which always runs, or compute only what is used."),
        observation="Run op by op, a recorded call raised at this op. A copy of the real graph returned on the same "
        "inputs.",
    )
