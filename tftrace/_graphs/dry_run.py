"""Runs the part of a graph that has no effect and draws nothing, op by op, to show the tensors inside it.

The user's own call is not touched, so no tap can change its results. Any other op is left out, with all that
depends on it.
"""

import functools
from collections.abc import Iterable
from typing import Callable, NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import functions, internals, op_traits, tensors
from tftrace._compat.aliases import NodeDef, Tensor
from tftrace._graphs import dataflow, library
from tftrace._graphs.library import Library
from tftrace._graphs.steps import NodeStep, steps_of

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
        """The real call leaves the others out, so nothing shows that their kernels survive these inputs."""
        needed = library.needed_nodes(self.source.definition(function))
        return [step for step in steps_of(self.source, function) if step.node.name in needed]

    def run(self, inputs: Values, batch: Optional[list[Tensor]], watcher: Watcher) -> Values:
        """The first read of an iterator gives `batch`. A result is None where it was left out."""
        return _Run(self, batch, watcher).call(self.source.root, inputs, "", in_loop=False)


class _Run:
    """One run, with what is left of its batch and of its allowance of ops."""

    def __init__(self, runner: DryRunner, batch: Optional[list[Tensor]], watcher: Watcher) -> None:
        self._runner, self._batch, self._watcher = runner, batch, watcher
        self._ops_left = _MOST_OPS

    def call(self, function: str, inputs: Values, scope: str, in_loop: bool) -> Values:
        definition = self._runner.source.definition(function)
        values: dict[str, Optional[Known]] = {}

        def store(references: Iterable[str], results: Values) -> None:
            for reference, result in zip(references, results):
                if result is not None and result.marks is not None:
                    result = Known(result.tensor, self._watcher(Place(function, reference, scope, in_loop), result))
                values[reference] = result

        store((arg.name for arg in definition.signature.input_arg), inputs)
        for step in self._runner.steps(function):
            store(step.outputs, self._run(step, [values.get(ref) for ref in step.inputs], scope, in_loop))
            for reference in step.frees:
                values.pop(reference, None)
        return [values.get(definition.ret[arg.name]) for arg in definition.signature.output_arg]

    def _run(self, step: NodeStep, inputs: Values, scope: str, in_loop: bool) -> Values:
        op_type = step.node.op
        self._ops_left -= 1
        if self._ops_left < 0:
            return []
        if step.callees:
            return self._run_functions(step, inputs, scope + step.node.name.rpartition("/")[0] + "/", in_loop)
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

    def _run_functions(self, step: NodeStep, inputs: Values, scope: str, in_loop: bool) -> Values:
        if step.node.op in library.CALLS:
            return self.call(step.callees[0], inputs, scope, in_loop)
        if step.node.op in library.LOOPS:
            condition, body = step.callees
            while (goes_on := _number(self.call(condition, inputs, scope, in_loop=True)[0])) is not None:
                if not goes_on:
                    return inputs
                inputs = self.call(body, inputs, scope, in_loop=True)
            return []
        index = _number(inputs[0])
        if index is None:
            return []
        # An index out of range selects the last branch.
        return self.call(step.callees[index if 0 <= index < len(step.callees) else -1], inputs[1:], scope, in_loop)


def _number(value: Optional[Known]) -> Optional[int]:
    array = None if value is None else tensors.host_view(value.tensor)
    return int(array.item()) if array is not None and array.size == 1 and array.dtype.kind in "bi" else None


def _is_harmless(node: NodeDef) -> bool:
    """An op that tftrace does not know may do anything, whether or not TensorFlow calls it stateful."""
    if not op_traits.only_computes(node) or op_traits.draws_numbers(node.op):
        return False
    return not functions.is_stateful(node.op) or op_traits.only_reads(node.op)
