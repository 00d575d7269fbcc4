"""Gives both modes the same random numbers, from kernels that the user's program does not share."""

import zlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import internals, tensors
from tftrace._compat.aliases import Tensor
from tftrace._compat.op_traits import OP_SEED, SEED
from tftrace._compat.replaying import OpCall
from tftrace._state.places import Spot

UNSEEDED = (0, 0)
_PRIVATE_SEED = 0x7F7ACE


@dataclass(frozen=True, eq=False)
class Draw:
    """One run of an op that keeps its own place in a random stream."""

    op: OpCall
    seeds: tuple[int, int]
    # Equal for draws of the same sort and size.
    form: Hashable
    # Draws with the same kernel advance one stream. Eagerly the seeds decide that, and in a graph the node.
    kernel: Hashable
    stack: tuple[Spot, ...]
    # The op makes a tf.data stage, whose iterators do the drawing.
    is_dataset: bool = False


class Reseeding(NamedTuple):
    """A call of `tf.random.set_seed`."""

    spot: Optional[Spot]


def form_of(op: OpCall) -> Hashable:
    """Integer inputs are shapes and bounds. Other inputs are data, which may differ by rounding."""
    sizes = tuple(str(tensors.host_view(t)) if t.dtype.is_integer else str(t.shape) for t in op.inputs)
    dtype = op.settings.get("dtype")
    return op.type, sizes, None if dtype is None else tf.as_dtype(dtype)


class SharedDraws:
    """The numbers for all runs of one witness. The nth draw of a form is the same in each of them."""

    def __init__(self) -> None:
        self._outputs: dict[Hashable, list[Tensor]] = {}

    def draw(self, op: OpCall, counts: Counter[Hashable]) -> list[Tensor]:
        """`counts` belongs to the run, and says how many draws of each form it has made."""
        form = form_of(op)
        key = form, counts[form]
        counts[form] += 1
        if key not in self._outputs:
            settings = op.settings
            if OP_SEED in settings:
                settings.update({SEED: _PRIVATE_SEED, OP_SEED: zlib.crc32(repr(key).encode())})
            attrs = tuple(part for pair in settings.items() for part in pair)
            self._outputs[key] = internals.execute(op.type, op.inputs, attrs, op.output_count)
        return [_under_new_key(tensor) for tensor in self._outputs[key]]


def _under_new_key(tensor: Tensor) -> Tensor:
    return internals.execute("Identity", [tensor], ("T", tensor.dtype.as_datatype_enum), 1)[0]
