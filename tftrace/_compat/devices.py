"""Reads what the machine's devices and the process's settings do to the result of a graph."""

from collections.abc import Mapping
from typing import NamedTuple, Union

import tensorflow as tf

_FIRST_GPU_WITH_TENSOR_FLOAT = (8, 0)


def default_type() -> str:
    return "GPU" if tf.config.get_visible_devices("GPU") else "CPU"


def may_use_tensor_float() -> bool:
    """Whether a kernel may keep only 10 bits of each factor of a float32 product."""
    if not tf.config.experimental.tensor_float_32_execution_enabled():
        return False
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return any(gpu.get("compute_capability", (0, 0)) >= _FIRST_GPU_WITH_TENSOR_FLOAT for gpu in details)


class Settings(NamedTuple):
    """The settings of `tf.config` that change what a graph computes."""

    auto_clustering: bool
    tensor_float_32: bool
    # The options of Grappler that the program has set.
    grappler: dict[str, Union[bool, int]]


def settings() -> Settings:
    options = tf.config.optimizer.get_experimental_options()
    # The two that begin so are listed even where nobody has set them.
    chosen = {name: value for name, value in options.items() if value or not name.startswith("disable_")}
    tensor_float = tf.config.experimental.tensor_float_32_execution_enabled()
    return Settings(bool(tf.config.optimizer.get_jit()), tensor_float, chosen)


def adopt(auto_clustering: bool, tensor_float_32: bool, grappler: Mapping[str, Union[bool, int]]) -> None:
    """Gives these settings to a process of tftrace's own. Nothing puts them back."""
    tf.config.optimizer.set_jit(auto_clustering)
    tf.config.experimental.enable_tensor_float_32_execution(tensor_float_32)
    tf.config.optimizer.set_experimental_options(dict(grappler))
