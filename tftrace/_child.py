"""Runs functions of tftrace's in a process of their own, where a crash in native code costs the caller nothing.

`multiprocessing` will not do: it would run the user's main script again in the new process.
Both ends of the pickles here are tftrace's own, within one call. Nothing that is saved is ever a pickle.
"""

import contextlib
import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Callable, NamedTuple, Optional, TypeVar

T = TypeVar("T")
# `-c` puts the working folder first on the path, where a file of the user's could hide a module.
_PROGRAM = f"import sys; sys.path = [folder for folder in sys.path if folder]; import {__name__}; {__name__}.serve()"
_LONGEST_LAST_WORDS = 200


class ChildDied(Exception):
    """The process ended without an answer. The message is the last line that it wrote."""


class ChildTimedOut(ChildDied):
    """The process was ended, because it took too long."""


class Child:
    """One process, which starts at the first call and again after it has died. Use it in a `with`, or close it."""

    def __init__(self, is_heard: bool = False) -> None:
        """With `is_heard`, what the process prints goes to this one's standard error."""
        self._is_heard = is_heard
        self._process: Optional[subprocess.Popen[bytes]] = None
        self._printed: Optional[IO[bytes]] = None
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, seconds: float, function: Callable[..., T], *args: object) -> T:
        """Returns what the function returns there, and raises what it raises."""
        process = self._process or self._start()
        assert process.stdin is not None and process.stdout is not None
        watchdog = threading.Timer(min(seconds, threading.TIMEOUT_MAX), process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            pickle.dump((function, args), process.stdin)
            process.stdin.flush()
            returned, raised = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            watchdog.join(0.1)
            failure = ChildDied(self._last_words()) if watchdog.is_alive() else ChildTimedOut()
            self.close()
            raise failure from None
        except BaseException:
            # Its answer would be taken for that of the next call.
            self.close()
            raise
        finally:
            watchdog.cancel()
        if raised is not None:
            raise raised
        return returned

    def close(self) -> None:
        self._process = None
        # A request that a dead process has not read cannot be flushed.
        with contextlib.suppress(OSError):
            self._resources.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        if not self._is_heard:
            self._printed = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [sys.executable, "-c", _PROGRAM]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._printed, env=environment())
        self._process = self._resources.enter_context(process)
        self._resources.callback(process.kill)
        return process

    def _last_words(self) -> str:
        if self._printed is None:
            return ""
        self._printed.seek(0)
        return last_line(self._printed.read())


class Crashes(NamedTuple):
    """Tells a child which pieces of its work have killed earlier processes, and lets it say which one it is at."""

    fatal: frozenset[str]
    note: Path

    def begin(self, piece: str) -> None:
        self.note.write_text(piece, encoding="utf-8")


def past_crashes(attempt: Callable[[Crashes], T], most: float = math.inf) -> T:
    """Repeats an attempt whose child has died, which is then to leave out the piece that it had begun.

    ChildDied passes through if the child had begun no piece, or `most` pieces have been left out already.
    """
    with tempfile.TemporaryDirectory(prefix="tftrace-") as folder:
        crashes = Crashes(frozenset(), Path(folder, "running"))
        while True:
            crashes.begin("")
            try:
                return attempt(crashes)
            except ChildDied:
                piece = crashes.note.read_text(encoding="utf-8")
                if not piece or len(crashes.fatal) >= most:
                    raise
                crashes = crashes._replace(fatal=crashes.fatal | {piece})


def environment() -> dict[str, str]:
    """Returns the environment for a new process.

    That process finds the same packages as this one, and takes only the GPU memory that it needs.
    """
    folders = [os.path.abspath(folder) for folder in sys.path]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(folders), "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def last_line(output: bytes) -> str:
    """Returns the last line that a process wrote."""
    return output.decode(errors="replace").strip().rpartition("\n")[2][:_LONGEST_LAST_WORDS]


def serve() -> None:
    """Answers each request in the child, until the parent has gone."""
    # Whatever is printed from here on, by native code too, must not end up among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            function, args = pickle.load(sys.stdin.buffer)
            answers.write(pickle.dumps(_outcome(function, args)))
            answers.flush()


def _outcome(function: Callable[..., object], args: tuple[object, ...]) -> tuple[object, Optional[Exception]]:
    try:
        return function(*args), None
    except Exception as error:
        return None, error
