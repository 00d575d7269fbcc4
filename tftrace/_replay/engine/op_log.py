"""The ops of one run with the tensors that they took and gave, as far as those fit its room."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, tensors
from tftrace._compat.aliases import Attrs, NodeDef, Tensor, TensorKey
from tftrace._graphs.dataflow import Node
from tftrace._graphs.eager_program import EagerOp, parse
from tftrace._replay.engine.arrays import EPSILON, sample_of
from tftrace._replay.engine.room import Room

_ALWAYS_WHOLE_BYTES = 64 << 10


@dataclass(eq=False)
class RanOp(Node):
    """An op in the log of a run, with the tensors that it took and gave."""

    attrs: Attrs = ()
    input_values: tuple[Tensor, ...] = ()
    output_values: tuple[Tensor, ...] = ()
    # None for an op of eager code.
    node: Optional[NodeDef] = None
    # False where a sample stands for one of its tensors.
    is_whole: bool = True


class LoggedValues:
    """Lives for one run. Once its room is full, a large tensor is logged as a sample of its values."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._bytes = 0
        self._logged: dict[TensorKey, Tensor] = {}

    def share(self, tensor: Tensor) -> None:
        """For a tensor whose memory is held anyway."""
        self._logged[tensors.key_of(tensor)] = tensor

    def of(self, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for tensor in given:
            if tensors.key_of(tensor) not in self._logged:
                self._logged[tensors.key_of(tensor)] = self._admit(tensor)
        return tuple(self._logged[tensors.key_of(tensor)] for tensor in given)

    def _admit(self, tensor: Tensor) -> Tensor:
        size = tensors.byte_size(tensor)
        if size > _ALWAYS_WHOLE_BYTES and self._bytes + size > self._room.for_log:
            self._room.was_short = True
            return _sample(tensor)
        self._bytes += size
        return tensor


def _sample(tensor: Tensor) -> Tensor:
    array = tensors.host_view(tensor)
    sample = sample_of(array).copy()
    if array.dtype.name in EPSILON and not np.isnan(sample).any():
        # The search for a first NaN or Inf must still find it.
        worst = [value for value in (array.min(), array.max()) if not np.isfinite(value)]
        sample[: len(worst)] = worst
    return tf.constant(sample, tensor.dtype)


def rerunnable(op: Node) -> Optional[EagerOp]:
    """A logged op in a form that a tape can follow when it is run again. None if it has state, or lacks a tensor."""
    return None if functions.is_stateful(op.type) else with_arguments(op)


def with_arguments(op: Node) -> Optional[EagerOp]:
    """A logged op with its inputs and attributes by name. None if the log lacks one of its tensors."""
    if isinstance(op, RanOp) and op.type != "Const" and op.is_whole:
        call = (None, None, op.type, op.input_values, op.attrs)
        op = parse((False, call, list(op.output_values), op.stack()), op.position)[-1]
    return op if isinstance(op, EagerOp) else None
