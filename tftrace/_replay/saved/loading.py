"""Turns a file of saved calls into the input of a replay, with its tensors, variables and tables."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import msgspec
import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import Handle, Tensor, TensorKey, Variable
from tftrace._compat.python_calls import Body
from tftrace._graphs import library
from tftrace._log.disk import call_file
from tftrace._log.disk.call_file import Form
from tftrace._log.events import Failure, SavedCall, Trace
from tftrace._replay.ops.interpreter import NamedOutputs, SavedGraph
from tftrace._replay.saved.graphs import read_graph, saved_token
from tftrace._witness.calls import CallResult, PythonCall, Reason, VariableValue, Witness
from tftrace._witness.recorded import Recorded, RunUp, RunUpCall, StepWitness
from tftrace._witness.traces import TraceFacts

# No training shares this process, so a replay may have more than the default `memory_mb`.
MEMORY_BYTES = 2 << 30
_MALFORMED = (ValueError, LookupError, TypeError, OverflowError, msgspec.MsgspecError, tf.errors.OpError)


class Loaded(NamedTuple):
    """The calls of one file, and the settings that they ran under."""

    recorded: Recorded
    compilers: call_file.Compilers


def load(log: Path, saved: SavedCall, traces: Mapping[int, Trace]) -> Loaded:
    """Reads the calls of one file. It raises LogError for a file that is missing or damaged, and ForbiddenOp."""
    with _opened(log, saved) as (contents, blobs):
        return Loaded(_recorded(contents, blobs, traces), contents.compilers)


def load_step(log: Path, saved: SavedCall) -> StepWitness:
    """Reads the whole step that one file holds. It raises as `load` does."""
    with _opened(log, saved) as (contents, blobs):
        (graph,), (call,) = contents.graphs, contents.calls
        program, values = read_graph(graph, blobs, contents.lines), _Values(contents.values, blobs)
        whole = _witness(call, contents.form, program, values)
        gradients = {name: program.gradients(name) for name in program.source.names()}
        return StepWitness(
            program.source,
            gradients,
            whole.inputs,
            tuple(values.starts),
            whole.batches or (),
            whole.python_calls,
            whole.result.returned if whole.result else {},
            graph.takes_any_rows,
            graph.is_as_it_was,
            values.log_keys,
        )


@contextlib.contextmanager
def _opened(log: Path, saved: SavedCall) -> Iterator[tuple[call_file.Contents, list[bytes]]]:
    read = call_file.read(log, saved)
    try:
        yield read
    except _MALFORMED as error:
        why = "it refers to a part that it lacks" if isinstance(error, LookupError) else error
        raise call_file.damaged(call_file.path_of(log, saved), why) from None


class _Values:
    """Makes tensors, variables and tables from one file's bytes.

    Its methods raise ValueError or LookupError where the file is malformed.
    """

    def __init__(self, saved: Sequence[call_file.Value], blobs: Sequence[bytes]) -> None:
        self._unread = dict(enumerate(blobs))
        self.variables: list[Variable] = []
        self.starts: list[VariableValue] = []
        self.names: dict[TensorKey, str] = {}
        self.log_keys: dict[TensorKey, int] = {}
        self.loss_scales: set[TensorKey] = set()
        self.tensors = [self._tensor(value) for value in saved]

    def _take(self, blob: int) -> bytes:
        """Takes the bytes of a blob. Each blob serves once, so that a small file cannot ask for much memory."""
        return self._unread.pop(blob)

    def array(self, saved: call_file.Dense) -> np.ndarray:
        dtype, data = tf.as_dtype(saved.dtype), self._take(saved.blob)
        if dtype == tf.string:
            flat = np.array(msgspec.msgpack.decode(data, type=list[bytes]), object)
        elif dtype.is_numeric or dtype.is_bool:
            flat = np.frombuffer(data, dtype.as_numpy_dtype)
        else:
            raise ValueError(f"a tensor has the type {dtype.name}")
        if flat.size != math.prod(saved.shape):
            raise ValueError("a tensor's data does not fit its shape")
        return flat.reshape(saved.shape)

    def dense(self, saved: call_file.Dense) -> Tensor:
        with tf.device("CPU:0"):
            return tf.constant(self.array(saved), tf.as_dtype(saved.dtype))

    def python_call(self, saved: call_file.Answer) -> PythonCall:
        make = self.dense if saved.gives_tensors else self.array
        returned: object = None
        if isinstance(saved.returned, tuple):
            returned = [make(part) for part in saved.returned]
        elif saved.returned is not None:
            returned = make(saved.returned)
        inputs = tuple(map(self.array, saved.inputs))
        return PythonCall(saved_token(saved.token), Body(saved.name), inputs, returned, saved.error)

    def _tensor(self, saved: call_file.Value) -> Tensor:
        if isinstance(saved, call_file.Dense):
            return self.dense(saved)
        if isinstance(saved, call_file.Variable):
            return self._variable(saved)
        if isinstance(saved, call_file.Table):
            return self._table(saved)
        if isinstance(saved, call_file.Packed):
            return tf.io.parse_tensor(self._take(saved.blob), tf.variant)
        return tensors.placeholder(saved.is_resource)

    def _variable(self, saved: call_file.Variable) -> Handle:
        value = self.dense(saved.value)
        variable = tf.Variable(value, trainable=saved.trainable)
        key = tensors.key_of(variable.handle)
        self.variables.append(variable)
        self.starts.append(VariableValue(variable.handle, value))
        self.names[key] = saved.name
        if saved.key is not None:
            self.log_keys[key] = saved.key
        if saved.is_loss_scale:
            self.loss_scales.add(key)
        return variable.handle

    def _table(self, saved: call_file.Table) -> Handle:
        keys, values = self.dense(saved.keys), self.dense(saved.values)
        types = {"key_dtype": keys.dtype, "value_dtype": values.dtype}
        if values.shape.rank > 1:
            table = tf.raw_ops.AnonymousMutableHashTableOfTensors(value_shape=values.shape[1:], **types)
        else:
            table = tf.raw_ops.AnonymousHashTable(**types)
        tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=values)
        return table


def _recorded(contents: call_file.Contents, blobs: Sequence[bytes], events: Mapping[int, Trace]) -> Recorded:
    function_blobs = [function.blob for graph in contents.graphs for function in graph.functions]
    if len(set(function_blobs)) < len(function_blobs):
        raise ValueError("two of its functions are the same")
    graphs = [read_graph(graph, blobs, contents.lines) for graph in contents.graphs]
    values = _Values(contents.values, blobs)
    traces = [_facts(events[saved.trace], saved, graph, values) for saved, graph in zip(contents.graphs, graphs)]
    calls = [(traces[call.graph], _witness(call, contents.form, graphs[call.graph], values)) for call in contents.calls]
    run_up, with_witnesses = None, []
    if contents.form is Form.RUN_UP:
        in_order = [RunUpCall(trace, one.step, one.inputs, one.batches or (), one.python_calls) for trace, one in calls]
        run_up = RunUp(tuple(values.starts), tuple(in_order), contents.non_finite_step)
    else:
        with_witnesses = [dataclasses.replace(trace, witnesses=(witness,)) for trace, witness in calls]
    return Recorded(
        traces=tuple(with_witnesses),
        refused=(),
        run_up=run_up,
        first_eager_steps=(),
        non_finite_eager_steps=(),
        custom_gradients=(),
        variable_names=MappingProxyType(values.names),
        traced_functions=frozenset(),
        memory_bytes=MEMORY_BYTES,
    )


def _witness(call: call_file.GraphCall, form: Form, graph: SavedGraph, values: _Values) -> Witness:
    inputs = tuple(values.tensors[place] for place in call.inputs)
    arguments = graph.source.definition(graph.source.root).signature.input_arg
    if [tensor.dtype.as_datatype_enum for tensor in inputs] != [argument.type for argument in arguments]:
        raise ValueError("a call's inputs do not fit its graph")
    batches, result = None, None
    if call.batches is not None:
        batches = tuple(tuple(values.tensors[place] for place in batch) for batch in call.batches)
    if call.result is not None:
        result = CallResult(NamedOutputs((name, values.dense(saved)) for name, saved in call.result.items()))
    return Witness(
        reason=Reason.NON_FINITE if form is Form.NON_FINITE else Reason.FIRST,
        step=call.step,
        call=call.number,
        inputs=inputs,
        variables=tuple(values.starts),
        batches=batches,
        python_calls=tuple(map(values.python_call, call.answers)),
        result=result,
        failure=None if call.raised is None else Failure(call.raised, ""),
    )


def _facts(event: Trace, saved: call_file.Graph, graph: SavedGraph, values: _Values) -> TraceFacts:
    return TraceFacts(
        event=event,
        concrete=graph,
        variables=tuple(values.variables),
        reads_iterator=any(node.op in library.ITERATOR_READS for _, node in graph.source.nodes()),
        trains=any(function.gradients for function in saved.functions),
        loss_scales=frozenset(values.loss_scales),
        scales_loss=saved.scales_loss,
    )
