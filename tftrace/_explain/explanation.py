"""Defines what an explanation found and could not check, and derives the verdict and the headline from that."""

import enum
from dataclasses import dataclass
from typing import Optional

from tftrace._explain.finding import WARNING, Finding, divergences_in
from tftrace._explain.wording import count
from tftrace._log.events import Location
from tftrace._log.same_step import ShownOp


class Verdict(enum.Enum):
    """Says whether the two sides agree, diverge, or could not be told apart."""

    AGREE = "agree"
    DIVERGE = "diverge"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Gap:
    """Describes something that could not be checked."""

    subject: str
    reason: str
    # Set where a divergence could hide in the gap, which rules out "agree": a sentence on what the user can do.
    remedy: Optional[str] = None
    location: Optional[Location] = None

    def __str__(self) -> str:
        return f"{self.subject}: {self.reason}"


@dataclass(frozen=True)
class Headlines:
    """Holds a headline for each verdict. `Explanation` picks the one that applies."""

    # Completes "Could not tell whether ...", as "graph and eager agree" does.
    question: str
    agree: str
    diverge: str
    # Set when the input holds nothing to judge; it is then the headline.
    nothing_to_judge: Optional[str] = None


@dataclass(frozen=True)
class LayerPoint:
    """Says how far one layer's output is from the other run's, and how far rounding could put it.

    Both are relative to the output's size.
    """

    name: str
    # None where the other run has no such tensor.
    error: Optional[float]
    allowed: float
    differs: bool


@dataclass(frozen=True)
class LayerChart:
    """Lists the errors of a model's layers, in the order in which the layers ran."""

    title: str
    points: tuple[LayerPoint, ...]


@dataclass(frozen=True)
class OpRow:
    """Pairs an op of one step with an op of the other. One is None where the other run has more ops."""

    own: Optional[ShownOp]
    other: Optional[ShownOp]
    differs: bool


@dataclass(frozen=True)
class OpChart:
    """Lists the ops of two steps side by side, up to where they part."""

    names: tuple[str, str]
    rows: tuple[OpRow, ...]


@dataclass(frozen=True)
class Explanation:
    """Holds everything that an explanation found, root cause first."""

    findings: tuple[Finding, ...]
    unchecked: tuple[Gap, ...]
    headlines: Headlines
    # A sentence that says how far the check went.
    coverage: str
    silenced: int = 0
    # Findings that most clean reports have, each with the sentence that the summary gives in its place.
    asides: tuple[tuple[Finding, str], ...] = ()
    layers: Optional[LayerChart] = None
    ops: Optional[OpChart] = None
    # The findings that can become a script.
    scriptable: tuple[Finding, ...] = ()

    @property
    def findings_in_full(self) -> list[Finding]:
        """Returns the findings that a report prints whole, and not as one sentence of its summary."""
        summarized = [finding for finding, _ in self.asides]
        return [finding for finding in self.findings if finding not in summarized]

    @property
    def summary(self) -> str:
        """Returns the closing paragraph of a report."""
        sentences = [self.coverage]
        sentences += [sentence for finding, sentence in self.asides if finding in self.findings]
        if self.silenced:
            sentences.append(f"Silenced {count(self.silenced, 'finding')}.")
        first = next((at for at, finding in enumerate(self.findings) if finding in self.scriptable), None)
        if first is not None:
            sentences.append(
                f"For a short script that shows the {self.findings[first].kind} finding, call "
                f'log.save_reproducer(report.findings[{first}], "bug.py"), or run `tftrace repro LOG -o bug.py`.'
            )
        return " ".join(sentences)

    @property
    def open_gaps(self) -> list[Gap]:
        """Returns the gaps in which a divergence could hide."""
        return [gap for gap in self.unchecked if gap.remedy is not None]

    @property
    def has_nothing_to_judge(self) -> bool:
        return self.headlines.nothing_to_judge is not None and self.verdict is not Verdict.DIVERGE

    @property
    def verdict(self) -> Verdict:
        if divergences_in(self.findings):
            return Verdict.DIVERGE
        if self.open_gaps or self.headlines.nothing_to_judge is not None:
            return Verdict.INCONCLUSIVE
        return Verdict.AGREE

    @property
    def headline(self) -> str:
        if self.verdict is Verdict.DIVERGE:
            return self.headlines.diverge
        if self.verdict is Verdict.AGREE:
            return self.headlines.agree
        if self.headlines.nothing_to_judge is not None:
            return self.headlines.nothing_to_judge
        first, *others = self.open_gaps
        more = ""
        if others:
            more = f" {len(others)} more of this sort {_is_or_are(len(others))} listed below."
        reason = first.reason.rstrip(".")
        opening = with_warnings(f"Could not tell whether {self.headlines.question}", self.findings)
        return f"{opening} A divergence could hide in {first.subject}: {reason}. {first.remedy}{more}"


def with_warnings(opening: str, findings: tuple[Finding, ...]) -> str:
    """Ends the first sentence of a report that has no divergence, so that no reader stops before its warnings."""
    warnings = sum(finding.severity == WARNING for finding in findings)
    if not warnings:
        return f"{opening}."
    return f"{opening}, but there {_is_or_are(warnings)} {count(warnings, 'warning')}."


def _is_or_are(number: int) -> str:
    return "is" if number == 1 else "are"
