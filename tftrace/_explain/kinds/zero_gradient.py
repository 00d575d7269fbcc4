"""missing-gradient: a gradient that is exactly zero throughout, or weights that no update moves."""

import dataclasses
from collections.abc import Iterator

from tftrace._explain.finding import NOTE, WARNING, Finding
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._explain.wording import count, listed, others, quoted
from tftrace._log import health
from tftrace._log.causes import DeadEnd, Flatness, LostUpdate
from tftrace._log.evidence import Evidence
from tftrace._log.health import Training
from tftrace._log.kinds import Kind

_WHY = {
    Flatness.ONE_UNIT: (
        "is taken over a single value, and so is constant",
        Fix("Use a sigmoid for a single unit, or give the softmax one unit for each class."),
    ),
    Flatness.DEAD_UNITS: (
        "gets no value above 0, and so gives only zeros",
        Fix("Use leaky_relu there, or centre what it takes on 0."),
    ),
    Flatness.CLIPPED: (
        "gets only values beyond its limit, and so always gives that limit",
        Fix("Widen the limit, or take the clip out."),
    ),
    Flatness.ZERO_WEIGHTS: (
        "multiplies by zeros that come from the weights, and these never change",
        Fix("Start the weights of all but the last layer from random values."),
    ),
    Flatness.TIMES_ZERO: (
        "multiplies by zero",
        Fix("If these variables should learn, give that factor another value than 0."),
    ),
    Flatness.OTHER: (
        "is flat at the values that it gets",
        Fix("Keep the inputs of this op where it has a slope, or use a smooth stand-in for it."),
    ),
}


def findings(run: Run) -> Iterator[Finding]:
    dead = dict(health.zero_gradients(run.trainings))
    for training in run.trainings:
        own = training.shown_by(run.evidence_of(Kind.MISSING_GRADIENT))
        ends = [each for each in own if isinstance(each.cause, DeadEnd)]
        for evidence in ends:
            yield _dead_end(training, evidence)
        # A loss of zero has nothing to learn, and a branch that is never taken gives its variables zeros.
        is_stopped = training in dead and not training.with_gradients()
        if is_stopped and not ends and training.updates and training.gradients[-1].target:
            yield _all_zero(training, [training.names[key] for key in dead[training]])
        if health.stands_still(training, run.events):
            yield from _still_weights(training, [each for each in own if isinstance(each.cause, LostUpdate)])


def _zero_throughout(training: Training, names: list[str]) -> str:
    verb = "gets" if len(names) == 1 else "get"
    return f"{listed(names)} {verb} a gradient of exactly zero in all {count(len(training.gradients), 'step')}"


def _dead_end(training: Training, evidence: Evidence) -> Finding:
    cause = evidence.cause
    assert isinstance(cause, DeadEnd)
    why, fix = _WHY[cause.how]
    names = list(cause.variables)
    proof = (
        f"Step {cause.step} was run again with {cause.nudged} changed a little. The input of "
        f"{cause.op} changes, and its output and the loss do not."
    )
    # A term with a weight of zero, or a masked one, is usually meant.
    severity = NOTE if cause.how is Flatness.TIMES_ZERO and training.with_gradients() else WARNING
    symptom = _zero_throughout(training, names)
    if cause.how is Flatness.ONE_UNIT:
        symptom = f"The loss does not depend on {listed(names)}"
    message = f"{symptom}: {cause.op} in {quoted(evidence.location)} {why}."
    words = Words(listed(names), message, fix, observation=proof)
    return dataclasses.replace(finding_from(evidence, words, severity), step=None)


def _all_zero(training: Training, names: list[str]) -> Finding:
    message = f"{_zero_throughout(training, names)}. No replay has shown the op at which it dies."
    fix = Fix("Look for an op between these variables and the loss whose gradient is zero.")
    return Finding(Kind.MISSING_GRADIENT.value, WARNING, listed(names), message, fix, training.site.location)


def _still_weights(training: Training, replays: list[Evidence]) -> Iterator[Finding]:
    updates, optimizer = training.updates, training.updates[-1].optimizer
    rates = {update.learning_rate for update in updates}
    proof = "Every sample of the weights is the same as the first"
    if rates == {0}:
        why, proof = "the learning rate is 0", f"{proof}, and the rate was read at each update."
        fix = Fix("Give the optimizer a learning rate above 0.")
    elif replays:
        rate = f", at a learning rate of {updates[-1].learning_rate:.3g}," if updates[-1].learning_rate else ""
        why = f"each update{rate} is too small to change them"
        proof = f"{proof}. A step was run again, and it writes each weight back as it was."
        fix = Fix("Raise the learning rate, and check what is done to the gradients before they are applied.")
    else:
        return
    names = listed(training.names.values())
    message = f"{names} did not move in {count(len(updates), 'update')}, although there were gradients: {why}."
    location = optimizer.created_at or optimizer.location
    related = others(location, optimizer.location)
    shown = proof if all(each.confirmed for each in replays) else None
    yield Finding(Kind.MISSING_GRADIENT.value, WARNING, names, message, fix, location, related, proof=shown)
