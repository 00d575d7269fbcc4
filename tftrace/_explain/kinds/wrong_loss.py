"""loss-broadcast and loss-definition in one run: the loss is not what its parts are meant for, in either mode."""

from collections.abc import Iterator

from tftrace._explain.finding import WARNING, Finding
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._explain.wording import figure, quoted
from tftrace._log.causes import ClippedValues, PairedRows, SquashedLogits
from tftrace._log.evidence import Evidence


def findings(run: Run) -> Iterator[Finding]:
    for evidence in run.of(Evidence):
        if isinstance(evidence.cause, PairedRows):
            yield finding_from(evidence, _paired_rows(evidence.cause), WARNING)
        elif isinstance(evidence.cause, SquashedLogits):
            yield finding_from(evidence, _squashed(evidence.cause, evidence), WARNING)
        elif isinstance(evidence.cause, ClippedValues):
            yield finding_from(evidence, _clipped(evidence.cause), WARNING)


def _paired_rows(cause: PairedRows) -> Words:
    message = (
        f"{cause.op} combines labels of shape {cause.labels} with predictions of shape {cause.predictions}, which "
        f"broadcast to {cause.result}. Each prediction is paired with the labels of all rows, so the model cannot "
        "learn which is its own."
    )
    loss = figure(cause.loss, 4)
    observation = f"A step was run again with each prediction moved to the next row, and the loss is still {loss}."
    fix = Fix("Give the labels the shape of the predictions first: tf.reshape(labels, tf.shape(predictions)).")
    return Words(f"{cause.labels} with {cause.predictions}", message, fix, observation=observation)


def _squashed(cause: SquashedLogits, evidence: Evidence) -> Words:
    name = cause.op.lower()
    where = f", from {quoted(evidence.related[0])}" if evidence.related else ""
    message = (
        f"A loss for logits is given the result of a {name}{where}. It squashes those values again, so the loss "
        "cannot come near zero, and the model learns slowly."
    )
    observation = (
        f"A step was run again. The loss takes the output of {cause.op} for logits, and all of it lies between "
        f"{figure(cause.lowest, 3)} and {figure(cause.highest, 3)}."
    )
    return Words("loss", message, Fix(f"Take the {name} out, and give the loss its input."), observation=observation)


def _clipped(cause: ClippedValues) -> Words:
    message = (
        "A loss for probabilities is given values outside 0 to 1. It clips them, which gives a wrong loss, and no "
        "gradient for those values."
    )
    observation = (
        f"A step was run again. {cause.outside:,} of the {cause.values:,} values that reach the clip are outside it: "
        f"they go from {figure(cause.lowest, 3)} to {figure(cause.highest, 3)}."
    )
    fix = Fix("Give the loss from_logits=True, or end the model with a softmax, or with a sigmoid for yes or no.")
    return Words("loss", message, fix, observation=observation)
