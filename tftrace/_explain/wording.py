"""Puts lines, counts and lists into words."""

import re
from collections.abc import Iterable
from typing import Optional

from tftrace._log.comparison import VariableInfo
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


def sentences(*parts: Optional[str]) -> str:
    """Joins those that are not empty."""
    return " ".join(filter(None, parts))


def few_names(names: Iterable[str]) -> str:
    """Up to four, or three and a count, with none twice."""
    distinct = list(dict.fromkeys(names))
    return listed(distinct, most=4 if len(distinct) <= 4 else 3)


def percent(share: float) -> str:
    value = 100 * share
    return f"{value:.0f}%" if value >= 10 else f"{value:.2g}%"


def times(factor: float) -> str:
    """Such as "12 times" or "0.125 times (1/8)"."""
    if 0 < factor < 0.7 and abs(1 / factor - round(1 / factor)) < 2e-3 / factor:
        return f"{factor:.3g} times (1/{round(1 / factor)})"
    if abs(factor - round(factor)) < 1e-3 * factor:
        return f"{round(factor)} times"
    return f"{factor:.3g} times"


def short_name(variable: VariableInfo) -> str:
    return "/".join(variable.name.split("/")[-2:])


def without_number(name: str) -> str:
    """Keras numbers the names of its layers and metrics through a whole process."""
    return re.sub(r"(_\d+)+$", "", name)
