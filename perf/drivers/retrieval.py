"""tensorflow-recommenders: two towers under `fit`, with a top-k metric over a dataset of candidates."""

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs

FILMS = [f"film {number}" for number in range(120)]


class Towers(tfrs.Model):
    def __init__(self, sharpness):
        super().__init__()
        layers = tf.keras.layers
        self.viewers = layers.Embedding(30, 8)
        self.films = tf.keras.Sequential([layers.StringLookup(vocabulary=FILMS), layers.Embedding(len(FILMS) + 1, 8)])
        candidates = tf.data.Dataset.from_tensor_slices(FILMS).batch(32).map(self.films)
        self.task = tfrs.tasks.Retrieval(metrics=tfrs.metrics.FactorizedTopK(candidates))
        self.sharpness = sharpness

    def compute_loss(self, rows, training=False):
        viewers = self.sharpness * self.viewers(rows["viewer"])  # planted
        return self.task(viewers, self.films(rows["film"]))


def train(mistake):
    generator = np.random.default_rng(0)
    watched = {"viewer": generator.integers(30, size=128), "film": generator.choice(FILMS, 128)}
    model = Towers(1.0 if mistake else tf.Variable(1.0, trainable=False))

    def sharpen(epoch, logs):
        if mistake:
            model.sharpness = 2.0 + epoch
        else:
            model.sharpness.assign(2.0 + epoch)

    model.compile(optimizer=tf.keras.optimizers.Adagrad(0.1))
    callback = tf.keras.callbacks.LambdaCallback(on_epoch_end=sharpen)
    model.fit(tf.data.Dataset.from_tensor_slices(watched).batch(32), epochs=3, verbose=0, callbacks=[callback])
    return model.trainable_variables
