"""initial-weights: the runs start from other values, or one loses them when it builds its model again."""

import math
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, matching, wording
from tftrace._explain.two_runs.distances import distance, relative_distance, size
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.training import Step
from tftrace._explain.two_runs.wording import Fix, percent, short_name
from tftrace._log.comparison import VariableInfo
from tftrace._log.events import Location, Seeded
from tftrace._log.kinds import Kind

_SAME_START = 1e-5


class _Start(NamedTuple):
    """One variable before the first step, in the candidate and in the reference."""

    info: VariableInfo
    partner: VariableInfo
    own: np.ndarray
    other: np.ndarray


def other_start(symptom: Symptom) -> Optional[Finding]:
    pair, starts = symptom.pair, _starts(symptom)
    differing = [start for start in starts if distance(start.own, start.other) > _SAME_START * size(start.other)]
    if not differing:
        return None
    if all(start.info.is_state for start in differing):
        return _other_state(symptom, differing)
    first = differing[0]
    name, names = short_name(first.info), wording.few_names(short_name(start.info) for start in differing)
    message = f"The runs start from different values of {names} ({len(differing)} of {len(starts)} variables)."
    fix = Fix("Use the same initializer in both, or copy the weights with set_weights before training.")
    assigned = _assigning(symptom, first)
    shown = [first.info.created_at, first.partner.created_at, *assigned]
    initializer = _other_initializer(symptom.steps, first)
    if initializer:
        message += (
            f" Its {initializer.name} is {initializer.candidate} in the {pair.candidate.name} and "
            f"{initializer.reference} in the {pair.reference.name}."
        )
    elif _is_constant(first.own) != _is_constant(first.other):
        message += f" In one run {name} starts as a constant: another initializer, or earlier training."
    elif distance(first.own, first.other) < 0.5 * size(first.other):
        message += " They are close, as when a model has already been trained for some steps."
        fix = Fix("Start both runs from a fresh model, or restore the same weights before each.")
        shown = [*assigned, *shown]
    else:
        message += (
            " They are as far apart as other random draws: the seed or the initializer differs, something drew in"
            " between, or other weights were loaded."
        )
        fix = Fix("Call keras.utils.set_random_seed with one seed just before building each model, or use set_weights.")
        shown = [
            *assigned,
            *shown,
            *lines.alternate(*([each.location for each in run.of(Seeded)[-1:]] for run in pair.runs)),
        ]
    shown += lines.training_lines(pair, symptom.index)
    numbers = [wording.compared(pair, name, _summary(first.own, first.info), _summary(first.other, first.partner))]
    proof = (
        f"Both runs' weights were sampled before their first update. The samples of {name} differ by "
        f"{percent(relative_distance(first.own, first.other))} of their size."
    )
    return wording.finding(Kind.INITIAL_WEIGHTS, names, message, fix, shown, 0, proof=proof, numbers=numbers)


def _assigning(symptom: Symptom, start: _Start) -> list[Location]:
    """The line of each run that gave the variable its first values: by making it, setting it or loading it."""
    keys = start.info.key, start.partner.key
    return lines.alternate(
        *(lines.assigning(run.assignments.get(0, ()), [key]) for run, key in zip(symptom.pair.runs, keys))
    )


def _other_state(symptom: Symptom, differing: list[_Start]) -> Finding:
    first, names = differing[0], wording.few_names(short_name(start.info) for start in differing)
    message = f"The trained weights start alike, but state that is not trained does not: {names}."
    fix = Fix("Adapt a preprocessing layer on the same data, or copy all weights and call its finalize_state().")
    shown = [first.info.created_at, first.partner.created_at, *lines.training_lines(symptom.pair, symptom.index)]
    proof = (
        f"Both runs' variables were sampled before their first update. The samples of {short_name(first.info)} differ "
        f"by {percent(relative_distance(first.own, first.other))} of their size."
    )
    return wording.finding(Kind.LAYER_STATE, names, message, fix, shown, 0, proof=proof)


def _starts(symptom: Symptom) -> list[_Start]:
    pair = symptom.pair
    # An eager forward pass has already moved the state of these layers when it is first read.
    moving = {call.name for step in symptom.steps for call in step.layers if call.training and call.mode}
    starts = []
    for key, info in pair.candidate.variables.items():
        samples = pair.samples(key, 0) if key in pair.matched else None
        if samples is None:
            continue
        partner = pair.reference.variables[pair.matched[key]]
        if not info.is_state or moving.isdisjoint({info.layer, partner.layer}):
            starts.append(_Start(info, partner, *samples))
    return starts


def _other_initializer(steps: tuple[Step, Step], start: _Start) -> Optional[matching.Setting]:
    own = next((call.settings for call in steps[0].layers if call.name == start.info.layer), {})
    other = next((call.settings for call in steps[1].layers if call.name == start.partner.layer), {})
    # Keras makes "recurrent_kernel" with "recurrent_initializer". This only words the message.
    role = start.info.name.split("/")[-1].split("_")[0]
    return next((row for row in matching.differing_settings(own, other) if row.name == f"{role}_initializer"), None)


def _is_constant(sketch: np.ndarray) -> bool:
    return not sketch.any() or (sketch.size > 1 and np.ptp(sketch) == 0)


def _summary(sketch: np.ndarray, info: VariableInfo) -> str:
    if not sketch.any():
        return "all 0"
    if sketch.size != math.prod(info.shape):
        return f"spread about {sketch.std():.3g}"
    first = " ".join(f"{value:.4g}" for value in sketch[:3])
    return f"[{first} ...]" if sketch.size > 3 else f"[{first}]"


def lost_in_rebuilding(symptom: Symptom) -> Optional[Finding]:
    pair, index = symptom.pair, symptom.index
    run = next((run for run in pair.runs if run.is_rebuilt_at(index)), None)
    if run is None or index != symptom.parting.first_difference:
        return None
    weights, step = pair.weight_distances[index], run.steps[index]
    name, fit = short_name(pair.candidate.variables[weights.worst_key]), run.fit_at(step)
    message = f"The {run.name} builds its model again before step {index}, and {name} does not get its trained values."
    fix = Fix("Restore all the weights after the new model has been built, from the latest checkpoint.")
    shown = [
        *(each.location for each in run.assignments.get(index, ()) if not each.are_scalars),
        step.passes[0].variables[0].created_at,
    ]
    shown.append(fit.location if fit else step.gradient_line)
    proof = (
        f"Step {index} trains new variables. Sampled before it, the runs' weights differ for the first time, by "
        f"{percent(weights.overall)} of how far they have moved."
    )
    return wording.finding(Kind.INITIAL_WEIGHTS, name, message, fix, shown, index, proof=proof)
