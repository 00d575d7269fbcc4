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


def cell_called_by_hand(faulty):
    cell = keras.layers.GRUCell(3, dropout=0.5)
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


def test_a_cell_that_keeps_its_dropout_mask():
    report = explained(cell_called_by_hand, True)
    assert_found(report, "trace-error" if KERAS_3 else "random-seed", "dropout")
    assert "reset_dropout_mask()" in loud(report)[0].fix
    assert_quiet(cell_called_by_hand, False)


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
