"""The scripts for faults that lie in how a call is written, and need nothing of the user's graph or data."""

from typing import Optional

from tftrace._compat import python_calls
from tftrace._log import causes
from tftrace._reproduce.script import Body
from tftrace._reproduce.symptoms import Compiled, ending_check

_MADE_UP = "The inputs are made up."
_COMPARE = """
eager = {0}
graph = {1}
print("eager:", eager)
print("graph:", graph)
raise SystemExit(0 if np.array_equal(eager, graph) else 1)"""
_DISCARDED_WRITE = """\
def compute(x):
    array = tf.TensorArray(tf.float32, size=2, element_shape=[])
    array = array.write(0, x)
    array.write(1, x)  # The array that this returns is thrown away.
    return array.stack()

"""
_STATELESS_PYTHON = """\
def compute(x, calls):
    tf.numpy_function(lambda value: calls.append(value) or value, [x], tf.float32, stateful=False)
    return x + 1.0


def python_calls(wrap):
    calls = []
    wrap(lambda x: compute(x, calls))(tf.constant(1.0))
    return f"the Python function ran {len(calls)} times"

"""
_PYTHON_UNDER_XLA = """\
def compute(x):
    return tf.{0}(lambda value: value, [x], tf.float32)


inputs = [tf.constant(1.0)]
"""


def fixed_form(cause: causes.Cause) -> Optional[Body]:
    if isinstance(cause, causes.DiscardedWrite):
        calls = "compute(tf.constant(1.0)).numpy()", "tf.function(compute)(tf.constant(1.0)).numpy()"
        title = "A graph leaves out a write to a TensorArray whose result is not kept."
        return Body(title, _DISCARDED_WRITE + _COMPARE.format(*calls), _MADE_UP, True)
    if isinstance(cause, causes.PrunedPython):
        calls = "python_calls(lambda function: function)", "python_calls(tf.function)"
        title = "A graph leaves out a stateless Python call whose result is not used."
        return Body(title, _STATELESS_PYTHON + _COMPARE.format(*calls), _MADE_UP, True)
    if isinstance(cause, causes.XlaRaises) and cause.op in python_calls.OPS:
        code = _PYTHON_UNDER_XLA.format("py_function" if cause.op == "EagerPyFunc" else "numpy_function")
        return Body(
            "A call of Python runs eagerly, and raises under XLA.",
            code + ending_check(Compiled(xla=True)),
            _MADE_UP,
            True,
        )
    return None
