"""Formats the names, numbers and paths that every view shares."""

import os
import re
import sys
from typing import Optional

from tftrace._log.events import Location, Shape

# All that comes before a library's name in the path of one of its files. The log may be from another machine.
_BEFORE_PACKAGE = re.compile(
    r".*[/\\](?:site|dist)-packages[/\\]|.*[/\\](?=(?:tf_)?keras[/\\]src[/\\]|tensorflow[/\\]python[/\\])"
)


def printable(text: str) -> str:
    """Spells out control and direction characters, so that text from a log cannot act on a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text.replace("\t", "    "))


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def number(value: Optional[float]) -> str:
    return "None" if value is None else f"{value:.4g}"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def shape(sizes: Shape) -> str:
    return "unknown" if sizes is None else str(sizes)


def place(location: Optional[Location]) -> str:
    """Returns `file:line`, with the shortest name that finds the file from here, or from its library's name on."""
    if location is None:
        return ""
    install_folder = _BEFORE_PACKAGE.match(location.file)
    if install_folder:
        return f"{location.file[install_folder.end() :]}:{location.line}"
    return f"{_cell_name(location.file) or short_path(location.file)}:{location.line}"


def short_path(file: str) -> str:
    try:
        return min(file, os.path.relpath(file), key=len) if os.path.isabs(file) else file
    except (OSError, ValueError):  # the directory is gone, or is on another drive
        return file


def _cell_name(file: str) -> Optional[str]:
    """Returns what IPython's own tracebacks call a cell, whose file name means nothing to its author."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(file)
    return " ".join(label) if label else None
