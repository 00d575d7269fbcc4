"""Keras 3, Keras 2 and tf-keras behind one face. Never imports Keras: it looks at what the user has imported."""

import copy
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Callable, Optional, Protocol, Union, cast

import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import Layer, Optimizer, Tensor, Variable
from tftrace._compat.patching import Args, Kwargs
from tftrace._state.saved import describe
from tftrace._state.settings import settings_in
from tftrace._state.slots import is_scalar

# What an optimizer is asked to apply. A gradient is None where no path leads to its variable.
GradientPairs = list[tuple[Optional[Tensor], Variable]]

PACKAGES = ("keras", "tf_keras")
# (what it is, module under <package>.src, class or nothing, method). Each Keras has only some of these.
_TARGETS = (
    ("update", "optimizers.base_optimizer", "BaseOptimizer", "apply"),
    ("update", "optimizers.loss_scale_optimizer", "LossScaleOptimizer", "apply"),
    ("update", "optimizers.multi_optimizer", "MultiOptimizer", "apply"),
    ("update", "optimizers.optimizer", "_BaseOptimizer", "apply_gradients"),
    ("update", "optimizers.optimizer", "Optimizer", "apply_gradients"),
    ("update", "optimizers.legacy.optimizer_v2", "OptimizerV2", "apply_gradients"),
    ("update", "mixed_precision.loss_scale_optimizer", "LossScaleOptimizer", "apply_gradients"),
    ("update", "mixed_precision.loss_scale_optimizer", "LossScaleOptimizerV3", "apply_gradients"),
    ("learning_rate", "optimizers.base_optimizer", "BaseOptimizer", "_get_current_learning_rate"),
    ("learning_rate", "optimizers.legacy.optimizer_v2", "OptimizerV2", "_decayed_lr"),
    ("new_optimizer", "optimizers.base_optimizer", "BaseOptimizer", "__init__"),
    ("new_optimizer", "optimizers.optimizer", "_BaseOptimizer", "__init__"),
    ("new_optimizer", "optimizers.legacy.optimizer_v2", "OptimizerV2", "__init__"),
    ("layer_call", "layers.layer", "Layer", "__call__"),
    ("layer_call", "engine.base_layer", "Layer", "__call__"),
    ("new_layer", "layers.layer", "Layer", "__init__"),
    ("new_layer", "engine.base_layer", "Layer", "__init__"),
    ("add_weight", "layers.layer", "Layer", "add_weight"),
    ("add_weight", "engine.base_layer", "Layer", "add_weight"),
    ("set_weights", "layers.layer", "Layer", "set_weights"),
    ("set_weights", "engine.base_layer", "Layer", "set_weights"),
    ("set_weights", "models.model", "Model", "load_weights"),
    ("set_weights", "engine.training", "Model", "load_weights"),
    ("restore", "models.model", "Model", "load_weights"),
    ("restore", "engine.training", "Model", "load_weights"),
    ("restore", "saving.saving_lib", "", "load_model"),
    ("restore", "legacy.saving.legacy_h5_format", "", "load_model_from_hdf5"),
    ("restore", "saving.legacy.save", "", "load_model"),
    ("save", "models.model", "Model", "save_weights"),
    ("save", "engine.training", "Model", "save_weights"),
    ("save", "saving.saving_lib", "", "save_model"),
    ("save", "legacy.saving.legacy_h5_format", "", "save_model_to_hdf5"),
    ("save", "saving.legacy.save", "", "save_model"),
    ("compile", "trainers.trainer", "Trainer", "compile"),
    ("compile", "trainers.trainer", "BaseTrainer", "compile"),
    ("compile", "engine.training", "Model", "compile"),
    ("fit", "backend.tensorflow.trainer", "TensorFlowTrainer", "fit"),
    ("fit", "backend.tensorflow.trainer", "Trainer", "fit"),
    ("fit", "engine.training", "Model", "fit"),
    ("predict", "backend.tensorflow.trainer", "TensorFlowTrainer", "predict"),
    ("predict", "backend.tensorflow.trainer", "Trainer", "predict"),
    ("predict", "engine.training", "Model", "predict"),
    ("predict", "backend.tensorflow.trainer", "TensorFlowTrainer", "predict_on_batch"),
    ("predict", "backend.tensorflow.trainer", "Trainer", "predict_on_batch"),
    ("predict", "engine.training", "Model", "predict_on_batch"),
    ("evaluate", "backend.tensorflow.trainer", "TensorFlowTrainer", "evaluate"),
    ("evaluate", "backend.tensorflow.trainer", "Trainer", "evaluate"),
    ("evaluate", "engine.training", "Model", "evaluate"),
    ("evaluate", "backend.tensorflow.trainer", "TensorFlowTrainer", "test_on_batch"),
    ("evaluate", "backend.tensorflow.trainer", "Trainer", "test_on_batch"),
    ("evaluate", "engine.training", "Model", "test_on_batch"),
    ("epoch_end", "callbacks.callback_list", "CallbackList", "on_epoch_end"),
    ("epoch_end", "callbacks", "CallbackList", "on_epoch_end"),
    ("test_end", "callbacks.callback_list", "CallbackList", "on_test_end"),
    ("test_end", "callbacks", "CallbackList", "on_test_end"),
    ("scale_loss", "optimizers.loss_scale_optimizer", "LossScaleOptimizer", "scale_loss"),
    ("scale_loss", "mixed_precision.loss_scale_optimizer", "LossScaleOptimizer", "get_scaled_loss"),
    ("scale_loss", "mixed_precision.loss_scale_optimizer", "LossScaleOptimizerV3", "get_scaled_loss"),
    ("unscale", "mixed_precision.loss_scale_optimizer", "LossScaleOptimizer", "get_unscaled_gradients"),
    ("unscale", "mixed_precision.loss_scale_optimizer", "LossScaleOptimizerV3", "get_unscaled_gradients"),
    ("new_loss", "losses.loss", "Loss", "__init__"),
    ("new_loss", "losses", "Loss", "__init__"),
    ("loss_call", "losses.loss", "Loss", "__call__"),
    ("loss_call", "losses", "Loss", "__call__"),
    ("new_callback", "callbacks.callback", "Callback", "__init__"),
    ("new_callback", "callbacks", "Callback", "__init__"),
    ("new_metric", "metrics.metric", "Metric", "__init__"),
    ("symbolic_op", "ops.operation", "Operation", "symbolic_call"),
    ("layer_set", "layers.layer", "Layer", "__setattr__"),
    ("layer_set", "engine.base_layer", "Layer", "__setattr__"),
)
# Keras 3 unscales inside its update. In Keras 2, a metric and an op on symbolic tensors are layers.
_ROLES_OF_ONE_KERAS = {"unscale", "new_metric", "symbolic_op"}
# Keras 2 wraps `result` for each metric, and the wrapper ends by setting this attribute.
METRIC_RESULT_ATTRIBUTE = "_call_result"
ENTRY_POINTS = {"fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"}
_NOT_HYPERPARAMETERS = {"name", "built", "jit_compile", "mesh"}
_NOT_SETTINGS = {"name", "built", "stateful"}


def loaded_packages() -> list[str]:
    """The Keras packages whose import has finished."""
    loaded = []
    for name in PACKAGES:
        module = sys.modules.get(name)
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            loaded.append(name)
    return loaded


def verify() -> None:
    """Raises AttributeError where a Keras that is loaded has no method left for one of the hooks."""
    wanted = {role for role, _, _, _ in _TARGETS} - _ROLES_OF_ONE_KERAS
    for package in loaded_packages():
        missing = wanted - {role for role, _, _ in targets(package)}
        if missing:
            raise AttributeError(f"{package} has no known method for {', '.join(sorted(missing))}")


def targets(package: str) -> Iterator[tuple[str, object, str]]:
    """The role, class and name of each method of this Keras that is patched."""
    found = []
    for role, module, class_name, method in _TARGETS:
        home = sys.modules.get(f"{package}.src.{module}")
        owner = getattr(home, class_name, None) if class_name else home
        if owner is not None and method in vars(owner):
            found.append((role, owner, method))
    # One version may offer a class under the names of both.
    yield from dict.fromkeys(found)
    base = getattr(sys.modules.get(f"{package}.src.metrics.metric"), "Metric", None)
    metrics = [base] if base else []
    for metric in metrics:
        metrics += [
            sub for sub in metric.__subclasses__() if str(sub.__module__).startswith(package) and sub not in metrics
        ]
        if "result" in vars(metric):
            yield "metric_result", metric, "result"


def versions() -> dict[str, str]:
    return {name: str(getattr(sys.modules[name], "__version__", "")) for name in loaded_packages()}


def version_of(layer: Layer) -> str:
    """The version of the Keras that a layer is built on."""
    packages = (str(base.__module__).partition(".")[0] for base in type(layer).__mro__)
    return next((str(getattr(sys.modules[name], "__version__", "")) for name in packages if name in PACKAGES), "")


def is_layer(value: object) -> bool:
    return any(base.__name__ == "Layer" and str(base.__module__).startswith(PACKAGES) for base in type(value).__mro__)


def layers_among(values: Iterable[object]) -> list[Layer]:
    return [cast(Layer, value) for value in values if is_layer(value)]


def sublayers(layer: Layer) -> list[Layer]:
    """The layer and every layer inside it."""
    return list(layer._flatten_layers())


def is_placeholder(value: object) -> bool:
    """The symbolic tensors that a functional model is built from."""
    return type(value).__name__.endswith("KerasTensor")


def update_arguments(
    method: str, optimizer: Optimizer, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs, GradientPairs]:
    """The call's arguments with any iterator made a list, and its (gradient, variable) pairs."""
    names = ("grads", "trainable_variables") if method == "apply" else ("grads_and_vars",)
    given = dict(zip(names, args))
    for name in names:
        if name in kwargs:
            given[name] = kwargs[name]
        # Keras 3 calls len() on the gradients, so an iterator there must stay the error that it is.
        if name != "grads" and isinstance(given.get(name), Iterator):
            given[name] = list(given[name])
    args = (*(given[name] for name in names[: len(args)]), *args[len(names) :])
    kwargs = {name: given.get(name, value) for name, value in kwargs.items()}
    if method != "apply":
        pairs = given.get("grads_and_vars")
        return args, kwargs, list(pairs) if isinstance(pairs, (list, tuple)) else []
    gradients, variables = given.get("grads"), given.get("trainable_variables")
    if variables is None:
        variables = vars(optimizer).get("_trainable_variables")
    if isinstance(gradients, (list, tuple)) and isinstance(variables, (list, tuple)):
        return args, kwargs, list(zip(gradients, variables))
    return args, kwargs, []


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    if "LossScaleOptimizer" not in type(optimizer).__name__:
        return optimizer
    return vars(optimizer).get("inner_optimizer") or vars(optimizer).get("_optimizer") or optimizer


def loss_scale(scaler: Optimizer) -> Optional[float]:
    """The scale that a loss scaler starts with."""
    scale = getattr(scaler, "initial_scale", None)
    return float(scale) if isinstance(scale, (int, float)) else None


def unscales_in_update(scaler: Optimizer) -> bool:
    return not hasattr(type(scaler), "get_unscaled_gradients")


def sub_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers among which a MultiOptimizer shares out the variables. It has no rate of its own."""
    return list(vars(optimizer).get("_inner_optimizers", ()))


def hyperparameters(optimizer: Optimizer) -> dict[str, str]:
    """The settings that an optimizer holds as Python values.

    `get_config` would run the user's code and read variables.
    """
    attributes = vars(optimizer)
    settings = {**attributes.get("_hyper", {}), **settings_in(optimizer)}
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    found = {}
    for name, value in settings.items():
        # TensorFlow 1's optimizers keep every setting under a private name.
        is_setting = is_v1 or not name.startswith("_")
        if is_setting and is_scalar(value) and name.lstrip("_") not in _NOT_HYPERPARAMETERS:
            found[name.lstrip("_")] = describe(value)
    schedule = attributes.get("_learning_rate", settings.get("learning_rate"))
    if any(base.__name__ == "LearningRateSchedule" for base in type(schedule).__mro__):
        parts = [f"{name}={describe(value)}" for name, value in settings_in(schedule).items() if is_scalar(value)]
        found["schedule"] = f"{type(schedule).__name__}({', '.join(parts)})"
    for index, part in enumerate(sub_optimizers(optimizer)):
        found[f"optimizers[{index}]"] = type(part).__name__
        found.update({f"optimizers[{index}].{name}": text for name, text in hyperparameters(part).items()})
    return found


def pure_schedule(optimizer: Optimizer) -> Optional[Callable[[int], Tensor]]:
    """Copies the optimizer's schedule, if that is one of Keras's own and depends on nothing but the iteration."""
    attributes = vars(optimizer)
    schedule = attributes.get("_learning_rate")
    is_built_in = str(type(schedule).__module__).startswith(PACKAGES) and callable(schedule)
    if not is_built_in or attributes.get("gradient_accumulation_steps"):
        return None
    return copy.deepcopy(schedule) if all(map(is_scalar, tf.nest.flatten(vars(schedule)))) else None


def optimizer_variables(optimizer: Optimizer) -> list[Variable]:
    """The variables of one replica, in the order in which they were made.

    A slot exists only once the optimizer is built.
    """
    attributes = vars(optimizer)
    listed = attributes.get("_variables", attributes.get("_weights", ()))
    found = map(tensors.as_variable, (iteration_variable(optimizer), learning_rate(optimizer), *listed))
    distinct = {id(variable): variable for variable in found if variable is not None}
    return [part for variable in distinct.values() for part in tensors.components(variable)[:1]]


def iteration_variable(optimizer: Optimizer) -> Optional[Variable]:
    """The variable that counts updates. Early releases of Keras 3 keep it under its public name."""
    return tensors.as_variable(vars(optimizer).get("_iterations", vars(optimizer).get("iterations")))


def learning_rate(optimizer: Optimizer) -> Union[Variable, float, None]:
    """The rate, as a variable or a number. None where it is computed at each step."""
    attributes = vars(optimizer)
    held = [attributes.get(name) for name in ("_current_learning_rate", "_learning_rate", "_lr")]
    for rate in [*held, attributes.get("_hyper", {}).get("learning_rate")]:
        variable = tensors.as_variable(rate)
        if variable is not None or isinstance(rate, float):
            return rate if variable is None else variable
    return None


def seed_generators() -> list[random.Random]:
    """The `random.Random` objects from which Keras 2 makes seeds."""
    backends = [sys.modules.get(f"{package}.src.backend") for package in PACKAGES]
    held = [getattr(getattr(backend, "_SEED_GENERATOR", None), "generator", None) for backend in backends]
    return [generator for generator in held if generator is not None]


def global_state() -> list[dict[str, Any]]:
    """Where Keras keeps name counters and its global seed generator."""
    found = []
    for package in PACKAGES:
        tracker = getattr(sys.modules.get(f"{package}.src.backend.common.global_state"), "GLOBAL_STATE_TRACKER", None)
        if tracker is not None:
            found.append(vars(tracker))
    return found


class Metric(Protocol):
    """A metric of any Keras."""

    name: str


def metrics_of(model: Layer) -> dict[str, Metric]:
    """The metrics of a model, by the names under which they are reported. Keras 3 gathers those of `compile` in one."""
    listed = getattr(model, "metrics", ())
    return {inner.name: inner for outer in listed for inner in getattr(outer, "metrics", None) or [outer]}


def metric_settings(metric: Metric) -> dict[str, str]:
    attributes = vars(metric)
    public = {name: value for name, value in settings_in(metric).items() if not name.startswith("_")}
    given = {**public, **attributes.get("_fn_kwargs", {})}
    found = {name: describe(value) for name, value in given.items() if is_scalar(value) and name not in _NOT_SETTINGS}
    thresholds = attributes.get("init_thresholds")
    if thresholds is not None:
        found["thresholds"] = describe(thresholds)
    function = getattr(attributes.get("_fn"), "__name__", None)
    return {**found, "function": function} if function else found


def metric_weight(metric: Metric) -> Optional[Variable]:
    """The variable in which a mean keeps the total weight of what it has taken in."""
    variable = tensors.as_variable(vars(metric).get("count"))
    parts = [] if variable is None else tensors.components(variable)
    return parts[0] if len(parts) == 1 and not parts[0].shape.rank else None
