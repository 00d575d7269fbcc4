"""data-values and data-order: the two models are given other rows, or the same rows in another order."""

from typing import Optional

import numpy as np

from tftrace._explain.finding import DIVERGENCE, NOTE, Finding
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs import contrast, rows, wording
from tftrace._explain.two_runs.inference import row_match, words
from tftrace._explain.two_runs.inference.work import Work
from tftrace._explain.two_runs.inference.work_pair import WorkPair
from tftrace._explain.two_runs.rows import Table
from tftrace._explain.wording import count
from tftrace._log.events import Location
from tftrace._log.inference import Role, Way
from tftrace._log.kinds import Kind

_FIX = Fix("Prepare the inputs with the same code in both runs. No model or export holds what tf.data or NumPy does.")


def differing_inputs(pair: WorkPair) -> Optional[tuple[Table, Table]]:
    """None also where they differ only in form, as when one model does its own scaling."""
    errors = pair.layers.errors
    first_layers_agree = any(each.vouches and each.activation.role is not Role.INPUT for each in errors)
    if not pair.match.differing or (first_layers_agree and pair.match.differing == len(pair.match.own)):
        return None
    aligned = (pair.match.aligned(*both) for both in pair.match.inputs)
    return next((both for both in aligned if not row_match.are_same(*both).all()), None)


def inputs_without_effect(pair: WorkPair) -> Optional[Finding]:
    """The outputs agree. Inputs that differ in every row are then in another form, unless the models are alike."""
    classes = [[call.class_name for call in work.layers] for work in pair.works]
    are_alike = classes[0] == classes[1] and pair.own.way is pair.other.way and not pair.own.is_export
    if pair.is_quantized or (pair.match.differing == len(pair.match.own) and not are_alike):
        return None
    aligned = (pair.match.aligned(*both) for both in pair.match.inputs)
    tables = next((both for both in aligned if not row_match.are_same(*both).all()), None)
    is_rescaled = tables is not None and pair.match.differing > 2 and rows.linear_relation(*tables)
    return None if tables is None or is_rescaled else _other_inputs(pair, tables)


def swapped_inputs(pair: WorkPair) -> Optional[Finding]:
    if not pair.match.is_swapped:
        return None
    routes = [
        f"{own.name or pair.own.inputs.index(own)} gets what {other.name or pair.other.inputs.index(other)} gets"
        for own, other in pair.match.inputs
    ]
    message = (
        f"Both are given the same tensors, but in another order: in the {pair.own.name}, input {routes[0]} in the "
        f"{pair.other.name}."
    )
    fix = Fix("Pass each input by its name, through the signature. An export may list its inputs in another order.")
    proof = wording.sentences(
        "The inputs were paired by name or position, and then found by their values.", words.effect(pair)
    )
    return wording.finding(Kind.DATA_VALUES, "order of the inputs", message, fix, words.calls(pair), None, proof=proof)


def other_inputs(pair: WorkPair) -> Optional[Finding]:
    tables = differing_inputs(pair)
    return None if tables is None else _other_inputs(pair, tables)


def _other_inputs(pair: WorkPair, tables: tuple[Table, Table]) -> Finding:
    names = pair.own.name, pair.other.name
    message = f"The models are given other values. {contrast.relation(names, 'inputs', *tables)}"
    seen = f"The summaries of the inputs differ for {pair.match.differing} of {count(len(pair.match.own), 'row')}."
    rescaling = rows.linear_relation(*tables)
    if rescaling is not None:
        seen += f" A straight line with slope {rescaling.factor:.4g} maps one run's onto the other's to within 0.1%."
    own, other = (_stage_lines(work, "Map") for work in pair.works)
    stages = [line for line in own + other if (line in own) != (line in other)]
    shown = [pair.own.line, *stages[:2], *words.calls(pair)]
    numbers, proof = [contrast.extents(names, "inputs", *tables)], wording.sentences(seen, words.effect(pair))
    return wording.finding(Kind.DATA_VALUES, "inputs", message, _FIX, shown, None, proof=proof, numbers=numbers)


def _stage_lines(work: Work, word: str) -> list[Optional[Location]]:
    """Of the pipelines that the run had begun to read. Keras builds one of its own for arrays."""
    if work.event.feed in ("arrays", "generator"):
        return []
    pipelines = [pipeline for pipeline in work.run.pipelines if pipeline.order < work.event.order][-1:]
    return [stage.location for pipeline in pipelines for stage in pipeline.stages if word in stage.name]


def other_arguments(pair: WorkPair) -> Optional[Finding]:
    own, other = pair.own.scalars, pair.other.scalars
    if len(own) != len(other) or np.allclose(sorted(own), sorted(other), rtol=1e-5, atol=0, equal_nan=True):
        return None
    texts = [", ".join(f"{value:.6g}" for value in work.scalars) for work in pair.works]
    message = (
        f"The rows match, but beside them the {pair.own.name} passes {texts[0]} and the {pair.other.name} {texts[1]}."
    )
    proof = wording.sentences("The arguments were read at both calls.", words.effect(pair))
    fix = Fix("Pass the same arguments in both runs.")
    return wording.finding(Kind.DATA_VALUES, "arguments", message, fix, words.calls(pair), None, proof=proof)


def changed_on_the_way(pair: WorkPair) -> Optional[Finding]:
    """The runs are given the same rows, and ops or the order of the inputs change them before the first layer."""
    layers = pair.layers
    if not pair.differing_layers or any(e.vouches and e.activation.role is not Role.INPUT for e in layers.errors):
        return None
    own, other = (
        [at for at, each in enumerate(work.activations) if each.role is Role.INPUT]
        for work in (layers.lead, layers.follower)
    )
    if layers.follower.knows_layers:
        apart = [layers.distance(*both) for both in zip(own, other)] if len(own) == len(other) else []
        if not any(pair.tolerance < distance < np.inf for distance in apart):
            return None
        is_swapped = all(layers.errors[at].agrees for at in own) and len(own) > 1
        how = "are swapped among the model's inputs" if is_swapped else "are changed before they reach the model"
        message = f"Both runs are given the same rows, but in one they {how}."
    else:
        tensors = layers.follower.activations
        stray = next((tensors[at] for at in layers.strays() if at < len(tensors) - 1), None)
        if stray is None or stray.grid or "/" in stray.name or not stray.after or not set(stray.after) <= set(other):
            return None
        message = f"Both are given the same rows, but the {layers.follower.name} first applies {stray.name} to them."
    fix = Fix("Prepare the inputs once, inside the function or before it, and pass them in one order in both runs.")
    called = [call.called_at for work in pair.works for call in work.layers[:1]]
    shown, proof = [*called[:1], *words.calls(pair)], words.first_difference(pair)
    return wording.finding(Kind.DATA_VALUES, "inputs", message, fix, shown, None, proof=proof)


def other_order(pair: WorkPair) -> Optional[Finding]:
    """For work that agrees row by row. It matters where `predict` returns rows in an order that nobody knows."""
    if pair.match.is_in_order or not pair.has_same_rows or Way.EVALUATE in (pair.own.way, pair.other.way):
        return None
    shuffled = [work for work in pair.works if work.way is Way.PREDICT and _stage_lines(work, "Shuffle")]
    shuffled += [work for work in pair.works if work.event.feed == "generator"]
    message = f"Each row gets the same output, but the {pair.own.name} has the rows in another order."
    fix, shown = Fix("Nothing, if you put the results back in order."), words.calls(pair)
    if shuffled:
        message += f" The {shuffled[0].name}'s predict returns them as its {shuffled[0].event.feed} gave them."
        fix = Fix("Do not shuffle what you pass to predict, or the results no longer line up with your labels.")
        shown = [*_stage_lines(shuffled[0], "Shuffle"), *words.calls(pair, shuffled[0])]
    proof = f"{count(len(pair.match.own), 'row')} were matched by the summaries of their inputs."
    severity = DIVERGENCE if shuffled else NOTE
    return wording.finding(
        Kind.DATA_ORDER, "order of the rows", message, fix, shown, None, proof=proof, severity=severity
    )
