"""Compares two outcomes, and tells rounding from divergence."""

import dataclasses
import math
import re
import textwrap
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Callable, Optional, Union

import numpy as np

from tftrace._compat.aliases import TensorKey
from tftrace._log.evidence import Difference
from tftrace._log.trace_problems import gist, without_keras_arguments
from tftrace._replay.arrays import EPSILON, distance, excerpts
from tftrace._replay.limits import Stop
from tftrace._replay.ops.kernels import Noise
from tftrace._replay.outcomes.outcome import Compact, Outcome, Result, ResultRole, Written, aligned, unchanged

# Differences up to this many units in the last place of a result's largest value need no measurement.
_FLOOR_ULPS = 4
# A compiler that fuses ops may change this share of a float32 result, or of a variable's update, whatever the noise.
_COMPILERS_SHARE = 1e-5
# How far above the measured noise a difference must be.
_MARGIN = 6
# The runs that measure rounding: (how many units in the last place are disturbed, whether additions are too).
_NOISE_LEVELS = ((1, False), (2, False), (2, False), (3, False), (3, True))
# What XLA adds to an error's own words.
_STACK_OF_AN_OP = r"The op is created at:|Stack trace for op definition:"
_NAME_OF_A_COMPILED_GRAPH = r" when trying to compile graph \S+"

# A result's name, or for a variable the key of its handle.
ResultName = Union[str, TensorKey]
# For each level of noise that has been run, how far it moved each result.
Spreads = dict[int, dict[ResultName, float]]


@dataclass(frozen=True, eq=False)
class Mismatch:
    """One result in which two outcomes differ. The first of the two is the eager one, or stands for it."""

    id: ResultName
    name: str
    first: Result
    second: Result
    # The largest difference, which is infinite where it is not one of degree, and the largest value.
    size: float = np.inf
    scale: float = 0.0
    # Where one of the two raised: what each did.
    texts: Optional[tuple[str, str]] = None

    @property
    def role(self) -> ResultRole:
        return self.first.role

    @property
    def epsilon(self) -> float:
        return 0.0 if self.first.array is None else EPSILON.get(self.first.array.dtype.name, 0.0)

    def difference(self) -> Difference:
        return Difference(self.name, *(self.texts or excerpts(self.first.array, self.second.array)))

    def swapped(self) -> "Mismatch":
        texts = None if self.texts is None else (self.texts[1], self.texts[0])
        return dataclasses.replace(self, first=self.second, second=self.first, texts=texts)

    def key_in(self, outcome: Outcome) -> Optional[TensorKey]:
        """Returns the key under which the log of another run knows this result."""
        found = outcome.results.get(self.id) if isinstance(self.id, str) else outcome.written.get(self.id)
        return None if found is None else found.key


def mismatches(
    first: Outcome, second: Outcome, names: Mapping[TensorKey, str], effects: bool = False
) -> list[Mismatch]:
    """Returns every result that is not equal bit for bit, the most telling first."""
    if first.error and second.error:
        return []
    if first.error or second.error:
        nothing = Result(ResultRole.ERROR, None)
        return [Mismatch("the call", "the call", nothing, nothing, texts=(_ending(first), _ending(second)))]
    found = []
    for result_id, one, other in _pairs(first, second):
        size, scale = distance(one.array, other.array)
        if size and (effects or one.role is not ResultRole.EFFECT):
            name = result_id if isinstance(result_id, str) else f"{names.get(result_id, 'a variable')} afterwards"
            found.append(Mismatch(result_id, name, one, other, size, scale))
    return sorted(found, key=lambda mismatch: mismatch.role)


def above_floor(found: list[Mismatch]) -> list[Mismatch]:
    """Leaves out the differences that are too small to need a measurement of rounding."""
    return [mismatch for mismatch in found if mismatch.size > _FLOOR_ULPS * mismatch.epsilon * mismatch.scale]


def size_in(result: Mismatch, first: Outcome, second: Outcome) -> float:
    """Returns how far two other outcomes are apart in the same result."""
    for mismatch in mismatches(first, second, {}, effects=True):
        if mismatch.id == result.id or mismatch.role is ResultRole.ERROR:
            return mismatch.size
    return 0.0


class Reference:
    """The outcome that others are held against, and how far rounding alone can move each of its results."""

    def __init__(
        self,
        outcome: Outcome,
        names: Mapping[TensorKey, str],
        run_with_noise: Callable[[Noise], Outcome],
        spreads: Spreads,
        coarse_products: bool,
        for_compilers: bool,
    ) -> None:
        """All references for one outcome share their `spreads`, so that each level of noise is run once."""
        self._for_compilers = for_compilers
        self.outcome = outcome
        self._names, self._run_with_noise = names, run_with_noise
        self._coarse_products = coarse_products
        self._spreads = spreads
        self._compared: weakref.WeakKeyDictionary[Outcome, list[Mismatch]] = weakref.WeakKeyDictionary()

    def inexact(self, other: Outcome) -> list[Mismatch]:
        """Returns the results of another outcome that are not equal bit for bit. Each outcome is compared only once."""
        if other not in self._compared:
            self._compared[other] = mismatches(other, self.outcome, self._names)
        return self._compared[other]

    def mismatches(self, other: Outcome) -> list[Mismatch]:
        return self.beyond_rounding(self.inexact(other))

    def from_real(self, replayed: Outcome, real: Outcome) -> list[Mismatch]:
        """Returns the results in which a replay does not give what the recorded call returned."""
        found = mismatches(replayed, real, self._names)
        return self.beyond_rounding([mismatch for mismatch in found if mismatch.role is not ResultRole.VARIABLE])

    def beyond_rounding(self, found: list[Mismatch]) -> list[Mismatch]:
        """Keeps the differences that are much larger than what disturbing every op's last bits causes."""
        found = [mismatch for mismatch in above_floor(found) if mismatch.size > self._compilers_slack(mismatch)]
        is_measured = False
        for level, (_, in_additions) in enumerate(_NOISE_LEVELS):
            doubtful = [mismatch for mismatch in found if _may_be_rounding(mismatch, in_additions)]
            if not doubtful:
                break
            spread = self._spread(level)
            is_measured |= bool(spread)
            explained = [mismatch for mismatch in doubtful if _is_within(mismatch, spread.get(mismatch.id, 0.0))]
            found = [mismatch for mismatch in found if mismatch not in explained]
        if found and not is_measured and all(_may_be_rounding(mismatch, in_additions=True) for mismatch in found):
            raise Stop("its results differ a little, and it fails when it is run again to measure its rounding")
        return found

    def agrees(self, other: Outcome) -> bool:
        """Says whether another run agrees within rounding.

        A run that was stopped has few results, or none, and so must not pass for agreement.
        """
        return other.stop is None and not self.mismatches(other)

    def _compilers_slack(self, mismatch: Mismatch) -> float:
        if not self._for_compilers or mismatch.role is ResultRole.ERROR:
            return 0.0
        scale = mismatch.scale
        if not isinstance(mismatch.id, str):
            written = self.outcome.written.get(mismatch.id)
            scale = min(scale, _change(written)) if written else 0.0
        return _COMPILERS_SHARE * min(1.0, mismatch.epsilon / EPSILON["float32"]) * scale

    def _spread(self, level: int) -> dict[ResultName, float]:
        if level not in self._spreads:
            noisy = self._run_with_noise(Noise(level, *_NOISE_LEVELS[level], self._coarse_products))
            pairs = () if noisy.error or noisy.stop else _pairs(self.outcome, noisy)
            self._spreads[level] = {at: distance(one.array, other.array)[0] for at, one, other in pairs}
        return self._spreads[level]


def stop_for(words: str, error: Optional[BaseException]) -> Stop:
    """Makes a stop that quotes an error. `words` lead up to "raises", and the error's name and message follow."""
    return Stop(f"{words} raises {type(error).__name__}", detail="" if error is None else _message_of(error))


def _error_text(error: BaseException) -> str:
    """Describes an error in one line."""
    return f"raises {type(error).__name__}: {_message_of(error)}".rstrip(": ")


def _message_of(error: BaseException) -> str:
    """Returns the last line of the message, without the frames and the names of nodes that are put around it."""
    text = re.sub(_NAME_OF_A_COMPILED_GRAPH, "", re.split(_STACK_OF_AN_OP, without_keras_arguments(str(error)))[0])
    lines = [line.strip() for line in text.splitlines()]
    own = [line for line in lines if line and not line.startswith(("[[", "tf2xla conversion"))]
    message = gist(own[-1]).rsplit("}} ", 1)[-1].split(" [Op:")[0] if own else ""
    return textwrap.shorten(message, 200, placeholder=" ...")


def _ending(outcome: Outcome) -> str:
    return _error_text(outcome.error) if outcome.error else "returns"


def _may_be_rounding(mismatch: Mismatch, in_additions: bool) -> bool:
    if mismatch.role is ResultRole.ERROR:
        return False
    return not in_additions or mismatch.size <= math.sqrt(mismatch.epsilon) * mismatch.scale


def _is_within(mismatch: Mismatch, noise: float) -> bool:
    if not np.isfinite(noise):
        return not np.isfinite(mismatch.size)
    return mismatch.size <= _MARGIN * noise


def _change(written: Written) -> float:
    before, after = aligned(unchanged(written.before, written.after), written.after)
    return distance(before.array, after.array)[0]


def _pairs(first: Outcome, second: Outcome) -> Iterator[tuple[ResultName, Result, Result]]:
    # Gradients are paired by their order. Eager code does not see those inside a function that it calls as a graph.
    counts = {sum(result.role is ResultRole.LOSS for result in each.results.values()) for each in (first, second)}
    unpaired = () if len(counts) == 1 else (ResultRole.LOSS, ResultRole.GRADIENT)
    for name, result in first.results.items():
        if name in second.results and result.role not in unpaired:
            yield name, *_in_one_form(result, second.results[name])
    for handle, written in {**first.written, **second.written}.items():
        if handle in first.ops.pipeline_variables or handle in second.ops.pipeline_variables:
            continue
        untouched = Written(written.before, unchanged(written.before, written.after), None)
        sides = first.written.get(handle, untouched), second.written.get(handle, untouched)
        one, other = (Result(ResultRole.VARIABLE, side.after.array, side.key, form=side.after.form) for side in sides)
        yield handle, *_in_one_form(one, other)


def _in_one_form(one: Result, other: Result) -> tuple[Result, Result]:
    if one.array is None or other.array is None:
        return one, other
    first, second = aligned(Compact(one.array, one.form), Compact(other.array, other.form))
    return one._replace(array=first.array, form=first.form), other._replace(array=second.array, form=second.form)
