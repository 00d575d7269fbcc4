"""What one log is compared with itself for, without being asked."""

import pair_kit as kit
import pytest
from mending import assert_mended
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


def test_moving_statistics_that_lag_behind():
    def report(momentum=0.85, epochs=5, passes=0):
        def program():
            x, y = table(64)
            norm = layers.BatchNormalization(momentum=momentum)
            model = keras.Sequential([keras.Input((5,)), norm, layers.Dense(1)])
            fit(model, (x + 20, y), batch_size=32, epochs=epochs)
            for _ in range(passes):
                model(x + 20, training=True)
            model.evaluate(x + 20, y, verbose=0)

        return kit.recorded(program).explain_divergence(replay=False)

    (finding,) = loud(report())
    assert (finding.kind, finding.severity) == ("layer-state", "warning")
    mended = report(momentum=0.5), report(epochs=15), report(passes=20)
    # Without a replay, no run with a graph is cleared.
    assert_mended(finding, "Lower the layer's momentum", *mended, verdict="inconclusive")
