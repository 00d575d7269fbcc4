"""Plans a job for each sign of trouble that a log shows. A run without one gets no job."""

import functools
from typing import Callable

from tftrace._log import health
from tftrace._log.comparison import ForwardPass
from tftrace._log.events import Event
from tftrace._replay.engine.sandbox import Sandbox
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.health import losses, updates, zero_gradient
from tftrace._replay.health.kept_steps import KeptSteps
from tftrace._replay.jobs import Job
from tftrace._witness.recorded import Steps


def jobs(sandbox: Sandbox, witnesses: Steps, events: list[Event], emit: Callable[[Event], None]) -> list[Job]:
    reporter, trainings = Reporter(None, emit), health.trainings_in(events)
    doubted = {event.site for event in events if isinstance(event, ForwardPass) and event.has_doubtful_loss}
    dead = dict(health.zero_gradients(trainings))
    found = []
    for training in trainings:
        given = reporter, KeptSteps(sandbox, witnesses, events, training)
        climb = health.climb_in(training)
        if climb is not None and health.odd_batch(climb, events) is None:
            found.append(Job("why the loss climbs", functools.partial(updates.overshoot, *given, climb)))
        is_doubted = not doubted.isdisjoint(training.site_ids)
        if training in dead or is_doubted:
            work = functools.partial(zero_gradient.dead_ends, *given, dead.get(training, []))
            found.append(Job("why gradients are zero", work))
        if health.stands_still(training, events):
            found.append(Job("why the weights do not move", functools.partial(updates.lost_update, *given)))
        if is_doubted:
            found.append(Job("the form of the loss", functools.partial(losses.mistakes, *given)))
    return found
