"""Builds a twin: a copy of a traced function that also returns what its taps ask for."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Optional

import tensorflow as tf

from tftrace._compat import functions, internals
from tftrace._graphs import library, taps
from tftrace._graphs.editor import Editor, Ref
from tftrace._graphs.layout import Entry, Layout, Opener, optional_value
from tftrace._graphs.library import Library
from tftrace._graphs.taps import BATCHES, CHANNELS, Tap

_LOOP_BYTES = 64 << 20
_MOST_ROUNDS = 1024
_GUESSED_DIMENSION = 64


@dataclass(frozen=True)
class BatchRead:
    """The receiver of a tap on an iterator. With `optional`, the one tensor wraps the batch or nothing."""

    dtypes: tuple[Any, ...]
    optional: bool

    def tensors(self, opener: Opener) -> Optional[list[Any]]:
        """The batch; empty at the end of the data, None where it was not kept."""
        held = opener()
        if not held or not self.optional:
            return held or None
        has_value = internals.execute("OptionalHasValue", held, (), 1)[0]
        return optional_value(held[0], list(self.dtypes)) if has_value else []


@dataclass
class Draft:
    """A function being copied, with what it has to return so far."""

    editor: Editor
    layout: Layout
    vectors: list[Ref] = field(default_factory=list)
    scalars: list[Ref] = field(default_factory=list)
    items: tuple[list[Ref], ...] = field(default_factory=lambda: tuple([] for _ in CHANNELS))
    bytes: int = 0

    def add(self, what: Any, children: list[Layout], items: list[list[Ref]], rounds_kept: int = 0) -> None:
        spans = []
        for channel in CHANNELS:
            spans.append(slice(len(self.items[channel]), len(self.items[channel]) + len(items[channel])))
            self.items[channel].extend(items[channel])
            self.layout.dtypes[channel].extend(ref.dtype for ref in items[channel])
        self.layout.entries.append(Entry(what, children, spans, rounds_kept))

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
        return [self.editor.add("OptionalFromValue", items, tf.variant, (), Toutput_types=[r.dtype for r in items])]


class TwinBuilder:
    def __init__(self, source: Library) -> None:
        self._source = source
        self.definitions: list[Any] = []
        # Taps whose tensors cannot leave: inside XLA's control flow, a shape must be known in advance.
        self.withheld: list[Tap] = []
        self._calls: dict[tuple[str, bool, bool], Optional[tuple[Draft, list[Ref]]]] = {}

    def build(self) -> Optional[tuple[str, Layout, int]]:
        """The twin's name, layout and number of extra outputs; None if there is nothing to take out."""
        built = self._function(self._source.root, False, False)
        return built and (built[0].editor.name, built[0].layout, len(built[1]))

    def _function(self, name: str, compiled: bool, needs_shapes: bool) -> Optional[tuple[Draft, list[Ref]]]:
        key = (name, compiled, needs_shapes)
        if key not in self._calls:
            draft = self._draft(name, compiled, needs_shapes)
            self._calls[key] = None
            if draft.layout.entries:
                outputs = [draft.numbers(), *(ref for channel in CHANNELS for ref in draft.channel(channel))]
                self._finish(draft, outputs)
                self._calls[key] = draft, outputs
        return self._calls[key]

    def _finish(self, draft: Draft, outputs: list[Ref]) -> None:
        for ref in outputs:
            draft.editor.add_output(ref)
        self.definitions.append(draft.editor.definition)

    def _draft(self, name: str, compiled: bool, needs_shapes: bool) -> Draft:
        definition, graph = self._source.definition(name), self._source.graph(name)
        compiled = compiled or library.is_compiled(definition)
        draft = Draft(Editor(definition), Layout(compiled))
        work: list[tuple[float, Any]] = [(tap.position + 0.5, tap) for tap in taps.taps_of(graph)]
        for index, node in enumerate(list(draft.editor.nodes.values())):
            if node.op in library.ITERATOR_READS or library.callee_refs(node):
                op = self._source.op(name, node.name)
                work.append((functions.op_position(op) if op is not None else index, node))
        for _, item in sorted(work, key=lambda pair: pair[0]):
            if isinstance(item, Tap):
                self._tap(draft, graph, item, needs_shapes)
            elif item.op in library.ITERATOR_READS:
                self._iterator(draft, item)
            elif item.op in library.CALLS:
                self._call(draft, item, needs_shapes)
            elif item.op in library.BRANCHES:
                self._branch(draft, item)
            else:
                self._loop(draft, item)
        return draft

    def _tap(self, draft: Draft, graph: Any, tap: Tap, needs_shapes: bool) -> None:
        editor, fixed = draft.editor, draft.layout.fixed
        draft.scalars += [taps.build_number(editor, graph, number, tap.position, fixed) for number in tap.numbers]
        refs = [taps.build_tensor(editor, graph, item, tap.position) for item in tap.tensors]
        if needs_shapes and any(ref.shape is None for ref in refs):
            self.withheld.append(tap)
            refs = []
        shapes = [graph.get_tensor_by_name(item).shape for item in tap.tensors if isinstance(item, str)]
        draft.bytes += sum(map(_guessed_bytes, shapes))
        draft.add(tap, [], [refs if channel == tap.channel else [] for channel in CHANNELS])

    def _iterator(self, draft: Draft, node: Any) -> None:
        if draft.layout.fixed:
            return
        dtypes = tuple(map(tf.as_dtype, node.attr["output_types"].list.type))
        optional = node.op.endswith("Optional")
        refs = [Ref(*pair) for pair in zip(library.output_names(node), [tf.variant] if optional else dtypes)]
        draft.bytes += sum(_guessed_bytes(tf.TensorShape(shape)) for shape in node.attr["output_shapes"].list.shape)
        tap = Tap(BatchRead(dtypes, optional), 0, channel=BATCHES)
        draft.add(tap, [], [refs if channel == BATCHES else [] for channel in CHANNELS])

    def _call(self, draft: Draft, node: Any, needs_shapes: bool) -> None:
        (callee,) = library.callee_refs(node)
        built = self._function(callee.name, draft.layout.fixed, needs_shapes)
        if built:
            child, outputs = built
            callee.name = child.editor.name
            self._adopt(draft, "call", [child], draft.editor.extend_node(node, outputs), child.layout.width(BATCHES))

    @staticmethod
    def _adopt(draft: Draft, what: str, children: list[Draft], outputs: list[Ref], batches: int, kept: int = 0) -> None:
        draft.add_vector(outputs[0])
        draft.bytes += max(child.bytes for child in children) * max(1, kept)
        draft.add(what, [child.layout for child in children], [outputs[1 : 1 + batches], outputs[1 + batches :]], kept)

    def _branch(self, draft: Draft, node: Any) -> None:
        fixed, callees = draft.layout.fixed, library.callee_refs(node)
        children = [self._draft(callee.name, fixed, fixed) for callee in callees]
        if not any(child.layout.entries for child in children):
            return
        vectors = [child.numbers() for child in children]
        for index, (callee, child) in enumerate(zip(callees, children)):
            editor = child.editor
            channels: list[list[Ref]] = []
            for channel in CHANNELS:
                if fixed:
                    held = [(other, ref) for other in children for ref in other.items[channel]]
                    channels.append([ref if other is child else editor.zeros_like(ref) for other, ref in held])
                elif any(other.items[channel] for other in children):
                    channels.append(child.channel(channel) or [editor.add("OptionalNone", [], tf.variant, ())])
                else:
                    channels.append([])
            own = [vectors[index]]
            if fixed:
                own = [vector if at == index else editor.zeros_like(vector) for at, vector in enumerate(vectors)]
            vector = editor.concat([editor.constant([float(index)], tf.float64), *own])
            outputs = [vector if fixed else vector._replace(shape=None), *channels[0], *channels[1]]
            self._finish(child, outputs)
            callee.name = editor.name
        self._adopt(draft, "branch", children, draft.editor.extend_node(node, outputs), len(channels[BATCHES]))

    def _loop(self, draft: Draft, node: Any) -> None:
        condition, body_ref = library.callee_refs(node)
        body = self._draft(body_ref.name, draft.layout.fixed, draft.layout.fixed)
        if not body.layout.entries:
            return
        kept = min(_MOST_ROUNDS, max(2, _LOOP_BYTES // max(1, body.bytes)))
        carry = _carry_last_round if draft.layout.fixed else _carry_every_round
        initial, updated = carry(draft.editor, body, kept)
        self._finish(body, updated)
        test = Editor(self._source.definition(condition.name))
        for ref in initial:
            test.add_input(ref)
        self.definitions.append(test.definition)
        condition.name, body_ref.name = test.name, body.editor.name
        first, second, *tensors = draft.editor.extend_node(node, initial, initial)
        editor = draft.editor
        if draft.layout.fixed:
            vector = editor.concat([first, second])
        else:
            inputs = [second, editor.constant([-1], tf.int32), editor.constant([], tf.int64)]
            rounds = editor.add("TensorListConcatV2", inputs, tf.float64, element_dtype=tf.float64, shape_type=tf.int32)
            vector = editor.concat([rounds, editor.constant([0.0], tf.float64)])
        self._adopt(draft, "loop", [body], [vector, *tensors], body.layout.width(BATCHES), kept)


def _carry_last_round(outer: Editor, body: Draft, _: int) -> tuple[list[Ref], list[Ref]]:
    """Loop variables: the number of rounds, then the last round's numbers and tensors."""
    editor, one = body.editor, body.editor.constant([1.0], tf.float64)
    latest = [body.numbers(), *(ref for channel in CHANNELS for ref in body.channel(channel))]
    count, *_ = [editor.add_input(ref) for ref in [one, *latest]]  # type: ignore[assignment]
    counted = editor.add("AddV2", [count, one], tf.float64, (1,), T=tf.float64)
    return [outer.zeros_like(ref) for ref in [one, *latest]], [counted, *latest]


def _carry_every_round(outer: Editor, body: Draft, kept: int) -> tuple[list[Ref], list[Ref]]:
    """Loop variables: the place of the next round's tensors, a list of numbers, and a list for each channel."""
    editor, unknown = body.editor, outer.constant(-1, tf.int32)
    numbers = editor.concat([editor.constant([1.0], tf.float64), body.numbers()])
    wrapped = [ref for channel in CHANNELS for ref in body.channel(channel)]
    initial = [outer.constant(0, tf.int32)]
    for ref in [numbers, *wrapped]:
        attrs = {"element_dtype": ref.dtype, "shape_type": tf.int32}
        initial.append(outer.add("EmptyTensorList", [unknown, unknown], tf.variant, (), **attrs))
    place, vectors, *lists = [editor.add_input(ref) for ref in initial]
    following = editor.add("AddV2", [place, editor.constant(1, tf.int32)], tf.int32, (), T=tf.int32)
    updated = [
        editor.add("Minimum", [following, editor.constant(kept, tf.int32)], tf.int32, (), T=tf.int32),
        editor.add("TensorListPushBack", [vectors, numbers], tf.variant, (), element_dtype=tf.float64),
    ]
    for rounds, ref in zip(lists, wrapped):
        attrs = {"element_dtype": tf.variant, "resize_if_index_out_of_bounds": True}
        updated.append(editor.add("TensorListSetItem", [rounds, place, ref], tf.variant, (), **attrs))
    return initial, updated


def _guessed_bytes(shape: Any) -> int:
    sizes = shape.as_list() if shape.rank is not None else [None] * 2
    return 4 * math.prod(_GUESSED_DIMENSION if size is None else size for size in sizes)
