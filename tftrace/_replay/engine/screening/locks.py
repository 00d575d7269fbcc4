"""Keeps a replay from waiting for a lock without end, and from leaving one held."""

import threading
from typing import Any

from tftrace._replay.engine.stops import Stop

LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SECONDS_TO_WAIT = 1.0


class HeldLocks:
    """Lives for one run. A `with` block releases its own lock when the run is stopped, and `acquire` does not."""

    def __init__(self) -> None:
        self._acquired: list[Any] = []

    def before_use(self, lock: Any, method: str) -> None:
        """Raises Stop."""
        if method in ("acquire", "__enter__"):
            if not lock.acquire(timeout=_SECONDS_TO_WAIT):
                raise Stop("it would wait for a lock that is held")
            lock.release()
        if method == "acquire":
            self._acquired.append(lock)
        elif method == "release":
            if lock not in self._acquired:
                raise Stop("it would release a lock that it did not take")
            self._acquired.remove(lock)

    def release_all(self) -> None:
        while self._acquired:
            try:
                self._acquired.pop().release()
            except RuntimeError:
                # The line ended before it took the lock.
                continue
