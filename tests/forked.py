"""Runs a Python command in a process of its own that starts at once, with TensorFlow imported and not yet used.

A test of what happens during that import, or when the interpreter exits, needs `subprocess` instead.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from subprocess import CompletedProcess

from tftrace._child import Child, ChildDied

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tensorflow", "tftrace._capture.recorder", "tftrace._replay.session"])
_TIMEOUT_SECONDS = 600


def python(folder, *arguments):
    """The arguments are a script or `-m` and a module, and then its own."""
    with tempfile.TemporaryDirectory() as scratch:
        outputs = Path(scratch, "stdout"), Path(scratch, "stderr")
        process = CONTEXT.Process(target=_run, args=(folder, list(map(str, arguments)), dict(os.environ), outputs))
        process.start()
        process.join(_TIMEOUT_SECONDS)
        process.kill()
        return CompletedProcess(arguments, process.exitcode, *(path.read_text(encoding="utf-8") for path in outputs))


def printed_by(folder, *arguments):
    done = python(folder, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def start_children_at_once(monkeypatch):
    """For the processes that replay saved calls and cut them down. Each call gets a new one."""
    monkeypatch.setattr(Child, "call", _calling_in(CONTEXT))


def _calling_in(context):
    def call(child, seconds, function, *args):
        with ProcessPoolExecutor(1, context) as pool:
            try:
                return pool.submit(function, *args).result(_TIMEOUT_SECONDS)
            except BrokenProcessPool:
                raise ChildDied from None

    return call


def _run(folder, arguments, environment, outputs):
    os.chdir(folder)
    os.environ.update(environment)
    for stream, path in zip((sys.stdout, sys.stderr), outputs):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    if arguments[:3] in (["-m", "tftrace", "replay"], ["-m", "tftrace", "repro"]):
        # These run no op in their own process, which can therefore still be forked.
        Child.call = _calling_in(multiprocessing.get_context("fork"))
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
