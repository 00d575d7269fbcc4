"""What the logs show of two forward passes that start alike: flags, masks, settings and random draws."""

import dataclasses
from typing import NamedTuple, Optional

from tftrace._explain.finding import SUSPECT, Finding, FindingText, Fix, alternate
from tftrace._explain.two_runs.inference.model_run import ModelRun, model_runs_of
from tftrace._explain.two_runs.logs import lines
from tftrace._explain.two_runs.logs.layers import FLAG_FIX, LayerPair, ModelLayers, inner_layers
from tftrace._explain.two_runs.logs.pair import RunPair, effect_on_gradients, step_numbers
from tftrace._explain.two_runs.logs.variables import relative_distance
from tftrace._explain.two_runs.training import variables
from tftrace._explain.two_runs.training.search import SearchPoint
from tftrace._explain.wording import few_names, percent, sentences, short_name
from tftrace._log.events import Location
from tftrace._log.kinds import Kind


class _FirstOutput(NamedTuple):
    """The first sampled layer whose output differs."""

    layers: LayerPair
    # A sentence for a proof. None unless the layer is the first, or the one before it was sampled too, and agreed.
    proof: Optional[str]


def models_at(pair: RunPair, index: int) -> ModelLayers:
    own, other = pair.steps(index)
    return ModelLayers(pair.names, (own.layers, other.layers), is_training=True)


def _finding(point: SearchPoint, words: Optional[FindingText], proof: Optional[str]) -> Optional[Finding]:
    return words and words.finding(point.index, proof, step_numbers(point.pair, point.index))


def _first_output(pair: RunPair, index: int) -> Optional[_FirstOutput]:
    own_outputs, other_outputs = (step.batches[0].layer_outputs if step.batches else {} for step in pair.steps(index))
    input_agrees = True
    for own, other in pair.layer_pairs(index):
        mine, theirs = own_outputs.get(own.name), other_outputs.get(other.name)
        if mine is not None and theirs is not None and not pair.same_fingerprint(mine, theirs):
            by = f"by {percent(relative_distance(mine, theirs))}" if mine.shape == theirs.shape else "in size"
            seen = f"At step {index} {own.name} gets the same input in both runs, and its output differs {by}."
            return _FirstOutput((own, other), seen if input_agrees else SUSPECT)
        input_agrees = mine is not None and theirs is not None
    return None


def _flagged(point: SearchPoint, *modes: str) -> list[LayerPair]:
    for mode in modes:
        own, other = ([call for call in step.layers if call.mode == mode] for step in point.steps)
        if len(own) != len(other):
            # A model that is called twice, with each flag, lists its layers twice.
            own, other = (list({call.name: call for call in calls}.values()) for calls in (own, other))
        differing = [(a, b) for a, b in zip(own, other) if a.training != b.training]
        if differing and len(own) == len(other):
            return differing
    return []


def frozen_layer(point: SearchPoint) -> Optional[Finding]:
    """Freezing a batch normalization also switches its mode. The cause is then that its variables are left out."""
    return variables.left_out(point.pair, point.index) if _flagged(point, "draws", "statistics") else None


def flag_of_a_keras_layer(point: SearchPoint) -> Optional[Finding]:
    pair, index = point.pair, point.index
    words = models_at(pair, index).other_flag(_flagged(point, "draws", "statistics"))
    seen = f"The flag was noted at each layer's call for step {index}."
    return _finding(point, words, sentences(seen, effect_on_gradients(pair, index)))


def other_draws(point: SearchPoint) -> Optional[Finding]:
    """For a step whose weights, batch and flags are known to match."""
    pair, index, steps = point.pair, point.index, point.steps
    in_model = not point.same_predictions
    ops = [
        [draw for draw in step.draws if draw.feeds == "loss" or (in_model and draw.feeds == "model")] for step in steps
    ]
    calls = [[call for call in step.layers if in_model and call.mode == "draws" and call.training] for step in steps]
    first = _first_output(pair, index)
    order = [call.name for call in steps[0].layers]
    is_earlier = first and calls[0] and order.index(first.layers[0].name) < order.index(calls[0][0].name)
    if not all(own_ops or own_calls for own_ops, own_calls in zip(ops, calls)) or is_earlier:
        return None
    subject = few_names(call.name for call in calls[0]) or ops[0][0].op
    shown = alternate(*([call.created_at for call in each] for each in calls))
    shown += alternate(*([draw.location for draw in each] for each in ops))
    # The draws themselves are not kept. They are seen only where a random layer turns equal inputs into other outputs.
    proof = first.proof if first and first.layers[0] in calls[0] else SUSPECT
    return _finding(point, draw_words(subject, list(shown)), proof)


def draw_words(subject: str, shown: list[Optional[Location]]) -> FindingText:
    message = (
        f"The runs draw other random numbers (dropout masks or noise) in {subject}. Either the seeds differ, or one "
        "run has drawn more often, as an extra call with training=True does. Neither draw is wrong."
    )
    fix = Fix("Give each random layer or op one seed= in both runs, and call it equally often; or compare without it.")
    return FindingText(Kind.RANDOM_DRAWS, subject, message, fix, shown)


def other_mask(point: SearchPoint) -> Optional[Finding]:
    """A mask changes nothing in a batch without padding, so the predictions must differ."""
    if point.same_predictions:
        return None
    models = models_at(point.pair, point.index)
    seen = f"Masks were noted at each layer's call. At step {point.index} the same batch gives other predictions."
    words = next(filter(None, map(models.other_mask, models.pairs())), None)
    return _finding(point, words, seen if point.same_predictions is False else SUSPECT)


def other_layer(point: SearchPoint) -> Optional[Finding]:
    """A layer that is set up otherwise, or that only one run has, where the predictions differ."""
    if point.same_predictions is not False:
        return None
    models, first = models_at(point.pair, point.index), _first_output(point.pair, point.index)
    words = first and models.cause_in(first.layers)
    if first and words:
        return _finding(point, words, first.proof)
    lone = [models.lone_layer(side, call) for side in (0, 1) for call in inner_layers(list(models.layers[side]))]
    return _finding(point, next(filter(None, [*map(models.cause_in, models.pairs()), *lone]), None), SUSPECT)


def moving_statistics(point: SearchPoint) -> Optional[Finding]:
    """For runs whose trained weights agree to the end."""
    pair, last = point.pair, point.index
    if last + 1 not in pair.weight_distances or any(max(run.steps) != last for run in pair.runs):
        return None
    state = pair.weight_distance(last + 1, [key for key in pair.matched if pair.candidate.variables[key].is_state])
    # The limit is loose because an eager run's first sample is taken after one forward pass.
    if state is None or state.overall < 0.05:
        return None
    info, models = pair.candidate.variables[state.worst_key], models_at(pair, last)
    opening = f"The trained weights agree, but {short_name(info)}, which the forward pass updates, does not."
    words = next(
        filter(None, (models.other_setting(both) for both in models.pairs() if both[0].name == info.layer)), None
    )
    if words is None:
        shown = [model.line for run in pair.runs for model in model_runs_of(run) if _is_in_training_mode(model)]
        message = "One run probably also calls the model with training=True outside its training steps."
        shown[1:] = lines.training_lines(pair, last)
        words = FindingText(Kind.TRAINING_FLAG, info.layer, message, FLAG_FIX, shown)
    found = words.finding(0, SUSPECT)
    return dataclasses.replace(found, message=f"{opening} {found.message}")


def _is_in_training_mode(model: ModelRun) -> bool:
    return bool(model.event.updating) or any(call.training and call.mode == "statistics" for call in model.layers)
