"""Says which findings can become a script."""

from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.run import Run
from tftrace._explain.wording import listed
from tftrace._log.causes import CAUSE_TYPES
from tftrace._log.evidence import Evidence
from tftrace._log.kinds import Kind

_KINDS_WITH_SCRIPTS = tuple(dict.fromkeys(cause.kind.value for cause in CAUSE_TYPES if cause.fits_a_script))


def evidence_for_script(run: Run, finding: Finding) -> Optional[Evidence]:
    """The evidence behind a finding, if its cause needs none of the user's Python."""
    for event in run.of(Evidence):
        if event.cause.fits_a_script and (event.kind.value, event.location) == (finding.kind, finding.location):
            return event
    return None


def why_no_script(finding: Finding) -> str:
    opening = f"this {finding.kind} finding cannot become a script"
    if finding.kind not in _KINDS_WITH_SCRIPTS:
        return f"{opening}: only findings of the kinds {listed(_KINDS_WITH_SCRIPTS, most=9)} can"
    if finding.kind == Kind.WRONG_GRADIENT:
        return f"{opening}: it lies in your own Python, and only the gradient of a fused op can"
    return f"{opening}: no replay of this log has shown it; explain with replay on, or run tftrace replay"
