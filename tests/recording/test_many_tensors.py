"""A step that hands out more tensors than one optional holds."""

import pytest
from stack import np, tf

import tftrace
from tftrace._compat import functions
from tftrace._graphs.library import Library
from tftrace._graphs.twin import layout
from tftrace._graphs.twin.building import TwinBuilder

ROUTES = {
    "directly": lambda step, x: step(x),
    "in a call": lambda step, x: tf.function(step)(x),
    "in a branch": lambda step, x: tf.cond(x > 0, lambda: step(x), lambda: x),
    "in a loop": lambda step, x: tf.while_loop(lambda y: y < 2.5, lambda y: [step(y)], [x]),
}


def step_over(count):
    """The gradient of the variable with index i is (i + 1) * x."""
    variables = [tf.Variable([1.0], name=f"v{index}") for index in range(count)]

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.concat(variables, 0) * tf.range(1.0, count + 1)) * x
        return x + tape.gradient(loss, variables)[0][0] / x

    return step


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("count", [3, 4, 10])
def test_each_gradient_comes_back_in_its_place(route, count, monkeypatch):
    # Ten tensors then take three levels.
    monkeypatch.setattr(layout, "MOST_IN_ONE_OPTIONAL", 3)
    step = step_over(count)
    with tftrace.record() as log:
        tf.function(lambda x: ROUTES[route](step, x))(tf.constant(2.0))
    (gradient,) = log.gradients
    np.testing.assert_array_equal(np.ravel(list(gradient.tensors.values())), 2.0 * np.arange(1, count + 1))


def test_no_optional_is_wide_enough_to_slow_grappler():
    with tftrace.record():
        concrete = tf.function(step_over(100)).get_concrete_function(tf.constant(2.0))
    (twin,) = TwinBuilder(Library(functions.atomic_of(concrete)), 1 << 20).build().definitions
    widths = [len(node.attr["Toutput_types"].list.type) for node in twin.node_def if node.op == "OptionalFromValue"]
    assert sum(widths) > 100 and max(widths) <= 32
