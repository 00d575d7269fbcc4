"""Finds the layers of a traced or loaded graph, and samples their outputs in a dry run."""

from collections import defaultdict
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.comparison.layer_calls import NotedCall
from tftrace._capture.inference.columns import Probe, statistics_gap
from tftrace._compat import op_traits, tensors, training
from tftrace._compat.aliases import Nest, Tensor
from tftrace._graphs import dataflow, library
from tftrace._graphs.dry_run import DryRunner, Known, Place, Values
from tftrace._graphs.library import Library
from tftrace._log.inference import Role

# A function of the graph, and a tensor's name in it.
_Reference = tuple[str, str]
# A dry run whose outputs are further than this from the real ones has lost something, such as a changed state.
_FAITHFUL = 0.05


class GraphProbe:
    """Where Keras was seen to trace the graph, its layers are known. Otherwise each name scope stands for one."""

    def __init__(self, source: Library, calls: list[NotedCall]) -> None:
        self._source, self._calls = source, calls
        self._runner = DryRunner(source)
        self._functions = {id(source.graph(name)): name for name in source.names()}
        self._nodes = {name: {n.name: n for n in source.definition(name).node_def} for name in source.names()}
        # By index among the calls. An inner layer comes before the one that returns its output.
        self._outputs: defaultdict[_Reference, list[int]] = defaultdict(list)
        self._normalized: dict[_Reference, int] = {}
        for index, call in enumerate(calls):
            for reference in self._references(call.outputs):
                self._outputs[reference].append(index)
            if not call.flag and training.moving_statistics(call.layer):
                self._normalized.update(dict.fromkeys(self._references(call.inputs)[:1], index))
        self._inputs = {ref for call in calls if call.parent is None for ref in self._references(call.inputs)}
        if not calls:
            self._inputs = {(source.root, arg.name) for arg in source.definition(source.root).signature.input_arg}
        self._scope_ends = set() if calls else self._find_scope_ends()

    def _references(self, value: Nest) -> list[_Reference]:
        found = []
        for tensor in filter(tensors.is_symbolic, tf.nest.flatten(value)):
            name = self._functions.get(id(tensor.graph))
            if name is not None and (tensor.op.name in self._nodes[name] or _is_argument(tensor)):
                definition = self._source.definition(name)
                found.append((name, library.reference(definition, self._nodes[name], tensor.graph, tensor.name)))
        return found

    def _find_scope_ends(self) -> set[_Reference]:
        """The tensors that leave the scope in which they were made. An op outside any scope is its own."""
        found = set()
        for function, nodes in self._nodes.items():
            for node in nodes.values():
                for reference in node.input:
                    maker = nodes.get(library.producer_name(reference))
                    if maker is None or (maker.op in dataflow.PASSING or maker.op in library.CALLS):
                        continue
                    scope = _scope_of(maker.name)
                    if not scope or not node.name.startswith(f"{scope}/") or node.op in dataflow.PASSING:
                        found.add((function, reference))
        return found

    def scopes_that_draw(self) -> tuple[str, ...]:
        nodes = (node for nodes in self._nodes.values() for node in nodes.values())
        return tuple(dict.fromkeys(_scope_of(n.name) or n.name for n in nodes if op_traits.always_draws(n.op)))

    def scopes_that_update(self) -> tuple[str, ...]:
        """The name scopes that write to a float variable.

        Moving averages are updated by subtraction, or by assigning what a fused kernel gave.
        """
        found = []
        for nodes in self._nodes.values():
            for node in nodes.values():
                if op_traits.writes_variable(node.op) and tf.as_dtype(node.attr["dtype"].type or 1).is_floating:
                    found.append(_scope_of(node.name) or node.name)
        return tuple(dict.fromkeys(found))

    def fill(self, probe: Probe, inputs: Values, batch: Optional[list[Tensor]], real_outputs: list[Tensor]) -> None:
        """Leaves the probe without activations if the dry run does not give the real outputs."""
        seen: set[_Reference] = set()
        gaps: dict[int, Optional[float]] = {}

        def watch(place: Place, value: Known) -> Optional[frozenset[int]]:
            reference, marks = (place.function, place.reference), value.marks or frozenset()
            if reference in seen:
                return marks
            seen.add(reference)
            if reference in self._inputs and not marks:
                marks = _marks(probe.add("the input", value.tensor, (), role=Role.INPUT), marks)
            if reference in self._normalized:
                index = self._normalized[reference]
                gaps[index] = statistics_gap(self._calls[index].layer, value.tensor)
            if reference in self._scope_ends and not place.in_loop:
                node = library.producer_name(place.reference)
                name = f"{place.outer_scope}{_scope_of(node) or node}".replace("//", "/").strip("/")
                marks = _marks(probe.add(name, value.tensor, marks), marks)
            for index in self._outputs.get(reference, ()):
                added = probe.add(self._calls[index].layer.name, value.tensor, marks, index)
                if added is not None:
                    probe.change(added, statistics_gap=gaps.get(index))
                marks = _marks(added, marks)
            return marks

        results = [value for value in self._runner.run(inputs, batch, watch) if value is not None]
        outputs = [value for value in results if value.marks is not None and value.tensor.shape[:1] == [probe.rows]]
        if not all(_is_among(value.tensor, real_outputs) for value in outputs):
            probe.activations.clear()
            return
        for value in outputs:
            probe.add("the output", value.tensor, value.marks or (), role=Role.OUTPUT)


def _is_argument(tensor: Tensor) -> bool:
    return any(given is tensor for given in tensor.graph.inputs)


def _marks(index: Optional[int], earlier: frozenset[int]) -> frozenset[int]:
    return earlier if index is None else frozenset({index})


def _scope_of(node_name: str) -> str:
    return node_name.rpartition("/")[0]


def _is_among(tensor: Tensor, real_outputs: list[Tensor]) -> bool:
    """Whether a result of the dry run is close to a real output, which may have further rows.

    It is also true where no real output can be laid beside it.
    """
    if not tensor.dtype.is_floating:
        return True
    alike = [real for real in real_outputs if real.dtype == tensor.dtype and real.shape[1:] == tensor.shape[1:]]
    own = np.nan_to_num(tensors.host_view(tensor).astype(np.float64))
    others = [np.nan_to_num(tensors.host_view(real)[: len(own)].astype(np.float64)) for real in alike]
    others = [other for other in others if other.shape == own.shape]
    return not others or any(np.linalg.norm(own - other) <= _FAITHFUL * np.linalg.norm(own) for other in others)
