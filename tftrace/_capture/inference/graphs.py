"""Records the calls of graphs that take no gradient: `predict`, `evaluate`, a tf.function or a loaded SavedModel."""

import functools
import weakref
from dataclasses import dataclass
from typing import NamedTuple, Optional

import tensorflow as tf

from tftrace._capture.calls.listening import RunningCall
from tftrace._capture.calls.witnesses import opened
from tftrace._capture.comparison import layers
from tftrace._capture.comparison.layer_calls import NotedCall
from tftrace._capture.comparison.origins import Origins
from tftrace._capture.comparison.steps import StepKeeper, WholeStep
from tftrace._capture.inference import columns
from tftrace._capture.inference.columns import PROBED_ROWS, Data, Probe
from tftrace._capture.inference.graph_probe import GraphProbe
from tftrace._capture.inference.inferences import Entries, Inferences, ModelCall, OpenInference, note_dtype
from tftrace._capture.traced import Inputs, Traced
from tftrace._compat import functions, keras, pipelines, tensors, training
from tftrace._compat.aliases import Nest, Tensor, Variable
from tftrace._graphs.dry_run import Known, Values
from tftrace._graphs.library import Library
from tftrace._log.comparison import LayerCall, VariableInfo
from tftrace._log.inference import Way
from tftrace._witness.calls import leaves_of

# A dry run of a larger batch takes only its first rows, where the graph allows that.
_LARGEST_WHOLE_BATCH = 1 << 20


class _KeptInference(NamedTuple):
    """A call that is about to run, and is kept."""

    inference: OpenInference
    entry: Optional[ModelCall]
    # The first call of an inference is kept whole.
    step: Optional[WholeStep]


@dataclass
class _Graph:
    """What is worked out once for each trace. It must not refer to the trace, which would then live for ever."""

    # False for one that trains, although no tape was seen in it.
    infers: bool
    dtypes: frozenset[str]
    layers: Optional[list[LayerCall]] = None


class GraphInference:
    """Records the calls of graphs that take no gradient."""

    def __init__(self, inferences: Inferences, entries: Entries, origins: Origins, steps: StepKeeper) -> None:
        self._steps = steps
        self._inferences, self._entries, self._origins = inferences, entries, origins
        self._graphs: weakref.WeakKeyDictionary[Traced, _Graph] = weakref.WeakKeyDictionary()

    def before_call(self, call: RunningCall) -> None:
        """Decides whether the call is kept, and if so gives it its `end_inference`."""
        traced = call.traced
        entry = self._entries.current if not traced.event.user_defined else None
        if entry and not entry.is_wanted:
            return
        graph = self._graphs.get(traced) or self._graphs.setdefault(traced, _read(traced))
        if not graph.infers:
            return
        owner = entry.model if entry else traced.function or traced
        model = self._entries.number_of(owner)
        inference = self._inferences.wanted(model, entry.occasion if entry else None)
        if inference is None:
            if entry:
                entry.is_wanted = False
            return
        with self._inferences.sampling():
            if not traced.graph.reads_iterator:
                given = _data(call, entry, []).inputs
                if not columns.leaves_with_rows(given):
                    return
                inference = self._inferences.restarted(inference, model, given)
            if inference is None:
                return
            if not inference.calls:
                self._describe(inference, traced, entry, model)
        step = None
        if not inference.calls and not (entry and entry.way is Way.EVALUATE):
            step = self._steps.begin_inference(traced.concrete)
        call.end_inference = functools.partial(self._after_call, _KeptInference(inference, entry, step))

    def _describe(self, inference: OpenInference, traced: Traced, entry: Optional[ModelCall], model: int) -> None:
        is_loaded = functions.is_loaded(traced.function, traced.concrete)
        if entry:
            way, name = entry.way, entry.model.name
        else:
            way, name = Way.SAVED_MODEL if is_loaded else Way.FUNCTION, traced.event.function
        event = self._inferences.describe(inference, way, name, model, self._variables(traced, entry))
        for dtype in self._graphs[traced].dtypes:
            note_dtype(event, dtype)
        if entry:
            entry.inference, event.feed = event.id, entry.feed

    def _variables(self, traced: Traced, entry: Optional[ModelCall]) -> list[tuple[VariableInfo, Variable]]:
        """Where the layers are known, other variables are those of metrics and counters."""
        called = [call.layer for call in _calls_of(traced, entry)]
        used = [] if entry else functions.variables_of(traced.concrete)
        others = [variable for variable in used if variable.trainable or not called]
        return layers.describe_variables(called, others, {}, self._origins)

    def _after_call(self, kept: _KeptInference, call: RunningCall) -> None:
        inference, entry, step = kept
        traced, result = call.traced, call.result
        if call.has_raised:
            if step is not None:
                self._steps.end_inference(step, None, None)
            return
        if step is not None and inference.event is not None:
            step.reads.append(call.batches)
            self._steps.end_inference(step, inference.event.id, result)
        with self._inferences.sampling():
            batches = [list(batch) for batch in opened(call.batches) if batch]
            data = _data(call, entry, batches)
            given = columns.leaves_with_rows(data.inputs)
            if not given:
                return
            probe = self._probe(kept, traced, call.inputs, batches, given[0], result) if inference.wants_probe else None
            outputs = None if entry and entry.way is Way.EVALUATE else result
            if columns.leaves_with_rows(outputs) or inference.calls or (probe and probe.layers):
                self._inferences.add_call(inference, data, outputs, probe)
            else:
                inference.is_wanted = False

    def _probe(
        self,
        kept: _KeptInference,
        traced: Traced,
        inputs: Inputs,
        batches: list[list[Tensor]],
        first: Nest,
        result: Nest,
    ) -> Probe:
        graph, event = self._graphs[traced], kept.inference.event
        assert traced.concrete is not None and event is not None
        if graph.layers is None:
            graph.layers = [layers.describe_call(call, self._origins) for call in _calls_of(traced, kept.entry)]
        inside = GraphProbe(Library(functions.atomic_of(traced.concrete)), _traced_calls(traced))
        if not kept.inference.calls:
            event.drawing, event.updating = inside.scopes_that_draw(), inside.scopes_that_update()
        flat = [value.handle if isinstance(value, tf.Variable) else value for value in inputs]
        given = functions.without_captures(traced.concrete, flat)
        batch = batches[0] if batches else None
        rows = next(filter(None, map(columns.row_count, batch or given)), 0)
        if tensors.is_eager(first) and batch is None and _may_be_cut(traced, given, rows):
            given, rows = [value[:PROBED_ROWS] if columns.row_count(value) else value for value in given], PROBED_ROWS
        elif isinstance(first, (tf.RaggedTensor, tf.SparseTensor)):
            rows = columns.row_count(first)
        values: Values = [Known(value, frozenset()) for value in given]
        values += [Known(value) if tensors.is_eager(value) else None for value in flat[len(given) :]]
        probe = Probe(rows)
        probe.layers = graph.layers
        inside.fill(probe, values, batch, list(filter(tensors.is_eager, columns.leaves_with_rows(result))))
        return probe


def _read(traced: Traced) -> _Graph:
    assert traced.concrete is not None
    is_loaded = functions.is_loaded(traced.function, traced.concrete)
    if not (traced.event.for_user or is_loaded or traced.function is None) or traced.graph.takes_steps:
        return _Graph(False, frozenset())
    nodes = [node for _, node in Library(functions.atomic_of(traced.concrete)).nodes()]
    trains = traced.graph.updates_variables and any(map(functions.is_backward_node, nodes))
    types = {node.attr["T"].type for node in nodes if "T" in node.attr}
    return _Graph(not trains, frozenset(tf.as_dtype(number).name for number in types if number))


def _traced_calls(traced: Traced) -> list[NotedCall]:
    """Each call after those inside it, which is the order in which they return."""
    ordered: list[NotedCall] = []
    running: list[NotedCall] = []
    for call in (call for member in traced.family() for call in member.layer_calls):
        while running and running[-1] is not call.parent:
            ordered.append(running.pop())
        running.append(call)
    return [call for call in (*ordered, *reversed(running)) if not training.is_metric(call.layer)]


def _calls_of(traced: Traced, entry: Optional[ModelCall]) -> list[NotedCall]:
    """Where the trace is older than the block, `predict` and `evaluate` still tell which layers there are."""
    calls = _traced_calls(traced)
    if calls or entry is None:
        return calls
    return [NotedCall(layer, None, (), {}) for layer in keras.sublayers(entry.model) if not training.is_metric(layer)]


def _may_be_cut(traced: Traced, given: list[Tensor], rows: int) -> bool:
    assert traced.concrete is not None
    batched = [(value, spec) for value, spec in zip(given, traced.concrete.inputs) if columns.row_count(value)]
    is_large = rows > PROBED_ROWS and sum(tensors.byte_size(value) for value, _ in batched) > _LARGEST_WHOLE_BATCH
    return is_large and all(len(value) == rows and spec.shape[:1] != [rows] for value, spec in batched)


def _data(call: RunningCall, entry: Optional[ModelCall], batches: list[list[Tensor]]) -> Data:
    traced, arguments = call.traced, call.arguments
    if traced.graph.reads_iterator:
        iterator = next(filter(pipelines.is_plain_iterator, leaves_of(arguments)), None)
        elements = [pipelines.element_of(iterator, batch) if iterator else tuple(batch) for batch in batches]
    elif arguments is None:
        given = functions.without_captures(traced.concrete, call.inputs)
        return Data(given, names=functions.argument_names(traced.concrete))
    elif entry is None or not arguments[0]:
        elements = [[*arguments[0], arguments[1]]]
    else:
        # Keras 3 hands `predict` a list with the data of each step.
        elements = arguments[0][0] if entry.way is Way.PREDICT else [arguments[0][0]]
    if not elements:
        return Data(None)
    element = elements[0] if len(elements) == 1 else tf.nest.map_structure(_concatenated, *elements)
    if entry and isinstance(element, (tuple, list)) and element:
        return Data(element[0], element[1:], training.input_names(entry.model))
    return Data(element, names=training.input_names(entry.model) if entry else ())


def _concatenated(*parts: Nest) -> Nest:
    """Joins batches. It gives only the first where they cannot be joined, as when they are padded to other lengths."""
    is_dense = all(tensors.is_eager(part) and part.shape.rank for part in parts)
    return tf.concat(parts, 0) if is_dense and len({tuple(part.shape[1:]) for part in parts}) == 1 else parts[0]
