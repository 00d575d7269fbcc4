"""The report for a pair of each kind, from logs of format 1 and from new recordings.

pinned/ holds logs that release 0.1.0 wrote, with its findings. Never write those again. After a change of wording,
run these tests with UPDATE_SNAPSHOTS=1 and review the difference in the text files.
"""

import functools
import json
import os
import re
from pathlib import Path

import pytest
from pinned_pairs import PAIRS, RUNS

import tftrace
from tftrace._explain.workers import explain_workers

PINNED = Path(__file__).with_name("pinned")


def report_of(kind, log_named):
    reference, candidate = map(log_named, PAIRS[kind])
    if kind == "replica-drift":
        return tftrace.Report(explain_workers([reference.events, candidate.events]))
    return candidate.explain_divergence(reference, replay=False)


def saved(name):
    return tftrace.load(PINNED / f"{name}.tftrace")


@functools.cache
def recorded(name):
    with tftrace.record() as log:
        RUNS[name]()
    return log


def findings_of(report):
    return [[finding.kind, finding.severity, finding.subject] for finding in report.findings]


def messages_of(report):
    """Without the numbers, which depend on the versions of TensorFlow and Keras."""
    return [re.sub(r"-?\d[\d.e+-]*", "#", f"{finding.message} {finding.fix}") for finding in report.findings]


@pytest.mark.parametrize("kind", PAIRS)
def test_logs_of_format_1_give_the_released_findings(kind):
    """The lines that they show are pinned by the snapshots."""
    released = json.loads((PINNED / "findings.json").read_text())
    assert findings_of(report_of(kind, saved)) == [finding[:3] for finding in released[kind]]


@pytest.mark.parametrize("kind", PAIRS)
def test_the_report_reads_as_its_snapshot(kind, monkeypatch):
    monkeypatch.chdir(PINNED)
    text, snapshot = f"{report_of(kind, saved)}\n", PINNED / f"{kind}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(text)
    assert text == snapshot.read_text()


@pytest.mark.parametrize("kind", PAIRS)
def test_a_new_recording_gives_the_same_report(kind):
    new, old = report_of(kind, recorded), report_of(kind, saved)
    assert findings_of(new) == findings_of(old)
    assert messages_of(new) == messages_of(old)
    assert [finding.confirmed for finding in new.findings] == [finding.confirmed for finding in old.findings]
