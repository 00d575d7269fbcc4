"""What one log is compared with itself for, without being asked."""

import pair_kit as kit
import pytest
from pair_kit import fit, layers, mlp, table
from stack import keras, loud, tf


def warnings_of(program):
    report = kit.recorded(program).explain_divergence(replay=False)
    print(report)
    assert not report.diverged
    return loud(report)


@pytest.mark.parametrize(
    ("loss", "kinds"),
    [
        (kit.mse, []),
        (lambda y, predicted: tf.reduce_sum(tf.square(y - predicted)), ["loss-reduction"]),
        (lambda y, predicted: kit.mse(y[:, 0], predicted), ["loss-broadcast"]),
        # Another function, as for a saliency map, is no check of the training.
        (lambda y, predicted: tf.reduce_max(predicted), []),
    ],
)
def test_a_gradient_by_hand_before_fit(loss, kinds):
    def program():
        model, (x, y) = mlp(), table(8)
        with tf.GradientTape() as tape:
            value = loss(y, model(x))
        tape.gradient(value, model.trainable_variables)
        fit(model, (x, y))

    assert [finding.kind for finding in warnings_of(program)] == kinds


@pytest.mark.parametrize(("momentum", "kinds"), [(0.999, ["layer-state"]), (0.5, [])])
def test_moving_statistics_that_lag_behind(momentum, kinds):
    def program():
        x, y = table(64)
        norm = layers.BatchNormalization(momentum=momentum)
        model = keras.Sequential([keras.Input((5,)), norm, layers.Dense(1)])
        fit(model, (x + 20, y), batch_size=32, epochs=10)
        model.evaluate(x + 20, y, verbose=0)

    assert [finding.kind for finding in warnings_of(program)] == kinds
