"""Walks back from a result that differs to the op at which the difference begins."""

from collections import defaultdict
from typing import Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import DType, Tensor, TensorKey
from tftrace._graphs.dataflow import PASSING, carries_values
from tftrace._replay.engine.arrays import EPSILON, sample_of, widened
from tftrace._replay.engine.op_log import RanOp
from tftrace._replay.engine.outcome import Outcome

# Two sums of a tensor's numbers, or all of its strings.
_Mark = Union[np.ndarray, list[bytes]]


def first_unmatched(outcome: Outcome, key: Optional[TensorKey], other: Outcome) -> Optional[RanOp]:
    """The earliest op on the way to `key` whose value, and every one after it, the other run never had."""
    flow, known = outcome.flow, _Values(other)

    def unmatched(op: RanOp) -> bool:
        values = [tensor for tensor in op.output_values if tensor.dtype not in (tf.resource, tf.variant)]
        return carries_values(op) and (not values or not all(map(known.has, values)))

    keys = [key] if key is not None else []
    chain = flow.ancestors(keys, unmatched)
    # The result differs even if the other run had the same value somewhere else, as happens with small numbers.
    last = [op for op in flow.ancestors(keys, carries_values) if op.type not in PASSING][-1:] if not chain else []
    working = [op for op in chain if op.type not in PASSING] or last
    floats = [op for op in working if any(tensor.dtype.is_floating for tensor in op.output_values)]
    return next(iter(floats or working or chain), None)


class _Values:
    """Finds tensors by shape and by two sums, so that none has to be compared with all the others."""

    def __init__(self, outcome: Outcome) -> None:
        self._marks: defaultdict[tuple[tuple[int, ...], DType], list[_Mark]] = defaultdict(list)
        seen = {tensors.key_of(t): t for op in outcome.ops.log or () for t in (*op.input_values, *op.output_values)}
        for tensor in seen.values():
            if tensor.dtype not in (tf.resource, tf.variant):
                self._marks[_outline(tensor)].append(_mark(tensor))

    def has(self, tensor: Tensor) -> bool:
        mark, candidates = _mark(tensor), self._marks.get(_outline(tensor), [])
        if not candidates:
            return False
        if not isinstance(mark, np.ndarray):
            return mark in candidates
        slack = 16 * EPSILON.get(tensor.dtype.name, 0.0) * mark[0]
        return bool((np.abs(np.array(candidates) - mark) <= slack).all(axis=1).any())


def _outline(tensor: Tensor) -> tuple[tuple[int, ...], DType]:
    """The same for a large tensor and for the sample that may stand for it in a log."""
    array = tensors.host_view(tensor)
    sample = sample_of(array)
    return (array.shape if sample.size == array.size else sample.shape), tensor.dtype


def _mark(tensor: Tensor) -> _Mark:
    array = sample_of(tensors.host_view(tensor))
    if array.dtype.kind in "OSU":
        return array.tolist()
    sample = np.real(widened(array)).astype(float)
    flat = np.nan_to_num(sample, nan=7.0, posinf=1e30, neginf=-1e30)
    return np.array([np.abs(flat).sum(), flat @ np.cos(np.arange(flat.size))])
