"""Logs that the first release saved, with the findings that it gave. Never write them again."""

import json
from pathlib import Path

import pytest

import tftrace

FOLDER = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FOLDER / "findings.json").read_text(encoding="utf-8"))
# This fix has been reworded since.
OLD_LABEL_FIX = "eight the per-example losses, not the labels"


def described(finding):
    line = finding.location and finding.location.line
    return {**{name: getattr(finding, name) for name in ("kind", "severity", "confirmed", "step")}, "line": line}


@pytest.mark.parametrize("name", EXPECTED)
def test_it_opens_whole_with_the_same_findings(name, tmp_path):
    log, expected = tftrace.load(FOLDER / f"{name}.tftrace"), EXPECTED[name]
    findings = log.explain_divergence().findings
    assert len(log.events) == expected["events"]
    assert len(findings) == len(expected["findings"])
    for finding, old in zip(findings, expected["findings"]):
        assert described(finding).items() <= old.items()
        assert finding.subject == old["subject"]
        assert finding.fix == old["fix"] or (OLD_LABEL_FIX in finding.fix and OLD_LABEL_FIX in old["fix"])
        assert finding.message == old["message"] or "<omitted" in old["message"]
        assert (finding.proof is not None) == finding.confirmed

    log.save(tmp_path / "again.tftrace")
    assert tftrace.load(tmp_path / "again.tftrace").explain_divergence().findings == findings


def test_a_log_that_the_first_release_wrote_and_could_not_read_opens():
    (finding,) = tftrace.load(FOLDER / "error_in_a_lambda.tftrace").explain_divergence().findings
    assert (finding.kind, finding.location.function) == ("trace-error", "<lambda>")


def test_evidence_that_format_1_never_had_is_refused(tmp_path):
    name = next(name for name in EXPECTED if name.startswith("random_seed"))
    text = (FOLDER / f"{name}.tftrace").read_text(encoding="utf-8")
    (tmp_path / "odd.tftrace").write_text(text.replace('"random-seed"', '"random-sead"'), encoding="utf-8")
    with pytest.raises(tftrace.LogError, match="random-sead"):
        tftrace.load(tmp_path / "odd.tftrace")
