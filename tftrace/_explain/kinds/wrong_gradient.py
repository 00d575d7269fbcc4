"""wrong-gradient: in both modes, a gradient is not the slope of its value."""

from collections.abc import Iterator

from tftrace._explain.finding import WARNING, Finding
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._explain.wording import figure
from tftrace._log import causes
from tftrace._log.kinds import Kind

LABEL_SUMS_FIX = Fix("Make each row of labels sum to 1: weight the per-example losses, not the labels.")


def findings(run: Run) -> Iterator[Finding]:
    for evidence in run.evidence_of(Kind.WRONG_GRADIENT):
        cause = evidence.cause
        assert isinstance(cause, (causes.WrongSlope, causes.UnsteadyBlock))
        yield finding_from(
            evidence, _words(cause) if isinstance(cause, causes.WrongSlope) else _unsteady(cause), WARNING
        )


def label_sums_text(sums: causes.LabelSums) -> str:
    return (
        f"{sums.op} needs each row of labels to sum to 1, and here they sum to between {figure(sums.lowest, 3)} "
        f"and {figure(sums.highest, 3)}"
    )


def _words(cause: causes.WrongSlope) -> Words:
    slopes = (
        f"along one direction it says {figure(cause.stated, 4)}, and finite differences measure "
        f"{figure(cause.measured, 4)}"
    )
    observation = (
        "It was run again on recorded inputs, and on those moved a little to each side. The two one-sided slopes "
        "agree with each other better than with the gradient."
    )
    if isinstance(cause, causes.WrongCustomGradient):
        return Words(
            cause.function,
            f"The custom gradient of {cause.function} is not the slope of its value: {slopes}. Both modes use it.",
            Fix("Derive the gradient function again, and check it with tf.test.compute_gradient."),
            observation=observation,
        )
    assert isinstance(cause, causes.WrongOpGradient)
    message = f"The gradient of {cause.op} is not the slope of its value for these inputs: {slopes}."
    fix = Fix(f"See what {cause.op} assumes of its inputs and meet that, or write the expression with simpler ops.")
    if cause.label_sums is not None:
        message, fix = f"{message} {label_sums_text(cause.label_sums)}.", LABEL_SUMS_FIX
    return Words(cause.op, message, fix, observation=observation)


def _unsteady(cause: causes.UnsteadyBlock) -> Words:
    what = f"its {cause.op} then draws other numbers" if cause.op else "it then gives another result"
    return Words(
        cause.function,
        f"tf.recompute_grad runs {cause.function} again for the backward pass, and {what}. The gradient therefore "
        "belongs to another value than the one in the loss.",
        Fix(
            "Make the random numbers, or the seed of a stateless op, outside the block and pass them in; change no "
            "state inside it."
        ),
        observation=f"It was run twice in a row on its recorded inputs, and the results were {figure(cause.change, 3)} "
        "apart.",
    )
