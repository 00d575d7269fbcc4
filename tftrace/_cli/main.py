"""Defines the commands and their arguments."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Callable, Optional

from tftrace._cli import logs, programs
from tftrace._cli.output import BAD_INPUT, BadInput, tell
from tftrace._errors import LogError
from tftrace._explain.silence import parse_rules
from tftrace._log.marks import CATEGORIES
from tftrace._version import __version__

_EXIT_STATUS = "Exits with 1 for a divergence, 2 for bad input or a log with nothing to judge, and otherwise 0."


def main(argv: Optional[Sequence[str]] = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status = arguments.action(arguments)
    except (BadInput, LogError) as error:
        tell(str(error))
        return BAD_INPUT
    try:
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would try again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ValueError:  # the recorded program closed it
        pass
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tftrace", description="Explains why a TensorFlow graph diverged from eager.")
    parser.add_argument("--version", action="version", version=f"tftrace {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, action: Callable, purpose: str, epilog: Optional[str] = None) -> argparse.ArgumentParser:
        description = f"{purpose[0].upper()}{purpose[1:]}."
        added = commands.add_parser(name, help=purpose, description=description, epilog=epilog, allow_abbrev=False)
        added.set_defaults(action=action)
        return added

    record = command("run", programs.run, "record an unedited program, then explain it", "Exits as the program does.")
    record.usage = "tftrace run [options] (script.py | -m module) [arguments ...]"
    record.add_argument("-o", "--output", metavar="LOG", help="the log to write (default: PROGRAM.tftrace)")
    record.add_argument("--omit", action="append", default=[], choices=CATEGORIES, help="leave this out of the log")
    record.add_argument("--no-taps", action="store_true", help="take no values out of graphs")
    record.add_argument("--no-replay", action="store_true", help="explain without running any code again")
    record.add_argument("--warn", action="store_true", help="warn as soon as a suspect is seen")
    record.add_argument("--check", action="store_true", help="exit with 1 if the program succeeds but diverges")

    again = command(
        "repeat", programs.repeat, "run a program more than once, and say why the runs differ", _EXIT_STATUS
    )
    again.usage = "tftrace repeat [options] (script.py | -m module) [arguments ...]"

    explain = command("explain", logs.explain, "explain a log: its graphs against eager", _EXIT_STATUS)
    explain.add_argument("logs", nargs="+", metavar="LOG", help="one log, or one for each worker of a job")

    replay = command("replay", logs.replay, "run the calls saved with a log, and add the evidence to it", _EXIT_STATUS)

    repro = command("repro", logs.repro, "turn the first finding that allows it into a short script")
    repro.add_argument("-o", "--output", metavar="FILE", default="bug.py", help="the script to write (default: bug.py)")

    diff = command("diff", logs.diff, "explain why two runs that should match do not", _EXIT_STATUS)
    diff.add_argument("reference", metavar="REFERENCE", help="the log of the run that is right")
    diff.add_argument("candidate", metavar="CANDIDATE", help="the log of the run in doubt")
    diff.add_argument("--replay", action="store_true", help="also run the steps saved with both logs, from one state")

    show = command("show", logs.show, "list a log's functions, retraces, state and gradients")
    show.add_argument("--all", action="store_true", help="cut no list short")

    report = command("report", logs.report, "write the explanation as one HTML page")
    report.add_argument("-o", "--output", metavar="FILE", help="the page to write (default: LOG with .html)")
    report.add_argument("--reference", metavar="LOG", help="compare with this run, and draw both")

    export = command("export", logs.export, "convert a log for TensorBoard or Perfetto")
    export.add_argument("--tensorboard", metavar="DIRECTORY", help="add an event file to this directory")
    export.add_argument("--chrome-trace", metavar="FILE", help="write the timeline as Chrome trace JSON")

    for each, seconds in ((record, 120), (replay, 120), (repro, 120), (diff, 120), (again, 1800)):
        purpose = f"how long to {'explain' if each is record else 'work'} (default: {seconds})"
        each.add_argument("--time-budget", type=_seconds, default=seconds, metavar="SECONDS", help=purpose)
    for each in (replay, repro, show, report, export):
        each.add_argument("log", metavar="LOG")
    for each in (repro, report, export):
        each.add_argument("-f", "--force", action="store_true", help="replace the output file if it exists")
    for each in (explain, replay, diff, again):
        each.add_argument("--json", action="store_true", help="print the report as JSON")
    for each in (record, explain, replay, diff, again):
        each.add_argument(
            "--fail-inconclusive", action="store_true", help="exit with 3 if a divergence could not be ruled out"
        )
    for each in (record, explain, replay, repro, diff, again, report):
        each.add_argument(
            "--ignore", action="append", default=[], type=_rule, metavar="KIND[@FILE:LINE]", help="silence a finding"
        )
    for each in (record, again):
        each.add_argument("-m", dest="module", action="store_true", help="the program is a module, as in python -m")
        each.add_argument("program", nargs=argparse.REMAINDER, help="the program and its own arguments")
    return parser


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")
    return seconds


def _rule(text: str) -> str:
    try:
        parse_rules(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text
