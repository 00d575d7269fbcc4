"""Weights that part although every gradient until then agreed, and differences that nothing in the logs explains."""

from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, wording
from tftrace._explain.two_runs.pair import Side
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.wording import FindingText, Fix
from tftrace._log.comparison import Assignment
from tftrace._log.kinds import Kind

UPDATE_FIX = Fix("Make the same update in both runs: the same rate, clipping, weight decay and constraints.")


def _assigned_by_one_run(side: Side, first: int, last: int) -> list[Assignment]:
    """The arrays that a line assigned between these steps, where the other run has no such line."""
    own, other = (
        [
            each
            for index, found in run.assignments.items()
            if first <= index <= last
            for each in found
            if not each.are_scalars
        ]
        for run in (side.run, side.other)
    )
    routine = {each.location for each in side.run.assignments.get(1, ())} if first > 1 else set()
    return [
        each
        for each in own
        if each.location not in routine and all(each.location.source != o.location.source for o in other)
    ]


def assigned_state(symptom: Symptom) -> Optional[Finding]:
    """A line of one run has written to the weights, or to what an optimizer remembers."""
    parting = symptom.parting
    if parting.first_difference is None or not symptom.pair.both_have(symptom.index - 1):
        return None
    for side in symptom.pair.sides(symptom.index - 1):
        for each in _assigned_by_one_run(side, max(parting.last_agreement, 2), parting.first_difference):
            step = min(
                index
                for index, found in side.run.assignments.items()
                if each in found and index >= parting.last_agreement
            )
            when = f"By step {step} the {side.run.name} has assigned"
            weights = [
                wording.short_name(side.run.variables[key]) for key in each.variables if key in side.run.variables
            ]
            if weights and side.run.has_updates:
                message = (
                    f"{when} {wording.few_names(weights)} outside its optimizer, and the {side.other.name} has not."
                )
                fix = Fix("Change the weights between steps in both runs, or in neither.")
                words = FindingText(Kind.OPTIMIZER_CONFIG, "the update", message, fix, [each.location])
            elif not weights:
                message = f"{when} state such as an optimizer's momentum, and the {side.other.name} has not."
                fix = Fix("Keep the optimizer's state from step to step, and save and restore it with the weights.")
                words = FindingText(Kind.OPTIMIZER_STATE, "optimizer state", message, fix, [each.location])
            else:
                continue
            seen = f"The assignment was seen at this line. {wording.effect_on_weights(symptom.pair, symptom.index - 1)}"
            return words.finding(step, seen)
    return None


def other_update(symptom: Symptom) -> Optional[Finding]:
    """The same gradients change the weights differently. Which op does that, only a replay shows."""
    pair, index = symptom.pair, symptom.index - 1
    if not pair.both_have(index) or not pair.norm_pairs(index):
        return None
    name = wording.short_name(pair.candidate.variables[pair.weight_distances[symptom.index].worst_key])
    message = f"The runs get the same gradients at step {index}, but change the weights differently, {name} most."
    ratio = pair.update_ratio(index)
    if ratio:
        message += f" The {pair.candidate.name}'s update is {wording.times(ratio)} the {pair.reference.name}'s."
    shown = []
    for side in pair.sides(index):
        by_hand = lines.assigning(side.run.assignments.get(index + 1, ()), side.run.variables)
        shown.append([*by_hand, *(update.optimizer.location for update in side.step.updates), side.step.gradient_line])
    words = FindingText(Kind.OPTIMIZER_CONFIG, "the update", message, UPDATE_FIX, list(lines.alternate(*shown)))
    return words.finding(index, wording.SUSPECT)


def unexplained_gradients(symptom: Symptom) -> Finding:
    return _unexplained(symptom, symptom.index, "gradients")


def unexplained_weights(symptom: Symptom) -> Finding:
    since = symptom.parting.last_agreement
    return _unexplained(symptom, since if since in symptom.pair.indices else symptom.index - 1, "weights")


def _unexplained(symptom: Symptom, index: int, what: str) -> Finding:
    message = (
        f"The {what} differ from step {index}, and the logs show no difference in the start, the batch or a setting."
    )
    fix = Fix(f"Record both runs with log.section around step {index}, and compare the two sections with a replay.")
    words = FindingText(Kind.UNEXPLAINED, what, message, fix, lines.training_lines(symptom.pair, index))
    return words.finding(index, wording.SUSPECT, wording.step_numbers(symptom.pair, index))
