"""The functions of a traced graph, with their steps and their gradients, prepared for the interpreter."""

from tftrace._graphs import library, taps
from tftrace._graphs.library import Library
from tftrace._graphs.steps import Step, steps_of
from tftrace._witness.gradients import GradientTap


class Program:
    """The functions of a library, prepared once for many runs."""

    def __init__(self, source: Library) -> None:
        self.source = source
        self._plans: dict[str, list[Step]] = {}

    def plan(self, name: str) -> list[Step]:
        if name not in self._plans:
            tapped = [ref for _, groups in self.gradients(name) for group in groups for ref in group]
            self._plans[name] = steps_of(self.source, name, tapped)
        return self._plans[name]

    def gradients(self, name: str) -> list[tuple[GradientTap, list[list[str]]]]:
        graph, definition = self.source.graph(name), self.source.definition(name)
        placed = [tap.receiver for tap in taps.taps_of(graph) if isinstance(tap.receiver, GradientTap)]
        nodes = {node.name: node for node in definition.node_def} if placed else {}
        return [
            (tap, [[library.reference(definition, nodes, graph, part) for part in group] for group in tap.tensor_names])
            for tap in placed
        ]
