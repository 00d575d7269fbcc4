"""Describes a trace's signature, and how it differs from the closest earlier one."""

import weakref
from typing import Any, NamedTuple

import tensorflow as tf

from tftrace._log.events import SignatureChange
from tftrace._state.saved import describe
from tftrace._state.slots import is_a, is_scalar

_MOST_LEAVES = 200


class Leaf(NamedTuple):
    text: str
    # "tensor", "value", "object" or "structure"
    form: str
    dtype: str = ""
    is_number: bool = False


def input_leaves(function_type: Any) -> dict[str, Leaf]:
    """One entry for each tensor, value and object among the arguments, by its path."""
    leaves: dict[str, Leaf] = {}
    for name, parameter in function_type.parameters.items():
        _collect(name, parameter.type_constraint, leaves)
    return leaves


def _collect(path: str, trace_type: Any, leaves: dict[str, Leaf]) -> None:
    if len(leaves) >= _MOST_LEAVES:
        return
    kind, attributes = type(trace_type).__name__, getattr(trace_type, "__dict__", {})
    inner = attributes.get("components_tuple") or attributes.get("named_attributes") or trace_type
    if kind == "Dict":
        children = {f"{path}[{describe(key)}]": child for key, child in trace_type.mapping.items()}
    elif kind in ("NamedTuple", "Attrs"):
        children = {f"{path}.{name}": c for name, c in zip(inner.attribute_names, inner.attributes.components)}
    elif kind in ("List", "Tuple"):
        children = {f"{path}[{index}]": child for index, child in enumerate(inner.components)}
    else:
        leaves[path] = _leaf(trace_type, attributes)
        return
    if not children:
        leaves[path] = Leaf("empty", "structure")
    for child_path, child in children.items():
        _collect(child_path, child, leaves)


def _leaf(trace_type: Any, attributes: dict[str, Any]) -> Leaf:
    if isinstance(trace_type, tf.TypeSpec):
        return Leaf(spec_text(trace_type), "tensor", getattr(getattr(trace_type, "dtype", None), "name", ""))
    for name in ("value", "_ref"):
        if name in attributes:
            value = attributes[name]() if is_a(attributes[name], weakref.ref) else attributes[name]
            return Leaf(
                describe(value), "value" if is_scalar(value) else "object", is_number=type(value) in (int, float)
            )
    return Leaf(type(trace_type).__name__, "object")


def spec_text(value: Any) -> str:
    """`float32[None, 3]` for a tensor or its spec."""
    if not hasattr(value, "dtype") or not hasattr(value, "shape"):
        return type(value).__name__.removesuffix("Spec") if isinstance(value, tf.TypeSpec) else describe(value)
    shape = tf.TensorShape(value.shape)
    kind = type(value).__name__.removesuffix("Spec")
    prefix = "" if kind in ("Tensor", "SymbolicTensor", "EagerTensor") else f"{kind} "
    return f"{prefix}{value.dtype.name}{shape.as_list() if shape.rank is not None else '[...]'}"


def outputs_text(graph: Any) -> str:
    return ", ".join(map(spec_text, tf.nest.flatten(graph.structured_outputs)[:_MOST_LEAVES]))


def changes(before: dict[str, Leaf], after: dict[str, Leaf]) -> tuple[SignatureChange, ...]:
    found = []
    for path in {**before, **after}:
        old, new = before.get(path), after.get(path)
        if old is None or new is None:
            found.append(
                SignatureChange(path, "structure", old.text if old else "absent", new.text if new else "absent")
            )
        elif old != new:
            how = new.form if old.form == new.form else "type"
            how = ("dtype" if old.dtype != new.dtype else "shape") if how == "tensor" else how
            found.append(SignatureChange(path, how, old.text, new.text, how == "value" and new.is_number))
    if found:
        return tuple(found)
    # A new object can take the address of a dead one, and then looks the same.
    objects = [(path, leaf) for path, leaf in after.items() if leaf.form == "object" or "Variable" in leaf.text]
    return tuple(SignatureChange(path, "object", leaf.text, leaf.text) for path, leaf in objects)
