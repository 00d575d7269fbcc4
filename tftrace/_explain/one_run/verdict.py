"""Explains one run: its graphs against eager."""

import dataclasses
from collections.abc import Iterable

from tftrace._explain.explanation import Explanation, Headlines, with_warnings
from tftrace._explain.finding import DIVERGENCE, KINDS, NOTE, SEVERITIES, Finding
from tftrace._explain.one_run import coverage
from tftrace._explain.one_run.kinds import FINDERS, non_finite, python_state
from tftrace._explain.one_run.run import Run, evidence_for_script
from tftrace._explain.wording import count, listed, plainly
from tftrace._log.events import Event, Gradient
from tftrace._log.evidence import Evidence, Replayed, ReplayStarted
from tftrace._log.kinds import Kind


def explain_run(events: list[Event], further: Iterable[Finding] = ()) -> Explanation:
    """`further` are findings about the run that do not come of its graphs."""
    run = Run(events)
    found = [finding for find in FINDERS for finding in find(run)]
    found += further
    ranked = sorted(non_finite.with_consequences_as_notes(run, found), key=_rank)
    # One cause can show in several traces.
    by_cause: dict[object, Finding] = {}
    for finding in ranked:
        by_cause.setdefault(_identity(finding), finding)
    findings = tuple(_with_plain_names(_with_need_for_python(run, finding)) for finding in by_cause.values())
    rounding = [finding for finding in findings if finding.kind == Kind.ROUNDING]
    asides = tuple(
        (finding, f"In {plainly(finding.subject)} the modes differ in their last bits only.") for finding in rounding
    )
    if note := python_state.note_on_keras(run):
        findings, asides = (*findings, note), (*asides, (note, note.message))
    return Explanation(
        findings,
        tuple(dataclasses.replace(gap, subject=plainly(gap.subject)) for gap in coverage.gaps(run)),
        _headlines(run, findings),
        plainly(coverage.summary(run)),
        asides=asides,
        scriptable=tuple(item for item in findings if item.severity != NOTE and evidence_for_script(run, item)),
    )


def _with_need_for_python(run: Run, finding: Finding) -> Finding:
    """After `tftrace replay`, a reader may take a suspect for one that was tested in vain."""
    is_untested = not finding.confirmed and finding.severity == DIVERGENCE and not run.of(ReplayStarted)
    if not run.from_disk or not is_untested or any(event.kind == finding.kind for event in run.of(Evidence)):
        return finding
    message = f"{finding.message} Testing it needs your Python, which tftrace replay does not run."
    return dataclasses.replace(finding, message=message)


def _with_plain_names(finding: Finding) -> Finding:
    return dataclasses.replace(finding, message=plainly(finding.message), fix=plainly(finding.fix))


def _identity(finding: Finding) -> object:
    """Keras objects whose setting one line changes are one cause, so only the last part of a path counts."""
    return finding.kind, finding.location or finding.subject, finding.subject.rsplit(".", 1)[-1]


def _rank(finding: Finding) -> tuple[int, bool, int, int]:
    is_divergence = finding.severity == DIVERGENCE
    is_suspect = is_divergence and not finding.confirmed
    step = (finding.step or 0) if is_divergence else 0
    return SEVERITIES.index(finding.severity), is_suspect, step, KINDS.index(finding.kind)


def _headlines(run: Run, findings: tuple[Finding, ...]) -> Headlines:
    has_graphs = any(trace.for_user for trace in run.traces.values()) or bool(run.of(Replayed))
    is_empty = not has_graphs and not run.of(Gradient)
    agreement = "Graph and eager agree" if any(event.eager for event in run.of(Replayed)) else "No divergence found"
    return Headlines(
        question="graph and eager agree",
        agree=with_warnings(agreement, findings),
        diverge=_divergence(run, [finding for finding in findings if finding.severity == DIVERGENCE]),
        nothing_to_judge="Nothing to explain: no tf.function of yours ran and no gradient was taken."
        if is_empty
        else None,
    )


def _divergence(run: Run, divergences: list[Finding]) -> str:
    found = {finding.kind for finding in divergences}
    causes = [event for event in run.of(Evidence) if event.kind.value in found and not run.is_keras_stage(event.trace)]
    functions = listed(dict.fromkeys(event.function for event in causes))
    verb = "diverge" if any(finding.confirmed for finding in divergences) else "probably diverge"
    where = f" in {plainly(functions)}" if functions else ""
    return f"Graph and eager {verb}{where}: {count(len(divergences), 'cause')}."
