"""One cause, in words."""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, NewType, Optional

from tftrace._log.events import Location
from tftrace._log.kinds import Kind

DIVERGENCE, WARNING, NOTE = SEVERITIES = ("divergence", "warning", "note")
KINDS = tuple(kind.value for kind in Kind)
ONE_RUN_KINDS = KINDS[: KINDS.index(Kind.INITIAL_WEIGHTS.value)]
TWO_RUN_KINDS = KINDS[len(ONE_RUN_KINDS) :]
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
    """One cause, as a report gives it. A finding without a proof is a suspect."""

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
    """What is said of one cause, however it was found. `lines` are in order of suspicion."""

    kind: Kind
    subject: str
    message: str
    fix: Fix
    lines: list[Optional[Location]]

    def finding(self, step: Optional[int], proof: Optional[str], numbers: Iterable[NumbersRow] = ()) -> Finding:
        return make_finding(
            self.kind, self.subject, self.message, self.fix, self.lines, step, proof=proof, numbers=numbers
        )


def lines_with_owners(finding: Finding) -> list[tuple[Location, str]]:
    shown = [line for line in (finding.location, *finding.related) if line is not None]
    return list(zip(shown, (*finding.owners, *[""] * len(shown))))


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


def with_lines(finding: Finding, shown: Lines) -> Finding:
    """The finding with other lines. Those that it had keep their owners."""
    owners, kept = dict(lines_with_owners(finding)), alternate(shown)[:MOST_LINES]
    marks = tuple(owners.get(line, "") for line in kept)
    return dataclasses.replace(finding, location=next(iter(kept), None), related=tuple(kept[1:]), owners=marks)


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
    """`lines` are in order of suspicion. `proof` says what was measured and what came of it, or is `SUSPECT`."""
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


def first_divergence(findings: list[Finding]) -> Optional[Finding]:
    return next((finding for finding in findings if finding.severity == DIVERGENCE), None)
