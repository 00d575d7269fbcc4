"""Records watched tensors: by `watch`, and in the functions, layers and models given to `record`."""

from dataclasses import dataclass, replace
from types import CodeType, FrameType, FunctionType
from typing import Callable, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._capture.taps import handlers
from tftrace._capture.taps.gradients import GradientCall
from tftrace._capture.timeline import Stamp, Timeline
from tftrace._compat import functions, internals, keras, tensors
from tftrace._compat.aliases import Layer, Nest, Tensor
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._graphs.twin import taps
from tftrace._graphs.twin.layout import Opener
from tftrace._log.events import Summary, Value, Watching

_COMPOSITES = (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)


@dataclass(frozen=True)
class ValueTap:
    """The receiver of a tap on a watched value."""

    name: str
    # The TypeSpec that puts a sparse or ragged tensor together again.
    spec: Optional[tf.TypeSpec]
    # The value itself, where it is an eager tensor that the graph only captures.
    constant: tuple[Tensor, ...] = ()
    # The watched function whose local it is. Such a value is taken only when the function ends.
    local_of: Optional[str] = None


@dataclass(frozen=True)
class FunctionStart:
    """The receiver of a tap that takes no value, and marks where a watched function begins."""

    name: str


class ValueRecorder:
    """Emits a `Value` for each watched tensor at each step. Its tensors are wanted on every call."""

    def __init__(self, timeline: Timeline, converted: dict[CodeType, FunctionType]) -> None:
        self._timeline, self._converted = timeline, converted
        self.functions: dict[CodeType, str] = {}
        self.layers: dict[int, Layer] = {}
        # The step in which each watched function last began.
        self._began: dict[str, int] = {}
        self._roots = keras.layers_among(timeline.options.watch)
        self.names = [layer.name for layer in self._roots]
        self._find_layers()
        for item in timeline.options.watch:
            if not keras.is_layer(item):
                function, _ = functions.innermost(item)
                if not hasattr(function, "__code__"):
                    raise TypeError(f"cannot watch {item!r}: it has no Python code")
                self.functions[function.__code__] = function.__name__
                self.names.append(function.__name__)

    def _find_layers(self) -> None:
        self.layers = {id(layer): layer for root in self._roots for layer in keras.sublayers(root)}

    def announce(self) -> None:
        for name in self.names:
            self._timeline.emit(Watching(name))

    def watch(self, name: str, value: Nest, local_of: Optional[str] = None) -> None:
        if tf.nest.is_nested(value):
            for path, leaf in _with_paths(value):
                self.watch(f"{name}.{path}", leaf, local_of)
            return
        variable = tensors.as_variable(value)
        if variable is not None:
            self._take(ValueTap(name, None, local_of=local_of), [taps.current_value(variable)])
        elif isinstance(value, _COMPOSITES):
            tap = ValueTap(name, tf.type_spec_from_value(value), local_of=local_of)
            self._take(tap, tf.nest.flatten(value, expand_composites=True))
        elif isinstance(value, tf.Tensor) and value.dtype not in (tf.resource, tf.variant):
            self._take(ValueTap(name, None, local_of=local_of), [value])
        elif isinstance(value, (np.ndarray, np.generic, int, float)):
            self._emit(name, np.array(value), None)

    def _take(self, tap: ValueTap, parts: list[Tensor]) -> None:
        if all(isinstance(part, taps.VariableRead) or tensors.is_local(part) for part in parts):
            handlers.take(self._timeline, self, tap, [], parts, taps.WATCHED)
        elif all(map(tensors.is_eager, parts)):
            # A constant that the graph captures.
            handlers.take(self._timeline, self, replace(tap, constant=tuple(parts)), [], [])
        elif all(map(tensors.is_symbolic, parts)) and all(part.graph is parts[0].graph for part in parts):
            taps.place_tap(parts[0].graph, tap, [], parts, taps.WATCHED)
        else:
            self._timeline.unchecked(f"watched value {tap.name}", "the graph does not use this variable at that point")

    def _source_code(self, frame: FrameType) -> CodeType:
        original = self._converted.get(frame.f_code)
        return original.__code__ if original else frame.f_code

    def on_frame_start(self, frame: FrameType) -> None:
        name = self.functions.get(self._source_code(frame))
        if name is not None:
            handlers.take(self._timeline, self, FunctionStart(name), [], [])

    def on_frame_end(self, frame: FrameType) -> None:
        code = self._source_code(frame)
        name = self.functions.get(code)
        if name is None:
            return
        own = {*code.co_varnames, *code.co_cellvars}
        for local, value in list(frame.f_locals.items()):
            if local in own and (isinstance(value, (tf.Tensor, *_COMPOSITES)) or _is_tensor_structure(value)):
                self.watch(f"{name}.{local}", value, local_of=name)

    def on_layer_call(self, wrapped: Callable[..., T], layer: Layer, args: Args, kwargs: Kwargs) -> T:
        outputs = wrapped(*args, **kwargs)
        if id(layer) in self.layers:
            self._timeline.safely(self._watch_outputs, layer, outputs)
        return outputs

    def _watch_outputs(self, layer: Layer, outputs: Nest) -> None:
        if not any(map(keras.is_placeholder, tf.nest.flatten(outputs))):
            self.watch(layer.name, outputs)

    def on_gradient(self, call: GradientCall) -> None:
        if not self._roots:
            return
        self._find_layers()
        names = {}
        # Inner layers come later, so a weight is named after the layer that owns it.
        for layer in self.layers.values():
            for weight in layer.weights:
                names[id(tensors.as_variable(weight))] = f"{layer.name}/{tensors.variable_name(weight).split('/')[-1]}"
        for source, gradient in zip(call.sources, call.gradients):
            name = names.get(id(tensors.as_variable(source)))
            if name and gradient is not None:
                self.watch(name, source)
                self.watch(f"{name}.gradient", gradient)

    def wants_tensors(self, _: Union[ValueTap, FunctionStart]) -> bool:
        return True

    def receive(
        self, tap: Union[ValueTap, FunctionStart], _: Optional[list[float]], opener: Opener, stamp: Optional[Stamp]
    ) -> None:
        step = stamp.step if stamp else self._timeline.step
        if isinstance(tap, FunctionStart):
            self._began[tap.name] = step
            return
        if tap.local_of is not None and step > self._began.get(tap.local_of, step):
            # The function's own update has ended the step that its locals belong to.
            now = stamp or Stamp.now(step, self._timeline.thread.call)
            stamp = now._replace(step=step - 1)
        parts = list(tap.constant) or opener()
        if not parts:
            self._timeline.unchecked(f"watched value {tap.name}", "some of its values could not leave the graph")
        elif tap.spec is None:
            self._emit(tap.name, tensors.host_view(parts[0]).copy(), stamp)
        else:
            with internals.stop_recording():
                value = tf.nest.pack_sequence_as(tap.spec, parts, expand_composites=True)
                self._emit_composite(tap.name, value, stamp)

    def _emit_composite(
        self, name: str, value: Union[tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices], stamp: Optional[Stamp]
    ) -> None:
        if isinstance(value, tf.RaggedTensor):
            self._emit(name, value.numpy(), stamp, tensors.host_view(value.flat_values))
            return
        held, indices = tensors.host_view(value.values), tensors.host_view(value.indices)
        shape = tuple(tensors.host_view(value.dense_shape).tolist())
        if held.itemsize * np.prod(shape, dtype=float) > self._timeline.ledger.arrays.limit:
            self._timeline.emit(Value(name, _summary(shape, held)), stamp)
            return
        dense = np.full(shape, b"" if held.dtype == object else 0, held.dtype)
        np.add.at(dense, tuple(indices.T) if isinstance(value, tf.SparseTensor) else indices, held)
        self._emit(name, dense, stamp)

    def _emit(self, name: str, array: np.ndarray, stamp: Optional[Stamp], flat: Optional[np.ndarray] = None) -> None:
        self._timeline.emit(Value(name, _summary(array.shape, array if flat is None else flat), array), stamp)


def _with_paths(structure: Nest) -> list[tuple[str, Nest]]:
    items = structure.items() if hasattr(structure, "items") else enumerate(structure)
    return [(str(key), item) for key, item in items]


def _is_tensor_structure(value: object) -> bool:
    leaves = tf.nest.flatten(value) if type(value) in (list, tuple, dict) else []
    return 0 < len(leaves) <= 64 and all(isinstance(leaf, (tf.Tensor, *_COMPOSITES)) for leaf in leaves)


def _summary(shape: tuple[int, ...], array: np.ndarray) -> Summary:
    if array.dtype.kind in "OSUc":
        return Summary(shape, "string" if array.dtype.kind != "c" else array.dtype.name)
    numbers = array if array.dtype.kind in "iuf" and array.itemsize > 2 else array.astype(np.float32)
    finite = numbers[np.isfinite(numbers)]
    if not finite.size:
        return Summary(shape, array.dtype.name, non_finite=numbers.size)
    lowest, highest, mean = float(finite.min()), float(finite.max()), float(finite.mean(dtype=np.float64))
    return Summary(shape, array.dtype.name, lowest, highest, mean, numbers.size - finite.size)
