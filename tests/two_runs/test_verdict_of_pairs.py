"""A pair agrees only if every kind of work that both runs did was compared."""

import contextlib

import pair_kit as kit
import pytest
from pair_kit import batches, loop, mlp, table
from stack import tf

import tftrace


def predict_only():
    mlp().predict(table()[0], verbose=0)


def serve_only():
    model = mlp()
    tf.function(lambda x: model(x))(table()[0])


def fit_and_evaluate():
    model = mlp()
    kit.fit(model, table())
    model.evaluate(*table(), verbose=0)


def loop_and_test():
    model = mlp()
    loop(model, batches(table()), wrap=tf.function)
    tf.function(lambda x, y: kit.mse(y, model(x)))(*table())


@pytest.mark.parametrize(
    ("candidate", "reference"),
    [(predict_only, predict_only), (serve_only, predict_only), (loop_and_test, fit_and_evaluate)],
)
def test_inference_in_both_runs_is_compared(candidate, reference):
    report = kit.explain(candidate, reference)
    assert report.verdict == "agree"
    assert "on 32 rows" in " ".join(str(report).split()) or "on 8 rows" in " ".join(str(report).split())


def test_inference_on_other_rows_is_inconclusive():
    report = kit.explain(lambda: mlp().predict(table()[0][:5] ** 2, verbose=0), predict_only)
    assert report.verdict == "inconclusive"
    assert "evaluation and prediction" in str(report).splitlines()[0]
    assert not report._explanation.has_nothing_to_judge


def test_work_of_one_run_only_leaves_the_verdict_alone():
    kit.assert_agree(fit_and_evaluate, kit.fit_mlp)


def test_compiled_parts_of_an_eager_step_are_no_inference():
    def train():
        model = mlp()
        forward = tf.function(lambda x: model(x))

        @tf.function
        def descend(gradients):
            for weight, gradient in zip(model.trainable_weights, gradients):
                weight.assign_sub(0.1 * gradient)

        for x, y in batches(table(), 1):
            with tf.GradientTape() as tape:
                loss = kit.mse(y, forward(tf.constant(x)))
            descend(tape.gradient(loss, model.trainable_weights))

    kit.assert_agree(train, train)


def test_training_without_gradients_or_weights_is_inconclusive(tmp_path):
    log = kit.recorded(lambda: loop(mlp(), batches(table()), wrap=tf.function), taps=False)
    assert log.explain_divergence(log, replay=False).verdict == "agree"
    log.save(tmp_path / "bare.log", omit=["weights"])
    report = log.explain_divergence(tftrace.load(tmp_path / "bare.log"), replay=False)
    assert report.verdict == "inconclusive"
    assert "neither gradients nor weights" in report.unchecked[0].reason


def test_a_run_that_ended_with_an_error_is_inconclusive():
    reference = kit.reference_log(kit.fit_mlp)
    with contextlib.suppress(KeyError), tftrace.record() as log:
        kit.keras.utils.set_random_seed(5)
        loop(mlp(), batches(table(), 1))
        raise KeyError("epoch")
    report = log.explain_divergence(reference, replay=False)
    assert report.verdict == "inconclusive"
    assert "ended with KeyError" in str(report)


def test_an_idle_run_leaves_nothing_to_judge():
    report = kit.explain(lambda: None, predict_only)
    assert report.verdict == "inconclusive"
    assert report._explanation.has_nothing_to_judge
