"""Records a layer or a model that is called eagerly, outside any tape."""

import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Callable, Optional

import tensorflow as tf
from msgspec.structs import replace

from tftrace._capture.comparison import layers
from tftrace._capture.comparison.layer_calls import NotedCall
from tftrace._capture.comparison.origins import Origins
from tftrace._capture.comparison.steps import StepKeeper, WholeStep
from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.inference import columns
from tftrace._capture.inference.columns import MOST_ACTIVATIONS, Data, Probe, activation_of, statistics_gap
from tftrace._capture.inference.inferences import Entries, Inferences, OpenInference
from tftrace._capture.timeline import Timeline
from tftrace._compat import keras, op_calls, tensors, training
from tftrace._compat.aliases import Layer, Nest
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._log.inference import LaterOp, Role, Way

# A recurrent cell is called for each time step.
_MOST_CALLS_OF_A_LAYER = 4
_MOST_FOLLOWED_OPS = 32


@dataclass(eq=False)
class _Pass:
    """One outermost call that is kept."""

    inference: OpenInference
    call: NotedCall
    probe: Optional[Probe]
    # The innermost call that is running.
    current: NotedCall
    # The first call of an inference is kept whole.
    step: Optional[WholeStep] = None
    # The activation that each tensor became, by its key.
    made: dict[int, int] = field(default_factory=dict)
    calls_by_layer: Counter[int] = field(default_factory=Counter)

    def add(self, name: str, value: Nest, after: Iterable[int], layer: Optional[int], role: Role) -> Optional[int]:
        index = self.probe.add(name, value, after, layer, role) if self.probe else None
        if index is not None and tensors.is_eager(value):
            self.made[tensors.key_of(value)] = index
        return index


class _ThreadState(threading.local):
    """Whether this thread is inside an eager call of a layer, and that call if it is kept."""

    is_inside = False
    kept: Optional[_Pass] = None


class EagerInference:
    """The hook on such a call of any layer. It samples each layer's output as it returns, and keeps no tensor."""

    def __init__(
        self,
        timeline: Timeline,
        inferences: Inferences,
        entries: Entries,
        origins: Origins,
        eager_ops: EagerOps,
        steps: StepKeeper,
    ) -> None:
        self._timeline, self._inferences, self._entries, self._origins = timeline, inferences, entries, origins
        self._ops, self._steps = eager_ops.thread, steps
        self.thread = _ThreadState()

    def on_call(self, wrapped: Callable[..., T], layer: Layer, args: Args, kwargs: Kwargs) -> T:
        thread = self.thread
        if not thread.is_inside:
            return self._call_outermost(wrapped, layer, args, kwargs)
        kept = thread.kept
        if kept is None or kept.probe is None:
            return wrapped(*args, **kwargs)
        call = self._timeline.safely(NotedCall, layer, kept.current, args, kwargs)
        if call is None:
            return wrapped(*args, **kwargs)
        outer, kept.current, first_inner = kept.current, call, len(kept.probe.activations)
        try:
            outputs = call.outputs = wrapped(*args, **kwargs)
        finally:
            kept.current = outer
        self._timeline.safely(self._sample, kept, call, first_inner)
        return outputs

    def _call_outermost(self, wrapped: Callable[..., T], layer: Layer, args: Args, kwargs: Kwargs) -> T:
        thread = self.thread
        kept = self._timeline.safely(self._begin, layer, args, kwargs)
        try:
            thread.is_inside, thread.kept = True, kept
            outputs = wrapped(*args, **kwargs)
        except BaseException:
            if kept is not None and kept.step is not None:
                self._timeline.safely(self._steps.end_inference, kept.step, None, None)
            raise
        finally:
            thread.is_inside, thread.kept = False, None
        if kept is not None:
            self._timeline.safely(self._end, kept, outputs)
        return outputs

    def _begin(self, layer: Layer, args: Args, kwargs: Kwargs) -> Optional[_Pass]:
        if training.is_metric(layer):
            return None
        model, entry = self._entries.number_of(layer), self._entries.current
        inference = self._inferences.wanted(model, entry.occasion if entry else None)
        if inference is None:
            return None
        self._ops.follower = None
        call = NotedCall(layer, None, args, kwargs)
        with self._inferences.sampling():
            inputs = columns.leaves_with_rows(call.inputs)
            inference = self._inferences.restarted(inference, model, inputs) if inputs else None
            if inference is None:
                return None
            if not inference.calls and training.is_built(layer):
                self._describe(inference, layer)
            kept = _Pass(inference, call, Probe(columns.row_count(inputs[0])) if inference.wants_probe else None, call)
            for given in inputs:
                kept.add("the input", given, (), None, Role.INPUT)
        if not inference.calls:
            kept.step = self._steps.begin_inference(None)
        return kept

    def _describe(self, inference: OpenInference, layer: Layer) -> None:
        entry = self._entries.current
        own = [inner for inner in keras.sublayers(layer) if not training.is_metric(inner)]
        variables = layers.describe_variables(own, (), {}, self._origins)
        way = entry.way if entry else Way.EAGER
        event = self._inferences.describe(inference, way, layer.name, self._entries.number_of(layer), variables)
        if entry:
            entry.inference, event.feed = event.id, entry.feed

    def _sample(self, kept: _Pass, call: NotedCall, first_inner: int) -> None:
        probe = kept.probe
        kept.calls_by_layer[id(call.layer)] += 1
        if probe is None or len(probe.layers) >= MOST_ACTIVATIONS or training.is_metric(call.layer):
            return
        if kept.calls_by_layer[id(call.layer)] > _MOST_CALLS_OF_A_LAYER:
            return
        given = [leaf for leaf in tf.nest.flatten([call.args, call.kwargs]) if tensors.is_eager(leaf)]
        after = {kept.made[key] for key in map(tensors.key_of, given) if key in kept.made}
        if not after and first_inner:
            # Plain ops lie between two layers, so the latest is the best guess.
            after.add(first_inner - 1)
        after.update(range(first_inner, len(probe.activations)))
        role = Role.OUTPUT if call.parent is None else Role.INNER
        with self._inferences.sampling():
            probe.layers.append(layers.describe_call(call, self._origins))
            for output in columns.leaves_with_rows(call.outputs):
                index = kept.add(call.layer.name, output, after, len(probe.layers) - 1, role)
                if index is not None and given and not call.flag:
                    probe.change(index, statistics_gap=statistics_gap(call.layer, given[0]))

    def _end(self, kept: _Pass, outputs: Nest) -> None:
        inference, call = kept.inference, kept.call
        call.outputs = outputs
        with self._inferences.sampling():
            if inference.event is None:
                self._describe(inference, call.layer)
                assert inference.event is not None
                inference.event.builds = True
        if kept.step is not None:
            self._steps.end_inference(kept.step, inference.event.id, outputs)
        self._sample(kept, call, 0)
        with self._inferences.sampling():
            data = Data(call.inputs, names=training.input_names(call.layer))
            self._inferences.add_call(inference, data, outputs, kept.probe)
        if kept.probe is not None and inference.calls:
            self._ops.follower = _Follower(
                self._timeline, self._inferences, inference.event.id, kept.probe.rows, outputs
            )


class _Follower:
    """Samples what the next few eager ops make of a call's outputs, as an export often has those ops inside."""

    def __init__(self, timeline: Timeline, inferences: Inferences, inference: int, rows: int, outputs: Nest) -> None:
        self._timeline, self._inferences, self._inference, self._rows = timeline, inferences, inference, rows
        self._keys = {tensors.key_of(leaf) for leaf in tf.nest.flatten(outputs) if tensors.is_eager(leaf)}
        self._ops_left = _MOST_FOLLOWED_OPS

    def __call__(self, fast: bool, args: Args, result: Nest) -> bool:
        """Whether to be told of the next op too."""
        self._ops_left -= 1
        given = op_calls.flat_inputs(args)
        if any(tensors.is_eager(item) and tensors.key_of(item) in self._keys for item in given):
            for output in filter(tensors.is_eager, tf.nest.flatten(result)):
                self._keys.add(tensors.key_of(output))
                with self._inferences.sampling():
                    made = activation_of(op_calls.op_type(fast, args), output, self._rows)
                if made is not None and made.rows is not None:
                    self._inferences.spend(made.rows.nbytes)
                    self._timeline.emit(LaterOp(self._inference, replace(made, role=Role.LATER)))
        return self._ops_left > 0 and self._inferences.has_room
