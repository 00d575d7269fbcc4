"""One cause, in words."""

from dataclasses import dataclass
from typing import Optional

from tftrace._log.events import Location

DIVERGENCE, WARNING, NOTE = SEVERITIES = ("divergence", "warning", "note")

ONE_RUN_KINDS = (
    "trace-error",
    "control-flow",
    "lost-side-effect",
    "stale-state",
    "frozen-value",
    "mode-dependent-path",
    "random-seed",
    "pruned-op",
    "graph-rewrite",
    "xla",
    "unexplained",
    "missing-gradient",
    "non-finite",
    "wrong-gradient",
    "retracing",
    "rounding",
)
TWO_RUN_KINDS = (
    "initial-weights",
    "variable-set",
    "optimizer-config",
    "optimizer-state",
    "data-order",
    "data-values",
    "training-flag",
    "random-draws",
    "loss-reduction",
    "loss-broadcast",
    "loss-definition",
    "regularization",
    "replica-drift",
)
KINDS = ONE_RUN_KINDS + TWO_RUN_KINDS


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str
    subject: str
    message: str
    fix: str
    location: Optional[Location] = None
    related: tuple[Location, ...] = ()
    confirmed: bool = False
    # The first step at which the cause shows, where that is known.
    step: Optional[int] = None
    # Rows of (what, one side, the other side), such as ("loss", "eager 1.5", "graph 1.7").
    numbers: tuple[tuple[str, str, str], ...] = ()


@dataclass(frozen=True)
class Gap:
    """Something that could not be checked."""

    subject: str
    reason: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.reason}"


@dataclass(frozen=True)
class Verdict:
    """Everything that an explanation found, root cause first."""

    findings: tuple[Finding, ...]
    unchecked: tuple[Gap, ...]
    # One sentence on top, and one below that says how far the check went.
    headline: str
    coverage: str
    silenced: int = 0
