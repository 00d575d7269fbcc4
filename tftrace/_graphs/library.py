"""Reads the FunctionDefs behind one traced function, and registers private copies of them."""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Container, Iterator, Sequence
from typing import Optional

from tftrace._compat import functions, internals
from tftrace._compat.aliases import AtomicFunction, FuncGraph, FunctionDef, FunctionRef, NodeDef, Operation
from tftrace._state.places import Spot

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
ITERATOR_READS = ("IteratorGetNext", "IteratorGetNextAsOptional", "IteratorGetNextSync")
# No finding points at these, and they are half of a graph's nodes.
WITHOUT_A_LINE = ("Const", "NoOp")
_copy_numbers = itertools.count()
_COPY_SUFFIX = re.compile(r"_tftrace\d+")


def callee_refs(node: NodeDef) -> list[FunctionRef]:
    """Returns the attr entries that name the functions which a call, branch or loop node runs."""
    if node.op in CALLS:
        return [node.attr["f"].func]
    if node.op in LOOPS:
        return [node.attr["cond"].func, node.attr["body"].func]
    if node.op in BRANCHES:
        if "branches" in node.attr:
            return list(node.attr["branches"].list.func)
        # In the order of the index that selects them: False is 0.
        return [node.attr["else_branch"].func, node.attr["then_branch"].func]
    return []


def loop_stages(nodes: dict[str, NodeDef], node: NodeDef) -> list[NodeDef]:
    """Returns the scan, any take-while, and the reduce of a `for` over a dataset, given the last.

    For any other node the list is empty.
    """
    if node.op != "ReduceDataset":
        return []
    stages = [node]
    while stages[0].op != "ScanDataset":
        before = nodes.get(producer_name(stages[0].input[0]))
        if before is None or before.op not in ("TakeWhileDataset", "ScanDataset"):
            return []
        stages.insert(0, before)
    # AutoGraph's scan differs in this from one that the user made.
    return [] if stages[0].attr["use_default_device"].b else stages


def stage_ref(node: NodeDef) -> FunctionRef:
    """Returns the attr entry that names the function of a dataset's stage."""
    return node.attr["predicate" if node.op == "TakeWhileDataset" else "f"].func


def element_span(scan: NodeDef, body: FunctionDef) -> slice:
    """Returns the inputs of a scan's function that hold the element: they follow the state and precede the captures."""
    captured = len(scan.attr["Targuments"].list.type)
    return slice(len(scan.attr["Tstate"].list.type), len(body.signature.input_arg) - captured)


def is_compiled(definition: FunctionDef) -> bool:
    """Says whether a function asks to be compiled by XLA."""
    return functions.XLA_ATTR in definition.attr and definition.attr[functions.XLA_ATTR].b


def output_names(node: NodeDef) -> list[str]:
    """Returns how other nodes of a FunctionDef refer to each output of this one."""
    names = []
    # A function of TensorFlow 1's kind is called as an op that bears its name.
    signature = internals.op_def(node.op) or internals.eager_context().get_function_def(node.op).signature
    for arg in signature.output_arg:
        if arg.number_attr:
            count = node.attr[arg.number_attr].i
        else:
            count = len(node.attr[arg.type_list_attr].list.type) if arg.type_list_attr else 1
        names += [f"{node.name}:{arg.name}:{index}" for index in range(count)]
    return names


def reference(definition: FunctionDef, nodes: dict[str, NodeDef], graph: FuncGraph, tensor_name: str) -> str:
    """Returns how a FunctionDef refers to a tensor of the graph that it was made from."""
    tensor = graph.get_tensor_by_name(tensor_name)
    # A small captured tensor is a Const in the graph, and yet an argument of its function.
    if tensor.op.type == "Placeholder" or tensor.op.name not in nodes:
        index = next(index for index, given in enumerate(graph.inputs) if given is tensor)
        return definition.signature.input_arg[index].name
    return output_names(nodes[tensor.op.name])[tensor.value_index]


def producer_name(reference: str) -> str:
    """Returns the name of the node that an input refers to."""
    return reference.lstrip("^").split(":")[0]


def in_order(nodes: Sequence[NodeDef]) -> Iterator[NodeDef]:
    """Yields the nodes in the order in which they were made.

    Where a gradient has since given an old node a new input, that input comes first.
    """
    by_name, done = {node.name: node for node in nodes}, set()
    for root in nodes:
        pending = [root]
        while pending:
            node = pending[-1]
            needed = [name for name in map(producer_name, node.input) if name in by_name and name not in done]
            if needed:
                pending.append(by_name[needed[0]])
            elif pending.pop().name not in done:
                done.add(node.name)
                yield node


def used_returns(definition: FunctionDef, unused: Container[int] = ()) -> list[str]:
    """Returns the tensors that a function returns, apart from the outputs with these indices."""
    return [
        definition.ret[arg.name] for index, arg in enumerate(definition.signature.output_arg) if index not in unused
    ]


def needed_nodes(definition: FunctionDef, unused_outputs: Container[int] = ()) -> set[str]:
    """Returns the nodes that survive pruning: the stateful ones, and all that they and the outputs depend on."""
    nodes = {node.name: node for node in definition.node_def}
    stateful = [name for name, node in nodes.items() if functions.is_stateful(node.op)]
    needed: set[str] = set()
    pending = [producer_name(returned) for returned in used_returns(definition, unused_outputs)]
    pending += [*definition.control_ret.values(), *stateful]
    while pending:
        name = pending.pop()
        if name in nodes and name not in needed:
            needed.add(name)
            pending += map(producer_name, nodes[name].input)
    return needed


def unneeded_nodes(definition: FunctionDef, op_prefixes: tuple[str, ...]) -> list[NodeDef]:
    """Returns the nodes of these kinds that pruning leaves out."""
    found = [node for node in definition.node_def if node.op.startswith(op_prefixes)]
    needed = needed_nodes(definition) if found else set()
    return [node for node in found if node.name not in needed]


def copy_of(definition: FunctionDef) -> FunctionDef:
    """Makes a copy under a new name, whose kernels are its own."""
    copy = type(definition)()
    copy.CopyFrom(definition)
    copy.signature.name = f"{original_name(definition.signature.name)}_tftrace{next(_copy_numbers)}"
    return copy


def original_name(text: str) -> str:
    """Returns the text, with the names of copies changed back."""
    return _COPY_SUFFIX.sub("", text)


class Library:
    """Reads a traced function and all that it calls, by name. `root` is the name of the function itself."""

    def __init__(self, atomic: Optional[AtomicFunction], follows_reduce: bool = False) -> None:
        """A replay also runs the function of a `Dataset.reduce`, out of which no tap leads."""
        self._follows_reduce = follows_reduce
        self._atomics = functions.called_functions(atomic) if atomic else {}
        self.root = next(iter(self._atomics), "")
        self._definitions: dict[str, FunctionDef] = {}

    @classmethod
    def by_name(cls, name: str) -> "Library":
        """Reads a function that the runtime knows, without its graphs and so without its lines."""
        source = cls(None, follows_reduce=True)
        source.root = name
        return source

    def definition(self, name: str) -> FunctionDef:
        if name not in self._definitions:
            atomic = self._atomics.get(name)
            if atomic:
                self._definitions[name] = functions.definition_of(atomic)
            else:
                self._definitions[name] = internals.eager_context().get_function_def(name)
        return self._definitions[name]

    def graph(self, name: str) -> Optional[FuncGraph]:
        return functions.graph_of(self._atomics[name]) if name in self._atomics else None

    def graphs(self) -> list[FuncGraph]:
        return [graph for graph in map(self.graph, self._atomics) if graph is not None]

    def op(self, function: str, node: str) -> Optional[Operation]:
        graph = self.graph(function)
        if graph is None:
            return None
        # A node whose name is taken by an output of its function gets this ending, as many do under a tape.
        for name in (node, node.removesuffix("_0")):
            with contextlib.suppress(KeyError):
                return graph.get_operation_by_name(name)
        return None

    def stack(self, function: str, node: str) -> list[Spot]:
        op = self.op(function, node)
        return functions.op_stack(op) if op is not None else []

    def layer(self, function: str, node: str) -> str:
        """Returns the name of the Keras layer that made a node, where that is known."""
        return ""

    def refs(self, nodes: dict[str, NodeDef], node: NodeDef) -> list[FunctionRef]:
        """Returns the attr entries that name the functions which a node runs, given the nodes of its function."""
        stages = loop_stages(nodes, node)
        if self._follows_reduce and node.op == "ReduceDataset" and not stages:
            stages = [node]
        return [*callee_refs(node), *map(stage_ref, stages)]

    def names(self) -> list[str]:
        """Returns the root and every function that it runs through calls, branches and loops."""
        return list(self._names)

    @functools.cached_property
    def uses_xla(self) -> bool:
        """Says whether any of its functions asks to be compiled."""
        return any(is_compiled(self.definition(name)) for name in self._names)

    @functools.cached_property
    def op_types(self) -> frozenset[str]:
        return frozenset(node.op for _, node in self.nodes())

    @functools.cached_property
    def _names(self) -> list[str]:
        found = [self.root]
        for name in found:
            nodes = {node.name: node for node in self.definition(name).node_def}
            for node in nodes.values():
                for ref in self.refs(nodes, node):
                    if ref.name not in found:
                        found.append(ref.name)
        return found

    def nodes(self) -> Iterator[tuple[str, NodeDef]]:
        for name in self.names():
            for node in self.definition(name).node_def:
                yield name, node

    def users_of_input(self, index: int, function: Optional[str] = None) -> Iterator[NodeDef]:
        """Yields the ops that take this input of a function, also inside its calls, branches and loops."""
        definition = self.definition(function or self.root)
        references = [definition.signature.input_arg[index].name]
        for reference in references:
            for node in definition.node_def:
                for position in [at for at, given in enumerate(node.input) if given == reference]:
                    callees = callee_refs(node)
                    if node.op in ("Identity", "IdentityN"):
                        references.append(output_names(node)[position])
                    elif not callees:
                        yield node
                    # The first input of a branch selects it, and is not passed on.
                    inner = position - 1 if node.op in BRANCHES else position
                    if inner < 0:
                        continue
                    for callee in callees:
                        yield from self.users_of_input(inner, callee.name)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for _, node in self.nodes():
            digest.update(node.op.encode() + (node.attr["value"].SerializeToString() if node.op == "Const" else b""))
        return digest.hexdigest()[:16]


class Registered:
    """Keeps FunctionDefs in the runtime for as long as this object lives."""

    _names: tuple[str, ...] = ()

    def __init__(self, definitions: list[FunctionDef]) -> None:
        self._context = internals.eager_context()
        for definition in definitions:
            self._context.add_function_def(definition)
            self._names += (definition.signature.name,)

    def __del__(self) -> None:
        for name in self._names:
            try:
                self._context.remove_function(name)
            except Exception:
                # The interpreter is shutting down, or the context was reset.
                return
