"""Reads and writes the files of saved calls that lie beside a log.

A file is a signature and then blobs, each after its length. The first blob holds the `Contents`.
"""

import enum
import hashlib
import itertools
import os
import secrets
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple, Optional, Union

import msgspec
from msgspec import Meta, Struct

from tftrace._errors import LogError
from tftrace._log.disk import files
from tftrace._log.events import Event, Location, Occasion, SavedCall, Source, Started, Trace

# A count, or a place in one of the lists of `Contents` or among the blobs that follow it.
Index = Annotated[int, Meta(ge=0, le=2**53)]
SIGNATURE = b"tftrace calls 2\n"
# Version 2 only added fields, so one reader serves both.
_READABLE = (b"tftrace calls 1\n", SIGNATURE)
MAX_FILE_BYTES = 8 << 30
MAX_CONTENTS_BYTES = 64 << 20
MAX_BLOBS = 1 << 20
_LENGTH = struct.Struct("<Q")

Blob = Union[bytes, memoryview]


class Dense(Struct, frozen=True, tag=True):
    """Holds a tensor. Its blob has the numbers as they lie in memory, or a MessagePack list of its strings."""

    dtype: str
    shape: Annotated[tuple[Index, ...], Meta(max_length=32)]
    blob: Index


class Packed(Struct, frozen=True, tag=True):
    """Holds a ragged or sparse element of a dataset. Its blob is a TensorProto."""

    blob: Index


class Variable(Struct, frozen=True, tag=True):
    """Holds a variable, as it was before the first of the calls."""

    name: str
    value: Dense
    trainable: bool = False
    is_loss_scale: bool = False
    # In a whole step: what the log's events call it.
    key: Optional[int] = None


class Table(Struct, frozen=True, tag=True):
    """Holds a lookup table."""

    keys: Dense
    values: Dense


class Opaque(Struct, frozen=True, tag=True):
    """Stands for an iterator, a summary writer or a dataset. A replay gives the graph an empty one."""

    is_resource: bool


Value = Union[Dense, Packed, Variable, Table, Opaque]


class TakenGradient(Struct, frozen=True):
    """Describes a place in a function where a tape was asked for gradients."""

    sources: tuple[Source, ...]
    # How the function refers to the target, and then to the parts of each gradient that is not missing.
    tensors: tuple[tuple[str, ...], ...]


class GraphFunction(Struct, frozen=True):
    """Holds one function of a graph. Its blob is a FunctionDef."""

    blob: Index
    # By the name of each node, the user's line that made it.
    lines: dict[str, Index]
    gradients: tuple[TakenGradient, ...]
    # In a whole step, for a node that a Keras layer made: its name, and the line that called it.
    layers: dict[str, str] = {}
    calls: dict[str, Index] = {}


class Graph(Struct, frozen=True):
    """Holds one trace. The first function is the one that was called."""

    trace: int
    functions: Annotated[tuple[GraphFunction, ...], Meta(min_length=1)]
    # The name that a report gives each output, such as `output['loss']`.
    outputs: tuple[str, ...]
    scales_loss: bool
    # For a whole step: no size of a batch is written into its ops.
    takes_any_rows: bool = False
    # For a whole step: every variable has the value that it had then.
    is_as_it_was: bool = True


class Answer(Struct, frozen=True):
    """Holds one run of the body of a `py_function` or a `numpy_function`."""

    token: str
    name: str
    inputs: tuple[Dense, ...]
    returned: Union[Dense, tuple[Dense, ...], None]
    gives_tensors: bool
    error: Optional[str]


class GraphCall(Struct, frozen=True):
    """Holds one call of a graph. Inputs and batches are places in `Contents.values`."""

    graph: Index
    step: Index
    inputs: tuple[Index, ...]
    # None where the call read from an iterator, and the batch did not come out.
    batches: Optional[tuple[tuple[Index, ...], ...]]
    answers: tuple[Answer, ...]
    # How many calls the trace had served before this one.
    number: Index = 0
    # What it returned, by the name of each output.
    result: Optional[dict[str, Dense]] = None
    # The type of the error that it raised.
    raised: Optional[str] = None


class Form(enum.Enum):
    """Says how the calls of a file belong together."""

    # Each starts from the saved variables.
    SINGLE = "single"
    # The same, for a call that was kept for a NaN or Inf.
    NON_FINITE = "non-finite"
    # Each starts from the variables that the one before it left.
    RUN_UP = "run-up"
    # One call, whose first function holds the eager ops of a whole step.
    STEP = "step"


class Compilers(Struct, frozen=True):
    """Holds the settings of the process that change what a graph computes."""

    auto_clustering: bool = False
    tensor_float_32: bool = True
    # The options of Grappler that the program has set.
    grappler: dict[str, Union[bool, int]] = {}
    # The type of device that ops ran on by default, and whether its products of floats kept only 10 bits.
    device: Annotated[str, Meta(pattern=r"^\w{0,16}$")] = ""
    multiplied_coarsely: bool = False


class Contents(Struct, frozen=True):
    """Holds everything in a file but its blobs."""

    form: Form
    compilers: Compilers
    lines: tuple[Location, ...]
    graphs: tuple[Graph, ...]
    values: tuple[Value, ...]
    calls: Annotated[tuple[GraphCall, ...], Meta(min_length=1)]
    # For a run-up: the step at which the recording met a NaN or Inf.
    non_finite_step: Index = 0


class WrittenFile(NamedTuple):
    """Holds what the log must say of a file, so that a reader can tell whether it is whole."""

    name: str
    size: int
    sha256: str


def folder_of(log: Path) -> Path:
    """Returns the folder of a log's calls. For a log that is opened through a link, it lies beside the file itself."""
    beside = log.with_name(f"{log.name}.calls")
    return folder_of(log.resolve()) if log.is_symlink() and not beside.is_dir() else beside


def label_of(started: Started, occasion: Occasion, trace: int) -> str:
    """Returns how a file's name begins. That tells it from the files of an earlier log of the same name."""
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
                    saved = SavedCall(occasion, event.function, event.id, path.name, path.stat().st_size)
                    found.append(msgspec.structs.replace(saved, order=event.order, time=event.time, step=event.step))
    return found


def size_with(contents: bytes, blob_sizes: Iterable[int]) -> int:
    return len(SIGNATURE) + sum(_LENGTH.size + size for size in (len(contents), *blob_sizes))


def write(log: Path, label: str, contents: bytes, blobs: Iterable[Blob]) -> WrittenFile:
    """Writes one file.

    Each blob is asked for only when it is written, so that no second copy of the call is in memory.
    """
    folder = folder_of(log)
    folder.mkdir(mode=0o700, exist_ok=True)
    name, digest = f"{label}-{secrets.token_hex(4)}.call", hashlib.sha256()
    with files.written_whole(folder / name, overwrite=True) as file:
        for piece in _pieces(contents, blobs):
            file.write(piece)
            digest.update(piece)
        size = file.tell()
    return WrittenFile(name, size, digest.hexdigest())


def _pieces(contents: bytes, blobs: Iterable[Blob]) -> Iterator[Blob]:
    yield from (SIGNATURE, _LENGTH.pack(len(contents)), contents)
    for blob in blobs:
        yield from (_LENGTH.pack(len(blob)), blob)


def path_of(log: Path, saved: SavedCall) -> Path:
    """Returns the path of a saved call. A log can name only a file in its own folder."""
    return folder_of(log) / Path(saved.file).name


def read(log: Path, saved: SavedCall) -> tuple[Contents, list[bytes]]:
    """Reads one file, trusting nothing in it and allocating no more than its size. Raises LogError."""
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
