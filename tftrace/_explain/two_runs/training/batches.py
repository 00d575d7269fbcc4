"""Checks whether two runs train on the same batches: `data-values` and `data-order`. Labels are in `labels.py`."""

import dataclasses
import itertools
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.finding import SUSPECT, Finding, FindingText, Fix, alternate, make_finding
from tftrace._explain.two_runs.logs import lines, rows
from tftrace._explain.two_runs.logs.pair import RunPair, Side, effect_on_gradients
from tftrace._explain.two_runs.logs.rows import RowTable, describe_change, extents_row
from tftrace._explain.two_runs.logs.steps import TrainingRun
from tftrace._explain.two_runs.training import labels
from tftrace._explain.two_runs.training.search import SearchPoint
from tftrace._explain.wording import sentences
from tftrace._log.events import Location
from tftrace._log.kinds import Kind

_REMAINDER_FIX = Fix("Keep the short batch in both runs or in neither: see drop_remainder, and repeat before batch.")
# Keras and tf.data read about this many batches ahead at most.
_READ_AHEAD = 32


def other_batch(point: SearchPoint) -> Optional[Finding]:
    """Finds a difference in the size, the inputs or the labels of this step's batches."""
    return _compare_batches(point.pair, point.index)


def _compare_batches(pair: RunPair, index: int) -> Optional[Finding]:
    own, other = map(rows.tables_of, pair.common_parts(index))
    if not own or not other:
        return None
    if len(own[0].rows) != len(other[0].rows):
        return _batch_size(pair, index, len(own[0].rows), len(other[0].rows))
    # Equal predictions show that the inputs differ only in form, as when one model does its own scaling.
    if not rows.same_inputs(own, other) and not pair.same_predictions(index):
        return _corrupted_batch(pair, index) or _other_inputs(pair, index, own, other)
    return labels.other_labels(pair, index, own, other)


def _batch_size(pair: RunPair, index: int, own: int, other: int) -> Finding:
    message = (
        f"At step {index} the {pair.candidate.name}'s batch has {own} rows and the {pair.reference.name}'s has {other}."
    )
    if index:
        message += (
            " Until then the batches matched: one run trains on the short last batch of an epoch, and the"
            " other drops it (drop_remainder), fills it from the next epoch, or changes its batch size."
        )
        fix = _REMAINDER_FIX
    else:
        fix = Fix("Use the same batch size in both runs.")
        for side in pair.sides(index):
            if side.fit_argument("x") == "arrays" and not side.fit_argument("batch_size"):
                message += f" The {side.run.name} passes no batch_size to fit, whose default is 32."
    message = sentences(message, _held_out(pair, index))
    shown = lines.data_lines(pair, index, "Batch")
    seen = f"The rows were counted in the tensors that entered each run's forward pass at step {index}."
    proof = sentences(seen, effect_on_gradients(pair, index))
    return make_finding(Kind.DATA_VALUES, "batch size", message, fix, shown, index, proof=proof)


def _held_out(pair: RunPair, index: int) -> str:
    """Returns a sentence for each run that keeps rows back for validation."""
    told = []
    for side in pair.sides(index):
        split = side.fit_argument("validation_split")
        if split not in (None, "0", "0.0"):
            told.append(f"The {side.run.name}'s fit keeps its last rows out of training, for validation_split={split}.")
    return sentences(*told)


def _corrupted_batch(pair: RunPair, index: int) -> Optional[Finding]:
    """Finds a feed that gives the same batch again, or overwrites one before it is used."""
    for check in (_overwritten, _repeated):
        for side in pair.sides(index):
            finding = check(side)
            if finding is not None:
                return finding
    return None


def _overwritten(side: Side) -> Optional[Finding]:
    """Finds a step with the inputs of a later batch, where the labels stay its own or those inputs come again."""
    index, own = side.step.index, rows.tables_of(side.step)
    ahead = range(index + 1, index + _READ_AHEAD)
    later = next((at for at in ahead if _in_place(own, _batch(side.other, at), is_input=True)), None)
    # An earlier batch comes again in the next epoch, and so is a later one too.
    if later is None or any(_in_place(own, _batch(side.other, at), is_input=True) for at in range(index)):
        return None
    due = rows.tables_of(side.other_step)
    keeps_labels = _in_place(own, due, is_input=False) and not _in_place(own, _batch(side.other, later), is_input=False)
    comes_again = any(_in_place(own, _batch(side.run, at), is_input=True) for at in range(index + 1, later + 1))
    # A run that begins elsewhere in the same order, or in another order, still meets the batch that was due.
    is_lost = not any(_in_place(due, _batch(side.run, at), is_input=True) for at in side.run.steps)
    if not (keeps_labels or comes_again) or not is_lost:
        return None
    message = f"At step {index} the {side.run.name} trains on the inputs that the {side.other.name} has at step {later}"
    if keeps_labels:
        message += ", with the labels of this step"
    message += ". Its feed refills one array, and batches are read ahead without being copied."
    fix = Fix("Make a new array for each batch, or yield a copy.")
    proof = f"The rows of both runs were matched by their summaries. Those of step {index} never reach the model."
    return make_finding(Kind.DATA_VALUES, "overwritten batches", message, fix, _feed_lines(side), index, proof=proof)


def _in_place(own: list[RowTable], other: list[RowTable], is_input: bool) -> bool:
    """Tells whether the inputs, or else the labels, are equal row by row."""
    pick = rows.only_inputs if is_input else rows.only_labels
    mine, theirs = pick(own), pick(other)
    return bool(mine) and len(mine) == len(theirs) and all(map(rows.same_in_order, mine, theirs))


def _batch(run: TrainingRun, index: int) -> list[RowTable]:
    return rows.tables_of(run.steps[index]) if index in run.steps else []


def _feed_lines(side: Side) -> list[Optional[Location]]:
    """Returns the lines that feed both runs, those of the run at fault first."""
    only_here = lines.only_in(side.run, side.other, "data")
    return [*side.batches_from, *only_here[:3], lines.feeding_line(side), lines.feeding_line(side.opposite)]


def _repeated(side: Side) -> Optional[Finding]:
    index, before = side.step.index, _batch(side.run, side.step.index - 1)
    if not before or not rows.same_inputs(before, rows.tables_of(side.step)):
        return None
    message = (
        f"At step {index} the {side.run.name} gets the same batch again, and the {side.other.name} gets other rows. "
        "Its feed does not move on, or its iterator is made anew for each step."
    )
    fix = Fix("Advance the position inside the generator's loop, and make the iterator once.")
    proof = f"The summaries of its inputs are equal at steps {index - 1} and {index}."
    return make_finding(Kind.DATA_VALUES, "training rows", message, fix, _feed_lines(side), index, proof=proof)


def _other_inputs(pair: RunPair, index: int, own: list[RowTable], other: list[RowTable]) -> Finding:
    """Tells why inputs of one size differ: the same rows in another order, other rows, or changed values."""
    sides, scale = pair.sides(index), rows.scale_of(other)
    overlaps = _overlap(pair, sides[0], own, scale), _overlap(pair, sides[1], other, scale)
    reordered = _reordered(pair, index, own, other, overlaps)
    if reordered is not None:
        return reordered
    some_batch_is_known = any(overlap.shared_now.all() for overlap in overlaps)
    some_row_is_known = any(overlap.shared_now.any() for overlap in overlaps)
    if not some_batch_is_known and (_same_labels(own, other) or not some_row_is_known):
        return _changed_values(pair, index, own, other)
    side, overlap = min(zip(sides, overlaps), key=lambda both: both[1].shared.mean())
    return _other_rows(pair, side, overlap)


class _Overlap(NamedTuple):
    """Says which of one run's input rows the other run saw at any step."""

    # The rows of the steps that both runs have, and for each whether the other run saw it.
    rows: np.ndarray
    shared: np.ndarray
    # The same for the batch in question.
    shared_now: np.ndarray

    @property
    def unshared_count(self) -> int:
        return rows.distinct_count(self.rows[~self.shared])


def _overlap(pair: RunPair, side: Side, batch: list[RowTable], scale: float) -> _Overlap:
    seen_there = rows.all_inputs(side.other, max(side.other.steps))
    own = rows.all_inputs(side.run, pair.indices[-1])
    return _Overlap(own, rows.found_in(own, seen_there, scale), rows.found_in(rows.inputs_of(batch), seen_there, scale))


def _reordered(
    pair: RunPair, index: int, own: list[RowTable], other: list[RowTable], overlaps: tuple[_Overlap, _Overlap]
) -> Optional[Finding]:
    reference, shared = pair.reference.name, overlaps[0].shared
    proof = (
        f"The batches of step {index} hold other rows. Over all kept batches, {np.count_nonzero(shared)} of the "
        f"{pair.candidate.name}'s {len(shared)} input rows were found among the {reference}'s."
    )
    if all(overlap.shared.all() for overlap in overlaps):
        return _other_order(pair, index, f"sees the same rows as the {reference}, in another order", proof)
    has_few_unshared = all(
        overlap.unshared_count < len(own[0].rows) and overlap.shared.mean() > 0.5 for overlap in overlaps
    )
    if has_few_unshared and not _same_rows_in_place(own, other):
        what = f"sees the same rows as the {reference} in another order, but for a dropped remainder"
        return _other_order(pair, index, what, proof)
    if not any(map(_covers_an_epoch, pair.runs)):
        if shared.any() and not _same_labels(own, other):
            what = f"draws from the same rows as the {reference}, as far as the logs go, in another order"
            return _other_order(pair, index, what, SUSPECT)
    elif _draws_with_replacement(own, other) and any(overlap.shared.all() for overlap in overlaps):
        what = f"draws the same rows as the {reference}, but one run samples them with replacement"
        return _other_order(pair, index, what, proof)
    return None


def _other_order(pair: RunPair, index: int, what: str, proof: Optional[str]) -> Finding:
    """Words runs that see the same rows in another order. `what` completes a sentence about the candidate."""
    since = f", from step {index} on" if index else ""
    shown = lines.data_lines(pair, index, "Shuffle")
    fix = Fix("Shuffle or sort in neither run, or in both with one buffer, seed and reshuffle_each_iteration=False.")
    reasons = []
    for side in pair.sides(index):
        fit, name = side.fit, side.run.name
        shuffles = lines.pipeline_stages(side.run, side.step, "Shuffle")
        if fit and fit.arguments.get("x") != "dataset" and fit.arguments.get("shuffle") != "False":
            default = "" if "shuffle" in fit.arguments else ", as shuffle=True is its default"
            reasons.append(f"The {name}'s fit shuffles in every epoch{default}.")
            shown.insert(0, fit.location)
            fix = Fix("Pass shuffle=False to fit, and feed both runs one ordering.")
        elif shuffles:
            reasons.append(f"The {name}'s dataset has a shuffle with a buffer of {shuffles[0].size}.")
        if _starts_with_one_class(side.run):
            reasons.append(f"The {name}'s first batches hold one class only.")
    if not reasons:
        reasons.append("One of them shuffles, sorts or slices its rows differently.")
    message = sentences(f"The {pair.candidate.name} {what}{since}.", *reasons)
    return make_finding(Kind.DATA_ORDER, "order of the rows", message, fix, shown, index, proof=proof)


def _starts_with_one_class(run: TrainingRun) -> bool:
    batches = [rows.tables_of(step) for step in list(run.steps.values())[:2]]
    labels = [tables[-1].rows for tables in batches if tables and not tables[-1].is_input]
    return len(labels) == 2 and len(labels[0]) > 3 and rows.distinct_count(np.concatenate(labels)) == 1


def _same_rows_in_place(own: list[RowTable], other: list[RowTable]) -> bool:
    """Tells whether the batches have the same labels or begin alike. Rows were then changed, and not moved."""
    begin_alike = rows.same_rows(rows.inputs_of(own)[:1], rows.inputs_of(other)[:1], rows.scale_of(other))
    return begin_alike or _same_labels(own, other)


def _same_labels(own: list[RowTable], other: list[RowTable]) -> bool:
    """Tells whether the labels are equal row by row, which other rows would hardly give by chance."""
    pairs = itertools.product(_varied_labels(own), _varied_labels(other))
    return any(mine.shape == theirs.shape and np.allclose(mine, theirs) for mine, theirs in pairs)


def _varied_labels(tables: list[RowTable]) -> list[np.ndarray]:
    return [table.rows for table in tables if not table.is_input and np.ptp(table.rows)]


def _covers_an_epoch(run: TrainingRun) -> bool:
    """Tells whether the kept batches hold all rows.

    They do if rows came again, or if the run was kept to its end and was not told to stop early.
    """
    last = run.steps[max(run.steps)]
    seen = rows.all_inputs(run, last.index)
    if rows.distinct_count(seen) < 0.8 * len(seen):
        return True
    has_step_limit = run.fit_argument(last, "steps_per_epoch") not in (None, "None")
    return bool(last.batches) and not has_step_limit and not lines.pipeline_stages(run, last, "Take")


def _draws_with_replacement(own: list[RowTable], other: list[RowTable]) -> bool:
    return rows.distinct_count(rows.inputs_of(own)) != rows.distinct_count(rows.inputs_of(other))


def _changed_values(pair: RunPair, index: int, own: list[RowTable], other: list[RowTable]) -> Finding:
    inputs = [(a, b) for a, b in zip(own, other) if a.is_input and b.is_input]
    mine, theirs = next(((a, b) for a, b in inputs if not rows.same_rows(a.rows, b.rows, b.scale)), inputs[0])
    numbers = [extents_row(pair.names, "inputs", mine, theirs)]
    draws = [_draws_in_inputs(side) for side in pair.sides(index)]
    rescaling = rows.linear_relation(mine, theirs)
    if all(draws) and rescaling is None:
        message = (
            f"Both runs make random changes to their inputs, such as noise, and at step {index} they draw differently."
        )
        fix = Fix("Give the draws one seed in both runs, or use tf.random.stateless_* with a seed made from the step.")
        noisy = alternate(*draws)[:2]
        noise = FindingText(Kind.RANDOM_DRAWS, "noise in the inputs", message, fix, [*noisy])
        return noise.finding(index, SUSPECT, numbers)
    message = (
        f"At step {index} the model's inputs have other values. {describe_change(pair.names, 'inputs', mine, theirs)}"
    )
    fix = Fix("Prepare the inputs with the same code in both runs: the same scaling, normalization and augmentation.")
    shown = [*alternate(*draws)[:1], *lines.data_lines(pair, index, "Map")]
    proof = f"The {len(mine.rows)} input rows of step {index} were compared by their summaries."
    if rescaling is None:
        proof += " No order of the rows makes them match, and no batch of the other run holds them all."
    else:
        proof += f" A straight line with slope {rescaling.factor:.4g} maps one run's onto the other's to within 0.1%."
    return make_finding(Kind.DATA_VALUES, "inputs", message, fix, shown, index, proof=proof, numbers=numbers)


def _draws_in_inputs(side: Side) -> list[Optional[Location]]:
    in_step = [draw.location for draw in side.step.draws if draw.feeds == "inputs"]
    in_pipeline = [stage.location for stage in lines.pipeline_stages(side.run, side.step, "Map") if stage.draws]
    return in_step + in_pipeline


def _other_rows(pair: RunPair, side: Side, overlap: _Overlap) -> Finding:
    """Words runs that train on different rows. `side` is the one with more rows that the other never saw."""
    index, other = side.step.index, side.other
    message = sentences(
        f"From step {index} the runs train on different rows: {np.count_nonzero(~overlap.shared)} of the "
        f"{len(overlap.shared)} that the {side.run.name} saw never reach the {other.name}.",
        _held_out(pair, index),
    )
    fix = Fix("Feed both runs the same rows: check splits, slices, filters, and where the iterator is made.")
    shown = lines.data_lines(pair, index, "")
    kept = sum(bool(step.batches) for step in other.steps.values())
    seen = f"A summary of each input row was looked up in the {kept} batches kept from the {other.name}."
    proof = sentences(seen, f"The batches of step {index} hold other rows.")
    return make_finding(Kind.DATA_VALUES, "training rows", message, fix, shown, index, proof=proof)


def next_kept_batch(point: SearchPoint) -> Optional[Finding]:
    """Compares the next batches that were kept, where this step's were not. Batches do not depend on the weights."""
    pair, index = point.pair, point.index
    if not point.may_follow_an_update:
        return None
    kept = next((at for at in pair.indices if at >= index and pair.both_kept_batches(at)), None)
    if kept is None or kept == index:
        return None
    cause = _compare_batches(pair, kept)
    if cause is None:
        return None
    message = f"The gradients part at step {index}, whose batch was not kept. {cause.message}"
    return dataclasses.replace(cause, step=index, message=message)


def dropped_remainder(point: SearchPoint) -> Optional[Finding]:
    """Finds runs that agree until one stops, while the other has just a short batch to go."""
    last = point.index
    for side in point.sides:
        if max(side.run.steps) != last + 1 or max(side.other.steps) > last:
            continue
        short, full = side.run.steps[last + 1].rows, side.step.rows
        if not short or not full or short >= full:
            continue
        message = (
            f"The {side.run.name} also trains on a short last batch of {short} rows, after full batches of "
            f"{full}. The {side.other.name} drops that remainder."
        )
        shown = lines.data_lines(point.pair, last, "Batch")
        proof = (
            f"The runs agree up to step {last}, where the {side.other.name}'s log ends. The {side.run.name}'s holds "
            f"one more gradient, taken from {short} rows."
        )
        return make_finding(Kind.DATA_VALUES, "last batch", message, _REMAINDER_FIX, shown, last + 1, proof=proof)
    return None


def swapped_inputs(point: SearchPoint) -> Optional[Finding]:
    """Finds the same tensors given to other inputs of the model.

    A dict and a list order the same inputs differently, so this counts only where the predictions differ.
    """
    if point.same_predictions is not False:
        return None
    own, other = (rows.only_inputs(rows.tables_of(step)) for step in point.steps)
    if len(own) != len(other) or all(rows.same_rows(a.rows, b.rows, b.scale) for a, b in zip(own, other)):
        return None
    index = point.index
    message = f"At step {index} the models get the same {len(own)} input tensors, but swapped among their inputs."
    fix = Fix("Pass the inputs in the same order in both runs, or as a dict keyed by the names of the inputs.")
    shown = [call.called_at for step in point.steps for call in step.layers[:1]]
    shown += lines.data_lines(point.pair, index, "Map")
    return make_finding(Kind.DATA_VALUES, "inputs", message, fix, shown, index, proof=SUSPECT)
