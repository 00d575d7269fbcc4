"""Runs that are written differently and train alike get nothing above a note."""

import pair_kit as kit
import pytest
from pair_kit import assert_agree, batches, loop, mlp, table
from stack import FIT_ENDS_CALLS_CLEANLY, KERAS_3, keras, np, tf


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function, tf.function(jit_compile=True)])
def test_loop_in_each_mode_under_adam(wrap):
    report = assert_agree(lambda: loop(mlp(), batches(table()), kit.adam(), wrap=wrap), kit.fit_mlp_with_adam)
    assert "8 steps" in str(report)
    assert not report.unchecked


def test_convolution_whose_bias_gradient_is_only_rounding():
    assert_agree(lambda: loop(kit.convnet(), batches(kit.images()), kit.adam(), kit.cross_entropy), kit.fit_convnet)


def test_recurrent_model_with_sparse_gradients():
    assert_agree(lambda: loop(kit.recurrent(), batches(kit.sentences()), loss=kit.binary), kit.fit_recurrent)


def test_dict_inputs_and_two_outputs():
    assert_agree(lambda: loop(kit.two_heads(), batches(kit.two_head_data()), loss=kit.both_heads), kit.fit_two_heads)


def test_several_steps_per_execution():
    steps = 3 if FIT_ENDS_CALLS_CLEANLY else 2
    assert_agree(lambda: kit.fit(mlp(), table(), compiling={"steps_per_execution": steps}), kit.fit_mlp)


def test_long_run():
    assert_agree(lambda: loop(mlp(), batches(table(), 20), kit.adam(), wrap=tf.function), kit.fit_for_long)


def test_rows_in_another_order_inside_each_batch():
    assert_agree(lambda: loop(mlp(), ((x[::-1], y[::-1]) for x, y in batches(table()))), kit.fit_mlp)


def summed(y, predicted):
    return tf.reduce_sum(tf.square(y - predicted))


def test_summed_loss_with_a_smaller_rate_is_a_note():
    report = assert_agree(lambda: loop(mlp(), batches(table()), keras.optimizers.SGD(0.1 / 8), summed), kit.fit_mlp)
    assert [(finding.kind, finding.severity) for finding in report.findings] == [("loss-reduction", "note")]


def test_summed_loss_under_adam_is_a_note():
    report = assert_agree(lambda: loop(mlp(), batches(table()), kit.adam(), summed), kit.fit_mlp_with_adam)
    assert [finding.kind for finding in report.findings] == ["loss-reduction"]


def test_plain_variables_updated_by_hand():
    def by_hand():
        w1, b1, w2, b2 = weights = [tf.Variable(array) for array in mlp().get_weights()]
        for x, y in batches(table()):
            with tf.GradientTape() as tape:
                loss = kit.mse(y, tf.tanh(x @ w1 + b1) @ w2 + b2)
            for weight, gradient in zip(weights, tape.gradient(loss, weights)):
                weight.assign_sub(0.1 * gradient)

    assert "8 steps" in str(assert_agree(by_hand, kit.fit_mlp))


def accumulate(scale):
    model, optimizer = mlp(), kit.sgd()
    for batch in batches(table()):
        pieces = []
        for x, y in batches(batch, 1, 4):
            with tf.GradientTape() as tape:
                loss = kit.mse(y, model(x, training=True))
            pieces.append(tape.gradient(loss, model.trainable_variables))
        optimizer.apply_gradients(zip([scale * (a + b) for a, b in zip(*pieces)], model.trainable_variables))


def test_gradients_accumulated_by_hand():
    assert_agree(lambda: accumulate(0.5), kit.fit_mlp)
    kit.only_cause(lambda: accumulate(1.0), kit.fit_mlp, "loss-reduction", "2 times", "pieces")


@pytest.mark.skipif(not KERAS_3, reason="Keras 2's optimizers do not accumulate")
def test_gradients_accumulated_by_the_optimizer():
    def candidate():
        loop(mlp(), batches(table(), size=4), keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))

    assert_agree(candidate, kit.fit_mlp)


def test_one_optimizer_for_each_layer():
    def candidate():
        model = mlp()
        optimizers = [kit.adam() for _ in model.layers]
        for x, y in batches(table()):
            with tf.GradientTape(persistent=True) as tape:
                loss = kit.mse(y, model(x, training=True))
            found = [tape.gradient(loss, layer.trainable_weights) for layer in model.layers]
            for optimizer, layer, gradients in zip(optimizers, model.layers, found):
                optimizer.apply_gradients(zip(gradients, layer.trainable_weights))

    assert_agree(candidate, kit.fit_mlp_with_adam)


def test_new_optimizer_with_nothing_to_forget():
    def candidate():
        model = mlp()
        for _ in range(2):
            loop(model, batches(table(), 1), kit.sgd())

    assert_agree(candidate, kit.fit_mlp)


def test_flag_that_no_layer_reads_and_data_in_another_dtype():
    x, y = table()
    assert_agree(lambda: loop(mlp(), batches((x.astype(np.float64), y)), training=False), kit.fit_mlp)


def test_shorter_run_says_what_was_left():
    report = assert_agree(lambda: loop(mlp(), batches(table(), 1)), kit.fit_mlp)
    assert "steps 4 to 7 of the reference" in str(report.unchecked[0])
