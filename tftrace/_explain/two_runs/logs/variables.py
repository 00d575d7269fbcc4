"""Pairs the variables of two runs, and measures how far apart their values are."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Callable, NamedTuple, Optional

import numpy as np

from tftrace._explain.wording import without_number
from tftrace._log.comparison import VariableInfo

_FLOAT32_ULP = 1.2e-7


class Variables(NamedTuple):
    """Holds one run's variables in the order in which their layers ran, with a sketch of each by its key."""

    infos: Collection[VariableInfo]
    sketches: Mapping[int, np.ndarray]


@dataclass(frozen=True)
class VariableDistance:
    """Says how far apart two runs' samples of one variable are."""

    # Beyond float32's resolution.
    apart: float
    # From the start, in the run that moved further.
    moved: float
    # The largest difference that a good share of the values have, relative to `moved`. Rounding under Adam hits
    # only a few values.
    typical: float


@dataclass(frozen=True)
class WeightDistance:
    """Says how far apart two runs' weights are at one step, relative to how far they have moved."""

    overall: float
    # That of the variable which differs most.
    typical: float
    worst_key: int


def match_variables(candidate: Variables, reference: Variables) -> dict[int, int]:
    """Returns the reference's key for each of the candidate's.

    Variables of one shape are paired by their values first, then by their layers, then by their names, and last by
    their order.
    """
    matched: dict[int, int] = {}

    def match_by(trait: Callable[[Variables, VariableInfo], Optional[Hashable]]) -> None:
        taken = set(matched.values())
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for info in reference.infos:
            if info.key not in taken:
                waiting[trait(reference, info), _squeezed_shape(info)].append(info.key)
        for info in candidate.infos:
            sign = None if info.key in matched else trait(candidate, info)
            if sign is not None and waiting[sign, _squeezed_shape(info)]:
                matched[info.key] = waiting[sign, _squeezed_shape(info)].popleft()

    match_by(_distinct_values)
    own_layers = {info.key: info.layer for info in candidate.infos}
    other_layers = {info.key: info.layer for info in reference.infos}
    layers = {own_layers[own]: other_layers[other] for own, other in matched.items()}

    def reference_layer(side: Variables, info: VariableInfo) -> Optional[str]:
        """Returns the name that the reference has for the variable's layer, if that layer has been matched."""
        layer = layers.get(info.layer) if side is candidate else info.layer
        return layer or None

    match_by(reference_layer)
    match_by(_layer_and_role)
    match_by(_role)
    # What is left is paired by its shape alone.
    match_by(lambda side, info: True)
    return {info.key: matched[info.key] for info in candidate.infos if info.key in matched}


def _squeezed_shape(info: VariableInfo) -> tuple[int, ...]:
    return tuple(size for size in info.shape if size != 1)


def _distinct_values(side: Variables, info: VariableInfo) -> Optional[bytes]:
    sketch = side.sketches.get(info.key)
    return sketch.tobytes() if sketch is not None and is_distinctive(sketch) else None


def _layer_and_role(_: Variables, info: VariableInfo) -> tuple[str, ...]:
    return tuple(map(without_number, re.split("[/#]", info.name)[-2:]))


def _role(_: Variables, info: VariableInfo) -> str:
    """Returns the last part of the name, such as "kernel"."""
    last_part = info.name.rpartition("/")[2]
    return without_number(last_part.partition("#")[0])


def in_order_of_making(infos: Collection[VariableInfo]) -> list[VariableInfo]:
    """Sorts variables by when their layers were made.

    Keras numbers the layers of one class as they are made, which need not be the order in which they run.
    """
    return sorted(infos, key=lambda info: [int(number) for number in re.findall(r"_(\d+)", info.layer)])


def is_distinctive(sketch: np.ndarray) -> bool:
    """Tells whether a sketch can identify its variable. All zeros or all ones cannot."""
    return len(np.unique(sketch)) >= min(max(sketch.size, 2), 3)


def size(array: np.ndarray) -> float:
    """Returns the Euclidean norm of an array."""
    return float(np.linalg.norm(array.astype(np.float64).ravel()))


def distance(own: np.ndarray, other: np.ndarray) -> float:
    return size(own.astype(np.float64).ravel() - other.ravel())


def relative_distance(own: np.ndarray, other: np.ndarray) -> float:
    """Returns the distance between two arrays as a share of the larger one's norm."""
    return distance(own, other) / (max(size(own), size(other)) or 1.0)


def variable_distance(own: np.ndarray, other: np.ndarray, start: np.ndarray, steps: int) -> VariableDistance:
    """Measures two samples of a variable against each other, after `steps` steps from `start`."""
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
    """Sums up the distances of single variables, which are given by key."""
    apart = math.hypot(*(variable.apart for variable in variables.values()))
    moved = math.hypot(*(variable.moved for variable in variables.values()))
    worst = max(variables, key=lambda key: (variables[key].typical, variables[key].apart))
    return WeightDistance(apart / (moved or 1.0), variables[worst].typical, worst)
