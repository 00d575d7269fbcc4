"""Words the kinds about a loss that is faulty in both modes.

These are `loss-broadcast`, `loss-definition` and `unstable-training`.
"""

from collections.abc import Iterator
from typing import Optional

from tftrace._explain.finding import WARNING, Finding, Fix, related_lines
from tftrace._explain.one_run.proof import Words, finding_from
from tftrace._explain.one_run.run import Run
from tftrace._explain.wording import figure, quoted
from tftrace._log import health
from tftrace._log.causes import ClippedValues, Overshoot, PairedRows, SquashedLogits
from tftrace._log.comparison import Fit, Hints
from tftrace._log.events import Location
from tftrace._log.evidence import Evidence, ReplayStarted
from tftrace._log.health import Climb, OddBatch
from tftrace._log.kinds import Kind

# Without a cause, a climb is reported only if the loss ends this far up, and the gradients have grown with it.
_RUNAWAY, _RUNAWAY_GRADIENTS = 1e4, 100


def wrong_loss_findings(run: Run) -> Iterator[Finding]:
    """Reports a loss that is given other shapes or values than it is meant for."""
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


def unstable_training_findings(run: Run) -> Iterator[Finding]:
    """Reports a loss that climbs by orders of magnitude."""
    for climb in filter(None, map(health.climb_in, run.trainings)):
        shown = climb.training.shown_by(run.evidence_of(Kind.UNSTABLE_TRAINING))
        if batch := health.odd_batch(climb, run.events):
            yield _by_a_batch(run, climb, batch)
        elif shown:
            yield _by_the_updates(climb, shown[0])
        elif _has_run_away(climb):
            yield _without_a_cause(run, climb)


def _by_a_batch(run: Run, climb: Climb, batch: OddBatch) -> Finding:
    step = climb.training.step_of(batch.place)
    part = "inputs" if batch.is_input else "labels"
    proof = (
        f"The {part} of step {step} reach {batch.size:.3g} in size. In the {batch.batches_before:,} batches that were "
        f"measured before it, they stay within {batch.size_before:.3g}."
    )
    order = climb.training.gradients[batch.place].order
    tape = climb.training.site.location
    lines: list[Location] = []
    fits = [fit for fit in run.of(Fit) if fit.order < order and fit.location == tape]
    if fits:
        lines += fits[-1].batches_from
    hints = [hint for hint in run.of(Hints) if hint.order < order]
    if hints:
        lines += hints[-1].lines.get("data", ())
    cause = f"The batch of step {step} is far outside the others."
    fix = Fix(f"Correct or drop the rows whose {part} are that large.")
    return _climb_finding(climb, cause, fix, [*lines[:2], tape], proof)


def _climb_finding(
    climb: Climb, cause: str, fix: Fix, lines: list[Optional[Location]], proof: Optional[str]
) -> Finding:
    training = climb.training
    message = (
        f"The loss climbs from {climb.losses[climb.onset - 1]:.3g} at step {training.step_of(climb.onset - 1)} to "
        f"{climb.losses[climb.peak]:.3g} at step {training.step_of(climb.peak)}. {cause}"
    )
    location = next(filter(None, lines), None)
    related, step = related_lines(location, *lines), training.step_of(climb.onset)
    return Finding(
        Kind.UNSTABLE_TRAINING.value, WARNING, "loss", message, fix, location, related, step=step, proof=proof
    )


def _by_the_updates(climb: Climb, evidence: Evidence) -> Finding:
    shown = evidence.cause
    assert isinstance(shown, Overshoot)
    cause = "The updates are too large, and overshoot."
    fix = Fix(f"Make each update at most {shown.share:g} times as large.")
    if shown.rate is not None:
        cause = f"At a learning rate of {shown.rate:.3g}, the updates are too large, and overshoot."
        fix = Fix(f"Keep the learning rate at {shown.rate * shown.share:.2g} or below.")
    rescaled = ", with the learning rate of the climb" if shown.is_rescaled else ""
    proof = (
        f"Step {shown.step} was run again{rescaled}. Its update takes the loss of its own "
        f"batch from {shown.before:.4g} to {shown.raised:.4g}, and {shown.share:g} times that update lowers it to "
        f"{shown.lowered:.4g}."
    )
    return _climb_finding(
        climb, cause, fix, [evidence.location, *evidence.related], proof if evidence.confirmed else None
    )


def _has_run_away(climb: Climb) -> bool:
    gradients = climb.training.gradients
    first, last = health.total_norm(gradients[0]), health.total_norm(gradients[len(climb.losses) - 1])
    has_grown = climb.losses[-1] > _RUNAWAY * climb.usual and last > _RUNAWAY_GRADIENTS * first
    # A program without an optimizer may mean to climb.
    return has_grown and bool(climb.training.updates)


def _without_a_cause(run: Run, climb: Climb) -> Finding:
    cause = "A replay would test whether the updates are too large."
    if run.of(ReplayStarted):
        cause = "No step that was replayed shows why."
    optimizer = climb.training.updates[0].optimizer
    fix = Fix("Lower the learning rate, and check the sign of the loss and of the gradients.")
    return _climb_finding(climb, cause, fix, [optimizer.created_at, climb.training.site.location], None)
