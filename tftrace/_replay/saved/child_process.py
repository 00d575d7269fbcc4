"""Replays saved calls in a process of their own, because a graph can crash TensorFlow's native code."""

import multiprocessing
import tempfile
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

from tftrace._errors import LogError
from tftrace._log.events import Event, SavedCall, Trace
from tftrace._replay.saved import session
from tftrace._replay.saved.session import Crashes, SavedReplay


def replay(log: Path, events: list[Event], seconds: float) -> SavedReplay:
    """After a crash it begins again, and refuses the file that was running."""
    deadline = time.monotonic() + seconds
    latest = Event(order=max(event.order for event in events), step=max(event.step for event in events))
    needed = [*(event for event in events if isinstance(event, (Trace, SavedCall))), latest]
    with tempfile.TemporaryDirectory(prefix="tftrace-") as folder:
        crashes = Crashes(set(), Path(folder, "running"))
        while True:
            crashes.running.write_text("", encoding="utf-8")
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    return pool.submit(session.replay, log, needed, deadline - time.monotonic(), crashes).result()
            except BrokenProcessPool:
                file = crashes.running.read_text(encoding="utf-8")
                if not file:
                    raise LogError(f"the process that replays {log} died before it had opened a saved call") from None
                crashes.files.add(file)
