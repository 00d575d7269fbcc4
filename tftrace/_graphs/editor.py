"""Adds nodes, inputs and outputs to a copy of a FunctionDef."""

import functools
import math
from collections.abc import Container, Iterable
from typing import Any, NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import internals
from tftrace._compat.aliases import DType, FuncGraph, FunctionDef, NodeDef
from tftrace._graphs import library


class Ref(NamedTuple):
    """A tensor inside a FunctionDef. The shape is None unless it is fully known."""

    name: str
    dtype: DType
    shape: Optional[tuple[int, ...]] = None
    # For a tensor that a twin has added: the device that it was asked to be made on.
    device: str = ""


def bytes_of(refs: Iterable[Ref]) -> int:
    """Adds up the sizes of tensors. Those of an unknown shape count for nothing."""
    return sum(math.prod(ref.shape) * ref.dtype.size for ref in refs if ref.shape is not None)


class Editor:
    """Holds a private copy of one FunctionDef while it is changed. `nodes` has only the original nodes."""

    def __init__(self, definition: FunctionDef, unused_outputs: Container[int] = ()) -> None:
        self.definition = library.copy_of(definition)
        self.nodes = {node.name: node for node in self.definition.node_def}
        self._constants: dict[tuple[str, DType], Ref] = {}
        self._returned = library.used_returns(definition, unused_outputs)
        self._original, self._unused_outputs = definition, unused_outputs

    @functools.cached_property
    def needed(self) -> set[str]:
        """Returns the original nodes that survive pruning."""
        return library.needed_nodes(self._original, self._unused_outputs)

    def unused_outputs_of(self, node: NodeDef) -> frozenset[int]:
        used = {given for other in self._original.node_def if other.name in self.needed for given in other.input}
        used.update(self._returned)
        return frozenset(index for index, name in enumerate(library.output_names(node)) if name not in used)

    @property
    def name(self) -> str:
        return self.definition.signature.name

    @functools.cached_property
    def _gate(self) -> str:
        """Adds a node that runs after all the original ones, for new nodes to wait for.

        An AddN starts with a term that no other op still needs, so a node that ran beside it could change its rounding.
        """
        definition = self.definition
        last = {*map(library.producer_name, self._returned), *definition.control_ret.values()}
        waits = [f"^{name}" for name in self.nodes if name in last]
        return definition.node_def.add(name="tftrace/gate", op="NoOp", input=waits).name

    def ref(self, graph: FuncGraph, tensor_name: str) -> Ref:
        """Refers to a tensor of the graph that the definition was made from."""
        tensor = graph.get_tensor_by_name(tensor_name)
        shape = tuple(tensor.shape.as_list()) if tensor.shape.is_fully_defined() else None
        return Ref(library.reference(self.definition, self.nodes, graph, tensor_name), tensor.dtype, shape)

    def add(
        self,
        op: str,
        inputs: list[Ref],
        dtype: DType,
        shape: Optional[tuple[int, ...]] = None,
        /,
        *,
        after: Optional[Iterable[str]] = None,
        **attrs: Any,
    ) -> Ref:
        """Adds a node, and returns its first output."""
        node = self.definition.node_def.add(name=f"tftrace/{op}_{len(self.definition.node_def)}", op=op)
        self._place_beside(node, inputs)
        if after is None:
            reads_an_original = any(library.producer_name(ref.name) in self.nodes for ref in inputs)
            after = [self._gate] if reads_an_original else []
        node.input.extend(ref.name for ref in inputs)
        node.input.extend(f"^{name}" for name in after)
        for attr in internals.op_def(op).attr:
            if attr.name in attrs:
                node.attr[attr.name].CopyFrom(internals.attr_value(attrs[attr.name], attr.type, attr.name))
            elif attr.HasField("default_value"):
                node.attr[attr.name].CopyFrom(attr.default_value)
        return Ref(library.output_names(node)[0], dtype, shape, node.device)

    def _place_beside(self, node: NodeDef, inputs: list[Ref]) -> None:
        """Puts a node on the device of its inputs.

        A node without a device runs on the first one, and its input would be sent there on every step.
        """
        producers = [self.nodes.get(library.producer_name(ref.name)) for ref in inputs]
        devices = (ref.device or (producer.device if producer else "") for ref, producer in zip(inputs, producers))
        node.device = next(filter(None, devices), "")
        if node.device and node.op == "OptionalFromValue":
            # A variant that is returned goes to the first device too, unless its node names a group to stay with.
            node.attr[internals.COLOCATION_ATTR].list.s.append(f"loc:@{node.name}".encode())

    def constant(self, value: object, dtype: DType) -> Ref:
        key = (repr(value), dtype)
        if key not in self._constants:
            proto = tf.make_tensor_proto(value, dtype)
            shape = tuple(dim.size for dim in proto.tensor_shape.dim)
            self._constants[key] = self.add("Const", [], dtype, shape, value=proto, dtype=dtype)
        return self._constants[key]

    def zeros_like(self, ref: Ref) -> Ref:
        sizes = self.constant(list(ref.shape or ()), tf.int32)
        zero = self.constant(ref.dtype.as_numpy_dtype(0), ref.dtype)
        return self.add("Fill", [sizes, zero], ref.dtype, ref.shape, T=ref.dtype)

    def cast(self, ref: Ref, dtype: DType) -> Ref:
        return ref if ref.dtype == dtype else self.add("Cast", [ref], dtype, ref.shape, SrcT=ref.dtype, DstT=dtype)

    def flatten(self, ref: Ref) -> Ref:
        size = None if ref.shape is None else (int(tf.TensorShape(ref.shape).num_elements()),)
        return self.add("Reshape", [ref, self.constant([-1], tf.int32)], ref.dtype, size, T=ref.dtype)

    def pack(self, scalars: list[Ref]) -> Ref:
        dtype = scalars[0].dtype
        return self.add("Pack", scalars, dtype, (len(scalars),), N=len(scalars), T=dtype)

    def concat(self, vectors: list[Ref]) -> Ref:
        if len(vectors) < 2:
            return vectors[0] if vectors else self.constant([], tf.float64)
        sizes = [vector.shape[0] for vector in vectors if vector.shape]
        shape = (sum(sizes),) if len(sizes) == len(vectors) else None
        inputs = [*vectors, self.constant(0, tf.int32)]
        return self.add("ConcatV2", inputs, tf.float64, shape, N=len(vectors), T=tf.float64)

    def finish_before_returning(self, ref: Ref) -> None:
        name = f"tftrace_control_{len(self.definition.signature.control_output)}"
        self.definition.signature.control_output.append(name)
        self.definition.control_ret[name] = library.producer_name(ref.name)

    def add_inputs(self, like: list[Ref], at: Optional[int] = None) -> list[Ref]:
        """Adds inputs at the end, or before the input with this index."""
        definition, inputs = self.definition, self.definition.signature.input_arg
        at = len(inputs) if at is None else at
        added = [ref._replace(name=f"tftrace_in_{len(inputs) + offset}") for offset, ref in enumerate(like)]
        for index in sorted((index for index in definition.arg_attr if index >= at), reverse=True):
            definition.arg_attr[index + len(added)].CopyFrom(definition.arg_attr[index])
            del definition.arg_attr[index]
        for index, ref in enumerate(added, at):
            inputs.insert(index, internals.arg_def(ref.name, ref.dtype))
            if internals.INPUT_SHAPES_ATTR in definition.attr:
                definition.attr[internals.INPUT_SHAPES_ATTR].list.shape.insert(
                    index, tf.TensorShape(ref.shape).as_proto()
                )
        return added

    def add_outputs(self, refs: list[Ref], at: Optional[int] = None) -> None:
        outputs = self.definition.signature.output_arg
        for index, ref in enumerate(refs, len(outputs) if at is None else at):
            name = f"tftrace_out_{len(outputs)}"
            outputs.insert(index, internals.arg_def(name, ref.dtype))
            self.definition.ret[name] = ref.name

    def extend_node(self, node: NodeDef, added: list[Ref], inputs: Optional[list[Ref]] = None) -> list[Ref]:
        """Gives a call, branch or loop node the outputs that its functions have gained."""
        output_types = node.attr["T" if node.op in library.LOOPS else "Tout"]
        output_types.list.type.extend(ref.dtype.as_datatype_enum for ref in added)
        if "output_shapes" in node.attr and node.attr["output_shapes"].list.shape:
            node.attr["output_shapes"].list.shape.extend(tf.TensorShape(ref.shape).as_proto() for ref in added)
        if internals.OUTPUT_SHAPES_ATTR in node.attr:
            del node.attr[internals.OUTPUT_SHAPES_ATTR]
        node.ClearField("experimental_type")
        controls = [name for name in node.input if name.startswith("^")]
        data = [name for name in node.input if not name.startswith("^")]
        node.input[:] = [*data, *(ref.name for ref in inputs or ()), *controls]
        names = library.output_names(node)
        return [ref._replace(name=name) for ref, name in zip(added, names[len(names) - len(added) :])]
