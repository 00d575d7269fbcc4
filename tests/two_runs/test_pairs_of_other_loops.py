"""Training that is not one model under one tape."""

import pair_kit as kit
from mending import assert_mended
from pair_kit import assert_agree, batches, layers, loop, mlp, only_cause, table
from stack import keras, np, tf


def adversarial(wrap=lambda step: step, critic_rate=0.1):
    maker = keras.Sequential([keras.Input((1,)), layers.Dense(5)])
    critic, optimizers = mlp(), [keras.optimizers.SGD(critic_rate), kit.adam()]

    @wrap
    def step(real, codes):
        with tf.GradientTape() as first, tf.GradientTape() as second:
            fake = critic(maker(codes, training=True), training=True)
            losses = [kit.mse(1.0, critic(real, training=True)) + kit.mse(0.0, fake), kit.mse(1.0, fake)]
        for tape, loss, model, optimizer in zip((first, second), losses, (critic, maker), optimizers):
            optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))

    for batch in batches(table(), 1):
        step(*batch)


def test_two_models_with_two_optimizers():
    mended = assert_agree(lambda: adversarial(tf.function), adversarial)
    assert "4 steps" in str(mended)
    finding = only_cause(
        lambda: adversarial(critic_rate=0.2), adversarial, "optimizer-config", "0.2", line="SGD(critic_rate)"
    )
    assert_mended(finding, "same learning_rate at every step", mended)


def test_compiled_model_under_an_eager_tape():
    def train(flag):
        model, optimizer = mlp(layers.Dropout(0.5, seed=1)), kit.sgd()
        forward = tf.function(lambda x: model(x, training=flag))
        for x, y in batches(table(), 1):
            with tf.GradientTape() as tape:
                loss = kit.mse(y, forward(tf.constant(x)))
            optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))

    only_cause(lambda: train(False), lambda: train(True), "training-flag", line="training=flag")


class Lazy(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = layers.Dense(6, "tanh", kernel_initializer=keras.initializers.GlorotUniform(1))
        self.last = layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(2))

    def call(self, x):
        return self.last(self.hidden(x))


def fit_lazy():
    kit.fit(Lazy(), table())


def test_subclassed_model_built_by_its_first_step():
    for wrap in (lambda step: step, tf.function):
        assert not assert_agree(lambda wrap=wrap: loop(Lazy(), batches(table()), wrap=wrap), fit_lazy).unchecked


def test_batch_gathered_inside_the_tape():
    def train(order):
        model, optimizer, (x, y) = mlp(), kit.sgd(), map(tf.constant, table())
        for rows in np.tile(order, 2).reshape(-1, 8):
            with tf.GradientTape() as tape:
                loss = kit.mse(tf.gather(y, rows), model(tf.gather(x, rows)))
            optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))

    assert_agree(lambda: train(np.arange(32)), kit.fit_mlp)
    only_cause(lambda: train(np.arange(32)[::-1]), kit.fit_mlp, "data-order")


def test_momentum_by_hand_that_is_reset_each_epoch():
    def train(resets):
        model = mlp()
        speeds = [tf.Variable(tf.zeros_like(weight)) for weight in model.trainable_weights]
        for number, (x, y) in enumerate(batches(table())):
            if resets and number == 4:
                speeds = [tf.Variable(tf.zeros_like(speed)) for speed in speeds]
            with tf.GradientTape() as tape:
                loss = kit.mse(y, model(x))
            gradients = tape.gradient(loss, model.trainable_weights)
            for weight, speed, gradient in zip(model.trainable_weights, speeds, gradients):
                weight.assign_add(speed.assign(0.9 * speed - 0.1 * gradient))

    def reference():
        kit.fit(mlp(), table(), keras.optimizers.SGD(0.1, momentum=0.9))

    assert_agree(lambda: train(False), reference)
    only_cause(lambda: train(True), reference, "optimizer-state", line="zeros_like(speed)", step=4)


def test_rounding_over_a_long_run_with_relu_and_adam():
    def train(wrap):
        model = keras.Sequential(
            [keras.Input((5,)), layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(1)]
        )
        loop(model, batches(table(256), 20), kit.adam(), wrap=wrap)

    assert_agree(lambda: train(tf.function(jit_compile=True)), lambda: train(tf.function))
