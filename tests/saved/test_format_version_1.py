from pathlib import Path

import pytest
from saved_program import train

import tftrace

SAVED = Path(__file__).with_name("version_1.tftrace")


def test_it_opens_whole():
    log = tftrace.load(SAVED)
    assert (len(log.events), len(log.gradients), len(log.updates)) == (43, 3, 3)
    assert log.values("louder")[3].tolist() == [1, 1]
    report = log.explain_divergence()
    finding = report.findings[0]
    assert (finding.kind, finding.subject, finding.confirmed) == ("stale-state", 'config["gain"]', True)
    assert not report.unchecked


@pytest.mark.parametrize(("rate", "kinds"), [(0.05, []), (0.1, ["optimizer-config"])])
def test_a_run_on_this_keras_compares_with_it(rate, kinds):
    with tftrace.record() as log:
        train(rate)
    report = log.explain_divergence(tftrace.load(SAVED)["fit"])
    assert [finding.kind for finding in report.findings if finding.severity != "note"] == kinds
