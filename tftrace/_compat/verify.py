"""Checks every private name of TensorFlow that this package uses. Importing it checks the names that are imported."""

import functools
import importlib
import inspect
import itertools
import re
from pathlib import Path

from tftrace._compat import chance, functions, internals, op_calls, python_calls, replaying, training
from tftrace._compat.aliases import EagerContext
from tftrace._state import frameworks

_METHODS = (
    *internals.TRACING_HOT_SPOTS,
    *training.CONSTRUCTORS,
    (EagerContext, "call_function"),
    (EagerContext, "get_function_def"),
    (EagerContext, "add_function_def"),
    (EagerContext, "remove_function"),
    (internals.EagerTensor, "_id"),
    (internals.EagerTensor, "_handle_data"),
    (internals.EagerTensor, "_num_elements"),
    (internals.EagerTensor, "_shape_tuple"),
)
_FUNCTIONS = "python.eager.polymorphic_function"
# Attributes of instances, names of classes and inner functions, and strings, by the module that defines them.
# Nothing has these until something is traced, so they are looked for in the module's source.
_WORDS = {
    f"{_FUNCTIONS}.polymorphic_function": (
        "Function _name _created_variables _default_values _autograph _jit_compile _experimental_autograph_options"
    ),
    f"{_FUNCTIONS}.concrete_function": (
        "_inference_function _attrs function_type captured_inputs _captured_inputs __forward_"
    ),
    f"{_FUNCTIONS}.atomic_function": "_bound_context _cached_graph cached_definition children call_options is_stateful",
    f"{_FUNCTIONS}.attributes": (
        f"{functions.XLA_ATTR} {internals.INPUT_SHAPES_ATTR} _tf_data_function forward_function_name "
        "_XlaCompile _XlaScope _noinline api_implements api_preferred_device"
    ),
    f"{_FUNCTIONS}.function_type_utils": "canonicalize_function_inputs",
    f"{_FUNCTIONS}.tf_method_target": "TfMethodTarget target",
    f"{_FUNCTIONS}.tracing_compilation": "function_cache attributes",
    "core.function.polymorphism.function_type": (
        "bind_with_defaults flat_inputs type_constraint unpack_inputs pack_output"
    ),
    "core.function.trace_type.default_types": (
        "Dict NamedTuple Attrs List Tuple mapping components components_tuple named_attributes attribute_names _ref"
    ),
    "python.autograph.impl.api": "ag_source_map ag_error_metadata autograph_info__",
    "python.autograph.pyct.error_utils": "translated_stack",
    "python.checkpoint.checkpoint": "_saver _graph_view",
    "python.checkpoint.graph_view": "breadth_first_traversal",
    "python.compiler.xla.xla": "_xla_compile_id",
    "python.tpu.tpu_replication": "_tpu_replicate",
    "python.data.ops.dataset_ops": "_inputs _functions _options_attr",
    "python.data.ops.from_tensors_op": "_structure",
    "python.data.ops.iterator_ops": "_iterator_resource _dataset",
    "python.data.ops.structured_function": "StructuredFunctionWrapper dataset _func _input_structure",
    "python.distribute.distribute_lib": "_replica_id",
    "python.distribute.values": "_values",
    "python.eager.backprop": "_persistent _recording",
    "python.eager.context": "_handle _seed _rng function_call_options as_attrs config_proto",
    "python.eager.core": "_NotOkStatusException _status_to_exception",
    "python.framework.errors_impl": "_message",
    "python.framework.func_graph": "_weak_variables is_control_flow_graph outer_graph captures external_captures",
    "python.framework.ops": " ".join(
        ("_id _functions _gradient_registry", internals.OUTPUT_SHAPES_ATTR, internals.COLOCATION_ATTR)
    ),
    "python.lib.io.file_io": "FileIO _write_check_passed",
    "python.ops.custom_gradient": "inner_recompute_grad",
    "python.ops.script_ops": "_func _py_funcs eagerly_executed_grad",
    "python.ops.tensor_array_ops": "_tensor_array",
    "python.trackable.data_structures": " ".join(
        (*frameworks.CONTAINER_PROXIES, frameworks.LIST_PROXY, frameworks.LIST_PROXY_ITEMS)
    ),
    "python.util.tf_export": "_tf_api_names",
    "python.util.tf_decorator": "_tf_decorator decorated_target",
}


def verify() -> None:
    """Raises AttributeError or ImportError where a private name is gone or takes other parameters."""
    for_replay = (replaying.COND, replaying.WHILE, replaying.ARRAY_ITEM, *replaying.ARRAY_WRITES, *replaying.JOINS)
    for_playback = (python_calls.DISPATCH, python_calls.EAGER_NUMPY, replaying.GLOBAL_SEED, replaying.OP_SEED)
    for target in (
        *internals.TARGETS.values(),
        *for_replay,
        replaying.FOR_LOOKUP,
        *replaying.CONTAINER_CHECKS,
        *for_playback,
        *chance.TARGETS,
    ):
        _check_parameters(target)
    for owner, name in _METHODS:
        getattr(owner, name)
    for module, words in _WORDS.items():
        missing = _missing_words(f"tensorflow.{module}", words)
        if missing:
            raise AttributeError(f"tensorflow.{module} no longer has {', '.join(missing)}")
    if internals.op_def(internals.EAGER_CONST) is None:
        raise AttributeError(f"the op {internals.EAGER_CONST} is gone")
    op_calls.verify()


def _check_parameters(target: internals.Target) -> None:
    function = getattr(target.owner, target.name)
    if not target.parameters:
        return
    parameters = inspect.signature(function).parameters.values()
    named = [item.name for item in itertools.takewhile(lambda item: item.kind != item.VAR_POSITIONAL, parameters)]
    expected = target.parameters
    if len(named) < len(parameters):
        # Another library's patch may take `*args`, and then says nothing about the original.
        expected = expected[: len(named)]
    if tuple(named[: len(target.parameters)]) != expected:
        raise AttributeError(f"{target.name} no longer takes {', '.join(target.parameters)}")


@functools.cache
def _missing_words(module: str, words: str) -> list[str]:
    """The words that a module's source lacks. Nothing is missing from a build that ships no source."""
    path = Path(importlib.import_module(module).__file__ or "")
    if path.suffix != ".py" or not path.is_file():
        return []
    source = path.read_text(encoding="utf-8")
    return [word for word in words.split() if not _has_word(source, word)]


def _has_word(source: str, word: str) -> bool:
    # A pattern that begins with the word itself is found many times faster than one that begins with `\b`.
    return re.search(rf"{word}\b(?<=\b{word})", source) is not None
