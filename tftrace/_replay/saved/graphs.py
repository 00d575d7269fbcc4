"""Makes a graph from a file's bytes, with nothing in it that could reach outside."""

import graphlib
from collections.abc import Mapping, MutableMapping, Sequence

import tensorflow as tf

from tftrace._compat import internals, op_traits, python_calls, replaying
from tftrace._compat.aliases import AttrValue, FunctionDef, NodeDef
from tftrace._graphs import library
from tftrace._log.disk import call_file
from tftrace._log.events import Location
from tftrace._replay.ops.interpreter import SavedGraph, SavedLibrary
from tftrace._replay.ops.runner import OUTSIDE_EFFECTS
from tftrace._witness.gradients import GraphGradient

# The engine runs these by walking their functions.
_WITH_FUNCTIONS = (
    *library.CALLS,
    *library.BRANCHES,
    *library.LOOPS,
    "ScanDataset",
    "TakeWhileDataset",
    "ReduceDataset",
)
# It leaves these out, or answers for them with what was saved.
_STOOD_IN_FOR = (*OUTSIDE_EFFECTS, "Print", *library.ITERATOR_READS, *python_calls.OPS)


class ForbiddenOp(Exception):
    """A graph holds an op that is not run from a file. The message names it, and says why."""


def saved_token(token: str) -> str:
    """Renames a token so that no Python function of this process is registered under it."""
    return f"saved {token}"


def read_graph(saved: call_file.Graph, blobs: Sequence[bytes], lines: Sequence[Location]) -> SavedGraph:
    """Makes a graph from a file's bytes. It raises ValueError or LookupError for a graph that is malformed."""
    definitions = [internals.parse_function_def(blobs[function.blob]) for function in saved.functions]
    # The file's own names could be those of ops, or of functions that this process has.
    names = {definition.signature.name: f"saved_{at}" for at, definition in enumerate(definitions)}
    if len(names) < len(definitions):
        raise ValueError("two of its functions have one name")
    callees: dict[str, list[str]] = {}
    gradients: dict[str, list[GraphGradient]] = {}
    located: dict[tuple[str, str], list[Location]] = {}
    layers: dict[tuple[str, str], str] = {}
    for definition, function in zip(definitions, saved.functions):
        name = definition.signature.name = names[definition.signature.name]
        for attrs in (definition.attr, *(argument.attr for argument in definition.arg_attr.values())):
            _drop(attrs, [attr for attr in attrs if attr not in op_traits.KEPT_RUNTIME_ATTRS])
        callees[name] = [callee for node in definition.node_def for callee in _contain(node, names)]
        gradients[name] = [GraphGradient(taken.sources, taken.tensors) for taken in function.gradients]
        _check_edges(definition, gradients[name])
        for node, line in (*function.lines.items(), *function.calls.items()):
            located.setdefault((name, node), []).append(lines[line])
        layers.update(((name, node), layer) for node, layer in function.layers.items())
    graphlib.TopologicalSorter(callees).prepare()
    return SavedGraph(SavedLibrary(definitions, located, layers), gradients, saved.outputs)


def _drop(attrs: MutableMapping[str, AttrValue], names: Sequence[str]) -> None:
    for name in names:
        attrs.pop(name, None)


def _contain(node: NodeDef, names: Mapping[str, str]) -> list[str]:
    """Takes from a node what ties it to a machine or a process, and gives the functions that it calls."""
    _check_op(node)
    node.device = ""
    for_runtime = filter(replaying.is_runtime_attr, node.attr)
    _drop(node.attr, [attr for attr in for_runtime if attr not in op_traits.KEPT_RUNTIME_ATTRS])
    if node.op in library.CALLS:
        for option in op_traits.CALL_OPTIONS:
            node.attr[option].s = b""
    if node.op in python_calls.OPS:
        node.attr["token"].s = saved_token(node.attr["token"].s.decode()).encode()
    refs = [value.func for value in node.attr.values() if value.HasField("func")]
    refs += [ref for value in node.attr.values() for ref in value.list.func]
    for ref in refs:
        ref.name = names[ref.name]
        ref.ClearField("attr")
    return [ref.name for ref in refs]


def _check_op(node: NodeDef) -> None:
    definition, version = internals.op_def(node.op), f"TensorFlow {tf.__version__}"
    if definition is None:
        raise ForbiddenOp(f"the op {node.op[:80]}, which {version} does not have")
    if node.op not in (*_WITH_FUNCTIONS, *_STOOD_IN_FOR) and not op_traits.only_computes(node):
        raise ForbiddenOp(f"the op {node.op}, which could have an outside effect")
    known = {attr.name for attr in definition.attr}
    unknown = sorted(name for name in node.attr if name not in known and not replaying.is_runtime_attr(name))
    if unknown:
        raise ForbiddenOp(f"the op {node.op} with the attribute {unknown[0][:80]}, which {version} does not know")


def _check_edges(definition: FunctionDef, gradients: Sequence[GraphGradient]) -> None:
    """Raises ValueError unless every tensor that is used is made, and no node depends on itself."""
    nodes = {node.name: node for node in definition.node_def}
    made = {argument.name for argument in definition.signature.input_arg}
    for node in nodes.values():
        if any(
            not 0 <= node.attr[arg.number_attr].i < 2**16
            for arg in internals.op_def(node.op).output_arg
            if arg.number_attr
        ):
            raise ValueError(f"its node {node.name} has too many outputs")
        made.update(library.output_names(node))
    used = [given for node in nodes.values() for given in node.input if not given.startswith("^")]
    used += [definition.ret.get(output.name, "") for output in definition.signature.output_arg]
    used += tf.nest.flatten([gradient.tensors for gradient in gradients])
    if len(nodes) < len(definition.node_def) or not made.issuperset(used):
        raise ValueError("a function of its graph uses a tensor that nothing makes")
    graphlib.TopologicalSorter({name: map(library.producer_name, node.input) for name, node in nodes.items()}).prepare()
