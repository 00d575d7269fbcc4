"""Finds the op at which a difference begins: between two logged runs, or between a logged run and a compiler."""

from collections import defaultdict
from typing import Callable, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, replaying, tensors
from tftrace._compat.aliases import DType, Tensor, TensorKey
from tftrace._graphs import library
from tftrace._graphs.dataflow import PASSING, Flow, carries_values
from tftrace._graphs.library import Registered
from tftrace._replay.arrays import EPSILON, clearly_differ, sample_of, widened
from tftrace._replay.ops.interpreter import is_unrepeatable
from tftrace._replay.ops.runner import RanOp
from tftrace._replay.outcomes.outcome import Outcome

# Two sums of a tensor's numbers, or all of its strings.
_Sums = Union[np.ndarray, list[bytes]]
_MOST_OPS = 20_000


def first_unmatched(outcome: Outcome, key: Optional[TensorKey], other: Outcome) -> Optional[RanOp]:
    """Returns the earliest op on the way to `key` whose value, and every one after it, the other run never had."""
    flow, known = outcome.flow, _Values(other)

    def unmatched(op: RanOp) -> bool:
        values = [tensor for tensor in op.output_values if tensor.dtype not in (tf.resource, tf.variant)]
        return carries_values(op) and (not values or not all(map(known.has, values)))

    keys = [key] if key is not None else []
    chain = flow.ancestors(keys, unmatched)
    working = [op for op in chain if op.type not in PASSING]
    if not chain:
        # The result differs even if the other run had the same value somewhere else, as happens with small numbers.
        working = [op for op in flow.ancestors(keys, carries_values) if op.type not in PASSING][-1:]
    floats = [op for op in working if any(tensor.dtype.is_floating for tensor in op.output_values)]
    return next(iter(floats or working or chain), None)


class _Values:
    """Finds tensors by shape and by two sums, so that none has to be compared with all the others."""

    def __init__(self, outcome: Outcome) -> None:
        self._marks: defaultdict[tuple[tuple[int, ...], DType], list[_Sums]] = defaultdict(list)
        seen = {}
        for op in outcome.ops.log or ():
            for tensor in op.input_values + op.output_values:
                seen[tensors.key_of(tensor)] = tensor
        for tensor in seen.values():
            if tensor.dtype not in (tf.resource, tf.variant):
                self._marks[_outline(tensor)].append(_sums_of(tensor))

    def has(self, tensor: Tensor) -> bool:
        mark, candidates = _sums_of(tensor), self._marks.get(_outline(tensor), [])
        if not candidates:
            return False
        if not isinstance(mark, np.ndarray):
            return mark in candidates
        slack = 16 * EPSILON.get(tensor.dtype.name, 0.0) * mark[0]
        return bool((np.abs(np.array(candidates) - mark) <= slack).all(axis=1).any())


def _outline(tensor: Tensor) -> tuple[tuple[int, ...], DType]:
    """Returns a shape and a dtype that are the same for a large tensor and for its sample in a log."""
    array = tensors.host_view(tensor)
    sample = sample_of(array)
    return (array.shape if sample.size == array.size else sample.shape), tensor.dtype


def _sums_of(tensor: Tensor) -> _Sums:
    array = sample_of(tensors.host_view(tensor))
    if array.dtype.kind in "OSU":
        return array.tolist()
    sample = np.real(widened(array)).astype(float)
    flat = np.nan_to_num(sample, nan=7.0, posinf=1e30, neginf=-1e30)
    return np.array([np.abs(flat).sum(), flat @ np.cos(np.arange(flat.size))])


def rewritten_ops(flow: Flow, key: Optional[TensorKey], xla: bool, check: Callable[[], None]) -> list[RanOp]:
    """Finds the ops that a compiler changed, on a straight-line copy of what the interpreter ran.

    They are in program order, and the value first goes wrong at the last. The list is empty if the copy does not show
    the change.
    """
    producer = flow.producers.get(key) if key is not None else None
    if producer is None or not producer.is_whole:
        return []
    results = [t for t in (*producer.input_values, *producer.output_values) if _is_plain(t)]
    results = [t for t in results if tensors.key_of(t) == key] or results
    ops = flow.ancestors(map(tensors.key_of, results), _is_pure)
    if not ops or len(ops) > _MOST_OPS:
        return []
    probe = _Probe(ops, results, xla, check)
    if not probe.shows_difference([]):
        return []
    inner: list[Tensor] = []
    for op in ops:
        if op.type not in PASSING:
            inner += filter(_is_plain, op.output_values)
    wrong = probe.differing(inner)
    if wrong:
        return [flow.producers[tensors.key_of(wrong[0])]]
    # Looking at a tensor stopped the rewrite, so find the first and the last one for which it does.
    first = _fewest(len(inner), lambda count: not probe.shows_difference(inner[:count])) - 1
    later = inner[first + 1 :]
    last = first + _fewest_near_zero(len(later), lambda count: probe.shows_difference(later[count:]))
    start, end = (flow.producers[tensors.key_of(inner[min(max(at, 0), len(inner) - 1)])] for at in (first, last))
    consumer = [op for op in flow.descendants(end.outputs) if op in ops and op.type not in PASSING][:1]
    between = [op for op in flow.ancestors(end.outputs) if op in flow.descendants(start.outputs)]
    return [op for op in dict.fromkeys([start, *between[-3:], end, *consumer]) if op.type not in PASSING]


def _fewest(most: int, is_enough: Callable[[int], bool]) -> int:
    """Finds the smallest count that is enough, by bisection. It returns `most + 1` if none is."""
    low, high = 0, most + 1
    while low < high:
        middle = (low + high) // 2
        if is_enough(middle):
            high = middle
        else:
            low = middle + 1
    return low


def _fewest_near_zero(most: int, is_enough: Callable[[int], bool]) -> int:
    """Finds what `_fewest` finds, in fewer tries where the answer is small."""
    bound = 1
    while bound < most and not is_enough(bound):
        bound *= 4
    return _fewest(min(bound, most), is_enough)


class _Probe:
    """A graph of just these ops, any of whose tensors can be made an output and compared with the interpreter's."""

    def __init__(self, ops: list[RanOp], results: list[Tensor], xla: bool, check: Callable[[], None]) -> None:
        self._results, self._check = results, check
        definition = self._definition = internals.new_function_def("probe")
        self._refs: dict[TensorKey, str] = {}
        self._inputs: list[Tensor] = []
        for op in ops:
            assert op.node is not None
            given = [self._ref(tensor) for tensor in op.input_values]
            node = definition.node_def.add(name=f"op_{op.position}", op=op.type, input=given)
            for name, value in op.node.attr.items():
                if not replaying.is_runtime_attr(name):
                    node.attr[name].CopyFrom(value)
            self._refs.update(zip(op.outputs, library.output_names(node)))
        for tensor in results:
            self._ref(tensor)
        if xla:
            definition.attr[functions.XLA_ATTR].b = True

    def _ref(self, tensor: Tensor) -> str:
        key = tensors.key_of(tensor)
        if key not in self._refs:
            self._refs[key] = f"input_{len(self._inputs)}"
            replaying.add_input(self._definition, self._refs[key], tensor)
            self._inputs.append(tensor)
        return self._refs[key]

    def shows_difference(self, exposed: list[Tensor]) -> bool:
        wrong = {tensors.key_of(tensor) for tensor in self.differing([*self._results, *exposed])}
        return any(tensors.key_of(tensor) in wrong for tensor in self._results)

    def differing(self, wanted: list[Tensor]) -> list[Tensor]:
        self._check()
        definition = library.copy_of(self._definition)
        for index, tensor in enumerate(wanted):
            # As tf.function does: a node that is itself an output is kept from being rewritten.
            node = definition.node_def.add(name=f"output_{index}", op="Identity", input=[self._ref(tensor)])
            node.attr["T"].type = tensor.dtype.as_datatype_enum
            definition.signature.output_arg.add(name=f"result_{index}", type=tensor.dtype.as_datatype_enum)
            definition.ret[f"result_{index}"] = f"{node.name}:output:0"
        registered = Registered([definition])
        try:
            values = internals.execute(definition.signature.name, self._inputs, internals.call_attrs(), len(wanted))
        except tf.errors.OpError:
            return []
        finally:
            del registered
        return [t for t, value in zip(wanted, values) if clearly_differ(tensors.host_view(t), tensors.host_view(value))]


def _is_plain(tensor: Tensor) -> bool:
    return tensor.dtype not in (tf.resource, tf.variant)


def _is_pure(op: RanOp) -> bool:
    if op.node is None or not op.is_whole or functions.is_stateful(op.type) or is_unrepeatable(op.type):
        return False
    return all(map(_is_plain, (*op.input_values, *op.output_values)))
