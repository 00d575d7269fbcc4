"""Reads how layers, `fit` and tf.data pipelines are set up, and what a save of them holds."""

import contextlib
import dis
import functools
import inspect
import itertools
import random
import sys
from collections.abc import Iterator
from typing import Any, Callable, Optional, cast

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.ops import control_flow_util, resource_variable_ops

from tftrace._compat import functions, internals, keras, pipelines, tensors
from tftrace._compat.aliases import ConcreteFunction, Dataset, FuncGraph, Layer, Operation, Tensor, Variable
from tftrace._compat.patching import Args, Kwargs
from tftrace._state import places
from tftrace._state.places import Owner, Spot
from tftrace._state.saved import describe
from tftrace._state.settings import settings_in
from tftrace._state.slots import entries, is_a, is_scalar, unwrapped

CONSTRUCTORS = ((dataset_ops.DatasetV2, "__init__"), (resource_variable_ops.ResourceVariable, "__init__"))
_NOISE_LEVELS = ("rate", "dropout", "recurrent_dropout", "stddev", "_dropout")
_NOT_SETTINGS = {"name", "built", "trainable", "supports_jit", "supports_masking", "autocast", "input_spec"}
_FIT_ARGUMENTS = ("batch_size", "epochs", "shuffle", "steps_per_epoch", "validation_split", "initial_epoch")
# TensorFlow's checkpoints keep their own lists of an object's attributes under such names.
_CHECKPOINT_PREFIX = "_self_"
_DEEPEST_CONTAINER = 2
_MOST_ITEMS = 256
_LONGEST_SETTING = 8


def own_weights(layer: Layer) -> Iterator[tuple[Variable, bool]]:
    """The weights that are not a sublayer's, each with whether it was made to hold state."""
    attributes = vars(layer)
    for prefix in ("_trainable", "_non_trainable"):
        for weight in attributes.get(f"{prefix}_variables") or attributes.get(f"{prefix}_weights") or ():
            yield weight, prefix == "_non_trainable"
    # A stateful recurrent layer does not list these as weights.
    yield from ((state, True) for state in _recurrent_states(attributes.get("states", attributes.get("_states"))))


def _recurrent_states(states: object) -> list[Variable]:
    listed = list(entries(unwrapped(states))) if is_a(unwrapped(states), (list, tuple)) else []
    return [state for state in listed if tensors.as_variable(state) is not None]


def trainable_weights(layer: Layer) -> list[Variable]:
    """The trainable weights.

    There are none for a model that Keras 2 has not built, whose weights it refuses to list.
    """
    try:
        return list(layer.trainable_weights)
    except ValueError:
        return []


def raw_variables(layer: Layer) -> Iterator[tuple[str, Variable]]:
    """Each tf.Variable that the layer holds, directly or in containers, and that is not among its own weights."""
    own = {id(tensors.as_variable(weight)) for weight, _ in own_weights(layer)}
    for name, value in list(vars(layer).items()):
        if not name.startswith(_CHECKPOINT_PREFIX):
            held = _variables_in(value, _DEEPEST_CONTAINER)
            yield from ((name, variable) for variable in held if id(variable) not in own)


def _variables_in(value: object, depth: int) -> Iterator[Variable]:
    value = unwrapped(value)
    if is_a(value, tf.Variable):
        yield value
    elif depth and is_a(value, (list, tuple, dict)):
        for item in itertools.islice(entries(value), _MOST_ITEMS):
            yield from _variables_in(item, depth - 1)


def is_frozen(layer: Layer) -> bool:
    return not vars(layer).get("_trainable", True)


def is_metric(layer: Layer) -> bool:
    """Whether a layer is really a metric.

    In Keras 2 a metric is a layer. A preprocessing layer there has `update_state` too.
    """
    return hasattr(type(layer), "update_state") and hasattr(type(layer), "result")


def is_model(layer: Layer) -> bool:
    return hasattr(type(layer), "fit")


def is_user_defined(layer: Layer) -> bool:
    return str(type(layer).__module__).partition(".")[0] not in keras.PACKAGES


@functools.lru_cache(maxsize=512)
def training_parameter(layer_type: Any) -> Optional[tuple[int, object]]:
    """The position and default of `training` among the arguments of a layer's call."""
    parameters = list(inspect.signature(layer_type.call).parameters.values())[1:]
    return next(((at, p.default) for at, p in enumerate(parameters) if p.name == "training"), None)


def mode_of(layer: Layer) -> str:
    """What the training flag switches on in this layer itself."""
    layer_type: Any = type(layer)
    if not layer_type.call.__module__.startswith(keras.PACKAGES):
        return "unknown" if training_parameter(layer_type) else ""
    if any(base.__name__.startswith("BatchNormalization") for base in layer_type.__mro__):
        return "statistics"
    levels = [vars(part).get(name) for part in (layer, vars(layer).get("cell", layer)) for name in _NOISE_LEVELS]
    noisy = any(isinstance(level, float) and level > 0 for level in levels)
    return "draws" if noisy or layer_type.__name__.startswith("Random") else ""


def settings_of(layer: Layer) -> dict[str, str]:
    compute_dtype = getattr(vars(layer).get("_dtype_policy"), "compute_dtype", None)
    found = {"compute_dtype": str(compute_dtype)} if compute_dtype else {}
    for name, value in settings_in(layer).items():
        if name.startswith("_") or name in _NOT_SETTINGS:
            continue
        if is_scalar(value):
            found[name] = describe(value)
        elif type(value) is np.ndarray and not value.ndim:
            # Keras 2 keeps some numbers so, such as a slope.
            found[name] = describe(value[()])
        elif _is_short_sequence(value):
            found[name] = f"[{', '.join(map(describe, entries(unwrapped(value))))}]"
        elif name.endswith("activation"):
            found[name] = getattr(value, "__name__", type(value).__name__)
        elif name.endswith(("_regularizer", "_initializer", "_constraint")):
            found[name] = _described_with_numbers(value)
    return found


def _described_with_numbers(helper: object) -> str:
    """Describes a regularizer, an initializer or a constraint, as in `L2(l2=0.01)`."""
    numbers = []
    for key, item in settings_in(helper).items():
        is_number = isinstance(item, (int, float)) or type(item).__module__ == "numpy"
        if is_number and getattr(item, "size", 1) == 1 and not key.startswith(("_", "seed")):
            numbers.append(f"{key}={float(cast(float, item)):.6g}")
    return f"{getattr(helper, '__name__', type(helper).__name__)}({', '.join(numbers)})"


def _is_short_sequence(value: object) -> bool:
    """Whether a setting is a few scalars, such as the strides of a convolution."""
    items = unwrapped(value)
    return type(items) in (list, tuple) and 0 < len(items) <= _LONGEST_SETTING and all(map(is_scalar, items))


@functools.lru_cache(maxsize=512)
def takes_mask(layer_type: Any) -> bool:
    return any(map(is_mask_parameter, inspect.signature(layer_type.call).parameters))


def is_mask_parameter(name: str) -> bool:
    """Whether a parameter takes a mask. Keras fills in `mask`, and `query_mask` for an argument `query`."""
    return name.endswith("mask")


def mask_of(value: object) -> Optional[Tensor]:
    return getattr(value, "__dict__", {}).get("_keras_mask")


def symbolic_source(layer: Layer) -> Optional[object]:
    """The layer or operation of a functional model that gives this layer its first input."""
    nodes = vars(layer).get("_inbound_nodes") or ()
    given = tf.nest.flatten(nodes[0].input_tensors) if nodes else []
    history = getattr(given[0], "_keras_history", None) if given else None
    return history[0] if history else None


def has_table(layer: Layer) -> bool:
    return any("lookup_table" in vars(part) for part in keras.sublayers(layer))


def config_spot(layer: Layer) -> Optional[Spot]:
    """Where the layer's `get_config` is written, unless it is Keras's."""
    code = getattr(getattr(type(layer), "get_config", None), "__code__", None)
    return places.user_spot([(code.co_filename, code.co_firstlineno, code.co_name)]) if code else None


def input_names(layer: Layer) -> list[str]:
    """The names of a model's inputs. There are none unless it was made from `keras.Input`."""
    given = vars(layer).get("_inputs", vars(layer).get("inputs"))
    return [str(getattr(each, "name", "")) for each in entries(unwrapped(given))] if is_a(given, list) else []


def is_built(layer: Layer) -> bool:
    return bool(vars(layer).get("built", True))


def moving_statistics(layer: Layer) -> Optional[tuple[Variable, Variable, int, float]]:
    """The mean, variance, axis and epsilon of a batch normalization over one axis."""
    attributes = vars(layer)
    mean, variance = (tensors.as_variable(attributes.get(name)) for name in ("moving_mean", "moving_variance"))
    axes = tf.nest.flatten(attributes.get("axis"))
    if mean is None or variance is None or len(axes) != 1 or mode_of(layer) != "statistics":
        return None
    return tensors.components(mean)[0], tensors.components(variance)[0], axes[0], attributes["epsilon"]


def logits_of(output: Tensor) -> Tensor:
    """The tensor that Keras's losses really read, since they look past a final softmax or sigmoid."""
    return getattr(output, "__dict__", {}).get("_keras_logits", output)


def fit_arguments(fit: Callable[..., object], args: Args, kwargs: Kwargs) -> dict[str, str]:
    """Describes the arguments of a call of `fit`. The result is empty for a call that `fit` will refuse."""
    try:
        given = inspect.signature(fit).bind(*args, **kwargs).arguments
    except TypeError:
        return {}
    found = {name: describe(given[name]) for name in _FIT_ARGUMENTS if is_scalar(given.get(name, ()))}
    found.update({name: "given" for name in ("class_weight", "sample_weight") if given.get(name) is not None})
    callbacks = given.get("callbacks")
    if isinstance(callbacks, (list, tuple)):
        found["callbacks"] = ", ".join(type(callback).__name__ for callback in callbacks)
    found["x"] = feed_of(given.get("x"))
    return found


def feed_of(data: object) -> str:
    """What sort of thing was passed as `x`."""
    if is_a(data, (list, tuple, dict)) or hasattr(type(data), "shape"):
        return "arrays"
    return "dataset" if is_a(data, tf.data.Dataset) else "generator"


def batch_spots(data: object) -> list[Spot]:
    """The lines at which a generator yields its batches, or at which a dataset's `__getitem__` returns one."""
    code = getattr(data, "gi_code", None) if inspect.isgenerator(data) else None
    wanted = "YIELD_VALUE" if code else "RETURN_VALUE"
    code = code or getattr(getattr(type(data), "__getitem__", None), "__code__", None)
    if code is None or places.owner_of(code.co_filename) is not Owner.USER:
        return []
    starts, line, found = dict(dis.findlinestarts(code)), code.co_firstlineno, []
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname == wanted:
            found.append((code.co_filename, line, code.co_name))
    return found


def compile_arguments(model: Layer) -> dict[str, str]:
    """The arguments of `compile` that no op of the loss shows apart from the others."""
    compiled_loss = vars(model).get("_compile_loss", vars(model).get("compiled_loss"))
    weights = getattr(compiled_loss, "_user_loss_weights", None)
    if weights is None:
        return {}
    return {"loss_weights": f"[{', '.join(map(describe, tf.nest.flatten(weights)))}]"}


def pipeline_stages(dataset: Dataset) -> Iterator[tuple[Dataset, str, Optional[int], list[FuncGraph]]]:
    """Each stage with its name, its buffer or batch size, and the graphs of its functions; last first."""
    seen, pending = set(), [dataset]
    while pending:
        current = pending.pop()
        if id(current) not in seen:
            seen.add(id(current))
            name, inputs, attributes = pipelines.stage_parts(current)
            size = attributes.get("batch_size", attributes.get("buffer_size"))
            graphs = [wrapper.function.graph for wrapper in current._functions()]
            yield current, name, int(tensors.host_view(size)) if tensors.is_eager(size) else None, graphs
            pending += inputs


def talks_to_other_workers(concrete: ConcreteFunction) -> bool:
    """Whether a collective op of the trace belongs to a group that has more members than the trace has devices."""
    called = functions.called_functions(functions.atomic_of(concrete)).values()
    graphs = filter(None, map(functions.graph_of, called))
    collectives = [op for graph in graphs for op in graph.get_operations() if op.type.startswith("Collective")]
    devices = {op.device for op in collectives}
    return any(_group_size(op) != len(devices) for op in collectives)


def _group_size(collective: Operation) -> Optional[int]:
    named = dict(zip((arg.name for arg in collective.op_def.input_arg), collective.inputs))
    return tf.get_static_value(named["group_size"]) if "group_size" in named else None


def compiles(graph: FuncGraph) -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(graph)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds every global stream, and puts the seeds back afterwards."""
    python, numpy, tensorflow = random.getstate(), np.random.get_state(), internals.seed_state()
    try:
        random.seed(seed)
        np.random.seed(seed)
        tf.random.set_seed(seed)
        for package in keras.loaded_packages():
            sys.modules[package].utils.set_random_seed(seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        internals.restore_seed_state(tensorflow)


def left_out_of_checkpoint(checkpoint: tf.train.Checkpoint) -> Iterator[tuple[Layer, Variable]]:
    """The trainable weights of its layers that it does not reach. Call it after the checkpoint has been written."""
    objects, _ = checkpoint._saver._graph_view.breadth_first_traversal()
    held = {id(tensors.as_variable(each)) for each in objects}
    layers = {id(inner): inner for outer in keras.layers_among(objects) for inner in keras.sublayers(outer)}
    for layer in layers.values():
        for weight, is_state in own_weights(layer):
            if not is_state and not is_frozen(layer) and id(tensors.as_variable(weight)) not in held:
                yield layer, weight


def left_out_of_keras_file(model: Layer) -> Iterator[tuple[Layer, Variable]]:
    """The variables that a `.keras` file lacks.

    Keras 3 saves only its own variables, unless a layer has its own way of saving.
    """
    for layer in keras.sublayers(model):
        saver = getattr(type(layer), "save_own_variables", None)
        if saver is not None and saver.__module__.startswith(keras.PACKAGES):
            yield from ((layer, variable) for _, variable in raw_variables(layer))
