"""Fixes for seeds, pruned ops and compilers."""

import contextlib

from programs import X, unbuilt_model_under_xla
from stack import np, tf

from fixes import fixed_by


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


@fixed_by("random-seed", "with a fixed seed")
def seed_inside(way):
    @tf.function
    def noise():
        if way:
            return tf.random.stateless_normal([3], [1, 2])
        tf.random.set_seed(1)
        return tf.random.normal([3])

    return noise(), noise()


@fixed_by("random-seed", "tf.random.Generator", "changes with the epoch")
def augmentation_in_a_pipeline(way):
    tf.random.set_seed(3)
    generator, epoch = tf.random.Generator.from_seed(3), tf.Variable(0, dtype=tf.int64)

    def noise(index):
        if way == "changes with the epoch":
            return tf.random.stateless_uniform((), [epoch, index])
        return generator.uniform(()) if way else tf.random.uniform(())

    data = tf.data.Dataset.range(4).map(noise)
    for _ in range(2):
        list(data)
        epoch.assign_add(1)


@fixed_by("random-seed", "as a tensor", "tf.random.Generator")
def draw_in_each_trace(way):
    tf.random.set_seed(4)
    generator = tf.random.Generator.from_seed(4)
    sample = tf.function(lambda _: generator.normal([4]) if way == "tf.random.Generator" else tf.random.normal([4]))
    return [sample(tf.constant(epoch) if way == "as a tensor" else epoch) for epoch in range(3)]


@fixed_by("random-seed", "Pass the seed in", "reset a tf.random.Generator")
def seed_between_calls(way):
    generator = tf.random.Generator.from_seed(0)

    @tf.function
    def sample(seed):
        if way == "Pass the seed in":
            return tf.random.stateless_normal([4], [seed, 0])
        return generator.normal([4]) if way else tf.random.normal([4])

    for episode in range(3):
        generator.reset_from_seed(episode) if way else tf.random.set_seed(episode)
        sample(tf.constant(episode))


@fixed_by("pruned-op", "Leave out stateful=False", "use the result")
def stateless_python_call(way):
    @tf.function
    def step(x):
        top = tf.numpy_function(np.max, [x], tf.float32, stateful=way == "Leave out stateful=False")
        return x / top if way == "use the result" else x

    step(X)


@fixed_by("pruned-op", "tf.debugging", "only what is used")
def lookup_as_a_check(way):
    @tf.function
    def step(index):
        if way == "tf.debugging":
            tf.debugging.assert_less(index, 3)
        elif way is None:
            tf.gather(X, index)
        return index

    with contextlib.suppress(tf.errors.InvalidArgumentError):
        step(tf.constant(7))


@fixed_by("graph-rewrite", "another way")
def small_difference(way):
    tf.function(lambda x: tf.math.expm1(x) if way else tf.exp(x) - 1.0)(X * 1e-9)


@fixed_by("graph-rewrite", "out of this op's input")
def comparison_with_nan(way):
    values = np.nan_to_num([np.nan]) if way else [np.nan]
    tf.function(lambda x: tf.logical_not(x < 1))(tf.constant(values, tf.float32))


@fixed_by("xla", "jit_compile=False")
def largest_of_a_nan(way):
    tf.function(lambda scores: tf.argmax(scores), jit_compile=not way)(tf.constant([1.0, 2.0, np.nan]))


@fixed_by("xla", "Make the input valid", "outside the compiled function")
def clamped_index(way):
    look_up = tf.function(lambda index: tf.gather(X, tf.minimum(index, 2) if way else index), jit_compile=True)
    for index in (1, 7):
        if index < 3 or way != "outside the compiled function":
            look_up(tf.constant(index))


@fixed_by("xla", "outside the compiled function", "return a flag")
def dropped_assertion(way):
    @tf.function(jit_compile=True)
    def step(x):
        if way is None:
            tf.debugging.assert_positive(x)
        return 2 * x, tf.reduce_all(x > 0)

    for x in (tf.abs(X), X):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            if way == "outside the compiled function":
                tf.debugging.assert_positive(x)
            _, is_positive = step(x)
            tf.debugging.assert_equal(is_positive, True)


@fixed_by("xla", "as a Python value")
def size_that_is_not_constant(way):
    def padded(x, size):
        return tf.range(size if way else tf.cast(tf.random.uniform([], 3, 4), tf.int32))

    tf.function(padded, jit_compile=True)(X, 3)


@fixed_by("xla", "calling the layer itself once")
def built_under_xla(way):
    model = unbuilt_model_under_xla()
    if way:
        model.mix(X[None])
    model(X[None])


built_under_xla.needs_keras_3 = True
