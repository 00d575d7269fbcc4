"""The files of saved calls that lie beside a log: a signature, then blobs with their lengths, the contents first."""

import hashlib
import itertools
import os
import secrets
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Union

import msgspec

from tftrace._errors import LogError
from tftrace._log import files
from tftrace._log.events import Event, Occasion, SavedCall, Started, Trace
from tftrace._log.saved_calls import Contents

SIGNATURE = b"tftrace calls 2\n"
# Version 2 only added fields, so one reader serves both.
_READABLE = (b"tftrace calls 1\n", SIGNATURE)
MAX_FILE_BYTES = 8 << 30
MAX_CONTENTS_BYTES = 64 << 20
MAX_BLOBS = 1 << 20
_LENGTH = struct.Struct("<Q")

Blob = Union[bytes, memoryview]


class Written(NamedTuple):
    """What the log must say of a file, so that a reader can tell whether it is whole."""

    name: str
    size: int
    sha256: str


def folder_of(log: Path) -> Path:
    """A log that is opened through a link has its calls beside the file itself."""
    beside = log.with_name(f"{log.name}.calls")
    return folder_of(log.resolve()) if log.is_symlink() and not beside.is_dir() else beside


def label_of(started: Started, occasion: Occasion, trace: int) -> str:
    """How a file's name begins. Its folder may also hold the files of an earlier log of the same name."""
    return f"{occasion.value}-{_run_id(started)}-{trace}"


def _run_id(started: Started) -> str:
    return hashlib.sha256(repr(started.time).encode()).hexdigest()[:8]


def with_unlisted(log: Path, events: list[Event]) -> list[Event]:
    """Adds an event, after that of its trace, for each whole file whose own did not reach the log before a kill."""
    started = next((event for event in events if isinstance(event, Started)), None)
    paths = sorted(folder_of(log).glob(f"*-{_run_id(started)}-*.call")) if started else []
    listed = {event.file for event in events if isinstance(event, SavedCall)}
    unlisted = [path for path in paths if path.name not in listed and path.is_file()]
    if started is None or not unlisted:
        return events
    found = []
    for event in events:
        found.append(event)
        if isinstance(event, Trace):
            for occasion, path in itertools.product(set(Occasion) - {Occasion.STEP}, unlisted):
                if path.name.startswith(f"{label_of(started, occasion, event.id)}-"):
                    about = occasion, event.function, event.id, path.name, path.stat().st_size
                    found.append(SavedCall(*about, order=event.order, time=event.time, step=event.step))
    return found


def size_with(contents: bytes, blob_sizes: Iterable[int]) -> int:
    return len(SIGNATURE) + sum(_LENGTH.size + size for size in (len(contents), *blob_sizes))


def write(log: Path, label: str, contents: bytes, blobs: Iterable[Blob]) -> Written:
    """Each blob is asked for only when it is written, so that no second copy of the call is ever in memory."""
    folder = folder_of(log)
    folder.mkdir(mode=0o700, exist_ok=True)
    name, digest = f"{label}-{secrets.token_hex(4)}.call", hashlib.sha256()
    with files.written_whole(folder / name, overwrite=True) as file:
        for piece in _pieces(contents, blobs):
            file.write(piece)
            digest.update(piece)
        size = file.tell()
    return Written(name, size, digest.hexdigest())


def _pieces(contents: bytes, blobs: Iterable[Blob]) -> Iterator[Blob]:
    yield from (SIGNATURE, _LENGTH.pack(len(contents)), contents)
    for blob in blobs:
        yield from (_LENGTH.pack(len(blob)), blob)


def path_of(log: Path, saved: SavedCall) -> Path:
    """A log can name only a file in its own folder."""
    return folder_of(log) / Path(saved.file).name


def read(log: Path, saved: SavedCall) -> tuple[Contents, list[bytes]]:
    """Trusts nothing in the file, and allocates no more than its size. Raises LogError."""
    path = path_of(log, saved)
    try:
        _check_size(path, saved)
        with path.open("rb") as file:
            contents, *blobs = _blobs(file, saved)
        return msgspec.msgpack.decode(contents, type=Contents), blobs
    except FileNotFoundError:
        raise LogError(f"{path} is missing; keep the folder {path.parent.name} beside the log") from None
    except OSError as error:
        raise LogError(f"cannot read {path}: {error.strerror or error}") from None
    except LogError:
        raise
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise damaged(path, error) from None


def damaged(path: Path, why: object) -> LogError:
    return LogError(f"{path} is damaged: {why!s:.200}")


def _check_size(path: Path, saved: SavedCall) -> None:
    status = os.stat(path)
    # Opening a pipe could wait for ever.
    if not stat.S_ISREG(status.st_mode):
        raise LogError(f"{path} is not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise LogError(f"{path} is too large: the limit for a file of saved calls is {MAX_FILE_BYTES >> 30} GiB")
    if status.st_size != saved.size:
        raise ValueError(f"it has {status.st_size:,} bytes, and the log says {saved.size:,}")


def _blobs(file: BinaryIO, saved: SavedCall) -> list[bytes]:
    signature = file.read(len(SIGNATURE))
    if signature not in _READABLE:
        raise ValueError("it does not begin as a file of saved calls does")
    digest = hashlib.sha256(signature)
    blobs: list[bytes] = []
    while prefix := file.read(_LENGTH.size):
        length = int.from_bytes(prefix, "little")
        if length > saved.size - file.tell() or (not blobs and length > MAX_CONTENTS_BYTES) or len(blobs) > MAX_BLOBS:
            raise ValueError("a part of it is longer than the file, or passes a limit")
        blobs.append(file.read(length))
        digest.update(prefix)
        digest.update(blobs[-1])
    # The log has no checksum for a file that it does not list.
    if saved.sha256 not in ("", digest.hexdigest()) or not blobs:
        raise ValueError("its checksum is not the one in the log")
    return blobs
