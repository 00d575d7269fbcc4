import contextlib
import functools

from plain_runs import differs_from_eager, fails_only_as_a_graph
from programs import X, assert_quiet, cases, explained, fit, regression_data, small_model
from stack import keras, loud, np, tf


def own_attribute_on_a_tensor(faulty):
    @tf.function
    def mean(values):
        if hasattr(values, "valid_length"):  # here
            values = values[: values.valid_length]
        return tf.reduce_mean(values)

    padded = tf.constant([1.0, 2.0, 0.0])
    padded.valid_length = 2 if faulty else 3
    mean(padded)


def keras_mask_lost_at_the_boundary(faulty):
    embed, pool = keras.layers.Embedding(9, 3, mask_zero=True), keras.layers.GlobalAveragePooling1D()

    @tf.function
    def pooled(vectors):
        return pool(vectors)  # here

    pooled(embed(tf.constant([[1, 2, 0 if faulty else 3]])))


def numpy_argument_becomes_a_tensor(faulty):
    @tf.function
    def prepare(image):
        if isinstance(image, np.ndarray):  # here
            image = image / 255.0
        return tf.cast(image, tf.float32)

    prepare(np.full(3, 51.0, "float32") if faulty else X)


def numpy_argument_in_a_conditional_expression(faulty):
    @tf.function
    def prepare(image):
        shifted = image + 1.0 if faulty is not None else image
        scaled = shifted / 255.0 if isinstance(image, np.ndarray) else shifted  # here
        return tf.reduce_sum(scaled)

    prepare(np.full(3, 51.0, "float32") if faulty else X)


def condition_inside_a_long_statement(faulty):
    @tf.function
    def total(*parts):
        return tf.add_n(  # here
            [
                parts[0] * 2.0 if hasattr(parts[0], "numpy" if faulty else "shape") else parts[0],
                parts[1],
            ]
        )

    total(X, X)


def if_statement_of_one_line(faulty):
    @tf.function
    def prepare(image):
        if isinstance(image, np.ndarray): image = image / 255.0  # here # noqa: E701 # fmt: skip
        return tf.reduce_sum(image)

    prepare(np.full(3, 51.0, "float32") if faulty else X)


def flag_that_is_the_same_in_both_modes(faulty):
    @tf.function
    def shift(x):
        return x + len(type(x).__name__) % 7 if faulty else x  # here

    shift(X)


def unknown_batch_size_in_one_line(faulty):
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def mean(x):
        return tf.reduce_sum(x) / ((x.shape[0] or 1) if faulty else tf.cast(tf.shape(x)[0], tf.float32))  # here

    mean(X)


def result_equal_to_another_value_of_the_run(faulty):
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def mean(x):
        count = (x.shape[0] or 1) if faulty else tf.cast(tf.size(x), tf.float32)  # here
        return tf.reduce_sum(x) / count  # also

    mean(tf.ones(2))


def swallowed_numpy_error(faulty):
    @tf.function
    def normalise(x):
        try:
            scale = float(np.abs(x.numpy()).max()) if faulty else tf.reduce_max(tf.abs(x))  # here
        except AttributeError:
            scale = 1.0
        return x / scale

    normalise(X)


def eager_only_branch_in_a_layer(faulty):
    class Clip(keras.layers.Layer):
        def call(self, x):
            if hasattr(x, "numpy"):  # here
                return tf.clip_by_value(x, -0.1, 0.1) if faulty else tf.identity(x)
            return x

    return fit(small_model(Clip()))


def formatted_tensor(faulty):
    @tf.function
    def label(n):
        return tf.constant(f"step {n}") if faulty else tf.strings.format("step {}", n)  # here

    label(tf.constant(3))


def unknown_rank(faulty):
    @tf.function(input_signature=[tf.TensorSpec(None if faulty else [None])])
    def total(x):
        if x.shape.rank == 1:  # here
            x = x[None]
        return tf.reduce_sum(x, axis=0)

    total(X)


def end_of_data_caught_inside(faulty):
    items = iter(tf.data.Dataset.range(40))

    @tf.function
    def take():
        if not faulty:
            return next(items)
        try:
            return next(items)  # here
        except StopIteration:
            return tf.constant(-1, tf.int64)

    with contextlib.suppress(tf.errors.OutOfRangeError, StopIteration):
        for _ in range(41):
            take()


test_mode_dependent_path = cases(
    "mode-dependent-path",
    {
        own_attribute_on_a_tensor: ["valid_length"],
        keras_mask_lost_at_the_boundary: ["_keras_mask"],
        numpy_argument_becomes_a_tensor: ["isinstance"],
        numpy_argument_in_a_conditional_expression: ["`isinstance(image, np.ndarray)` is true eagerly"],
        condition_inside_a_long_statement: ["is true eagerly and false"],
        if_statement_of_one_line: ["`isinstance(image, np.ndarray)` is true eagerly"],
        flag_that_is_the_same_in_both_modes: ["computes something else"],
        result_equal_to_another_value_of_the_run: ["count is 2 eagerly, and 1"],
        end_of_data_caught_inside: ["handler"],
        unknown_batch_size_in_one_line: ["x.shape[0]"],
        swallowed_numpy_error: ["numpy"],
        eager_only_branch_in_a_layer: ["hasattr"],
        formatted_tensor: ["step {n}"],
        unknown_rank: ["rank"],
    },
    differs_from_eager,
)


def function_picked_by_type(faulty):
    @functools.singledispatch
    def scaled(image):
        return image

    @scaled.register(np.ndarray)
    def _(image):
        return image / 255.0  # here

    @tf.function
    def prepare(image):
        image = scaled(image)
        return tf.reduce_sum(image)  # also

    prepare(np.full(3, 51.0, "float32") if faulty else X)


def choice_that_autograph_never_sees(faulty):
    @tf.function(autograph=False)
    def prepare(image):
        image = image / 255.0 if isinstance(image, np.ndarray) else image  # here
        return tf.reduce_sum(image)  # also

    prepare(np.full(3, 51.0, "float32") if faulty else X)


test_a_choice_that_cannot_be_forced_is_the_suspect_and_the_op_after_it_is_not = cases(
    "mode-dependent-path",
    {function_picked_by_type: ["most likely"], choice_that_autograph_never_sees: ["most likely"]},
    differs_from_eager,
    confirmed=False,
)


def list_filled_in_a_tensor_loop(faulty):
    @tf.function
    def count(x):
        marks = []
        for _ in tf.range(4) if faulty else range(4):  # here
            marks.append(1.0)
        return x * len(marks)

    count(X)


def python_iterator_in_a_tensor_loop(faulty):
    @tf.function
    def decay(x):
        rates = iter([0.9, 0.5, 0.1])
        for _ in tf.range(3) if faulty else range(3):  # here
            x = x * next(rates)
        return x

    decay(X)


def dict_set_in_both_branches(faulty):
    @tf.function
    def sign(x):
        chosen = {}
        if tf.reduce_sum(x) > 0 if faulty else x.shape[0] > 0:  # here
            chosen.update(sign=1.0)
        else:
            chosen.update(sign=-1.0)
        return x * chosen["sign"]

    sign(X)


def flag_set_in_a_branch_not_taken(faulty):
    class Monitor:
        stop = False

        def halt(self):
            self.stop = True  # here

    monitor = Monitor()

    @tf.function
    def step(x):
        if tf.reduce_max(x) > 100 if faulty else x.shape[0] > 100:
            monitor.halt()
        return x

    step(X)
    return monitor.stop


def raise_in_a_helper_under_a_tensor_condition(faulty):
    def reject():
        raise ValueError("bad batch")  # here

    @tf.function
    def step(x):
        if tf.reduce_any(tf.math.is_nan(x)) if faulty else x.shape[0] == 0:  # also
            reject()
        return x

    step(X)


def momentum_moves_an_unused_head(faulty):
    heads, optimizer = [tf.Variable(1.0, name="left"), tf.Variable(2.0, name="right")], keras.optimizers.Adam(0.1)
    optimizer.build(heads)

    @tf.function
    def step(go_left):
        with tf.GradientTape() as tape:
            if go_left:  # here
                loss = tf.square(heads[0])
            else:
                loss = tf.square(heads[1])
        optimizer.apply_gradients([pair for pair in zip(tape.gradient(loss, heads), heads) if pair[0] is not None])

    for go_left in (True, False, True):
        step(tf.constant(go_left) if faulty else go_left)
    return heads


def written_in_a_branch_of_tf_cond(faulty):
    state = {"gain": 1.0 if faulty else tf.Variable(1.0)}

    @tf.function
    def step(x):
        def double():
            if faulty:
                state["gain"] *= 2  # here
            else:
                state["gain"].assign_add(state["gain"])
            return x

        return tf.cond(x[0] < 0, double, lambda: x) * state["gain"]

    step(X)


test_control_flow = cases(
    "control-flow",
    {
        written_in_a_branch_of_tf_cond: ['state["gain"]'],
        list_filled_in_a_tensor_loop: ["marks"],
        python_iterator_in_a_tensor_loop: [],
        dict_set_in_both_branches: ["chosen"],
        flag_set_in_a_branch_not_taken: ["self.stop"],
        raise_in_a_helper_under_a_tensor_condition: ["bad batch"],
        momentum_moves_an_unused_head: ["None"],
    },
    differs_from_eager,
    checked_by={raise_in_a_helper_under_a_tensor_condition: fails_only_as_a_graph},
)


def float_of_a_tensor_in_numpy(faulty):
    tf.function(lambda x: np.median(x) if faulty else tf.reduce_mean(x))(X)  # here


def name_set_in_one_branch(faulty):
    @tf.function
    def step(x):
        if not faulty:
            y = x
        if tf.reduce_sum(x) > 0:  # here
            y = x * 2
        return y

    step(X)


def growing_loop_variable(faulty):
    @tf.function
    def repeat(x):
        for _ in tf.range(2) if faulty else range(2):  # here
            x = tf.concat([x, x], 0)
        return x

    repeat(X)


def variable_made_on_every_call(faulty):
    tf.function(lambda x: x * (tf.Variable(1.0) if faulty else 1.0))(X)  # here


def list_indexed_by_a_tensor(faulty):
    rates = [0.1, 0.2]
    tf.function(lambda i: rates[i] if faulty else tf.gather(rates, i))(tf.constant(1))  # here


def float64_array_argument(faulty):
    tf.function(lambda x: X * x)(np.ones(3, "float64" if faulty else "float32"))  # here


def python_branch_in_a_pipeline(faulty):
    def label(n):
        return int(n.numpy()) % 2 if faulty else n % 2  # here

    list(tf.data.Dataset.range(4).map(label))


def numpy_in_a_loss_under_fit(faulty):
    def loss(y, prediction):
        spread = np.std(y) if faulty else tf.math.reduce_std(y)  # here
        return tf.square(y - prediction) / spread

    fit(small_model(), loss, "adam")


def second_optimizer_for_one_function(faulty):
    model, (x, y) = small_model(), regression_data()

    def step(optimizer):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        )  # here

    shared = tf.function(step)
    for _ in range(2):
        (shared if faulty else tf.function(step))(keras.optimizers.Adam())


def signature_that_does_not_fit(faulty):
    step = tf.function(lambda x: x + 1, input_signature=[tf.TensorSpec([2 if faulty else 3])])
    step(X)  # here


def tensor_cached_by_an_earlier_trace(faulty):
    cache = {} if faulty else {"ramp": tf.range(3.0)}

    @tf.function
    def shift(x):
        if "ramp" not in cache:
            cache["ramp"] = tf.range(3.0)  # here
        return x + cache["ramp"]  # also

    shift(X), shift(X[None])


def tensor_in_an_lru_cache(faulty):
    @functools.cache
    def window(size):  # here
        return tf.signal.hann_window(size) if faulty else np.hanning(size).astype("float32")

    tf.function(lambda x: x * window(3))(X)
    tf.function(lambda x: x + window(3))(X)  # also


def recursion_ended_by_a_tensor(faulty):
    @tf.function
    def factorial(n):
        return n * factorial(n - 1) if n > 0 else 1  # here

    factorial(tf.constant(3) if faulty else 3)


test_trace_error = cases(
    "trace-error",
    {
        float_of_a_tensor_in_numpy: ["NumPy"],
        name_set_in_one_branch: ["'y'"],
        growing_loop_variable: ["shape"],
        variable_made_on_every_call: ["creates variables"],
        list_indexed_by_a_tensor: ["index"],
        float64_array_argument: ["NumPy argument"],
        python_branch_in_a_pipeline: ["numpy"],
        numpy_in_a_loss_under_fit: ["NumPy"],
        second_optimizer_for_one_function: ["creates variables"],
        signature_that_does_not_fit: ["input_signature"],
        tensor_cached_by_an_earlier_trace: ['cache["ramp"]'],
        recursion_ended_by_a_tensor: ["never ends"],
        tensor_in_an_lru_cache: ["the cache of window"],
    },
    fails_only_as_a_graph,
)


def test_an_error_that_eager_code_raises_too_is_no_divergence():
    report = explained(lambda: tf.function(lambda x: tf.matmul(x, x))(X))
    assert not loud(report)


def test_code_that_only_a_graph_can_run_is_unchecked_and_no_divergence():
    report = assert_quiet(lambda: tf.function(lambda x: tf.gradients(x * x, x))(X))
    assert str(report).startswith("No divergence found.")
    assert any("cannot run eagerly" in gap.reason for gap in report.unchecked)


def test_loops_conditions_and_composite_tensors_that_are_right():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [0, 1]), -1)
    total = tf.Variable(0, dtype=tf.int64)

    @tf.function
    def step(x, text, data):
        rows = tf.TensorArray(tf.float32, size=0, dynamic_size=True)
        for index in tf.range(5):
            if index == 3:
                break
            rows = rows.write(index, x * tf.cast(index, tf.float32))
        for number in data:
            total.assign_add(number)
        words = tf.strings.split(text)
        tf.print("words", words)
        return (
            rows.stack(),
            tf.ragged.map_flat_values(table.lookup, words),
            tf.sparse.from_dense(x),
            tf.map_fn(tf.exp, x),
            3,
            None,
        )

    data = tf.data.Dataset.range(4).shuffle(4)
    report = assert_quiet(lambda: [step(X, tf.constant(["a b", "c"]), data) for _ in range(2)])
    assert "2 of 2 calls replayed" in str(report)


def test_a_loaded_model_and_a_jacobian_are_replayed(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(X)
    module.scale = tf.function(lambda x: x * module.weight, input_signature=[tf.TensorSpec([3])])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))

    @tf.function
    def step():
        with tf.GradientTape(persistent=True) as tape:
            scaled, cubed = loaded.scale(X), loaded.weight**3
        loaded.weight.assign_sub(0.1 * tape.gradient(scaled, loaded.weight))
        return tape.jacobian(cubed, loaded.weight)

    report = assert_quiet(lambda: (step(), step()))
    assert "2 of 2 calls replayed" in str(report)
