"""Checks whether two models hold the same values: `initial-weights`, `layer-state` and `variable-set`."""

from typing import Optional

from tftrace._explain.finding import Finding, Fix, make_finding, with_lines
from tftrace._explain.two_runs.inference.model_pair import ModelPair
from tftrace._explain.two_runs.inference.model_run import Weight
from tftrace._explain.two_runs.inference.pairing import ALIKE, likeness, total_weights
from tftrace._explain.two_runs.logs import lines
from tftrace._explain.two_runs.logs.variables import Variables, match_variables, relative_distance
from tftrace._explain.wording import count, few_names, percent, sentences, short_name
from tftrace._log.kinds import Kind

_SAME = 1e-6
WeightPairs = list[tuple[Weight, Weight]]


def other_model(pair: ModelPair) -> Optional[Finding]:
    """Finds models that share too few sizes of variables to be the same."""
    shared = likeness(pair.own.weight_counts, pair.other.weight_counts)
    if shared is None or shared >= ALIKE:
        return None
    # A converter may cut variables up, as it does an LSTM's into gates. Other models do not give an equal row.
    if pair.output_errors is not None and pair.output_errors[0] <= pair.allowed_output_error:
        return None
    own, other = (total_weights(model.weight_counts) for model in pair.models)
    message = (
        f"These look like different models: the {pair.own.name}'s has {count(own, 'weight')} and the "
        f"{pair.other.name}'s {other:,}, and only {percent(shared)} of them lie in variables of the same size."
    )
    fix = Fix("Check which model or file each run loads. If one log holds several models, name each with log.section.")
    proof = sentences("The variables of both were listed as they ran.", pair.effect_sentence())
    return make_finding(Kind.VARIABLE_SET, "the models", message, fix, pair.calling_lines(), None, proof=proof)


def matched_weights(pair: ModelPair) -> WeightPairs:
    """Pairs the weights of two models, as the variables of two trainings are paired."""
    own = {weight.info.key: weight for weight in pair.own.weights}
    other = {weight.info.key: weight for weight in pair.other.weights}
    matched = match_variables(_as_variables(own), _as_variables(other))
    pairs = [(own[key], other[partner]) for key, partner in matched.items()]
    return [(mine, theirs) for mine, theirs in pairs if mine.sketch.shape == theirs.sketch.shape]


def _as_variables(weights: dict[int, Weight]) -> Variables:
    return Variables([each.info for each in weights.values()], {key: each.sketch for key, each in weights.items()})


def differing_weights(pair: ModelPair) -> WeightPairs:
    """Returns the paired weights that differ by far more than rounding in training has parted them."""
    limit = max(_SAME, 100 * pair.drift)
    return [(a, b) for a, b in matched_weights(pair) if relative_distance(a.sketch, b.sketch) > limit]


def other_weights(pair: ModelPair) -> Optional[Finding]:
    """Finds trained weights with other values."""
    differing = [both for both in differing_weights(pair) if not _is_state(both)]
    if not differing:
        return None
    total = sum(not _is_state(both) for both in matched_weights(pair))
    names = few_names(_name(both) for both in differing)
    message = f"The models have other values in {names} ({len(differing)} of {count(total, 'trained variable')})."
    restoring = []
    if len(differing) < total:
        message += " The others are equal, as when a checkpoint is restored in part, or these were changed afterwards."
        fix = Fix("Restore under the names that were saved, and check with assert_existing_objects_matched().")
        lost = {own.info.key for own, _ in differing}
        restoring = [each.location for each in pair.own.event.assignments if lost.isdisjoint(each.variables)][-1:]
    elif all(relative_distance(a.sketch, b.sketch) < 0.5 for a, b in differing if a.value_count == _largest(differing)):
        message += " They are close, as those of an earlier or a later step are."
        fix = Fix("Save or export the weights that the other run uses: after training, and after its callbacks.")
    else:
        message += " They are as far apart as other random draws: no weights were loaded, or those of another run."
        fix = Fix("Load the trained weights after the model is built, and before it is used or exported.")
    found = _finding(pair, Kind.INITIAL_WEIGHTS, differing, message, fix)
    return with_lines(found, [found.location, *restoring, *found.related])


def _is_state(both: tuple[Weight, Weight]) -> bool:
    return any(weight.info.is_state for weight in both)


def _name(both: tuple[Weight, Weight]) -> str:
    """Returns a variable's name with its layer's, where one run knows its layers."""
    info = next((weight.info for weight in both if weight.info.layer), both[0].info)
    name = short_name(info)
    # Keras 2 leaves the layer's name out for a variable that `adapt` made.
    return f"{info.layer}/{name}" if info.layer and "/" not in name else name


def _largest(differing: WeightPairs) -> int:
    return max(weight.value_count for weight, _ in differing)


def _finding(pair: ModelPair, kind: Kind, differing: WeightPairs, message: str, fix: Fix) -> Finding:
    own, other = differing[0]
    name = _name(differing[0])
    seen = (
        f"The variables were sampled just before the models ran. The samples of {name} differ by "
        f"{percent(relative_distance(own.sketch, other.sketch))} of their size."
    )
    assigned = lines.assigning(pair.own.event.assignments, [own.info.key])
    shown = [own.info.created_at, *assigned, pair.own.line, other.info.created_at, *pair.calling_lines()]
    numbers = [(f"typical size of {name}", f"{pair.own.name} {own.size:.4g}", f"{pair.other.name} {other.size:.4g}")]
    subject, proof = few_names(map(_name, differing)), sentences(seen, pair.effect_sentence())
    return make_finding(kind, subject, message, fix, shown, None, proof=proof, numbers=numbers)


def other_state(pair: ModelPair) -> Optional[Finding]:
    """Finds other untrained state, such as moving statistics, where the trained weights are equal."""
    differing = differing_weights(pair)
    if not differing or not all(map(_is_state, differing)):
        return None
    owners = {weight.info.layer for both in differing for weight in both}
    if _parts_before(pair, owners):
        return None
    layers = (*pair.own.layers, *pair.other.layers)
    is_normalization = any(call.mode == "statistics" for call in layers if call.name in owners)
    names = few_names(map(_name, differing))
    what = "the moving statistics of batch normalization differ" if is_normalization else "untrained state differs"
    message = f"The trained weights are equal, but {what}: {names}."
    for side, model in enumerate(pair.models):
        if all(len(set(both[side].sketch.tolist())) == 1 for both in differing):
            message += f" The {model.name}'s still have their first values."
    fix = Fix("Copy or save all weights, as with set_weights(model.get_weights()), and not the trainable ones alone.")
    if not is_normalization:
        fix = Fix(f"{fix} Then call finalize_state() on an adapted layer. Reset a stateful layer alike in both runs.")
    return _finding(pair, Kind.LAYER_STATE, differing, message, fix)


def _parts_before(pair: ModelPair, owners: set[str]) -> bool:
    """Tells whether the models part before these layers.

    Their statistics then differ as an effect, and are no cause.
    """
    lead = pair.layers.lead
    first = lead.activations[pair.differing_layers[0]].layer if pair.differing_layers else None
    places = [at for at, call in enumerate(lead.layers) if call.name in owners]
    return first is not None and bool(places) and first < places[0]
