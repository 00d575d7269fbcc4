"""Ops that ran eagerly, kept whole so that they can be read and run again."""

from dataclasses import dataclass
from typing import Optional, Union

import tensorflow as tf

from tftrace._compat import internals, op_calls, replaying, tensors
from tftrace._compat.aliases import Attrs, Nest, OpDef, Tensor, TensorKey
from tftrace._compat.patching import Args, Kwargs
from tftrace._graphs import dataflow
from tftrace._graphs.dataflow import Flow, Node
from tftrace._state.places import Spot

# As the hooks see an op: (took the fast path, the arguments of the C call, its result, the stack).
# One is made for every op under a tape, and a named tuple would cost a Python call each time.
RawOp = tuple[bool, Args, Nest, list[Spot]]
# An op that is kept whole, or only its outline.
Entry = Union[RawOp, Node]


@dataclass(eq=False)
class EagerOp(Node):
    """An op with its tensors."""

    # Keyword arguments of `tf.raw_ops`; None for the call of a function.
    arguments: Optional[Kwargs] = None
    input_values: tuple[Tensor, ...] = ()
    output_values: tuple[Tensor, ...] = ()

    def rerun(self, replacements: dict[TensorKey, Tensor]) -> list[Tensor]:
        """Runs the op, or adds it to the current graph, with some tensors replaced by key."""
        if self.arguments is None:
            return list(self.output_values)

        def replace(value: Nest) -> Nest:
            if isinstance(value, (list, tuple)):
                return type(value)(map(replace, value)) if any(map(tensors.is_eager, value)) else value
            return replacements.get(tensors.key_of(value), value) if tensors.is_eager(value) else value

        return replaying.call_raw_op(self.type, {name: replace(value) for name, value in self.arguments.items()})


class EagerProgram(Flow):
    """The flow of some eager ops.

    Variables that they took directly are read now, so build it before those are updated.
    """

    def __init__(self, entries: list[Entry]) -> None:
        nodes: list[Node] = []
        for position, entry in enumerate(entries):
            nodes += [entry] if isinstance(entry, Node) else parse(entry, position)
        super().__init__(nodes)

    def tensors(self) -> list[Tensor]:
        ops = [op for op in self.nodes if isinstance(op, EagerOp)]
        return [tensor for op in ops for tensor in (*op.input_values, *op.output_values)]


def parse(raw: RawOp, position: int) -> list[EagerOp]:
    """The op, after a read for each variable that it took directly."""
    fast, args, result, stack = raw
    op_type = op_calls.op_type(fast, args)
    definition = internals.op_def(op_type)
    ops = []

    def as_tensor(value: Nest) -> Nest:
        if isinstance(value, (list, tuple)) and any(isinstance(item, tf.Variable) for item in value):
            return [as_tensor(item) for item in value]
        if not isinstance(value, internals.ResourceVariable):
            return value
        read = tensors.read(value.handle, value.dtype)
        arguments = {"resource": value.handle, "dtype": value.dtype}
        ops.append(_op("ReadVariableOp", [value.handle], [read], arguments, stack, position))
        return read

    if definition is None:
        inputs, _ = op_calls.slow_inputs_and_attrs(args)
        arguments = None
    else:
        if fast:
            given, attrs = op_calls.fast_inputs_and_attrs(args, len(definition.input_arg))
            grouped = list(map(as_tensor, given))
        else:
            flat, attrs = op_calls.slow_inputs_and_attrs(args)
            grouped = _group(definition, flat, _by_name(attrs))
        arguments = _by_name(attrs)
        arguments.update(zip((arg.name for arg in definition.input_arg), grouped))
        inputs = op_calls.flat_inputs(grouped)
    outputs = [] if result is None else tf.nest.flatten(result)
    return [*ops, _op(op_type, inputs, outputs, arguments, stack, position)]


def _op(
    op_type: str,
    inputs: list[Tensor],
    outputs: list[Tensor],
    arguments: Optional[Kwargs],
    stack: list[Spot],
    position: int,
) -> EagerOp:
    inputs = list(filter(tensors.is_eager, inputs))
    node = dataflow.node_of(op_type, inputs, outputs, lambda: stack, position)
    return EagerOp(**vars(node), arguments=arguments, input_values=tuple(inputs), output_values=tuple(outputs))


def _by_name(attrs: Attrs) -> Kwargs:
    return dict(zip(attrs[::2], attrs[1::2]))


def _group(definition: OpDef, flat: list[Tensor], attrs: Kwargs) -> list[Nest]:
    """One tensor or list of tensors for each input that the definition lists."""
    grouped = []
    for arg in definition.input_arg:
        if arg.number_attr or arg.type_list_attr:
            count = attrs[arg.number_attr] if arg.number_attr else len(attrs[arg.type_list_attr])
            grouped.append(flat[:count])
            del flat[:count]
        else:
            grouped.append(flat.pop(0))
    return grouped


def without_values(op: Node) -> Node:
    return Node(**{name: getattr(op, name) for name in Node.__dataclass_fields__})
