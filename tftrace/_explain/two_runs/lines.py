"""Picks the lines of the two programs that a finding shows, and says whose each is."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Optional

from tftrace._explain.finding import Finding, lines_with_owners
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._log.comparison import Assignment
from tftrace._log.events import Location

Lines = Iterable[Optional[Location]]
MOST_LINES = 5


def place_of(line: Optional[Location]) -> Optional[tuple[str, int]]:
    """What tells one line from another, also in a log that was saved without its source."""
    return None if line is None else (line.file, line.line)


def alternate(*groups: Lines) -> list[Location]:
    """The first of each group, then the second, with no line twice."""
    distinct: dict[object, Location] = {}
    for line in itertools.chain.from_iterable(itertools.zip_longest(*groups)):
        if line is not None:
            distinct.setdefault((place_of(line), line.source), line)
    return list(distinct.values())


def only_in(run: TrainingRun, other: TrainingRun, topic: str) -> list[Location]:
    """The lines on this topic that the other run does not have word for word."""
    shared = {line.source for line in other.hints.get(topic, ())}
    return [line for line in run.hints.get(topic, ()) if line.source not in shared]


def assigning(assignments: Iterable[Assignment], keys: Iterable[int]) -> list[Location]:
    wanted = set(keys)
    return [each.location for each in assignments if not wanted.isdisjoint(each.variables)]


def with_callers(pair: Pair, finding: Finding) -> Finding:
    """Where both runs train at one line, they differ in what they pass to it, so the calls are shown too."""
    own, other = training_lines(pair, pair.indices[0])
    if finding.location is None or own is None or own != other:
        return finding
    candidate, reference = pair.runs
    callers = alternate(only_in(candidate, reference, "callers")[:1], only_in(reference, candidate, "callers")[:1])
    if finding.location == own:
        return showing(finding, [*callers, finding.location, *finding.related])
    kept = finding.related[: MOST_LINES - 1 - len(callers)]
    shown = alternate([finding.location, *kept, *callers, *finding.related])
    return showing(finding, shown)


def showing(finding: Finding, shown: Lines) -> Finding:
    """The finding with other lines. Those that it had keep their owners."""
    owners, kept = dict(lines_with_owners(finding)), alternate(shown)[:MOST_LINES]
    marks = tuple(owners.get(line, "") for line in kept)
    return dataclasses.replace(finding, location=next(iter(kept), None), related=tuple(kept[1:]), owners=marks)


def training_line(side: Side) -> Optional[Location]:
    """The call of `fit`, or of the tape's `gradient`."""
    return side.fit.location if side.fit else side.step.gradient_line


def training_lines(pair: Pair, index: int) -> list[Optional[Location]]:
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


def with_owners(pair: Pair, findings: list[Finding]) -> list[Finding]:
    """Marks each line with the run whose log has it, unless the finding has marked it already."""
    marked = []
    for finding in findings:
        owners = []
        for line, owner in lines_with_owners(finding):
            names = [run.name for run in pair.runs if (place_of(line), line.source) in run.lines]
            owners.append(owner or ("both runs" if len(names) > 1 else "".join(names)))
        marked.append(dataclasses.replace(finding, owners=tuple(owners)))
    return marked
