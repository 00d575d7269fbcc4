"""Past the first steps, most calls take a short way through the recorder. It must miss nothing."""

import pytest
from programs import assert_found
from stack import keras, loud, np, tf

import tftrace
from tftrace._capture.calls import CallRecorder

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


def test_every_step_has_its_numbers_and_a_chosen_one_its_tensors(monkeypatch):
    look, looks = CallRecorder._look_closely, []
    monkeypatch.setattr(CallRecorder, "_look_closely", lambda *args: looks.append(look(*args)))
    with tftrace.record(keep_gradients=[LATE]) as log:
        Training().run(STEPS)
    assert len(looks) < STEPS * 2 / 3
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
