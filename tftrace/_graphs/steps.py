"""Lays the functions of a traced graph out as steps, and walks them one op at a time through their control flow."""

import abc
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Callable, Generic, Optional, TypeVar

import tensorflow as tf

from tftrace._compat import replaying, tensors
from tftrace._compat.aliases import Attrs, AttrValue, NodeDef, Tensor
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._state.places import Spot

# What stands for a tensor during a walk.
Value = TypeVar("Value")
# The names of the nodes that lead from the root function to a node or a function, through calls, branches and loops.
NodePath = tuple[str, ...]


@dataclass(eq=False)
class NodeStep:
    """One node, with what is needed to run it."""

    node: NodeDef
    inputs: list[str]
    outputs: list[str]
    attrs: Attrs
    callees: list[str]
    stack: Callable[[], list[Spot]]
    in_dataset_loop: bool
    # The values that no later step needs.
    frees: list[str] = field(default_factory=list)

    @functools.cached_property
    def constant(self) -> Tensor:
        return tf.constant(tf.make_ndarray(self.node.attr["value"].tensor), self.node.attr["dtype"].type)

    @property
    def constant_bytes(self) -> int:
        proto = self.node.attr["value"].tensor
        return math.prod(dim.size for dim in proto.tensor_shape.dim) * tf.as_dtype(proto.dtype).size


def steps_of(source: Library, function: str, also_kept: Iterable[str] = ()) -> list[NodeStep]:
    """Lays a function out as steps. No step frees what the function returns, or the tensors in `also_kept`."""
    definition = source.definition(function)
    nodes = {node.name: node for node in library.in_order(definition.node_def)}
    looping = {stage.name for node in nodes.values() for stage in library.loop_stages(nodes, node)}
    steps = [_step(source, function, node, node.name in looping) for node in nodes.values()]
    kept = {*definition.ret.values(), *also_kept}
    last_use = {}
    for step in steps:
        last_use.update(dict.fromkeys(step.outputs + step.inputs, step))
    for ref, step in last_use.items():
        if ref not in kept:
            step.frees.append(ref)
    return steps


def _step(source: Library, function: str, node: NodeDef, in_dataset_loop: bool) -> NodeStep:
    callees = [ref.name for ref in library.callee_refs(node)]
    attrs: list[object] = []
    if not callees and node.op != "Const":
        for name, value in node.attr.items():
            if not replaying.is_runtime_attr(name):
                attrs += [name, _python(value)]
    return NodeStep(
        node=node,
        inputs=[name for name in node.input if not name.startswith("^")],
        outputs=library.output_names(node),
        attrs=tuple(attrs),
        callees=callees,
        stack=lambda: source.stack(function, node.name),
        in_dataset_loop=in_dataset_loop,
    )


def _python(value: AttrValue) -> object:
    kind = value.WhichOneof("value")
    if kind != "list":
        return _python_item(kind, getattr(value, kind)) if kind else []
    filled = value.list.ListFields()
    return [_python_item(field.name, item) for field, items in filled for item in items]


def _python_item(kind: str, item: Any) -> object:
    if kind == "shape":
        if item.unknown_rank:
            return None
        return [None if dim.size < 0 else dim.size for dim in item.dim]
    return item.name if kind == "func" else item


class GraphWalk(abc.ABC, Generic[Value]):
    """Follows calls, branches and loops as TensorFlow would. A subclass says how each of the other ops is run."""

    def __init__(self, source: Library) -> None:
        self._source = source

    @abc.abstractmethod
    def _steps(self, function: str, values: dict[str, Value]) -> Iterable[NodeStep]:
        """Yields the steps to run in one call of a function. `values` fills as they run."""

    @abc.abstractmethod
    def _run_op(self, function: str, step: NodeStep, inputs: list[Value], path: NodePath) -> list[Value]:
        """Runs a node that is no call, branch or loop."""

    @abc.abstractmethod
    def _tensor_of(self, value: Value) -> Optional[Tensor]:
        """Returns the tensor behind a value, or None if it is unknown. Control flow that needs it is then left out."""

    def _new_values(self) -> dict[str, Value]:
        return {}

    def _store(
        self, values: dict[str, Value], function: str, names: list[str], results: list[Value], path: NodePath
    ) -> None:
        values.update(zip(names, results))

    def call(self, function: str, inputs: list[Value], path: NodePath = ()) -> list[Value]:
        """Runs one function of the graph, and returns its outputs."""
        definition, values = self._source.definition(function), self._new_values()
        self._store(values, function, [arg.name for arg in definition.signature.input_arg], inputs, path)
        for step in self._steps(function, values):
            given, inner = [values[ref] for ref in step.inputs], (*path, step.node.name)
            if not step.callees:
                results = self._run_op(function, step, given, inner)
            elif step.node.op in library.CALLS:
                results = self.call(step.callees[0], given, inner)
            elif step.node.op in library.LOOPS:
                results = self._run_loop(function, step, given, inner)
            else:
                results = self._choose_branch(step, given, inner)
            self._store(values, function, step.outputs, results, path)
            for ref in step.frees:
                values.pop(ref, None)
            # This would keep the outputs that nothing uses alive through the next step.
            del results
        return [values[definition.ret[arg.name]] for arg in definition.signature.output_arg]

    def _run_loop(self, function: str, step: NodeStep, inputs: list[Value], path: NodePath) -> list[Value]:
        while True:
            condition = self._tensor_of(self.call(step.callees[0], inputs, path)[0])
            if condition is None:
                return []
            after = self._run_pass(function, step, inputs, path) if is_true(condition) else None
            if after is None:
                return inputs
            inputs = after

    def _run_pass(self, function: str, step: NodeStep, inputs: list[Value], path: NodePath) -> Optional[list[Value]]:
        """Runs a loop's body once. A subclass returns None to end the loop early."""
        return self.call(step.callees[1], inputs, path)

    def _choose_branch(self, step: NodeStep, inputs: list[Value], path: NodePath) -> list[Value]:
        selector = self._tensor_of(inputs[0])
        if selector is None:
            return []
        index = int(is_true(selector)) if step.node.op.endswith("If") else int(tensors.host_view(selector))
        if not 0 <= index < len(step.callees):
            # An index out of range selects the last branch.
            index = len(step.callees) - 1
        return self._run_branch(step, index, inputs[1:], path)

    def _run_branch(self, step: NodeStep, index: int, inputs: list[Value], path: NodePath) -> list[Value]:
        return self.call(step.callees[index], inputs, path)


def is_true(condition: Tensor) -> bool:
    """Reads a condition as TensorFlow's control flow does: an array counts as true unless it is empty."""
    array = tensors.host_view(condition)
    return bool(array.size) if array.ndim else bool(array)
