"""Keeps the eager ops of the current step, so that a fault in a gradient can be traced to its line."""

import contextlib
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Callable, Optional, Protocol

import numpy as np
import tensorflow as tf

from tftrace._capture.timeline import Timeline
from tftrace._compat import functions, internals, op_calls, tensors
from tftrace._compat.aliases import Nest, Tensor
from tftrace._compat.patching import Args, Kwargs, Replacer, T
from tftrace._graphs import dataflow, eager_program
from tftrace._graphs.eager_program import EagerProgram, Entry, RawOp
from tftrace._log.events import Location
from tftrace._state import places
from tftrace._state.places import Owner, Spot, owner_of
from tftrace._witness.calls import leaves_of, size_of
from tftrace._witness.gradients import CustomGradient, note_custom_gradient

_MOST_OPS = 50_000
# A CriticalSection stays locked for as long as the tensor of its lock is held.
_LOCK_OPS = frozenset({"MutexLock", "ConsumeMutexLock", b"MutexLock", b"ConsumeMutexLock"})
_ASSIGNMENTS = {
    form for way in ("", "Add", "Sub") for form in (f"Assign{way}VariableOp", f"Assign{way}VariableOp".encode())
}
_DETAILED_GRADIENTS = 4
_MOST_DETAILED_OPS = 20_000
_MOST_CUSTOM_GRADIENTS = 16
_MOST_REPEATS = 32


@dataclass
class TapeSpan:
    """The ops that a tape saw: positions among the recent eager ops of its thread, or among the ops of its graph."""

    location: Optional[Location]
    # Shared with the tapes that were open at the same time; None in a graph, or if not kept.
    entries: Optional[list[Entry]]
    start: int
    stop: int = sys.maxsize
    detailed: bool = False
    # The tape is TensorFlow's own, and `location` is the function that it was given.
    in_py_function: bool = False


@dataclass
class _RecentOps:
    """The eager ops of one thread since its last gradient."""

    entries: list[Entry] = field(default_factory=list)
    taped: bool = False
    bytes: int = 0


class OpListener(Protocol):
    """Hears of each eager op of a thread, and of whether it takes the fast path."""

    is_listening: bool

    def before_op(self, fast: bool, args: Args) -> None: ...

    def after_op(self, fast: bool, args: Args, result: Nest) -> None: ...


class _ThreadState(threading.local):
    """The eager tapes and ops of this thread."""

    open_tapes = 0
    # Set while tftrace, or a backward pass, runs ops that are not part of the forward pass.
    paused = False
    recent: Optional[_RecentOps] = None
    # Inside one of Keras's loops over batches, how often each type of op has run, and each shape gone to NumPy.
    repeats: Optional[Counter[object]] = None
    listeners: tuple[OpListener, ...] = ()
    # Is shown each op, with whether it took the fast path, until it returns False.
    follower: Optional[Callable[[bool, Args, Nest], bool]] = None


class EagerOps:
    """Notes the ops that run under eager tapes, and where each tape begins and ends.

    For the first gradients it works *in detail*: ops outside tapes are noted too, each with its whole stack, and
    `on_early_op` is called for each.
    """

    def __init__(
        self, timeline: Timeline, on_early_op: Callable[[], None], on_assignment: Callable[[Tensor], None]
    ) -> None:
        self._timeline = timeline
        self._on_early_op, self._on_assignment = on_early_op, on_assignment
        self.thread = _ThreadState()
        self._spans: weakref.WeakKeyDictionary[tf.GradientTape, TapeSpan] = weakref.WeakKeyDictionary()
        self.custom_gradients: dict[CodeType, CustomGradient] = {}
        self.enabled = True
        self._fits = True
        # In bytes. Every later step holds about as much, until its gradient is taken.
        self._most_bytes = 0
        self._detailed_gradients = _DETAILED_GRADIENTS
        self._detailed_ops = _MOST_DETAILED_OPS

    def hook_for(self, fast: bool) -> Replacer:
        thread, safely, position = self.thread, self._timeline.safely, op_calls.TYPE_POSITION[fast]

        def make(execute: Callable[..., T]) -> Callable[..., T]:
            def hooked(*args: Nest) -> T:
                listeners: Sequence[OpListener] = ()
                if thread.listeners and self.enabled:
                    listeners = [each for each in thread.listeners if each.is_listening]
                for listener in listeners:
                    safely(listener.before_op, fast, args)
                try:
                    result = execute(*args)
                except TypeError as error:
                    places.hide_own_frames(error)
                    raise
                for listener in listeners:
                    safely(listener.after_op, fast, args, result)
                if thread.paused or not self.enabled:
                    return result
                if args[position] in _ASSIGNMENTS and not thread.open_tapes:
                    safely(self._on_assignment, op_calls.first_input(fast, args))
                if thread.open_tapes or self._detailed_ops:
                    safely(self._note, fast, args, result)
                if thread.follower is not None and not safely(self._follow, fast, args, result):
                    thread.follower = None
                return result

            return hooked

        return make

    def _follow(self, fast: bool, args: Args, result: Nest) -> bool:
        follower = self.thread.follower
        return follower is not None and not self.thread.open_tapes and follower(fast, args, result)

    def numpy_hook(self, convert: Callable[[Tensor], np.ndarray]) -> Callable[[Tensor], np.ndarray]:
        def hooked(tensor: Tensor) -> np.ndarray:
            if self._detailed_ops and self.enabled and not self.thread.paused:
                self._timeline.safely(self._note_conversion, tensor)
            return convert(tensor)

        return hooked

    @contextlib.contextmanager
    def over_batches(self) -> Iterator[None]:
        """Notes only the first rounds of a loop that runs the same ops on each batch.

        They are enough to show where a value went.
        """
        outer, self.thread.repeats = self.thread.repeats, Counter()
        try:
            yield
        finally:
            self.thread.repeats = outer

    def _is_repeat(self, sort: object) -> bool:
        repeats = self.thread.repeats
        if repeats is None or self.thread.open_tapes:
            return False
        repeats[sort] += 1
        return repeats[sort] > _MOST_REPEATS

    def _recent_ops(self) -> _RecentOps:
        thread = self.thread
        if thread.recent is None:
            thread.recent = _RecentOps()
        return thread.recent

    def _note(self, fast: bool, args: Args, result: Nest) -> None:
        op_type = args[op_calls.TYPE_POSITION[fast]]
        if self.thread.repeats is not None and self._is_repeat(op_type):
            return
        if type(result) is list:
            # The caller may put other things into the list that it gets, as into that of `tf.unstack`.
            result = result.copy()
        entries = self._recent_ops().entries
        if not self._fits or len(entries) >= _MOST_OPS or op_type in _LOCK_OPS:
            return
        if not self._detailed_ops:
            entries.append((fast, args, result, user_line()))
            return
        self._detailed_ops -= 1
        self._on_early_op()
        raw: RawOp = (fast, args, result, list(places.stack(sys._getframe(3))))
        if self.thread.open_tapes:
            entries.append(raw)
            self._count_bytes(result)
        else:
            for op in eager_program.parse(raw, len(entries)):
                op.position = len(entries)
                entries.append(eager_program.without_values(op))

    def _count_bytes(self, result: Nest) -> None:
        recent = self._recent_ops()
        results = result if isinstance(result, list) else [result]
        recent.bytes += sum(tensors.byte_size(tensor) for tensor in results if tensors.is_eager(tensor))
        growth, account = recent.bytes - self._most_bytes, self._timeline.ledger.eager_steps
        if growth > 0 and account.take(growth):
            self._most_bytes = recent.bytes
        elif growth > 0:
            account.give_back(self._most_bytes)
            self._fits, self._most_bytes = False, 0
            recent.entries.clear()
            self._timeline.unchecked("ops under an eager tape", "the tensors of one step do not fit the memory budget")

    def _note_conversion(self, tensor: Tensor) -> None:
        if self._is_repeat(tensors.static_shape(tensor)):
            return
        entries, stack = self._recent_ops().entries, list(places.stack(sys._getframe(3)))
        if self._fits and len(entries) < _MOST_OPS:
            entries.append(dataflow.node_of(dataflow.TO_NUMPY, [tensor], [], lambda: stack, len(entries)))

    def on_tape_on(self, wrapped: Callable[..., None], tape: tf.GradientTape, args: Args, kwargs: Kwargs) -> None:
        wrapped(*args, **kwargs)
        try:
            self._timeline.safely(self._open, tape)
        except KeyboardInterrupt:
            # The tape's `with` block is not entered, so nothing else would stop it.
            tape.__exit__(None, None, None)
            raise

    def _open(self, tape: tf.GradientTape) -> None:
        thread, span = self.thread, self._spans.get(tape)
        if not internals.executing_eagerly():
            self._spans.setdefault(tape, TapeSpan(places.here(), None, _next_graph_position()))
        else:
            if span is None and not thread.open_tapes and thread.recent and thread.recent.taped:
                thread.recent = None
            recent, body = self._recent_ops(), functions.py_function_being_run()
            location = places.locate_code(body) if body else places.here()
            if span is None:
                self._spans[tape] = TapeSpan(
                    location,
                    recent.entries,
                    len(recent.entries),
                    detailed=self._detailed_ops > 0,
                    in_py_function=body is not None,
                )
            recent.taped = True
            thread.open_tapes += 1
        self._spans[tape].stop = sys.maxsize

    def on_tape_off(self, wrapped: Callable[..., None], tape: tf.GradientTape, args: Args, kwargs: Kwargs) -> None:
        wrapped(*args, **kwargs)
        self._timeline.safely(self._close, tape)

    def _close(self, tape: tf.GradientTape) -> None:
        span = self._spans.get(tape)
        if span is not None and span.entries is not None:
            span.stop = len(span.entries)
            self.thread.open_tapes = max(0, self.thread.open_tapes - 1)
        elif span is not None:
            span.stop = _next_graph_position()

    def span_of(self, tape: tf.GradientTape) -> Optional[TapeSpan]:
        span = self._spans.get(tape)
        if span is None or self._fits or span.entries is None:
            return span
        return replace(span, entries=None, start=0, detailed=False)

    def gradient_taken(self, tape: tf.GradientTape) -> None:
        """Lets go of the step's tensors: one that still shares a variable's memory would make the update copy it."""
        if not internals.is_persistent(tape):
            self._spans.pop(tape, None)
        if internals.executing_eagerly():
            if not self.thread.open_tapes:
                self.thread.recent = None
            self._detailed_gradients -= 1
            if self._detailed_gradients <= 0:
                self._detailed_ops = 0

    def look_closer(self) -> None:
        self._detailed_gradients, self._detailed_ops = _DETAILED_GRADIENTS, _MOST_DETAILED_OPS

    def end_detail(self) -> None:
        """Ends the close look at eager ops, once training is known to run in graphs."""
        self._detailed_ops = 0
        if not self.thread.open_tapes:
            self.thread.recent = None

    def program_so_far(self) -> Optional[EagerProgram]:
        return EagerProgram(self._recent_ops().entries) if self.thread.open_tapes and self._fits else None

    def untaped_ops(self) -> dataflow.Flow:
        """The ops that this thread ran outside tapes since its last gradient, as far as they were noted."""
        return dataflow.Flow([entry for entry in self._recent_ops().entries if isinstance(entry, dataflow.Node)])

    def on_custom_gradient(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        if self.thread.open_tapes and len(self.custom_gradients) < _MOST_CUSTOM_GRADIENTS:
            self._timeline.safely(self._note_custom_gradient, *args)
        return wrapped(*args, **kwargs)

    def _note_custom_gradient(self, function: Callable[..., Nest], args: Args, kwargs: Kwargs) -> None:
        before = len(self.custom_gradients)
        note_custom_gradient(self.custom_gradients, function, args, kwargs)
        is_new = len(self.custom_gradients) > before
        if is_new and not self._timeline.ledger.eager_steps.take(size_of(leaves_of((args, kwargs)))):
            self.custom_gradients.popitem()
            self._timeline.unchecked("custom gradients", "their arguments do not fit the memory budget")


def _next_graph_position() -> int:
    return functions.last_position(internals.default_graph()) + 1


def user_line() -> list[Spot]:
    frame: Optional[FrameType] = sys._getframe(3)
    while frame is not None:
        code = frame.f_code
        if owner_of(code.co_filename) is Owner.USER:
            return [(code.co_filename, frame.f_lineno, code.co_name)]
        frame = frame.f_back
    return []
