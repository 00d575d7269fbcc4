"""Keras 3, Keras 2 and tf-keras behind one face. Never imports Keras: it looks at what the user has imported."""

import sys
from collections.abc import Iterator
from typing import Any, Optional

import tensorflow as tf

from tftrace._compat import tensors
from tftrace._state.saved import describe
from tftrace._state.slots import is_scalar

PACKAGES = ("keras", "tf_keras")
# (what it is, module under <package>.src, class, method). Each Keras has only some of these.
_TARGETS = (
    ("update", "optimizers.base_optimizer", "BaseOptimizer", "apply"),
    ("update", "optimizers.loss_scale_optimizer", "LossScaleOptimizer", "apply"),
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
    ("compile", "trainers.trainer", "Trainer", "compile"),
    ("compile", "trainers.trainer", "BaseTrainer", "compile"),
    ("compile", "engine.training", "Model", "compile"),
    ("fit", "backend.tensorflow.trainer", "TensorFlowTrainer", "fit"),
    ("fit", "backend.tensorflow.trainer", "Trainer", "fit"),
    ("fit", "engine.training", "Model", "fit"),
    ("layer_set", "layers.layer", "Layer", "__setattr__"),
    ("layer_set", "engine.base_layer", "Layer", "__setattr__"),
)
ENTRY_POINTS = {"fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"}
_NOT_HYPERPARAMETERS = {"name", "built", "jit_compile", "mesh"}


def loaded_packages() -> list[str]:
    modules = {name: sys.modules.get(name) for name in PACKAGES}
    return [name for name, module in modules.items() if module and not getattr(module.__spec__, "_initializing", False)]


def targets(package: str) -> Iterator[tuple[str, Any, str]]:
    for role, module, class_name, method in _TARGETS:
        owner = getattr(sys.modules.get(f"{package}.src.{module}"), class_name, None)
        if owner is not None and method in vars(owner):
            yield role, owner, method


def versions() -> dict[str, str]:
    return {name: str(getattr(sys.modules[name], "__version__", "")) for name in loaded_packages()}


def is_layer(value: Any) -> bool:
    return any(base.__name__ == "Layer" and base.__module__.startswith(PACKAGES) for base in type(value).__mro__)


def sublayers(layer: Any) -> list[Any]:
    """The layer and every layer inside it."""
    return list(layer._flatten_layers())


def is_placeholder(value: Any) -> bool:
    """The symbolic tensors that a functional model is built from."""
    return type(value).__name__.endswith("KerasTensor")


def update_arguments(
    method: str, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], list[tuple[Any, Any]]]:
    """The call's arguments with any iterator made a list, and its (gradient, variable) pairs."""
    names = ("grads", "trainable_variables") if method == "apply" else ("grads_and_vars",)
    given = {**dict(zip(names, args)), **{name: kwargs[name] for name in names if name in kwargs}}
    # Keras 3 calls len() on the gradients, so an iterator there must stay the error that it is.
    given = {n: list(v) if isinstance(v, Iterator) and n != "grads" else v for n, v in given.items()}
    args = (*(given[name] for name in names[: len(args)]), *args[len(names) :])
    kwargs = {name: given.get(name, value) for name, value in kwargs.items()}
    if method != "apply":
        pairs = given.get("grads_and_vars")
        return args, kwargs, list(pairs) if isinstance(pairs, (list, tuple)) else []
    gradients, variables = given.get("grads"), given.get("trainable_variables")
    variables = vars(optimizer).get("_trainable_variables") if variables is None else variables
    listed = isinstance(gradients, (list, tuple)) and isinstance(variables, (list, tuple))
    return args, kwargs, list(zip(gradients, variables)) if listed else []  # type: ignore[arg-type]


def inner_optimizer(optimizer: Any) -> Any:
    if "LossScaleOptimizer" not in type(optimizer).__name__:
        return optimizer
    return vars(optimizer).get("inner_optimizer") or vars(optimizer).get("_optimizer") or optimizer


def hyperparameters(optimizer: Any) -> dict[str, str]:
    """Settings held as Python values. `get_config` would run the user's code and read variables."""
    attributes = vars(optimizer)
    settings = {**attributes.get("_hyper", {}), **attributes}
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    found = {
        name.lstrip("_"): describe(value)
        for name, value in settings.items()
        if is_scalar(value) and (is_v1 or not name.startswith("_")) and name.lstrip("_") not in _NOT_HYPERPARAMETERS
    }
    schedule = attributes.get("_learning_rate", settings.get("learning_rate"))
    if any(base.__name__ == "LearningRateSchedule" for base in type(schedule).__mro__):
        parts = [f"{name}={describe(value)}" for name, value in vars(schedule).items() if is_scalar(value)]
        found["schedule"] = f"{type(schedule).__name__}({', '.join(parts)})"
    return found


def iteration_variable(optimizer: Any) -> Optional[Any]:
    """Early releases of Keras 3 keep it under its public name."""
    return tensors.as_variable(vars(optimizer).get("_iterations", vars(optimizer).get("iterations")))


def learning_rate(optimizer: Any) -> Any:
    """A variable or a number; None where the rate is computed at each step."""
    attributes = vars(optimizer)
    held = [attributes.get(name) for name in ("_current_learning_rate", "_learning_rate", "_lr")]
    for rate in [*held, attributes.get("_hyper", {}).get("learning_rate")]:
        variable = tensors.as_variable(rate)
        if variable is not None or isinstance(rate, float):
            return rate if variable is None else variable
    return None


def seed_generators() -> list[Any]:
    """The `random.Random` objects from which Keras 2 makes seeds."""
    backends = [sys.modules.get(f"{package}.src.backend") for package in PACKAGES]
    held = [getattr(getattr(backend, "_SEED_GENERATOR", None), "generator", None) for backend in backends]
    return [generator for generator in held if generator is not None]


def global_state() -> list[dict[str, Any]]:
    """Where Keras keeps name counters and its global seed generator."""
    found = []
    for package in PACKAGES:
        tracker = getattr(sys.modules.get(f"{package}.src.backend.common.global_state"), "GLOBAL_STATE_TRACKER", None)
        found += [vars(tracker)] if tracker is not None else []
    return found
