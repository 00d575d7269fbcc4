"""Checks whether the loss scale of mixed precision is missing, or is applied or removed twice: `loss-scaling`."""

import math
from typing import Optional

from tftrace._explain.finding import Finding, Fix, make_finding
from tftrace._explain.two_runs.logs import lines
from tftrace._explain.two_runs.logs.pair import RunPair, Side, effect_on_weights, step_numbers
from tftrace._explain.two_runs.training.search import SearchPoint
from tftrace._explain.wording import sentences, times
from tftrace._log.events import Location, OptimizerInfo
from tftrace._log.kinds import Kind
from tftrace._log.same_step import StepComparison, StepPhase

# Gradients in 16 bits that were not scaled lose their small values, so a factor shows only roughly.
_SLACK = 1.5


def is_the_scale(pair: RunPair, index: int, ratio: Optional[float]) -> bool:
    """Tells whether two tensors with this ratio differ as the runs' loss scales do."""
    own, other = map(_scale, pair.sides(index))
    return own != other and pair.close(ratio, own / other)


def _scale(side: Side) -> float:
    scaler = _scaler(side)
    return scaler.loss_scale if scaler and scaler.loss_scale else 1.0


def _scaler(side: Side) -> Optional[OptimizerInfo]:
    scalers = [update.optimizer for update in side.step.updates if update.optimizer.loss_scale]
    return scalers[0] if scalers else None


def unbalanced(point: SearchPoint) -> Optional[Finding]:
    """Finds a run that does not scale and unscale once each. The scaler's calls say so, and the numbers must agree."""
    pair = point.pair
    index = min(point.index, max(point.parting.last_agreement, pair.indices[0]))
    if not pair.both_have(index):
        return None
    for side in pair.sides(index):
        scaler, theirs = _scaler(side), _scaler(side.opposite)
        if scaler is None or not scaler.loss_scale or not 1 < scaler.loss_scale < math.inf:
            continue
        scale = scaler.loss_scale
        scalings = round(len(scaler.scaled_at) / max(1, sum(not part.replica for part in side.step.parts)))
        ratio, update = _gradient_ratio(pair, side), pair.update_ratio(index)
        if update and side.run is pair.reference:
            update = 1 / update
        their_scale = _scale(side.opposite)
        if (theirs is None or side.opposite.fit) and _is_about(ratio, scale**2 / their_scale, scale):
            # No hook sees a loss that is multiplied by hand.
            scalings = 2
        if scalings != 1 and _is_about(ratio, scale**scalings / their_scale, scale):
            proof = f"Its gradients at step {index} are {times(ratio or 1.0)} the {side.other.name}'s."
            return _wrongly_scaled(pair, side, scaler, scalings, proof)
        is_off_by_scale = _is_off_by_the_scale(update, scale)
        may_be_at_fault = len(scaler.unscaled_at) != 1 or theirs is None or not side.fit
        if is_off_by_scale and may_be_at_fault and _is_about(ratio, scale / their_scale, scale):
            return _wrongly_unscaled(pair, side, scaler, update)
        if len(scaler.unscaled_at) != 1 and scalings == 1 and index + 1 in pair.weight_distances:
            return _wrongly_unscaled(pair, side, scaler, None)
    return None


def _gradient_ratio(pair: RunPair, side: Side) -> Optional[float]:
    """Returns the size of this side's gradients over the other's."""
    norms = pair.norm_pairs(side.step.index).values()
    own = math.hypot(*(mine for mine, _ in norms))
    other = math.hypot(*(theirs for _, theirs in norms))
    if not (0 < own < math.inf and 0 < other < math.inf):
        own, other = (step.loss or 0.0 for step in pair.steps(side.step.index))
    if not own or not other:
        return None
    return own / other if side.run is pair.candidate else other / own


def _is_about(factor: Optional[float], wanted: float, scale: float) -> bool:
    slack = min(_SLACK, math.sqrt(abs(scale)))
    return factor is not None and wanted / slack < factor < wanted * slack


def _wrongly_scaled(pair: RunPair, side: Side, scaler: OptimizerInfo, scalings: int, proof: str) -> Finding:
    scale = f"{scaler.loss_scale:g}"
    shown: list[Optional[Location]]
    if scalings:
        message = (
            f"The {side.run.name} scales its loss {scalings} times, each time by {scale}, and divides the "
            "gradients by it only once."
        )
        fix, shown = Fix("Scale the loss in one place only."), [*reversed(scaler.scaled_at), side.step.gradient_line]
    else:
        message = (
            f"The {side.run.name}'s gradients are divided by the loss scale of {scale}, but its loss is never scaled, "
            "so they are that many times too small. compile adds a loss scaler under mixed_float16."
        )
        if not scaler.unscaled_at:
            message = f"The {side.run.name} has a loss scaler and never scales its loss, so small gradients underflow."
        fix = Fix("Differentiate optimizer.scale_loss(loss); in Keras 2, get_scaled_loss(loss).")
        shown = [side.step.gradient_line, scaler.location]
    return _finding(pair, side, message, fix, shown, proof)


def _finding(pair: RunPair, side: Side, message: str, fix: Fix, shown: list[Optional[Location]], proof: str) -> Finding:
    index = side.step.index
    shown = [*shown, side.step.gradient_line, lines.training_line(side.opposite)]
    numbers = step_numbers(pair, index)
    return make_finding(Kind.LOSS_SCALING, "loss scale", message, fix, shown, index, proof=proof, numbers=numbers)


def _is_off_by_the_scale(factor: Optional[float], scale: float) -> bool:
    return _is_about(factor, scale, scale) or _is_about(factor, 1 / scale, scale)


def _wrongly_unscaled(pair: RunPair, side: Side, scaler: OptimizerInfo, update: Optional[float]) -> Finding:
    index = side.step.index
    if len(scaler.unscaled_at) == 0 or (update or 0.0) > 1:
        how, fix = "never divides its gradients by it", Fix("Apply optimizer.get_unscaled_gradients(gradients).")
    else:
        how = "divides its gradients by it twice"
        fix = Fix("Unscale the gradients once. Keras 3 does that inside the update, so do not divide them yourself.")
    message = f"The {side.run.name} multiplies its loss by the loss scale of {scaler.loss_scale:g}, and {how}."
    proof = sentences("The scaler's calls were counted.", effect_on_weights(pair, index))
    if update:
        proof = f"From the same gradients, its update of step {index} is {times(update)} the other's."
    return _finding(pair, side, message, fix, [*reversed(scaler.unscaled_at), scaler.location], proof)


def in_a_replay(pair: RunPair, index: int, comparison: StepComparison) -> Optional[list[Finding]]:
    """Finds a loss scale that parts two replayed steps.

    It returns None if something else parts them, and no finding where each run balances its own scale.
    """
    sides, ratio = pair.sides(index), comparison.gradient_ratio
    scales = [_scale(side) for side in sides]
    scale = max(scales)
    if scale == 1 or not comparison.differences:
        return None
    if ratio is None or ratio <= 0 or _is_about(ratio, scales[0] / scales[1], scale):
        return _in_a_replayed_update(pair, index, comparison)
    for side, own, theirs, apart in zip(sides, scales, scales[::-1], (ratio, 1 / ratio)):
        scaler = _scaler(side)
        counted = len(scaler.scaled_at) if scaler else 1
        for scalings in (0, 2, 3):
            is_seen = counted == scalings or (counted == 1 and scalings == 2)
            if scaler and is_seen and _is_about(apart, own**scalings / theirs, own):
                factor = times(apart)
                proof = f"From the same weights and batch, its gradients are {factor} the {side.other.name}'s."
                return [_wrongly_scaled(pair, side, scaler, scalings, proof)]
    return None


def _in_a_replayed_update(pair: RunPair, index: int, comparison: StepComparison) -> Optional[list[Finding]]:
    """Does the job of `in_a_replay` for steps whose gradients differ as their loss scales do."""
    candidate, reference = pair.sides(index)
    own, other = _scale(candidate), _scale(reference)
    if own != other and (comparison.cancels or comparison.gradient_ratio is None):
        return []
    update = next((each.ratio for each in comparison.differences if each.phase is StepPhase.UPDATE), None)
    side = candidate if _scaler(candidate) else reference
    scaler = _scaler(side)
    if scaler is None or (own == other and not _is_off_by_the_scale(update, own)):
        return None
    if update and side is reference:
        update = 1 / update
    return [_wrongly_unscaled(pair, side, scaler, update)]


def overflow(point: SearchPoint) -> Optional[Finding]:
    """Finds a step whose update one run's loss scaler leaves out, since its scaled gradients are not finite."""
    for side in point.sides:
        scaler = _scaler(side)
        own, other = (all(map(math.isfinite, step.norms.values())) for step in (side.step, side.other_step))
        if scaler is not None and other and not own:
            message = (
                f"At step {point.index} the {side.run.name}'s scaled gradients overflow, so its loss scaler leaves "
                f"that update out and halves the scale, which began at {scaler.loss_scale:g}. The {side.other.name} "
                "learns from that batch."
            )
            fix = Fix("Nothing, if few steps are left out. For the runs to match, lower the scaler's initial_scale.")
            proof = f"The gradients of that step are not finite in the {side.run.name} only."
            return _finding(point.pair, side, message, fix, [scaler.created_at], proof)
    return None


def underflow(point: SearchPoint) -> Optional[Finding]:
    """Finds a run that computes in float16 without a scale, and so loses gradients that the other keeps."""
    pair, index = point.pair, point.index
    for side in point.sides:
        theirs = _scaler(side.opposite)
        is_half = any(call.settings.get("compute_dtype") == "float16" for call in side.step.layers)
        if _scaler(side) or theirs is None or not theirs.loss_scale or not is_half or not side.step.updates:
            continue
        own, scaled = side.step.loss, side.other_step.loss
        if own is None or scaled is None or not pair.close(own * theirs.loss_scale, scaled):
            continue
        message = (
            f"The {side.run.name} computes in float16 without a loss scale, so its small gradients underflow. The "
            f"{side.other.name} scales its loss by {theirs.loss_scale:g}."
        )
        fix = Fix("Wrap the optimizer in keras.mixed_precision.LossScaleOptimizer, and scale the loss with it.")
        proof = f"At step {index} the losses agree but for the scale, and the gradients do not."
        shown = [side.step.updates[0].optimizer.created_at, side.step.gradient_line]
        return _finding(pair, side, message, fix, shown, proof)
    return None
