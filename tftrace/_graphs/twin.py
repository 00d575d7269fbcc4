"""Builds a twin: a copy of a traced function that also returns what its taps ask for."""

from typing import NamedTuple, Optional, Union

import tensorflow as tf

from tftrace._compat import functions
from tftrace._compat.aliases import FuncGraph, FunctionDef, NodeDef
from tftrace._graphs import library, lookups, loops, taps
from tftrace._graphs.draft import END_OF_DATA, BatchRead, Draft, guessed_bytes
from tftrace._graphs.editor import Editor, Ref
from tftrace._graphs.layout import Layout, Nesting
from tftrace._graphs.library import Library
from tftrace._graphs.taps import BATCHES, CHANNELS, Tap


class Twin(NamedTuple):
    """The copied functions, ready to be registered."""

    # Of the outermost one.
    name: str
    layout: Layout
    extra_outputs: int
    definitions: list[FunctionDef]
    # Taps whose tensors cannot leave: inside XLA's control flow, a shape must be known in advance.
    withheld: list[Tap]


class TwinBuilder:
    """Builds one twin. It copies each function that holds a tap or reads an iterator, and each that leads to one."""

    def __init__(self, source: Library) -> None:
        self._source = source
        self._definitions: list[FunctionDef] = []
        self._withheld: list[Tap] = []
        # The copy and the extra outputs of each called function, by the arguments of `_function`.
        self._calls: dict[tuple[str, bool, bool], Optional[tuple[Draft, list[Ref]]]] = {}

    def build(self) -> Optional[Twin]:
        """None if there is nothing to take out."""
        built = self._function(self._source.root, compiled=False, needs_shapes=False)
        if built is None:
            return None
        draft, outputs = built
        return Twin(draft.editor.name, draft.layout, len(outputs), self._definitions, self._withheld)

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
        draft.editor.add_outputs(outputs)
        self._definitions.append(draft.editor.definition)

    def _draft(self, name: str, compiled: bool, needs_shapes: bool, element: Optional[slice] = None) -> Draft:
        definition, graph = self._source.definition(name), self._source.graph(name)
        compiled = compiled or library.is_compiled(definition)
        draft = Draft(Editor(definition), Layout(compiled))
        if element is not None:
            given = definition.signature.input_arg[element]
            refs = [Ref(arg.name, tf.as_dtype(arg.type)) for arg in given]
            shapes = [tensor.shape for tensor in graph.inputs[element]] if graph else []
            draft.add_batch(BatchRead(tuple(ref.dtype for ref in refs), False), refs, shapes)
        work: list[tuple[float, Union[Tap, NodeDef]]] = [(tap.position + 0.5, tap) for tap in taps.taps_of(graph)]
        if work and not compiled:
            lookups.make_unneeded_lookups_safe(draft.editor)
        nodes = draft.editor.nodes
        for index, node in enumerate(nodes.values()):
            if node.op in library.ITERATOR_READS or library.callee_refs(node) or library.loop_stages(nodes, node):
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
            elif item.op in library.LOOPS:
                self._loop(draft, item)
            else:
                self._dataset_loop(draft, library.loop_stages(nodes, item))
        return draft

    def _tap(self, draft: Draft, graph: FuncGraph, tap: Tap, needs_shapes: bool) -> None:
        editor, fixed = draft.editor, draft.layout.fixed
        draft.scalars += [taps.build_number(editor, graph, number, tap.position, fixed) for number in tap.numbers]
        refs = [taps.build_tensor(editor, graph, item, tap.position) for item in tap.tensors]
        if needs_shapes and any(ref.shape is None for ref in refs):
            self._withheld.append(tap)
            refs = []
        shapes = [graph.get_tensor_by_name(item).shape for item in tap.tensors if isinstance(item, str)]
        draft.bytes += sum(map(guessed_bytes, shapes))
        draft.add(tap, [], [refs if channel == tap.channel else [] for channel in CHANNELS])

    def _iterator(self, draft: Draft, node: NodeDef) -> None:
        if draft.layout.fixed:
            return
        dtypes = tuple(map(tf.as_dtype, node.attr["output_types"].list.type))
        optional = node.op.endswith("Optional")
        refs = [Ref(*pair) for pair in zip(library.output_names(node), [tf.variant] if optional else dtypes)]
        draft.add_batch(BatchRead(dtypes, optional), refs, map(tf.TensorShape, node.attr["output_shapes"].list.shape))

    def _call(self, draft: Draft, node: NodeDef, needs_shapes: bool) -> None:
        (callee,) = library.callee_refs(node)
        built = self._function(callee.name, draft.layout.fixed, needs_shapes)
        if built:
            child, outputs = built
            callee.name = child.editor.name
            self._adopt(
                draft, Nesting.CALL, [child], draft.editor.extend_node(node, outputs), child.layout.width(BATCHES)
            )

    @staticmethod
    def _adopt(
        draft: Draft, what: Nesting, children: list[Draft], outputs: list[Ref], batches: int, kept: int = 0
    ) -> None:
        draft.add_vector(outputs[0])
        draft.bytes += max(child.bytes for child in children) * max(1, kept)
        draft.add(what, [child.layout for child in children], [outputs[1 : 1 + batches], outputs[1 + batches :]], kept)

    def _branch(self, draft: Draft, node: NodeDef) -> None:
        fixed, callees = draft.layout.fixed, library.callee_refs(node)
        children = [self._draft(callee.name, fixed, fixed) for callee in callees]
        if not any(child.layout.entries for child in children):
            return
        vectors = [child.numbers() for child in children]
        for index, (callee, child) in enumerate(zip(callees, children)):
            editor = child.editor
            channels = [self._branch_channel(child, children, channel) for channel in CHANNELS]
            own = [vectors[index]]
            if fixed:
                own = [vector if at == index else editor.zeros_like(vector) for at, vector in enumerate(vectors)]
            vector = editor.concat([editor.constant([float(index)], tf.float64), *own])
            outputs = [vector if fixed else vector._replace(shape=None), *channels[0], *channels[1]]
            self._finish(child, outputs)
            callee.name = editor.name
        self._adopt(draft, Nesting.BRANCH, children, draft.editor.extend_node(node, outputs), len(channels[BATCHES]))

    @staticmethod
    def _branch_channel(branch: Draft, branches: list[Draft], channel: int) -> list[Ref]:
        """What one branch returns on a channel. All branches must return the same types."""
        if branch.layout.fixed:
            held = [(other, ref) for other in branches for ref in other.items[channel]]
            return [ref if other is branch else branch.editor.zeros_like(ref) for other, ref in held]
        if any(other.items[channel] for other in branches):
            return branch.channel(channel) or [branch.editor.add("OptionalNone", [], tf.variant, ())]
        return []

    def _loop(self, draft: Draft, node: NodeDef) -> None:
        condition, body_ref = library.callee_refs(node)
        fixed = draft.layout.fixed
        body = self._draft(body_ref.name, fixed, fixed)
        if not body.layout.entries:
            return
        carry = loops.carry_last_round if fixed else loops.carry_every_round
        initial, updated = carry(draft.editor, body)
        self._finish(body, updated)
        test = Editor(self._source.definition(condition.name))
        test.add_inputs(initial)
        self._definitions.append(test.definition)
        condition.name, body_ref.name = test.name, body.editor.name
        outputs = loops.carried_out(draft.editor, draft.editor.extend_node(node, initial, initial), fixed)
        self._adopt(draft, Nesting.LOOP, [body], outputs, body.layout.width(BATCHES), loops.rounds_kept(body))

    def _dataset_loop(self, draft: Draft, stages: list[NodeDef]) -> None:
        names = [library.stage_ref(node).name for node in stages]
        body = self._draft(names[0], False, False, library.element_span(stages[0], self._source.definition(names[0])))
        editors = [body.editor, *(Editor(self._source.definition(name)) for name in names[1:])]
        final = loops.thread_through_dataset(draft.editor, stages, editors, body)
        self._definitions += [editor.definition for editor in editors]
        outputs = loops.carried_out(draft.editor, final, False)
        self._adopt(draft, Nesting.LOOP, [body], outputs, body.layout.width(BATCHES), loops.rounds_kept(body))
        draft.add_batch(END_OF_DATA, [])
