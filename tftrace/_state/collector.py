"""Tells when the garbage collector is at work. The finalizers and callbacks that it runs are no part of a function."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import Optional


class Collector:
    """While it is followed, `thread` is the one on which Python is collecting garbage, if any."""

    def __init__(self) -> None:
        self.thread: Optional[int] = None

    def is_running_here(self) -> bool:
        return self.thread is not None and self.thread == threading.get_ident()

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        # The program's own callbacks lie between these two. A collection may come between the two lines, and one whose
        # start was noted without its end would have this thread pass for the collector until the next.
        gc.callbacks.append(self._note_stop)
        gc.callbacks.insert(0, self._note_start)
        try:
            yield
        finally:
            gc.callbacks.remove(self._note_start)
            gc.callbacks.remove(self._note_stop)
            self.thread = None

    def _note_start(self, phase: str, _: object) -> None:
        if phase == "start":
            self.thread = threading.get_ident()

    def _note_stop(self, phase: str, _: object) -> None:
        if phase == "stop":
            self.thread = None
