"""Finds the tensors that enter a tape from outside: labels, weights of rows, and the inputs of a model."""

from typing import Any, Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.eager_ops import TapeSpan
from tftrace._compat import functions, tensors

# With one of these, a batch is cut out of a larger array.
_SELECTING = frozenset({"GatherV2", "Gather", "StridedSlice", "Slice"})
# Their other inputs are shapes and axes, which can be as long as a tiny batch.
_FIRST_INPUT_ONLY = frozenset({"Reshape", "Sum", "Mean", "Transpose", "Tile", "BroadcastTo", "StridedSlice", "Slice"})
_NO_DATA = frozenset({"Fill", "RandomUniform", "RandomStandardNormal", "Shape", "Size"})
_MOST_LEAVES = 12


def is_data(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biuf"
    if not isinstance(value, tf.Tensor) or not value.shape.rank:
        return False
    return value.dtype.is_floating or value.dtype.is_integer or value.dtype.is_bool


def _data_inputs(op_type: str, inputs: Any) -> Any:
    if op_type in _NO_DATA or op_type.startswith("StatelessRandom"):
        return ()
    return inputs[:1] if op_type in _FIRST_INPUT_ONLY else inputs


def of_eager_tape(span: TapeSpan, rows: Optional[int]) -> list[Any]:
    """Reads the raw entries: parsing them into a flow would cost more than the step."""
    seen: set[int] = set()
    found = []
    for entry in (span.entries or [])[span.start : span.stop]:
        if not isinstance(entry, tuple):
            continue
        fast, args, result = entry[:3]
        op_type = args[1] if fast else tf.compat.as_str(args[2])
        fresh = []
        for value in _data_inputs(op_type, args[3:] if fast else args[3]):
            for item in value if type(value) is list else (value,):
                if id(item) not in seen and (type(item) is np.ndarray or tensors.is_eager(item)) and is_data(item):
                    seen.add(id(item))
                    fresh.append(item)
        results = result if isinstance(result, list) else [result]
        seen.update(map(id, results))
        if op_type in _SELECTING and fresh and fresh[0] is (args[3] if fast else args[3][0]):
            fresh = fresh if fresh[0].shape[0] == rows else list(filter(is_data, results))
        found += [item for item in fresh if rows in (None, item.shape[0])]
    return found[:_MOST_LEAVES]


def of_graph(graph: Any, span: TapeSpan, positions: set[int], rows: Optional[int]) -> list[Any]:
    """`positions` are those of the ops that the target depends on."""

    def from_outside(tensor: Any) -> bool:
        early = functions.op_position(tensor.op) < span.start
        return is_data(tensor) and (early or tensor.op.type in ("Placeholder", "Const"))

    def fits(tensor: Any) -> bool:
        return tensor.shape[0] in (None, rows) or (rows is None and tensor.op.type != "Const")

    found: dict[str, Any] = {}
    for op in graph.get_operations():
        position = functions.op_position(op)
        if position >= span.start and position in positions:
            fresh = list(filter(from_outside, _data_inputs(op.type, list(op.inputs))))
            if op.type in _SELECTING and fresh and fresh[0] is op.inputs[0] and fresh[0].shape[0] not in (None, rows):
                fresh = list(filter(is_data, op.outputs))
            found.update((tensor.name, tensor) for tensor in fresh if fits(tensor))
    return list(found.values())[:_MOST_LEAVES]
