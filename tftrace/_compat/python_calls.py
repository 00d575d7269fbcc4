"""How TensorFlow calls the body of a `py_function` or a `numpy_function`."""

from types import BuiltinFunctionType, CodeType
from typing import NamedTuple, Optional

from tensorflow.python.ops import script_ops

from tftrace._compat import functions
from tftrace._compat.internals import Target
from tftrace._state import places

OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
# Every kernel of those ops calls this, on any thread.
DISPATCH = Target(script_ops.FuncRegistry, "__call__", ("self", "token", "device", "args"))
# Eagerly, a numpy_function runs no op: this calls its body.
EAGER_NUMPY = Target(script_ops, "py_func_common", ("func", "inp", "Tout"))


class Body(NamedTuple):
    """What tells one body from another, in a graph and in eager code alike."""

    name: str
    # The file of its source. AutoGraph gives a function that it converts other code, and renames a lambda.
    file: str = ""
    # For a method: the id of its object.
    receiver: Optional[int] = None


def registered(token: str) -> object:
    """The callable behind a token. None once its graph is gone."""
    function = script_ops._py_funcs.get(token)
    if isinstance(function, script_ops.EagerFunc):
        function = function._func
    while _is_wrapper(getattr(function, "__code__", None)):
        function = function.__closure__[function.__code__.co_freevars.index("func")].cell_contents
    return function


def _is_wrapper(code: object) -> bool:
    """Whether the code only passes a call on.

    TensorFlow wraps a body to keep AutoGraph off it, and to take composite tensors apart.
    """
    return isinstance(code, CodeType) and places.is_tensorflow(code.co_filename) and "func" in code.co_freevars


def body_of(function: object) -> Body:
    function, instance = functions.innermost(function)
    if isinstance(function, BuiltinFunctionType):
        instance = function.__self__
    code = getattr(function, "__code__", None)
    receiver = None if instance is None else id(instance)
    if not isinstance(code, CodeType):
        return Body(getattr(function, "__name__", type(function).__name__), "", receiver)
    return Body(
        code.co_name.removeprefix("tf__"), places.generated_from(code.co_filename) or code.co_filename, receiver
    )


def is_same_body(one: Body, other: Body) -> bool:
    """Whether two bodies stand for one function.

    A traced function may make the object whose method it passes, and then makes another when it runs eagerly.
    """
    return one.name == other.name and one.file == other.file and (bool(one.file) or one.receiver == other.receiver)
