"""Tells what a type of op does, from its registered definition: whether it draws, writes, raises or only computes."""

import enum
import functools
from collections.abc import Collection
from typing import Union

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import gen_array_ops, gen_math_ops, gen_nn_ops

from tftrace._compat.aliases import NodeDef
from tftrace._compat.internals import EAGER_CONST, op_def
from tftrace._compat.replaying import OpCall

# The two attributes, or inputs, that seed a random kernel.
SEED, OP_SEED = "seed", "seed2"
# The attribute of the random kernels that draw only if it is above 0.
_DROPOUT = "dropout"
# Ops whose names start so leave a resource as it is.
_READ_ONLY = (
    *("Identity", "ReadVariableOp", "ResourceGather", "VariableShape", "VarIsInitializedOp", "LookupTableFind"),
    *("LookupTableSize", "LookupTableExport", "DisableCopyOnRead", EAGER_CONST),
)
# TensorFlow calls these stateful only so that they are not folded or left out.
_HARMLESS = frozenset(
    {"Assert", "CheckNumerics", "CheckNumericsV2", "DeepCopy", "DeviceIndex", "Empty", "GuaranteeConst", "SyncDevice"}
    | {"NonDeterministicInts", "StatelessRandomGetAlg", "Timestamp", "ReadFile", "Restore", "RestoreV2"}
    | {"DatasetCardinality", "DatasetFingerprint", "DatasetToGraph", "DatasetToGraphV2", "PyFunc", "EagerPyFunc"}
)
_WAYS_OUT = ("address", "server_address", "data_source_name", "debug_urls")
_TOTAL = frozenset({"Cast", "Const", "Einsum", "LogicalAnd", "LogicalNot", "LogicalOr", "OneHot", "Select", "SelectV2"})
_CHECKING = frozenset({"HistogramFixedWidth", "Range", "EnsureShape", "SparseSoftmaxCrossEntropyWithLogits"})
_RESOURCE, _VARIANT = tf.resource.as_datatype_enum, tf.variant.as_datatype_enum
# TensorFlow makes one module, gen_NAME_ops, for each family. An op of any other family is refused, and so is a new one.
_FAMILIES = frozenset(
    {"array", "math", "nn", "linalg", "spectral", "special_math", "bitwise", "manip", "image", "audio", "string"}
    | {"sparse", "sparse_csr_matrix", "ragged_array", "ragged_math", "ragged_conversion", "composite_tensor", "set"}
    | {"list", "map", "optional", "count", "parsing", "ctc", "rnn", "cudnn_rnn", "training", "resource_variable"}
    | {"random", "stateless_random", "stateless_random_v2", "stateful_random", "random_index_shuffle"}
    | {"candidate_sampling"}
)
# The harmless members of other families.
_SINGLE_OPS = frozenset(
    {"NoOp", "Assert", "Timestamp", "DeviceIndex", "SyncDevice", "DynamicPartition", "DynamicStitch"}
    | {"ParallelDynamicStitch", "LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2", "SummaryWriter"}
    | {"AnonymousIteratorV3", "MakeIterator", "DeleteIterator", "FakeParam", "XlaDynamicSlice", "XlaDynamicUpdateSlice"}
)
# An op of those families that sets one of these reads a file, or sends its tensor to a debugger.
_OUTSIDE_ATTRS = ("memory_region_name", "vocab_file", "debug_urls", "debug_ops_spec")
# The attributes for the runtime that bear on a result. Others choose devices, executors and kernels.
KEPT_RUNTIME_ATTRS = frozenset(
    {"_XlaMustCompile", "_XlaCompile", "_XlaScope", "_noinline", "_input_shapes", "_output_shapes"}
    | {"_lower_using_switch_merge", "_read_only_resource_inputs", "_num_original_outputs", "_construction_context"}
    | {"_has_manual_control_dependencies", "_acd_function_control_output", "_user_specified_name"}
    | {"api_implements", "api_preferred_device"}
)
# Those attributes of a call node that choose how the runtime runs it.
CALL_OPTIONS = ("config", "config_proto", "executor_type")


class Randomness(enum.Enum):
    """Where an op's random numbers come from."""

    NONE = enum.auto()
    # The kernel keeps its place in a stream, as that of `tf.random.normal` does.
    KERNEL = enum.auto()
    # A tf.data stage, such as `shuffle`, whose iterator draws.
    DATASET = enum.auto()
    # The seed or the generator is an input, as in `tf.random.stateless_normal` and `tf.random.Generator`.
    INPUT = enum.auto()


def randomness_of(op: Union[NodeDef, OpCall]) -> Randomness:
    """Where one op's random numbers come from. A cuDNN RNN without dropout takes seeds, and draws nothing."""
    by_type = randomness_of_type(op.type if isinstance(op, OpCall) else op.op)
    if by_type is not Randomness.KERNEL:
        return by_type
    if isinstance(op, OpCall):
        is_idle = op.settings.get(_DROPOUT) == 0
    else:
        is_idle = _DROPOUT in op.attr and not op.attr[_DROPOUT].f
    return Randomness.NONE if is_idle else by_type


@functools.cache
def randomness_of_type(op_type: str) -> Randomness:
    definition = op_def(op_type)
    if definition is None:
        return Randomness.NONE
    inputs = {arg.name for arg in definition.input_arg}
    outputs = {arg.name for arg in definition.output_arg}
    if any(attr.name == OP_SEED for attr in definition.attr):
        return Randomness.KERNEL
    if inputs & {OP_SEED, "seed_generator"}:
        return Randomness.DATASET if outputs == {"handle"} and "Dataset" in op_type else Randomness.NONE
    is_seeded = SEED in inputs or {"key", "counter"} <= inputs or {"resource", "algorithm", "shape"} <= inputs
    # Ops that only turn a seed into a key and a counter draw nothing.
    draws = bool(outputs) and "counter" not in outputs
    return Randomness.INPUT if is_seeded and draws else Randomness.NONE


def draws_numbers(op_type: str) -> bool:
    """Whether the op's result is a random tensor."""
    return randomness_of_type(op_type) in (Randomness.KERNEL, Randomness.INPUT)


def makes_bare_numbers(op_type: str) -> bool:
    """Whether a random op takes only a shape and bounds, so that its result is the random bits and nothing else."""
    return {arg.name for arg in op_def(op_type).input_arg} <= {"shape", "minval", "maxval"}


def keeps_random_state(op_type: str) -> bool:
    """Whether a copy of the op would start its random stream again."""
    return randomness_of_type(op_type) in (Randomness.KERNEL, Randomness.DATASET)


def shares_state(op_type: str) -> bool:
    """Whether parallel calls of the op can race: for a random stream, a variable, or the state of Python code."""
    return (
        keeps_random_state(op_type)
        or writes_variable(op_type)
        or op_type in ("PyFunc", "EagerPyFunc", "RngReadAndSkip")
    )


def always_draws(op_type: str) -> bool:
    """Whether the op is there in order to draw. A cuDNN RNN has seeds too, and draws only if it has dropout."""
    return draws_numbers(op_type) and all(attr.name != _DROPOUT for attr in op_def(op_type).attr)


def reads_only_shape_and_seed(op_type: str) -> bool:
    """Whether the op makes random numbers or keys without reading data. A shuffle and a cuDNN RNN do read some."""
    definition = op_def(op_type)
    inputs = set() if definition is None else {arg.name for arg in definition.input_arg}
    return inputs == {SEED} or (draws_numbers(op_type) and "shape" in inputs)


@functools.cache
def shape_inputs(op_type: str) -> frozenset[int]:
    """The places of the inputs that give a shape, an axis or a range, and no data."""
    definition = op_def(op_type)
    arguments = [] if definition is None else list(definition.input_arg)
    if any(argument.number_attr or argument.type_list_attr for argument in arguments):
        return frozenset()
    steering = ("Tshape", "Tidx", "Index", "Tperm", "Tmultiples", "Tpaddings", "Taxis", "index_type", "Tdim")
    return frozenset(index for index, argument in enumerate(arguments) if argument.type_attr in steering)


def is_differentiable(op_type: str) -> bool:
    """Whether an op may have a gradient, as it does unless TensorFlow has declared it to have none."""
    try:
        return ops._gradient_registry.lookup(op_type) is not None
    except LookupError:
        return True


def only_reads(op_type: str) -> bool:
    """Whether the op leaves the resources that it is given as they are."""
    return op_type.startswith(_READ_ONLY)


def joins_devices(op_type: str) -> bool:
    """Whether the op waits for its counterparts on other devices."""
    return op_type.startswith(("Collective", "Nccl"))


def takes_dataset(op_type: str) -> bool:
    definition = op_def(op_type)
    return definition is not None and any("dataset" in arg.name for arg in definition.input_arg)


def writes_variable(op_type: str) -> bool:
    return op_type.startswith(("Assign", "ResourceApply", "ResourceScatter", "ResourceSparseApply", "ResourceStrided"))


def leads_outside(op_type: str) -> bool:
    """Whether the op is told of a server, a database or a debugger. TensorFlow does not call all of those stateful."""
    definition = op_def(op_type)
    return definition is not None and any(part.name in _WAYS_OUT for part in (*definition.input_arg, *definition.attr))


@functools.cache
def has_unknown_effect(op_type: str) -> bool:
    """Whether the op keeps or changes some state that is none of its resources, as one that sends or stages does."""
    definition = op_def(op_type)
    if definition is None:
        return False
    if leads_outside(op_type) or op_type == "Abort":
        return True
    if not definition.is_stateful or randomness_of_type(op_type) is not Randomness.NONE:
        return False
    types = [arg.type for arg in (*definition.input_arg, *definition.output_arg)]
    if "Dataset" in op_type:
        return _VARIANT not in [arg.type for arg in definition.output_arg] and op_type not in _HARMLESS
    return _RESOURCE not in types and op_type not in _HARMLESS


def accepts_any_values(op_type: str, data_inputs: Collection[int]) -> bool:
    """Whether the op raises for no input of a fitting shape. `data_inputs` are those that are data and no floats.

    That holds for arithmetic, layers and rearranging, unless data gives them an index, a size or a whole divisor.
    """
    if op_type in _TOTAL:
        return True
    is_known = any(hasattr(family, op_type) for family in (gen_math_ops, gen_nn_ops, gen_array_ops))
    if not is_known or op_type in _CHECKING:
        return False
    arguments = op_def(op_type).input_arg
    takes_lists = any(arg.number_attr or arg.type_list_attr for arg in arguments)
    are_operands = not takes_lists and all(arguments[index].type_attr == "T" for index in data_inputs)
    checks_values = divides(op_type) or "Pow" in op_type or "Bincount" in op_type
    return not data_inputs or (are_operands and not checks_values)


def divides(op_type: str) -> bool:
    return "Div" in op_type or "Mod" in op_type


def indexes_its_first_input(op_type: str) -> bool:
    """Whether the op's second input picks places in its first, as for a gather, a scatter or a loss's labels."""
    definition = op_def(op_type)
    names = [] if definition is None else [argument.name for argument in definition.input_arg]
    is_dense = names[:1] in (["params"], ["resource"], ["ref"], ["tensor"], ["features"])
    return is_dense and names[1:2] in (["indices"], ["labels"])


def takes_coordinates(op_type: str) -> bool:
    """Whether each row of an indexing op's indices is one place, with a column for each axis."""
    return "Nd" in op_type or op_type.startswith("TensorScatter")


def only_computes(node: NodeDef) -> bool:
    """Whether an op touches nothing but its inputs, and the variables that it is given."""
    if not _is_of_a_family(node.op):
        return False
    return not any(name in node.attr and (node.attr[name].s or node.attr[name].list.s) for name in _OUTSIDE_ATTRS)


@functools.lru_cache(maxsize=4096)
def _is_of_a_family(op_type: str) -> bool:
    definition, function = op_def(op_type), getattr(tf.raw_ops, op_type, None)
    if definition is None or any("func" in attr.type for attr in definition.attr):
        return False
    family = "" if function is None else function.__module__.rpartition(".gen_")[2].replace("_ops", "")
    return family in _FAMILIES or op_type in _SINGLE_OPS
