"""Implements the commands that run an unedited program: `run` and `repeat`."""

import contextlib
import os
import signal
import sys
from argparse import Namespace
from pathlib import Path
from typing import Optional

from tftrace._cli.output import (
    BAD_INPUT,
    BadInput,
    conclude_with,
    emit,
    emit_report,
    status_of,
    tell,
    writing,
)
from tftrace._deferred import DeferredRecording
from tftrace._log.disk import call_file, files
from tftrace._program import Program, wait_for_threads
from tftrace._render import text
from tftrace._repeat.runs import Script, ScriptFailed
from tftrace._repeat.search import explain_repeats

_KILLED_BY = 128


def run(arguments: Namespace) -> int:
    """Records a program in this process, and then explains it."""
    program = _program_named_by(arguments, "run")
    path = _free_path(arguments.output or f"{program.name}.tftrace")
    recording = DeferredRecording(path=path, taps=not arguments.no_taps, warn=arguments.warn, omit=arguments.omit)
    process, stderr = os.getpid(), sys.stderr

    recording.start()
    ending = program.run()
    crash = None if isinstance(ending, SystemExit) else ending
    if crash:
        sys.excepthook(type(crash), crash, crash.__traceback__)
    status = 0
    # A forked child that runs to the end of the script also arrives here.
    if os.getpid() == process:
        with contextlib.suppress(KeyboardInterrupt):
            wait_for_threads()
        recording.stop(crash)
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        with contextlib.redirect_stderr(stderr):
            status = _explain(recording, arguments)
    if not (arguments.check or arguments.fail_inconclusive):
        status = 0
    return _exit_status(ending) or status


def _program_named_by(arguments: Namespace, command: str) -> Program:
    argv = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not argv:
        raise BadInput(f"name the program to run: tftrace {command} script.py, or tftrace {command} -m module")
    try:
        return Program(argv, is_module=arguments.module)
    except OSError as error:
        raise BadInput(f"cannot open {argv[0]}: {error.strerror}") from None


def _free_path(wanted: str) -> Path:
    """Returns an absolute path for the log, as the program may change directory. It fails if none can be written."""
    with writing(wanted):
        path, file = files.create_at_free_name(Path(wanted).absolute())
    file.close()
    path.unlink()
    return path


def _explain(recording: DeferredRecording, arguments: Namespace) -> int:
    log = recording.log
    if log is None:
        tell(f"nothing was recorded: {recording.error or 'the program never imported TensorFlow'}")
        return BAD_INPUT
    try:
        report = log.explain_divergence(
            replay=not arguments.no_replay, ignore=arguments.ignore, time_budget=arguments.time_budget
        )
    except KeyboardInterrupt:
        tell("the replay was interrupted; explaining from the events so far")
        report = log.explain_divergence(replay=False, ignore=arguments.ignore)
    emit("", sys.stderr)
    emit_report(report, sys.stderr)
    _tell_where(log.path)
    return status_of(report, arguments.fail_inconclusive)


def _tell_where(log: Optional[Path]) -> None:
    if log is None or not log.is_file():
        tell(f"no log is left at {text.short_path(str(log))}: the program moved or removed it")
        return
    calls = call_file.folder_of(log)
    if any(calls.glob("*.call")):
        where = text.short_path(str(calls))
        tell(f"batches of your data and your weights are saved in {where}; --omit data leaves them out")
    tell(f"the log is in {text.short_path(str(log))}")


def _exit_status(ending: Optional[BaseException]) -> int:
    if ending is None or (isinstance(ending, SystemExit) and ending.code in (None, 0)):
        return 0
    if isinstance(ending, (SystemExit, KeyboardInterrupt)):
        # Python does the rest: it prints an exit message, or dies of SIGINT. The traceback is already out.
        sys.excepthook = lambda *_: None
        raise ending
    return 1


def repeat(arguments: Namespace) -> int:
    """Runs a program more than once in new processes, and says why the runs differ."""
    program = _program_named_by(arguments, "repeat")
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
    return conclude_with(explanation, arguments)
