"""Holds Ctrl-C and other signals back while state is half changed."""

import signal
import sys
import threading
from types import FrameType, TracebackType
from typing import Callable, Optional, Union


class HeldInterrupt:
    """Holds Ctrl-C back inside a block. The program's own handler gets it at the end."""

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


class _FromHandler(BaseException):
    """Carries what a signal handler raised past the code that contains tftrace's own errors."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class HeldSignals:
    """Holds all signals but SIGINT back inside a block.

    They reach the program's handlers at `deliver`, or at the end.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, Optional[FrameType]], object]] = {}
        self._arrived: list[int] = []

    def __enter__(self) -> "HeldSignals":
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals() - {signal.SIGINT}:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._note)
        return self

    def __exit__(self, _: object, error: Optional[BaseException], traceback: Optional[TracebackType]) -> None:
        for number, handler in self._handlers.items():
            # A handler that was delivered may have installed another.
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)
        if isinstance(error, _FromHandler):
            raise error.error from None
        self._run_handlers()

    def deliver(self) -> None:
        try:
            self._run_handlers()
        except Exception as error:
            raise _FromHandler(error) from None

    def _run_handlers(self) -> None:
        while self._arrived:
            number = self._arrived.pop(0)
            self._handlers[number](number, sys._getframe(1))

    def _note(self, number: int, _: Optional[FrameType]) -> None:
        self._arrived.append(number)
