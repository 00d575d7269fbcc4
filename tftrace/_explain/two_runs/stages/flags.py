"""training-flag: a layer runs in training mode in one run only."""

from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, wording
from tftrace._explain.two_runs.stages import variable_set
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.wording import count
from tftrace._log.comparison import LayerCall
from tftrace._log.kinds import Kind

# By `LayerCall.mode`, what it means that the flag is off.
_EFFECTS = {
    "draws": "dropout or noise is off",
    "statistics": "batch normalization uses its moving statistics, and does not update them",
    "unknown": "it takes its inference path",
}
LayerPairs = list[tuple[LayerCall, LayerCall]]


def frozen_layer(symptom: Symptom) -> Optional[Finding]:
    """Freezing a batch normalization also switches its mode. The cause is then that its variables are left out."""
    return variable_set.left_out(symptom.pair, symptom.index) if _keras_layers_that_differ(symptom) else None


def flag_of_a_keras_layer(symptom: Symptom) -> Optional[Finding]:
    differing = _keras_layers_that_differ(symptom)
    return _finding(symptom, differing, has_effect=True) if differing else None


def flag_of_a_custom_layer(symptom: Symptom) -> Optional[Finding]:
    """Such a layer may take the flag and ignore it, so only other predictions show that it matters."""
    same = symptom.same_predictions
    differing = [] if same else _layers_that_differ(symptom, "unknown")
    return _finding(symptom, differing, has_effect=same is False) if differing else None


def _keras_layers_that_differ(symptom: Symptom) -> LayerPairs:
    return _layers_that_differ(symptom, "draws") or _layers_that_differ(symptom, "statistics")


def _layers_that_differ(symptom: Symptom, mode: str) -> LayerPairs:
    own, other = ([call for call in step.layers if call.mode == mode] for step in symptom.steps)
    if len(own) != len(other):
        # A model that is called twice, with each flag, lists its layers twice.
        own, other = (list({call.name: call for call in calls}.values()) for calls in (own, other))
    if len(own) != len(other):
        return []
    return [(a, b) for a, b in zip(own, other) if a.training != b.training]


def _finding(symptom: Symptom, differing: LayerPairs, has_effect: bool) -> Finding:
    pair, index = symptom.pair, symptom.index
    switched_off = int(differing[0][0].training)
    side = symptom.sides[switched_off]
    off, on = differing[0][switched_off], differing[0][1 - switched_off]
    names = wording.few_names(both[switched_off].name for both in differing)
    if off.frozen_at:
        how = "is frozen, which overrides training=True"
    elif off.flag_given:
        how = "is called with training=False"
    else:
        how = "is called without training=True"
    message = (
        f"In the {side.run.name}, {names} ({off.class_name}) {how}, so {_EFFECTS[off.mode]}. "
        f"The {side.other.name} runs it with training=True."
    )
    fix = "Pass the same training flag in both runs, and hand it on to inner layers."
    if side.opposite.fit and not side.fit:
        fix += " fit passes training=True."
    shown = [off.frozen_at, off.called_at, on.called_at, *lines.hints(pair, "flag"), off.created_at]
    seen = f"The flag was noted at each layer's call for step {index}. It differs for {count(len(differing), 'layer')}."
    proof = wording.sentences(seen, wording.effect_on_gradients(pair, index)) if has_effect else wording.SUSPECT
    numbers = wording.step_numbers(pair, index)
    return wording.finding(Kind.TRAINING_FLAG, names, message, fix, shown, index, proof=proof, numbers=numbers)
