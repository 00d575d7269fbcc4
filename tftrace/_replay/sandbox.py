"""Keeps a replay from touching anything outside itself."""

import builtins
import contextlib
import io
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, Callable, Optional, Protocol

from tftrace._compat import functions, internals
from tftrace._compat.patching import Patches
from tftrace._interrupts import HeldInterrupt
from tftrace._replay.stops import OutOfTime, Stop
from tftrace._state import impure, places
from tftrace._state.frames import is_replica_thread
from tftrace._state.places import Owner

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_OUTSIDE_EVENTS = {
    *("os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.truncate", "os.link", "os.symlink", "os.chmod"),
    *("os.system", "os.exec", "os.fork", "os.posix_spawn", "os.kill", "os.putenv", "subprocess.Popen"),
    *("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo", "sqlite3.connect", "builtins.input"),
    *("_thread.start_new_thread", "_thread.start_joinable_thread"),
}
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
# An audit hook cannot be removed, so one is added for good and does nothing while this is empty.
_audited: list["Sandbox"] = []
_audit_hook_added = threading.Event()


class Guest(Protocol):
    """The run in progress, to which the sandbox hands what it intercepts."""

    intercepts_ops: bool

    def op(self, op_type: str, inputs: list[Any], attrs: tuple[Any, ...], count: int) -> Any: ...
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[..., Any]) -> Any: ...
    def gradient(self, arguments: dict[str, Any], result: Any) -> None: ...
    def custom_gradient(self, function: Any, args: Any, kwargs: Any) -> None: ...
    def seed(self, seed: Any) -> None: ...
    def halt(self, stop: Stop) -> None: ...


class Sandbox:
    def __init__(self, seconds: float) -> None:
        self.guest: Optional[Guest] = None
        self.converted: dict[CodeType, Any] = {}
        self._deadline = time.monotonic() + seconds
        self._thread = threading.get_ident()
        self._interrupt = HeldInterrupt(self._on_second_interrupt)

    def check(self) -> None:
        """Ctrl-C and the time budget take effect only here, never while state is being put back."""
        if self._interrupt.arrived:
            raise KeyboardInterrupt
        if time.monotonic() > self._deadline:
            raise OutOfTime

    def _guest(self) -> Optional[Guest]:
        """Other threads, such as those that feed tf.data, go on as if nothing were happening."""
        return self.guest if threading.get_ident() == self._thread or is_replica_thread() else None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        patches = Patches()
        with self._interrupt, contextlib.ExitStack() as undo:
            undo.callback(patches.undo)
            self._patch(patches)
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.CRITICAL)
            undo.enter_context(_without_warnings())
            undo.enter_context(contextlib.redirect_stdout(_Muffled(sys.stdout, self._guest)))
            undo.enter_context(contextlib.redirect_stderr(_Muffled(sys.stderr, self._guest)))
            if not _audit_hook_added.is_set():
                _audit_hook_added.set()
                sys.addaudithook(_audit)
            _audited.append(self)
            undo.callback(_audited.remove, self)
            yield

    def _on_second_interrupt(self) -> None:
        """For code that never reaches a check."""
        if self.guest is not None:
            raise KeyboardInterrupt

    def _patch(self, patches: Patches) -> None:
        hooks = {
            "call": self._on_call,
            "gradient": self._on_gradient,
            "custom_gradient": self._on_custom_gradient,
            "convert": self._on_convert,
            "seed": self._on_seed,
        }
        for role, hook in hooks.items():
            patches.wrap(*internals.TARGETS[role][:2], hook)
        patches.replace(*internals.TARGETS["fast_op"][:2], self._fast_op)
        patches.replace(*internals.TARGETS["slow_op"][:2], self._slow_op)
        patches.replace(builtins, "print", self._print)

    @contextlib.contextmanager
    def clock_moved(self, seconds: float) -> Iterator[None]:
        """The user's code, and no other, sees a later time: a float32 cannot tell one `time.time()` from the next."""

        def later(clock: Callable[[], float]) -> Callable[[], float]:
            def read() -> float:
                is_user = places.owner_of(sys._getframe(1).f_code.co_filename) is Owner.USER
                return clock() + (seconds if is_user and self._guest() else 0)

            return read

        patches = Patches()
        try:
            for name in _CLOCKS:
                patches.replace(time, name, later)
            yield
        finally:
            patches.undo()

    def _fast_op(self, execute: Callable[..., Any]) -> Callable[..., Any]:
        def hooked(*args: Any) -> Any:
            guest = self.guest and self._guest()
            if guest and guest.intercepts_ops:
                raise internals.FallbackException("replay")
            return execute(*args)

        return hooked

    def _slow_op(self, execute: Callable[..., Any]) -> Callable[..., Any]:
        def hooked(*args: Any) -> Any:
            guest = self.guest and self._guest()
            if guest and guest.intercepts_ops:
                op_type = args[2].decode() if isinstance(args[2], bytes) else args[2]
                return guest.op(op_type, list(args[3]), tuple(args[4] or ()), args[5])
            return execute(*args)

        return hooked

    def _print(self, original: Callable[..., None]) -> Callable[..., None]:
        def print(*args: Any, **kwargs: Any) -> None:
            if not self._guest():
                original(*args, **kwargs)

        print.autograph_info__ = None  # type: ignore[attr-defined]
        return print

    def _on_call(
        self, wrapped: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        guest = self._guest()
        return guest.call(function, args, kwargs, wrapped) if guest else wrapped(*args, **kwargs)

    def _on_gradient(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, guest = wrapped(*args, **kwargs), self._guest()
        if guest and internals.executing_eagerly() and not functions.gradient_is_for_an_op():
            guest.gradient({**dict(zip(("target", "sources"), args)), **kwargs}, result)
        return result

    def _on_custom_gradient(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        guest = self._guest()
        if guest:
            guest.custom_gradient(*args)
        return wrapped(*args, **kwargs)

    def _on_convert(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        converted = wrapped(*args, **kwargs)
        functions.register_conversion(args[0], converted, self.converted)
        return converted

    def _on_seed(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guest = self._guest()
        return guest.seed(args[0]) if guest else wrapped(*args, **kwargs)


class _Muffled(io.TextIOBase):
    def __init__(self, stream: Any, guest: Callable[[], Any]) -> None:
        self.muffles, self._guest = stream, guest

    def write(self, text: str) -> int:
        return len(text) if self._guest() or self.muffles is None else self.muffles.write(text)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """`catch_warnings` would make Python forget which warnings it has shown once already."""
    ignore_all: Any = ("ignore", None, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, ignore_all)
    try:
        yield
    finally:
        filters[:] = [entry for entry in filters if entry is not ignore_all]


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _audited or not (event in _OUTSIDE_EVENTS or (event == "open" and (args[2] or 0) & _WRITE_FLAGS)):
        return
    guest = _audited[-1]._guest()
    if guest is None:
        return
    spots = list(places.stack(sys._getframe(1)))
    cause = next((spot for spot in spots if not places.is_stdlib(spot[0])), None)
    # AutoGraph writes its code to files, imports write bytecode, and a strategy starts threads.
    if cause and not any("importlib" in spot[0] for spot in spots) and not places.is_tensorflow(cause[0]):
        what = f"it opens {args[0]} for writing" if event == "open" else f"it calls {event}"
        guest.halt(Stop(what, impure.OUTPUT, places.user_spot(spots)))
