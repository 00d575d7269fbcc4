"""Takes out the findings that the user has declared intended."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple, Optional

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import KINDS, Finding, first_divergence, lines_of
from tftrace._explain.wording import plural
from tftrace._log.disk.privacy import IGNORE_COMMENT
from tftrace._log.events import Location

_RULE = re.compile(r"(?P<kind>[^@]*)(?:@(?P<file>.+):(?P<line>[0-9]{1,9}))?")


class IgnoreRule(NamedTuple):
    """Names a kind to ignore, anywhere or on one line."""

    kind: str
    file: Optional[str] = None
    line: int = 0


def parse_rules(ignore: Iterable[str]) -> tuple[IgnoreRule, ...]:
    """Reads an `ignore` argument, whose items are "kind" or "kind@file:line"."""
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a list of strings such as 'retracing', not {type(ignore).__name__}")
    return tuple(map(_parse_rule, [ignore] if isinstance(ignore, str) else ignore))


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
    if close:
        return f"there is no kind {kind!r}; did you mean {close[0]!r}?"
    return f"there is no kind {kind!r}; kinds: {', '.join(KINDS)}"


def silence(explanation: Explanation, rules: tuple[IgnoreRule, ...] = ()) -> Explanation:
    """Returns the explanation without the findings that a rule or an ignore comment names."""
    kept = tuple(finding for finding in explanation.findings if not _is_silenced(finding, rules))
    silenced = len(explanation.findings) - len(kept)
    return dataclasses.replace(
        explanation,
        findings=kept,
        unchecked=(*explanation.unchecked, *dict.fromkeys(_misspelt_comments(kept))),
        silenced=explanation.silenced + silenced,
        headlines=_headlines(explanation.headlines, kept, silenced),
    )


def _is_silenced(finding: Finding, rules: tuple[IgnoreRule, ...]) -> bool:
    places = lines_of(finding)
    if any(finding.kind in _kinds_in_comment(place) for place in places):
        return True
    return any(rule.kind == finding.kind and _covers(rule, places) for rule in rules)


def _kinds_in_comment(place: Location) -> list[str]:
    return [kind for listed in IGNORE_COMMENT.findall(place.source) for kind in listed.replace(",", " ").split()]


def _covers(rule: IgnoreRule, places: list[Location]) -> bool:
    if rule.file is None:
        return True
    return any(place.line == rule.line and _same_file(place.file, rule.file) for place in places)


def _same_file(recorded: str, wanted: str) -> bool:
    """Compares only the last components of two paths, so that a path from a report matches on any machine."""
    whole, tail = (PurePosixPath(path.replace("\\", "/")).parts for path in (recorded, wanted))
    tail = tuple(part for part in tail if part != "..")
    return bool(tail) and whole[-len(tail) :] == tail


def _misspelt_comments(findings: tuple[Finding, ...]) -> Iterator[Gap]:
    for finding in findings:
        for place in lines_of(finding):
            for kind in _kinds_in_comment(place):
                if kind not in KINDS:
                    yield Gap(f"the ignore comment at {place}", f"it silences nothing: {_unknown(kind)}")


def _headlines(before: Headlines, kept: tuple[Finding, ...], silenced: int) -> Headlines:
    """Rewrites the headlines, since the earlier ones may describe a finding that is now gone."""
    if not silenced:
        return before
    aside = f"{silenced} {plural('silenced finding', silenced)}"
    first = first_divergence(kept)
    diverge = f"Divergence found: {first.kind} ({first.subject}), besides {aside}." if first else ""
    return dataclasses.replace(before, agree=f"No divergence found, apart from {aside}.", diverge=diverge)
