"""Checks whether two models are given the same rows in the same order: `data-values` and `data-order`."""

from typing import Optional

import numpy as np

from tftrace._explain.finding import DIVERGENCE, NOTE, Finding, Fix, make_finding
from tftrace._explain.two_runs.inference.model_pair import ModelPair
from tftrace._explain.two_runs.inference.model_run import ModelRun
from tftrace._explain.two_runs.logs import rows
from tftrace._explain.two_runs.logs.rows import RowTable, describe_change, extents_row
from tftrace._explain.wording import count, sentences
from tftrace._log.comparison import Pipeline
from tftrace._log.events import Location
from tftrace._log.inference import Role, Way
from tftrace._log.kinds import Kind

_FIX = Fix("Prepare the inputs with the same code in both runs. No model or export holds what tf.data or NumPy does.")


def differing_inputs(pair: ModelPair) -> Optional[tuple[RowTable, RowTable]]:
    """Returns the first inputs that differ, unless they do so only in form, as when one model does its own scaling."""
    if not pair.match.differing:
        return None
    if pair.layers.has_a_conclusive_layer and pair.match.differing == len(pair.match.own):
        return None
    return pair.match.differing_inputs()


def inputs_without_effect(pair: ModelPair) -> Optional[Finding]:
    """Finds other inputs where the outputs agree.

    Inputs that differ in every row are then taken to be in another form, unless the models are alike.
    """
    own_classes = [call.class_name for call in pair.own.layers]
    other_classes = [call.class_name for call in pair.other.layers]
    are_alike = own_classes == other_classes and pair.own.way is pair.other.way and not pair.own.is_export
    if pair.is_quantized or (pair.match.differing == len(pair.match.own) and not are_alike):
        return None
    tables = pair.match.differing_inputs()
    if tables is None or (pair.match.differing > 2 and rows.linear_relation(*tables)):
        return None
    return _other_inputs(pair, tables)


def swapped_inputs(pair: ModelPair) -> Optional[Finding]:
    """Finds the same tensors given to other inputs."""
    if not pair.match.is_swapped:
        return None
    own, other = pair.match.inputs[0]
    route = f"{own.name or pair.own.inputs.index(own)} gets what {other.name or pair.other.inputs.index(other)} gets"
    message = (
        f"Both are given the same tensors, but in another order: in the {pair.own.name}, input {route} in the "
        f"{pair.other.name}."
    )
    fix = Fix("Pass each input by its name, through the signature. An export may list its inputs in another order.")
    proof = sentences(
        "The inputs were paired by name or position, and then found by their values.", pair.effect_sentence()
    )
    return make_finding(Kind.DATA_VALUES, "order of the inputs", message, fix, pair.calling_lines(), None, proof=proof)


def other_inputs(pair: ModelPair) -> Optional[Finding]:
    """Finds inputs with other values."""
    tables = differing_inputs(pair)
    return None if tables is None else _other_inputs(pair, tables)


def _other_inputs(pair: ModelPair, tables: tuple[RowTable, RowTable]) -> Finding:
    names = pair.own.name, pair.other.name
    message = f"The models are given other values. {describe_change(names, 'inputs', *tables)}"
    seen = f"The summaries of the inputs differ for {pair.match.differing} of {count(len(pair.match.own), 'row')}."
    rescaling = rows.linear_relation(*tables)
    if rescaling is not None:
        seen += f" A straight line with slope {rescaling.factor:.4g} maps one run's onto the other's to within 0.1%."
    own, other = (_stage_lines(model, "Map") for model in pair.models)
    stages = [line for line in own + other if (line in own) != (line in other)]
    shown = [pair.own.line, *stages[:2], *pair.calling_lines()]
    numbers, proof = [extents_row(names, "inputs", *tables)], sentences(seen, pair.effect_sentence())
    return make_finding(Kind.DATA_VALUES, "inputs", message, _FIX, shown, None, proof=proof, numbers=numbers)


def _stage_lines(model: ModelRun, word: str) -> list[Optional[Location]]:
    """Returns the lines of the latest pipeline's stages whose class has the word in its name."""
    if model.event.feed in ("arrays", "generator"):
        return []
    pipelines = [pipeline for pipeline in model.run.of(Pipeline) if pipeline.order < model.event.order][-1:]
    return [stage.location for pipeline in pipelines for stage in pipeline.stages if word in stage.name]


def other_arguments(pair: ModelPair) -> Optional[Finding]:
    """Finds other values in the arguments that have no rows, such as a temperature."""
    own, other = pair.own.scalars, pair.other.scalars
    if len(own) != len(other) or np.allclose(sorted(own), sorted(other), rtol=1e-5, atol=0, equal_nan=True):
        return None
    texts = [", ".join(f"{value:.6g}" for value in model.scalars) for model in pair.models]
    message = (
        f"The rows match, but beside them the {pair.own.name} passes {texts[0]} and the {pair.other.name} {texts[1]}."
    )
    proof = sentences("The arguments were read at both calls.", pair.effect_sentence())
    fix = Fix("Pass the same arguments in both runs.")
    return make_finding(Kind.DATA_VALUES, "arguments", message, fix, pair.calling_lines(), None, proof=proof)


def changed_on_the_way(pair: ModelPair) -> Optional[Finding]:
    """Finds the same rows being changed or swapped before they reach the first layer."""
    layers = pair.layers
    if not pair.differing_layers or layers.has_a_conclusive_layer:
        return None
    own, other = layers.lead.places_of(Role.INPUT), layers.follower.places_of(Role.INPUT)
    if layers.follower.knows_layers:
        apart = [layers.distance(*both) for both in zip(own, other)] if len(own) == len(other) else []
        if not any(pair.tolerance < distance < np.inf for distance in apart):
            return None
        is_swapped = all(layers.errors[at].agrees for at in own) and len(own) > 1
        how = "are swapped among the model's inputs" if is_swapped else "are changed before they reach the model"
        message = f"Both runs are given the same rows, but in one they {how}."
    else:
        tensors = layers.follower.activations
        extra = next((tensors[at] for at in layers.unmatched_in_follower() if at < len(tensors) - 1), None)
        if extra is None or extra.grid or "/" in extra.name or not extra.after or not set(extra.after) <= set(other):
            return None
        message = f"Both are given the same rows, but the {layers.follower.name} first applies {extra.name} to them."
    fix = Fix("Prepare the inputs once, inside the function or before it, and pass them in one order in both runs.")
    called = [call.called_at for model in pair.models for call in model.layers[:1]]
    shown, proof = [*called[:1], *pair.calling_lines()], pair.first_difference_sentence()
    return make_finding(Kind.DATA_VALUES, "inputs", message, fix, shown, None, proof=proof)


def other_order(pair: ModelPair) -> Optional[Finding]:
    """Finds rows that agree and come in another order. That matters where `predict` was given a shuffled feed."""
    if pair.match.is_in_order or not pair.has_same_rows or Way.EVALUATE in (pair.own.way, pair.other.way):
        return None
    shuffled = [model for model in pair.models if model.way is Way.PREDICT and _stage_lines(model, "Shuffle")]
    shuffled += [model for model in pair.models if model.event.feed == "generator"]
    message = f"Each row gets the same output, but the {pair.own.name} has the rows in another order."
    fix, shown = Fix("Nothing, if you put the results back in order."), pair.calling_lines()
    if shuffled:
        message += f" The {shuffled[0].name}'s predict returns them as its {shuffled[0].event.feed} gave them."
        fix = Fix("Do not shuffle what you pass to predict, or the results no longer line up with your labels.")
        shown = [*_stage_lines(shuffled[0], "Shuffle"), *pair.calling_lines(shuffled[0])]
    proof = f"{count(len(pair.match.own), 'row')} were matched by the summaries of their inputs."
    severity = DIVERGENCE if shuffled else NOTE
    return make_finding(Kind.DATA_ORDER, "order of the rows", message, fix, shown, None, proof=proof, severity=severity)
