"""Gathers the findings about one run, ranks them, and builds its explanation."""

import dataclasses
from collections.abc import Iterable

from tftrace._explain.explanation import Explanation, Headlines, with_warnings
from tftrace._explain.finding import DIVERGENCE, KINDS, NOTE, SEVERITIES, Finding, divergences_in
from tftrace._explain.one_run import coverage
from tftrace._explain.one_run.kinds import FINDERS, non_finite, python_state
from tftrace._explain.one_run.run import Run, evidence_for_script
from tftrace._explain.wording import count, listed
from tftrace._log.events import Event, Gradient
from tftrace._log.evidence import Evidence, Replayed, ReplayStarted
from tftrace._log.kinds import Kind


def explain_run(events: list[Event], further: Iterable[Finding] = ()) -> Explanation:
    """Explains one run from its events. `further` are findings about it that do not come from its graphs."""
    run = Run(events)
    found = [finding for find in FINDERS for finding in find(run)]
    found += further
    ranked = sorted(non_finite.with_consequences_as_notes(run, found), key=_rank)
    # One cause can show in several traces.
    by_cause: dict[object, Finding] = {}
    for finding in ranked:
        by_cause.setdefault(_identity(finding), finding)
    findings = tuple(_with_need_for_python(run, finding) for finding in by_cause.values())
    return _with_lambdas_named(_explanation(run, findings))


def _explanation(run: Run, findings: tuple[Finding, ...]) -> Explanation:
    asides = []
    for finding in findings:
        if finding.kind == Kind.ROUNDING:
            asides.append((finding, f"In {finding.subject} the modes differ in their last bits only."))
    note = python_state.note_on_keras(run)
    if note is not None:
        findings = (*findings, note)
        asides.append((note, note.message))
    scriptable = tuple(item for item in findings if item.severity != NOTE and evidence_for_script(run, item))
    headlines, gaps, summary = _headlines(run, findings), coverage.gaps(run), coverage.summary(run)
    return Explanation(findings, gaps, headlines, summary, asides=tuple(asides), scriptable=scriptable)


def _with_need_for_python(run: Run, finding: Finding) -> Finding:
    """Adds to a suspect that `tftrace replay` could not test it. A reader might otherwise think that it tried."""
    is_untested = not finding.confirmed and finding.severity == DIVERGENCE and not run.of(ReplayStarted)
    if not run.from_disk or not is_untested or any(event.kind == finding.kind for event in run.of(Evidence)):
        return finding
    message = f"{finding.message} Testing it needs your Python, which tftrace replay does not run."
    return dataclasses.replace(finding, message=message)


def _with_lambdas_named(explanation: Explanation) -> Explanation:
    """Writes "the lambda" for `<lambda>` in a report's sentences. The subjects of findings keep Python's name."""

    def named(text: str) -> str:
        return text.replace("<lambda>", "the lambda")

    def in_finding(finding: Finding) -> Finding:
        return dataclasses.replace(finding, message=named(finding.message), fix=named(finding.fix))

    return dataclasses.replace(
        explanation,
        findings=tuple(map(in_finding, explanation.findings)),
        unchecked=tuple(dataclasses.replace(gap, subject=named(gap.subject)) for gap in explanation.unchecked),
        headlines=dataclasses.replace(explanation.headlines, diverge=named(explanation.headlines.diverge)),
        coverage=named(explanation.coverage),
        asides=tuple((in_finding(finding), named(sentence)) for finding, sentence in explanation.asides),
        scriptable=tuple(map(in_finding, explanation.scriptable)),
    )


def _identity(finding: Finding) -> object:
    """Returns what is equal for two findings about one cause.

    Keras objects whose setting one line changes are one cause, so only the last part of a path counts.
    """
    return finding.kind, finding.location or finding.subject, finding.subject.rsplit(".", 1)[-1]


def _rank(finding: Finding) -> tuple[int, bool, int, int]:
    is_divergence = finding.severity == DIVERGENCE
    is_suspect = is_divergence and not finding.confirmed
    step = (finding.step or 0) if is_divergence else 0
    return SEVERITIES.index(finding.severity), is_suspect, step, KINDS.index(finding.kind)


def _headlines(run: Run, findings: tuple[Finding, ...]) -> Headlines:
    has_graphs = any(trace.for_user for trace in run.traces.values()) or bool(run.of(Replayed))
    nothing = None
    if not has_graphs and not run.of(Gradient):
        nothing = "Nothing to explain: no tf.function of yours ran and no gradient was taken."
    agreement = "Graph and eager agree" if any(event.eager for event in run.of(Replayed)) else "No divergence found"
    return Headlines(
        question="graph and eager agree",
        agree=with_warnings(agreement, findings),
        diverge=_divergence(run, divergences_in(findings)),
        nothing_to_judge=nothing,
    )


def _divergence(run: Run, divergences: list[Finding]) -> str:
    found = {finding.kind for finding in divergences}
    causes = [event for event in run.of(Evidence) if event.kind.value in found and not run.is_keras_stage(event.trace)]
    functions = listed(dict.fromkeys(event.function for event in causes))
    verb = "diverge" if any(finding.confirmed for finding in divergences) else "probably diverge"
    where = f" in {functions}" if functions else ""
    return f"Graph and eager {verb}{where}: {count(len(divergences), 'cause')}."
