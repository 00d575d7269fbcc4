"""Keeps a replay from touching anything outside itself."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Callable, Optional, Protocol

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, python_calls, replaying
from tftrace._compat.aliases import Arguments, Function, Nest, Tensor, TensorKey
from tftrace._compat.patching import Args, Kwargs, Patches
from tftrace._compat.replaying import OpCall
from tftrace._interrupts import HeldSignals
from tftrace._replay.limits import Deadline, Room, Stop
from tftrace._replay.ops import kernels
from tftrace._replay.sandbox.quiet import quiet
from tftrace._replay.sandbox.streams import PrivateStreams
from tftrace._state import impure, places
from tftrace._state.frames import Collector, is_replica_thread
from tftrace._state.other_threads import OtherThreads
from tftrace._state.places import Owner
from tftrace._state.scopes import every_function

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_OUTSIDE_EVENTS = {
    *("os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.truncate", "os.link", "os.symlink", "os.chmod"),
    *("os.system", "os.exec", "os.fork", "os.posix_spawn", "os.kill", "os.putenv", "subprocess.Popen"),
    *("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo", "sqlite3.connect", "builtins.input"),
    *("open", "_thread.start_new_thread", "_thread.start_joinable_thread"),
}
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
# An audit hook cannot be removed, so one is added for good and does nothing while this is empty.
_audited: list["Sandbox"] = []
_audit_hook_added = threading.Event()

# The function that a hook stands in front of.
Original = Callable[..., Nest]


class Guest(Protocol):
    """The run in progress, to which the sandbox hands what it intercepts."""

    intercepts_ops: bool

    def op(self, op: OpCall) -> Optional[list[Tensor]]: ...
    def call(self, function: Function, arguments: Arguments, run_as_graph: Callable[..., Nest]) -> Nest: ...
    def gradient(self, target: Nest, sources: Nest, result: Nest) -> None: ...
    def custom_gradient(self, function: Original, args: Args, kwargs: Kwargs) -> None: ...
    def seed(self, seed: Optional[int]) -> None: ...
    def python_call(self, function: object, token: Optional[str], inputs: Nest, run: Callable[[], Nest], /) -> Nest: ...
    def halt(self, stop: Stop) -> None: ...


class Sandbox:
    """Keeps the runs of one explanation from touching anything outside themselves.

    Its patches act only on the replaying thread, and only while it hosts a run.
    """

    def __init__(self, seconds: float, memory_bytes: int) -> None:
        self._hosted: Optional[Guest] = None
        self.room = Room(memory_bytes)
        self.streams = PrivateStreams(self.is_replaying_thread)
        # The present values of the variables that runs have written and that no witness holds.
        self.todays_values: dict[TensorKey, Tensor] = {}
        # The names of the Python state that was not as before when a scope ended, until they have been reported.
        self.residue: list[str] = []
        self.other_threads = OtherThreads()
        self._functions_by_file: dict[str, list[FunctionType]] = {}
        self._collector = Collector()
        self.converted: dict[CodeType, FunctionType] = {}
        self.deadline = Deadline(seconds)
        self._thread = threading.get_ident()
        self._open_scopes = 0
        self._is_aloud = False
        self._signals = HeldSignals()

    @functools.cached_property
    def multiplies_coarsely(self) -> bool:
        return kernels.multiplies_coarsely()

    def functions_in(self, file: str) -> list[FunctionType]:
        """Returns the functions that a file has defined.

        Finding them walks the whole heap. What a run makes ends with its scope, so once is enough.
        """
        if file not in self._functions_by_file:
            self._functions_by_file[file] = [each for each in every_function() if each.__code__.co_filename == file]
        return self._functions_by_file[file]

    @contextlib.contextmanager
    def hosting(self, guest: Guest) -> Iterator[None]:
        self._hosted, self.deadline.is_in_a_run = guest, True
        try:
            yield
        finally:
            self._hosted, self.deadline.is_in_a_run = None, False

    def is_replaying_thread(self) -> bool:
        return self._guest() is not None

    def _guest(self) -> Optional[Guest]:
        """Returns the run in progress, if this thread is replaying.

        Other threads, such as those that feed tf.data, go on as if nothing were happening.
        """
        thread = threading.get_ident()
        is_replaying = (thread == self._thread or is_replica_thread()) and thread != self._collector.thread
        return self._hosted if is_replaying else None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        patches = Patches()
        with self.deadline.interrupt, self._signals, contextlib.ExitStack() as undo:
            undo.callback(patches.undo)
            self._patch(patches)
            undo.enter_context(quiet(self._is_quiet))
            if not _audit_hook_added.is_set():
                _audit_hook_added.set()
                sys.addaudithook(_audit)
            undo.enter_context(self._collector.followed())
            _audited.append(self)
            undo.callback(_audited.remove, self)
            yield

    def _is_quiet(self) -> bool:
        return self._guest() is not None or (threading.get_ident() == self._thread and not self._is_aloud)

    @contextlib.contextmanager
    def aloud(self) -> Iterator[None]:
        """Lets what the replaying thread prints between runs be seen."""
        self._is_aloud = True
        try:
            yield
        finally:
            self._is_aloud = False

    @contextlib.contextmanager
    def state_changed(self) -> Iterator[None]:
        """Holds signals back while the user's state is changed.

        What a signal handler did in here would be undone with the replay's own writes, so it waits for the end.
        """
        self._open_scopes += 1
        try:
            yield
        finally:
            self._open_scopes -= 1
        if not self._open_scopes:
            with self.aloud():
                self._signals.deliver()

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
        patches.wrap(*python_calls.DISPATCH[:2], self._on_python_call)
        patches.wrap(*python_calls.EAGER_NUMPY[:2], self._on_numpy_function)
        self.streams.patch(patches)
        patches.replace(*internals.TARGETS["fast_op"][:2], self._fast_op)
        patches.replace(*internals.TARGETS["slow_op"][:2], self._slow_op)
        for target in replaying.JOINS:
            patches.replace(target.owner, target.name, self._join)
        for target in replaying.CONTAINER_CHECKS:
            patches.replace(target.owner, target.name, self._container_check)

    @contextlib.contextmanager
    def clock_moved(self, seconds: float) -> Iterator[None]:
        """Makes the user's code, and no other, see a later time.

        A float32 cannot tell one `time.time()` from the next.
        """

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

    def _fast_op(self, execute: Original) -> Original:
        def hooked(*args: Nest) -> Nest:
            guest = self._hosted and self._guest()
            if guest and guest.intercepts_ops:
                raise internals.FallbackException("replay")
            return execute(*args)

        return hooked

    def _slow_op(self, execute: Original) -> Original:
        def hooked(*args: Nest) -> Nest:
            guest = self._hosted and self._guest()
            if guest and guest.intercepts_ops:
                return guest.op(replaying.op_call(args))
            return execute(*args)

        return hooked

    def _join(self, original: Original) -> Original:
        """Makes a strategy join its replicas' values on one device.

        Collective ops wait for each other, and one that fails breaks all later ones. Plain sums do the same work.
        """

        def join(joiner: object, *args: Nest, **kwargs: Nest) -> Nest:
            return original(tf.distribute.ReductionToOneDevice() if self._guest() else joiner, *args, **kwargs)

        return join

    def _container_check(self, original: Original) -> Original:
        """Keeps a tracked container from checking itself during a replay.

        A replay puts old items into the container. Noticing that would raise, or mark it as unfit to be saved.
        """

        def check(container: object) -> None:
            if not self._guest():
                original(container)

        return check

    def _on_call(self, wrapped: Original, function: Function, args: Args, kwargs: Kwargs) -> Nest:
        guest = self._guest()
        return guest.call(function, (args, kwargs), wrapped) if guest else wrapped(*args, **kwargs)

    def _on_gradient(self, wrapped: Original, _: object, args: Args, kwargs: Kwargs) -> Nest:
        result, guest = wrapped(*args, **kwargs), self._guest()
        if guest and not functions.gradient_is_for_an_op():
            guest.gradient(*replaying.gradient_arguments(args, kwargs), result)
        return result

    def _on_custom_gradient(self, wrapped: Original, _: object, args: Args, kwargs: Kwargs) -> Nest:
        guest = self._guest()
        if guest:
            guest.custom_gradient(*args)
        return wrapped(*args, **kwargs)

    def _on_convert(self, wrapped: Original, _: object, args: Args, kwargs: Kwargs) -> Nest:
        converted = wrapped(*args, **kwargs)
        functions.register_conversion(args[0], converted, self.converted)
        return converted

    def _on_python_call(self, wrapped: Original, _: object, args: Args, kwargs: Kwargs) -> Nest:
        guest, (token, _, inputs) = self._guest(), args
        if guest is None:
            return wrapped(*args, **kwargs)
        return guest.python_call(python_calls.registered(token), token, inputs, lambda: wrapped(*args, **kwargs))

    def _on_numpy_function(self, wrapped: Original, _: object, args: Args, kwargs: Kwargs) -> Nest:
        guest, (function, given, *rest) = self._guest(), args
        if guest is None or not internals.executing_eagerly():
            return wrapped(*args, **kwargs)
        inputs = [tf.convert_to_tensor(value) if isinstance(value, tf.Variable) else value for value in given]

        def body(*arrays: Nest) -> Nest:
            returned = guest.python_call(function, None, inputs, lambda: function(*arrays))
            # For a graph, TensorFlow has made an array even of None.
            return (
                None if isinstance(returned, np.ndarray) and returned.shape == () and returned[()] is None else returned
            )

        return wrapped(body, given, *rest, **kwargs)

    def _on_seed(self, wrapped: Original, _: object, args: Args, kwargs: Kwargs) -> Nest:
        guest = self._guest()
        return guest.seed(*args) if guest else wrapped(*args, **kwargs)


def _audit(event: str, args: Args) -> None:
    if event not in _OUTSIDE_EVENTS or not _audited:
        return
    if event == "open" and not (args[2] or 0) & _WRITE_FLAGS:
        return
    guest = _audited[-1]._guest()
    if guest is None:
        return
    spots = places.replayed_stack(sys._getframe(1))
    # Python writes the bytecode of what it imports, and a first import may set up whatever it needs.
    if any(file.startswith("<frozen importlib") for file, _, _ in spots):
        return
    cause = next((file for file, _, _ in spots if not places.is_stdlib(file)), "")
    if not replaying.writes_for_itself(cause):
        what, file = ("it opens a file for writing", str(args[0])) if event == "open" else (f"it calls {event}", "")
        guest.halt(Stop(what, impure.OUTPUT, places.user_spot(spots), file))
