"""Taps the inputs for which an op raises eagerly, and for which XLA's version of it goes on with some value."""

from collections.abc import Iterator
from typing import NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import functions, op_traits
from tftrace._compat.aliases import Operation, Tensor
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._graphs.twin import taps
from tftrace._graphs.twin.taps import Number, Reduction
from tftrace._log.events import Location
from tftrace._state import places


class Tripwire(NamedTuple):
    """The receiver of a tap whose one number is 0 unless the op would raise eagerly."""

    op: str
    location: Optional[Location]


def place_in(source: Library) -> bool:
    """Whether the graph has any. They are placed once, and only in what XLA compiles."""
    has_any = False
    for name in _compiled_functions(source):
        graph = source.graph(name)
        if graph is None:
            continue
        if not any(type(tap.receiver) is Tripwire for tap in taps.taps_of(graph)):
            for op, number in _checks_in(source, name):
                wire = Tripwire(op.type, places.user_location(functions.op_stack(op)))
                taps.place_tap(graph, wire, [number], [], taps.WATCHED, after=op)
        has_any |= any(type(tap.receiver) is Tripwire for tap in taps.taps_of(graph))
    return has_any


def _compiled_functions(source: Library) -> list[str]:
    found = [name for name in source.names() if library.is_compiled(source.definition(name))]
    for name in found:
        called = (ref.name for node in source.definition(name).node_def for ref in library.callee_refs(node))
        found += [callee for callee in dict.fromkeys(called) if callee not in found]
    return found


def _checks_in(source: Library, function: str) -> Iterator[tuple[Operation, Number]]:
    definition = source.definition(function)
    needed = library.needed_nodes(definition)
    for node in definition.node_def:
        # The backward pass uses the indices of the forward pass again.
        op = source.op(function, node.name) if node.name in needed and not functions.is_backward_node(node) else None
        number = None if op is None else _check_of(op)
        if number is not None and not _is_constant(number.operands[0]):
            yield op, number


def _is_constant(tensor: Tensor) -> bool:
    return tensor.op.type == "Const"


def _check_of(op: Operation) -> Optional[Number]:
    if op.type == "Assert":
        return Number(Reduction.ZEROS, (op.inputs[0],))
    if op.type.startswith("CheckNumerics"):
        return Number(Reduction.NOT_FINITE, (op.inputs[0],))
    if op_traits.divides(op.type) and len(op.inputs) == 2 and op.inputs[1].dtype.is_integer:
        return Number(Reduction.ZEROS, (op.inputs[1],))
    if op.type == "StridedSlice":
        return _check_of_slice(op)
    if not op_traits.indexes_its_first_input(op.type) or not op.inputs[1].dtype.is_integer:
        return None
    axes = _indexed_axes(op)
    return None if axes is None else Number(Reduction.OUT_OF_RANGE, (op.inputs[1], op.inputs[0]), axes=axes)


def _check_of_slice(op: Operation) -> Optional[Number]:
    """Counts the bad indices of a slice.

    `x[i]` refuses a bad index, and `x[i:j]` does not. XLA clamps one that it does not know when it compiles.
    """
    sliced, begin = op.inputs[:2]
    count = begin.shape.num_elements() or 0
    ellipses, new_axes, indices = (
        [place for place in range(count) if op.get_attr(f"{sort}_mask") >> place & 1]
        for sort in ("ellipsis", "new_axis", "shrink_axis")
    )
    with_axis = [place for place in range(count) if place not in (*ellipses, *new_axes)]
    axes = {}
    for axis, place in enumerate(with_axis):
        if place not in indices or (begin.op.type == "Pack" and _is_constant(begin.op.inputs[place])):
            continue
        if not ellipses or place < ellipses[0]:
            axes[place] = axis
        elif sliced.shape.rank is not None:
            axes[place] = axis + sliced.shape.rank - len(with_axis)
    if not axes:
        return None
    return Number(Reduction.OUT_OF_RANGE, (begin, sliced), axes=tuple(axes.values()), places=tuple(axes))


def _indexed_axes(op: Operation) -> Optional[tuple[int, ...]]:
    """One axis for all indices, or one for each of their columns. None where that is not known while tracing."""
    if op_traits.takes_coordinates(op.type):
        columns = op.inputs[1].shape[-1] if op.inputs[1].shape.rank else None
        return tuple(range(columns)) if columns else None
    if op.type == "GatherV2":
        axis, rank = tf.get_static_value(op.inputs[2]), op.inputs[0].shape.rank
        return None if axis is None or not rank else (int(axis) % rank,)
    if op.type == "SparseSoftmaxCrossEntropyWithLogits":
        return (1,)
    return (op.get_attr("batch_dims") if op.type == "ResourceGather" else 0,)
