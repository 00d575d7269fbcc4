"""Decides which model run of one log is meant to match which of the other."""

import itertools
from collections import Counter
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.two_runs.inference.model_pair import ModelAgreement, ModelPair, match_rows
from tftrace._explain.two_runs.inference.model_run import ModelRun, chained

# Models that share less of their weights' sizes than this are different models.
ALIKE = 0.5
_MOST_MODEL_RUNS = 24


class Pairing(NamedTuple):
    """Holds the pairs in the order of time, and whether both logs end with model runs that found no partner."""

    pairs: list[ModelPair]
    has_leftovers: bool


def likeness(own: Counter[int], other: Counter[int]) -> Optional[float]:
    """Returns the share of all weights that lie in variables of a size that both have, or None if one has none."""
    if not own or not other:
        return None
    shared = total_weights(own & other) / (total_weights(own | other) or 1)
    # A converter splits the weights of a recurrent layer by gate.
    return max(shared, ALIKE) if total_weights(own) == total_weights(other) else shared


def total_weights(counts: Counter[int]) -> int:
    """Adds up the values in all variables, given how many variables have each size."""
    return sum(size * number for size, number in counts.items())


def pair_up(own: list[ModelRun], other: list[ModelRun], both_trained: bool, drift: float) -> Pairing:
    """Pairs the model runs of two logs.

    Where both trained, only runs after equally many steps can match. Otherwise those after the last step count.
    """
    if not own or not other:
        return Pairing([], False)
    if not both_trained:
        mine, theirs = _after(own[-1].steps_before, own), _after(other[-1].steps_before, other)
        pairs = _pairs(mine, theirs, drift, is_final=True, may_lack_weights=True)
        return Pairing(_with_earlier(pairs, drift), not pairs)
    pairs, has_leftovers = [], False
    for steps in sorted({model.steps_before for model in own} & {model.steps_before for model in other}):
        mine, theirs = _after(steps, own), _after(steps, other)
        is_final = any(steps > max(models[0].run.steps) for models in (own, other))
        found = _pairs(mine, theirs, drift, is_final, may_lack_weights=False)
        pairs += found
        has_leftovers = is_final and not found and all(any(map(_is_real_model, models)) for models in (mine, theirs))
    return Pairing(_with_earlier(pairs, drift), has_leftovers)


def _pairs(
    own: list[ModelRun], other: list[ModelRun], drift: float, is_final: bool, may_lack_weights: bool
) -> list[ModelPair]:
    own, other = own[-_MOST_MODEL_RUNS:], other[-_MOST_MODEL_RUNS:]
    own, other = _with_chains(own, other, drift), _with_chains(other, own, drift)
    if any(map(_is_real_model, own + other)) or not may_lack_weights:
        own, other = list(filter(_is_real_model, own)), list(filter(_is_real_model, other))
    options = []
    for mine, theirs in itertools.product(reversed(own), reversed(other)):
        options += _on_same_rows(mine, theirs, drift)
    alike = [pair for pair in options if _likeness(pair) >= ALIKE]
    chosen = _choose([pair for pair in alike if not pair.match.differing], [])
    if is_final:
        # Other inputs are a cause only for a model that has no better pair, and so is another model.
        paired: set[tuple[str, int]] = set()
        for pair in chosen:
            if _is_main(pair, own):
                paired |= _identities(pair)
        unpaired = [pair for pair in alike if paired.isdisjoint(_identities(pair))]
        chosen = _choose(unpaired, chosen)
        chosen = chosen or [pair for pair in options if not pair.match.differing and pair.output_errors is not None][:1]
    return sorted(chosen, key=lambda pair: pair.own.event.order)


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
    """Tells whether one layer's output is the next one's input.

    A plain function without weights does not count, since it is as likely to be a metric.
    """
    if not (first.layers and second.layers):
        return False
    return any(np.array_equal(output.rows, given.rows) for output in first.outputs for given in second.inputs)


def _gives_the_same(own: ModelRun, other: ModelRun, drift: float) -> bool:
    return any(pair.agreement is ModelAgreement.SAME_OUTPUTS for pair in _on_same_rows(own, other, drift))


def _on_same_rows(own: ModelRun, other: ModelRun, drift: float) -> list[ModelPair]:
    """Returns the two as one pair, or nothing if their rows cannot be matched."""
    match = match_rows(own, other)
    return [] if match is None else [ModelPair(own, other, match, drift)]


def _is_real_model(model: ModelRun) -> bool:
    return bool(model.weight_counts) or model.is_export or bool(model.event.feed)


def _likeness(pair: ModelPair) -> float:
    found = likeness(pair.own.weight_counts, pair.other.weight_counts)
    return ALIKE if found is None else found


def _choose(options: list[ModelPair], chosen: list[ModelPair]) -> list[ModelPair]:
    """Adds the best free pair for each model run of the candidate, the latest first.

    Several exports may share a source.
    """
    chosen = list(chosen)
    for model in dict.fromkeys(pair.own for pair in options):
        taken = {pair.own for pair in chosen}
        for pair in chosen:
            if not model.is_export or pair.own.event.name == pair.other.event.name:
                taken.add(pair.other)
        free = [pair for pair in options if pair.own is model and taken.isdisjoint(pair.models)]
        if free:
            chosen.append(max(free, key=_merit))
    return chosen


def _merit(pair: ModelPair) -> tuple[bool, float, bool, bool, bool]:
    is_signature = any(model.is_export for model in pair.models) and pair.own.event.name == pair.other.event.name
    return is_signature, round(_likeness(pair), 2), pair.has_same_rows, pair.own.way is pair.other.way, pair.agrees


def _is_main(pair: ModelPair, models: list[ModelRun]) -> bool:
    """Tells a real call from one that only warms its model up before a longer one."""
    later = [model for model in models if model.event.model == pair.own.event.model and model is not pair.own]
    return all(model.row_count <= pair.own.row_count for model in later)


def _identities(pair: ModelPair) -> set[tuple[str, int]]:
    return {(model.name, model.event.model) for model in pair.models}


def _after(steps: int, models: list[ModelRun]) -> list[ModelRun]:
    return [model for model in models if model.steps_before == steps]


def _with_earlier(pairs: list[ModelPair], drift: float) -> list[ModelPair]:
    """Adds a pair for each earlier set of weights, such as a checkpoint, where both went through equally many."""
    found = []
    for pair in pairs:
        if len(pair.own.earlier) == len(pair.other.earlier):
            for own, other in zip(pair.own.earlier, pair.other.earlier):
                found += _on_same_rows(own, other, drift)
    return [*pairs, *found]


def final_pair(own: list[ModelRun], other: list[ModelRun]) -> Optional[ModelPair]:
    """Pairs the last model run of each log, if both came after all training and have the same rows."""
    if not own or not other or any(models[-1].steps_before <= max(models[-1].run.steps) for models in (own, other)):
        return None
    match = match_rows(own[-1], other[-1])
    return None if match is None or match.differing else ModelPair(own[-1], other[-1], match, 0.0)
