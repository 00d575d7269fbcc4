"""Turns the eager ops of one step into a function, which calls the traced functions that the step called."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, tensors
from tftrace._compat.aliases import AtomicFunction, Attrs, DType, FuncGraph, Handle, NodeDef, Tensor, TensorKey
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._state import places
from tftrace._state.places import Spot

_ROOT = "step"


class Made(NamedTuple):
    """A tensor that an earlier op of the step gave. Its values are not kept."""

    key: TensorKey
    dtype: DType


class HiddenRead(NamedTuple):
    """A variable that an op took as it is, and that TensorFlow read out of sight."""

    handle: Handle
    dtype: DType


# One input of an op. Whatever no op of the step made is kept as a value.
Operand = Union[Made, HiddenRead, Tensor, np.ndarray, float]


class InLayer(NamedTuple):
    """A Keras layer or loss that is running."""

    name: str
    called_at: Optional[Spot]
    created_at: Optional[Spot]


class LayerSpan(NamedTuple):
    """The ops of a graph that one call of a layer made."""

    positions: range
    layer: InLayer


class EagerCall(NamedTuple):
    """An op that ran eagerly, or a call of a traced function."""

    type: str
    # On TensorFlow's fast path a list input is one item, and the attributes lack the types.
    inputs: list[Union[Operand, list[Operand]]]
    attrs: Attrs
    is_fast: bool
    outputs: list[Made]
    spot: Optional[Spot]
    layer: Optional[InLayer]
    function: Optional[AtomicFunction] = None

    def operands(self) -> list[Operand]:
        # Only lists are opened: `Made` and `HiddenRead` are tuples, and must stay whole.
        return [item for given in self.inputs for item in (given if type(given) is list else [given])]


class StepGraph(Library):
    """The root function has a node for each call. `inputs` are its arguments, once all calls have been added."""

    def __init__(self, calls: Iterable[EagerCall], spans: Mapping[FuncGraph, list[LayerSpan]]) -> None:
        super().__init__(None, follows_reduce=True)
        self.root, self._spans = _ROOT, spans
        self._root = self._definitions[_ROOT] = internals.new_function_def(_ROOT)
        self.inputs: list[Tensor] = []
        self._calls: dict[str, EagerCall] = {}
        self._references: dict[TensorKey, str] = {}
        # For each hidden read: the keys that its tensor can have, and its variable and node.
        self._hidden_reads: list[tuple[range, HiddenRead, str]] = []
        self._callers: Optional[dict[str, tuple[str, str]]] = None
        for call in calls:
            self._add(call)

    def reference(self, operand: Operand, hint: Optional[DType] = None) -> str:
        """How the root function refers to a tensor. One that it does not know becomes an argument."""
        if isinstance(operand, Made):
            return self._references[operand.key]
        if not tensors.is_eager(operand):
            operand = tf.convert_to_tensor(operand, dtype_hint=hint)
        key = tensors.key_of(operand)
        if key not in self._references:
            self._references[key] = self._hidden_read(operand) or self._new_argument(operand)
        return self._references[key]

    def add_output(self, operand: Operand) -> None:
        name = f"output_{len(self._root.ret)}"
        self._root.signature.output_arg.add(name=name, type=tf.as_dtype(_dtype_of(operand)).as_datatype_enum)
        self._root.ret[name] = self.reference(operand)

    def _new_argument(self, tensor: Tensor) -> str:
        name = f"input_{len(self.inputs)}"
        self._root.signature.input_arg.add(name=name, type=tensor.dtype.as_datatype_enum)
        self.inputs.append(tensor)
        return name

    def _hidden_read(self, tensor: Tensor) -> Optional[str]:
        """The node of a hidden read whose tensor a backward op has got.

        Such a tensor's key lies just before those of the op's results.
        """
        for keys, read, reference in self._hidden_reads:
            is_alike = tensor.dtype == read.dtype and tensor.shape == tensors.variable_shape(read.handle)
            if tensors.key_of(tensor) in keys and is_alike:
                return reference
        return None

    def _new_node(self, op_type: str, inputs: list[str], call: EagerCall) -> NodeDef:
        node = self._root.node_def.add(name=f"op_{len(self._calls)}", op=op_type, input=inputs)
        self._calls[node.name] = call
        return node

    def _add(self, call: EagerCall) -> None:
        node = self._op_node(call) if call.function is None else self._call_node(call, call.function)
        self._references.update(zip((made.key for made in call.outputs), library.output_names(node)))

    def _call_node(self, call: EagerCall, function: AtomicFunction) -> NodeDef:
        self._atomics.update(functions.called_functions(function))
        name = tf.compat.as_str(function.name)
        node = self._new_node(library.CALLS[1], list(map(self.reference, call.operands())), call)
        node.attr["f"].func.name = name
        node.attr["Tout"].list.type.extend(output.type for output in self.definition(name).signature.output_arg)
        return node

    def _op_node(self, call: EagerCall) -> NodeDef:
        declared = internals.op_def(call.type)
        settings = {name: value for name, value in zip(call.attrs[::2], call.attrs[1::2]) if value is not None}
        inputs = self._typed_inputs(call, settings) if call.is_fast else list(map(self.reference, call.operands()))
        node = self._new_node("Identity" if call.type == internals.EAGER_CONST else call.type, inputs, call)
        for attr in declared.attr:
            if attr.name in settings:
                node.attr[attr.name].CopyFrom(internals.attr_value(settings[attr.name], attr.type, attr.name))
            elif attr.HasField("default_value"):
                node.attr[attr.name].CopyFrom(attr.default_value)
        return node

    def _typed_inputs(self, call: EagerCall, settings: dict[str, object]) -> list[str]:
        """Does what the fast path did: converts numbers and arrays, and adds the types to `settings`."""
        declared = internals.op_def(call.type)
        defaults = {attr.name: attr.default_value.type for attr in declared.attr if attr.type == "type"}
        groups = [given if type(given) is list else [given] for given in call.inputs]
        for argument, group in zip(declared.input_arg, groups):
            known = next(filter(None, map(_dtype_of, group)), None)
            if argument.type_attr and known:
                settings.setdefault(argument.type_attr, known)
        references = []
        for argument, group in zip(declared.input_arg, groups):
            hint = argument.type or settings.get(argument.type_attr) or defaults.get(argument.type_attr) or None
            typed = [item if _dtype_of(item) else tf.convert_to_tensor(item, dtype_hint=hint) for item in group]
            references += [
                self._read(item, call) if isinstance(item, HiddenRead) else self.reference(item) for item in typed
            ]
            if argument.type_attr and typed:
                settings.setdefault(argument.type_attr, _dtype_of(typed[0]))
            if argument.number_attr:
                settings[argument.number_attr] = len(typed)
            if argument.type_list_attr:
                settings[argument.type_list_attr] = list(map(_dtype_of, typed))
        return references

    def _read(self, read: HiddenRead, call: EagerCall) -> str:
        node = self._new_node("ReadVariableOp", [self.reference(read.handle)], call)
        node.attr["dtype"].type = read.dtype.as_datatype_enum
        (reference,) = library.output_names(node)
        if call.outputs:
            first = call.outputs[0].key
            self._hidden_reads.append((range(first - len(call.operands()), first), read, reference))
        return reference

    def stack(self, function: str, node: str) -> list[Spot]:
        """Where a node was written. An op of one of Keras's own layers is shown at the line that made the layer."""
        spot = self._calls[node].spot if function == _ROOT else places.user_spot(super().stack(function, node))
        layer = self._layer_of(function, node)
        if layer and layer.created_at and (spot is None or spot[:2] == (layer.called_at or spot)[:2]):
            return list(filter(None, (layer.created_at, spot)))
        caller = self._caller_of(function) if spot is None else None
        return self.stack(*caller) if caller else list(filter(None, [spot]))

    def layer(self, function: str, node: str) -> str:
        found = self._layer_of(function, node)
        return found.name if found else ""

    def _layer_of(self, function: str, node: str) -> Optional[InLayer]:
        if function == _ROOT:
            return self._calls[node].layer
        op = self.op(function, node)
        spans: Sequence[LayerSpan] = self._spans.get(op.graph, ()) if op is not None else ()
        # An inner layer returns first, and so is listed first.
        found = next((span.layer for span in spans if functions.op_position(op) in span.positions), None)
        caller = None if found else self._caller_of(function)
        return self._layer_of(*caller) if caller else found

    def _caller_of(self, function: str) -> Optional[tuple[str, str]]:
        if self._callers is None:
            self._callers = {}
            for name, node in self.nodes():
                for callee in library.callee_refs(node):
                    self._callers.setdefault(callee.name, (name, node.name))
        return self._callers.get(function)


def _dtype_of(operand: Operand) -> Optional[DType]:
    return operand.dtype if isinstance(operand, (Made, HiddenRead, tf.Tensor)) else None
