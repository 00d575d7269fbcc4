"""One small pair for each two-run kind. The logs in pinned/ hold these lines by number, so add only at the end."""

from stack import keras, np, tf

X = np.cos(np.arange(48, dtype="float32")).reshape(16, 3)
Y = X[:, :1] * X[:, 1:2]


def build(shift=1.0, dropout=0.0, seed=1, **options):
    hidden = keras.layers.Dense(2, "tanh", name="hidden", **options)
    drop = keras.layers.Dropout(dropout, seed=seed, name="drop")
    model = keras.Sequential([keras.Input((3,)), hidden, drop, keras.layers.Dense(1, name="last")], name="model")
    model.set_weights([np.sin(np.arange(w.size) + shift + w.size).reshape(w.shape) for w in model.get_weights()])
    return model


def mse(y, predicted):
    return tf.reduce_mean(tf.square(y - predicted))


def mae(y, predicted):
    return tf.reduce_mean(tf.abs(y - predicted))


def summed(y, predicted):
    return tf.reduce_sum(tf.square(y - predicted))


def loop(model, optimizer=None, loss=mse, x=X, y=Y, training=True):
    optimizer = optimizer or keras.optimizers.SGD(0.1, momentum=0.5)
    for inputs, labels in zip(np.split(x, 2), np.split(y, 2)):
        with tf.GradientTape() as tape:
            value = loss(labels, model(inputs, training=training))
        gradients = tape.gradient(value, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
    return model


def fit(model):
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    return model


def used_optimizer():
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
    optimizer.iterations.assign(3)
    model = build()
    optimizer.build(model.trainable_variables)
    optimizer.variables[-1].assign([1.0])
    return loop(model, optimizer)


def plain():
    return loop(build())


def with_dropout():
    return loop(build(dropout=0.5))


def penalized_fit():
    return fit(build(kernel_regularizer="l2"))


def other_initial_weights():
    return loop(build(shift=2.0))


def other_variable_set():
    return loop(build(trainable=False))


def other_optimizer_config():
    return loop(build(), keras.optimizers.SGD(0.2, momentum=0.5))


def other_data_order():
    return loop(build(), x=X[::-1], y=Y[::-1])


def other_data_values():
    return loop(build(), x=X / 255)


def other_training_flag():
    return loop(build(dropout=0.5), training=False)


def other_random_draws():
    return loop(build(dropout=0.5, seed=2))


def other_loss_reduction():
    return loop(build(), loss=summed)


def other_loss_broadcast():
    return loop(build(), y=Y[:, 0])


def other_loss_definition():
    return loop(build(), loss=mae)


RUNS = {
    "plain": plain,
    "dropout": with_dropout,
    "penalized-fit": penalized_fit,
    "initial-weights": other_initial_weights,
    "variable-set": other_variable_set,
    "optimizer-config": other_optimizer_config,
    "optimizer-state": used_optimizer,
    "data-order": other_data_order,
    "data-values": other_data_values,
    "training-flag": other_training_flag,
    "random-draws": other_random_draws,
    "loss-reduction": other_loss_reduction,
    "loss-broadcast": other_loss_broadcast,
    "loss-definition": other_loss_definition,
}
# By kind, the names of the reference and the candidate. For replica-drift they stand for two workers.
PAIRS = {kind: ("plain", kind) for kind in list(RUNS)[3:]}
PAIRS["training-flag"] = ("dropout", "training-flag")
PAIRS["random-draws"] = ("dropout", "random-draws")
PAIRS["regularization"] = ("penalized-fit", "plain")
PAIRS["replica-drift"] = ("plain", "optimizer-config")
