"""Runs the kernels of a replay, as they are or with their last bits disturbed.

A disturbed run shows how far another correct kernel might move each result, and so measures rounding.
"""

import functools
import math
import weakref
from typing import Callable

import numpy as np
import tensorflow as tf

from tftrace._compat import devices, internals, tensors
from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._compat.replaying import OpCall
from tftrace._replay.arrays import EPSILON
from tftrace._replay.limits import Stop

# The relative size of the last bit that TensorFloat-32 keeps.
TENSOR_FLOAT_EPSILON = 2.0**-10
_PROBE_SIZE = 64
_ADDS = {"Add", "AddV2", "Sub", "BiasAdd"}
_ELEMENTWISE = frozenset(
    {"Mul", "MulNoNan", "RealDiv", "Div", "DivNoNan", "Reciprocal", "Inv", "Square", "SquaredDifference", "Pow"}
    | {"Sqrt", "Rsqrt", "Exp", "Expm1", "Log", "Log1p", "Xlogy", "Xlog1py", "Xdivy", "Erf", "Erfc", "Erfinv", "Ndtri"}
    | {"Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Atan2", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"}
    | {"Sigmoid", "Softplus", "Softsign", "Elu", "Selu", "LeakyRelu", "Lgamma", "Digamma", "Igamma", "Igammac"}
    | {"Zeta", "Polygamma", "Betainc", "BesselI0e", "BesselI1e", "ComplexAbs", "Angle", "LinSpace", "Range"}
)
# Ops that add many numbers up have one of these in their names.
_SUMMING = (
    *("MatMul", "Conv", "Sum", "Mean", "Prod", "AddN", "Einsum", "Softmax", "BatchNorm", "AvgPool", "L2Loss"),
    *("BiasAddGrad", "Cum", "FFT", "Resize", "Matrix", "Cholesky", "Svd", "Qr", "Eig", "LRN", "CTC", "Norm"),
)
# Of those, the ones that a device may compute with TensorFloat-32.
_MULTIPLYING = ("MatMul", "Conv", "Einsum")
_STEPS = {"Floor", "Ceil", "Round", "Rint", "FloorDiv", "FloorMod", "Mod", "Sign"}
_POOL = 1 << 18
_LAST_BITS = 0xFFF
# Below this, even bfloat16 has numbers between the whole ones.
_SMALL_WHOLE = 64

Execute = Callable[[list[Tensor]], list[Tensor]]


def execute(op: OpCall) -> list[Tensor]:
    """Runs one kernel. Every kernel of a replay runs here, which is where tests imitate a GPU."""
    return internals.execute(op.type, op.inputs, op.attrs, op.output_count) or []


def stop_if_replays_own(error: BaseException) -> None:
    """Raises Stop for an error that is of the replay's own making.

    An op-by-op run needs more memory than the graph did, and some ops have a kernel only under XLA.
    """
    if isinstance(error, (tf.errors.ResourceExhaustedError, MemoryError)):
        raise Stop("it ran out of memory") from None
    if isinstance(error, tf.errors.NotFoundError) and "Could not find device for node" in str(error):
        raise Stop("one of its ops has no kernel that can run alone") from None


def multiplies_coarsely() -> bool:
    """Says whether products of float32 matrices may keep only 10 bits of each factor, as with TensorFloat-32.

    Each kernel chooses that for itself, so a GPU that can do it counts even if the eager kernel does not.
    """
    if devices.may_use_tensor_float():
        return True
    factor = np.random.default_rng(0).uniform(1, 2, (_PROBE_SIZE, _PROBE_SIZE)).astype(np.float32)
    inputs = [tf.constant(factor), tf.constant(np.eye(_PROBE_SIZE, dtype=np.float32))]
    try:
        (product,) = execute(OpCall("MatMul", inputs, ("T", tf.float32.as_datatype_enum), 1))
    except tf.errors.OpError:
        return False
    return bool(np.abs(tensors.host_view(product) - factor).max() > TENSOR_FLOAT_EPSILON / 16)


class Noise:
    """Disturbs the ops of one run.

    `in_additions` is off at first: `(x + 1e8) - 1e8` rewritten to `x` is a rewrite, not rounding.
    """

    def __init__(self, seed: int, ulps: float, in_additions: bool, coarse_products: bool) -> None:
        self._generator = np.random.default_rng(seed)
        self._pool = self._generator.uniform(-ulps, ulps, _POOL + 17).astype(np.float32)
        self._in_additions, self._coarse_products = in_additions, coarse_products
        self._after_sum: set[TensorKey] = set()
        # Until a sum is met, a step such as floor sees exact values: a flip there is a visible change, not noise.
        self._exact: dict[TensorKey, Tensor] = {}

    def run(self, op_type: str, inputs: list[Tensor], execute: Execute) -> list[Tensor]:
        if op_type == "Assert":
            # A probability that is disturbed to just over 1 must not end the run.
            return []
        if op_type == "AddN" and len(inputs) <= 2:
            # Two terms can be added in one order only.
            op_type = "AddV2"
        if op_type == "Pow":
            # A negative number has no power that is not whole.
            inputs = [inputs[0], self._exact.get(tensors.key_of(inputs[1]), inputs[1])]
        keys = list(map(tensors.key_of, inputs))
        sums = _adds_many(op_type)
        if sums or not self._after_sum.isdisjoint(keys):
            outputs = self._disturbed(op_type, inputs, execute, sums)
            self._after_sum.update(map(tensors.key_of, outputs))
            return outputs
        if any(tensor.dtype in (tf.resource, tf.variant) for tensor in inputs):
            return execute(inputs)
        shadowed = any(key in self._exact for key in keys)
        exact = execute([self._exact.get(key, tensor) for key, tensor in zip(keys, inputs)])
        if op_type in _STEPS or not any(tensor.dtype.is_floating or tensor.dtype.is_complex for tensor in exact):
            return exact
        run = execute if shadowed else lambda _: exact
        # As with additions: `exp(x) - 1` rewritten to `expm1(x)` is not rounding.
        waits = op_type == "Exp" and not self._in_additions
        outputs = run(inputs) if waits else self._disturbed(op_type, inputs, run, False)
        for output, clean in zip(outputs, exact):
            if output is not clean:
                self._exact[tensors.key_of(output)] = clean
                weakref.finalize(output, self._exact.pop, tensors.key_of(output), None)
        return outputs

    def _disturbed(self, op_type: str, inputs: list[Tensor], execute: Execute, sums: bool) -> list[Tensor]:
        if sums and all(map(_is_whole, inputs)):
            # Every kernel adds up masks and counts exactly, and later ops may take a size from them.
            outputs = execute(inputs)
            return [out if _is_whole(out) else self._shake(out, _terms(op_type, inputs, out)) for out in outputs]
        if sums:
            # Terms that cancel leave an error of their own size, not of the result's.
            is_coarse = self._coarse_products and any(part in op_type for part in _MULTIPLYING)
            # A convolution's gradient takes its two factors among its first three inputs.
            factors = 3 if is_coarse else 2
            least = TENSOR_FLOAT_EPSILON / 2 if is_coarse else 0.0
            outputs = execute([*(self._shake(tensor, least=least) for tensor in inputs[:factors]), *inputs[factors:]])
            terms = [_terms(op_type, inputs, output) for output in outputs]
            return [self._shake(output, count) for output, count in zip(outputs, terms)]
        outputs = execute(inputs)
        gradient = op_type.endswith("Grad") and op_type[:-4] in _ELEMENTWISE
        if not gradient and op_type not in _ELEMENTWISE and op_type not in _ADDS and op_type != "Cast":
            return outputs
        narrow = any(tensor.dtype.is_floating and tensor.dtype.size == 2 for tensor in outputs)
        scalar_operand = any(not tensor.shape.rank for tensor in inputs)
        # XLA keeps 16-bit intermediates in 32 bits.
        noisy_add = op_type in _ADDS and (self._in_additions or (narrow and not scalar_operand))
        if op_type == "Mul" and all(map(_is_exact_product, outputs)):
            return outputs
        if op_type in _ELEMENTWISE or gradient or noisy_add or (op_type == "Cast" and narrow):
            return list(map(self._shake, outputs))
        return outputs

    def _shake(self, tensor: Tensor, terms: float = 1, least: float = 0.0) -> Tensor:
        """Disturbs the last bits of a tensor. `least` is the smallest relative disturbance for float32 values."""
        epsilon = EPSILON.get(tensor.dtype.name)
        if epsilon is None or not tensors.byte_size(tensor):
            return tensor
        array = tensors.host_view(tensor)
        # 16-bit sums are accumulated in 32 bits.
        size = max(epsilon, min(epsilon, EPSILON["float32"]) * math.sqrt(terms) / 4)
        if tensor.dtype == tf.float32:
            size = max(size, least)
        start = self._generator.integers(_POOL)
        factors = self._pool[start : start + array.size] * np.float32(size)
        if factors.size < array.size:
            factors = np.resize(np.roll(self._pool, start) * np.float32(size), array.size)
        wide = array.astype(np.float32) if array.itemsize == 2 else array
        # Each temporary is as large as the tensor, and they are most of what a disturbed run of a large model costs.
        with np.errstate(all="ignore"):
            shaken = wide * factors.reshape(array.shape)
            shaken += wide
            shaken = shaken.astype(array.dtype, copy=False)
            is_finite = np.isfinite(shaken)
        return tf.constant(shaken if is_finite.all() else np.where(is_finite, shaken, array), tensor.dtype)


@functools.cache
def _adds_many(op_type: str) -> bool:
    return any(part in op_type for part in _SUMMING)


def _is_whole(tensor: Tensor) -> bool:
    """Says whether the tensor holds no floats but small whole numbers."""
    if not tensor.dtype.is_floating:
        return not tensor.dtype.is_complex
    values = tensors.host_view(tensor).ravel()
    # The first few settle it for nearly every tensor.
    parts = (part.astype(np.float64) for part in (values[:16], values))
    return all(((np.abs(part) < _SMALL_WHOLE) & (part == np.rint(part))).all() for part in parts)


def _is_exact_product(tensor: Tensor) -> bool:
    """Says whether a product needed no rounding.

    A float32 product whose last bits are all zero was not rounded, as that of small whole numbers is not.
    """
    return tensor.dtype == tf.float32 and not (tensors.host_view(tensor).view(np.uint32) & _LAST_BITS).any()


def _terms(op_type: str, inputs: list[Tensor], output: Tensor) -> float:
    """Estimates how many numbers were added up for each element of the output."""
    sizes = [tensor.shape.num_elements() or 1 for tensor in inputs]
    produced = output.shape.num_elements() or 1
    if "MatMul" in op_type:
        return math.sqrt(sizes[0] * sizes[1] / produced)
    return max(sizes[0] if "Cum" in op_type else 1, max(sizes, default=1) / produced)
