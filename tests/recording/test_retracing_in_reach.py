import importlib.util

import pytest
from programs import small_model
from stack import np, tf

import tftrace

LIBRARY = """
import tensorflow as tf

@tf.function
def scaled(x, factor):
    return x * factor

def sweep(x):
    return [scaled(x, factor) for factor in range(6)]
"""


@pytest.fixture
def library(tmp_path):
    file = tmp_path / "site-packages" / "sweeps.py"
    file.parent.mkdir()
    file.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("sweeps", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def is_advised(program):
    with tftrace.record() as log:
        program()
    return "retracing" in [finding.kind for finding in log.explain_divergence().findings]


def test_a_function_that_only_its_library_calls_gets_no_advice(library):
    assert not is_advised(lambda: library.sweep(tf.ones(2)))


def test_a_librarys_function_that_the_user_calls_gets_advice(library):
    assert is_advised(lambda: [library.scaled(tf.ones(2), factor) for factor in range(6)])


def test_the_function_behind_predict_gets_no_advice():
    model = small_model()

    def program():
        for rows in (1, 3, 32):
            model.predict_on_batch(np.ones((rows, 4), "float32"))
        model.predict(np.ones((7, 4), "float32"), batch_size=4, verbose=0)

    assert not is_advised(program)


def test_a_model_that_the_user_wrapped_gets_advice():
    served = tf.function(small_model())
    assert is_advised(lambda: [served(tf.ones((rows, 4))) for rows in range(1, 6)])
