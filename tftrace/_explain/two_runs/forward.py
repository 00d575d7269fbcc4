"""training-flag, random-draws, and a forward pass that differs for another reason."""

from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import matching, wording
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.run import Step
from tftrace._log.comparison import LayerCall

_EFFECTS = {
    "draws": "dropout or noise is off",
    "statistics": "batch normalization uses its moving statistics, and does not update them",
    "unknown": "it takes its inference path",
}
_PREPROCESSING = {"Rescaling", "Normalization"}
# They decide nothing in a forward pass, or Keras versions give them other values.
_IDLE_SETTINGS = ("_initializer", "_regularizer", "_constraint", "seed", "implementation", "fused", "use_cudnn", "axis")


def _layer_pairs(pair: Pair, index: int) -> list[tuple[LayerCall, LayerCall]]:
    own, other = pair.steps(index)
    return matching.match_layers(own.layers, other.layers)


def training_flag(pair: Pair, index: int, modes: tuple[str, ...] = ("draws", "statistics")) -> Optional[Finding]:
    for mode in modes:
        own, other = ([call for call in step.layers if call.mode == mode] for step in pair.steps(index))
        if len(own) != len(other):
            # A model that is called twice, with each flag, lists its layers twice.
            own, other = (list({call.name: call for call in calls}.values()) for calls in (own, other))
        differing = [(a, b) for a, b in zip(own, other) if a.training != b.training] if len(own) == len(other) else []
        if differing:
            return _flag_finding(pair, index, differing)
    return None


def _flag_finding(pair: Pair, index: int, differing: list[tuple[LayerCall, LayerCall]]) -> Finding:
    side = int(differing[0][0].training)
    off, on = differing[0][side], differing[0][1 - side]
    run, other = pair.runs[side], pair.runs[1 - side]
    names = wording.listed(both[side].name for both in differing)
    how = "is called with training=False" if off.flag_given else "is called without training=True"
    how = "is frozen, which overrides training=True" if off.frozen_at else how
    message = (
        f"In the {run.name}, {names} ({off.class_name}) {how}, so {_EFFECTS[off.mode]}. "
        f"The {other.name} runs it with training=True."
    )
    fix = "Pass the same training flag in both runs, and hand it on to inner layers. fit passes training=True."
    lines = [off.frozen_at, off.called_at, on.called_at, *wording.hints(pair, "flag"), off.created_at]
    return wording.finding("training-flag", names, message, fix, lines, index, wording.step_numbers(pair, index))


def _first_differing_layer(pair: Pair, index: int) -> Optional[tuple[LayerCall, LayerCall]]:
    own, other = (
        {name: output for batch in step.batches[:1] for name, output in batch.layer_outputs.items()}
        for step in pair.steps(index)
    )
    sampled = [(a, b) for a, b in _layer_pairs(pair, index) if a.name in own and b.name in other]
    return next(((a, b) for a, b in sampled if not pair.same_fingerprint(own[a.name], other[b.name])), None)


def _changed_settings(pair: Pair, index: int) -> list[tuple[LayerCall, LayerCall, str]]:
    return [
        (
            own,
            other,
            f"{own.name} has {name}={mine} in the {pair.candidate.name} and {theirs} in the {pair.reference.name}",
        )
        for own, other in _layer_pairs(pair, index)
        if own.class_name == other.class_name
        for name, mine, theirs in matching.differing_settings(own.settings, other.settings)
        if not name.endswith(_IDLE_SETTINGS)
    ]


def _drawing(step: Step) -> list[LayerCall]:
    return [call for call in step.layers if call.mode == "draws" and call.training]


def random_draws(pair: Pair, index: int) -> Optional[Finding]:
    """For a step whose weights, batch and flags are known to match."""
    steps = pair.steps(index)
    where = ("loss",) if pair.same_predictions(index) else ("model", "loss")
    ops = [[draw for forward in step.passes for draw in forward.draws if draw.feeds in where] for step in steps]
    layers = [_drawing(step) if "model" in where else [] for step in steps]
    drawing = [bool(own or calls) for own, calls in zip(ops, layers)]
    if not any(drawing) or (where == ("loss",) and not all(drawing)):
        return None
    first, order = _first_differing_layer(pair, index), [call.name for call in steps[0].layers]
    only_layers_draw = layers[0] and len(ops[0]) <= len(layers[0])
    if first and only_layers_draw and order.index(first[0].name) < order.index(layers[0][0].name):
        return None
    subject = wording.listed(call.name for call in layers[0] or layers[1]) or (ops[0] or ops[1])[0].op
    made = wording.alternate(*([call.created_at for call in calls] for calls in layers))
    drawn = wording.alternate(*([draw.location for draw in draws] for draws in ops))
    lines = [*(made or drawn)[:2], *wording.hints(pair, "seed", most=2), *drawn, *wording.hints(pair, "flag")]
    message = f"The weights, the batch and the training flags match at step {index}, but "
    settings = [text for own, _, text in _changed_settings(pair, index) if own.mode == "draws"]
    if not all(drawing):
        message += f"only the {pair.runs[drawing[1]].name} draws random numbers, in {subject}."
    elif settings:
        message += f"the dropout masks or noise differ: {settings[0]}."
    else:
        message += f"other random numbers (dropout masks or noise) are drawn in {subject}."
        message += " Either the seeds differ, or one"
        message += " run has drawn more often, as an extra call with training=True does. Neither draw is wrong."
    fix = "Give each random layer or op the same seed= in both runs, and call it equally often; or compare with it off."
    return wording.finding("random-draws", subject, message, fix, lines, index, wording.step_numbers(pair, index))


def different_model(pair: Pair, index: int) -> Finding:
    """The predictions differ, and no stage says why."""
    steps, first, settings = pair.steps(index), _first_differing_layer(pair, index), _changed_settings(pair, index)
    matched = {id(call) for both in _layer_pairs(pair, index) for call in both}
    extra = [
        (run, call)
        for run, step in zip(pair.runs, steps)
        for call in matching.inner_layers(step.layers)
        if id(call) not in matched and all(other.layers for other in steps)
    ]
    message = f"The weights and the batch match at step {index}, but the models' outputs differ."
    message += f" The first sampled layer whose output differs is {first[0].name}." if first else ""
    message += "".join(f" {text}." for _, _, text in settings[:3])
    message += "".join(f" Only the {run.name} runs {call.name} ({call.class_name})." for run, call in extra[:3])
    suspects = [*(call for row in settings[:1] for call in row[:2]), *(call for _, call in extra[:2]), *(first or ())]
    lines = [call.created_at for call in suspects if isinstance(call, LayerCall)]
    lines += [next((call.called_at for call in step.layers), step.parts[0].gradient.site.location) for step in steps]
    scales = any(call.class_name in _PREPROCESSING for call in suspects if isinstance(call, LayerCall))
    subject = next((call.name for call in suspects if isinstance(call, LayerCall)), "the forward pass")
    fix = "Build and call both models alike. record(watch=[model]) shows the output of every layer."
    kind = "data-values" if scales else "unexplained"
    return wording.finding(kind, subject, message, fix, lines, index, wording.step_numbers(pair, index))


def moving_statistics(pair: Pair) -> Optional[Finding]:
    """For runs whose trained weights agree to the end."""
    last = pair.indices[-1]
    keys = [key for key in pair.matched if pair.candidate.variables[key].is_state]
    if last + 1 not in pair.weight_gaps or any(max(run.steps) != last for run in pair.runs):
        return None
    # Measured against their own size too: an eager run's first sample is taken after one forward pass.
    gap = pair.weight_gap(last + 1, keys)
    if gap is None or gap.overall < 0.05:
        return None
    info = pair.candidate.variables[gap.worst_key]
    settings = [row for row in _changed_settings(pair, last) if row[0].name == info.layer]
    message = f"The trained weights agree, but {wording.short(info.name)}, which the forward pass updates, does not"
    lines = [wording.training_line(run, step) for run, step, _, _ in pair.sides(last)]
    if settings:
        own, other, text = settings[0]
        fix, lines = "Build the layer alike in both runs.", [own.created_at, other.created_at, *lines]
        return wording.finding("unexplained", info.layer, f"{message}: {text}.", fix, lines, 0)
    message += ". One run also calls the model with training=True outside its training steps, as on validation data."
    fix = "Call the model with training=False wherever it is only evaluated."
    lines = [*wording.hints(pair, "flag", most=3), *lines]
    return wording.finding("training-flag", info.layer, message, fix, lines, 0)
