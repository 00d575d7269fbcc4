import pytest
from programs import small_model
from stack import keras, tf

import tftrace


@pytest.mark.parametrize("rows", [1, 32, 33])
def test_a_model_called_on_a_captured_batch_has_its_gradients_recorded(rows):
    model, optimizer, batch = small_model(), keras.optimizers.SGD(0.01), tf.ones([rows, 4])

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(batch) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    with tftrace.record() as log:
        for _ in range(3):
            step()
    assert [gradient.target is not None for gradient in log.gradients] == [True] * 3
    assert log.explain_divergence().verdict == "agree"


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["graph", "eager"])
@pytest.mark.parametrize("updates", [(True, True, True), (True, False, True, False)], ids=["always", "sometimes"])
def test_the_locals_of_a_training_step_belong_to_that_step(wrap, updates):
    weight, optimizer = tf.Variable(1.0), keras.optimizers.SGD(0.25)
    optimizer.build([weight])

    def train_step(update):
        with tf.GradientTape() as tape:
            loss = tftrace.watch("loss", weight * weight)
        gradient = tape.gradient(loss, weight)
        if update:
            optimizer.apply_gradients([(gradient, weight)])

    step = wrap(train_step)
    with tftrace.record(watch=[train_step]) as log:
        for update in updates:
            step(tf.constant(update))
    assert log.values("train_step.loss") == log.values("loss") == {0: 1.0, 1: 0.25, 2: 0.0625}
