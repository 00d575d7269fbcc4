"""Checks whether the same inputs come with the same labels in two runs: `data-values`."""

import itertools
from typing import Optional

import numpy as np

from tftrace._explain.finding import Finding, FindingText, Fix, make_finding
from tftrace._explain.two_runs.logs import lines, rows
from tftrace._explain.two_runs.logs.pair import RunPair, Side, effect_on_gradients
from tftrace._explain.two_runs.logs.rows import RowTable, describe_change, extents_row
from tftrace._explain.two_runs.training.search import SearchPoint
from tftrace._explain.wording import sentences
from tftrace._log.kinds import Kind

_FEWEST_KNOWN_ROWS = 8
_SUBJECT = "labels"
_FIX = Fix("Prepare the labels with the same code in both runs, and keep each with its row.")


def is_about_labels(finding: Finding) -> bool:
    return finding.kind == Kind.DATA_VALUES and finding.subject == _SUBJECT


def only_one_has_labels(pair: RunPair, index: int) -> bool:
    own, other = (rows.label_count(rows.tables_of(step)) for step in pair.steps(index))
    return bool(own) != bool(other) and not any(map(row_weights_given, pair.sides(index)))


def lone_label_words(pair: RunPair, index: int) -> FindingText:
    """Words a loss that reads labels in one run, and another tensor in the other."""
    message = "The losses take other tensors here: other labels or weights, or the inputs in place of the labels."
    return FindingText(Kind.DATA_VALUES, _SUBJECT, message, _FIX, lines.data_lines(pair, index, "Map"))


def row_weights_given(side: Side) -> list[str]:
    """Returns the arguments of `fit` that weight the rows."""
    return [name for name in ("class_weight", "sample_weight") if side.fit_argument(name)]


def other_labels(pair: RunPair, index: int, own: list[RowTable], other: list[RowTable]) -> Optional[Finding]:
    """Finds a tensor that the loss reads, and that has no equal in the other run's batch."""
    by_row = rows.same_inputs(own, other)
    own_left, other_left = _without_partner(own, other, by_row), _without_partner(other, own, by_row)
    # A run without labels, such as an autoencoder's, holds its predictions against its inputs.
    if not rows.label_count(own):
        own_left = own
    if not rows.label_count(other):
        other_left = other
    unmatched = [(a, b) for a, b in _pairs_of_one_form(own_left, other_left) if not (a.is_input and b.is_input)]
    if not unmatched:
        return None
    is_weighted = any(map(row_weights_given, pair.sides(index)))
    if is_weighted and len(unmatched) == 1 and min(rows.label_count(own), rows.label_count(other)) > 1:
        # The tensor that differs is taken to be the weights of the rows, which belong to the loss.
        return None
    mine, theirs = min(unmatched, key=lambda both: rows.linear_relation(*both) is None)
    is_shuffled = rows.same_rows(mine.rows, theirs.rows, theirs.scale)
    if is_shuffled or _same_over_all_steps(pair, own.index(mine), other.index(theirs)):
        message = (
            f"At step {index} the same inputs come with other labels: one run reorders its labels but not its inputs."
        )
    else:
        message = f"At step {index} the inputs match, but the labels do not. "
        message += describe_change(pair.names, "labels", mine, theirs)
    shown = lines.data_lines(pair, index, "Map")
    seen = (
        f"The {len(mine.rows)} rows of step {index} were compared by their summaries, and a tensor that the loss "
        "reads has no equal in the other run."
    )
    proof = sentences(seen, effect_on_gradients(pair, index))
    numbers = [extents_row(pair.names, "labels", mine, theirs)]
    return make_finding(Kind.DATA_VALUES, _SUBJECT, message, _FIX, shown, index, proof=proof, numbers=numbers)


def _without_partner(tables: list[RowTable], others: list[RowTable], by_row: bool) -> list[RowTable]:
    """Returns the labels that the other run has no equal of. With `by_row`, the inputs must match too."""
    scale = max(table.scale for table in tables + others) + rows.scale_of(tables)
    # Added to the inputs, a label matches only where it belongs to the same row.
    anchor = rows.inputs_of(tables) if by_row else 0.0
    other_anchor = rows.inputs_of(others) if by_row else 0.0
    partners = [table.rows + other_anchor for table in others if len(table.rows) == len(others[0].rows)]
    labels = [table for table in tables if not table.is_input and len(table.rows) == len(tables[0].rows)]
    unmatched = []
    for label in labels:
        if not any(rows.same_rows(label.rows + anchor, partner, scale) for partner in partners):
            unmatched.append(label)
    return unmatched


def _pairs_of_one_form(own: list[RowTable], other: list[RowTable]) -> list[tuple[RowTable, RowTable]]:
    pairs = [(mine, theirs) for mine, theirs in itertools.product(own, other) if mine.width == theirs.width]
    if {table.width for table in own} == {table.width for table in other}:
        return pairs
    # Class numbers may stand for the other run's one-hot rows, and are then no partner for the weights of its rows.
    return [(mine, theirs) for mine, theirs in pairs if mine.is_exact == theirs.is_exact]


def _same_over_all_steps(pair: RunPair, *columns: int) -> bool:
    """Tells whether a tensor of the batch has the same rows in both runs, once all steps are put together."""
    found = []
    for run, column in zip(pair.runs, columns):
        batches = [rows.tables_of(run.steps[index]) for index in pair.indices]
        found.append(np.concatenate([tables[column].rows for tables in batches if len(tables) > column]))
    return rows.same_rows(found[0], found[1], float(np.abs(found[1]).max()))


def behind_another_order(point: SearchPoint) -> Optional[Finding]:
    """Finds other labels where the batches hold other rows, by looking each input up in the other run."""
    pair, batches = point.pair, [rows.tables_of(step) for step in point.steps]
    if not all(map(rows.label_count, batches)):
        return None
    own, other = (rows.tables_of_all(run, batch) for run, batch in zip(pair.runs, batches))
    places = rows.places_in(rows.inputs_of(own), rows.inputs_of(other), rows.scale_of(other))
    known = np.flatnonzero(places >= 0)
    if len(known) < _FEWEST_KNOWN_ROWS:
        return None
    mine = [table.take(known) for table in _fixed_labels(own)]
    theirs = [table.take(places[known]) for table in _fixed_labels(other)]
    own_left = [a for a in mine if not any(rows.same_in_order(a, b) for b in theirs)]
    other_left = [b for b in theirs if not any(rows.same_in_order(a, b) for a in mine)]
    unmatched = _pairs_of_one_form(own_left, other_left)
    if not unmatched:
        return None
    noun = "labels or weights of rows" if any(map(row_weights_given, point.sides)) else "labels"
    how = _how_they_differ(pair, noun, *unmatched[0]) if len(unmatched) == 1 else ""
    proof = f"{len(known):,} rows were found in both runs by their inputs, and the summaries of their {noun} differ."
    message = sentences(f"The same inputs come with other {noun}.", how)
    shown = lines.data_lines(pair, point.index, "Map")
    return make_finding(Kind.DATA_VALUES, _SUBJECT, message, _FIX, shown, point.index, proof=proof)


def _how_they_differ(pair: RunPair, noun: str, own: RowTable, other: RowTable) -> str:
    if rows.found_in(own.rows, other.rows, other.scale).all() and not rows.linear_relation(own, other):
        return f"One run may reorder its {noun} but not its inputs."
    return describe_change(pair.names, noun, own, other)


def _fixed_labels(tables: list[RowTable]) -> list[RowTable]:
    """Returns the labels that are the same whenever an input comes again, as noise is not."""
    inputs = rows.inputs_of(tables)
    labels = [table for table in tables if not table.is_input and len(table.rows) == len(inputs)]
    return [
        each for each in labels if rows.distinct_count(np.hstack([inputs, each.rows])) == rows.distinct_count(inputs)
    ]
