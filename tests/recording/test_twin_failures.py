"""A tap never makes the user's step raise, and a twin that cannot run gives way to the user's graph."""

import pytest
from programs import X
from stack import tf

import tftrace
from tftrace._graphs.editor import Editor
from tftrace._graphs.twin import building

SINGULAR = tf.zeros([2, 2])
REJECTING = {
    "inverse": lambda matrix, text: tf.reduce_sum(tf.linalg.inv(matrix)),
    "parse": lambda matrix, text: tf.strings.to_number(text),
    "whole division": lambda matrix, text: tf.cast(1 // tf.cast(matrix[0, 0], tf.int32), tf.float32),
    "reshape": lambda matrix, text: tf.reduce_sum(tf.reshape(matrix, [7])),
}
SIGNATURE = [tf.TensorSpec([None, None]), tf.TensorSpec([], tf.string)]


def gaps_of(log):
    return " ".join(gap.reason for gap in log.explain_divergence(replay=False).unchecked)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("term", REJECTING)
def test_a_loss_term_that_the_graph_leaves_out_is_not_run(term, nested):
    weights = tf.Variable(X)

    def update(matrix, text):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights * X) + REJECTING[term](matrix, text)
        weights.assign_sub(tape.gradient(loss, weights))
        return loss

    inner = tf.function(update) if nested else update
    step = tf.function(lambda matrix, text: (inner(matrix, text), None)[1], input_signature=SIGNATURE)
    with tftrace.record() as log:
        step(SINGULAR, "no number")
    (gradient,) = log.gradients
    assert weights.numpy().tolist() == [0, 0, 0] and "could raise" in gaps_of(log)
    assert gradient.target is None and list(gradient.norms.values()) == [pytest.approx(14**0.5)]


@pytest.mark.parametrize("term", REJECTING)
def test_a_watched_value_that_the_graph_leaves_out_is_computed_apart(term):
    @tf.function(input_signature=SIGNATURE)
    def step(matrix, text):
        tftrace.watch("term", REJECTING[term](matrix, text))
        return matrix + 1

    with tftrace.record() as log:
        step(SINGULAR, "no number")
        step(tf.ones([7, 1]) if term == "reshape" else tf.eye(2), "2")
    assert float(log.values("term")[0]) == {"inverse": 2, "parse": 2, "whole division": 1, "reshape": 7}[term]
    assert "could not leave the graph" in gaps_of(log)


def test_a_step_inside_an_xla_cluster_runs_untapped():
    weights = tf.Variable(X)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights * x)
        weights.assign_sub(tape.gradient(loss, weights))
        return loss

    with tftrace.record() as log:
        (loss,) = tf.function(lambda: tf.xla.experimental.compile(step, [X]))()
    assert float(loss) == 14 and "cluster" in gaps_of(log)


def steps_with_a_broken_twin(jit_compile):
    weights = tf.Variable(X)

    @tf.function(jit_compile=jit_compile)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights)
        weights.assign_sub(tape.gradient(loss, weights))

    with tftrace.record() as log:
        step(), step()
    assert weights.numpy().tolist() == (X - 2).numpy().tolist()
    assert len(log.gradients) == 2 and "so the graph itself runs" in gaps_of(log)


def test_a_twin_that_cannot_be_placed_gives_way_and_no_step_runs_twice(monkeypatch):
    monkeypatch.setattr(Editor, "_place_beside", lambda _, node, inputs: setattr(node, "device", "/device:TPU:7"))
    tf.config.set_soft_device_placement(False)
    try:
        steps_with_a_broken_twin(jit_compile=False)
    finally:
        tf.config.set_soft_device_placement(True)


def test_a_twin_that_xla_cannot_compile_gives_way(monkeypatch):
    def with_text(editor, graph, number, position, compiled):
        value = editor.ref(graph, number.operands[0])
        text = editor.add("AsString", [editor.flatten(value)], tf.string, T=value.dtype)
        parsed = editor.add("StringToNumber", [text], tf.float32)
        return editor.add("L2Loss", [parsed], tf.float32, (), T=tf.float32)

    monkeypatch.setattr(building.taps, "build_number", with_text)
    steps_with_a_broken_twin(jit_compile=True)
