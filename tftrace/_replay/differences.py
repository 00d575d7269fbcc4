"""Compares two outcomes, and tells rounding from divergence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Callable, Optional

import numpy as np

from tftrace._compat import tensors
from tftrace._log.evidence import Difference
from tftrace._replay.noise import EPSILON, Noise
from tftrace._replay.outcome import EFFECT, GRADIENT, LOSS, OUTPUT, VARIABLE, Outcome, Result

ERROR = "error"
_ORDER = (ERROR, OUTPUT, LOSS, GRADIENT, VARIABLE, EFFECT)
# Differences up to this many units in the last place of a result's largest value need no measurement.
_FLOOR_ULPS = 4
# How far above the measured noise a difference must be.
_MARGIN = 6
_NOISE_ULPS = (1, 2, 2, 3)


@dataclass(eq=False)
class Gap:
    """One result in which two outcomes differ."""

    name: str
    role: str
    first: Result
    second: Result
    # Infinite where the difference is not one of degree.
    size: float = np.inf
    scale: float = 0.0
    # For a variable: the key of its handle.
    handle: Optional[int] = None
    texts: Optional[tuple[str, str]] = None

    def difference(self) -> Difference:
        return Difference(self.name, *(self.texts or _excerpts(self.first.array, self.second.array)))

    @property
    def epsilon(self) -> float:
        return EPSILON.get(self.first.array.dtype.name, 0.0) if self.first.array is not None else 0.0


def all_gaps(first: Outcome, second: Outcome, names: dict[int, str], effects: bool = False) -> list[Gap]:
    """Every result that is not equal bit for bit, the most telling first."""
    if first.error or second.error:
        if first.error and second.error:
            return []
        texts = tuple(error_text(side.error) if side.error else "returns" for side in (first, second))
        return [Gap("the call", ERROR, Result(ERROR, None), Result(ERROR, None), texts=(texts[0], texts[1]))]
    gaps = []
    for name, handle, one, other in _pairs(first, second, names):
        size, scale = _distance(one.array, other.array)
        if size and (effects or one.role != EFFECT):
            gaps.append(Gap(name, one.role, one, other, size, scale, handle))
    return sorted(gaps, key=lambda gap: _ORDER.index(gap.role))


def above_floor(gaps: list[Gap]) -> list[Gap]:
    return [gap for gap in gaps if gap.size > _FLOOR_ULPS * gap.epsilon * gap.scale]


def beyond_rounding(gaps: list[Gap], clean: Outcome, noisy_run: Callable[[Noise, int], Outcome]) -> list[Gap]:
    """The gaps that are much larger than what disturbing every op's last bits does to the same result."""
    gaps = above_floor(gaps)
    for index, ulps in enumerate((*_NOISE_ULPS, _NOISE_ULPS[-1])):
        in_additions = index == len(_NOISE_ULPS)
        open_to_doubt = [gap for gap in gaps if gap.role != ERROR and _may_be_noise(gap, in_additions)]
        if not open_to_doubt:
            break
        noisy = noisy_run(Noise(index, ulps, in_additions), index)
        if noisy.error or noisy.stop:
            continue
        spread = {handle or name: (one, other) for name, handle, one, other in _pairs(clean, noisy, {})}
        for gap in open_to_doubt:
            pair = spread.get(gap.handle or gap.name)
            noise = _distance(pair[0].array, pair[1].array)[0] if pair else 0.0
            if noise and gap.size <= _MARGIN * noise and (np.isfinite(noise) or not np.isfinite(gap.size)):
                gaps.remove(gap)
    return gaps


def _may_be_noise(gap: Gap, in_additions: bool) -> bool:
    return not in_additions or gap.size <= np.sqrt(gap.epsilon) * gap.scale


def _pairs(
    first: Outcome, second: Outcome, names: dict[int, str]
) -> Iterator[tuple[str, Optional[int], Result, Result]]:
    for name, result in first.results.items():
        if name in second.results:
            yield name, None, result, second.results[name]
    for handle in {**first.written, **second.written}:
        before = (first.written.get(handle) or second.written[handle])[0]
        one, other = (side.written.get(handle, (before, before, None)) for side in (first, second))
        yield (
            f"{names.get(handle, 'a variable')} afterwards",
            handle,
            Result(VARIABLE, *one[1:]),
            Result(VARIABLE, *other[1:]),
        )


def _distance(first: Optional[np.ndarray], second: Optional[np.ndarray]) -> tuple[float, float]:
    """The largest difference and the largest value. A gradient of None counts as zeros."""
    if first is None or second is None:
        other = second if first is None else first
        return (0.0, 0.0) if other is None else _distance(np.zeros_like(other), other)
    if first.shape != second.shape:
        return np.inf, 0.0
    if first.dtype.kind in "OSU" or second.dtype.kind in "OSU":
        return (0.0 if np.array_equal(first, second) else np.inf), 0.0
    first, second = widened(first), widened(second)
    if np.array_equal(first, second):
        return 0.0, 0.0
    with np.errstate(all="ignore"):
        size, scale = np.abs(first - second).max(), max(np.abs(first).max(), np.abs(second).max())
        if np.isfinite(size) and np.isfinite(scale):
            return float(size), float(scale)
        finite = np.isfinite(first)
        if not np.array_equal(finite, np.isfinite(second)) or not np.array_equal(first[~finite], second[~finite], True):
            return np.inf, 0.0
    return _distance(first[finite], second[finite])


def widened(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "biu":
        return array.astype(np.float64)
    return array.astype(np.float32) if array.itemsize < 4 else array


def clearly_differ(first: np.ndarray, second: np.ndarray) -> bool:
    """A coarse test for intermediate values, used only to place a divergence that is already proven."""
    size, scale = _distance(first, second)
    return size > 4 * np.sqrt(EPSILON.get(first.dtype.name, 0.0)) * scale


def error_text(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and "[[" not in line[:4].strip()]
    message = lines[-1] if lines else ""
    while "}} " in message:
        message = message.split("}} ", 1)[1]
    return f"raises {type(error).__name__}: {message.split(' [Op:')[0][:200]}".rstrip(": ")


def _excerpts(first: Optional[np.ndarray], second: Optional[np.ndarray]) -> tuple[str, str]:
    """A few values from each, around the largest difference, with enough digits to show it."""
    if first is None or second is None:
        return excerpt(first), excerpt(second)
    if first.shape != second.shape:
        return f"shape {first.shape}", f"shape {second.shape}"
    if first.dtype.kind in "OSU" or second.dtype.kind in "OSU":
        apart = (first != second).ravel()
    else:
        with np.errstate(all="ignore"):
            one, other = widened(first).ravel(), widened(second).ravel()
            apart = np.where(np.isnan(one) & np.isnan(other) | (one == other), 0, np.abs(one - other))
    start = max(0, min(int(np.argmax(apart)), first.size - 4))
    texts = [(excerpt(first, start, digits), excerpt(second, start, digits)) for digits in (4, 7, 17)]
    return next((pair for pair in texts if pair[0] != pair[1]), texts[0])


def excerpt(array: Optional[np.ndarray], start: int = 0, digits: int = 4) -> str:
    if array is None:
        return "None"
    items = array.ravel()[start : start + 4]
    items = widened(items) if array.dtype.name in EPSILON else items
    text = " ".join(
        f"{item:.{digits}g}" if isinstance(item, (float, complex)) else repr(item)[:40] for item in items.tolist()
    )
    return text if not array.ndim else f"[{'... ' if start else ''}{text}{' ...' if start + 4 < array.size else ''}]"


def non_finite_word(values: Iterable[Any]) -> Optional[str]:
    """ "NaN" or "Inf" if any of the tensors or arrays holds one."""
    floats = [value for value in values if value.dtype.name in EPSILON]
    arrays = [widened(value if isinstance(value, np.ndarray) else tensors.host_view(value)) for value in floats]
    bad = [array for array in arrays if not np.isfinite(array).all()]
    return ("NaN" if any(np.isnan(array).any() for array in bad) else "Inf") if bad else None
