"""The program whose log, written under Keras 2 in format version 1, lies beside it. Never write that log again."""

from stack import keras, np, tf

import tftrace


def train(rate=0.05):
    x = np.cos(np.arange(96, dtype="float32")).reshape(24, 4)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)])
    model.set_weights([np.sin(np.arange(w.size) + 1.0).reshape(w.shape) for w in model.get_weights()])
    model.compile(keras.optimizers.SGD(rate), "mse")
    model.fit(x, x[:, :1], batch_size=8, shuffle=False, verbose=0)


def go_stale():
    config = {"gain": 1.0}
    amplify = tf.function(lambda x: tftrace.watch("louder", x * config["gain"]))
    for config["gain"] in (1.0, 2.0):
        amplify(tf.ones(2))
