"""The functions of a traced graph, with their steps and their gradients, prepared for the interpreter."""

from tftrace._compat.aliases import Tensor
from tftrace._graphs.library import Library
from tftrace._graphs.steps import NodeStep, steps_of
from tftrace._witness.gradients import GraphGradient, gradients_in


class Program:
    """The functions of a library, prepared once for many runs."""

    def __init__(self, source: Library) -> None:
        self.source = source
        self._plans: dict[str, list[NodeStep]] = {}

    def plan(self, name: str) -> list[NodeStep]:
        if name not in self._plans:
            tapped = [ref for _, groups in self.gradients(name) for group in groups for ref in group]
            self._plans[name] = steps_of(self.source, name, tapped)
        return self._plans[name]

    def gradients(self, name: str) -> list[GraphGradient]:
        return gradients_in(self.source, name)

    def constant_bytes(self) -> int:
        steps = (step for name in self.source.names() for step in self.plan(name))
        return sum(step.constant_bytes for step in steps if step.node.op == "Const")

    def constants_over(self, size: int) -> dict[tuple[str, str], Tensor]:
        """Those of more than so many bytes, by function and node."""
        return {
            (name, step.node.name): step.constant
            for name in self.source.names()
            for step in self.plan(name)
            if step.node.op == "Const" and step.constant_bytes > size
        }
