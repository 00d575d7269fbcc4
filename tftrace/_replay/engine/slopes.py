"""Measures the slope of a value by finite differences, to hold a gradient against."""

from typing import Callable, NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor, Variable
from tftrace._replay.engine.kernels import TENSOR_FLOAT_EPSILON


class Precision(NamedTuple):
    """How finely a slope can be measured in one dtype."""

    # Relative to the size of the input.
    step: float
    # The disagreement that counts.
    tolerance: float


PRECISIONS = {"float64": Precision(1e-6, 1e-3), "float32": Precision(3e-3, 3e-2)}
_TENSOR_FLOAT = Precision(5e-2, 6e-2)


class Slopes(NamedTuple):
    """Along one direction: what the tape says, and what finite differences measure."""

    stated: float
    measured: float


def slope_mismatch(
    function: Callable[[Tensor], Tensor],
    point: Tensor,
    weights: Optional[np.ndarray] = None,
    source: Union[Tensor, Variable, None] = None,
    coarse_products: bool = False,
) -> Optional[Slopes]:
    """None unless the function is smooth at the point and its gradient is not its slope.

    `weights` say how much each element of the value counts. `source` is what to differentiate by, if not the point.
    """
    is_coarse = coarse_products and point.dtype == tf.float32
    step, tolerance = _TENSOR_FLOAT if is_coarse else PRECISIONS[point.dtype.name]
    generator = np.random.default_rng(0)
    with tf.GradientTape() as tape:
        tape.watch(point)
        value = function(point)
    if weights is None:
        # Small, so that a gradient which clips what it is given is not mistaken for a wrong one.
        weights = 1e-3 * generator.uniform(0.5, 1.5, value.shape)
        # Passing a gradient on where the value is flat, as through a clip, is a straight-through estimator.
        uneven = tf.cast(np.random.default_rng(1).uniform(0.5, 1, point.shape), point.dtype)
        weights = weights * (function(point + step * (tf.abs(point) + 1) * uneven) != value).numpy()
    gradient = tape.gradient(value, point if source is None else source, output_gradients=tf.cast(weights, value.dtype))
    if gradient is None or np.array_equal(value, point):
        # A gradient that is withheld, reversed or scaled around an identity is meant.
        return None
    stated = tensors.host_view(tf.convert_to_tensor(gradient)).astype(float)
    at, middle = tensors.host_view(point).astype(float), tensors.host_view(value).astype(float)
    size = step * np.maximum(np.abs(at), 1e-2 * np.abs(at).max(initial=0) or 1e-2)
    for signs in (np.where(stated < 0, -1, 1), generator.choice([-1, 1], at.shape)):
        direction = size * signs * generator.uniform(0.5, 1, at.shape)
        below = tensors.host_view(function(tf.cast(at - direction, point.dtype)))
        above = tensors.host_view(function(tf.cast(at + direction, point.dtype)))
        left, right = np.sum((middle - below) * weights), np.sum((above - middle) * weights)
        measured, claimed = (left + right) / 2, np.sum(stated * direction)
        scale = max(np.sum(np.abs(stated * direction)), abs(measured))
        rounding = 8 * np.finfo(below.dtype).eps * np.sum(np.abs(middle * weights))
        if is_coarse:
            # These errors are independent, and so mostly cancel in the sum.
            rounding += 8 * TENSOR_FLOAT_EPSILON * np.linalg.norm(middle * weights)
        # Unequal sides mean a kink.
        kink = 2 * abs(left - right)
        if measured and abs(measured - claimed) > tolerance * scale + kink + rounding:
            length = np.linalg.norm(direction) * np.abs(weights).mean()
            return Slopes(float(claimed / length), float(measured / length))
    return None
