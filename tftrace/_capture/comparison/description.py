"""Describes a forward pass once, and says which of its tensors to look at on each step."""

import math
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

import tensorflow as tf

from tftrace._capture.comparison import layers, leaves
from tftrace._capture.comparison.layer_calls import NotedCall
from tftrace._capture.comparison.layers import variable_key
from tftrace._capture.comparison.leaves import Data
from tftrace._capture.comparison.loss import LossReader
from tftrace._capture.comparison.origins import Origins
from tftrace._capture.gradients import GradientCall
from tftrace._compat import functions, internals, tensors, training
from tftrace._compat.aliases import FuncGraph, Layer, Nest, Tensor, Variable
from tftrace._log.comparison import ForwardPass, VariableInfo

_MOST_LAYERS = 1000
_MOST_FINGERPRINTS = 8
_MOST_INPUTS = 16


class TensorIndex(NamedTuple):
    """Finds a tensor again in the next step: the index of a call, and its own among that call's inputs or outputs."""

    call: int
    position: int


@dataclass(eq=False)
class Description:
    """A forward pass, and which of its tensors to sample.

    It holds no tensor, and variables only weakly, since it lives on in the graph that it describes.
    """

    event: ForwardPass
    variables: list[weakref.ref[Variable]]
    inputs: list[TensorIndex] = field(default_factory=list)
    predictions: list[TensorIndex] = field(default_factory=list)
    fingerprinted: list[int] = field(default_factory=list)
    # Of the graph ops that the target depends on.
    positions: set[int] = field(default_factory=set)


def inputs_at(calls: list[NotedCall], indices: list[TensorIndex]) -> list[Data]:
    return [tf.nest.flatten(calls[call].inputs)[index] for call, index in indices]


def predictions_at(calls: list[NotedCall], indices: list[TensorIndex]) -> list[Tensor]:
    return [training.logits_of(tf.nest.flatten(calls[call].outputs)[index]) for call, index in indices]


def rows_of(inputs: list[Data]) -> Optional[int]:
    return inputs[0].shape[0] if inputs else None


def outside_tensors(gradient: GradientCall, description: Description, inputs: list[Data]) -> list[Data]:
    if gradient.span is None:
        return []
    if tf.executing_eagerly():
        found = leaves.of_eager_tape(gradient.span, rows_of(inputs))
    else:
        found = leaves.of_graph(internals.default_graph(), gradient.span, description.positions, rows_of(inputs))
    return [leaf for leaf in found if not any(leaf is given for given in inputs)]


def describe(gradient: GradientCall, calls: list[NotedCall], origins: Origins, callees: list[FuncGraph]) -> Description:
    """`callees` are the graphs of the tf.functions that ran under the tape."""
    here = None if tf.executing_eagerly() else internals.default_graph()
    # Keras also calls layers in scratch graphs, to learn shapes, and passes no flag there.
    local = {id(call.layer) for call in calls if call.graph is here}
    real = [call for call in calls if call.graph is here or id(call.layer) not in local]
    variables = _variables(gradient, [call.layer for call in real], origins)
    distinct = {(id(call.layer), bool(call.flag)): call for call in real}
    event = ForwardPass(
        gradient.site.id,
        tuple(info for info, _ in variables),
        tuple(map(variable_key, gradient.sources)),
        tuple(layers.describe_call(call, origins) for call in list(distinct.values())[:_MOST_LAYERS]),
    )
    description = Description(event, [weakref.ref(variable) for _, variable in variables])
    flow = gradient.flow
    if flow is not None and gradient.span is not None:
        reader = LossReader(flow, _keys(gradient.targets), callees)
        _choose_tensors(description, calls, here, reader)
        _read_loss(description, gradient, calls, reader)
    return description


def _keys(values: list[Nest]) -> list[int]:
    return [tensors.key_of(value) for value in values if isinstance(value, tf.Tensor)]


def _choose_tensors(
    description: Description, calls: list[NotedCall], here: Optional[FuncGraph], reader: LossReader
) -> None:
    used = {key for node in reader.nodes for key in (*node.inputs, *node.outputs)}
    later_inputs: set[int] = set()
    for index, call in reversed(list(enumerate(calls))):
        if call.parent is not None or call.graph is not here:
            continue
        outputs = [
            (at, _keys([output, training.logits_of(output)]))
            for at, output in enumerate(tf.nest.flatten(call.outputs))
            if leaves.is_data(output) and tensors.is_local(output)
        ]
        outputs = [(at, keys) for at, keys in outputs if not used.isdisjoint(keys)]
        if not outputs:
            continue
        given = [pair for pair in enumerate(tf.nest.flatten(call.inputs)) if leaves.is_data(pair[1])]
        # A prediction feeds no later layer, and an input depends on no variable.
        final = [at for at, keys in outputs if not later_inputs or later_inputs.isdisjoint(reader.downstream(keys))]
        unlearned = [at for at, value in given if reader.learned.isdisjoint(_keys([value]))]
        description.predictions[:0] = [TensorIndex(index, at) for at in final]
        description.inputs[:0] = [TensorIndex(index, at) for at in unlearned]
        later_inputs.update(_keys([value for _, value in given]))
    del description.inputs[_MOST_INPUTS:], description.predictions[_MOST_INPUTS:]
    first_calls = {id(call.layer): index for index, call in reversed(list(enumerate(calls))) if call.graph is here}
    inner = [
        index
        for index in sorted(first_calls.values())
        if not training.is_model(calls[index].layer) and leaves.is_data(calls[index].outputs)
    ]
    stride = max(1, math.ceil(len(inner) / _MOST_FINGERPRINTS))
    description.fingerprinted = inner[::stride]


def _read_loss(description: Description, gradient: GradientCall, calls: list[NotedCall], reader: LossReader) -> None:
    event, eager = description.event, tf.executing_eagerly()
    description.positions = {node.position for node in reader.nodes}
    inputs, predictions = inputs_at(calls, description.inputs), _keys(predictions_at(calls, description.predictions))
    if eager:
        handles = {info.key: info.key for info in event.variables}
    else:
        captures = [pair for pair in internals.default_graph().captures if pair[1].dtype == tf.resource]
        handles = {tensors.key_of(inner): tensors.key_of(functions.eager_original(outer)) for outer, inner in captures}
    event.loss_ops = reader.ops(predictions, gradient.span.start if gradient.span else 0)
    masks = [training.mask_of(tf.nest.flatten(calls[call].outputs)[at]) for call, at in description.predictions]
    event.masks_loss = reader.reads(_keys(masks), predictions)
    event.has_doubtful_loss = reader.has_doubtful_op()
    event.draws = reader.draws(_keys(inputs), predictions)
    event.penalties = reader.penalties(predictions, _keys(outside_tensors(gradient, description, inputs)), handles)


def _variables(gradient: GradientCall, called: list[Layer], origins: Origins) -> list[tuple[VariableInfo, Variable]]:
    names = {variable_key(source): described.name for source, described in zip(gradient.sources, gradient.site.sources)}
    return layers.describe_variables(called, gradient.sources, names, origins)
