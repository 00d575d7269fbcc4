"""A report as text."""

import textwrap

from tftrace._explain.finding import Finding, Verdict


def render_verdict(verdict: Verdict) -> str:
    gaps = [f"unchecked: {gap}" for gap in verdict.unchecked]
    return "\n\n".join([verdict.headline, *map(_finding, verdict.findings), "\n".join([verdict.coverage, *gaps])])


def _finding(finding: Finding) -> str:
    lines = [f"{finding.severity}[{finding.kind}]" + (", confirmed" if finding.confirmed else "")]
    for place in filter(None, [finding.location, *finding.related]):
        lines += [f"  --> {place}", f"   |  {place.source}"]
    lines.append(textwrap.fill(finding.message, 100, initial_indent="  ", subsequent_indent="  "))
    lines += ["  " + "   ".join(row) for row in finding.numbers]
    return "\n".join([*lines, f"  fix: {finding.fix}"])
