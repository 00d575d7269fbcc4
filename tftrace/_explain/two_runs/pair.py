"""Two runs side by side, and how far apart their numbers are."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Optional

import numpy as np

from tftrace._explain.two_runs.matching import match_variables
from tftrace._explain.two_runs.run import Run, Sketches, Step
from tftrace._log.events import Event

# Relative differences up to this are rounding, in float32.
_ROUNDING = 1e-4
_HALF_PRECISION_ROUNDING = 3e-2
_FLOAT32_ULP = 1.2e-7
# A gradient this far below the largest is zero but for rounding, which Adam then turns into full-size steps.
_NOISE_GRADIENT = 1e-5


@dataclass(frozen=True)
class WeightGap:
    """Relative to how far the weights have moved."""

    overall: float
    # The largest difference that a good share of one variable's values have; rounding under Adam hits only a few.
    typical: float
    worst_key: int


class Pair:
    def __init__(self, candidate: list[Event], reference: list[Event], names: tuple[str, str]) -> None:
        self.candidate, self.reference = self.runs = Run(names[0], candidate), Run(names[1], reference)
        self.matched = match_variables(self.candidate, self.reference)
        self.both_move = self.candidate.moves == self.reference.moves
        common = sorted(self.candidate.steps.keys() & self.reference.steps.keys())
        self.indices = common if self.both_move else common[:1]

    def steps(self, index: int) -> tuple[Step, Step]:
        return self.candidate.steps[index], self.reference.steps[index]

    def sides(self, index: int) -> list[tuple[Run, Step, Run, Step]]:
        """Each run with its step, and then the other with its step."""
        own, other = self.steps(index)
        return [(self.candidate, own, self.reference, other), (self.reference, other, self.candidate, own)]

    @cached_property
    def tolerance(self) -> float:
        steps = self.steps(self.indices[0])
        halved = [any("16" in call.settings.get("compute_dtype", "") for call in step.layers) for step in steps]
        return _HALF_PRECISION_ROUNDING if all(halved) else _ROUNDING

    def close(self, own: Optional[float], other: Optional[float], slack: float = 1.0) -> bool:
        if own is None or other is None:
            return False
        if not (math.isfinite(own) and math.isfinite(other)):
            return not (math.isfinite(own) or math.isfinite(other))
        return abs(own - other) <= self.tolerance * slack * max(abs(own), abs(other))

    def same_fingerprint(self, own: np.ndarray, other: np.ndarray) -> bool:
        return own.shape == other.shape and distance(own, other) <= self.tolerance * size(other)

    def same_predictions(self, index: int) -> Optional[bool]:
        """None where they were not kept, or cannot be laid side by side."""
        own, other = ([out for batch in step.batches for out in batch.predictions] for step in self.steps(index))
        if not own or len(own) != len(other):
            return None
        return all(any(self.same_fingerprint(mine, theirs) for theirs in other) for mine in own)

    def norm_pairs(self, index: int) -> dict[int, tuple[float, float]]:
        own, other = (step.norms for step in self.steps(index))
        return {key: (own[key], other[self.matched[key]]) for key in own if self.matched.get(key) in other}

    def gradient_gaps(self, index: int, factor: float = 1.0) -> dict[int, float]:
        """For each variable, how far the candidate's gradient is from `factor` times the reference's."""
        pairs, (own, other) = self.norm_pairs(index), (step.tensors for step in self.steps(index))
        floor = 0.03 * max((norm for norm, _ in pairs.values() if math.isfinite(norm)), default=0.0)
        gaps = {}
        for key, (mine, theirs) in pairs.items():
            if not (math.isfinite(mine) and math.isfinite(theirs)):
                gaps[key] = float(math.isfinite(mine) or math.isfinite(theirs))
                continue
            apart = abs(mine - factor * theirs)
            if key in own and self.matched[key] in other and own[key].size == other[self.matched[key]].size:
                apart = distance(own[key], factor * other[self.matched[key]].astype(np.float64))
            gaps[key] = apart / (max(mine, factor * theirs, floor) or 1.0)
        return gaps

    def common_factor(self, index: int, ignored: frozenset[int] = frozenset()) -> Optional[float]:
        """The one number by which all the candidate's gradients are the reference's, if there is one."""
        pairs = [pair for key, pair in self.norm_pairs(index).items() if key not in ignored]
        mine, theirs = max(pairs, default=(0.0, 0.0))
        if not (0 < mine < math.inf and 0 < theirs < math.inf):
            return None
        gaps = self.gradient_gaps(index, mine / theirs)
        return mine / theirs if all(gaps[key] <= 10 * self.tolerance for key in gaps.keys() - ignored) else None

    @cached_property
    def weight_gaps(self) -> dict[int, WeightGap]:
        """By the index of the step that follows, wherever both runs sampled their weights after the start."""
        sampled = sorted(self.candidate.weights.keys() & self.reference.weights.keys() - {0})
        keys = [key for key in self.matched if not self.candidate.variables[key].is_state and key not in self._noise]
        gaps = {index: self.weight_gap(index, keys) for index in sampled if self.both_move and self.candidate.moves}
        return {index: gap for index, gap in gaps.items() if gap is not None}

    def differ(self, gap: WeightGap, slack: float = 1.0) -> bool:
        return gap.typical > self.tolerance * slack or gap.overall > min(0.3, 100 * self.tolerance)

    def weight_gap(self, index: int, keys: list[int]) -> Optional[WeightGap]:
        own, other, start = self.candidate.weights[index], self.reference.weights[index], self.reference.weights.get(0)
        measured = {}
        for key in keys:
            mine, theirs = self.sketches(key, own, other)
            if mine is not None and theirs is not None:
                first = (start or {}).get(self.matched[key], theirs * 0.99)
                measured[key] = _measure(mine, theirs, first if first.shape == theirs.shape else theirs, index)
        if not measured:
            return None
        apart, moved = (math.hypot(*(entry[at] for entry in measured.values())) for at in (0, 1))
        worst = max(measured, key=lambda key: measured[key][2:] + measured[key][:1])
        return WeightGap(apart / (moved or 1.0), measured[worst][2], worst)

    def sketches(self, key: int, own: Sketches, other: Sketches) -> tuple[Optional[np.ndarray], Optional[np.ndarray]]:
        mine, theirs = own.get(key), other.get(self.matched[key])
        return (
            (mine, theirs) if mine is not None and theirs is not None and mine.shape == theirs.shape else (None, None)
        )

    def changes(self, key: int, first: int, last: int) -> Optional[tuple[np.ndarray, np.ndarray]]:
        """How each run changed a variable between two samples."""
        ends = [self.sketches(key, *(run.weights.get(index, {}) for run in self.runs)) for index in (first, last)]
        (own_before, other_before), (own, other) = ends
        if own is None or other is None or own_before is None or other_before is None:
            return None
        return own.astype(np.float64) - own_before, other.astype(np.float64) - other_before

    @cached_property
    def _noise(self) -> set[int]:
        peaks: dict[int, float] = {}
        for index in self.indices[:8]:
            for key, pair in self.norm_pairs(index).items():
                peaks[key] = max(peaks.get(key, 0.0), *pair)
        limit = _NOISE_GRADIENT * self.tolerance / _ROUNDING * max(filter(math.isfinite, peaks.values()), default=0.0)
        return {key for key, peak in peaks.items() if 0 < peak < limit}


def _measure(own: np.ndarray, other: np.ndarray, start: np.ndarray, steps: int) -> tuple[float, float, float]:
    """How far apart two samples are beyond float32's resolution, how far they moved, and their typical gap."""
    finite = np.isfinite(own) & np.isfinite(other)
    if (np.isfinite(own) != np.isfinite(other)).any():
        return 1.0, 1.0, 1.0
    if not finite.any():
        return 0.0, 0.0, 0.0
    own, other, start = (array[finite].astype(np.float64) for array in (own, other, start))
    scale = math.sqrt(own.size)
    resolution = 2 * _FLOAT32_ULP * math.sqrt(steps + 1) * np.maximum(np.abs(other), size(other) / scale)
    apart = np.maximum(np.abs(own - other) - resolution, 0)
    moved = max(distance(own, start), distance(other, start))
    return size(apart), moved, float(np.quantile(apart, 0.7)) * scale / (moved or 1.0)


def size(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.astype(np.float64).ravel()))


def distance(own: np.ndarray, other: np.ndarray) -> float:
    return size(own.astype(np.float64).ravel() - other.ravel())
