"""The jobs whose peak memory perf/long_run.py measures. Each takes a multiple of its steps, and returns its model."""

import numpy as np
from models import keras, tf


def _fitted(model, optimizer, batch, steps, **options):
    model.compile(optimizer, "mse", jit_compile=False, **options)
    # Each batch is made anew, as real ones are.
    batches = tf.data.Dataset.range(steps).map(batch)
    model.fit(batches, verbose=0)
    return model, next(iter(batches))


def _wide():
    layers = [keras.layers.Dense(2500, activation="tanh") for _ in range(4)]
    return keras.Sequential([keras.Input((2500,)), *layers, keras.layers.Dense(1)])


def _rows(index):
    return tf.random.stateless_normal([4, 2500], [index, 0]), tf.ones([4, 1])


def dense(times):
    """25 million parameters, with Adam."""
    return _fitted(_wide(), keras.optimizers.Adam(1e-5), _rows, 8 * times)


def embedding(times):
    """A table of 244 MiB, with sparse updates."""
    table = keras.layers.Embedding(1_000_000, 64)
    model = keras.Sequential([keras.Input((20,), dtype="int32"), table, keras.layers.Flatten(), keras.layers.Dense(1)])

    def ids(index):
        return tf.random.stateless_uniform([64, 20], [index, 0], 0, 1_000_000, tf.int32), tf.ones([64, 1])

    return _fitted(model, "sgd", ids, 8 * times)


def images(times):
    """Batches of 37 MiB, read from an iterator."""
    layers = [keras.layers.AveragePooling2D(8), keras.layers.Conv2D(4, 3), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((224, 224, 3)), *layers, keras.layers.Dense(1)])

    def pictures(index):
        return tf.fill([64, 224, 224, 3], tf.cast(index % 9, tf.float32) / 9), tf.ones([64, 1])

    return _fitted(model, "sgd", pictures, 40 * times)


def several_steps_a_call(times):
    """25 million parameters, with steps_per_execution=32."""
    return _fitted(_wide(), keras.optimizers.SGD(1e-5), _rows, 32 * times, steps_per_execution=32)


def search(times):
    """60 models of 12 MiB with Adam's slots, each with its own copy of 5 MiB of data."""
    x, y = np.ones((2000, 700), "f4"), np.ones((2000, 1), "f4")
    for _ in range(60):
        keras.backend.clear_session()
        model = keras.Sequential([keras.Input((700,)), keras.layers.Dense(1500), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(1e-4), "mse", jit_compile=False)
        model.fit(x, y, batch_size=16, steps_per_epoch=2 * times, validation_data=(x[:16], y[:16]), verbose=0)
    return model, (tf.constant(x[:16]), tf.constant(y[:16]))


JOBS = {job.__name__: job for job in (dense, embedding, images, several_steps_a_call, search)}
