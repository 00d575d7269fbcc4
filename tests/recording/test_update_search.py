"""Comparing two updates foresees where the second pass has its gradients. That spares runs, and changes no report."""

import pytest
from programs import X
from stack import keras, tf

import tftrace
from tftrace._replay.same_step.comparison import _Comparison
from tftrace._replay.same_step.step_run import RunnableStep, StepRun


def recorded(start, momentum, square):
    weights, optimizer = tf.Variable([start, 0.7, 1.1], name="weights"), keras.optimizers.SGD(0.01, momentum)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(square(x * weights))
        optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])

    with tftrace.record() as log:
        for _ in range(3):
            step(tf.stack([X, X * 0.3]))
    return log


@pytest.mark.parametrize("momentum", [0.9, 0.5])
def test_the_report_is_the_same_whether_or_not_the_gradients_were_foreseen(momentum, monkeypatch):
    def explained():
        runs.clear()
        reference = recorded(0.3, 0.9, tf.square)
        # Its gradients round otherwise.
        report = recorded(0.4, momentum, lambda value: (value * 7) * (value / 7)).explain_divergence(reference)
        return [(finding.kind, finding.message, finding.proof) for finding in report.findings], len(runs)

    runs, run = [], RunnableStep.run
    monkeypatch.setattr(RunnableStep, "run", lambda *args, **kwargs: runs.append(1) or run(*args, **kwargs))
    foreseen, fewest = explained()
    monkeypatch.setattr(StepRun, "in_next_pass", lambda self, port: port)
    mistaken, most = explained()
    monkeypatch.setattr(_Comparison, "_run_with_foreseen_gradients", lambda self: False)
    plain, usual = explained()
    assert foreseen == mistaken == plain
    assert any(kind != "initial-weights" for kind, _, _ in plain) == (momentum != 0.9)
    assert fewest < usual < most
