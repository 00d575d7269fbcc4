"""Adds events to a log that another process wrote."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import msgspec

from tftrace._log import codec, limits, reader
from tftrace._log.events import Event

_CHUNK_BYTES = 1 << 16


def append(path: Path, events: Iterable[Event]) -> None:
    """The events must refer to no definition. They lose what the log omits, and go to the file in one write."""
    encoder = codec.Encoder(reader.omitted_from(path))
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
        return not limits.exceeded(record) and isinstance(msgspec.json.decode(record), dict)
    except (msgspec.MsgspecError, ValueError):
        return False
