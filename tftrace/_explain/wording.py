"""Puts lines, counts and lists into words."""

from collections.abc import Iterable
from typing import Optional

from tftrace._log.events import Location


def quoted(location: Optional[Location]) -> str:
    """A line as a sentence can name it."""
    if location is None:
        return "a line that is not known"
    code = location.source.split("  #")[0]
    return f"`{code}`" if 0 < len(code) <= 90 and not code.startswith("#") else f"line {location.line}"


def code_at(location: Optional[Location]) -> str:
    """The text of a line, or its number where the log has no source."""
    if location is None:
        return "a line that is not known"
    return location.source if location.source and not location.source.startswith("#") else f"line {location.line}"


def figure(value: Optional[float], digits: int) -> str:
    """None stands for a number that `omit` left out of the log."""
    return "<omitted>" if value is None else f"{value:.{digits}g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def others(location: Optional[Location], *places: Optional[Location]) -> tuple[Location, ...]:
    return tuple(dict.fromkeys(place for place in places if place and place != location))[:4]


def plainly(text: str) -> str:
    """Python calls a function without a name `<lambda>`."""
    return text.replace("<lambda>", "the lambda")
