import runpy
from types import SimpleNamespace

import pytest
from programs import X, assert_quiet, explained
from stack import keras, line_of, loud, tf


def assert_at(program, kind, text):
    (finding,) = loud(explained(program, True))
    assert (finding.kind, finding.location.line) == (kind, line_of(program, text))
    assert_quiet(program, False)


@pytest.mark.parametrize("size", [3, 300], ids=["captured as a constant", "captured as an input"])
def test_a_weight_that_was_read_before_the_trace(size):
    def program(faulty):
        log_scale, bias = tf.Variable(tf.zeros(size), name="log_scale"), tf.Variable(0.0, name="bias")
        optimizer = keras.optimizers.SGD(0.1)
        scale = tf.exp(log_scale)

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(((scale if faulty else tf.math.exp(log_scale)) + bias) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(loss, [log_scale, bias]), [log_scale, bias]))

        step()
        step()

    assert_at(program, "missing-gradient", "scale = tf.exp")


def test_state_that_is_carried_in_a_local_and_stored_back():
    def program(faulty):
        memory = {"level": tf.zeros(3) if faulty else tf.Variable(tf.zeros(3))}

        @tf.function
        def smooth(x):
            level = memory["level"]
            for _ in range(2):
                level = 0.5 * level + x
            if faulty:
                memory["level"] = level
            return level

        for _ in range(3):
            result = smooth(X)
            if not faulty:
                memory["level"].assign(result)

    assert_at(program, "lost-side-effect", 'memory["level"] = level')


CELL = """
def count(x):
    marks = []
    for _ in tf.range(4):
        marks.append(1.0)
    return x * len(marks)
"""


def test_a_cell_that_is_run_again_gets_its_own_lines(tmp_path):
    """AutoGraph reuses the conversion of an equal function, whose ops then name the earlier file."""
    functions = []
    for path in (tmp_path / "first.py", tmp_path / "second.py"):
        path.write_text(CELL)
        functions.append(runpy.run_path(str(path), {"tf": tf})["count"])
        (finding,) = explained(tf.function(functions[-1]), X).findings
        assert (finding.kind, finding.confirmed) == ("control-flow", True)
        assert {line.file for line in (finding.location, *finding.related)} == {str(path)}


NESTED_CELL = """
def scale(x):
    def inner(y):
        return y * config.gain
    return inner(x)

def train(step, x):
    gain = 0
    step(x)
    config.gain = 2.0
    step(x)
"""


def test_a_nested_function_of_a_cell_that_is_run_again_gets_its_own_lines(tmp_path):
    """The local variable that shares the attribute's name is not taken for the write either."""
    cells = []
    for path in tmp_path / "first.py", tmp_path / "second.py":
        path.write_text(NESTED_CELL)
        cells.append({"config": SimpleNamespace(gain=1.0)})
        exec(compile(NESTED_CELL, str(path), "exec"), cells[-1])
        (finding,) = explained(cells[-1]["train"], tf.function(cells[-1]["scale"]), X).findings
        assert (finding.kind, finding.location.file) == ("stale-state", str(path))
        assert [line.source for line in finding.related if "gain =" in line.source] == ["config.gain = 2.0"]
