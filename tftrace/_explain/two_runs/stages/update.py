"""optimizer-config and optimizer-state, where the same gradients lead to other weights and no setting differs."""

import math
from typing import Optional

import numpy as np

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, wording
from tftrace._explain.two_runs.distances import WeightDistance, size
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.stages.optimizer import family_of, has_memory
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._log import sketches
from tftrace._log.events import Location, Update
from tftrace._log.kinds import Kind

# With empty slots, these move every value by the same amount.
_NORMALIZING = ("Adam", "Adamax", "Nadam", "RMSprop")


def same_gradients_other_weights(symptom: Symptom) -> Optional[Finding]:
    pair, index = symptom.pair, symptom.index - 1
    if not pair.norm_pairs(index):
        return None
    return _different_update(pair, index, pair.weight_distances[symptom.index])


def unsampled_update(symptom: Symptom) -> Optional[Finding]:
    """The predictions differ at a step whose weights were not sampled, and the next sample differs too."""
    pair, parted = symptom.pair, symptom.parting.first_difference
    if symptom.same_predictions is not False or not symptom.may_follow_an_update:
        return None
    if parted is None or not pair.both_have(symptom.index - 1):
        return None
    return _different_update(pair, symptom.index - 1, pair.weight_distances[parted])


def _different_update(pair: Pair, index: int, weights: WeightDistance) -> Finding:
    steps = pair.steps(index)
    updates = [step.updates[0] for step in steps if step.updates]
    name, ratio = wording.short_name(pair.candidate.variables[weights.worst_key]), pair.update_ratio(index)
    message = f"The runs get the same gradients at step {index}, but change the weights differently, {name} most."
    if ratio:
        message += f" The {pair.candidate.name}'s update is {wording.times(ratio)} the {pair.reference.name}'s."
    shown = [update.optimizer.created_at for update in updates]
    shown += [update.optimizer.location for update in updates]
    shown += [step.gradient_line for step in steps]
    if any(map(has_memory, updates)):
        forgetful = _runs_without_memory(pair, index, updates[0])
        if _blames_state(pair, index, forgetful):
            return _lost_state(pair, index, message, shown, forgetful)
    return _other_formula(pair, index, message, shown, updates, ratio)


def _blames_state(pair: Pair, index: int, forgetful: Optional[list[TrainingRun]]) -> bool:
    if not all(run.has_updates for run in pair.runs):
        # Another formula for momentum would have shown by the second step.
        return index > 1
    if forgetful is not None:
        return index > 0 and len(forgetful) == 1
    return index > 1 and not _gradients_reach_a_new_high(pair, index)


def _gradients_reach_a_new_high(pair: Pair, index: int) -> bool:
    """Clipping that changed no earlier step can begin only at such a step."""
    steps = pair.candidate.steps
    earlier = [step.norms for at, step in steps.items() if at < index]
    now = steps[index].norms
    if all(math.hypot(*now.values()) > math.hypot(*norms.values()) for norms in earlier):
        return True
    return all(max(now.values(), default=0.0) > max(norms.values(), default=0.0) for norms in earlier)


def _runs_without_memory(pair: Pair, index: int, update: Update) -> Optional[list[TrainingRun]]:
    """The runs whose update at this step is that of an optimizer with empty slots. None where that cannot be told."""
    # Only the sample of a small variable holds its values themselves.
    small = [key for key in pair.trainable_keys if math.prod(pair.candidate.variables[key].shape) <= sketches.BUCKETS]
    changes = {key: found for key in small if (found := pair.changes(key, index))}
    norms = pair.norm_pairs(index)
    keys = [key for key in changes if key in norms]
    if not keys:
        return None
    gradient_size = math.hypot(*(norms[key][0] for key in keys))
    forgetful = []
    for position, run in enumerate(pair.runs):
        change = np.concatenate([changes[key][position] for key in keys])
        if family_of(update) == "SGD" and update.learning_rate:
            is_fresh = pair.close(size(change), _first_step_factor(update) * gradient_size, 10)
        elif family_of(update) in _NORMALIZING and np.count_nonzero(change) >= 4:
            moves = np.abs(change[change != 0])
            is_fresh = bool(np.quantile(np.abs(moves / np.median(moves) - 1), 0.7) < 0.005)
        else:
            return None
        if is_fresh:
            forgetful.append(run)
    return forgetful


def _first_step_factor(update: Update) -> float:
    """By how much SGD with no velocity multiplies a gradient."""
    settings, rate = update.optimizer.hyperparameters, update.learning_rate or 0.0
    if settings.get("nesterov") != "True":
        return rate
    try:
        return rate * (1 + float(settings.get("momentum", "0")))
    except ValueError:
        return rate


def _lost_state(
    pair: Pair, index: int, message: str, shown: list[Optional[Location]], forgetful: Optional[list[TrainingRun]]
) -> Finding:
    message += " Their settings agree, so what they remember of earlier steps, such as momentum, must differ."
    fix = "Keep the optimizer's state (its slots) from step to step, and save and restore it with the weights."
    shown = [*lines.hints(pair, "state", most=3), *lines.hints(pair, "update", most=1), *shown]
    proof: Optional[str] = wording.SUSPECT
    if forgetful is not None and len(forgetful) == 1:
        seen = (
            f"The weights were sampled before and after step {index}. Only the {forgetful[0].name} moved them as an "
            "optimizer with empty slots does."
        )
        proof = wording.sentences(seen, wording.effect_on_weights(pair, index))
    return wording.finding(Kind.OPTIMIZER_STATE, "optimizer state", message, fix, shown, index, proof=proof)


def _other_formula(
    pair: Pair, index: int, message: str, shown: list[Optional[Location]], updates: list[Update], ratio: Optional[float]
) -> Finding:
    by_hand = [run for run in pair.runs if not run.has_updates]
    edits = lines.hints(pair, "update", most=3)
    constrained = [
        (call, name)
        for step in pair.steps(index)
        for call in step.layers
        for name, value in call.settings.items()
        if name.endswith("_constraint") and value != "None"
    ]
    if len(by_hand) == 1 and constrained and not ratio:
        call, name = constrained[0]
        message += f" {call.name} has {name}={call.settings[name]}, which an optimizer applies after each update."
        shown = [call.created_at, *shown]
    if by_hand:
        message += f" The {by_hand[0].name} updates by hand: its learning rate, momentum or formula is another."
        for update in updates:
            message += f" The other run uses {update.optimizer.class_name} at rate {update.learning_rate or 0:.6g}."
        edits = [*edits[:2], *lines.hints(pair, "rate")]
    else:
        message += (
            " The optimizers are alike, so one run clips, scales, accumulates or reorders its gradients before"
            " applying them, or decays, constrains or assigns the weights besides."
        )
        if any(map(has_memory, updates)):
            message += " It could also have written to its optimizer's slots."
    fix = "Make the same update in both runs: the same rate, and the same clipping and weight decay."
    proof: Optional[str] = wording.SUSPECT
    if ratio:
        proof = (
            f"The weights were sampled before and after step {index}, whose gradients agree. One factor, {ratio:.4g}, "
            "turns one run's change into the other's to within 1%."
        )
    return wording.finding(Kind.OPTIMIZER_CONFIG, "the update", message, fix, [*edits, *shown], index, proof=proof)
