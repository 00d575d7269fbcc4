"""The one place where a replay runs a kernel, and what it must know about the device. Tests imitate a GPU here."""

import numpy as np
import tensorflow as tf

from tftrace._compat import devices, internals, tensors
from tftrace._compat.aliases import Tensor
from tftrace._compat.replaying import OpCall
from tftrace._replay.engine.stops import Stop

# The relative size of the last bit that TensorFloat-32 keeps.
TENSOR_FLOAT_EPSILON = 2.0**-10
_PROBE_SIZE = 64


def execute(op: OpCall) -> list[Tensor]:
    return internals.execute(op.type, op.inputs, op.attrs, op.output_count) or []


def stop_if_replays_own(error: BaseException) -> None:
    """An op-by-op run needs more memory than the graph did, and some ops have a kernel only under XLA."""
    if isinstance(error, (tf.errors.ResourceExhaustedError, MemoryError)):
        raise Stop("it ran out of memory") from None
    if isinstance(error, tf.errors.NotFoundError) and "Could not find device for node" in str(error):
        raise Stop("one of its ops has no kernel that can run alone") from None


def multiplies_coarsely() -> bool:
    """Whether products of float32 matrices may keep only 10 bits of each factor, as with TensorFloat-32.

    Each kernel chooses that for itself, so a GPU that can do it counts even if the eager kernel does not.
    """
    if devices.may_use_tensor_float():
        return True
    factor = np.random.default_rng(0).uniform(1, 2, (_PROBE_SIZE, _PROBE_SIZE)).astype(np.float32)
    inputs = [tf.constant(factor), tf.constant(np.eye(_PROBE_SIZE, dtype=np.float32))]
    try:
        (product,) = execute(OpCall("MatMul", inputs, ("T", tf.float32.as_datatype_enum), 1))
    except tf.errors.OpError:
        return False
    return bool(np.abs(tensors.host_view(product) - factor).max() > TENSOR_FLOAT_EPSILON / 16)
