"""Checks whether a model runs as in training, or draws random numbers: `training-flag` and `random-draws`."""

from typing import Optional

from msgspec.structs import replace

from tftrace._explain.finding import SUSPECT, Finding, Fix, make_finding
from tftrace._explain.two_runs.inference.model_pair import ModelPair
from tftrace._explain.two_runs.inference.model_run import ModelRun
from tftrace._explain.two_runs.logs.layers import FLAG_FIX
from tftrace._explain.wording import few_names, sentences
from tftrace._log.comparison import LayerCall
from tftrace._log.kinds import Kind

_EFFECTS = {
    "draws": "dropout or noise is on",
    "statistics": "batch normalization uses each batch's own statistics",
}


def _layers_in_training(model: ModelRun, mode: str) -> list[LayerCall]:
    return [call for call in model.layers if call.training and call.mode == mode and not call.is_model]


def _scopes_in_training(model: ModelRun, other: ModelRun, mode: str) -> tuple[str, ...]:
    """Returns the scopes whose ops show training mode, for a graph whose layers were not seen."""
    if model.knows_layers or (other.layers and not any(call.mode == mode for call in other.layers)):
        return ()
    return model.event.drawing if mode == "draws" else model.event.updating


def training_mode(pair: ModelPair) -> Optional[Finding]:
    """Finds dropout, noise or batch normalization that is in training mode in one run only."""
    for model in pair.models:
        other = pair.opposite(model)
        for mode in _EFFECTS:
            finding = _training_only_here(pair, model, other, mode)
            if finding is not None:
                return finding
    return None


def _training_only_here(pair: ModelPair, model: ModelRun, other: ModelRun, mode: str) -> Optional[Finding]:
    calls, scopes = _layers_in_training(model, mode), _scopes_in_training(model, other, mode)
    if not (calls or scopes) or _layers_in_training(other, mode) or _scopes_in_training(other, model, mode):
        return None
    if calls:
        named = {call.name for call in calls}
        side = pair.models.index(model)
        pairs = [both for both in pair.model_layers.pairs() if both[side].name in named]
        # An export has no layers, and takes no flag.
        if not pairs:
            unflagged = [replace(call, training=False, called_at=other.line) for call in calls]
            pairs = list(zip(unflagged, calls) if side else zip(calls, unflagged))
        flag = pair.model_layers.other_flag(pairs)
        proof = sentences("The flag was noted at each layer's call.", pair.effect_sentence())
        called = pair.calling_lines(model)[:2]
        return flag and flag._replace(lines=[*flag.lines[:1], *called, *flag.lines[1:]]).finding(None, proof)
    idle = [call for call in other.layers if call.mode == mode]
    names = few_names([call.name for call in idle] or scopes)
    does = "draw random numbers" if mode == "draws" else "update moving statistics"
    message = (
        f"The {model.name}'s {model.way.value} was traced with training=True, so {_EFFECTS[mode]} in {names}. "
        f"The {other.name} runs for inference."
    )
    fix = Fix("Call the model with training=False in the function that is traced or exported, and export it again.")
    proof = sentences(f"Its graph has ops that {does}, in {scopes[0]}.", pair.effect_sentence())
    shown = [*pair.calling_lines(model)[:2], *(call.created_at for call in idle[:1])]
    return make_finding(Kind.TRAINING_FLAG, names, message, fix, shown, None, proof=proof)


def other_draws(pair: ModelPair) -> Optional[Finding]:
    """Finds random draws in models of which neither is in training mode alone."""
    layers = [call for model in pair.models for call in _layers_in_training(model, "draws")]
    scopes = [scope for model in pair.models for scope in model.event.drawing]
    if not layers and not scopes:
        return None
    names = few_names([call.name for call in layers[:1]] or scopes[:1])
    message = f"The weights and the inputs match, and random numbers are drawn in {names} on every call."
    fix = Fix("Compare with training=False, or give the draws the same seed and make them equally often.")
    shown = [*(call.called_at for call in layers[:1]), *pair.calling_lines()]
    return make_finding(Kind.RANDOM_DRAWS, names, message, fix, shown, None, proof=SUSPECT)


def other_batches(pair: ModelPair) -> Optional[Finding]:
    """Finds other batch sizes where both use each batch's own statistics, so that a row depends on its neighbours."""
    calls = [_layers_in_training(model, "statistics") for model in pair.models]
    if not all(calls) or pair.own.batch_sizes == pair.other.batch_sizes:
        return None
    name = calls[0][0].name
    message = (
        f"Both runs call {name} with training=True, so it normalizes with each batch's own statistics. The batches "
        f"have {pair.own.batch_sizes[0]} rows in the {pair.own.name} and {pair.other.batch_sizes[0]} in the other."
    )
    shown = [calls[0][0].called_at, *pair.calling_lines()]
    return make_finding(Kind.TRAINING_FLAG, name, message, FLAG_FIX, shown, None, proof=SUSPECT)
