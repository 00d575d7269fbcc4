"""tftrace.compare runs one program eagerly and as graphs."""

import random

import pair_kit as kit
import pytest
from mending import assert_mended
from stack import loud, np, tf

import tftrace


def test_correct_fit_agrees_and_leaves_the_modes_and_seeds_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    report = tftrace.compare(kit.fit_mlp_with_adam)
    assert report.verdict == "agree" and not loud(report)
    assert "over 8 steps" in str(report)
    assert not tf.config.functions_run_eagerly()
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_noise_frozen_into_the_graph():
    def noisy(y, predicted):
        return kit.mse(y + np.random.normal(size=(8, 1)).astype("float32"), predicted)

    report = tftrace.compare(lambda: kit.loop(kit.mlp(), kit.batches(kit.table()), loss=noisy, wrap=tf.function))
    assert [finding.kind for finding in loud(report)] == ["frozen-value"]


def test_other_draws_from_the_same_seed_are_no_divergence():
    def noisy(y, predicted):
        return kit.mse(y + tf.random.normal([8, 1]), predicted)

    report = tftrace.compare(lambda: kit.loop(kit.mlp(), kit.batches(kit.table()), loss=noisy, wrap=tf.function))
    assert not loud(report)


def test_model_made_outside_is_named():
    model = kit.mlp()
    report = tftrace.compare(lambda: kit.loop(model, kit.batches(kit.table(), 1), wrap=tf.function))
    assert report.findings[0].kind == "initial-weights"
    mended = tftrace.compare(lambda: kit.loop(kit.mlp(), kit.batches(kit.table(), 1), wrap=tf.function))
    assert_mended(report.findings[0], "inside the function given to compare", mended)


def test_returned_values_are_compared():
    double = tf.function(lambda x: 2 * x)
    assert tftrace.compare(lambda: {"a": double(tf.ones(3)), "b": "text"}).verdict == "agree"
    counter = iter([1.0, 2.0])
    report = tftrace.compare(lambda: double(tf.constant(next(counter))))
    assert report.findings[0].numbers == (("returned value 0", "graph [4.]", "eager [2.]"),)
    mended = tftrace.compare(lambda: double(tf.constant(next(iter([1.0, 2.0])))))
    assert_mended(report.findings[0], "Make all state inside the function", mended)


def test_error_in_graph_mode_only_is_a_finding():
    report = tftrace.compare(lambda: tf.function(lambda x: x.numpy())(tf.ones(2)))
    assert report.findings[0].kind == "trace-error"


def test_error_in_eager_mode_is_raised():
    with pytest.raises(ZeroDivisionError):
        tftrace.compare(lambda: 1 / 0)
    assert not tf.config.functions_run_eagerly()


def test_program_without_graphs_says_so():
    report = tftrace.compare(lambda: tf.ones(2))
    assert "no tf.function ran" in str(report)
    assert report.verdict == "inconclusive"
    assert "Nothing was compared" in str(tftrace.compare(lambda: None))


def test_bad_arguments():
    with pytest.raises(TypeError, match="function of no arguments"):
        tftrace.compare(None)
    with pytest.raises(ValueError, match="seed"):
        tftrace.compare(print, seed=-1)
