"""Keeps what a replay prints, logs and warns from being shown. Other threads are heard as always."""

import builtins
import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Callable, TextIO, cast

from tftrace._compat.patching import Patches

# Whether the thread that asks is to be quiet.
IsQuiet = Callable[[], bool]


@contextlib.contextmanager
def quiet(is_quiet: IsQuiet) -> Iterator[None]:
    """Silences `print`, logging, warnings and the standard streams for the threads that are to be quiet."""

    def muffled(original: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            return None if is_quiet() else original(*args, **kwargs)

        call.autograph_info__ = None  # type: ignore[attr-defined]
        return call

    patches = Patches()
    with contextlib.ExitStack() as undo:
        undo.callback(patches.undo)
        patches.replace(builtins, "print", muffled)
        patches.replace(logging.Handler, "handle", muffled)
        undo.enter_context(_without_warnings(is_quiet))
        standard = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        for stream in standard:
            if getattr(stream, "__dict__", None) is None:
                continue
            # Code may hold the stream itself. An attribute of the object hides the method of its class.
            for name in ("write", "writelines"):
                if name not in vars(stream) and hasattr(stream, name):
                    vars(stream)[name] = muffled(getattr(stream, name))
                    undo.callback(vars(stream).pop, name, None)
        if sys.stdout is not None:
            undo.enter_context(contextlib.redirect_stdout(cast(TextIO, _Muffled(sys.stdout, is_quiet))))
        if sys.stderr is not None:
            undo.enter_context(contextlib.redirect_stderr(cast(TextIO, _Muffled(sys.stderr, is_quiet))))
        yield


class _Muffled:
    """Stands in for a standard stream. A quiet thread gets one that leads nowhere."""

    def __init__(self, stream: TextIO, is_quiet: IsQuiet) -> None:
        self.muffles, self._is_quiet = stream, is_quiet

    def __getattr__(self, name: str) -> object:
        return getattr(NOWHERE if self._is_quiet() else self.muffles, name)


class _Discarding(io.RawIOBase):
    """A file that keeps nothing."""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return len(data)


NOWHERE = io.TextIOWrapper(io.BufferedWriter(_Discarding()), encoding="utf-8", errors="replace")


@contextlib.contextmanager
def _without_warnings(is_quiet: IsQuiet) -> Iterator[None]:
    """Ignores the warnings of quiet threads.

    `catch_warnings` acts on every thread, and would make Python forget which warnings it has shown once.
    """

    class WhenQuiet(type):
        """A filter matches a warning through `issubclass`."""

        def __subclasscheck__(cls, subclass: type) -> bool:
            return is_quiet()

    ignore: Any = ("ignore", None, WhenQuiet("AnyWarning", (Warning,), {}), None, 0)
    filters: Any = warnings.filters
    filters.insert(0, ignore)
    try:
        yield
    finally:
        filters[:] = [entry for entry in filters if entry is not ignore]
