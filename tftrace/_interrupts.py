"""Holds Ctrl-C back while state is half changed."""

import signal
import sys
import threading
from types import FrameType, TracebackType
from typing import Callable, Optional, Union


class HeldInterrupt:
    """Inside the block a SIGINT is only noted. The program's own handler gets it at the end."""

    def __init__(self, on_repeat: Callable[[], None] = lambda: None) -> None:
        self.arrived = False
        self._on_repeat = on_repeat
        self._handler: Union[Callable[[int, Optional[FrameType]], object], int, None] = None

    def __enter__(self) -> "HeldInterrupt":
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, _: object, error: Optional[BaseException], traceback: Optional[TracebackType]) -> bool:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        is_unwinding = isinstance(error, KeyboardInterrupt)
        if not self.arrived or not callable(self._handler):
            return False
        if is_unwinding and self._handler is signal.default_int_handler:
            return False
        self._handler(signal.SIGINT, sys._getframe(1))
        # The handler chose to go on, so the KeyboardInterrupt that ended the block early stays ours.
        return is_unwinding

    def _note(self, *_: object) -> None:
        if self.arrived:
            self._on_repeat()
        self.arrived = True
