"""Words the kinds about gradients that are faulty in both modes: `missing-gradient` and `wrong-gradient`."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from tftrace._explain.finding import NOTE, WARNING, Finding, Fix, related_lines
from tftrace._explain.one_run.proof import Words, finding_from
from tftrace._explain.one_run.run import Run
from tftrace._explain.wording import count, figure, listed, quoted
from tftrace._log import causes, health
from tftrace._log.causes import DatasetLoop, DeadEnd, Flatness, LostUpdate
from tftrace._log.events import Gradient, GradientSite, PathCut, UntrackedVariable, Update
from tftrace._log.evidence import Evidence
from tftrace._log.health import Training
from tftrace._log.kinds import Kind

_CUTS = {
    "before-tape": (
        "{line} uses them before the tape is opened",
        Fix("Move this line inside the `with tf.GradientTape()` block."),
    ),
    "after-tape": (
        "{line} runs after the tape has closed",
        Fix("Move this line inside the `with tf.GradientTape()` block."),
    ),
    "numpy": (
        "{line} turns a tensor into a NumPy or Python value, as .numpy() does, and the tape cannot follow that",
        Fix("Keep the value a tensor, and use TensorFlow ops on it."),
    ),
    "no-gradient": (
        "their only path to the loss leads through {op} in {line}, which has no gradient",
        Fix("Use a smooth stand-in for {op} in the loss."),
    ),
    "stop-gradient": ("stop_gradient cuts their only path to the loss", Fix("Nothing, if that is meant.")),
    "assigned": (
        "{line} passes their effect on through a variable's assign, which the tape does not follow",
        Fix("Use the computed tensor itself in the loss."),
    ),
    "dataset": (
        "their path to the loss leads through an op of tf.data in {line}, which has no gradient",
        Fix("Take the gradient for each element, outside any map, or loop over a tensor with tf.range and indexing."),
    ),
    "unwatched": (
        "the tape does not watch them when {line} uses them",
        Fix("Call tape.watch on each tensor before that line, or make each variable trainable."),
    ),
    "not-a-float": ("only floats have gradients", Fix("Cast to a float dtype before the tape, and watch the result.")),
    "dead-end": (
        "what is computed from them ends at {line}, and reaches the loss, if at all, only by way of NumPy or Python",
        Fix("Make the loss depend on this result as a tensor, or leave these variables out of the sources."),
    ),
    "unused": ("nothing under the tape uses them", Fix("Use them under the tape, or leave them out of the sources.")),
    "": (
        "no path leads from them to the loss",
        Fix("Check that the loss is computed from them under the tape, with TensorFlow ops only."),
    ),
}
# These cuts are mistakes even where the variable gets a gradient elsewhere.
_MISTAKES = ("numpy", "before-tape", "after-tape", "assigned")
# These say only that the loss does not need the variable.
_NOT_NEEDED = ("unused", "dead-end", "")
_WHY_FLAT = {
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
LABEL_SUMS_FIX = Fix("Make each row of labels sum to 1: weight the per-example losses, not the labels.")


def missing_gradient_findings(run: Run) -> Iterator[Finding]:
    """Reports a source that the loss does not reach, and a trainable variable that is never a source."""
    sites = {gradient.site.id: gradient.site for gradient in run.of(Gradient)}
    first_steps = {gradient.site.id: gradient.step for gradient in reversed(run.of(Gradient))}
    use = _GradientUse(run, list(sites.values()))
    # Eagerly these pass the gradient on, and the finding about each says so.
    loops = {each.location for each in run.evidence_of(Kind.CONTROL_FLOW) if isinstance(each.cause, DatasetLoop)}
    for site in sites.values():
        missing = tuple(source.name for source in site.sources if source.missing)
        cuts = [cut for cut in run.of(PathCut) if cut.site == site.id] or [PathCut(site.id, missing, "")]
        reached_otherwise = use.reached_otherwise(site)
        for cut in cuts:
            if cut.location is not None and cut.location in loops:
                continue
            names = [name for name in cut.sources if cut.how in _MISTAKES or name not in reached_otherwise]
            if names:
                severity = NOTE if use.is_harmless(site, cuts, cut, names) else WARNING
                yield _gradient_of_none(site, cut, names, severity, first_steps[site.id])
    by_line: defaultdict[object, list[UntrackedVariable]] = defaultdict(list)
    for event in run.of(UntrackedVariable):
        if event.site in sites and use.is_forgotten(event, sites[event.site]):
            by_line[event.created_at or event.used_at].append(event)
    for events in by_line.values():
        yield _never_trained(events, sites[events[0].site], first_steps[events[0].site])


class _GradientUse:
    """Tells a gradient of None that is meant from one that is a fault, by what the rest of the run does."""

    def __init__(self, run: Run, sites: list[GradientSite]) -> None:
        self._sites = sites
        self._sources = [source for site in sites for source in site.sources]
        self._with_gradient = {source.variable for source in self._sources if not source.missing} - {None}
        self._has_updates = bool(run.of(Update))
        self._passed_as_none: set[str] = set()
        self._updated_names: set[str] = set()
        for update in run.of(Update):
            self._passed_as_none.update(update.optimizer.without_gradient)
            self._updated_names.update(update.optimizer.variables)

    def is_forgotten(self, event: UntrackedVariable, site: GradientSite) -> bool:
        """Tells whether all the rest of the variable's model is trained. Where only a part is, the user chose that."""
        if any(source.variable == event.variable for source in self._sources):
            return False
        trained = {source.variable for source in self._sources if source.name in self._updated_names}
        trained_here = {source.variable for source in site.sources} & trained
        return trained.issuperset(event.listed) and not trained_here.isdisjoint(event.listed)

    def _reached_by_another_loss(self, site: GradientSite) -> set[str]:
        return {source.name for source in site.sources if source.variable in self._with_gradient}

    def reached_otherwise(self, site: GradientSite) -> set[str]:
        """Returns the sources that get a gradient at other steps, or from another loss."""
        names = self._reached_by_another_loss(site)
        for other in self._sites:
            if other.location == site.location:
                names.update(source.name for source in other.sources if not source.missing)
        return names

    def is_harmless(self, site: GradientSite, cuts: list[PathCut], cut: PathCut, names: list[str]) -> bool:
        others_have_gradients = not all(source.missing for source in site.sources)
        kept_from_optimizer = self._passed_as_none.isdisjoint(names)
        if cut.how == "stop-gradient":
            return others_have_gradients and kept_from_optimizer
        if cut.how in _MISTAKES:
            return kept_from_optimizer and self._reached_by_another_loss(site).issuperset(names)
        if cut.how not in _NOT_NEEDED:
            return False
        if not others_have_gradients and not any(other.how in _MISTAKES for other in cuts):
            return False
        return cut.in_library or (kept_from_optimizer and (self._has_updates or cut.how != "dead-end"))


def _gradient_of_none(site: GradientSite, cut: PathCut, names: list[str], severity: str, step: int) -> Finding:
    dtypes = [source.dtype for source in site.sources if source.name in names]
    are_whole = bool(dtypes) and all(dtype.startswith(("int", "uint", "bool")) for dtype in dtypes)
    why, fix = _CUTS.get("not-a-float" if are_whole else cut.how, _CUTS[""])
    location = cut.location or site.location
    if len(names) == 1:
        why = why.replace(" them", " it").replace("their ", "its ")
    reason = why.format(op=cut.op, line=quoted(location))
    return Finding(
        kind=Kind.MISSING_GRADIENT.value,
        severity=severity,
        subject=listed(names),
        message=f"{_names_get(names)} a gradient of None: {reason}.",
        fix=fix.format(op=cut.op),
        location=location,
        related=related_lines(location, site.tape, site.location),
        step=step,
    )


def _names_get(names: list[str]) -> str:
    verb = "gets" if len(names) == 1 else "get"
    return f"{listed(names)} {verb}"


def _never_trained(events: list[UntrackedVariable], site: GradientSite, step: int) -> Finding:
    first = events[0]
    names = listed(list(dict.fromkeys(event.name for event in events)))
    location = first.created_at or first.used_at or site.location
    return Finding(
        kind=Kind.MISSING_GRADIENT.value,
        severity=WARNING,
        subject=names,
        message=(
            f"The loss depends on {names}, which is trainable and never trained: no gradient is taken for it, and its "
            "value stayed the same. Keras does not list a tf.Variable that a layer holds among the trainable weights."
        ),
        fix=Fix(
            "Make it with self.add_weight(...) or keras.Variable(...). If it should stay fixed, pass trainable=False."
        ),
        location=location,
        related=related_lines(location, first.used_at, site.location),
        step=step,
    )


def zero_gradient_findings(run: Run) -> Iterator[Finding]:
    """Reports a gradient that is exactly zero throughout, and weights that no update moves."""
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


def _dead_end(training: Training, evidence: Evidence) -> Finding:
    cause = evidence.cause
    assert isinstance(cause, DeadEnd)
    why, fix = _WHY_FLAT[cause.how]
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


def _zero_throughout(training: Training, names: list[str]) -> str:
    return f"{_names_get(names)} a gradient of exactly zero in all {count(len(training.gradients), 'step')}"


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
    related = related_lines(location, optimizer.location)
    shown = proof if all(each.confirmed for each in replays) else None
    yield Finding(Kind.MISSING_GRADIENT.value, WARNING, names, message, fix, location, related, proof=shown)


def wrong_gradient_findings(run: Run) -> Iterator[Finding]:
    """Reports a gradient that is not the slope of its value."""
    for evidence in run.evidence_of(Kind.WRONG_GRADIENT):
        cause = evidence.cause
        assert isinstance(cause, (causes.WrongSlope, causes.UnsteadyBlock))
        words = _wrong_slope_words(cause) if isinstance(cause, causes.WrongSlope) else _unsteady(cause)
        yield finding_from(evidence, words, WARNING)


def _wrong_slope_words(cause: causes.WrongSlope) -> Words:
    slopes = (
        f"along one direction it says {figure(cause.stated, 4)}, and finite differences measure "
        f"{figure(cause.measured, 4)}"
    )
    observation = (
        "It was run again on recorded inputs, and on those moved a little to each side. The two one-sided slopes "
        "agree with each other better than with the gradient."
    )
    if isinstance(cause, causes.WrongCustomGradient):
        return Words(
            cause.function,
            f"The custom gradient of {cause.function} is not the slope of its value: {slopes}. Both modes use it.",
            Fix("Derive the gradient function again, and check it with tf.test.compute_gradient."),
            observation=observation,
        )
    assert isinstance(cause, causes.WrongOpGradient)
    message = f"The gradient of {cause.op} is not the slope of its value for these inputs: {slopes}."
    fix = Fix(f"See what {cause.op} assumes of its inputs and meet that, or write the expression with simpler ops.")
    if cause.label_sums is not None:
        message, fix = f"{message} {label_sums_text(cause.label_sums)}.", LABEL_SUMS_FIX
    return Words(cause.op, message, fix, observation=observation)


def _unsteady(cause: causes.UnsteadyBlock) -> Words:
    what = f"its {cause.op} then draws other numbers" if cause.op else "it then gives another result"
    return Words(
        cause.function,
        f"tf.recompute_grad runs {cause.function} again for the backward pass, and {what}. The gradient therefore "
        "belongs to another value than the one in the loss.",
        Fix(
            "Make the random numbers, or the seed of a stateless op, outside the block and pass them in; change no "
            "state inside it."
        ),
        observation=f"It was run twice in a row on its recorded inputs, and the results were {figure(cause.change, 3)} "
        "apart.",
    )


def label_sums_text(sums: causes.LabelSums) -> str:
    """Says that an op got rows of labels which do not sum to 1."""
    return (
        f"{sums.op} needs each row of labels to sum to 1, and here they sum to between {figure(sums.lowest, 3)} "
        f"and {figure(sums.highest, 3)}"
    )
