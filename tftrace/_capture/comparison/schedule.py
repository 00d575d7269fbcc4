"""Says at which steps to look: at all of the first, and then ever more rarely. Two runs pick the same steps."""

import sys

from tftrace._capture.timeline import Timeline

_DENSE_STEPS = 128
_DENSE_WEIGHT_STEPS = 12
_LONGEST_EPOCH_STEPS = 4096
_LONGEST_EPOCH_ROWS = 1 << 16
_MOST_RESTARTS = 64
_BYTES_PER_EVENT = 1024


class Schedule:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._bytes_left = timeline.options.memory_bytes // 32
        self._restarts = 0
        self.gradients = 0
        self.restart()

    def restart(self) -> None:
        """Another stretch of training begins, which may be compared by itself."""
        self._timeline.flush()
        self._timeline.routine_steps = 0
        if self._restarts < _MOST_RESTARTS:
            self._restarts += 1
            self._first_step, self._first_gradient = self._timeline.step, self.gradients
            self._next_weights = self._rows = 0
            self._weights_step = -1
            self._first_rows: set[int] = set()
            self._unrepeated = 1

    @property
    def step(self) -> int:
        """Where no optimizer is used, gradients are counted instead."""
        return self._timeline.step - self._first_step or self.gradients - self._first_gradient

    def wants_outputs(self) -> bool:
        step = self.step
        return self._bytes_left > 0 and (step < _DENSE_STEPS or not step % _spacing(step))

    def wants_batch(self) -> bool:
        in_first_epoch = self._unrepeated > 0 and self._rows < _LONGEST_EPOCH_ROWS and self.step < _LONGEST_EPOCH_STEPS
        return (in_first_epoch and self._bytes_left > 0) or self.wants_outputs()

    def steps_to_next_look(self) -> int:
        if self._bytes_left <= 0:
            return sys.maxsize
        step = self.step
        return 0 if self.wants_batch() else min(-step % _spacing(step), self._next_weights - step)

    def note_rows(self, rows: list[int]) -> None:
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
        return self._bytes_left > 0

    def _began_updating(self) -> bool:
        """After several gradients for the first update, the count starts again from 1."""
        return self._weights_step == self._first_step != self._timeline.step

    def spend(self, size: int) -> None:
        self._bytes_left -= size + _BYTES_PER_EVENT
        if self._bytes_left <= 0:
            self._timeline.unchecked("batches and weights of later steps", "they do not fit the memory budget")


def _spacing(step: int) -> int:
    """Eight looks for each doubling of the step."""
    return 1 << step.bit_length() - 4
