"""Keeps the eager ops of the current step, so that a fault in a gradient can be traced to its line."""

import sys
import threading
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Optional

from tftrace._capture.timeline import Timeline
from tftrace._compat import functions, internals, tensors
from tftrace._graphs import dataflow, eager_program
from tftrace._graphs.eager_program import EagerProgram, RawOp
from tftrace._log.events import Location
from tftrace._state import places
from tftrace._state.places import Owner, Spot, owner_of
from tftrace._witness.gradients import CustomGradient, note_custom_gradient

_MOST_OPS = 50_000
# A CriticalSection stays locked for as long as the tensor of its lock is held.
_LOCK_OPS = frozenset({"MutexLock", "ConsumeMutexLock", b"MutexLock", b"ConsumeMutexLock"})
# For this many gradients, ops outside tapes are noted too, and every op with its whole stack.
_DETAILED_GRADIENTS = 4
_MOST_DETAILED_OPS = 20_000
_MOST_CUSTOM_GRADIENTS = 16


@dataclass
class TapeSpan:
    location: Optional[Location]
    # Shared with the tapes that were open at the same time; None in a graph, or if not kept.
    entries: Optional[list[Any]]
    start: int
    stop: int = sys.maxsize
    detailed: bool = False
    # The tape is TensorFlow's own, and `location` is the function that it was given.
    in_py_function: bool = False


@dataclass
class _Stretch:
    entries: list[Any] = field(default_factory=list)
    taped: bool = False
    bytes: int = 0


class _ThreadState(threading.local):
    open_tapes = 0
    # Set while tftrace, or a backward pass, runs ops that are not part of the forward pass.
    paused = False
    stretch: Optional[_Stretch] = None


class EagerOps:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.thread = _ThreadState()
        self._spans: weakref.WeakKeyDictionary[Any, TapeSpan] = weakref.WeakKeyDictionary()
        self.custom_gradients: dict[Any, CustomGradient] = {}
        self.enabled = True
        self.on_early_op: Callable[[], None] = lambda: None
        self._fits = True
        self._detailed_gradients = _DETAILED_GRADIENTS
        self._detailed_ops = _MOST_DETAILED_OPS

    def hook_for(self, fast: bool) -> Callable[[Any], Any]:
        thread, safely = self.thread, self._timeline.safely

        def make(execute: Callable[..., Any]) -> Callable[..., Any]:
            def hooked(*args: Any) -> Any:
                try:
                    result = execute(*args)
                except TypeError as error:
                    places.hide_own_frames(error)
                    raise
                if (thread.open_tapes or self._detailed_ops) and self.enabled and not thread.paused:
                    safely(self._note, fast, args, result)
                return result

            return hooked

        return make

    def numpy_hook(self, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def hooked(tensor: Any) -> Any:
            if self._detailed_ops and self.enabled and not self.thread.paused:
                self._timeline.safely(self._note_conversion, tensor)
            return convert(tensor)

        return hooked

    def _entries(self) -> list[Any]:
        stretch = self.thread.stretch = self.thread.stretch or _Stretch()
        return stretch.entries

    def _note(self, fast: bool, args: tuple[Any, ...], result: Any) -> None:
        entries = self._entries()
        if not self._fits or len(entries) >= _MOST_OPS or args[1 if fast else 2] in _LOCK_OPS:
            return
        if not self._detailed_ops:
            entries.append((fast, args, result, _user_line()))
            return
        self._detailed_ops -= 1
        self.on_early_op()
        raw: RawOp = (fast, args, result, list(places.stack(sys._getframe(3))))
        if self.thread.open_tapes:
            entries.append(raw)
            self._count_bytes(result)
        else:
            for op in eager_program.parse(raw, len(entries)):
                op.position = len(entries)
                entries.append(eager_program.without_values(op))

    def _count_bytes(self, result: Any) -> None:
        stretch = self.thread.stretch
        assert stretch is not None
        results = result if isinstance(result, list) else [result]
        stretch.bytes += sum(tensors.byte_size(tensor) for tensor in results if tensors.is_eager(tensor))
        if stretch.bytes > self._timeline.options.witness_bytes:
            self._fits = False
            stretch.entries.clear()
            self._timeline.unchecked("ops under an eager tape", "the tensors of one step do not fit the memory budget")

    def _note_conversion(self, tensor: Any) -> None:
        entries, stack = self._entries(), list(places.stack(sys._getframe(3)))
        if self._fits and len(entries) < _MOST_OPS:
            entries.append(dataflow.node_of(dataflow.TO_NUMPY, [tensor], [], lambda: stack, len(entries)))

    def on_tape_on(self, wrapped: Callable[..., Any], tape: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        wrapped(*args, **kwargs)
        try:
            self._timeline.safely(self._open, tape)
        except KeyboardInterrupt:
            # The tape's `with` block is not entered, so nothing else would stop it.
            tape.__exit__(None, None, None)
            raise

    def _open(self, tape: Any) -> None:
        thread, span = self.thread, self._spans.get(tape)
        if not internals.executing_eagerly():
            self._spans.setdefault(tape, TapeSpan(places.here(), None, _next_graph_position()))
        else:
            if span is None and not thread.open_tapes and thread.stretch and thread.stretch.taped:
                thread.stretch = None
            entries, body = self._entries(), functions.py_function_being_run()
            location = places.locate_code(body) if body else places.here()
            fresh = TapeSpan(
                location, entries, len(entries), detailed=self._detailed_ops > 0, in_py_function=bool(body)
            )
            self._spans.setdefault(tape, fresh)
            thread.stretch.taped = True  # type: ignore[union-attr]
            thread.open_tapes += 1
        self._spans[tape].stop = sys.maxsize

    def on_tape_off(self, wrapped: Callable[..., Any], tape: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        wrapped(*args, **kwargs)
        self._timeline.safely(self._close, tape)

    def _close(self, tape: Any) -> None:
        span = self._spans.get(tape)
        if span is not None and span.entries is not None:
            span.stop = len(span.entries)
            self.thread.open_tapes = max(0, self.thread.open_tapes - 1)
        elif span is not None:
            span.stop = _next_graph_position()

    def span_of(self, tape: Any) -> Optional[TapeSpan]:
        span = self._spans.get(tape)
        if span is None or self._fits or span.entries is None:
            return span
        return replace(span, entries=None, start=0, detailed=False)

    def gradient_taken(self, tape: Any) -> None:
        """Lets go of the step's tensors: one that still shares a variable's memory would make the update copy it."""
        if not internals.is_persistent(tape):
            self._spans.pop(tape, None)
        if internals.executing_eagerly():
            if not self.thread.open_tapes:
                self.thread.stretch = None
            self._detailed_gradients -= 1
            if self._detailed_gradients <= 0:
                self._detailed_ops = 0

    def look_closer(self) -> None:
        self._detailed_gradients, self._detailed_ops = _DETAILED_GRADIENTS, _MOST_DETAILED_OPS

    def settle(self) -> None:
        """Training runs in graphs, so eager ops need no closer look."""
        self._detailed_ops = 0
        if not self.thread.open_tapes:
            self.thread.stretch = None

    def program_so_far(self) -> Optional[EagerProgram]:
        return EagerProgram(self._entries()) if self.thread.open_tapes and self._fits else None

    def on_custom_gradient(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if self.thread.open_tapes and len(self.custom_gradients) < _MOST_CUSTOM_GRADIENTS:
            self._timeline.safely(note_custom_gradient, self.custom_gradients, *args)
        return wrapped(*args, **kwargs)


def _next_graph_position() -> int:
    return functions.last_position(internals.default_graph()) + 1


def _user_line() -> list[Spot]:
    frame: Any = sys._getframe(4)
    while frame is not None:
        code = frame.f_code
        if owner_of(code.co_filename) is Owner.USER:
            return [(code.co_filename, frame.f_lineno, code.co_name)]
        frame = frame.f_back
    return []
