"""Pairs the variables and layers of two runs by value, name, role and shape."""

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
    """One run's variables in the order in which their layers ran, with a sketch of each by its key."""

    infos: Collection[VariableInfo]
    sketches: Mapping[int, np.ndarray]


def match_variables(candidate: Variables, reference: Variables) -> dict[int, int]:
    """The reference's key for each of the candidate's. The surest signs are tried first."""
    matched: dict[int, int] = {}

    def match_by(trait: Callable[[Variables, VariableInfo], Optional[Hashable]]) -> None:
        taken = set(matched.values())
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for info in reference.infos:
            if info.key not in taken:
                waiting[trait(reference, info), _form(info)].append(info.key)
        for info in candidate.infos:
            sign = None if info.key in matched else trait(candidate, info)
            if sign is not None and waiting[sign, _form(info)]:
                matched[info.key] = waiting[sign, _form(info)].popleft()

    match_by(_distinct_values)
    own_layers, other_layers = ({info.key: info.layer for info in each.infos} for each in (candidate, reference))
    layers = {own_layers[own]: other_layers[other] for own, other in matched.items()}
    match_by(lambda side, info: (layers.get(info.layer) if side is candidate else info.layer) or None)
    match_by(lambda _, info: tuple(map(without_number, re.split("[/#]", info.name)[-2:])))
    match_by(lambda _, info: without_number(info.name.rpartition("/")[2].partition("#")[0]))
    match_by(lambda _, info: True)
    return {info.key: matched[info.key] for info in candidate.infos if info.key in matched}


def in_order_of_making(infos: Collection[VariableInfo]) -> list[VariableInfo]:
    """Keras numbers the layers of one class as they are made, which need not be the order in which they run."""
    return sorted(infos, key=lambda info: [int(number) for number in re.findall(r"_(\d+)", info.layer)])


def _form(info: VariableInfo) -> tuple[int, ...]:
    return tuple(size for size in info.shape if size != 1)


def _distinct_values(side: Variables, info: VariableInfo) -> Optional[bytes]:
    sketch = side.sketches.get(info.key)
    return sketch.tobytes() if sketch is not None and is_distinctive(sketch) else None


def is_distinctive(sketch: np.ndarray) -> bool:
    """Zeros and ones tell no variable from another."""
    return len(np.unique(sketch)) >= min(max(sketch.size, 2), 3)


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
