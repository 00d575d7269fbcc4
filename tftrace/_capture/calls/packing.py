"""Turns kept calls into the contents and the blobs of a file."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Callable, Optional, Union

import msgspec
import numpy as np
import tensorflow as tf

from tftrace._capture.traced import Traced
from tftrace._compat import functions, internals, op_traits, tensors
from tftrace._compat.aliases import Handle, Nest, NodeDef, Operation, Tensor, TensorKey, Variable
from tftrace._compat.replaying import is_loss_scale
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._log.disk import call_file
from tftrace._log.disk.call_file import Blob
from tftrace._log.events import Location
from tftrace._state import places
from tftrace._witness.calls import Batch, PythonCall, VariableValue, named_outputs
from tftrace._witness.gradients import GraphGradient, gradients_in
from tftrace._witness.recorded import StepWitness

# A short text as a tensor's element, as a Python object, and encoded.
_BYTES_PER_TABLE_ENTRY = 128


class TableTooLarge(Exception):
    """A copy of a lookup table would not fit the memory budget."""


class Packer:
    """Collects the contents of one file.

    It holds tensors where they are, and `blobs` brings them to the host one at a time.
    """

    def __init__(
        self,
        variables: Iterable[VariableValue],
        names: Mapping[TensorKey, str],
        with_source: bool,
        most_table_bytes: int,
    ) -> None:
        self._most_table_bytes = most_table_bytes
        self._starts = {tensors.key_of(handle): value for handle, value in variables}
        self._names, self._with_source = names, with_source
        self._parts: dict[TensorKey, Variable] = {}
        self._sources: dict[Traced, Library] = {}
        self._lines: dict[places.Spot, int] = {}
        self._spots: dict[int, Optional[places.Spot]] = {}
        self._graphs: dict[Optional[Traced], call_file.Graph] = {}
        self._values: list[call_file.Value] = []
        self._places: dict[TensorKey, int] = {}
        self._calls: list[call_file.GraphCall] = []
        self._blobs: list[Callable[[], Blob]] = []
        self.blob_sizes: list[int] = []

    def add_call(
        self,
        traced: Traced,
        step: int,
        inputs: Sequence[Union[Tensor, Variable]],
        batches: Optional[Sequence[Batch]],
        python_calls: Iterable[PythonCall],
        *,
        number: int = 0,
        returned: Nest = None,
        raised: Optional[str] = None,
    ) -> None:
        if traced not in self._graphs:
            self._graphs[traced] = self._graph(traced)
        outputs = {name: leaf for name, leaf in named_outputs(returned) if _has_values(leaf)}
        call = call_file.GraphCall(
            graph=list(self._graphs).index(traced),
            step=step,
            inputs=tuple(self._place_input(traced, index, value) for index, value in enumerate(inputs)),
            batches=None if batches is None else tuple(tuple(map(self._place, batch)) for batch in batches),
            answers=tuple(map(self._answer, python_calls)),
            number=number,
            result={name: self._dense(leaf) for name, leaf in outputs.items()} or None,
            raised=raised,
        )
        self._calls.append(call)

    def add_step(self, number: int, step: StepWitness, is_as_it_was: bool) -> None:
        source = step.source
        saved = tuple(self._function(source, name, step.gradients[name], in_step=True) for name in source.names())
        self._graphs[None] = call_file.Graph(
            number, saved, tuple(step.outputs), False, step.takes_any_rows, is_as_it_was
        )
        inputs = tuple(self._place(tensor, source.users_of_input(index)) for index, tensor in enumerate(step.inputs))
        batches = tuple(tuple(map(self._place, batch)) for batch in step.batches)
        result = {name: self._dense(tensor) for name, tensor in step.outputs.items() if _has_values(tensor)}
        answers = tuple(map(self._answer, step.python_calls))
        self._calls.append(call_file.GraphCall(0, 0, inputs, batches, answers, result=result))

    def contents(self, form: call_file.Form, compilers: call_file.Compilers, non_finite_step: int = 0) -> bytes:
        lines = tuple(places.locate(spot) if self._with_source else Location(*spot) for spot in self._lines)
        graphs, values, calls = tuple(self._graphs.values()), tuple(self._values), tuple(self._calls)
        contents = call_file.Contents(form, compilers, tuple(map(_encodable, lines)), graphs, values, calls)
        return msgspec.msgpack.encode(msgspec.structs.replace(contents, non_finite_step=non_finite_step))

    def blobs(self) -> Iterator[Blob]:
        return (make() for make in self._blobs)

    def _add_blob(self, size: int, make: Callable[[], Blob]) -> int:
        self._blobs.append(make)
        self.blob_sizes.append(size)
        return len(self._blobs) - 1

    def _add_bytes(self, data: bytes) -> int:
        return self._add_blob(len(data), lambda: data)

    def _graph(self, traced: Traced) -> call_file.Graph:
        assert traced.concrete is not None
        source = self._sources[traced] = Library(functions.atomic_of(traced.concrete), follows_reduce=True)
        self._parts.update((tensors.key_of(part.handle), part) for part in traced.variables.parts)
        outputs = [name for name, leaf in named_outputs(traced.concrete.structured_outputs) if leaf is not None]
        saved = tuple(self._function(source, name, gradients_in(source, name)) for name in source.names())
        return call_file.Graph(traced.event.id, saved, tuple(outputs), traced.graph.scales_loss)

    def _function(
        self, source: Library, name: str, gradients: Sequence[GraphGradient], in_step: bool = False
    ) -> call_file.GraphFunction:
        definition = source.definition(name)
        taken = tuple(call_file.TakenGradient(sources, tuple(map(tuple, groups))) for sources, groups in gradients)
        saved = call_file.GraphFunction(self._add_bytes(definition.SerializeToString()), {}, taken, {}, {})
        for node in definition.node_def:
            if node.op in library.WITHOUT_A_LINE:
                continue
            spots = source.stack(name, node.name) if in_step else [self._spot_of(source.op(name, node.name))]
            for lines, spot in zip((saved.lines, saved.calls), filter(None, spots)):
                lines[node.name] = self._lines.setdefault(spot, len(self._lines))
            if layer := source.layer(name, node.name):
                saved.layers[node.name] = layer
        return saved

    def _spot_of(self, op: Optional[Operation]) -> Optional[places.Spot]:
        if op is None:
            return None
        key = functions.op_stack_key(op)
        if key not in self._spots:
            self._spots[key] = places.user_spot(functions.op_stack(op))
        return self._spots[key]

    def _place_input(self, traced: Traced, index: int, value: Union[Tensor, Variable]) -> int:
        tensor = value.handle if isinstance(value, tf.Variable) else value
        return self._place(tensor, self._sources[traced].users_of_input(index))

    def _place(self, tensor: Tensor, users: Iterable[NodeDef] = ()) -> int:
        key = tensors.key_of(tensor)
        if key not in self._places:
            self._places[key] = len(self._values)
            self._values.append(self._value(tensor, users))
        return self._places[key]

    def _value(self, tensor: Tensor, users: Iterable[NodeDef]) -> call_file.Value:
        """Describes one input of a call.

        A handle or a variant does not say what it stands for. Only the ops that take it, its `users`, do.
        """
        key = tensors.key_of(tensor)
        if key in self._starts:
            part, value = self._parts.get(key), self._dense(self._starts[key])
            if part is None:
                return call_file.Variable(self._names.get(key, "a variable"), value, trainable=True, key=key)
            name = self._names.get(key) or tensors.variable_name(part)
            return call_file.Variable(name, value, bool(part.trainable), is_loss_scale(part))
        if tensor.dtype == tf.resource:
            return self._table(tensor, users) or call_file.Opaque(is_resource=True)
        if tensor.dtype != tf.variant:
            return self._dense(tensor)
        if any(op_traits.takes_dataset(node.op) for node in users):
            return call_file.Opaque(is_resource=False)
        return self._packed(tensor)

    def _table(self, handle: Handle, users: Iterable[NodeDef]) -> Optional[call_file.Table]:
        """Exports a lookup table.

        An export with other types than the table's own aborts the process, so they are taken from its lookups.
        """
        types = {(node.attr["Tin"].type, node.attr["Tout"].type) for node in users if node.op == "LookupTableFindV2"}
        if len(types) != 1:
            return None
        ((key_type, value_type),) = types
        try:
            (size,) = internals.execute("LookupTableSizeV2", [handle], (), 1)
            if int(size) * _BYTES_PER_TABLE_ENTRY > self._most_table_bytes:
                raise TableTooLarge
            exported = internals.execute("LookupTableExportV2", [handle], ("Tkeys", key_type, "Tvalues", value_type), 2)
        except tf.errors.OpError:
            return None
        return call_file.Table(*map(self._dense, exported))

    def _packed(self, tensor: Tensor) -> call_file.Value:
        try:
            (packed,) = internals.execute("SerializeTensor", [tensor], ("T", tf.variant.as_datatype_enum), 1)
        except tf.errors.OpError:
            return call_file.Opaque(is_resource=False)
        return call_file.Packed(self._add_bytes(tensors.exact_values(packed).item()))

    def _dense(self, value: Union[Tensor, np.ndarray]) -> call_file.Dense:
        dtype = tf.as_dtype(value.dtype)
        shape = tuple(value.shape)
        if dtype == tf.string:
            items = [bytes(tf.compat.as_bytes(item)) for item in _array(value).flat]
            return call_file.Dense(dtype.name, shape, self._add_bytes(msgspec.msgpack.encode(items)))
        size = int(np.prod(shape)) * np.dtype(dtype.as_numpy_dtype).itemsize
        return call_file.Dense(dtype.name, shape, self._add_blob(size, functools.partial(_memory_of, value)))

    def _answer(self, call: PythonCall) -> call_file.Answer:
        parts = [part for part in tf.nest.flatten(call.returned) if not _is_none(part)]
        saved = tuple(self._dense(part if tensors.is_eager(part) else np.asarray(part)) for part in parts)
        returned = saved if isinstance(call.returned, (list, tuple)) else next(iter(saved), None)
        inputs, gives_tensors = tuple(map(self._dense, call.inputs)), any(map(tensors.is_eager, parts))
        return call_file.Answer(call.token, call.body.name, inputs, returned, gives_tensors, call.error)


def _has_values(leaf: Nest) -> bool:
    return tensors.is_eager(leaf) and leaf.dtype not in (tf.resource, tf.variant)


def _is_none(part: Nest) -> bool:
    """Whether a body returned None. For a graph, TensorFlow makes an array even of None."""
    return part is None or (isinstance(part, np.ndarray) and part.shape == () and part[()] is None)


def _array(value: Union[Tensor, np.ndarray]) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else tensors.exact_values(value)


def _memory_of(value: Union[Tensor, np.ndarray]) -> memoryview:
    return np.ascontiguousarray(_array(value)).reshape(-1).view(np.uint8).data


def _encodable(line: Location) -> Location:
    """Escapes a line's file name. A file name can hold lone surrogates, which UTF-8 cannot."""
    return msgspec.structs.replace(line, file=line.file.encode(errors="backslashreplace").decode())
