"""Picks the lines of the two programs that a finding shows. Nothing here may decide what the finding is."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.training import Step, TrainingRun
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
            distinct.setdefault(place_of(line), line)
    return list(distinct.values())


def own_hints(run: TrainingRun, other: TrainingRun, *topics: str) -> list[Location]:
    """The lines on these topics that the other run does not have word for word."""
    shared = {line.source for lines in other.hints.values() for line in lines}
    return [line for topic in topics for line in run.hints.get(topic, ()) if line.source not in shared]


def hints(pair: Pair, *topics: str, most: int = 2) -> list[Location]:
    """Lines on these topics from both runs in turn."""
    candidate, reference = pair.runs
    found = alternate(own_hints(candidate, reference, *topics), own_hints(reference, candidate, *topics))
    if not found and _shares_code(pair):
        found = alternate([line for topic in topics for line in candidate.hints.get(topic, ())])
    return found[:most]


def _shares_code(pair: Pair) -> bool:
    """Both runs train at one line, so they can differ only in what they pass to it."""
    own, other = training_lines(pair, pair.indices[0])
    return own is not None and own == other


def with_callers(pair: Pair, finding: Finding) -> Finding:
    """Adds the calls that tell two runs of the same code apart."""
    if finding.location is None or not _shares_code(pair):
        return finding
    candidate, reference = pair.runs
    callers = alternate(own_hints(candidate, reference, "callers")[:1], own_hints(reference, candidate, "callers")[:1])
    kept = finding.related[: MOST_LINES - 1 - len(callers)]
    shown = alternate([finding.location, *kept, *callers, *finding.related])
    return dataclasses.replace(finding, related=tuple(shown[1:MOST_LINES]))


def training_line(side: Side) -> Optional[Location]:
    """The call of `fit`, or of the tape's `gradient`."""
    return side.fit.location if side.fit else side.step.gradient_line


def training_lines(pair: Pair, index: int) -> list[Optional[Location]]:
    return [training_line(side) for side in pair.sides(index)]


def loss_lines(side: Side) -> list[Location]:
    """Where the loss is written, last line first; then where it is chosen and differentiated."""
    written = [op.location for forward in side.step.passes for op in reversed(forward.loss_ops)]
    fit = side.fit
    if fit is not None:
        # Keras's own ops are placed at the call of fit.
        written = [line for line in written if place_of(line) != place_of(fit.location)]
        written.append(fit.compiled_at)
    return alternate([*differing_first(side, written), side.step.gradient_line])


def differing_terms(pair: Pair, index: int) -> list[Location]:
    """A term that depends on a variable whose gradient agrees is right. Empty unless that clears some term."""
    distances = pair.gradient_distances(index)
    norms = pair.norm_pairs(index)
    agreeing = [key for key, distance in distances.items() if distance <= pair.tolerance and all(norms[key])]
    found = []
    for side, cleared in zip(pair.sides(index), (set(agreeing), {pair.matched[key] for key in agreeing})):
        terms = [term for forward in side.step.passes for term in forward.terms]
        left = [term.location for term in terms if cleared.isdisjoint(term.variables)]
        # Keras's own ops are placed at the call of fit.
        written = [line for line in left if place_of(line) != place_of(training_line(side))]
        found.append(written if len(left) < len(terms) else [])
    return alternate(*found)


def differing_first(side: Side, written: Lines) -> list[Optional[Location]]:
    """Of a loss with several terms, the lines whose ops and words the other run's loss has too come last."""
    own, other = _ops_by_line(side.step), _ops_by_line(side.other_step)
    words = {line.source for line in other if line is not None}

    def has_counterpart(line: Optional[Location]) -> tuple[bool, bool]:
        return (line in own and own[line] in other.values(), line is not None and line in own and line.source in words)

    return sorted(written, key=has_counterpart)


def _ops_by_line(step: Step) -> dict[Optional[Location], list[tuple[str, int]]]:
    """The type of each op, and the rank of its result."""
    found: dict[Optional[Location], list[tuple[str, int]]] = {}
    for op in step.loss_ops:
        found.setdefault(op.location, []).append((op.type, len(op.shape or ())))
    return found
