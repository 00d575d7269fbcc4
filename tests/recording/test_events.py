import threading
import warnings

import pytest
from programs import X, fit, regression_data, small_model
from stack import FIT_ENDS_CALLS_CLEANLY, keras, line_of, np, tf

import tftrace


def of_type(log, name):
    return [event for event in log.events if type(event).__name__ == name]


def by_hand(steps, rate=0.05):
    """Loss and gradient norms of plain SGD on the small model, in NumPy."""
    w1, b1, w2, b2 = (weight.astype(float) for weight in small_model().get_weights())
    x, y = regression_data(rows=56)
    for step in range(steps):
        rows = slice(step % 7 * 8, step % 7 * 8 + 8)
        hidden = np.tanh(x[rows] @ w1 + b1)
        error = hidden @ w2 + b2 - y[rows]
        back = (error / 4) @ w2.T * (1 - hidden**2)
        gradients = [x[rows].T @ back, back.sum(0), hidden.T @ error / 4, error.sum(0) / 4]
        yield np.mean(error**2), gradients
        w1, b1, w2, b2 = (weight - rate * gradient for weight, gradient in zip((w1, b1, w2, b2), gradients))


def assert_matches_hand(log, steps=14):
    assert [gradient.step for gradient in log.gradients] == list(range(steps))
    for gradient, (loss, expected) in zip(log.gradients, by_hand(steps)):
        assert gradient.target == pytest.approx(loss, rel=1e-4)
        assert list(gradient.norms.values()) == pytest.approx(list(map(np.linalg.norm, expected)), rel=1e-3, abs=1e-6)
        if gradient.tensors:
            np.testing.assert_allclose(next(iter(gradient.tensors.values())), expected[0], atol=1e-5)
    assert [update.iteration for update in log.updates] == list(range(1, steps + 1))
    assert [update.learning_rate for update in log.updates] == pytest.approx([0.05] * steps)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"run_eagerly": True},
        {"steps_per_execution": 3},
        {"jit_compile": True},
        {"steps_per_execution": 3, "jit_compile": True},
    ],
    ids=str,
)
def test_every_step_of_fit_has_the_gradients_computed_by_hand(options):
    if "steps_per_execution" in options and not FIT_ENDS_CALLS_CLEANLY:
        pytest.skip("see the test of a call that runs out of data")
    model = small_model()
    model.compile(keras.optimizers.SGD(0.05), "mse", **options)
    with tftrace.record(keep_gradients=[0, 8]) as log:
        model.fit(*regression_data(rows=56), batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert_matches_hand(log)
    assert [gradient.step for gradient in log.gradients if gradient.tensors] == [0, 8]


def _training_step():
    model, optimizer = small_model(), keras.optimizers.SGD(0.05)
    optimizer.build(model.trainable_variables)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    return step


def test_a_loop_over_a_dataset_inside_the_function():
    step, data = _training_step(), tf.data.Dataset.from_tensor_slices(regression_data(rows=56)).batch(8)

    @tf.function
    def epoch(limit):
        done = 0
        for x, y in data:
            if done == limit:
                break
            step(x, y)
            done += 1

    with tftrace.record() as log:
        epoch(tf.constant(100))
        epoch(tf.constant(3))
    assert_matches_hand(log, 10)
    assert "2 of 2 calls replayed" in str(log.explain_divergence())


@pytest.mark.parametrize("taps", [True, False])
def test_a_call_that_runs_out_of_data_is_said_to_lose_its_steps(taps):
    step, data = _training_step(), tf.data.Dataset.from_tensor_slices(regression_data(rows=40)).batch(8)
    one_step = tf.function(lambda batches: step(*next(batches)))
    three_steps = tf.function(lambda batches: [one_step(batches) for _ in range(3)])
    with tftrace.record(taps=taps) as log:
        for batches in (iter(data), iter(data)):
            three_steps(batches)
            with pytest.raises(tf.errors.OutOfRangeError):
                three_steps(batches)
    assert [gradient.target is not None for gradient in log.gradients] == [taps] * 6
    assert [update.step for update in log.updates] == list(range(6))
    report = log.explain_divergence()
    assert not report.diverged and any("ran out of data" in gap.reason for gap in report.unchecked)


def test_a_loop_inside_xla_counts_its_steps_and_keeps_the_last():
    step, (x, y) = _training_step(), regression_data(rows=56)

    @tf.function(jit_compile=True)
    def epoch(x, y):
        for index in tf.range(7):
            step(x[index], y[index])

    with tftrace.record() as log:
        epoch(x.reshape(7, 8, 4), y.reshape(7, 8, 1))
    assert len(log.updates) == 7
    assert [gradient.target for gradient in log.gradients] == [None] * 6 + [
        pytest.approx(list(by_hand(7))[-1][0], rel=1e-4)
    ]


@pytest.mark.parametrize("steps_per_execution", [1, 2 if FIT_ENDS_CALLS_CLEANLY else 3])
def test_without_taps_steps_are_counted_and_no_value_comes_out(steps_per_execution):
    with tftrace.record(taps=False) as log:
        fit(small_model(), steps_per_execution=steps_per_execution)
    assert len(log.updates) == 9
    assert {gradient.target for gradient in log.gradients} == {None}
    report = log.explain_divergence()
    assert any("taps=False" in gap.reason for gap in report.unchecked) and not report.diverged


@pytest.mark.parametrize(
    "mode", [lambda f: f, tf.function, tf.function(jit_compile=True)], ids=["eager", "graph", "xla"]
)
def test_sparse_missing_and_vector_gradients(mode):
    table, unused = tf.Variable(tf.ones((5, 2)), name="table"), tf.Variable(1.0, name="unused")

    def step(ids):
        with tf.GradientTape() as tape:
            rows = tf.reduce_sum(tf.gather(table, ids), axis=1)
        return tape.gradient(rows, [table, unused])[0].values

    with tftrace.record() as log:
        mode(step)(tf.constant([1, 1, 3]))
    (gradient,) = log.gradients
    assert (gradient.target, gradient.target_shape) == (6.0, (3,))
    assert gradient.norms == {"table": pytest.approx(10**0.5), "unused": None}
    assert [(source.sparse, source.missing) for source in gradient.site.sources] == [(True, False), (False, True)]
    assert gradient.tensors["table"][:, 0].tolist() == [0, 2, 0, 1, 0]


def test_a_schedule_and_a_loss_scaler_give_one_update_a_step():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    with tftrace.record() as log:
        fit(small_model(), optimizer=keras.optimizers.Adam(schedule, beta_1=0.8), epochs=1)
        fit(small_model(), optimizer=keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.25)), epochs=1)
    assert [update.learning_rate for update in log.updates] == pytest.approx([0.1, 0.05, 0.025, 0.25, 0.25, 0.25])
    assert [(u.optimizer.class_name, u.optimizer.scales_loss) for u in log.updates[2:4]] == [
        ("Adam", False),
        ("SGD", True),
    ]
    assert log.updates[0].optimizer.hyperparameters["beta_1"] == "0.8"


def test_a_trace_has_its_signature_captures_state_and_lines():
    weight, offset, config = tf.Variable(2.0, name="weight"), tf.ones(200), {"power": 2}

    @tf.function
    def predict(x, name):
        return {"y": x ** config["power"] * weight + offset[0]}

    with tftrace.record() as log:
        predict(X, "a")
        predict(X, "b")
        predict(X[:2], "a")
        predict(X, "a")
    first, second, third = log.traces
    assert first.inputs == {"x": "float32[3]", "name": "'a'"} and first.outputs == "float32[3]"
    assert (first.variables, first.tensors) == (("weight",), ("float32[200]",))
    assert first.definition.source.startswith("def predict") and second.call_site.source == 'predict(X, "b")'
    assert ('config["power"]', "2") in [(read.path, read.value) for read in first.reads]
    assert [(change.argument, change.how) for change in third.changes] == [("x", "shape")] and third.closest == first.id
    assert [call.trace for call in log.calls] == [first.id, second.id, third.id, first.id]
    assert [event.order for event in log.events] == sorted({event.order for event in log.events})


def test_calls_run_eagerly_are_marked():
    tf.config.run_functions_eagerly(True)
    try:
        with tftrace.record() as log:
            tf.function(tf.abs)(X)
    finally:
        tf.config.run_functions_eagerly(False)
    assert [(call.eager, call.trace) for call in log.calls] == [(True, None)]


def test_a_function_traced_before_the_block_is_replayed_and_listed():
    calls = []

    @tf.function
    def step(x):
        calls.append(1)
        return x * 2

    step(X)
    with tftrace.record() as log:
        step(X)
        step(X)
    report = log.explain_divergence()
    assert [finding.kind for finding in report.findings] == ["lost-side-effect"] and calls == [1]
    assert any("before the block" in gap.reason for gap in report.unchecked)


def test_a_second_block_still_gets_gradients_from_the_first_blocks_traces():
    with tftrace.record():
        model = fit(small_model(keras.layers.Dropout(0.2)), epochs=1)
    with tftrace.record() as log:
        model.fit(*regression_data(), batch_size=8, verbose=0)
    assert len(log.gradients) == 3 and all(gradient.norms for gradient in log.gradients)


def test_warn_speaks_once_at_the_users_line():
    config = {"gain": 1}

    @tf.function
    def step(x):
        return x * config["gain"]

    with warnings.catch_warnings(record=True) as caught, tftrace.record(warn=True):
        warnings.simplefilter("always")
        for config["gain"] in range(1, 5):
            step(X)
    (warning,) = [item for item in caught if item.category is tftrace.DivergenceWarning]
    assert (warning.filename, warning.lineno) == (__file__, line_of(step.python_function, "return x"))


def test_an_exception_passes_through_and_the_log_stays_usable():
    with pytest.raises(ZeroDivisionError), tftrace.record() as log:
        tf.function(tf.abs)(X)
        raise ZeroDivisionError("mine")
    (raised,) = of_type(log, "Raised")
    assert (raised.failure.message, raised.left_block, len(log.calls)) == ("mine", True, 1)


def test_threads_that_train_at_once_are_all_recorded():
    def train(step):
        for _ in range(5):
            step(*regression_data(rows=8))

    threads = [
        threading.Thread(target=train, args=(mode(_training_step()),))
        for mode in (tf.function, tf.function, lambda f: f)
    ]
    with tftrace.record() as log:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert len(log.updates) == len(log.gradients) == 15
    assert len({update.thread for update in log.updates}) == 3
    assert not log.explain_divergence().diverged


def test_a_streamed_log_equals_the_live_one_and_keeps_an_earlier_file(tmp_path):
    path = tmp_path / "run.tftrace"
    config = {"gain": 1}
    step = tf.function(lambda x: x * config["gain"])
    with tftrace.record(path) as log:
        for config["gain"] in (1, 2):
            step(X)
    assert log.explain_divergence().to_dict() == tftrace.load(path).explain_divergence().to_dict()
    earlier = path.read_bytes()
    with pytest.warns(UserWarning, match="exists and is kept"), tftrace.record(path) as later:
        step(X)
    assert path.read_bytes() == earlier and len(tftrace.load(later.path).calls) == 1


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ({"path": 3}, "path"),
        ({"taps": "no"}, "taps"),
        ({"watch": len}, "list"),
        ({"watch": ["dense"]}, "functions"),
        ({"memory_mb": 0}, "memory_mb"),
        ({"keep_gradients": -1}, "keep_gradients"),
        ({"omit": ["sorce"]}, "sorce"),
    ],
)
def test_a_wrong_argument_fails_at_once(arguments, word):
    with pytest.raises((TypeError, ValueError), match=word):
        tftrace.record(**arguments)
