"""What the stages on data share: the pipelines and lines that feed a run, and words for its tensors."""

from typing import Optional

from tftrace._explain.two_runs import lines, wording
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.training import Step, TrainingRun
from tftrace._log.comparison import Stage as PipelineStage
from tftrace._log.events import Location


def pipeline_stages(run: TrainingRun, step: Step, word: str) -> list[PipelineStage]:
    """The stages of the user's own pipelines whose class has the word in its name. `fit` builds one for arrays."""
    if run.fit_argument(step, "x") in ("arrays", "generator"):
        return []
    return [stage for pipeline in run.pipelines for stage in pipeline.stages if word in stage.name]


def data_lines(pair: Pair, index: int, word: str) -> list[Optional[Location]]:
    """The lines with which only one run makes its batches, a pipeline's first. Then where each takes them."""
    sides = pair.sides(index)
    staged = [[stage.location for stage in pipeline_stages(side.run, side.step, word)] for side in sides]
    yielded = [list(side.fit.batches_from if side.fit else ()) for side in sides]
    feeding = list(map(feeding_line, sides))
    found = []
    for side, at in zip(sides, (0, 1)):
        own = [line for each in (staged, yielded) for line in each[at] if line not in each[1 - at]]
        found.append([*own, *(line for line in lines.only_in(side.run, side.other, "data") if line not in feeding)])
    shared = staged[0] if word and not any(found) else []
    return [*lines.alternate(*found, shared)[:3], *feeding]


def feeding_line(side: Side) -> Optional[Location]:
    """The call of `fit`, or the loop that the step is in."""
    loops = (line for line in side.run.hints.get("data", ()) if line.source.startswith("for "))
    return lines.training_line(side) if side.fit else next(loops, side.step.gradient_line)


def held_out(pair: Pair, index: int) -> str:
    """A sentence for each run that keeps rows back for validation."""
    told = []
    for side in pair.sides(index):
        split = side.fit_argument("validation_split")
        if split not in (None, "0", "0.0"):
            told.append(f"The {side.run.name}'s fit keeps its last rows out of training, for validation_split={split}.")
    return wording.sentences(*told)
