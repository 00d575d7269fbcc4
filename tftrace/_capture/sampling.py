"""Decides what each call is asked for. The other modules of this package ask here, and then do the work.

A call is *routine* when it needs no more than a quick check of its guards and its numbers read. Other calls
may also have whole containers compared, be kept as witnesses, or give up their gradients, batch and weights.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Callable, Optional

import tensorflow as tf

from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor
from tftrace._log.events import GradientSite, Location
from tftrace._witness.calls import Reason

# No call before this one is routine, and a small function keeps them all: a fault may need one particular input.
FIRST_CALLS = 32
_SMALL_BYTES = 1 << 20
_SMALL_VARIABLES = 64
_FIRST_LATE_SAMPLE = 16
_THOROUGH_CALLS = 4
LONGEST_ROUTINE = 1024
# After a longer call, reading its numbers at once costs nothing that could be noticed.
_SHORT_SECONDS = 0.05
# Only a Keras optimizer ends a step, so a loop without one would keep the gradients of every call.
_MOST_GRADIENTS_IN_A_STEP = 2

# Every batch of the first steps is sampled, and the outputs of fewer, since those cannot be read late.
_DENSE_BATCH_STEPS = 128
DENSE_OUTPUT_STEPS = 32
_DENSE_WEIGHT_STEPS = 12
_LONGEST_EPOCH_STEPS = 4096
_LONGEST_EPOCH_ROWS = 1 << 16
_MOST_RESTARTS = 64
_BYTES_PER_EVENT = 1024


class Sampler:
    """The sampling policy of one recording. It counts the calls that it decides on, in each trace's `usage`."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._options = timeline.options
        self.calls_by_trace: Counter[int] = Counter()
        # Set from a non-finite value until the end of the next call, which is then kept.
        self.saw_non_finite = False
        self._gradients, self._gradients_fit = timeline.ledger.gradients, True
        self._gradients_kept: Counter[tuple[Optional[Location], int]] = Counter()
        # Before this step, nothing wants tensors or weights.
        self._routine_until_step = 0
        self.schedule = Schedule(timeline, on_restart=self._end_routine)

    def admit_routine(self, traced: Traced) -> bool:
        """Whether the call that is about to run is routine. If so, it has been counted.

        Python that runs between two short graphs finds its caches cold. So the answer is planned ahead by
        `plan_routine`, and this repeats `count_call` instead of calling it.
        """
        usage, timeline = traced.usage, self._timeline
        if usage.calls >= usage.routine_until_call:
            return False
        if traced.graph.takes_gradients and timeline.step + usage.steps > self._routine_until_step:
            return False
        if not traced.guard_set.seems_unchanged():
            return False
        usage.calls += 1
        usage.last_call = timeline.order
        self.calls_by_trace[traced.event.id] += 1
        return True

    def count_call(self, traced: Traced) -> None:
        """Counts a call that was not routine."""
        traced.usage.calls += 1
        traced.usage.last_call = self._timeline.order
        self.calls_by_trace[traced.event.id] += 1

    def plan_routine(self, traced: Traced) -> None:
        """Works out for how long the next calls can be routine. Call it after a call whose tensors nobody wanted."""
        if traced.usage.calls < FIRST_CALLS or (traced.graph.taps and not traced.graph.takes_gradients):
            return
        if traced.graph.takes_gradients:
            now = self._timeline.step
            ahead = range(now, now + min(self.schedule.steps_to_next_look(), LONGEST_ROUTINE))
            steps_with_gradients = filter(self._options.gradient_steps.__contains__, ahead)
            self._routine_until_step = next(steps_with_gradients, ahead.stop)
        # Witnesses are sampled at powers of two, which are among the thorough calls.
        traced.usage.routine_until_call = next_thorough_call(traced.usage.calls)

    def note_steps(self, traced: Traced, steps: int) -> None:
        """Notes how many steps a call took, for a trace whose calls may take any number."""
        usage = traced.usage
        usage.is_steady = steps == usage.steps
        usage.steps = steps or usage.steps

    def _end_routine(self) -> None:
        self._routine_until_step = 0

    def may_put_off(
        self, routine: bool, seconds: float, numbers: Tensor, questions: Iterable[Callable[[], bool]]
    ) -> bool:
        """Whether a finished call's numbers can be read later. Each question says if its tensors are wanted now."""
        if seconds >= _SHORT_SECONDS and tensors.on_host(numbers):
            return False
        # The calls that led to a NaN must reach the disk, even if the job is killed next.
        if self._timeline.stream and tensors.on_host(numbers) and not _are_finite(numbers):
            return False
        return routine or not any(wants_tensors() for wants_tensors in questions)

    def wants_thorough_check(self, traced: Traced) -> bool:
        """Whether this call compares whole containers. `next_thorough_call` looks ahead for the same calls."""
        calls = traced.usage.calls
        return calls < _THOROUGH_CALLS or calls & (calls - 1) == 0 or calls % LONGEST_ROUTINE == 0

    def reason_to_keep(self, traced: Traced, state_changed: bool) -> Optional[Reason]:
        """Why the call that is about to run should be a witness; None if it should not."""
        calls = traced.usage.calls
        if not traced.replayable:
            return None
        if not calls:
            return Reason.FIRST
        if state_changed:
            return Reason.STATE_CHANGED
        if not traced.kept:
            return None
        is_power_of_two = calls & (calls - 1) == 0
        if calls == 1 or (calls >= _FIRST_LATE_SAMPLE and is_power_of_two):
            return Reason.SAMPLE
        if calls < FIRST_CALLS and _is_small(traced):
            return Reason.SAMPLE
        return None

    def reason_to_keep_failure(self, traced: Traced, error: Exception, is_kept: bool) -> Optional[Reason]:
        """Why a call that raised should be a witness. The end of the data is usual, so once is enough."""
        if not isinstance(error, tf.errors.OutOfRangeError):
            return Reason.RAISED
        is_first_end = all(kept.reason != Reason.EXHAUSTED for kept in traced.kept)
        if is_kept or (traced.event.user_defined and is_first_end):
            return Reason.EXHAUSTED if traced.graph.reads_iterator else Reason.RAISED
        return None

    def note_non_finite(self) -> None:
        self.saw_non_finite = True

    def may_tap_gradients(self, size: int) -> bool:
        """Whether any step could want whole gradients that take this many bytes."""
        if not self._options.gradient_steps:
            return False
        if size > self._gradients.limit:
            self._note_gradients_do_not_fit()
            return False
        return True

    def wants_gradients(self, site: GradientSite) -> bool:
        """Whether this step's whole gradients are wanted from this line."""
        step = self._timeline.step
        is_wanted = self._gradients_fit and step in self._options.gradient_steps
        return is_wanted and self._gradients_kept[site.location, step] < _MOST_GRADIENTS_IN_A_STEP

    def note_gradients(self, site: GradientSite) -> None:
        self._gradients_kept[site.location, self._timeline.step] += 1

    def admit_gradient(self, size: int) -> bool:
        """Whether a whole gradient fits the budget. After the first that does not, no more are wanted."""
        self._gradients_fit = self._gradients.take(size)
        if not self._gradients_fit:
            self._note_gradients_do_not_fit()
        return self._gradients_fit

    def _note_gradients_do_not_fit(self) -> None:
        self._timeline.unchecked("whole gradient tensors", "they do not fit the memory budget; norms are kept")


def _are_finite(numbers: Tensor) -> bool:
    return math.isfinite(sum(tensors.host_view(numbers).tolist()))


def next_thorough_call(calls: int) -> int:
    """The first call, from this one on, that checks whole containers."""
    if calls < _THOROUGH_CALLS:
        return calls
    next_power_of_two = 1 << (calls - 1).bit_length()
    next_multiple = calls + -calls % LONGEST_ROUTINE
    return min(next_power_of_two, next_multiple)


def permanent_samples(traced: Traced) -> int:
    """How many of a trace's first samples stay when later ones replace each other."""
    return FIRST_CALLS - 1 if traced.kept[0].bytes < _SMALL_BYTES else 1


def _is_small(traced: Traced) -> bool:
    return traced.kept[0].bytes < _SMALL_BYTES and len(traced.variables.parts) < _SMALL_VARIABLES


class Schedule:
    """Says at which steps to sample batches, outputs and weights for a comparison of two runs.

    It picks all of the first steps and then ever fewer, by the step's number, so that two runs pick the same.
    """

    def __init__(self, timeline: Timeline, on_restart: Callable[[], None]) -> None:
        self._timeline = timeline
        self._on_restart = on_restart
        self._account = timeline.ledger.samples
        self._restarts = self._requests = 0
        self.gradients = self.boundaries = 0
        self._boundary_step = -1
        # The bytes of the largest tensors that one step's sample was taken from.
        self.sample_bytes = 0
        # Set once the feed is seen to write a later batch into the memory of an earlier one.
        self.feed_reuses_memory = False
        self.restart()

    def restart(self) -> None:
        """Begins another training, which may be compared by itself."""
        self._timeline.flush()
        self._on_restart()
        if self._restarts < _MOST_RESTARTS:
            self._restarts += 1
            self._first_step, self._first_gradient = self._timeline.step, self.gradients
            self._next_weights = self._rows = 0
            self._weights_step = -1
            self._first_rows: set[float] = set()
            self._unrepeated = 1
            self.mark_boundary()

    def ask_for_weights(self) -> None:
        """Has the weights sampled before the next step. A program may ask at every step, so there is a limit."""
        if self._requests < _MOST_RESTARTS and self._next_weights:
            self._requests += 1
            self._next_weights = 0
            self._on_restart()

    def mark_boundary(self) -> None:
        """Has all of the next step's state sampled, since a run could be resumed there."""
        if self.has_room_for_boundaries:
            self._timeline.flush()
            self._on_restart()
            self.boundaries += 1
            self._boundary_step, self._next_weights = self.steps_in_all, 0

    @property
    def steps_in_all(self) -> int:
        """The steps since the block began. Where no optimizer is used, gradients are counted instead."""
        return self._timeline.step or self.gradients

    @property
    def is_at_a_boundary(self) -> bool:
        return self._boundary_step == self.steps_in_all

    @property
    def has_room_for_boundaries(self) -> bool:
        """Whether boundaries are still sampled. Half of the room is left to the samples of late steps."""
        return 2 * self._account.used < self._account.limit

    @property
    def step(self) -> int:
        """Where no optimizer is used, gradients are counted instead."""
        return self._timeline.step - self._first_step or self.gradients - self._first_gradient

    @property
    def has_room(self) -> bool:
        return self._account.used < self._account.limit

    def wants_outputs(self) -> bool:
        """Whether this step's predictions and the outputs of its layers are sampled, together with its batch."""
        step = self.step
        return self.has_room and (step < DENSE_OUTPUT_STEPS or not step % _spacing(step) or self.is_at_a_boundary)

    def wants_rows(self, steps_ago: int = 0) -> bool:
        """Whether a step's batch is sampled, as all of the first epoch are. Such a call can still be routine."""
        step = self.step - steps_ago
        if step < _DENSE_BATCH_STEPS:
            return self.has_room
        in_first_epoch = self._unrepeated > 0 and self._rows < _LONGEST_EPOCH_ROWS and step < _LONGEST_EPOCH_STEPS
        return in_first_epoch and self.has_room

    def wants_batch(self) -> bool:
        return self.wants_rows() or self.wants_outputs()

    def wants_sample_at_once(self) -> bool:
        """Whether this step's sample must be read before the next step begins."""
        return self.wants_outputs() or (self.feed_reuses_memory and self.wants_rows())

    def steps_to_next_look(self) -> int:
        if not self.has_room:
            return sys.maxsize
        if self.wants_sample_at_once():
            return 0
        step = self.step
        return min(-step % _spacing(step), self._next_weights - step)

    def note_rows(self, rows: list[float]) -> None:
        """The first epoch is over once all the rows of its first batch have come again."""
        if not self._rows:
            self._first_rows = set(rows)
        else:
            self._first_rows.difference_update(rows)
        self._rows += len(rows)
        self._unrepeated = len(self._first_rows)

    def weights_are_due(self) -> bool:
        step = self.step
        if step < self._next_weights and not self._began_updating():
            return False
        spacing = 1 if step < _DENSE_WEIGHT_STEPS else 1 << step.bit_length() - 2
        self._next_weights, self._weights_step = (step // spacing + 1) * spacing, self._timeline.step
        return self.has_room

    def _began_updating(self) -> bool:
        """Whether the first update has just come. After several gradients for it, the count starts again from 1."""
        return self._weights_step == self._first_step != self._timeline.step

    def spend(self, size: int) -> None:
        self._account.add(size + _BYTES_PER_EVENT)
        if not self.has_room:
            self._timeline.unchecked("batches and weights of later steps", "they do not fit the memory budget")


def _spacing(step: int) -> int:
    """The steps between two samples, for eight samples in each doubling of the step."""
    return 1 << step.bit_length() - 4
