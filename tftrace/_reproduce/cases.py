"""Runs the call behind a finding again, and lists the snippets in which its fault may show, smallest first."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Optional

from tftrace._graphs.dataflow import Flow, Node
from tftrace._log import causes
from tftrace._log.causes import Phase
from tftrace._log.evidence import Evidence
from tftrace._replay.engine.outcome import Outcome
from tftrace._replay.engine.replayer import Replayer
from tftrace._replay.engine.sandbox import Sandbox
from tftrace._replay.experiments import non_finite
from tftrace._reproduce import symptoms
from tftrace._reproduce.snippet import Snippet
from tftrace._reproduce.symptoms import Compiled, Symptom
from tftrace._reproduce.windows import Windows
from tftrace._witness.calls import Witness, may_show
from tftrace._witness.recorded import Recorded
from tftrace._witness.traces import TraceFacts

# How many ops before and after the one that a finding names. A compiler may need some on each side for its rewrite.
_WINDOWS = ((2, 0), (5, 0), (3, 1), (5, 2), (12, 4), (40, 8))
_WHOLE = (10_000, 0)
# For a NaN, the op alone says little, so its script begins a little earlier where it can.
_NAN_WINDOWS = ((3, 0), (1, 0), (0, 0))
_NAN_GRADIENT_WINDOWS = (*_NAN_WINDOWS, (1, 1), (2, 2), (2, 4))
# One node runs once for each pass of a loop.
_MOST_ANCHORS = 64


class Case(NamedTuple):
    """A snippet, and what it may show."""

    symptom: Symptom
    snippet: Snippet
    # Its steps are there to be read, and are not to be taken out.
    keeps_steps: bool = False


def cases_for(evidence: Evidence, recorded: Recorded, sandbox: Sandbox) -> list[Case]:
    """Empty if these calls do not hold the fault, or its ops cannot stand alone."""

    @functools.cache
    def replayer_for(trace: TraceFacts) -> Replayer:
        return Replayer(sandbox, trace, recorded.variable_names, ())

    cause = evidence.cause
    calls = [
        (trace, witness)
        for trace in recorded.traces
        for witness in trace.witnesses
        if trace.event.id == evidence.trace and may_show(evidence, witness.step, witness.call)
    ]
    if isinstance(cause, causes.FirstNonFinite):
        return _for_non_finite(evidence, cause, recorded, sandbox, [witness for _, witness in calls], replayer_for)
    if isinstance(cause, causes.WrongOpGradient) and evidence.trace is None:
        return [case for step in recorded.first_eager_steps for case in _for_slope(evidence, cause, step.program)]
    for trace, witness in calls:
        replayer = replayer_for(trace)
        logged = replayer.interpreted(replayer.prepare(witness), log=True)
        if logged.stop:
            raise logged.stop
        return list(_in_call(evidence, logged))
    return []


def _in_call(evidence: Evidence, logged: Outcome) -> Iterator[Case]:
    cause, flow, failed = evidence.cause, logged.flow, logged.ops.failed
    if isinstance(cause, causes.ChangedValue):
        anchors = [op for op in flow.nodes if op.node is not None and op.node.name == cause.node]
        windows, xla = Windows(flow), isinstance(cause, causes.XlaValue)
        # Where no op was singled out, the node only gives the result that is wrong.
        snippets = list(_snippets(windows, _through_aliases(flow, anchors), (*_WINDOWS, _WHOLE)))
        for is_slight, is_loose in ((False, False), (False, True), (True, False)):
            yield from (Case(symptoms.OtherValue(Compiled(xla, is_loose), is_slight), snippet) for snippet in snippets)
    elif isinstance(cause, causes.XlaRaises):
        snippets = list(_snippets(Windows(flow, allows_draws=True), _named(flow, cause.op, evidence)[:1], _WINDOWS))
        yield from (
            Case(symptoms.OtherEnding(Compiled(xla=True), raises_eagerly=False), snippet) for snippet in snippets
        )
    elif isinstance(cause, causes.WrongOpGradient):
        yield from _for_slope(evidence, cause, flow)
    elif failed is not None:
        xla = isinstance(cause, causes.XlaSkipsError)
        for above, is_loose in itertools.product((0, 2, 5), (False, True)):
            for snippet in Windows(flow).around(failed, above, 0, returns=xla):
                yield Case(symptoms.OtherEnding(Compiled(xla, is_loose), raises_eagerly=True), snippet)


def _through_aliases(flow: Flow, ops: list[Node]) -> list[Node]:
    found = []
    for op in ops:
        while op.type in ("Identity", "AssignVariableOp") and (producer := _producer_of_value(flow, op)):
            op = producer
        found.append(op)
    return found


def _producer_of_value(flow: Flow, op: Node) -> Optional[Node]:
    return flow.producers.get(op.inputs[1 if op.type == "AssignVariableOp" else 0])


def _named(flow: Flow, op_type: Optional[str], evidence: Evidence) -> list[Node]:
    return [op for op in flow.nodes if op.type == op_type and op.location == evidence.location]


def _snippets(windows: Windows, anchors: Sequence[Node], sizes: Sequence[tuple[int, int]]) -> Iterator[Snippet]:
    for above, below in sizes:
        for anchor in anchors[: _MOST_ANCHORS if not below else 4]:
            yield from (snippet for snippet in windows.around(anchor, above, below) if snippet.steps)


def _for_slope(evidence: Evidence, cause: causes.WrongOpGradient, flow: Flow) -> Iterator[Case]:
    for snippet in _snippets(Windows(flow), _named(flow, cause.op, evidence), [(0, 0)]):
        # Every input is cast to float64, so none can stay inside the function.
        loose = {key: leaf._replace(is_constant=False) for key, leaf in snippet.leaves.items()}
        yield Case(symptoms.WrongSlope(), snippet.with_leaves(loose))


def _for_non_finite(
    evidence: Evidence,
    cause: causes.FirstNonFinite,
    recorded: Recorded,
    sandbox: Sandbox,
    witnesses: list[Witness],
    replayer_for: Callable[[TraceFacts], Replayer],
) -> list[Case]:
    for found in non_finite.search(sandbox, recorded, witnesses, replayer_for):
        if found is None or found.flow is None or found.origin.cause.op != cause.op:
            continue
        if found.origin.location not in (None, evidence.location):
            continue
        by_position = {op.position: op for op in found.flow.nodes}
        ops, windows = [by_position[position] for position in found.origin.positions], Windows(found.flow)
        cases = []
        if found.origin.cause.phase is Phase.BACKWARD:
            snippets = _snippets(windows, ops[:1], _NAN_GRADIENT_WINDOWS)
            cases += [Case(symptoms.NonFiniteGradient(), snippet, keeps_steps=True) for snippet in snippets]
        # For a gradient that only a large upstream one spoils, the backward op itself shows it.
        snippets = _snippets(windows, ops[-1:], _NAN_WINDOWS)
        return [*cases, *(Case(symptoms.NonFiniteValue(), snippet, keeps_steps=True) for snippet in snippets)]
    return []
