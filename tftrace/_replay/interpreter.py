"""Runs a traced graph op by op with eager kernels: as traced, with nothing rewritten and nothing pruned."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Callable, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import internals, tensors
from tftrace._graphs import library, taps
from tftrace._graphs.library import Library
from tftrace._replay.op_runner import PYTHON_CALLS, OpRunner
from tftrace._state.places import Spot
from tftrace._witness.gradients import GradientTap

NodeId = tuple[str, str]


def is_unrepeatable(node: Any) -> bool:
    """A compiled copy of the node would not give what the interpreter got, even when all is well."""
    draws = node.op.startswith(("Stateless", "Stateful")) and not library.callee_refs(node)
    return ("seed2" in node.attr) or (draws and "GetKey" not in node.op) or node.op in (*PYTHON_CALLS, "Timestamp")


@dataclass(eq=False)
class _Step:
    node: Any
    inputs: list[str]
    outputs: list[str]
    attrs: tuple[Any, ...]
    callees: list[str]
    stack: Callable[[], list[Spot]]
    pinnable: bool
    # The values that no later step needs.
    frees: list[str]
    constant: Any = None
    in_dataset_loop: bool = False


class Program:
    """The functions of a library, prepared once for many runs."""

    def __init__(self, source: Library) -> None:
        self.source = source
        self._plans: dict[str, list[_Step]] = {}

    def plan(self, name: str) -> list[_Step]:
        if name not in self._plans:
            definition = self.source.definition(name)
            steps = self._plans[name] = [self._step(name, node) for node in _in_order(definition.node_def)]
            nodes = {step.node.name: step.node for step in steps}
            looping = {stage.name for node in nodes.values() for stage in library.loop_stages(nodes, node)}
            for step in steps:
                step.in_dataset_loop = step.node.name in looping
            kept = {*definition.ret.values(), *(ref for _, groups in self.gradients(name) for g in groups for ref in g)}
            last_use = {ref: step for step in steps for ref in (*step.outputs, *step.inputs) if ref not in kept}
            for ref, step in last_use.items():
                step.frees.append(ref)
        return self._plans[name]

    def gradients(self, name: str) -> list[tuple[GradientTap, list[list[str]]]]:
        graph, definition = self.source.graph(name), self.source.definition(name)
        placed = [tap.receiver for tap in taps.taps_of(graph) if isinstance(tap.receiver, GradientTap)]
        nodes = {node.name: node for node in definition.node_def} if placed else {}
        return [
            (tap, [[library.reference(definition, nodes, graph, part) for part in group] for group in tap.tensor_names])
            for tap in placed
        ]

    def _step(self, function: str, node: Any) -> _Step:
        callees = [ref.name for ref in library.callee_refs(node)]
        plain = not callees and node.op != "Const"
        attrs = [(name, _python(value)) for name, value in node.attr.items() if plain and not name.startswith("_")]
        return _Step(
            node,
            [name for name in node.input if not name.startswith("^")],
            library.output_names(node),
            tuple(part for pair in attrs for part in pair),
            callees,
            lambda: self.source.stack(function, node.name),
            is_unrepeatable(node),
            [],
        )


class Interpreter:
    def __init__(self, program: Program, runner: OpRunner, pins: Optional[dict[NodeId, list[Any]]] = None) -> None:
        self._program, self._runner, self._pins = program, runner, pins
        self.unrepeatable: dict[NodeId, list[list[Any]]] = {}
        self.on_gradient: Callable[[GradientTap, list[list[Any]]], None] = lambda *_: None
        self.control_flow: list[_Step] = []

    def call(self, name: str, inputs: list[Any], path: tuple[str, ...] = ()) -> list[Any]:
        definition = self._program.source.definition(name)
        values = {arg.name: tensor for arg, tensor in zip(definition.signature.input_arg, inputs)}
        for step in self._program.plan(name):
            given = [values[ref] for ref in step.inputs]
            values.update(zip(step.outputs, self._run(name, step, given, (*path, step.node.name))))
            for ref in step.frees:
                values.pop(ref, None)
        for tap, groups in self._program.gradients(name):
            self.on_gradient(tap, [[values[ref] for ref in group] for group in groups])
        return [values[definition.ret[arg.name]] for arg in definition.signature.output_arg]

    def _run(self, function: str, step: _Step, inputs: list[Any], path: tuple[str, ...]) -> list[Any]:
        node = step.node
        if step.callees:
            return self._run_functions(step, inputs, path)
        if is_function(node.op):
            return self.call(node.op, inputs, path)
        if step.in_dataset_loop:
            stages = [*inputs[0], (node, inputs[1:])] if node.op != "ScanDataset" else [(node, inputs[1:])]
            return self._run_dataset_loop(step, stages, path) if node.op == "ReduceDataset" else [stages]
        if node.op == "NoOp":
            return []
        if node.op == "Const":
            if step.constant is None:
                step.constant = tf.constant(tf.make_ndarray(node.attr["value"].tensor), node.attr["dtype"].type)
            self._runner.note("Const", [], [step.constant], (), step.stack, node)
            return [step.constant]
        if node.op in ("Identity", "IdentityN") and any(tensor.dtype == tf.resource for tensor in inputs):
            return inputs
        if step.pinnable and self._pins is not None and (function, node.name) in self._pins:
            return self._pins[function, node.name]
        outputs = self._runner.run(node.op, inputs, step.attrs, len(step.outputs), step.stack, node, path)
        if step.pinnable:
            self.unrepeatable.setdefault((function, node.name), []).append(outputs)
        return outputs

    def _run_dataset_loop(self, step: _Step, stages: list[tuple[Any, list[Any]]], path: tuple[str, ...]) -> list[Any]:
        """Each stage comes with its state and captures. The elements are those that the recorded call read."""
        self.control_flow.append(step)
        (scan, scan_inputs), *tests, (reduce, reduce_inputs) = stages
        body = self._program.source.definition(library.stage_ref(scan).name)
        span, reduced = library.element_span(scan, body), len(reduce.attr["Tstate"].list.type)
        state, result = scan_inputs[: span.start], reduce_inputs[:reduced]
        while element := self._runner.take_batch([arg.type for arg in body.signature.input_arg[span]]):
            outputs = self.call(body.signature.name, [*state, *element, *scan_inputs[span.start :]], path)
            state, scanned = outputs[: span.start], outputs[span.start :]
            if not all(
                _truth(self.call(library.stage_ref(test).name, [*scanned, *given], path)[0]) for test, given in tests
            ):
                break
            result = self.call(library.stage_ref(reduce).name, [*result, *scanned, *reduce_inputs[reduced:]], path)
        return result

    def _run_functions(self, step: _Step, inputs: list[Any], path: tuple[str, ...]) -> list[Any]:
        op = step.node.op
        if op in library.CALLS:
            return self.call(step.callees[0], inputs, path)
        if step not in self.control_flow:
            self.control_flow.append(step)
        if op in library.LOOPS:
            while _truth(self.call(step.callees[0], inputs, path)[0]):
                inputs = self.call(step.callees[1], inputs, path)
            return inputs
        index = int(_truth(inputs[0])) if op.endswith("If") else int(tensors.host_view(inputs[0]))
        return self.call(step.callees[index if 0 <= index < len(step.callees) else -1], inputs[1:], path)


def _truth(tensor: Any) -> bool:
    array = tensors.host_view(tensor)
    return bool(array) if not array.ndim else bool(np.size(array))


def _in_order(nodes: Any) -> Iterator[Any]:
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


def _python(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind != "list":
        return _python_item(kind, getattr(value, kind)) if kind else []
    filled = value.list.ListFields()
    return [_python_item(field.name, item) for field, items in filled for item in items]


def _python_item(kind: str, item: Any) -> Any:
    if kind == "shape":
        return None if item.unknown_rank else [None if dim.size < 0 else dim.size for dim in item.dim]
    return item.name if kind == "func" else item


def is_function(op_type: str) -> bool:
    return internals.op_def(op_type) is None
