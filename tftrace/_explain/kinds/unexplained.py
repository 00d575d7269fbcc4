"""unexplained: a replay showed a difference, and no experiment found its cause."""

import dataclasses
from collections.abc import Iterator

from tftrace._explain.finding import Finding
from tftrace._explain.kinds.graph_rewrite import without_grappler
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._log import causes
from tftrace._log.evidence import Evidence
from tftrace._log.kinds import Kind

_DOUBT = "A replay showed the difference, and not its cause."


def findings(run: Run) -> Iterator[Finding]:
    for evidence in run.evidence_of(Kind.UNEXPLAINED):
        yield finding_from(evidence, dataclasses.replace(_words(evidence), doubt=_DOUBT))


def _words(evidence: Evidence) -> Words:
    cause = evidence.cause
    if isinstance(cause, causes.GraphRaises):
        op = cause.op or "the graph"
        return Words(
            op,
            f"{evidence.function} runs eagerly, but its graph fails at {op}.",
            Fix("Run this function eagerly: take its tf.function off, or compile with run_eagerly=True."),
        )
    if isinstance(cause, causes.UnexplainedCompiled):
        return without_grappler(evidence, cause)
    assert isinstance(cause, causes.UnexplainedPython)
    message = f"Graph and eager differ in {evidence.function} for no reason that tftrace knows. "
    message += f"The first op that differs is {cause.eager_op}." if cause.eager_op else f"It shows in {cause.where}."
    return Words(cause.where, message, Fix("Look at the values on this line with tftrace.watch, in each mode."))
