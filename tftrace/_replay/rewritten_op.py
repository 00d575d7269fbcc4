"""Names the ops that a compiler changed, on a straight-line copy of what the interpreter ran."""

import bisect
from typing import Any, Optional

import tensorflow as tf

from tftrace._compat import functions, internals, tensors
from tftrace._graphs import library
from tftrace._graphs.dataflow import PASSING, Flow
from tftrace._graphs.library import Registered
from tftrace._replay.differences import clearly_differ
from tftrace._replay.interpreter import is_unrepeatable
from tftrace._replay.op_runner import RanOp

_MOST_OPS = 20_000


def rewritten_ops(flow: Flow, key: Optional[int], xla: bool, check: Any) -> list[RanOp]:
    """In program order; the last one is where the value first goes wrong. Empty if the copy does not show it."""
    producer = flow.producers.get(key) if key is not None else None
    if producer is None:
        return []
    results = [t for t in (*producer.input_values, *producer.output_values) if _is_plain(t)]
    results = [t for t in results if tensors.key_of(t) == key] or results
    ops = flow.ancestors(map(tensors.key_of, results), _is_pure)
    if not ops or len(ops) > _MOST_OPS:
        return []
    probe = _Probe(ops, results, xla, check)
    if not probe.shows_difference([]):
        return []
    inner = [t for op in ops if op.type not in PASSING for t in op.output_values if _is_plain(t)]
    wrong = probe.differing(inner)
    if wrong:
        return [flow.producers[tensors.key_of(wrong[0])]]
    # Looking at a tensor stopped the rewrite, so find the first and the last one for which it does.
    count = range(len(inner) + 1)
    first = bisect.bisect_left(_Lazy(lambda n: not probe.shows_difference(inner[:n]), count), True) - 1
    last = len(inner) - bisect.bisect_left(
        _Lazy(lambda n: not probe.shows_difference(inner[len(inner) - n :]), count), True
    )
    start, end = (flow.producers[tensors.key_of(inner[min(max(i, 0), len(inner) - 1)])] for i in (first, last))
    consumer = [op for op in flow.descendants(end.outputs) if op in ops and op.type not in PASSING][:1]
    between = [op for op in flow.ancestors(end.outputs) if op in flow.descendants(start.outputs)]
    return [op for op in dict.fromkeys([start, *between[-3:], end, *consumer]) if op.type not in PASSING]


class _Lazy:
    """A sequence whose items are computed when `bisect` asks for them."""

    def __init__(self, item: Any, indices: range) -> None:
        self._item, self._indices = item, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> bool:
        return self._item(index)


class _Probe:
    def __init__(self, ops: list[RanOp], results: list[Any], xla: bool, check: Any) -> None:
        self._results, self._check = results, check
        definition = self._definition = internals.new_function_def("probe")
        self._refs: dict[int, str] = {}
        self._inputs: list[Any] = []
        for op in ops:
            given = [self._ref(tensor) for tensor in op.input_values]
            node = definition.node_def.add(name=f"op_{op.position}", op=op.type, input=given)
            for name, value in op.node.attr.items():
                if not name.startswith("_"):
                    node.attr[name].CopyFrom(value)
            self._refs.update(zip(op.outputs, library.output_names(node)))
        for tensor in results:
            self._ref(tensor)
        if xla:
            definition.attr[functions.XLA_ATTR].b = True

    def _ref(self, tensor: Any) -> str:
        key = tensors.key_of(tensor)
        if key not in self._refs:
            index = len(self._inputs)
            self._refs[key] = f"input_{index}"
            self._definition.signature.input_arg.add(name=self._refs[key], type=tensor.dtype.as_datatype_enum)
            self._definition.arg_attr[index].attr["_output_shapes"].list.shape.append(tensor.shape.as_proto())
            self._inputs.append(tensor)
        return self._refs[key]

    def shows_difference(self, exposed: list[Any]) -> bool:
        wrong = {tensors.key_of(tensor) for tensor in self.differing([*self._results, *exposed])}
        return any(tensors.key_of(tensor) in wrong for tensor in self._results)

    def differing(self, wanted: list[Any]) -> list[Any]:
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


def _is_plain(tensor: Any) -> bool:
    return tensor.dtype not in (tf.resource, tf.variant)


def _is_pure(op: RanOp) -> bool:
    if op.node is None or functions.is_stateful(op.type) or is_unrepeatable(op.node):
        return False
    return all(map(_is_plain, (*op.input_values, *op.output_values)))
