"""Finds the warnings that come from comparing two parts of one run with each other."""

import dataclasses
from collections.abc import Iterator
from typing import Optional

import numpy as np

from tftrace._explain.finding import DIVERGENCE, SUSPECT, WARNING, Finding, Fix, make_finding
from tftrace._explain.two_runs.inference.model_run import ModelRun, model_runs_of
from tftrace._explain.two_runs.logs import rows
from tftrace._explain.two_runs.logs.pair import RunPair
from tftrace._explain.two_runs.logs.steps import TrainingRun
from tftrace._explain.two_runs.origins import resume
from tftrace._explain.two_runs.training.checks import causes_in_logs
from tftrace._explain.two_runs.training.search import parting_of
from tftrace._explain.wording import few_names
from tftrace._log.comparison import Saved
from tftrace._log.events import Event, Gradient, Update
from tftrace._log.inference import InferenceBatch, Reported, Way
from tftrace._log.kinds import Kind

# Each says that the two mean one loss. Any other gradient may be taken for a purpose of its own.
_KINDS = (Kind.LOSS_REDUCTION, Kind.LOSS_BROADCAST, Kind.REGULARIZATION, Kind.TRAINING_FLAG, Kind.MASK)
_MOST_CHECKS = 4
# In standard deviations. The statistics of one small batch are off by about 0.3 by themselves.
_FAR = 0.7
_FAR_WORSE = 2.0


def warnings_of(events: list[Event]) -> list[Finding]:
    """Returns all such warnings for one log."""
    with np.errstate(all="ignore"):
        return [*_hand_check_warnings(events), *_moving_statistics_warnings(events), *_partial_saves_warnings(events)]


def _hand_check_warnings(events: list[Event]) -> Iterator[Finding]:
    """Compares a gradient taken by hand with the training that then begins on the same weights and batch."""
    for start, stop in _checks(events)[:_MOST_CHECKS]:
        pair = RunPair(events[start:stop], events[stop:], ("check by hand", "training"))
        if not pair.indices or not _on_one_batch(pair):
            continue
        first = next(iter(causes_in_logs(pair, parting_of(pair))), None)
        if first is not None and first.severity == DIVERGENCE and first.kind in _KINDS:
            opening = "A gradient is taken by hand, and training then begins on the same weights and batch."
            yield dataclasses.replace(first, severity=WARNING, message=f"{opening} {first.message}", step=None)


def _checks(events: list[Event]) -> list[tuple[int, int]]:
    """Returns the spans of events that end with a gradient whose line is not met again, and that no update uses."""
    gradients = [(at, event) for at, event in enumerate(events) if isinstance(event, Gradient)]
    updates = [at for at, event in enumerate(events) if isinstance(event, Update)]
    last_use = {event.site.id: at for at, event in gradients}
    found, start = [], 0
    for (at, taken), (following_at, following) in zip(gradients, gradients[1:]):
        is_applied = following.step != taken.step
        is_one_call = taken.call is not None and taken.call == following.call
        is_last = last_use[taken.site.id] == at
        # In one eager step, the gradients of several losses are often added up.
        begins_training = following.site.in_graph or last_use[following.site.id] > following_at
        is_trained_later = bool(updates) and updates[-1] > following_at
        if is_last and not is_applied and not is_one_call and begins_training and is_trained_later:
            found.append((start, at + 1))
        start = at + 1
    return found


def _on_one_batch(pair: RunPair) -> bool:
    own, other = map(rows.tables_of, pair.steps(pair.indices[0]))
    return bool(own and other) and rows.same_inputs(own, other) and rows.label_count(own) > 0


def _moving_statistics_warnings(events: list[Event]) -> Iterator[Finding]:
    """Finds moving statistics that make `evaluate` far worse than `fit` was on the same rows."""
    batches = (event for event in events if isinstance(event, InferenceBatch))
    if not any((each.statistics_gap or 0.0) > _FAR for batch in batches for each in batch.activations):
        return
    run = TrainingRun("run", events)
    evaluations = [event for event in run.of(Reported) if event.inference is not None]
    models = [model for model in model_runs_of(run) if model.way is Way.EVALUATE and _was_trained_on(model)]
    if not models:
        return
    model = models[-1]
    # A later evaluation from the same line was not sampled, and has the same rows.
    latest = [event for event in evaluations if event.location == model.line and event.order > model.event.order][-1:]
    finding = _statistics_warning(run, model, latest[0]) if latest else None
    if finding is not None:
        yield finding


def _was_trained_on(model: ModelRun) -> bool:
    if not any(rows.tables_of(step) for step in model.run.steps.values()):
        return False
    trained = rows.all_inputs(model.run, max(model.run.steps))
    return bool(np.mean(rows.found_in(rows.inputs_of(model.inputs), trained, rows.scale_of(model.inputs))) > 0.5)


def _statistics_warning(run: TrainingRun, model: ModelRun, evaluation: Reported) -> Optional[Finding]:
    steps = run.steps_before(evaluation.step, evaluation.order)
    recent = [run.steps[index] for index in range(steps - len(model.batch_sizes), steps) if index in run.steps]
    losses = [step.loss for step in recent if step.loss is not None]
    scales = [update.optimizer.loss_scale or 1.0 for step in recent[-1:] for update in step.updates]
    evaluated = _loss(evaluation)
    far = [each for each in model.activations if (each.statistics_gap or 0.0) > _FAR]
    call = model.layer_of(far[0]) if far else None
    if not losses or evaluated is None or call is None:
        return None
    trained = float(np.mean(losses)) / max(scales, default=1.0)
    if not 0 < _FAR_WORSE * trained < evaluated:
        return None
    message = (
        f"evaluate gives a far larger loss than training did on the same rows. Training normalizes with each batch's "
        f"statistics, and evaluate with the moving statistics of {call.name}, which are {far[0].statistics_gap:.2g} "
        f"standard deviations away from these rows' after {model.steps_before} steps"
    )
    momentum = call.settings.get("momentum")
    message += f" with momentum={momentum}." if momentum else "."
    fix = Fix("Lower the layer's momentum, train for more steps, or run the data through with training=True.")
    numbers = [("loss", f"training {trained:.6g}", f"evaluate {evaluated:.6g}")]
    shown = [call.created_at, model.line]
    return make_finding(
        Kind.LAYER_STATE, call.name, message, fix, shown, None, proof=SUSPECT, numbers=numbers, severity=WARNING
    )


def _loss(event: Reported) -> Optional[float]:
    return next((reading.value for reading in event.readings if reading.name == "loss"), None)


def _partial_saves_warnings(events: list[Event]) -> Iterator[Finding]:
    """Finds a save that leaves out variables which the model trains."""
    partial = {event.location: event for event in events if isinstance(event, Saved) and event.left_out}
    for event in partial.values():
        why = "Keras 3 saves only the variables that it has made itself."
        if event.is_checkpoint:
            why = "A checkpoint does not find all of Keras 3's layers, such as some in lists, and its assertions pass."
        message = f"{resume.what_a_save_left_out(event)} {why} After a restore they would have their first values."
        proof = "When it was written, what it holds was listed and compared with the variables of its layers."
        subject, shown = few_names(event.left_out), [event.location, event.left_out_at]
        fix = resume.fix_for_save(event)
        yield make_finding(Kind.RESUME, subject, message, fix, shown, None, proof=proof, severity=WARNING)
