"""The ops that only compute: they touch nothing but their inputs, and the variables that they are given."""

import functools

import tensorflow as tf

from tftrace._compat.aliases import NodeDef
from tftrace._compat.internals import op_def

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


def only_computes(node: NodeDef) -> bool:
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
