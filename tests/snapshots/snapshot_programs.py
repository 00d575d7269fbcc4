"""A small faulty program for each kind of one-run finding. A line that moves here changes a snapshot."""

import random

import tensorflow as tf

X = tf.constant([1.0, -2.0, 3.0])


def trace_error():
    tf.function(lambda x: x.numpy().sum())(X)


def control_flow():
    @tf.function
    def count(x):
        marks = []
        for _ in tf.range(4):
            marks.append(1.0)
        return x * len(marks)

    count(X)


def lost_side_effect():
    seen = {"batches": 0}

    @tf.function
    def step(x):
        seen["batches"] += 1
        return x

    for _ in range(3):
        step(X)


def stale_state():
    config = {"gain": 1.0}
    amplify = tf.function(lambda x: x * config["gain"])
    for config["gain"] in (1.0, 1.0, 2.0):
        amplify(X)


def frozen_value():
    chance = random.Random(0)
    jitter = tf.function(lambda x: x + chance.random())
    for _ in range(3):
        jitter(X)


def mode_dependent_path():
    @tf.function
    def clipped(x):
        if tf.executing_eagerly():
            x = tf.minimum(x, 2.0)
        return x

    clipped(X)


def random_seed():
    @tf.function
    def two_views():
        first = tf.random.uniform([2], seed=4)
        return first, tf.random.uniform([2], seed=4)

    two_views()


def pruned_op():
    @tf.function
    def doubled(x):
        array = tf.TensorArray(tf.float32, size=3, element_shape=[])
        array.write(0, x[0] * 2)
        return array.stack()

    doubled(X)


def graph_rewrite():
    tf.function(lambda x: (x + 1e8) - 1e8)(X)


def xla():
    @tf.function(jit_compile=True)
    def checked(x):
        return tf.debugging.check_numerics(x, "bad input")

    checked(X * float("nan"))


def missing_gradient():
    weight = tf.Variable(2.0, name="weight")
    with tf.GradientTape() as tape:
        loss = tf.round(weight) * 2
    tape.gradient(loss, weight)


def non_finite():
    weight = tf.Variable(0.0, name="weight")

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.sqrt(weight)
        weight.assign_sub(tape.gradient(loss, weight))

    step()


def wrong_gradient():
    @tf.custom_gradient
    def square(x):
        return x * x, lambda upstream: upstream * x

    weight = tf.Variable(3.0, name="weight")
    with tf.GradientTape() as tape:
        loss = square(weight * 1.0)
    tape.gradient(loss, weight)


def retracing():
    scale = tf.function(lambda x, factor: x * factor)
    for factor in range(6):
        scale(X, factor)


def _descend(loss_of, rate):
    weight = tf.Variable([[1.0]], name="weight")
    for _ in range(6):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of(X[:, None] @ weight))
        weight.assign_sub(rate * tape.gradient(loss, weight))


def unstable_training():
    _descend(tf.square, 1.0)


def loss_broadcast():
    _descend(lambda predictions: (X - predictions) ** 2, 0.01)


def loss_definition():
    _descend(lambda logits: tf.nn.sigmoid_cross_entropy_with_logits(tf.ones((3, 1)), tf.sigmoid(logits)), 0.01)


def slow_graph():
    @tf.function
    def settle(x):
        for _ in range(150):
            x = tf.tanh(x) + 0.5
        return x

    settle(X)
