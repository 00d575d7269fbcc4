"""Opens a log, trusting nothing in it."""

import codecs
import stat
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tftrace._errors import LogError
from tftrace._log import codec, limits, marks
from tftrace._log.events import Event, Unchecked

_END_OF_LOG = "the end of the log"
_TORN = "its last record is cut short and was left out; anything after it is missing"
_UNFINISHED = "the file was never finished: the run is still going, was killed or lost its disk, or the copy is partial"


def read(path: Path) -> list[Event]:
    """The events in a file, then an `Unchecked` event for anything that it is known to lack."""
    try:
        mode = path.stat().st_mode
        # Opening a pipe could wait for ever.
        if not stat.S_ISREG(mode):
            raise LogError(f"{path} is {'a directory' if stat.S_ISDIR(mode) else 'not a regular file'}, not a log")
        with path.open("rb") as file:
            header = _read_header(file, path)
            events, gaps = _read_records(file, path, header["version"])
    except FileNotFoundError:
        raise LogError(f"{path} does not exist") from None
    except OSError as error:
        raise LogError(f"cannot read {path}: {error.strerror or error}") from None
    omitted = header.get("omitted")
    if isinstance(omitted, list):
        gaps += [(word, "left out of this log on request") for word in (marks.DATA, marks.WEIGHTS) if word in omitted]
    return _with_gaps(events, gaps)


def omitted_from(path: Path) -> frozenset[str]:
    """The categories that a log was written without."""
    with path.open("rb") as file:
        omitted = _read_header(file, path).get("omitted")
    return frozenset(word for word in marks.CATEGORIES if isinstance(omitted, list) and word in omitted)


def _read_header(file: BinaryIO, path: Path) -> dict[str, Any]:
    line = file.readline(limits.MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8)
    if not line:
        raise LogError(f"{path} is empty, not a tftrace log")
    try:
        header = None if limits.exceeded(line) else msgspec.json.decode(line)
    except (msgspec.MsgspecError, ValueError):
        header = None
    if not isinstance(header, dict) or header.get("format") != codec.FORMAT:
        raise LogError(f"{path} is not a tftrace log: its first line is not a tftrace header")
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise LogError(f"{path} is damaged at line 1: the header has no format version")
    if version > codec.VERSION:
        raise LogError(
            f"{path} has format version {version}, which is newer than this tftrace reads ({codec.VERSION}); "
            "upgrade tftrace"
        )
    return header


def _read_records(file: BinaryIO, path: Path, version: int) -> tuple[list[Event], list[tuple[str, str]]]:
    decoder = codec.Decoder(version)
    events: list[Event] = []
    # Two bytes more than the limit: one shows that it was passed, and one may be a carriage return.
    for number, line in enumerate(iter(lambda: file.readline(limits.MAX_RECORD_BYTES + 2), b""), start=2):
        if line.isspace():
            continue
        problem = limits.exceeded(line)
        if problem:
            raise LogError(f"{path} is damaged at line {number}: {problem}")
        try:
            record = msgspec.json.decode(line)
        except (msgspec.MsgspecError, ValueError) as error:
            if not line.endswith(b"\n") or not file.read(1):
                return events, [(_END_OF_LOG, _TORN)]
            raise LogError(f"{path} is damaged at line {number}: {error}") from None
        try:
            event = decoder.decode(record)
        except ValueError as error:
            raise LogError(f"{path} is damaged at line {number}, or is from a newer tftrace: {error}") from None
        if event is not None:
            events.append(event)
    return events, [] if decoder.ended else [(_END_OF_LOG, _UNFINISHED)]


def _with_gaps(events: list[Event], gaps: list[tuple[str, str]]) -> list[Event]:
    last = events[-1] if events else Event()
    # A log that was loaded and saved again already says so.
    known = {(event.subject, event.reason) for event in events if isinstance(event, Unchecked)}
    order = max((event.order for event in events), default=0)
    for offset, (subject, reason) in enumerate((gap for gap in gaps if gap not in known), start=1):
        events.append(Unchecked(subject, reason, order=order + offset, time=last.time, step=last.step))
    return events
