"""unstable-training: the loss climbs by orders of magnitude, in either mode."""

from collections.abc import Iterator
from typing import Optional

from tftrace._explain.finding import WARNING, Finding
from tftrace._explain.proof import Fix
from tftrace._explain.run import Run
from tftrace._explain.wording import others
from tftrace._log import health
from tftrace._log.causes import Overshoot
from tftrace._log.comparison import Fit, Hints
from tftrace._log.events import Location
from tftrace._log.evidence import Evidence, ReplayStarted
from tftrace._log.health import Climb, OddBatch
from tftrace._log.kinds import Kind

# Without a cause, a climb is reported only if the loss ends this far up, and the gradients have grown with it.
_RUNAWAY, _RUNAWAY_GRADIENTS = 1e4, 100


def findings(run: Run) -> Iterator[Finding]:
    for climb in filter(None, map(health.climb_in, run.trainings)):
        shown = climb.training.shown_by(run.evidence_of(Kind.UNSTABLE_TRAINING))
        if batch := health.odd_batch(climb, run.events):
            yield _by_a_batch(run, climb, batch)
        elif shown:
            yield _by_the_updates(climb, shown[0])
        elif _has_run_away(climb):
            yield _without_a_cause(run, climb)


def _has_run_away(climb: Climb) -> bool:
    gradients = climb.training.gradients
    first, last = health.total_norm(gradients[0]), health.total_norm(gradients[len(climb.losses) - 1])
    has_grown = climb.losses[-1] > _RUNAWAY * climb.usual and last > _RUNAWAY_GRADIENTS * first
    # A program without an optimizer may mean to climb.
    return has_grown and bool(climb.training.updates)


def _finding(climb: Climb, cause: str, fix: Fix, lines: list[Optional[Location]], proof: Optional[str]) -> Finding:
    training = climb.training
    message = (
        f"The loss climbs from {climb.losses[climb.onset - 1]:.3g} at step {training.step_of(climb.onset - 1)} to "
        f"{climb.losses[climb.peak]:.3g} at step {training.step_of(climb.peak)}. {cause}"
    )
    location = next(filter(None, lines), None)
    related, step = others(location, *lines), training.step_of(climb.onset)
    return Finding(
        Kind.UNSTABLE_TRAINING.value, WARNING, "loss", message, fix, location, related, step=step, proof=proof
    )


def _by_a_batch(run: Run, climb: Climb, batch: OddBatch) -> Finding:
    step, part = climb.training.step_of(batch.place), "inputs" if batch.is_input else "labels"
    proof = (
        f"The {part} of step {step} reach {batch.size:.3g} in size. In the {batch.batches_before:,} batches that were "
        f"measured before it, they stay within {batch.size_before:.3g}."
    )
    order = climb.training.gradients[batch.place].order
    tape = climb.training.site.location
    lines: list[Location] = []
    for fit in [each for each in run.of(Fit) if each.order < order and each.location == tape][-1:]:
        lines += fit.batches_from
    for hints in [each for each in run.of(Hints) if each.order < order][-1:]:
        lines += hints.lines.get("data", ())
    cause = f"The batch of step {step} is far outside the others."
    fix = Fix(f"Correct or drop the rows whose {part} are that large.")
    return _finding(climb, cause, fix, [*lines[:2], tape], proof)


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
    return _finding(climb, cause, fix, [evidence.location, *evidence.related], proof if evidence.confirmed else None)


def _without_a_cause(run: Run, climb: Climb) -> Finding:
    cause = "A replay would test whether the updates are too large."
    if run.of(ReplayStarted):
        cause = "No step that was replayed shows why."
    optimizer = climb.training.updates[0].optimizer
    fix = Fix("Lower the learning rate, and check the sign of the loss and of the gradients.")
    return _finding(climb, cause, fix, [optimizer.created_at, climb.training.site.location], None)
