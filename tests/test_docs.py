"""Runs the README's example and the Python blocks of the guides, each page as one script."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from forked import printed_by

import tftrace
from tftrace._explain.finding import KINDS

ROOT = Path(__file__).parent.parent
GUIDES = ["graph-against-eager.md", "kinds.md", "seeing-values.md", "retracing.md", "fit-against-a-loop.md"]
GUIDES += ["saved-model.md", "not-learning.md"]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks_of(guide, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page(f"docs/{guide}"), re.S | re.M)
    assert blocks
    return blocks


@pytest.mark.parametrize("guide", GUIDES)
def test_the_examples_of_a_guide_run(guide, tmp_path):
    (tmp_path / "guide.py").write_text("\n".join(blocks_of(guide, "python")), encoding="utf-8")
    printed_by(tmp_path, "guide.py")


def test_the_guide_to_a_dead_job_shows_what_its_commands_print(tmp_path):
    guide = "died-in-the-night.md"
    (tmp_path / "job.py").write_text("\n".join(blocks_of(guide, "python")), encoding="utf-8")
    printed_by(tmp_path, "job.py")
    replayed, explained, _ = (printed_by(tmp_path, "-m", *command.split()) for command in blocks_of(guide, "sh"))
    finding, script = blocks_of(guide, "text")
    assert finding in replayed and finding in explained
    assert (tmp_path / "bug.py").read_text().endswith(script[script.index("# From job.py") :])


def run_commands(commands, folder):
    """As a shell would, with this Python's tftrace."""
    script = f'tftrace() {{ "{sys.executable}" -m tftrace "$@"; }}\n{commands}'
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    return subprocess.run(["bash", "-c", script], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("guide", ["not-repeatable.md", "moving-to-keras-3.md"])
def test_a_guide_to_two_runs_of_a_script_shows_what_its_commands_print(guide, tmp_path):
    if guide == "moving-to-keras-3.md" and not importlib.util.find_spec("tf_keras"):
        pytest.skip("it needs both versions of Keras")
    script, *others = blocks_of(guide, "python")
    (tmp_path / "train.py").write_text(script, encoding="utf-8")
    done = run_commands("".join(blocks_of(guide, "sh")), tmp_path)
    assert done.returncode == 1 and blocks_of(guide, "text")[0] in done.stdout, done.stdout + done.stderr
    for other in others:
        (tmp_path / "guide.py").write_text(other, encoding="utf-8")
        printed_by(tmp_path, "guide.py")


def test_the_readme_shows_what_its_example_prints():
    def words(text):
        """Names and figures differ a little from one Keras to another."""
        start = text[text.index("divergence[stale-state]") :].splitlines()[:5]
        return [line.strip() for line in start]

    assert words(printed_by(ROOT, "examples/digits.py")) == words(page("README.md"))
    assert printed_by(ROOT, "examples/digits.py", "--fixed").startswith("Graph and eager agree.\n")


def test_every_kind_and_public_name_is_documented():
    guides = "".join(page(path) for path in (ROOT / "docs").glob("*.md"))
    assert [kind for kind in KINDS if not re.search(rf"^#+ .*\b{kind}\b", guides, re.M)] == []
    members = [name for owner in (tftrace.Log, tftrace.Report) for name in vars(owner) if not name.startswith("_")]
    assert [name for name in (*tftrace.__all__, *members) if name not in page("docs/api.md")] == []


def test_links_between_pages_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    links = [(path, link) for path in pages for link in re.findall(r"\]\(([^)#:]+)[^)]*\)", page(path))]
    assert (
        links
        and [link for path, link in links if not link.startswith("http") and not (path.parent / link).exists()] == []
    )


def test_the_files_that_the_architecture_names_exist():
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", page("docs/architecture.md")))
    paths = [path.as_posix() for folder in ("tftrace", "tests") for path in (ROOT / folder).rglob("*")]
    paths.append(f"{ROOT.as_posix()}/tftrace")
    assert len(named) > 50
    assert [name for name in named if not any(path.endswith(f"/{name.rstrip('/')}") for path in paths)] == []
