"""Checks whether two runs update their weights alike: `optimizer-config` and `optimizer-state`.

The last two checks give `unexplained`, for a difference that nothing in the logs accounts for.
"""

import math
from typing import Optional

from tftrace._explain.finding import SUSPECT, Finding, FindingText, Fix, alternate, make_finding
from tftrace._explain.two_runs.logs import lines
from tftrace._explain.two_runs.logs.layers import Setting, differing_settings
from tftrace._explain.two_runs.logs.pair import RunPair, Side, effect_on_weights, step_numbers
from tftrace._explain.two_runs.logs.steps import updates_before
from tftrace._explain.two_runs.training import variables
from tftrace._explain.two_runs.training.search import MOST_STEPS_SEARCHED, SearchPoint, When
from tftrace._explain.wording import count, few_names, sentences, short_name, times
from tftrace._log.comparison import Assignment
from tftrace._log.events import Location, Update
from tftrace._log.kinds import Kind

# A loop can do the same by hand, so these are blamed only where the update itself is seen to differ.
_BY_HAND = ("clipnorm", "clipvalue", "global_clipnorm", "weight_decay", "use_ema", "loss_scale_factor")
_JUDGED_BY_EFFECT = {"learning_rate", "lr", "schedule", "gradient_accumulation_steps", "is_wrapped_by_loss_scale"}
_FAMILIES = {"GradientDescentOptimizer": "SGD", "AdamW": "Adam", "AdamOptimizer": "Adam"}
UPDATE_FIX = Fix("Make the same update in both runs: the same rate, clipping, weight decay and constraints.")


def family_of(update: Update) -> str:
    """Returns one name for all classes of optimizer that make the same update from the same settings."""
    return _FAMILIES.get(update.optimizer.class_name, update.optimizer.class_name)


def has_memory(update: Update) -> bool:
    """Tells whether the optimizer keeps state from step to step, such as momentum."""
    return family_of(update) != "SGD" or update.optimizer.hyperparameters.get("momentum", "0") not in ("0", "0.0")


def earlier_updates(point: SearchPoint) -> Optional[Finding]:
    """Finds a cause in the updates that led to this step's weights."""
    for index in filter(point.pair.both_have, point.unexamined_updates):
        cause = cause_in_update(point.pair, index, by_hand_too=False)
        if cause is not None:
            return cause
    return None


def cause_in_update(pair: RunPair, index: int, by_hand_too: bool) -> Optional[Finding]:
    """Finds other variables, settings, counts or rates in one step's update.

    `by_hand_too` also blames settings such as clipping, which a loop could make up for itself.
    """
    cause = variables.left_out(pair, index) or _other_settings(pair, index, by_hand_too)
    return cause or _other_count(pair, index) or _other_rate(pair, index)


def _other_settings(pair: RunPair, index: int, by_hand_too: bool) -> Optional[Finding]:
    for own, other in pair.update_pairs(index):
        differing = _differing_settings(own, other, by_hand_too)
        if not differing:
            continue
        differences = "; ".join(
            f"{name} is {mine} in the {pair.candidate.name} and {theirs} in the {pair.reference.name}"
            for name, mine, theirs in differing
        )
        classes = few_names([own.optimizer.class_name, other.optimizer.class_name])
        message = f"The optimizers ({classes}) are set up differently: {differences}."
        subject = few_names(row.name for row in differing)
        fix = Fix(f"Set the same {subject} in both runs.")
        if differing[0].name in _BY_HAND:
            fix = Fix(f"Clip and decay alike in both runs, whether by {subject} or by hand.")
        if "clipnorm" in subject:
            message += " clipnorm limits each gradient by its own norm, and global_clipnorm all by their joint one."
        shown = _optimizer_lines(own, other)
        seen = f"The class and the settings were read from both optimizers as they made the update of step {index}."
        proof = sentences(seen, effect_on_weights(pair, index))
        return make_finding(Kind.OPTIMIZER_CONFIG, subject, message, fix, shown, index, proof=proof)
    return None


def _differing_settings(own: Update, other: Update, by_hand_too: bool) -> list[Setting]:
    if family_of(own) != family_of(other):
        return [Setting("optimizer", own.optimizer.class_name, other.optimizer.class_name)]
    ignored = _JUDGED_BY_EFFECT if by_hand_too else _JUDGED_BY_EFFECT.union(_BY_HAND)
    settings = own.optimizer.hyperparameters, other.optimizer.hyperparameters
    differing = [row for row in differing_settings(*settings) if row.name not in ignored]
    if any(each.get("use_ema") == "True" for each in settings):
        return differing
    return [row for row in differing if not row.name.startswith("ema_")]


def _optimizer_lines(own: Update, other: Update) -> list[Optional[Location]]:
    made = [own.optimizer.created_at, other.optimizer.created_at]
    return [*made, own.optimizer.location, other.optimizer.location]


def _other_count(pair: RunPair, index: int) -> Optional[Finding]:
    for updates in pair.update_pairs(index):
        own, other = map(updates_before, updates)
        remembers = any(has_memory(update) or "schedule" in update.optimizer.hyperparameters for update in updates)
        if own is None or other is None or own == other or not remembers:
            continue
        # The run at fault is the one whose count is further from the number of steps.
        side, update, made, made_there = pair.sides(index)[0], updates[0], own, other
        if abs(other - index) > abs(own - index):
            side, update, made, made_there = side.opposite, updates[1], other, own
        what, fix = _how_state_differs(side, update, made)
        class_name = update.optimizer.class_name
        message = (
            f"The {side.run.name} {what}. Its {class_name} has its count of iterations at {made}, "
            f"and the {side.other.name}'s at {made_there}."
        )
        shown = [update.optimizer.created_at, update.optimizer.location]
        shown += _optimizer_lines(*updates)
        seen = f"Each count was read from its optimizer's own variable at the update of step {index}."
        proof = sentences(seen, effect_on_weights(pair, index))
        return make_finding(Kind.OPTIMIZER_STATE, f"{class_name} state", message, fix, shown, index, proof=proof)
    return None


def _how_state_differs(side: Side, update: Update, updates_made: int) -> tuple[str, Fix]:
    """Returns what the run does to its optimizer's state, and the fix."""
    index = side.step.index
    earlier = side.run.steps.get(index - 1)
    if earlier and update.optimizer.id not in [before.optimizer.id for before in earlier.updates]:
        what = f"makes a new optimizer at step {index}, which forgets its state: momentum, moments and iterations"
        if side.run.is_rebuilt_at(index):
            return what, Fix("Save the optimizer's variables with the weights, and restore both.")
        return what, Fix("Create the optimizer once, outside the loop, and compile only once.")
    calls = sum(each.optimizer.id == update.optimizer.id for each in side.step.updates)
    if calls > 1 and len(side.step.updates) > len(side.other_step.updates):
        what = "calls one optimizer several times in a step, and each call advances its state"
        return what, Fix("Apply all gradients in one call, or give each group of variables its own optimizer.")
    if index == 0:
        what = f"starts with an optimizer that has already made {count(updates_made, 'update')}, and keeps their state"
        return what, Fix("Give each run a fresh optimizer, or restore the optimizer's state in both.")
    what = f"has its optimizer's state reset or moved on at step {index}"
    return what, Fix("Leave the optimizer's variables alone between steps, and use it for this training only.")


def _other_rate(pair: RunPair, index: int) -> Optional[Finding]:
    for own, other in pair.update_pairs(index):
        rate, other_rate = own.learning_rate, other.learning_rate
        if rate is None or other_rate is None or math.isclose(rate, other_rate, rel_tol=2e-5):
            continue
        factor = pair.common_factor(index)
        if factor and not pair.close(factor, 1.0) and pair.close(rate * factor, other_rate, 10):
            # The rates make up for a difference in the scale of the gradients.
            continue
        sides = pair.sides(index)
        message = (
            f"At step {index} the learning rate is {rate:.6g} in the {pair.candidate.name} and "
            f"{other_rate:.6g} in the {pair.reference.name}"
        )
        message += ", having been the same until then." if index else "."
        message = sentences(message, _rate_history(sides[0], own), _rate_history(sides[1], other))
        shown = [*_rate_lines(sides[0], own), *_rate_lines(sides[1], other), *_optimizer_lines(own, other)]
        seen = f"Each rate was read from its optimizer during the update of step {index}."
        proof = sentences(seen, effect_on_weights(pair, index))
        fix = _rate_fix(sides, (own, other))
        return make_finding(Kind.OPTIMIZER_CONFIG, "learning_rate", message, fix, shown, index, proof=proof)
    return None


def _rate_history(side: Side, update: Update) -> str:
    schedule = update.optimizer.hyperparameters.get("schedule")
    if schedule:
        return f"The {side.run.name} follows the schedule {schedule}."
    earlier = side.run.steps.get(side.step.index - 1)
    if earlier is None or update.learning_rate in [before.learning_rate for before in earlier.updates]:
        return ""
    callbacks = side.fit_argument("callbacks")
    if callbacks:
        return f"The {side.run.name} has just changed it (callbacks: {callbacks})."
    return f"The {side.run.name} has just changed it."


def _rate_lines(side: Side, update: Update) -> list[Location]:
    """Returns the line that last set the rate, if that happened during the training."""
    near = side.run.assigned_between(1, 2 * side.step.index)
    return lines.assigning(near, filter(None, [update.optimizer.rate_variable]))[-1:]


def _rate_fix(sides: tuple[Side, Side], updates: tuple[Update, Update]) -> Fix:
    # Keras makes an optimizer that is named by a string inside compile.
    is_named = any(
        side.fit and side.fit.compiled_at == update.optimizer.created_at for side, update in zip(sides, updates)
    )
    has_schedule = any("schedule" in update.optimizer.hyperparameters for update in updates)
    if sides[0].step.index == 0 and is_named:
        return Fix("Pass the same learning_rate to both. An optimizer named by a string has its default rate.")
    if sides[0].step.index and (has_schedule or any(side.fit_argument("callbacks") for side in sides)):
        return Fix("Change the learning_rate alike in both runs. A schedule counts steps; a callback counts epochs.")
    return Fix("Give both runs the same learning_rate at every step.")


def clipping_or_decay(point: SearchPoint) -> Optional[Finding]:
    """Finds other settings for clipping or decay, where the last update is what differs."""
    pair, index = point.pair, point.index
    if point.when is When.WEIGHTS_DIFFER:
        update_differs = index == point.parting.first_difference and pair.differ(pair.weight_distances[index], 3)
    else:
        update_differs = point.may_follow_an_update
    if not update_differs or not pair.both_have(index - 1):
        return None
    return _other_settings(pair, index - 1, by_hand_too=True)


def settings_from_the_start(point: SearchPoint) -> Optional[Finding]:
    return _other_settings(point.pair, point.pair.indices[0], by_hand_too=False)


def early_state_or_rate(point: SearchPoint) -> Optional[Finding]:
    pair = point.pair
    for index in pair.indices[:MOST_STEPS_SEARCHED]:
        cause = _other_count(pair, index) or _other_rate(pair, index)
        if cause is not None:
            return cause
    return None


def assigned_state(point: SearchPoint) -> Optional[Finding]:
    """Finds a line of one run that has written to the weights, or to what an optimizer remembers."""
    parting = point.parting
    if parting.first_difference is None or not point.pair.both_have(point.index - 1):
        return None
    for side in point.pair.sides(point.index - 1):
        for assignment in _assigned_by_one_run(side, max(parting.last_agreement, 2), parting.first_difference):
            steps = [index for index, found in side.run.assignments.items() if assignment in found]
            step = min(index for index in steps if index >= parting.last_agreement)
            words = _assignment_words(side, assignment, step)
            if words is not None:
                effect = effect_on_weights(point.pair, point.index - 1)
                return words.finding(step, f"The assignment was seen at this line. {effect}")
    return None


def _assigned_by_one_run(side: Side, first: int, last: int) -> list[Assignment]:
    """Returns the arrays that a line assigned between these steps, where the other run has no such line."""
    theirs = {each.location.source for each in side.other.assigned_between(first, last) if not each.are_scalars}
    # A line that also assigned after the very first step is a part of every step.
    routine = {each.location for each in side.run.assigned_between(1, 1)}
    own = [each for each in side.run.assigned_between(first, last) if not each.are_scalars]
    return [each for each in own if each.location not in routine and each.location.source not in theirs]


def _assignment_words(side: Side, assignment: Assignment, step: int) -> Optional[FindingText]:
    """Words an assignment, or returns None for the weights of a run that makes all its updates by hand."""
    run, when = side.run, f"By step {step} the {side.run.name} has assigned"
    weights = [short_name(run.variables[key]) for key in assignment.variables if key in run.variables]
    if not weights:
        message = f"{when} state such as an optimizer's momentum, and the {side.other.name} has not."
        fix = Fix("Keep the optimizer's state from step to step, and save and restore it with the weights.")
        return FindingText(Kind.OPTIMIZER_STATE, "optimizer state", message, fix, [assignment.location])
    if not run.has_updates:
        return None
    message = f"{when} {few_names(weights)} outside its optimizer, and the {side.other.name} has not."
    fix = Fix("Change the weights between steps in both runs, or in neither.")
    return FindingText(Kind.OPTIMIZER_CONFIG, "the update", message, fix, [assignment.location])


def other_update(point: SearchPoint) -> Optional[Finding]:
    """Finds the same gradients changing the weights differently. Only a replay shows which op does that."""
    pair, index = point.pair, point.index - 1
    if not pair.both_have(index) or not pair.norm_pairs(index):
        return None
    name = short_name(pair.candidate.variables[pair.weight_distances[point.index].worst_key])
    message = f"The runs get the same gradients at step {index}, but change the weights differently, {name} most."
    ratio = pair.update_ratio(index)
    if ratio:
        message += f" The {pair.candidate.name}'s update is {times(ratio)} the {pair.reference.name}'s."
    shown = []
    for side in pair.sides(index):
        by_hand = lines.assigning(side.run.assignments.get(index + 1, ()), side.run.variables)
        shown.append([*by_hand, *(update.optimizer.location for update in side.step.updates), side.step.gradient_line])
    words = FindingText(Kind.OPTIMIZER_CONFIG, "the update", message, UPDATE_FIX, list(alternate(*shown)))
    return words.finding(index, SUSPECT)


def unexplained_gradients(point: SearchPoint) -> Finding:
    return _unexplained(point, point.index, "gradients")


def _unexplained(point: SearchPoint, index: int, what: str) -> Finding:
    message = (
        f"The {what} differ from step {index}, and the logs show no difference in the start, the batch or a setting."
    )
    fix = Fix(f"Record both runs with log.section around step {index}, and compare the two sections with a replay.")
    words = FindingText(Kind.UNEXPLAINED, what, message, fix, lines.training_lines(point.pair, index))
    return words.finding(index, SUSPECT, step_numbers(point.pair, index))


def unexplained_weights(point: SearchPoint) -> Finding:
    since = point.parting.last_agreement
    return _unexplained(point, since if since in point.pair.indices else point.index - 1, "weights")
