"""How far apart two arrays are."""

import math
from dataclasses import dataclass

import numpy as np

_FLOAT32_ULP = 1.2e-7


def size(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.astype(np.float64).ravel()))


def distance(own: np.ndarray, other: np.ndarray) -> float:
    return size(own.astype(np.float64).ravel() - other.ravel())


def relative_distance(own: np.ndarray, other: np.ndarray) -> float:
    return distance(own, other) / (max(size(own), size(other)) or 1.0)


@dataclass(frozen=True)
class VariableDistance:
    """Two runs' samples of one variable, side by side."""

    # Beyond float32's resolution.
    apart: float
    # From the start, in the run that moved further.
    moved: float
    # The largest difference that a good share of the values have, relative to `moved`. Rounding under Adam hits
    # only a few values.
    typical: float


@dataclass(frozen=True)
class WeightDistance:
    """Two runs' weights at one step, side by side. Relative to how far the weights have moved."""

    overall: float
    # That of the variable which differs most.
    typical: float
    worst_key: int


def variable_distance(own: np.ndarray, other: np.ndarray, start: np.ndarray, steps: int) -> VariableDistance:
    if (np.isfinite(own) != np.isfinite(other)).any():
        return VariableDistance(1.0, 1.0, 1.0)
    finite = np.isfinite(own)
    if not finite.any():
        return VariableDistance(0.0, 0.0, 0.0)
    own, other, start = (array[finite].astype(np.float64) for array in (own, other, start))
    scale = math.sqrt(own.size)
    resolution = 2 * _FLOAT32_ULP * math.sqrt(steps + 1) * np.maximum(np.abs(other), size(other) / scale)
    apart = np.maximum(np.abs(own - other) - resolution, 0)
    moved = max(distance(own, start), distance(other, start))
    return VariableDistance(size(apart), moved, float(np.quantile(apart, 0.7)) * scale / (moved or 1.0))


def weight_distance(variables: dict[int, VariableDistance]) -> WeightDistance:
    apart = math.hypot(*(variable.apart for variable in variables.values()))
    moved = math.hypot(*(variable.moved for variable in variables.values()))
    worst = max(variables, key=lambda key: (variables[key].typical, variables[key].apart))
    return WeightDistance(apart / (moved or 1.0), variables[worst].typical, worst)
