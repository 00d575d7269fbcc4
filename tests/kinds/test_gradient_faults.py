import gc

import pytest
from plain_runs import ends_non_finite, gets_a_none_gradient, has_a_wrong_gradient
from programs import X, assert_found, assert_quiet, cases, explained, fit, regression_data, small_model
from stack import keras, loud, np, tf

import tftrace

MODES = {"eager": lambda f: f, "graph": tf.function, "xla": tf.function(jit_compile=True)}


def descend(loss_of, mode, batches=(X, X), rate=0.01):
    scale, shift = tf.Variable([0.5, 0.4, 0.3], name="scale"), tf.Variable(0.1, name="shift")
    optimizer = keras.optimizers.SGD(rate)

    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x * scale, shift)
        optimizer.apply_gradients(zip(tape.gradient(loss, [scale, shift]), [scale, shift]))

    step = MODES[mode](step)
    for batch in batches:
        step(batch)
    return scale, shift


def slope_is_wrong(loss_of, mode):
    """Whether the gradient of the first step of `descend` is wrong."""
    scale = tf.Variable([0.5, 0.4, 0.3])
    return has_a_wrong_gradient(lambda: loss_of(X * scale, 0.1), scale, MODES[mode])


def through_argmax(y, shift):
    return tf.cast(tf.argmax(y), tf.float32) * shift  # here


def through_round(y, shift):
    return tf.reduce_sum(tf.round(y)) * shift  # here


def through_a_comparison(y, shift):
    hits = tf.cast(y > 0, tf.float32)  # here
    return tf.reduce_mean(hits) * shift


def forgotten_term(y, shift):
    tf.reduce_sum(tf.square(y))  # here
    return tf.square(shift)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(
    ("loss_of", "word"),
    [(through_argmax, "ArgMax"), (through_round, "Round"), (through_a_comparison, "Greater"), (forgotten_term, "ends")],
)
def test_missing_gradient(loss_of, word, mode):
    assert_found(explained(descend, loss_of, mode), "missing-gradient", "scale", word, confirmed=False)
    assert gets_a_none_gradient(descend, loss_of, mode)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_smooth_loss_misses_no_gradient(mode):
    def smooth(y, shift):
        return tf.reduce_sum(tf.square(y)) * shift

    assert_quiet(descend, smooth, mode)
    assert not gets_a_none_gradient(descend, smooth, mode)


def loss_finished_after_the_tape(faulty):
    weight = tf.Variable(1.0, name="weight")
    with tf.GradientTape() as tape:
        errors = tf.square(weight * X)
        inside = tf.reduce_mean(errors)
    loss = tf.reduce_mean(errors) if faulty else inside  # here
    tape.gradient(loss, [weight])


def input_not_watched(faulty):
    with tf.GradientTape() as tape:  # also
        faulty or tape.watch(X)
        score = tf.reduce_sum(tf.square(X))  # here
    tape.gradient(score, X)


def value_passed_through_assign(faulty):
    weight, state = tf.Variable(1.0, name="weight"), tf.Variable(tf.zeros(3), trainable=False)
    with tf.GradientTape() as tape:
        hidden = weight * X
        state.assign(hidden)  # here
        loss = tf.reduce_sum(state if faulty else hidden)
    tape.gradient(loss, [weight])


def numpy_function_in_the_loss(faulty):
    weight = tf.Variable(1.0, name="weight")
    with tf.GradientTape() as tape:
        hidden = weight * X
        loss = tf.reduce_sum(np.square(hidden) if faulty else tf.square(hidden))  # here
    tape.gradient(loss, [weight])


def variable_replaced_by_a_tensor(faulty):
    weight = tf.Variable(1.0)
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * X)  # here
        gradient = tape.gradient(loss, weight)
        if not faulty:
            weight.assign_sub(gradient)
        elif gradient is not None:
            weight = weight - gradient


def layer_left_out_under_fit(faulty):
    class Hard(keras.layers.Layer):
        def call(self, x):
            return tf.cast(tf.cast(x * 4, tf.int32), tf.float32) if faulty else x  # here

    fit(small_model(Hard()))


test_cut_paths = cases(
    "missing-gradient",
    {
        loss_finished_after_the_tape: ["after the tape"],
        input_not_watched: ["watch"],
        value_passed_through_assign: ["assign"],
        numpy_function_in_the_loss: ["NumPy"],
        variable_replaced_by_a_tensor: ["watch"],
        layer_left_out_under_fit: ["Cast", "kernel"],
    },
    gets_a_none_gradient,
    confirmed=False,
)


def test_experts_that_take_turns_are_not_cut_off():
    def program():
        experts, optimizer = [tf.Variable(1.0), tf.Variable(2.0)], keras.optimizers.SGD()
        for turn in range(4):
            with tf.GradientTape() as tape:
                loss = tf.square(experts[turn % 2])
            optimizer.apply_gradients(zip(tape.gradient(loss, experts), experts))

    assert_quiet(program)


def distance(y, shift):
    return tf.sqrt(tf.reduce_sum(y * y)) + shift  # here


def guarded_on_the_outside_only(y, shift):
    return tf.reduce_sum(tf.where(y != 0, tf.math.log(tf.abs(y)), 0.0)) + shift  # here


def share_of_nothing(y, shift):
    return tf.reduce_sum(y) / tf.reduce_sum(tf.abs(y)) + shift  # here


def everything_masked(y, shift):
    masked = tf.where(y != 0, y, -np.inf)
    weights = tf.nn.softmax(masked)  # here
    return tf.reduce_sum(weights * y) + shift


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("loss_of", "op"),
    [
        (distance, "Sqrt"),
        (guarded_on_the_outside_only, "Log"),
        (share_of_nothing, "RealDiv"),
        (everything_masked, "Softmax"),
    ],
)
def test_non_finite(loss_of, op, mode):
    batches = [X] * 70 + [X * 0, X, X]
    assert_found(explained(descend, loss_of, mode, batches, 1e-4), "non-finite", op, "step 70")
    assert ends_non_finite(descend, loss_of, mode, [X, X * 0], 1e-4)
    assert not ends_non_finite(descend, loss_of, mode, [X, X], 1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_a_mask_of_minus_infinity_that_reaches_nothing_is_no_fault(mode):
    assert_quiet(descend, everything_masked, mode, [X * [1, 0, 1]] * 2)


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_a_nan_in_the_data_under_fit(steps_per_execution):
    def program(value):
        x, y = regression_data(rows=48)
        x[35, 1] = value
        model = small_model()
        model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)  # here
        return model

    assert_found(explained(program, np.nan), "non-finite", "comes in with the data", "step 4")
    assert ends_non_finite(program, np.nan) and not ends_non_finite(program, 0.0)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_an_update_that_makes_the_nan(mode):
    def program(middle):
        weight = tf.Variable([1.0, 1.0, 1.0], name="weight")

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight * x)
            gradient = tape.gradient(loss, weight)
            weight.assign_sub(gradient / tf.abs(gradient))  # here

        step = MODES[mode](step)
        for x in (X, X * [1, middle, 1], X):
            step(x)
        return weight

    words = ["RealDiv", "step 0"] if mode == "graph" else ["already holds NaN"]
    report = explained(program, 0)
    assert [finding.kind for finding in report.findings if finding.severity != "note"] == ["non-finite"]
    assert all(word in report.findings[0].message for word in words), str(report)
    assert ends_non_finite(program, 0) and not ends_non_finite(program, 1)


def test_a_weight_spoiled_where_no_gradient_follows():
    def program(divide):
        centres = tf.Variable([0.0, 9.0], name="centres")

        @tf.function
        def move(x):
            nearest = tf.one_hot(tf.argmin(tf.abs(x[:, None] - centres), 1), 2)
            centres.assign(divide(tf.reduce_sum(nearest * x[:, None], 0), tf.reduce_sum(nearest, 0)))  # here

        move(X * 3), move(X)
        return centres

    assert_found(explained(program, tf.divide), "non-finite", "centres", "RealDiv")
    assert_quiet(program, tf.math.divide_no_nan)
    assert ends_non_finite(program, tf.divide) and not ends_non_finite(program, tf.math.divide_no_nan)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_custom_gradient_that_is_wrong_for_a_variable(mode):
    def loss_and_weight(reduce):
        weight = tf.Variable(X)

        @tf.custom_gradient
        def scale(x):  # here
            return x * weight, lambda upstream, variables: (upstream * weight, [reduce(upstream * x, 0)])

        return lambda: tf.reduce_sum(scale(tf.stack([X, X + 4])) ** 2), weight

    def program(reduce):
        loss_of, weight = loss_and_weight(reduce)

        def step():
            with tf.GradientTape() as tape:
                loss = loss_of()
            weight.assign_sub(0.01 * tape.gradient(loss, weight))

        MODES[mode](step)()
        trained.append((weight, weight.numpy().tolist()))

    trained = []
    assert_found(explained(program, tf.reduce_mean), "wrong-gradient", "scale")
    gc.collect()
    assert trained[0][0].numpy().tolist() == trained[0][1]
    assert_quiet(program, tf.reduce_sum)
    assert has_a_wrong_gradient(*loss_and_weight(tf.reduce_mean), MODES[mode])
    assert not has_a_wrong_gradient(*loss_and_weight(tf.reduce_sum), MODES[mode])


def test_a_variable_filled_with_nan_on_purpose_is_no_fault():
    unknown = tf.Variable(X)
    assert_quiet(tf.function(lambda: unknown.assign(tf.fill([3], np.nan))))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_tape_inside_a_py_function_counts_only_where_it_is_cut(mode):
    def program(by_numpy):
        weight = tf.Variable(2.0)

        def square(value, _):  # here
            return np.square(value.numpy()) if by_numpy else tf.square(value)  # here

        def step():
            with tf.GradientTape() as tape:
                loss = tf.py_function(square, [weight * 1, X[0]], tf.float32)
            return tape.gradient(loss, weight)

        return MODES[mode](step)()

    assert_found(explained(program, True), "missing-gradient", "py_function", confirmed=False)
    with tftrace.record() as log:
        program(False)
    assert [gradient.norms for gradient in log.gradients] == [{"Variable": 4.0}]
    # TensorFlow fills in a zero for the gradient that NumPy cut.
    assert (float(program(True)), float(program(False))) == (0.0, 4.0)


def test_a_gradient_passed_straight_through_a_clip_is_meant():
    clip = tf.custom_gradient(lambda x: (tf.clip_by_value(x, -1.5, 1.5), lambda upstream: upstream))
    assert_quiet(descend, lambda y, shift: tf.reduce_sum(clip(y)) + shift, "graph")


def test_the_tape_inside_recompute_grad_is_not_the_users():
    weight, bend = tf.Variable(1.0), tf.function(tf.recompute_grad(lambda x: tf.tanh(x) * x))
    with tftrace.record() as log:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.function(lambda x: bend(x))(X * weight))
        tape.gradient(loss, weight)
    assert len(log.gradients) == 1 and not loud(log.explain_divergence())


def test_an_op_built_from_functions_of_tensorflow_1_is_replayed():
    def ctc(y, shift):
        logits = tf.tile(y[None, None], [1, 4, 1]) * tf.range(4.0)[:, None]
        return tf.nn.ctc_loss([[1, 2]], logits, [2], [4], logits_time_major=False, blank_index=0)[0] + shift

    assert not assert_quiet(descend, ctc, "graph").unchecked


def test_a_custom_gradient_that_is_wrong_for_its_second_output():
    def loss_with(factor):
        @tf.custom_gradient
        def both(x):  # here
            return (tf.sin(x), x * x), lambda first, second: first * tf.cos(x) + second * factor * x

        return lambda y, shift: tf.reduce_sum(both(y)) + shift

    assert_found(explained(descend, loss_with(1.0), "graph"), "wrong-gradient", "both")
    assert_quiet(descend, loss_with(2.0), "graph")
    assert slope_is_wrong(loss_with(1.0), "graph") and not slope_is_wrong(loss_with(2.0), "graph")


def softplus_with(derivative):
    @tf.custom_gradient
    def softplus(x):  # here
        return tf.math.log1p(tf.exp(x)), lambda upstream: upstream * derivative(x)

    return lambda y, shift: tf.reduce_sum(softplus(y)) + shift


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_wrong_custom_gradient(mode):
    assert_found(explained(descend, softplus_with(lambda x: 1 - tf.sigmoid(x)), mode), "wrong-gradient", "softplus")
    assert_quiet(descend, softplus_with(tf.sigmoid), mode)
    assert slope_is_wrong(softplus_with(lambda x: 1 - tf.sigmoid(x)), mode)
    assert not slope_is_wrong(softplus_with(tf.sigmoid), mode)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_labels_that_do_not_sum_to_one(mode):
    def loss_with(labels):
        return lambda y, shift: tf.nn.softmax_cross_entropy_with_logits(labels, y + shift)  # here

    assert_found(explained(descend, loss_with([0.0, 0.2, 0.0]), mode), "wrong-gradient", "sum to 1")
    assert_quiet(descend, loss_with([0.1, 0.8, 0.1]), mode)
    assert slope_is_wrong(loss_with([0.0, 0.2, 0.0]), mode) and not slope_is_wrong(loss_with([0.1, 0.8, 0.1]), mode)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_gradients_that_are_bent_on_purpose(mode):
    @tf.custom_gradient
    def reverse(x):
        return tf.identity(x), lambda upstream: -upstream

    @tf.custom_gradient
    def straight_through(x):
        return tf.round(x), lambda upstream: upstream

    @tf.custom_gradient
    def magnitude(x):
        return tf.abs(x), lambda upstream: upstream * tf.sign(x)

    def loss_of(y, shift):
        return tf.reduce_sum(reverse(y) + straight_through(y * 3) + magnitude(y) * tf.stop_gradient(y)) + shift

    assert_quiet(descend, loss_of, mode, [X * [1, 0, 1]] * 2)
