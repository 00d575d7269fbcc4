"""Compares the losses and metrics that two runs reported, and words a difference as `metric`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from tftrace._explain.finding import SUSPECT, Finding, Fix, make_finding
from tftrace._explain.two_runs.inference.model_run import ModelRun
from tftrace._explain.two_runs.logs.layers import differing_settings
from tftrace._explain.two_runs.logs.steps import TrainingRun
from tftrace._explain.wording import without_number
from tftrace._log.events import Location
from tftrace._log.inference import Reading, Reported, Way
from tftrace._log.kinds import Kind

# These take any number, so their class says nothing about what they measure.
_GENERAL_CLASSES = ("", "Mean", "Sum", "MeanMetricWrapper")
# Two readings whose names only resemble each other must be this near to be taken for one quantity.
_NEAR = 0.3
_RESET_FIX = Fix("Call reset_state() on it before each epoch and each evaluation.")


class Point(NamedTuple):
    """Holds one reading, the one before it from the same metric, and the sizes of the batches that it is about."""

    reading: Reading
    event: Reported
    steps_before: int
    earlier: Optional[Reading] = None
    batch_sizes: tuple[int, ...] = ()


@dataclass(eq=False)
class Series:
    """Holds one loss or metric of one run, by occasion.

    An occasion is a number of training steps, or the index of a pair of model runs.
    """

    run: TrainingRun
    points: dict[int, Point] = field(default_factory=dict)

    @property
    def first(self) -> Point:
        return next(iter(self.points.values()))


class Reports:
    """Sorts a run's readings into those about its training and those about its inference."""

    def __init__(self, run: TrainingRun, models: list[ModelRun]) -> None:
        """Reads the log. `models` are the model runs that the other log may have too."""
        self._run = run
        self._evaluations: defaultdict[int, list[Point]] = defaultdict(list)
        epochs: defaultdict[str, list[Point]] = defaultdict(list)
        asked: defaultdict[int, list[Point]] = defaultdict(list)
        for event in run.of(Reported):
            steps = run.steps_before(event.step, event.order if event.metric is None else event.read_at)
            for reading in event.readings:
                if event.inference is not None:
                    self._evaluations[event.inference].append(Point(reading, event, steps))
                else:
                    points = epochs[reading.name] if event.metric is None else asked[event.metric]
                    points.append(Point(reading, event, steps, points[-1].reading if points else None))
        self._of_inference = [points for points in asked.values() if _is_about_inference(points[0], models)]
        self._of_training = [*epochs.values(), *(each for each in asked.values() if each not in self._of_inference)]

    def of_training(self) -> list[Series]:
        found = []
        for points in self._of_training:
            series, since = Series(self._run), min(self._run.steps, default=0)
            for point in points:
                steps = [self._run.steps.get(index) for index in range(since, point.steps_before)]
                sizes = tuple((step and step.rows) or 0 for step in steps)
                series.points[point.steps_before] = point._replace(batch_sizes=sizes)
                since = point.steps_before
            found.append(series)
        return found

    def of_inference(self, models: list[ModelRun]) -> list[Series]:
        found: dict[object, Series] = {}
        for occasion, model in enumerate(models):
            if model.way is Way.EVALUATE:
                points: dict[object, Point] = {each.reading.name: each for each in self._evaluations[model.event.id]}
            else:
                asked = (each for series in self._of_inference for each in series if _follows(each, model))
                points = {each.event.metric: each for each in asked}
            for key, point in points.items():
                series = found.setdefault(key, Series(self._run))
                series.points[occasion] = point._replace(batch_sizes=model.batch_sizes)
        return list(found.values())


class SeriesComparison(NamedTuple):
    """Says how many series agree, and words the first that does not."""

    agreeing: int
    finding: Optional[Finding]


def _is_about_inference(first: Point, models: list[ModelRun]) -> bool:
    """Tells a validation metric from a training one that a loop reads with it, by what each has counted."""
    before = [model for model in models if _follows(first, model) and model.way is not Way.EVALUATE]
    weight = first.reading.weight
    if not before or not first.steps_before or weight is None:
        return bool(before)
    return any(weight == len(model.batch_sizes) or not weight % (sum(model.batch_sizes) or 1) for model in before)


def _follows(point: Point, model: ModelRun) -> bool:
    return point.steps_before == model.steps_before and point.event.read_at > model.event.order


def compare_series(own: list[Series], other: list[Series], tolerance: float, what: str) -> SeriesComparison:
    """Pairs the series of two runs, and words the first pair that differs.

    Series with equal values are paired first, so that names only decide among the rest. `what` opens the message.
    """
    own, other = list(own), list(other)
    agreeing = 0
    for mine in list(own):
        equal = [each for each in other if _shared(mine, each) and _mismatch(mine, each, tolerance) is None]
        agreeing += bool(equal)
        if equal:
            own.remove(mine)
            other.remove(max(equal, key=lambda each: _resemblance(mine, each)))
    mismatches = filter(None, [_mismatch(mine, theirs, tolerance) for mine, theirs in itertools.product(own, other)])
    for mismatch in sorted(mismatches, key=lambda each: -_resemblance(each.own, each.other)):
        resemblance = _resemblance(mismatch.own, mismatch.other)
        _, own_point, _, other_point = next(mismatch.sides)
        is_near = _close(own_point.reading.value, other_point.reading.value, _NEAR)
        never_reset = _never_reset(mismatch, tolerance)
        unweighted = _batches_not_weighted(mismatch) if is_near or resemblance > 1 else None
        if never_reset or unweighted or resemblance > 1 or (resemblance and is_near):
            reason = never_reset or _other_setting(mismatch) or unweighted or _no_known_reason(mismatch)
            return SeriesComparison(agreeing, _finding(mismatch, reason, what))
    return SeriesComparison(agreeing, None)


def _shared(own: Series, other: Series) -> list[int]:
    occasions = sorted(own.points.keys() & other.points.keys())
    return [at for at in occasions if not _are_unequal_epochs(own.points[at], other.points[at])]


def _are_unequal_epochs(own: Point, other: Point) -> bool:
    """Tells whether two calls of `fit` divide the same steps into other epochs, and so average other batches."""
    are_epochs = all(point.event.metric is None and point.event.inference is None for point in (own, other))
    return are_epochs and len(own.batch_sizes) != len(other.batch_sizes)


class _Mismatch(NamedTuple):
    """Names the first occasion on which two series differ."""

    own: Series
    other: Series
    occasion: int

    @property
    def sides(self) -> Iterator[tuple[Series, Point, Series, Point]]:
        for mine, theirs in ((self.own, self.other), (self.other, self.own)):
            yield mine, mine.points[self.occasion], theirs, theirs.points[self.occasion]


def _mismatch(own: Series, other: Series, tolerance: float) -> Optional[_Mismatch]:
    for occasion in _shared(own, other):
        if not _close(own.points[occasion].reading.value, other.points[occasion].reading.value, tolerance):
            return _Mismatch(own, other, occasion)
    return None


def _close(own: float, other: float, tolerance: float) -> bool:
    return math.isclose(own, other, rel_tol=tolerance, abs_tol=1e-7) or (math.isnan(own) and math.isnan(other))


def _resemblance(own: Series, other: Series) -> int:
    """Returns 3 for the same name, 2 for the same class of metric, 1 for a name that ends in the other, and else 0."""
    mine, theirs = own.first.reading, other.first.reading
    shorter, longer = sorted((without_number(mine.name), without_number(theirs.name)), key=len)
    if shorter == longer and shorter != mine.class_name.lower():
        return 3
    if mine.class_name == theirs.class_name and mine.class_name not in _GENERAL_CLASSES:
        return 2
    return int(longer.endswith(shorter))


class _Reason(NamedTuple):
    """Says why two series differ, and what shows it."""

    text: str
    fix: Fix
    proof: Optional[str]
    lines: list[Optional[Location]]


def _never_reset(mismatch: _Mismatch, tolerance: float) -> Optional[_Reason]:
    for series, point, _, other in mismatch.sides:
        now, before = point.reading, point.earlier
        if point.event.metric is None or before is None or not before.weight or not now.weight:
            continue
        added = now.weight - before.weight
        fresh = (now.value * now.weight - before.value * before.weight) / added if added > 0 else math.inf
        if _close(fresh, other.reading.value, 10 * tolerance):
            text = f"The {series.run.name} does not reset {now.name}, so it still averages all that came before."
            proof = (
                f"Its count went on from {before.weight:g} to {now.weight:g}. Taking the earlier part out leaves "
                f"{fresh:.6g}."
            )
            return _Reason(text, _RESET_FIX, proof, [point.event.location, now.created_at])
    return None


def _batches_not_weighted(mismatch: _Mismatch) -> Optional[_Reason]:
    for series, point, _, other in mismatch.sides:
        sizes = point.batch_sizes
        if point.reading.weight == len(sizes) != other.reading.weight and all(sizes) and len(set(sizes)) > 1:
            text = (
                f"The {series.run.name} averages the means of its batches, so the {min(sizes)} rows of the shortest "
                f"count as much as the {max(sizes)} of a full one."
            )
            fix = Fix("Weight each batch by its rows: update_state(value, sample_weight=len(batch)).")
            proof = f"Its count is {len(sizes)}, the number of batches, and they hold {sum(sizes)} rows."
            return _Reason(text, fix, proof, [point.event.location, point.reading.created_at])
    return None


def _other_setting(mismatch: _Mismatch) -> Optional[_Reason]:
    own, mine, other, theirs = next(mismatch.sides)
    readings = mine.reading, theirs.reading
    differing = differing_settings(readings[0].settings, readings[1].settings)
    if readings[0].class_name == readings[1].class_name:
        if not differing:
            return None
        texts = [
            ", ".join(f"{each.name}={each.candidate}" for each in differing),
            ", ".join(f"{each.name}={each.reference}" for each in differing),
        ]
    elif any(reading.class_name in ("", "Mean") for reading in readings):
        return None
    else:
        texts = [_described(point) for point in (mine, theirs)]
    text = f"It is computed with {texts[0]} in the {own.run.name}, and with {texts[1]} in the {other.run.name}."
    fix = Fix("Use one metric object with the same arguments in both runs. A name in quotes gets the defaults.")
    made = [point.event.compiled_at or point.reading.created_at for point in (mine, theirs)]
    return _Reason(text, fix, "The class and the settings were read from both metrics.", made)


def _described(point: Point) -> str:
    settings = dict(point.reading.settings)
    function = settings.pop("function", None)
    name = function if point.reading.class_name in _GENERAL_CLASSES else None
    arguments = ", ".join(f"{key}={value}" for key, value in settings.items())
    return f"{name or point.reading.class_name}({arguments})"


def _no_known_reason(mismatch: _Mismatch) -> _Reason:
    _, mine, _, theirs = next(mismatch.sides)
    text = "The two are other functions of the predictions, read other labels or weights, or cover other batches."
    fix = Fix("Compute both with the same function and labels. The loss of fit and evaluate includes model.losses.")
    if mismatch.occasion != _shared(mismatch.own, mismatch.other)[0] and (mine.event.metric or theirs.event.metric):
        text = "They agreed at first, as they do when a metric is not reset."
        fix = _RESET_FIX
    made = [point.event.compiled_at or point.reading.fed_at or point.event.location for point in (mine, theirs)]
    return _Reason(text, fix, SUSPECT, made)


def _finding(mismatch: _Mismatch, reason: _Reason, what: str) -> Finding:
    own, mine, other, theirs = next(mismatch.sides)
    name = max(mine.reading.name, theirs.reading.name, key=lambda each: without_number(each) != "mean")
    when = f" after {mine.steps_before} steps" if mine.steps_before else ""
    message = f"{what} agree, but the reported {name}{when} does not. {reason.text}"
    numbers = [(name, f"{own.run.name} {mine.reading.value:.6g}", f"{other.run.name} {theirs.reading.value:.6g}")]
    shown = [*reason.lines, mine.event.location, theirs.event.location]
    step = mine.steps_before - 1 if mine.steps_before else None
    return make_finding(Kind.METRIC, name, message, reason.fix, shown, step, proof=reason.proof, numbers=numbers)
