"""What makes a run slow gets a warning at its line, with what it cost. Runs that only look alike do not."""

import re

import pytest
from programs import assert_found, assert_quiet, explained
from stack import keras, loud, np, tf
from training_ways import INPUTS, ROWS, TARGETS, seeded_dense, squared_error, stacked, train

import tftrace

SECONDS = re.compile(r"took \d[\d.e+-]* s")


def without_replay(program, *args):
    with tftrace.record() as log:
        program(*args)
    return log.explain_divergence(replay=False)


def repeated(passes, way):
    def settle(values):
        for _ in range(passes):  # here
            values = values + tf.tanh(values) * 0.001
        return values

    if way == "call":
        tf.function(settle)(tf.ones(2))
    else:
        train(way, stacked(seeded_dense(1), keras.layers.Lambda(settle)), squared_error, keras.optimizers.SGD())


@pytest.mark.parametrize("way", ["call", "graph", "fit"])
def test_an_unrolled_loop_is_named(way):
    report = without_replay(repeated, 120, way)
    assert_found(report, "slow-graph", "120 passes")
    assert SECONDS.search(loud(report)[0].message)


@pytest.mark.parametrize(("passes", "way"), [(8, "graph"), (8, "fit"), (120, "eager")])
def test_a_short_loop_or_an_eager_one_is_quiet(passes, way):
    assert_quiet(repeated, passes, way)


def test_an_unrolled_recurrence_is_named():
    cell = keras.layers.SimpleRNNCell(2)
    cell.build((None, 4))

    @tf.function
    def last_state(sequence):
        state = [tf.zeros((1, 2))]
        for element in tf.unstack(sequence):  # here
            _, state = cell(element, state)
        return state

    assert_found(without_replay(last_state, tf.ones((110, 1, 4))), "slow-graph", "110 passes")


def test_a_loop_over_many_variables_is_quiet():
    def program():
        variables = [tf.Variable(1.0) for _ in range(150)]

        @tf.function
        def decay():
            for variable in variables:
                variable.assign(0.9 * variable + 0.1)

        for _ in range(2):
            decay()

    assert not loud(without_replay(program))


def looked_up(table, way):
    def look_up(values):
        return values + tf.gather(table, [0, 1])[0, 0]  # here

    train(way, stacked(seeded_dense(1), keras.layers.Lambda(look_up)), squared_error, keras.optimizers.SGD())


@pytest.mark.parametrize("way", ["graph", "fit"])
def test_a_large_constant_is_named(way):
    table = np.random.default_rng(0).random((3 << 10, 1 << 10), np.float32)
    assert_found(without_replay(looked_up, table, way), "slow-graph", "12 MiB")
    assert not loud(without_replay(looked_up, tf.constant(table), way))


def fit_eagerly(epochs):
    model = stacked(seeded_dense(1))
    model.compile("sgd", "mse", run_eagerly=True)  # here
    model.fit(INPUTS, TARGETS, batch_size=4, epochs=epochs, verbose=0)


def test_a_fit_that_was_left_eager_is_named():
    report = explained(fit_eagerly, 4)
    assert_found(report, "slow-graph", "fit runs eagerly")
    assert "64 steps" in loud(report)[0].proof and SECONDS.search(loud(report)[0].proof)
    assert_quiet(fit_eagerly, 1)


def test_functions_that_were_left_eager_are_named():
    def program(way):
        train(way, stacked(seeded_dense(1)), squared_error, keras.optimizers.SGD(), epochs=13)

    tf.config.run_functions_eagerly(True)
    try:
        (finding,) = loud(explained(program, "graph"))
    finally:
        tf.config.run_functions_eagerly(False)
    assert finding.kind == "slow-graph" and "run_functions_eagerly is on" in finding.message
    assert_quiet(program, "eager")


def compiled_in_a_loop(is_one_model):
    model = stacked(seeded_dense(1))
    for epoch in range(5):
        model = model if is_one_model else stacked(seeded_dense(1, name="same"))
        model.compile(keras.optimizers.SGD(0.1 * 0.9**epoch), "mse")  # here
        model.fit(INPUTS, TARGETS, batch_size=ROWS, verbose=0)


def test_compile_in_a_loop_is_named():
    report = without_replay(compiled_in_a_loop, True)
    assert_found(report, "retracing", "5 times", confirmed=False)
    assert SECONDS.search(loud(report)[0].message)
    assert not loud(without_replay(compiled_in_a_loop, False))


def function_for_each_epoch(is_one_model):
    def step_for(weight):
        return tf.function(lambda x: weight.assign_sub(0.01 * x))

    shared = tf.Variable(1.0)
    for _ in range(5):
        step = step_for(shared if is_one_model else tf.Variable(1.0))
        for _ in range(10):
            step(tf.constant(1.0))  # here


def test_a_new_function_for_each_epoch_is_named():
    assert_found(without_replay(function_for_each_epoch, True), "retracing", "5 times", confirmed=False)
    assert not loud(without_replay(function_for_each_epoch, False))


def of_many_lengths(lengths, way):
    if way == "call":
        total = tf.function(tf.reduce_sum, jit_compile=True, input_signature=[tf.TensorSpec([None])])
        for length in lengths:
            total(tf.ones(length))  # here
        return

    def batches():
        return ((np.ones((2, length, 4), "float32"), np.ones((2, 1), "float32")) for length in lengths)

    specs = tf.TensorSpec([2, None, 4]), tf.TensorSpec([2, 1])
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.GlobalAveragePooling1D(), seeded_dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    data = tf.data.Dataset.from_generator(batches, output_signature=specs)
    model.fit(data, steps_per_epoch=len(lengths), verbose=0)  # here


@pytest.mark.parametrize("way", ["call", "fit"])
def test_xla_compiling_for_each_shape_is_named(way):
    report = without_replay(of_many_lengths, range(1, 7), way)
    assert_found(report, "retracing", "different shapes", "extra compilations", confirmed=False)
    assert SECONDS.search(loud(report)[0].message)
    assert not loud(without_replay(of_many_lengths, [4, 8] * 10, way))
