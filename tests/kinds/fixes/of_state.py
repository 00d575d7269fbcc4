"""Fixes for Python state that a graph keeps, and for retracing."""

import collections
import contextvars
import tempfile
import time

from programs import X, regression_data, small_model
from stack import keras, np, tf

from fixes import fixed_by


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


@fixed_by("retracing", "input_signature", "reduce_retracing=True", "pad")
def many_lengths(way):
    signature = [tf.TensorSpec([None])] if way == "input_signature" else None
    step = tf.function(lambda x: 2 * x, input_signature=signature, reduce_retracing=way == "reduce_retracing=True")
    for length in range(1, 7):
        step(tf.pad(tf.ones(length), [[0, 6 - length if way == "pad" else 0]]))


@fixed_by("stale-state", "call compile again")
def frozen_after_compiling(way):
    model = small_model()
    model.compile("sgd", "mse")
    model.train_on_batch(*regression_data())
    model.layers[0].trainable = False
    if way:
        model.compile("sgd", "mse")
    model.train_on_batch(*regression_data())


frozen_after_compiling.needs_keras_3 = True


@fixed_by("stale-state", "tf.Variable", "make a new tf.function")
def changed_where_nothing_watches(way):
    gain = contextvars.ContextVar("gain")
    gain.set(tf.Variable(1.0) if way == "tf.Variable" else 1.0)

    def amplify(x):
        return x * gain.get()

    step = tf.function(amplify)
    step(X)
    if way == "make a new tf.function":
        return tf.function(amplify)(X)
    gain.get().assign(2.0) if way else gain.set(2.0)
    return step(X)


@fixed_by("frozen-value", "tf.random", "one value for each pass")
def draw_in_a_tensor_loop(way):
    @tf.function
    def walk(x, steps):
        for index in tf.range(3):
            if way == "tf.random":
                x += tf.random.uniform([])
            else:
                x += steps[index] if way else np.random.rand()
        return x

    walk(X, tf.constant(np.random.rand(3), tf.float32))


@fixed_by("frozen-value", "pass it in as a tensor")
def draw_where_nothing_watches(way):
    numbers = contextvars.ContextVar("numbers")
    numbers.set(np.random.default_rng(0))
    step = tf.function(lambda given: X * (given if way else numbers.get().random()))
    for _ in range(2):
        step(tf.constant(numbers.get().random()))


@fixed_by("lost-side-effect", "tf.Variable", "outside the function")
def first_call_only(way):
    state, total = {"is_first": tf.Variable(True) if way == "tf.Variable" else True}, tf.Variable(0.0)

    @tf.function
    def step(x):
        if way != "outside the function" and state["is_first"]:
            total.assign(10.0)
            if way:
                state["is_first"].assign(False)
            else:
                state["is_first"] = False
        return total.assign_add(x[0])

    if way == "outside the function":
        total.assign(10.0)
    for _ in range(2):
        step(X)


@fixed_by("lost-side-effect", "in the calling loop", "tf.print")
def written_to_a_file(way):
    @tf.function
    def step(x):
        if way == "tf.print":
            tf.print(x[0], output_stream=f"file://{file.name}")
        elif way is None:
            file.write(f"{x[0]}\n")
        return x[0]

    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/losses.txt", "w") as file:
        for _ in range(2):
            value = step(X)
            if way == "in the calling loop":
                file.write(f"{value}\n")


@fixed_by("lost-side-effect", "`x = x - 1.0`")
def argument_changed_in_place(way):
    @tf.function
    def step(x):
        if way:
            x = x - 1.0
        else:
            x -= 1.0
        return tf.reduce_sum(x)

    data = np.ones(3, "float32")
    return step(data), step(data)


def _called_with_each(values):
    step = tf.function(lambda given: X * 2)
    for value in values:
        step(value)


@fixed_by("retracing", "to one dtype")
def many_dtypes(way):
    dtypes = (tf.int32, tf.int64, tf.float16, tf.float32, tf.float64)
    _called_with_each(tf.cast(tf.ones(2, dtype), tf.float32 if way else dtype) for dtype in dtypes)


@fixed_by("retracing", "tf.constant(...)")
def many_numbers(way):
    _called_with_each(tf.constant(number) if way else number for number in range(6))


class Batch:
    def __init__(self, rows):
        self.rows = rows


@fixed_by("retracing", "the tensors themselves", "namedtuple")
def many_objects(way):
    hold = {None: Batch, "namedtuple": collections.namedtuple("Batch", "rows")}.get(way, tf.identity)
    _called_with_each([hold(X) for _ in range(6)])


@fixed_by("retracing", "into one tensor")
def many_lists(way):
    step = tf.function(lambda given: X * 2, reduce_retracing=True)
    for length in range(1, 7):
        step(tf.stack([X] * length) if way else [X] * length)


@fixed_by("retracing", "to a tensor before the call")
def many_types(way):
    values = (tf.constant(1.0), 1.0, tf.Variable(1.0), 2.0, tf.Variable(2.0), 3.0)
    _called_with_each([tf.convert_to_tensor(value, tf.float32) if way else value for value in values])


@fixed_by("retracing", "once, outside the loop")
def many_functions(way):
    def double(x):
        return 2 * x

    step = tf.function(double)
    for _ in range(5):
        (step if way else tf.function(double))(X)
