"""xla: the compiled function gives another result, or another error, than TensorFlow's own kernels."""

from collections.abc import Iterator

from tftrace._explain.finding import Finding
from tftrace._explain.kinds.graph_rewrite import changed_ops
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._explain.wording import quoted
from tftrace._log import causes
from tftrace._log.evidence import Evidence
from tftrace._log.kinds import Kind

_WITHOUT_XLA = "In a copy of the real graph with XLA off"


def findings(run: Run) -> Iterator[Finding]:
    for evidence in run.evidence_of(Kind.XLA):
        yield finding_from(evidence, _words(evidence))


def _words(evidence: Evidence) -> Words:
    cause = evidence.cause
    if isinstance(cause, causes.XlaSkipsError):
        return _skips_error(evidence, cause)
    if isinstance(cause, causes.WeightsDrawnInGraph):
        return Words(
            "the initial weights",
            f"This layer was built while {evidence.function} was traced, and the graph holds its initializers in place "
            "of its variables. XLA draws other numbers from them, so every call computes with other weights than the "
            "layer keeps, and training would not change them.",
            Fix("Build the layer before the first compiled call, by calling the layer itself once on some input."),
            observation="Run again eagerly, a recorded call drew nothing, and did not give what it really returned. "
            "Its graph draws at this line.",
        )
    if isinstance(cause, causes.XlaRaises):
        op = cause.op or "the graph"
        message = f"{evidence.function} runs eagerly, but its graph fails at {op} under XLA, and runs without it."
        fix = Fix(f"Move this op out of the compiled function, or {_switch_off(cause.automatic)}.")
        if cause.needs_constant:
            message += " XLA needs one of its inputs, such as a size, to be a constant when the function is compiled."
            fix = Fix(f"Pass that input in as a Python value or as an argument. Or: {fix[0].lower()}{fix[1:]}")
        return Words(op, message, fix, intervention=_WITHOUT_XLA)
    assert isinstance(cause, causes.XlaValue)
    changed = changed_ops(evidence, cause)
    option = "auto-clustering" if cause.automatic else "jit_compile"
    message = (
        f"On call {cause.call} of {evidence.function}, XLA computes {changed.ops} differently from TensorFlow's own "
        f"kernels, beyond rounding.{changed.special_input} Without {option} the graph "
    )
    if cause.differs_without_xla:
        observation = (
            "With Grappler off, a copy of the real graph under XLA still differed from its ops run one by one."
        )
        return Words(
            changed.subject, f"{message}differs from eager too.", Fix(f"{changed.advice}."), observation=observation
        )
    fix = Fix(f"{changed.advice}, or {_switch_off(cause.automatic)}.")
    return Words(changed.subject, f"{message}agrees with eager.", fix, intervention=_WITHOUT_XLA)


def _switch_off(automatic: bool) -> str:
    return (
        Fix("switch auto-clustering off with tf.config.optimizer.set_jit(False)")
        if automatic
        else Fix("set jit_compile=False")
    )


def _skips_error(evidence: Evidence, cause: causes.XlaSkipsError) -> Words:
    message = f"Eagerly {cause.op} raises in {quoted(evidence.location)}, on call {cause.call} of {evidence.function}. "
    if cause.op == "Assert":
        message += "XLA compiles an assert to nothing, so the compiled call accepts the input."
        fix = Fix("Check the input outside the compiled function, or return a flag and test it.")
    else:
        message += "XLA's version of the op makes no such check, and goes on with some value."
        fix = Fix("Make the input valid before this op, or check it outside the compiled function.")
    if cause.automatic:
        message += " The function does not ask for XLA; auto-clustering chose to compile this op."
        fix = Fix(f"Make the input valid before this op, or {_switch_off(True)}.")
    return Words(cause.op, message, fix, intervention=_WITHOUT_XLA)
