"""Trains a small convolutional network on scikit-learn's digits, with one ordinary mistake. `--fixed` corrects it."""

import sys

import tensorflow as tf
from sklearn.datasets import load_digits

import tftrace

keras = tf.keras
FIXED = "--fixed" in sys.argv


class SmoothedLoss(keras.losses.Loss):
    def __init__(self):
        super().__init__()
        self.smoothing = tf.Variable(0.3, trainable=False) if FIXED else 0.3

    def call(self, labels, logits):
        labels = labels * (1 - self.smoothing) + self.smoothing / 10
        return tf.nn.softmax_cross_entropy_with_logits(labels, logits)


def train():
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images, labels = digits.images[..., None].astype("float32") / 16, keras.utils.to_categorical(digits.target)
    layers = [keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.Flatten(), keras.layers.Dense(10)]
    model, loss = keras.Sequential([keras.Input((8, 8, 1)), *layers]), SmoothedLoss()
    model.compile(keras.optimizers.Adam(0.01), loss)

    def smooth_less(epoch, logs):
        if FIXED:
            loss.smoothing.assign(loss.smoothing / 2)
        else:
            loss.smoothing /= 2

    callback = keras.callbacks.LambdaCallback(on_epoch_end=smooth_less)
    model.fit(images, labels, batch_size=64, epochs=3, callbacks=[callback], verbose=0)


with tftrace.record() as log:
    train()
print(log.explain_divergence())
