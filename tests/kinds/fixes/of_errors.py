"""Fixes for calls that raise only under tf.function."""

from programs import X
from stack import keras, np, tf

from fixes import fixed_by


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


ANY_LENGTH = [tf.TensorSpec([None])]


@fixed_by("trace-error", "vectorised ops", "tf.map_fn", "tf.unstack")
def comprehension_over_a_tensor(way):
    def double(x):
        if way == "vectorised ops":
            return 2 * x
        if way == "tf.map_fn":
            return tf.map_fn(lambda item: 2 * item, x)
        return tf.stack([2 * item for item in (tf.unstack(x) if way else x)])

    tf.function(double)(X)


@fixed_by("trace-error", "tf.cond", "tf.where")
def branch_without_autograph(way):
    def absolute(x):
        if way == "tf.cond":
            return tf.cond(x > 0, lambda: x, lambda: -x)
        if way:
            return tf.where(x > 0, x, -x)
        return x if x > 0 else -x

    tf.function(absolute, autograph=False)(X[0])


@fixed_by("trace-error", "tf.TensorArray", "tf.scan")
def tensor_leaves_a_loop(way):
    @tf.function
    def sums(x):
        if way == "tf.scan":
            return tf.scan(tf.add, x)
        items, array = [], tf.TensorArray(tf.float32, 3)
        for index in tf.range(3):
            if way:
                array = array.write(index, x[index])
            else:
                items.append(x[index])
        return array.stack() if way else tf.stack(items)

    sums(X)


@fixed_by("trace-error", "before the statement")
def name_in_one_branch(way):
    @tf.function
    def step(x):
        if way:
            y = x
        if x[0] > 0:
            y = 2 * x
        return y

    step(X)


@fixed_by("trace-error", "Cast or reshape", "loosen the signature")
def unfit_argument(way):
    signature = [tf.TensorSpec(None if way == "loosen the signature" else [1, 3])]
    tf.function(lambda x: 2 * x, input_signature=signature)(X[None] if way == "Cast or reshape" else X)


@fixed_by("trace-error", "tf.range")
def break_in_a_python_loop(way):
    @tf.function
    def halve(x):
        for _ in tf.range(5) if way else range(5):
            x /= 2
            if x < 1:
                break
        return x

    halve(X[2])


@fixed_by("trace-error", "as a while loop", "on a Python number")
def recursion_on_a_tensor(way):
    def factorial(n):
        return n * factorial(n - 1) if n > 1 else n

    def in_a_loop(n):
        product = 1
        while n > 1:
            product, n = product * n, n - 1
        return product

    tf.function(in_a_loop if way == "as a while loop" else factorial)(
        3 if way == "on a Python number" else tf.constant(3)
    )


@fixed_by("trace-error", "a new container")
def changed_list_argument(way):
    @tf.function
    def extend(items):
        if way:
            return [*items, X]
        items.pop()
        return items

    extend([X, X])


@fixed_by("trace-error", "tf.shape(x)")
def length_of_a_batch(way):
    tf.function(lambda x: x[: (tf.shape(x)[0] if way else x.shape[0]) // 2], input_signature=ANY_LENGTH)(X)


@fixed_by("trace-error", "tf.gather", "as a Python argument")
def tensor_as_an_index(way):
    rates = [0.1, 0.2]
    pick = tf.function(lambda index: X * (tf.gather(rates, index) if way == "tf.gather" else rates[index]))
    pick(1 if way == "as a Python argument" else tf.constant(1))


@fixed_by("trace-error", "astype('float32')")
def array_of_doubles(way):
    tf.function(lambda x: X * x)(np.ones(3).astype("float32") if way else np.ones(3))


@fixed_by("trace-error", "dtype=x.dtype")
def sum_that_starts_as_a_number(way):
    @tf.function
    def total(x):
        result = tf.constant(0, dtype=x.dtype) if way else 0.0
        for item in x:
            result = item + result
        return result

    total(tf.cast(X, tf.float64))


class Prediction:
    def __init__(self, values):
        self.values = values


@fixed_by("trace-error", "dicts")
def object_as_a_result(way):
    tf.function(lambda x: {"values": x} if way else Prediction(x))(X)


@fixed_by("trace-error", "move it out of the function")
def error_of_no_known_sort(way):
    def device_of(x):
        return {x.device: 1.0}[X.device]

    tf.function(lambda x, gain: x * (gain or device_of(x)))(X, way and device_of(X))


def _needs_the_rank(x):
    return tf.transpose(x, list(range(len(x.shape))))


@fixed_by("trace-error", "tf.ensure_shape")
def rank_lost_in_python(way):
    @tf.function
    def step(x):
        y = tf.numpy_function(np.abs, [x], tf.float32)
        return _needs_the_rank(tf.ensure_shape(y, [None]) if way else y)

    step(X)


@fixed_by("trace-error", "an axis")
def rank_lost_in_a_squeeze(way):
    tf.function(lambda x: _needs_the_rank(tf.squeeze(x[:, None], 1 if way else None)), input_signature=ANY_LENGTH)(X)


@fixed_by("trace-error", "expand_animations=False")
def rank_lost_in_decoding(way):
    encoded = tf.io.encode_png(tf.zeros((2, 2, 3), tf.uint8))
    tf.function(lambda data: _needs_the_rank(tf.io.decode_image(data, expand_animations=not way)))(encoded)


@fixed_by("trace-error", "tf.shape(x)", "tf.ensure_shape")
def size_lost_in_a_mask(way):
    @tf.function
    def step(x):
        kept = tf.ensure_shape(x[x > 0], [2]) if way == "tf.ensure_shape" else x[x > 0]
        return kept[: (tf.shape(kept)[0] if way == "tf.shape(x)" else kept.shape[0]) - 1]

    step(X)


@fixed_by("trace-error", "-1 for the batch")
def size_lost_in_a_reshape(way):
    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def step(x):
        flat = tf.reshape(x, [-1, x.shape[1]] if way else [tf.shape(x)[0], -1])
        return flat[:, : flat.shape[1] - 1]

    step(X[None])


@fixed_by("trace-error", "tf.slice", "tf.ensure_shape")
def size_lost_in_a_slice(way):
    @tf.function
    def step(x, start):
        window = tf.slice(x, [start], [2]) if way == "tf.slice" else x[start : start + 2]
        window = tf.ensure_shape(window, [2]) if way == "tf.ensure_shape" else window
        return window[: window.shape[0] - 1]

    step(X, tf.constant(1))


@fixed_by("trace-error", "drop `levels =`")
def variable_bound_in_a_branch(way):
    @tf.function
    def fill(levels):
        for gate in range(2):
            if way:
                if levels[gate] > 0:
                    levels[gate].assign(1.0)
            elif levels[gate] > 0:
                levels = levels[gate].assign(1.0)

    fill(tf.Variable(tf.abs(X)))


@fixed_by("trace-error", "reset_dropout_mask()")
def mask_kept_by_a_cell(way):
    cell = keras.layers.SimpleRNNCell(2, dropout=0.5)
    cell.build((1, 3))

    @tf.function
    def step(x):
        if way:
            cell.reset_dropout_mask()
        return cell(x, [tf.zeros((len(x), 2))], training=True)[0]

    for rows in (1, 2):
        step(tf.ones((rows, 3)))


mask_kept_by_a_cell.needs_keras_3 = True
