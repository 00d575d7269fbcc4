"""Takes a finding to a script that has been run: from a live recording, or from the calls saved with a log."""

import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Optional

from tftrace._child import Child, ChildDied, ChildTimedOut, Crashes, past_crashes
from tftrace._compat import devices
from tftrace._log.disk.call_file import Compilers
from tftrace._log.events import Event, Occasion, SavedCall, Trace
from tftrace._log.evidence import Evidence
from tftrace._replay.limits import OutOfTime, Stop
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._replay.saved import loading
from tftrace._replay.saved.graphs import ForbiddenOp
from tftrace._replay.saved.loading import Loaded
from tftrace._replay.saved.session import saved_calls
from tftrace._reproduce import minimizer, script
from tftrace._reproduce.cases import cases_for
from tftrace._reproduce.minimizer import Task
from tftrace._reproduce.script import NoScript, ScriptBody, fixed_form
from tftrace._witness.recorded import Recorded

# A third of this is for the log of the call's ops, which must hold their tensors whole.
_LEAST_MEMORY_BYTES = 6 << 30
_MOST_CRASHES = 3
# For a process whose trial is still running at the deadline.
_GRACE_SECONDS = 60


def from_recording(recorded: Recorded, evidence: Evidence, seconds: float) -> str:
    """Returns a script for a finding of a live recording."""
    return _script([Loaded(recorded, Compilers(*devices.settings()))], evidence, seconds)


def from_disk(log: Optional[Path], events: list[Event], evidence: Evidence, seconds: float) -> str:
    """Runs no op in this process: a saved graph can crash TensorFlow, and the first op would take a GPU's memory."""
    needed = [event for event in events if isinstance(event, (Trace, SavedCall))]
    try:
        with Child() as child:
            return child.call(math.inf, _script_from_files, log, needed, evidence, seconds)
    except ChildDied as death:
        problem = f"the process that ran its saved call died: {death}"
        raise ValueError(f"this {evidence.kind.value} finding cannot become a script: {problem}") from None


def _script_from_files(log: Optional[Path], events: list[Event], evidence: Evidence, seconds: float) -> str:
    return _script(_files_for(log, events, evidence), evidence, seconds)


def _files_for(log: Optional[Path], events: list[Event], evidence: Evidence) -> Iterator[Loaded]:
    traces = {event.id: event for event in events if isinstance(event, Trace)}
    fitting = [
        saved
        for saved in saved_calls(events)
        if saved.file and (saved.trace == evidence.trace or saved.occasion is Occasion.NON_FINITE)
    ]
    if log is None or not fitting:
        raise NoScript("its call was not saved with this log; record with path=, or ask the process that trains")
    for saved in fitting:
        try:
            yield loading.load(log, saved, traces)
        except ForbiddenOp as error:
            raise NoScript(f"its saved graph holds {error}") from None


def _script(sources: Iterable[Loaded], evidence: Evidence, seconds: float) -> str:
    """Makes a script and checks it, or raises ValueError."""
    try:
        body, settings = fixed_form(evidence.cause), Compilers()
        if body is None:
            task = _task_for(sources, evidence, seconds)
            body, settings = _minimized(task), task.settings
        text = script.text_of(body, evidence.location, settings)
        script.check_in_fresh_process(text, body.needs_a_graph)
    except NoScript as error:
        raise ValueError(f"this {evidence.kind.value} finding cannot become a script: {error}") from None
    return text


def _task_for(sources: Iterable[Loaded], evidence: Evidence, seconds: float) -> Task:
    """Replays the finding's call, and returns the cases that the minimizer is to try."""
    deadline = time.time() + seconds
    for recorded, settings in sources:
        sandbox = Sandbox(deadline - time.time(), max(recorded.memory_bytes, _LEAST_MEMORY_BYTES))
        try:
            with sandbox.entered():
                cases = cases_for(evidence, recorded, sandbox)
        except Stop as stop:
            raise NoScript(f"the replay stopped because {stop.reason}") from None
        except OutOfTime:
            raise NoScript("the time budget ran out") from None
        if cases:
            return Task(cases, settings, deadline)
    raise NoScript("its call is no longer kept, or its op works on a variable or a table and cannot stand alone")


def _minimized(task: Task) -> ScriptBody:
    def attempt(crashes: Crashes) -> ScriptBody:
        try:
            return child.call(max(0, task.deadline - time.time()) + _GRACE_SECONDS, minimizer.minimize, task, crashes)
        except ChildTimedOut:
            raise NoScript("the time budget ran out") from None

    try:
        with Child() as child:
            return past_crashes(attempt, _MOST_CRASHES)
    except ChildDied as death:
        raise NoScript(f"the process that cuts it down failed: {death}") from None
