"""missing-gradient: a source that the loss does not reach, or a variable that is never a source, in either mode."""

from collections import defaultdict
from collections.abc import Iterator

from tftrace._explain.finding import NOTE, WARNING, Finding
from tftrace._explain.proof import Fix
from tftrace._explain.run import Run
from tftrace._explain.wording import listed, others, quoted
from tftrace._log.causes import DatasetLoop
from tftrace._log.events import Gradient, GradientSite, PathCut, UntrackedVariable, Update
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


def findings(run: Run) -> Iterator[Finding]:
    sites = {gradient.site.id: gradient.site for gradient in run.of(Gradient)}
    first_steps = {gradient.site.id: gradient.step for gradient in reversed(run.of(Gradient))}
    judge = _Judge(run, list(sites.values()))
    # Eagerly these pass the gradient on, and the finding about each says so.
    loops = {each.location for each in run.evidence_of(Kind.CONTROL_FLOW) if isinstance(each.cause, DatasetLoop)}
    for site in sites.values():
        missing = tuple(source.name for source in site.sources if source.missing)
        cuts = [cut for cut in run.of(PathCut) if cut.site == site.id] or [PathCut(site.id, missing, "")]
        routed = judge.routed(site)
        for cut in cuts:
            if cut.location is not None and cut.location in loops:
                continue
            names = [name for name in cut.sources if cut.how in _MISTAKES or name not in routed]
            if names:
                severity = NOTE if judge.is_harmless(site, cuts, cut, names) else WARNING
                yield _finding(site, cut, names, severity, first_steps[site.id])
    by_line: defaultdict[object, list[UntrackedVariable]] = defaultdict(list)
    for event in run.of(UntrackedVariable):
        if event.site in sites and judge.is_forgotten(event, sites[event.site]):
            by_line[event.created_at or event.used_at].append(event)
    for events in by_line.values():
        yield _never_trained(events, sites[events[0].site], first_steps[events[0].site])


class _Judge:
    """Tells a gradient of None that is meant from one that is a fault, by what the rest of the run does."""

    def __init__(self, run: Run, sites: list[GradientSite]) -> None:
        self._sites = sites
        self._served = {source.variable for site in sites for source in site.sources if not source.missing} - {None}
        self._handed_over = {name for update in run.of(Update) for name in update.optimizer.without_gradient}
        self._has_updates = bool(run.of(Update))
        self._updated_names = {name for update in run.of(Update) for name in update.optimizer.variables}

    def is_forgotten(self, event: UntrackedVariable, site: GradientSite) -> bool:
        """Whether all the rest of the variable's model is trained. Where only a part is, the user has chosen."""
        sources = [source for other in self._sites for source in other.sources]
        if any(source.variable == event.variable for source in sources):
            return False
        trained = {source.variable for source in sources if source.name in self._updated_names}
        trained_here = {source.variable for source in site.sources} & trained
        return trained.issuperset(event.listed) and not trained_here.isdisjoint(event.listed)

    def _served_elsewhere(self, site: GradientSite) -> set[str]:
        return {source.name for source in site.sources if source.variable in self._served}

    def routed(self, site: GradientSite) -> set[str]:
        """The sources that get a gradient at other steps, or from another loss."""
        same_line = [other for other in self._sites if other.location == site.location]
        at_other_steps = {source.name for other in same_line for source in other.sources if not source.missing}
        return at_other_steps | self._served_elsewhere(site)

    def is_harmless(self, site: GradientSite, cuts: list[PathCut], cut: PathCut, names: list[str]) -> bool:
        others_have_gradients = not all(source.missing for source in site.sources)
        kept_from_optimizer = self._handed_over.isdisjoint(names)
        if cut.how == "stop-gradient":
            return others_have_gradients and kept_from_optimizer
        if cut.how in _MISTAKES:
            return kept_from_optimizer and self._served_elsewhere(site).issuperset(names)
        if cut.how not in _NOT_NEEDED:
            return False
        if not others_have_gradients and not any(other.how in _MISTAKES for other in cuts):
            return False
        return cut.in_library or (kept_from_optimizer and (self._has_updates or cut.how != "dead-end"))


def _finding(site: GradientSite, cut: PathCut, names: list[str], severity: str, step: int) -> Finding:
    dtypes = [source.dtype for source in site.sources if source.name in names]
    are_whole = bool(dtypes) and all(dtype.startswith(("int", "uint", "bool")) for dtype in dtypes)
    why, fix = _CUTS.get("not-a-float" if are_whole else cut.how, _CUTS[""])
    location = cut.location or site.location
    if len(names) == 1:
        why = why.replace(" them", " it").replace("their ", "its ")
    reason = why.format(op=cut.op, line=quoted(location))
    verb = "gets" if len(names) == 1 else "get"
    return Finding(
        kind=Kind.MISSING_GRADIENT.value,
        severity=severity,
        subject=listed(names),
        message=f"{listed(names)} {verb} a gradient of None: {reason}.",
        fix=fix.format(op=cut.op),
        location=location,
        related=others(location, site.tape, site.location),
        step=step,
    )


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
        related=others(location, first.used_at, site.location),
        step=step,
    )
