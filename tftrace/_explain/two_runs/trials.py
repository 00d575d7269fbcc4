"""A run may begin with trial steps that it then undoes, as a search for a learning rate or a warm-up does."""

import math

import numpy as np

from tftrace._explain.two_runs.training import Step, TrainingRun
from tftrace._log.comparison import Batch, KeptStep, Weights
from tftrace._log.events import Gradient, Unchecked, Update
from tftrace._log.inference import Inference, Reported

_OF_A_STEP = (Batch, Gradient, Inference, KeptStep, Reported, Update, Weights)


def without_trial(run: TrainingRun, other: TrainingRun) -> TrainingRun:
    """Only where that brings the runs' lengths closer. Otherwise going back to the start is the fault itself."""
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
    start, now = run.weights.get(0, {}), run.weights[index]
    keys = [key for key, info in run.variables.items() if not info.is_state and key in start and key in now]
    is_back = bool(keys) and all(np.array_equal(start[key], now[key]) for key in keys)
    return is_back and index in run.steps and index - 1 in run.steps and _moves(run.steps[index - 1])


def _moves(step: Step) -> bool:
    """A warm-up's rate may be 0, and a loss scaler leaves out a step that overflows."""
    norms = [norm for part in step.parts for norm in part.gradient.norms.values() if norm is not None]
    return any(update.learning_rate for update in step.updates) and 0 < sum(norms) < math.inf
