"""Picks the lines of the two programs that a finding shows, and says whose each is."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Optional

from tftrace._explain.finding import MOST_LINES, Finding, alternate, lines_with_owners, place_of, with_lines
from tftrace._explain.two_runs.logs.pair import RunPair, Side
from tftrace._explain.two_runs.logs.steps import LoggedStep, TrainingRun
from tftrace._log.comparison import Assignment, Pipeline, Stage
from tftrace._log.events import Location


def only_in(run: TrainingRun, other: TrainingRun, topic: str) -> list[Location]:
    """Returns the lines on this topic that the other run does not have word for word."""
    shared = {line.source for line in other.hints.get(topic, ())}
    return [line for line in run.hints.get(topic, ()) if line.source not in shared]


def assigning(assignments: Iterable[Assignment], keys: Iterable[int]) -> list[Location]:
    """Returns the lines that assigned any of these variables."""
    wanted = set(keys)
    return [each.location for each in assignments if not wanted.isdisjoint(each.variables)]


def with_callers(pair: RunPair, finding: Finding) -> Finding:
    """Adds the calling lines where both runs train at one line, since they then differ in what they pass to it."""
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
    """Returns the call of `fit`, or of the tape's `gradient`."""
    return side.fit.location if side.fit else side.step.gradient_line


def training_lines(pair: RunPair, index: int) -> list[Optional[Location]]:
    return [training_line(side) for side in pair.sides(index)]


def as_written(side: Side, line: Optional[Location]) -> Optional[Location]:
    """Returns the call of `compile` in place of that of `fit`, at which the compiled loss and optimizer run."""
    fit = side.fit
    if fit and fit.compiled_at and place_of(line) == place_of(fit.location):
        return fit.compiled_at
    return line


def loss_lines(side: Side) -> list[Location]:
    """Returns the lines of the loss, last first, and then the line that differentiates it."""
    written = [as_written(side, op.location) for forward in side.step.passes for op in reversed(forward.loss_ops)]
    return alternate([*written, side.step.gradient_line])


def with_owners(pair: RunPair, findings: list[Finding]) -> list[Finding]:
    """Marks each line with the run whose log has it, unless the finding has marked it already."""
    marked = []
    for finding in findings:
        owners = []
        for line, owner in lines_with_owners(finding):
            names = [run.name for run in pair.runs if (place_of(line), line.source) in run.lines]
            owners.append(owner or owner_among(names))
        marked.append(dataclasses.replace(finding, owners=tuple(owners)))
    return marked


def pipeline_stages(run: TrainingRun, step: LoggedStep, word: str) -> list[Stage]:
    """Returns the stages of the user's pipelines whose class has the word in its name.

    The pipeline that `fit` builds for arrays is not the user's.
    """
    if run.fit_argument(step, "x") in ("arrays", "generator"):
        return []
    return [stage for pipeline in run.of(Pipeline) for stage in pipeline.stages if word in stage.name]


def data_lines(pair: RunPair, index: int, word: str) -> list[Optional[Location]]:
    """Returns the lines with which only one run makes its batches, and then the line at which each takes them.

    The stages of a pipeline whose class has `word` in its name come first.
    """
    sides = pair.sides(index)
    taking = [feeding_line(side) for side in sides]
    found = []
    for side in sides:
        own = [line for line in _stage_lines(side, word) if line not in _stage_lines(side.opposite, word)]
        own += [line for line in side.batches_from if line not in side.opposite.batches_from]
        own += [line for line in only_in(side.run, side.other, "data") if line not in taking]
        found.append(own)
    shared = _stage_lines(sides[0], word) if word and not any(found) else []
    return [*alternate(*found, shared)[:3], *taking]


def _stage_lines(side: Side, word: str) -> list[Optional[Location]]:
    return [stage.location for stage in pipeline_stages(side.run, side.step, word)]


def feeding_line(side: Side) -> Optional[Location]:
    """Returns the call of `fit`, or the loop that the step is in."""
    if side.fit:
        return side.fit.location
    loops = (line for line in side.run.hints.get("data", ()) if line.source.startswith("for "))
    return next(loops, side.step.gradient_line)


def owner_among(names: Collection[str]) -> str:
    """Returns the mark for a line that these runs have: the one run's name, "both runs", or nothing."""
    return "both runs" if len(names) > 1 else "".join(names)
