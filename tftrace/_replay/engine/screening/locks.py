"""Keeps a replay from waiting for a lock without end, and from leaving one held."""

import threading
from collections.abc import Collection
from typing import Any, Optional

LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SECONDS_TO_WAIT = 1.0


class HeldLocks:
    """Lives for one run. A `with` block releases its own lock when the run is stopped, and `acquire` does not."""

    def __init__(self) -> None:
        self._tried: dict[int, object] = {}
        self._acquired: list[Any] = []

    def before_use(self, lock: Any, methods: Collection[str]) -> Optional[str]:
        """Why the line must not run, if it must not."""
        acquires, releases = "acquire" in methods, "release" in methods
        # The line of a `with` runs again on the way out, while the block still holds the lock.
        if acquires or ("__enter__" in methods and id(lock) not in self._tried):
            self._tried[id(lock)] = lock
            if not lock.acquire(timeout=_SECONDS_TO_WAIT):
                return "it would wait for a lock that is held"
            lock.release()
        if acquires and not releases:
            self._acquired.append(lock)
        elif releases and not acquires:
            if lock not in self._acquired:
                return "it would release a lock that it did not take"
            self._acquired.remove(lock)
        return None

    def release_all(self) -> None:
        while self._acquired:
            try:
                self._acquired.pop().release()
            except RuntimeError:
                # The line ended before it took the lock.
                continue
