"""Turns a file of saved calls into the input of a replay."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import msgspec
import tensorflow as tf

from tftrace._graphs import library
from tftrace._log.disk import call_file
from tftrace._log.disk.call_file import Form
from tftrace._log.events import Failure, SavedCall, Trace
from tftrace._replay.engine.saved_graph import NamedOutputs, SavedGraph
from tftrace._replay.saved.graphs import read_graph
from tftrace._replay.saved.values import Values
from tftrace._witness.calls import CallResult, Reason, Witness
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
    """Raises LogError for a file that is missing or damaged, and ForbiddenOp."""
    with _opened(log, saved) as (contents, blobs):
        return Loaded(_recorded(contents, blobs, traces), contents.compilers)


def load_step(log: Path, saved: SavedCall) -> StepWitness:
    """Raises as `load` does."""
    with _opened(log, saved) as (contents, blobs):
        (graph,), (call,) = contents.graphs, contents.calls
        program, values = read_graph(graph, blobs, contents.lines), Values(contents.values, blobs)
        whole = _witness(call, contents.form, program, values)
        gradients = {name: program.gradients(name) for name in program.source.names()}
        given = whole.inputs, tuple(values.starts), whole.batches or (), whole.python_calls
        outputs = whole.result.returned if whole.result else {}
        traits = graph.takes_any_rows, graph.is_as_it_was
        return StepWitness(program.source, gradients, *given, outputs, *traits, values.log_keys)


@contextlib.contextmanager
def _opened(log: Path, saved: SavedCall) -> Iterator[tuple[call_file.Contents, list[bytes]]]:
    read = call_file.read(log, saved)
    try:
        yield read
    except _MALFORMED as error:
        why = "it refers to a part that it lacks" if isinstance(error, LookupError) else error
        raise call_file.damaged(call_file.path_of(log, saved), why) from None


def _recorded(contents: call_file.Contents, blobs: Sequence[bytes], events: Mapping[int, Trace]) -> Recorded:
    function_blobs = [function.blob for graph in contents.graphs for function in graph.functions]
    if len(set(function_blobs)) < len(function_blobs):
        raise ValueError("two of its functions are the same")
    graphs = [read_graph(graph, blobs, contents.lines) for graph in contents.graphs]
    values = Values(contents.values, blobs)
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


def _witness(call: call_file.GraphCall, form: Form, graph: SavedGraph, values: Values) -> Witness:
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


def _facts(event: Trace, saved: call_file.Graph, graph: SavedGraph, values: Values) -> TraceFacts:
    return TraceFacts(
        event=event,
        concrete=graph,
        variables=tuple(values.variables),
        reads_iterator=any(node.op in library.ITERATOR_READS for _, node in graph.source.nodes()),
        trains=any(function.gradients for function in saved.functions),
        loss_scales=frozenset(values.loss_scales),
        scales_loss=saved.scales_loss,
    )
