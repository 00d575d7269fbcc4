"""With everything omitted, nothing that a program has planted reaches the file, whatever the kind of finding."""

import base64
import contextlib
import json
import random
import re

import pytest
from programs import fit, small_model
from stack import keras, np, tf

import tftrace

TEXT, NUMBER = "Jane Roe", 7312.5
X = tf.constant([NUMBER, 1.0])


def error_that_quotes_a_value():
    tf.function(lambda text: float(text.numpy()) if tf.executing_eagerly() else 1.0)(tf.constant(TEXT))


def trace_error():
    tf.function(lambda x, name: {}[name] if not tf.executing_eagerly() else x)(X, TEXT)


def stale_state():
    prices, name = {TEXT: NUMBER}, TEXT
    step = tf.function(lambda x: {name: x * prices[name]})
    for prices[name] in (NUMBER, 2.0):
        step(X)


def lost_side_effect():
    seen, name = {TEXT: NUMBER}, TEXT

    @tf.function
    def step(x):
        seen[name] += 1
        return x

    step(X), step(X)


def frozen_value():
    chances, name = {TEXT: random.Random(0)}, TEXT
    step = tf.function(lambda x: x + chances[name].random())
    step(X), step(X)


def control_flow():
    @tf.function
    def step(x):
        marks = []
        for _ in tf.range(4):
            marks.append(TEXT)
        return x * len(marks)

    step(X)


def mode_dependent_path():
    tf.function(lambda x: tf.constant(TEXT if tf.executing_eagerly() else "Jane Roe, traced"))(X)


def random_seed():
    tf.function(lambda: [NUMBER + 0.01 * tf.random.uniform([2], seed=4) for _ in range(2)])()


def pruned_op():
    tf.function(lambda text: (tf.strings.to_number(text), X)[1])(tf.constant(TEXT))


def graph_rewrite():
    tf.function(lambda x: tf.exp(x) - 1)(X * 1e-12)


def xla():
    tf.function(lambda ids: tf.gather(X, ids), jit_compile=True)(tf.constant(7312))


def retracing():
    step = tf.function(lambda table, name: table[name])
    for index in range(8):
        step({f"{TEXT} {index}": X}, f"{TEXT} {index}")


def non_finite():
    weights = tf.Variable(X)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sqrt(-weights))
    tape.gradient(loss, weights)


def wrong_gradient():
    logits = tf.Variable([[0.0, 1.0]])
    with tf.GradientTape() as tape:
        loss = tf.nn.softmax_cross_entropy_with_logits([[NUMBER, 0.0]], logits)
    tape.gradient(loss, logits)


def file_name():
    tf.function(lambda: open(f"/no/such/file of {TEXT}", "w") if tf.executing_eagerly() else None)()  # noqa: SIM115


def layer_constants():
    constant = keras.layers.Dense(2, bias_initializer=keras.initializers.Constant(NUMBER))
    fit(small_model(constant, keras.layers.Normalization(None, NUMBER, 1.0)), epochs=1)


def inference():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(NUMBER), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=[keras.metrics.BinaryAccuracy(threshold=NUMBER)])
    model.evaluate(X[None], X[None, :1], verbose=0)
    model(X[None]) * 2
    tf.function(lambda rows, scale: rows * scale)(X[None], tf.constant(NUMBER))


def watched():
    tftrace.watch("values", (X, tf.constant(TEXT)))


def markers_in(path):
    found = set()

    def decoded(record):
        data = base64.b64decode(record.get("base64", ""))
        found.update(marker for marker in (TEXT.encode(), np.float32(NUMBER).tobytes()) if marker in data)
        return record

    for line in path.read_text().splitlines():
        # A whole number, such as the id of a tensor, may have the same digits by chance.
        shown = json.dumps(json.loads(line, object_hook=decoded, parse_int=lambda _: 0))
        patterns = (TEXT, "7312", r"7\.31\d*e-09")
        found.update(marker for marker in patterns if re.search(rf"(?<![\w./-]){marker}(?!\w)", shown))
    return found


@pytest.mark.parametrize(
    "program",
    [
        *(error_that_quotes_a_value, trace_error, stale_state, lost_side_effect, frozen_value, control_flow),
        *(mode_dependent_path, random_seed, pruned_op, graph_rewrite, xla, retracing, non_finite, wrong_gradient),
        *(file_name, layer_constants, inference, watched),
    ],
)
def test_no_marker_reaches_the_file(program, tmp_path):
    with contextlib.suppress(KeyError), tftrace.record(tmp_path / "omitted", omit=["source", "data", "weights"]) as log:
        program()
    log.explain_divergence()
    log.save(tmp_path / "whole")
    assert markers_in(tmp_path / "whole") and not markers_in(log.path)
