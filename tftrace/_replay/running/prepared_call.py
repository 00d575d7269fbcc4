"""Makes a witness ready to run, as Python and as a graph, together with any tape that it was called under."""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Callable, NamedTuple, NoReturn, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, pipelines, tensors
from tftrace._compat.aliases import Arguments, ConcreteFunction, Nest, Tensor, TensorKey, Variable
from tftrace._compat.patching import Args, Kwargs
from tftrace._graphs.dataflow import Node
from tftrace._graphs.eager_program import EagerOp, EagerProgram
from tftrace._replay.limits import Stop
from tftrace._replay.ops import datasets
from tftrace._replay.ops.draws import SharedDraws
from tftrace._replay.ops.interpreter import PreparedGraph, SavedGraph
from tftrace._replay.outcomes.outcome import with_gradients
from tftrace._replay.running.forcing import ShortLoops
from tftrace._witness.calls import Batch, PythonCall, Reason, Witness, detached
from tftrace._witness.traces import DatasetStage, TraceFacts

_TENSORS = (tf.Tensor, np.ndarray)
_COMPOSITES = (tf.RaggedTensor, tf.SparseTensor, tf.distribute.DistributedValues)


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
        taken = [value for op in self._ops for value in op.input_values]
        used = {tensors.key_of(tensor): tensor for tensor in given + taken}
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
    """Adds a tensor up with uneven weights.

    Equal ones would hide any error in the gradient of a softmax or a normalisation.
    """
    flat = tf.cast(tf.reshape(tf.convert_to_tensor(tensor), [-1]), tf.float32)
    return tf.reduce_sum(flat * tf.cos(tf.cast(tf.range(tf.size(flat)), tf.float32)))


class TraceCall(NamedTuple):
    """A trace and the flat inputs to call it with, its captures included."""

    concrete: ConcreteFunction
    inputs: list[Tensor]


class BoundGraph(NamedTuple):
    """A graph call whose functions are ready to be interpreted."""

    concrete: ConcreteFunction
    inputs: list[Tensor]
    program: PreparedGraph

    def pack_outputs(self, flat: list[Tensor]) -> Nest:
        if isinstance(self.program, SavedGraph):
            return self.program.pack_outputs(flat)
        return functions.pack_outputs(self.concrete, flat)


@dataclass(frozen=True, eq=False)
class PreparedCall:
    """Holds everything that the runs of one witness share, their random numbers included."""

    trace: TraceFacts
    witness: Witness
    function: Callable[..., Nest]
    arguments: Arguments
    batches: tuple[Batch, ...]
    # None where tracing failed, or where a tape outside means that the graph has to be made first.
    graph: Optional[TraceCall]
    outer_tape: Optional[OuterTape] = None
    # Its element or batch was not at hand, and random numbers stand in for it.
    is_made_up: bool = False
    draws: SharedDraws = field(default_factory=SharedDraws)
    short_loops: Optional[ShortLoops] = None

    @property
    def python_calls(self) -> tuple[PythonCall, ...]:
        """Returns the Python calls that can be played back.

        For a tape outside, a gradient ran after the call, and needs the real body.
        """
        calls = self.witness.python_calls
        if self.outer_tape is None:
            return calls
        return tuple(call for call in calls if not _is_differentiable(call))

    @property
    def has_loose_arguments(self) -> bool:
        """Says whether tf.function would convert an argument before the body sees it."""
        given = tf.nest.flatten(self.arguments)
        has_signature = bool(getattr(self.trace.function, "input_signature", None))
        if has_signature and not all(map(tf.is_tensor, given)):
            return True
        return any(isinstance(leaf, (np.ndarray, np.generic)) for leaf in given)

    def run_python(self) -> Nest:
        if self.outer_tape:
            return self.outer_tape.run(self.function, self.outer_tape.leaves)
        args, kwargs = detached(self.arguments)
        return self.function(*args, **kwargs)

    def graph_call(self, concrete: ConcreteFunction) -> TraceCall:
        """Binds a trace of the function to this call's inputs.

        With a tape outside, the graph also takes the gradients.
        """
        if self.outer_tape is None:
            return TraceCall(concrete, handles(functions.flat_inputs(concrete, *self._with_defaults(*self.arguments))))

        def call_trace(*args: Nest, **kwargs: Nest) -> Nest:
            args, kwargs = self._with_defaults(args, kwargs)
            return concrete(*args, **kwargs)

        leaves = self.outer_tape.leaves
        with_tape = functions.as_function(functools.partial(self.outer_tape.run, call_trace))
        traced = with_tape.get_concrete_function(leaves)
        return TraceCall(traced, handles(functions.flat_inputs(traced, (leaves,), {})))

    def _with_defaults(self, args: Args, kwargs: Kwargs) -> Arguments:
        """Fills in the function's default arguments.

        A trace knows no default for an argument that its first call gave.
        """
        if self.trace.function is None:
            return args, kwargs
        return functions.with_defaults(self.trace.function, args, kwargs)

    def with_tensor_arguments(self) -> "PreparedCall":
        """Returns the call with its arrays made into tensors.

        tf.function converts arrays before the body sees them, and the body may count on it.
        """
        args, kwargs = tf.nest.map_structure(_converted, self.arguments)
        signature = getattr(self.trace.function, "input_signature", None)
        if signature:
            typed = [tf.convert_to_tensor(arg, spec.dtype) for arg, spec in zip(self.arguments[0], signature)]
            args = (*typed, *args[len(typed) :])
        return dataclasses.replace(self, arguments=(args, kwargs))

    def traced_signature(self) -> Arguments:
        """Returns the arguments, with each tensor as loosely typed as the trace had it."""
        specs = []
        if self.trace.concrete is not None:
            specs = tf.nest.flatten(self.trace.concrete.structured_input_signature)
        elif self.trace.signature is not None:
            specs = functions.flat_specs(self.trace.signature)
        leaves = tf.nest.flatten(self.arguments)
        for kinds in _TENSORS, _COMPOSITES:
            fitting = [spec for spec in specs if isinstance(spec, tf.TypeSpec) and _is_of(spec.value_type, kinds)]
            given = [index for index, leaf in enumerate(leaves) if _is_of(type(leaf), kinds)]
            if len(given) == len(fitting) and all(_fits(spec, leaves[at]) for at, spec in zip(given, fitting)):
                for at, spec in zip(given, fitting):
                    leaves[at] = tf.TensorSpec(spec.shape, spec.dtype) if kinds is _TENSORS else spec
        return tf.nest.pack_sequence_as(self.arguments, leaves)


def prepare(trace: TraceFacts, witness: Witness, variable_names: Mapping[TensorKey, str]) -> PreparedCall:
    """Makes a witness ready to run."""
    if trace.stage:
        return _prepare_element(trace, trace.stage, witness)
    if isinstance(trace.concrete, SavedGraph):
        return _prepare_saved(trace, trace.concrete, witness)
    if trace.function is None:
        raise Stop("it was called as a concrete function, and its Python is not known")
    arguments = witness.arguments or _from_signature(trace.concrete, witness)
    batches, is_made_up = _batches(witness)
    graph, outer_tape = None, None
    if witness.ops_before is not None:
        outer_tape = OuterTape(witness.ops_before, arguments, trace.variables, variable_names)
    elif trace.concrete is not None:
        graph = TraceCall(trace.concrete, handles(witness.inputs))
    return PreparedCall(trace, witness, trace.function, arguments, batches, graph, outer_tape, is_made_up)


def _is_differentiable(call: PythonCall) -> bool:
    gives_floats = any(
        isinstance(part, tf.Tensor) and part.dtype.is_floating for part in tf.nest.flatten(call.returned)
    )
    return gives_floats and bool(call.inputs)


def _is_of(kind: object, kinds: tuple[type, ...]) -> bool:
    return isinstance(kind, type) and issubclass(kind, kinds) and not issubclass(kind, tf.Variable)


def _fits(spec: tf.TypeSpec, leaf: Nest) -> bool:
    return spec.shape.is_compatible_with(leaf.shape) if isinstance(leaf, _TENSORS) else spec.is_compatible_with(leaf)


def handles(inputs: Iterable[Union[Tensor, Variable]]) -> list[Tensor]:
    """Puts each variable's handle in its place."""
    return [value.handle if isinstance(value, tf.Variable) else value for value in inputs]


def _prepare_element(trace: TraceFacts, stage: DatasetStage, witness: Witness) -> PreparedCall:
    specs = pipelines.input_specs(stage.function)
    real = datasets.real_element(stage.source, specs, witness.call)
    element = real or datasets.made_up_element(specs, witness.call)
    graph = None
    if trace.concrete is not None:
        graph = TraceCall(trace.concrete, handles([*element, *trace.concrete.captured_inputs]))
    function = pipelines.python_function(stage.function)
    return PreparedCall(trace, witness, function, (tuple(element), {}), (), graph, is_made_up=real is None)


def _prepare_saved(trace: TraceFacts, saved: SavedGraph, witness: Witness) -> PreparedCall:
    specs = saved.element_specs() if witness.batches is None else []
    batches = (tuple(datasets.made_up_element(specs, 0)),) if specs else witness.batches or ()
    graph = TraceCall(saved, handles(witness.inputs))
    return PreparedCall(trace, witness, _missing_python, ((), {}), batches, graph, is_made_up=bool(specs))


def _missing_python() -> NoReturn:
    raise Stop("its Python is not saved with it")


def _batches(witness: Witness) -> tuple[tuple[Batch, ...], bool]:
    """Returns the batches to serve, and whether they are made up."""
    if witness.reason is Reason.EXHAUSTED:
        return ((),), False
    iterators = [leaf for leaf in tf.nest.flatten(witness.arguments) if isinstance(leaf, tf.data.Iterator)]
    if witness.batches is not None or len(iterators) != 1:
        return witness.batches or (), False
    # Without taps, or where tracing failed, no batch came out: take one from the iterator's source.
    dataset = pipelines.iterator_parts(iterators[0])[1]
    specs = pipelines.flat_specs(iterators[0].element_spec)
    real = datasets.real_element(dataset, specs, 0)
    return (tuple(real or datasets.made_up_element(specs, 0)),), real is None


def _from_signature(concrete: ConcreteFunction, witness: Witness) -> Arguments:
    signature, given = concrete.structured_input_signature, iter(witness.inputs)
    leaves = tf.nest.flatten(signature, expand_composites=True)
    filled = [next(given) if isinstance(leaf, tf.TypeSpec) else leaf for leaf in leaves]
    return tf.nest.pack_sequence_as(signature, filled, expand_composites=True)


def _converted(leaf: object) -> object:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, (np.ndarray, np.generic)) else leaf
