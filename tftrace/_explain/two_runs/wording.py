"""Builds findings: picks the lines to show, and puts numbers and names into words."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Optional

from tftrace._explain.finding import DIVERGENCE, Finding
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.run import Run, Step
from tftrace._log.events import Location, Shape

Lines = Iterable[Optional[Location]]
_MOST_LINES = 5


def finding(
    kind: str,
    subject: str,
    message: str,
    fix: str,
    lines: Lines,
    step: int,
    numbers: Iterable[tuple[str, str, str]] = (),
) -> Finding:
    """`lines` are in order of suspicion."""
    shown = alternate(lines)[:_MOST_LINES]
    first, related = next(iter(shown), None), tuple(shown[1:])
    return Finding(kind, DIVERGENCE, subject, message, fix, first, related, False, step, tuple(numbers))


def own_hints(run: Run, other: Run, *topics: str) -> list[Location]:
    """The lines on these topics that the other run does not have word for word."""
    shared = {line.source for lines in other.hints.values() for line in lines}
    return [line for topic in topics for line in run.hints.get(topic, ()) if line.source not in shared]


def hints(pair: Pair, *topics: str, most: int = 2) -> list[Location]:
    found = alternate(*(own_hints(run, other, *topics) for run, other in (pair.runs, pair.runs[::-1])))
    if not found and shares_code(pair):
        found = alternate([line for topic in topics for line in pair.candidate.hints.get(topic, ())])
    return found[:most]


def shares_code(pair: Pair) -> bool:
    """Both runs train at one line, so they can differ only in what they pass to it."""
    own, other = (training_line(run, step) for run, step, _, _ in pair.sides(pair.indices[0]))
    return own is not None and own == other


def with_callers(pair: Pair, found: Finding) -> Finding:
    """Adds the calls that tell two runs of the same code apart."""
    callers = [own_hints(run, other, "callers")[:1] for run, other in (pair.runs, pair.runs[::-1])]
    added = alternate(*callers) if shares_code(pair) and found.location else []
    lines = alternate([found.location, *found.related[: _MOST_LINES - 1 - len(added)], *added, *found.related])
    return dataclasses.replace(found, related=tuple(lines[1:_MOST_LINES]))


def alternate(*groups: Lines) -> list[Location]:
    """The first of each group, then the second, with no line twice."""
    distinct: dict[tuple[str, int], Location] = {}
    for line in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*groups))):
        distinct.setdefault((line.file, line.line), line)
    return list(distinct.values())


def training_line(run: Run, step: Step) -> Optional[Location]:
    fit = run.fit_at(step)
    return fit.location if fit else step.parts[0].gradient.site.location


def loss_lines(run: Run, step: Step) -> list[Location]:
    """Where the loss is written, last line first; then where it is chosen and differentiated."""
    fit = run.fit_at(step)
    written = [op.location for forward in step.passes for op in reversed(forward.loss_ops)]
    lines = [line for line in written if not (fit and fit.location and line and line.line == fit.location.line)]
    return alternate([*lines, fit.compiled_at if fit else None, step.parts[0].gradient.site.location])


def compared(pair: Pair, what: str, own: object, other: object) -> tuple[str, str, str]:
    texts = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in (own, other)]
    return what, f"{pair.candidate.name} {texts[0]}", f"{pair.reference.name} {texts[1]}"


def step_numbers(pair: Pair, index: int) -> list[tuple[str, str, str]]:
    """The losses, and the gradient that differs most."""
    own, other = pair.steps(index)
    rows = [] if own.loss is None or other.loss is None else [compared(pair, "loss", own.loss, other.loss)]
    gaps = pair.gradient_gaps(index)
    if gaps:
        key = max(gaps, key=gaps.__getitem__)
        rows.append(
            compared(
                pair, f"gradient norm of {short(pair.candidate.variables[key].name)}", *pair.norm_pairs(index)[key]
            )
        )
    return rows


def short(name: str) -> str:
    return "/".join(name.split("/")[-2:])


def listed(names: Iterable[str], most: int = 4) -> str:
    items = list(dict.fromkeys(names))
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def times(factor: float) -> str:
    """Such as "12 times" or "0.125 times (1/8)"."""
    if 0 < factor < 0.7 and abs(1 / factor - round(1 / factor)) < 2e-3 / factor:
        return f"{factor:.3g} times (1/{round(1 / factor)})"
    return f"{round(factor)} times" if abs(factor - round(factor)) < 1e-3 * factor else f"{factor:.3g} times"


def shape_text(shape: Shape, rows: Optional[int] = None) -> str:
    return str(tuple(rows if size is None else size for size in shape or ()))


def quoted(run: Run, lines: list[Location]) -> str:
    """A sentence that shows the first of the lines, where the log has its source."""
    code = re.sub(r"\s*#.*", "", lines[0].source) if lines else ""
    return f" The {run.name} has `{code}`." if code else ""
