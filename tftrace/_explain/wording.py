"""Turns evidence into a finding, given its sentences."""

from collections.abc import Iterable
from typing import Optional

from tftrace._explain.finding import DIVERGENCE, Finding
from tftrace._log.events import Location
from tftrace._log.evidence import Evidence


class Facts(dict):
    """A fact that a log lacks, because it was left out as private or is damaged, must not break the report."""

    def __missing__(self, key: str) -> str:
        return "?"


def facts_of(evidence: Evidence) -> Facts:
    return Facts(evidence.facts, subject=evidence.subject, function=evidence.function, line=quoted(evidence.location))


def finding_from(evidence: Evidence, message: str, fix: str, severity: str = DIVERGENCE) -> Finding:
    """`message` and `fix` are templates over the evidence's facts."""
    facts = facts_of(evidence)
    return Finding(
        evidence.kind,
        severity,
        evidence.subject,
        message.format_map(facts),
        fix.format_map(facts),
        evidence.location,
        evidence.related,
        evidence.confirmed,
        evidence.at_step,
        tuple((row.what, f"eager {row.eager}", f"graph {row.graph}") for row in evidence.differences),
    )


def from_table(evidence: Evidence, table: dict[str, tuple[str, str]], severity: str = DIVERGENCE) -> Finding:
    unknown = "A replay of {function} found a difference at {subject}.", "Open this log with a newer tftrace."
    return finding_from(evidence, *table.get(evidence.variant, unknown), severity)


def quoted(location: Optional[Location]) -> str:
    """A line as a sentence can name it."""
    if location is None:
        return "a line that is not known"
    code = location.source.split("  #")[0]
    return f"`{code}`" if 0 < len(code) <= 90 and not code.startswith("#") else f"line {location.line}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def others(location: Optional[Location], *places: Optional[Location]) -> tuple[Location, ...]:
    return tuple(dict.fromkeys(place for place in places if place and place != location))[:4]
