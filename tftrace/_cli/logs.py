"""Implements the commands that read saved logs. Only `replay`, `repro` and `diff --replay` need TensorFlow."""

import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from tftrace._child import Child
from tftrace._cli.output import BAD_INPUT, SUCCESS, BadInput, conclude, conclude_with, emit, tell, writing
from tftrace._compat.check import require_supported_stack
from tftrace._errors import UnsupportedError
from tftrace._explain.one_run.run import Run, evidence_for_script, why_no_script
from tftrace._explain.two_runs.verdict import explain_pair
from tftrace._explain.workers import explain_workers
from tftrace._log.disk import files, reader
from tftrace._log.events import Event, saved_calls_in
from tftrace._logbook import Log, load
from tftrace._render.overview import render_overview
from tftrace._render.terminal import wants_colour

if TYPE_CHECKING:
    from tftrace._replay.saved.session import SavedReplay
_NONE_SAVED = (
    "no calls were saved with {log}. They are saved for a log that is streamed, by record(path=...) or tftrace run, "
    "with neither data nor weights omitted, once a tf.function has run"
)
_NO_STEP_SAVED = (
    "no step was saved with {log}, so only the logs are compared. Steps are saved by record(path=...) and tftrace run, "
    "with neither data nor weights omitted"
)


def explain(arguments: Namespace) -> int:
    logs = [load(path) for path in arguments.logs]
    if len(logs) == 1:
        return conclude(logs[0].explain_divergence(ignore=arguments.ignore), arguments)
    explanation = explain_workers([log.events for log in logs])
    return conclude_with(explanation, arguments)


def show(arguments: Namespace) -> int:
    events = load(arguments.log).events
    emit(render_overview(events, colour=wants_colour(sys.stdout), everything=arguments.all), sys.stdout)
    return SUCCESS


def report(arguments: Namespace) -> int:
    log = load(arguments.log)
    reference = load(arguments.reference) if arguments.reference else None
    output = arguments.output or str(Path(arguments.log).with_suffix(".html"))
    _protect(output, [arguments.log, arguments.reference or arguments.log])
    explained = log.explain_divergence(reference, ignore=arguments.ignore)
    with writing(output):
        explained.save_html(output, overwrite=arguments.force)
    tell(f"wrote {output}")
    return SUCCESS


def _protect(output: str, logs: list[str]) -> None:
    """Refuses to write an output over one of the logs."""
    if Path(output).exists() and any(map(Path(output).samefile, logs)):
        raise BadInput(f"{output} is the log itself; choose another name for the output")


def export(arguments: Namespace) -> int:
    if not (arguments.tensorboard or arguments.chrome_trace):
        raise BadInput("say what to export: --tensorboard DIRECTORY, --chrome-trace FILE or both")
    log = load(arguments.log)
    if arguments.chrome_trace:
        _protect(arguments.chrome_trace, [arguments.log])
        with writing(arguments.chrome_trace):
            log.export_chrome_trace(arguments.chrome_trace, overwrite=arguments.force)
        tell(f"wrote {arguments.chrome_trace}")
    if arguments.tensorboard:
        with writing(arguments.tensorboard):
            tell(f"wrote {log.export_tensorboard(arguments.tensorboard)}")
    return SUCCESS


def replay(arguments: Namespace) -> int:
    path, events = Path(arguments.log), load(arguments.log).events
    replayed = _replay(path, events, arguments.time_budget)
    try:
        reader.append(path, replayed.events)
    except OSError as error:
        tell(f"the evidence could not be added to {path}: {error.strerror or error}")
    status = conclude(Log([*events, *replayed.events]).explain_divergence(ignore=arguments.ignore), arguments)
    return BAD_INPUT if replayed.refusals else status


def _replay(path: Path, events: list[Event], seconds: float) -> "SavedReplay":
    _require_saved_calls(path, events)
    _require_tensorflow()
    from tftrace._replay import child_process

    replayed = child_process.replay(path, events, seconds)
    for refusal in replayed.refusals:
        tell(str(refusal))
    if len(replayed.refusals) == sum(bool(event.file) for event in saved_calls_in(events)):
        raise BadInput("nothing was replayed, and the log is unchanged")
    return replayed


def _require_saved_calls(path: Path, events: list[Event]) -> None:
    saved = saved_calls_in(events)
    if not saved:
        raise BadInput(_NONE_SAVED.format(log=path))
    if not any(event.file for event in saved):
        raise BadInput(f"no calls were saved with {path}. For {saved[-1].function}, {saved[-1].obstacle}")


def _require_tensorflow() -> None:
    try:
        require_supported_stack()
    except UnsupportedError as error:
        raise BadInput(f"saved calls cannot be run here, as {error}") from None


def diff(arguments: Namespace) -> int:
    reference, candidate = load(arguments.reference), load(arguments.candidate)
    if not arguments.replay:
        return conclude(candidate.explain_divergence(reference, ignore=arguments.ignore), arguments)
    _require_tensorflow()
    from tftrace._replay.child_process import SavedExperiment

    paths, events = (Path(arguments.candidate), Path(arguments.reference)), (candidate.events, reference.events)
    with Child() as child:
        experiment = SavedExperiment(child, paths, events, arguments.time_budget)
        for path, kept in zip(paths, experiment.kept):
            if not kept:
                tell(_NO_STEP_SAVED.format(log=path))
        explanation = explain_pair(*events, experiment=experiment)
    return conclude_with(explanation, arguments)


def repro(arguments: Namespace) -> int:
    deadline = time.monotonic() + arguments.time_budget
    path, events = Path(arguments.log), load(arguments.log).events
    _protect(arguments.output, [arguments.log])
    with writing(arguments.output):
        files.check_free(Path(arguments.output), overwrite=arguments.force)
    if Run(events).unreplayed:
        events += _replay(path, events, arguments.time_budget / 2).events
    log, run = Log(events, path), Run(events)
    findings = log.explain_divergence(ignore=arguments.ignore).findings
    fitting = [finding for finding in findings if evidence_for_script(run, finding)]
    if not fitting:
        _require_saved_calls(path, events)
        raise BadInput(why_no_script(findings[0]) if findings else f"{path} has no finding to turn into a script")
    _require_tensorflow()
    for finding in fitting:
        seconds = max(deadline - time.monotonic(), arguments.time_budget / 2)
        try:
            with writing(arguments.output):
                log.save_reproducer(finding, arguments.output, overwrite=arguments.force, time_budget=seconds)
        except ValueError as error:
            tell(str(error))
        else:
            tell(f"wrote {arguments.output}, which shows the {finding.kind} finding ({finding.subject})")
            return SUCCESS
    return BAD_INPUT
