"""Opens a log, trusting nothing in it, and adds events to one."""

import codecs
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tftrace._errors import LogError
from tftrace._log import marks
from tftrace._log.disk import codec, format_1, format_2
from tftrace._log.events import Event, Unchecked

_END_OF_LOG = "the end of the log"
_TORN = "its last record is cut short and was left out; anything after it is missing"
_UNFINISHED = "the file was never finished: the run is still going, was killed or lost its disk, or the copy is partial"
_CHUNK_BYTES = 1 << 16


def read(path: Path) -> list[Event]:
    """Returns the events in a file, and then an `Unchecked` event for anything that it is known to lack."""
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
    """Returns the categories that a log was written without."""
    with path.open("rb") as file:
        omitted = _read_header(file, path).get("omitted")
    return frozenset(word for word in marks.CATEGORIES if isinstance(omitted, list) and word in omitted)


def _read_header(file: BinaryIO, path: Path) -> dict[str, Any]:
    line = file.readline(codec.MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8)
    if not line:
        raise LogError(f"{path} is empty, not a tftrace log")
    try:
        header = None if codec.exceeded(line) else msgspec.json.decode(line)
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
    decoder = codec.Decoder()
    upgrade = format_1.Upgrade() if version == 1 else None
    events: list[Event] = []
    # Two bytes more than the limit: one shows that it was passed, and one may be a carriage return.
    for number, line in enumerate(iter(lambda: file.readline(codec.MAX_RECORD_BYTES + 2), b""), start=2):
        if line.isspace():
            continue
        problem = codec.exceeded(line)
        if problem:
            raise LogError(f"{path} is damaged at line {number}: {problem}")
        try:
            record = msgspec.json.decode(line)
        except (msgspec.MsgspecError, ValueError) as error:
            if not line.endswith(b"\n") or not file.read(1):
                return events, [(_END_OF_LOG, _TORN)]
            raise LogError(f"{path} is damaged at line {number}: {error}") from None
        try:
            if upgrade is not None:
                upgrade.rewrite(record)
            if version <= 2:
                format_2.rewrite(record)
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


def append(path: Path, events: Iterable[Event]) -> None:
    """Adds events to a log in one write, without what the log omits. They must refer to no definition."""
    encoder = codec.Encoder(omitted_from(path))
    lines = b"".join(encoder.encode(event) or b"" for event in events)
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        rest = _after_last_newline(file, size)
        if rest and _is_whole(rest):
            lines = b"\n" + lines
        elif rest:
            # A kill tore this record. Readers leave it out, but in the middle of a log it would count as damage.
            size = file.truncate(size - len(rest))
        if file.write(lines) != len(lines):
            file.truncate(size)
            raise OSError(f"cannot add to {path}: the disk is full")
        os.fsync(file.fileno())


def _after_last_newline(file: BinaryIO, size: int) -> bytes:
    chunks = []
    while size:
        start = file.seek(max(0, size - _CHUNK_BYTES))
        _, newline, rest = file.read(size - start).rpartition(b"\n")
        chunks.append(rest)
        size = 0 if newline else start
    return b"".join(reversed(chunks))


def _is_whole(record: bytes) -> bool:
    try:
        return not codec.exceeded(record) and isinstance(msgspec.json.decode(record), dict)
    except (msgspec.MsgspecError, ValueError):
        return False
