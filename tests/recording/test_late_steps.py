"""Past the first steps, most calls take a short way through the recorder. It must miss nothing."""

import threading
import time

import pytest
from programs import assert_found, explained
from stack import keras, loud, np, tf

import tftrace
from tftrace._capture.calls.keeping import CallKeeper
from tftrace._graphs import eager_program
from tftrace._log.events import Occasion, SavedCall

STEPS, LATE = 300, 277


class Training:
    def __init__(self):
        self.weight, self.gain, optimizer = tf.Variable(1.0, name="weight"), 1.0, keras.optimizers.SGD(1e-3)

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = self.weight * self.gain * tf.sqrt(x)  # here
            optimizer.apply_gradients([(tape.gradient(loss, self.weight), self.weight)])

        self.step = step

    def run(self, steps, x=4.0):
        for _ in range(steps):
            self.step(tf.constant(x))


@pytest.fixture
def looks(monkeypatch):
    """Gets an item for each call that is not routine."""
    look, found = CallKeeper._look_closely, []
    monkeypatch.setattr(CallKeeper, "_look_closely", lambda *args: found.append(look(*args)))
    return found


@pytest.mark.parametrize("streamed", [False, True])
def test_every_step_has_its_numbers_and_a_chosen_one_its_tensors(looks, streamed, tmp_path):
    with tftrace.record(tmp_path / "log" if streamed else None, keep_gradients=[LATE]) as log:
        Training().run(STEPS)
    assert len(looks) < STEPS / 3
    assert [gradient.target for gradient in log.gradients] == pytest.approx(2 - 0.004 * np.arange(STEPS), abs=1e-4)
    assert [update.iteration for update in log.updates] == list(range(1, STEPS + 1))
    assert {gradient.step: gradient.tensors for gradient in log.gradients if gradient.tensors} == {LATE: {"weight": 2}}
    assert not loud(log.explain_divergence())


def test_a_change_is_seen_at_its_step():
    training = Training()
    with tftrace.record() as log:
        training.run(LATE)
        training.gain = 2.0
        training.run(1)
        training.gain = 1.0
        training.run(5)
    report = log.explain_divergence()
    assert_found(report, "stale-state", "self.gain")
    assert report.findings[0].step == LATE


def test_a_nan_is_found_at_its_step():
    training = Training()
    with tftrace.record() as log:
        training.run(LATE)
        training.run(1, x=-1.0)
        training.run(100)
    report = log.explain_divergence()
    assert_found(report, "non-finite", "Sqrt")
    assert report.findings[0].step == LATE


def test_a_section_is_recorded_in_detail_from_its_first_step():
    training = Training()
    with tftrace.record() as log:
        training.run(LATE, x=[4.0, 4.0])
        with log.section("late"):
            training.run(3, x=[4.0, 4.0])
    assert [event.step for event in log["late"].events if type(event).__name__ == "Batch"] == [LATE, LATE + 1, LATE + 2]


def once_on_disk(path, is_there):
    """The file of a program that has stalled. Reading the live log would make it catch up."""
    for _ in range(600):
        on_disk = tftrace.load(path)
        if is_there(on_disk):
            return on_disk
        time.sleep(0.1)
    pytest.fail("the file never caught up")


def test_the_last_steps_before_a_stall_reach_the_file(tmp_path):
    with tftrace.record(tmp_path / "log") as log:
        Training().run(STEPS)
        on_disk = once_on_disk(log.path, lambda found: len(found.updates) == STEPS)
    assert [gradient.target for gradient in on_disk.gradients] == [gradient.target for gradient in log.gradients]
    assert {event.thread for event in (*on_disk.calls, *on_disk.updates)} == {threading.get_ident()}


def test_a_nan_in_the_last_step_before_a_stall_is_saved(tmp_path):
    def has_run_up(found):
        return any(isinstance(event, SavedCall) and event.occasion is Occasion.NON_FINITE for event in found.events)

    training = Training()
    with tftrace.record(tmp_path / "log") as log:
        training.run(LATE)
        training.run(1, x=-1.0)
        assert np.isnan(once_on_disk(log.path, has_run_up).gradients[LATE].target)


def test_a_change_is_seen_at_its_call_in_inference(looks):
    settings = {"gain": 1.0}

    @tf.function
    def serve(x):
        return x * settings["gain"]  # here

    with tftrace.record() as log:
        for call in range(LATE + 1):
            settings["gain"] = 2.0 if call == LATE else settings["gain"]
            serve(tf.fill([2, 2], float(call)))
    assert len(looks) < 50 and len(log.calls) == LATE + 1
    assert_found(log.explain_divergence(), "stale-state", "gain")


@pytest.mark.parametrize("batches", [2, 200])
def test_a_long_predict_still_shows_where_it_cut_a_gradient(batches, monkeypatch):
    outline, noted = eager_program.without_values, []
    monkeypatch.setattr(eager_program, "without_values", lambda op: noted.append(op.type) or outline(op))

    def program():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        predicted = model.predict(np.ones((batches, 3), "float32"), batch_size=1, verbose=0)  # here
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(predicted))
        tape.gradient(loss, model.trainable_variables)

    assert_found(explained(program), "missing-gradient", "NumPy", confirmed=False)
    assert len(noted) < 300


def rows_of_each_step(batches):
    model, optimizer = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)]), keras.optimizers.SGD(1e-3)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x)))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    with tftrace.record() as log:
        for batch in batches:
            step(batch)
    return {event.step: event.columns[0].rows.tolist() for event in log.events if type(event).__name__ == "Batch"}


def test_a_feed_that_fills_one_array_again_has_each_batch_recorded_as_it_was(looks):
    data = np.random.default_rng(0).normal(size=(STEPS, 4, 8)).astype("float32")
    # TensorFlow shares the memory of an array only if it is aligned so.
    memory = np.empty(64, "float32")
    shared = memory[-memory.ctypes.data % 64 // 4 :][:32].reshape(4, 8)

    def refilled():
        for shared[:] in data:
            yield shared

    fresh = rows_of_each_step(data)
    assert list(fresh) == list(range(STEPS)) and len(looks) < STEPS / 3
    assert rows_of_each_step(refilled()) == fresh
