"""Trains one model in any of three ways: an eager loop, a tf.function, or `fit`."""

from stack import keras, np, tf

WAYS_TO_TRAIN = ("eager", "graph", "fit")
ROWS = 16
_RANDOM = np.random.default_rng(0)
INPUTS = _RANDOM.normal(size=(4 * ROWS, 4)).astype("float32")
TARGETS = INPUTS[:, :1] - 0.5 * INPUTS[:, 1:2]
CLASSES = INPUTS[:, :3].argmax(axis=1)


def stacked(*layers, seed=0):
    keras.utils.set_random_seed(seed)
    return keras.Sequential([keras.Input((4,)), *layers])


def seeded_dense(units, activation=None, **options):
    options.setdefault("kernel_initializer", keras.initializers.GlorotUniform(seed=units))
    return keras.layers.Dense(units, activation, **options)


def squared_error(labels, predictions):
    return tf.reduce_mean((labels - predictions) ** 2)


def train(way, model, loss, optimizer, x=INPUTS, y=TARGETS, epochs=1, after_epoch=lambda epoch: None):
    if way == "fit":
        model.compile(optimizer, loss)
        callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: after_epoch(epoch))
        model.fit(x, y, batch_size=ROWS, epochs=epochs, shuffle=False, verbose=0, callbacks=[callback])
        return

    def step(inputs, labels):
        with tf.GradientTape() as tape:
            value = loss(labels, model(inputs, training=True))
        optimizer.apply_gradients(zip(tape.gradient(value, model.trainable_variables), model.trainable_variables))

    step = tf.function(step) if way == "graph" else step
    for epoch in range(epochs):
        for start in range(0, len(x), ROWS):
            step(tf.constant(x[start : start + ROWS]), tf.constant(y[start : start + ROWS]))
        after_epoch(epoch)
