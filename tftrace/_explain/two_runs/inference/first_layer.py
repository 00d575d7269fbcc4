"""Checks what sets the first layer whose output differs apart from its partner: mostly `layer-config` and `mask`."""

import math
from typing import Optional

from tftrace._explain.finding import SUSPECT, Finding, FindingText, Fix, make_finding
from tftrace._explain.two_runs.inference import weights
from tftrace._explain.two_runs.inference.model_pair import ModelPair
from tftrace._explain.two_runs.inference.model_run import ModelRun
from tftrace._explain.two_runs.logs.layers import (
    MASK_FIX,
    SETTING_FIX,
    LayerPair,
    lost_mask,
    prepares_data,
    settings_that_differ,
)
from tftrace._explain.wording import few_names, percent, sentences
from tftrace._log.comparison import LayerCall
from tftrace._log.inference import Role, Way
from tftrace._log.kinds import Kind

_EXPORT_FIX = Fix("Export or convert the model again, from the one that you use now.")
_UNQUANTIZED_FIX = Fix("Convert the same model without quantization, and compare that: its rounding hides nothing.")


def other_layer(pair: ModelPair) -> Optional[Finding]:
    """Finds another setting, mask or flag. Masks and flags are known only of layers that were seen to run."""
    checks = [pair.model_layers.other_setting]
    if pair.own.knows_layers and pair.other.knows_layers:
        checks.append(pair.model_layers.cause_in)
    for check in checks:
        for found in filter(None, map(check, _suspects(pair))):
            proof = _proof(pair, "Its settings, mask and flag were noted as it ran.")
            return _at_the_calls(pair, found, proof)
    return None


def _suspects(pair: ModelPair) -> list[LayerPair]:
    """Returns the first layer that differs and the unsampled ones just before it.

    Where none was sampled, it returns all.
    """
    layers = pair.layers
    if not (layers.errors and layers.lead.knows_layers):
        return pair.model_layers.pairs()
    first = layers.errors[pair.differing_layers[0]].activation.layer if pair.differing_layers else None
    if first is None:
        return []
    found = []
    for index in [first, *_without_outputs_before(layers.lead, first)]:
        partner = layers.partners.get(index)
        if partner is not None:
            both = layers.lead.layers[index], layers.follower.layers[partner]
            found.append(both if layers.lead is pair.own else both[::-1])
    return found


def _without_outputs_before(model: ModelRun, layer: int) -> list[int]:
    """Returns the layers just before this one whose outputs were not sampled, as those of a recurrent cell."""
    sampled = {each.layer for each in model.activations} - model.cell_calls
    found = []
    for index in reversed(range(layer)):
        if index in sampled:
            break
        found.append(index)
    return found


def _proof(pair: ModelPair, seen: str) -> Optional[str]:
    """Returns a proof only where the difference was followed to that layer."""
    is_located = bool(pair.differing_layers) and pair.layers.lead.knows_layers
    return sentences(seen, pair.first_difference_sentence()) if is_located else SUSPECT


def _at_the_calls(
    pair: ModelPair, text: FindingText, proof: Optional[str], first: Optional[ModelRun] = None
) -> Finding:
    """Completes a text to a finding, with the calls of both models after its own lines."""
    return text._replace(lines=[*text.lines, *pair.calling_lines(first)]).finding(None, proof)


def hidden_setting(pair: ModelPair) -> Optional[Finding]:
    """Finds another setting, where the outputs differ by no more than a low precision allows."""
    if pair.is_quantized or not pair.is_beyond_float32:
        return None
    for both in pair.model_layers.pairs():
        if any(each.name != "compute_dtype" for each in settings_that_differ(*both)):
            found = pair.model_layers.other_setting(both)
            proof = (
                "The settings were read from both layers. The outputs differ, by less than their precision could hide."
            )
            return found and _at_the_calls(pair, found, proof)
    return None


def layer_of_one_run(pair: ModelPair) -> Optional[Finding]:
    """Finds a layer that only one of the models has."""
    layers = pair.layers
    if not (layers.errors and pair.own.knows_layers and pair.other.knows_layers):
        return None
    sides = [
        (layers.follower, layers.unmatched_in_follower(), set(layers.partners.values())),
        (layers.lead, pair.differing_layers, set(layers.partners)),
    ]
    for model, unmatched, paired in sides:
        if not unmatched:
            continue
        activation = model.activations[unmatched[0]]
        call = model.layer_of(activation)
        if call is None or activation.layer in paired:
            continue
        found = pair.model_layers.lone_layer(pair.models.index(model), call)
        if found:
            proof = sentences("The layers of both models were listed as they ran.", pair.effect_sentence())
            return _at_the_calls(pair, found, proof, model)
    return None


def other_computation(pair: ModelPair) -> Optional[Finding]:
    """Words a layer that is known to differ, where no earlier check has said why."""
    layers = pair.layers
    lead, follower = layers.lead, layers.follower
    # A layer that holds a whole loaded graph shows nothing of its inside.
    is_opaque = sum(each.role is not Role.INPUT for each in follower.activations) < 2 < len(lead.activations)
    if not pair.differing_layers or (is_opaque and follower.way is not Way.LITE):
        return None
    group = pair.fused_group
    calls = list(filter(None, (lead.layer_of(lead.activations[at]) for at in group)))
    names = few_names(lead.tensor_name(lead.activations[at]) for at in group)
    opening = f"From the same input, the output of {names} is another in the {follower.name}."
    shown = [*(call.created_at for call in calls[:1]), *pair.calling_lines(follower)]
    proof: Optional[str] = pair.first_difference_sentence()
    same_weights = _converted_weights_agree(pair, calls) if follower.way is Way.LITE else _has_all_weights(pair, calls)
    again = _EXPORT_FIX if follower.is_export else SETTING_FIX
    if calls and calls[0].has_table:
        kind, fix = Kind.LAYER_STATE, Fix("Save the vocabulary with the model, or adapt both on the same data.")
        message = f"{opening} It looks its inputs up in a table, which is no weight and is not saved with the weights."
    elif same_weights and follower.is_quantized and (first := layers.errors[group[0]]).may_be_inherited:
        kind, fix, proof = Kind.UNEXPLAINED, _UNQUANTIZED_FIX, SUSPECT
        message = (
            f"The output of {names} is {percent(first.error)} off in the {follower.name}, which is more than rounding "
            f"explains. Its input is {percent(first.inherited)} off already, so the cause may lie before it. "
            f"Up to there the error grows most at {lead.tensor_name(layers.steepest_before(group[0]))}."
        )
    elif same_weights and calls and _may_have_lost_mask(pair, calls[0]):
        kind, fix, proof = Kind.MASK, MASK_FIX, SUSPECT
        where, lost_at = lost_mask(lead.layers, calls[0])
        message = f"{opening} Its weights are the same, and it gets no mask in the {lead.name}. {where}"
        shown = [*lost_at, *shown]
    elif same_weights:
        kind, fix = Kind.LAYER_CONFIG, again
        kept = "An export keeps those that it was traced with." if follower.is_export else "No public one differs."
        message = f"{opening} Its weights are the same, so its settings or its code are not. {kept}"
        if calls and calls[0].gets_mask and not follower.knows_layers:
            message += f" It may also get no mask in the {follower.name}, where that cannot be seen."
            proof = SUSPECT
    elif same_weights is False:
        kind, fix = Kind.INITIAL_WEIGHTS, _EXPORT_FIX
        message = f"{opening} The constants that the converter wrote for it are not its weights in the {lead.name}."
    elif follower.way is Way.LITE and (last := _last_layer_with_other_constants(pair)):
        kind, fix = Kind.INITIAL_WEIGHTS, _EXPORT_FIX
        message = f"{opening} No constant that the converter wrote matches the kernel of {last} either."
    else:
        kind, fix, proof = Kind.UNEXPLAINED, again, SUSPECT
        message = (
            f"{opening} Its weights, statistics or settings differ; which of them cannot be told, since they are "
            f"folded into constants or were not kept. {pair.first_difference_sentence()}"
        )
    return make_finding(kind, names, message, fix, shown, None, proof=proof, numbers=pair.output_numbers())


def _converted_weights_agree(pair: ModelPair, calls: list[LayerCall]) -> Optional[bool]:
    """Compares the layers' weights with a converter's constants, by their root mean square.

    It returns None where normalization is folded into them, or quantization makes that too rough to tell.
    """
    lead, follower = pair.layers.lead, pair.layers.follower
    if not calls or any(call.mode == "statistics" for call in calls) or len(lead.weights) < len(lead.variables):
        return None
    constants = [
        constant for at in pair.layers.unmatched_in_follower() for constant in follower.activations[at].constants
    ]
    own = [weight for weight in lead.weights if weight.info.layer == calls[0].name and weight.size]
    limit = _constant_tolerance(pair)
    for weight in own:
        sizes = [constant.root_mean_square for constant in constants if constant.size == weight.value_count]
        # Later layers may have constants of the same size.
        sizes = sizes[: sum(each.value_count == weight.value_count for each in own) + 1]
        if not any(math.isclose(size, weight.size, rel_tol=limit) for size in sizes):
            return False if sizes else None
    return None if own and follower.is_quantized else True


def _constant_tolerance(pair: ModelPair) -> float:
    return 0.01 if pair.layers.follower.is_quantized else pair.tolerance


def _has_all_weights(pair: ModelPair, calls: list[LayerCall]) -> Optional[bool]:
    """Returns True if both models have all variables of these layers, and else None. Earlier checks compared them."""
    names = {call.name for call in calls}
    wanted = {info.key for info in pair.layers.lead.variables if not names or info.layer in names}
    side = pair.models.index(pair.layers.lead)
    matched = {both[side].info.key for both in weights.matched_weights(pair)}
    return True if wanted <= matched else None


def _may_have_lost_mask(pair: ModelPair, call: LayerCall) -> bool:
    """Tells whether a layer of the lead lacks an earlier mask, while the follower's masks cannot be seen."""
    layers = pair.layers.lead.layers
    earlier = layers[: next(at for at, each in enumerate(layers) if each is call)]
    is_bare = call.takes_mask and not call.gets_mask and any(each.gives_mask for each in earlier)
    return is_bare and not pair.layers.follower.knows_layers


def _last_layer_with_other_constants(pair: ModelPair) -> Optional[str]:
    """Names the last layer if no converted constant matches its kernel.

    That kernel has nothing folded into it, unless a layer beside it scales.
    """
    lead, follower = pair.layers.lead, pair.layers.follower
    calls = [call for call in lead.layers if not call.is_model]
    kernels = [weight for weight in lead.weights if len(weight.info.shape) > 1 and weight.size]
    if not calls or not kernels or kernels[-1].info.layer != calls[-1].name:
        return None
    if any(call.mode == "statistics" or prepares_data(call) for call in calls[-2:]):
        return None
    constants = [constant for each in follower.activations for constant in each.constants]
    sizes = [constant.root_mean_square for constant in constants if constant.size == kernels[-1].value_count]
    limit = _constant_tolerance(pair)
    matches = any(math.isclose(size, kernels[-1].size, rel_tol=limit) for size in sizes)
    return calls[-1].name if sizes and not matches else None


def ops_after_the_model(pair: ModelPair) -> Optional[Finding]:
    """Finds a run that computes something more from the last layer, where every layer agrees."""
    layers = pair.layers
    unmatched = [layers.follower.activations[at] for at in layers.unmatched_in_follower()]
    if pair.differing_layers or not unmatched:
        return None
    model = layers.follower
    named = [model.tensor_name(each) for each in unmatched if each.after and each.name != "the output"]
    what = named[0] if named and model.way is not Way.LITE else "further ops"
    message = (
        f"All layers of the {layers.lead.name} agree, but the {model.name} applies {what} to their result before it "
        "returns it."
    )
    fix = Fix("Apply the last step, such as a softmax, once in each run.")
    proof = sentences(f"Each layer's output was found in the {model.name}.", pair.effect_sentence())
    shown, numbers = pair.calling_lines(model), pair.output_numbers()
    return make_finding(Kind.LAYER_CONFIG, "the outputs", message, fix, shown, None, proof=proof, numbers=numbers)


def kept_state(pair: ModelPair) -> Optional[Finding]:
    """Finds a TFLite model with variable tensors, such as a fused LSTM, that is right at its first call only."""
    model = next((model for model in pair.models if model.event.keeps_state), None)
    errors = pair.output_errors
    if model is None or errors is None or errors[0] > pair.allowed_output_error:
        return None
    message = f"The {model.name} keeps the state of a recurrent layer, so each call starts where the last one ended."
    proof = sentences("The model has variable tensors, and its first call agrees.", pair.effect_sentence())
    fix, shown = Fix("Call interpreter.reset_all_variables() before each invoke."), pair.calling_lines(model)
    return make_finding(Kind.LAYER_STATE, "recurrent state", message, fix, shown, None, proof=proof)


def swapped_outputs(pair: ModelPair) -> Optional[Finding]:
    """Finds an output that the other run returns under another name or in another place."""
    for own, other in pair.outputs:
        if pair.row_errors(own, other).max() <= pair.allowed_output_error:
            continue
        for index, each in enumerate(pair.other.outputs):
            if each.width == own.width and pair.row_errors(own, each).max() <= pair.allowed_output_error:
                mine = repr(own.name) if own.name else f"number {pair.own.outputs.index(own)}"
                theirs = repr(each.name) if each.name else f"number {index}"
                message = f"The {pair.own.name}'s output {mine} holds what the {pair.other.name} returns as {theirs}."
                fix = Fix("Return the outputs under the same names, or in the same order, in both runs.")
                shown = [call.created_at for call in pair.own.layers[-1:] if call.is_model] + pair.calling_lines()
                proof = "Every element of the two is equal."
                return make_finding(Kind.COMPUTATION, "order of the outputs", message, fix, shown, None, proof=proof)
    return None


def unexplained(pair: ModelPair) -> Finding:
    """Words outputs that differ for no known reason."""
    errors = pair.output_errors
    told = ["The models give other outputs, and no difference in weights, settings, inputs or mode explains it."]
    fix = Fix("Record both again on a few rows, and save the logs without omit.")
    if errors is not None:
        row = int(pair.match.own[errors.argmax()])
        told += [pair.effect_sentence(), f"Row {row} of the {pair.own.name} differs most."]
        fix = Fix("Record both again with that row first: the layers are sampled for the first 8 rows.")
    message = sentences(*told)
    shown, numbers = pair.calling_lines(), pair.output_numbers()
    return make_finding(Kind.UNEXPLAINED, "the outputs", message, fix, shown, None, proof=None, numbers=numbers)
