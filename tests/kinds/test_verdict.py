"""`agree` needs every function of the user's to have been compared."""

import contextlib

import pytest
from programs import X
from stack import tf

import tftrace

helper = tf.function(lambda x: x + 1)


def recorded(*calls):
    with tftrace.record() as log:
        for call in calls:
            with contextlib.suppress(tf.errors.OpError):
                call()
    return log


def test_a_replayed_helper_does_not_speak_for_a_step_that_was_not():
    queue = tf.queue.FIFOQueue(4, tf.float32)

    @tf.function
    def train_step(x):
        queue.enqueue(x[0])

    report = recorded(lambda: helper(X), lambda: train_step(X)).explain_divergence()
    assert (report.verdict, report.diverged, report.to_dict()["verdict"]) == ("inconclusive", False, "inconclusive")
    assert str(report).startswith("Could not tell whether graph and eager agree. A divergence could hide in train_step")
    assert 'class="doubt"' in report._repr_html_()


@pytest.mark.parametrize(
    ("options", "verdict", "advice"),
    [
        ({"replay": False}, "inconclusive", "replay on"),
        ({"time_budget": 1e-9}, "inconclusive", "time_budget"),
        ({}, "agree", ""),
    ],
)
def test_the_headline_says_what_to_do(options, verdict, advice):
    report = recorded(lambda: tf.function(lambda x: x * 2)(X)).explain_divergence(**options)
    assert report.verdict == verdict and advice in report.to_dict()["headline"]


def test_a_call_that_raised_counts_only_if_a_replay_raises_too():
    look_up = tf.function(lambda ids: tf.gather(X, ids))
    assert recorded(lambda: look_up(tf.constant(7))).explain_divergence().verdict == "agree"

    calls = tf.Variable(0)
    # A call that is kept only after it has raised has the variables that it left.
    count = tf.function(lambda: (tf.debugging.assert_none_equal(calls.assign_add(1), 40), X)[1])
    report = recorded(lambda: [count() for _ in range(40)]).explain_divergence()
    assert report.verdict == "inconclusive" and "no replay raised it again" in report.to_dict()["headline"]


def test_sampling_some_traces_of_a_function_is_no_obstacle():
    scale = tf.function(lambda x, factor: x * factor)
    report = recorded(lambda: [scale(X, factor) for factor in range(10)]).explain_divergence()
    assert report.verdict == "agree" and "8 of its 10 traces" in str(report)


def test_a_silenced_divergence_does_not_hide_what_is_open():
    config = {"gain": 1.0}
    amplify = tf.function(lambda x: x * config["gain"])
    log = recorded(lambda: amplify(X), lambda: config.update(gain=2.0), lambda: amplify(X))
    assert log.explain_divergence(replay=False).verdict == "diverge"
    assert log.explain_divergence(replay=False, ignore=["stale-state"]).verdict == "inconclusive"
    assert log.explain_divergence(ignore=["stale-state"]).verdict == "agree"


def test_a_block_in_which_nothing_ran_does_not_agree():
    assert recorded().explain_divergence().verdict == "inconclusive"


def test_a_compiler_fault_after_a_loop_over_a_dataset_is_found():
    @tf.function
    def epoch(data):
        total = 0.0
        for x in data:
            total += x
        return (total + 1e8) - 1e8

    report = recorded(lambda: epoch(tf.data.Dataset.from_tensor_slices(X))).explain_divergence()
    assert [(finding.kind, finding.confirmed) for finding in report.findings] == [("graph-rewrite", True)]


def test_a_tf_function_around_an_op_of_tensorflows_is_the_users():
    look_up = tf.function(tf.gather, jit_compile=True)
    assert recorded(lambda: look_up(X, tf.constant([1]))).explain_divergence().verdict == "agree"
    assert recorded(lambda: look_up(X, tf.constant([7, 8]))).explain_divergence().findings[0].kind == "xla"
