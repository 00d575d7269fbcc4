"""The losses and metrics that a run reported, each as a series over the occasions that two runs share."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from tftrace._explain.two_runs.inference.work import Work
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._log.inference import Reading, Reported, Way


class Point(NamedTuple):
    """One reading, with the one before it from the same metric, and the sizes of the batches that it is about."""

    reading: Reading
    event: Reported
    steps_before: int
    earlier: Optional[Reading] = None
    batch_sizes: tuple[int, ...] = ()


@dataclass(eq=False)
class Series:
    """One loss or metric of one run, by occasion: a number of training steps, or the index of a pair of works."""

    run: TrainingRun
    points: dict[int, Point] = field(default_factory=dict)

    @property
    def first(self) -> Point:
        return next(iter(self.points.values()))


class Reports:
    """A run's readings, sorted into those about its training and those about its inference."""

    def __init__(self, run: TrainingRun, works: list[Work]) -> None:
        """`works` are those that the other run may have too."""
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
        self._of_inference = [points for points in asked.values() if _is_about_inference(points[0], works)]
        self._of_training = [*epochs.values(), *(each for each in asked.values() if each not in self._of_inference)]

    def of_training(self) -> list[Series]:
        found = []
        for points in self._of_training:
            series, since = Series(self._run), min(self._run.steps, default=0)
            for point in points:
                steps = [self._run.steps.get(index) for index in range(since, point.steps_before)]
                sizes = tuple(step.rows or 0 if step else 0 for step in steps)
                series.points[point.steps_before], since = point._replace(batch_sizes=sizes), point.steps_before
            found.append(series)
        return found

    def of_inference(self, works: list[Work]) -> list[Series]:
        found: dict[object, Series] = {}
        for occasion, work in enumerate(works):
            if work.way is Way.EVALUATE:
                points: dict[object, Point] = {each.reading.name: each for each in self._evaluations[work.event.id]}
            else:
                asked = (each for series in self._of_inference for each in series if _follows(each, work))
                points = {each.event.metric: each for each in asked}
            for key, point in points.items():
                found.setdefault(key, Series(self._run)).points[occasion] = point._replace(batch_sizes=work.batch_sizes)
        return list(found.values())


def _follows(point: Point, work: Work) -> bool:
    return point.steps_before == work.steps_before and point.event.read_at > work.event.order


def _is_about_inference(first: Point, works: list[Work]) -> bool:
    """A loop often reads its training and its validation metrics together. What each has counted tells them apart."""
    before = [work for work in works if _follows(first, work) and work.way is not Way.EVALUATE]
    weight = first.reading.weight
    if not before or not first.steps_before or weight is None:
        return bool(before)
    return any(weight == len(work.batch_sizes) or not weight % (sum(work.batch_sizes) or 1) for work in before)
