"""What the stages on data share: the pipelines and lines that feed a run, and words for its tensors."""

from typing import Optional

from tftrace._explain.two_runs import lines, rows, wording
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.rows import Table
from tftrace._explain.two_runs.training import Step, TrainingRun
from tftrace._log.comparison import Stage as PipelineStage
from tftrace._log.events import Location


def pipeline_stages(run: TrainingRun, step: Step, word: str) -> list[PipelineStage]:
    """The stages of the user's own pipelines whose class has the word in its name. `fit` builds one for arrays."""
    if run.fit_argument(step, "x") in ("arrays", "generator"):
        return []
    return [stage for pipeline in run.pipelines for stage in pipeline.stages if word in stage.name]


def data_lines(pair: Pair, index: int, word: str, *topics: str) -> list[Optional[Location]]:
    """Pipeline stages that only one run has, then lines on these topics, then where each run takes its batches."""
    sides = pair.sides(index)
    own, other = ([stage.location for stage in pipeline_stages(side.run, side.step, word)] for side in sides)
    staged = lines.alternate([line for line in own if line not in other], [line for line in other if line not in own])
    yields, other_yields = (side.fit.batches_from if side.fit else () for side in sides)
    yielded = [line for line in (*yields, *other_yields) if (line in yields) != (line in other_yields)]
    suspects = lines.alternate([*staged[:2], *lines.hints(pair, *topics, most=4), *yielded])[:3]
    return [*suspects, *map(feeding_line, sides)]


def feeding_line(side: Side) -> Optional[Location]:
    """The call of `fit`, or the nearest loop above the gradient."""
    gradient = side.step.gradient_line
    if side.fit or gradient is None:
        return lines.training_line(side)
    above = [loop for loop in lines.own_hints(side.run, side.other, "loop") if loop.line <= gradient.line]
    return max(above, key=lambda loop: loop.line, default=gradient)


def held_out(pair: Pair, index: int) -> str:
    """A sentence for each run that keeps rows back for validation."""
    told = []
    for side in pair.sides(index):
        split = side.fit_argument("validation_split")
        if split not in (None, "0", "0.0"):
            told.append(f"The {side.run.name}'s fit keeps its last rows out of training, for validation_split={split}.")
    return wording.sentences(*told)


def relation(names: tuple[str, str], noun: str, own: Table, other: Table) -> str:
    """A sentence on how the candidate's tensor differs from the reference's."""
    mine, theirs = f"The {names[0]}'s {noun}", f"the {names[1]}'s"
    if own.width != other.width:
        return f"{mine} have shape {own.shape}, and {theirs} {other.shape}."
    rescaling = rows.linear_relation(own, other)
    if rescaling is None:
        return (
            f"{mine} range from {own.low:.4g} to {own.high:.4g}, and {theirs} from {other.low:.4g} to {other.high:.4g}."
        )
    if abs(rescaling.factor - 1) < 1e-3:
        return f"{mine} are {theirs} shifted by {own.low - other.low:.4g}."
    shift = ", and shifted" if rescaling.is_shifted else ""
    return f"{mine} are on another scale: {wording.times(rescaling.factor)} {theirs}{shift}."


def extents(names: tuple[str, str], noun: str, own: Table, other: Table) -> wording.Row:
    texts = [f"{table.shape}, {table.low:.4g} to {table.high:.4g}" for table in (own, other)]
    return noun, f"{names[0]} {texts[0]}", f"{names[1]} {texts[1]}"
