"""Logs of format 2 and saved calls of format 1, as the release that wrote them left them."""

import runpy
import shutil
from pathlib import Path

import pytest
from stack import loud

import tftrace
from tftrace._cli.main import main
from tftrace._replay import child_process
from tftrace._replay.saved import session

FOLDER = Path(__file__).with_name("format_2")


def saved(name):
    return tftrace.load(FOLDER / f"{name}.tftrace")


@pytest.mark.parametrize(
    ("candidate", "reference", "kinds"),
    [("plain", "plain", []), ("reversed", "plain", ["data-order"]), ("served", "served", [])],
)
def test_they_are_compared_with_each_other(candidate, reference, kinds):
    report = saved(candidate).explain_divergence(saved(reference))
    assert [finding.kind for finding in loud(report)] == kinds
    assert report.verdict == ("diverge" if kinds else "agree")


def test_their_inference_is_compared():
    assert saved("served_halves").explain_divergence(saved("served")).verdict == "diverge"


def test_saving_one_again_keeps_what_its_summaries_mean(tmp_path):
    saved("reversed").save(tmp_path / "again")
    report = tftrace.load(tmp_path / "again").explain_divergence(saved("plain"))
    assert [finding.kind for finding in loud(report)] == ["data-order"]


@pytest.mark.parametrize("name", ["plain", "served"])
def test_against_a_new_log_the_report_says_what_cannot_be_compared(name):
    with tftrace.record() as log:
        runpy.run_path(str(FOLDER / "job.py"))["RUNS"][name]()
    report = log.explain_divergence(saved(name))
    assert report.verdict == "inconclusive" and not loud(report)
    assert any("older format" in gap.reason and "again" in gap.remedy for gap in report.unchecked)


def test_their_saved_calls_are_replayed(tmp_path, monkeypatch):
    monkeypatch.setattr(child_process, "replay", session.replay)
    log = shutil.copytree(FOLDER, tmp_path / "copy") / "nan.tftrace"
    assert main(["replay", str(log)]) == 0
    (finding,) = loud(tftrace.load(log).explain_divergence())
    assert (finding.kind, finding.confirmed) == ("non-finite", True) and "Log" in finding.message
