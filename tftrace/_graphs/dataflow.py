"""Ops as plain data, so that eager runs and graphs can be read in the same way."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Callable, Literal, Optional

from tftrace._compat import functions, internals, tensors
from tftrace._compat.aliases import FuncGraph, Operation, Tensor, TensorKey
from tftrace._graphs import library
from tftrace._log.events import Location, Shape
from tftrace._state import places
from tftrace._state.places import Spot

TO_NUMPY = "(to NumPy)"
# Their results depend on the shape of the input and not on its values.
SHAPE_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape"})
# They hand a value on as it is.
PASSING = frozenset({"Identity", "IdentityN", "ReadVariableOp", "Const", internals.EAGER_CONST, "NoOp", "Placeholder"})


@dataclass(eq=False)
class Node:
    """One op. Tensors are named by keys: see `tensors.key_of`."""

    type: str
    inputs: tuple[TensorKey, ...]
    outputs: tuple[TensorKey, ...]
    # Looked up late: most nodes are never shown.
    stack: Callable[[], list[Spot]]
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    makes_floats: bool = True
    position: int = 0

    @property
    def location(self) -> Optional[Location]:
        return places.user_location(self.stack())


@dataclass
class Flow:
    """Holds ops in the order in which they ran or were made, and knows which of them gives and takes each tensor."""

    # Each is a `Node`. Eager runs and replays put in their own subclasses, and read those back.
    nodes: list[Any]
    producers: dict[TensorKey, Any] = field(init=False)
    consumers: defaultdict[TensorKey, list[Any]] = field(init=False)

    def __post_init__(self) -> None:
        self.producers, self.consumers = {}, defaultdict(list)
        for node in self.nodes:
            for key in node.outputs:
                self.producers.setdefault(key, node)
            for key in node.inputs:
                self.consumers[key].append(node)

    def ancestors(self, keys: Iterable[TensorKey], through: Callable[[Any], bool] = lambda _: True) -> list[Any]:
        """The nodes that the tensors depend on, in order."""
        return self._reach(keys, lambda key: filter(None, [self.producers.get(key)]), "inputs", through)

    def descendants(self, keys: Iterable[TensorKey], through: Callable[[Any], bool] = lambda _: True) -> list[Any]:
        return self._reach(keys, lambda key: self.consumers.get(key, ()), "outputs", through)

    def _reach(
        self,
        keys: Iterable[TensorKey],
        step: Callable[[TensorKey], Iterable[Node]],
        side: Literal["inputs", "outputs"],
        through: Callable[[Node], bool],
    ) -> list[Node]:
        found, pending = set(), list(keys)
        while pending:
            for node in step(pending.pop()):
                if node not in found and through(node):
                    found.add(node)
                    pending += getattr(node, side)
        return sorted(found, key=lambda node: node.position)


def carries_values(node: Node) -> bool:
    return node.type not in SHAPE_ONLY


def is_call(node: Node) -> bool:
    """Whether a node calls a function. Eagerly, the type of a call is the name of its function."""
    return node.type in library.CALLS or internals.op_def(node.type) is None


def node_of(
    op_type: str, inputs: list[Tensor], outputs: list[Tensor], stack: Callable[[], list[Spot]], position: int
) -> Node:
    return Node(
        op_type,
        tuple(map(tensors.key_of, inputs)),
        tuple(map(tensors.key_of, outputs)),
        stack,
        tuple(map(tensors.static_shape, inputs)),
        tuple(map(tensors.static_shape, outputs)),
        _has_floats(outputs),
        position,
    )


def _has_floats(values: list[Tensor]) -> bool:
    return any(not (value.dtype.is_integer or value.dtype.is_bool or value.dtype.name == "string") for value in values)


def flow_of_graph(graph: FuncGraph) -> Flow:
    return Flow(list(map(_GraphNode, graph.get_operations())))


class _GraphNode(Node):
    """An op of a graph. Shapes are slow to read and few ops are asked for them, so they are read late."""

    def __init__(self, op: Operation) -> None:
        self._op = op
        self.type, self.position = op.type, functions.op_position(op)
        self.inputs, self.outputs = tuple(map(tensors.key_of, op.inputs)), tuple(map(tensors.key_of, op.outputs))
        self.stack = functools.partial(functions.op_stack, op)

    @functools.cached_property
    def input_shapes(self) -> tuple[Shape, ...]:  # type: ignore[override]
        return tuple(map(tensors.static_shape, self._op.inputs))

    @functools.cached_property
    def output_shapes(self) -> tuple[Shape, ...]:  # type: ignore[override]
        return tuple(map(tensors.static_shape, self._op.outputs))

    @functools.cached_property
    def makes_floats(self) -> bool:  # type: ignore[override]
        return _has_floats(self._op.outputs)
