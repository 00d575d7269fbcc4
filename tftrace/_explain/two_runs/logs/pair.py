"""Lays two runs side by side, step for step, and measures how far apart their numbers are."""

import math
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Callable, NamedTuple, Optional

import numpy as np

from tftrace._explain.finding import NumbersRow
from tftrace._explain.two_runs.logs.steps import LoggedStep, Sketches, TrainingRun
from tftrace._explain.two_runs.logs.variables import (
    Variables,
    WeightDistance,
    distance,
    is_distinctive,
    match_variables,
    size,
    variable_distance,
    weight_distance,
)
from tftrace._explain.wording import count, percent, short_name
from tftrace._log.comparison import Batch, Fit, KeptStep, VariableInfo, Weights
from tftrace._log.events import Event, Gradient, Location, Unchecked, Update
from tftrace._log.inference import Inference, Reported

# Relative differences up to this are rounding, in float32.
_ROUNDING = 1e-4
_HALF_PRECISION_ROUNDING = 3e-2
# A gradient this far below the largest is zero but for rounding, which Adam then turns into full-size steps.
_NOISE_GRADIENT = 1e-5
# The candidate's array, and the reference's.
Arrays = tuple[np.ndarray, np.ndarray]
_MOST_RESTORES = 16
_SAME_NUMBER = 1e-6
_OF_A_STEP = (Batch, Gradient, Inference, KeptStep, Reported, Update, Weights)


class Side(NamedTuple):
    """Shows one step from the point of view of one of the two runs."""

    run: TrainingRun
    step: LoggedStep
    other: TrainingRun
    other_step: LoggedStep

    @property
    def opposite(self) -> "Side":
        return Side(self.other, self.other_step, self.run, self.step)

    @property
    def fit(self) -> Optional[Fit]:
        return self.run.fit_at(self.step)

    @property
    def batches_from(self) -> tuple[Location, ...]:
        """Returns the lines at which the user's generator hands batches to `fit`."""
        return self.fit.batches_from if self.fit else ()

    def fit_argument(self, name: str) -> Optional[str]:
        return self.run.fit_argument(self.step, name)


class RunPair:
    """Holds two runs with their steps aligned and their variables matched, for the length of one explanation.

    Variables go by the candidate's keys, and whatever comes in twos has the candidate first.
    """

    def __init__(
        self,
        candidate: list[Event],
        reference: list[Event],
        names: tuple[str, str],
        ordered: Callable[[Collection[VariableInfo]], Collection[VariableInfo]] = list,
    ) -> None:
        """Reads and aligns the two logs.

        `ordered` sorts the variables, which come as their layers ran. It decides between those that nothing else tells
        apart.
        """
        own, other = TrainingRun(names[0], candidate), TrainingRun(names[1], reference)
        own = _aligned(own, other)
        if not min(own.steps, default=0):
            other = _aligned(other, own)
        self.candidate, self.reference = _without_trial(own, other), _without_trial(other, own)
        self.names = names
        self.runs = self.candidate, self.reference
        self._first_common = max(min(run.steps, default=0) for run in self.runs)
        mine, theirs = (
            Variables(ordered(run.variables.values()), run.weights.get(self._first_common, {})) for run in self.runs
        )
        # The reference's key for each of the candidate's.
        self.matched = match_variables(mine, theirs)
        # False where only one run updates its weights. Then only the first step can be compared.
        self.move_alike = self.candidate.moves == self.reference.moves
        common = sorted(self.candidate.steps.keys() & self.reference.steps.keys())
        self.indices = common if self.move_alike else common[:1]

    def matched_in_steps(self, own: int, other: int) -> dict[int, int]:
        """Returns `matched` by the keys that the variables really had in a step of each run."""
        mine, theirs = self.candidate.own_keys_at(own), self.reference.own_keys_at(other)
        return {mine.get(key, key): theirs.get(partner, partner) for key, partner in self.matched.items()}

    def both_have(self, index: int) -> bool:
        return index in self.candidate.steps and index in self.reference.steps

    def both_kept_batches(self, index: int) -> bool:
        return all(step.batches for step in self.steps(index))

    def steps(self, index: int) -> tuple[LoggedStep, LoggedStep]:
        return self.candidate.steps[index], self.reference.steps[index]

    def common_parts(self, index: int) -> tuple[LoggedStep, LoggedStep]:
        """Returns both steps without the gradients of a model that only one run trains in this step."""
        own, other = self.steps(index)
        if len(own.parts) == len(other.parts) or own.is_split or other.is_split:
            return own, other
        mine, theirs = own.trained, other.trained
        shared = {key: partner for key, partner in self.matched.items() if key in mine and partner in theirs}
        own_parts = [part for part in own.parts if not shared.keys().isdisjoint(part.keys.values())]
        other_parts = [part for part in other.parts if not set(shared.values()).isdisjoint(part.keys.values())]
        if not own_parts or not other_parts:
            return own, other
        return LoggedStep(index, own_parts, own.updates), LoggedStep(index, other_parts, other.updates)

    def sides(self, index: int) -> tuple[Side, Side]:
        side = Side(self.candidate, self.candidate.steps[index], self.reference, self.reference.steps[index])
        return side, side.opposite

    def update_pairs(self, index: int) -> list[tuple[Update, Update]]:
        """Pairs each of the candidate's updates with the reference's update of the same variables."""
        own, other = self.steps(index)
        if len(own.updates) == 1 == len(other.updates):
            return [(own.updates[0], other.updates[0])]
        mine, theirs = _updates_by_variable(own), _updates_by_variable(other)
        found = {}
        for key, partner in self.matched.items():
            if key in mine and partner in theirs:
                found[id(mine[key]), id(theirs[partner])] = mine[key], theirs[partner]
        return list(found.values())

    @cached_property
    def trainable_keys(self) -> list[int]:
        return [key for key in self.matched if not self.candidate.variables[key].is_state]

    @property
    def span(self) -> str:
        """Names the steps that both runs have, in words."""
        first, last = self.indices[0], self.indices[-1]
        return f"steps {first:,} to {last:,}" if first else count(last + 1, "step")

    @cached_property
    def shorter(self) -> Optional[TrainingRun]:
        """Returns the run that ends its training first, if one does."""
        if not self.indices or not self.move_alike or max(self.candidate.steps) == max(self.reference.steps):
            return None
        return min(self.runs, key=lambda run: max(run.steps))

    @cached_property
    def start_alike(self) -> bool:
        return self._have_equal_samples(self.trainable_keys, self._first_common)

    @cached_property
    def are_identical(self) -> bool:
        """Tells whether every variable ends the same to the last bit, so that no replay could find anything."""
        end_alike = self._have_equal_samples(self.matched, self.indices[-1] + 1)
        return self.start_alike and end_alike and self.candidate.moves and self.reference.moves

    def _have_equal_samples(self, keys: Iterable[int], index: int) -> bool:
        samples = (self.samples(key, index) for key in keys)
        return all(both is not None and np.array_equal(*both) for both in samples)

    @property
    def is_coarse(self) -> bool:
        """Tells whether the runs compute in 16 bits, and so have a wide tolerance."""
        return self.tolerance > _ROUNDING

    @cached_property
    def tolerance(self) -> float:
        steps = self.steps(self.indices[0])
        return _HALF_PRECISION_ROUNDING if all(map(_computes_in_16_bits, steps)) else _ROUNDING

    def close(self, own: Optional[float], other: Optional[float], slack: float = 1.0) -> bool:
        """Tells whether two numbers are within `slack` times the tolerance."""
        if own is None or other is None:
            return False
        if not (math.isfinite(own) and math.isfinite(other)):
            return not (math.isfinite(own) or math.isfinite(other))
        return abs(own - other) <= self.tolerance * slack * max(abs(own), abs(other))

    def same_fingerprint(self, own: np.ndarray, other: np.ndarray) -> bool:
        return own.shape == other.shape and distance(own, other) <= self.tolerance * size(other)

    def same_predictions(self, index: int) -> Optional[bool]:
        """Tells whether a step's predictions agree. It is None where they were not kept, or cannot be paired."""
        own, other = (step.predictions for step in self.steps(index))
        if not own or len(own) != len(other):
            return None
        return all(any(self.same_fingerprint(mine, theirs) for theirs in other) for mine in own)

    def norm_pairs(self, index: int) -> dict[int, tuple[float, float]]:
        """Returns both runs' gradient norms at a step, by variable."""
        own, other = (step.norms for step in self.steps(index))
        return {key: (own[key], other[self.matched[key]]) for key in own if self.matched.get(key) in other}

    def whole_gradients(self, index: int, key: int) -> Optional[Arrays]:
        own_step, other_step = self.steps(index)
        own, other = own_step.tensors.get(key), other_step.tensors.get(self.matched[key])
        if own is None or other is None or own.size != other.size:
            return None
        return own, other

    def gradient_distances(self, index: int, factor: float = 1.0) -> dict[int, float]:
        """Returns for each variable how far the candidate's gradient is from `factor` times the reference's."""
        pairs = self.norm_pairs(index)
        floor = 0.03 * max((norm for norm, _ in pairs.values() if math.isfinite(norm)), default=0.0)
        distances = {}
        for key, (mine, theirs) in pairs.items():
            if not (math.isfinite(mine) and math.isfinite(theirs)):
                distances[key] = float(math.isfinite(mine) or math.isfinite(theirs))
                continue
            whole = self.whole_gradients(index, key)
            if whole is None:
                apart = abs(mine - factor * theirs)
            else:
                apart = distance(whole[0], factor * whole[1].astype(np.float64))
            distances[key] = apart / (max(mine, factor * theirs, floor) or 1.0)
        return distances

    def common_factor(self, index: int, ignored: frozenset[int] = frozenset()) -> Optional[float]:
        """Returns the one factor between all the candidate's gradients and the reference's, if there is one."""
        pairs = [pair for key, pair in self.norm_pairs(index).items() if key not in ignored]
        mine, theirs = max(pairs, default=(0.0, 0.0))
        if not (0 < mine < math.inf and 0 < theirs < math.inf):
            return None
        distances = self.gradient_distances(index, mine / theirs)
        fits = all(distances[key] <= 10 * self.tolerance for key in distances.keys() - ignored)
        return mine / theirs if fits else None

    def rate_ratio(self, index: int) -> Optional[float]:
        """Returns the candidate's learning rate over the reference's."""
        for own, other in self.update_pairs(index):
            if own.learning_rate and other.learning_rate:
                return own.learning_rate / other.learning_rate
        return None

    def update_ratio(self, index: int) -> Optional[float]:
        """Returns the one factor between the candidate's change of the weights and the reference's, if there is one."""
        changes = list(filter(None, (self.changes(key, index) for key in self.trainable_keys)))
        if not changes:
            return None
        own, other = (np.concatenate(side) for side in zip(*changes))
        ratio = float(own @ other / (other @ other)) if other.any() else 0.0
        return ratio if ratio and distance(own, ratio * other) < 0.01 * size(own) else None

    @cached_property
    def weight_distances(self) -> dict[int, WeightDistance]:
        """Measures the weights wherever both runs sampled them after the start, by the step that follows."""
        if not (self.candidate.moves and self.reference.moves):
            return {}
        sampled = sorted(self.candidate.weights.keys() & self.reference.weights.keys() - {0})
        keys = [key for key in self.trainable_keys if key not in self._moved_by_rounding]
        distances = {index: self.weight_distance(index, keys) for index in sampled}
        return {index: found for index, found in distances.items() if found is not None}

    def differ(self, weights: WeightDistance, slack: float = 1.0) -> bool:
        """Tells whether weights are further apart than rounding explains."""
        return weights.typical > self.tolerance * slack or weights.overall > min(0.3, 100 * self.tolerance)

    def weight_distance(self, index: int, keys: list[int]) -> Optional[WeightDistance]:
        starts = self.reference.weights.get(0, {})
        measured = {}
        for key in keys:
            samples = self.samples(key, index)
            if samples is None:
                continue
            mine, theirs = samples
            # Without the starting values, the weights are taken to have moved by a hundredth.
            start = starts.get(self.matched[key], theirs * 0.99)
            measured[key] = variable_distance(mine, theirs, start if start.shape == theirs.shape else theirs, index)
        return weight_distance(measured) if measured else None

    def samples(self, key: int, index: int) -> Optional[Arrays]:
        """Returns both runs' samples of a variable before a step."""
        mine = self.candidate.weights.get(index, {}).get(key)
        theirs = self.reference.weights.get(index, {}).get(self.matched[key])
        if mine is None or theirs is None or mine.shape != theirs.shape:
            return None
        return mine, theirs

    def changes(self, key: int, index: int) -> Optional[Arrays]:
        """Returns how each run changed a variable in a step."""
        before, after = self.samples(key, index), self.samples(key, index + 1)
        if before is None or after is None:
            return None
        return after[0].astype(np.float64) - before[0], after[1].astype(np.float64) - before[1]

    @cached_property
    def _moved_by_rounding(self) -> set[int]:
        """Returns the variables whose gradient is zero but for rounding."""
        peaks: dict[int, float] = {}
        for index in self.indices[:8]:
            for key, pair in self.norm_pairs(index).items():
                peaks[key] = max(peaks.get(key, 0.0), *pair)
        largest = max(filter(math.isfinite, peaks.values()), default=0.0)
        limit = _NOISE_GRADIENT * self.tolerance / _ROUNDING * largest
        return {key for key, peak in peaks.items() if 0 < peak < limit}


def _aligned(run: TrainingRun, other: TrainingRun) -> TrainingRun:
    """Numbers the steps of a resumed run as the uninterrupted run numbers them."""
    if not run.steps or not other.steps:
        return run
    first = _first_index(run, other)
    if first:
        run = run.renumbered(0, first)
    for _ in range(_MOST_RESTORES):
        # A job that dies between two saves takes some steps again.
        going_back = next(filter(None, (_step_back(run, other, index) for index in run.restores)), None)
        if going_back is None:
            break
        run = run.renumbered(*going_back)
    return run


def _first_index(run: TrainingRun, other: TrainingRun) -> Optional[int]:
    """Returns the other run's step at which this one begins, or None if it does not resume."""
    step = run.steps[0]
    by_count = next((index for index, each in other.steps.items() if each.count == step.count), None)
    is_restored = 0 in run.restores or _first_epoch(run) > _first_epoch(other)
    if not is_restored and not (step.count and by_count):
        return None
    by_values = _index_of_weights(run.weights.get(0, {}), other)
    if by_values is None:
        by_values = next((index for index, each in other.steps.items() if _have_the_same_numbers(step, each)), None)
    if not is_restored:
        # The restore came before the block. A model that was merely trained before it goes on for longer.
        return by_count if by_values == by_count == max(other.steps) - max(run.steps) else None
    if by_values is not None:
        return by_values
    return by_count if step.count and by_count else _index_of_epoch(_first_epoch(run), other)


def _first_epoch(run: TrainingRun) -> int:
    text = run.fit_argument(run.steps[min(run.steps)], "initial_epoch") or ""
    return int(text) if text.isdecimal() else 0


def _index_of_weights(sample: Sketches, run: TrainingRun) -> Optional[int]:
    """Returns the first of the run's steps before which the most of these values are found."""
    wanted = {sketch.tobytes() for sketch in sample.values() if is_distinctive(sketch)}
    found = {}
    for index in sorted(run.weights):
        found[index] = {sketch.tobytes() for sketch in run.weights[index].values()}
    # The weights of a frozen layer fit every step.
    unchanging = set.intersection(*found.values()) if len(found) > 1 else set()
    counts = {index: len(wanted & each - unchanging) for index, each in found.items() if index in run.steps}
    best = max(counts, key=counts.__getitem__, default=None)
    return best if best is not None and counts[best] else None


def _have_the_same_numbers(own: LoggedStep, other: LoggedStep) -> bool:
    mine = [own.loss, *sorted(own.norms.values())]
    theirs = [other.loss, *sorted(other.norms.values())]
    if not own.loss or not other.loss or len(mine) != len(theirs):
        return False
    return all(math.isclose(a or 0.0, b or 0.0, rel_tol=_SAME_NUMBER) for a, b in zip(mine, theirs))


def _index_of_epoch(epoch: int, run: TrainingRun) -> Optional[int]:
    ends = [event for event in run.of(Reported) if event.inference is None and event.metric is None]
    finished = epoch - _first_epoch(run)
    if not 0 < finished <= len(ends):
        return None
    index = run.steps_before(ends[finished - 1].step, ends[finished - 1].order)
    return index if index in run.steps else None


def _step_back(run: TrainingRun, other: TrainingRun, index: int) -> Optional[tuple[int, int]]:
    """Returns (index, earlier index) if the restore before this step went back to the weights of an earlier one.

    That counts only where it brings the runs' lengths closer. Otherwise the old file is the fault itself.
    """
    earlier = _index_of_weights(run.weights.get(index, {}), run) if index > min(run.steps) else None
    extra = max(run.steps) - max(other.steps)
    if not earlier or abs(extra - (index - earlier)) >= abs(extra):
        return None
    return index, earlier


def _without_trial(run: TrainingRun, other: TrainingRun) -> TrainingRun:
    """Leaves out first steps that the run then undoes, as a search for a learning rate or a warm-up does.

    That counts only where it brings the runs' lengths closer. Otherwise going back to the start is the fault itself.
    """
    if not run.steps or not other.steps:
        return run
    extra = max(run.steps) - max(other.steps)
    restarts = [index for index in run.weights if 0 < index < 2 * extra and _starts_again(run, index)]
    if not restarts:
        return run
    first = min(restarts, key=lambda index: abs(index - extra))
    before = run.steps[first - 1]
    end = max(event.order for event in (before.parts[-1].gradient, *before.updates))
    kept = [event for event in run.events if event.order > end or not isinstance(event, _OF_A_STEP)]
    notice = Unchecked(f"the first {first} steps" if first > 1 else "the first step", "the weights were then put back")
    return TrainingRun(run.name, [*kept, notice])


def _starts_again(run: TrainingRun, index: int) -> bool:
    if index not in run.steps or index - 1 not in run.steps or not run.has_same_weights_at(0, index):
        return False
    return _changes_weights(run.steps[index - 1])


def _changes_weights(step: LoggedStep) -> bool:
    """Tells whether a step moves the weights. A warm-up's rate may be 0, and a loss scaler skips an overflow."""
    norms = [norm for part in step.parts for norm in part.gradient.norms.values() if norm is not None]
    return any(update.learning_rate for update in step.updates) and 0 < sum(norms) < math.inf


def _updates_by_variable(step: LoggedStep) -> dict[int, Update]:
    found: dict[int, Update] = {}
    for update in step.updates:
        for part in step.parts:
            found.update((part.keys[name], update) for name in update.optimizer.variables if name in part.keys)
    return found


def _computes_in_16_bits(step: LoggedStep) -> bool:
    return any("16" in call.settings.get("compute_dtype", "") for call in step.layers)


def step_numbers(pair: RunPair, index: int) -> list[NumbersRow]:
    """Returns both losses and the gradient that differs most, for the numbers of a finding."""
    own, other = pair.steps(index)
    rows = []
    if own.loss is not None and other.loss is not None:
        rows.append(_numbers_row(pair, "loss", own.loss, other.loss))
    distances = pair.gradient_distances(index)
    if distances:
        key = max(distances, key=distances.__getitem__)
        name = short_name(pair.candidate.variables[key])
        rows.append(_numbers_row(pair, f"gradient norm of {name}", *pair.norm_pairs(index)[key]))
    return rows


def _numbers_row(pair: RunPair, what: str, own: float, other: float) -> NumbersRow:
    return what, f"{pair.candidate.name} {own:.6g}", f"{pair.reference.name} {other:.6g}"


def effect_on_gradients(pair: RunPair, index: int) -> str:
    """Says for a proof how far a step's gradients differ. It is empty where they do not."""
    apart = max(pair.gradient_distances(index).values(), default=0.0)
    return f"The gradients of that step differ by up to {percent(apart)}." if apart > pair.tolerance else ""


def effect_on_weights(pair: RunPair, index: int) -> str:
    """Says for a proof how far the weights differ when they first do after this step, if they ever do."""
    for later, weights in pair.weight_distances.items():
        if later > index and pair.differ(weights):
            return (
                f"After step {later - 1} the weights differ by {percent(weights.overall)} of how far they have moved."
            )
    return ""
