"""Prints what the commands have to say, and picks their exit status."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import TextIO

from tftrace._explain.explanation import Explanation, Verdict
from tftrace._explain.silence import parse_rules, silence
from tftrace._render import text
from tftrace._render.terminal import render_explanation, wants_colour
from tftrace._report import Report

SUCCESS, DIVERGENCE, BAD_INPUT, INCONCLUSIVE = 0, 1, 2, 3


class BadInput(Exception):
    """Ends a command with a message and no traceback."""


def emit(words: str, stream: TextIO) -> None:
    # A name that the terminal cannot encode should not cost the whole report.
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with contextlib.suppress(BrokenPipeError):
        print(words.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def emit_report(report: Report, stream: TextIO) -> None:
    emit(render_explanation(report._explanation, colour=wants_colour(stream)), stream)


def status_of(report: Report, fail_inconclusive: bool) -> int:
    explanation = report._explanation
    if explanation.verdict is Verdict.DIVERGE:
        return DIVERGENCE
    if explanation.has_nothing_to_judge:
        return BAD_INPUT
    return INCONCLUSIVE if explanation.verdict is Verdict.INCONCLUSIVE and fail_inconclusive else SUCCESS


def tell(message: str) -> None:
    """Prints one line for the user on standard error."""
    emit(f"tftrace: {text.printable(message)}", sys.stderr)


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns a failure to write `path`, or the lack of an optional package, into bad input."""
    try:
        yield
    except FileExistsError:
        raise BadInput(f"{path} already exists; pass --force to replace it") from None
    except (OSError, ImportError) as error:
        raise BadInput(str(error)) from None


def conclude(explained: Report, arguments: Namespace) -> int:
    """Prints a report as text or JSON, and returns the exit status."""
    if arguments.json:
        emit(json.dumps(explained.to_dict(), indent=2), sys.stdout)
    else:
        emit_report(explained, sys.stdout)
    return status_of(explained, arguments.fail_inconclusive)


def conclude_with(explanation: Explanation, arguments: Namespace) -> int:
    """Concludes with an explanation that has not been through `--ignore` yet."""
    return conclude(Report(silence(explanation, parse_rules(arguments.ignore))), arguments)
