import pytest
from plain_runs import differs_from_eager, differs_or_fails_in_one_mode
from programs import X, assert_quiet, cases, explained, fit, small_model
from stack import keras, loud, np, tf

from tftrace._replay.experiments import compiler_mismatch
from tftrace._replay.limits import Deadline


def small_term_survives_in_the_graph(faulty):
    big = 1e8 if faulty else 1.0
    tf.function(lambda x: (x + big) - big)(X)  # here


def exp_minus_one_of_a_tiny_number(faulty):
    tf.function(lambda x: tf.exp(x) - 1.0)(X * (1e-9 if faulty else 0.01))  # here


def overflow_folded_away(faulty):
    tf.function(lambda x: (x * 1e30) * 1e-30)(X * (1e10 if faulty else 1))  # here


def log_of_one_plus_a_tiny_number(faulty):
    tf.function(lambda x: tf.math.log(1.0 + x) * 1e9)(tf.constant([1e-9, 2e-9]) if faulty else tf.abs(X))  # here


def negated_comparison_with_nan(faulty):
    tf.function(lambda x: tf.logical_not(x < 1))(X * (np.nan if faulty else 1))  # here


def log_of_a_softmax_that_underflows(faulty):
    tf.function(lambda x: tf.math.log(tf.nn.softmax(x)))(X * (100 if faulty else 1))  # here


def in_a_layer_under_fit(faulty):
    big = 1e8 if faulty else 0.0
    return fit(small_model(keras.layers.Lambda(lambda x: (x + big) - big))).get_weights()  # here


def deep_inside_a_loop_of_a_nested_function(faulty):
    inner = tf.function(lambda v: tf.reduce_min(tf.math.log(v)))
    best = tf.Variable(0.0)

    @tf.function
    def track(x):
        for _ in tf.range(2):
            best.assign_add(inner(tf.abs(x)) + tf.reduce_max(tf.sqrt(x)))  # here

    for call in range(7):
        track(X if faulty and call == 5 else tf.abs(X))
    return best


test_graph_rewrite = cases(
    "graph-rewrite",
    {
        exp_minus_one_of_a_tiny_number: ["arithmetic_optimization"],
        small_term_survives_in_the_graph: ["constant_folding"],
        overflow_folded_away: ["constant_folding"],
        log_of_one_plus_a_tiny_number: ["arithmetic_optimization", "Log"],
        negated_comparison_with_nan: ["LogicalNot", "NaN"],
        log_of_a_softmax_that_underflows: ["Softmax, Log"],
        in_a_layer_under_fit: ["constant_folding", "Sub"],
        deep_inside_a_loop_of_a_nested_function: ["Sqrt", "call 5"],
    },
    differs_from_eager,
)


def label_out_of_range(faulty):
    @tf.function(jit_compile=True)
    def loss(labels):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, X[None])  # here

    loss(tf.constant([5 if faulty else 1]))


def slice_past_the_end(faulty):
    tf.function(lambda x, start: tf.gather_nd(x, [[start]]), jit_compile=True)(
        X, tf.constant(7 if faulty else 1)
    )  # here


def integer_division_by_zero(faulty):
    tf.function(lambda a, b: a // b, jit_compile=True)(
        tf.constant([4, 6]), tf.constant([2, 0 if faulty else 3])
    )  # here


def op_that_xla_lacks(faulty):
    tf.function(lambda x: tf.strings.length(tf.strings.as_string(x)), jit_compile=faulty)(X)  # here


def python_call_under_xla(faulty):
    tf.function(lambda x: tf.numpy_function(np.sort, [x], tf.float32), jit_compile=faulty)(X)  # here


def numerics_check_dropped(faulty):
    check = tf.function(lambda x: tf.debugging.check_numerics(x, "loss"), jit_compile=True)  # here
    check(X * (np.nan if faulty else 1))


def compiled_inside_a_plain_function(faulty):
    @tf.function(jit_compile=True)
    def pick(scores):
        return tf.argmax(scores)  # here

    tf.function(lambda x: pick(x) + 1)(tf.constant([1.0, 2.0, np.nan if faulty else 0.0]))


def rewrite_that_grappler_would_make_too(faulty):
    scale = tf.function(lambda x: x * np.float16(1024) / np.float16(1024), jit_compile=True)  # here
    scale(tf.cast(X * (100 if faulty else 1), tf.float16))


test_xla = cases(
    "xla",
    {
        rewrite_that_grappler_would_make_too: [],
        label_out_of_range: ["SparseSoftmaxCrossEntropyWithLogits"],
        slice_past_the_end: ["GatherNd"],
        integer_division_by_zero: ["FloorDiv"],
        op_that_xla_lacks: ["AsString"],
        python_call_under_xla: ["PyFunc"],
        numerics_check_dropped: ["CheckNumerics"],
        compiled_inside_a_plain_function: ["ArgMax"],
    },
    differs_or_fails_in_one_mode,
)


def unused_lookup_as_a_check(faulty):
    @tf.function
    def step(ids):
        tf.gather(X, ids)  # here
        return ids + 1

    step(tf.constant([1, 9 if faulty else 2]))


def unused_shape_check(faulty):
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def step(x):
        tf.ensure_shape(x, [2 if faulty else 3])  # here
        return x * 2

    step(X)


def python_call_marked_stateless(faulty):
    seen = []

    @tf.function
    def step(x):
        tf.numpy_function(lambda value: seen.append(value), [x], [], stateful=not faulty)  # here
        return x

    step(X)
    return seen


def unused_parse_in_a_pipeline(faulty):
    def parse(text):
        tf.strings.to_number(text)  # here
        return tf.strings.length(text)

    return list(tf.data.Dataset.from_tensor_slices(["1", "x" if faulty else "2", "3"]).map(parse))


def tensor_array_write_thrown_away(faulty):
    @tf.function
    def doubled(x):
        array = tf.TensorArray(tf.float32, size=3, element_shape=[])
        for index in tf.range(3):
            written = array.write(index, x[index] * 2)  # here
            if not faulty:
                array = written
        return array.stack()

    doubled(X)


test_pruned_op = cases(
    "pruned-op",
    {
        unused_parse_in_a_pipeline: ["StringToNumber"],
        tensor_array_write_thrown_away: ["in place"],
        unused_lookup_as_a_check: ["Gather"],
        unused_shape_check: ["EnsureShape"],
        python_call_marked_stateless: ["PyFunc"],
    },
    differs_or_fails_in_one_mode,
)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_rounding_is_no_divergence(dtype, jit_compile):
    @tf.function(jit_compile=jit_compile)
    def moments(x):
        mean = tf.reduce_mean(x, axis=0)
        spread = tf.reduce_mean(x * x, axis=0) - mean * mean
        hidden = tf.tanh(tf.matmul((x - mean) / 3.0, x, transpose_b=True))
        return spread, 1 - tf.sigmoid(x + 4), tf.exp(x / 100) - 1, tf.nn.softmax(hidden), tf.reduce_sum(x - mean)

    x = np.random.default_rng(0).normal(1, 1, (200, 16))
    report = assert_quiet(lambda: [moments(tf.cast(x * scale, dtype)) for scale in (1, 0.3)])
    assert "2 of 2 calls replayed" in str(report) and not report.unchecked


def test_an_error_of_one_part_in_ten_thousand_is_seen():
    class Drift(keras.layers.Layer):
        def call(self, x):
            return x * 1.0001 if tf.executing_eagerly() else x

    assert explained(lambda: fit(small_model(Drift()), optimizer="adam")).diverged
    assert not np.array_equal(Drift()(X), tf.function(Drift())(X))


def test_the_pass_is_named_if_the_time_ends_in_the_search_for_the_op(monkeypatch):
    search = compiler_mismatch.rewritten_ops

    def too_late(*args):
        monkeypatch.setattr(Deadline, "is_over", lambda _: True)
        return search(*args)

    monkeypatch.setattr(compiler_mismatch, "rewritten_ops", too_late)
    report = explained(small_term_survives_in_the_graph, True)
    (finding,) = loud(report)
    assert finding.kind == "graph-rewrite" and finding.confirmed and "constant_folding" in finding.fix, str(report)
    assert finding.location.source.endswith("# here")
