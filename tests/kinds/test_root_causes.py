"""Faults whose cause lies in Keras or in a recomputed block, and findings that only follow from another."""

import pytest
from programs import X, assert_found, assert_quiet, explained, recorded, regression_data, small_model
from stack import keras, loud, np, tf

import tftrace


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["graph", "eager"])
def test_a_recomputed_block_that_draws(wrap):
    def program(faulty):
        weights, generator = tf.Variable(tf.ones(40)), tf.random.Generator.from_seed(0)

        @tf.recompute_grad
        def block(x, noise):
            return x * weights * (generator.normal([40]) if faulty else noise)  # here

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(block(tf.ones(40), generator.normal([40])))  # also
            return loss, tape.gradient(loss, weights)

        return wrap(step)()

    for faulty in (True, False):
        # The loss is linear in weights of 1, so it is the sum of its true gradient.
        loss, gradient = program(faulty)
        assert np.isclose(loss, np.sum(gradient), atol=1e-4) != faulty
    assert_found(explained(program, True), "wrong-gradient", "recompute_grad", "block", also=True)
    assert_quiet(program, False)


def test_a_recomputed_draw_is_the_cause_where_two_runs_differ():
    def train(wrap):
        weights, generator = tf.Variable(tf.ones(40), name="weights"), tf.random.Generator.from_seed(0)
        optimizer = keras.optimizers.SGD(0.1)
        block = wrap(lambda x: x * weights * generator.normal([40]))  # here
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(block(tf.ones(40))))
            optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])

    report = recorded(train, tf.recompute_grad).explain_divergence(recorded(train, lambda block: block))
    assert_found(report, "wrong-gradient", "recompute_grad")


def test_a_blow_up_comes_before_what_a_compiler_makes_of_its_values():
    def program():
        weight = tf.Variable(X)

        @tf.function(jit_compile=True)
        def step(scale):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.math.log(scale * weight**2))  # here
            weight.assign_sub(0.1 * tape.gradient(loss, weight))
            return tf.argmax(tf.concat([[1.0], weight], 0)), tf.cast(weight, tf.int32), tf.sort(weight)

        for scale in (1.0, 0.0, 1.0):
            step(tf.constant(scale))

    report = explained(program)
    assert_found(report, "non-finite", "Log")
    assert any(finding.kind == "xla" and "had blown up" in finding.message for finding in report.findings), str(report)


@pytest.mark.parametrize("feed", ["arrays", "one epoch", "unshuffled", "own dataset"])
def test_a_note_when_keras_shuffles_alike_in_every_epoch(feed):
    model, (x, _) = small_model(), regression_data(8)
    model.compile("sgd", lambda labels, predicted: tf.square(tftrace.watch("labels", labels) - predicted))
    arrays = x, x[:, :1]
    data = [tf.data.Dataset.from_tensor_slices(arrays).shuffle(8).batch(8)] if feed == "own dataset" else arrays
    with tftrace.record(warn=True) as log:
        model.fit(*data, epochs=1 if feed == "one epoch" else 3, shuffle=feed in ("arrays", "one epoch"), verbose=0)
    repeats = feed == "arrays" and len({rows.tobytes() for rows in log.values("labels").values()}) == 1
    report = log.explain_divergence()
    notes = [finding for finding in report.findings if finding.kind == "stale-state"]
    assert (report.verdict, loud(report), len(notes)) == ("agree", [], repeats), str(report)
    assert all(note.confirmed and note.location.file == __file__ and "shuffle(" in note.fix for note in notes)


@pytest.mark.parametrize("convert", [np.array, tf.constant, list], ids=["array", "tensor", "list"])
def test_values_whose_short_texts_are_alike_are_told_apart(convert):
    def program():
        values = [1.0] * 50
        weights = convert(values)
        step = tf.function(lambda: tf.reduce_sum(weights))  # here
        step()
        values[20] = 3.5
        weights = convert(values)
        step()

    assert_found(explained(program), "stale-state", "with 1.0", "with 3.5")


def test_a_lost_mask_is_one_finding():
    class Mixer(keras.layers.Layer):
        def __init__(self, wrap):
            super().__init__()
            self.pool = keras.layers.GlobalAveragePooling1D()
            self.pooled = wrap(lambda words: self.pool(words))  # here

        def call(self, words):
            return self.pooled(words)

    def program(faulty):
        embed, mixer = keras.layers.Embedding(5, 2, mask_zero=True), Mixer(tf.function if faulty else lambda f: f)
        tokens = tf.constant([[1, 2, 0, 0]])
        mixer(embed(tokens))
        tf.function(lambda tokens: mixer(embed(tokens)))(tokens)

    assert_found(explained(program, True), "mode-dependent-path", "mask")
    assert_quiet(program, False)
