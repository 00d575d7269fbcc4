"""Runs a traced graph op by op with eager kernels: as traced, with nothing rewritten and nothing pruned.

The graph is that of a live trace, or one that was read from disk.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Callable, NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import internals, op_traits, python_calls
from tftrace._compat.aliases import FunctionDef, NodeDef, Tensor, TensorSpec
from tftrace._compat.op_traits import Randomness
from tftrace._compat.replaying import OpCall
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._graphs.steps import GraphWalk, NodePath, NodeStep, is_true, steps_of
from tftrace._log.events import Location, Source
from tftrace._replay.limits import TooLong
from tftrace._replay.ops.runner import OpOrigin, OpRunner
from tftrace._state.places import SavedSpot, Spot
from tftrace._witness.calls import Batch, size_of
from tftrace._witness.gradients import GraphGradient, gradients_in

# The name of a function, and of a node in it.
NodeId = tuple[str, str]
# Outputs that nodes are to give without being run.
Pins = dict[NodeId, list[Tensor]]
GradientListener = Callable[[tuple[Source, ...], list[list[Tensor]]], None]

# A compiled copy holds the elements of a reduce as constants.
_MOST_REDUCED, _MOST_REDUCED_BYTES = 64, 32 << 20
# No loop is shortened below this.
FEWEST_PASSES = 2
_ASK_OUTSIDE = (*python_calls.OPS, "Timestamp")


class PreparedGraph:
    """The functions of a library, prepared once for many runs."""

    def __init__(self, source: Library) -> None:
        self.source = source
        self._plans: dict[str, list[NodeStep]] = {}

    def plan(self, name: str) -> list[NodeStep]:
        if name not in self._plans:
            tapped = tf.nest.flatten([gradient.tensors for gradient in self.gradients(name)])
            self._plans[name] = steps_of(self.source, name, tapped)
        return self._plans[name]

    def gradients(self, name: str) -> list[GraphGradient]:
        return gradients_in(self.source, name)

    def constant_bytes(self) -> int:
        steps = (step for name in self.source.names() for step in self.plan(name))
        return sum(step.constant_bytes for step in steps if step.node.op == "Const")

    def constants_over(self, size: int) -> dict[tuple[str, str], Tensor]:
        """Returns the constants of more than so many bytes, by function and node."""
        return {
            (name, step.node.name): step.constant
            for name in self.source.names()
            for step in self.plan(name)
            if step.node.op == "Const" and step.constant_bytes > size
        }


class NamedOutputs(dict[str, Tensor]):
    """What a saved graph returns: its tensors, by the names that the real function's structure gave them."""


class SavedLibrary(Library):
    """Knows only the functions that it is given, of which the first is the root."""

    def __init__(
        self,
        definitions: Sequence[FunctionDef],
        lines: Mapping[tuple[str, str], list[Location]],
        layers: Mapping[tuple[str, str], str],
    ) -> None:
        super().__init__(None, follows_reduce=True)
        self._definitions = {definition.signature.name: definition for definition in definitions}
        self.root, self._lines, self._layers = definitions[0].signature.name, lines, layers

    def definition(self, name: str) -> FunctionDef:
        return self._definitions[name]

    def stack(self, function: str, node: str) -> list[Spot]:
        return [SavedSpot(line) for line in self._lines.get((function, node), ())]

    def layer(self, function: str, node: str) -> str:
        return self._layers.get((function, node), "")


class SavedGraph(PreparedGraph):
    """A program with no Python behind it."""

    def __init__(self, source: Library, gradients: Mapping[str, list[GraphGradient]], outputs: Sequence[str]) -> None:
        super().__init__(source)
        self._gradients, self._outputs = gradients, outputs

    def gradients(self, name: str) -> list[GraphGradient]:
        return self._gradients[name]

    def pack_outputs(self, flat: list[Tensor]) -> NamedOutputs:
        names = self._outputs if len(self._outputs) == len(flat) else [f"output {at}" for at in range(len(flat))]
        return NamedOutputs(zip(names, flat))

    def element_specs(self) -> list[TensorSpec]:
        """Returns the specs of what the graph first reads from an iterator, if it reads from any."""
        for _, node in self.source.nodes():
            if node.op in library.ITERATOR_READS:
                shapes, dtypes = node.attr["output_shapes"].list.shape, node.attr["output_types"].list.type
                return [tf.TensorSpec(tf.TensorShape(shape), dtype) for shape, dtype in zip(shapes, dtypes)]
        return []


def is_unrepeatable(op_type: str) -> bool:
    """Says whether a compiled copy of the op would differ from the interpreter even when all is well."""
    return op_traits.draws_numbers(op_type) or op_type in _ASK_OUTSIDE


@dataclass(eq=False)
class Turn:
    """One run of a branch or a loop of a graph."""

    step: NodeStep
    is_loop: bool
    # The index of the branch that was taken, or the number of passes.
    taken: int = 0
    # For a loop over a dataset: the element of each pass.
    elements: Optional[list[Batch]] = None


@dataclass(eq=False)
class GraphPath:
    """The way that one interpreted run took through its graph."""

    # In the order in which they began.
    turns: list[Turn] = field(default_factory=list)
    # The outputs of each run of each node that draws, calls Python or reads the clock.
    unrepeatable: dict[NodeId, list[list[Tensor]]] = field(default_factory=dict)
    # For each run of each node that begins to read a dataset: the elements that were then read.
    elements: dict[NodeId, list[list[Batch]]] = field(default_factory=dict)
    # The loops that were ended early.
    shortened: set[NodeId] = field(default_factory=set)


class _Stage(NamedTuple):
    """A node of a loop over a dataset, with its state and captures."""

    node: NodeDef
    inputs: list[Tensor]


class Interpreter(GraphWalk[Tensor]):
    """Walks a prepared graph for one run, and hands its ops to a runner."""

    def __init__(
        self,
        program: PreparedGraph,
        runner: OpRunner,
        graph_path: GraphPath,
        pins: Optional[Pins] = None,
        on_gradient: Optional[GradientListener] = None,
        most_repeated_ops: float = math.inf,
        run_op: Optional[Callable[[OpCall, OpOrigin], list[Tensor]]] = None,
    ) -> None:
        """`most_repeated_ops` limits the work that shorter loops would spare. `run_op` stands before the runner."""
        super().__init__(program.source)
        self._run_kernel = run_op or runner.run
        # The loops that are running, the innermost last.
        self._loops: list[Turn] = []
        self._repeated_ops_left = most_repeated_ops
        self._is_repeating = False
        self._program, self._runner, self._graph_path = program, runner, graph_path
        self._pins, self._on_gradient = pins or {}, on_gradient

    def _steps(self, function: str, values: dict[str, Tensor]) -> Iterator[NodeStep]:
        plan = self._program.plan(function)
        if self._is_repeating:
            self._repeated_ops_left -= len(plan)
            if self._repeated_ops_left < 0:
                raise TooLong("its loops are too long")
        gradients = deque(self._program.gradients(function) if self._on_gradient else ())
        for step in plan:
            if step.callees or step.in_dataset_loop:
                self._hand_on_finished(gradients, values)
            yield step
        self._hand_on_finished(gradients, values)

    def _tensor_of(self, value: Tensor) -> Tensor:
        return value

    def _hand_on_finished(self, gradients: deque[GraphGradient], values: dict[str, Tensor]) -> None:
        """Reports the gradients whose tensors have all been computed.

        Gradients are paired by their order, so one must come before those inside a loop or call that follows it.
        """
        while self._on_gradient and gradients and all(ref in values for group in gradients[0].tensors for ref in group):
            sources, groups = gradients.popleft()
            self._on_gradient(sources, [[values[ref] for ref in group] for group in groups])

    def reduce(
        self, name: str, inputs: list[Tensor], state_count: int, path: NodePath = ()
    ) -> tuple[list[Tensor], list[Batch]]:
        """Returns what a ReduceDataset op with this function gives, and the elements that it read."""
        dataset, state, captures = inputs[0], inputs[1 : 1 + state_count], inputs[1 + state_count :]
        arguments = self._program.source.definition(name).signature.input_arg
        dtypes = [arg.type for arg in arguments[state_count : len(arguments) - len(captures)]]
        # Eager code runs this function as a graph too, and so has no gradients to hold against its own.
        inner = Interpreter(self._program, self._runner, self._graph_path, self._pins)
        elements: list[Batch] = []
        size = 0
        for element in self._runner.elements_of(dataset, dtypes):
            if len(elements) == (self._runner.most_passes or _MOST_REDUCED) or size > _MOST_REDUCED_BYTES:
                self._runner.cuts += 1
                break
            elements.append(element)
            size += size_of(element)
            state = inner.call(name, [*state, *element, *captures], path)
        return state, elements

    def _run_op(self, function: str, step: NodeStep, inputs: list[Tensor], path: NodePath) -> list[Tensor]:
        node = step.node
        if is_function(node.op):
            return self.call(node.op, inputs, path)
        if step.in_dataset_loop:
            # Until the last of its nodes, a loop is passed on as the list of its stages, in place of a dataset.
            stages = [*([] if node.op == "ScanDataset" else inputs[0]), _Stage(node, inputs[1:])]
            return self._run_dataset_loop(function, step, stages, path) if node.op == "ReduceDataset" else [stages]
        if node.op == "ReduceDataset":
            state_count = len(node.attr["Tstate"].list.type)
            state, elements = self.reduce(library.stage_ref(node).name, inputs, state_count, path)
            self._graph_path.elements.setdefault((function, node.name), []).append(elements)
            return state
        if node.op == "NoOp":
            return []
        origin = OpOrigin(step.stack, node, path, function)
        if node.op == "Const":
            self._runner.note(OpCall("Const", [], (), 1), [step.constant], origin)
            return [step.constant]
        if node.op in ("Identity", "IdentityN") and any(tensor.dtype == tf.resource for tensor in inputs):
            return inputs
        if (function, node.name) in self._pins:
            return self._pins[function, node.name]
        if node.op == "MakeIterator" and self._runner.owns(inputs[1]):
            self._graph_path.elements.setdefault((function, node.name), []).append(self._runner.feed.begin(inputs[1]))
        outputs = self._run_kernel(OpCall(node.op, inputs, step.attrs, len(step.outputs)), origin)
        if node.op == "DatasetToSingleElement":
            self._graph_path.elements.setdefault((function, node.name), []).append([tuple(outputs)])
        if node.op in _ASK_OUTSIDE or op_traits.randomness_of(node) in (Randomness.KERNEL, Randomness.INPUT):
            self._graph_path.unrepeatable.setdefault((function, node.name), []).append(outputs)
        return outputs

    def _begin_turn(self, step: NodeStep) -> Turn:
        self._graph_path.turns.append(Turn(step, is_loop=step.node.op not in library.BRANCHES))
        return self._graph_path.turns[-1]

    def _run_dataset_loop(self, function: str, step: NodeStep, stages: list[_Stage], path: NodePath) -> list[Tensor]:
        """Runs a `for` over a dataset on the elements that the recorded call read."""
        turn = self._begin_turn(step)
        scan, *tests, reduce = stages
        body_name = library.stage_ref(scan.node).name
        body = self._program.source.definition(body_name)
        span, reduced = library.element_span(scan.node, body), len(reduce.node.attr["Tstate"].list.type)
        state, result = scan.inputs[: span.start], reduce.inputs[:reduced]
        elements: list[Batch] = []
        turn.elements = elements
        self._graph_path.elements.setdefault((function, scan.node.name), []).append(elements)
        while element := self._runner.feed.take([arg.type for arg in body.signature.input_arg[span]]):
            elements.append(element)
            outputs = self._pass(turn, body_name, [*state, *element, *scan.inputs[span.start :]], path)
            state, scanned = outputs[: span.start], outputs[span.start :]
            if not all(is_true(self._call_stage(test, [*scanned, *test.inputs], path)[0]) for test in tests):
                break
            result = self._call_stage(reduce, [*result, *scanned, *reduce.inputs[reduced:]], path)
        return result

    def _call_stage(self, stage: _Stage, inputs: list[Tensor], path: NodePath) -> list[Tensor]:
        return self.call(library.stage_ref(stage.node).name, inputs, path)

    def _pass(self, turn: Turn, body: str, inputs: list[Tensor], path: NodePath) -> list[Tensor]:
        turn.taken += 1
        outer = self._is_repeating
        self._is_repeating = outer or turn.taken > FEWEST_PASSES
        outputs = self.call(body, inputs, path)
        self._is_repeating = outer
        return outputs

    def _run_loop(self, function: str, step: NodeStep, inputs: list[Tensor], path: NodePath) -> list[Tensor]:
        self._loops.append(self._begin_turn(step))
        outputs = super()._run_loop(function, step, inputs, path)
        self._loops.pop()
        return outputs

    def _run_pass(self, function: str, step: NodeStep, inputs: list[Tensor], path: NodePath) -> Optional[list[Tensor]]:
        turn = self._loops[-1]
        if turn.taken == self._runner.most_passes:
            self._runner.cuts += 1
            self._graph_path.shortened.add((function, step.node.name))
            return None
        return self._pass(turn, step.callees[1], inputs, path)

    def _run_branch(self, step: NodeStep, index: int, inputs: list[Tensor], path: NodePath) -> list[Tensor]:
        self._begin_turn(step).taken = index
        return super()._run_branch(step, index, inputs, path)


def is_function(op_type: str) -> bool:
    """Says whether this type of op is the name of a function."""
    return internals.op_def(op_type) is None
