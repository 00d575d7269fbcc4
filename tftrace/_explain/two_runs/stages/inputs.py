"""Tells why a step's inputs differ: the same rows in another order, other rows, or changed values."""

from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.finding import Finding
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs import contrast, lines, rows, wording
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.rows import Table
from tftrace._explain.two_runs.stages import feeding
from tftrace._explain.two_runs.stages.order import other_order
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._log.events import Location
from tftrace._log.kinds import Kind


class _Overlap(NamedTuple):
    """Which of one run's input rows the other run saw at any step."""

    # The rows of the steps that both runs have, and for each whether the other run saw it.
    rows: np.ndarray
    shared: np.ndarray
    # The same for the batch in question.
    shared_now: np.ndarray

    @property
    def stray_count(self) -> int:
        return rows.distinct_count(self.rows[~self.shared])


def _overlap(pair: Pair, side: Side, batch: list[Table], scale: float) -> _Overlap:
    seen_there = rows.all_inputs(side.other, max(side.other.steps))
    own = rows.all_inputs(side.run, pair.indices[-1])
    return _Overlap(own, rows.found_in(own, seen_there, scale), rows.found_in(rows.inputs_of(batch), seen_there, scale))


def other_inputs(pair: Pair, index: int, own: list[Table], other: list[Table]) -> Finding:
    """For batches of one size whose inputs are known to differ."""
    sides, scale = pair.sides(index), rows.scale_of(other)
    overlaps = _overlap(pair, sides[0], own, scale), _overlap(pair, sides[1], other, scale)
    reordered = _reordered(pair, index, own, other, overlaps)
    if reordered is not None:
        return reordered
    some_batch_is_known = any(overlap.shared_now.all() for overlap in overlaps)
    some_row_is_known = any(overlap.shared_now.any() for overlap in overlaps)
    if not some_batch_is_known and (_same_labels(own, other) or not some_row_is_known):
        return _changed_values(pair, index, own, other)
    stranger = int(overlaps[1].shared.mean() < overlaps[0].shared.mean())
    return _other_rows(pair, sides[stranger], overlaps[stranger])


def _reordered(
    pair: Pair, index: int, own: list[Table], other: list[Table], overlaps: tuple[_Overlap, _Overlap]
) -> Optional[Finding]:
    reference, shared = pair.reference.name, overlaps[0].shared
    proof = (
        f"The batches of step {index} hold other rows. Over all kept batches, {np.count_nonzero(shared)} of the "
        f"{pair.candidate.name}'s {len(shared)} input rows were found among the {reference}'s."
    )
    if all(overlap.shared.all() for overlap in overlaps):
        return other_order(pair, index, f"sees the same rows as the {reference}, in another order", proof)
    few_strays = all(overlap.stray_count < len(own[0].rows) and overlap.shared.mean() > 0.5 for overlap in overlaps)
    if few_strays and not _same_rows_in_place(own, other):
        what = f"sees the same rows as the {reference} in another order, but for a dropped remainder"
        return other_order(pair, index, what, proof)
    if not any(map(_covers_an_epoch, pair.runs)):
        if shared.any() and not _same_labels(own, other):
            what = f"draws from the same rows as the {reference}, as far as the logs go, in another order"
            return other_order(pair, index, what, wording.SUSPECT)
    elif _draws_with_replacement(own, other) and any(overlap.shared.all() for overlap in overlaps):
        what = f"draws the same rows as the {reference}, but one run samples them with replacement"
        return other_order(pair, index, what, proof)
    return None


def _covers_an_epoch(run: TrainingRun) -> bool:
    """A run that was kept to its end has, unless it was told to stop early; so has one whose rows came again."""
    last = run.steps[max(run.steps)]
    seen = rows.all_inputs(run, last.index)
    if rows.distinct_count(seen) < 0.8 * len(seen):
        return True
    has_step_limit = run.fit_argument(last, "steps_per_epoch") not in (None, "None")
    return bool(last.batches) and not has_step_limit and not feeding.pipeline_stages(run, last, "Take")


def _same_rows_in_place(own: list[Table], other: list[Table]) -> bool:
    """Whether the batches have the same labels, or begin alike: then rows were changed or left out, not moved."""
    begin_alike = rows.same_rows(rows.inputs_of(own)[:1], rows.inputs_of(other)[:1], rows.scale_of(other))
    return begin_alike or _same_labels(own, other)


def _draws_with_replacement(own: list[Table], other: list[Table]) -> bool:
    return rows.distinct_count(rows.inputs_of(own)) != rows.distinct_count(rows.inputs_of(other))


def _same_labels(own: list[Table], other: list[Table]) -> bool:
    """Row by row, which other rows would hardly give by chance."""
    mine, theirs = ([t.rows for t in tables if not t.is_input and np.ptp(t.rows)] for tables in (own, other))
    return any(a.shape == b.shape and np.allclose(a, b) for a in mine for b in theirs)


def _other_rows(pair: Pair, side: Side, overlap: _Overlap) -> Finding:
    """`side` is the run with more rows that the other never saw."""
    index, other = side.step.index, side.other
    message = wording.sentences(
        f"From step {index} the runs train on different rows: {np.count_nonzero(~overlap.shared)} of the "
        f"{len(overlap.shared)} that the {side.run.name} saw never reach the {other.name}.",
        feeding.held_out(pair, index),
    )
    fix = Fix("Feed both runs the same rows: check splits, slices, filters, and where the iterator is made.")
    shown = feeding.data_lines(pair, index, "")
    kept = sum(bool(step.batches) for step in other.steps.values())
    seen = f"A summary of each input row was looked up in the {kept} batches kept from the {other.name}."
    proof = wording.sentences(seen, f"The batches of step {index} hold other rows.")
    return wording.finding(Kind.DATA_VALUES, "training rows", message, fix, shown, index, proof=proof)


def _changed_values(pair: Pair, index: int, own: list[Table], other: list[Table]) -> Finding:
    inputs = [(a, b) for a, b in zip(own, other) if a.is_input and b.is_input]
    mine, theirs = next(((a, b) for a, b in inputs if not rows.same_rows(a.rows, b.rows, b.scale)), inputs[0])
    numbers = [contrast.extents(pair.names, "inputs", mine, theirs)]
    draws = [_draws_in_inputs(side) for side in pair.sides(index)]
    rescaling = rows.linear_relation(mine, theirs)
    if all(draws) and rescaling is None:
        message = (
            f"Both runs make random changes to their inputs, such as noise, and at step {index} they draw differently."
        )
        fix = Fix("Give the draws one seed in both runs, or use tf.random.stateless_* with a seed made from the step.")
        noisy = lines.alternate(*draws)[:2]
        noise = wording.FindingText(Kind.RANDOM_DRAWS, "noise in the inputs", message, fix, [*noisy])
        return noise.finding(index, wording.SUSPECT, numbers)
    message = (
        f"At step {index} the model's inputs have other values. {contrast.relation(pair.names, 'inputs', mine, theirs)}"
    )
    fix = Fix("Prepare the inputs with the same code in both runs: the same scaling, normalization and augmentation.")
    shown = [*lines.alternate(*draws)[:1], *feeding.data_lines(pair, index, "Map")]
    proof = f"The {len(mine.rows)} input rows of step {index} were compared by their summaries."
    if rescaling is None:
        proof += " No order of the rows makes them match, and no batch of the other run holds them all."
    else:
        proof += f" A straight line with slope {rescaling.factor:.4g} maps one run's onto the other's to within 0.1%."
    return wording.finding(Kind.DATA_VALUES, "inputs", message, fix, shown, index, proof=proof, numbers=numbers)


def _draws_in_inputs(side: Side) -> list[Optional[Location]]:
    in_step = [draw.location for draw in side.step.draws if draw.feeds == "inputs"]
    in_pipeline = [stage.location for stage in feeding.pipeline_stages(side.run, side.step, "Map") if stage.draws]
    return in_step + in_pipeline


def swapped_inputs(symptom: Symptom) -> Optional[Finding]:
    """A dict and a list order the same inputs differently, so this counts only where nothing else does."""
    if symptom.same_predictions is not False:
        return None
    own, other = ([table for table in rows.tables_of(step) if table.is_input] for step in symptom.steps)
    if len(own) != len(other) or all(rows.same_rows(a.rows, b.rows, b.scale) for a, b in zip(own, other)):
        return None
    index = symptom.index
    message = f"At step {index} the models get the same {len(own)} input tensors, but swapped among their inputs."
    fix = Fix("Pass the inputs in the same order in both runs, or as a dict keyed by the names of the inputs.")
    shown = [call.called_at for step in symptom.steps for call in step.layers[:1]]
    shown += feeding.data_lines(symptom.pair, index, "Map")
    return wording.finding(Kind.DATA_VALUES, "inputs", message, fix, shown, index, proof=wording.SUSPECT)
