"""The whole report for a program of each kind. Run with UPDATE_SNAPSHOTS=1 to accept a change of wording."""

import os
import re
from pathlib import Path

import pytest
import snapshot_programs
from programs import explained
from stack import tf

FOLDER = Path(__file__).parent
KINDS = [name for name, member in vars(snapshot_programs).items() if callable(member) and name[0] != "_"]


def without_what_varies(report):
    """Times vary from run to run, and TensorFlow's own messages and class names from version to version."""
    text = re.sub(r"took\s+\S+\s+s\.", "took ... s.", str(report))
    text = re.sub(r"took\s+\S+\s+s,\s+and\s+the\s+first\s+call\s+\S+\s+s\.", "took ... s.", text)
    text = re.sub(r"(raises InvalidArgumentError):.*", r"\1", text)
    return text + "\n"


@pytest.mark.parametrize("kind", KINDS)
def test_the_report_is_as_it_was(kind, monkeypatch):
    monkeypatch.chdir(FOLDER)
    tf.random.set_seed(None)
    report = explained(getattr(snapshot_programs, kind))
    assert report.findings[0].kind == kind.replace("_", "-")
    snapshot, text = FOLDER / f"{kind}.txt", without_what_varies(report)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(text, encoding="utf-8")
    assert text == snapshot.read_text(encoding="utf-8")
