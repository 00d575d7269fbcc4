"""control-flow: Python inside a loop or a branch that depends on a tensor runs while tracing, whatever the data."""

from collections.abc import Iterator

from tftrace._explain.finding import Finding
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._log import causes
from tftrace._log.kinds import Kind

_UNSTAGED = "Traced again with this statement taking, in Python, the turns that it took in the call"
_NOT_UNSTAGED = "It is the nearest such statement, and no experiment has shown that it is the cause."


def findings(run: Run) -> Iterator[Finding]:
    for evidence in run.evidence_of(Kind.CONTROL_FLOW):
        yield finding_from(evidence, _words(evidence.cause, evidence.function))


def _words(cause: causes.Cause, function: str) -> Words:
    if isinstance(cause, causes.RaiseInBranch):
        return Words(
            cause.statement,
            f"The condition of `{cause.condition}` is a tensor, so tracing {function} runs the Python of both "
            f"branches, and `{cause.statement}` fires whatever the data is. Eagerly the same call returns normally.",
            Fix("Check tensors with tf.debugging, such as tf.debugging.assert_less_equal, in place of if and raise."),
            observation="Run again eagerly, the call returned. Traced again, it raised while that branch was staged.",
        )
    if isinstance(cause, causes.WriteInBranch):
        return Words(
            cause.path,
            f"{cause.path} is changed under a condition that is a tensor. Tracing {function} ran that branch once, "
            f"whatever the data, and took it from {cause.before} to {cause.traced}; the graph never changes it again. "
            "Eagerly it changes only on the calls that take the branch.",
            Fix(f"Keep {cause.path} in a tf.Variable and update it with assign inside the branch."),
            observation=f"Recorded calls were run again eagerly, and {cause.path} did not change just once, as it did "
            "in tracing: it followed the data.",
        )
    if isinstance(cause, causes.ZeroGradient):
        return Words(
            cause.statement,
            f"Eagerly, {', '.join(cause.variables)} gets a gradient of None when `{cause.statement}` does not use it. "
            "In the graph that statement is one op, whose gradient is zeros and never None, so code that skips None "
            "gradients, as optimizers do, now updates it.",
            Fix("Decide what to update from the condition itself, inside the branch, and not from a None gradient."),
            intervention=_UNSTAGED,
            doubt=_NOT_UNSTAGED,
        )
    if isinstance(cause, causes.DatasetLoop):
        return Words(
            cause.statement,
            f"In the graph, `{cause.statement}` is an op of tf.data, through which no gradient flows. Eagerly the tape "
            "follows each pass. The loss is the same, and its gradients are not.",
            Fix(
                "Take the gradient inside the loop, for each element, and add those up. Or loop over a tensor, with "
                "tf.range and indexing."
            ),
            intervention="Traced again with this loop run by Python, over the elements that it read in the call",
            doubt=_NOT_UNSTAGED,
        )
    assert isinstance(cause, causes.StagedBody)
    message = (
        f"`{cause.statement}` depends on a tensor, so its body is traced once and run by TensorFlow. Python values and "
        "containers that the body uses keep what they held during that one pass; eagerly they follow every pass."
    )
    if cause.changed_containers:
        message += f" The body changes {', '.join(cause.changed_containers)} in Python."
    fix = Fix("Carry what changes in tensors that are assigned in the body, and collect results in a tf.TensorArray.")
    return Words(cause.statement, message, fix, intervention=_UNSTAGED, doubt=_NOT_UNSTAGED)
