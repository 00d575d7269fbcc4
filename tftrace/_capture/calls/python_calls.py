"""Keeps what the body of each `py_function` and `numpy_function` took and gave, so that a replay need not run it."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Callable, Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.calls.listening import Listener, RunningCall
from tftrace._capture.graph_facts import python_tokens_in
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._compat import python_calls, tensors
from tftrace._compat.aliases import Nest
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._witness.calls import PythonCall

_CALLS_OF_A_STAGE = 2


class PythonCallRecorder:
    """Adds each run of a body to its call. TensorFlow runs a body on any thread, so its token tells which that is."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._running: dict[str, list[PythonCall]] = {}
        self._stages: weakref.WeakValueDictionary[str, Traced] = weakref.WeakValueDictionary()
        self._bytes = 0

    def listeners_for(self, traced: Traced) -> Iterator[Listener]:
        if traced.graph.python_tokens:
            yield Listener(on_start=self._begin, on_return=self._end, on_error=lambda call, _: self._end(call))

    def _begin(self, call: RunningCall) -> None:
        self._running.update(dict.fromkeys(call.traced.graph.python_tokens, call.python_calls))
        self._bytes = 0

    def _end(self, call: RunningCall) -> None:
        for token in call.traced.graph.python_tokens:
            self._running.pop(token, None)

    def follow_stage(self, traced: Traced) -> None:
        """Keeps the first runs of the bodies in a tf.data function, which no call surrounds."""
        self._stages.update(dict.fromkeys(python_tokens_in(traced.concrete), traced))

    def on_dispatch(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        token, _, given = args
        calls, safely = self._calls_for(token), self._timeline.safely
        if calls is None:
            return wrapped(*args, **kwargs)
        # The body may write to the arrays that it is given.
        inputs = safely(_copied_inputs, given) or ()
        try:
            returned = wrapped(*args, **kwargs)
        except Exception as error:
            safely(self._keep, calls, token, inputs, None, error)
            raise
        safely(self._keep, calls, token, inputs, returned, None)
        return returned

    def _calls_for(self, token: str) -> Optional[list[PythonCall]]:
        if token in self._running:
            return self._running[token] if self._bytes <= self._timeline.ledger.unread_calls.limit else None
        stage = self._stages.get(token)
        if stage is None or sum(call.token == token for call in stage.stage_calls) >= _CALLS_OF_A_STAGE:
            return None
        return stage.stage_calls

    def _keep(
        self,
        calls: list[PythonCall],
        token: str,
        inputs: tuple[np.ndarray, ...],
        returned: Nest,
        error: Optional[Exception],
    ) -> None:
        body = python_calls.body_of(python_calls.registered(token))
        # The body may fill the same array again at its next run.
        returned = tf.nest.map_structure(lambda part: part.copy() if isinstance(part, np.ndarray) else part, returned)
        call = PythonCall(token, body, inputs, returned, None if error is None else type(error).__name__)
        if token in self._running:
            self._bytes += call.bytes
            calls.append(call)
        elif self._timeline.ledger.witnesses.take(call.bytes):
            calls.append(call)
        else:
            self._stages.pop(token, None)


def _copied_inputs(given: Iterable[Nest]) -> tuple[np.ndarray, ...]:
    return tuple(tensors.plain_values(value) if tensors.is_eager(value) else np.array(value) for value in given)
