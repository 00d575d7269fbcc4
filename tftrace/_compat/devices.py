"""What the machine's devices do to the precision of a result."""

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
