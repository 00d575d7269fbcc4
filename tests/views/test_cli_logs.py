"""The commands that read saved logs."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from made_logs import training

import tftrace
from tftrace._cli.main import main
from tftrace._log.comparison import ForwardPass, VariableInfo, Weights
from tftrace._log.events import StateChange


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tftrace.Log(training()).save("stale.tftrace")
    tftrace.Log([event for event in training() if not isinstance(event, StateChange)]).save("clean.tftrace")


def test_explain_exits_with_1_for_divergence_and_0_otherwise(capsys):
    assert main(["explain", "stale.tftrace"]) == 1
    assert capsys.readouterr().out == f"{tftrace.load('stale.tftrace').explain_divergence()}\n"
    assert main(["explain", "clean.tftrace"]) == 0
    assert main(["explain", "--ignore", "stale-state@train.py:14", "stale.tftrace"]) == 0
    assert "Silenced 1 finding" in capsys.readouterr().out


def test_an_inconclusive_log_fails_only_when_asked(capsys):
    assert main(["explain", "--json", "clean.tftrace"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "inconclusive"
    assert main(["explain", "--fail-inconclusive", "clean.tftrace"]) == 3
    assert capsys.readouterr().out.startswith(
        "Could not tell whether graph and eager agree. A divergence could hide in train_step"
    )
    assert main(["explain", "--fail-inconclusive", "stale.tftrace"]) == 1


def test_a_log_or_a_pair_with_nothing_to_judge_is_bad_input():
    tftrace.Log(training()[:1]).save("empty.tftrace")
    assert main(["explain", "empty.tftrace"]) == main(["diff", "empty.tftrace", "empty.tftrace"]) == 2


def test_explain_prints_json(capsys):
    assert main(["explain", "--json", "stale.tftrace"]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["kind"] == "stale-state"


def test_explain_takes_the_logs_of_several_workers(capsys):
    assert main(["explain", "clean.tftrace", "stale.tftrace"]) == 1
    assert "divergence[stale-state]" in capsys.readouterr().out


def test_diff_explains_the_candidate_against_the_reference(capsys):
    variables = (VariableInfo(0, "dense/kernel", (2,)), VariableInfo(1, "dense/bias", (2,)))
    for name, scale in (("clean.tftrace", 1.0), ("doubled.tftrace", 2.0)):
        events = [ForwardPass(1, variables, (0, 1, None)), Weights({0: np.full(2, scale), 1: np.zeros(2)})]
        events += [event for event in training(scale=scale) if not isinstance(event, StateChange)]
        tftrace.Log(events).save(name, overwrite=True)
    expected = tftrace.load("doubled.tftrace").explain_divergence(tftrace.load("clean.tftrace"))
    assert main(["diff", "--json", "clean.tftrace", "doubled.tftrace"]) == 1
    assert json.loads(capsys.readouterr().out) == expected.to_dict()
    assert main(["diff", "clean.tftrace", "clean.tftrace"]) == 0


def test_report_replaces_a_page_only_when_forced(tmp_path):
    assert [main(["report", "stale.tftrace"]), main(["report", "stale.tftrace"])] == [0, 2]
    assert main(["report", "--force", "--reference", "clean.tftrace", "stale.tftrace"]) == 0
    assert 'class="line reference"' in (tmp_path / "stale.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "absent"], "absent does not exist"),
        (["diff", "clean.tftrace", __file__], "is not a tftrace log"),
        (["show", "."], "is a directory"),
        (["report", "-o", "absent/page.html", "clean.tftrace"], "there is no directory absent"),
        (["report", "-f", "-o", "clean.tftrace", "clean.tftrace"], "is the log itself"),
        (["export", "clean.tftrace"], "say what to export"),
        (["run"], "name the program"),
        (["run", "absent.py"], "cannot open absent.py"),
        (["run", "-o", "absent/run.tftrace", __file__], "there is no directory"),
    ],
)
def test_bad_input_gets_one_line_and_exit_status_2(arguments, message, capsys):
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


def test_an_unknown_kind_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", "--ignore", "stale", "clean.tftrace"])
    assert "there is no kind 'stale'" in capsys.readouterr().err


def test_reading_commands_never_import_tensorflow():
    program = """
import sys
from tftrace._cli.main import main
for command in ["explain", "show", "report", "export --chrome-trace trace.json"]:
    assert main([*command.split(), "stale.tftrace"]) != 2
main(["diff", "clean.tftrace", "stale.tftrace"])
sys.exit("tensorflow" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


def test_a_closed_pipe_and_a_narrow_encoding_cause_no_traceback():
    tftrace.Log(training(watched="маска")).save("cyrillic.tftrace")
    command = [sys.executable, "-m", "tftrace", "show", "cyrillic.tftrace"]
    assert rb"\u043c" in subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_no_color_is_set(no_color, coloured, monkeypatch):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "w") as writer, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", writer)
        main(["explain", "clean.tftrace"])
        assert (b"\x1b[" in reader.read(4096)) == coloured
