"""The arguments of `record`, checked before anything is patched."""

import os
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

from tftrace._log.disk.privacy import check_omit
from tftrace._log.marks import DATA, WEIGHTS

_MIB = 1 << 20


@dataclass(frozen=True)
class Options:
    """The checked arguments of one recording."""

    path: Optional[Path]
    taps: bool
    watch: tuple[object, ...]
    warn: bool
    gradient_steps: Container[int]
    memory_bytes: int
    disk_bytes: int
    omit: frozenset[str]
    strict: bool

    @property
    def disk_bytes_for_calls(self) -> int:
        """The part of `disk_bytes` for saved calls. They are of no use without both their data and their weights."""
        are_saved = self.path is not None and self.omit.isdisjoint((DATA, WEIGHTS))
        return self.disk_bytes // 2 if are_saved else 0


def check_options(**given: Any) -> Options:
    path = given["path"]
    if path is not None and not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a file name, not {type(path).__name__}")
    for name in ("taps", "warn", "strict"):
        if not isinstance(given[name], bool):
            raise TypeError(f"{name} must be True or False, not {given[name]!r}")
    return Options(
        path=None if path is None else Path(path),
        taps=given["taps"],
        watch=_watched(given["watch"]),
        warn=given["warn"],
        gradient_steps=_steps(given["keep_gradients"]),
        memory_bytes=_bytes("memory_mb", given["memory_mb"]),
        disk_bytes=_bytes("disk_mb", given["disk_mb"]),
        omit=check_omit(given["omit"]),
        strict=given["strict"] or os.environ.get("TFTRACE_STRICT") == "1",
    )


def _watched(watch: object) -> tuple[object, ...]:
    if not isinstance(watch, (list, tuple, set)):
        raise TypeError(f"watch must be a list of functions, layers or models, not {type(watch).__name__}")
    for item in watch:
        if not callable(item) or isinstance(item, type):
            raise TypeError(f"watch takes functions, layers and models, not {item!r}")
    return tuple(watch)


def _steps(steps: object) -> Container[int]:
    if type(steps) is int and steps >= 0:
        return range(steps)
    if isinstance(steps, range):
        return steps
    if isinstance(steps, Iterable) and hasattr(steps, "__len__") and all(type(s) is int and s >= 0 for s in steps):
        return frozenset(steps)
    raise ValueError(f"keep_gradients must be a number of first steps or a collection of steps, not {steps!r}")


def _bytes(name: str, mebibytes: object) -> int:
    if isinstance(mebibytes, bool) or not isinstance(mebibytes, (int, float)) or not 1 <= mebibytes < float("inf"):
        raise ValueError(f"{name} must be a number of at least 1, not {mebibytes!r}")
    return int(mebibytes * _MIB)
