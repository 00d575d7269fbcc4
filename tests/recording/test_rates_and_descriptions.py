import pytest
from programs import fit, small_model
from stack import keras, tf

import tftrace
from tftrace._state.saved import describe


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras has no MultiOptimizer")
@pytest.mark.parametrize("eagerly", [False, True])
def test_a_multi_optimizer_takes_one_step_for_each_batch(eagerly):
    kernels, biases = keras.optimizers.SGD(0.1), keras.optimizers.Adam(0.01)
    optimizer = keras.optimizers.MultiOptimizer(lambda variable: kernels if "kernel" in variable.path else biases)
    with tftrace.record() as log:
        fit(small_model(), optimizer=optimizer, epochs=1, run_eagerly=eagerly)
    assert [(update.step, update.iteration) for update in log.updates] == [(0, 1), (1, 2), (2, 3)]
    assert [gradient.step for gradient in log.gradients] == [0, 1, 2]
    assert log.updates[0].learning_rate is None
    assert log.updates[0].optimizer.hyperparameters["optimizers[1]"] == "Adam"


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_scheduled_rate_under_a_loss_scaler(eagerly):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.125, 1, 0.5)
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(schedule))
    with tftrace.record() as log:
        fit(small_model(), optimizer=optimizer, epochs=1, run_eagerly=eagerly)
    assert [update.learning_rate for update in log.updates] == pytest.approx([0.125, 0.0625, 0.03125])


def test_tensors_and_variables_are_described_as_a_user_knows_them():
    assert describe(tf.constant(0.5)) == "tensor 0.5"
    assert describe([tf.constant([1, 2])]) == "[tensor [1 2]]"
    assert describe(tf.zeros((100, 100))) == "float32 tensor of shape (100, 100)"
    assert describe(tf.constant(["a"])) == "string tensor of shape (1,)"
    assert describe(tf.Variable(1.0, name="gain")) == "variable gain"
    described = []
    function = tf.function(lambda x: described.append(describe(x)), autograph=False)
    function.get_concrete_function(tf.TensorSpec((None, 2)))
    assert described == ["symbolic float32 tensor of shape (None, 2)"]
