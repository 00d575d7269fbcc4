"""The findings of a report."""

from tftrace._explain.explanation import Explanation, Gap, Verdict
from tftrace._explain.finding import Finding, lines_with_owners
from tftrace._log.events import Location
from tftrace._render import text
from tftrace._render.html.markup import Markup, highlighted, join, table, tag
from tftrace._render.terminal import remarks_on

_HEADLINE_CLASSES = {Verdict.DIVERGE: "alarm", Verdict.INCONCLUSIVE: "doubt"}


def findings_section(explanation: Explanation) -> Markup:
    gaps = list(map(_gap, explanation.unchecked))
    return join(
        tag("h1", explanation.headline, class_=_HEADLINE_CLASSES.get(explanation.verdict)),
        tag("p", explanation.summary, class_="quiet"),
        map(_finding, explanation.findings_in_full),
        tag("article", tag("h3", "Not checked"), tag("ul", gaps), class_="finding") if gaps else "",
    )


def _gap(gap: Gap) -> Markup:
    where = tag("span", f" {text.place(gap.location)}", class_="quiet") if gap.location else ""
    return tag("li", tag("b", gap.subject), ": ", gap.reason, where)


def _finding(finding: Finding) -> Markup:
    remarks = (tag("span", remark, class_="remark") for remark in remarks_on(finding))
    return tag(
        "article",
        tag("h3", tag("span", f"{finding.severity}[{finding.kind}]", class_="kind"), " ", finding.subject, remarks),
        (_source(line, owner, line is finding.location) for line, owner in lines_with_owners(finding)),
        tag("p", finding.message, class_="prose"),
        table(finding.numbers),
        tag("p", tag("b", "Proof: "), finding.proof, class_="prose") if finding.proof else "",
        tag("p", tag("b", "Fix: "), finding.fix, class_="prose") if finding.fix else "",
        class_=f"finding {finding.severity}",
    )


def _source(location: Location, owner: str, is_primary: bool) -> Markup:
    role = "primary" if is_primary else "related"
    where = text.place(location) + (f" in {location.function}" if location.function else "")
    where += f" ({owner})" if owner else ""
    code = tag("pre", highlighted(location.source)) if location.source else ""
    return tag("div", tag("div", where, class_="quiet", title=location), code, class_=f"source {role}")
