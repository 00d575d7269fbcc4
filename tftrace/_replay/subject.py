"""A witness made ready to run: as Python, and as a graph with its inputs."""

import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, pipelines, tensors
from tftrace._graphs.eager_program import EagerOp
from tftrace._replay import elements
from tftrace._replay.op_runner import Feed
from tftrace._replay.outcome import with_gradients
from tftrace._replay.stops import Stop
from tftrace._witness.calls import Reason, Witness, detached
from tftrace._witness.traces import TraceFacts

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(eq=False)
class Subject:
    traced: TraceFacts
    witness: Witness
    function: Callable[..., Any]
    arguments: Arguments
    feed: Feed
    outer_tape: Optional["OuterTape"] = None
    # The trace and inputs to run as a graph. With a tape outside, these are made on first use.
    graph: Optional[tuple[Any, list[Any]]] = None
    random_draws: dict[Any, list[Any]] = field(default_factory=dict)
    # For a tf.data function whose elements are not at hand.
    is_made_up: bool = False

    @property
    def has_loose_arguments(self) -> bool:
        given = tf.nest.flatten(self.arguments)
        typed = getattr(self.traced.function, "input_signature", None) and not all(map(tf.is_tensor, given))
        return bool(typed) or any(isinstance(leaf, (np.ndarray, np.generic)) for leaf in given)

    def call(self, function: Callable[..., Any]) -> Any:
        if self.outer_tape:
            return self.outer_tape.run(function, self.outer_tape.leaves)
        args, kwargs = detached(self.arguments)
        return function(*args, **kwargs)

    def as_graph(self, concrete: Any) -> tuple[Any, list[Any]]:
        if self.outer_tape is None:
            return concrete, handles(functions.flat_inputs(concrete, *self.arguments))
        leaves = self.outer_tape.leaves
        whole = tf.function(functools.partial(self.outer_tape.run, concrete), autograph=False)
        traced = whole.get_concrete_function(leaves)
        return traced, handles(functions.flat_inputs(traced, (leaves,), {}))

    def with_tensor_arguments(self) -> "Subject":
        """tf.function converts arrays before the body sees them, and the body may count on it."""
        arguments = tf.nest.map_structure(_converted, self.arguments)
        signature = getattr(self.traced.function, "input_signature", None)
        if signature:
            typed = [tf.convert_to_tensor(arg, spec.dtype) for arg, spec in zip(self.arguments[0], signature)]
            arguments = (*typed, *arguments[0][len(typed) :]), arguments[1]
        return Subject(self.traced, self.witness, self.function, arguments, self.feed, self.outer_tape, self.graph)

    def traced_signature(self) -> Arguments:
        """The arguments, with each tensor as loosely typed as the trace had it."""
        specs = tf.nest.flatten(self.traced.concrete.structured_input_signature) if self.traced.concrete else []
        specs = [spec for spec in specs if type(spec) is tf.TensorSpec]
        leaves = tf.nest.flatten(self.arguments)
        given = [index for index, leaf in enumerate(leaves) if isinstance(leaf, (tf.Tensor, np.ndarray))]
        if len(given) == len(specs) and all(s.shape.is_compatible_with(leaves[i].shape) for i, s in zip(given, specs)):
            for index, spec in zip(given, specs):
                leaves[index] = tf.TensorSpec(spec.shape, spec.dtype)
        return tf.nest.pack_sequence_as(self.arguments, leaves)


def subject_of(traced: TraceFacts, witness: Witness, names: dict[int, str]) -> Subject:
    concrete, feed = traced.concrete, _feed(witness)
    if traced.stage:
        wrapper, dataset = traced.stage
        specs = pipelines.input_specs(wrapper)
        real = elements.real_element(dataset, specs, witness.call)
        element = real or elements.made_up_element(specs, witness.call)
        subject = Subject(traced, witness, pipelines.python_function(wrapper), (tuple(element), {}), feed)
        subject.is_made_up = real is None
        subject.graph = concrete and (concrete, handles([*element, *concrete.captured_inputs]))
        return subject
    if traced.function is None:
        raise Stop("it was called as a concrete function, and its Python is not known")
    subject = Subject(traced, witness, traced.function, witness.arguments or _from_signature(concrete, witness), feed)
    if witness.ops_before is not None:
        subject.outer_tape = OuterTape(subject, names)
    elif concrete is not None:
        subject.graph = concrete, handles(witness.inputs)
    return subject


def handles(inputs: Any) -> list[Any]:
    return [value.handle if isinstance(value, tf.Variable) else value for value in inputs]


def feed_of(batches: Any) -> Feed:
    return Feed([list(batch) for batch in batches or ()])


def _feed(witness: Witness) -> Feed:
    if witness.reason is Reason.EXHAUSTED:
        return Feed([[]])
    feed = feed_of(witness.batches)
    iterators = [leaf for leaf in tf.nest.flatten(witness.arguments) if isinstance(leaf, tf.data.Iterator)]
    if witness.batches is None and len(iterators) == 1:
        # Without taps, or where tracing failed, no batch came out: take one from the iterator's source.
        dataset = pipelines.iterator_parts(iterators[0])[1]
        specs = pipelines.flat_specs(iterators[0].element_spec)
        feed.batches.append(elements.real_element(dataset, specs, 0) or elements.made_up_element(specs, 0))
    return feed


def _from_signature(concrete: Any, witness: Witness) -> Arguments:
    signature, given = concrete.structured_input_signature, iter(witness.inputs)
    leaves = tf.nest.flatten(signature, expand_composites=True)
    filled = [next(given) if isinstance(leaf, tf.TypeSpec) else leaf for leaf in leaves]
    return tf.nest.pack_sequence_as(signature, filled, expand_composites=True)


def _converted(leaf: Any) -> Any:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, (np.ndarray, np.generic)) else leaf


class OuterTape:
    """Repeats the ops that led to a call under the user's tape, so that gradients reach the same variables."""

    def __init__(self, subject: Subject, names: dict[int, str]) -> None:
        program = subject.witness.ops_before
        assert program is not None
        self._arguments = subject.arguments
        self._variables = [variable for variable in subject.traced.variables if variable.trainable]
        self._variable_names = [
            names.get(tensors.key_of(v.handle)) or tensors.variable_name(v) for v in self._variables
        ]
        given = [leaf for leaf in tf.nest.flatten(subject.arguments) if tensors.is_eager(leaf)]
        given += [
            value for leaf in given for value in tensors.python_attributes(leaf).values() if tensors.is_eager(value)
        ]
        self._ops = program.ancestors(map(tensors.key_of, given), _is_repeatable)
        made = {key for op in self._ops for key in op.outputs}
        used = [*given, *(value for op in self._ops for value in op.input_values)]
        self.leaves = list({tensors.key_of(t): t for t in used if tensors.key_of(t) not in made}.values())
        self._keys = list(map(tensors.key_of, self.leaves))
        self.sources: dict[str, int] = {}
        for index, (key, leaf) in enumerate(zip(self._keys, self.leaves)):
            producer = program.producers.get(key)
            if leaf.dtype.is_floating and producer is not None and producer.type == "ReadVariableOp":
                self.sources.setdefault(names.get(producer.inputs[0], f"variable {index}"), index)
        if not self.sources:
            self.sources = {f"input {i}": i for i, leaf in enumerate(self.leaves) if leaf.dtype.is_floating}

    def run(self, function: Callable[..., Any], leaves: list[Any]) -> Any:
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
        # A variable read both outside and inside the function gets two entries.
        sources.update((f"{n} inside" if n in sources else n, v) for n, v in zip(self._variable_names, self._variables))
        gradients = functions.unrecorded_gradient(tape, loss, sources)
        return with_gradients(result, loss, {name: tf.convert_to_tensor(value) for name, value in gradients.items()})


def _is_repeatable(op: Any) -> bool:
    return isinstance(op, EagerOp) and op.arguments is not None and not functions.is_stateful(op.type)


def _rebuilt(leaf: Any, values: dict[int, Any]) -> Any:
    if not tensors.is_eager(leaf):
        return leaf
    rebuilt = values[tensors.key_of(leaf)]
    if rebuilt is not leaf and tensors.is_eager(rebuilt):
        for name, value in tensors.python_attributes(leaf).items():
            setattr(rebuilt, name, values[tensors.key_of(value)] if tensors.is_eager(value) else value)
    return rebuilt


def _weighted_sum(tensor: Any) -> Any:
    """Uneven weights, since equal ones would hide any error in the gradient of a softmax or a normalisation."""
    flat = tf.cast(tf.reshape(tf.convert_to_tensor(tensor), [-1]), tf.float32)
    return tf.reduce_sum(flat * tf.cos(tf.cast(tf.range(tf.size(flat)), tf.float32)))
