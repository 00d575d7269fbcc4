"""Checks whether two runs train the same variables from the same values: `variable-set` and `initial-weights`."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.finding import Finding, Fix, alternate, make_finding
from tftrace._explain.two_runs.logs import lines
from tftrace._explain.two_runs.logs.layers import Setting, differing_settings
from tftrace._explain.two_runs.logs.pair import RunPair, Side, effect_on_weights
from tftrace._explain.two_runs.logs.steps import LoggedStep, TrainingRun
from tftrace._explain.two_runs.logs.variables import distance, relative_distance, size
from tftrace._explain.two_runs.training.search import SearchPoint
from tftrace._explain.wording import count, few_names, percent, sentences, short_name
from tftrace._log.comparison import VariableInfo
from tftrace._log.events import Location, PathCut, Seeded
from tftrace._log.kinds import Kind

_SAME_START = 1e-5


def unmatched_variables(point: SearchPoint) -> Optional[Finding]:
    """Finds variables that one run trains and the other does not have."""
    pair = point.pair
    own = _trained_without_partner(pair, pair.candidate, set(pair.matched))
    other = _trained_without_partner(pair, pair.reference, set(pair.matched.values()))
    if not own and not other:
        return None
    if not pair.move_alike and pair.matched and not (own and other):
        # A check by hand may take the gradient of only some variables.
        return None
    made = alternate([info.created_at for info in own], [info.created_at for info in other])
    shown = [*made[:2], *lines.training_lines(pair, pair.indices[0])]
    clauses = []
    for run, infos in zip(pair.runs, (own, other)):
        if infos:
            names = few_names(f"{short_name(info)} {info.shape}" for info in infos)
            clauses.append(f"only the {run.name} trains {names}")
    differences = "; ".join(clauses)
    proof = (
        f"Matching by shape and starting values paired {count(len(pair.matched), 'variable')}. Of those that got "
        f"gradients, that left {len(own)} in the {pair.candidate.name} and {len(other)} in the {pair.reference.name}."
    )
    if are_unrelated(pair):
        subject = "the models"
        message = f"These look like different models, so their steps cannot be compared: {differences}."
        fix = Fix("Compare two runs of the same model. If one log holds several, name each with log.section.")
    else:
        subject = few_names(map(short_name, own + other))
        message = f"The runs do not have the same variables: {differences}."
        fix = Fix("Give both models the same layers and sizes, and pass each variable to the tape and the optimizer.")
    return make_finding(Kind.VARIABLE_SET, subject, message, fix, shown, 0, proof=proof)


def _trained_without_partner(pair: RunPair, run: TrainingRun, matched: set[int]) -> list[VariableInfo]:
    trained = {key for index in pair.indices[:2] for key in run.steps[index].trained}
    return [info for key, info in run.variables.items() if key in trained and key not in matched]


def are_unrelated(pair: RunPair) -> bool:
    """Tells whether the runs share so few weights that they train different models."""
    smaller = min(_value_count(run.variables.values()) for run in pair.runs)
    shared = _value_count(pair.candidate.variables[key] for key in pair.matched)
    return shared < 0.2 * smaller or not pair.matched


def _value_count(variables: Iterable[VariableInfo]) -> int:
    return sum(math.prod(info.shape) for info in variables)


def left_out_from_the_start(point: SearchPoint) -> Optional[Finding]:
    return left_out(point.pair, point.pair.indices[0])


def left_out(pair: RunPair, index: int) -> Optional[Finding]:
    """Finds variables that both runs have and only one updates."""
    for side in pair.sides(index):
        partners = _partners(pair, side.run)
        trained, trained_there = side.step.trained, side.other_step.trained
        keys = [key for key in side.run.variables if partners.get(key) in trained_there and key not in trained]
        keys = keys or _never_moved(pair, side)
        if keys and side.run.moves:
            return _left_out_finding(pair, side, keys)
    return None


def _partners(pair: RunPair, run: TrainingRun) -> dict[int, int]:
    """Returns the other run's key for each of this run's."""
    return pair.matched if run is pair.candidate else {theirs: mine for mine, theirs in pair.matched.items()}


def _never_moved(pair: RunPair, side: Side) -> list[int]:
    """Returns the variables that only the other run changed, for a run that makes its updates by hand."""
    if side.run.has_updates:
        return []
    here = pair.runs.index(side.run)
    still = []
    for key in pair.trainable_keys:
        changes = pair.changes(key, side.step.index)
        if changes and not changes[here].any() and changes[1 - here].any():
            still.append(key if side.run is pair.candidate else pair.matched[key])
    return still if len(still) < len(pair.trainable_keys) else []


def _left_out_finding(pair: RunPair, side: Side, keys: list[int]) -> Finding:
    run, step = side.run, side.step
    current = {info.key: info for forward in step.passes for info in forward.variables}
    infos = [current.get(key, run.variables[key]) for key in keys]
    first, names = infos[0], few_names(map(short_name, infos))
    sources = {source.name: source for part in step.parts for source in part.gradient.site.sources}
    shown: list[Optional[Location]] = [info.frozen_at for info in infos]
    fix = Fix("Pass the same variables to the tape and to the optimizer in both runs.")
    if any(shown):
        why = "its layer is frozen with trainable = False"
        fix = Fix("Freeze the same layers in both runs, before compile and before the first step.")
    elif first.name not in sources:
        why = "it is not among the variables passed to tape.gradient"
    elif sources[first.name].missing:
        why = "its gradient is None, so the loss does not depend on it through the tape"
        fix = Fix("Keep the path from these variables to the loss inside the tape and inside TensorFlow.")
        shown = [cut.location for cut in run.of(PathCut) if first.name in cut.sources]
    else:
        why = "it has a gradient, which is never applied"
        shown = [update.optimizer.location for update in step.updates]
    shown += [*_freezes(side), step.gradient_line]
    shown += [lines.training_line(side.opposite), first.created_at]
    message = f"The {side.other.name} trains {names} and the {run.name} does not. For {short_name(first)} there, {why}."
    seen = (
        f"At step {step.index} the {side.other.name} updated {count(len(side.other_step.trained), 'variable')}, and "
        f"the {run.name} left {len(keys)} of them alone."
    )
    proof = sentences(seen, effect_on_weights(pair, step.index))
    return make_finding(Kind.VARIABLE_SET, names, message, fix, shown, step.index, proof=proof)


def _freezes(side: Side) -> list[Location]:
    return [call.frozen_at for step in (side.step, side.other_step) for call in step.layers if call.frozen_at][:2]


def other_start(point: SearchPoint) -> Optional[Finding]:
    """Finds variables whose values differ before the first step."""
    pair, starts = point.pair, _starts(point)
    differing = [start for start in starts if distance(start.own, start.other) > _SAME_START * size(start.other)]
    if not differing:
        return None
    if all(start.info.is_state for start in differing):
        return _other_state(point, differing)
    first = differing[0]
    name, names = short_name(first.info), few_names(short_name(start.info) for start in differing)
    message = f"The runs start from different values of {names} ({len(differing)} of {len(starts)} variables)."
    fix = Fix("Use the same initializer in both, or copy the weights with set_weights before training.")
    assigned = _assigning(point, first)
    shown = [first.info.created_at, first.partner.created_at, *assigned]
    initializer = _other_initializer(point.steps, first)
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
        seeds = [run.of(Seeded)[-1].location for run in pair.runs if run.of(Seeded)]
        shown = [*assigned, *shown, *seeds]
    shown += lines.training_lines(pair, point.index)
    own_summary, other_summary = _summary(first.own, first.info), _summary(first.other, first.partner)
    numbers = [(name, f"{pair.candidate.name} {own_summary}", f"{pair.reference.name} {other_summary}")]
    proof = (
        f"Both runs' weights were sampled before their first update. The samples of {name} differ by "
        f"{percent(relative_distance(first.own, first.other))} of their size."
    )
    return make_finding(Kind.INITIAL_WEIGHTS, names, message, fix, shown, 0, proof=proof, numbers=numbers)


class _Start(NamedTuple):
    """Holds one variable before the first step, in the candidate and in the reference."""

    info: VariableInfo
    partner: VariableInfo
    own: np.ndarray
    other: np.ndarray


def _starts(point: SearchPoint) -> list[_Start]:
    pair = point.pair
    # An eager forward pass has already moved the state of these layers when it is first read.
    moving = {call.name for step in point.steps for call in step.layers if call.training and call.mode}
    starts = []
    for key, info in pair.candidate.variables.items():
        samples = pair.samples(key, 0) if key in pair.matched else None
        if samples is None:
            continue
        partner = pair.reference.variables[pair.matched[key]]
        if not info.is_state or moving.isdisjoint({info.layer, partner.layer}):
            starts.append(_Start(info, partner, *samples))
    return starts


def _other_state(point: SearchPoint, differing: list[_Start]) -> Finding:
    first, names = differing[0], few_names(short_name(start.info) for start in differing)
    message = f"The trained weights start alike, but state that is not trained does not: {names}."
    fix = Fix("Adapt a preprocessing layer on the same data, or copy all weights and call its finalize_state().")
    shown = [first.info.created_at, first.partner.created_at, *lines.training_lines(point.pair, point.index)]
    proof = (
        f"Both runs' variables were sampled before their first update. The samples of {short_name(first.info)} differ "
        f"by {percent(relative_distance(first.own, first.other))} of their size."
    )
    return make_finding(Kind.LAYER_STATE, names, message, fix, shown, 0, proof=proof)


def _assigning(point: SearchPoint, start: _Start) -> list[Location]:
    """Returns the line of each run that gave the variable its first values, by setting or loading it."""
    own = lines.assigning(point.pair.candidate.assigned_between(0, 0), [start.info.key])
    other = lines.assigning(point.pair.reference.assigned_between(0, 0), [start.partner.key])
    return alternate(own, other)


def _other_initializer(steps: tuple[LoggedStep, LoggedStep], start: _Start) -> Optional[Setting]:
    own = next((call.settings for call in steps[0].layers if call.name == start.info.layer), {})
    other = next((call.settings for call in steps[1].layers if call.name == start.partner.layer), {})
    # Keras makes "recurrent_kernel" with "recurrent_initializer". This only words the message.
    role = start.info.name.split("/")[-1].split("_")[0]
    return next((row for row in differing_settings(own, other) if row.name == f"{role}_initializer"), None)


def _is_constant(sketch: np.ndarray) -> bool:
    return not sketch.any() or (sketch.size > 1 and np.ptp(sketch) == 0)


def _summary(sketch: np.ndarray, info: VariableInfo) -> str:
    if not sketch.any():
        return "all 0"
    if sketch.size != math.prod(info.shape):
        return f"spread about {sketch.std():.3g}"
    first = " ".join(f"{value:.4g}" for value in sketch[:3])
    return f"[{first} ...]" if sketch.size > 3 else f"[{first}]"


def lost_in_rebuilding(point: SearchPoint) -> Optional[Finding]:
    """Finds a run that builds its model again part-way, and loses the trained values."""
    pair, index = point.pair, point.index
    run = next((run for run in pair.runs if run.is_rebuilt_at(index)), None)
    if run is None or index != point.parting.first_difference:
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
    return make_finding(Kind.INITIAL_WEIGHTS, name, message, fix, shown, index, proof=proof)
