"""Runs a private copy of the real graph, through Grappler or XLA, with no taps."""

from collections.abc import Container, Mapping
from types import MappingProxyType

import tensorflow as tf

from tftrace._compat import internals, pipelines, python_calls, replaying, tensors
from tftrace._compat.aliases import ConfigProto, FunctionDef, NodeDef, Tensor, TensorKey
from tftrace._graphs import library
from tftrace._graphs.editor import Editor, Ref
from tftrace._graphs.library import Library, Registered
from tftrace._replay.limits import Stop
from tftrace._replay.ops.interpreter import NodeId, Pins
from tftrace._replay.ops.runner import OUTSIDE_EFFECTS
from tftrace._witness.calls import Batch

# In the order in which they most often change results.
PASSES = (
    "arithmetic_optimization",
    "remapping",
    "constant_folding",
    "common_subgraph_elimination",
    "dependency_optimization",
    "layout_optimizer",
    "shape_optimization",
    "loop_optimization",
    "function_optimization",
    "implementation_selector",
    "debug_stripper",
    "auto_mixed_precision",
    "auto_mixed_precision_onednn_bfloat16",
)
EVERY_PASS = "disable_meta_optimizer"
IMPLEMENTATION_SELECTOR = "implementation_selector"


def clusters_automatically() -> bool:
    """Says whether XLA picks parts of any graph to compile, without jit_compile."""
    return bool(tf.config.optimizer.get_jit())


def config_without(passes: tuple[str, ...], xla: bool) -> ConfigProto:
    """Returns the session's configuration with these passes of Grappler off, and with XLA off unless `xla` is set."""
    config = internals.session_config()
    if not xla:
        config.graph_options.optimizer_options.global_jit_level = config.graph_options.optimizer_options.OFF
    options = config.graph_options.rewrite_options
    for name in passes:
        setattr(options, name, True if name == EVERY_PASS else options.OFF)
    return config


class CompiledCopy:
    """The functions of a graph, registered under new names for as long as this object lives.

    Random draws and Python calls are replaced by `pins`, datasets by their `elements`, and prints and file writes
    are left out. A Python call in `tripwires`, or without a pin, raises if it is reached. Only in a `swappable` copy
    may Grappler exchange a function for another implementation of the same API. The loops in `most_passes` end early.
    """

    def __init__(
        self,
        source: Library,
        pins: Pins,
        elements: Mapping[NodeId, list[Batch]],
        xla: bool = True,
        tripwires: Container[NodeId] = (),
        swappable: bool = False,
        most_passes: Mapping[NodeId, int] = MappingProxyType({}),
        large_constants: Mapping[NodeId, Tensor] = MappingProxyType({}),
    ) -> None:
        copies = _copies_taking(source, large_constants)
        self._large_constants = list(large_constants.values())
        for name, definition in copies.items():
            _replace_datasets(name, definition, elements)
            _neutralise(name, definition, pins, tripwires)
            if not xla:
                replaying.switch_off_xla(definition)
            if not swappable:
                replaying.forget_implemented_api(definition)
            nodes = {node.name: node for node in definition.node_def}
            for node in nodes.values():
                if (name, node.name) in most_passes:
                    condition = copies[library.callee_refs(node)[0].name]
                    _limit_passes(condition, most_passes[name, node.name])
                for callee in source.refs(nodes, node):
                    callee.name = copies[callee.name].signature.name
        self._root = copies[source.root]
        self._registered = Registered(list(copies.values()))

    def run(
        self, inputs: list[Tensor], batches: Mapping[TensorKey, list[Batch]], ends: bool, config: ConfigProto
    ) -> list[Tensor]:
        """Runs the copy. `batches` holds, for each of the user's iterators, what a private one gives instead."""
        private = {
            key: pipelines.private_iterator(list(map(list, served)), not ends) for key, served in batches.items()
        }
        handles = {key: pipelines.iterator_parts(iterator)[0] for key, iterator in private.items()}
        given = [handles.get(tensors.key_of(tensor), tensor) for tensor in inputs] + self._large_constants
        signature = self._root.signature
        return internals.execute(signature.name, given, internals.call_attrs(config), len(signature.output_arg)) or []


def _limit_passes(condition: FunctionDef, passes: int) -> None:
    """Makes a loop's condition false after so many passes.

    The first argument of a loop's condition counts its passes.
    """
    counter, (output,) = condition.signature.input_arg[0], condition.signature.output_arg
    name = f"tftrace/limit_{len(condition.node_def)}"
    limit = _add_constant(condition, name, tf.constant(passes, counter.type))
    below = condition.node_def.add(name=f"{name}/below", op="Less", input=[counter.name, limit])
    below.attr["T"].type = counter.type
    inputs = [condition.ret[output.name], *library.output_names(below)]
    both = condition.node_def.add(name=f"{name}/both", op="LogicalAnd", input=inputs)
    condition.ret[output.name] = library.output_names(both)[0]


def _replace_datasets(name: str, definition: FunctionDef, elements: Mapping[NodeId, list[Batch]]) -> None:
    """Puts constants in place of the datasets that the function reads.

    Reading the user's dataset could reshuffle it or run its source.
    """
    nodes = {node.name: node for node in definition.node_def}
    for node in nodes.values():
        if node.op not in ("MakeIterator", "ReduceDataset", "DatasetToSingleElement"):
            continue
        reader = (library.loop_stages(nodes, node) or [node])[0]
        if elements.get((name, reader.name)):
            reader.input[0] = _add_dataset(definition, f"{reader.name}/elements", elements[name, reader.name])
        else:
            # The interpreted run read nothing here. If the copy tries to, it fails on this tensor, which is no dataset.
            nothing = definition.node_def.add(name=f"{reader.name}/nothing", op="OptionalNone")
            reader.input[0] = library.output_names(nothing)[0]


def _add_dataset(definition: FunctionDef, name: str, elements: list[Batch]) -> str:
    """Adds a dataset of constants. Halving keeps the chain of stages short."""
    dtypes = [tensor.dtype.as_datatype_enum for tensor in elements[0]]
    if len(elements) == 1:
        inputs = [_add_constant(definition, f"{name}/{index}", part) for index, part in enumerate(elements[0])]
        node = definition.node_def.add(name=name, op="TensorDataset", input=inputs)
        node.attr["Toutput_types"].list.type.extend(dtypes)
        node.attr["output_shapes"].list.shape.extend(tensor.shape.as_proto() for tensor in elements[0])
    else:
        middle = len(elements) // 2
        halves = [
            _add_dataset(definition, f"{name}/a", elements[:middle]),
            _add_dataset(definition, f"{name}/b", elements[middle:]),
        ]
        node = definition.node_def.add(name=name, op="ConcatenateDataset", input=halves)
        node.attr["output_types"].list.type.extend(dtypes)
        node.attr["output_shapes"].list.shape.extend(tf.TensorShape(None).as_proto() for _ in dtypes)
    return library.output_names(node)[0]


def _neutralise(name: str, definition: FunctionDef, pins: Pins, tripwires: Container[NodeId]) -> None:
    renamed: dict[str, str] = {}
    for node in list(definition.node_def):
        is_pinned = (name, node.name) in pins
        if (name, node.name) in tripwires or (node.op in python_calls.OPS and not is_pinned):
            node.attr["token"].s = b"no callback has this token"
        elif node.op in OUTSIDE_EFFECTS or node.op == "Print":
            renamed.update(zip(library.output_names(node), node.input))
            _make_no_op(node)
        elif is_pinned:
            for index, (output, value) in enumerate(zip(library.output_names(node), pins[name, node.name])):
                renamed[output] = _add_constant(definition, f"{node.name}/pinned_{index}", value)
            _make_no_op(node)
    if renamed:
        for node in definition.node_def:
            node.input[:] = [renamed.get(given, given) for given in node.input]
        for output, given in list(definition.ret.items()):
            definition.ret[output] = renamed.get(given, given)


def _add_constant(definition: FunctionDef, name: str, value: Tensor) -> str:
    if value.dtype == tf.variant:
        # A ragged or sparse element. A constant cannot hold one, but it can hold its bytes.
        packed = _add_constant(definition, f"{name}/packed", _packed(value))
        parse = definition.node_def.add(name=name, op="ParseTensor", input=[packed])
        parse.attr["out_type"].type = value.dtype.as_datatype_enum
        return library.output_names(parse)[0]
    constant = definition.node_def.add(name=name, op="Const")
    constant.attr["dtype"].type = value.dtype.as_datatype_enum
    constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(tensors.host_view(value), value.dtype))
    return f"{name}:output:0"


def _packed(value: Tensor) -> Tensor:
    try:
        return tf.io.serialize_tensor(value)
    except tf.errors.OpError:
        raise Stop("it reads a value that a copy of the graph cannot hold") from None


def _make_no_op(node: NodeDef) -> None:
    """Turns a node into a NoOp.

    It keeps its name and its control inputs, so that the order of the other nodes stays.
    """
    node.op = "NoOp"
    node.input[:] = [given for given in node.input if given.startswith("^")]
    node.ClearField("attr")
    node.ClearField("experimental_type")


def _copies_taking(source: Library, constants: Mapping[NodeId, Tensor]) -> dict[str, FunctionDef]:
    """Copies each function so that it takes the large constants as arguments, after its own inputs.

    TensorFlow would copy each constant a dozen times to compile it. The copies go by their old names.
    """
    if not constants:
        return {name: library.copy_of(source.definition(name)) for name in source.names()}
    like = [Ref("", tensor.dtype, tuple(tensor.shape)) for tensor in constants.values()]
    bodies = {node.attr["body"].func.name for _, node in source.nodes() if node.op in library.LOOPS}
    copies = {}
    for name in source.names():
        own = {node: index for index, (function, node) in enumerate(constants) if function == name}
        editor = Editor(_without_values(source.definition(name), own))
        arguments = editor.add_inputs(like)
        for node in editor.nodes.values():
            if node.name in own:
                _make_identity(node, arguments[own[node.name]])
            elif source.refs(editor.nodes, node):
                _hand_on(editor, node, arguments)
        if name in bodies:
            editor.add_outputs(arguments)
        copies[name] = editor.definition
    return copies


def _without_values(definition: FunctionDef, left_out: Mapping[str, int]) -> FunctionDef:
    """Copies a function without the values of some constants.

    Clearing a value in a whole copy would not give its memory back.
    """
    fields = {field.name: value for field, value in definition.ListFields() if field.name != "node_def"}
    copy = type(definition)(**fields)
    for node in definition.node_def:
        if node.name in left_out:
            copy.node_def.add(name=node.name, op=node.op, input=node.input, device=node.device)
        else:
            copy.node_def.append(node)
    return copy


def _make_identity(node: NodeDef, argument: Ref) -> None:
    """Turns a constant into an Identity of the argument. Its output keeps its name."""
    node.op = "Identity"
    node.input.insert(0, argument.name)
    node.attr["T"].type = argument.dtype.as_datatype_enum


def _hand_on(editor: Editor, node: NodeDef, arguments: list[Ref]) -> None:
    if node.op in library.LOOPS:
        editor.extend_node(node, arguments, arguments)
        return
    for caller in library.loop_stages(editor.nodes, node) or [node]:
        types = caller.attr["Targuments" if "Targuments" in caller.attr else "Tin"].list.type
        types.extend(argument.dtype.as_datatype_enum for argument in arguments)
        data = [name for name in caller.input if not name.startswith("^")]
        caller.input[:] = [*data, *(argument.name for argument in arguments), *caller.input[len(data) :]]
