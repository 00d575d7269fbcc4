"""Promise 3: explaining puts everything back."""

import csv
import gc
import logging
import os
import random
import signal
import subprocess
import sys

import pytest
from programs import X, assert_found, regression_data, small_model
from stack import keras, np, tf

import tftrace
from tftrace._replay.ops.runner import OpRunner


def train(pause):
    """Uses every kind of state, with faults that make a replay do a lot. Calls `pause` half way."""
    model, optimizer = (
        small_model(keras.layers.Dropout(0.3), keras.layers.BatchNormalization()),
        keras.optimizers.Adam(),
    )
    metric, generator, own_stream = keras.metrics.Mean(), tf.random.Generator.from_seed(1), np.random.default_rng(2)
    batches = iter(tf.data.Dataset.from_tensor_slices(regression_data()).shuffle(24).repeat().batch(8))
    config, history, totals = {"weight": 1.0}, [], np.zeros(2)

    @tf.function
    def step(iterator):
        x, y = next(iterator)
        with tf.GradientTape() as tape:
            noisy = x + tf.random.normal(tf.shape(x)) + generator.normal(tf.shape(x))
            loss = config["weight"] * tf.reduce_mean(tf.square(model(noisy, training=True) - y))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
        metric.update_state(loss)

    @tf.function
    def tally(x):
        history.append(len(history))
        totals[0] += 1
        return x

    @tf.function
    def jitter(x):
        tf.random.set_seed(9)
        return x + np.random.rand() + random.random() + own_stream.random() + tf.random.uniform(())

    @tf.function
    def reseeded(x):
        tf.random.set_seed(9)
        return x + tf.random.uniform(())

    seen = []
    for index in range(6):
        step(batches)
        seen += [tally(X), jitter(X), reseeded(X), tf.random.uniform([2]), tf.random.uniform([2], seed=9)]
        config["weight"] += 0.5
        index == 2 and pause()
    streams = [np.random.rand(), random.random(), own_stream.random(), generator.normal([2]), next(batches)[0]]
    counts = [function.experimental_get_tracing_count() for function in (step, tally, jitter, reseeded)]
    slots = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    state = [
        *model.get_weights(),
        *(slot.numpy() for slot in slots),
        metric.result(),
        history,
        totals,
        config["weight"],
    ]
    return [np.asarray(value).tobytes() for value in (*seen, *streams, counts, *state)]


@pytest.fixture(scope="module")
def never_recorded():
    # The first run in a process differs from later ones, recorded or not.
    train(lambda: None)
    return train(lambda: None)


def test_training_resumed_after_an_explanation_is_bit_identical(never_recorded):
    reports = []
    with tftrace.record() as log:
        assert train(lambda: reports.append(log.explain_divergence())) == never_recorded
    kinds = {finding.kind for finding in reports[0].findings if finding.confirmed}
    assert kinds == {"stale-state", "lost-side-effect", "frozen-value", "random-seed"}
    assert len(log.updates) == 6


@pytest.mark.parametrize("after_ops", [3, 150, 300])
def test_ctrl_c_at_any_point_puts_everything_back(never_recorded, after_ops, monkeypatch):
    run, count = OpRunner.run, iter(range(10**9))

    def run_then_interrupt(*args):
        if next(count) == after_ops:
            signal.raise_signal(signal.SIGINT)
        return run(*args)

    def pause():
        with pytest.raises(KeyboardInterrupt):
            log.explain_divergence()

    run_then_interrupt.__code__ = run_then_interrupt.__code__.replace(co_filename="<frozen terminal>")
    monkeypatch.setattr(OpRunner, "run", run_then_interrupt)
    with tftrace.record() as log:
        assert train(pause) == never_recorded
    assert any("interrupted" in gap.reason for gap in log.explain_divergence(replay=False).unchecked)


def test_what_the_time_budget_left_out_is_unchecked():
    with tftrace.record() as log:
        tf.function(lambda x: x + 1)(X)
    assert any("time budget" in gap.reason for gap in log.explain_divergence(time_budget=1e-9).unchecked)


def _ways_out(folder, file):
    writer, logger = csv.writer(file), logging.getLogger("tftrace-test")
    logger.handlers = [logging.StreamHandler(file)]
    summaries = tf.summary.create_file_writer(str(folder / "summaries"))

    def with_gfile():
        with tf.io.gfile.GFile(str(folder / "gfile"), "a") as out:
            out.write("x")

    def with_summary():
        with summaries.as_default():
            tf.summary.write("value", 1.0, step=0)
        summaries.flush()

    return {
        "open file": lambda: file.write("x"),
        "print to a file": lambda: print("x", file=file),
        "csv": lambda: writer.writerow("x"),
        "logging": lambda: logger.error("x"),
        "pathlib": lambda: (folder / str(len(os.listdir(folder)))).write_text("x"),
        "subprocess": lambda: subprocess.run(
            [sys.executable, "-c", f"open({str(folder / 'child')!r}, 'a').write('x')"], check=True
        ),
        "gfile": with_gfile,
        "write_file": lambda: tf.io.write_file(str(folder / "op"), tf.strings.as_string(tf.timestamp())),
        "tf.print": lambda: tf.print("x", output_stream=f"file://{folder / 'printed'}"),
        "summary": with_summary,
        "py_function": lambda: tf.py_function(lambda: file.write("x"), [], tf.int32),
    }


@pytest.mark.parametrize(
    "way",
    [
        "open file",
        "print to a file",
        "csv",
        "logging",
        "pathlib",
        "subprocess",
        "gfile",
        "write_file",
        "tf.print",
        "summary",
        "py_function",
    ],
)
def test_nothing_is_written_twice(way, tmp_path, capfd):
    with open(tmp_path / "open", "w", buffering=1) as file:
        write = _ways_out(tmp_path, file)[way]

        @tf.function
        def step(x):
            print("tracing")
            write()
            return x + 1

        def on_disk():
            file.flush()
            return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

        empty = on_disk()
        with tftrace.record() as log:
            step(X), step(X)
        written = on_disk()
        capfd.readouterr()
        log.explain_divergence()
        assert on_disk() == written != empty
        assert capfd.readouterr() == ("", "")


def test_a_generator_and_a_mutable_table_are_left_where_they_were():
    numbers, table = (float(n) for n in range(9)), tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0)
    scale = tf.function(lambda x: x * next(numbers))  # here
    count = tf.function(lambda key: table.insert(key, table.lookup(key) + 1) and None)
    with tftrace.record() as log:
        for _ in range(2):
            scale(X), count(tf.constant(1))
    report = log.explain_divergence()
    assert_found(report, "frozen-value", "next(numbers)")
    assert (next(numbers), int(table.lookup(tf.constant(1)))) == (1.0, 2)


def test_a_garbage_collection_as_the_replay_begins_does_not_let_it_run_for_real():
    count = tf.Variable(0)
    with tftrace.record() as log:
        tf.function(lambda: count.assign_add(1))()

    def collect_between_the_callbacks(frame, event, _):
        if event == "c_return" and frame.f_code.co_name == "followed":
            sys.setprofile(None)
            gc.collect()

    gc.disable()
    sys.setprofile(collect_between_the_callbacks)
    try:
        report = log.explain_divergence()
    finally:
        sys.setprofile(None)
        gc.enable()
    assert (int(count), report.verdict) == (1, "agree")
