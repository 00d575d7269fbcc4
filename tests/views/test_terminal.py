import json
import os

import pytest
from made_logs import FINDING, finding, training, verdict

import tftrace
from tftrace._log.events import Location, Progress
from tftrace._render.overview import render_overview
from tftrace._render.terminal import render_explanation

HOSTILE = "a\x1b[2J\r\x07\x9b\u202eb"


def test_a_report_reads_as_a_compiler_message():
    report = tftrace.Report(verdict(FINDING, gaps=[("predict", "it was traced before the block")]))
    assert str(report).splitlines() == [
        "Graph and eager diverge in train_step.",
        "",
        "divergence[stale-state], confirmed, from step 3",
        "  --> train.py:14",
        '   |  if step < config["warmup"]:  # ramp up',
        "  ::: train.py:31",
        '   |  config["warmup"] = 0',
        '  train_step read config["warmup"] as 10 while tracing. It became 0 at step 3, and the graph kept',
        "  10.",
        "  loss               eager 1.5      graph 1.7",
        "  gradient of bias   eager -0.069   graph -0.145",
        "  fix: hold it in a tf.Variable.",
        "",
        "Checked 1 function.",
        "unchecked: predict: it was traced before the block",
    ]


def test_numbers_too_wide_to_stand_side_by_side_are_stacked():
    eager, graph = "eager " + "1" * 50, "graph " + "2" * 50
    assert f"  loss   {eager}\n         {graph}\n" in render_explanation(
        verdict(finding(numbers=(("loss", eager, graph),)))
    )


def test_paths_are_relative_only_where_that_is_shorter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    near, far = Location(os.path.abspath("train.py"), 1), Location(os.path.abspath("/a.py"), 2)
    printed = render_explanation(verdict(finding(location=near, related=(far,))))
    assert "--> train.py:1\n" in printed
    assert f"::: {far}\n" in printed


def test_control_characters_in_a_users_text_are_spelled_out():
    place = Location(HOSTILE, 1, source=HOSTILE)
    hostile = finding(message=HOSTILE, fix=HOSTILE, location=place, numbers=((HOSTILE,) * 3,))
    for printed in (
        render_explanation(verdict(hostile, gaps=[(HOSTILE, HOSTILE)])),
        render_overview(training(names=(HOSTILE,), watched=HOSTILE)),
    ):
        assert printed.replace("\n", "").isprintable()
        assert r"a\x1b[2J\r\x07\x9b\u202eb" in printed


def test_the_overview_lists_signatures_retraces_state_and_gradients():
    lines = [" ".join(line.split()) for line in str(tftrace.Log(training())).splitlines()]
    expected = [
        "6 steps, 1 function, 2 traces, 6 calls, 6 gradients",
        "trace 1, made at step 0 in 250 ms, 40 ops, 5 calls",
        "takes x: float32[32, 8]",
        'reads config["warmup"] = 10 (train.py:14)',
        "retraced shape of x: float32[32, 8] -> float32[7, 8]",
        'step 3 config["warmup"] 10 -> 0 trace 1',
        "unused () None None",
        "dense/bias (2,) 2 0.3333",
        "mask float64 (2,) 6 values 5 to 7 at step 5",
    ]
    assert [line for line in expected if line not in lines] == []


def test_the_overview_cuts_long_lists_short_unless_asked():
    events = training(names=[f"w{n}" for n in range(50)])
    assert "and 41 more (tftrace show --all)" in render_overview(events)
    assert "w49" in render_overview(events, everything=True)


def test_calls_are_counted_exactly_in_a_thinned_log_and_by_part_in_a_part():
    log = tftrace.Log([*training(), Progress({1: 900, 2: 1}, order=99, step=6)])
    assert "901 calls" in repr(log)
    assert repr(log[4:]) == "<tftrace.Log: 2 steps, 1 function, 2 traces, 2 calls, 2 gradients>"


def test_to_dict_is_plain_json_data():
    data = tftrace.Report(verdict(FINDING)).to_dict()
    assert json.loads(json.dumps(data)) == data
    assert (data["diverged"], data["findings"][0]["location"]["line"]) == (True, 14)


def test_raise_for_divergence_raises_only_for_a_divergence():
    tftrace.Report(verdict(finding(severity="warning"))).raise_for_divergence()
    with pytest.raises(AssertionError, match=r"divergence\[stale-state\]"):
        tftrace.Report(verdict(FINDING)).raise_for_divergence()
