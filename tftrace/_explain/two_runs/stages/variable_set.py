"""variable-set: one run trains a variable that the other lacks or leaves alone."""

import math
from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, wording
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._explain.two_runs.wording import Fix, few_names, short_name
from tftrace._explain.wording import count
from tftrace._log.comparison import VariableInfo
from tftrace._log.events import Location, PathCut
from tftrace._log.kinds import Kind


def unmatched_variables(symptom: Symptom) -> Optional[Finding]:
    """Variables that one run trains and the other does not have."""
    pair = symptom.pair
    own = _trained_without_partner(pair, pair.candidate, set(pair.matched))
    other = _trained_without_partner(pair, pair.reference, set(pair.matched.values()))
    if not own and not other:
        return None
    if not pair.move_alike and pair.matched and not (own and other):
        # A check by hand may take the gradient of only some variables.
        return None
    made = lines.alternate([info.created_at for info in own], [info.created_at for info in other])
    shown = [*made[:2], *lines.training_lines(pair, pair.indices[0])]
    differences = "; ".join(
        f"only the {run.name} trains {few_names(f'{short_name(info)} {info.shape}' for info in infos)}"
        for run, infos in zip(pair.runs, (own, other))
        if infos
    )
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
    return wording.finding(Kind.VARIABLE_SET, subject, message, fix, shown, 0, proof=proof)


def _trained_without_partner(pair: Pair, run: TrainingRun, matched: set[int]) -> list[VariableInfo]:
    trained = {key for index in pair.indices[:2] for key in run.steps[index].trained}
    return [info for key, info in run.variables.items() if key in trained and key not in matched]


def are_unrelated(pair: Pair) -> bool:
    sizes = [sum(math.prod(info.shape) for info in run.variables.values()) for run in pair.runs]
    shared = sum(math.prod(pair.candidate.variables[key].shape) for key in pair.matched)
    return shared < 0.2 * min(sizes) or not pair.matched


def left_out_from_the_start(symptom: Symptom) -> Optional[Finding]:
    return left_out(symptom.pair, symptom.pair.indices[0])


def left_out(pair: Pair, index: int) -> Optional[Finding]:
    """Variables that both runs have and only one updates."""
    for side in pair.sides(index):
        partners = _partners(pair, side.run)
        trained, trained_there = side.step.trained, side.other_step.trained
        keys = [key for key in side.run.variables if partners.get(key) in trained_there and key not in trained]
        keys = keys or _never_moved(pair, side)
        if keys and side.run.moves:
            return _left_out_finding(pair, side, keys)
    return None


def _partners(pair: Pair, run: TrainingRun) -> dict[int, int]:
    """The other run's key for each of this run's."""
    return pair.matched if run is pair.candidate else {theirs: mine for mine, theirs in pair.matched.items()}


def _never_moved(pair: Pair, side: Side) -> list[int]:
    """Updates made by hand show only in the weights."""
    if side.run.has_updates:
        return []
    here = pair.runs.index(side.run)
    still = []
    for key in pair.trainable_keys:
        changes = pair.changes(key, side.step.index)
        if changes and not changes[here].any() and changes[1 - here].any():
            still.append(key if side.run is pair.candidate else pair.matched[key])
    return still if len(still) < len(pair.trainable_keys) else []


def _freezes(side: Side) -> list[Location]:
    return [call.frozen_at for step in (side.step, side.other_step) for call in step.layers if call.frozen_at][:2]


def _left_out_finding(pair: Pair, side: Side, keys: list[int]) -> Finding:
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
    proof = wording.sentences(seen, wording.effect_on_weights(pair, step.index))
    return wording.finding(Kind.VARIABLE_SET, names, message, fix, shown, step.index, proof=proof)
