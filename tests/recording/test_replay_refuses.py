"""A replay does only what it knows to be harmless or can undo."""

import functools
import sys
import threading

import effects
import pytest
from programs import X, assert_found, assert_quiet, explained, recorded, small_model, unchecked
from stack import keras, np, tf

from tftrace._compat import internals
from tftrace._replay.experiments import frozen_value


@pytest.fixture(autouse=True)
def few_runs_for_an_idle_draw(monkeypatch):
    """No draw in these programs reaches a result, which two hundred runs would show no better than twelve."""
    monkeypatch.setattr(frozen_value, "_MOST_RUNS", 12)


@pytest.mark.parametrize("seed", range(len(effects.ACTS)), ids=list(effects.ACTS))
def test_a_sample_of_generated_programs_is_not_harmed(seed):
    alone = {"place": "traced code", "stop": None, "company": "nothing"}
    assert effects.harms_of(**effects.choices_for(seed) | alone) == []


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_a_sample_of_generated_programs_is_not_harmed_by_a_stop(seed):
    assert effects.harms_of(**effects.choices_for(seed)) == []


def test_the_generated_programs_notice_a_replay_that_is_not_screened(monkeypatch):
    monkeypatch.setattr("tftrace._replay.sandbox.frames.ScreenedFrame.on_line", lambda *_: None)
    assert effects.harms_of("descriptor") and effects.harms_of("600 objects")


def test_a_refusal_is_reported_with_its_line():
    signal = threading.Event()

    @tf.function
    def step(x):
        if tf.executing_eagerly():
            signal.set()
        return x

    report = explained(step, X)
    assert report.verdict == "inconclusive" and not signal.is_set()
    assert "it calls set of threading" in unchecked(report) and report.unchecked[0].location.source == "signal.set()"


def test_an_op_with_an_unknown_effect_is_not_run():
    size = functools.partial(tf.raw_ops.StageSize, dtypes=[tf.float32], shared_name="refused")
    log = recorded(tf.function(lambda x: tf.raw_ops.Stage(values=[x], shared_name="refused") and None), X)
    assert "its op Stage" in unchecked(log.explain_divergence()) and int(size()) == 1


def test_a_lock_that_the_caller_holds_is_not_waited_for():
    lock = threading.Lock()

    @tf.function
    def step(x):
        with lock:
            return x + 1

    log = recorded(step, X)
    with lock:
        assert "it would wait for a lock" in unchecked(log.explain_divergence())


def test_what_a_replay_builds_for_a_cache_stays_whole():
    @functools.cache
    def table(is_eager):
        rows, values = {}, np.zeros(3, "f4")
        for index in range(3):
            rows.setdefault("all", []).append(index)
            values[index] = index
        return rows, values

    assert_quiet(tf.function(lambda x: x * table(tf.executing_eagerly())[1]), X)
    assert table(True)[0] == {"all": [0, 1, 2]} and table(True)[1].tolist() == [0, 1, 2]


def test_reading_files_and_printing_keep_the_verdict(tmp_path, capfd):
    np.save(tmp_path / "scale.npy", np.float32(2))
    (tmp_path / "shift").write_text("3")
    console = sys.stderr

    @tf.function
    def step(x):
        console.write("tracing\n")
        with open(tmp_path / "shift") as file, tf.io.gfile.GFile(str(tmp_path / "shift")) as again:
            return x * np.load(tmp_path / "scale.npy") + float(file.read()) + float(again.read())

    assert_quiet(step, X)
    assert capfd.readouterr().err.count("tracing") == 1


def test_weights_that_a_py_function_saves_are_not_saved_again(tmp_path):
    model, optimizer, path = small_model(), keras.optimizers.SGD(0.1), tmp_path / "last.weights.h5"

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
        tf.py_function(lambda: model.save_weights(path), [], [])

    log = recorded(lambda: [step(tf.ones([2, 4])) for _ in range(3)])
    saved = path.read_bytes()
    assert log.explain_divergence().verdict == "agree" and path.read_bytes() == saved


def test_weights_that_traced_code_saves_are_not_saved_again(tmp_path):
    model, path = small_model(), tmp_path / "last.weights.h5"
    log = recorded(tf.function(lambda: model.save_weights(path) if tf.executing_eagerly() else None))
    assert log.explain_divergence().verdict == "inconclusive" and not path.exists()


@pytest.mark.parametrize("wrap", [tf.py_function, tf.numpy_function])
def test_what_python_answered_is_played_back(wrap, tmp_path):
    numbers, config = iter(np.arange(1, 99, dtype="f4")), {"gain": 1.0}
    with open(tmp_path / "log", "wb", buffering=0) as file:

        @tf.function
        def step(x):
            first = wrap(lambda: next(numbers), [], tf.float32)
            second = wrap(lambda: next(numbers), [], tf.float32)
            wrap(file.write, [x], tf.int64)
            return (first - 2 * second) * x * config["gain"]  # here

        assert_quiet(lambda: [step(X) for _ in range(3)])
        step = tf.function(step.python_function)
        assert_found(explained(lambda: [step(X) for config["gain"] in (1.0, 2.0)]), "stale-state")
    assert next(numbers) == 11 and (tmp_path / "log").stat().st_size == 5 * 12


def test_a_python_call_that_gets_another_input_is_a_divergence():
    sent, config = [], {"gain": 1.0}

    @tf.function
    def step(x):
        tf.py_function(sent.append, [x * config["gain"]], [])  # here

    assert_found(explained(lambda: [step(X) for config["gain"] in (1.0, 2.0)]), "stale-state")
    assert len(sent) == 2


def test_a_gradient_through_a_py_function_is_played_back(tmp_path):
    weights = tf.Variable(X)

    def square(x):
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        return x * x

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.py_function(square, [weights * 2], tf.float32))
        weights.assign_sub(0.01 * tape.gradient(loss, weights))

    assert_quiet(lambda: (step(), step()))
    assert (tmp_path / "runs").read_text() == "xx"


def test_a_py_function_of_a_pipeline_is_played_back(tmp_path):
    def load(index):
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        return np.float32(index)

    assert_quiet(lambda: list(tf.data.Dataset.range(4).map(lambda i: 2 * tf.numpy_function(load, [i], tf.float32))))
    assert (tmp_path / "runs").read_text() == "xxxx"


def test_an_iterator_that_a_line_names_and_does_not_reach_is_no_alarm():
    items, config = iter([1.0, 2.0, 3.0]), {"ready": True}

    def step(x):
        return x * (2.0 if config["ready"] else next(items))  # here

    assert_quiet(lambda compiled: (compiled(X), compiled(X)), tf.function(step))
    config["ready"] = False
    assert_found(explained(lambda compiled: (compiled(X), compiled(X)), tf.function(step)), "frozen-value")
    assert next(items) == 2.0


@pytest.mark.parametrize("act", ["memmap", "list"])
def test_a_finally_block_is_screened_wherever_the_stop_came(act):
    options = {"setting": "in finally", "autograph": False, "stop": "time"}
    assert [effects.harms_of(act, **options, after_checks=checks) for checks in range(6, 18)] == [[]] * 12


def test_a_progress_bar_does_not_redraw(capfd):
    draw = sys.stderr.write
    log = recorded(tf.function(lambda x: (draw("50%"), x)[1]), X)
    capfd.readouterr()
    assert "console" in unchecked(log.explain_divergence()) and capfd.readouterr().err == ""


@pytest.mark.parametrize("autograph", [False, True])
def test_a_stop_leaves_every_with_block_whatever_its_last_line_would_do(tmp_path, autograph):
    def step(x):
        with tf.GradientTape(), tf.name_scope("outer"), tf.GradientTape():
            (tmp_path / "first").write_text("x")
            (tmp_path / "last").write_text("x")
        return x

    log = recorded(tf.function(step, autograph=autograph), X)
    (tmp_path / "first").unlink()
    log.explain_divergence()
    assert not internals.under_tape() and tf.get_current_name_scope() == "" and not (tmp_path / "first").exists()
