"""Takes out the findings that the user has declared intended."""

import dataclasses
import difflib
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple, Optional

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import DIVERGENCE, KINDS, Finding
from tftrace._log.disk.privacy import IGNORE_COMMENT
from tftrace._log.events import Location

_RULE = re.compile(r"(?P<kind>[^@]*)(?:@(?P<file>.+):(?P<line>[0-9]{1,9}))?")


class IgnoreRule(NamedTuple):
    """One item of `ignore`: a kind, anywhere or on one line."""

    kind: str
    file: Optional[str] = None
    line: int = 0


def parse_rules(ignore: Iterable[str]) -> tuple[IgnoreRule, ...]:
    """Reads an `ignore` argument, whose items are "kind" or "kind@file:line"."""
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a list of strings such as 'retracing', not {type(ignore).__name__}")
    return tuple(map(_parse_rule, [ignore] if isinstance(ignore, str) else ignore))


def silence(explanation: Explanation, rules: tuple[IgnoreRule, ...] = ()) -> Explanation:
    kept = tuple(finding for finding in explanation.findings if not _is_silenced(finding, rules))
    misspelt = dict.fromkeys(
        Gap(f"the ignore comment at {place}", f"it silences nothing: {_unknown(kind)}")
        for finding in kept
        for place in _places(finding)
        for kind in _kinds_in_comment(place)
        if kind not in KINDS
    )
    count = len(explanation.findings) - len(kept)
    return dataclasses.replace(
        explanation,
        findings=kept,
        unchecked=(*explanation.unchecked, *misspelt),
        silenced=explanation.silenced + count,
        headlines=_headlines(explanation.headlines, kept, count),
    )


def _parse_rule(text: str) -> IgnoreRule:
    if not isinstance(text, str):
        raise TypeError(f"each item of ignore must be a string such as 'retracing', not {type(text).__name__}")
    match = _RULE.fullmatch(text)
    if not match:
        raise ValueError(f"cannot ignore {text!r}: write a kind, or kind@file:line such as stale-state@train.py:14")
    if match["kind"] not in KINDS:
        raise ValueError(f"cannot ignore {text!r}: {_unknown(match['kind'])}")
    return IgnoreRule(match["kind"], match["file"], int(match["line"] or 0))


def _unknown(kind: str) -> str:
    close = difflib.get_close_matches(kind, KINDS, n=1)
    return f"there is no kind {kind!r}; " + (f"did you mean {close[0]!r}?" if close else f"kinds: {', '.join(KINDS)}")


def _is_silenced(finding: Finding, rules: tuple[IgnoreRule, ...]) -> bool:
    places = _places(finding)
    if any(finding.kind in _kinds_in_comment(place) for place in places):
        return True
    return any(
        rule.file is None or any(place.line == rule.line and _same_file(place.file, rule.file) for place in places)
        for rule in rules
        if rule.kind == finding.kind
    )


def _places(finding: Finding) -> list[Location]:
    return [place for place in (finding.location, *finding.related) if place is not None]


def _kinds_in_comment(place: Location) -> list[str]:
    return [kind for listed in IGNORE_COMMENT.findall(place.source) for kind in listed.replace(",", " ").split()]


def _same_file(recorded: str, wanted: str) -> bool:
    """Compares the last components, so that a path as a report prints it matches on any machine."""
    whole, tail = (PurePosixPath(path.replace("\\", "/")).parts for path in (recorded, wanted))
    tail = tuple(part for part in tail if part != "..")
    return bool(tail) and whole[-len(tail) :] == tail


def _headlines(before: Headlines, kept: tuple[Finding, ...], silenced: int) -> Headlines:
    """The earlier words may describe a finding that is now gone."""
    if not silenced:
        return before
    aside = f"{silenced} silenced finding{'s' if silenced > 1 else ''}"
    first = next((finding for finding in kept if finding.severity == DIVERGENCE), None)
    diverge = f"Divergence found: {first.kind} ({first.subject}), besides {aside}." if first else ""
    return dataclasses.replace(before, agree=f"No divergence found, apart from {aside}.", diverge=diverge)
