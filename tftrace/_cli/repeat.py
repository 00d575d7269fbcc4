"""`tftrace repeat`: runs an unedited program more than once, and says why the runs differ."""

import signal
import sys
from argparse import Namespace

from tftrace._cli.logs import conclude
from tftrace._cli.output import BadInput, emit, tell
from tftrace._cli.run import program_named_by
from tftrace._explain.silence import parse_rules, silence
from tftrace._render import text
from tftrace._repeat.runs import Script, ScriptFailed
from tftrace._repeat.verdict import explain_repeats
from tftrace._report import Report

_KILLED_BY = 128


def repeat(arguments: Namespace) -> int:
    program = program_named_by(arguments, "repeat")
    script = Script(program.argv, arguments.module, arguments.time_budget, tell)
    tell(
        f"{script.name} will run at least twice, and whatever it does will happen each time. Later runs are ended "
        "early, so files that it writes may be left from a short run."
    )
    # Leaving by an exception ends the run that is under way, and removes its files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_KILLED_BY + number))
    try:
        explanation = explain_repeats(script)
    except ScriptFailed as failure:
        for line in failure.printed.splitlines():
            emit(text.printable(line), sys.stderr)
        raise BadInput(str(failure)) from None
    except KeyboardInterrupt:
        tell("interrupted; the run that was under way has been ended")
        return _KILLED_BY + signal.SIGINT
    return conclude(Report(silence(explanation, parse_rules(arguments.ignore))), arguments)
