"""What to take out of a graph at one point: a few numbers on every call, and tensors for when they are wanted."""

import enum
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Callable, NamedTuple, Optional, Union, cast

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, tensors
from tftrace._compat.aliases import DType, FuncGraph, Handle, Operation, Tensor, Variable
from tftrace._graphs import library
from tftrace._graphs.editor import Editor, Ref
from tftrace._log.events import Shape

# Each sort of tensor travels apart from the others, so that holding or reading one does not touch the rest.
BATCHES, SAMPLES, GRADIENTS, WATCHED = CHANNELS = (0, 1, 2, 3)
# Stands for a number that could not be taken out safely. No sum or norm of float32 values is this small.
WITHHELD = -1.25e-300
_BLOCK = 4096


class Reduction(enum.Enum):
    """How one number is made from tensors."""

    SUM = enum.auto()
    # Half of the sum of squares.
    HALF_SQUARE = enum.auto()
    # The same for values and their indices, after adding up the rows that repeat.
    SPARSE_HALF_SQUARE = enum.auto()
    # The size of one axis.
    DIM = enum.auto()
    # How many elements are 0 or False; are NaN or Inf; are no index into the second operand.
    ZEROS = enum.auto()
    NOT_FINITE = enum.auto()
    OUT_OF_RANGE = enum.auto()


class Number(NamedTuple):
    """One number to take out on every call."""

    how: Reduction
    operands: tuple["Tappable", ...]
    # The axis for DIM, and the rows of the dense tensor for SPARSE_HALF_SQUARE.
    argument: Optional[int] = None
    # For OUT_OF_RANGE: one axis for all indices, or one for each of their columns.
    axes: tuple[int, ...] = ()
    # For OUT_OF_RANGE of where a slice begins: the place of each axis's index. A negative one counts from the end.
    places: tuple[int, ...] = ()


class VariableRead(NamedTuple):
    """A variable's value at the point of the tap."""

    # The variable's handle; in a placed tap, its name.
    tensor: Handle
    dtype: DType
    shape: Shape


class Corner(NamedTuple):
    """The first few values of each row: a fingerprint that does not keep the tensor alive."""

    # In a placed tap, its name.
    tensor: Tensor
    width: int = 4

    def slices(self, rank: int) -> tuple[slice, ...]:
        return (slice(None), *[slice(0, 1)] * (rank - 2), slice(0, self.width))[:rank]


# What a tap can take. In a placed tap, a tensor's name stands for the tensor.
Tappable = Union[Tensor, VariableRead, Corner]


@dataclass(eq=False)
class Tap:
    """A request for values from one point of a graph.

    It names tensors and holds none, so it keeps no graph alive. The receiver is told the values.
    """

    receiver: object
    # That of the graph's last op when the tap was placed.
    position: int
    numbers: list[Number] = field(default_factory=list)
    tensors: list[Tappable] = field(default_factory=list)
    channel: int = SAMPLES


_taps: "weakref.WeakKeyDictionary[FuncGraph, list[Tap]]" = weakref.WeakKeyDictionary()


def taps_of(graph: Optional[FuncGraph]) -> list[Tap]:
    return _taps.get(graph, []) if graph is not None else []


def place_tap(
    graph: FuncGraph,
    receiver: object,
    numbers: Sequence[Number],
    kept: Sequence[Tappable],
    channel: int,
    after: Optional[Operation] = None,
) -> None:
    """Notes a tap, by default after the latest op. The graph is not changed: only its twin will compute it."""
    named = [number._replace(operands=tuple(map(_named, number.operands))) for number in numbers]
    position = functions.last_position(graph) if after is None else functions.op_position(after)
    _taps.setdefault(graph, []).append(Tap(receiver, position, named, list(map(_named, kept)), channel))


def remove_taps(graph: FuncGraph, is_unwanted: Callable[[object], bool]) -> None:
    """Takes back the taps with such receivers. A twin that has been built keeps them."""
    _taps[graph] = [tap for tap in taps_of(graph) if not is_unwanted(tap.receiver)]


def _named(item: Tappable) -> Tappable:
    return item._replace(tensor=item.tensor.name) if isinstance(item, (Corner, VariableRead)) else item.name


def tensor_names(items: Sequence[Tappable]) -> list[str]:
    """The names of the tensors behind the items of a placed tap."""
    return [item.tensor if isinstance(item, (Corner, VariableRead)) else item for item in items]


def current_value(variable: Variable) -> Optional[Tappable]:
    """Gives something to tap for a variable's value. None in a graph that does not use the variable."""
    if tf.executing_eagerly():
        part = tensors.components(variable)[0]
        return tensors.read(part.handle, part.dtype)
    handle = functions.captured_handle(internals.default_graph(), variable)
    return None if handle is None else VariableRead(handle, variable.dtype, tensors.static_shape(variable))


def build_tensor(editor: Editor, graph: FuncGraph, item: Tappable, position: int) -> Ref:
    if isinstance(item, VariableRead):
        return _build_reading(editor, graph, item, position)
    if not isinstance(item, Corner):
        return editor.ref(graph, item)
    ref, static = editor.ref(graph, item.tensor), graph.get_tensor_by_name(item.tensor).shape
    slices = item.slices(static.rank)
    bounds = [[0] * len(slices), [part.stop or 0 for part in slices], [1] * len(slices)]
    shape = ref.shape and tuple(len(range(size)[part]) for size, part in zip(ref.shape, slices))
    inputs = [ref, *(editor.constant(bound, tf.int32) for bound in bounds)]
    return editor.add("StridedSlice", inputs, ref.dtype, shape, T=ref.dtype, Index=tf.int32, end_mask=1)


def _build_reading(editor: Editor, graph: FuncGraph, reading: VariableRead, position: int) -> Ref:
    writers = [op for op in graph.get_tensor_by_name(reading.tensor).consumers() if op.type != "ReadVariableOp"]
    earlier = [op.name for op in writers if functions.op_position(op) <= position]
    shape = None
    if reading.shape is not None and None not in reading.shape:
        shape = cast(tuple[int, ...], reading.shape)
    handle = editor.ref(graph, reading.tensor)
    value = editor.add("ReadVariableOp", [handle], reading.dtype, shape, after=earlier, dtype=reading.dtype)
    # Otherwise the next round of a loop, or a later call, could write first.
    editor.finish_before_returning(value)
    for op in writers:
        if op.name not in earlier:
            editor.nodes[op.name].input.append(f"^{library.producer_name(value.name)}")
    return value


def build_number(editor: Editor, graph: FuncGraph, number: Number, position: int, compiled: bool) -> Ref:
    refs = [build_tensor(editor, graph, operand, position) for operand in number.operands]
    return _build_reduction(editor, number, refs, compiled)


def build_number_first(editor: Editor, graph: FuncGraph, number: Number) -> Ref:
    """Computes a number of one tensor before the graph's own ops get that tensor.

    They can then overwrite or free it as usual.
    """
    (name,) = tensor_names(number.operands)
    value = editor.ref(graph, name)

    def passed_on(after: list[str]) -> Ref:
        return editor.add("Identity", [value], value.dtype, value.shape, after=after, T=value.dtype)

    result = _build_reduction(editor, number, [passed_on([])], compiled=False)
    # Grappler would not rewrite an op that waited itself, and it could then round otherwise.
    afterwards = passed_on([library.producer_name(result.name)])
    for op in graph.get_tensor_by_name(name).consumers():
        if op.name in editor.nodes:
            inputs = editor.nodes[op.name].input
            inputs[:] = [afterwards.name if given == value.name else given for given in inputs]
    return result


def _build_reduction(editor: Editor, number: Number, refs: list[Ref], compiled: bool) -> Ref:
    value = refs[0]
    if number.how is Reduction.DIM:
        sizes = editor.add("Shape", [value], tf.int32, T=value.dtype)
        inputs = [sizes, editor.constant(number.argument, tf.int32), editor.constant(0, tf.int32)]
        return editor.add("GatherV2", inputs, tf.int32, (), Tparams=tf.int32, Tindices=tf.int32, Taxis=tf.int32)
    if number.how in (Reduction.ZEROS, Reduction.NOT_FINITE, Reduction.OUT_OF_RANGE):
        faults = editor.flatten(editor.cast(_build_faults(editor, number, refs), tf.float32))
        return editor.add("Sum", [faults, editor.constant(0, tf.int32)], tf.float32, (), T=tf.float32)
    if value.dtype.is_complex:
        real = value.dtype.real_dtype
        value = editor.add(
            "Real" if number.how is Reduction.SUM else "ComplexAbs", [value], real, T=value.dtype, Tout=real
        )
    value = editor.cast(value, tf.float64 if value.dtype == tf.float64 or value.dtype.is_integer else tf.float32)
    if number.how is Reduction.SUM:
        if value.shape == ():
            return value
        return editor.add("Sum", [editor.flatten(value), editor.constant(0, tf.int32)], value.dtype, (), T=value.dtype)
    if number.how is Reduction.SPARSE_HALF_SQUARE:
        value = _merge_repeated_rows(editor, value, refs[1], number.argument if compiled else None)
    return editor.add("L2Loss", [value], value.dtype, (), T=value.dtype)


def _build_faults(editor: Editor, number: Number, refs: list[Ref]) -> Ref:
    """Builds a mask that is true for each element that the number counts."""
    value = refs[0]
    if number.how is Reduction.NOT_FINITE:
        return editor.add("LogicalNot", [editor.add("IsFinite", [value], tf.bool, T=value.dtype)], tf.bool)
    value, zero = editor.cast(value, tf.int64), editor.constant(0, tf.int64)
    if number.how is Reduction.ZEROS:
        return editor.add("Equal", [value, zero], tf.bool, T=tf.int64)
    indexed = refs[1]
    if indexed.dtype == tf.resource:
        sizes = editor.add("VariableShape", [indexed], tf.int64, out_type=tf.int64)
    else:
        sizes = editor.add("Shape", [indexed], tf.int64, T=indexed.dtype, out_type=tf.int64)
    limits, lowest = _build_picks(editor, sizes, list(number.axes)), zero
    if number.places:
        value = _build_picks(editor, value, list(number.places))
        lowest = editor.add("Neg", [limits], tf.int64, T=tf.int64)
    below = editor.add("Less", [value, lowest], tf.bool, T=tf.int64)
    above = editor.add("GreaterEqual", [value, limits], tf.bool, T=tf.int64)
    return editor.add("LogicalOr", [below, above], tf.bool)


def _build_picks(editor: Editor, vector: Ref, places: list[int]) -> Ref:
    inputs = [vector, editor.constant(places, tf.int32), editor.constant(0, tf.int32)]
    return editor.add("GatherV2", inputs, vector.dtype, Tparams=vector.dtype, Tindices=tf.int32, Taxis=tf.int32)


def _merge_repeated_rows(editor: Editor, values: Ref, indices: Ref, dense_rows: Optional[int]) -> Ref:
    """Adds up the rows of a sparse gradient that have one index.

    XLA needs the number of rows in advance, so there each row is added to the first with its index.
    """
    if dense_rows is None:
        distinct = editor.add("Unique", [indices], indices.dtype, T=indices.dtype)
        rows = editor.add("Size", [distinct], tf.int32, (), T=indices.dtype)
        indices = Ref(distinct.name.replace(":y:", ":idx:"), tf.int32)
    else:
        rows = editor.add("Size", [indices], tf.int32, (), T=indices.dtype)
        zero, one, every = (editor.constant(number, tf.int32) for number in (0, 1, dense_rows))
        places = editor.add("Range", [zero, rows, one], tf.int32)
        first = editor.add("UnsortedSegmentMin", [places, indices, every], tf.int32, T=tf.int32, Tindices=indices.dtype)
        inputs = [first, indices, zero]
        indices = editor.add("GatherV2", inputs, tf.int32, Tparams=tf.int32, Tindices=indices.dtype, Taxis=tf.int32)
    inputs = [values, indices, rows]
    return editor.add("UnsortedSegmentSum", inputs, values.dtype, T=values.dtype, Tindices=indices.dtype)


def eager_number(number: Number) -> Union[float, Tensor]:
    """Computes a number eagerly. On an accelerator it stays a scalar tensor, so that nothing waits for the device."""
    value: Tensor = number.operands[0]
    if number.how is Reduction.DIM:
        return value.shape[number.argument]
    if number.how is Reduction.SPARSE_HALF_SQUARE:
        distinct, positions = tf.unique(number.operands[1])
        value = tf.math.unsorted_segment_sum(value, positions, tf.size(distinct))
    if not tensors.on_host(value):
        value = tf.cast(tf.abs(value) if value.dtype.is_complex else value, tf.float32)
        return tf.reduce_sum(value) if number.how is Reduction.SUM else tf.nn.l2_loss(value)
    array = tensors.host_view(value)
    if array.dtype.itemsize < 4:
        array = array.astype(np.float32)
    # einsum neither warns of NaN and Inf nor wakes BLAS, whose threads would go on spinning.
    if number.how is Reduction.SUM:
        return float(np.einsum("i->", array.real.reshape(-1), dtype=np.float64) if array.ndim else array.real)
    flat = np.ascontiguousarray(array).view(array.real.dtype) if array.dtype.kind == "c" else array
    return _sum_of_squares(flat.reshape(-1)) / 2


def _sum_of_squares(flat: np.ndarray) -> float:
    """Adds up squares in blocks, so that float32 loses no digits."""
    if flat.size <= _BLOCK:
        return float(np.einsum("i,i->", flat, flat))
    whole = flat.size - flat.size % _BLOCK
    blocks = flat[:whole].reshape(-1, _BLOCK)
    return sum(np.einsum("bi,bi->b", blocks, blocks).tolist(), _sum_of_squares(flat[whole:]))


def eager_tensor(item: Tappable) -> Tensor:
    return item.tensor[item.slices(item.tensor.shape.rank)] if isinstance(item, Corner) else item
