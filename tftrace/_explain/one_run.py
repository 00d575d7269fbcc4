"""Explains one run: its graphs against eager."""

from tftrace._explain import (
    compilers,
    coverage,
    gradients,
    paths,
    randomness,
    retracing,
    skipped_python,
    stale_state,
    trace_errors,
)
from tftrace._explain.explanation import Explanation, Headlines
from tftrace._explain.finding import DIVERGENCE, ONE_RUN_KINDS, SEVERITIES, WARNING, Finding
from tftrace._explain.run import Run
from tftrace._explain.wording import count, listed
from tftrace._log.events import Event, Gradient
from tftrace._log.evidence import Evidence, Replayed

# To add a kind, add a module with `findings(run)`.
_FAMILIES = (trace_errors, paths, skipped_python, stale_state, randomness, compilers, gradients, retracing)


def explain_run(events: list[Event]) -> Explanation:
    run = Run(events)
    ranked = sorted((finding for family in _FAMILIES for finding in family.findings(run)), key=_rank)
    # One cause can show in several traces.
    causes: dict[object, Finding] = {}
    for finding in ranked:
        causes.setdefault((finding.kind, finding.location or finding.subject, _name(finding)), finding)
    findings = tuple(causes.values())
    return Explanation(
        findings,
        tuple(dict.fromkeys(coverage.gaps(run))),
        Headlines("graph and eager agree", _headline(run, findings), _headline(run, findings)),
        coverage.summary(run),
    )


def _name(finding: Finding) -> str:
    """Keras objects that share a line share the write that changed them."""
    return finding.subject.rsplit(".", 1)[-1]


def _rank(finding: Finding) -> tuple[int, bool, int, int]:
    untested = finding.severity == DIVERGENCE and not finding.confirmed
    step = 0 if finding.severity != DIVERGENCE else finding.step or 0
    return SEVERITIES.index(finding.severity), untested, step, ONE_RUN_KINDS.index(finding.kind)


def _headline(run: Run, findings: tuple[Finding, ...]) -> str:
    divergences = [finding for finding in findings if finding.severity == DIVERGENCE]
    if divergences:
        kinds = {finding.kind for finding in divergences}
        names = listed(dict.fromkeys(event.function for event in run.of(Evidence) if event.kind in kinds))
        verb = "diverge" if divergences[0].confirmed else "probably diverge"
        return f"Graph and eager {verb}{f' in {names}' if names else ''}: {count(len(divergences), 'cause')}."
    warnings = sum(finding.severity == WARNING for finding in findings)
    if not run.traces and not run.of(Gradient):
        return "Nothing to explain: no tf.function ran and no gradient was taken."
    agree = "Graph and eager agree" if run.of(Replayed) else "No divergence found"
    return (
        f"{agree}, but there {'is' if warnings == 1 else 'are'} {count(warnings, 'warning')}."
        if warnings
        else f"{agree}."
    )
