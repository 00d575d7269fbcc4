"""Pins what a script learns from the system: the time, its process, random bytes, and the order of a folder."""

import contextlib
import ctypes
import datetime
import gc
import os
import pathlib
import random
import time
from collections.abc import Iterable
from typing import Callable, Optional, TypeVar

from tftrace._log.chance import ChanceSource
from tftrace._repeat.pins import Pins, Replacement, replace

T = TypeVar("T")
_CLOCKS = [f"{name}{unit}" for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")]
# These hand the system's answer on to their callers.
_GO_BETWEENS = ("random", "secrets", "uuid")


def install(pins: Pins) -> None:
    real_process = os.getpid

    def ask(original: Callable[..., T], *args: object, **kwargs: object) -> T:
        natural, inlet = original(*args, **kwargs), pins.direct_inlet(ChanceSource.CLOCK, _GO_BETWEENS)
        return natural if inlet is None else pins.answer(inlet, natural)

    def send_signal(original: Callable[[int, int], None], process: int, number: int) -> None:
        """The id of an earlier run may belong to another program by now."""
        told = [use.answers[:1] for inlet, use in list(pins.uses.items()) if inlet.source is ChanceSource.CLOCK]
        original(real_process() if [process] in told else process, number)

    def list_names(original: Callable[..., list[str]], *args: object, **kwargs: object) -> list[str]:
        return in_pinned_order(pins, original(*args, **kwargs), os.fspath)

    def scan(original: Callable[..., "os._ScandirIterator[str]"], *args: object, **kwargs: object) -> "_Scan":
        with original(*args, **kwargs) as entries:
            return _Scan(in_pinned_order(pins, entries, lambda entry: entry.name))

    for owner, name in (*((time, name) for name in _CLOCKS), (os, "getpid"), (os, "urandom"), (random, "_urandom")):
        replace(owner, name, ask)
    for name in ("now", "utcnow"):
        _set_on_native_class(datetime.datetime, name, classmethod(Replacement(vars(datetime.datetime)[name], ask)))
    replace(os, "kill", send_signal)
    # Before Python 3.11, pathlib has its own references to the two functions.
    for lister in filter(None, (os, vars(pathlib).get("_normal_accessor"))):
        replace(lister, "listdir", list_names)
        replace(lister, "scandir", scan)
    # shutil asks this set what is safe.
    if os.supports_fd:
        os.supports_fd.update((os.listdir, os.scandir))


def in_pinned_order(pins: Pins, items: Iterable[T], name_of: Callable[[T], str]) -> list[T]:
    listed, inlet = list(items), pins.inlet(ChanceSource.FOLDER)
    if inlet is None or len(listed) < 2:
        return listed
    order = pins.answer(inlet, [os.path.basename(name_of(item)) for item in listed])
    place = {name: index for index, name in enumerate(order)}
    return sorted(listed, key=lambda item: place.get(os.path.basename(name_of(item)), len(place)))


class _Scan(contextlib.AbstractContextManager):
    """What `os.scandir` returns, for entries that have been read already."""

    def __init__(self, entries: list["os.DirEntry[str]"]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Scan":
        return self

    def __next__(self) -> "os.DirEntry[str]":
        return next(self._entries)

    def __exit__(self, *_: Optional[object]) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _set_on_native_class(owner: type, name: str, value: object) -> None:
    """A subclass in its place would break `isinstance` and pickling. This process ends with the script."""
    (attributes,) = gc.get_referents(vars(owner))
    attributes[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
