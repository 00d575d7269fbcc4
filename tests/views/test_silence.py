import pytest
from made_logs import FINDING, finding, verdict

import tftrace
from tftrace._explain.silence import parse_rules, silence
from tftrace._log.events import Location


def commented(comment):
    return Location("train.py", 14, source=f"x = rate  {comment}")


@pytest.mark.parametrize(
    ("comment", "count"),
    [
        ("# tftrace: ignore[stale-state]", 1),
        ("# noqa #tftrace:ignore[xla, stale-state] on purpose", 1),
        ("# tftrace: ignore[xla]", 0),
        ("# type: ignore[stale-state]", 0),
    ],
)
def test_a_comment_silences_its_kinds_at_any_line_of_a_finding(comment, count):
    for each in (finding(location=commented(comment)), finding(related=(commented(comment),))):
        result = silence(verdict(each))
        assert (result.silenced, len(result.findings)) == (count, 1 - count)


@pytest.mark.parametrize(
    ("rule", "count"),
    [
        ("stale-state", 1),
        ("stale-state@train.py:14", 1),
        ("stale-state@./model/train.py:14", 1),
        ("stale-state@train.py:31", 1),
        ("stale-state@train.py:15", 0),
        ("stale-state@rain.py:14", 0),
        ("stale-state@other/train.py:14", 0),
        ("xla@train.py:14", 0),
    ],
)
def test_an_argument_silences_by_kind_and_line(rule, count):
    found = verdict(finding(location=Location("C:\\code\\model\\train.py", 14)))
    assert silence(found, parse_rules([rule])).silenced == count


def test_the_report_counts_what_was_silenced_and_stops_announcing_it():
    report = tftrace.Report(silence(verdict(FINDING), parse_rules("stale-state")))
    assert (report.diverged, report.silenced) == (False, 1)
    assert str(report).startswith("No divergence found, apart from 1 silenced finding.")


def test_the_headline_names_the_divergence_that_remains():
    result = silence(verdict(FINDING, finding(kind="xla", subject="Softmax")), parse_rules(["stale-state"]))
    assert result.headline == "Divergence found: xla (Softmax), besides 1 silenced finding."


def test_a_misspelt_comment_is_pointed_out():
    result = silence(verdict(finding(location=commented("# tftrace: ignore[stale_state]"))))
    assert len(result.findings) == 1
    assert "did you mean 'stale-state'?" in str(result.unchecked[0])


@pytest.mark.parametrize(
    ("ignore", "error", "message"),
    [
        (["retrace"], ValueError, "no kind 'retrace'; did you mean 'retracing'"),
        (["xla@train.py"], ValueError, "kind@file:line"),
        ([3], TypeError, "not int"),
        (None, TypeError, "list of strings"),
    ],
)
def test_a_bad_argument_is_refused(ignore, error, message):
    with pytest.raises(error, match=message):
        tftrace.Log([]).explain_divergence(ignore=ignore)
