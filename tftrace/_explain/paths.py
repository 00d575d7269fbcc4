"""mode-dependent-path and control-flow: the Python itself goes another way while it is traced."""

from collections.abc import Iterator

from tftrace._explain.finding import Finding
from tftrace._explain.run import Run
from tftrace._explain.wording import finding_from, from_table
from tftrace._log.evidence import Evidence

_CONTROL_FLOW = {
    "raise": (
        "The condition of `{condition}` is a tensor, so tracing {function} runs the Python of both branches, and "
        "`{subject}` fires whatever the data is. Eagerly the same call returns normally.",
        "Check tensors with tf.debugging, such as tf.debugging.assert_less_equal, in place of if and raise.",
    ),
    "branch-write": (
        "{subject} is changed under a condition that is a tensor. Tracing {function} ran that branch once, whatever "
        "the data, and took it from {before} to {traced}; the graph never changes it again. Eagerly it changes only "
        "on the calls that take the branch.",
        "Keep {subject} in a tf.Variable and update it with assign inside the branch.",
    ),
    "zero-gradient": (
        "Eagerly, {sources} gets a gradient of None when `{subject}` does not use it. In the graph that statement is "
        "one op, whose gradient is zeros and never None, so code that skips None gradients, as optimizers do, now "
        "updates it.",
        "Decide what to update from the condition itself, inside the branch, and not from a None gradient.",
    ),
    "staged": (
        "`{subject}` depends on a tensor, so its body is traced once and run by TensorFlow. Python values and "
        "containers that the body uses keep what they held during that one pass; eagerly they follow every pass.",
        "Carry what changes in tensors that are assigned in the body, and collect results in a tf.TensorArray.",
    ),
}
_PATH_FIXES = (
    (
        "executing_eagerly",
        "Move what affects the result out of the eager-only block, and write it with TensorFlow ops.",
    ),
    ("inside_function", "Move what affects the result out of that block, and write it with TensorFlow ops."),
    ("get_static_value", "Hand the tensor straight to the op; while tracing, the static value of an argument is None."),
    (".shape", "A static shape can be None while tracing. Use tf.shape(x), which is known when the graph runs."),
    (
        "isinstance",
        "tf.function turns arrays into tensors, and its tensors are symbolic. Convert first, then use one path.",
    ),
    ("hasattr", "A symbolic tensor has other attributes than an eager one. Use one path, written with TensorFlow ops."),
)


def findings(run: Run) -> Iterator[Finding]:
    yield from map(_control_flow, run.evidence_of("control-flow"))
    yield from map(_other_path, run.evidence_of("mode-dependent-path"))


def _control_flow(evidence: Evidence) -> Finding:
    if evidence.variant == "staged" and "sources" in evidence.facts:
        message, fix = _CONTROL_FLOW["staged"]
        return finding_from(evidence, message + " The body changes {sources} in Python.", fix)
    return from_table(evidence, _CONTROL_FLOW)


def _other_path(evidence: Evidence) -> Finding:
    facts, variant = evidence.facts, evidence.variant
    fix = "Make the choice from values that are the same in both modes, or from tensors with tf.cond."
    if variant == "attribute":
        message = "Eagerly a tensor carries the Python attribute {subject}"
        message += ", which `{condition}` looks for. " if "condition" in facts else ", and the code acts on it. "
        message += (
            "A tensor that passes in or out of the tf.function {boundary} loses it, so the graph goes another way."
        )
        fix = "Pass what {subject} holds as an argument of its own, or take @tf.function off {boundary}."
    elif variant == "handler":
        message = (
            "Eagerly `{subject}` raises inside the try block and the handler runs. Tracing raises nothing, so the "
        )
        message += "graph of {function} holds no handler, and the error comes when it runs."
        fix = "Test for the bad case with tensor ops and branch with tf.cond, or catch the error around the call."
        if facts.get("eager_took") == "False":
            message = (
                "`{subject}` raises while {function} is traced, and the handler hides that, so the graph holds the "
            )
            message += "fallback. Eagerly it works and the handler never runs."
            fix = "Write the try block with TensorFlow ops only, or remove the handler to see the error."
    elif variant == "branch":
        eager, traced = ("true", "false") if facts.get("eager_took") == "True" else ("false", "true")
        message = f"`{{subject}}` is {eager} eagerly and {traced} while {{function}} is traced"
        message += ", in the library function {library}" if "library" in facts else ""
        message += ", after `{origins}`" if "origins" in facts else ""
        message += ", so the graph holds only the other branch."
    else:
        message = "`{subject}` computes something else while {function} is traced than it does eagerly, from the same "
        message += "inputs: a Python value on the way to it depends on the mode"
        message += ", most likely in `{origins}`." if "origins" in facts else "."
    said = f"{evidence.subject} {facts.get('origins', '')}"
    if variant in ("branch", "op"):
        fix = next((text for word, text in _PATH_FIXES if word in said), fix)
    if facts.get("eager_op", "") != facts.get("graph_op", "") and {"eager_op", "graph_op"} <= set(facts):
        message += " The first ops that differ are {eager_op} eagerly and {graph_op} in the graph."
    if "same_loss" in facts:
        message += " The loss is the same ({same_loss}); its gradients are not."
    if "right_side" in facts:
        message += " Finite differences agree with " + ("eager" if facts["right_side"] == "eager" else "the graph")
        message += ": {hint}." if "hint" in facts else "."
    if "hint" in facts:
        fix = "Weight the per-example losses, not the labels; both paths then agree."
    return finding_from(evidence, message, fix)
