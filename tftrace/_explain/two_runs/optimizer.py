"""optimizer-config and optimizer-state."""

import math
from typing import Optional

import numpy as np

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import matching, wording
from tftrace._explain.two_runs.pair import Pair, WeightGap, distance, size
from tftrace._explain.two_runs.run import Run, Step, accumulation_of
from tftrace._log.events import Location, Update

# A loop can do the same by hand, so these are blamed only where the update itself is seen to differ.
_BY_HAND = ("clipnorm", "clipvalue", "global_clipnorm", "weight_decay", "use_ema", "loss_scale_factor")
_JUDGED_BY_EFFECT = {"learning_rate", "lr", "schedule", "gradient_accumulation_steps", "is_wrapped_by_loss_scale"}
_SGD = {"SGD", "GradientDescentOptimizer"}


def _update_pairs(pair: Pair, index: int) -> list[tuple[Update, Update]]:
    """Each of the candidate's updates with the reference's update of the same variables."""
    own, other = pair.steps(index)
    if len(own.updates) == 1 == len(other.updates):
        return [(own.updates[0], other.updates[0])]
    mine, theirs = (
        {
            part.keys.get(name): update
            for update in step.updates
            for part in step.parts
            for name in update.optimizer.variables
        }
        for step in (own, other)
    )
    found = [(mine[key], theirs[partner]) for key, partner in pair.matched.items() if key in mine and partner in theirs]
    return list({(id(a), id(b)): (a, b) for a, b in found}.values())


def _lines(pair: Pair, own: Update, other: Update, *topics: str) -> list[Optional[Location]]:
    made = [update.optimizer.created_at for update in (own, other)]
    return [*made, *wording.hints(pair, *topics, most=4), own.optimizer.location, other.optimizer.location]


def _family(update: Update) -> str:
    name = update.optimizer.class_name
    return "SGD" if name in _SGD else "Adam" if name in ("AdamW", "AdamOptimizer") else name


def has_memory(update: Update) -> bool:
    return _family(update) != "SGD" or update.optimizer.hyperparameters.get("momentum", "0") not in ("0", "0.0")


def settings(pair: Pair, index: int, by_hand_too: bool) -> Optional[Finding]:
    for own, other in _update_pairs(pair, index):
        names = own.optimizer.class_name, other.optimizer.class_name
        rows = matching.differing_settings(own.optimizer.hyperparameters, other.optimizer.hyperparameters)
        rows = [row for row in rows if row[0] not in _JUDGED_BY_EFFECT and (by_hand_too or row[0] not in _BY_HAND)]
        if "True" not in {update.optimizer.hyperparameters.get("use_ema") for update in (own, other)}:
            rows = [row for row in rows if not row[0].startswith("ema_")]
        if _family(own) != _family(other):
            rows = [("optimizer", *names)]
        if rows:
            parts = [
                f"{name} is {a} in the {pair.candidate.name} and {b} in the {pair.reference.name}"
                for name, a, b in rows
            ]
            classes = names[0] if names[0] == names[1] else " and ".join(names)
            message = f"The optimizers ({classes}) are set up differently: {'; '.join(parts)}."
            subject = wording.listed(row[0] for row in rows)
            lines = _lines(pair, own, other, "update" if rows[0][0] in _BY_HAND else "rate")
            return wording.finding(
                "optimizer-config", subject, message, f"Use the same {subject} in both runs.", lines, index
            )
    return None


def rate_ratio(pair: Pair, index: int) -> Optional[float]:
    rates = [(own.learning_rate, other.learning_rate) for own, other in _update_pairs(pair, index)]
    return next((own / other for own, other in rates if own and other), None)


def learning_rate(pair: Pair, index: int) -> Optional[Finding]:
    for own, other in _update_pairs(pair, index):
        rates = own.learning_rate, other.learning_rate
        if rates[0] is None or rates[1] is None or math.isclose(rates[0], rates[1], rel_tol=2e-5):
            continue
        factor = pair.common_factor(index)
        if factor and not pair.close(factor, 1.0) and pair.close(rates[0] * factor, rates[1], 10):
            continue
        message = (
            f"At step {index} the learning rate is {rates[0]:.6g} in the {pair.candidate.name} and "
            f"{rates[1]:.6g} in the {pair.reference.name}{', having been the same until then' * bool(index)}."
        )
        lines = _lines(pair, own, other, "rate")
        for (run, step, _, _), update in zip(pair.sides(index), (own, other)):
            message += _rate_history(run, step, update)
        if index:
            lines = [*wording.hints(pair, "rate", most=3), *lines]
        fix = "Give both runs the same learning_rate at every step. A schedule counts steps; a callback counts epochs."
        fix = (
            fix
            if index
            else "Pass the same learning_rate to both. An optimizer named by a string has its default rate."
        )
        return wording.finding("optimizer-config", "learning_rate", message, fix, lines, index)
    return None


def _rate_history(run: Run, step: Step, update: Update) -> str:
    schedule = update.optimizer.hyperparameters.get("schedule")
    if schedule:
        return f" The {run.name} follows the schedule {schedule}."
    earlier = run.steps.get(step.index - 1)
    if earlier is None or update.learning_rate in [before.learning_rate for before in earlier.updates]:
        return ""
    callbacks = run.fit_argument(step, "callbacks")
    return f" The {run.name} has just changed it{f' (callbacks: {callbacks})' if callbacks else ''}."


def state(pair: Pair, index: int) -> Optional[Finding]:
    for own, other in _update_pairs(pair, index):
        counts = [None if u.iteration is None else (u.iteration - 1) // accumulation_of(u) for u in (own, other)]
        remembers = any(has_memory(u) or "schedule" in u.optimizer.hyperparameters for u in (own, other))
        if counts[0] is None or counts[1] is None or counts[0] == counts[1] or not remembers:
            continue
        side = int(abs(counts[1] - index) > abs(counts[0] - index))
        (run, _, other_run, _), update, count = pair.sides(index)[side], (own, other)[side], counts[side]
        earlier = run.steps.get(index - 1)
        if earlier and update.optimizer.id not in [before.optimizer.id for before in earlier.updates]:
            what = f"makes a new optimizer at step {index}, which forgets its state: momentum, moments and iterations"
            fix = "Create the optimizer once, outside the loop. Compiling with a new optimizer starts afresh too."
        elif not index:
            made = wording.counted(count or 0, "update")
            what = f"starts with an optimizer that has already made {made}, and keeps their state"
            fix = "Give each run a fresh optimizer, or restore the optimizer's state in both."
        elif len(run.steps[index].updates) > len(other_run.steps[index].updates):
            what = "calls one optimizer several times in a step, and each call advances its state"
            fix = "Apply all gradients in one call, or give each group of variables its own optimizer."
        else:
            what = f"has its optimizer's state reset or moved on at step {index}"
            fix = "Leave the optimizer's variables alone between steps, and use it for this training only."
        message = (
            f"The {run.name} {what}. Its {update.optimizer.class_name} has its count of iterations at {count}, "
            f"and the {other_run.name}'s at {counts[1 - side]}."
        )
        lines = [update.optimizer.created_at, *wording.hints(pair, "state"), update.optimizer.location]
        lines += _lines(pair, own, other)
        return wording.finding("optimizer-state", f"{update.optimizer.class_name} state", message, fix, lines, index)
    return None


def update_ratio(pair: Pair, first: int, last: int) -> Optional[float]:
    """The one number by which the candidate's change of the weights is the reference's, if there is one."""
    keys = [key for key in pair.matched if not pair.candidate.variables[key].is_state]
    changes = list(filter(None, (pair.changes(key, first, last) for key in keys)))
    if not changes:
        return None
    own, other = (np.concatenate(side) for side in zip(*changes))
    ratio = float(own @ other / (other @ other)) if other.any() else 0.0
    return ratio if ratio and distance(own, ratio * other) < 0.01 * size(own) else None


def different_update(pair: Pair, first: int, gap: WeightGap) -> Finding:
    """The same gradients went in and other weights came out, though no setting differs."""
    steps = pair.steps(first)
    updates = [update for step in steps for update in step.updates[:1]]
    name = wording.short(pair.candidate.variables[gap.worst_key].name)
    ratio, edits, resets = (
        update_ratio(pair, first, first + 1),
        wording.hints(pair, "update", most=3),
        wording.hints(pair, "state", most=3),
    )
    message = f"The runs get the same gradients at step {first}, but change the weights differently, {name} most."
    if ratio:
        message += f" The {pair.candidate.name}'s update is {wording.times(ratio)} the {pair.reference.name}'s."
    lines = [*(update.optimizer.created_at for update in updates), *(update.optimizer.location for update in updates)]
    lines += [step.parts[0].gradient.site.location for step in steps]
    by_hand = [run for run in pair.runs if not run.has_updates]
    edited = [line for line in edits if "zeros" not in line.source]
    if any(map(has_memory, updates)) and (first > 1 if by_hand else not edited):
        message += " Their settings agree, so what they remember of earlier steps, such as momentum, must differ."
        fix = "Keep the optimizer's state (its slots) from step to step, and save and restore it with the weights."
        return wording.finding("optimizer-state", "optimizer state", message, fix, [*resets, *edits[:1], *lines], first)
    layers = [call for step in steps for call in step.layers]
    constrained = [(call, key) for call in layers for key, text in call.settings.items() if _is_constraint(key, text)]
    if len(by_hand) == 1 and constrained and not ratio:
        call, key = constrained[0]
        message += f" {call.name} has {key}={call.settings[key]}, which an optimizer applies after each update."
        lines.insert(0, call.created_at)
    if by_hand:
        message += f" The {by_hand[0].name} updates by hand: its learning rate, momentum or formula is another."
        message += "".join(
            f" The other run uses {u.optimizer.class_name} at rate {u.learning_rate or 0:.6g}." for u in updates
        )
        edits = [*edits[:2], *wording.hints(pair, "rate")]
    else:
        message += " The optimizers are alike, so one run clips, scales, accumulates or reorders its gradients before"
        message += " applying them, or decays, constrains or assigns the weights besides."
    fix = "Make the same update in both runs: the same rate, and the same clipping and weight decay."
    return wording.finding("optimizer-config", "the update", message, fix, [*edits, *lines], first)


def _is_constraint(setting: str, value: str) -> bool:
    return setting.endswith("_constraint") and value != "None"
