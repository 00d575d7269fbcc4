"""Names the ops that a compiler changed, on a straight-line copy of what the interpreter ran."""

from typing import Callable, Optional

import tensorflow as tf

from tftrace._compat import functions, internals, replaying, tensors
from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._graphs import library
from tftrace._graphs.dataflow import PASSING, Flow
from tftrace._graphs.library import Registered
from tftrace._replay.engine.arrays import clearly_differ
from tftrace._replay.engine.interpreter import is_unrepeatable
from tftrace._replay.engine.op_log import RanOp

_MOST_OPS = 20_000


def rewritten_ops(flow: Flow, key: Optional[TensorKey], xla: bool, check: Callable[[], None]) -> list[RanOp]:
    """In program order; the last one is where the value first goes wrong. Empty if the copy does not show it."""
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
    inner = [t for op in ops if op.type not in PASSING for t in op.output_values if _is_plain(t)]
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
    """The smallest count that is enough, by bisection; `most + 1` if none is."""
    low, high = 0, most + 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle + 1, high)
    return low


def _fewest_near_zero(most: int, is_enough: Callable[[int], bool]) -> int:
    """As `_fewest`, in fewer tries where the answer is small."""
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
