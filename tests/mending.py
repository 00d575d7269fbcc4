"""How a test says which wording of a fix for two runs it applies.

two_runs/test_every_fix_is_applied.py reads the quotes from the tests' source, so each is written out: as the second
argument of `assert_mended`, or as `quote=` in a table of cases.
"""

from stack import loud


def assert_mended(finding, quote, *reports, verdict="agree"):
    """The finding's fix holds the quote. Each report is about a program with one of that fix's ways out applied."""
    assert quote in finding.fix, finding
    assert reports
    for report in reports:
        assert report.verdict == verdict and not loud(report), str(report)
        assert finding.kind not in [each.kind for each in report.findings], str(report)
