"""Puts the sections together, as a file or as a notebook's output."""

from importlib import resources
from typing import Optional

from tftrace._explain.explanation import Explanation
from tftrace._explain.finding import DIVERGENCE
from tftrace._log.events import Event
from tftrace._render import overview
from tftrace._render.html.charts import StepAxis
from tftrace._render.html.markup import Markup, join, table, tag
from tftrace._render.html.recording import functions_section, gradients_section, timeline, values_section
from tftrace._render.html.report import findings_section, layers_section, ops_section
from tftrace._render.overview import Outline

# The policy is a second line of defence: nothing may run or load, even if some text escaped its escaping.
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    "<style>:root { color-scheme: light dark } body { max-width: 1040px; margin: 2em auto; padding: 0 1em }</style>"
)


def render_page(explanation: Explanation, events: list[Event], reference: Optional[list[Event]] = None) -> str:
    steps = (finding.step for finding in explanation.findings if finding.severity == DIVERGENCE)
    divergent = min((step for step in steps if step is not None), default=None)
    run = _run(Outline(events), None if reference is None else Outline(reference), divergent)
    head = tag("head", _HEAD, tag("title", f"tftrace: {explanation.headline}"))
    body = _styled(findings_section(explanation), ops_section(explanation.ops), layers_section(explanation.layers), run)
    return "<!DOCTYPE html>\n" + tag("html", head, tag("body", body), lang="en")


def render_report_fragment(explanation: Explanation) -> str:
    return str(_styled(findings_section(explanation)))


def render_log_fragment(events: list[Event]) -> str:
    return str(_styled(_run(Outline(events), None, None)))


def _run(run: Outline, reference: Optional[Outline], divergent: Optional[int]) -> Markup:
    length = max(outline.last_step - outline.first_step for outline in (run, reference) if outline)
    axis = StepAxis(run.first_step, run.first_step + length, divergent)
    sections = {
        "Loss and gradients": gradients_section(run, reference, axis),
        "Watched values": values_section(run, reference, axis),
        "Timeline": timeline(run, axis),
        "State that changed after tracing": table(overview.state_changes(run), limit=50),
        "Functions": functions_section(run),
        "Problems and gaps": table(overview.problems(run), limit=50),
    }
    return join(
        tag("h2", "The recording"),
        tag("p", run.sentence(), ". ", tag("span", overview.versions(run), class_="quiet")),
        (tag("section", tag("h2", title), body) for title, body in sections.items() if body),
    )


def _styled(*contents: Markup) -> Markup:
    style = resources.files("tftrace._render.html").joinpath("style.css").read_text(encoding="utf-8")
    # The second class keeps a notebook from typesetting text between dollar signs.
    return tag("div", tag("style", Markup(style)), contents, class_="tftrace tex2jax_ignore mathjax_ignore")
