"""The commands that read saved logs. None of them imports TensorFlow."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from tftrace._cli.output import SUCCESS, BadInput, emit, emit_report, status_of, tell, writing
from tftrace._explain.silence import parse_rules, silence
from tftrace._explain.workers import explain_workers
from tftrace._logbook import load
from tftrace._render.overview import render_overview
from tftrace._render.terminal import wants_colour
from tftrace._report import Report


def explain(arguments: Namespace) -> int:
    logs = [load(path) for path in arguments.logs]
    if len(logs) == 1:
        return conclude(logs[0].explain_divergence(ignore=arguments.ignore), arguments)
    explanation = explain_workers([log.events for log in logs])
    return conclude(Report(silence(explanation, parse_rules(arguments.ignore))), arguments)


def show(arguments: Namespace) -> int:
    events = load(arguments.log).events
    emit(render_overview(events, colour=wants_colour(sys.stdout), everything=arguments.all), sys.stdout)
    return SUCCESS


def report(arguments: Namespace) -> int:
    log, reference = load(arguments.log), load(arguments.reference) if arguments.reference else None
    output = arguments.output or str(Path(arguments.log).with_suffix(".html"))
    protect(output, [arguments.log, arguments.reference or arguments.log])
    explained = log.explain_divergence(reference, ignore=arguments.ignore)
    with writing(output):
        explained.save_html(output, overwrite=arguments.force)
    tell(f"wrote {output}")
    return SUCCESS


def export(arguments: Namespace) -> int:
    if not (arguments.tensorboard or arguments.chrome_trace):
        raise BadInput("say what to export: --tensorboard DIRECTORY, --chrome-trace FILE or both")
    log = load(arguments.log)
    if arguments.chrome_trace:
        protect(arguments.chrome_trace, [arguments.log])
        with writing(arguments.chrome_trace):
            log.export_chrome_trace(arguments.chrome_trace, overwrite=arguments.force)
        tell(f"wrote {arguments.chrome_trace}")
    if arguments.tensorboard:
        with writing(arguments.tensorboard):
            tell(f"wrote {log.export_tensorboard(arguments.tensorboard)}")
    return SUCCESS


def conclude(explained: Report, arguments: Namespace) -> int:
    if arguments.json:
        emit(json.dumps(explained.to_dict(), indent=2), sys.stdout)
    else:
        emit_report(explained, sys.stdout)
    return status_of(explained, arguments.fail_inconclusive)


def protect(output: str, logs: list[str]) -> None:
    if Path(output).exists() and any(map(Path(output).samefile, logs)):
        raise BadInput(f"{output} is the log itself; choose another name for the output")
