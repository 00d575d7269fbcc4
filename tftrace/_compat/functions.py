"""Looks inside tf.function objects, their graphs and the types of their arguments."""

import contextlib
import functools
import os
import sys
import weakref
from types import CodeType, FrameType, FunctionType
from typing import Any, Callable, Optional

import tensorflow as tf
import wrapt
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.eager import backprop
from tensorflow.python.eager.polymorphic_function import function_type_utils
from tensorflow.python.ops import gradients_impl, script_ops
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph, WhileCondFuncGraph
from tensorflow.python.util import nest

from tftrace._compat import tensors
from tftrace._compat.aliases import (
    AtomicFunction,
    ConcreteFunction,
    Dataset,
    DatasetFunction,
    EagerContext,
    FuncGraph,
    Function,
    FunctionDef,
    Handle,
    Nest,
    NodeDef,
    Operation,
    Signature,
    Tensor,
    TensorSpec,
    TraceType,
    TracingOptions,
    Variable,
)
from tftrace._compat.internals import op_def
from tftrace._compat.patching import Args, Kwargs
from tftrace._state.places import (
    PACKAGE_DIR,
    Owner,
    Spot,
    generated_from,
    is_tensorflow,
    owner_of,
    register_generated,
    traceback_spots,
)
from tftrace._state.saved import describe
from tftrace._state.slots import MISSING, attributes_of, is_a

XLA_ATTR = "_XlaMustCompile"
_PY_FUNCTION_CALL = script_ops.EagerFunc.__call__.__code__
_TAPE_AND_HOOK_FILES = (PACKAGE_DIR, backprop.make_vjp.__code__.co_filename, os.path.dirname(wrapt.__file__) + os.sep)


def _locals_of_method(class_name: str, depth: int = 20) -> dict[str, Any]:
    """The tracing code is not told what it works for, but that object's method is on the stack."""
    frame = sys._getframe(1)
    for _ in range(depth):
        if frame.f_code.co_varnames[:1] == ("self",):
            values = frame.f_locals
            if any(base.__name__ == class_name for base in type(values.get("self")).__mro__):
                return values
        frame = frame.f_back or frame
    return {}


def function_being_traced(depth: int = 20) -> Optional[Function]:
    return _locals_of_method("Function", depth).get("self")


def dataset_stage_being_traced() -> tuple[Optional[DatasetFunction], Optional[Dataset]]:
    """The wrapper of the function, and the dataset whose elements it gets."""
    values = _locals_of_method("StructuredFunctionWrapper")
    return values.get("self"), values.get("dataset")


def _user_of_tape() -> FrameType:
    """The frame that is opening a tape or asking it for gradients, seen from inside a hook on the tape."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_TAPE_AND_HOOK_FILES):
        frame = frame.f_back
    return frame


def py_function_being_run() -> Optional[CodeType]:
    """The code of the user's function, if the tape being opened is the one that tf.py_function puts round it."""
    frame = _user_of_tape()
    if frame.f_code is not _PY_FUNCTION_CALL:
        return None
    function, _ = innermost(frame.f_locals["self"]._func)
    return getattr(function, "__code__", _PY_FUNCTION_CALL)


def gradient_is_for_an_op() -> bool:
    """Whether `tape.gradient` was called by py_function or recompute_grad, as a part of some other gradient."""
    code = _user_of_tape().f_code
    return code.co_name in ("eagerly_executed_grad", "inner_recompute_grad") and is_tensorflow(code.co_filename)


def is_call_of_tf_gradients() -> bool:
    """Whether the program itself called `tf.gradients`, asked from inside a hook.

    TensorFlow also differentiates its own branches and calls.
    """
    frame = _user_of_tape()
    caller = frame.f_back
    if frame.f_globals is not vars(gradients_impl) or caller is None:
        return False
    return not is_tensorflow(caller.f_code.co_filename) or caller.f_globals is vars(autograph_api)


def traces_for_function(options: TracingOptions) -> bool:
    """Whether a tf.function object will hold the trace."""
    return options.function_cache is not None


def traces_for_dataset(options: TracingOptions) -> bool:
    return bool((options.attributes or {}).get("_tf_data_function"))


def traces_for_xla(options: TracingOptions) -> bool:
    return bool((options.attributes or {}).get(XLA_ATTR))


def error_stack(error: BaseException) -> list[Spot]:
    """Where a tracing error came from, innermost first. AutoGraph keeps this apart from the traceback."""
    frames = getattr(getattr(error, "ag_error_metadata", None), "translated_stack", ())
    translated = [_spot(frame.filename, frame.lineno, frame.function_name or "<lambda>") for frame in frames]
    return translated + traceback_spots(error.__traceback__)


def innermost(python_function: Any) -> tuple[Any, Optional[object]]:
    """The function under any decorators, and the instance that it is bound to, which tf.function holds weakly."""
    instance = None
    for _ in range(32):
        if isinstance(python_function, functools.partial):
            python_function = python_function.func
        elif hasattr(type(python_function), "__func__"):
            instance = python_function.__self__
            if type(instance).__name__ == "TfMethodTarget":
                instance = instance.target
            python_function = python_function.__func__
        elif "_tf_decorator" in (attributes_of(python_function) or {}):
            python_function = python_function._tf_decorator.decorated_target
        elif "__wrapped__" in (attributes_of(python_function) or {}):
            python_function = python_function.__wrapped__
        elif not hasattr(type(python_function), "__code__") and hasattr(type(python_function).__call__, "__code__"):
            instance, python_function = python_function, type(python_function).__call__
        else:
            break
    return python_function, instance


def made_variables(function: Function) -> bool:
    return bool(function._created_variables)


def name_of(function: Function) -> str:
    return function._name


def atomic_of(concrete: ConcreteFunction) -> AtomicFunction:
    return concrete._inference_function


def graph_of(atomic: AtomicFunction) -> Optional[FuncGraph]:
    """The graph of a function.

    It is None also for one of TensorFlow 1's kind, which a few ops such as `ctc_loss` still make.
    """
    return getattr(atomic, "_cached_graph", None)


def called_functions(atomic: AtomicFunction) -> dict[str, AtomicFunction]:
    """The function and all that it calls, by name."""
    found, pending = {}, [atomic]
    while pending:
        current = pending.pop()
        name = tf.compat.as_str(current.name)
        if name not in found:
            found[name] = current
            graph = graph_of(current)
            pending += [*getattr(current, "children", ()), *(graph._functions.values() if graph else ())]
    return found


def graph_name(atomic: AtomicFunction) -> str:
    return atomic.graph.name


def definition_of(atomic: AtomicFunction) -> FunctionDef:
    return atomic.cached_definition


def runtime_of(atomic: AtomicFunction) -> EagerContext:
    """The object whose `call_function` runs this function."""
    return atomic._bound_context


def set_runtime(atomic: AtomicFunction, runtime: EagerContext) -> None:
    atomic._bound_context = runtime


def is_tape_forward(atomic: AtomicFunction) -> bool:
    return atomic.name.startswith(b"__forward")


def is_tape_backward(concrete: ConcreteFunction) -> bool:
    return "forward_function_name" in concrete._attrs


def is_control_flow_graph(graph: FuncGraph) -> bool:
    return isinstance(graph, FuncGraph) and graph.is_control_flow_graph


def function_graph(graph: FuncGraph) -> FuncGraph:
    """The graph of the function in which this branch or loop lies, or else the graph itself."""
    while is_control_flow_graph(graph):
        graph = graph.outer_graph
    return graph


def outermost_graph(graph: FuncGraph) -> FuncGraph:
    """The graph of the tf.function that Python called, given one that is being traced inside it."""
    while isinstance(getattr(graph, "outer_graph", None), FuncGraph):
        graph = graph.outer_graph
    return graph


def enclosing_loop(graph: FuncGraph) -> Optional[FuncGraph]:
    """The graph of the innermost loop's body or test that this graph is, or lies in, within one function."""
    while is_control_flow_graph(graph):
        if isinstance(graph, (WhileBodyFuncGraph, WhileCondFuncGraph)):
            return graph
        graph = graph.outer_graph
    return None


# For each line that AutoGraph has converted, the file of the latest function that its output has stood for.
_latest_files: dict[tuple[str, int], str] = {}


def _spot(file: str, line: int, function: str) -> Spot:
    """A line that TensorFlow has named, in the file that is in use now."""
    return _latest_files.get((file, line), file), line, function


def register_conversion(original: FunctionType, converted: Any, by_code: dict[CodeType, FunctionType]) -> None:
    """Notes which function, and which lines, a piece of AutoGraph's output stands for."""
    by_code[converted.__code__] = getattr(original, "__func__", original)
    file = converted.__code__.co_filename
    # AutoGraph reuses its output for an equal function in another file, as in a notebook cell that is run again.
    home = None if hasattr(original, "__wrapped__") else original.__code__.co_filename
    known = generated_from(file)
    if known is None or home not in (None, known):
        origins = {at.lineno: (origin.loc, origin.function_name) for at, origin in converted.ag_source_map.items()}
        lines = {line: (home or loc.filename, loc.lineno, name or "") for line, (loc, name) in origins.items()}
        register_generated(file, lines)
        _latest_files.update(((loc.filename, loc.lineno), home or loc.filename) for loc, _ in origins.values())


def is_in_cluster(node: NodeDef) -> bool:
    """Whether `tf.xla.experimental.compile` or a TPU strategy has marked a node.

    Only a cluster's declared outputs may leave it.
    """
    return "_xla_compile_id" in node.attr or "_tpu_replicate" in node.attr


def is_compiled(concrete: ConcreteFunction) -> bool:
    return XLA_ATTR in concrete._attrs and concrete._attrs[XLA_ATTR].b


def variables_of(concrete: ConcreteFunction) -> list[Variable]:
    """The variables that a trace uses and that are still alive."""
    return [variable for variable in (ref() for ref in concrete.graph._weak_variables) if variable is not None]


def op_stack(op: Operation) -> list[Spot]:
    """Where a graph op was made, innermost first."""
    return [_spot(frame.filename, frame.lineno, frame.name) for frame in reversed(list(op.traceback or ()))]


def op_stack_key(op: Operation) -> int:
    """The same for ops with the same stack, and several times quicker than reading that."""
    return hash(op.traceback)


def op_position(op: Operation) -> int:
    return op._id


def last_position(graph: FuncGraph) -> int:
    """The position of the op that was added last. TensorFlow numbers a graph's ops from 2."""
    return graph.version + 1


def eager_original(tensor: Tensor) -> Tensor:
    """What a captured tensor stands for outside all graphs."""
    while tensors.is_symbolic(tensor) and isinstance(tensor.graph, FuncGraph):
        outside = next((outer for outer, inner in tensor.graph.captures if inner is tensor), None)
        if outside is None:
            break
        tensor = outside
    return tensor


def foreign_capture_stack(concrete: ConcreteFunction) -> Optional[list[Spot]]:
    """Where a trace uses a tensor of another trace. TensorFlow notices that only when the graph is run."""
    foreign = [inner for outer, inner in concrete.graph.captures if tensors.is_symbolic(outer)]
    if not foreign:
        return None
    users = foreign[0].consumers()
    return op_stack(users[0]) if users else []


def captured_handle(graph: FuncGraph, variable: Variable) -> Optional[Handle]:
    """The placeholder through which a graph already reaches a variable."""
    handles = [part.handle for part in tensors.components(variable)]
    for outer, inner in graph.captures:
        if inner.dtype == tf.resource and any(eager_original(outer) is handle for handle in handles):
            return inner
    return None


def fresh_copy(function: Function) -> Function:
    """Makes a tf.function with the same code and options, and no traces."""
    return Function(
        function.python_function,
        function._name,
        input_signature=function.input_signature,
        autograph=function._autograph,
        jit_compile=function._jit_compile,
        experimental_autograph_options=function._experimental_autograph_options,
    )


def flat_inputs(concrete: ConcreteFunction, args: Args, kwargs: Kwargs) -> list[Tensor]:
    bound = function_type_utils.canonicalize_function_inputs(args, kwargs, concrete.function_type)
    return [*concrete.function_type.unpack_inputs(bound), *concrete.captured_inputs]


def flat_specs(signature: Signature) -> list[TensorSpec]:
    return signature.flat_inputs


def with_defaults(function: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    bound = function.function_type.bind_with_defaults(args, kwargs, function._default_values)
    return bound.args, bound.kwargs


def pack_outputs(concrete: ConcreteFunction, flat: list[Tensor]) -> Nest:
    return concrete.function_type.pack_output(flat)


def without_autograph() -> contextlib.AbstractContextManager[object]:
    """Switches AutoGraph off.

    Once traced, a method's `python_function` converts itself even when it is called eagerly.
    """
    return ag_ctx.ControlStatusCtx(status=ag_ctx.Status.DISABLED)


def leaves_with_paths(value: Nest) -> list[tuple[tuple[object, ...], Nest]]:
    return nest.flatten_with_tuple_paths(value, expand_composites=True)


def is_stateful(op_type: str) -> bool:
    definition = op_def(op_type)
    return definition is None or definition.is_stateful


def has_state(concrete: ConcreteFunction) -> bool:
    return atomic_of(concrete).call_options.is_stateful


def unrecorded_gradient(tape: tf.GradientTape, target: Nest, sources: Nest) -> Nest:
    """Calls `tape.gradient` beneath every patch, with zeros where there is no path."""
    method = tf.GradientTape.gradient
    while hasattr(method, "__wrapped__"):
        method = method.__wrapped__
    return method(tape, target, sources, unconnected_gradients=tf.UnconnectedGradients.ZERO)


def as_function(python_function: Callable[..., Nest]) -> Function:
    """Makes a tf.function of a wrapper of tftrace's own. AutoGraph converts only the user's code inside it."""
    return tf.function(python_function, autograph=False)


def is_public_op(python_function: object) -> bool:
    """Whether it is an op such as `tf.reduce_sum`.

    TensorFlow's own tf.functions wrap private code, so it was the user who wrapped this.
    """
    return "_tf_api_names" in (attributes_of(innermost(python_function)[0]) or {})


def belongs_to_tensorflow(function: Function) -> bool:
    if is_public_op(function.python_function):
        return False
    code = getattr(innermost(function.python_function)[0], "__code__", None)
    return code is not None and is_tensorflow(code.co_filename)


def belongs_to_a_library(function: Function) -> bool:
    code = getattr(innermost(function.python_function)[0], "__code__", None)
    return code is not None and owner_of(code.co_filename) is Owner.LIBRARY


def without_captures(concrete: Optional[ConcreteFunction], inputs: list[Tensor]) -> list[Tensor]:
    """The inputs of one call, apart from those that the graph holds anyway."""
    return inputs if concrete is None else inputs[: max(0, len(inputs) - len(concrete._captured_inputs))]


def is_loaded(function: Optional[Function], concrete: ConcreteFunction) -> bool:
    """Whether `tf.saved_model.load` made it."""
    # A model of TensorFlow 1 is loaded as a wrapped graph.
    makers = ("tensorflow.python.saved_model", "tensorflow.python.eager.wrap_function")
    return any(str(type(made).__module__).startswith(makers) for made in (function, concrete))


def argument_names(concrete: Optional[ConcreteFunction]) -> list[str]:
    """The keyword of each tensor that a signature takes."""
    return list(getattr(concrete, "_arg_keywords", None) or ())


def is_backward_node(node: NodeDef) -> bool:
    return any(scope.startswith(("gradient_tape", "gradients")) for scope in node.name.split("/")[:-1])


def parameters(signature: Signature) -> dict[str, TraceType]:
    return {name: parameter.type_constraint for name, parameter in signature.parameters.items()}


def children(trace_type: TraceType) -> Optional[dict[str, TraceType]]:
    """The parts of a container, each by how Python reaches it, such as `[0]` or `.x`. None for any other type."""
    kind, attributes = type(trace_type).__name__, getattr(trace_type, "__dict__", {})
    inner = attributes.get("components_tuple") or attributes.get("named_attributes") or trace_type
    if kind == "Dict":
        return {f"[{describe(key)}]": child for key, child in trace_type.mapping.items()}
    if kind in ("NamedTuple", "Attrs"):
        return {f".{name}": child for name, child in zip(inner.attribute_names, inner.attributes.components)}
    if kind in ("List", "Tuple"):
        return {f"[{index}]": child for index, child in enumerate(inner.components)}
    return None


def python_value(trace_type: TraceType) -> object:
    """The value or object that a trace was made for; MISSING for a type that holds none."""
    attributes = getattr(trace_type, "__dict__", {})
    for name in ("value", "_ref"):
        if name in attributes:
            held = attributes[name]
            return held() if is_a(held, weakref.ref) else held
    return MISSING
