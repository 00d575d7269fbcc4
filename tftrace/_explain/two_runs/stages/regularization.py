"""regularization: a penalty on the weights is missing in one run, or has another strength."""

from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, matching, wording
from tftrace._explain.two_runs.distances import distance, size
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.wording import count
from tftrace._log import sketches
from tftrace._log.comparison import LayerCall
from tftrace._log.events import Location
from tftrace._log.kinds import Kind


def penalized_keys(pair: Pair, index: int) -> tuple[frozenset[int], frozenset[int]]:
    """The variables that a penalty reaches in each run, by the candidate's keys."""
    own, other = ({key for penalty in step.penalties for key in penalty.variables} for step in pair.steps(index))
    return frozenset(own & pair.matched.keys()), frozenset(key for key in pair.matched if pair.matched[key] in other)


def missing_penalty(symptom: Symptom) -> Optional[Finding]:
    """Seen from the terms of the two losses alone."""
    pair = symptom.pair
    own, other = penalized_keys(pair, symptom.index)
    if own == other:
        return None
    proof = (
        f"The ops of both losses were followed back from step {symptom.index}. Terms that do not read the labels "
        f"reach {count(len(own), 'variable')} in the {pair.candidate.name} and {len(other)} in the "
        f"{pair.reference.name}."
    )
    return _finding(symptom, own ^ other, proof)


def penalty_in_the_gradients(symptom: Symptom) -> Optional[Finding]:
    pair = symptom.pair
    own, other = penalized_keys(pair, symptom.index)
    distances = pair.gradient_distances(symptom.index, symptom.undone_factor)
    differing = frozenset(key for key, apart in distances.items() if apart > pair.tolerance)
    if not differing:
        return missing_penalty(symptom)
    proof = (
        f"At step {symptom.index} the gradients differ for {len(differing)} of {count(len(distances), 'variable')}, "
        f"by up to {wording.percent(max(distances.values()))}."
    )
    if _is_along_weights(symptom, differing):
        proof += " Each difference is a multiple of the variable's own values, which is the slope of an L2 penalty."
    elif differing <= own | other and (own != other or differing != distances.keys()):
        proof += " A penalty reaches each of those."
    else:
        return None
    return _finding(symptom, (own ^ other) or differing, proof)


def _is_along_weights(symptom: Symptom, keys: frozenset[int]) -> bool:
    """Whether the gradients differ by a multiple of the weights, as an L2 penalty makes them."""
    weights = symptom.pair.candidate.weights.get(symptom.index, {})
    for key in keys:
        gradients = symptom.pair.whole_gradients(symptom.index, key)
        if gradients is None or key not in weights:
            return False
        apart = sketches.of_weights(gradients[0].ravel() - symptom.undone_factor * gradients[1].ravel())
        values = weights[key].astype(float)
        if apart.shape != values.shape or not values.any():
            return False
        along_values = values * (apart @ values) / (values @ values)
        if distance(apart, along_values) > 0.02 * size(apart):
            return False
    return any(weights[key].size > 2 for key in keys)


def _finding(symptom: Symptom, affected: frozenset[int], proof: str) -> Finding:
    pair, index = symptom.pair, symptom.index
    own, other = penalized_keys(pair, index)
    side = symptom.sides[1] if len(other) > len(own) else symptom.sides[0]
    variables = pair.candidate.variables
    names = wording.few_names(wording.short_name(info) for key, info in variables.items() if key in affected)
    regularizers = _regularizers(side)
    if own == other:
        message, fix = _other_strength(symptom, names)
    else:
        message = (
            f"The {side.run.name}'s loss has a regularization term on {names}, which the {side.other.name}'s lacks."
        )
        if regularizers:
            call, name = regularizers[0]
            message += f" Its layer {call.name} has {name}={call.settings[name]}."
        fix = "Differentiate the same total in both runs."
        if side.fit and not side.opposite.fit:
            fix += " fit adds sum(model.losses); a loop must add it itself."
        else:
            fix += " Give both models the same regularizers, and add sum(model.losses) in any step that you write."
    shown = _lines(pair, side, [call for call, _ in regularizers])
    numbers = wording.step_numbers(pair, index)
    return wording.finding(Kind.REGULARIZATION, names, message, fix, shown, index, proof=proof, numbers=numbers)


def _regularizers(side: Side) -> list[tuple[LayerCall, str]]:
    """Each layer that has one, with the name of the setting."""
    return [
        (call, name)
        for call in side.step.layers
        for name, value in call.settings.items()
        if name.endswith("_regularizer") and value != "None"
    ]


def _other_strength(symptom: Symptom, names: str) -> tuple[str, str]:
    """The message and the fix."""
    message = f"The main losses match, but the regularization penalty on {names} has another strength or form."
    changed = [
        setting
        for own, other in symptom.pair.layer_pairs(symptom.index)
        for setting in matching.differing_settings(own.settings, other.settings)
        if setting.name.endswith("_regularizer")
    ]
    if changed:
        message += f" {changed[0].name} is {changed[0].candidate} against {changed[0].reference}."
    fix = "Add each penalty once, with the same factor."
    if any(op.type == "L2Loss" for step in symptom.steps for op in step.loss_ops):
        fix += " tf.nn.l2_loss is half the sum of squares; Keras's L2 is all."
    return message, fix


def _lines(pair: Pair, side: Side, regularized: list[LayerCall]) -> list[Optional[Location]]:
    """`side` has the penalty. The other run's loss comes first, since that is where it is missing."""
    written = [penalty.location for penalty in side.step.penalties]
    if side.fit:
        written = [line for line in written if line != side.fit.location]
    sources = [*written, *(call.created_at for call in regularized)]
    shown = [*lines.loss_lines(side.opposite)[:1], *sources[:1], *lines.hints(pair, "penalty")]
    return [*shown, side.other_step.gradient_line, *lines.loss_lines(side)]
