"""Creates files without harming the ones that exist. They hold the user's data, so only their owner can read them."""

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def written_whole(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """Opens a file that appears at `path` complete, or not at all."""
    check_free(path, overwrite=overwrite)
    target = path.resolve()
    draft = target.with_name(f".tftrace-{secrets.token_hex(6)}.tmp")
    try:
        with _create(draft, shown_as=path, buffering=-1) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            # Claim the name first: another process may have taken it meanwhile.
            _create(target, shown_as=path, buffering=0).close()
        elif target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def check_free(path: Path, *, overwrite: bool) -> None:
    """Raises what `written_whole` would, for a caller that has much work to do first."""
    _check_place(path)
    if not overwrite and os.path.lexists(path):
        raise _exists(path)
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")


def create_at_free_name(path: Path) -> tuple[Path, BinaryIO]:
    """Creates an unbuffered file at `path`, or at the first free one of run.1.tftrace, run.2.tftrace and so on."""
    _check_place(path)
    siblings = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1))
    candidate = path
    while True:
        try:
            return candidate, _create(candidate, shown_as=candidate, buffering=0)
        except FileExistsError:
            candidate = next(siblings)


def _check_place(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a directory; give the name of a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {path.parent}")


def _create(path: Path, *, shown_as: Path, buffering: int) -> BinaryIO:
    try:
        # `tftrace replay` may add to a log whose job is still writing it.
        return open(
            path, "x+b", buffering=buffering, opener=lambda name, flags: os.open(name, flags | os.O_APPEND, 0o600)
        )
    except FileExistsError:
        raise _exists(shown_as) from None
    except OSError as error:
        raise type(error)(f"cannot write {shown_as}: {error.strerror}") from None


def _exists(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} already exists; pass overwrite=True to replace it")
