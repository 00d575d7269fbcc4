"""Runs the whole steps that were kept of one training again, from their own state or from a changed one."""

import functools
import math
from collections.abc import Mapping
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._compat.aliases import TensorKey
from tftrace._graphs.dataflow import carries_values
from tftrace._log.comparison import KeptStep
from tftrace._log.events import Event, Gradient
from tftrace._log.health import Training
from tftrace._replay.limits import Stop
from tftrace._replay.ops.draws import SharedDraws
from tftrace._replay.same_step.step_run import RunnableStep, Setup, Sort, StepOp, StepResult, StepRun
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._witness.calls import VariableValue
from tftrace._witness.recorded import Steps

# A step that has several updates, as a GAN's has, is counted as that many.
_MOST_UPDATES_IN_A_STEP = 8
# A real step and its replay may round differently, as under XLA or in half precision.
_FAITHFUL = 0.05


class KeptSteps:
    """Runs the kept steps of one training, for one explanation.

    A step goes by the place of its gradient in the training.
    """

    def __init__(self, sandbox: Sandbox, witnesses: Steps, events: list[Event], training: Training) -> None:
        self._sandbox, self._witnesses, self._events, self.training = sandbox, witnesses, events, training

    @functools.cached_property
    def _ids(self) -> dict[int, int]:
        gradients, ids = self.training.gradients, {}
        orders = [gradient.order for gradient in gradients]
        for event in self._events:
            if isinstance(event, KeptStep) and event.inference is None and event.id in self._witnesses:
                index = int(np.searchsorted(orders, event.order))
                if index < len(gradients) and gradients[index].step - event.step < _MOST_UPDATES_IN_A_STEP:
                    ids[index] = event.id
        return ids

    @property
    def indices(self) -> list[int]:
        if not self._ids:
            raise Stop("no whole step of this training was kept")
        return sorted(self._ids)

    @functools.cached_property
    def last(self) -> "TrainingStep":
        """Runs the last step once for all the checks that look at it."""
        return self._run(self.indices[-1])

    def open(self, index: int) -> "TrainingStep":
        return self.last if index == self.indices[-1] else self._run(index)

    def _run(self, index: int) -> "TrainingStep":
        replicas = 1 + max(event.site.replica or 0 for event in self._events if isinstance(event, Gradient))
        step = RunnableStep(self._sandbox, self._witnesses[self._ids[index]](), None, replicas, SharedDraws())
        return TrainingStep(step, self.training, index)


class TrainingStep:
    """One kept step, with its run from its own state. Raises Stop if that does not give the training's loss."""

    def __init__(self, step: RunnableStep, training: Training, index: int) -> None:
        self.step, self.training, self.index = step, training, index
        self.run = step.run(Setup())
        self.loss = self.loss_in(self.run)
        for op in self.run.ops:
            op.input_shapes, op.output_shapes = (tuple(map(self._shape_of, keys)) for keys in (op.inputs, op.outputs))
        # The ops behind this training's loss. A step may have other losses too.
        self.ops: list[StepOp] = self.run.flow.ancestors(
            self._loss_result(self.run).keys, lambda op: carries_values(op) and not op.writes
        )

    def _shape_of(self, key: TensorKey) -> Optional[tuple[int, ...]]:
        return self.run.marks[key].shape if key in self.run.marks else None

    @property
    def number(self) -> int:
        """Returns the number of the step in the log's events."""
        return self.training.gradients[self.index].step

    @property
    def site_and_step(self) -> tuple[int, int]:
        """Returns what a cause says of where it was seen."""
        return self.training.gradients[self.index].site.id, self.training.step_of(self.index)

    @property
    def is_faithful(self) -> bool:
        """Says whether the replay gives the step's real loss, where random numbers allow that."""
        real = self.training.gradients[self.index].target
        may_differ = real is None or self.run.has_new_draws or any(each.is_drawn for each in self.run.lineages.values())
        is_close = math.isclose(self.loss, (real or 0.0) * self.step.replicas, rel_tol=_FAITHFUL)
        return is_close or may_differ

    def _loss_result(self, run: StepRun) -> StepResult:
        for at, result in run.results.items():
            if at.sort is Sort.LOSS and at.subject in self.training.names:
                return result
        raise Stop("the step that was kept does not take this gradient")

    def loss_in(self, run: StepRun) -> float:
        return float(self._loss_result(run).mark.first_values[0])

    def run_from(self, values: Mapping[TensorKey, np.ndarray]) -> StepRun:
        """Runs the step on its own batch and random numbers, with these variables changed."""
        starts = {}
        for key, array in values.items():
            dtype = self.step.value_of(key).dtype
            starts[key] = VariableValue(self.step.handles[key], tf.constant(np.asarray(array, dtype.as_numpy_dtype)))
        return self.step.run(Setup(starts))

    def fetch(self, *keys: TensorKey) -> list[np.ndarray]:
        """Returns the whole values of tensors that ops of the run made."""
        ports = [self.run.ports[key] for key in keys]
        fetched = self.step.fetch(Setup(), ports)
        return [fetched[port].numpy() for port in ports]
