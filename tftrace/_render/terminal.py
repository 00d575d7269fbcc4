"""Prints a report as text."""

import os
import textwrap
from typing import TextIO

from tftrace._explain.explanation import Explanation, Gap
from tftrace._explain.finding import DIVERGENCE, NOTE, WARNING, Finding, lines_with_owners
from tftrace._log.events import Location
from tftrace._render import text

WIDTH = 100
_SOURCE_WIDTH = 200
_STYLES = {DIVERGENCE: "1;31", WARNING: "1;33", NOTE: "1;36", "strong": "1", "frame": "34", "fix": "1;32"}


class Painter:
    """Puts terminal colours around words, or leaves them plain."""

    def __init__(self, colour: bool) -> None:
        self._colour = colour

    def __call__(self, style: str, words: str) -> str:
        return f"\x1b[{_STYLES[style]}m{words}\x1b[0m" if self._colour else words


def wants_colour(stream: TextIO) -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb" and stream.isatty()


def render_explanation(explanation: Explanation, *, colour: bool = False) -> str:
    paint = Painter(colour)
    headline = "\n".join(paint("strong", line) for line in wrapped(explanation.headline))
    footer = wrapped(explanation.summary)
    for gap in explanation.unchecked:
        footer += _labelled("unchecked:", _gap_text(gap), paint, WARNING, indent="")
    return "\n\n".join(
        [headline, *(_finding(finding, paint) for finding in explanation.findings_in_full), "\n".join(footer)]
    )


def _gap_text(gap: Gap) -> str:
    return f"{gap} ({text.place(gap.location)})" if gap.location else str(gap)


def remarks_on(finding: Finding) -> list[str]:
    remarks = []
    if finding.confirmed:
        remarks.append("confirmed")
    if finding.step:
        remarks.append(f"from step {finding.step}")
    return remarks


def wrapped(words: str, first: str = "", rest: str = "") -> list[str]:
    """Wraps text to `WIDTH` without splitting a name. Line breaks in `words` are kept, and indented."""
    lines: list[str] = []
    for paragraph in words.split("\n"):
        lines += textwrap.wrap(
            text.printable(paragraph),
            WIDTH,
            initial_indent=rest if lines else first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines


def columns(rows: list[tuple[str, ...]], indent: str) -> list[str]:
    """Lines up the cells of rows in columns."""
    cells = [[text.printable(cell) for cell in row] for row in rows]
    # One very long cell should not push every other row off the screen.
    widths = [min(max(map(len, column)), WIDTH // 2) for column in zip(*cells)]
    return [(indent + "   ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def _finding(finding: Finding, paint: Painter) -> str:
    title = paint(finding.severity, text.printable(f"{finding.severity}[{finding.kind}]"))
    lines = [", ".join([title, *remarks_on(finding)])]
    for line, owner in lines_with_owners(finding):
        lines += _source("-->" if line is finding.location else ":::", line, owner, paint)
    lines += wrapped(finding.message, "  ", "  ")
    lines += _numbers(finding)
    if finding.proof:
        lines += _labelled("proof:", finding.proof, paint, "strong", indent="  ")
    return "\n".join(lines + _labelled("fix:", finding.fix, paint, "fix", indent="  "))


def _numbers(finding: Finding) -> list[str]:
    """Prints both sides' numbers beside each other where that fits, and otherwise one above the other."""
    lines = columns(list(finding.numbers), "  ")
    if all(len(line) <= WIDTH for line in lines):
        return lines
    return columns([row for what, one, other in finding.numbers for row in ((what, one), ("", other))], "  ")


def _source(arrow: str, location: Location, owner: str, paint: Painter) -> list[str]:
    where = f"{text.place(location)} ({owner})" if owner else text.place(location)
    lines = [f"  {paint('frame', arrow)} {text.printable(where)}"]
    for line in location.source.splitlines():
        lines.append(f"   {paint('frame', '|')}  {text.printable(text.shortened(line, _SOURCE_WIDTH))}")
    return lines


def _labelled(label: str, words: str, paint: Painter, style: str, indent: str) -> list[str]:
    lines = wrapped(words, f"{indent}{label} ", f"{indent}  ")
    return [line.replace(label, paint(style, label), 1) for line in lines[:1]] + lines[1:]
