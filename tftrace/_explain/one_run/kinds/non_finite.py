"""Words `non-finite`: a NaN or Inf reaches a loss, a gradient or a weight, in either mode."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from tftrace._explain.finding import NOTE, WARNING, Finding, Fix
from tftrace._explain.one_run.proof import Words, finding_from
from tftrace._explain.one_run.run import Run
from tftrace._explain.wording import listed, quoted
from tftrace._log import causes, health
from tftrace._log.events import Gradient, Update
from tftrace._log.evidence import Evidence
from tftrace._log.kinds import Kind

# By the op that made it.
_FIXES = {
    "Log": Fix(
        "Keep the argument above 0, or use a loss that takes logits, such as tf.nn.sigmoid_cross_entropy_with_logits."
    ),
    "Sqrt": Fix("Keep the argument above 0: tf.sqrt(tf.maximum(x, 1e-12))."),
    "Rsqrt": Fix("Keep the argument above 0: tf.math.rsqrt(tf.maximum(x, 1e-12))."),
    "RealDiv": Fix("Use tf.math.divide_no_nan, or add a small constant to the divisor."),
    "Exp": Fix("Subtract the maximum first, or use tf.nn.softmax, tf.math.softplus or tf.reduce_logsumexp."),
    "Pow": Fix("Keep the base above 0."),
    "Acos": Fix("Clip the argument to just inside -1 and 1."),
    "Asin": Fix("Clip the argument to just inside -1 and 1."),
}
_GENERAL_FIX = Fix(
    "Keep the inputs of this op in range; if values have been growing, lower the learning rate or clip gradients."
)
_OTHER_DRAWS = "The random numbers that this step really drew are not kept, and the replay met this with others."
# A dynamic loss scale halves at each overflow, so this many in a row are not its doing.
_MOST_OVERFLOWS = 30
_COMPILER_KINDS = (Kind.XLA, Kind.GRAPH_REWRITE, Kind.UNEXPLAINED)


def non_finite_findings(run: Run) -> Iterator[Finding]:
    """Yields at most one finding, for the first NaN or Inf that the program did not handle."""
    gradients = [gradient for gradient in run.of(Gradient) if gradient.target is not None or gradient.packed_norms]
    bad = [gradient for gradient in gradients if not _is_finite(gradient)]
    origins = run.evidence_of(Kind.NON_FINITE)
    if not bad:
        for evidence in origins[:1]:
            yield finding_from(evidence, _words(evidence, trains=bool(gradients)), WARNING)
        return
    is_scaled = any(update.optimizer.scales_loss for update in run.of(Update))
    bad_losses = [gradient for gradient in bad if not math.isfinite(gradient.target or 0)]
    is_stuck = len(gradients) >= _MOST_OVERFLOWS and not any(map(_is_finite, gradients[-_MOST_OVERFLOWS:]))
    if is_scaled and not bad_losses and not is_stuck:
        yield _skipped_by_loss_scale(bad, len(gradients))
        return
    first = bad_losses[0] if is_scaled and bad_losses else bad[0]
    origin = next((item for item in origins if not is_scaled or item.at_step >= first.step), None)
    if origin is None:
        yield _not_reproduced(first)
        return
    recovered = not bad_losses and _is_finite(gradients[-1])
    # Overflow that the program catches and survives is a loss scale of its own making.
    is_handled = recovered and isinstance(origin.cause, causes.FirstNonFinite) and origin.cause.in_float16
    yield finding_from(origin, _words(origin, trains=True, recovered=recovered), NOTE if is_handled else WARNING)


def with_consequences_as_notes(run: Run, found: list[Finding]) -> list[Finding]:
    """Turns into notes the findings about compilers that come after the run has blown up.

    Compilers treat NaN and Inf in their own ways, which matters little once the ops themselves have made one.
    """
    origins = [item for item in found if (item.kind, item.severity) == (Kind.NON_FINITE, WARNING) and item.confirmed]
    recorded = [gradient.step for gradient in run.of(Gradient) if not _is_finite(gradient)]
    if not origins or not recorded:
        return found
    blew_up_at = max(origins[0].step or 0, recorded[0])
    follows = f" The run had blown up by then, at step {blew_up_at}, so mend that first."
    revised = []
    for item in found:
        if item.kind in _COMPILER_KINDS and (item.step or 0) >= blew_up_at:
            item = dataclasses.replace(item, severity=NOTE, message=item.message + follows)
        revised.append(item)
    return revised


def _is_finite(gradient: Gradient) -> bool:
    return math.isfinite(gradient.target or 0) and bool(np.isfinite(health.norms_of(gradient)).all())


def _skipped_by_loss_scale(bad: list[Gradient], steps: int) -> Finding:
    message = (
        f"Scaled gradients overflowed in {len(bad)} of {steps} steps, and the loss scaler skipped those, as it is "
        "meant to."
    )
    location = bad[0].site.location
    return Finding(Kind.NON_FINITE.value, NOTE, "loss scale", message, Fix("Nothing."), location, step=bad[0].step)


def _not_reproduced(first: Gradient) -> Finding:
    subject, what = "loss", f"the loss is {first.target}"
    if math.isfinite(first.target or 0):
        subject = listed(first.non_finite)
        what = f"the gradient of {subject} is not finite"
    message = f"At step {first.step}, {what}. No replay has reproduced it, so the op that made it is not known."
    fix = Fix("Lower the learning rate, check the batch, or run with tf.debugging.enable_check_numerics.")
    return Finding(Kind.NON_FINITE.value, WARNING, subject, message, fix, first.site.location, step=first.step)


def _words(evidence: Evidence, trains: bool, recovered: bool = False) -> Words:
    cause = evidence.cause
    assert isinstance(cause, causes.FirstNonFinite)
    what, fix = _what_and_fix(cause, trains)
    message = f"At step {evidence.at_step}, {what}, in {quoted(evidence.location)}. It reaches {cause.reached}."
    if recovered:
        message += " Later steps are finite again."
    observation = (
        f"The ops of that step were checked one by one, back from {cause.reached}. None before "
        f"{cause.backward_op or cause.op} passes on the {cause.value.value}."
    )
    if cause.phase in (causes.Phase.INPUT, causes.Phase.WEIGHT):
        observation = f"The ops of that step were checked one by one, back from {cause.reached}. None of them made it."
    words = Words(cause.op, message, fix, observation=observation)
    return dataclasses.replace(words, doubt=_OTHER_DRAWS) if cause.with_other_draws else words


def _what_and_fix(cause: causes.FirstNonFinite, trains: bool) -> tuple[str, Fix]:
    op, value, phase = cause.op, cause.value.value, cause.phase
    makes = f"makes {value} from {cause.operands}" if cause.operands else f"makes {value}"
    fix = _FIXES.get(op, _GENERAL_FIX)
    if phase is causes.Phase.FORWARD or (phase is causes.Phase.UPDATE and not trains):
        return f"{op} first {makes}", fix
    if phase is causes.Phase.BACKWARD:
        return (
            f"the loss is finite, but the gradient of {op} is not: its slope is infinite or undefined there, and "
            f"{cause.backward_op} {makes}",
            Fix(f"{fix} With tf.where, make the input safe too: the branch that is not taken still has a gradient."),
        )
    if phase is causes.Phase.UPDATE:
        return (
            f"the gradients are finite, but {op} in the update {makes}",
            Fix("Check the optimizer's epsilon and learning rate."),
        )
    if phase is causes.Phase.INPUT:
        return (
            f"{value} comes in with the data, and {op} is the first op to use it",
            Fix("Fill in or drop those values before the step."),
        )
    return (
        f"a variable already holds {value} when {op} reads it",
        Fix("Check how the variable is initialised, loaded and assigned."),
    )
