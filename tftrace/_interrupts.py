"""Holds Ctrl-C back while state is half changed."""

import signal
import sys
import threading
from types import TracebackType
from typing import Any, Callable, Optional


class HeldInterrupt:
    """Inside the block a SIGINT is only noted. The program's own handler gets it at the end."""

    def __init__(self, on_repeat: Callable[[], None] = lambda: None) -> None:
        self.arrived = False
        self._on_repeat = on_repeat
        self._handler: Any = None

    def __enter__(self) -> "HeldInterrupt":
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, _: Any, error: Optional[BaseException], traceback: Optional[TracebackType]) -> bool:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        is_unwinding = isinstance(error, KeyboardInterrupt)
        if not self.arrived or (is_unwinding and self._handler is signal.default_int_handler):
            return False
        self._handler(signal.SIGINT, sys._getframe(1))
        # The handler chose to go on, so the KeyboardInterrupt that ended the block early stays ours.
        return is_unwinding

    def _note(self, *_: Any) -> None:
        if self.arrived:
            self._on_repeat()
        self.arrived = True
