"""The arguments of the two C functions through which every eager op runs.

The fast path takes (context, op type, name, *inputs, *attrs), where an input may be a list, a variable or a Python
value. The slow path takes (context, device, op type, flat tensors, attrs, number of outputs).
"""

from collections.abc import Iterable
from types import FunctionType, SimpleNamespace
from typing import Optional

import tensorflow as tf
from tensorflow.python.eager import execute
from tensorflow.python.ops import gen_math_ops

from tftrace._compat.aliases import Attrs, Nest, Tensor
from tftrace._compat.patching import Args

# By whether the op took the fast path. It is a table, as the hook on every eager op cannot afford a call.
TYPE_POSITION = {True: 1, False: 2}
_INPUTS_POSITION = 3
_SLOW_ATTRS_POSITION = 4
_SLOW_OUTPUT_COUNT_POSITION = 5


def op_type(fast: bool, args: Args) -> str:
    """The op's type, or the name of the function that is called."""
    return tf.compat.as_str(args[TYPE_POSITION[fast]])


def fast_inputs_and_attrs(args: Args, input_count: int) -> tuple[tuple[Nest, ...], Attrs]:
    """Splits the arguments of the fast path. There is one input for each that the op's definition lists."""
    end = _INPUTS_POSITION + input_count
    return args[_INPUTS_POSITION:end], args[end:]


def slow_inputs_and_attrs(args: Args) -> tuple[list[Tensor], Attrs]:
    return list(args[_INPUTS_POSITION]), args[_SLOW_ATTRS_POSITION] or ()


def flat_inputs(inputs: Iterable[Nest]) -> list[Nest]:
    """Puts the items of each list among an op's inputs in the list's place."""
    flat: list[Nest] = []
    for given in inputs:
        flat += given if isinstance(given, (list, tuple)) else [given]
    return flat


def first_input(fast: bool, args: Args) -> Tensor:
    return args[_INPUTS_POSITION] if fast else args[_INPUTS_POSITION][0]


def slow_output_count(args: Args) -> int:
    return args[_SLOW_OUTPUT_COUNT_POSITION]


def verify() -> None:
    """Raises AttributeError where TensorFlow's own callers pass these arguments elsewhere.

    A C function has no signature, and running an op would fix the user's devices too early. So this runs a copy
    of one caller of each, in which the C function only returns its arguments.
    """
    context = SimpleNamespace(
        _handle="handle",
        device_name="device",
        ensure_initialized=lambda: None,
        _thread_local_data=SimpleNamespace(is_eager=True),
    )
    slow = _echoing(execute.quick_execute, context)
    if slow is not None:
        args = slow("Op", 1, ["x"], ("T", 1), context)
        found = args[TYPE_POSITION[False]], *slow_inputs_and_attrs(args), slow_output_count(args)
        if found != ("Op", ["x"], ("T", 1), 1):
            raise AttributeError("TFE_Py_Execute takes its arguments in another order")
    fast = _echoing(gen_math_ops._sum, context)
    if fast is not None:
        args = fast("x", "axis", keep_dims=True)
        if (args[TYPE_POSITION[True]], *fast_inputs_and_attrs(args, 2)) != ("Sum", ("x", "axis"), ("keep_dims", True)):
            raise AttributeError("TFE_Py_FastPathExecute takes its arguments in another order")


def _echoing(caller: FunctionType, context: SimpleNamespace) -> Optional[FunctionType]:
    """Copies a caller so that the C function only returns its arguments.

    None where another library has wrapped the caller, which then says nothing about the original.
    """
    if "pywrap_tfe" not in caller.__code__.co_names:
        return None

    def echo(*args: object) -> Args:
        return args

    stand_ins = {
        "pywrap_tfe": SimpleNamespace(TFE_Py_Execute=echo, TFE_Py_FastPathExecute=echo),
        "_context": SimpleNamespace(_context=context),
    }
    return FunctionType(
        caller.__code__, {**caller.__globals__, **stand_ins}, None, caller.__defaults__, caller.__closure__
    )
