"""layer-state in one run: moving statistics make `evaluate` far worse than `fit` was on the same rows."""

from collections.abc import Iterator
from typing import Optional

import numpy as np

from tftrace._explain.finding import WARNING, Finding
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs import rows, wording
from tftrace._explain.two_runs.inference.work import Work, works_of
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._log.events import Event
from tftrace._log.inference import InferenceBatch, Reported, Way
from tftrace._log.kinds import Kind

# In standard deviations. The statistics of one small batch are off by about 0.3 by themselves.
_FAR = 0.7
_FAR_WORSE = 2.0


def findings(events: list[Event]) -> Iterator[Finding]:
    batches = (event for event in events if isinstance(event, InferenceBatch))
    if not any((each.statistics_gap or 0.0) > _FAR for batch in batches for each in batch.activations):
        return
    run = TrainingRun("run", events)
    evaluations = [event for event in run.of(Reported) if event.inference is not None]
    works = [work for work in works_of(run) if work.way is Way.EVALUATE and _was_trained_on(work)]
    if not works:
        return
    work = works[-1]
    # A later evaluation from the same line was not sampled, and has the same rows.
    latest = [event for event in evaluations if event.location == work.line and event.order > work.event.order][-1:]
    finding = _finding(run, work, latest[0]) if latest else None
    if finding is not None:
        yield finding


def _was_trained_on(work: Work) -> bool:
    if not any(rows.tables_of(step) for step in work.run.steps.values()):
        return False
    trained = rows.all_inputs(work.run, max(work.run.steps))
    return bool(np.mean(rows.found_in(rows.inputs_of(work.inputs), trained, rows.scale_of(work.inputs))) > 0.5)


def _loss(event: Reported) -> Optional[float]:
    return next((reading.value for reading in event.readings if reading.name == "loss"), None)


def _finding(run: TrainingRun, work: Work, evaluation: Reported) -> Optional[Finding]:
    steps = run.steps_before(evaluation.step, evaluation.order)
    recent = [run.steps[index] for index in range(steps - len(work.batch_sizes), steps) if index in run.steps]
    losses = [step.loss for step in recent if step.loss is not None]
    scales = [update.optimizer.loss_scale or 1.0 for step in recent[-1:] for update in step.updates]
    evaluated = _loss(evaluation)
    far = [each for each in work.activations if (each.statistics_gap or 0.0) > _FAR]
    call = work.layer_of(far[0]) if far else None
    if not losses or evaluated is None or call is None:
        return None
    trained = float(np.mean(losses)) / max(scales, default=1.0)
    if not 0 < _FAR_WORSE * trained < evaluated:
        return None
    message = (
        f"evaluate gives a far larger loss than training did on the same rows. Training normalizes with each batch's "
        f"statistics, and evaluate with the moving statistics of {call.name}, which are {far[0].statistics_gap:.2g} "
        f"standard deviations away from these rows' after {work.steps_before} steps"
    )
    momentum = call.settings.get("momentum")
    message += f" with momentum={momentum}." if momentum else "."
    fix = Fix("Lower the layer's momentum, train for more steps, or run the data through with training=True.")
    numbers = [("loss", f"training {trained:.6g}", f"evaluate {evaluated:.6g}")]
    shown = [call.created_at, work.line]
    return wording.finding(
        Kind.LAYER_STATE, call.name, message, fix, shown, None, proof=wording.SUSPECT, numbers=numbers, severity=WARNING
    )
