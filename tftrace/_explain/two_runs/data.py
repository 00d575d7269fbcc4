"""data-order and data-values."""

from typing import Optional

import numpy as np

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import rows, wording
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.rows import Table
from tftrace._explain.two_runs.run import Run, Step
from tftrace._log.comparison import Stage
from tftrace._log.events import Location


def batch(pair: Pair, index: int) -> Optional[Finding]:
    own, other = map(rows.tables_of, pair.steps(index))
    if not own or not other:
        return None
    if len(own[0].rows) != len(other[0].rows):
        return _batch_size(pair, index, len(own[0].rows), len(other[0].rows))
    # Equal predictions show that the inputs differ only in form, as when one model does its own scaling.
    if not _same_inputs(own, other) and not pair.same_predictions(index):
        return _other_inputs(pair, index, own, other)
    return _other_labels(pair, index, own, other)


def _same_inputs(own: list[Table], other: list[Table]) -> bool:
    if sum(table.is_input for table in own) != sum(table.is_input for table in other):
        # One run's model takes as an input what only the other's loss reads, or has no Keras model at all.
        few, many = sorted((own, other), key=lambda tables: sum(table.is_input for table in tables))
        return all(any(rows.same_rows(a.rows, b.rows, a.scale) for b in many) for a in few if a.is_input)
    return rows.same_rows(rows.inputs_of(own), rows.inputs_of(other), rows.scale_of(other))


def _stages(run: Run, step: Step, word: str) -> list[Stage]:
    """Of the user's own pipelines; `fit` builds one for arrays."""
    if run.fit_argument(step, "x") in ("arrays", "generator"):
        return []
    return [stage for pipeline in run.pipelines for stage in pipeline.stages if word in stage.name]


def _lines(pair: Pair, index: int, stage: str, *topics: str) -> list[Optional[Location]]:
    own, other = ([s.location for s in _stages(run, step, stage)] for run, step, _, _ in pair.sides(index))
    staged = wording.alternate([line for line in own if line not in other], [line for line in other if line not in own])
    suspects = wording.alternate([*staged[:2], *wording.hints(pair, *topics, most=4)])[:3]
    feeding = []
    for run, step, other_run, _ in pair.sides(index):
        loops = [] if run.fit_at(step) else wording.own_hints(run, other_run, "loop")
        site = step.parts[0].gradient.site.location
        above = [line for line in loops if site and line.line <= site.line]
        feeding.append(max(above, key=lambda line: line.line) if above else wording.training_line(run, step))
    return [*suspects, *feeding]


def _batch_size(pair: Pair, index: int, own: int, other: int) -> Finding:
    message = (
        f"At step {index} the {pair.candidate.name}'s batch has {own} rows and the {pair.reference.name}'s has {other}."
    )
    fix = "Use the same batch size in both runs."
    if index:
        message += " Until then the batches matched: one run trains on the short last batch of an epoch, and the"
        message += " other drops it (drop_remainder), fills it from the next epoch, or changes its batch size."
        fix = "Treat the remainder of an epoch alike: batch before repeat, and keep or drop the last batch in both."
    for run, step, _, _ in pair.sides(index):
        if not index and run.fit_argument(step, "x") == "arrays" and not run.fit_argument(step, "batch_size"):
            message += f" The {run.name} passes no batch_size to fit, whose default is 32."
    lines = _lines(pair, index, "Batch", "batching")
    return wording.finding("data-values", "batch size", message + _held_out(pair, index), fix, lines, index)


def dropped_remainder(pair: Pair) -> Optional[Finding]:
    """The runs agree until one stops, and the other has just a short batch to go."""
    last = pair.indices[-1]
    for run, step, other, _ in pair.sides(last):
        extra = run.steps.get(last + 1)
        if extra and extra.rows and max(run.steps) == last + 1 > max(other.steps) and extra.rows < (step.rows or 0):
            message = (
                f"The {run.name} also trains on a short last batch of {extra.rows} rows, after full batches of "
                f"{step.rows}. The {other.name} drops that remainder."
            )
            fix = "Keep the last batch in both runs, or drop it in both (drop_remainder)."
            return wording.finding(
                "data-values", "last batch", message, fix, _lines(pair, last, "Batch", "batching"), last + 1
            )
    return None


def _held_out(pair: Pair, index: int) -> str:
    return "".join(
        f" The {run.name}'s fit keeps its last rows out of training, for validation_split={split}."
        for run, step, _, _ in pair.sides(index)
        for split in [run.fit_argument(step, "validation_split")]
        if split not in (None, "0", "0.0")
    )


def _other_inputs(pair: Pair, index: int, own: list[Table], other: list[Table]) -> Finding:
    scale, last = rows.scale_of(other), pair.indices[-1]
    seen = [rows.all_inputs(run, max(run.steps)) for run in pair.runs]
    known = [rows.found_in(rows.all_inputs(run, last), seen[1 - side], scale) for side, run in enumerate(pair.runs)]
    now = [rows.found_in(rows.inputs_of(tables), seen[1 - side], scale) for side, tables in enumerate((own, other))]
    if known[0].all() and known[1].all():
        return _order(pair, index, "sees the same rows as the {}, in another order")
    strays = [len(np.unique(rows.all_inputs(run, last)[~found], axis=0)) for run, found in zip(pair.runs, known)]
    if max(strays) < len(own[0].rows) and not _same_rows_in_place(own, other) and min(map(np.mean, known)) > 0.5:
        return _order(pair, index, "sees the same rows as the {} in another order, but for a dropped remainder")
    if not any(_covers_an_epoch(run, seen[side], scale) for side, run in enumerate(pair.runs)):
        if known[0].any() and not _same_labels(own, other):
            return _order(pair, index, "draws from the same rows as the {}, as far as the logs go, in another order")
    elif _draws_with_replacement(own, other) and (known[0].all() or known[1].all()):
        return _order(pair, index, "draws the same rows as the {}, but one run samples them with replacement")
    if not (now[0].all() or now[1].all()) and (_same_labels(own, other) or not (now[0].any() or now[1].any())):
        return _changed_inputs(pair, index, own, other)
    side = int(known[1].mean() < known[0].mean())
    run, other_run = pair.runs[side], pair.runs[1 - side]
    message = (
        f"From step {index} the runs train on different rows: {np.count_nonzero(~known[side])} of the "
        f"{len(known[side])} that the {run.name} saw never reach the {other_run.name}.{_held_out(pair, index)}"
    )
    batches = [rows.tables_of(other_run.steps[at]) for at in (index - 1, index) if at in other_run.steps]
    if len(batches) == 2 and all(batches) and _same_inputs(*batches):
        message += f" The {other_run.name} gets the same batch again, as when an iterator is made anew for each step."
    fix = "Feed both runs the same rows: check splits, slices, filters, and where the iterator is made."
    return wording.finding(
        "data-values", "training rows", message, fix, _lines(pair, index, "", "batching", "order"), index
    )


def _covers_an_epoch(run: Run, seen: np.ndarray, scale: float) -> bool:
    """A run that was kept to its end has, unless it was told to stop early; so has one whose rows came again."""
    last = run.steps[max(run.steps)]
    cut_short = run.fit_argument(last, "steps_per_epoch") not in (None, "None") or _stages(run, last, "Take")
    return len(np.unique(seen, axis=0)) < 0.8 * len(seen) or bool(last.batches and not cut_short)


def _same_rows_in_place(own: list[Table], other: list[Table]) -> bool:
    """Whether the batches have the same labels, or begin alike: then rows were changed or left out, not moved."""
    first_rows = (rows.inputs_of(tables)[:1] for tables in (own, other))
    return _same_labels(own, other) or rows.same_rows(next(first_rows), next(first_rows), rows.scale_of(other))


def _draws_with_replacement(own: list[Table], other: list[Table]) -> bool:
    distinct = [len(np.unique(rows.inputs_of(tables), axis=0)) for tables in (own, other)]
    return distinct[0] != distinct[1]


def _same_labels(own: list[Table], other: list[Table]) -> bool:
    """Row by row, which other rows would hardly give by chance."""
    labels = [[table for table in tables if not table.is_input and np.ptp(table.rows)] for tables in (own, other)]
    return any(np.allclose(a.rows, b.rows) for a in labels[0] for b in labels[1] if a.rows.shape == b.rows.shape)


def _order(pair: Pair, index: int, what: str) -> Finding:
    message = f"The {pair.candidate.name} {what.format(pair.reference.name)}{f', from step {index} on' * bool(index)}."
    lines = _lines(pair, index, "Shuffle", "order")
    told = ""
    for run, step, _, _ in pair.sides(index):
        shuffles, fit = _stages(run, step, "Shuffle"), run.fit_at(step)
        if fit and fit.arguments.get("x") != "dataset" and fit.arguments.get("shuffle") != "False":
            default = "" if "shuffle" in fit.arguments else ", as shuffle=True is its default"
            told += f" The {run.name}'s fit shuffles in every epoch{default}."
            lines.insert(0, fit.location)
        elif shuffles:
            told += f" The {run.name}'s dataset has a shuffle with a buffer of {shuffles[0].size}."
        if _starts_with_one_class(run):
            told += f" The {run.name}'s first batches hold one class only."
    message += told or " One of them shuffles, sorts or slices its rows differently."
    fix = "Feed both runs one ordering: pass shuffle=False to fit, or shuffle with the same buffer and seed in both."
    return wording.finding("data-order", "order of the rows", message, fix, lines, index)


def _starts_with_one_class(run: Run) -> bool:
    batches = [rows.tables_of(run.steps[index]) for index in list(run.steps)[:2]]
    labels = [table.rows for tables in batches for table in tables[-1:] if not table.is_input]
    return len(labels) == 2 and len(labels[0]) > 3 and len(np.unique(np.concatenate(labels), axis=0)) == 1


def swapped_inputs(pair: Pair, index: int) -> Optional[Finding]:
    """A dict and a list order the same inputs differently, so this counts only where nothing else does."""
    own, other = ([table for table in rows.tables_of(step) if table.is_input] for step in pair.steps(index))
    if len(own) != len(other) or all(rows.same_rows(a.rows, b.rows, b.scale) for a, b in zip(own, other)):
        return None
    message = f"At step {index} the models get the same {len(own)} input tensors, but swapped among their inputs."
    lines = [call.called_at for step in pair.steps(index) for call in step.layers[:1]]
    fix = "Pass the inputs in the same order in both runs, or as a dict keyed by the names of the inputs."
    return wording.finding("data-values", "inputs", message, fix, [*lines, *_lines(pair, index, "Map")], index)


def _changed_inputs(pair: Pair, index: int, own: list[Table], other: list[Table]) -> Finding:
    pairs = [(a, b) for a, b in zip(own, other) if a.is_input and b.is_input]
    mine, theirs = next(((a, b) for a, b in pairs if not rows.same_rows(a.rows, b.rows, b.scale)), pairs[0])
    numbers = [wording.compared(pair, "inputs", _extent(mine), _extent(theirs))]
    draws = [
        [draw.location for forward in step.passes for draw in forward.draws if draw.feeds == "inputs"]
        + [stage.location for stage in _stages(run, step, "Map") if stage.draws]
        for run, step, _, _ in pair.sides(index)
    ]
    if all(draws) and not rows.linear_relation(mine, theirs):
        message = (
            f"Both runs make random changes to their inputs, such as noise, and at step {index} they draw differently."
        )
        fix = "Give the draws the same seed in both runs, or use tf.random.stateless_* with a seed made from the step."
        lines = [*wording.alternate(*draws)[:2], *wording.hints(pair, "seed", most=3)]
        return wording.finding("random-draws", "noise in the inputs", message, fix, lines, index, numbers)
    message = f"At step {index} the model's inputs have other values. {_relation(pair, 'inputs', mine, theirs)}"
    fix = "Prepare the inputs with the same code in both runs: the same scaling, normalization and augmentation."
    suspects = [*wording.alternate(*draws)[:1], *_lines(pair, index, "Map", "scaling", "values")]
    return wording.finding("data-values", "inputs", message, fix, suspects, index, numbers)


def _other_labels(pair: Pair, index: int, own: list[Table], other: list[Table]) -> Optional[Finding]:
    def without_partner(tables: list[Table], others: list[Table]) -> list[Table]:
        # Added to the inputs, a label matches only where it belongs to the same row.
        scale = max(table.scale for table in tables + others) + rows.scale_of(tables)
        anchors = [rows.inputs_of(side) if _same_inputs(own, other) else np.zeros(1) for side in (tables, others)]
        joined = [table.rows + anchors[1] for table in others if len(table.rows) == len(others[0].rows)]
        return [
            table
            for table in tables
            if not table.is_input and len(table.rows) == len(tables[0].rows)
            if not any(rows.same_rows(table.rows + anchors[0], partner, scale) for partner in joined)
        ]

    unmatched = [(a, b) for a in without_partner(own, other) for b in without_partner(other, own) if a.width == b.width]
    if not unmatched:
        return None
    mine, theirs = min(unmatched, key=lambda both: rows.linear_relation(*both) is None)
    weighted = any(
        run.fit_argument(s, name) for run, s, _, _ in pair.sides(index) for name in ("class_weight", "sample_weight")
    )
    if weighted and len(unmatched) == 1 and all(sum(not table.is_input for table in side) > 1 for side in (own, other)):
        return None
    message = f"At step {index} the inputs match, but the labels do not. {_relation(pair, 'labels', mine, theirs)}"
    topics = ["scaling", "values"]
    if rows.same_rows(mine.rows, theirs.rows, theirs.scale) or _are_reordered(
        pair, own.index(mine), other.index(theirs)
    ):
        message = (
            f"At step {index} the same inputs come with other labels: one run reorders its labels but not its inputs."
        )
        topics = ["order"]
    fix = "Prepare the labels with the same code in both runs, and keep each with its row."
    numbers = [wording.compared(pair, "labels", _extent(mine), _extent(theirs))]
    return wording.finding("data-values", "labels", message, fix, _lines(pair, index, "Map", *topics), index, numbers)


def _are_reordered(pair: Pair, *columns: int) -> bool:
    """Whether, over all steps, a tensor has the same rows in both runs."""
    found = []
    for run, column in zip(pair.runs, columns):
        batches = [rows.tables_of(run.steps[index]) for index in pair.indices]
        found.append(np.concatenate([tables[column].rows for tables in batches if len(tables) > column]))
    return rows.same_rows(found[0], found[1], float(np.abs(found[1]).max()))


def _relation(pair: Pair, noun: str, own: Table, other: Table) -> str:
    mine, theirs = f"The {pair.candidate.name}'s {noun}", f"the {pair.reference.name}'s"
    if own.width != other.width:
        return f"{mine} have shape {own.shape}, and {theirs} {other.shape}."
    relation = rows.linear_relation(own, other)
    if relation is None:
        return (
            f"{mine} range from {own.low:.4g} to {own.high:.4g}, and {theirs} from {other.low:.4g} to {other.high:.4g}."
        )
    if abs(relation[0] - 1) < 1e-3:
        return f"{mine} are {theirs} shifted by {own.low - other.low:.4g}."
    return f"{mine} are on another scale: {wording.times(relation[0])} {theirs}{', and shifted' * relation[1]}."


def _extent(table: Table) -> str:
    return f"{table.shape}, {table.low:.4g} to {table.high:.4g}"
