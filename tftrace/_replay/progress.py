"""Tells someone at a terminal what a long replay is doing."""

import sys
import time

_QUIET_SECONDS = 2.0


class ProgressLine:
    """One line that is written over, and only once the work has proved long."""

    def __init__(self) -> None:
        # Taken now, since the sandbox replaces the standard streams.
        self._stream = sys.stderr
        self._started = time.monotonic()
        self._width = 0

    def show(self, text: str) -> None:
        if time.monotonic() - self._started > _QUIET_SECONDS and self._stream and self._stream.isatty():
            self._write("".join(filter(str.isprintable, text))[:79])

    def close(self) -> None:
        if self._width:
            self._write("")

    def _write(self, text: str) -> None:
        self._stream.write(f"\r{' ' * self._width}\r{text}")
        self._stream.flush()
        self._width = len(text)
