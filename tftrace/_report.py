"""The result of an explanation, as users hold it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Optional, Union

import msgspec

from tftrace._errors import DivergenceError
from tftrace._explain.finding import DIVERGENCE, Finding, Gap, Verdict
from tftrace._log import files
from tftrace._log.events import Event
from tftrace._render.html import page
from tftrace._render.terminal import render_verdict


class Report:
    """Findings, root cause first, and what could not be checked. Print it."""

    def __init__(
        self, verdict: Verdict, events: Sequence[Event] = (), reference: Optional[Sequence[Event]] = None
    ) -> None:
        self._verdict = verdict
        self._events = events
        self._reference = reference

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
        """Raises DivergenceError, an AssertionError whose message is this report, if the report has a divergence."""
        __tracebackhide__ = True
        if self.diverged:
            raise DivergenceError(str(self))

    def to_dict(self) -> dict[str, Any]:
        return {"diverged": self.diverged, **_as_lists(msgspec.to_builtins(self._verdict))}

    def save_html(self, path: Union[str, os.PathLike], *, overwrite: bool = False) -> None:
        """Writes the findings and the run behind them as one page that works offline."""
        reference = None if self._reference is None else list(self._reference)
        with files.written_whole(Path(path), overwrite=overwrite) as file:
            file.write(page.render_page(self._verdict, list(self._events), reference).encode())

    def __str__(self) -> str:
        return render_verdict(self._verdict)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.render_report_fragment(self._verdict)


def _as_lists(value: Any) -> Any:
    """Tuples become lists, so that the data is unchanged by a trip through JSON."""
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return [_as_lists(item) for item in value] if isinstance(value, (list, tuple)) else value
