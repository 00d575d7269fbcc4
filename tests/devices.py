"""Imitations of what a GPU does. Each stands in for the engine's one way to run a kernel, and calls the real one."""

from stack import np, tf

from tftrace._compat import tensors
from tftrace._replay.ops import kernels


def imitate(monkeypatch, change):
    """`change` gets each op of a replay, and gives the op to run instead."""
    execute = kernels.execute

    def on_device(op):
        return execute(change(op))

    # A kernel is not the user's Python, so a replay must not follow it or put its state back.
    for function in (on_device, change):
        function.__code__ = function.__code__.replace(co_filename="<frozen device>")
    monkeypatch.setattr(kernels, "execute", on_device)


def atomics():
    """Gradients of biases and filters add up their rows in another order each time."""
    generator = np.random.default_rng(0)

    def change(op):
        positions = {"BiasAddGrad": [0], "Conv2DBackpropFilter": [0, 2]}.get(op.type, [])
        inputs = list(op.inputs)
        order = generator.permutation(inputs[0].shape[0]) if positions else None
        for position in positions:
            inputs[position] = tf.constant(tensors.host_view(inputs[position])[order])
        return op._replace(inputs=inputs)

    return change


def tensor_float_32():
    """Eager products keep 10 bits of each factor. Compiled ones keep all."""

    def change(op):
        if "MatMul" not in op.type and not op.type.startswith("Conv2D"):
            return op
        inputs = list(op.inputs)
        for position, tensor in enumerate(inputs):
            if tensor.dtype == tf.float32:
                bits = tensors.host_view(tensor).copy().view(np.uint32)
                inputs[position] = tf.constant(((bits + 0x1000) & 0xFFFFE000).astype(np.uint32).view(np.float32))
        return op._replace(inputs=inputs)

    return change


def too_little_memory():
    """The compiled step fitted, and the same step op by op does not."""

    def change(op):
        if op.type == "MatMul":
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")
        return op

    return change
