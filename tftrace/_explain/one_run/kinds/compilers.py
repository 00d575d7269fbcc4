"""Words the kinds in which the graph that really runs differs from its ops run one by one.

These are `graph-rewrite`, `xla`, `pruned-op`, `rounding`, and `unexplained` for a difference with no known cause.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from tftrace._explain.finding import NOTE, Finding, Fix
from tftrace._explain.one_run.proof import Words, finding_from
from tftrace._explain.one_run.run import Run
from tftrace._explain.wording import listed, quoted
from tftrace._log import causes
from tftrace._log.evidence import Agreement, Evidence, Replayed
from tftrace._log.kinds import Kind

# Switching this on switches all of Grappler off.
_WHOLE_OF_GRAPPLER = "disable_meta_optimizer"
_WITHOUT_XLA = "In a copy of the real graph with XLA off"
_DOUBT = "A replay showed the difference, and not its cause."


def graph_rewrite_findings(run: Run) -> Iterator[Finding]:
    """Reports ops that Grappler or the runtime rewrites, where the result changes beyond rounding."""
    for evidence in run.evidence_of(Kind.GRAPH_REWRITE):
        cause = evidence.cause
        assert isinstance(cause, causes.RewrittenValue)
        words = _by_grappler(evidence, cause) if cause.passes else _without_grappler(evidence, cause)
        yield finding_from(evidence, words)


def _by_grappler(evidence: Evidence, cause: causes.RewrittenValue) -> Words:
    changed = _change_phrases(evidence, cause)
    is_whole = cause.passes == (_WHOLE_OF_GRAPPLER,)
    culprit, switched_off = f"Grappler's {listed(cause.passes)} pass", listed(cause.passes)
    if is_whole:
        culprit = switched_off = "Grappler"
    options = ", ".join(f'"{name}": {is_whole}' for name in cause.passes)
    return Words(
        changed.subject,
        f"{culprit} rewrites {changed.ops} in {evidence.function}, and on call {cause.call} that changes the result "
        f"beyond rounding.{changed.special_input} With it off, the graph agrees with eager.",
        Fix(f"{changed.advice}, or call tf.config.optimizer.set_experimental_options({{{options}}})."),
        intervention=f"In a copy of the real graph with {switched_off} off",
    )


class _ChangePhrases(NamedTuple):
    """Holds the phrases that every changed value shares, whichever compiler changed it."""

    subject: str
    ops: str
    # A sentence with a space before it, or nothing.
    special_input: str
    advice: str


def _change_phrases(evidence: Evidence, cause: causes.ChangedValue) -> _ChangePhrases:
    subject, ops = evidence.function, "an op that could not be singled out"
    if cause.ops:
        subject, ops = cause.ops[-1], f"{', '.join(cause.ops)} ({quoted(evidence.location)})"
    if cause.special_input is None:
        return _ChangePhrases(subject, ops, "", Fix("Write this expression another way"))
    value = cause.special_input.value
    special_input = f" Its input holds {value}, which the two treat differently."
    return _ChangePhrases(subject, ops, special_input, Fix(f"Keep {value} out of this op's input"))


def _without_grappler(evidence: Evidence, cause: causes.ChangedValue) -> Words:
    changed = _change_phrases(evidence, cause)
    return Words(
        changed.subject,
        f"On call {cause.call} of {evidence.function}, the graph computes {changed.ops} differently from eager, beyond "
        "rounding, also with Grappler off, which leaves the runtime's own rewrites, such as oneDNN's."
        f"{changed.special_input}",
        Fix(f"{changed.advice}, or try TF_ENABLE_ONEDNN_OPTS=0."),
        observation="The ops that lead to this result were run one by one, and as a graph of their own, on the same "
        "inputs. The values first part at this op.",
    )


def xla_findings(run: Run) -> Iterator[Finding]:
    """Reports a compiled function that gives another result, or another error, than TensorFlow's own kernels."""
    for evidence in run.evidence_of(Kind.XLA):
        yield finding_from(evidence, _xla_words(evidence))


def _xla_words(evidence: Evidence) -> Words:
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
    changed = _change_phrases(evidence, cause)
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


def _switch_off(automatic: bool) -> str:
    if automatic:
        return Fix("switch auto-clustering off with tf.config.optimizer.set_jit(False)")
    return Fix("set jit_compile=False")


def pruned_op_findings(run: Run) -> Iterator[Finding]:
    """Reports an op that the graph leaves out, with its effect, because nothing uses its result."""
    for evidence in run.evidence_of(Kind.PRUNED_OP):
        yield finding_from(evidence, _pruned_op_words(evidence.cause, evidence.function, quoted(evidence.location)))


def _pruned_op_words(cause: causes.Cause, function: str, line: str) -> Words:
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


def unexplained_findings(run: Run) -> Iterator[Finding]:
    """Reports a difference that a replay showed, and whose cause no experiment found."""
    for evidence in run.evidence_of(Kind.UNEXPLAINED):
        yield finding_from(evidence, dataclasses.replace(_unexplained_words(evidence), doubt=_DOUBT))


def _unexplained_words(evidence: Evidence) -> Words:
    cause = evidence.cause
    if isinstance(cause, causes.GraphRaises):
        op = cause.op or "the graph"
        return Words(
            op,
            f"{evidence.function} runs eagerly, but its graph fails at {op}.",
            Fix("Run this function eagerly: take its tf.function off, or compile with run_eagerly=True."),
        )
    if isinstance(cause, causes.UnexplainedCompiled):
        return _without_grappler(evidence, cause)
    assert isinstance(cause, causes.UnexplainedPython)
    message = f"Graph and eager differ in {evidence.function} for no reason that tftrace knows. "
    message += f"The first op that differs is {cause.eager_op}." if cause.eager_op else f"It shows in {cause.where}."
    return Words(cause.where, message, Fix("Look at the values on this line with tftrace.watch, in each mode."))


def rounding_findings(run: Run) -> Iterator[Finding]:
    """Notes that graph and eager differ, by no more than another correct kernel might."""
    rounded = [
        event for event in run.of(Replayed) if event.outcome is Agreement.ROUNDING and not run.is_explained(event.trace)
    ]
    if not rounded:
        return
    first, names = rounded[0], listed(dict.fromkeys(event.function for event in rounded))
    example = "" if first.largest is None else f" (for one, by {first.largest:.1e} in {first.largest_in})"
    yield Finding(
        kind=Kind.ROUNDING.value,
        severity=NOTE,
        subject=first.function,
        message=f"Graph and eager differ in their last bits in {names}{example}. That is within the measured rounding "
        "of the same ops, but over many steps it lets two runs drift apart.",
        fix=Fix("Nothing. Compare such runs with a tolerance, and over few steps."),
        location=run.line_of(first.trace),
    )
