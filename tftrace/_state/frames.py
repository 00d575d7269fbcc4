"""Reports frames as they start and end, and tells which of them only interrupt the code that is followed.

It leaves `sys.settrace` to debuggers and coverage.
"""

import contextlib
import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Callable, Optional, TypeVar

from tftrace._state.frameworks import REPLICA_THREAD
from tftrace._state.places import Owner, hide_own_frames, owner_of

Result = TypeVar("Result")
_monitoring: Any = getattr(sys, "monitoring", None)
# The ids that Python reserves for no kind of tool.
_FREE_TOOL_IDS = (3, 4)
USES_PROFILER = _monitoring is None


class FrameHook:
    """Reports the frames of the user's code and of libraries as they start and end, and the start of Keras's methods.

    `on_leave` also gets what a frame returns, which is None for one that raises.
    """

    def __init__(
        self,
        on_enter: Callable[[FrameType], None],
        on_leave: Callable[[FrameType, object], None],
        with_all_of_keras: bool,
    ) -> None:
        self._on_enter, self._on_leave = on_enter, on_leave
        self._with_all_of_keras = with_all_of_keras
        self._unreported = (Owner.PLUMBING,) if with_all_of_keras else (Owner.PLUMBING, Owner.KERAS)
        self._lock = threading.Lock()
        self._users = 0
        self._tool: Optional[int] = None
        self._profile = self._make_profile()

    @contextlib.contextmanager
    def listening(self) -> Iterator[bool]:
        """Reports frames inside the block. It yields False where a profiler has taken the hook."""
        if _monitoring:
            with self._monitored() as works:
                yield works
        elif sys.getprofile() is not None:
            yield sys.getprofile() is self._profile
        else:
            for_threads = vars(threading).get("_profile_hook")
            threading.setprofile(for_threads or self._profile_replica)
            sys.setprofile(self._profile)
            try:
                yield True
            finally:
                sys.setprofile(None)
                threading.setprofile(for_threads)

    def deaf(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """The function, with the hook off while it runs. For hot code that calls none of the user's."""
        # Weakly, since AutoGraph keeps a copy of what this returns for good.
        own_profile, getprofile, setprofile = weakref.ref(self._profile), sys.getprofile, sys.setprofile

        def run(*args: object, **kwargs: object) -> Result:
            profile = getprofile()
            listening = profile is not None and profile is own_profile()
            if listening:
                setprofile(None)
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                if listening:
                    setprofile(profile)

        return run

    def _make_profile(self) -> Callable[[FrameType, str, object], None]:
        on_enter, on_leave, unreported = self._on_enter, self._on_leave, self._unreported
        plumbing, reports_start = Owner.PLUMBING, self._reports_start

        def profile(frame: FrameType, event: str, returned: object) -> None:
            if event == "call":
                if owner_of(frame.f_code.co_filename) is not plumbing and reports_start(frame.f_code):
                    on_enter(frame)
            elif event == "return" and owner_of(frame.f_code.co_filename) not in unreported:
                on_leave(frame, returned)

        return profile

    def _reports_start(self, code: CodeType) -> bool:
        owner = owner_of(code.co_filename)
        return owner not in self._unreported or (owner is Owner.KERAS and code.co_varnames[:1] == ("self",))

    def _profile_replica(self, frame: FrameType, event: str, _: object) -> None:
        sys.setprofile(self._profile if is_replica_thread() else None)

    @contextlib.contextmanager
    def _monitored(self) -> Iterator[bool]:
        with self._lock:
            self._users += 1
        try:
            # Inside the `try`, so that a Ctrl-C here does not leave later traces unwatched.
            with self._lock:
                if self._tool is None:
                    self._claim_tool()
            yield self._tool is not None
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and self._tool is not None:
                    _monitoring.set_events(self._tool, 0)
                    events = _monitoring.events
                    for event in (events.PY_START, events.PY_RETURN, events.PY_UNWIND):
                        _monitoring.register_callback(self._tool, event, None)
                    _monitoring.free_tool_id(self._tool)
                    self._tool = None

    def _claim_tool(self) -> None:
        free = next((tool for tool in _FREE_TOOL_IDS if _monitoring.get_tool(tool) is None), None)
        if free is None:
            return

        def on_start(code: CodeType, _: int) -> object:
            if not self._reports_start(code):
                return _monitoring.DISABLE
            self._on_enter(sys._getframe(1))
            return None

        def on_return(code: CodeType, _: int, returned: object) -> object:
            if owner_of(code.co_filename) in self._unreported:
                return _monitoring.DISABLE
            self._on_leave(sys._getframe(1), returned)
            return None

        def on_unwind(code: CodeType, *_: object) -> None:
            # Python does not allow this event to be disabled for one place.
            if owner_of(code.co_filename) not in self._unreported:
                self._on_leave(sys._getframe(1), None)

        if self._with_all_of_keras:
            # An earlier recording may have disabled the events of Keras's functions.
            _monitoring.restart_events()
        events = _monitoring.events
        _monitoring.use_tool_id(free, "tftrace")
        self._tool = free
        _monitoring.register_callback(self._tool, events.PY_START, on_start)
        _monitoring.register_callback(self._tool, events.PY_RETURN, on_return)
        _monitoring.register_callback(self._tool, events.PY_UNWIND, on_unwind)
        _monitoring.set_events(self._tool, events.PY_START | events.PY_RETURN | events.PY_UNWIND)


def unprofiled(work: Callable[..., Result], *args: object) -> Result:
    """Runs tftrace's own work without the frame hook, which would only slow it."""
    profile = sys.getprofile()
    if getattr(profile, "__module__", None) != __name__:
        return work(*args)
    sys.setprofile(None)
    try:
        return work(*args)
    finally:
        sys.setprofile(profile)


def is_signal_handler(frame: FrameType) -> bool:
    """Whether a starting frame was given a number and the frame before it, as Python gives them to a handler."""
    code = frame.f_code
    if code.co_argcount < 2 and not code.co_flags & inspect.CO_VARARGS:
        return False
    values = frame.f_locals
    given = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        # A generator that goes on may have bound the name again.
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        given += rest if type(rest) is tuple else ()
    return any(type(number) is int and after is frame.f_back for number, after in zip(given, given[1:]))


def is_replica_thread(thread: Optional[threading.Thread] = None) -> bool:
    """Whether a thread is one of a strategy's.

    MirroredStrategy runs each replica's Python on a thread of its own, one at a time.
    """
    return type(thread or threading.current_thread()).__name__ == REPLICA_THREAD


class Collector:
    """Tells when the garbage collector is at work, since the finalizers that it runs are no part of a function.

    While it is followed, `thread` is the one on which Python is collecting, if any.
    """

    def __init__(self) -> None:
        self.thread: Optional[int] = None

    def is_running_here(self) -> bool:
        return self.thread is not None and self.thread == threading.get_ident()

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        # The program's own callbacks lie between these two. A collection may come between the two lines, and one whose
        # start was noted without its end would have this thread pass for the collector until the next.
        gc.callbacks.append(self._note_stop)
        gc.callbacks.insert(0, self._note_start)
        try:
            yield
        finally:
            gc.callbacks.remove(self._note_start)
            gc.callbacks.remove(self._note_stop)
            self.thread = None

    def _note_start(self, phase: str, _: object) -> None:
        if phase == "start":
            self.thread = threading.get_ident()

    def _note_stop(self, phase: str, _: object) -> None:
        if phase == "stop":
            self.thread = None
