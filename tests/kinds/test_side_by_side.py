"""The Python of both modes is followed to the first line at which a value differs."""

from plain_runs import differs_from_eager, differs_or_fails_in_one_mode
from programs import X, assert_found, assert_quiet, cases, explained
from stack import keras, loud, np, tf

ANY_LENGTH = [tf.TensorSpec([None])]


def text_of_a_tensor_in_a_helper(faulty):
    def is_quake(path):
        if not faulty:
            return tf.cast(tf.strings.regex_full_match(path, ".*quake.*"), tf.float32)
        return float("quake" in str(path))  # here

    tf.function(lambda path: X * is_quake(path))(tf.constant("1_quake.raw"))


def size_of_none_in_a_helper(faulty):
    def count(x):
        sizes = x.shape.as_list() if faulty else [tf.cast(tf.shape(x)[0], tf.float32)]  # here
        return sum(size for size in sizes if size is not None) + 1.0

    @tf.function(input_signature=ANY_LENGTH)
    def mean(x):
        name = str(x)
        with tf.name_scope("mean" if name else "other"):
            return tf.reduce_sum(x) / count(x)

    mean(X)


def unpacked_sizes(faulty):
    @tf.function(input_signature=[tf.TensorSpec([None if faulty else 1, 3])])
    def scale(x):
        rows, columns = x.shape  # here
        return x * len(str(rows)) * columns

    scale(X[None])


def name_of_a_type(faulty):
    def gain(x):
        name = type(x).__name__ if faulty else x.dtype.name  # here
        return {"EagerTensor": 2.0, "float32": 2.0}.get(name, 1.0)

    tf.function(lambda x: x * gain(x))(X)


def closure_over_a_loop_variable(faulty):
    @tf.function
    def powers(x):
        parts = []
        for power in (1, 2, 3):
            if faulty:
                parts.append(lambda value: value**power)  # here  # noqa: B023
            else:
                parts.append(lambda value, power=power: value**power)
        return tf.add_n([part(x) for part in parts])

    powers(X)


def array_with_two_names(faulty):
    @tf.function
    def step(x):
        hidden = x
        if faulty:
            hidden *= 2.0  # here
        else:
            hidden = hidden * 2.0
        return tf.reduce_sum(hidden + x)

    step(np.ones(3, "float32"))


test_first_value_that_differs = cases(
    "mode-dependent-path",
    {
        text_of_a_tensor_in_a_helper: ["1.0 eagerly, and 0.0"],
        size_of_none_in_a_helper: ["sizes is [3] eagerly, and [None]"],
        unpacked_sizes: ["(1, 3) eagerly, and (None, 3)"],
        name_of_a_type: ["'EagerTensor' eagerly"],
        closure_over_a_loop_variable: ["and is 3", "still 1"],
        array_with_two_names: ["in place"],
    },
    differs_from_eager,
)


def array_changed_for_the_caller(faulty):
    @tf.function
    def step(x):
        if faulty:
            x -= 1.0  # here
        else:
            x = x - 1.0
        return tf.reduce_sum(x)

    data = np.ones(4, "float32")
    return [step(data[start : start + 2]) for start in (0, 2, 0)]


test_changed_argument = cases("lost-side-effect", {array_changed_for_the_caller: ["caller's own"]}, differs_from_eager)


def test_an_array_that_is_made_for_one_call_may_be_changed():
    @tf.function
    def step(x):
        x /= 255.0
        return tf.reduce_sum(x)

    assert_quiet(lambda: [step(np.ones(3, "float32")) for _ in range(3)])


def variable_that_leaves_a_branch(faulty):
    @tf.function
    def fill(levels):
        for gate in range(2):
            if not faulty:
                if levels[gate] > 0:
                    levels[gate].assign(1.0)
            elif levels[gate] > 0:
                levels = levels[gate].assign(1.0)  # here
        return tf.reduce_sum(levels)

    fill(tf.Variable(tf.abs(X)))


def size_of_none_in_a_shape(faulty):
    @tf.function(input_signature=ANY_LENGTH)
    def column(x):
        rows = x.shape[0] if faulty else tf.shape(x)[0]  # here
        return tf.reshape(x, [rows, 1])

    column(X)


test_name_on_the_line_that_raises = cases(
    "trace-error",
    {
        variable_that_leaves_a_branch: ["levels is a tf.Variable eagerly, and a tensor"],
        size_of_none_in_a_shape: ["rows is 3 eagerly, and None"],
    },
    differs_or_fails_in_one_mode,
)


def loss_summed_over_a_dataset(faulty):
    weight, optimizer = tf.Variable(1.0), keras.optimizers.SGD(0.01)

    @tf.function
    def improve(data):
        with tf.GradientTape() as tape:
            cost = 0.01 * weight**2
            for x in data if faulty else X:  # here
                cost += (weight * x) ** 2
        slope = tape.gradient(cost, weight)
        if slope is not None:
            optimizer.apply_gradients([(slope, weight)])

    improve(tf.data.Dataset.from_tensor_slices(X))
    return weight


test_dataset_loop = cases("control-flow", {loss_summed_over_a_dataset: ["no gradient flows"]}, differs_from_eager)


def test_an_innocent_loop_is_not_blamed_for_a_gradient():
    def program():
        weight = tf.Variable(2.0)

        @tf.function
        def step(x):
            for _ in tf.range(2):
                x += 1.0
            with tf.GradientTape() as tape:
                factor = weight
                if not tf.executing_eagerly():  # here
                    factor = tf.stop_gradient(weight)
                loss = tf.reduce_sum(x * weight * factor)
            tape.gradient(loss, weight)
            return loss

        step(X)

    assert_found(explained(program), "mode-dependent-path")


def test_four_faults_in_one_step_are_each_confirmed():
    def program():
        state = {"gain": 1.0, "calls": 0}

        @tf.function
        def step(x):
            state["calls"] += 1
            y = x * state["gain"] + np.random.rand()
            if tf.executing_eagerly():
                y *= 2
            return y

        for state["gain"] in (1.0, 2.0):
            step(X)

    found = loud(explained(program))
    assert {each.kind for each in found} == {"stale-state", "frozen-value", "lost-side-effect", "mode-dependent-path"}
    assert len(found) == 4 and all(each.confirmed for each in found)
