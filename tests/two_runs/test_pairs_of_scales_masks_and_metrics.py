"""The kinds that training shares with inference, and loss scaling, each with its corrected twin."""

import pair_kit as kit
import pytest
from mending import assert_mended
from pair_kit import assert_cause, assert_same, batches, compared, fit, layers, loop, mlp, table
from stack import KERAS_3, keras, np, tf

SCALE = 128.0


def scaler():
    return keras.mixed_precision.LossScaleOptimizer(kit.sgd(), initial_scale=SCALE)


def scaled_loop(scalings, extra_divisions=0, wrap=lambda step: step):
    optimizer = scaler()

    def loss(y, predicted):
        value = kit.mse(y, predicted)
        for _ in range(scalings):
            value = optimizer.scale_loss(value) if KERAS_3 else optimizer.get_scaled_loss(value)
        return value

    def unscale(gradients):
        gradients = [gradient / SCALE**extra_divisions for gradient in gradients]
        return gradients if KERAS_3 else optimizer.get_unscaled_gradients(gradients)

    loop(mlp(), batches(table(), 1), optimizer, loss, wrap, edit=unscale)


def fit_with_a_scaler():
    fit(mlp(), table(), scaler(), epochs=1)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_loss_is_scaled_once_and_its_gradients_are_divided_once(wrap):
    def report(scalings, divisions):
        return kit.explain(lambda: scaled_loop(scalings, divisions, wrap), fit_with_a_scaler)

    mended = report(1, 0)
    assert_mended(
        assert_cause(report(0, 0), "loss-scaling", "never scaled"), "Differentiate optimizer.scale_loss", mended
    )
    assert_mended(assert_cause(report(2, 0), "loss-scaling", "2 times"), "in one place only", mended)
    assert_mended(assert_cause(report(1, 1), "loss-scaling", "twice"), "Unscale the gradients once", mended)


@pytest.mark.skipif(KERAS_3, reason="Keras 3 divides the gradients inside the update")
def test_gradients_that_are_never_unscaled():
    def candidate():
        optimizer = scaler()
        loop(mlp(), batches(table(), 1), optimizer, lambda y, out: optimizer.get_scaled_loss(kit.mse(y, out)))

    finding = assert_cause(kit.explain(candidate, fit_with_a_scaler), "loss-scaling", "never divides")
    assert_mended(finding, "Apply optimizer.get_unscaled", kit.explain(lambda: scaled_loop(1), fit_with_a_scaler))


def test_a_loss_that_is_also_scaled_by_hand():
    def loss(y, predicted):
        return SCALE * kit.mse(y, predicted)

    report = kit.explain(lambda: fit(mlp(), table(), scaler(), loss, epochs=1), fit_with_a_scaler)
    assert_cause(report, "loss-scaling", "2 times")


def test_a_scaler_changes_nothing_in_float32():
    assert_same(compared(fit_with_a_scaler, lambda: fit(mlp(), table(), epochs=1)))


def padded():
    rng = np.random.default_rng(4)
    tokens = rng.integers(1, 10, (16, 4)) * (np.arange(4) < rng.integers(1, 5, (16, 1)))
    return tokens.astype("int32"), rng.normal(size=(16, 4, 1)).astype("float32")


class Double(layers.Layer):
    def __init__(self, keeps_mask):
        super().__init__(name="double")
        self.supports_masking = keeps_mask

    def call(self, rows):
        return 2 * rows


def tagger(*later):
    return keras.Sequential([keras.Input((4,), dtype="int32"), layers.Embedding(10, 3, mask_zero=True), *later])


@pytest.mark.filterwarnings("ignore:.*mask")
def test_a_layer_that_drops_the_mask_in_training():
    def train(keeps_mask):
        pool = layers.GlobalAveragePooling1D(name="pool")
        fit(tagger(Double(keeps_mask), pool, layers.Dense(1)), (padded()[0], padded()[1][:, 0]))

    mended = compared(lambda: train(True), lambda: train(True))
    finding = assert_cause(compared(lambda: train(False), lambda: train(True)), "mask", "pool", "double")
    assert_mended(finding, "Pass the mask on by hand", mended)


def test_a_loss_by_hand_that_counts_the_padding():
    def by_hand(loss):
        loop(tagger(layers.Dense(1)), batches(padded()), loss=loss)

    def fitted():
        fit(tagger(layers.Dense(1)), padded())

    mended = compared(lambda: by_hand(keras.losses.MeanSquaredError()), fitted)
    finding = assert_cause(compared(lambda: by_hand(kit.mse), fitted), "mask", "padding")
    assert_mended(finding, "to a keras.losses object", mended)


def test_a_metric_that_is_never_reset():
    def by_hand(resets):
        model, optimizer, error = mlp(), kit.sgd(), keras.metrics.MeanAbsoluteError()

        def loss(y, predicted):
            error.update_state(y, predicted)
            return kit.mse(y, predicted)

        for _ in range(2):
            loop(model, batches(table(), 1), optimizer, loss)
            float(error.result())
            if resets:
                error.reset_state()

    def fitted():
        fit(mlp(), table(), compiling={"metrics": [keras.metrics.MeanAbsoluteError()]})

    mended = assert_same(compared(lambda: by_hand(True), fitted), "reported metric")
    finding = assert_cause(compared(lambda: by_hand(False), fitted), "metric", "does not reset", line="error.result()")
    assert_mended(finding, "Call reset_state()", mended)


def test_trial_steps_that_are_undone():
    def after_a_trial():
        model = mlp()
        start = model.get_weights()
        loop(model, batches(table(), 1), keras.optimizers.SGD(0.01))
        model.set_weights(start)
        fit(model, table())

    report = kit.explain(after_a_trial, kit.fit_mlp)
    assert_same(report, "over 8 steps", "the first 4 steps")


def test_an_empty_step_that_only_builds_the_optimizer():
    def after_an_empty_step():
        model, optimizer = mlp(), kit.sgd()
        optimizer.apply_gradients((tf.zeros_like(weight), weight) for weight in model.trainable_weights)
        loop(model, batches(table()), optimizer)

    assert_same(kit.explain(after_an_empty_step, kit.fit_mlp), "over 8 steps")


@pytest.mark.parametrize("moves_on", [True, False])
def test_a_generator_that_does_not_move_on(moves_on):
    x, y = table()

    def feed():
        start = 0
        while True:
            yield x[start : start + 8], y[start : start + 8]
            start = (start + 8 * moves_on) % len(x)

    report = kit.explain(lambda: fit(mlp(), [feed()], batch_size=None, steps_per_epoch=8, epochs=1), kit.fit_mlp)
    if moves_on:
        assert_same(report)
    else:
        assert_cause(report, "data-values", "same batch again", line="yield")


def test_the_one_loss_term_that_differs():
    def with_terms(second):
        def loss(y, predicted):
            price = tf.reduce_mean(tf.square(y[0] - predicted[0]))
            size = second * tf.reduce_mean(tf.square(y[1] - predicted[1]))
            return price + size

        loop(kit.two_heads(), batches(kit.two_head_data()), loss=loss)

    assert_same(kit.explain(lambda: with_terms(1.0), kit.fit_two_heads))
    assert_cause(kit.explain(lambda: with_terms(0.25), kit.fit_two_heads), "loss-definition", line="size = second")
