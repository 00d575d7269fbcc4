"""Tests whether a snippet still shows its fault, and writes the lines with which a script shows it."""

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Optional, Protocol

import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._replay.arrays import EPSILON, distance, not_finite, widened
from tftrace._replay.experiments.wrong_gradient import slope_mismatch
from tftrace._reproduce.snippet import Snippet


class FaultSign(Protocol):
    """One way of going wrong."""

    # The first line of the script.
    @property
    def title(self) -> str: ...

    # It is gone under `run_functions_eagerly`.
    @property
    def needs_a_graph(self) -> bool: ...

    def seen_in(self, snippet: Snippet) -> Hashable:
        """Returns None if the snippet behaves.

        Otherwise it returns a mark, which another fault in the same ops would seldom have.
        """

    def check(self, snippet: Snippet) -> str:
        """Returns the end of the script. It uses `compute` and `inputs`, and exits."""


def eager_values(snippet: Snippet) -> dict[TensorKey, Tensor]:
    """Runs the snippet eagerly, and returns its values as far as the steps get without an error."""
    values: dict[TensorKey, Tensor] = {}
    with contextlib.suppress(tf.errors.OpError):
        snippet.run(snippet.arguments(), values)
    return values


class Compiled(NamedTuple):
    """How a snippet is made into a graph."""

    xla: bool
    # Its arguments' sizes are unknown while it is traced, as a batch size often is.
    has_loose_shapes: bool = False

    def run(self, snippet: Snippet) -> Optional[Tensor]:
        arguments = snippet.arguments()
        specs = [tf.TensorSpec([None] * x.shape.rank if self.has_loose_shapes else x.shape, x.dtype) for x in arguments]
        function = tf.function(snippet.function(), jit_compile=self.xla or None, autograph=False)
        return function.get_concrete_function(*specs)(*arguments)

    def source(self) -> str:
        """Defines `as_graph`."""
        options = ", jit_compile=True" if self.xla else ""
        if not self.has_loose_shapes:
            return f"as_graph = tf.function(compute{options})"
        signature = "signature = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in inputs]"
        return f"{signature}\nas_graph = tf.function(compute, signature{options})"


@dataclass(frozen=True)
class DifferentValue:
    """The graph returns another value than eager code does."""

    compiled: Compiled
    # A difference counts from 64 units in the last place on, and not only from half of the digits.
    is_slight: bool
    needs_a_graph = True

    @property
    def title(self) -> str:
        return (
            f"{'Under XLA' if self.compiled.xla else 'As a graph'}, these ops give another result than they do eagerly."
        )

    def _results(self, snippet: Snippet) -> tuple[np.ndarray, np.ndarray]:
        eager, graph = snippet.function()(*snippet.arguments()), self.compiled.run(snippet)
        return tensors.exact_values(eager), tensors.exact_values(graph)

    def _tolerance(self, *results: np.ndarray) -> float:
        epsilon = EPSILON.get(results[0].dtype.name)
        if epsilon is None:
            return 0.0
        sizes = [np.abs(widened(result)) for result in results]
        largest = max(float(size.max(initial=0, where=np.isfinite(size))) for size in sizes)
        return float(f"{largest * (64 * epsilon if self.is_slight else 4 * epsilon**0.5):.2g}")

    def seen_in(self, snippet: Snippet) -> Hashable:
        eager, graph = self._results(snippet)
        if distance(eager, graph)[0] <= self._tolerance(eager, graph):
            return None
        return not_finite([eager]), not_finite([graph]), eager.shape == graph.shape

    def check(self, snippet: Snippet) -> str:
        eager, graph = self._results(snippet)
        test = "np.array_equal(eager, graph)"
        if eager.dtype.name in EPSILON and eager.shape == graph.shape:
            sides = "eager, graph" if eager.itemsize >= 4 else "np.float32(eager), np.float32(graph)"
            test = f"np.allclose({sides}, rtol=0, atol={self._tolerance(eager, graph)}, equal_nan=True)"
        return (
            f"{self.compiled.source()}\n"
            "eager, graph = compute(*inputs).numpy(), as_graph(*inputs).numpy()\n"
            'print("eager:", eager)\n'
            'print("graph:", graph)\n'
            f"raise SystemExit(0 if {test} else 1)"
        )


def ending_check(compiled: Compiled) -> str:
    """Returns the end of a script that compares whether each mode raises."""
    return f"""
def ending(function):
    try:
        function(*inputs)
    except tf.errors.OpError as error:
        print(error.message)
        return "raises " + type(error).__name__
    return "returns"


{compiled.source()}
eager, graph = ending(compute), ending(as_graph)
print("eager:", eager)
print("graph:", graph)
raise SystemExit(0 if eager == graph else 1)"""


@dataclass(frozen=True)
class DifferentEnding:
    """The anchor raises in one mode only."""

    compiled: Compiled
    raises_eagerly: bool
    needs_a_graph = True

    @property
    def title(self) -> str:
        graph = "under XLA" if self.compiled.xla else "in a graph, which leaves it out"
        return (
            f"This op raises eagerly, and not {graph}."
            if self.raises_eagerly
            else "This runs eagerly, and raises under XLA."
        )

    def seen_in(self, snippet: Snippet) -> Hashable:
        anchor = snippet.anchor
        if anchor is None:
            return None
        values: dict[TensorKey, Tensor] = {}
        try:
            snippet.run(snippet.arguments(), values)
        except tf.errors.OpError as error:
            if not self.raises_eagerly or not all(key in values for key in anchor.inputs):
                return None
            self.compiled.run(snippet)
            return type(error).__name__
        if self.raises_eagerly:
            return None
        try:
            self.compiled.run(snippet)
        except tf.errors.OpError as error:
            return type(error).__name__
        return None

    def check(self, snippet: Snippet) -> str:
        return ending_check(self.compiled)


@dataclass(frozen=True)
class NonFiniteValue:
    """The anchor gives NaN or Inf."""

    title = "These ops give a value that is not finite."
    needs_a_graph = False

    def seen_in(self, snippet: Snippet) -> Hashable:
        values, anchor = eager_values(snippet), snippet.anchor
        if anchor is None or not all(key in values for key in anchor.outputs) or snippet.result not in anchor.outputs:
            return None
        made = not_finite([values[snippet.result]])
        given = tuple(not_finite([values[key]]) for key in anchor.inputs)
        return None if made is None else (made, given)

    def check(self, snippet: Snippet) -> str:
        return (
            "eager, graph = compute(*inputs), tf.function(compute)(*inputs)\n"
            'print("eager:", eager.numpy())\n'
            'print("graph:", graph.numpy())\n'
            "raise SystemExit(0 if np.isfinite(eager).all() and np.isfinite(graph).all() else 1)"
        )


@dataclass(frozen=True)
class NonFiniteGradient:
    """The value is finite, and its gradient is not."""

    title = "The value of these ops is finite, and its gradient is not."
    needs_a_graph = False

    def seen_in(self, snippet: Snippet) -> Hashable:
        arguments = snippet.arguments()
        floats = [argument for argument in arguments if argument.dtype.is_floating]
        if snippet.anchor is None or not floats or not_finite(floats):
            return None
        with tf.GradientTape() as tape:
            tape.watch(floats)
            value = snippet.function()(*arguments)
        gradients = tape.gradient(value, floats, unconnected_gradients="zero")
        return None if not_finite([value]) else not_finite(map(tf.convert_to_tensor, gradients))

    def check(self, snippet: Snippet) -> str:
        return """\
floats = [x for x in inputs if x.dtype.is_floating]
with tf.GradientTape() as tape:
    tape.watch(floats)
    value = compute(*inputs)
gradients = [tf.convert_to_tensor(g).numpy() for g in tape.gradient(value, floats, unconnected_gradients="zero")]
print("value:", value.numpy())
print("gradients:", gradients)
raise SystemExit(0 if all(np.isfinite(g).all() for g in gradients) else 1)"""


@dataclass(frozen=True)
class GradientOffSlope:
    """The gradient that an op gives for its first input is not the slope of its value."""

    title = "For these inputs, the gradient of this op is not the slope of its value."
    needs_a_graph = False

    def seen_in(self, snippet: Snippet) -> Hashable:
        first, *others = map(_in_float64, snippet.arguments())
        compute = snippet.function()
        weights = np.ones(tf.shape(compute(first, *others)))
        # With one class the value is constant, and the script would show little.
        if first.shape[-1] < 2 or slope_mismatch(lambda point: compute(point, *others), first, weights) is None:
            return None
        return True

    def check(self, snippet: Snippet) -> str:
        return """\
first, *others = [tf.cast(x, tf.float64) if x.dtype.is_floating else x for x in inputs]
(stated,), (measured,) = tf.test.compute_gradient(lambda x: tf.reduce_sum(compute(x, *others)), [first], delta=1e-6)
print("gradient:          ", stated)
print("finite differences:", measured)
raise SystemExit(0 if np.allclose(stated, measured, rtol=1e-4, atol=1e-6) else 1)"""


def _in_float64(tensor: Tensor) -> Tensor:
    return tf.cast(tensor, tf.float64) if tensor.dtype.is_floating else tensor
