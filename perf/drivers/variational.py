"""tensorflow-probability: variational inference on minibatches, with `fit_surrogate_posterior` for 500 steps."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp


def train(mistake):
    heights = tf.constant(np.random.default_rng(0).normal(1.7, 0.1, 200), tf.float32)
    normal = tfp.distributions.Normal
    posterior = normal(tf.Variable(0.0), tfp.util.TransformedVariable(1.0, tfp.bijectors.Softplus()))

    def log_density(mean):
        rows = np.random.randint(200, size=20) if mistake else tf.random.uniform([20], 0, 200, tf.int32)  # planted
        fit = normal(mean[..., None], 0.1).log_prob(tf.gather(heights, rows))
        return normal(0.0, 3.0).log_prob(mean) + 10 * tf.reduce_sum(fit, -1)

    optimizer = tf.keras.optimizers.Adam(0.05)
    tfp.vi.fit_surrogate_posterior(log_density, posterior, optimizer, num_steps=500, sample_size=4)
    return posterior.trainable_variables
