"""A graph that was read from disk. It stands where a trace's concrete function would."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tftrace._compat.aliases import FunctionDef, Tensor, TensorSpec
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._log.events import Location
from tftrace._replay.engine.program import Program
from tftrace._state.places import SavedSpot, Spot
from tftrace._witness.gradients import GraphGradient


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


class SavedGraph(Program):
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
        """Of the first read from an iterator. Empty if there is none."""
        for _, node in self.source.nodes():
            if node.op in library.ITERATOR_READS:
                shapes, dtypes = node.attr["output_shapes"].list.shape, node.attr["output_types"].list.type
                return [tf.TensorSpec(tf.TensorShape(shape), dtype) for shape, dtype in zip(shapes, dtypes)]
        return []
