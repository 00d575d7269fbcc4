"""Each way out that a fix names is applied, and must end the fault. A program's `way` is the fix's own words for it."""

import ast
import time

import pytest
from programs import X, assert_quiet, explained, regression_data, small_model
from stack import keras, loud, np, tf

WAYS = {}


def fixed_by(kind, *ways):
    def register(program):
        WAYS[program] = kind, ways
        return program

    return register


@fixed_by("stale-state", "tf.Variable", "pass it in as a tensor", "make a new tf.function")
def changed_number(way):
    gain = tf.Variable(1.0) if way == "tf.Variable" else 1.0

    def amplify(x, given=None):
        return x * (gain if given is None else given)

    step = tf.function(amplify)
    for value in (1.0, 2.0):
        if way == "tf.Variable":
            gain.assign(value)
        else:
            gain = value
        step = tf.function(amplify) if way == "make a new tf.function" else step
        step(X, tf.constant(gain) if way == "pass it in as a tensor" else None)


@fixed_by("stale-state", "in as an argument", "make a new tf.function")
def changed_text(way):
    def reduce(x, given=None):
        return tf.reduce_sum(x) if (given or mode) == "sum" else tf.reduce_max(x)

    step = tf.function(reduce)
    for mode in ("sum", "max"):
        step = tf.function(reduce) if way == "make a new tf.function" else step
        step(X, mode if way == "in as an argument" else None)


@fixed_by("stale-state", "make a new tf.function")
def replaced_optimizer(way):
    weights = tf.Variable(X)

    def update():
        optimizer.apply_gradients([(2 * weights, weights)])

    step = tf.function(update)
    for optimizer in (keras.optimizers.SGD(0.1), keras.optimizers.Adam(0.5)):  # noqa: B007
        step = tf.function(update) if way else step
        step()


def test_an_object_with_variables_is_not_to_be_passed_in():
    assert "argument" not in loud(explained(replaced_optimizer, None))[0].fix


@fixed_by("stale-state", "with assign")
def rebound_variable(way):
    gain = tf.Variable(1.0)
    step = tf.function(lambda x: x * gain)
    step(X)
    if way:
        gain.assign(2.0)
    else:
        gain = tf.Variable(2.0)
    step(X)


@fixed_by("stale-state", "call compile again")
def changed_layer_setting(way):
    model = small_model()
    model.compile("sgd", "mse")
    model.fit(*regression_data(), shuffle=False, verbose=0)
    model.layers[0].activation = keras.activations.relu
    if way:
        model.compile("sgd", "mse")
    model.fit(*regression_data(), shuffle=False, verbose=0)


@fixed_by("stale-state", "tf.Variable", "start a new fit")
def changed_by_a_callback(way):
    model, setting = small_model(), {"weight": 1.0}
    if way == "tf.Variable":
        setting["weight"] = tf.Variable(setting["weight"], trainable=False)

    def halve(*_):
        if way == "tf.Variable":
            setting["weight"].assign(0.5)
        else:
            setting["weight"] = 0.5

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=halve)]
    for epochs in (1, 1) if way == "start a new fit" else (2,):
        model.compile("sgd", lambda y, predicted: setting["weight"] * tf.square(y - predicted))
        model.fit(*regression_data(), epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)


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


@fixed_by("stale-state", "tf.Variable", "build the dataset again")
def changed_under_a_pipeline(way):
    gain = tf.Variable(1.0) if way == "tf.Variable" else 1.0

    def pipeline():
        return tf.data.Dataset.from_tensor_slices(X).map(lambda x: x * gain)

    data = pipeline()
    for value in (1.0, 2.0):
        if way == "tf.Variable":
            gain.assign(value)
        else:
            gain = value
        list(pipeline() if way == "build the dataset again" else data)


def test_a_pipeline_is_not_told_to_take_an_argument():
    assert "pass it in" not in loud(explained(changed_under_a_pipeline, None))[0].fix


@fixed_by("frozen-value", "with tf.random", "tf.random.Generator", "pass the result in")
def numpy_draw(way):
    generator = tf.random.Generator.from_seed(0)

    @tf.function
    def step(x, given):
        if way == "with tf.random":
            return x + tf.random.uniform([])
        if way == "tf.random.Generator":
            return x + generator.uniform([])
        return x + (given if way else np.random.rand())

    for _ in range(2):
        step(X, tf.constant(np.random.rand(), tf.float32))


@fixed_by("frozen-value", "tf.timestamp()", "pass it in")
def clock(way):
    step = tf.function(lambda given: tf.timestamp() if way == "tf.timestamp()" else given if way else time.time())
    for _ in range(2):
        step(tf.constant(time.time(), tf.float64))


@fixed_by("frozen-value", "outside the function", "tf.data iterator")
def python_iterator(way):
    items = iter(tf.data.Dataset.from_tensor_slices(X)) if way == "tf.data iterator" else iter(X.numpy().tolist())

    @tf.function
    def step(item):
        if item is None:
            item = next(items)
        return 2 * item

    for _ in range(2):
        step(tf.constant(next(items)) if way == "outside the function" else None)


@fixed_by("lost-side-effect", "tf.Variable", "return the value")
def running_total(way):
    kept = {"total": tf.Variable(0.0) if way == "tf.Variable" else 0.0}

    @tf.function
    def step(x):
        if way == "tf.Variable":
            kept["total"].assign_add(1.0)
        elif way is None:
            kept["total"] += 1.0
        return x

    for _ in range(2):
        result = step(X)
        if way == "return the value":
            kept["total"] += result[0]


@fixed_by("mode-dependent-path", "tf.shape(x)")
def static_size(way):
    @tf.function
    def mean_of_positives(x):
        kept = x[x > 0]
        return tf.reduce_mean(kept) if (tf.shape(kept)[0] > 0 if way else kept.shape[0]) else 0.0

    mean_of_positives(X)


@fixed_by("mode-dependent-path", "an argument of its own", "take @tf.function off")
def attribute_on_a_tensor(way):
    def head(values, length):
        return tf.reduce_sum(values[: length or getattr(values, "length", 3)])

    inner = head if way == "take @tf.function off" else tf.function(head)

    @tf.function
    def step(x):
        doubled = 2 * x
        doubled.length = 2
        return inner(doubled, 2 if way == "an argument of its own" else None)

    step(X)


@fixed_by("control-flow", "tf.debugging.assert_less_equal")
def raise_under_a_tensor(way):
    @tf.function
    def checked(x):
        if way:
            tf.debugging.assert_less_equal(x, 100.0)
        elif tf.reduce_max(x) > 100:
            raise ValueError("too large")
        return x

    checked(X)


@fixed_by("random-seed", "its own seed", "tf.random.Generator")
def shared_seed(way):
    generator = tf.random.Generator.from_seed(0)

    def draw(index):
        if way == "tf.random.Generator":
            return generator.normal([3])
        return tf.random.normal([3], seed=index if way else 1)

    tf.function(lambda: [draw(index) for index in (1, 2)])()


@fixed_by("pruned-op", "array = array.write")
def dropped_write(way):
    @tf.function
    def fill(x):
        array = tf.TensorArray(tf.float32, 1, element_shape=[3])
        if way:
            array = array.write(0, x)
        else:
            array.write(0, x)
        return array.stack()

    fill(X)


@fixed_by("graph-rewrite", "set_experimental_options")
def cancelled_constant(way):
    tf.function(lambda x: (x + 1e8) - 1e8)(X)


@fixed_by("xla", "jit_compile=False")
def no_kernel_under_xla(way):
    tf.function(lambda x: tf.strings.length(tf.strings.as_string(x)), jit_compile=not way)(X)


@fixed_by("trace-error", "TensorFlow ops", "tf.numpy_function")
def numpy_on_a_tensor(way):
    def largest(x):
        if way == "tf.numpy_function":
            return tf.numpy_function(np.max, [x], tf.float32)
        return tf.reduce_max(x) if way else x.numpy().max()

    tf.function(largest)(X)


@fixed_by("trace-error", "tf.TensorArray", "set_loop_options")
def growing_tensor(way):
    @tf.function
    def collect(x):
        rows, array = x[None], tf.TensorArray(tf.float32, 2)
        for index in tf.range(2):
            tf.autograph.experimental.set_loop_options(shape_invariants=[(rows, shape)])
            if way == "tf.TensorArray":
                array = array.write(index, x)
            else:
                rows = tf.concat([rows, x[None]], 0)
        return array.stack() if way == "tf.TensorArray" else rows

    shape = tf.TensorShape([None if way == "set_loop_options" else 1, 3])
    collect(X)


@fixed_by("trace-error", "before the call", "its own tf.function")
def second_optimizer(way):
    weights = tf.Variable(X)

    def update(optimizer):
        optimizer.apply_gradients([(2 * weights, weights)])

    shared = tf.function(update)
    for optimizer in (keras.optimizers.Adam(), keras.optimizers.Adam()):
        if way == "before the call":
            optimizer.build([weights])
        (tf.function(update) if way == "its own tf.function" else shared)(optimizer)


@fixed_by("retracing", "input_signature", "reduce_retracing=True", "pad")
def many_lengths(way):
    signature = [tf.TensorSpec([None])] if way == "input_signature" else None
    step = tf.function(lambda x: 2 * x, input_signature=signature, reduce_retracing=way == "reduce_retracing=True")
    for length in range(1, 7):
        step(tf.pad(tf.ones(length), [[0, 6 - length if way == "pad" else 0]]))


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


@pytest.mark.parametrize("program", WAYS, ids=lambda program: program.__name__)
def test_every_way_out_that_the_fix_names_works(program):
    kind, ways = WAYS[program]
    (finding,) = loud(explained(program, None))
    assert finding.kind == kind and all(way in finding.fix for way in ways), finding
    for way in ways:
        # The fix gives these options as text, ready to be pasted.
        options = (
            ast.literal_eval(finding.fix.partition(f"{way}(")[2][:-2]) if way == "set_experimental_options" else {}
        )
        tf.config.optimizer.set_experimental_options(options)
        try:
            assert_quiet(program, way)
        finally:
            tf.config.optimizer.set_experimental_options({name: not value for name, value in options.items()})
