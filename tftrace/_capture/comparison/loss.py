"""Reads from the ops of a forward pass how the loss is put together."""

import functools
from typing import Optional

from tftrace._compat import op_traits, tensors
from tftrace._compat.aliases import FuncGraph
from tftrace._graphs import dataflow, loss_forms
from tftrace._graphs.dataflow import Flow, Node, is_call
from tftrace._log.comparison import Draw, LossOp, Term
from tftrace._log.events import Location, Shape

_READS = frozenset({"ReadVariableOp", "ResourceGather"})
_SUMS = frozenset({"AddV2", "Add", "AddN", "Sub", "Pack"})
_LINEAR = frozenset({"Identity", "Cast", "Reshape", "Squeeze", "Sum", "Mean", "Mul", "RealDiv", "DivNoNan", "Neg"})
_BOOKKEEPING = dataflow.PASSING | dataflow.SHAPE_ONLY | {"Cast", "Range"}
_MOST_OPS = 200
_MOST_LISTED = 32


def _reached(nodes: list[Node], variables: dict[int, int]) -> dict[int, None]:
    return dict.fromkeys(variables[key] for node in nodes for key in node.inputs if key in variables)


class LossReader:
    """Reads the ops behind the target of one gradient. Tensors are given by their keys in the flow."""

    def __init__(self, flow: Flow, targets: list[int], callees: list[FuncGraph]) -> None:
        self._flow, self._targets, self._callees = flow, targets, callees
        self.nodes = flow.ancestors(targets, dataflow.carries_values)
        reads = [key for node in self.nodes if node.type in _READS or is_call(node) for key in node.outputs]
        self.learned = self.downstream(reads)

    def downstream(self, keys: list[int]) -> set[int]:
        nodes = self._flow.descendants(keys, dataflow.carries_values)
        return {*keys, *(key for node in nodes for key in node.outputs)}

    def ops(self, predictions: list[int], first_position: int) -> tuple[LossOp, ...]:
        model = set(self._flow.ancestors(predictions))
        own = [node for node in self.nodes if node not in model and node.position >= first_position]
        first_call = next((at for at, node in enumerate(own) if is_call(node)), None)
        if first_call is not None:
            own[first_call:first_call] = [node for _, nodes in self._callee_ops for node in nodes]
        own = [n for n in own if n.makes_floats and n.outputs and n.type not in _BOOKKEEPING and not is_call(n)]
        if len(own) > _MOST_OPS:
            own = own[: _MOST_OPS // 2] + own[-_MOST_OPS // 2 :]
        return tuple(LossOp(node.type, node.input_shapes[:2], node.output_shapes[0], node.location) for node in own)

    def has_doubtful_op(self) -> bool:
        learned = [node for node in self.nodes if not self.learned.isdisjoint(node.outputs)]
        return loss_forms.has_doubtful_op([(self._flow, learned), *self._callee_ops])

    def reads(self, keys: list[int], predictions: list[int]) -> bool:
        """Whether an op that comes after the predictions takes one of these tensors."""
        if not keys:
            return False
        own = set(self._flow.ancestors(self._targets)) - set(self._flow.ancestors([*predictions, *keys]))
        return any(key in node.inputs for node in own for key in keys)

    @functools.cached_property
    def _callee_ops(self) -> list[tuple[Flow, list[Node]]]:
        """For each function that was called, the ops behind its results."""
        found = []
        for graph in self._callees if any(map(is_call, self.nodes)) else ():
            flow, results = dataflow.flow_of_graph(graph), [tensors.key_of(output) for output in graph.outputs]
            found.append((flow, flow.ancestors(results, dataflow.carries_values)))
        return found

    def draws(self, inputs: list[int], predictions: list[int]) -> tuple[Draw, ...]:
        # A variable's initializer is not reached: assigning it makes no tensor.
        drawing = [node for node in self.nodes if op_traits.always_draws(node.type)][:_MOST_LISTED]
        if not drawing:
            return ()
        before, model = self._flow.ancestors(inputs), self._flow.ancestors(predictions)
        feeds = {**dict.fromkeys(model, "model"), **dict.fromkeys(before, "inputs")}
        return tuple(Draw(node.type, feeds.get(node, "loss"), node.location) for node in drawing)

    def penalties(self, predictions: list[int], labels: list[int], variables: dict[int, int]) -> tuple[Term, ...]:
        """`variables` gives the variable behind each handle."""
        terms = self._terms(set(predictions))
        if len(terms) < 2:
            return ()
        predicted, labelled = self.downstream(predictions), self.downstream(labels)
        supervised = not labelled.isdisjoint(terms)
        found = [
            term
            for term, is_scalar in terms.items()
            if (predictions and term not in predicted) or (is_scalar and supervised and term not in labelled)
        ]
        if len(found) == len(terms):
            return ()
        grouped: dict[Optional[Location], dict[int, None]] = {}
        for term in found:
            nodes = self._flow.ancestors([term], dataflow.carries_values)
            own = next((node for node in reversed(nodes) if node.type not in _LINEAR | _SUMS), None)
            grouped.setdefault(own.location if own else None, {}).update(_reached(nodes, variables))
        return tuple(Term(tuple(keys), location) for location, keys in grouped.items() if keys)[:_MOST_LISTED]

    def _terms(self, predictions: set[int]) -> dict[int, bool]:
        """The summands of the target that depend on variables, each with whether it was added as a scalar."""
        terms, seen = {}, set()
        pending = [(key, False) for key in self._targets]
        while pending:
            key, is_scalar = pending.pop()
            if key in seen:
                continue
            seen.add(key)
            node = self._flow.producers.get(key)
            parts = [] if node is None or key in predictions else self._learned_inputs(node)
            if node is not None and node.type in _SUMS and len(parts) > 1:
                pending += [(part, shape == ()) for part, shape in parts]
            elif node is not None and len(parts) == 1 and self._leads_to_sum(parts[0][0], node, predictions):
                pending.append((parts[0][0], is_scalar and parts[0][1] == ()))
            else:
                terms[key] = is_scalar
        return terms

    def _leads_to_sum(self, key: int, node: Node, predictions: set[int]) -> bool:
        """Whether a sum worth splitting lies behind linear ops. Inside a term, only one with a scalar part is."""
        while node.type in _LINEAR | _SUMS and key not in predictions:
            if key not in self._flow.producers:
                return False
            node = self._flow.producers[key]
            parts = self._learned_inputs(node)
            if len(parts) != 1:
                return bool(parts) and node.type in _SUMS and any(shape == () for _, shape in parts)
            key = parts[0][0]
        return False

    def _learned_inputs(self, node: Node) -> list[tuple[int, Shape]]:
        return [pair for pair in zip(node.inputs, node.input_shapes) if pair[0] in self.learned]
