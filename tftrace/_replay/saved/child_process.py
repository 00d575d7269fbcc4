"""Replays saved calls in a process of their own, because a graph can crash TensorFlow's native code."""

import tempfile
import time
from pathlib import Path

from tftrace._child import Child, ChildDied
from tftrace._errors import LogError
from tftrace._log.events import Event, SavedCall, Trace
from tftrace._replay.saved import session
from tftrace._replay.saved.session import Crashes, SavedReplay

# For a process that is starting, or is inside a kernel, when the time budget ends.
_GRACE_SECONDS = 120


def replay(log: Path, events: list[Event], seconds: float) -> SavedReplay:
    """After a crash it begins again, and refuses the file that was running."""
    deadline = time.monotonic() + seconds
    latest = Event(order=max(event.order for event in events), step=max(event.step for event in events))
    needed = [*(event for event in events if isinstance(event, (Trace, SavedCall))), latest]
    with tempfile.TemporaryDirectory(prefix="tftrace-") as folder, Child(is_heard=True) as child:
        crashes = Crashes(set(), Path(folder, "running"))
        while True:
            crashes.running.write_text("", encoding="utf-8")
            left = deadline - time.monotonic()
            try:
                return child.call(max(left, 0) + _GRACE_SECONDS, session.replay, log, needed, left, crashes)
            except ChildDied:
                file = crashes.running.read_text(encoding="utf-8")
                if not file:
                    raise LogError(f"the process that replays {log} died before it had opened a saved call") from None
                crashes.files.add(file)
