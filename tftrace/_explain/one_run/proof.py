"""Makes a finding from evidence and its words, with the proof that its basis allows and no more."""

import math
from dataclasses import dataclass
from typing import Optional

from tftrace._explain.finding import DIVERGENCE, Finding, Fix
from tftrace._log.evidence import Evidence, Intervention, Observation, Rule

_MADE_UP = "No real input of this function was at hand, so the replay used made-up numbers of the right shapes."


@dataclass(frozen=True)
class Words:
    """Holds what is said about one cause. The evidence's basis picks one of the last three fields."""

    subject: str
    message: str
    fix: Fix
    # What was changed, as the opening of a sentence: "With jit_compile off".
    intervention: str = "With this cause taken away"
    # What was run and what it showed.
    observation: str = "A replay showed it directly."
    # Why it is only a suspect.
    doubt: str = "No experiment has confirmed this."


def finding_from(evidence: Evidence, words: Words, severity: str = DIVERGENCE) -> Finding:
    """Builds a finding. An intervention or an observation gives it a proof, and a rule adds a doubt to its message."""
    message, proof = words.message, _proof(evidence, words)
    if isinstance(evidence.basis, Rule):
        message += f" {_MADE_UP if evidence.made_up_input else words.doubt}"
    elif proof and evidence.made_up_input:
        proof += f" {_MADE_UP}"
    return Finding(
        kind=evidence.kind.value,
        severity=severity,
        subject=words.subject,
        message=message,
        fix=words.fix,
        location=evidence.location,
        related=evidence.related,
        step=evidence.at_step,
        numbers=tuple((row.what, f"eager {row.eager}", f"graph {row.graph}") for row in evidence.differences),
        proof=proof,
    )


def _proof(evidence: Evidence, words: Words) -> Optional[str]:
    if not evidence.confirmed:
        return None
    if isinstance(evidence.basis, Intervention):
        return f"{words.intervention}, {_effect(evidence.basis)}."
    if isinstance(evidence.basis, Observation):
        return words.observation
    return "A replay confirmed this when the log was made. Logs of format 1 do not say how."


def _effect(basis: Intervention) -> str:
    if basis.before is None or basis.after is None or not math.isfinite(basis.before):
        return f"the two no longer differ in {basis.result}"
    return f"the difference in {basis.result} goes from {basis.before:.3g} to {basis.after:.3g}"
