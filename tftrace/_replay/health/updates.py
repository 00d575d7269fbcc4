"""Tests what the update of a kept step does to its weights and its loss."""

from typing import Optional

from tftrace._compat import tensors
from tftrace._log import causes
from tftrace._log.events import Location
from tftrace._log.evidence import Observation
from tftrace._log.health import Climb
from tftrace._replay.arrays import widened
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.health.kept_steps import KeptSteps, TrainingStep
from tftrace._replay.limits import Stop
from tftrace._replay.same_step.step_run import ResultId, Sort

_SHARES = (0.1, 0.01, 1e-3, 1e-4, 1e-6, 1e-9)
_STEPS_IN_THE_CLIMB = 2


def overshoot(reporter: Reporter, steps: KeptSteps, climb: Climb) -> None:
    """Reports an update so large that it raises the loss of its own batch, while a part of it lowers that loss."""
    first = climb.onset - 1
    inside = [index for index in steps.indices if first <= index < len(climb.losses)][:_STEPS_IN_THE_CLIMB]
    before = [index for index in steps.indices if index < first]
    # Just before the climb, the loss may be so small that it is all rounding.
    for index in sorted({*inside, *before[-1:], *before[1:2]}, key=lambda index: abs(index - first)):
        step = steps.open(index)
        if not step.step.witness.is_as_it_was:
            raise Stop("the weights of its steps did not fit the memory budget")
        cause = _overshoot_in(step, climb) if step.is_faithful else None
        if cause is not None:
            reporter.report(cause, Observation(), _line_of_rate(step), related=_other_lines(step), step=step.number)
            return


def _overshoot_in(step: TrainingStep, climb: Climb) -> Optional[causes.Overshoot]:
    training = step.training
    own_rate, later_rate = training.rate_after(step.index), training.rate_after(climb.onset - 1)
    # An update is in proportion to the rate, so a step from before the climb can be given the rate of the climb.
    is_rescaled = step.index < climb.onset - 1 and bool(own_rate and later_rate and later_rate > own_rate)
    scale = later_rate / own_rate if is_rescaled and later_rate and own_rate else 1.0
    after = step.step.values_after(training.names.keys() & step.step.handles.keys())
    before = {key: widened(tensors.host_view(step.step.value_of(key))) for key in after}

    def loss_after(share: float) -> float:
        moved = {key: start + share * scale * (widened(after[key]) - start) for key, start in before.items()}
        return step.loss_in(step.run_from(moved))

    # Any update may raise a loss a little. This one has to be fit to explain the climb.
    growth = (climb.losses[climb.peak] / climb.usual) ** (1 / (climb.peak - climb.onset + 1))
    raised = loss_after(1.0) if after else step.loss
    if raised - step.loss <= abs(step.loss) * (min(growth**0.5, 2.0) - 1):
        return None
    for share in _SHARES:
        if (lowered := loss_after(share)) < step.loss:
            rate = later_rate if is_rescaled else own_rate
            return causes.Overshoot(*step.site_and_step, step.loss, raised, lowered, share, rate, is_rescaled)
    return None


def lost_update(reporter: Reporter, steps: KeptSteps) -> None:
    """Does the step write its weights, and leave them as they were? One that only gathers gradients writes none."""
    step = steps.last
    changes = [step.run.results.get(ResultId(Sort.CHANGE, key)) for key in step.training.names]
    written = [change for change in changes if change is not None]
    if written and not any(change.mark.length for change in written):
        cause = causes.LostUpdate(*step.site_and_step)
        reporter.report(cause, Observation(), _line_of_rate(step), related=_other_lines(step), step=step.number)


def _line_of_rate(step: TrainingStep) -> Optional[Location]:
    """Returns where the optimizer was made, or else where the program writes a weight."""
    update = step.training.update_after(step.index)
    if update is not None:
        return update.optimizer.created_at or update.optimizer.location
    writes = (op for op in step.run.ops if op.writes and not step.training.names.keys().isdisjoint(op.variables))
    return next((op.location for op in writes), None)


def _other_lines(step: TrainingStep) -> list[Optional[Location]]:
    update = step.training.update_after(step.index)
    return [update.optimizer.location if update else step.training.site.location]
