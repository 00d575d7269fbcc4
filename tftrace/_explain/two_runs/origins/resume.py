"""Words `resume`: two runs part where one goes on from a file, which did not bring everything back."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Callable, NamedTuple, Optional

import numpy as np

from tftrace._explain.finding import Finding, Fix, alternate, divergences_in, make_finding, with_lines
from tftrace._explain.two_runs.logs import lines, rows
from tftrace._explain.two_runs.logs.pair import RunPair, Side, step_numbers
from tftrace._explain.two_runs.logs.steps import TrainingRun
from tftrace._explain.two_runs.logs.variables import relative_distance
from tftrace._explain.two_runs.training import updates
from tftrace._explain.wording import count, few_names, listed, sentences, short_name
from tftrace._log.chance import Chance
from tftrace._log.comparison import HeldVariable, Restored, Saved
from tftrace._log.events import Location, Update
from tftrace._log.kinds import Kind

# The uninterrupted run and the one that wrote the file may have rounded differently.
_SAME = 1e-3
# What lost state looks like to the comparison of the logs.
_EFFECTS = (
    Kind.INITIAL_WEIGHTS,
    Kind.LAYER_STATE,
    Kind.OPTIMIZER_STATE,
    Kind.DATA_ORDER,
    Kind.RANDOM_DRAWS,
    Kind.UNEXPLAINED,
)
_WEIGHTS, _STREAMS, _PLACE = "the weights", "the random streams", "the place in the data"
_OPTIMIZER_FIX = Fix(
    "Restore the optimizer too, and go on with that one: compiling again makes a new one. model.save holds it, and so "
    "does a tf.train.Checkpoint that names it once it is built."
)
_STREAM_FIX = Fix(
    "Save the random state too. Name each tf.random.Generator in a tf.train.Checkpoint; for Keras 3's layers, use "
    "tf.train.Checkpoint(variables=model.variables)."
)
_KERNEL_STREAM_FIX = Fix(
    "A stream inside a TensorFlow op cannot be saved. Draw from a tf.random.Generator, for dropout in a layer of your "
    "own, and name that in a tf.train.Checkpoint."
)
# Runs a step of both from one state, with these further variables paired. Returns a sentence if they then agree.
PutIn = Callable[[int, dict[int, int]], Optional[str]]


class Omission(NamedTuple):
    """Describes one part of a training's state that did not come back."""

    noun: str
    # Follows the noun and a colon.
    detail: str
    fix: Fix
    # Otherwise it follows by elimination.
    was_measured: bool
    lines: tuple[Optional[Location], ...] = ()
    # The kinds of finding that it accounts for, beside the usual ones.
    explains: tuple[Kind, ...] = ()


def with_omissions(pair: RunPair, findings: list[Finding], put_in: Optional[PutIn]) -> list[Finding]:
    """Replaces the findings that follow from a restore with one that lists what it left out.

    They stay as they are unless the runs agree up to that restore.
    """
    diverging = divergences_in(findings)
    parted = min((each.step or pair.indices[0] for each in diverging), default=None)
    if parted is None:
        return findings
    side = _latest_resumption(pair, parted)
    if side is None:
        return findings
    index = side.step.index
    found = list(_omissions(pair, side)) or _later_omission(side, diverging[0])
    found += filter(None, (_memory_of_a_callback(side, each) for each in diverging))
    explained = {*_EFFECTS, *(kind for each in found for kind in each.explains)}
    rest = [each for each in findings if each.kind not in explained and not _is_a_guess_at_the_update(each)]
    if divergences_in(rest):
        # Another cause leaves nothing to conclude by elimination.
        found = [each for each in found if each.was_measured]
    if not found:
        return findings
    replayed = put_in(index, _held_partners(pair, index)) if put_in else None
    return [_finding(pair, side, found, replayed), *rest]


def _latest_resumption(pair: RunPair, last_step: int) -> Optional[Side]:
    """Returns the latest step up to this one with which a run goes on from a file, seen from that run."""
    resumed = []
    for place, run in enumerate(pair.runs):
        resumed += [
            pair.sides(index)[place] for index in run.resumptions if pair.both_have(index) and index <= last_step
        ]
    # Where both runs resume at one step, the candidate is the one in doubt.
    return max(resumed, key=lambda side: side.step.index, default=None)


def _omissions(pair: RunPair, side: Side) -> Iterator[Omission]:
    weights, place = _weights(pair, side), _place_in_the_data(side)
    same_loss = _has_same_loss(pair, side)
    streams = None if same_loss else _streams(side)
    if not (same_loss or weights or place or streams) and not _has_weights(pair, side) and _has_same_batch(side):
        weights = Omission(_WEIGHTS, "the same batch gives another loss", _weights_fix(side), was_measured=False)
    of_optimizers: dict[str, Omission] = {}
    for own, other in _update_pairs(pair, side):
        of_optimizers.update((each.noun, each) for each in _of_the_optimizer(side, own, other))
    yield from filter(None, (weights, *of_optimizers.values(), streams, place))


def _weights(pair: RunPair, side: Side) -> Optional[Omission]:
    samples = {key: pair.samples(key, side.step.index) for key in pair.matched}
    lost = [key for key, both in samples.items() if both and relative_distance(*both) > _SAME]
    if not lost:
        return None
    infos = [side.run.variables[key if side.run is pair.candidate else pair.matched[key]] for key in lost]
    detail = f"{len(lost)} of {len(samples)} have other values ({few_names(map(short_name, infos))})"
    return Omission(_WEIGHTS, detail, _weights_fix(side), True, (infos[0].created_at,))


def _weights_fix(side: Side) -> Fix:
    partial = _partial_save(side.run, side.other)
    if partial is not None:
        return fix_for_save(partial)
    return Fix("Save all the weights at this step, and restore them into a built model, under the same names.")


def _partial_save(*runs: TrainingRun) -> Optional[Saved]:
    return next((event for run in runs for event in run.of(Saved) if event.left_out), None)


def _place_in_the_data(side: Side) -> Optional[Omission]:
    own = rows.tables_of(side.step)
    if not own or not rows.tables_of(side.other_step) or _has_same_batch(side):
        return None
    known = rows.found_in(rows.inputs_of(own), rows.all_inputs(side.other, max(side.other.steps)), rows.scale_of(own))
    if not known.any():
        return None
    detail = f"the batch holds rows that the {side.other.name} takes at other steps"
    return Omission(_PLACE, detail, _data_fix(side), True, (lines.feeding_line(side),), (Kind.DATA_VALUES,))


def _has_same_batch(side: Side) -> bool:
    own, other = rows.tables_of(side.step), rows.tables_of(side.other_step)
    return bool(own and other) and rows.same_inputs(own, other)


def _data_fix(side: Side) -> Fix:
    if side.fit:
        return Fix("Call fit once for each epoch, on rows shuffled with a seed made from the epoch's number.")
    return Fix("Name the dataset's iterator in a tf.train.Checkpoint, or make each batch from the step's number.")


def _has_same_loss(pair: RunPair, side: Side) -> bool:
    return pair.close(side.step.loss, side.other_step.loss)


def _streams(side: Side) -> Optional[Omission]:
    """Finds random streams that did not come back, for a step whose loss differs."""
    calls = side.step.drawing_layers
    if not calls and not side.step.draws:
        return None
    names = few_names(f"{call.name} ({call.class_name})" for call in calls) or side.step.draws[0].op
    shown = (*(call.created_at for call in calls[:1]), *(draw.location for draw in side.step.draws[:1]))
    own = [each.summary for each in _held(side, None)]
    other = [each.summary for each in _held(side.opposite, None)]
    are_known = bool(own) and len(own) == len(other) and all(each is not None for each in (*own, *other))
    differ = are_known and not all(map(np.array_equal, own, other))  # type: ignore[arg-type]
    if are_known and not differ and not _has_same_batch(side):
        return None
    is_in_variables = any("Stateless" in draw.op for draw in side.step.draws) or (bool(own) and not side.step.draws)
    detail = f"{names} draws other dropout masks or noise from here on, which are no worse"
    return Omission(_STREAMS, detail, _STREAM_FIX if differ or is_in_variables else _KERNEL_STREAM_FIX, differ, shown)


def _held(side: Side, optimizer_id: Optional[int]) -> tuple[HeldVariable, ...]:
    states = side.run.states.get(side.step.index, ())
    return next((state.variables for state in states if state.optimizer == optimizer_id), ())


def _has_weights(pair: RunPair, side: Side) -> bool:
    return any(pair.samples(key, side.step.index) for key in pair.matched)


def _update_pairs(pair: RunPair, side: Side) -> list[tuple[Update, Update]]:
    """Pairs the updates of a step, with the resumed run's first."""
    pairs = pair.update_pairs(side.step.index)
    return pairs if side.run is pair.candidate else [(own, other) for other, own in pairs]


def _of_the_optimizer(side: Side, own: Update, other: Update) -> Iterator[Omission]:
    name, made_at = own.optimizer.class_name, (own.optimizer.created_at,)
    has_schedule = "schedule" in own.optimizer.hyperparameters
    is_count_lost = None not in (own.iteration, other.iteration) and own.iteration != other.iteration
    mine, theirs = _slots(side, own), _slots(side.opposite, other)
    if updates.has_memory(own) and updates.family_of(own) == updates.family_of(other):
        # Without the other run's slots, a sample of nothing but zeros still tells.
        is_blank = bool(mine) and not any(each.any() for each in mine) and bool(side.other_step.count)
        are_alike = [each.shape for each in mine] == [each.shape for each in theirs]
        differ = are_alike and any(relative_distance(*both) > _SAME for both in zip(mine, theirs))
        if differ or is_blank or (is_count_lost and own.iteration == 1):
            how = "begins again from nothing" if is_blank or own.iteration == 1 else "has other values"
            yield Omission("the optimizer's slots", f"the memory of {name} {how}", _OPTIMIZER_FIX, True, made_at)
    if is_count_lost and (updates.has_memory(own) or has_schedule):
        detail = f"{name} has made {side.step.count} updates by its own count, and not {side.other_step.count}"
        explains: tuple[Kind, ...] = ()
        if has_schedule:
            detail += ", which moves its schedule"
            explains = (Kind.OPTIMIZER_CONFIG,)
        yield Omission("the step count", detail, _OPTIMIZER_FIX, True, made_at, explains)
    rate, due = own.learning_rate or 0.0, other.learning_rate or 0.0
    earlier = []
    for index, step in side.other.steps.items():
        if index < side.step.index:
            earlier += [update.learning_rate for update in step.updates]
    if not has_schedule and not math.isclose(rate, due, rel_tol=_SAME) and rate in earlier:
        detail = f"it is back at {rate:.6g}, where the {side.other.name} has gone on to {due:.6g}"
        fix = Fix("Save the rate with the optimizer, or assign it to optimizer.learning_rate after restoring.")
        yield Omission("the learning rate", detail, fix, True, made_at, (Kind.OPTIMIZER_CONFIG,))


def _slots(side: Side, update: Update) -> list[np.ndarray]:
    held = _held(side, update.optimizer.id)
    return [each.summary for each in held if not each.is_scalar and each.summary is not None]


def _later_omission(side: Side, first: Finding) -> list[Omission]:
    """Blames the restore for a later finding, where nothing was found in the first step after it."""
    if side.step.index in side.other.resumptions:
        return []
    kind, shown = Kind(first.kind), (first.location,)
    seen = _as_a_clause(first)
    if kind is Kind.DATA_ORDER:
        return [Omission(_PLACE, seen, _data_fix(side), False, shown)]
    generators = [event.inlet.location for event in side.run.of(Chance) if event.state]
    if kind is Kind.RANDOM_DRAWS or (kind is Kind.DATA_VALUES and generators):
        fix = Fix("Save each generator's state with the weights, or seed it in each epoch from the epoch's number.")
        return [Omission(_STREAMS, seen, fix, False, (*generators[:1], *shown), (kind,))]
    is_after_an_update = kind is Kind.UNEXPLAINED and (first.step or 0) > side.step.index
    if any(map(updates.has_memory, side.step.updates)) and (is_after_an_update or _is_a_guess_at_the_update(first)):
        detail = "the same gradients change the weights differently"
        return [Omission("the optimizer's slots", detail, _OPTIMIZER_FIX, False, shown)]
    return []


def _as_a_clause(finding: Finding) -> str:
    return finding.message[0].lower() + finding.message[1:].rstrip(".")


def _is_a_guess_at_the_update(finding: Finding) -> bool:
    return finding.kind == Kind.OPTIMIZER_CONFIG and finding.subject == "the update"


def _memory_of_a_callback(side: Side, finding: Finding) -> Optional[Omission]:
    """Finds the same callbacks changing the rate at other steps after the restore."""
    shared = _callbacks(side) & _callbacks(side.opposite)
    if finding.subject != "learning_rate" or not shared or finding.step == side.step.index:
        return None
    fix = Fix("Save the callback's best and wait, which fit resets. Set them in on_train_begin of a later callback.")
    shown, kinds = (finding.location,), (Kind.OPTIMIZER_CONFIG,)
    return Omission("what a callback remembers", _as_a_clause(finding), fix, False, shown, kinds)


def _callbacks(side: Side) -> set[str]:
    names = side.fit_argument("callbacks") or ""
    return set(names.split(", ")) - {""}


def _held_partners(pair: RunPair, index: int) -> dict[int, int]:
    """Returns the reference's key for each variable of the candidate's optimizers, which are made in one order."""
    partners: dict[int, int] = {}
    for both in pair.update_pairs(index):
        own, other = (run.held_by(update.optimizer.id) for run, update in zip(pair.runs, both))
        if [each.is_scalar for each in own] == [each.is_scalar for each in other]:
            partners.update((mine.key, theirs.key) for mine, theirs in zip(own, other))
    return partners


def _finding(pair: RunPair, side: Side, found: list[Omission], replayed: Optional[str]) -> Finding:
    index, nouns = side.step.index, [each.noun for each in found]
    sure = [each.noun for each in found if each.was_measured]
    starts_alike = _has_weights(pair, side) and _has_same_batch(side) and _WEIGHTS not in nouns
    if replayed and starts_alike and _STREAMS in nouns and not _has_same_loss(pair, side):
        # Nothing else goes into the loss, and with the same draws the steps agree.
        sure.append(_STREAMS)
    told = [f"The {side.run.name} resumes at step {index}, and does not go on as the {side.other.name} does."]
    for each in found:
        told.append(f"It {'lacks' if each.noun in sure else 'probably lacks'} {each.noun}: {each.detail}.")
    shown = [*_lines_of_the_file(side), *alternate(*(each.lines for each in found))]
    proof = sentences(f"The state of both runs was read before step {index}.", replayed) if sure else None
    fix = Fix(sentences(*dict.fromkeys(each.fix for each in found)))
    numbers = [] if _has_same_loss(pair, side) else step_numbers(pair, index)[:1]
    return make_finding(Kind.RESUME, listed(nouns), " ".join(told), fix, shown, index, proof=proof, numbers=numbers)


def _lines_of_the_file(side: Side) -> list[Optional[Location]]:
    """Returns the lines of the restore and the save, as far as the logs have them, or else the line that trains."""
    restore = side.run.restores.get(side.step.index)
    if restore is None:
        return [lines.training_line(side)]
    saves = [event for event in side.run.of(Saved) if event.order < restore.order][-1:] or side.other.of(Saved)[:1]
    return [restore.location, *(event.location for event in saves)]


def what_a_save_left_out(event: Saved) -> str:
    what = "checkpoint" if event.is_checkpoint else "file"
    names = few_names(event.left_out)
    return f"This {what} leaves out {count(len(event.left_out), 'variable')} that the model trains: {names}."


def fix_for_save(event: Saved) -> Fix:
    if event.is_checkpoint:
        return Fix("Use save_weights and load_weights, or tf.train.Checkpoint(weights=model.weights).")
    return Fix("Make each of them with self.add_weight, in place of tf.Variable.")


def with_partial_save(pair: RunPair, findings: list[Finding]) -> list[Finding]:
    """Renames a finding about two models' weights to `resume`, where a save left those weights out."""
    save = _partial_save(*pair.runs)
    restore = next((event for run in pair.runs for event in run.of(Restored)), None)
    if not findings or findings[0].kind != Kind.INITIAL_WEIGHTS or save is None or restore is None:
        return findings
    first = findings[0]
    message = sentences(what_a_save_left_out(save), first.message)
    named = dataclasses.replace(first, kind=Kind.RESUME.value, message=message, fix=fix_for_save(save))
    return [with_lines(named, [save.location, restore.location, save.left_out_at, first.location]), *findings[1:]]
