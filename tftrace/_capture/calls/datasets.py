"""Records the use of tf.data functions. Python never calls one, so it counts as used when its pipeline is read."""

import weakref
from collections.abc import Iterator
from typing import Callable

from tftrace._capture.calls.keeping import CallKeeper
from tftrace._capture.calls.listening import Listener, RunningCall
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._capture.tracing.traces import TraceRecorder
from tftrace._compat import internals, pipelines
from tftrace._compat.aliases import Dataset, DatasetIterator
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._graphs.twin import taps
from tftrace._witness.traces import DatasetStage


class DatasetRecorder:
    """Knows the user's functions behind each iterator, and counts the passes that have run them."""

    def __init__(self, timeline: Timeline, traces: TraceRecorder, keeper: CallKeeper) -> None:
        self._timeline, self._traces, self._keeper = timeline, traces, keeper
        self._stages: weakref.WeakKeyDictionary[DatasetIterator, list[Traced]] = weakref.WeakKeyDictionary()
        # Keras's own functions are checked once in each pass, at its first read.
        self._unread: weakref.WeakKeyDictionary[DatasetIterator, list[Traced]] = weakref.WeakKeyDictionary()
        # Not for a cached pipeline, whose functions run in the first pass only.
        self._reads: weakref.WeakKeyDictionary[DatasetIterator, int] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Traced, int] = weakref.WeakKeyDictionary()

    def passes(self, traced: Traced) -> int:
        """How many iterators have run a tf.data function."""
        return self._passes.get(traced, 0)

    def on_iterate(self, wrapped: Callable[..., T], iterator: DatasetIterator, args: Args, kwargs: Kwargs) -> T:
        result = wrapped(*args, **kwargs)
        self._timeline.safely(self._note_iterator, iterator, *args)
        return result

    def on_next(self, wrapped: Callable[..., T], iterator: DatasetIterator, args: Args, kwargs: Kwargs) -> T:
        if self._stages or self._unread:
            self._timeline.safely(self._note_read, iterator)
        return wrapped(*args, **kwargs)

    def listeners_for(self, traced: Traced) -> Iterator[Listener]:
        if traced.graph.reads_iterator:
            yield Listener(before=self._before_graph_reads)

    def _before_graph_reads(self, call: RunningCall) -> None:
        if self._stages or self._unread:
            given = set(map(id, call.inputs))
            for iterator in {*self._stages, *self._unread}:
                handle, _ = pipelines.iterator_parts(iterator)
                if id(handle) in given:
                    self._note_read(iterator)

    def _note_iterator(self, iterator: DatasetIterator, dataset: Dataset, *_: object) -> None:
        if not internals.executing_eagerly():
            return
        stages = []
        for source, wrapper in pipelines.functions_of(dataset):
            if pipelines.is_user_stage(wrapper):
                concrete = pipelines.concrete_of(wrapper)
                stage = DatasetStage(wrapper, source, self._timeline.ledger.earlier_models.limit)
                traced = self._traces.lookup(concrete, None, stage)
                stages.append(traced)
                if taps.taps_of(concrete.graph):
                    self._timeline.unchecked(f"values inside {traced.event.function}", "tf.data runs it, not a call")
            elif pipelines.is_keras_stage(wrapper):
                own = self._traces.known.find(pipelines.concrete_of(wrapper))
                if own is not None and own.python.guards and not own.event.for_user:
                    self._unread.setdefault(iterator, []).append(own)
        if stages:
            self._stages[iterator] = stages
            if not pipelines.has_cache(dataset):
                self._reads[iterator] = 0

    def _note_read(self, iterator: DatasetIterator) -> None:
        for own in self._unread.pop(iterator, ()):
            self._keeper.note_use_of_keras_stage(own)
        stages = self._stages.get(iterator)
        if not stages:
            return
        reads = self._reads.get(iterator)
        if reads is not None:
            reads = self._reads[iterator] = reads + 1
        for traced in stages:
            # One read is a peek, or the iterator that Keras makes ready for an epoch that never comes.
            if reads == 2:
                self._passes[traced] = self.passes(traced) + 1
            self._keeper.note_use(traced, None, [])
