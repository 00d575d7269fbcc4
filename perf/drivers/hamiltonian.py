"""tensorflow-probability: tempered Hamiltonian Monte Carlo for a linear model, 1,500 transitions a call."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp


def train(mistake):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(60, 3)).astype("float32")
    y = x @ np.float32([1, -2, 0.5]) + generator.normal(0, 0.3, 60).astype("float32")
    heat = 4.0 if mistake else tf.Variable(4.0, trainable=False)

    def log_density(slopes):
        prior = tfp.distributions.Normal(0.0, 2.0).log_prob(slopes)
        fit = tfp.distributions.Normal(tf.linalg.matvec(x, slopes), 0.3).log_prob(y)
        return tf.reduce_sum(prior) + tf.reduce_sum(fit) / heat  # planted

    @tf.function(autograph=False)
    def sample(start):
        kernel = tfp.mcmc.HamiltonianMonteCarlo(log_density, step_size=0.02, num_leapfrog_steps=5)
        kernel = tfp.mcmc.SimpleStepSizeAdaptation(kernel, num_adaptation_steps=400)
        return tfp.mcmc.sample_chain(1000, start, kernel=kernel, num_burnin_steps=500, trace_fn=None)

    warm = sample(tf.zeros(3))
    if mistake:
        heat = 1.0
    else:
        heat.assign(1.0)
    return [sample(warm[-1])]
