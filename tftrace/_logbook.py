"""Defines `Log`, the recording as users hold it, and `load`."""

import contextlib
import difflib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Optional, Protocol, TypeVar, Union

import numpy as np

from tftrace._explain import within_run
from tftrace._explain.explanation import Explanation
from tftrace._explain.finding import Finding
from tftrace._explain.one_run.run import Run, evidence_for_script, why_no_script
from tftrace._explain.one_run.verdict import explain_run
from tftrace._explain.silence import parse_rules, silence
from tftrace._explain.two_runs.verdict import explain_pair, may_have_a_root_in_one_run
from tftrace._log import parts
from tftrace._log.disk import call_file, files, reader, writer
from tftrace._log.events import Call, Event, Gradient, Trace, Update, Value, Watching
from tftrace._log.evidence import Evidence
from tftrace._log.same_step import Experiment
from tftrace._render import chrome_trace, dataframe, overview, tensorboard
from tftrace._render.html import page
from tftrace._render.overview import Outline
from tftrace._report import Report

E = TypeVar("E", bound=Event)
PathLike = Union[str, os.PathLike]
# Of the time budget. The rest is for each run's graphs against eager.
_SHARE_FOR_TWO_STEPS = 0.8


class Recording(Protocol):
    """Says what a log needs from the recorder that is writing it, or wrote it."""

    @property
    def path(self) -> Optional[Path]: ...

    def events(self) -> list[Event]: ...

    def mark_section(self, name: str, opens: bool) -> None: ...

    def replay(self, events: list[Event], seconds: float) -> None: ...

    def reproducer(self, evidence: Evidence, seconds: float) -> str: ...

    def experiment(self, reference: "Recording", seconds: float) -> Experiment: ...


class Log:
    """Holds the events of one recording, or of a part of one. Made by `record` and `load`."""

    def __init__(
        self,
        source: Union[Recording, list[Event]],
        path: Optional[Path] = None,
        selectors: tuple[Union[str, slice], ...] = (),
    ) -> None:
        self._source = source
        self._path = path
        self._selectors = selectors

    @property
    def path(self) -> Optional[Path]:
        """Returns the file that this log streams to or was loaded from."""
        return self._path if isinstance(self._source, list) else self._source.path

    @property
    def events(self) -> list[Event]:
        events = list(self._source) if isinstance(self._source, list) else self._source.events()
        for selector in self._selectors:
            events = parts.select(events, selector)
        return events

    @property
    def traces(self) -> list[Trace]:
        return self._of(Trace)

    @property
    def calls(self) -> list[Call]:
        return self._of(Call)

    @property
    def gradients(self) -> list[Gradient]:
        return self._of(Gradient)

    @property
    def updates(self) -> list[Update]:
        return self._of(Update)

    def values(self, name: str) -> dict[int, np.ndarray]:
        """Returns the last value of a watched tensor in each step. Raises KeyError for an unknown name."""
        values = self._of(Value)
        known = sorted({value.name for value in values})
        if name in known:
            return {value.step: value.array for value in values if value.name == name and value.array is not None}
        for watched in self._of(Watching):
            prefixes = (f"{watched.name}.", f"{watched.name}/")
            if f"{name}.".startswith(prefixes) and not any(other.startswith(prefixes) for other in known):
                raise KeyError(f"{watched.name} was watched, but it never ran, or ran only in a graph without taps")
        closest = difflib.get_close_matches(name, known, n=40, cutoff=0) if len(known) > 40 else known
        raise KeyError(f"no value named {name!r} was watched; known names: {', '.join(closest) or 'none'}")

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Names a part of the recording, which `log[name]` returns later."""
        if not isinstance(name, str):
            raise TypeError(f"a section's name must be a string, not {type(name).__name__}")
        if isinstance(self._source, list):
            raise RuntimeError("a section can be opened only inside the record() block")
        self._source.mark_section(name, True)
        try:
            yield
        finally:
            self._source.mark_section(name, False)

    def __getitem__(self, selector: Union[str, slice]) -> "Log":
        parts.select(self.events, selector)
        return Log(self._source, self._path, (*self._selectors, selector))

    def save(self, path: PathLike, *, overwrite: bool = False, omit: Iterable[str] = ()) -> None:
        """Writes the log as one file. `omit` leaves out any of "source", "data" and "weights"."""
        writer.save(self.events, Path(path), overwrite=overwrite, omit=omit)

    def explain_divergence(
        self,
        reference: Optional["Log"] = None,
        *,
        replay: bool = True,
        time_budget: float = 120.0,
        ignore: Iterable[str] = (),
    ) -> Report:
        """Explains this run's graphs against eager, or this run against a reference that should match it.

        With `replay`, saved calls are run again for up to `time_budget` seconds, and everything is put back.
        `ignore` silences intended behaviour, by "kind" or by "kind@file:line".
        """
        if reference is not None and not isinstance(reference, Log):
            raise TypeError(f"reference must be a Log, not {type(reference).__name__}; tftrace.load(path) opens one")
        _check_time_budget(time_budget)
        rules = parse_rules(ignore)
        if reference is None:
            if replay:
                self._replay(time_budget)
            events = self.events
            return Report(silence(explain_run(events, within_run.warnings_of(events)), rules), events)
        explanation = self._explain_against(reference, time_budget if replay else None)
        return Report(silence(explanation, rules), self.events, reference.events)

    def save_reproducer(
        self, finding: Finding, path: PathLike, *, overwrite: bool = False, time_budget: float = 120.0
    ) -> None:
        """Writes a short script that shows a finding of this log, and needs only TensorFlow and NumPy.

        Raises ValueError for a finding that cannot become one.
        """
        if not isinstance(finding, Finding):
            raise TypeError(f"finding must be one of report.findings, not {type(finding).__name__}")
        _check_time_budget(time_budget)
        files.check_free(Path(path), overwrite=overwrite)
        events = self.events
        evidence = evidence_for_script(Run(events), finding)
        if evidence is None:
            raise ValueError(why_no_script(finding))
        if isinstance(self._source, list):
            from tftrace._reproduce import request

            script = request.from_disk(self._path, events, evidence, time_budget)
        else:
            script = self._source.reproducer(evidence, time_budget)
        with files.written_whole(Path(path), overwrite=overwrite) as file:
            file.write(script.encode())

    def to_dataframe(self, event: Optional[str] = None) -> Any:
        """Returns a pandas DataFrame of all events, or of one type such as "Call".

        For "Gradient" it has a row for each variable.
        """
        return dataframe.to_dataframe(self.events, event)

    def export_tensorboard(self, directory: PathLike, report: Optional[Report] = None) -> Path:
        """Adds an event file to a TensorBoard directory. Without `report`, it explains with no replay."""
        if report is not None and not isinstance(report, Report):
            raise TypeError(f"report must be what explain_divergence() returns, not {type(report).__name__}")
        explanation = (report or self.explain_divergence(replay=False))._explanation
        return tensorboard.write_tensorboard(self.events, explanation, Path(directory))

    def export_chrome_trace(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes the timeline as JSON for Perfetto."""
        chrome_trace.write_chrome_trace(self.events, Path(path), overwrite=overwrite)

    def __str__(self) -> str:
        return overview.render_overview(self.events)

    def __repr__(self) -> str:
        return f"<tftrace.Log: {Outline(self.events).sentence()}>"

    def _repr_html_(self) -> str:
        return page.render_log_fragment(self.events)

    def _explain_against(self, reference: "Log", seconds: Optional[float]) -> Explanation:
        """Explains this run against a reference. `seconds` is None where nothing is to be replayed."""
        own, other = self._source, reference._source
        deadline = time.monotonic() + (seconds or 0)
        experiment = None
        if seconds and not isinstance(own, list) and not isinstance(other, list):
            experiment = own.experiment(other, seconds * _SHARE_FOR_TWO_STEPS)
        explanation = explain_pair(self.events, reference.events, experiment=experiment)
        if not seconds or not may_have_a_root_in_one_run(explanation):
            return explanation
        if explanation.ops is not None:
            # The line is known already, and the user is waiting.
            deadline = min(deadline, time.monotonic() + seconds * (1 - _SHARE_FOR_TWO_STEPS))
        if own is other:
            # A second replay of one recording would supersede the first.
            Log(own)._replay(deadline - time.monotonic())
        else:
            self._replay((deadline - time.monotonic()) / 2)
            reference._replay(deadline - time.monotonic())
        return explain_pair(self.events, reference.events, experiment=experiment)

    def _replay(self, seconds: float) -> None:
        if not isinstance(self._source, list):
            self._source.replay(self.events, seconds)

    def _of(self, event_type: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, event_type)]


def _check_time_budget(seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not seconds > 0:
        raise ValueError(f"time_budget must be a positive number of seconds, not {seconds!r}")


def load(path: PathLike) -> Log:
    """Opens a saved log. Needs no TensorFlow."""
    return Log(call_file.with_unlisted(Path(path), reader.read(Path(path))), Path(path))
