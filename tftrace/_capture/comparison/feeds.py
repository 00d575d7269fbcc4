"""Records where batches come from: the arguments of `fit`, and the stages of tf.data pipelines."""

import sys
from typing import Callable

from tftrace._capture.comparison import data_lines
from tftrace._capture.comparison.chance import ChanceRecorder
from tftrace._capture.comparison.origins import Origins
from tftrace._capture.timeline import Timeline
from tftrace._compat import internals, op_traits, training
from tftrace._compat.aliases import Dataset, FuncGraph, Layer
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._log.comparison import Fit, Hints, Pipeline, Stage
from tftrace._log.events import Event
from tftrace._state import places

_MOST_EVENTS = 512
_MOST_STAGES = 32
_MOST_CALLERS = 6
_MOST_READINGS = 16
_MOST_BATCH_LINES = 2


class Feeds:
    """Emits each call of `fit`, each pipeline and each training loop's hints, once a section and up to a limit."""

    def __init__(self, timeline: Timeline, origins: Origins, chance: ChanceRecorder) -> None:
        self._timeline, self._origins, self._chance = timeline, origins, chance
        self._events = 0
        self.begin_section()

    def begin_section(self) -> None:
        """Forgets what has been emitted, since a section is read without what came before it."""
        self._said: set[object] = set()
        self._readings = 0

    def on_fit(self, wrapped: Callable[..., T], model: Layer, args: Args, kwargs: Kwargs) -> T:
        self._timeline.safely(self._note_fit, wrapped, model, args, kwargs)
        return wrapped(*args, **kwargs)

    def _note_fit(self, fit: Callable[..., object], model: Layer, args: Args, kwargs: Kwargs) -> None:
        arguments = {**training.fit_arguments(fit, args, kwargs), **training.compile_arguments(model)}
        spots = training.batch_spots(args[0] if args else kwargs.get("x"))[:_MOST_BATCH_LINES]
        lines = places.here(), self._origins.compiled.get(model), tuple(map(places.locate, spots))
        self._emit(Fit(arguments, *lines, is_eager=bool(getattr(model, "run_eagerly", False))))
        self.note_hints()

    def note_hints(self, is_at_a_gradient: bool = False) -> None:
        stack = tuple(s for s in places.stack(sys._getframe()) if places.owner_of(s[0]) is places.Owner.USER)
        if stack and stack not in self._said and self._events < _MOST_EVENTS:
            self._said.add(stack)
            callers = tuple(map(places.locate, stack[:_MOST_CALLERS]))
            statements = data_lines.statements_behind(sys._getframe(), is_at_a_gradient)
            self._emit(Hints({"callers": callers, "data": data_lines.lines_of(statements)}))
            self._chance.note_statements(statements)

    def note_pipeline(self, dataset: Dataset) -> None:
        if self._readings >= _MOST_READINGS or not internals.executing_eagerly():
            return
        self._readings += 1
        stages = tuple(
            Stage(name, size, any(map(_draws, graphs)), self._origins.created.get(stage))
            for stage, name, size, graphs in training.pipeline_stages(dataset)
        )[:_MOST_STAGES]
        if stages not in self._said:
            self._said.add(stages)
            self._emit(Pipeline(stages))
            self._chance.note_pipeline(dataset)

    def _emit(self, event: Event) -> None:
        self._events += 1
        if self._events <= _MOST_EVENTS:
            self._timeline.emit(event)


def _draws(graph: FuncGraph) -> bool:
    return any(op_traits.always_draws(op.type) for op in graph.get_operations())
