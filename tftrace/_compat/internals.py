"""TensorFlow's private names, and where each one is patched."""

import functools
import random
from pathlib import Path
from typing import Callable, NamedTuple, Optional

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.eager import context, core, record
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    tracing_compilation,
)
from tensorflow.python.framework import (
    auto_control_deps,
    composite_tensor_gradient,
    constant_op,
    op_def_library,
    op_def_registry,
    ops,
    random_seed,
)
from tensorflow.python.ops import custom_gradient, gradients_util, resource_variable_ops
from tensorflow.python.util import tf_stack

from tftrace._compat.aliases import (
    ArgDef,
    Attrs,
    ConcreteFunction,
    ConfigProto,
    DType,
    FuncGraph,
    Function,
    FunctionDef,
    Tensor,
)
from tftrace._state.places import PACKAGE_DIR

SEED_WITHOUT_GLOBAL_SEED = random_seed.DEFAULT_GRAPH_SEED
EagerTensor = ops.EagerTensor
ResourceVariable = resource_variable_ops.BaseResourceVariable
# Raised from the fast path, it makes an op take the slow one, which converts its inputs first.
FallbackException = core._FallbackException
# Attributes of a FunctionDef and of a node, which must stay in step with their inputs and outputs.
INPUT_SHAPES_ATTR = "_input_shapes"
OUTPUT_SHAPES_ATTR = "_output_shapes"
COLOCATION_ATTR = "_class"
# The op that makes an eager constant.
EAGER_CONST = "_EagerConst"

_unhooked_execute = pywrap_tfe.TFE_Py_Execute
eager_context = context.context
anonymous_name = context.anonymous_name
executing_eagerly = context.executing_eagerly
functions_run_eagerly = tf.config.functions_run_eagerly
default_graph: Callable[[], FuncGraph] = ops.get_default_graph
stop_recording = record.stop_recording
under_tape = record.could_possibly_record
op_def = op_def_registry.get
attr_value = op_def_library.value_to_attr_value
differentiable_parts = composite_tensor_gradient.get_flat_tensors_for_gradients


class Target(NamedTuple):
    """A function that is patched, with the leading parameters that its hook relies on."""

    owner: object
    name: str
    parameters: tuple[str, ...] = ()


# By the role that a hook has there.
TARGETS = {
    "call": Target(Function, "__call__"),
    "trace": Target(
        tracing_compilation,
        "_create_concrete_function",
        ("function_type", "type_context", "func_graph", "tracing_options"),
    ),
    "run": Target(ConcreteFunction, "_call_flat", ("self", "tensor_inputs", "captured_inputs")),
    "define": Target(atomic_function, "from_func_graph", ("name", "graph")),
    "convert": Target(autograph_api, "_convert_actual", ("entity",)),
    "tape_on": Target(tf.GradientTape, "_push_tape"),
    "tape_off": Target(tf.GradientTape, "_pop_tape"),
    "gradient": Target(tf.GradientTape, "gradient", ("self", "target", "sources")),
    "graph_gradient": Target(gradients_util, "_GradientsHelper", ("ys", "xs")),
    "custom_gradient": Target(custom_gradient, "_eager_mode_decorator", ("f", "args", "kwargs")),
    "v1_update": Target(tf.compat.v1.train.Optimizer, "apply_gradients"),
    "iterate": Target(iterator_ops.OwnedIterator, "_create_iterator", ("self", "dataset")),
    "next": Target(iterator_ops.OwnedIterator, "_next_internal"),
    "next_optional": Target(iterator_ops.OwnedIterator, "get_next_as_optional"),
    "seed": Target(context.Context, "_set_global_seed", ("self", "seed")),
    "save": Target(tf.train.Checkpoint, "_write"),
    "restore": Target(tf.train.Checkpoint, "read", ("self", "save_path")),
    "fast_op": Target(pywrap_tfe, "TFE_Py_FastPathExecute"),
    "slow_op": Target(pywrap_tfe, "TFE_Py_Execute"),
    "to_numpy": Target(ops._EagerTensorBase, "_numpy"),
}
# Where most of the time of tracing goes, and none of the user's code runs.
TRACING_HOT_SPOTS = (
    (op_def_library, "_apply_op_helper"),
    (autograph_api, "_convert_actual"),
    (constant_op, "_constant_impl"),
    (auto_control_deps.AutomaticControlDependencies, "__exit__"),
    (atomic_function, "from_func_graph"),
)


def execute(op_type: str, inputs: list[Tensor], attrs: Attrs, output_count: int) -> list[Tensor]:
    """Runs one op or function eagerly, unseen by any tape."""
    current = eager_context()
    current.ensure_initialized()
    try:
        return _unhooked_execute(current._handle, current.device_name, op_type, inputs, attrs, output_count)
    except core._NotOkStatusException as error:
        raise public_error(error) from None


def public_error(error: BaseException) -> BaseException:
    return core._status_to_exception(error) if isinstance(error, core._NotOkStatusException) else error


def call_attrs(config: Optional[ConfigProto] = None) -> Attrs:
    """The attrs of a function call, with another ConfigProto if one is given."""
    attrs = eager_context().function_call_options.as_attrs()
    if config is not None:
        attrs["config_proto"] = config.SerializeToString(deterministic=True)
    return tuple(part for pair in attrs.items() for part in pair)


class SeedState(NamedTuple):
    """The global seed, and the generator that gives each eager op its own seed, with that generator's state."""

    seed: Optional[int]
    generator: Optional[random.Random]
    generator_state: tuple[object, ...]


def seed_state() -> SeedState:
    current = eager_context()
    generator = vars(current).get("_rng")
    return SeedState(current._seed, generator, generator.getstate() if generator else ())


def restore_seed_state(state: SeedState) -> None:
    current = eager_context()
    current._seed = state.seed
    if state.generator:
        current._rng = state.generator
        state.generator.setstate(state.generator_state)


def reword(error: tf.errors.OpError, change: Callable[[str], str]) -> None:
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


def is_persistent(tape: tf.GradientTape) -> bool:
    return tape._persistent


def is_recording(tape: tf.GradientTape) -> bool:
    return tape._recording


def session_config() -> ConfigProto:
    return ConfigProto.FromString(eager_context().function_call_options.as_attrs()["config_proto"])


def new_function_def(name: str) -> FunctionDef:
    definition = FunctionDef()
    definition.signature.name = name
    return definition


def parse_function_def(data: bytes) -> FunctionDef:
    try:
        return FunctionDef.FromString(data)
    except DecodeError:
        raise ValueError("a function of its graph cannot be parsed") from None


def arg_def(name: str, dtype: DType) -> ArgDef:
    return ArgDef(name=name, type=dtype.as_datatype_enum)
