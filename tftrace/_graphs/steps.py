"""Lays a function of a traced graph out as steps, so that it can be run one op at a time."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Callable

import tensorflow as tf

from tftrace._compat import replaying
from tftrace._compat.aliases import Attrs, AttrValue, NodeDef, Tensor
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._state.places import Spot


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
    """No step frees what the function returns, or the tensors in `also_kept`."""
    definition = source.definition(function)
    nodes = {node.name: node for node in library.in_order(definition.node_def)}
    looping = {stage.name for node in nodes.values() for stage in library.loop_stages(nodes, node)}
    steps = [_step(source, function, node, node.name in looping) for node in nodes.values()]
    kept = {*definition.ret.values(), *also_kept}
    last_use = {ref: step for step in steps for ref in (*step.outputs, *step.inputs) if ref not in kept}
    for ref, step in last_use.items():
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
        return None if item.unknown_rank else [None if dim.size < 0 else dim.size for dim in item.dim]
    return item.name if kind == "func" else item
