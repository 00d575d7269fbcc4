"""GPflow: a sparse variational Gaussian process, trained on minibatches."""

import gpflow
import numpy as np
import tensorflow as tf


def train(mistake):
    generator = np.random.default_rng(0)
    x = generator.uniform(-3, 3, (200, 1))
    y = np.sin(2 * x) + generator.normal(0, 0.1, x.shape)
    kernel, likelihood = gpflow.kernels.Matern52(), gpflow.likelihoods.Gaussian()
    model = gpflow.models.SVGP(kernel, likelihood, x[:12].copy(), num_data=len(x))
    optimizer = tf.keras.optimizers.Adam(0.02)
    in_pipeline = iter(tf.data.Dataset.from_tensor_slices((x, y)).batch(20).repeat())
    in_python = ((x[start : start + 20], y[start : start + 20]) for start in list(range(0, 200, 20)) * 10)
    batches = in_python if mistake else in_pipeline

    @tf.function
    def step():
        batch = next(batches)  # planted
        with tf.GradientTape() as tape:
            loss = model.training_loss(batch)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    for _ in range(60):
        step()
    return model.trainable_variables
