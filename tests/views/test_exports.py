import json
import math
import sys

import numpy as np
import pytest
from made_logs import FINDING, finding, training, verdict

import tftrace
from tftrace._log import sketches
from tftrace._log.comparison import ForwardPass, VariableInfo, Weights
from tftrace._log.events import Section, Summary, Value
from tftrace._render import tensorboard


def read_back(directory):
    accumulators = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return accumulators.EventAccumulator(str(directory), size_guidance={"histograms": 0}).Reload()


def test_tensorboard_reads_back_norms_histograms_values_and_findings(tmp_path):
    pytest.importorskip("tensorboard")
    report = tftrace.Report(verdict(finding(fix="</pre><b>bold</b>")))
    tftrace.Log(training()).export_tensorboard(tmp_path / "board", report)
    board = read_back(tmp_path / "board")
    norms = board.Scalars("gradient_norm/dense/bias")
    assert [point.step for point in norms] == list(range(6))
    assert [point.value for point in norms] == pytest.approx([2 / n for n in range(1, 7)])
    assert [board.Scalars(tag)[1].value for tag in ("loss", "learning_rate", "watched/mask/mean")] == [4, 0.5, 2]
    histogram = board.Histograms("gradient/dense/kernel")[1].histogram_value
    assert (histogram.min, histogram.max, histogram.sum, sum(histogram.bucket)) == (1, 3, 4, 2)
    assert len(board.Histograms("watched/mask")) == 6
    words = board.Tensors("findings")[0].tensor_proto.string_val[0].decode()
    assert FINDING.kind in words
    assert "&lt;/pre&gt;&lt;b&gt;bold" in words


def test_tensorboard_gets_a_sample_of_a_long_run_with_its_first_nan(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.setattr(tensorboard, "MAX_STEPS", 5)
    log = tftrace.Log(training(steps=50))
    log.gradients[17].target = math.nan
    log.export_tensorboard(tmp_path)
    assert [point.step for point in read_back(tmp_path).Scalars("loss")] == [0, 10, 17, 20, 30, 40, 49]


def test_histograms_take_constant_non_finite_and_text_arrays(tmp_path):
    pytest.importorskip("tensorboard")
    arrays = {"same": np.full(3, 1e20), "nan": np.array([np.nan, 1, np.inf]), "text": np.array([b"a"], object)}
    values = [Value(name, Summary(array.shape, ""), array) for name, array in arrays.items()]
    tftrace.Log(values).export_tensorboard(tmp_path)
    board = read_back(tmp_path)
    counts = {tag: sum(board.Histograms(tag)[0].histogram_value.bucket) for tag in board.Tags()["histograms"]}
    assert counts == {"watched/same": 3, "watched/nan": 1}


def test_weights_get_a_histogram_only_where_the_log_holds_their_values(tmp_path):
    pytest.importorskip("tensorboard")
    forward = ForwardPass(1, (VariableInfo(0, "bias", (3,)), VariableInfo(1, "kernel", (1000,))), (0, 1))
    weights = Weights({0: np.arange(3.0), 1: sketches.of_values(np.ones((1, 1000)), sketches.BUCKETS)[0]})
    tftrace.Log([forward, weights]).export_tensorboard(tmp_path)
    board = read_back(tmp_path)
    assert board.Tags()["histograms"] == ["weights/bias"]
    assert board.Histograms("weights/bias")[0].histogram_value.sum == 3


def test_the_chrome_trace_has_a_span_for_each_call_and_trace(tmp_path):
    log = tftrace.Log([Section("fit", True, time=1e9), *training(), Section("fit", False, time=1e9 + 9)])
    log.gradients[0].target = math.nan
    log.export_chrome_trace(tmp_path / "trace.json")
    entries = json.loads((tmp_path / "trace.json").read_text(), parse_constant=pytest.fail)["traceEvents"]

    def of(category, *keys):
        return [tuple(entry[key] for key in keys) for entry in entries if entry.get("cat") == category]

    assert of("call", "ts", "dur") == [(step * 1e6 + 5e5, 5e5) for step in range(6)]
    assert of("trace", "name", "dur") == [("trace train_step", 2.5e5)] * 2
    assert of("section", "ph", "ts") == [("b", 0), ("e", 9e6)]
    assert max(entry.get("tid", 0) for entry in entries) < 2**31


def test_events_become_a_dataframe():
    pytest.importorskip("pandas")
    log = tftrace.Log(training())
    assert log.to_dataframe()["event"].tolist() == [type(event).__name__ for event in log.events]
    norms = log.to_dataframe("Gradient").pivot(index="step", columns="variable", values="norm")
    assert norms["dense/bias"].tolist() == pytest.approx([2 / n for n in range(1, 7)])
    assert norms["unused"].isna().all()
    assert log.to_dataframe("Value")["mean"].tolist() == [1, 2, 3, 4, 5, 6]
    assert log.to_dataframe("Raised")["step"].empty
    with pytest.raises(ValueError, match=r"no event type 'calls'.*Call"):
        log.to_dataframe("calls")


def test_a_missing_optional_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        tftrace.Log([]).to_dataframe()
    with pytest.raises(ImportError, match="pip install tensorboard"):
        tftrace.Log([]).export_tensorboard(tmp_path)
