"""Holds a function while it is copied into a twin, and makes sure that its taps can raise no error.

A tap on a value that the function does not return makes ops run which the graph would have left out. Such an op may
reject its input, and the user's step would then raise because it is being recorded.
"""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Optional, Union

import tensorflow as tf

from tftrace._compat import internals, op_traits
from tftrace._compat.aliases import DType, FuncGraph, NodeDef, Operation, Tensor
from tftrace._graphs import library
from tftrace._graphs.editor import Editor, Ref, bytes_of
from tftrace._graphs.library import Registered
from tftrace._graphs.twin.layout import Entry, Layout, Nesting, Opener, bundles, optional_value
from tftrace._graphs.twin.taps import BATCHES, CHANNELS, Tap

_SIZES = ("Const", "Shape", "ShapeN", "Size", "Rank")
_GUESSED_STRING_BYTES = 1024


class LeftOut:
    """The nodes of one function that pruning removes."""

    def __init__(self, editor: Editor, graph: Optional[FuncGraph]) -> None:
        self._editor, self._graph = editor, graph
        self._names = editor.nodes.keys() - editor.needed

    def __contains__(self, node: NodeDef) -> bool:
        return node.name in self._names

    def revived_by(self, tensor_names: Iterable[str]) -> list[Operation]:
        """The left-out ops that taps on these tensors would make run, in the order of the graph."""
        pending = [name.split(":")[0] for name in tensor_names]
        found: dict[str, Operation] = {}
        while pending and self._graph is not None:
            name = pending.pop()
            if name in self._names and name not in found:
                found[name] = self._graph.get_operation_by_name(name)
                pending += [tensor.op.name for tensor in found[name].inputs]
        return [found[name] for name in self._editor.nodes if name in found] if found else []

    def make_safe(self, tensor_names: Iterable[str], feeds_gradient: bool) -> bool:
        """Whether these tensors can be computed with no risk of an error.

        A loss that `feeds_gradient` has had the shapes along its way tried by the backward pass.
        """
        revived = self.revived_by(tensor_names)
        lookups = [op for op in revived if op.type == "GatherV2" and feeds_gradient]
        if any(self.may_raise(op, feeds_gradient) for op in revived if op not in lookups):
            return False
        for op in lookups:
            node = self._editor.nodes[op.name]
            if not node.input[1].startswith("tftrace/"):
                node.input[1] = _wrapped_indices(self._editor, node).name
        return True

    def may_raise(self, op: Operation, feeds_gradient: bool = False) -> bool:
        not_floats = [index for index, tensor in enumerate(op.inputs) if not tensor.dtype.is_floating]
        data = [index for index in not_floats if not self._follows_from_shapes(op.inputs[index])]
        if not op_traits.accepts_any_values(op.type, data):
            return True
        has_known_shapes = all(tensor.shape.is_fully_defined() for tensor in op.inputs)
        sized = [tensor for tensor in op.inputs if tensor.shape.rank != 0]
        return not (has_known_shapes or len(sized) <= 1 or (feeds_gradient and op.name in self._learned))

    def _follows_from_shapes(self, tensor: Tensor) -> bool:
        op = tensor.op
        if op.type in _SIZES:
            return True
        return tensor.dtype.is_integer and bool(op.inputs) and all(map(self._follows_from_shapes, op.inputs))

    @functools.cached_property
    def _learned(self) -> set[str]:
        """The ops that depend on a variable."""
        found: set[str] = set()
        for op in self._graph.get_operations() if self._graph else ():
            if any(tensor.dtype == tf.resource or tensor.op.name in found for tensor in op.inputs):
                found.add(op.name)
        return found


class Afterwards:
    """Runs left-out ops apart from the step, when their values are read. An error there harms nothing."""

    def __init__(self, editor: Editor, graph: FuncGraph, revived: list[Operation], tensor_names: list[str]) -> None:
        inside = {op.name for op in revived}
        used = [*(tensor.name for op in revived for tensor in op.inputs), *tensor_names]
        # What the twin has to return in place of the tapped tensors.
        self.inputs = [editor.ref(graph, name) for name in dict.fromkeys(used) if name.split(":")[0] not in inside]
        definition = library.copy_of(internals.new_function_def("afterwards"))
        renamed = {ref.name: f"tftrace_in_{index}" for index, ref in enumerate(self.inputs)}
        definition.signature.input_arg.extend(internals.arg_def(renamed[ref.name], ref.dtype) for ref in self.inputs)
        for op in revived:
            node = definition.node_def.add()
            node.CopyFrom(editor.nodes[op.name])
            node.input[:] = [renamed.get(ref.name, ref.name) for ref in (editor.ref(graph, t.name) for t in op.inputs)]
        for index, ref in enumerate(editor.ref(graph, name) for name in tensor_names):
            definition.signature.output_arg.append(internals.arg_def(f"tftrace_out_{index}", ref.dtype))
            definition.ret[f"tftrace_out_{index}"] = renamed.get(ref.name, ref.name)
        self._name, self._count = definition.signature.name, len(tensor_names)
        self._registered = Registered([definition])

    def __call__(self, inputs: list[Tensor]) -> Optional[list[Tensor]]:
        try:
            return internals.execute(self._name, inputs, internals.call_attrs(), self._count)
        except tf.errors.OpError:
            return None


def _wrapped_indices(editor: Editor, node: NodeDef) -> Ref:
    """Wraps a lookup's bad indices round.

    A policy gradient picks its actions with a lookup that only the loss needs.
    """
    types = [tf.as_dtype(node.attr[name].type) for name in ("Tparams", "Tindices", "Taxis")]
    table, indices, axis = map(Ref, node.input, types)
    kind = indices.dtype
    sizes = editor.add("Shape", [table], kind, T=table.dtype, out_type=kind)
    rank = editor.add("Size", [sizes], kind, T=kind, out_type=kind)
    axis = editor.add("FloorMod", [editor.cast(axis, kind), rank], kind, T=kind)
    size = editor.add(
        "GatherV2", [sizes, axis, editor.constant(0, kind)], kind, Tparams=kind, Tindices=kind, Taxis=kind
    )
    return editor.add("FloorMod", [indices, size], kind, T=kind)


@dataclass(frozen=True)
class BatchRead:
    """The receiver of a tap on an iterator. With `optional`, the one tensor wraps the batch or nothing."""

    dtypes: tuple[DType, ...]
    optional: bool

    def tensors(self, opener: Opener) -> Optional[list[Tensor]]:
        """The batch; empty at the end of the data, None where it was not kept."""
        if not self.dtypes:
            return []
        held = opener()
        if not held or not self.optional:
            return held or None
        has_value = internals.execute("OptionalHasValue", held, (), 1)[0]
        return optional_value(held[0], list(self.dtypes)) if has_value else []


END_OF_DATA = BatchRead((), False)


@dataclass
class Draft:
    """One function of a twin under construction: its copy, and the numbers and tensors that it will return."""

    editor: Editor
    layout: Layout
    vectors: list[Ref] = field(default_factory=list)
    scalars: list[Ref] = field(default_factory=list)
    # The tensors of each channel.
    items: tuple[list[Ref], ...] = field(default_factory=lambda: tuple([] for _ in CHANNELS))
    # In a loop's body, and in what that calls: the bytes of each channel's tensors, as float64 scalars to add up.
    weights: Optional[tuple[list[Ref], ...]] = None

    def add(
        self,
        what: Union[Tap, Nesting],
        children: list[Layout],
        items: list[list[Ref]],
        afterwards: Optional[Afterwards] = None,
    ) -> None:
        spans = []
        for channel in CHANNELS:
            spans.append(slice(len(self.items[channel]), len(self.items[channel]) + len(items[channel])))
            self.items[channel].extend(items[channel])
            self.layout.dtypes[channel].extend(ref.dtype for ref in items[channel])
            self.weigh(channel, items[channel])
        self.layout.entries.append(Entry(what, children, spans, afterwards))

    def add_tap(self, tap: Tap, refs: list[Ref], afterwards: Optional[Afterwards] = None) -> None:
        self.add(tap, [], [refs if channel == tap.channel else [] for channel in CHANNELS], afterwards)

    def add_batch(self, read: BatchRead, refs: list[Ref]) -> None:
        self.add_tap(Tap(read, 0, channel=BATCHES), refs)

    def weigh(self, channel: int, refs: list[Ref]) -> None:
        """Adds the bytes of these tensors to a channel's total. A variant is weighed where it is filled or opened."""
        if self.weights is None:
            return
        editor, plain = self.editor, [ref for ref in refs if ref.dtype not in (tf.variant, tf.resource)]
        known = bytes_of(plain)
        self.weights[channel].append(editor.constant(float(known), tf.float64))
        for ref in (ref for ref in plain if ref.shape is None):
            count = editor.cast(editor.add("Size", [ref], tf.int64, (), T=ref.dtype, out_type=tf.int64), tf.float64)
            each = editor.constant(float(ref.dtype.size or _GUESSED_STRING_BYTES), tf.float64)
            self.weights[channel].append(editor.add("Mul", [count, each], tf.float64, (), T=tf.float64))

    def total_weights(self) -> list[Ref]:
        """One for each channel, or none where this function is not weighed."""
        totals = []
        for parts in self.weights or ():
            parts = parts or [self.editor.constant(0.0, tf.float64)]
            totals.append(self.editor.add("AddN", parts, tf.float64, (), N=len(parts), T=tf.float64))
        return totals

    def add_vector(self, vector: Ref) -> None:
        self._pack_scalars()
        self.vectors.append(vector)

    def _pack_scalars(self) -> None:
        for _, group in itertools.groupby(self.scalars, lambda ref: ref.dtype):
            self.vectors.append(self.editor.cast(self.editor.pack(list(group)), tf.float64))
        self.scalars = []

    def numbers(self) -> Ref:
        self._pack_scalars()
        vector = self.editor.concat(self.vectors)
        self.layout.size = vector.shape[0] if vector.shape else 0
        return vector

    def channel(self, channel: int) -> list[Ref]:
        items = self.items[channel]
        if self.layout.fixed or not items:
            return items
        return [self._wrap(items)]

    def _wrap(self, items: list[Ref]) -> Ref:
        optionals = [
            self.editor.add("OptionalFromValue", group, tf.variant, (), Toutput_types=[ref.dtype for ref in group])
            for group in bundles(items)
        ]
        return optionals[0] if len(optionals) == 1 else self._wrap(optionals)
