"""Logs that the first release saved, with the findings that it gave. Never write them again."""

import json
import re
from pathlib import Path

import pytest

import tftrace

FOLDER = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FOLDER / "findings.json").read_text(encoding="utf-8"))
# This fix has been reworded since.
OLD_LABEL_FIX = "eight the per-example losses, not the labels"
# So have these: a pattern for the old words, and the new ones.
REWORDED = {
    "<lambda>": "the lambda",
    "does not watch it.$": "does not watch it when `score = tf.reduce_sum(tf.square(X))` uses it.",
    "on a tensor, or make the variable": "on each tensor before that line, or make each variable",
    r"sqrt\(x \+ 1e-12\)": "sqrt(tf.maximum(x, 1e-12))",
    "guard the input too": "make the input safe too",
    "Run eagerly with those values, the function gives the same results": "With those values the function computes the "
    "same",
    r"^Keep (.*) in a tf.Variable and change it with assign, (.*); or .*": (
        r"Keep it in a variable, by `\1 = tf.Variable(\1, trainable=False)` before the first call, and change it with "
        r"`\1.assign(...)`, \2. Or, after changing it, make a new tf.function."
    ),
    "After changing it, make a new tf.function .*, or use a layer that keeps it in a variable": (
        "Use a layer that keeps it in a variable. Or, after changing it, compile the model and start a new fit, which "
        "a callback cannot do: end the fit there"
    ),
    "gives another graph than the one that is running, .* A Python value (.*) No guard saw when": (
        r"gives another graph than the one that ran. A value \1 tftrace could not see when"
    ),
}


def reworded(text):
    for old, new in REWORDED.items():
        text = re.sub(old, new, text)
    return text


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
        assert finding.fix == reworded(old["fix"]) or (OLD_LABEL_FIX in finding.fix and OLD_LABEL_FIX in old["fix"])
        assert finding.message == reworded(old["message"]) or "<omitted" in old["message"]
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
