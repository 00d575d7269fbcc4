"""A tf.data function is never called from Python, so it counts as used whenever its pipeline is read."""

import weakref
from typing import Any, Callable

from tftrace._capture.calls import CallRecorder
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._capture.tracing import TraceRecorder
from tftrace._compat import functions, internals, pipelines
from tftrace._graphs import taps


class DatasetRecorder:
    def __init__(self, timeline: Timeline, traces: TraceRecorder, calls: CallRecorder) -> None:
        self._timeline, self._traces, self._calls = timeline, traces, calls
        self._by_iterator: weakref.WeakKeyDictionary[Any, list[Traced]] = weakref.WeakKeyDictionary()
        # Not for a cached pipeline, whose functions run in the first pass only.
        self._reads: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        calls.before_iterator_read = self._before_call

    def on_iterate(self, wrapped: Callable[..., Any], iterator: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        self._timeline.safely(self._note_iterator, iterator, args[0])
        return result

    def on_next(self, wrapped: Callable[..., Any], iterator: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if self._by_iterator:
            self._timeline.safely(self._note_read, iterator)
        return wrapped(*args, **kwargs)

    def _note_iterator(self, iterator: Any, dataset: Any) -> None:
        if not internals.executing_eagerly():
            return
        stages = []
        for source, wrapper in pipelines.functions_of(dataset):
            if pipelines.is_user_stage(wrapper):
                traced = self._traces.lookup(wrapper.function, None, (wrapper, source))
                traced.variables = functions.variables_of(traced.concrete)
                stages.append(traced)
                if taps.taps_of(wrapper.function.graph):
                    self._timeline.unchecked(f"values inside {traced.event.function}", "tf.data runs it, not a call")
        if stages:
            self._by_iterator[iterator] = stages
            if not pipelines.has_cache(dataset):
                self._reads[iterator] = 0

    def _note_read(self, iterator: Any) -> None:
        stages = self._by_iterator.get(iterator, ())
        if stages and iterator in self._reads:
            self._reads[iterator] += 1
        for traced in stages:
            # One read is a peek, or the iterator that Keras makes ready for an epoch that never comes.
            traced.passes += self._reads.get(iterator) == 2
            self._calls.note_use(traced, None, [])

    def _before_call(self, inputs: list[Any]) -> None:
        if self._by_iterator:
            given = set(map(id, inputs))
            for iterator in list(self._by_iterator):
                if id(pipelines.iterator_parts(iterator)[0]) in given:
                    self._note_read(iterator)
