"""Writes the timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tftrace._log.disk import files
from tftrace._log.events import Call, Event, Gradient, Raised, Section, StateChange, Trace, Update

_PROCESS = 1


def write_chrome_trace(events: list[Event], path: Path, *, overwrite: bool) -> None:
    origin = min((_start(event) for event in events), default=0.0)
    threads: dict[int, int] = {}
    with files.written_whole(path, overwrite=overwrite) as file:
        name = {"ph": "M", "pid": _PROCESS, "name": "process_name", "args": {"name": "tftrace"}}
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[\n' + json.dumps(name).encode())
        for event in events:
            for entry in _entries(event):
                # Python's thread ids do not fit the 32 bits that viewers keep.
                thread = threads.setdefault(event.thread, len(threads) + 1)
                entry.update(ts=_microseconds(_start(event) - origin), pid=_PROCESS, tid=thread)
                file.write(b",\n" + json.dumps(entry, allow_nan=False).encode())
        file.write(b"\n]}\n")


def _entries(event: Event) -> Iterator[dict[str, Any]]:
    def entry(phase: str, category: str, name: str, **details: object) -> dict[str, Any]:
        return {"ph": phase, "cat": category, "name": name, "args": {"step": event.step, **details}}

    if isinstance(event, Trace):
        changes = [f"{change.argument}: {change.before} -> {change.after}" for change in event.changes]
        span = entry("X", "trace", f"trace {event.function}", trace=event.id, inputs=event.inputs, changes=changes)
        yield {**span, "dur": _microseconds(_seconds(event))}
    elif isinstance(event, Call):
        span = entry("X", "call", event.function, trace=event.trace, eager=event.eager)
        yield {**span, "dur": _microseconds(_seconds(event))}
    elif isinstance(event, Section):
        # Asynchronous spans, because sections need not nest with each other or with calls.
        yield {**entry("b" if event.opens else "e", "section", event.name), "id": 1}
    elif isinstance(event, StateChange):
        yield entry("i", "state", f"{event.read.path} changed", traced=event.read.value, now=event.value)
    elif isinstance(event, Raised):
        yield entry("i", "exception", event.failure.type, message=event.failure.message)
    elif isinstance(event, Update):
        yield entry("i", "update", f"{event.optimizer.class_name} update")
    elif isinstance(event, Gradient) and event.target is not None and math.isfinite(event.target):
        yield {"ph": "C", "name": "loss", "args": {f"site {event.site.id}": event.target}}


def _seconds(event: Event) -> float:
    return event.seconds if isinstance(event, (Trace, Call)) and 0 < event.seconds < 1e9 else 0.0


def _start(event: Event) -> float:
    return event.time - _seconds(event)


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 1)
