"""A trace error is reported where the size, the dtype or the tensor was lost, with the line that raised beside it."""

import pytest
from plain_runs import fails_only_as_a_graph
from programs import X, assert_found, assert_quiet, cases, explained
from stack import KERAS_3, keras, loud, np, tf


def flattened_with_a_computed_size(faulty):
    head = keras.layers.Dense(1)

    @tf.function(input_signature=[tf.TensorSpec([None, 2, 3])])
    def score(images):
        rows = tf.reshape(images, [tf.shape(images)[0], -1] if faulty else [-1, 6])  # here
        rows = tf.tanh(rows) + 1
        return head(rows)  # also

    score(tf.ones([4, 2, 3]))


def cropped_at_a_tensor(faulty):
    @tf.function
    def crop(x, start):
        window = x[start : start + 2] if faulty else tf.slice(x, [start], [2])  # here
        width = (2 * window).shape[0]
        return window / tf.range(1.0, width + 1)  # also

    crop(X, tf.constant(1))


def count_of_distinct_values(faulty):
    @tf.function
    def share(x):
        distinct = tf.unique(x).y  # here
        return 1 / (distinct.shape[0] if faulty else tf.shape(distinct)[0])  # also

    share(X)


def whole_number_carried_through_a_loop(faulty):
    @tf.function
    def total(values):
        result = 0 if faulty else tf.constant(0, dtype=values.dtype)  # here
        for value in values:
            result = result + value  # also
        return result

    total(X)


def float64_array_from_the_caller(faulty):
    @tf.function
    def weighted(weights):
        doubled = weights * 2
        return X * doubled  # also

    weighted(np.ones(3, "float64" if faulty else "float32"))  # here


def one_of_two_stored_tensors(faulty):
    kept = {} if faulty else {"ramp": tf.range(3.0)}

    @tf.function
    def shift(x):
        kept["latest"] = x + 1
        if "ramp" not in kept:
            kept["ramp"] = tf.range(3.0)  # here
        return x + kept["ramp"]  # also

    shift(X), shift(X[None])


test_lost = cases(
    "trace-error",
    {
        flattened_with_a_computed_size: ["from Reshape on"],
        cropped_at_a_tensor: ["from StridedSlice on"],
        count_of_distinct_values: ["from Unique on"],
        whole_number_carried_through_a_loop: ["result is a plain int", "int32"],
        float64_array_from_the_caller: ["NumPy argument", "float64"],
        one_of_two_stored_tensors: ['kept["ramp"]'],
    },
    fails_only_as_a_graph,
)


def test_a_batch_size_was_never_known_so_the_line_that_needs_it_is_named():
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def mean_gap(x):
        gaps = x[:, None] - x[None]
        return tf.reduce_sum(gaps) / (gaps.shape[0] * 1.0)  # here

    report = explained(mean_gap, X)
    assert_found(report, "trace-error")
    assert "tf.shape" in loud(report)[0].fix


def test_a_shape_that_only_a_relaxed_signature_loses():
    @tf.function(reduce_retracing=True)
    def total(x):
        values = tf.squeeze(x[:, None])  # here
        return tf.reduce_sum(values, axis=values.shape.rank - 1)

    assert_found(explained(lambda: (total(X), total(X[:2]))), "trace-error", "Squeeze")


@pytest.mark.parametrize("key", ["level", 0], ids=["dict", "list"])
def test_state_in_a_modules_container_is_confirmed_and_can_still_be_saved(key, tmp_path):
    module = tf.Module()
    module.memory = {key: tf.zeros(3)} if key else [tf.zeros(3)]

    @tf.function
    def smooth(x):
        module.memory[key] = 0.5 * module.memory[key] + x  # here
        return module.memory[key]

    assert_found(explained(lambda: (smooth(X), smooth(X))), "lost-side-effect")
    assert tf.train.Checkpoint(module).write(str(tmp_path / "module"))


def test_an_item_of_a_modules_list_has_a_guard():
    module = tf.Module()
    module.gains = [1.0, 2.0]
    step = tf.function(lambda x: x * module.gains[1])  # here

    def program():
        step(X)
        module.gains[1] = 3.0
        step(X)

    assert_found(explained(program), "stale-state", "module.gains[1]")


def cell_called_by_hand(faulty, built_by_a_call):
    cell = keras.layers.GRUCell(3, dropout=0.5)
    if built_by_a_call:
        cell(X[None], [X[None]], training=False)
    else:
        cell.build((None, 3))

    @tf.function
    def decode(x):
        if not faulty:
            cell.reset_dropout_mask()
        state = [tf.zeros_like(x)]
        for _ in range(2):
            x, state = cell(x, state, training=True)  # here
        return x

    decode(X[None]), decode(X[None]), decode(tf.stack([X, X]))


@pytest.mark.parametrize("built_by_a_call", [False, True])
def test_a_cell_that_keeps_its_dropout_mask(built_by_a_call):
    report = explained(cell_called_by_hand, True, built_by_a_call)
    assert_found(report, "trace-error" if KERAS_3 else "random-seed", "dropout")
    assert "reset_dropout_mask()" in loud(report)[0].fix
    assert_quiet(cell_called_by_hand, False, built_by_a_call)


@pytest.mark.parametrize("kept_in", ["attribute", "list"])
def test_a_tensor_that_an_earlier_trace_left_does_not_stop_the_eager_replay(kept_in):
    class Attention:
        last = None

        def __call__(self, x):
            if tf.executing_eagerly():
                self.show_last()
            weights = tf.nn.softmax(x)
            self.last = weights if kept_in == "attribute" else [weights]  # here
            return weights * x

        def show_last(self):
            if self.last is not None:
                print(tf.nest.flatten(self.last)[0].numpy())

    def program():
        attend = Attention()
        step = tf.function(lambda x: attend(x))
        step(X), step(X[:2])

    report = explained(program)
    assert not report.unchecked, str(report)
    assert_found(report, "lost-side-effect", "self.last")
