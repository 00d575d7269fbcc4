"""Describes a forward pass and its loss once, and says which of its tensors to look at on each step."""

import functools
import math
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

import tensorflow as tf

from tftrace._capture.comparison import layers, leaves
from tftrace._capture.comparison.layer_calls import NotedCall
from tftrace._capture.comparison.layers import variable_key
from tftrace._capture.comparison.leaves import Array
from tftrace._capture.comparison.origins import Origins
from tftrace._capture.taps.gradients import GradientCall
from tftrace._compat import functions, internals, op_traits, tensors, training
from tftrace._compat.aliases import FuncGraph, Layer, Nest, Tensor, Variable
from tftrace._graphs import dataflow, loss_forms
from tftrace._graphs.dataflow import Flow, Node, is_call
from tftrace._log.comparison import Draw, ForwardPass, LossOp, Term, VariableInfo
from tftrace._log.events import Location, Shape

_READS = frozenset({"ReadVariableOp", "ResourceGather"})
_SUMS = frozenset({"AddV2", "Add", "AddN", "Sub", "Pack"})
_LINEAR = frozenset({"Identity", "Cast", "Reshape", "Squeeze", "Sum", "Mean", "Mul", "RealDiv", "DivNoNan", "Neg"})
_BOOKKEEPING = dataflow.PASSING | dataflow.SHAPE_ONLY | {"Cast", "Range"}
_MOST_OPS = 200
_MOST_LISTED = 32
_MOST_LAYERS = 1000
_MOST_FINGERPRINTS = 8
_MOST_INPUTS = 16


def _reached(nodes: list[Node], variables: dict[int, int]) -> dict[int, None]:
    return dict.fromkeys(variables[key] for node in nodes for key in node.inputs if key in variables)


class LossReader:
    """Reads the ops behind the target of one gradient. Tensors are given by their keys in the flow."""

    def __init__(self, flow: Flow, targets: list[int], callees: list[FuncGraph]) -> None:
        self._flow, self._targets, self._callees = flow, targets, callees
        self.nodes = flow.ancestors(targets, dataflow.carries_values)
        reads = [key for node in self.nodes if node.type in _READS or is_call(node) for key in node.outputs]
        self.learned = self.downstream(reads)

    def downstream(self, keys: list[int]) -> set[int]:
        nodes = self._flow.descendants(keys, dataflow.carries_values)
        return {*keys, *(key for node in nodes for key in node.outputs)}

    def ops(self, predictions: list[int], first_position: int) -> tuple[LossOp, ...]:
        model = set(self._flow.ancestors(predictions))
        own = [node for node in self.nodes if node not in model and node.position >= first_position]
        first_call = next((at for at, node in enumerate(own) if is_call(node)), None)
        if first_call is not None:
            own[first_call:first_call] = [node for _, nodes in self._callee_ops for node in nodes]
        own = [n for n in own if n.makes_floats and n.outputs and n.type not in _BOOKKEEPING and not is_call(n)]
        if len(own) > _MOST_OPS:
            own = own[: _MOST_OPS // 2] + own[-_MOST_OPS // 2 :]
        return tuple(LossOp(node.type, node.input_shapes[:2], node.output_shapes[0], node.location) for node in own)

    def has_doubtful_op(self) -> bool:
        learned = [node for node in self.nodes if not self.learned.isdisjoint(node.outputs)]
        return loss_forms.has_doubtful_op([(self._flow, learned), *self._callee_ops])

    def reads(self, keys: list[int], predictions: list[int]) -> bool:
        """Whether an op that comes after the predictions takes one of these tensors."""
        if not keys:
            return False
        own = set(self._flow.ancestors(self._targets)) - set(self._flow.ancestors([*predictions, *keys]))
        return any(key in node.inputs for node in own for key in keys)

    @functools.cached_property
    def _callee_ops(self) -> list[tuple[Flow, list[Node]]]:
        """The ops behind the results of each function that was called."""
        if not any(map(is_call, self.nodes)):
            return []
        found = []
        for graph in self._callees:
            flow, results = dataflow.flow_of_graph(graph), [tensors.key_of(output) for output in graph.outputs]
            found.append((flow, flow.ancestors(results, dataflow.carries_values)))
        return found

    def draws(self, inputs: list[int], predictions: list[int]) -> tuple[Draw, ...]:
        # A variable's initializer is not reached: assigning it makes no tensor.
        drawing = [node for node in self.nodes if op_traits.always_draws(node.type)][:_MOST_LISTED]
        if not drawing:
            return ()
        before, model = self._flow.ancestors(inputs), self._flow.ancestors(predictions)
        feeds = {**dict.fromkeys(model, "model"), **dict.fromkeys(before, "inputs")}
        return tuple(Draw(node.type, feeds.get(node, "loss"), node.location) for node in drawing)

    def penalties(self, predictions: list[int], labels: list[int], variables: dict[int, int]) -> tuple[Term, ...]:
        """The terms of the loss that depend on weights alone. `variables` gives the variable behind each handle."""
        terms = self._terms(set(predictions))
        if len(terms) < 2:
            return ()
        predicted, labelled = self.downstream(predictions), self.downstream(labels)
        supervised = not labelled.isdisjoint(terms)
        found = [
            term
            for term, is_scalar in terms.items()
            if (predictions and term not in predicted) or (is_scalar and supervised and term not in labelled)
        ]
        if len(found) == len(terms):
            return ()
        grouped: dict[Optional[Location], dict[int, None]] = {}
        for term in found:
            nodes = self._flow.ancestors([term], dataflow.carries_values)
            own = next((node for node in reversed(nodes) if node.type not in _LINEAR | _SUMS), None)
            grouped.setdefault(own.location if own else None, {}).update(_reached(nodes, variables))
        return tuple(Term(tuple(keys), location) for location, keys in grouped.items() if keys)[:_MOST_LISTED]

    def _terms(self, predictions: set[int]) -> dict[int, bool]:
        """The summands of the target that depend on variables, each with whether it was added as a scalar."""
        terms, seen = {}, set()
        pending = [(key, False) for key in self._targets]
        while pending:
            key, is_scalar = pending.pop()
            if key in seen:
                continue
            seen.add(key)
            node = self._flow.producers.get(key)
            parts = [] if node is None or key in predictions else self._learned_inputs(node)
            if node is not None and node.type in _SUMS and len(parts) > 1:
                pending += [(part, shape == ()) for part, shape in parts]
            elif node is not None and len(parts) == 1 and self._leads_to_sum(parts[0][0], node, predictions):
                pending.append((parts[0][0], is_scalar and parts[0][1] == ()))
            else:
                terms[key] = is_scalar
        return terms

    def _leads_to_sum(self, key: int, node: Node, predictions: set[int]) -> bool:
        """Whether a sum worth splitting lies behind linear ops. Inside a term, only one with a scalar part is."""
        while node.type in _LINEAR | _SUMS and key not in predictions:
            if key not in self._flow.producers:
                return False
            node = self._flow.producers[key]
            parts = self._learned_inputs(node)
            if len(parts) != 1:
                return bool(parts) and node.type in _SUMS and any(shape == () for _, shape in parts)
            key = parts[0][0]
        return False

    def _learned_inputs(self, node: Node) -> list[tuple[int, Shape]]:
        return [pair for pair in zip(node.inputs, node.input_shapes) if pair[0] in self.learned]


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


def inputs_at(calls: list[NotedCall], indices: list[TensorIndex]) -> list[Array]:
    return [tf.nest.flatten(calls[call].inputs)[index] for call, index in indices]


def predictions_at(calls: list[NotedCall], indices: list[TensorIndex]) -> list[Tensor]:
    return [training.logits_of(tf.nest.flatten(calls[call].outputs)[index]) for call, index in indices]


def rows_of(inputs: list[Array]) -> Optional[int]:
    return inputs[0].shape[0] if inputs else None


def outside_tensors(gradient: GradientCall, description: Description, inputs: list[Array]) -> list[Array]:
    if gradient.span is None:
        return []
    if tf.executing_eagerly():
        found = leaves.of_eager_tape(gradient.span, rows_of(inputs))
    else:
        found = leaves.of_graph(internals.default_graph(), gradient.span, description.positions, rows_of(inputs))
    return [leaf for leaf in found if not any(leaf is given for given in inputs)]


def describe(gradient: GradientCall, calls: list[NotedCall], origins: Origins, callees: list[FuncGraph]) -> Description:
    """Describes the forward pass behind a gradient.

    `callees` are the graphs of the tf.functions that ran under the tape.
    """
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
