"""Checks two forward passes that start alike for other flags, masks, settings and random draws."""

import dataclasses
from typing import NamedTuple, Optional

from tftrace._explain.finding import SUSPECT, Finding, FindingText, Fix, alternate
from tftrace._explain.two_runs.inference.model_run import ModelRun, model_runs_of
from tftrace._explain.two_runs.logs import lines
from tftrace._explain.two_runs.logs.layers import FLAG_FIX, LayerPair, ModelLayers, inner_layers
from tftrace._explain.two_runs.logs.pair import RunPair, effect_on_gradients
from tftrace._explain.two_runs.logs.variables import relative_distance
from tftrace._explain.two_runs.training import variables
from tftrace._explain.two_runs.training.search import SearchPoint
from tftrace._explain.wording import few_names, percent, sentences, short_name
from tftrace._log.events import Location
from tftrace._log.kinds import Kind


class _FirstOutput(NamedTuple):
    """Holds the first sampled layer whose output differs."""

    layers: LayerPair
    # A sentence for a proof. None unless the layer is the first, or the one before it was sampled too, and agreed.
    proof: Optional[str]


def layers_at(pair: RunPair, index: int) -> ModelLayers:
    """Returns the layers that both runs ran in a step."""
    own, other = pair.steps(index)
    return ModelLayers(pair.names, (own.layers, other.layers), is_training=True)


def _first_output(pair: RunPair, index: int) -> Optional[_FirstOutput]:
    own_outputs, other_outputs = (step.batches[0].layer_outputs if step.batches else {} for step in pair.steps(index))
    input_agrees = True
    for own, other in layers_at(pair, index).pairs():
        mine, theirs = own_outputs.get(own.name), other_outputs.get(other.name)
        if mine is not None and theirs is not None and not pair.same_fingerprint(mine, theirs):
            by = f"by {percent(relative_distance(mine, theirs))}" if mine.shape == theirs.shape else "in size"
            seen = f"At step {index} {own.name} gets the same input in both runs, and its output differs {by}."
            return _FirstOutput((own, other), seen if input_agrees else SUSPECT)
        input_agrees = mine is not None and theirs is not None
    return None


def _layers_with_other_flags(point: SearchPoint) -> list[LayerPair]:
    own_step, other_step = point.steps
    for mode in ("draws", "statistics"):
        own = [call for call in own_step.layers if call.mode == mode]
        other = [call for call in other_step.layers if call.mode == mode]
        if len(own) != len(other):
            # A model that is called twice, with each flag, lists its layers twice.
            own = list({call.name: call for call in own}.values())
            other = list({call.name: call for call in other}.values())
        differing = [(a, b) for a, b in zip(own, other) if a.training != b.training]
        if differing and len(own) == len(other):
            return differing
    return []


def frozen_layer(point: SearchPoint) -> Optional[Finding]:
    """Finds a layer whose flag is off because it is frozen. The cause is then that its variables are left out."""
    return variables.left_out(point.pair, point.index) if _layers_with_other_flags(point) else None


def flag_of_a_keras_layer(point: SearchPoint) -> Optional[Finding]:
    """Finds dropout, noise or batch normalization that has the training flag in one run only."""
    pair, index = point.pair, point.index
    words = layers_at(pair, index).other_flag(_layers_with_other_flags(point))
    seen = f"The flag was noted at each layer's call for step {index}."
    return words and point.finding(words, sentences(seen, effect_on_gradients(pair, index)))


def other_draws(point: SearchPoint) -> Optional[Finding]:
    """Finds other random numbers, in a step whose weights, batch and flags are known to match."""
    pair, index, steps = point.pair, point.index, point.steps
    # Where the predictions agree, only draws in the loss can matter.
    in_model = not point.same_predictions
    places = ("loss", "model") if in_model else ("loss",)
    own_ops = [draw for draw in steps[0].draws if draw.feeds in places]
    other_ops = [draw for draw in steps[1].draws if draw.feeds in places]
    own_calls, other_calls = (step.drawing_layers if in_model else [] for step in steps)
    if not (own_ops or own_calls) or not (other_ops or other_calls):
        return None
    first = _first_output(pair, index)
    order = [call.name for call in steps[0].layers]
    if first and own_calls and order.index(first.layers[0].name) < order.index(own_calls[0].name):
        return None
    subject = few_names(call.name for call in own_calls) or own_ops[0].op
    shown = alternate([call.created_at for call in own_calls], [call.created_at for call in other_calls])
    shown += alternate([draw.location for draw in own_ops], [draw.location for draw in other_ops])
    # The draws themselves are not kept. They are seen only where a random layer turns equal inputs into other outputs.
    proof = first.proof if first and first.layers[0] in own_calls else SUSPECT
    return point.finding(draw_words(subject, list(shown)), proof)


def draw_words(subject: str, shown: list[Optional[Location]]) -> FindingText:
    """Words runs that draw other random numbers."""
    message = (
        f"The runs draw other random numbers (dropout masks or noise) in {subject}. Either the seeds differ, or one "
        "run has drawn more often, as an extra call with training=True does. Neither draw is wrong."
    )
    fix = Fix("Give each random layer or op one seed= in both runs, and call it equally often; or compare without it.")
    return FindingText(Kind.RANDOM_DRAWS, subject, message, fix, shown)


def other_mask(point: SearchPoint) -> Optional[Finding]:
    """Finds a layer that gets a mask in one run only.

    Without padding that changes nothing, so the predictions must differ.
    """
    if point.same_predictions:
        return None
    models = layers_at(point.pair, point.index)
    seen = f"Masks were noted at each layer's call. At step {point.index} the same batch gives other predictions."
    words = next(filter(None, map(models.other_mask, models.pairs())), None)
    return words and point.finding(words, seen if point.same_predictions is False else SUSPECT)


def other_layer(point: SearchPoint) -> Optional[Finding]:
    """Finds a layer that is set up otherwise, or that only one run has, where the predictions differ."""
    if point.same_predictions is not False:
        return None
    models, first = layers_at(point.pair, point.index), _first_output(point.pair, point.index)
    words = first and models.cause_in(first.layers)
    if first and words:
        return point.finding(words, first.proof)
    texts = [models.cause_in(both) for both in models.pairs()]
    for side, layers in enumerate(models.layers):
        texts += [models.lone_layer(side, call) for call in inner_layers(layers)]
    words = next(filter(None, texts), None)
    return words and point.finding(words, SUSPECT)


def moving_statistics(point: SearchPoint) -> Optional[Finding]:
    """Finds other moving statistics, in runs whose trained weights agree to the end."""
    pair, last = point.pair, point.index
    if last + 1 not in pair.weight_distances or any(max(run.steps) != last for run in pair.runs):
        return None
    state = pair.weight_distance(last + 1, [key for key in pair.matched if pair.candidate.variables[key].is_state])
    # The limit is loose because an eager run's first sample is taken after one forward pass.
    if state is None or state.overall < 0.05:
        return None
    info, models = pair.candidate.variables[state.worst_key], layers_at(pair, last)
    opening = f"The trained weights agree, but {short_name(info)}, which the forward pass updates, does not."
    owners = [both for both in models.pairs() if both[0].name == info.layer]
    words = next(filter(None, map(models.other_setting, owners)), None)
    if words is None:
        shown = [model.line for run in pair.runs for model in model_runs_of(run) if _is_in_training_mode(model)]
        message = "One run probably also calls the model with training=True outside its training steps."
        shown[1:] = lines.training_lines(pair, last)
        words = FindingText(Kind.TRAINING_FLAG, info.layer, message, FLAG_FIX, shown)
    found = words.finding(0, SUSPECT)
    return dataclasses.replace(found, message=f"{opening} {found.message}")


def _is_in_training_mode(model: ModelRun) -> bool:
    return bool(model.event.updating) or any(call.training and call.mode == "statistics" for call in model.layers)
