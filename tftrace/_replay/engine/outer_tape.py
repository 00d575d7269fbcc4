"""Replays a call that was made under the user's tape, with gradients."""

import copy
from collections.abc import Mapping, Sequence
from typing import Callable

import tensorflow as tf

from tftrace._compat import functions, tensors
from tftrace._compat.aliases import Arguments, Nest, Tensor, TensorKey, Variable
from tftrace._graphs.dataflow import Node
from tftrace._graphs.eager_program import EagerOp, EagerProgram
from tftrace._replay.engine.outcome import with_gradients
from tftrace._witness.calls import detached


class OuterTape:
    """Repeats the ops that led to a call under the user's tape, so that gradients reach the same variables."""

    def __init__(
        self,
        program: EagerProgram,
        arguments: Arguments,
        variables: Sequence[Variable],
        names: Mapping[TensorKey, str],
    ) -> None:
        self._arguments = arguments
        self._variables = [
            (names.get(tensors.key_of(variable.handle)) or tensors.variable_name(variable), variable)
            for variable in variables
            if variable.trainable
        ]
        given = [leaf for leaf in tf.nest.flatten(arguments) if tensors.is_eager(leaf)]
        attached = [value for leaf in given for value in tensors.python_attributes(leaf).values()]
        given += filter(tensors.is_eager, attached)
        self._ops = program.ancestors(map(tensors.key_of, given), _is_repeatable)
        made = {key for op in self._ops for key in op.outputs}
        used = {tensors.key_of(t): t for t in (*given, *(value for op in self._ops for value in op.input_values))}
        self._keys = [key for key in used if key not in made]
        # The tensors that those ops start from.
        self.leaves = [used[key] for key in self._keys]
        # By name, the index of each leaf to differentiate by.
        self.sources: dict[str, int] = {}
        floats = [index for index, leaf in enumerate(self.leaves) if leaf.dtype.is_floating]
        for index in floats:
            producer = program.producers.get(self._keys[index])
            if producer is not None and producer.type == "ReadVariableOp":
                self.sources.setdefault(names.get(producer.inputs[0], f"variable {index}"), index)
        if not self.sources:
            self.sources = {f"input {index}": index for index in floats}

    def starting_from(self, leaves: list[Tensor]) -> "OuterTape":
        other = copy.copy(self)
        other.leaves = leaves
        return other

    def run(self, function: Callable[..., Nest], leaves: list[Tensor]) -> Nest:
        values = dict(zip(self._keys, leaves))
        sources = {name: leaves[index] for name, index in self.sources.items()}
        with tf.GradientTape() as tape:
            tape.watch(list(sources.values()))
            for op in self._ops:
                values.update(zip(op.outputs, op.rerun(values)))
            args, kwargs = tf.nest.map_structure(lambda leaf: _rebuilt(leaf, values), detached(self._arguments))
            result = function(*args, **kwargs)
            floats = [leaf for leaf in tf.nest.flatten(result) if tf.is_tensor(leaf) and leaf.dtype.is_floating]
            loss = sum((_weighted_sum(leaf) for leaf in floats), tf.constant(0.0))
        for name, variable in self._variables:
            # A variable that is read both outside and inside the function gets two entries.
            sources[f"{name} inside" if name in sources else name] = variable
        gradients = functions.unrecorded_gradient(tape, loss, sources)
        return with_gradients(result, loss, {name: tf.convert_to_tensor(value) for name, value in gradients.items()})


def _is_repeatable(op: Node) -> bool:
    return isinstance(op, EagerOp) and op.arguments is not None and not functions.is_stateful(op.type)


def _rebuilt(leaf: Nest, values: dict[TensorKey, Tensor]) -> Nest:
    if not tensors.is_eager(leaf):
        return leaf
    rebuilt = values[tensors.key_of(leaf)]
    if rebuilt is not leaf and tensors.is_eager(rebuilt):
        for name, value in tensors.python_attributes(leaf).items():
            setattr(rebuilt, name, values[tensors.key_of(value)] if tensors.is_eager(value) else value)
    return rebuilt


def _weighted_sum(tensor: Tensor) -> Tensor:
    """Uneven weights, since equal ones would hide any error in the gradient of a softmax or a normalisation."""
    flat = tf.cast(tf.reshape(tf.convert_to_tensor(tensor), [-1]), tf.float32)
    return tf.reduce_sum(flat * tf.cos(tf.cast(tf.range(tf.size(flat)), tf.float32)))
