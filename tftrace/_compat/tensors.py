"""Tensors and variables, whichever library wraps them."""

import functools
from typing import Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import internals
from tftrace._compat.aliases import DType, FuncGraph, Handle, Tensor, TensorKey, Variable
from tftrace._compat.internals import EagerTensor

# Bound now, so that tftrace's own reads do not pass through its hook.
_host_view = EagerTensor._numpy_internal


def is_eager(value: object) -> bool:
    return type(value) is EagerTensor


def is_symbolic(value: object) -> bool:
    return issubclass(type(value), tf.Tensor) and type(value) is not EagerTensor


def host_view(tensor: Tensor) -> np.ndarray:
    """The tensor's values; on the CPU this shares its memory."""
    return np.asarray(_host_view(tensor))


def exact_values(tensor: Tensor) -> np.ndarray:
    """The tensor's values. With `host_view`, a single string would lose the zero bytes at its end."""
    return np.asarray(_host_view(tensor), object if tensor.dtype == tf.string else None)


def plain_values(tensor: Tensor) -> np.ndarray:
    """The tensor's values, or an empty array for a handle or a variant, which have none."""
    return np.empty(0) if tensor.dtype in (tf.resource, tf.variant) else host_view(tensor)


def on_host(tensor: Tensor) -> bool:
    return "CPU" in tensor.backing_device


def to_host(tensor: Tensor) -> Tensor:
    if on_host(tensor) or tensor.dtype in (tf.resource, tf.variant):
        return tensor
    with tf.device("CPU:0"):
        return internals.execute("Identity", [tensor], ("T", tensor.dtype.as_datatype_enum), 1)[0]


def alias_of(tensor: Tensor) -> Tensor:
    """Makes a second handle to a host tensor's memory. A handle keeps each device copy that an op has made of it."""
    if not is_eager(tensor) or not on_host(tensor) or tensor.dtype in (tf.resource, tf.variant):
        return tensor
    with tf.device(tensor.backing_device):
        return internals.execute("Identity", [tensor], ("T", tensor.dtype.as_datatype_enum), 1)[0]


def byte_size(tensor: Tensor) -> int:
    return 0 if tensor.dtype in (tf.resource, tf.variant) else tensor._num_elements() * max(tensor.dtype.size, 1)


def key_of(tensor: Tensor) -> TensorKey:
    """The number of a tensor, which unlike its `id` is never reused."""
    return tensor._id


def python_attributes(tensor: Tensor) -> dict[str, object]:
    """What Python code has hung on a tensor; tf.function passes none of it in or out."""
    own = ("_id", "_name", "_shape_val", "_handle_data", "_dtype", "_op", "_value_index", "_tf_output", "_consumers")
    return {name: value for name, value in getattr(tensor, "__dict__", {}).items() if name not in own}


def as_variable(value: object) -> Optional[Variable]:
    """The tf.Variable behind a Keras 3 variable or Keras 2's casting wrapper."""
    kind: type = type(value)
    inner = _wrapped_variable_attribute(kind)
    if inner:
        value = vars(value).get(inner, value)
    return value if issubclass(type(value), tf.Variable) else None


@functools.lru_cache(maxsize=256)
def _wrapped_variable_attribute(kind: type) -> Optional[str]:
    bases = {(str(base.__module__).split(".")[0], base.__name__) for base in kind.__mro__}
    if bases & {("keras", "KerasVariable"), ("keras", "Variable")}:
        return "_value"
    return "_variable" if any(name == "AutoCastVariable" for _, name in bases) else None


def components(variable: Variable) -> list[Variable]:
    """The plain variables, one for each replica."""
    parts = vars(variable).get("_values") or [variable]
    return [part for part in parts if isinstance(part, internals.ResourceVariable)]


def variable_name(value: Variable) -> str:
    return getattr(value, "path", None) or str(value.name).split(":")[0]


def read(handle: Handle, dtype: DType) -> Tensor:
    """Reads a variable. On the CPU this costs no copy until the variable is next written."""
    return internals.execute("ReadVariableOp", [handle], ("dtype", dtype.as_datatype_enum), 1)[0]


def assign(handle: Handle, value: Tensor) -> None:
    internals.execute("AssignVariableOp", [handle, value], ("dtype", value.dtype.as_datatype_enum), 0)


def variable_like(handle: Handle, value: Tensor) -> Handle:
    """Makes a new variable on the same device as this one. It lives as long as its handle."""
    data = getattr(handle, "_handle_data", None)
    shape = tf.TensorShape(data.shape_and_type[0].shape if data else None)
    sizes = None if shape.rank is None else shape.as_list()
    attrs = ("shared_name", internals.anonymous_name(), "dtype", value.dtype.as_datatype_enum, "shape", sizes)
    with tf.device(handle.device):
        (made,) = internals.execute("VarHandleOp", [], attrs, 1)
    assign(made, value if "CPU" in handle.device else alias_of(value))
    return made


def placeholder(is_resource: bool) -> Tensor:
    """Makes an empty iterator or an empty variant, for a graph's argument that no replay reads."""
    if is_resource:
        return internals.execute("AnonymousIteratorV3", [], ("output_types", [tf.bool], "output_shapes", [None]), 1)[0]
    return internals.execute("OptionalNone", [], (), 1)[0]


def read_last(handle: Handle, dtype: DType) -> Tensor:
    """Reads a variable that is not used again. A plain read would copy one that has had a sparse update."""
    internals.execute("DisableCopyOnRead", [handle], (), 0)
    return read(handle, dtype)


def variable_dtype(handle: Handle) -> Optional[DType]:
    """The dtype of the variable behind a resource handle; None for a table, an iterator and the like."""
    if handle.dtype != tf.resource:
        return None
    data = getattr(handle, "_handle_data", None)
    if not data or len(data.shape_and_type) != 1 or data.shape_and_type[0].dtype == tf.variant.as_datatype_enum:
        return None
    return tf.as_dtype(data.shape_and_type[0].dtype)


def holds_floats(handle: Handle) -> bool:
    dtype = variable_dtype(handle)
    return dtype is not None and dtype.is_floating


def variable_shape(handle: Handle) -> list[int]:
    return [max(dim.size, 0) for dim in handle._handle_data.shape_and_type[0].shape.dim]


def static_shape(value: Union[Tensor, Variable]) -> Optional[tuple[Optional[int], ...]]:
    if type(value) is EagerTensor:
        return value._shape_tuple()
    shape = value.shape if type(value.shape) is tf.TensorShape else tf.TensorShape(value.shape)
    return None if shape.rank is None else tuple(shape.as_list())


def replica_index() -> Optional[int]:
    replica = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
    if replica is None or replica.num_replicas_in_sync == 1:
        return None
    index = replica._replica_id
    return index if isinstance(index, int) else None


def building_legacy_graph() -> bool:
    """Whether ops now go into a `tf.Graph` of TensorFlow 1, which no tf.function call will run."""
    return not tf.executing_eagerly() and not isinstance(internals.default_graph(), FuncGraph)


def is_local(tensor: Tensor) -> bool:
    """Whether a tensor belongs to the graph being traced, or is an eager one when none is."""
    if tf.executing_eagerly():
        return is_eager(tensor)
    return is_symbolic(tensor) and tensor.graph is internals.default_graph()
