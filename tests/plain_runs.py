"""Shows that a test program misbehaves, with TensorFlow alone. This module must not import tftrace.

Each check takes a program and its arguments, and says whether the program misbehaves. What a user would see of a
program is what it raises, or else what it returns. For a program that returns nothing, it is the results of its
outermost tf.function calls.
"""

import contextlib
import itertools
import time
import warnings
from typing import NamedTuple, Optional
from unittest import mock

from stack import KERAS_3, keras, np, tf

_FUNCTION = type(tf.function(lambda: None))
# Rewrites may change the last digits of a float32 result.
_ROUNDING = 1e-4
# A trace for the first shape, one for a relaxed shape, and one to spare.
_FAIR_TRACES = 3


class Run(NamedTuple):
    """What one run of a program showed."""

    error: Optional[Exception]
    # Every tensor, variable and Python value that was seen, as an array.
    values: list[np.ndarray]
    # How often the tf.functions that the program called were traced.
    traces: int


def _arrays(seen):
    arrays = []
    for leaf in tf.nest.flatten(seen):
        if isinstance(leaf, keras.Model):
            arrays += leaf.get_weights()
        elif tf.is_symbolic_tensor(leaf):
            arrays.append(np.array("a symbolic tensor"))
        else:
            arrays.append(np.array(leaf.numpy() if hasattr(leaf, "numpy") else leaf))
    return arrays


@contextlib.contextmanager
def _outermost_calls():
    """Yields a list that gains the function and the result of each tf.function call made outside any other."""
    calls, running, original = [], [], _FUNCTION.__call__

    @tf.autograph.experimental.do_not_convert
    def call(function, *args, **kwargs):
        running.append(function)
        try:
            result = original(function, *args, **kwargs)
        finally:
            running.pop()
        if not running:
            calls.append((function, result))
        return result

    with mock.patch.object(_FUNCTION, "__call__", call):
        yield calls


def _mapped_in_python(data, function, traced_map):
    """`data.map(function)`, with the function called eagerly for each element."""
    try:
        signature = traced_map(data, function).element_spec
    except AttributeError:
        # The function calls `.numpy()`, so only running it tells what it returns.
        signature = tf.TensorSpec.from_tensor(tf.convert_to_tensor(function(next(iter(data)))))
    specs = tf.nest.flatten(signature)

    def eagerly(*element):
        results = tf.py_function(lambda *parts: tf.nest.flatten(function(*parts)), element, [s.dtype for s in specs])
        shaped = [tf.ensure_shape(result, spec.shape) for result, spec in zip(results, specs)]
        return tf.nest.pack_sequence_as(signature, shaped)

    return traced_map(data, tf.autograph.experimental.do_not_convert(eagerly))


@contextlib.contextmanager
def _without_graphs(module):
    """Runs every tf.function eagerly, and also the module's pipeline functions and concrete functions.

    TensorFlow's switch leaves those two as graphs, and tf.data's debug mode still traces each function first.
    """
    traced_map, traced_concrete = tf.data.Dataset.map, _FUNCTION.get_concrete_function

    def map_(data, function, *args, **kwargs):
        if getattr(function, "__module__", None) == module:
            return _mapped_in_python(data, function, traced_map)
        return traced_map(data, function, *args, **kwargs)

    def concrete(function, *args, **kwargs):
        if getattr(function.python_function, "__module__", None) == module:
            return function
        return traced_concrete(function, *args, **kwargs)

    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(tf.data.Dataset, "map", map_))
        undo.enter_context(mock.patch.object(_FUNCTION, "get_concrete_function", concrete))
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*does not apply to tf.data functions")
        tf.config.run_functions_eagerly(True)
        undo.callback(tf.config.run_functions_eagerly, False)
        yield


@contextlib.contextmanager
def _keras_draws_alike_in_both_modes():
    """Keras 3 keeps a layer's random state in a variable. Keras 2 does so only on request."""
    if KERAS_3 or keras.backend.experimental.is_tf_random_generator_enabled():
        yield
        return
    keras.backend.experimental.enable_tf_random_generator()
    try:
        yield
    finally:
        keras.backend.experimental.disable_tf_random_generator()


def run(program, *args, eagerly=False):
    """Runs a program from fixed Python, NumPy and Keras seeds. TensorFlow's own seed is the program's to set."""
    keras.utils.set_random_seed(0)
    tf.random.set_seed(None)
    error = returned = None
    mode = _without_graphs(program.__module__) if eagerly else contextlib.nullcontext()
    with mode, _keras_draws_alike_in_both_modes(), _outermost_calls() as calls:
        try:
            returned = program(*args)
        except Exception as raised:
            error = raised
    tf.random.set_seed(None)
    seen = [result for _, result in calls] if returned is None else returned
    functions = {id(function): function for function, _ in calls}
    traces = sum(function.experimental_get_tracing_count() for function in functions.values())
    return Run(error, _arrays(seen), traces)


def _finished(program, *args, eagerly=False):
    """A run for a check that is not about errors, where one means that the test is broken."""
    outcome = run(program, *args, eagerly=eagerly)
    if outcome.error:
        raise outcome.error
    return outcome


def _same(first, second):
    if first.shape != second.shape:
        return False
    if first.dtype.kind != "f" or second.dtype.kind != "f":
        return np.array_equal(first, second)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=_ROUNDING * scale, equal_nan=True)


def _values_differ(graph, eager):
    return len(graph.values) != len(eager.values) or not all(map(_same, graph.values, eager.values))


def differs_from_eager(program, *args):
    """Both modes finish, and their values differ by more than rounding."""
    return _values_differ(_finished(program, *args), _finished(program, *args, eagerly=True))


def differs_or_fails_in_one_mode(program, *args):
    """For kinds where a graph may also raise an error that eager does not, or lose one that eager raises."""
    graph, eager = run(program, *args), run(program, *args, eagerly=True)
    if graph.error and eager.error:
        raise eager.error
    return bool(graph.error or eager.error) or _values_differ(graph, eager)


def fails_only_as_a_graph(program, *args):
    _finished(program, *args, eagerly=True)
    return run(program, *args).error is not None


def repeats_differ_from_eager(program, *args):
    """The modes give a different number of distinct results.

    The values cannot be compared, because tf.random rightly draws other numbers in a graph.
    """

    def distinct(outcome):
        assert len(outcome.values) > 1, "one result cannot repeat"
        return len({repr(value.tolist()) for value in outcome.values})

    return distinct(_finished(program, *args)) != distinct(_finished(program, *args, eagerly=True))


def repeats_differ_over_hours(program, *args):
    """For a clock that is read too coarsely to move during a test: each `time.time()` is an hour after the last."""
    hours = itertools.count(time.time(), 3600)
    with mock.patch.object(time, "time", lambda: next(hours)):
        return repeats_differ_from_eager(program, *args)


def is_traced_again_and_again(program, *args):
    return _finished(program, *args).traces > _FAIR_TRACES


def ends_non_finite(program, *args):
    """What the program returns holds a NaN or an infinity."""
    return not all(np.isfinite(value).all() for value in _finished(program, *args).values)


def gets_a_none_gradient(program, *args):
    """A tape gives None for one of its sources."""
    gradients, original = [], tf.GradientTape.gradient

    @tf.autograph.experimental.do_not_convert
    def gradient(tape, *args, **kwargs):
        result = original(tape, *args, **kwargs)
        gradients.extend(tf.nest.flatten(result))
        return result

    with mock.patch.object(tf.GradientTape, "gradient", gradient):
        outcome = run(program, *args)
    missing = any(each is None for each in gradients)
    # An optimizer may refuse the None. Any other error means that the test is broken.
    if outcome.error and not missing:
        raise outcome.error
    return missing


def has_a_wrong_gradient(loss, variable, wrap):
    """The tape's gradient of `loss()` for a vector disagrees with central differences. `wrap` sets the mode.

    `tf.test.compute_gradient` does the same for arguments, but cannot move a variable that the loss captures.
    """

    def taped():
        with tf.GradientTape() as tape:
            value = loss()
        return tape.gradient(value, variable)

    start, step, slopes = variable.numpy(), 0.01, []
    for nudge in step * np.eye(len(start), dtype=start.dtype):
        variable.assign(start + nudge)
        above = loss()
        variable.assign(start - nudge)
        slopes.append(float(above - loss()) / (2 * step))
    variable.assign(start)
    return not np.allclose(wrap(taped)(), slopes, rtol=0.01, atol=0.001)
