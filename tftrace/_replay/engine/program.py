"""The functions of a traced graph, laid out as steps for the interpreter."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable

import tensorflow as tf

from tftrace._compat import replaying
from tftrace._compat.aliases import Attrs, AttrValue, NodeDef, Tensor
from tftrace._graphs import library, taps
from tftrace._graphs.library import Library
from tftrace._state.places import Spot
from tftrace._witness.gradients import GradientTap


@dataclass(eq=False)
class Step:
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


class Program:
    """The functions of a library, prepared once for many runs."""

    def __init__(self, source: Library) -> None:
        self.source = source
        self._plans: dict[str, list[Step]] = {}

    def plan(self, name: str) -> list[Step]:
        if name not in self._plans:
            self._plans[name] = self._new_plan(name)
        return self._plans[name]

    def _new_plan(self, name: str) -> list[Step]:
        definition = self.source.definition(name)
        nodes = {node.name: node for node in _in_order(definition.node_def)}
        looping = {stage.name for node in nodes.values() for stage in library.loop_stages(nodes, node)}
        steps = [self._step(name, node, node.name in looping) for node in nodes.values()]
        kept = set(definition.ret.values())
        kept.update(ref for _, groups in self.gradients(name) for group in groups for ref in group)
        last_use = {ref: step for step in steps for ref in (*step.outputs, *step.inputs) if ref not in kept}
        for ref, step in last_use.items():
            step.frees.append(ref)
        return steps

    def gradients(self, name: str) -> list[tuple[GradientTap, list[list[str]]]]:
        graph, definition = self.source.graph(name), self.source.definition(name)
        placed = [tap.receiver for tap in taps.taps_of(graph) if isinstance(tap.receiver, GradientTap)]
        nodes = {node.name: node for node in definition.node_def} if placed else {}
        return [
            (tap, [[library.reference(definition, nodes, graph, part) for part in group] for group in tap.tensor_names])
            for tap in placed
        ]

    def _step(self, function: str, node: NodeDef, in_dataset_loop: bool) -> Step:
        callees = [ref.name for ref in library.callee_refs(node)]
        attrs: list[object] = []
        if not callees and node.op != "Const":
            for name, value in node.attr.items():
                if not replaying.is_runtime_attr(name):
                    attrs += [name, _python(value)]
        return Step(
            node=node,
            inputs=[name for name in node.input if not name.startswith("^")],
            outputs=library.output_names(node),
            attrs=tuple(attrs),
            callees=callees,
            stack=lambda: self.source.stack(function, node.name),
            in_dataset_loop=in_dataset_loop,
        )


def _in_order(nodes: Sequence[NodeDef]) -> Iterator[NodeDef]:
    """As they were made, except where a gradient has since given an old node a new input."""
    by_name, done = {node.name: node for node in nodes}, set()
    for root in nodes:
        pending = [root]
        while pending:
            node = pending[-1]
            needed = [name for name in map(library.producer_name, node.input) if name in by_name and name not in done]
            if needed:
                pending.append(by_name[needed[0]])
            elif pending.pop().name not in done:
                done.add(node.name)
                yield node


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
