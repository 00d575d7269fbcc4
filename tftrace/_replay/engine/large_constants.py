"""Copies a graph with its large constants as arguments. TensorFlow would copy each a dozen times to compile it."""

from collections.abc import Mapping

from tftrace._compat.aliases import FunctionDef, NodeDef, Tensor
from tftrace._graphs import library
from tftrace._graphs.editor import Editor, Ref
from tftrace._graphs.library import Library
from tftrace._replay.engine.interpreter import NodeId


def copies_taking(source: Library, constants: Mapping[NodeId, Tensor]) -> dict[str, FunctionDef]:
    """A copy of each function, by its old name. Each takes all the constants after its own inputs."""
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
    """Clearing a value in a whole copy would not give its memory back."""
    fields = {field.name: value for field, value in definition.ListFields() if field.name != "node_def"}
    copy = type(definition)(**fields)
    for node in definition.node_def:
        if node.name in left_out:
            copy.node_def.add(name=node.name, op=node.op, input=node.input, device=node.device)
        else:
            copy.node_def.append(node)
    return copy


def _make_identity(node: NodeDef, argument: Ref) -> None:
    """Its output keeps its name."""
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
