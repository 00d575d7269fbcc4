"""Describes a trace's signature, and how it differs from the closest earlier one."""

from typing import Literal, NamedTuple

import tensorflow as tf

from tftrace._compat import functions
from tftrace._compat.aliases import FuncGraph, Signature, TraceType
from tftrace._log.events import SignatureChange
from tftrace._state.saved import HIDDEN_TEXT, describe
from tftrace._state.slots import MISSING, is_a, is_scalar

_MOST_LEAVES = 200


class ArgumentLeaf(NamedTuple):
    """One tensor, value or object among a trace's arguments."""

    text: str
    form: Literal["tensor", "value", "object", "structure"]
    dtype: str = ""
    is_number: bool = False
    # Text inside a dict or a list, which the function need not read. It is shown only where it causes a new trace.
    is_private: bool = False

    @property
    def shown(self) -> str:
        return HIDDEN_TEXT if self.is_private else self.text


def input_leaves(signature: Signature) -> dict[str, ArgumentLeaf]:
    """One entry for each tensor, value and object among the arguments, by its path."""
    leaves: dict[str, ArgumentLeaf] = {}
    for name, trace_type in functions.parameters(signature).items():
        _collect(name, trace_type, leaves)
    return leaves


def _collect(path: str, trace_type: TraceType, leaves: dict[str, ArgumentLeaf], is_inner: bool = False) -> None:
    if len(leaves) >= _MOST_LEAVES:
        return
    children = functions.children(trace_type)
    if children is None:
        is_text = is_a(functions.python_value(trace_type), (str, bytes))
        leaves[path] = _leaf(trace_type)._replace(is_private=is_inner and is_text)
    elif not children:
        leaves[path] = ArgumentLeaf("empty", "structure")
    else:
        for accessor, child in children.items():
            _collect(path + accessor, child, leaves, is_inner=True)


def _leaf(trace_type: TraceType) -> ArgumentLeaf:
    if isinstance(trace_type, tf.TypeSpec):
        return ArgumentLeaf(spec_text(trace_type), "tensor", getattr(getattr(trace_type, "dtype", None), "name", ""))
    value = functions.python_value(trace_type)
    if value is MISSING:
        return ArgumentLeaf(type(trace_type).__name__, "object")
    return ArgumentLeaf(
        describe(value), "value" if is_scalar(value) else "object", is_number=type(value) in (int, float)
    )


def spec_text(value: object) -> str:
    """Describes a tensor or its spec, as in `float32[None, 3]`."""
    if not hasattr(value, "dtype") or not hasattr(value, "shape"):
        return type(value).__name__.removesuffix("Spec") if isinstance(value, tf.TypeSpec) else describe(value)
    shape = tf.TensorShape(value.shape)
    kind = type(value).__name__.removesuffix("Spec")
    prefix = "" if kind in ("Tensor", "SymbolicTensor", "EagerTensor") else f"{kind} "
    return f"{prefix}{value.dtype.name}{shape.as_list() if shape.rank is not None else '[...]'}"


def outputs_text(graph: FuncGraph) -> str:
    return ", ".join(map(spec_text, tf.nest.flatten(graph.structured_outputs)[:_MOST_LEAVES]))


def changes(before: dict[str, ArgumentLeaf], after: dict[str, ArgumentLeaf]) -> tuple[SignatureChange, ...]:
    found = []
    for path in {**before, **after}:
        old, new = before.get(path), after.get(path)
        if old is None or new is None:
            was, now = (leaf.shown if leaf else "absent" for leaf in (old, new))
            found.append(SignatureChange(path, "structure", was, now))
        elif old != new:
            how = _how(old, new)
            found.append(SignatureChange(path, how, old.text, new.text, how == "value" and new.is_number))
    if found:
        return tuple(found)
    # A new object can take the address of a dead one, and then looks the same.
    objects = [(path, leaf) for path, leaf in after.items() if leaf.form == "object" or "Variable" in leaf.text]
    return tuple(SignatureChange(path, "object", leaf.text, leaf.text) for path, leaf in objects)


def _how(old: ArgumentLeaf, new: ArgumentLeaf) -> str:
    if old.form != new.form:
        return "type"
    if new.form != "tensor":
        return new.form
    return "dtype" if old.dtype != new.dtype else "shape"
