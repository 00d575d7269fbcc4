"""missing-gradient, non-finite and wrong-gradient: faults that both modes share."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Optional

import numpy as np

from tftrace._explain.finding import NOTE, WARNING, Finding
from tftrace._explain.run import Run
from tftrace._explain.wording import finding_from, from_table, listed, others, quoted
from tftrace._log.events import Gradient, GradientSite, PathCut, Update
from tftrace._log.evidence import Evidence

_CUTS = {
    "before-tape": (
        "{line} uses them before the tape is opened",
        "Move this line inside the `with tf.GradientTape()` block.",
    ),
    "after-tape": (
        "{line} runs after the tape has closed",
        "Move this line inside the `with tf.GradientTape()` block.",
    ),
    "numpy": (
        "{line} turns a tensor into a NumPy or Python value, as .numpy() does, and the tape cannot follow that",
        "Keep the value a tensor, and use TensorFlow ops on it.",
    ),
    "no-gradient": (
        "their only path to the loss leads through {op} in {line}, which has no gradient",
        "Use a smooth stand-in for {op} in the loss.",
    ),
    "stop-gradient": ("stop_gradient cuts their only path to the loss", "Nothing, if that is meant."),
    "assigned": (
        "{line} passes their effect on through a variable's assign, which the tape does not follow",
        "Use the computed tensor itself in the loss.",
    ),
    "unwatched": ("the tape does not watch them", "Call tape.watch on a tensor, or make the variable trainable."),
    "dead-end": (
        "what is computed from them ends at {line}, and reaches the loss, if at all, only by way of NumPy or Python",
        "Make the loss depend on this result as a tensor, or leave these variables out of the sources.",
    ),
    "unused": ("nothing under the tape uses them", "Use them under the tape, or leave them out of the sources."),
    "": (
        "no path leads from them to the loss",
        "Check that the loss is computed from them under the tape, with TensorFlow ops only.",
    ),
}
_SLIPS = ("numpy", "before-tape", "after-tape", "assigned")
_WRONG = {
    "custom": (
        "The custom gradient of {subject} is not the slope of its value: along one direction it says {stated}, and "
        "finite differences measure {measured}. Both modes use it.",
        "Derive the gradient function again, and check it with tf.test.compute_gradient.",
    ),
    "op": (
        "The gradient of {subject} is not the slope of its value for these inputs: along one direction it says "
        "{stated}, and finite differences measure {measured}.",
        "Give the op the inputs that it assumes; weight the per-example losses, not the labels.",
    ),
}
_SAFER = {
    "Log": "Keep the argument above 0, or use a loss that takes logits, such as "
    "tf.nn.sigmoid_cross_entropy_with_logits.",
    "Sqrt": "Keep the argument above 0: tf.sqrt(x + 1e-12).",
    "Rsqrt": "Add a small constant under the root.",
    "RealDiv": "Use tf.math.divide_no_nan, or add a small constant to the divisor.",
    "Exp": "Subtract the maximum first, or use tf.nn.softmax, tf.math.softplus or tf.reduce_logsumexp.",
    "Pow": "Keep the base above 0.",
    "Acos": "Clip the argument to just inside -1 and 1.",
    "Asin": "Clip the argument to just inside -1 and 1.",
}
# A dynamic loss scale halves at each overflow, so this many in a row are not its doing.
_MOST_OVERFLOWS = 30


def findings(run: Run) -> Iterator[Finding]:
    yield from _missing(run)
    yield from _non_finite(run)
    for evidence in run.evidence_of("wrong-gradient"):
        finding = from_table(evidence, _WRONG, WARNING)
        hint = evidence.facts.get("hint")
        yield dataclasses.replace(finding, message=f"{finding.message} {hint}.") if hint else finding


def _missing(run: Run) -> Iterator[Finding]:
    sites = {gradient.site.id: gradient.site for gradient in run.of(Gradient)}
    first_steps = {gradient.site.id: gradient.step for gradient in reversed(run.of(Gradient))}
    # A variable that gets a gradient at other steps, or from another loss, is routed, not cut off.
    served = {
        source.name
        for site in sites.values()
        for source in site.sources
        if not source.missing and _is_named(source.name)
    }
    handed_over = {name for update in run.of(Update) for name in update.optimizer.without_gradient}
    for site in sites.values():
        same_line = [other for other in sites.values() if other.location == site.location]
        sometimes = served | {source.name for other in same_line for source in other.sources if not source.missing}
        missing = [source.name for source in site.sources if source.missing]
        cuts = [cut for cut in run.of(PathCut) if cut.site == site.id] or [PathCut(site.id, tuple(missing), "")]
        partly = len(missing) < len(site.sources)
        for cut in cuts:
            is_a_slip = cut.how in _SLIPS
            names = [name for name in cut.sources if is_a_slip or name not in sometimes]
            if names:
                harmless = cut.how in ("unused", "dead-end", "") and (partly or any(c.how in _SLIPS for c in cuts))
                unnoticed = handed_over.isdisjoint(names) and (bool(run.of(Update)) or cut.how != "dead-end")
                meant = cut.how == "stop-gradient" and partly and handed_over.isdisjoint(names)
                quiet = (
                    meant
                    or (harmless and (cut.in_library or unnoticed))
                    or (is_a_slip and served.issuperset(names) and handed_over.isdisjoint(names))
                )
                yield _missing_finding(site, cut, names, NOTE if quiet else WARNING, first_steps[site.id])


def _is_named(name: str) -> bool:
    return not name.startswith(("Variable", "source ", "argument "))


def _missing_finding(site: GradientSite, cut: PathCut, names: list[str], severity: str, step: int) -> Finding:
    why, fix = _CUTS.get(cut.how, _CUTS[""])
    location = cut.location or site.location
    if len(names) == 1:
        why = why.replace(" them", " it").replace("their ", "its ")
    reason = why.format(op=cut.op, line=quoted(location))
    message = f"{listed(names)} get{'s' * (len(names) == 1)} a gradient of None: {reason}."
    related = others(location, site.tape, site.location)
    return Finding(
        "missing-gradient", severity, listed(names), message, fix.format(op=cut.op), location, related, step=step
    )


def _is_finite(gradient: Gradient) -> bool:
    return math.isfinite(gradient.target or 0) and bool(np.isfinite(np.frombuffer(gradient.packed_norms, "<f8")).all())


def _non_finite(run: Run) -> Iterator[Finding]:
    gradients = [gradient for gradient in run.of(Gradient) if gradient.target is not None]
    bad = [gradient for gradient in gradients if not _is_finite(gradient)]
    origins = run.evidence_of("non-finite")
    if not bad:
        yield from (_origin(origin, WARNING, "", trains=bool(gradients)) for origin in origins[:1])
        return
    scaled = any(update.optimizer.scales_loss for update in run.of(Update))
    lost = [gradient for gradient in bad if not math.isfinite(gradient.target or 0)]
    if (
        scaled
        and not lost
        and not (len(gradients) >= _MOST_OVERFLOWS and bad[-_MOST_OVERFLOWS:] == gradients[-_MOST_OVERFLOWS:])
    ):
        message = (
            f"Scaled gradients overflowed in {len(bad)} of {len(gradients)} steps, and the loss scaler "
            "skipped those, as it is meant to."
        )
        yield Finding("non-finite", NOTE, "loss scale", message, "Nothing.", bad[0].site.location, step=bad[0].step)
        return
    first = (lost if scaled and lost else bad)[0]
    recovered = not lost and _is_finite(gradients[-1])
    origin: Optional[Evidence] = next((item for item in origins if not scaled or item.at_step >= first.step), None)
    # Overflow that the program catches and survives is a loss scale of its own making.
    severity = NOTE if recovered and origin and origin.facts.get("narrow") else WARNING
    if origin is not None:
        yield _origin(origin, severity, " Later steps are finite again." if recovered else "")
        return
    what = (
        f"the loss is {first.target}" if first in lost else f"the gradient of {listed(first.non_finite)} is not finite"
    )
    message = f"At step {first.step}, {what}. No replay has reproduced it, so the op that made it is not known."
    fix = "Lower the learning rate, check the batch, or run with tf.debugging.enable_check_numerics."
    yield Finding(
        "non-finite",
        WARNING,
        "loss" if first in lost else listed(first.non_finite),
        message,
        fix,
        first.site.location,
        step=first.step,
    )


def _origin(evidence: Evidence, severity: str, ending: str, trains: bool = True) -> Finding:
    given = " from {operands}" if evidence.facts.get("operands") else ""
    default = (
        "Keep the inputs of this op in range; if values have been growing, lower the learning rate or clip gradients."
    )
    fix = _SAFER.get(evidence.subject, default)
    if evidence.variant == "forward" or (evidence.variant == "update" and not trains):
        what = f"{{subject}} first makes {{value}}{given}"
    elif evidence.variant == "backward":
        what = (
            "the loss is finite, but the gradient of {subject} is not: its slope is infinite or undefined there, and "
        )
        what += f"{{backward_op}} makes {{value}}{given}"
        fix += " With tf.where, guard the input too: the branch that is not taken still has a gradient."
    elif evidence.variant == "update":
        what, fix = (
            f"the gradients are finite, but {{subject}} in the update makes {{value}}{given}",
            "Check the optimizer's epsilon and learning rate.",
        )
    elif evidence.variant == "input":
        what, fix = (
            "{value} comes in with the data, and {subject} is the first op to use it",
            "Fill in or drop those values before the step.",
        )
    else:
        what, fix = (
            "a variable already holds {value} when {subject} reads it",
            "Check how the variable is initialised, loaded and assigned.",
        )
    return finding_from(
        evidence, f"At step {evidence.at_step}, {what}, in {{line}}. It reaches {{reached}}.{ending}", fix, severity
    )
