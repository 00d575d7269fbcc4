"""Reads from a log the signs that a training is not learning. A replay looks for the cause of a sign, and only then."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Optional

import numpy as np

from tftrace._log.causes import InTraining
from tftrace._log.comparison import Batch, Weights
from tftrace._log.events import Event, Gradient, GradientSite, Update
from tftrace._log.evidence import Evidence

_CLIMB = 100
_FAR_OUTSIDE = 30
# A loss is held against this many before it.
_RECENT = 16
# A last layer that starts at zero, or a warm-up, holds things still for the first few updates.
_FEWEST_UPDATES = 4


class Training:
    """Holds the gradients that one line took for one set of variables, and the updates that applied them."""

    def __init__(self, gradients: list[Gradient], updates: list[Update]) -> None:
        self.gradients, self.updates = gradients, updates
        self.site: GradientSite = gradients[0].site
        self.site_ids = {gradient.site.id for gradient in gradients}
        self._with_gradients: Optional[frozenset[int]] = None
        self.names = {source.variable: source.name for source in self.site.sources if source.variable is not None}

    def shown_by(self, evidence: list[Evidence]) -> list[Evidence]:
        """Returns those pieces of evidence that are about this training."""
        return [each for each in evidence if isinstance(each.cause, InTraining) and each.cause.site in self.site_ids]

    def step_of(self, index: int) -> int:
        """Returns the step of a gradient. Where no optimizer ends the steps, gradients are counted."""
        return self.gradients[index].step if self.updates else index

    def update_after(self, index: int) -> Optional[Update]:
        return next((update for update in self.updates if update.order > self.gradients[index].order), None)

    def rate_after(self, index: int) -> Optional[float]:
        update = self.update_after(index)
        return update.learning_rate if update else None

    @property
    def has_had_time(self) -> bool:
        """Tells whether there were enough updates for every weight to have begun to move."""
        return len(self.updates or self.gradients) >= _FEWEST_UPDATES

    def with_gradients(self) -> frozenset[int]:
        """Returns the variables whose gradient was ever anything but zero. It goes through the steps only once."""
        if self._with_gradients is None:
            # Most steps have zeros in the same places, and one of those stands for all.
            by_pattern = {(each.site.id, (norms_of(each) != 0).tobytes()): each for each in self.gradients}
            names: set[str] = set()
            for gradient in by_pattern.values():
                names.update(name for name, norm in gradient.norms.items() if norm)
            self._with_gradients = frozenset(key for key, name in self.names.items() if name in names)
        return self._with_gradients


def norms_of(gradient: Gradient) -> np.ndarray:
    """Returns the norm of each of a gradient's sources that is not missing."""
    return np.frombuffer(gradient.packed_norms, "<f8")


def total_norm(gradient: Gradient) -> float:
    return math.hypot(*norms_of(gradient))


def trainings_in(events: list[Event]) -> list[Training]:
    """Groups a log's gradients and updates into trainings. Of several replicas, the first stands for all."""
    gradients: defaultdict[object, list[Gradient]] = defaultdict(list)
    updates: defaultdict[object, list[Update]] = defaultdict(list)
    keys: dict[int, object] = {}
    # The trainings that have taken a gradient which no update has applied yet.
    waiting: dict[object, set[str]] = {}
    names: dict[object, set[str]] = {}
    for event in events:
        if isinstance(event, Gradient) and event.packed_norms and not event.site.replica:
            site = event.site
            if site.id not in keys:
                keys[site.id] = site.location, tuple(source.variable for source in site.sources)
                names[keys[site.id]] = {source.name for source in site.sources}
            gradients[keys[site.id]].append(event)
            waiting[keys[site.id]] = names[keys[site.id]]
        elif isinstance(event, Update):
            for key in [key for key, own in waiting.items() if not own.isdisjoint(event.optimizer.variables)]:
                updates[key].append(event)
                del waiting[key]
    trainings = [Training(taken, updates[key]) for key, taken in gradients.items()]
    return [training for training in trainings if training.names]


class Climb(NamedTuple):
    """Describes a loss that rose by orders of magnitude. `onset` and `peak` are places in `losses`."""

    training: Training
    # One for each gradient, up to the first that is not finite.
    losses: list[float]
    # The size of the loss before it climbed.
    usual: float
    onset: int
    peak: int


def climb_in(training: Training) -> Optional[Climb]:
    """Finds a loss that rose by orders of magnitude from its first value.

    A healthy loss may swing widely once it is small, so later values are no measure.
    """
    if any(update.optimizer.scales_loss for update in training.updates[:1]):
        return None
    losses: list[float] = []
    for gradient in training.gradients:
        if gradient.target is None or not math.isfinite(gradient.target):
            break
        losses.append(gradient.target)
    # A loss that takes both signs is near zero by chance.
    usual = max(abs(losses[0]), -min(losses)) if losses else 0.0
    if not usual or max(losses) < _CLIMB * usual:
        return None
    crossing = next(index for index, loss in enumerate(losses) if loss >= _CLIMB * usual)
    calm = crossing - 1
    while calm and losses[calm] > min(_median_before(losses, calm, count) for count in (_RECENT, 4 * _RECENT)):
        calm -= 1
    usual = max(usual, statistics.median(losses[: calm + 1]))
    if max(losses) < _CLIMB * usual:
        return None
    highest = max(losses[max(0, calm - _RECENT) : calm + 1])
    onset = next((index for index in range(calm + 1, crossing) if losses[index] > 2 * abs(highest)), crossing)
    # An ordinary high loss just before a leap is no part of it.
    if losses[crossing] > _FAR_OUTSIDE * max(losses[:crossing]) and max(losses[:crossing]) < 3 * usual:
        onset = crossing
    return Climb(training, losses, usual, onset, losses.index(max(losses)))


def _median_before(losses: list[float], index: int, count: int) -> float:
    return statistics.median(losses[max(0, index - count) : index])


class OddBatch(NamedTuple):
    """Describes a batch with values far outside those of the batches before it.

    Both sizes are the largest absolute value.
    """

    # The place of its gradient in the training.
    place: int
    is_input: bool
    size: float
    size_before: float
    batches_before: int


def odd_batch(climb: Climb, events: list[Event]) -> Optional[OddBatch]:
    """Finds a batch far outside the others, at the step at which the loss leapt or at the one before."""
    places = {gradient.order: index for index, gradient in enumerate(climb.training.gradients[: climb.onset + 1])}
    largest: dict[tuple[int, bool], list[float]] = defaultdict(list)
    latest: dict[int, Batch] = {}
    for event in events:
        if isinstance(event, Batch):
            latest[event.site] = event
        elif isinstance(event, Gradient) and event.order in places and event.site.id in latest:
            for position, column in enumerate(latest.pop(event.site.id).columns):
                if column.extent is None:
                    continue
                size, before = float(np.abs(column.extent[:2]).max()), largest[position, column.is_input]
                is_near = places[event.order] >= climb.onset - 1 and len(before) > 1
                if is_near and size > _FAR_OUTSIDE * max(before) > 0:
                    return OddBatch(places[event.order], column.is_input, size, max(before), len(before))
                before.append(size)
    return None


def zero_gradients(trainings: list[Training]) -> Iterator[tuple[Training, list[int]]]:
    """Yields each training with its variables whose gradient was exactly zero at every step, from every loss."""
    reached = set().union(*(training.with_gradients() for training in trainings))
    for training in trainings:
        present = [source for source in training.site.sources if not source.missing and 0 not in (source.shape or ())]
        keys = [source.variable for source in present if source.variable is not None and source.variable not in reached]
        if keys and training.has_had_time:
            yield training, keys


def stands_still(training: Training, events: list[Event]) -> bool:
    """Tells whether an optimizer kept applying finite gradients, and no sample shows that a variable moved."""
    if not training.updates or not training.has_had_time or not 0 < total_norm(training.gradients[-1]) < math.inf:
        return False
    first: dict[int, np.ndarray] = {}
    last_sample = 0
    for event in events:
        if isinstance(event, Weights):
            for key in training.names.keys() & event.sketches.keys():
                if not np.array_equal(first.setdefault(key, event.sketches[key]), event.sketches[key]):
                    return False
                last_sample = event.order
    return last_sample > training.updates[_FEWEST_UPDATES - 1].order
