"""Tells whether two traced graphs compute the same for every input, whatever their nodes are called."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType
from typing import NamedTuple, Optional, Union

import tensorflow as tf

from tftrace._compat import functions, op_traits, python_calls, replaying, tensors
from tftrace._compat.aliases import AttrValue, NodeDef, Tensor
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._state.fingerprints import fingerprint_of
from tftrace._state.places import Spot
from tftrace._state.slots import Slot

# Each trace numbers these anew, or they only label an error.
_LABELS = ("token", "metadata", "message", op_traits.SEED, op_traits.OP_SEED)


class _Digests(NamedTuple):
    """Holds the digests of a tensor, a node or a function, with all that it is computed from."""

    whole: bytes
    # The same, without the values of constants and captures.
    form: bytes


class GraphOp(NamedTuple):
    """One op of a graph, and where it was made."""

    type: str
    stack: list[Spot]


class Structure:
    """Stands for one graph with its inputs. It holds only digests and names, and so keeps no graph alive."""

    def __init__(self, source: Library, inputs: Sequence[Tensor]) -> None:
        self._functions: dict[str, _Digests] = {}
        # The function and the node for each digest. A node comes after those that it is computed from.
        self._nodes: dict[bytes, tuple[str, str, str]] = {}
        self.whole, self.form = self._of_function(source, source.root, list(map(_of_tensor, inputs)))

    def first_op_lacking_in(self, other: "Structure", source: Library) -> Optional[GraphOp]:
        """Finds the first op that the other graph lacks. `source` is the graph that this structure was made from."""
        for digest, (function, name, op_type) in self._nodes.items():
            if digest not in other._nodes and op_type not in library.WITHOUT_A_LINE:
                return GraphOp(op_type, source.stack(function, name))
        return None

    def _of_function(self, source: Library, name: str, arguments: Sequence[_Digests] = ()) -> _Digests:
        """Digests a function.

        Only the root's arguments are known. Those of other functions stand for themselves, by position.
        """
        definition = source.definition(name)
        known = {arg.name: _joined(str(index)) for index, arg in enumerate(definition.signature.input_arg)}
        known.update(zip(list(known), arguments))
        needed = library.needed_nodes(definition)
        nodes = [node for node in definition.node_def if node.name in needed]
        for node in library.in_order(nodes):
            known[node.name] = self._of_node(source, node, known)
            self._nodes.setdefault(known[node.name].whole, (name, node.name, node.op))
        returned = [_of_reference(reference, known) for reference in library.used_returns(definition)]
        every = [known[node.name] for node in nodes if node.op != "Const"]
        return _joined(str(library.is_compiled(definition)), *returned, _in_any_order(every))

    def _of_node(self, source: Library, node: NodeDef, known: dict[str, _Digests]) -> _Digests:
        if node.op == "Const":
            value = node.attr["value"].tensor
            form = _digest([str(value.dtype).encode(), value.tensor_shape.SerializeToString()])
            # Serializing a large constant would copy it several times.
            return _Digests(_digest([form, value.tensor_content or value.SerializeToString()]), form)
        data = [_of_reference(given, known) for given in node.input if not given.startswith("^")]
        waits = [known[given[1:]] for given in node.input if given.startswith("^")]
        if node.op == "Assert":
            # The rest of its inputs is the message.
            return _joined(node.op, data[0])
        settings: list[Union[str, _Digests]] = []
        if node.op in python_calls.OPS:
            settings += _of_body(python_calls.registered(node.attr["token"].s.decode()))
        for name in sorted(node.attr):
            if name not in _LABELS and not replaying.is_runtime_attr(name):
                settings += [name, *self._of_attribute(source, node.attr[name])]
        return _joined(node.op, *settings, *data, _in_any_order(waits))

    def _of_attribute(self, source: Library, value: AttrValue) -> Iterator[Union[str, _Digests]]:
        callees = [value.func] if value.HasField("func") else list(value.list.func)
        if not callees:
            yield value.SerializeToString().hex()
        for callee in callees:
            if callee.name not in self._functions:
                self._functions[callee.name] = self._of_function(source, callee.name)
            yield self._functions[callee.name]


def _of_body(body: object) -> list[str]:
    """Digests the Python behind a node.

    The body of a `py_function` is no part of the graph, and yet keeps the values that tracing bound to it.
    """
    bound = [*body.args, *body.keywords.values()] if isinstance(body, functools.partial) else []
    function, _ = functions.innermost(body)
    if type(function) is FunctionType:
        bound += [function.__code__.co_code, *(function.__defaults__ or ())]
        bound += [Slot(cell, None).get() for cell in function.__closure__ or ()]
    return [python_calls.body_of(body).name, *(fingerprint_of(value) or "" for value in bound)]


def _of_reference(reference: str, known: dict[str, _Digests]) -> _Digests:
    producer, _, output = reference.partition(":")
    return _joined(known[producer], output)


def _of_tensor(tensor: Tensor) -> _Digests:
    """Digests an input. A variable or a table stands for itself, and any other tensor for its values."""
    if tensor.dtype in (tf.resource, tf.variant):
        content = str(tensors.key_of(tensor)).encode()
    else:
        values = tensors.exact_values(tensor)
        content = repr(values.tolist()).encode() if tensor.dtype == tf.string else values.tobytes()
    form = f"{tensor.dtype.name} {tensor.shape}".encode()
    return _Digests(_digest([form, content]), _digest([form]))


def _joined(*parts: Union[str, _Digests]) -> _Digests:
    pairs = [_Digests(part.encode(), part.encode()) if isinstance(part, str) else part for part in parts]
    return _Digests(_digest(pair.whole for pair in pairs), _digest(pair.form for pair in pairs))


def _in_any_order(parts: Sequence[_Digests]) -> _Digests:
    return _Digests(_digest(sorted(part.whole for part in parts)), _digest(sorted(part.form for part in parts)))


def _digest(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(part)
        digest.update(b"\0")
    return digest.digest()
