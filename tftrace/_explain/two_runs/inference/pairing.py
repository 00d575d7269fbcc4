"""Decides which work of one run is meant to match which of the other."""

from collections import Counter
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.two_runs.inference.model_pair import ModelAgreement, ModelPair, match_rows
from tftrace._explain.two_runs.inference.model_run import ModelRun, chained

# Models that share less of their weights' sizes than this are different models.
ALIKE = 0.5
_MOST_MODEL_RUNS = 24


class Pairing(NamedTuple):
    """The pairs in the order of time, and whether both runs ended with work of which none found a partner."""

    pairs: list[ModelPair]
    has_leftovers: bool


def likeness(own: Counter[int], other: Counter[int]) -> Optional[float]:
    """The share of all weights that lie in variables of a size that both have. None where one has no weights."""
    if not own or not other:
        return None
    shared, either = (sum(size * count for size, count in part.items()) for part in (own & other, own | other))
    totals = sorted(sum(size * count for size, count in each.items()) for each in (own, other))
    # A converter splits the weights of a recurrent layer by gate.
    return max(shared / (either or 1), ALIKE * (totals[0] == totals[1]))


def pair_up(own: list[ModelRun], other: list[ModelRun], both_trained: bool, drift: float) -> Pairing:
    """Where both runs trained, only work after equally many steps can match. Otherwise the last work counts."""
    if not own or not other:
        return Pairing([], False)
    if not both_trained:
        pairs = _pairs(_latest(own), _latest(other), drift, is_final=True, may_lack_weights=True)
        return Pairing(_with_earlier(pairs, drift), not pairs)
    pairs, has_leftovers = [], False
    for steps in sorted({model.steps_before for model in own} & {model.steps_before for model in other}):
        mine, theirs = ([model for model in models if model.steps_before == steps] for models in (own, other))
        is_final = any(steps > max(models[0].run.steps) for models in (own, other))
        found = _pairs(mine, theirs, drift, is_final, may_lack_weights=False)
        pairs += found
        has_leftovers = is_final and not found and all(any(map(_is_real_model, models)) for models in (mine, theirs))
    return Pairing(_with_earlier(pairs, drift), has_leftovers)


def _with_earlier(pairs: list[ModelPair], drift: float) -> list[ModelPair]:
    """Where both runs went through equally many sets of weights, such as checkpoints, each is held against its own."""
    found = []
    for pair in pairs:
        if len(pair.own.earlier) == len(pair.other.earlier):
            matches = [(*both, match_rows(*both)) for both in zip(pair.own.earlier, pair.other.earlier)]
            found += [ModelPair(own, other, match, drift) for own, other, match in matches if match is not None]
    return [*pairs, *found] if found else pairs


def final_pair(own: list[ModelRun], other: list[ModelRun]) -> Optional[ModelPair]:
    """The last work of each run, if it came after all its training and is on the same rows."""
    if not own or not other or any(models[-1].steps_before <= max(models[-1].run.steps) for models in (own, other)):
        return None
    match = match_rows(own[-1], other[-1])
    return None if match is None or match.differing else ModelPair(own[-1], other[-1], match, 0.0)


def _latest(models: list[ModelRun]) -> list[ModelRun]:
    return [model for model in models if model.steps_before == models[-1].steps_before]


def _is_real_model(model: ModelRun) -> bool:
    return bool(model.weight_counts) or model.is_export or bool(model.event.feed)


def _pairs(
    own: list[ModelRun], other: list[ModelRun], drift: float, is_final: bool, may_lack_weights: bool
) -> list[ModelPair]:
    own, other = own[-_MOST_MODEL_RUNS:], other[-_MOST_MODEL_RUNS:]
    own, other = _with_chains(own, other, drift), _with_chains(other, own, drift)
    if any(map(_is_real_model, own + other)) or not may_lack_weights:
        own, other = list(filter(_is_real_model, own)), list(filter(_is_real_model, other))
    options = [
        ModelPair(mine, theirs, match, drift)
        for mine in reversed(own)
        for theirs in reversed(other)
        if (match := match_rows(mine, theirs)) is not None
    ]
    alike = [pair for pair in options if _likeness(pair) >= ALIKE]
    chosen = _choose([pair for pair in alike if not pair.match.differing], [])
    if is_final:
        # Other inputs are a cause only for a model that has no better pair, and so is another model.
        paired = {(model.name, model.event.model) for pair in chosen if _is_main(pair, own) for model in pair.models}
        unpaired = [pair for pair in alike if paired.isdisjoint((each.name, each.event.model) for each in pair.models)]
        chosen = _choose(unpaired, chosen)
        chosen = chosen or [pair for pair in options if not pair.match.differing and pair.output_errors is not None][:1]
    return sorted(chosen, key=lambda pair: pair.own.event.order)


def _is_main(pair: ModelPair, models: list[ModelRun]) -> bool:
    """False for a call that only warms a model up, before a longer one."""
    later = [model for model in models if model.event.model == pair.own.event.model and model is not pair.own]
    return all(model.row_count <= pair.own.row_count for model in later)


def _likeness(pair: ModelPair) -> float:
    found = likeness(pair.own.weight_counts, pair.other.weight_counts)
    return ALIKE if found is None else found


def _choose(options: list[ModelPair], chosen: list[ModelPair]) -> list[ModelPair]:
    """The latest work of the candidate chooses first. Several exports may share one source."""
    chosen = list(chosen)
    for model in dict.fromkeys(pair.own for pair in options):
        taken = {
            pair.other for pair in chosen if not model.is_export or pair.own.event.name == pair.other.event.name
        } | {pair.own for pair in chosen}
        free = [pair for pair in options if pair.own is model and taken.isdisjoint(pair.models)]
        if free:
            chosen.append(max(free, key=_merit))
    return chosen


def _merit(pair: ModelPair) -> tuple[bool, float, bool, bool, bool]:
    agrees = pair.agreement in (ModelAgreement.SAME_OUTPUTS, ModelAgreement.SAME_LAYERS)
    is_signature = any(model.is_export for model in pair.models) and pair.own.event.name == pair.other.event.name
    return is_signature, round(_likeness(pair), 2), pair.has_same_rows, pair.own.way is pair.other.way, agrees


def _with_chains(models: list[ModelRun], others: list[ModelRun], drift: float) -> list[ModelRun]:
    """Joins models that ran one after the other, where the other run has them as one."""
    for whole in others:
        best, span = 0.0, slice(0, 1)
        for start in range(len(models)):
            counts: Counter[int] = Counter()
            for stop in range(start, len(models)):
                if not _may_follow(models[start:stop], models[stop]):
                    break
                counts += models[stop].weight_counts
                score = likeness(counts, whole.weight_counts) or 0.0
                if score > best or (score == best and stop - start + 1 < span.stop - span.start):
                    best, span = score, slice(start, stop + 1)
        if best < ALIKE:
            continue
        wider = _with_weightless_ends(models, span)
        if wider != span and not _gives_the_same(chained(models[span]), whole, drift):
            span = wider
        if span.stop - span.start > 1:
            models = [*models[: span.start], chained(models[span]), *models[span.stop :]]
    return models


def _gives_the_same(own: ModelRun, other: ModelRun, drift: float) -> bool:
    match = match_rows(own, other)
    return match is not None and ModelPair(own, other, match, drift).agreement is ModelAgreement.SAME_OUTPUTS


def _may_follow(parts: list[ModelRun], model: ModelRun) -> bool:
    return all(part.row_count == model.row_count and part.event.model != model.event.model for part in parts)


def _with_weightless_ends(models: list[ModelRun], span: slice) -> slice:
    start, stop = span.start, span.stop
    while start and not models[start - 1].weight_counts and _feeds(models[start - 1], models[start]):
        start -= 1
    while stop < len(models) and not models[stop].weight_counts and _feeds(models[stop - 1], models[stop]):
        stop += 1
    return slice(start, stop)


def _feeds(first: ModelRun, second: ModelRun) -> bool:
    """Only a layer counts. A function without weights that follows a model is as likely to be a metric."""
    if not (first.layers and second.layers):
        return False
    return any(np.array_equal(output.rows, given.rows) for output in first.outputs for given in second.inputs)
