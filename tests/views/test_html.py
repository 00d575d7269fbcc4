import dataclasses
import math
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from made_logs import FINDING, finding, training, verdict

import tftrace
from tftrace._explain.explanation import LayerChart, LayerPoint
from tftrace._log.events import Call, Gradient, Location
from tftrace._render.html import charts
from tftrace._render.html.page import render_page
from tftrace._render.overview import Outline

HOSTILE = """"'></svg></style></title></pre><script>document.title='taken'</script><img src=x onerror=alert(1)>"""
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def count(self, classes):
        return sum(attributes.get("class") == classes for _, attributes in self.elements)


def hostile_page():
    place = Location(HOSTILE, 1, HOSTILE, HOSTILE)
    found = finding(subject=HOSTILE, message=HOSTILE, fix=HOSTILE, location=place, numbers=((HOSTILE,) * 3,))
    events = training(names=(HOSTILE,), watched=HOSTILE)
    for event in events:
        if hasattr(event, "function"):
            event.function = HOSTILE
    return render_page(verdict(found, gaps=[(HOSTILE, HOSTILE)]), events)


def assert_inert(page):
    assert not {"script", "img"} & {tag for tag, _ in page.elements}
    assert not {"src", "href", "onerror"} & {name for _, attributes in page.elements for name in attributes}
    assert page.text.count(HOSTILE) >= 10


def test_the_page_shows_the_finding_and_the_run(tmp_path):
    tftrace.Report(verdict(FINDING), training()).save_html(tmp_path / "report.html")
    markup = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = Page(markup)
    shown = [FINDING.message, FINDING.location.source, "first divergent step: 3", "closest: trace 1", "step 1: 4"]
    assert [words for words in [*shown, "no gradient (None)", "mask", "[5. 7.]"] if words not in page.text] == []
    assert '<span class="keyword">if</span>' in markup
    assert "<mark>float32[32, 8]</mark></td><td><mark>float32[7, 8]</mark>" in markup
    assert (page.count("traced"), page.count("changed")) == (2, 1)
    with pytest.raises(FileExistsError):
        tftrace.Report(verdict()).save_html(tmp_path / "report.html")


def test_two_runs_are_overlaid_although_their_names_and_steps_differ():
    reference = training(names=("dense_1/kernel", "dense_1/bias"), scale=3.0)
    for event in reference:
        event.step += 100
    page = Page(render_page(verdict(), training(), reference))
    assert page.count("line run") == page.count("line reference") == 5
    assert "step 1: 4\nreference: 12" in page.text


def test_a_users_text_stays_text():
    assert_inert(Page(hostile_page()))


def test_a_long_run_keeps_its_spike_and_its_nan_in_a_page_of_bounded_size():
    events = training(steps=5000)
    gradients = [event for event in events if isinstance(event, Gradient)]
    gradients[1234].target, gradients[4321].target = 1e6, math.nan
    loss = charts.gradient_curves(Outline(events).gradient_series()[0]).target
    assert len(loss.steps) <= charts.POINTS
    assert loss.high.max() == 1e6
    assert 4321 - 5000 / charts.POINTS <= loss.steps[loss.broken].item() <= 4321
    assert len(render_page(verdict(), events)) < 200_000


def test_a_run_without_updates_still_has_a_timeline():
    page = Page(render_page(verdict(), [Call("predict", 1, order=order) for order in range(3)]))
    assert len({attributes["x"] for _, attributes in page.elements if attributes.get("class") == "calls"}) == 3


def test_an_empty_log_has_a_page():
    assert "0 steps" in Page(render_page(verdict(), [])).text


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_browser_builds_the_same_inert_page(tmp_path):
    path = tmp_path / "report.html"
    path.write_text(hostile_page(), encoding="utf-8")
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    built = subprocess.run([CHROMIUM, *options, "--dump-dom", path.as_uri()], capture_output=True, timeout=120)
    page = Page(built.stdout.decode())
    assert_inert(page)
    assert page.count("line run") == 4


def test_the_error_of_each_layer_is_drawn_and_the_first_to_differ_is_marked():
    points = [LayerPoint("stem", 1e-7, 1e-4, False), LayerPoint("fused", None, 1e-4, False)]
    points += [LayerPoint(name, 0.5, 1e-4, True) for name in (HOSTILE, "head")]
    page = Page(render_page(dataclasses.replace(verdict(), layers=LayerChart("Two models", tuple(points))), []))
    assert (page.count("error"), page.count("error differs"), page.count("allowed")) == (1, 2, 3)
    assert page.text.index(HOSTILE) < page.text.index("first to differ") < page.text.rindex("head")
    assert not {"script", "img"} & {tag for tag, _ in page.elements}
