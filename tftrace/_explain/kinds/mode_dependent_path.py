"""mode-dependent-path: the Python itself goes another way while it is traced."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.kinds.wrong_gradient import LABEL_SUMS_FIX, label_sums_text
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._log import causes
from tftrace._log.events import Location
from tftrace._log.kinds import Kind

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


def findings(run: Run) -> Iterator[Finding]:
    lines_by_loss: defaultdict[tuple[str, str], set[Optional[Location]]] = defaultdict(set)
    for evidence in run.evidence_of(Kind.MODE_DEPENDENT_PATH):
        cause = evidence.cause
        assert isinstance(cause, causes.OtherPath)
        if isinstance(cause, causes.LostAttribute):
            # One attribute that one tf.function loses shows in every function that calls it.
            known, lines = lines_by_loss[cause.attribute, cause.boundary], {evidence.location, *evidence.related}
            is_known = not known.isdisjoint(lines)
            known.update(lines)
            if is_known:
                continue
        yield finding_from(evidence, _with_consequences(_words(cause, evidence.function), cause))


def _words(cause: causes.OtherPath, function: str) -> Words:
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
    eager, traced = ("true", "false") if cause.true_in is causes.Mode.EAGER else ("false", "true")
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


def _with_consequences(words: Words, cause: causes.OtherPath) -> Words:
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
