"""Fixes for gradients that are missing, wrong or not finite."""

from programs import X, regression_data, small_model
from stack import keras, np, tf

from fixes import fixed_by


@fixed_by("missing-gradient", "before that line")
def watched_too_late(way):
    with tf.GradientTape() as tape:
        if way:
            tape.watch(X)
        square = X * X
        tape.watch(X)
    tape.gradient(square, X)


@fixed_by("missing-gradient", "Cast to a float")
def watched_whole_numbers(way):
    counts = tf.cast([1, 2], tf.float32 if way else tf.int32)
    with tf.GradientTape() as tape:
        tape.watch(counts)
        square = tf.cast(counts, tf.float32) ** 2
    tape.gradient(square, counts)


@fixed_by("non-finite", "divide_no_nan", "a small constant")
def division_by_zero(way):
    weight = tf.Variable(1.0)

    @tf.function
    def gradient(count):
        with tf.GradientTape() as tape:
            loss = (
                tf.math.divide_no_nan(weight, count) if way == "divide_no_nan" else weight / (count + 1e-6 * bool(way))
            )
        return tape.gradient(loss, weight)

    gradient(tf.constant(0.0))


def _gradient_of(loss_of, value=1.0):
    weight = tf.Variable(value)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = loss_of(weight)
        return tape.gradient(loss, weight)

    step()


@fixed_by("missing-gradient", "inside the `with tf.GradientTape()` block")
def used_before_the_tape(way):
    weight = tf.Variable(1.0)
    hidden = 2 * weight
    with tf.GradientTape() as tape:
        loss = (2 * weight if way else hidden) ** 2
    tape.gradient(loss, weight)


@fixed_by("missing-gradient", "Keep the value a tensor")
def through_numpy(way):
    weight = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        hidden = 2 * weight
        loss = tf.square(hidden if way else hidden.numpy())
    tape.gradient(loss, weight)


@fixed_by("missing-gradient", "smooth stand-in")
def through_rounding(way):
    _gradient_of(tf.tanh if way else tf.round)


@fixed_by("missing-gradient", "the computed tensor itself")
def through_an_assignment(way):
    state = tf.Variable(0.0, trainable=False)

    def loss_of(weight):
        hidden = 2 * weight
        state.assign(hidden)
        return tf.square(hidden if way else state)

    _gradient_of(loss_of)


@fixed_by("missing-gradient", "for each element", "tf.range")
def through_a_dataset(way):
    weight = tf.Variable(1.0)
    if way == "for each element":
        for x in tf.data.Dataset.from_tensor_slices(X):
            with tf.GradientTape() as tape:
                loss = weight * x
            tape.gradient(loss, weight)
        return
    with tf.GradientTape() as tape:
        scaled = weight * X
        if way:
            loss = sum(scaled[index] for index in tf.range(3))
        else:
            loss = tf.data.Dataset.from_tensor_slices(scaled).reduce(0.0, tf.add)
    tape.gradient(loss, weight)


@fixed_by("missing-gradient", "Make the loss depend on this result")
def result_that_is_dropped(way):
    def loss_of(weight):
        hidden = 2 * weight
        return tf.square(hidden if way else X[0])

    _gradient_of(loss_of)


@fixed_by("missing-gradient", "Use them under the tape")
def source_that_is_not_used(way):
    _gradient_of(lambda weight: X[0] * (weight if way else 2.0))


@fixed_by("missing-gradient", "computed from them")
def no_path_for_tf_gradients(way):
    weight = tf.Variable(1.0)
    tf.function(lambda x: tf.gradients(x * (weight if way else 2.0), weight))(X)


@fixed_by("missing-gradient", "self.add_weight", "keras.Variable", "trainable=False")
def variable_that_keras_does_not_list(way):
    class Gain(keras.layers.Layer):
        def build(self, _):
            if way == "self.add_weight":
                self.gain = self.add_weight(shape=(), initializer="ones")
            else:
                self.gain = keras.Variable(1.0) if way == "keras.Variable" else tf.Variable(1.0, trainable=not way)

        def call(self, x):
            return x * self.gain

        def compute_output_shape(self, shape):
            return shape

    model = small_model(Gain())
    model.compile("sgd", "mse")
    model.fit(*regression_data(), shuffle=False, verbose=0)


variable_that_keras_does_not_list.needs_keras_3 = True


@fixed_by("non-finite", "above 0", "sigmoid_cross_entropy_with_logits")
def log_of_zero(way):
    def loss_of(logit):
        if way == "sigmoid_cross_entropy_with_logits":
            return tf.nn.sigmoid_cross_entropy_with_logits(1.0, logit)
        return -tf.math.log(tf.sigmoid(logit) + 1e-7 * bool(way))

    _gradient_of(loss_of, -200.0)


@fixed_by("non-finite", "tf.sqrt(tf.maximum(x, 1e-12))")
def root_of_a_negative_number(way):
    _gradient_of(lambda x: tf.sqrt(tf.maximum(x, 1e-12) if way else x), -1.0)


@fixed_by("non-finite", "tf.math.rsqrt(tf.maximum(x, 1e-12))")
def inverse_root_of_zero(way):
    _gradient_of(lambda x: tf.math.rsqrt(tf.maximum(x, 1e-12) if way else x), 0.0)


@fixed_by("non-finite", "Subtract the maximum", "tf.reduce_logsumexp")
def overflow_of_exp(way):
    def loss_of(x):
        if way == "tf.reduce_logsumexp":
            return tf.reduce_logsumexp(x)
        top = tf.reduce_max(x) if way else 0.0
        return top + tf.math.log(tf.reduce_sum(tf.exp(x - top)))

    _gradient_of(loss_of, [1.0, 200.0])


@fixed_by("non-finite", "the base above 0")
def power_of_a_negative_number(way):
    _gradient_of(lambda x: (tf.maximum(x, 1e-6) if way else x) ** 0.3, -1.0)


@fixed_by("non-finite", "just inside -1 and 1")
def angle_of_more_than_one(way):
    _gradient_of(lambda x: tf.acos(tf.clip_by_value(x, -0.999, 0.999) if way else x), 1.01)


@fixed_by("non-finite", "make the input safe too")
def branch_of_where_that_is_not_taken(way):
    _gradient_of(lambda x: tf.where(x > 0, tf.math.log(tf.where(x > 0, x, 1.0) if way else x), 0.0), 0.0)


def _descend(rate, clip=np.inf):
    weight = tf.Variable(1.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.square(weight)
        weight.assign_sub(rate * tf.clip_by_value(tape.gradient(loss, weight), -clip, clip))

    for _ in range(8):
        step()


@fixed_by("non-finite", "lower the learning rate", "clip gradients", beside=["unstable-training"])
def growing_values(way):
    _descend(0.1 if way == "lower the learning rate" else 1e4, 1e-5 if way == "clip gradients" else np.inf)


@fixed_by("non-finite", "Lower the learning rate", replay=False)
def growing_values_without_a_replay(way):
    _descend(0.1 if way else 1e4)


@fixed_by("non-finite", "epsilon")
def update_that_divides_by_zero(way):
    weight, optimizer = tf.Variable(0.0), keras.optimizers.Adam(epsilon=1e-7 if way else 0.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.square(weight)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    step()


@fixed_by("non-finite", "Fill in")
def gap_in_the_data(way):
    data, weight = np.array([1.0, np.nan], "float32"), tf.Variable(1.0)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * x)
        return tape.gradient(loss, weight)

    step(tf.constant(np.nan_to_num(data) if way else data))


@fixed_by("non-finite", "initialised")
def variable_that_starts_as_nan(way):
    _gradient_of(tf.square, 1.0 if way else np.nan)


@fixed_by("wrong-gradient", "Derive the gradient function again")
def wrong_slope(way):
    @tf.custom_gradient
    def cube(y):
        return y**3, lambda upstream: upstream * (3 if way else 2) * y**2

    _gradient_of(cube, 2.0)


@fixed_by("wrong-gradient", "weight the per-example losses")
def weighted_labels(way):
    def loss_of(logits):
        labels = tf.constant([[0.0, 1.0 if way else 3.0]])
        return tf.reduce_sum(tf.nn.softmax_cross_entropy_with_logits(labels, logits) * (3.0 if way else 1.0))

    _gradient_of(loss_of, [[1.0, 2.0]])


@fixed_by("wrong-gradient", "outside the block")
def draw_in_a_recomputed_block(way):
    def loss_of(weight):
        block = tf.recompute_grad(lambda x, noise: x * (noise if way else tf.random.uniform([3])))
        return tf.reduce_sum(block(weight * X, tf.random.uniform([3])))

    _gradient_of(loss_of)
