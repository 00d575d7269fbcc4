"""Explains two runs of one program, one with graphs and one eager."""

import dataclasses
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import (
    NOTE,
    SEVERITIES,
    SUSPECT,
    TWO_RUN_KINDS,
    Finding,
    Fix,
    first_divergence,
    make_finding,
)
from tftrace._explain.one_run.verdict import explain_run
from tftrace._explain.two_runs.logs.variables import distance, size
from tftrace._explain.two_runs.verdict import explain_pair
from tftrace._explain.wording import count, sentences
from tftrace._log.comparison import ForwardPass
from tftrace._log.events import Call, Event, Raised, Trace
from tftrace._log.kinds import Kind
from tftrace._log.parts import EventsByType

# The numbers that the graph run returned, and those of the eager run.
Results = tuple[list[np.ndarray], list[np.ndarray]]
# Looser than for a single step: a result can come at the end of long training.
_ROUNDING = 1e-3
# These come from state that the program's first call left behind, whatever else is wrong.
_CARRIED_OVER = (Kind.INITIAL_WEIGHTS, Kind.OPTIMIZER_STATE)


class _TrainingResult(NamedTuple):
    """Holds what comparing the two runs' training gave."""

    findings: list[Finding]
    gaps: tuple[Gap, ...]
    coverage: str


def explain_modes(graph: list[Event], eager: list[Event], results: Optional[Results]) -> Explanation:
    """Explains the graph run against the eager run, for `compare`. `results` is None if the graph run raised."""
    alone, training = explain_run(graph), _compare_training(graph, eager)
    in_training = training.findings
    if first_divergence(alone.findings):
        # In one program, what the comparison of the training sees is the effect of what the replay found.
        in_training = [finding for finding in in_training if finding.kind in _CARRIED_OVER]
    findings = sorted([*alone.findings, *in_training], key=lambda finding: SEVERITIES.index(finding.severity))
    drew = any(finding.kind == Kind.RANDOM_DRAWS for finding in findings)
    if not first_divergence(findings):
        if results is None:
            findings.insert(0, _raised(graph))
        elif not drew:
            findings[:0] = _different_results(graph, *results)

    known_reasons = {gap.reason for gap in alone.unchecked}
    gaps = [*alone.unchecked, *(gap for gap in training.gaps if gap.reason not in known_reasons)]
    if drew:
        # No remedy: the replay of the graph run gives both modes the same draws, and has its own gaps.
        gaps.append(Gap("the steps after the first random draw", "the modes draw other numbers from the same seed"))
    returned = len(results[0]) if results else 0
    nothing = None
    if results is not None and not any(isinstance(event, Call) for event in graph):
        remedy = "Wrap the step in tf.function, or compile the model without run_eagerly."
        gaps.append(Gap("graph mode", "no tf.function ran, so both runs were eager", remedy))
        if not returned and not training.coverage:
            nothing = "Nothing was compared: the program ran no tf.function, did not train and returned no numbers."

    first = first_divergence(findings)
    headlines = Headlines(
        "the graph run and the eager run agree",
        agree="The graph run and the eager run show no divergence.",
        diverge=f"The graph run and the eager run differ: {first.subject}." if first else "",
        nothing_to_judge=nothing,
    )
    results_compared = f"Compared {count(returned, 'returned value')}." if returned else ""
    coverage = sentences(training.coverage, results_compared, alone.coverage)
    return Explanation(tuple(findings), tuple(gaps), headlines, coverage)


def _compare_training(graph: list[Event], eager: list[Event]) -> _TrainingResult:
    if not EventsByType(graph).of(ForwardPass) or not EventsByType(eager).of(ForwardPass):
        return _TrainingResult([], (), "")
    pair = explain_pair(graph, eager, ("graph run", "eager run"), training_only=True)
    findings = [_for_one_program(finding) for finding in pair.findings if finding.kind in TWO_RUN_KINDS]
    return _TrainingResult(findings, pair.unchecked, pair.coverage)


def _for_one_program(finding: Finding) -> Finding:
    """Adapts a finding about two runs to the case in which both are calls of one function."""
    if finding.kind == Kind.RANDOM_DRAWS:
        return dataclasses.replace(finding, severity=NOTE)
    if finding.kind in _CARRIED_OVER and not finding.step:
        fix = Fix("Make the model and the optimizer inside the function given to compare.")
        return dataclasses.replace(finding, fix=fix)
    return finding


def _raised(graph: list[Event]) -> Finding:
    failure = [event.failure for event in graph if isinstance(event, Raised)][-1]
    message = f"The program runs eagerly, but with graphs it raises {failure.type}: {failure.message}"
    fix = Fix("Look at what this line takes from a tf.function, or from the first call of the program.")
    proof = (
        f"The program was called twice from the same seeds. The eager call returned; the next raised {failure.type}."
    )
    return make_finding(Kind.TRACE_ERROR, failure.type, message, fix, [failure.location], 0, proof=proof)


def _different_results(graph: list[Event], own: list[np.ndarray], other: list[np.ndarray]) -> list[Finding]:
    position = next((at for at, both in enumerate(zip(own, other)) if not _same(*both)), None)
    numbers = []
    if position is not None:
        message = (
            "The runs return different values, and no replayed call shows why. Random draws differ between the "
            "modes, and anything that the function does not make itself carries over to its second call."
        )
        texts = [np.array2string(side[position].ravel(), precision=4, threshold=6) for side in (own, other)]
        numbers = [(f"returned value {position}", f"graph {texts[0]}", f"eager {texts[1]}")]
    elif len(own) != len(other):
        message = f"The graph run returns {len(own)} values and the eager run {len(other)}."
    else:
        return []
    shown = [event.definition for event in graph if isinstance(event, Trace) and event.user_defined]
    fix = Fix("Make all state inside the function, and draw with tf.random.stateless_* or a tf.random.Generator.")
    subject = "the returned values"
    return [make_finding(Kind.UNEXPLAINED, subject, message, fix, shown, 0, proof=SUSPECT, numbers=numbers)]


def _same(own: np.ndarray, other: np.ndarray) -> bool:
    if own.shape != other.shape or own.dtype.kind != "f":
        return np.array_equal(own, other)
    finite = np.isfinite(other)
    if not np.array_equal(own[~finite], other[~finite], equal_nan=True):
        return False
    return distance(own[finite], other[finite]) <= _ROUNDING * size(other[finite]) + 1e-6
