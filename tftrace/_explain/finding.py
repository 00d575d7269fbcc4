"""Defines a finding, and the helpers that build one and choose its lines."""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, NewType, Optional

from tftrace._log.events import Location
from tftrace._log.kinds import Kind

DIVERGENCE, WARNING, NOTE = SEVERITIES = ("divergence", "warning", "note")
KINDS = tuple(kind.value for kind in Kind)
# The kinds that comparing two runs can give, in the order of `Kind`.
TWO_RUN_KINDS = (*KINDS[KINDS.index(Kind.INITIAL_WEIGHTS.value) :], Kind.UNEXPLAINED.value)
# Marks the wording of a fix. For one that no test applies, tests/kinds/test_fixes.py fails, or for two runs
# tests/two_runs/test_every_fix_is_applied.py.
Fix = NewType("Fix", str)
Lines = Iterable[Optional[Location]]
MOST_LINES = 5
# What was measured, the candidate's value and the reference's.
NumbersRow = tuple[str, str, str]
# For `proof`: the cause follows from a rule or by elimination, and was not itself seen.
SUSPECT = None


@dataclass(frozen=True)
class Finding:
    """A finding is one cause, as a report gives it. One without a proof is a suspect."""

    kind: str
    severity: str
    subject: str
    message: str
    fix: str
    location: Optional[Location] = None
    related: tuple[Location, ...] = ()
    # Follows from `proof`.
    confirmed: bool = False
    # The first step at which the cause shows, where that is known.
    step: Optional[int] = None
    # Rows of (what, one side, the other side), such as ("loss", "eager 1.5", "graph 1.7").
    numbers: tuple[tuple[str, str, str], ...] = ()
    # What was run or measured, and what came of it.
    proof: Optional[str] = None
    # For two runs: whose line `location` is, and then each of `related`. Empty where that is not known.
    owners: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.proof is not None:
            object.__setattr__(self, "confirmed", True)


class FindingText(NamedTuple):
    """Holds what is said about one cause in two runs, before its step and proof are known.

    The likeliest line comes first.
    """

    kind: Kind
    subject: str
    message: str
    fix: Fix
    lines: list[Optional[Location]]

    def finding(self, step: Optional[int], proof: Optional[str], numbers: Iterable[NumbersRow] = ()) -> Finding:
        """Completes the text to a divergence. `proof` is as for `make_finding`."""
        return make_finding(
            self.kind, self.subject, self.message, self.fix, self.lines, step, proof=proof, numbers=numbers
        )


def make_finding(
    kind: Kind,
    subject: str,
    message: str,
    fix: Fix,
    lines: Lines,
    step: Optional[int],
    *,
    proof: Optional[str],
    numbers: Iterable[NumbersRow] = (),
    severity: str = DIVERGENCE,
) -> Finding:
    """Builds a finding from lines that may repeat or be None, the likeliest first.

    `proof` says what was measured and what came of it, or is `SUSPECT`.
    """
    shown = alternate(lines)[:MOST_LINES]
    return Finding(
        kind=kind.value,
        severity=severity,
        subject=subject,
        message=message,
        fix=fix,
        location=shown[0] if shown else None,
        related=tuple(shown[1:]),
        step=step,
        numbers=tuple(numbers),
        proof=proof,
    )


def lines_with_owners(finding: Finding) -> list[tuple[Location, str]]:
    """Returns each line of a finding with the name of its run, which is empty where that is not known."""
    owners = itertools.chain(finding.owners, itertools.repeat(""))
    return list(zip(lines_of(finding), owners))


def lines_of(finding: Finding) -> list[Location]:
    """Returns the finding's main line, if it has one, and then its related lines."""
    return [line for line in (finding.location, *finding.related) if line is not None]


def place_of(line: Optional[Location]) -> Optional[tuple[str, int]]:
    """Returns the file and number of a line, which identify it even in a log that was saved without its source."""
    return None if line is None else (line.file, line.line)


def alternate(*groups: Lines) -> list[Location]:
    """Interleaves groups of lines: the first of each group, then the second, with no line twice."""
    distinct: dict[object, Location] = {}
    for line in itertools.chain.from_iterable(itertools.zip_longest(*groups)):
        if line is not None:
            distinct.setdefault((place_of(line), line.source), line)
    return list(distinct.values())


def with_lines(finding: Finding, shown: Lines) -> Finding:
    """Returns the finding with other lines. Those that it already had keep their owners."""
    owners, kept = dict(lines_with_owners(finding)), alternate(shown)[:MOST_LINES]
    marks = tuple(owners.get(line, "") for line in kept)
    return dataclasses.replace(finding, location=next(iter(kept), None), related=tuple(kept[1:]), owners=marks)


def first_divergence(findings: Iterable[Finding]) -> Optional[Finding]:
    """Returns the first finding whose severity is a divergence, or None."""
    return next(iter(divergences_in(findings)), None)


def divergences_in(findings: Iterable[Finding]) -> list[Finding]:
    """Returns the findings whose severity is a divergence."""
    return [finding for finding in findings if finding.severity == DIVERGENCE]


def related_lines(location: Optional[Location], *places: Optional[Location]) -> tuple[Location, ...]:
    """Returns up to four distinct lines to show beside a finding's main line."""
    return tuple(dict.fromkeys(place for place in places if place and place != location))[:4]
