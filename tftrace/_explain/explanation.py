"""What an explanation found and what it could not check. The verdict and the headline follow from these, here."""

import enum
from dataclasses import dataclass
from typing import Optional

from tftrace._explain.finding import DIVERGENCE, WARNING, Finding
from tftrace._explain.wording import count
from tftrace._log.events import Location
from tftrace._log.same_step import ShownOp


class Verdict(enum.Enum):
    """The answer to the question that was asked."""

    AGREE = "agree"
    DIVERGE = "diverge"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Gap:
    """Something that could not be checked."""

    subject: str
    reason: str
    # Set where a divergence could hide in the gap, which rules out "agree": a sentence on what the user can do.
    remedy: Optional[str] = None
    location: Optional[Location] = None

    def __str__(self) -> str:
        return f"{self.subject}: {self.reason}"


@dataclass(frozen=True)
class Headlines:
    """The words for each verdict. `Explanation` picks among them."""

    # Completes "Could not tell whether ...", as "graph and eager agree" does.
    question: str
    agree: str
    diverge: str
    # Set when the input holds nothing to judge; it is then the headline.
    nothing_to_judge: Optional[str] = None


@dataclass(frozen=True)
class LayerPoint:
    """How far one layer's output is from the other run's, and how far rounding could put it, relative to its size."""

    name: str
    # None where the other run has no such tensor.
    error: Optional[float]
    allowed: float
    differs: bool


@dataclass(frozen=True)
class LayerChart:
    """The layers of a model, in the order in which they ran."""

    title: str
    points: tuple[LayerPoint, ...]


@dataclass(frozen=True)
class OpRow:
    """An op of each of two steps. One is None where the other run has more ops."""

    own: Optional[ShownOp]
    other: Optional[ShownOp]
    differs: bool


@dataclass(frozen=True)
class OpChart:
    """The ops of two steps side by side, up to where they part."""

    names: tuple[str, str]
    rows: tuple[OpRow, ...]


@dataclass(frozen=True)
class Explanation:
    """Everything that an explanation found, root cause first."""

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
        return [finding for finding in self.findings if all(finding is not other for other, _ in self.asides)]

    @property
    def summary(self) -> str:
        sentences = [self.coverage, *(sentence for finding, sentence in self.asides if finding in self.findings)]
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
        """The gaps in which a divergence could hide."""
        return [gap for gap in self.unchecked if gap.remedy is not None]

    @property
    def has_nothing_to_judge(self) -> bool:
        return self.headlines.nothing_to_judge is not None and self.verdict is not Verdict.DIVERGE

    @property
    def verdict(self) -> Verdict:
        if any(finding.severity == DIVERGENCE for finding in self.findings):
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
        more = f" {len(others)} more of this sort {'is' if len(others) == 1 else 'are'} listed below." if others else ""
        reason = first.reason.rstrip(".")
        opening = with_warnings(f"Could not tell whether {self.headlines.question}", self.findings)
        return f"{opening} A divergence could hide in {first.subject}: {reason}. {first.remedy}{more}"


def with_warnings(opening: str, findings: tuple[Finding, ...]) -> str:
    """Ends the first sentence of a report that has no divergence, so that no reader stops before its warnings."""
    warnings = sum(finding.severity == WARNING for finding in findings)
    if not warnings:
        return f"{opening}."
    return f"{opening}, but there {'is' if warnings == 1 else 'are'} {count(warnings, 'warning')}."
