"""Release 48db5e0 wrote the logs beside this file from it, with TensorFlow 2.15. Never write them again."""

import numpy as np
import tensorflow as tf

X = np.cos(np.arange(48, dtype="float32")).reshape(16, 3)


def train(x=X, rate=0.1):
    weight = tf.Variable([[0.5], [-1.0], [2.0]], name="weight")

    @tf.function
    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.matmul(rows, weight)) + tf.math.log(rows[:, :1] + 2))
        weight.assign_sub(rate * tape.gradient(loss, weight))

    for rows in np.split(x, 4):
        step(tf.constant(rows))


def serve(x=X):
    tf.function(lambda rows: tf.tanh(2 * rows))(tf.constant(x))


RUNS = {
    "plain": train,
    "reversed": lambda: train(X[::-1]),
    "nan": lambda: train(X - 2),
    "served": serve,
    "served_halves": lambda: serve(X / 2),
}
