"""Keeps a few whole steps of a run, so that they can later be run against those of another."""

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Callable, Optional

import tensorflow as tf

from tftrace._capture.calls.listening import Listener, RunningCall
from tftrace._capture.calls.saver import CallSaver
from tftrace._capture.calls.witnesses import opened
from tftrace._capture.comparison.origins import Origins
from tftrace._capture.comparison.step_ops import StepOps
from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.sampling import Schedule
from tftrace._capture.taps.gradients import GradientCall
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import BatchReads, Inputs, Traced
from tftrace._compat import functions, internals, tensors
from tftrace._compat.aliases import AtomicFunction, ConcreteFunction, FuncGraph, Layer, Nest, TensorKey
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._graphs import library
from tftrace._graphs.gradients import gradient_parts
from tftrace._graphs.library import Library
from tftrace._graphs.step_graph import InLayer, LayerSpan
from tftrace._log.comparison import KeptStep
from tftrace._state import places
from tftrace._witness.calls import Batch, PythonCall, named_outputs, size_of
from tftrace._witness.gradients import GradientTap
from tftrace._witness.recorded import StepWitness

_MOST_STEPS = 48
_MOST_INFERENCES = 8
_MOST_GRADIENTS_IN_A_STEP = 64
_SECOND_STEP = 4
_LATE_STEPS_SAVED = 1
_GRAPHS_SEARCHED_FOR_READS = 3


@dataclass(eq=False)
class WholeStep:
    """A step that is being collected, or is kept."""

    ops: StepOps
    id: int
    is_first: bool = False
    is_inference: bool = False
    gradients: int = 0
    reads: list[BatchReads] = field(default_factory=list)
    answers: list[list[PythonCall]] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    bytes: int = 0


class _RunningLayers(threading.local):
    """The layers that are running on this thread, outermost first."""

    def __init__(self) -> None:
        self.layers: list[InLayer] = []


class StepKeeper:
    """Keeps the first step of each training, two for each doubling of the step, and the latest calls of models.

    A step ends where a variable that it has updated gets its next gradient.
    """

    def __init__(
        self, timeline: Timeline, schedule: Schedule, eager_ops: EagerOps, origins: Origins, saver: CallSaver
    ) -> None:
        self._saver = saver
        self._timeline, self._schedule, self._ops, self._origins = timeline, schedule, eager_ops.thread, origins
        self._account = timeline.ledger.whole_steps
        self._thread = _RunningLayers()
        self._functions: weakref.WeakValueDictionary[str, AtomicFunction] = weakref.WeakValueDictionary()
        self._spans: weakref.WeakKeyDictionary[FuncGraph, list[LayerSpan]] = weakref.WeakKeyDictionary()
        self._ids = itertools.count()
        self.kept: dict[int, WholeStep] = {}
        # The training step that is being collected.
        self.open: Optional[WholeStep] = None
        self._next = 0
        # The variables of the first step, and those of its first gradient.
        self._trained: set[TensorKey] = set()
        self._leading: set[TensorKey] = set()

    def witness(self, step: WholeStep) -> StepWitness:
        return step.ops.witness(self._spans, step.batches, [call for calls in step.answers for call in calls])

    def hand_over(self) -> dict[int, Callable[[], StepWitness]]:
        """Gives a function that makes the witness of each kept step, by the step's id."""
        self.end_if_updated()
        return {number: functools.partial(self.witness, step) for number, step in self.kept.items()}

    # What the hooks call.

    def on_layer_call(self, wrapped: Callable[..., T], layer: Layer, args: Args, kwargs: Kwargs) -> T:
        """Notes which ops a layer or a Keras loss makes."""
        graph = None if internals.executing_eagerly() else internals.default_graph()
        if graph is None and not any(each.is_listening for each in self._ops.listeners):
            return wrapped(*args, **kwargs)
        inside = self._timeline.safely(self._describe, layer)
        if inside is None:
            return wrapped(*args, **kwargs)
        first = 0 if graph is None else functions.last_position(graph) + 1
        self._thread.layers.append(inside)
        try:
            return wrapped(*args, **kwargs)
        finally:
            self._thread.layers.pop()
            if graph is not None:
                positions = range(first, functions.last_position(graph) + 1)
                self._spans.setdefault(graph, []).append(LayerSpan(positions, inside))

    def _describe(self, layer: Layer) -> InLayer:
        called_at = places.user_spot(places.stack(sys._getframe()))
        return InLayer(str(getattr(layer, "name", "")), called_at, self._origins.created.spot(layer))

    def note_function(self, function: AtomicFunction) -> None:
        self._functions[tf.compat.as_str(function.name)] = function

    def restart(self) -> None:
        """Begins another training, whose first step is wanted. An open step that has no gradient yet is that one."""
        if self.open is not None and self.open.gradients:
            self.close()
        self._next, self._trained, self._leading = 0, set(), set()
        self.look_ahead()

    def end_if_updated(self) -> None:
        """Ends the open step at a call that no step goes on beyond, such as `set_weights`."""
        if self.open is not None and self.open.gradients:
            self.close()
            self.look_ahead()

    def look_ahead(self) -> None:
        """Starts listening if the next step is wanted.

        Call it where a step has ended, since the ops before the next tape can belong to the next step.
        """
        if self.open is None and self._schedule.step >= self._next:
            self.open = self._listen()

    def on_tape(self) -> None:
        step = self.open
        if step is not None and not step.gradients and not (step.ops.is_listening and step.ops in self._ops.listeners):
            # It has given up waiting, or waits on another thread.
            self.close()
        self.look_ahead()
        if self.open is not None:
            self.open.ops.begin()

    def on_eager_gradient(self, gradient: GradientCall) -> None:
        keys = {source.variable for source in gradient.site.sources if source.variable is not None}
        step = self._step_for(keys)
        if step is not None:
            if not step.ops.updated:
                step.ops.keep_early_values()
            parts = [gradient_parts(each) for each in gradient.gradients if each is not None]
            step.ops.add_gradient(gradient.site.sources, [gradient.targets[:1], *parts])

    def on_eager_update(self) -> None:
        if self.open is not None and self.open.gradients:
            self.open.ops.extend()
        self.look_ahead()

    def listeners_for(self, traced: Traced) -> Iterator[Listener]:
        self.note_function(functions.atomic_of(traced.concrete))
        yield Listener(before=self._before_graph, on_return=self._after_graph)

    def _before_graph(self, call: RunningCall) -> None:
        if self.open is not None or not call.is_routine:
            call.is_in_step = self._add_graph_call(call.traced, call.inputs)

    def _add_graph_call(self, traced: Traced, inputs: Inputs) -> bool:
        """Ends the open step or opens one, if the call does that. Returns whether it is part of the step."""
        assert traced.concrete is not None
        sites = [tap.receiver.site for tap in traced.graph.taps if isinstance(tap.receiver, GradientTap)]
        keys = {source.variable for site in sites for source in site.sources if source.variable is not None}
        step = self.open
        if keys:
            if step is not None and not keys.isdisjoint(step.ops.updated):
                self.close()
            self.on_tape()
            step = self._step_for(keys)
        if step is None or not step.ops.has_begun:
            return False
        if not step.ops.updated:
            step.ops.keep_early_values(functions.without_captures(traced.concrete, inputs))
        step.ops.takes_any_rows &= _takes_any_rows(traced.concrete)
        applies = traced.graph.takes_steps or (traced.graph.updates_variables and traced.event.user_defined)
        return bool(keys or self._ops.open_tapes) or (applies and step.ops.updated != step.ops.trained)

    def _after_graph(self, call: RunningCall) -> None:
        step, traced = self.open, call.traced
        if step is not None and call.is_in_step:
            step.reads.append(call.batches)
            step.answers.append(call.python_calls)
            step.ops.extend()
            if traced.graph.updates_variables:
                step.ops.updated |= step.ops.trained.intersection(
                    tensors.key_of(part.handle) for part in traced.variables.parts
                )

    def _step_for(self, keys: set[TensorKey]) -> Optional[WholeStep]:
        """The open step, if a gradient of these variables belongs to it."""
        step = self.open
        if step is None or not keys:
            return None
        if not keys.isdisjoint(step.ops.updated) or step.gradients >= _MOST_GRADIENTS_IN_A_STEP:
            self.close()
            return None
        # A later step must begin where the first did, and not between the two updates of a GAN.
        is_midway = not step.gradients and keys.isdisjoint(self._leading) and not keys.isdisjoint(self._trained)
        if is_midway or not step.ops.has_begun or step.ops not in self._ops.listeners:
            self._stop_listening(step)
            self.open = None
            return None
        if not step.gradients:
            step.is_first = keys.isdisjoint(self._trained)
            if step.is_first:
                self._trained, self._leading = set(), keys
            self._timeline.emit(KeptStep(step.id))
            self._next = _next_kept_step(0 if step.is_first else self._schedule.step)
        step.gradients += 1
        step.ops.trained |= keys
        self._trained |= keys
        return step

    def close(self) -> None:
        step, self.open = self.open, None
        if step is not None:
            self._stop_listening(step)
            if step.gradients:
                self._keep(step)

    # Calls of a model.

    def begin_inference(self, concrete: Optional[ConcreteFunction]) -> WholeStep:
        """Starts collecting a call of a model. `concrete` is None for an eager call."""
        step = self._listen()
        step.is_inference = True
        step.ops.begin()
        if concrete is not None:
            step.ops.takes_any_rows = _takes_any_rows(concrete)
        return step

    def end_inference(self, step: WholeStep, inference: Optional[int], returned: Nest) -> None:
        """Keeps a collected call of a model. `inference` is None where the call failed."""
        outputs = {name: leaf for name, leaf in named_outputs(returned) if tensors.is_eager(leaf)}
        step.ops.add_outputs(outputs)
        self._stop_listening(step)
        if inference is not None and outputs:
            self._timeline.emit(KeptStep(step.id, inference))
            self._keep(step)

    # The steps that are kept.

    def _listen(self) -> WholeStep:
        ops = StepOps(self._functions.get, self._thread.layers, self._account.limit // 2)
        self._ops.listeners = (*self._ops.listeners, ops)
        return WholeStep(ops, next(self._ids))

    def _stop_listening(self, step: WholeStep) -> None:
        step.ops.is_listening = False
        self._ops.listeners = tuple(each for each in self._ops.listeners if each.is_listening)

    def _keep(self, step: WholeStep) -> None:
        if not step.ops.is_whole:
            return
        step.ops.close()
        # The batches of a call are known once its outputs have been read.
        self._timeline.flush()
        step.batches = [tuple(map(tensors.to_host, batch)) for reads in step.reads for batch in opened(reads)[:1]]
        step.reads.clear()
        answers = sum(call.bytes for calls in step.answers for call in calls)
        step.bytes = step.ops.bytes + sum(map(size_of, step.batches)) + answers
        for other in self._dispensable(step):
            self._account.give_back(self.kept.pop(other.id).bytes)
        if self._account.take(step.bytes):
            self.kept[step.id] = step
            if step.is_first:
                self._save(step)

    def _save(self, step: WholeStep) -> None:
        self._saver.save_step(step.id, functools.partial(self.witness, step))

    def stop(self) -> None:
        """Saves the last step and the calls of models. A late step is known to be the last only now."""
        self.close()
        later = [step for step in self.kept.values() if not step.is_first and not step.is_inference]
        for step in [*later[-_LATE_STEPS_SAVED:], *(step for step in self.kept.values() if step.is_inference)]:
            self._save(step)

    def _dispensable(self, new: WholeStep) -> Iterable[WholeStep]:
        """The steps that must go to make room. The first step of a training goes last."""
        for step in list(self.kept.values()):
            # Its variables are not counted, so it must not keep an earlier model alive.
            is_of_another_model = new.is_first or (new.is_inference and step.is_inference)
            if not step.ops.has_all_values and is_of_another_model:
                yield step
        inferences = [step for step in self.kept.values() if step.is_inference]
        yield from inferences[: max(0, len(inferences) + 1 - _MOST_INFERENCES)]
        for step in sorted(self.kept.values(), key=lambda step: (step.is_first, not step.is_inference)):
            is_full = new.bytes > self._account.room or len(self.kept) >= _MOST_STEPS
            if is_full and (new.is_first or not step.is_first):
                yield step


def _next_kept_step(step: int) -> int:
    """Two steps are kept for each doubling, and none closer than `_SECOND_STEP` to another."""
    spacing = max((1 << step.bit_length()) // 4, _SECOND_STEP)
    return (step // spacing + 1) * spacing


def _takes_any_rows(concrete: ConcreteFunction) -> bool:
    given = functions.without_captures(concrete, concrete.inputs)
    sizes = [tensor.shape[0] for tensor in given if tensor.shape.rank and tensor.dtype != tf.resource]
    graphs = [] if sizes else Library(functions.atomic_of(concrete)).graphs()
    for graph in graphs[:_GRAPHS_SEARCHED_FOR_READS]:
        for op in graph.get_operations():
            if op.type in library.ITERATOR_READS:
                shapes = op.get_attr("output_shapes")
                sizes += [None if shape.dim[0].size < 0 else shape.dim[0].size for shape in shapes if shape.dim]
    return bool(sizes) and all(size is None for size in sizes)
