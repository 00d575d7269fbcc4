"""The result of an explanation, as users hold it."""

from typing import Any

import msgspec

from tftrace._errors import DivergenceError
from tftrace._explain.finding import DIVERGENCE, Finding, Gap, Verdict
from tftrace._render.terminal import render_verdict


class Report:
    """Findings, root cause first, and what could not be checked. Print it."""

    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict

    @property
    def findings(self) -> list[Finding]:
        return list(self._verdict.findings)

    @property
    def unchecked(self) -> list[Gap]:
        return list(self._verdict.unchecked)

    @property
    def silenced(self) -> int:
        return self._verdict.silenced

    @property
    def diverged(self) -> bool:
        return any(finding.severity == DIVERGENCE for finding in self._verdict.findings)

    def raise_for_divergence(self) -> None:
        __tracebackhide__ = True
        if self.diverged:
            raise DivergenceError(str(self))

    def to_dict(self) -> dict[str, Any]:
        return {"diverged": self.diverged, **msgspec.json.decode(msgspec.json.encode(self._verdict))}

    def __str__(self) -> str:
        return render_verdict(self._verdict)

    __repr__ = __str__
