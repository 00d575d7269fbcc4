"""Puts lines, numbers, names and lists into words."""

import re
from collections.abc import Iterable
from typing import Optional

from tftrace._log.comparison import VariableInfo
from tftrace._log.events import Location


def quoted(location: Optional[Location]) -> str:
    """Returns a line's code in backticks, or its number where the code is missing or too long for a sentence."""
    if location is None:
        return "a line that is not known"
    code = location.source.split("  #")[0]
    return f"`{code}`" if 0 < len(code) <= 90 and not code.startswith("#") else f"line {location.line}"


def code_at(location: Optional[Location]) -> str:
    """Returns the text of a line, or its number where the log has no source."""
    if location is None:
        return "a line that is not known"
    return location.source if location.source and not location.source.startswith("#") else f"line {location.line}"


def figure(value: Optional[float], digits: int) -> str:
    """Formats a number. None stands for one that `omit` left out of the log."""
    return "<omitted>" if value is None else f"{value:.{digits}g}"


def count(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 step" or "1,200 steps"."""
    return f"{number:,} {plural(noun, number)}"


def plural(noun: str, number: int) -> str:
    """Returns the noun in the form that goes with the number."""
    return noun if number == 1 else f"{noun}s"


def listed(names: Iterable[str], most: int = 4) -> str:
    """Joins names as "a, b and c". Those beyond `most` are only counted."""
    names = list(names)
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    all_but_last = ", ".join(names[:-1])
    return " and ".join(filter(None, [all_but_last, *names[-1:]]))


def sentences(*parts: Optional[str]) -> str:
    """Joins the parts that are not empty with spaces."""
    return " ".join(filter(None, parts))


def few_names(names: Iterable[str]) -> str:
    """Lists up to four distinct names, or three and a count of the rest."""
    distinct = list(dict.fromkeys(names))
    return listed(distinct, most=4 if len(distinct) <= 4 else 3)


def percent(share: float) -> str:
    """Formats a share between 0 and 1 as a percentage."""
    value = 100 * share
    return f"{value:.0f}%" if value >= 10 else f"{value:.2g}%"


def times(factor: float) -> str:
    """Formats a factor as "12 times" or "0.125 times (1/8)"."""
    if 0 < factor < 0.7 and abs(1 / factor - round(1 / factor)) < 2e-3 / factor:
        return f"{factor:.3g} times (1/{round(1 / factor)})"
    if abs(factor - round(factor)) < 1e-3 * factor:
        return f"{round(factor)} times"
    return f"{factor:.3g} times"


def short_name(variable: VariableInfo) -> str:
    """Returns the last two parts of a variable's name, such as "dense/kernel"."""
    return "/".join(variable.name.split("/")[-2:])


def without_number(name: str) -> str:
    """Strips the number from a name such as "dense_3". Keras counts those through a whole process."""
    return re.sub(r"(_\d+)+$", "", name)
