"""initial-weights and variable-set."""

from typing import Optional

import numpy as np

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import matching, wording
from tftrace._explain.two_runs.pair import Pair, distance, size
from tftrace._explain.two_runs.run import Run, Step
from tftrace._explain.two_runs.wording import listed, short
from tftrace._log.comparison import VariableInfo
from tftrace._log.events import Location, PathCut


def unmatched_variables(pair: Pair) -> Optional[Finding]:
    """Variables that one run trains and the other does not have."""
    partners = set(pair.matched), set(pair.matched.values())
    own, other = (
        [run.variables[key] for key in run.variables if key in trained and key not in matched]
        for run, matched in zip(pair.runs, partners)
        for trained in [set().union(*(run.steps[index].trained for index in pair.indices[:2]))]
    )
    if not (own or other) or (not pair.both_move and pair.matched and not (own and other)):
        return None
    lines = [
        *wording.alternate(*([info.created_at for info in infos] for infos in (own, other)))[:2],
        *wording.hints(pair, "variables"),
        *(wording.training_line(run, step) for run, step, _, _ in pair.sides(pair.indices[0])),
    ]
    parts = [
        f"only the {run.name} trains {listed(f'{short(info.name)} {info.shape}' for info in infos)}"
        for run, infos in zip(pair.runs, (own, other))
        if infos
    ]
    if are_unrelated(pair):
        message = f"These look like different models, so their steps cannot be compared: {'; '.join(parts)}."
        fix = "Compare two runs of the same model. If one log holds several, name each with log.section."
        return wording.finding("variable-set", "the models", message, fix, lines, 0)
    message = f"The runs do not have the same variables: {'; '.join(parts)}."
    fix = "Build both models with the same layers and sizes, and pass every variable to the tape and the optimizer."
    return wording.finding("variable-set", listed(short(info.name) for info in own + other), message, fix, lines, 0)


def are_unrelated(pair: Pair) -> bool:
    counts = [sum(int(np.prod(info.shape)) for info in run.variables.values()) for run in pair.runs]
    shared = sum(int(np.prod(pair.candidate.variables[key].shape)) for key in pair.matched)
    return shared < 0.2 * min(counts) or not pair.matched


def initial_weights(pair: Pair) -> Optional[Finding]:
    own, other = (run.weights.get(0, {}) for run in pair.runs)
    steps = pair.steps(pair.indices[0])
    # An eager forward pass has already moved these when they are first read.
    moving = {call.name for step in steps for call in step.layers if call.training and call.mode}
    differing, compared = [], 0
    for key, info in pair.candidate.variables.items():
        mine, theirs = pair.sketches(key, own, other) if key in pair.matched else (None, None)
        if mine is None or theirs is None:
            continue
        partner = pair.reference.variables[pair.matched[key]]
        if not (info.is_state and moving & {info.layer, partner.layer}):
            compared += 1
            if distance(mine, theirs) > 1e-5 * size(theirs):
                differing.append((info, partner, mine, theirs))
    if not differing:
        return None
    info, partner, mine, theirs = differing[0]
    names = listed(short(entry[0].name) for entry in differing)
    message = f"The runs start from different values of {names} ({len(differing)} of {compared} variables)."
    settings = _initializers(steps, info, partner)
    fix = "Use the same initializer in both, or copy the weights with set_weights before training."
    lines = [info.created_at, partner.created_at, *wording.hints(pair, "start", "seed", most=3)]
    if settings:
        name, ours, others = settings[0]
        message += f" Its {name} is {ours} in the {pair.candidate.name} and {others} in the {pair.reference.name}."
    elif _is_constant(mine, info) != _is_constant(theirs, partner):
        message += f" In one run {short(info.name)} starts as a constant: another initializer, or earlier training."
    elif distance(mine, theirs) < 0.5 * size(theirs):
        message += " They are close, as when a model has already been trained for some steps."
        fix = "Start both runs from a fresh model, or restore the same weights before each."
        lines = [*wording.hints(pair, "start"), *lines]
    else:
        message += " They are other random draws: the seed or the initializer differs, or something drew in between."
        fix = "Call keras.utils.set_random_seed just before building each model, or copy the weights with set_weights."
        lines = [*wording.hints(pair, "start", "seed", most=3), *lines]
    lines += [wording.training_line(run, step) for run, step in zip(pair.runs, steps)]
    numbers = [wording.compared(pair, short(info.name), _summary(mine, info), _summary(theirs, partner))]
    return wording.finding("initial-weights", names, message, fix, lines, 0, numbers)


def rebuilt_weights(pair: Pair, index: int) -> Optional[Finding]:
    """For weights that are known to differ before this step."""
    run = next((run for run in pair.runs if run.is_rebuilt_at(index)), None)
    if run is None:
        return None
    step, name = run.steps[index], short(pair.candidate.variables[pair.weight_gaps[index].worst_key].name)
    message = f"The {run.name} builds its model again before step {index}, and {name} does not get its trained values."
    fix = "Restore all the weights after the new model has been built, from the latest checkpoint."
    lines = [*wording.hints(pair, "start", most=3), step.passes[0].variables[0].created_at]
    return wording.finding("initial-weights", name, message, fix, [*lines, wording.training_line(run, step)], index)


def _initializers(steps: tuple[Step, Step], *infos: VariableInfo) -> list[tuple[str, str, str]]:
    own, other = (
        next((call.settings for call in step.layers if call.name == info.layer), {}) for step, info in zip(steps, infos)
    )
    role = infos[0].name.split("/")[-1].split("_")[0]
    return [row for row in matching.differing_settings(own, other) if row[0] == f"{role}_initializer"]


def _is_constant(sketch: np.ndarray, info: VariableInfo) -> bool:
    return not sketch.any() or (sketch.size > 1 and np.ptp(sketch) == 0)


def _summary(sketch: np.ndarray, info: VariableInfo) -> str:
    if not sketch.any():
        return "all 0"
    if sketch.size == np.prod(info.shape):
        return f"[{' '.join(f'{value:.4g}' for value in sketch[:3])}{' ...' * (sketch.size > 3)}]"
    return f"spread about {sketch.std():.3g}"


def trained_variables(pair: Pair, index: int) -> Optional[Finding]:
    """Variables that both runs have and only one updates."""
    own, other = pair.steps(index)
    trained, trained_there = own.trained, other.trained
    for run, step, _, _ in pair.sides(index):
        here = run is pair.candidate
        left_out = [
            mine if here else theirs
            for mine, theirs in pair.matched.items()
            if (theirs in trained_there and mine not in trained) == here
            if (theirs in trained_there) != (mine in trained)
        ]
        left_out = [key for key in run.variables if key in left_out] or _never_moved(pair, run, index)
        if left_out and run.moves:
            return _left_out(pair, index, run, step, left_out)
    return None


def _never_moved(pair: Pair, run: Run, index: int) -> list[int]:
    """Updates made by hand show only in the weights."""
    if run.has_updates:
        return []
    side = pair.runs.index(run)
    changes = {
        key: pair.changes(key, index, index + 1) for key in pair.matched if not pair.candidate.variables[key].is_state
    }
    still = [key for key, both in changes.items() if both and not both[side].any() and both[1 - side].any()]
    return [pair.matched[key] if side else key for key in still] if len(still) < len(changes) else []


def _left_out(pair: Pair, index: int, run: Run, step: Step, keys: list[int]) -> Finding:
    current = {info.key: info for forward in step.passes for info in forward.variables}
    infos = [current.get(key, run.variables[key]) for key in keys]
    names, other = listed(short(info.name) for info in infos), pair.runs[run is pair.candidate]
    sites = [part.gradient.site for part in step.parts]
    sources = {source.name: source for site in sites for source in site.sources}
    lines: list[Optional[Location]] = [info.frozen_at for info in infos]
    fix = "Pass the same variables to the tape and to the optimizer in both runs."
    if any(lines):
        why = "its layer is frozen with trainable = False"
        fix = "Freeze the same layers in both runs, before compile and before the first step."
    elif infos[0].name not in sources:
        why = "it is not among the variables passed to tape.gradient"
    elif sources[infos[0].name].missing:
        why = "its gradient is None, so the loss does not depend on it through the tape"
        fix = "Keep the path from these variables to the loss inside the tape and inside TensorFlow."
        lines = [cut.location for cut in run.of(PathCut) if infos[0].name in cut.sources]
    else:
        why = "it has a gradient, which is never applied"
        lines = [update.optimizer.location for update in step.updates]
    lines += [*wording.hints(pair, "variables", most=3), sites[0].location]
    lines += [wording.training_line(other, other.steps[index]), infos[0].created_at]
    message = f"The {other.name} trains {names} and the {run.name} does not. For {short(infos[0].name)} there, {why}."
    return wording.finding("variable-set", names, message, fix, lines, index)
