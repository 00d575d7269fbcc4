"""Fixes for a training that does not learn, or that is slow."""

from stack import keras, np, tf
from training_ways import CLASSES, INPUTS, ROWS, TARGETS, seeded_dense, squared_error, stacked, train

from fixes import fixed_by

layers, SGD = keras.layers, keras.optimizers.SGD


def _trained(*middle, loss=squared_error, rate=0.05, **data):
    train("graph", stacked(*middle), loss, SGD(rate), **data)


@fixed_by("unstable-training", "learning rate at 0.2 or below")
def overshooting_optimizer(way):
    _trained(seeded_dense(1), rate=0.2 if way else 2.0)


@fixed_by("unstable-training", "Lower the learning rate", replay=False)
def runaway_loss(way):
    _trained(seeded_dense(1), rate=0.2 if way else 4.0, epochs=2)


@fixed_by("unstable-training", "at most 0.1 times as large")
def overshooting_by_hand(way):
    weight = tf.Variable(1.0)
    for _ in range(4):
        with tf.GradientTape() as tape:
            loss = weight**2
        weight.assign_sub((0.3 if way else 3.0) * tape.gradient(loss, weight))


@fixed_by("unstable-training", "Correct", "drop the rows")
def one_huge_row(way):
    x = INPUTS.copy()
    x[2 * ROWS] = 1.0 if way == "Correct" else 500.0
    kept = np.abs(x).max(axis=1) < (10 if way == "drop the rows" else np.inf)
    _trained(seeded_dense(1), rate=1e-7, x=x[kept], y=TARGETS[kept])


@fixed_by("missing-gradient", "a sigmoid", "one unit for each class")
def softmax_of_one_unit(way):
    units = 2 if way == "one unit for each class" else 1
    _trained(seeded_dense(units), layers.Lambda(tf.sigmoid if way == "a sigmoid" else lambda x: tf.nn.softmax(x)))


@fixed_by("missing-gradient", "leaky_relu", "centre")
def dead_units(way):
    activation = tf.nn.leaky_relu if way == "leaky_relu" else tf.nn.relu
    _trained(seeded_dense(1), layers.Lambda(lambda x: activation(x - (0 if way == "centre" else 20))))


@fixed_by("missing-gradient", "Widen the limit", "take the clip out")
def binding_clip(way):
    def loss(labels, predictions):
        error = squared_error(labels, predictions)
        return error if way == "take the clip out" else tf.minimum(error, 100.0 if way else 1e-4)

    _trained(seeded_dense(1), loss=loss)


@fixed_by("missing-gradient", "random values")
def weights_of_zero(way):
    first = seeded_dense(3, "tanh") if way else layers.Dense(3, "tanh", kernel_initializer="zeros")
    _trained(first, layers.Dense(1, kernel_initializer="zeros"))


@fixed_by("missing-gradient", "another value than 0")
def factor_of_zero(way):
    _trained(seeded_dense(1), loss=lambda *both: 1 + (0.5 if way else 0.0) * squared_error(*both))


@fixed_by("missing-gradient", "where it has a slope")
def saturated(way):
    _trained(seeded_dense(1), layers.Lambda(lambda x: tf.tanh(x + (0 if way else 100))))


@fixed_by("missing-gradient", "Look for an op", replay=False)
def zero_without_a_replay(way):
    _trained(seeded_dense(1), layers.Lambda(tf.identity if way else tf.sign))


@fixed_by("missing-gradient", "above 0")
def no_rate(way):
    _trained(seeded_dense(1), rate=0.01 if way else 0.0)


@fixed_by("missing-gradient", "Raise the learning rate")
def tiny_rate(way):
    _trained(seeded_dense(1, use_bias=False), rate=0.01 if way else 1e-14)


@fixed_by("loss-broadcast", "tf.reshape(labels, tf.shape(predictions))")
def flat_labels(way):
    def loss(labels, predictions):
        return squared_error(tf.reshape(labels, tf.shape(predictions)) if way else labels, predictions)

    _trained(seeded_dense(1), loss=loss, y=TARGETS[:, 0])


@fixed_by("loss-definition", "Take the softmax out")
def softmax_twice(way):
    def loss(labels, outputs):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs))

    _trained(seeded_dense(3, None if way else "softmax"), loss=loss, y=CLASSES)


@fixed_by("loss-definition", "from_logits=True", "a softmax")
def clipped_logits(way):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=way == "from_logits=True")
    _trained(seeded_dense(3, "softmax" if way == "a softmax" else None), loss=loss, y=CLASSES)


@fixed_by("slow-graph", "tf.range", replay=False)
def unrolled(way):
    @tf.function
    def settle(values):
        for _ in tf.range(150) if way else range(150):
            values = tf.tanh(values) * 1.01 + 0.1
        return values

    settle(tf.ones(2))


@fixed_by("slow-graph", "tf.constant", replay=False)
def baked_in(way):
    table = np.arange(3 << 20, dtype="float32")
    table = tf.constant(table) if way else table
    tf.function(lambda ids: tf.gather(table, ids))(tf.range(2))


@fixed_by("slow-graph", "Take out run_eagerly=True", replay=False)
def left_eager(way):
    model = stacked(seeded_dense(1))
    model.compile("sgd", "mse", run_eagerly=not way)
    model.fit(INPUTS, TARGETS, batch_size=1, verbose=0, shuffle=False)


@fixed_by("retracing", "learning_rate.assign", replay=False)
def compiled_each_epoch(way):
    model = stacked(seeded_dense(1))
    for epoch in range(4):
        if way and epoch:
            model.optimizer.learning_rate.assign(0.1 * 0.9**epoch)
        else:
            model.compile(SGD(0.1 * 0.9**epoch), "mse")
        model.fit(INPUTS, TARGETS, verbose=0, shuffle=False)


@fixed_by("retracing", "Pad the inputs", "turn jit_compile off", replay=False)
def compiled_for_each_length(way):
    @tf.function(jit_compile=way != "turn jit_compile off", input_signature=[tf.TensorSpec([None])])
    def total(values):
        return tf.reduce_sum(tf.tanh(values))

    for length in range(1, 7):
        total(tf.pad(tf.ones(length), [[0, 8 - length if way == "Pad the inputs" else 0]]))
