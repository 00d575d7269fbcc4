"""Runs the part of a graph that has no effect and draws nothing, op by op, to show the tensors inside it.

The user's own call is not touched, so no tap can change its results. Any other op is left out, with all that
depends on it.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Callable, NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import functions, internals, op_traits
from tftrace._compat.aliases import NodeDef, Tensor
from tftrace._graphs import dataflow, library
from tftrace._graphs.library import Library
from tftrace._graphs.steps import GraphWalk, NodePath, NodeStep, steps_of

_MOST_OPS = 30_000


class Known(NamedTuple):
    """A tensor of the run."""

    tensor: Tensor
    # What the watcher returned for the nearest tensors that it was computed from. None if the data plays no part.
    marks: Optional[frozenset[int]] = None


class Place(NamedTuple):
    """Where a tensor is made: its function, its name there, and the scopes of the calls around it."""

    function: str
    reference: str
    outer_scope: str
    in_loop: bool


Values = list[Optional[Known]]
# Is shown each tensor that depends on the data, and returns the marks that it carries from there on.
Watcher = Callable[[Place, Known], Optional[frozenset[int]]]


class DryRunner:
    """Prepares a graph once, for several runs."""

    def __init__(self, source: Library) -> None:
        self.source = source
        self.steps = functools.cache(self._needed_steps)

    def _needed_steps(self, function: str) -> list[NodeStep]:
        """Returns the steps that survive pruning.

        The real call leaves the others out, so nothing shows that their kernels survive these inputs.
        """
        needed = library.needed_nodes(self.source.definition(function))
        return [step for step in steps_of(self.source, function) if step.node.name in needed]

    def run(self, inputs: Values, batch: Optional[list[Tensor]], watcher: Watcher) -> Values:
        """Makes one dry run. The first read of an iterator gives `batch`. A result is None where it was left out."""
        return _Run(self, batch, watcher).call(self.source.root, inputs)


class _Run(GraphWalk[Optional[Known]]):
    """Makes one dry run, and keeps what is left of its batch and of its allowance of ops."""

    def __init__(self, runner: DryRunner, batch: Optional[list[Tensor]], watcher: Watcher) -> None:
        super().__init__(runner.source)
        self._runner, self._batch, self._watcher = runner, batch, watcher
        self._ops_left = _MOST_OPS
        self._open_loops = 0

    def _steps(self, function: str, values: dict[str, Optional[Known]]) -> Iterator[NodeStep]:
        for step in self._runner.steps(function):
            self._ops_left -= 1
            if self._ops_left < 0:
                return
            yield step

    def _tensor_of(self, value: Optional[Known]) -> Optional[Tensor]:
        return None if value is None else value.tensor

    def _new_values(self) -> dict[str, Optional[Known]]:
        return defaultdict(lambda: None)

    def _store(
        self, values: dict[str, Optional[Known]], function: str, names: list[str], results: Values, path: NodePath
    ) -> None:
        for name, result in zip(names, results):
            if result is not None and result.marks is not None:
                scope = "".join(node.rpartition("/")[0] + "/" for node in path)
                place = Place(function, name, scope, in_loop=self._open_loops > 0)
                result = Known(result.tensor, self._watcher(place, result))
            values[name] = result

    def _run_loop(self, function: str, step: NodeStep, inputs: Values, path: NodePath) -> Values:
        self._open_loops += 1
        outputs = super()._run_loop(function, step, inputs, path)
        self._open_loops -= 1
        return outputs

    def _run_op(self, function: str, step: NodeStep, inputs: Values, path: NodePath) -> Values:
        op_type = step.node.op
        if op_type in ("Identity", "IdentityN", "CheckNumerics"):
            return inputs
        if op_type == "Const":
            return [Known(step.constant)]
        if op_type in library.ITERATOR_READS:
            return self._read_batch(op_type)
        known = [value for value in inputs if value is not None]
        if len(known) < len(inputs) or not step.outputs or not _is_harmless(step.node):
            return []
        try:
            results = internals.execute(op_type, [value.tensor for value in known], step.attrs, len(step.outputs))
        except tf.errors.OpError:
            # It has a kernel only under XLA, or there is no memory for a run without fused ops.
            return []
        marked = [value.marks for value in known if value.marks is not None]
        marks = frozenset().union(*marked) if marked and op_type not in dataflow.SHAPE_ONLY else None
        return [Known(result, marks) for result in results]

    def _read_batch(self, op_type: str) -> Values:
        batch, self._batch = self._batch, None
        if not batch:
            return []
        if op_type == "IteratorGetNextAsOptional":
            types = [tensor.dtype.as_datatype_enum for tensor in batch]
            batch = internals.execute("OptionalFromValue", batch, ("Toutput_types", types), 1)
        return [Known(tensor, frozenset()) for tensor in batch]


def _is_harmless(node: NodeDef) -> bool:
    """Says whether a node may be run.

    An op that tftrace does not know may do anything, whether or not TensorFlow calls it stateful.
    """
    if not op_traits.only_computes(node) or op_traits.draws_numbers(node.op):
        return False
    return not functions.is_stateful(node.op) or op_traits.only_reads(node.op)
