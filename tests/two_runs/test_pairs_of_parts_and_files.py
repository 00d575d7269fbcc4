"""Sections, step ranges, saved logs, and what recording for a comparison may not change."""

import gc
import subprocess
import sys
import weakref

import pair_kit as kit
import pytest
from pair_kit import batches, loop, mlp, table
from stack import keras, loud, np, tf

import tftrace
from tftrace._log.comparison import Batch, Weights


def unreduced(y, predicted):
    return tf.square(y - predicted)


@pytest.mark.parametrize(("loss", "kinds"), [(kit.mse, []), (unreduced, ["loss-reduction"])])
def test_gradient_by_hand_and_then_fit_on_one_model(loss, kinds):
    model, (x, y) = mlp(), table()
    with tftrace.record() as log:
        with log.section("manual"):
            with tf.GradientTape() as tape:
                value = loss(y[:8], model(x[:8]))
            tape.gradient(value, model.trainable_variables)
        with log.section("fit"):
            kit.fit(model, (x, y))
    report = log["fit"].explain_divergence(log["manual"])
    assert [finding.kind for finding in loud(report)] == kinds
    assert report.verdict == ("diverge" if kinds else "agree")
    assert "only one of the runs updates its weights" in str(report)


def test_one_traced_step_serves_two_sections():
    model, optimizer = mlp(), kit.sgd()
    start = model.get_weights()

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = kit.mse(y, model(x))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))

    feed = list(batches(table(), 1))
    with tftrace.record() as log:
        for name, order in (("first", feed), ("again", feed), ("backwards", feed[::-1])):
            model.set_weights(start)
            with log.section(name):
                for batch in order:
                    step(*batch)
    assert log["again"].explain_divergence(log["first"], replay=False).verdict == "agree"
    assert log["backwards"].explain_divergence(log["first"], replay=False).findings[0].kind == "data-order"
    assert log[8:12].explain_divergence(log[0:4], replay=False).findings[0].kind == "data-order"
    assert log[5:8].explain_divergence(log[1:4], replay=False).verdict == "agree"


def test_fit_and_a_loop_split_by_steps():
    def both():
        kit.fit(mlp(), table())
        keras.utils.set_random_seed(5)
        loop(mlp(), batches(table()), loss=unreduced)

    log = kit.recorded(both)
    (finding,) = log[8:].explain_divergence(log[:8], replay=False).findings
    assert finding.kind == "loss-reduction"


def test_saved_logs_are_compared_without_tensorflow(tmp_path):
    kit.reference_log(kit.fit_mlp).save(tmp_path / "reference.log")
    kit.recorded(lambda: loop(mlp(), batches(table()), loss=unreduced)).save(tmp_path / "candidate.log")
    program = (
        "import sys, tftrace; sys.modules['tensorflow'] = None;"
        "print(tftrace.load('candidate.log').explain_divergence(tftrace.load('reference.log')))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "divergence[loss-reduction]" in done.stdout
    assert "8 times" in done.stdout


def test_omitted_data_and_weights_are_listed_as_unchecked(tmp_path):
    kit.reference_log(kit.fit_mlp).save(tmp_path / "bare.log", omit=["data", "weights", "source"])
    bare = tftrace.load(tmp_path / "bare.log")
    assert all(column.rows is None for e in bare.events if isinstance(e, Batch) for column in e.columns)
    report = kit.recorded(lambda: loop(mlp(), batches(table()), loss=unreduced)).explain_divergence(bare, replay=False)
    assert report.findings[0].kind == "loss-reduction"
    assert {"the starting weights of the reference", "the first batch of the reference"} <= {
        gap.subject for gap in report.unchecked
    }


def test_without_taps_the_weights_still_tell():
    def untapped(optimizer):
        return kit.recorded(lambda: loop(mlp(), batches(table()), optimizer, wrap=tf.function), taps=False)

    reference = untapped(kit.sgd())
    assert untapped(kit.sgd()).explain_divergence(reference, replay=False).verdict == "agree"
    assert untapped(kit.adam()).explain_divergence(reference, replay=False).findings[0].kind == "optimizer-config"


def test_empty_log_is_not_agreement():
    report = kit.recorded(lambda: None).explain_divergence(kit.reference_log(kit.fit_mlp), replay=False)
    assert "Nothing was compared: the candidate recorded no training" in str(report)
    assert report.unchecked and report.verdict == "inconclusive"


def test_long_run_keeps_few_samples_and_finds_a_late_change():
    def train(scale):
        feed = [*batches(table(), 150), *((x * scale, y) for x, y in batches(table(), 50))]
        return kit.recorded(lambda: loop(mlp(), feed, wrap=tf.function))

    candidate = train(2)
    assert sum(isinstance(event, Batch) for event in candidate.events) < 160
    assert sum(isinstance(event, Weights) for event in candidate.events) < 30
    (finding,) = candidate.explain_divergence(train(1), replay=False).findings
    assert (finding.kind, finding.step) == ("data-values", 600)


@pytest.mark.parametrize("compiled", [False, True])
def test_recording_changes_no_bit(compiled):
    def train():
        keras.utils.set_random_seed(5)
        model = kit.convnet()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        kit.fit(model, kit.images(), kit.adam(), loss, {"jit_compile": compiled})
        return model.get_weights()

    plain = train()
    # The documented exception: there, taking whole gradients out changes XLA's fusions.
    options = {"keep_gradients": 0} if compiled and tf.__version__.startswith("2.21.") else {}
    with tftrace.record(**options):
        recorded = train()
    assert all(np.array_equal(*both) for both in zip(plain, recorded))


def test_layers_that_never_trained_are_not_kept_alive():
    with tftrace.record():
        layer = keras.layers.Dense(2)
        layer(tf.ones((1, 2)))
        alive = weakref.ref(layer)
        del layer
        gc.collect()
        assert alive() is None
