"""Explains two runs of one program, one with graphs and one eager."""

import dataclasses
from typing import Optional

import numpy as np

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import DIVERGENCE, NOTE, SEVERITIES, TWO_RUN_KINDS, Finding
from tftrace._explain.one_run import explain_run
from tftrace._explain.two_runs import wording
from tftrace._explain.two_runs.pair import distance, size
from tftrace._explain.two_runs.verdict import explain_pair
from tftrace._log.comparison import ForwardPass
from tftrace._log.events import Call, Event, Raised, Trace

Results = tuple[list[np.ndarray], list[np.ndarray]]
# Looser than for a single step: a result can come at the end of long training.
_ROUNDING = 1e-3


def explain_modes(graph: list[Event], eager: list[Event], results: Optional[Results]) -> Explanation:
    """`results` are the numbers that each run returned; None if the graph run raised."""
    alone = explain_run(graph)
    trains = all(any(isinstance(event, ForwardPass) for event in events) for events in (graph, eager))
    pair = (
        explain_pair(graph, eager, ("graph run", "eager run")) if trains else Explanation((), (), alone.headlines, "")
    )
    stages = [_fair(finding) for finding in pair.findings if finding.kind in (*TWO_RUN_KINDS, "unexplained")]
    if any(finding.severity == DIVERGENCE for finding in alone.findings):
        # In one program, what the stages see is the effect of what the replay found.
        stages = [finding for finding in stages if finding.kind in ("initial-weights", "optimizer-state")]
    findings = sorted([*alone.findings, *stages], key=lambda finding: SEVERITIES.index(finding.severity))
    drew = any(finding.kind == "random-draws" for finding in findings)
    if not any(finding.severity == DIVERGENCE for finding in findings) and not (drew and results):
        findings[:0] = _raised(graph) if results is None else _different_results(graph, *results)
    gaps = [*alone.unchecked, *(gap for gap in pair.unchecked if gap.reason not in {g.reason for g in alone.unchecked})]
    if results is not None and not any(isinstance(event, Call) for event in graph):
        gaps.append(Gap("graph mode", "no tf.function ran, so both runs were eager"))
    if drew:
        gaps.append(Gap("the steps after the first random draw", "the modes draw other numbers from the same seed"))
    first = next((finding for finding in findings if finding.severity == DIVERGENCE), None)
    headline = f"The graph run and the eager run {f'differ: {first.subject}' if first else 'show no divergence'}."
    returned = f"Compared {wording.counted(len(results[0]), 'returned value')}." if results and results[0] else ""
    return Explanation(
        tuple(findings),
        tuple(gaps),
        Headlines("the graph run and the eager run agree", headline, headline),
        " ".join(filter(None, [pair.coverage, returned, alone.coverage])),
    )


def _fair(finding: Finding) -> Finding:
    if finding.kind == "random-draws":
        return dataclasses.replace(finding, severity=NOTE)
    if finding.kind in ("initial-weights", "optimizer-state") and not finding.step:
        return dataclasses.replace(
            finding, fix="Make the model and the optimizer inside the function given to compare."
        )
    return finding


def _raised(graph: list[Event]) -> list[Finding]:
    failure = [event.failure for event in graph if isinstance(event, Raised)][-1]
    message = f"The program runs eagerly, but with graphs it raises {failure.type}: {failure.message}"
    fix = "Look at what this line takes from a tf.function, or from the first call of the program."
    return [wording.finding("trace-error", failure.type, message, fix, [failure.location], 0)]


def _different_results(graph: list[Event], own: list[np.ndarray], other: list[np.ndarray]) -> list[Finding]:
    at = next((at for at, both in enumerate(zip(own, other)) if not _same(*both)), None)
    if at is None and len(own) == len(other):
        return []
    message = f"The graph run returns {len(own)} values and the eager run {len(other)}."
    numbers = []
    if at is not None:
        message = "The runs return different values, and no replayed call shows why. Random draws differ between the"
        message += " modes, and anything that the function does not make itself carries over to its second call."
        texts = [np.array2string(side[at].ravel(), precision=4, threshold=6) for side in (own, other)]
        numbers = [(f"returned value {at}", f"graph {texts[0]}", f"eager {texts[1]}")]
    lines = [event.definition for event in graph if isinstance(event, Trace) and event.user_defined]
    fix = "Make all state inside the function, and draw with tf.random.stateless_* or a tf.random.Generator."
    return [wording.finding("unexplained", "the returned values", message, fix, lines, 0, numbers)]


def _same(own: np.ndarray, other: np.ndarray) -> bool:
    if own.shape != other.shape or own.dtype.kind != "f":
        return np.array_equal(own, other)
    finite = np.isfinite(other)
    if not np.array_equal(own[~finite], other[~finite], equal_nan=True):
        return False
    return distance(own[finite], other[finite]) <= _ROUNDING * size(other[finite]) + 1e-6
