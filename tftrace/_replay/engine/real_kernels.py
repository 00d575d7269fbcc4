"""Runs random ops with their real seeds. Each runs in a new graph, so the user's own kernels do not move on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tftrace._compat import replaying, tensors
from tftrace._compat.aliases import Tensor
from tftrace._replay.engine.draws import Draw

# One draw can equal another by chance, as a coin's does, so this many in a row are compared.
_DRAWS = 24
_SHUFFLED_ITEMS = 32


class Pair(NamedTuple):
    """Two draws, each with the draws that its kernel would give next."""

    first: list[np.ndarray]
    second: list[np.ndarray]

    @property
    def are_equal(self) -> bool:
        return all(map(np.array_equal, self.first, self.second))


def after(earlier: Sequence[Draw], draw: Draw) -> list[np.ndarray]:
    """From one kernel that has first made the `earlier` draws, which may have other sizes."""
    if draw.is_dataset:
        return in_two_graphs(draw).first
    signature = [tf.TensorSpec(None, tensor.dtype) for tensor in draw.op.inputs]
    kernel = tf.function(lambda *inputs: _op(draw, inputs), input_signature=signature, autograph=False)
    for other in earlier:
        kernel(*other.op.inputs)
    return [tensors.host_view(kernel(*draw.op.inputs)) for _ in range(_DRAWS)]


def in_two_calls(draw: Draw) -> Pair:
    graph = tf.function(lambda: _op(draw), autograph=False)
    numbers = [tensors.host_view(graph()) for _ in range(_DRAWS + 1)]
    return Pair(numbers[:-1], numbers[1:])


def in_two_nodes(first: Draw, second: Draw) -> Pair:
    graph = tf.function(lambda: (_op(first), _op(second)), autograph=False)
    calls = [graph() for _ in range(_DRAWS)]
    return Pair([tensors.host_view(one) for one, _ in calls], [tensors.host_view(other) for _, other in calls])


def in_two_graphs(draw: Draw, xla: bool = False) -> Pair:
    """As two traces have it, or one trace before and after `set_seed` has dropped its kernels."""
    graphs = [tf.function(lambda: _op(draw), autograph=False, jit_compile=xla) for _ in range(2)]
    return Pair(*([tensors.host_view(graph()) for _ in range(_DRAWS)] for graph in graphs))


def in_two_passes(draw: Draw) -> Pair:
    """As the function of a dataset."""
    dataset = tf.data.Dataset.range(_DRAWS).map(tf.autograph.experimental.do_not_convert(lambda _: _op(draw)))
    return Pair(*([tensors.host_view(element) for element in dataset] for _ in range(2)))


def _op(draw: Draw, inputs: Sequence[Tensor] = ()) -> Tensor:
    """Adds the op to the graph that is being traced, and gives its first output."""
    if draw.is_dataset:
        return _shuffled_range(*draw.seeds)
    op = draw.op._replace(inputs=list(inputs or draw.op.inputs))
    return replaying.call_raw_op(op.type, {**op.settings, **op.named_inputs})[0]


def _shuffled_range(seed: int, op_seed: int) -> Tensor:
    """`Dataset.shuffle` would make seeds of its own."""
    ops, size = tf.raw_ops, _SHUFFLED_ITEMS
    items = {"output_types": [tf.int64], "output_shapes": [[]]}
    batch = {"output_types": [tf.int64], "output_shapes": [[None]]}
    shuffled = ops.ShuffleDatasetV3(
        input_dataset=ops.RangeDataset(start=0, stop=size, step=1, **items),
        buffer_size=size,
        seed=seed,
        seed2=op_seed,
        seed_generator=ops.DummySeedGenerator(),
        **items,
    )
    whole = ops.BatchDataset(input_dataset=shuffled, batch_size=size, **batch)
    return ops.DatasetToSingleElement(dataset=whole, **batch)[0]
