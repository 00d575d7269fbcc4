"""Finds the tensors that enter a tape from outside: labels, weights of rows, and the inputs of a model."""

import functools
import sys
from typing import Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._capture.eager_ops import TapeSpan
from tftrace._compat import functions, internals, op_calls, op_traits, tensors
from tftrace._compat.aliases import FuncGraph, Nest, Tensor

# What an eager op takes as data.
Array = Union[Tensor, np.ndarray]

# With one of these, a batch is cut out of a larger array.
_SELECTING = frozenset({"GatherV2", "Gather", "StridedSlice", "Slice"})
# Their other inputs are shapes and axes, which can be as long as a tiny batch.
_FIRST_INPUT_ONLY = frozenset({"Reshape", "Sum", "Mean", "Transpose", "Tile", "BroadcastTo", "StridedSlice", "Slice"})
_NO_DATA = frozenset({"Fill", "Shape", "Size"})
_ALL_INPUTS = sys.maxsize
_MOST_LEAVES = 12


def is_data(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biuf"
    if not isinstance(value, tf.Tensor) or not value.shape.rank:
        return False
    return value.dtype.is_floating or value.dtype.is_integer or value.dtype.is_bool


@functools.lru_cache(maxsize=2048)
def _data_input_count(op_type: str) -> int:
    """How many of an op's first inputs can be data."""
    if op_type in _NO_DATA or op_traits.reads_only_shape_and_seed(op_type):
        return 0
    return 1 if op_type in _FIRST_INPUT_ONLY else _ALL_INPUTS


@functools.lru_cache(maxsize=2048)
def _fast_data_input_count(op_type: str) -> int:
    """The same for the fast path, where the attributes follow the inputs and must not be taken for some."""
    return min(_data_input_count(op_type), len(internals.op_def(op_type).input_arg))


def of_eager_tape(span: TapeSpan, rows: Optional[int]) -> list[Array]:
    """Reads the raw entries: parsing them into a flow would cost more than the step."""
    seen: set[int] = set()
    found = []
    for entry in (span.entries or [])[span.start : span.stop]:
        if not isinstance(entry, tuple):
            continue
        fast, args, result, _ = entry
        inputs: Nest
        if fast:
            op_type = args[op_calls.TYPE_POSITION[True]]
            inputs, _ = op_calls.fast_inputs_and_attrs(args, _fast_data_input_count(op_type))
        else:
            op_type = op_calls.op_type(fast, args)
            inputs = op_calls.slow_inputs_and_attrs(args)[0][: _data_input_count(op_type)]
        fresh = []
        for value in inputs:
            for item in value if type(value) is list else (value,):
                if id(item) not in seen and (type(item) is np.ndarray or tensors.is_eager(item)) and is_data(item):
                    seen.add(id(item))
                    fresh.append(item)
        results = result if isinstance(result, list) else [result]
        seen.update(map(id, results))
        if op_type in _SELECTING and fresh and fresh[0] is inputs[0] and fresh[0].shape[0] != rows:
            fresh = list(filter(is_data, results))
        found += [item for item in fresh if rows in (None, item.shape[0])]
    return found[:_MOST_LEAVES]


def of_graph(graph: FuncGraph, span: TapeSpan, positions: set[int], rows: Optional[int]) -> list[Tensor]:
    """Finds the data that enters a tape in a graph. `positions` are those of the ops that the target depends on."""

    def from_outside(tensor: Tensor) -> bool:
        early = functions.op_position(tensor.op) < span.start
        return is_data(tensor) and (early or tensor.op.type in ("Placeholder", "Const"))

    def fits(tensor: Tensor) -> bool:
        return tensor.shape[0] in (None, rows) or (rows is None and tensor.op.type != "Const")

    found: dict[str, Tensor] = {}
    for op in graph.get_operations():
        position = functions.op_position(op)
        if position >= span.start and position in positions:
            fresh = list(filter(from_outside, list(op.inputs)[: _data_input_count(op.type)]))
            if op.type in _SELECTING and fresh and fresh[0] is op.inputs[0] and fresh[0].shape[0] not in (None, rows):
                fresh = list(filter(is_data, op.outputs))
            found.update((tensor.name, tensor) for tensor in fresh if fits(tensor))
    return list(found.values())[:_MOST_LEAVES]
