"""Knows when a thread is inside Keras's `predict` or `evaluate`, and for which model."""

import itertools
import threading
import weakref
from dataclasses import dataclass
from typing import Callable, Optional

from tftrace._capture.eager_ops import EagerOps
from tftrace._compat import training
from tftrace._compat.aliases import Layer
from tftrace._compat.patching import Args, Hook, Kwargs, T
from tftrace._log.inference import Way


@dataclass(eq=False)
class ModelCall:
    """One call of such a method."""

    way: Way
    model: Layer
    # Set for an evaluation, which is an inference of its own because it reports numbers for its rows.
    occasion: Optional[int]
    feed: str
    # The id of the inference that it ran, once that is kept.
    inference: int = -1
    # False once no more of its batches are to be kept.
    is_wanted: bool = True


class _ThreadState(threading.local):
    """The innermost entry of this thread."""

    entry: Optional[ModelCall] = None


class Entries:
    """The hooks on those methods, and a lasting number for each model."""

    def __init__(self, eager_ops: EagerOps) -> None:
        self._eager_ops = eager_ops
        self._thread = _ThreadState()
        self._counter = itertools.count()
        self._numbers: dict[int, tuple[int, weakref.ref[object]]] = {}

    @property
    def current(self) -> Optional[ModelCall]:
        return self._thread.entry

    def hook_for(self, way: Way) -> Hook:
        def on_entry(wrapped: Callable[..., T], model: Layer, args: Args, kwargs: Kwargs) -> T:
            outer = self._thread.entry
            occasion = next(self._counter) if way is Way.EVALUATE else None
            self._thread.entry = ModelCall(way, model, occasion, training.feed_of(args[0] if args else kwargs.get("x")))
            try:
                with self._eager_ops.over_batches():
                    return wrapped(*args, **kwargs)
            finally:
                self._thread.entry = outer

        return on_entry

    def number_of(self, thing: object) -> int:
        """Never reused, unlike `id`. Keeps nothing alive."""
        numbers, key = self._numbers, id(thing)
        if key not in numbers:
            numbers[key] = next(self._counter), weakref.ref(thing, lambda _: numbers.pop(key, None))
        return numbers[key][0]
