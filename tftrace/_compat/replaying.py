"""Wraps the private names of TensorFlow that only a replay needs."""

import functools
import inspect
import traceback
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Callable, NamedTuple, Optional

import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.autograph.operators import conditional_expressions, control_flow
from tensorflow.python.data.ops import dataset_autograph
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import cross_device_ops
from tensorflow.python.eager import context, imperative_grad
from tensorflow.python.ops import cond_v2, gradients_util, tensor_array_ops, while_loop, while_v2
from tensorflow.python.ops.ragged import ragged_autograph
from tensorflow.python.trackable import data_structures

from tftrace._compat import op_calls
from tftrace._compat.aliases import Attrs, Dataset, FunctionDef, Nest, Tensor, Variable
from tftrace._compat.internals import OUTPUT_SHAPES_ATTR, EagerTensor, Target, op_def
from tftrace._compat.patching import Args, Kwargs
from tftrace._state import places

# The functions that turn Python callables into one op of a graph.
COND = Target(cond_v2, "cond_v2", ("pred", "true_fn", "false_fn"))
WHILE = Target(while_v2, "while_loop", ("cond", "body", "loop_vars"))
# The method that picks how AutoGraph runs a statement for a type of value.
FOR_LOOKUP = Target(type(control_flow.for_loop_registry), "lookup", ("self", "obj"))
# The methods that change an eager TensorArray in place.
ARRAY_WRITES = tuple(Target(tensor_array_ops._EagerTensorArray, name, ()) for name in ("write", "scatter", "unstack"))
# The method that gives an eager TensorArray's item, and makes zeros for one that was never written.
ARRAY_ITEM = Target(tensor_array_ops._EagerTensorArray, "_maybe_zero", ("self", "ix"))
# The lists and dicts of tf.Module and Keras 2 compare themselves with a copy, to notice changes that passed them by.
CONTAINER_CHECKS = (
    Target(data_structures.ListWrapper, "_check_external_modification"),
    Target(data_structures.ListWrapper, "_update_snapshot"),
    Target(data_structures._DictWrapper, "_check_self_external_modification"),
    Target(data_structures._DictWrapper, "_update_snapshot"),
)
# The methods through which a strategy joins the values of its replicas.
JOINS = tuple(
    Target(cross_device_ops.CrossDeviceOps, name, ("self",)) for name in ("reduce", "batch_reduce", "_gather")
)
# The functions that give an op the global seed, and a seed of its own.
GLOBAL_SEED, OP_SEED = Target(context, "global_seed"), Target(context, "internal_operation_seed")
# The code from which AutoGraph calls a function that it does not convert.
UNCONVERTED_CALL_CODE: CodeType = autograph_api._call_unconverted.__code__
# The code that AutoGraph runs for a statement whose condition or range is a tensor. It has one for each sort of
# range, and those differ between versions.
_FOR_STATEMENTS = [
    function
    for module in (control_flow, dataset_autograph, ragged_autograph)
    for name, function in vars(module).items()
    if "_tf_" in name and name.endswith("_for_stmt")
]
STAGING_CODE: frozenset[CodeType] = frozenset(
    function.__code__
    for function in (
        control_flow._tf_if_stmt,
        control_flow._tf_while_stmt,
        control_flow._tf_range_for_stmt,
        conditional_expressions._tf_if_exp,
        *_FOR_STATEMENTS,
    )
)
# The code that AutoGraph runs for each `if` and each conditional expression. Its first argument is the condition.
CHOOSING_CODE: tuple[CodeType, ...] = (control_flow.if_stmt.__code__, conditional_expressions.if_exp.__code__)
# The code of a symbolic tensor's `shape`, whose first argument is the tensor.
STATIC_SHAPE_CODE: CodeType = tf.Tensor.shape.fget.__code__
# The function that is on the stack of every op which a tape made for a gradient.
TAPE_BACKWARD_FUNCTION: str = imperative_grad.imperative_grad.__name__

# The modules that write files natively, unseen by an audit hook, and how the names of their harmless functions begin.
_FILE_MODULES = ("/python/lib/io/", "/python/summary/writer/", "/python/profiler/profiler_v2")
_FILE_READS = (
    *("file_exists", "read", "get_matching", "is_directory", "list_directory", "walk", "stat", "join", "_make_full"),
    *("_preread", "_prepare_value", "size", "name", "mode", "tell", "seek", "<", "tf_record_iterator"),
)
# The modules that keep track of an object's attributes, and so write to it and to its containers.
_TRACKING_MODULES = ("/python/trackable/", "/python/module/")
# The native modules that deal only in structures, types, tensors and graphs.
COMPUTING_MODULES = tuple(
    f"tensorflow.python.{name}"
    for name in (
        *("util._pywrap_utils", "util._pywrap_nest", "util.fast_module_type", "client._pywrap_tf_session"),
        *("framework.ops", "framework._dtypes", "framework._pywrap_python_api_dispatcher"),
    )
)
_FILE_CLASS = "FileIO"
_RESOURCE = tf.resource.as_datatype_enum
_GRAPH_GRADIENTS_CODE: CodeType = inspect.unwrap(gradients_util._GradientsHelper).__code__
_XLA_ATTRS = ("_XlaMustCompile", "_XlaCompile", "_XlaScope", "_noinline")
_IMPLEMENTATION_ATTRS = ("api_implements", "api_preferred_device")


class OpCall(NamedTuple):
    """An eager op, as TensorFlow's slow path gets it."""

    type: str
    inputs: list[Tensor]
    attrs: Attrs
    output_count: int

    @property
    def settings(self) -> dict[str, Nest]:
        """Returns the op's attributes, by name."""
        return dict(zip(self.attrs[::2], self.attrs[1::2]))

    @property
    def named_inputs(self) -> dict[str, Tensor]:
        """Returns the op's inputs by name. It does not work for an op that takes lists of tensors."""
        return dict(zip((arg.name for arg in op_def(self.type).input_arg), self.inputs))


@functools.cache
def raw_op_parameters(op_type: str) -> dict[str, str]:
    """Maps the inputs and attributes that an op's function in `tf.raw_ops` takes to the names of its parameters.

    That function takes the inputs first and in order, some under other names, and infers some attributes from them.
    """
    parameters = list(inspect.signature(getattr(tf.raw_ops, op_type)).parameters)
    inputs = [arg.name for arg in op_def(op_type).input_arg]
    return dict(zip([*inputs, *parameters[len(inputs) :]], parameters))


def call_raw_op(op_type: str, arguments: Mapping[str, Nest]) -> list[Tensor]:
    """Runs an op, or adds it to the graph being traced. `arguments` has the names of the op's definition."""
    parameters = raw_op_parameters(op_type)
    given = {parameters[name]: value for name, value in arguments.items() if name in parameters}
    result = getattr(tf.raw_ops, op_type)(**given)
    return [value for value in tf.nest.flatten(result) if tf.is_tensor(value)]


def are_eager(values: Sequence[object]) -> bool:
    """Says whether all the values are eager tensors."""
    return set(map(type, values)) <= {EagerTensor}


def handles_in(values: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors that are resources.

    Every op asks this, and `dtype` would cost Python calls under the trace function.
    """
    found = []
    for value in values:
        dtype = value._datatype_enum() if type(value) is EagerTensor else value.dtype
        if dtype == _RESOURCE:
            found.append(value)
    return found


def writes_files_natively(file: str) -> bool:
    """Says whether this file of TensorFlow's writes files in a way that no audit hook sees."""
    return places.is_tensorflow(file) and any(part in file.replace("\\", "/") for part in _FILE_MODULES)


def tracks_attributes(file: str) -> bool:
    """Says whether this file of TensorFlow's keeps track of an object's attributes."""
    return places.is_tensorflow(file) and any(part in file.replace("\\", "/") for part in _TRACKING_MODULES)


def writes_for_itself(file: str) -> bool:
    """Says whether this file of TensorFlow's has outside effects that a replay needs.

    AutoGraph writes its code to files, and a strategy starts a thread for each replica.
    """
    parts = ("/python/autograph/", "/python/distribute/mirrored_run")
    return places.is_tensorflow(file) and any(part in file.replace("\\", "/") for part in parts)


def only_reads_files(frame: FrameType) -> bool:
    """Says whether a frame of a module that writes files natively is harmless.

    A file of `tf.io.gfile` is harmless for as long as it is not written.
    """
    name, file = frame.f_code.co_name, frame.f_locals.get("self")
    if name.startswith(_FILE_READS):
        return True
    is_file = any(base.__name__ == _FILE_CLASS for base in type(file).__mro__)
    return is_file and (name == "__init__" or not vars(file)["_write_check_passed"])


def op_call(args: Args) -> OpCall:
    """Makes an `OpCall` from the arguments of `TFE_Py_Execute`."""
    inputs, attrs = op_calls.slow_inputs_and_attrs(args)
    return OpCall(op_calls.op_type(False, args), inputs, tuple(attrs), op_calls.slow_output_count(args))


def gradient_arguments(args: Args, kwargs: Kwargs) -> tuple[Nest, Nest]:
    """Returns the target and the sources, from the arguments of `GradientTape.gradient`."""
    named = {**dict(zip(("target", "sources"), args)), **kwargs}
    return named["target"], named["sources"]


def cond_branches(
    pred: Tensor, true_fn: Callable[[], Nest], false_fn: Callable[[], Nest], name: Optional[str] = None
) -> tuple[Callable[[], Nest], Callable[[], Nest]]:
    """Picks the branches from the arguments of `COND`, in the order of the index that selects them: False is 0."""
    return false_fn, true_fn


def unrolled_loop(
    passes: int, cond: Callable[..., Nest], body: Callable[..., Nest], loop_vars: Nest, **options: object
) -> Nest:
    """Gives what `WHILE` returns for these arguments, by calling its body so many times in Python."""
    values = tf.nest.map_structure(_as_loop_variable, list(loop_vars))
    for _ in range(passes):
        cond(*values)
        result = body(*values)
        values = list(result) if isinstance(result, (list, tuple)) else [result]
    cond(*values)
    flat = tf.nest.flatten(values)
    if len(flat) == 1 and not options.get("return_same_structure", True):
        return flat[0]
    return tf.nest.pack_sequence_as(loop_vars, flat)


def is_for_over_a_dataset(registry: object, value: object) -> bool:
    """Says whether these arguments of `FOR_LOOKUP` are those of a `for` over a dataset."""
    return registry is control_flow.for_loop_registry and isinstance(value, tf.data.Dataset)


def unrolled_dataset_loop(
    elements: Sequence[Sequence[Tensor]], dataset: Dataset, _: object, body: Callable[[Nest], None], *__: object
) -> None:
    """Does the work of AutoGraph's `for` over a dataset in Python, for these flat elements."""
    for element in elements:
        body(structure.from_compatible_tensor_list(dataset.element_spec, list(map(tf.identity, element))))


@functools.cache
def eager_while_line() -> tuple[str, int]:
    """Returns the file and line of the Python loop that `tf.while_loop` is eagerly."""
    function = inspect.unwrap(while_loop.while_loop)
    lines, first = inspect.getsourcelines(function)
    offset = [line.strip() for line in lines].index("while cond(*loop_vars):")
    return function.__code__.co_filename, first + offset


def recomputed_block(function: Callable[..., Nest]) -> Optional[Callable[..., Nest]]:
    """Returns the block that `tf.recompute_grad` was given, if it made this function of it."""
    code = getattr(function, "__code__", None)
    if code is None or not any(code is inner for inner in inspect.unwrap(tf.recompute_grad).__code__.co_consts):
        return None
    return inspect.getclosurevars(function).nonlocals["f"]


def _as_loop_variable(value: Nest) -> Nest:
    return tf.convert_to_tensor(value) if isinstance(value, (int, float)) else value


def without_effect_on_items(array: Nest, write: Callable[[], Nest]) -> Nest:
    """Makes one of `ARRAY_WRITES` as a graph does: the array learns the element's shape, and keeps its items."""
    items = list(array._tensor_array)
    result = write()
    array._tensor_array = items
    return result


def array_items(array: Nest) -> list[Optional[Tensor]]:
    """Returns an eager TensorArray's own list, with None where nothing was written."""
    return array._tensor_array


def is_loss_scale(variable: Variable) -> bool:
    """Recognises a loss scale by the names that Keras 3 and Keras 2 give the variable of their LossScaleOptimizer."""
    return variable.name.split(":")[0].endswith(("dynamic_scale", "current_loss_scale"))


def switch_off_xla(definition: FunctionDef) -> None:
    """Removes every request for XLA from a function and its nodes."""
    for holder in (definition, *definition.node_def):
        for attr in _XLA_ATTRS:
            holder.attr.pop(attr, None)


def implements_api(definition: FunctionDef) -> bool:
    """Says whether Grappler may swap this function for another that names the same API."""
    return _IMPLEMENTATION_ATTRS[0] in definition.attr


def raised_for_graph_gradients(error: BaseException) -> bool:
    """Says whether the error is the refusal of `tf.gradients` or `tf.hessians` to run eagerly."""
    return any(frame.f_code is _GRAPH_GRADIENTS_CODE for frame, _ in traceback.walk_tb(error.__traceback__))


def forget_implemented_api(definition: FunctionDef) -> None:
    """Removes the name of the API that a function implements.

    Grappler may swap a function for any other that names the same API, and a copy must not be a candidate.
    """
    for attr in _IMPLEMENTATION_ATTRS:
        definition.attr.pop(attr, None)


def add_input(definition: FunctionDef, name: str, like: Tensor) -> None:
    """Adds an argument whose static shape Grappler can see."""
    index = len(definition.signature.input_arg)
    definition.signature.input_arg.add(name=name, type=like.dtype.as_datatype_enum)
    definition.arg_attr[index].attr[OUTPUT_SHAPES_ATTR].list.shape.append(like.shape.as_proto())


def is_runtime_attr(name: str) -> bool:
    """Says whether an attribute of a node is for the runtime, so that the op's kernel does not take it."""
    return name.startswith("_")
