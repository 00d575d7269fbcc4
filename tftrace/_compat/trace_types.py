"""What is inside the types by which tf.function tells one trace's arguments from another's."""

import weakref
from typing import Optional

from tftrace._compat.aliases import Signature, TraceType
from tftrace._state.saved import describe
from tftrace._state.slots import MISSING, is_a


def parameters(signature: Signature) -> dict[str, TraceType]:
    return {name: parameter.type_constraint for name, parameter in signature.parameters.items()}


def children(trace_type: TraceType) -> Optional[dict[str, TraceType]]:
    """The parts of a container, each by how Python reaches it, such as `[0]` or `.x`. None for any other type."""
    kind, attributes = type(trace_type).__name__, getattr(trace_type, "__dict__", {})
    inner = attributes.get("components_tuple") or attributes.get("named_attributes") or trace_type
    if kind == "Dict":
        return {f"[{describe(key)}]": child for key, child in trace_type.mapping.items()}
    if kind in ("NamedTuple", "Attrs"):
        return {f".{name}": child for name, child in zip(inner.attribute_names, inner.attributes.components)}
    if kind in ("List", "Tuple"):
        return {f"[{index}]": child for index, child in enumerate(inner.components)}
    return None


def python_value(trace_type: TraceType) -> object:
    """The value or object that a trace was made for; MISSING for a type that holds none."""
    attributes = getattr(trace_type, "__dict__", {})
    for name in ("value", "_ref"):
        if name in attributes:
            held = attributes[name]
            return held() if is_a(held, weakref.ref) else held
    return MISSING
