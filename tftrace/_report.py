"""Defines `Report`, the result of an explanation as users hold it."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Optional, Union

import msgspec

from tftrace._errors import DivergenceError
from tftrace._explain.explanation import Explanation, Gap, Verdict
from tftrace._explain.finding import Finding
from tftrace._log.disk import files
from tftrace._log.events import Event
from tftrace._render.html import page
from tftrace._render.terminal import render_explanation


class Report:
    """Holds findings, root cause first, and what could not be checked. Print it."""

    def __init__(
        self, explanation: Explanation, events: Sequence[Event] = (), reference: Optional[Sequence[Event]] = None
    ) -> None:
        self._explanation = explanation
        self._events = events
        self._reference = reference

    @property
    def findings(self) -> list[Finding]:
        return list(self._explanation.findings)

    @property
    def unchecked(self) -> list[Gap]:
        return list(self._explanation.unchecked)

    @property
    def silenced(self) -> int:
        return self._explanation.silenced

    @property
    def verdict(self) -> str:
        """Returns one of "agree", "diverge" and "inconclusive"."""
        return self._explanation.verdict.value

    @property
    def diverged(self) -> bool:
        return self._explanation.verdict is Verdict.DIVERGE

    def raise_for_divergence(self) -> None:
        """Raises DivergenceError, an AssertionError whose message is this report, if the report has a divergence."""
        __tracebackhide__ = True
        if self.diverged:
            raise DivergenceError(str(self))

    def to_dict(self) -> dict[str, Any]:
        explanation = self._explanation
        fields = {
            "diverged": self.diverged,
            "verdict": self.verdict,
            "findings": explanation.findings,
            "unchecked": explanation.unchecked,
            "headline": explanation.headline,
            "coverage": explanation.coverage,
            "silenced": explanation.silenced,
        }
        # Tuples become lists, so that the data is unchanged by a trip through JSON.
        return json.loads(json.dumps(msgspec.to_builtins(fields)))

    def save_html(self, path: Union[str, os.PathLike], *, overwrite: bool = False) -> None:
        """Writes the findings and the run behind them as one page that works offline."""
        reference = None if self._reference is None else list(self._reference)
        with files.written_whole(Path(path), overwrite=overwrite) as file:
            file.write(page.render_page(self._explanation, list(self._events), reference).encode())

    def __str__(self) -> str:
        return render_explanation(self._explanation)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.render_report_fragment(self._explanation)
