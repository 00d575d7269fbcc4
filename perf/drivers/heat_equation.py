"""DeepXDE: a physics-informed network for the heat equation, whose diffusivity is lowered halfway."""

import contextlib
import io
import os

os.environ["DDE_BACKEND"] = "tensorflow"

import deepxde as dde
import numpy as np
import tensorflow as tf


def train(mistake):
    dde.config.set_random_seed(0)
    rod = {"diffusivity": 0.8 if mistake else tf.Variable(0.8, trainable=False)}

    def residual(points, heat):
        in_time = dde.grad.jacobian(heat, points, i=0, j=1)
        return in_time - rod["diffusivity"] * dde.grad.hessian(heat, points, i=0, j=0)  # planted

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    ends = dde.icbc.DirichletBC(domain, lambda _: 0, lambda _, on_boundary: on_boundary)
    start = dde.icbc.IC(domain, lambda points: np.sin(np.pi * points[:, :1]), lambda _, on_initial: on_initial)
    data = dde.data.TimePDE(domain, residual, [ends, start], num_domain=100, num_boundary=20, num_initial=20)
    network = dde.nn.FNN([2, 16, 16, 1], "tanh", "Glorot normal")
    model = dde.Model(data, network)
    with contextlib.redirect_stdout(io.StringIO()):
        model.compile("adam", lr=0.01)
        model.train(iterations=40)
        if mistake:
            rod["diffusivity"] = 0.2
        else:
            rod["diffusivity"].assign(0.2)
        model.train(iterations=40)
    return network.trainable_variables
