"""Picks the lines of the two programs that a finding shows, and says whose each is."""

import dataclasses
from collections.abc import Iterable
from typing import Optional

from tftrace._explain.finding import MOST_LINES, Finding, alternate, lines_with_owners, place_of, with_lines
from tftrace._explain.two_runs.logs.pair import RunPair, Side
from tftrace._explain.two_runs.logs.steps import TrainingRun, TrainingStep
from tftrace._log.comparison import Assignment, Stage
from tftrace._log.events import Location


def only_in(run: TrainingRun, other: TrainingRun, topic: str) -> list[Location]:
    """The lines on this topic that the other run does not have word for word."""
    shared = {line.source for line in other.hints.get(topic, ())}
    return [line for line in run.hints.get(topic, ()) if line.source not in shared]


def assigning(assignments: Iterable[Assignment], keys: Iterable[int]) -> list[Location]:
    wanted = set(keys)
    return [each.location for each in assignments if not wanted.isdisjoint(each.variables)]


def with_callers(pair: RunPair, finding: Finding) -> Finding:
    """Where both runs train at one line, they differ in what they pass to it, so the calls are shown too."""
    own, other = training_lines(pair, pair.indices[0])
    if finding.location is None or own is None or own != other:
        return finding
    candidate, reference = pair.runs
    callers = alternate(only_in(candidate, reference, "callers")[:1], only_in(reference, candidate, "callers")[:1])
    if finding.location == own:
        return with_lines(finding, [*callers, finding.location, *finding.related])
    kept = finding.related[: MOST_LINES - 1 - len(callers)]
    shown = alternate([finding.location, *kept, *callers, *finding.related])
    return with_lines(finding, shown)


def training_line(side: Side) -> Optional[Location]:
    """The call of `fit`, or of the tape's `gradient`."""
    return side.fit.location if side.fit else side.step.gradient_line


def training_lines(pair: RunPair, index: int) -> list[Optional[Location]]:
    return [training_line(side) for side in pair.sides(index)]


def as_written(side: Side, line: Optional[Location]) -> Optional[Location]:
    """The ops of the loss and the optimizer that `compile` was given run at the call of `fit`."""
    fit = side.fit
    is_at_fit = fit is not None and place_of(line) == place_of(fit.location)
    return (fit.compiled_at or line) if fit and is_at_fit else line


def loss_lines(side: Side) -> list[Location]:
    """Where the loss is written, last line first; then where it is differentiated."""
    written = [as_written(side, op.location) for forward in side.step.passes for op in reversed(forward.loss_ops)]
    return alternate([*written, side.step.gradient_line])


def with_owners(pair: RunPair, findings: list[Finding]) -> list[Finding]:
    """Marks each line with the run whose log has it, unless the finding has marked it already."""
    marked = []
    for finding in findings:
        owners = []
        for line, owner in lines_with_owners(finding):
            names = [run.name for run in pair.runs if (place_of(line), line.source) in run.lines]
            owners.append(owner or ("both runs" if len(names) > 1 else "".join(names)))
        marked.append(dataclasses.replace(finding, owners=tuple(owners)))
    return marked


def pipeline_stages(run: TrainingRun, step: TrainingStep, word: str) -> list[Stage]:
    """The stages of the user's own pipelines whose class has the word in its name. `fit` builds one for arrays."""
    if run.fit_argument(step, "x") in ("arrays", "generator"):
        return []
    return [stage for pipeline in run.pipelines for stage in pipeline.stages if word in stage.name]


def data_lines(pair: RunPair, index: int, word: str) -> list[Optional[Location]]:
    """The lines with which only one run makes its batches, a pipeline's first. Then where each takes them."""
    sides = pair.sides(index)
    staged = [[stage.location for stage in pipeline_stages(side.run, side.step, word)] for side in sides]
    yielded = [list(side.fit.batches_from if side.fit else ()) for side in sides]
    feeding = list(map(feeding_line, sides))
    found = []
    for side, at in zip(sides, (0, 1)):
        own = [line for each in (staged, yielded) for line in each[at] if line not in each[1 - at]]
        found.append([*own, *(line for line in only_in(side.run, side.other, "data") if line not in feeding)])
    shared = staged[0] if word and not any(found) else []
    return [*alternate(*found, shared)[:3], *feeding]


def feeding_line(side: Side) -> Optional[Location]:
    """The call of `fit`, or the loop that the step is in."""
    loops = (line for line in side.run.hints.get("data", ()) if line.source.startswith("for "))
    return training_line(side) if side.fit else next(loops, side.step.gradient_line)
