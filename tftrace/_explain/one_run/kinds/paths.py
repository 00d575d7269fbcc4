"""Words the kinds in which Python goes another way while it is traced: `control-flow` and `mode-dependent-path`."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Optional

from tftrace._explain.finding import Finding, Fix
from tftrace._explain.one_run.kinds.gradients import LABEL_SUMS_FIX, label_sums_text
from tftrace._explain.one_run.proof import Words, finding_from
from tftrace._explain.one_run.run import Run
from tftrace._log import causes
from tftrace._log.events import Location
from tftrace._log.kinds import Kind

_UNSTAGED = "Traced again with this statement taking, in Python, the turns that it took in the call"
_NOT_UNSTAGED = "It is the nearest such statement, and no experiment has shown that it is the cause."
_GENERAL_FIX = Fix("Make the choice from values that are the same in both modes, or from tensors with tf.cond.")
_FIXES: dict[Optional[causes.ModeTest], Fix] = {
    causes.ModeTest.EXECUTING_EAGERLY: (
        Fix("Move what affects the result out of the eager-only block, and write it with TensorFlow ops.")
    ),
    causes.ModeTest.INSIDE_FUNCTION: (
        Fix("Move what affects the result out of that block, and write it with TensorFlow ops.")
    ),
    causes.ModeTest.STATIC_VALUE: (
        Fix("Hand the tensor straight to the op; while tracing, the static value of an argument is None.")
    ),
    causes.ModeTest.STATIC_SHAPE: (
        Fix("A static shape can be None while tracing. Use tf.shape(x), which is known when the graph runs.")
    ),
    causes.ModeTest.TYPE: (
        Fix("tf.function turns arrays into tensors, and its tensors are symbolic. Convert first, then use one path.")
    ),
    causes.ModeTest.TEXT: (
        Fix(
            "The text of a symbolic tensor is its name, and not its value. Ask the tensor itself with tf.strings, as "
            'tf.strings.regex_full_match(path, ".*word.*") does in place of "word" in str(path).'
        )
    ),
    causes.ModeTest.ATTRIBUTE: (
        Fix("A symbolic tensor has other attributes than an eager one. Use one path, written with TensorFlow ops.")
    ),
}
_NOT_FORCED = "The two modes do part here, but making eager code go the traced way did not remove the difference."


def control_flow_findings(run: Run) -> Iterator[Finding]:
    """Reports Python inside a tensor loop or branch, which runs once while tracing, whatever the data."""
    for evidence in run.evidence_of(Kind.CONTROL_FLOW):
        yield finding_from(evidence, _control_flow_words(evidence.cause, evidence.function))


def _control_flow_words(cause: causes.Cause, function: str) -> Words:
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


def mode_dependent_path_findings(run: Run) -> Iterator[Finding]:
    """Reports a condition, a handler or a value that is one thing eagerly and another while tracing."""
    lines_by_loss: defaultdict[tuple[str, str], set[Optional[Location]]] = defaultdict(set)
    for evidence in run.evidence_of(Kind.MODE_DEPENDENT_PATH):
        cause = evidence.cause
        assert isinstance(cause, causes.OtherPath)
        if isinstance(cause, causes.LostAttribute):
            # One attribute that one tf.function loses shows in every function that calls it.
            known = lines_by_loss[cause.attribute, cause.boundary]
            lines = {evidence.location, *evidence.related}
            is_known = not known.isdisjoint(lines)
            known.update(lines)
            if is_known:
                continue
        yield finding_from(evidence, _with_consequences(_other_path_words(cause, evidence.function), cause))


def _with_consequences(words: Words, cause: causes.OtherPath) -> Words:
    """Adds the first ops that differ, and which mode has the right gradients, where those are known."""
    message, fix, dispute = words.message, words.fix, cause.dispute
    if cause.eager_op and cause.graph_op and cause.eager_op != cause.graph_op:
        message += f" The first ops that differ are {cause.eager_op} eagerly and {cause.graph_op} in the graph."
    if dispute is not None:
        message += f" The loss is the same ({dispute.loss}); its gradients are not."
        if dispute.right_side is not None:
            side = "eager" if dispute.right_side is causes.Mode.EAGER else "the graph"
            why = f": {label_sums_text(dispute.label_sums)}" if dispute.label_sums else ""
            message += f" Finite differences agree with {side}{why}."
        if dispute.label_sums is not None:
            fix = Fix(f"{LABEL_SUMS_FIX} Both paths then agree.")
    return dataclasses.replace(words, message=message, fix=fix)


def _other_path_words(cause: causes.OtherPath, function: str) -> Words:
    if isinstance(cause, causes.LostAttribute):
        return _lost_attribute(cause)
    if isinstance(cause, causes.CaughtInOneMode):
        return _caught(cause, function)
    if isinstance(cause, causes.OtherBranch):
        return _other_branch(cause, function)
    if isinstance(cause, causes.ValueApart):
        return _value_apart(cause, function)
    if isinstance(cause, causes.LateBinding):
        return _late_binding(cause, function)
    if isinstance(cause, causes.SharedArray):
        return _shared_array(cause)
    assert isinstance(cause, causes.OtherValue)
    message = (
        f"`{cause.statement}` computes something else while {function} is traced than it does eagerly, from the same "
        "inputs: a Python value on the way to it depends on the mode"
    )
    message += f", most likely in `{'; '.join(cause.origins)}`." if cause.origins else "."
    return Words(
        cause.statement,
        message,
        _FIXES.get(cause.test, _GENERAL_FIX),
        observation="A recorded call was run eagerly and as its graph with the same kernels, and the values first part "
        "at this line. A new trace, made from the same Python state, gave the graph's results again.",
    )


def _lost_attribute(cause: causes.LostAttribute) -> Words:
    message = f"Eagerly a tensor carries the Python attribute {cause.attribute}"
    message += f", which `{cause.condition}` looks for." if cause.condition else ", and the code acts on it."
    message += (
        f" A tensor that passes in or out of the tf.function {cause.boundary} loses it, so the graph goes another way."
    )
    return Words(
        cause.attribute,
        message,
        Fix(f"Pass what {cause.attribute} holds as an argument of its own, or take @tf.function off {cause.boundary}."),
        intervention=f"Run eagerly with {cause.attribute} taken off at that boundary",
    )


def _caught(cause: causes.CaughtInOneMode, function: str) -> Words:
    if cause.raises_in is causes.Mode.GRAPH:
        return Words(
            cause.statement,
            f"`{cause.statement}` raises while {function} is traced, and the handler hides that, so the graph holds "
            "the fallback. Eagerly it works and the handler never runs.",
            Fix("Write the try block with TensorFlow ops only, or remove the handler to see the error."),
            intervention="Run eagerly with the same error raised at this line",
            doubt=_NOT_FORCED,
        )
    return Words(
        cause.statement,
        f"Eagerly `{cause.statement}` raises inside the try block and the handler runs. Tracing raises nothing, so the "
        f"graph of {function} holds no handler, and the error comes when it runs.",
        Fix("Test for the bad case with tensor ops and branch with tf.cond, or catch the error around the call."),
        observation="Run again eagerly, a recorded call went through the handler. Its graph raised at this line's op.",
        doubt="The graph was not seen to fail at this line.",
    )


def _other_branch(cause: causes.OtherBranch, function: str) -> Words:
    eager, traced = "true", "false"
    if cause.true_in is not causes.Mode.EAGER:
        eager, traced = traced, eager
    message = f"`{cause.condition}` is {eager} eagerly and {traced} while {function} is traced"
    if cause.library:
        message += f", in the library function {cause.library}"
    if cause.origins:
        message += f", after `{'; '.join(cause.origins)}`"
    return Words(
        cause.condition,
        f"{message}, so the graph holds only the other branch.",
        _FIXES.get(cause.test, _GENERAL_FIX),
        intervention=f"Run eagerly with the condition forced to be {traced}",
        doubt=_NOT_FORCED,
    )


def _value_apart(cause: causes.ValueApart, function: str) -> Words:
    subject = cause.target or "the returned value"
    return Words(
        subject,
        f"After this line, {subject} is {cause.eager} eagerly, and {cause.traced} while {function} is traced. The "
        "graph keeps what follows from that.",
        _FIXES.get(cause.test, _GENERAL_FIX),
        intervention=f"Run eagerly with {subject} set to {cause.traced} here",
    )


def _late_binding(cause: causes.LateBinding, function: str) -> Words:
    name = cause.name
    return Words(
        name,
        f"This lambda reads {name} when it is called. Eagerly {name} has moved on by then, and is {cause.eager}. While "
        f"{function} is traced, AutoGraph gives each pass of a loop its own {name}, so it is still {cause.traced}.",
        Fix(f"Bind it when the lambda is made: add {name}={name} to the lambda's parameters."),
        intervention=f"Run eagerly with {name} as the traced lambdas found it",
    )


def _shared_array(cause: causes.SharedArray) -> Words:
    return Words(
        cause.name,
        f"Eagerly {cause.name} is a NumPy array, which this line changes in place, and so under its other names too. "
        "tf.function turns the array into a tensor, which never changes.",
        Fix(f"Write `{cause.rewritten}`, which leaves the other names alone in both modes."),
        intervention="Run eagerly with the arguments as tensors",
    )
