"""`agree` holds for the calls that were not kept too: by new traces, by a last look at the state, and by tripwires."""

import contextvars
import gc
import os
import weakref

import pytest
from plain_runs import differs_from_eager, differs_or_fails_in_one_mode
from programs import (
    X,
    assert_found,
    assert_quiet,
    cases,
    explained,
    recorded,
    regression_data,
    small_model,
    unbuilt_model_under_xla,
    unchecked,
)
from stack import KERAS_3, keras, loud, np, tf

import tftrace
from tftrace._compat import op_traits
from tftrace._compat.op_traits import Randomness
from tftrace._compat.replaying import OpCall
from tftrace._graphs.library import Library
from tftrace._graphs.twin import runtime
from tftrace._replay.running.replayer import Replayer


def a_limit_that_binds_late(faulty):
    config = {"limit": 100.0}
    clip = tf.function(lambda x: tf.minimum(x, config["limit"]))  # here
    for call in range(100):
        config["limit"] = 80.0 if faulty and call >= 40 else 100.0
        clip(tf.constant(float(call)))


def a_value_in_a_branch_that_is_seldom_taken(faulty):
    penalty = [1.0]

    @tf.function
    def step(x):
        if x > 45:
            x *= penalty[0]  # here
        return x

    for call in range(50):
        penalty[0] += faulty and call == 5
        step(tf.constant(float(call)))


def harmless_at_first_and_not_later(faulty):
    config = {"power": 1}
    step = tf.function(lambda x: x ** min(config["power"], 2) if config["power"] > 2 else x)  # here
    for call in range(70):
        config["power"] = 1 + (call > 3) + (faulty and call > 66)
        step(X)


def one_of_many_class_weights(faulty):
    weights = np.ones(5000, "float32")
    weigh = tf.function(lambda labels: tf.gather(weights, labels))  # here
    for call in range(50):
        weights[7] += faulty and call == 40
        weigh(tf.constant([7, 8]))


def one_of_many_items(faulty):
    weights = [1.0] * 900
    weigh = tf.function(lambda x: x * sum(weights))  # here
    for call in range(50):
        weights[800] = 900.0 if faulty and call >= 40 else weights[800]
        weigh(X)


def environment_set_for_one_call(faulty):
    step = tf.function(lambda x: x * float(os.getenv("TFTRACE_TEST_SCALE", "1")))  # here
    step(X)
    os.environ["TFTRACE_TEST_SCALE" if faulty else "TFTRACE_TEST_OTHER"] = "2"
    step(X)
    os.environ.pop("TFTRACE_TEST_SCALE", None)
    os.environ.pop("TFTRACE_TEST_OTHER", None)


def closed_over_by_a_python_call(faulty):
    config = {"gain": 1.0}

    @tf.function
    def step(x):
        gain = config["gain"]
        return tf.py_function(lambda values: values * gain, [x], tf.float32)  # here

    step(X)
    config["gain"] += faulty
    step(X)


test_stale_for_some_calls = cases(
    "stale-state",
    {
        a_limit_that_binds_late: ["80.0", "Minimum", "other inputs"],
        a_value_in_a_branch_that_is_seldom_taken: ["penalty[0]"],
        harmless_at_first_and_not_later: ["At call 67 it is 3"],
        one_of_many_class_weights: ["At call 40", "at [7]"],
        one_of_many_items: ["At call 40"],
        environment_set_for_one_call: ["TFTRACE_TEST_SCALE"],
    },
    differs_from_eager,
)


def test_what_a_python_call_closes_over_belongs_to_the_graph():
    assert_quiet(closed_over_by_a_python_call, False)
    assert differs_from_eager(closed_over_by_a_python_call, True)
    assert_found(explained(closed_over_by_a_python_call, True), "stale-state", 'config["gain"]')


def test_a_value_in_the_message_of_an_assertion_is_no_cause():
    def program():
        progress = {"step": 0}

        @tf.function
        def step(x):
            with tf.name_scope(f"step_{progress['step']}"):
                tf.debugging.assert_less(x, 9.0, message=f"at step {progress['step']}")
                return tf.debugging.check_numerics(x + 1, f"at step {progress['step']}")

        for progress["step"] in range(3):
            step(X)

    assert_quiet(program)


def test_a_name_that_is_bound_again_while_a_pipeline_is_built_is_no_cause():
    def program():
        data = tf.data.Dataset.range(8)
        data = tf.data.Dataset.range(2).interleave(lambda index: data.shard(2, index)).batch(2)
        list(data)

    assert_quiet(program)


@pytest.mark.parametrize("values", [10, 100])
def test_one_guilty_value_among_many_takes_few_traces(values, monkeypatch):
    def program():
        limits = [type("Task", (), {})() for _ in range(values)]
        for task in limits:
            task.limit = 1
        step = tf.function(lambda x: x * sum(task.limit > 5 for task in limits))  # here
        step(X)
        for task in limits:
            task.limit = 9 if task is limits[-3] else 2
        step(X)

    traces, retrace = [], Replayer.retrace
    monkeypatch.setattr(Replayer, "retrace", lambda *args: traces.append(1) or retrace(*args))
    assert_found(explained(program), "stale-state", f"limits[{values - 3}].limit")
    assert len(traces) <= 3 + 2 * values.bit_length()


def test_a_secret_in_the_environment_stays_out_of_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("TFTRACE_TEST_TOKEN", "hunter2")
    log = recorded(lambda: tf.function(lambda x: x * bool(os.environ["TFTRACE_TEST_TOKEN"]))(X))
    log.explain_divergence()
    log.save(tmp_path / "log")
    text = (tmp_path / "log").read_text()
    assert "TFTRACE_TEST_TOKEN" in text and "hunter2" not in text


@pytest.mark.parametrize(
    ("size", "when", "verdict"),
    [(1000, 50, "agree"), (100_000, 20, "diverge"), (100_000, 40, "inconclusive"), (100_000, None, "agree")],
)
def test_an_array_that_changes_around_the_last_call(size, when, verdict):
    def program():
        table = np.ones(size, "float32")
        step = tf.function(lambda x: x * tf.reduce_max(table))  # here
        for call in range(51):
            table[7] += call == when
            if call < 50:
                step(X)

    report = explained(program)
    assert report.verdict == verdict, str(report)
    if verdict == "inconclusive":
        assert_found(report, "stale-state", "At the end of the block", confirmed=False)


@pytest.mark.parametrize("changes", [True, False])
def test_a_value_that_nothing_watches_is_found_by_a_new_trace(changes):
    def program():
        limit.set(100.0)
        clip = tf.function(lambda x: tf.minimum(x, limit.get()))  # here
        for call in range(100):
            limit.set(80.0 if changes and call >= 40 else 100.0)
            clip(tf.constant(float(call)))

    limit = contextvars.ContextVar("limit")
    if changes:
        assert_found(explained(program), "stale-state", "after the last call", confirmed=False)
    else:
        assert_quiet(program)


def test_a_change_to_a_graph_that_is_too_large_to_trace_again_is_not_cleared():
    def program():
        table, config = np.ones(500_000, "float32"), {"limit": 100.0}
        clip = tf.function(lambda index: tf.minimum(tf.gather(table, index), config["limit"]))
        for config["limit"] in (100.0, 80.0):
            clip(tf.constant(0))

    assert explained(program, memory_mb=8).verdict == "inconclusive"
    assert explained(program).verdict == "diverge"


def _frozen_draw(x):
    return x * np.random.uniform(1, 2)


def _other_branch(x):
    if tf.executing_eagerly():
        x = x + 1
    return x


@pytest.mark.parametrize("fault", [_frozen_draw, _other_branch])
@pytest.mark.parametrize(("memory_mb", "has_room"), [(8, False), (512, True)])
def test_no_experiment_traces_large_constants_again(fault, memory_mb, has_room, monkeypatch):
    table = np.ones(500_000, "float32")
    look_up = tf.function(lambda index: fault(tf.gather(table, index)))
    traces, retrace = [], Replayer.retrace
    monkeypatch.setattr(Replayer, "retrace", lambda *args: traces.append(retrace(*args)) or traces[-1])
    report = explained(lambda: [look_up(tf.constant(index)) for index in range(2)], memory_mb=memory_mb)
    assert any(trace.graph is not None for trace in traces) == has_room
    assert report.verdict == "diverge", str(report)
    assert ("too large for memory_mb" in unchecked(report)) != has_room


class Amplifier:
    def __init__(self):
        self.gain, self.offsets, self.model = 1.0, [0.0], small_model(features=3)

    @tf.function
    def __call__(self, x):
        return self.model(x[None]) * self.gain + sum(self.offsets)  # here


@pytest.mark.parametrize(
    ("change", "subject"),
    [
        (lambda it: setattr(it, "gain", 2.0), "self.gain"),
        (lambda it: it.offsets.append(1.0), "self.offsets"),
        (lambda it: setattr(it, "model", small_model(features=3, seed=1)), "self.model"),
        (lambda it: None, None),
    ],
    ids=["number", "list", "model", "nothing"],
)
def test_a_function_that_an_earlier_block_traced_is_still_watched(change, subject):
    amplifier = Amplifier()
    recorded(lambda: amplifier(X))
    weights = amplifier.model.weights
    change(amplifier)
    gc.collect()
    if subject is None:
        assert not assert_quiet(lambda: amplifier(X)).unchecked and weights
    else:
        assert_found(explained(lambda: amplifier(X)), "stale-state", subject)


def test_what_is_remembered_for_a_later_block_keeps_nothing_alive():
    amplifier = Amplifier()
    with tftrace.record():
        amplifier(X)
    model, instance = weakref.ref(amplifier.model), weakref.ref(amplifier)
    del amplifier
    for _ in range(3):
        gc.collect()
    assert instance() is None and model() is None


def test_the_traces_that_were_not_replayed_are_named():
    scale = tf.function(lambda x, factor: x * factor)
    (gap,) = explained(lambda: [scale(X, factor) for factor in range(10)]).unchecked
    assert "factor=8" in gap.reason and "factor=9" in gap.reason


def _one_bad_call(function, good, bad):
    step = tf.function(function, jit_compile=True)
    return [step(tf.constant(bad if call == 45 else good)) for call in range(50)]


def gathered(faulty):
    return _one_bad_call(lambda ids: tf.gather(X, ids), [1], [3 if faulty else 2])  # here


def gathered_along_another_axis(faulty):
    table = tf.ones((9, 3))
    return _one_bad_call(lambda ids: tf.gather(table, ids, axis=-1), [1], [5 if faulty else 2])  # here


def gathered_by_coordinates(faulty):
    table = tf.ones((9, 3))
    return _one_bad_call(lambda ids: tf.gather_nd(table, ids), [[8, 1]], [[1, 5 if faulty else 2]])  # here


def scattered(faulty):
    return _one_bad_call(lambda ids: tf.tensor_scatter_nd_add(X, ids, [1.0]), [[0]], [[-1 if faulty else 1]])  # here


def _in_a_loop(read):
    """XLA itself refuses a bad index that it knows when it compiles, as it does an argument."""

    def total_up_to(last):
        total = 0.0
        for index in tf.range(last + 1):
            total += tf.reduce_sum(read(index))
        return total

    return total_up_to


def indexed(faulty):
    return _one_bad_call(_in_a_loop(lambda index: X[index]), 1, 3 if faulty else 2)  # here


def indexed_from_the_end(faulty):
    table = tf.Variable(tf.ones((9, 3)))
    return _one_bad_call(_in_a_loop(lambda index: table[:, -index]), 1, 4 if faulty else 3)  # here


def indexed_among_other_slices(faulty):
    table = tf.ones((2, 9, 9, 4, 2))
    return _one_bad_call(_in_a_loop(lambda at: table[at:, None, ..., at, None, 1]), 1, 4 if faulty else 3)  # here


def asserted(faulty):
    def checked(x):
        tf.debugging.assert_positive(x)  # here
        return x

    return _one_bad_call(checked, [1.0], [-1.0 if faulty else 2.0])


def checked_for_nan(faulty):
    return _one_bad_call(lambda x: tf.debugging.check_numerics(x, "x"), [1.0], [np.inf if faulty else 2.0])  # here


def divided(faulty):
    return _one_bad_call(lambda x: 7 // x, [1], [0 if faulty else 2])  # here


def an_id_in_a_late_batch_of_fit(faulty):
    ids = np.random.default_rng(0).integers(0, 9, (200, 1))
    ids[180] = 9 if faulty else 8
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(9, 1), keras.layers.Flatten()])
    model.compile("sgd", "mse", jit_compile=not tf.config.functions_run_eagerly())
    model.fit(ids, ids / 9, batch_size=1, shuffle=False, verbose=0)  # here
    return model


test_what_xla_lets_through = cases(
    "xla",
    {
        gathered: ["call 45"],
        gathered_along_another_axis: ["call 45"],
        gathered_by_coordinates: ["call 45"],
        scattered: ["call 45"],
        indexed: ["call 45"],
        indexed_from_the_end: ["call 45"],
        indexed_among_other_slices: ["call 45"],
        asserted: ["call 45"],
        checked_for_nan: ["call 45"],
        divided: ["call 45"],
        an_id_in_a_late_batch_of_fit: ["call 180"],
    },
    differs_or_fails_in_one_mode,
)


def test_indices_whose_number_depends_on_the_data_are_watched_too():
    def program(last):
        look_up = tf.function(lambda ids: tf.reduce_sum(tf.gather(X, ids[ids > 0])), jit_compile=True)  # here
        return [look_up(tf.constant([0, 1, last if call == 40 else 2])) for call in range(45)]

    assert not assert_quiet(program, 2).unchecked
    assert_found(explained(program, 3), "xla", "call 40")


def test_an_op_that_xla_lacks_is_quoted_without_its_stack():
    table = tf.Variable(tf.ones((9, 3)))
    report = explained(tf.function(lambda: tf.gather_nd(table, [[0, 0]]), jit_compile=True))
    assert "unsupported operations on XLA_CPU_JIT: ResourceGatherNd" in report.findings[0].numbers[0][2]


def test_a_bad_index_that_no_replay_meets_again_is_not_agreement():
    def program():
        position = tf.Variable(0)
        step = tf.function(lambda: tf.gather(X, tf.where(position.assign_add(1) == 40, 5, 0)), jit_compile=True)
        for _ in range(50):
            step()

    report = explained(program)
    assert report.verdict == "inconclusive" and "XLA let an input through" in report.to_dict()["headline"]


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 builds a layer outside the graph")
@pytest.mark.parametrize("is_built", [False, True])
def test_a_layer_that_is_first_built_under_xla(is_built):
    model, x, results = unbuilt_model_under_xla(), regression_data(2)[0], []
    if is_built:
        model.mix(x)
    report = explained(lambda: results.append(model(tf.constant(x))))
    assert np.allclose(results[0], model.mix(x), atol=1e-5) == is_built
    if is_built:
        assert report.verdict == "agree" and not loud(report), str(report)
    else:
        assert_found(report, "xla", "other weights")


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_cudnn_rnn_draws_only_with_dropout(dropout):
    state = tf.zeros((1, 1, 2))
    arguments = {"input": state, "input_h": state, "input_c": state, "params": tf.zeros(48), "dropout": dropout}
    traced = tf.function(lambda: tf.raw_ops.CudnnRNN(**arguments)).get_concrete_function()
    assert runtime.draws_randomly(Library(traced._inference_function)) == bool(dropout)
    eager = OpCall("CudnnRNN", [], ("dropout", dropout), 4)
    assert op_traits.randomness_of(eager) is (Randomness.KERNEL if dropout else Randomness.NONE)


def test_the_gradients_of_tf_gradients_are_recorded():
    weight = tf.Variable(2.0)

    @tf.function
    def step(x):
        loss = tf.reduce_sum(tf.cond(x[0] > 0, lambda: x * weight, lambda: x))
        weight.assign_sub(0.1 * tf.gradients(loss, weight)[0])

    log = recorded(lambda: [step(X) for _ in range(2)])
    assert [(each.target, *each.norms.values()) for each in log.gradients] == [(4.0, 2.0), pytest.approx((3.6, 2.0))]


def test_a_derivative_inside_the_loss_is_no_gradient_of_the_step():
    weight = tf.Variable(2.0)

    @tf.function
    def slopes(x):
        return tf.gradients(weight * x * x, x)[0]

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(slopes(x))
        return tape.gradient(loss, weight)

    assert [each.target for each in recorded(slopes, 2 * X).gradients] == [112.0]
    assert [each.target for each in recorded(step, X).gradients] == [8.0]
