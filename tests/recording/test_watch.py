import pytest
from programs import X, fit, regression_data, small_model
from stack import FIT_ENDS_CALLS_CLEANLY, keras, np, tf

import tftrace

COMPILE_OPTIONS = [
    {},
    {"run_eagerly": True},
    {"steps_per_execution": 2},
    {"steps_per_execution": 2, "jit_compile": True},
]


def masked_loss(labels, prediction):
    mask = tf.cast(labels > 0, tf.float32)
    errors = tf.square(labels - prediction)
    errors = errors * mask
    return tf.reduce_sum(errors) / tf.maximum(tf.reduce_sum(mask), 1.0)


@pytest.mark.parametrize("options", COMPILE_OPTIONS, ids=str)
def test_the_locals_of_a_masked_loss_under_fit_equal_numpy(options):
    if "steps_per_execution" in options and not FIT_ENDS_CALLS_CLEANLY:
        pytest.skip("the third step gives no values")
    x, y = regression_data()
    model = small_model()
    plain = fit(small_model(), masked_loss, epochs=1, **options).get_weights()
    with tftrace.record(watch=[masked_loss, model]) as log:
        fit(model, masked_loss, epochs=1, **options)
    first, last = (layer.name for layer in model.layers)
    for step in range(3):
        rows = slice(step * 8, step * 8 + 8)
        w1, b1, w2, b2 = (log.values(f"{layer}/{name}")[step] for layer in (first, last) for name in ("kernel", "bias"))
        hidden = np.tanh(x[rows] @ w1 + b1)
        mask = (y[rows] > 0).astype("float32")
        np.testing.assert_array_equal(log.values("masked_loss.labels")[step], y[rows])
        np.testing.assert_array_equal(log.values("masked_loss.mask")[step], mask)
        np.testing.assert_allclose(log.values(first)[step], hidden, atol=1e-5)
        np.testing.assert_allclose(
            log.values("masked_loss.errors")[step], (y[rows] - hidden @ w2 - b2) ** 2 * mask, atol=1e-5
        )
    moved = log.values(f"{last}/bias")[0] - 0.01 * log.values(f"{last}/bias.gradient")[0]
    np.testing.assert_allclose(log.values(f"{last}/bias")[1], moved, atol=1e-7)
    for recorded, expected in zip(model.get_weights(), plain):
        np.testing.assert_allclose(recorded, expected, atol=1e-7)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_inside_branches_loops_and_nested_functions(jit_compile):
    inner = tf.function(lambda x: tftrace.watch("inner", x + 1))

    @tf.function(jit_compile=jit_compile)
    def step(x, rounds):
        if tf.reduce_sum(x) > 0:
            x = tftrace.watch("taken", x * 2)
        else:
            x = tftrace.watch("not taken", x * 3)
        for _ in tf.range(rounds):
            x = tftrace.watch("round", inner(x))
        return x

    with tftrace.record() as log:
        result = step(X, tf.constant(2000))
    assert log.values("taken")[0].tolist() == [2, -4, 6]
    assert log.values("round")[0].tolist() == log.values("inner")[0].tolist() == result.numpy().tolist()
    with pytest.raises(KeyError, match="known names: inner, round, taken"):
        log.values("not taken")


def test_under_a_tape_outside_the_function():
    weight = tf.Variable(2.0)
    step = tf.function(lambda x: tf.reduce_sum(tftrace.watch("scaled", x * weight)))
    with tftrace.record() as log:
        with tf.GradientTape() as tape:
            loss = step(X)
        assert tape.gradient(loss, weight) == 2
    assert log.values("scaled")[0].tolist() == [2, -4, 6]


@pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_sparse_ragged_text_and_structures_survive_saving(mode, tmp_path):
    def step(x, text):
        tftrace.watch("sparse", tf.sparse.from_dense(tf.nn.relu(x)))
        tftrace.watch("ragged", tf.RaggedTensor.from_row_lengths(x, [2, 1]))
        tftrace.watch("both", {"text": text, "narrow": tf.cast(x, tf.bfloat16)})
        tftrace.watch("constant", X)

    with tftrace.record() as live:
        mode(step)(X, tf.constant(["a", "bc"]))
    live.save(tmp_path / "log")
    for log in (live, tftrace.load(tmp_path / "log")):
        assert log.values("sparse")[0].tolist() == [1, 0, 3]
        assert [row.tolist() for row in log.values("ragged")[0]] == [[1, -2], [3]]
        assert log.values("both.text")[0].tolist() == [b"a", b"bc"]
        assert log.values("both.narrow")[0].astype(float).tolist() == log.values("constant")[0].tolist() == [1, -2, 3]


def test_past_the_budget_the_first_and_latest_values_stay():
    weight, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0)

    @tf.function
    def step():
        tftrace.watch("wide", tf.fill([16_000], weight))
        optimizer.apply_gradients([(tf.constant(-1.0), weight)])

    with tftrace.record(memory_mb=8) as log:
        for _ in range(60):
            step()
    values = log.values("wide")
    assert {0, 1, 58, 59} <= set(values) and 30 not in values and sum(v.nbytes for v in values.values()) <= 1 << 20
    summaries = [event.summary.mean for event in log.events if type(event).__name__ == "Value"]
    assert summaries == list(range(60))
    assert any(gap.subject == "watched arrays" for gap in log.explain_divergence(replay=False).unchecked)


def test_outside_a_block_watch_does_nothing_and_a_function_that_never_ran_says_so():
    assert tftrace.watch("x", X) is X
    with tftrace.record(watch=[masked_loss]) as log:
        pass
    with pytest.raises(KeyError, match="never ran"):
        log.values("masked_loss.mask")
