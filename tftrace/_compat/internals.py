"""TensorFlow's private names, and where each one is patched."""

import functools
import inspect
import itertools
from pathlib import Path
from typing import Any, Callable

import tensorflow as tf
from tensorflow.core.framework import function_pb2, op_def_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.eager import context, core, record
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    polymorphic_function,
    tracing_compilation,
)
from tensorflow.python.framework import (
    auto_control_deps,
    composite_tensor_gradient,
    constant_op,
    func_graph,
    op_def_library,
    op_def_registry,
    ops,
    random_seed,
)
from tensorflow.python.lib.io import file_io
from tensorflow.python.ops import custom_gradient, resource_variable_ops
from tensorflow.python.util import tf_stack

from tftrace._state.places import PACKAGE_DIR

SEED_WITHOUT_GLOBAL_SEED = random_seed.DEFAULT_GRAPH_SEED
Function = polymorphic_function.Function
ConcreteFunction = concrete_function.ConcreteFunction
FuncGraph = func_graph.FuncGraph
EagerTensor = ops.EagerTensor
ResourceVariable = resource_variable_ops.BaseResourceVariable
# Raised from the fast path, it makes an op take the slow one, which converts its inputs first.
FallbackException = core._FallbackException

_unhooked_execute = pywrap_tfe.TFE_Py_Execute
eager_context = context.context
executing_eagerly = context.executing_eagerly
functions_run_eagerly = tf.config.functions_run_eagerly
default_graph = ops.get_default_graph
stop_recording = record.stop_recording
under_tape = record.could_possibly_record
op_def = op_def_registry.get
attr_value = op_def_library.value_to_attr_value
differentiable_parts = composite_tensor_gradient.get_flat_tensors_for_gradients

# name -> (owner, attribute, the leading parameters that tftrace relies on)
TARGETS: dict[str, tuple[Any, str, tuple[str, ...]]] = {
    "call": (Function, "__call__", ()),
    "trace": (
        tracing_compilation,
        "_create_concrete_function",
        ("function_type", "type_context", "func_graph", "tracing_options"),
    ),
    "run": (ConcreteFunction, "_call_flat", ("self", "tensor_inputs", "captured_inputs")),
    "define": (atomic_function, "from_func_graph", ("name", "graph")),
    "convert": (autograph_api, "_convert_actual", ("entity",)),
    "tape_on": (tf.GradientTape, "_push_tape", ()),
    "tape_off": (tf.GradientTape, "_pop_tape", ()),
    "gradient": (tf.GradientTape, "gradient", ("self", "target", "sources")),
    "custom_gradient": (custom_gradient, "_eager_mode_decorator", ("f", "args", "kwargs")),
    "v1_update": (tf.compat.v1.train.Optimizer, "apply_gradients", ()),
    "iterate": (iterator_ops.OwnedIterator, "_create_iterator", ("self", "dataset")),
    "next": (iterator_ops.OwnedIterator, "_next_internal", ()),
    "next_optional": (iterator_ops.OwnedIterator, "get_next_as_optional", ()),
    "seed": (context.Context, "_set_global_seed", ("self", "seed")),
    "fast_op": (pywrap_tfe, "TFE_Py_FastPathExecute", ()),
    "slow_op": (pywrap_tfe, "TFE_Py_Execute", ()),
    "to_numpy": (ops._EagerTensorBase, "_numpy", ()),
}
# Where most of the time of tracing goes, and none of the user's code runs.
TRACING_HOT_SPOTS = (
    (op_def_library, "_apply_op_helper"),
    (autograph_api, "_convert_actual"),
    (constant_op, "_constant_impl"),
    (auto_control_deps.AutomaticControlDependencies, "__exit__"),
    (atomic_function, "from_func_graph"),
)


def verify() -> None:
    """Raises AttributeError where a private name is gone or takes other parameters."""
    for owner, name, leading in TARGETS.values():
        target = getattr(owner, name)
        parameters = list(inspect.signature(target).parameters.values()) if leading else []
        # Another library's patch may take `*args`, and then says nothing about the original.
        named = [item.name for item in itertools.takewhile(lambda item: item.kind != item.VAR_POSITIONAL, parameters)]
        expected = leading if len(named) == len(parameters) else leading[: len(named)]
        if tuple(named[: len(leading)]) != expected:
            raise AttributeError(f"{name} no longer takes {', '.join(leading)}")
    for owner, name in (*TRACING_HOT_SPOTS, (context.Context, "call_function"), (context.Context, "get_function_def")):
        getattr(owner, name)


def execute(op_type: str, inputs: list[Any], attrs: tuple[Any, ...], output_count: int) -> list[Any]:
    """Runs one op or function eagerly, unseen by any tape."""
    current = eager_context()
    current.ensure_initialized()
    try:
        return _unhooked_execute(current._handle, current.device_name, op_type, inputs, attrs, output_count)
    except core._NotOkStatusException as error:
        raise public_error(error) from None


def public_error(error: BaseException) -> BaseException:
    return core._status_to_exception(error) if isinstance(error, core._NotOkStatusException) else error


def call_attrs(config: Any = None) -> tuple[Any, ...]:
    """The attrs of a function call, with another ConfigProto if one is given."""
    attrs = eager_context().function_call_options.as_attrs()
    if config is not None:
        attrs["config_proto"] = config.SerializeToString(deterministic=True)
    return tuple(part for pair in attrs.items() for part in pair)


def seed_state() -> tuple[Any, Any]:
    current = eager_context()
    generator = vars(current).get("_rng")
    return current._seed, generator and (generator, generator.getstate())


def restore_seed_state(state: tuple[Any, Any]) -> None:
    current = eager_context()
    current._seed = state[0]
    if state[1]:
        current._rng = state[1][0]
        current._rng.setstate(state[1][1])


def reseed_without_clearing_kernels(seed: Any, generator: Any) -> None:
    """`tf.random.set_seed` also drops every cached kernel, and with them the state of the user's random ops."""
    current = eager_context()
    current._seed, current._rng = seed, generator


def reword(error: Any, change: Callable[[str], str]) -> None:
    error._message = change(error.message)


class hiding_own_frames(tf_stack.StackTraceFilter):
    """Keeps tftrace out of the stacks that graph ops carry into error messages and exports."""

    _files: frozenset[str] = frozenset()

    def get_filtered_filenames(self) -> frozenset[str]:
        self._files = self._files or _own_files() | frozenset(self.parent.get_filtered_filenames())
        return self._files


@functools.cache
def _own_files() -> frozenset[str]:
    return frozenset(map(str, Path(PACKAGE_DIR).rglob("*.py")))


def is_persistent(tape: Any) -> bool:
    return tape._persistent


def is_recording(tape: Any) -> bool:
    return tape._recording


def file_system_writes() -> set[Any]:
    """The code of `tf.io.gfile` that changes files, natively and so unseen by an audit hook."""
    names = (
        "delete_file_v2",
        "create_dir_v2",
        "recursive_create_dir_v2",
        "copy_v2",
        "rename_v2",
        "delete_recursively_v2",
    )
    return {file_io.FileIO._prewrite_check.__code__, *(getattr(file_io, name).__code__ for name in names)}


def session_config() -> Any:
    return tf.compat.v1.ConfigProto.FromString(eager_context().function_call_options.as_attrs()["config_proto"])


def new_function_def(name: str) -> Any:
    definition = function_pb2.FunctionDef()
    definition.signature.name = name
    return definition


def arg_def(name: str, dtype: Any) -> Any:
    return op_def_pb2.OpDef.ArgDef(name=name, type=dtype.as_datatype_enum)
