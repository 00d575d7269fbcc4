"""graph-rewrite: Grappler or the runtime rewrites ops, and the result changes beyond rounding."""

from collections.abc import Iterator
from typing import NamedTuple

from tftrace._explain.finding import Finding
from tftrace._explain.proof import Fix, Words, finding_from
from tftrace._explain.run import Run
from tftrace._explain.wording import listed, quoted
from tftrace._log import causes
from tftrace._log.evidence import Evidence
from tftrace._log.kinds import Kind

# Switching this on switches all of Grappler off.
_WHOLE_OF_GRAPPLER = "disable_meta_optimizer"


class ChangedOps(NamedTuple):
    """The phrases that every changed value shares, whichever compiler changed it."""

    subject: str
    ops: str
    # A sentence with a space before it, or nothing.
    special_input: str
    advice: str


def findings(run: Run) -> Iterator[Finding]:
    for evidence in run.evidence_of(Kind.GRAPH_REWRITE):
        cause = evidence.cause
        assert isinstance(cause, causes.RewrittenValue)
        words = _by_grappler(evidence, cause) if cause.passes else without_grappler(evidence, cause)
        yield finding_from(evidence, words)


def changed_ops(evidence: Evidence, cause: causes.ChangedValue) -> ChangedOps:
    subject, ops = evidence.function, "an op that could not be singled out"
    if cause.ops:
        subject, ops = cause.ops[-1], f"{', '.join(cause.ops)} ({quoted(evidence.location)})"
    if cause.special_input is None:
        return ChangedOps(subject, ops, "", Fix("Write this expression another way"))
    value = cause.special_input.value
    special_input = f" Its input holds {value}, which the two treat differently."
    return ChangedOps(subject, ops, special_input, Fix(f"Keep {value} out of this op's input"))


def without_grappler(evidence: Evidence, cause: causes.ChangedValue) -> Words:
    changed = changed_ops(evidence, cause)
    return Words(
        changed.subject,
        f"On call {cause.call} of {evidence.function}, the graph computes {changed.ops} differently from eager, beyond "
        "rounding, also with Grappler off, which leaves the runtime's own rewrites, such as oneDNN's."
        f"{changed.special_input}",
        Fix(f"{changed.advice}, or try TF_ENABLE_ONEDNN_OPTS=0."),
        observation="The ops that lead to this result were run one by one, and as a graph of their own, on the same "
        "inputs. The values first part at this op.",
    )


def _by_grappler(evidence: Evidence, cause: causes.RewrittenValue) -> Words:
    changed = changed_ops(evidence, cause)
    is_whole = cause.passes == (_WHOLE_OF_GRAPPLER,)
    culprit = "Grappler" if is_whole else f"Grappler's {listed(cause.passes)} pass"
    options = ", ".join(f'"{name}": {is_whole}' for name in cause.passes)
    return Words(
        changed.subject,
        f"{culprit} rewrites {changed.ops} in {evidence.function}, and on call {cause.call} that changes the result "
        f"beyond rounding.{changed.special_input} With it off, the graph agrees with eager.",
        Fix(f"{changed.advice}, or call tf.config.optimizer.set_experimental_options({{{options}}})."),
        intervention=f"In a copy of the real graph with {'Grappler' if is_whole else listed(cause.passes)} off",
    )
