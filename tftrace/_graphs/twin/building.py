"""Builds a twin: a copy of a traced function that also returns what its taps ask for."""

import itertools
from typing import NamedTuple, Optional, Union

import tensorflow as tf

from tftrace._compat import functions
from tftrace._compat.aliases import FuncGraph, FunctionDef, NodeDef
from tftrace._graphs import library
from tftrace._graphs.editor import Editor, Ref, bytes_of
from tftrace._graphs.library import Library
from tftrace._graphs.twin import loops, taps
from tftrace._graphs.twin.draft import END_OF_DATA, Afterwards, BatchRead, Draft, LeftOut
from tftrace._graphs.twin.layout import Layout, Nesting
from tftrace._graphs.twin.taps import BATCHES, CHANNELS, GRADIENTS, WATCHED, Reduction, Tap

_MAY_RAISE = "the graph leaves out the ops that make some of them, and running those could raise"


class Twin(NamedTuple):
    """The copied functions, ready to be registered."""

    # Of the outermost one.
    name: str
    layout: Layout
    extra_outputs: int
    definitions: list[FunctionDef]
    # Why some taps give no values.
    withheld: list[str]


class _Context(NamedTuple):
    """What the callers of a function decide about its copy."""

    compiled: bool = False
    # Inside XLA's control flow, a shape must be known in advance.
    needs_shapes: bool = False
    in_loop: bool = False
    unused_outputs: frozenset[int] = frozenset()


class TwinBuilder:
    """Builds one twin. It copies each function that holds a tap or reads an iterator, and each that leads to one."""

    def __init__(self, source: Library, loop_bytes: int) -> None:
        """A loop keeps the tensors of its first rounds, up to `loop_bytes`, and those of its last."""
        self._source = source
        self._channel_bytes = loop_bytes // len(CHANNELS)
        self._definitions: list[FunctionDef] = []
        self._withheld: list[str] = []
        # The copy and the extra outputs of each called function.
        self._calls: dict[tuple[str, _Context], Optional[tuple[Draft, list[Ref]]]] = {}

    def build(self) -> Optional[Twin]:
        """Builds the twin. None if there is nothing to take out."""
        built = self._function(self._source.root, _Context())
        if built is None:
            return None
        draft, outputs = built
        return Twin(draft.editor.name, draft.layout, len(outputs), self._definitions, self._withheld)

    def _function(self, name: str, context: _Context) -> Optional[tuple[Draft, list[Ref]]]:
        if (name, context) not in self._calls:
            draft = self._draft(name, context)
            self._calls[name, context] = None
            if draft.layout.entries:
                tensors = [ref for channel in CHANNELS for ref in draft.channel(channel)]
                outputs = [draft.numbers(), *tensors, *draft.total_weights()]
                self._finish(draft, outputs)
                self._calls[name, context] = draft, outputs
        return self._calls[name, context]

    def _finish(self, draft: Draft, outputs: list[Ref]) -> None:
        draft.editor.add_outputs(outputs)
        self._definitions.append(draft.editor.definition)

    def _draft(self, name: str, context: _Context, element: Optional[slice] = None) -> Draft:
        definition, graph = self._source.definition(name), self._source.graph(name)
        if library.is_compiled(definition):
            # XLA computes every output of its function.
            context = context._replace(compiled=True, unused_outputs=frozenset())
        weights: Optional[tuple[list[Ref], ...]] = None
        if context.in_loop and not context.compiled:
            weights = tuple([] for _ in CHANNELS)
        editor = Editor(definition, context.unused_outputs)
        draft = Draft(editor, Layout(context.compiled), weights=weights)
        if element is not None:
            refs = [Ref(arg.name, tf.as_dtype(arg.type)) for arg in definition.signature.input_arg[element]]
            draft.add_batch(BatchRead(tuple(ref.dtype for ref in refs), False), refs)
        work: list[tuple[float, Union[Tap, NodeDef]]] = [(tap.position + 0.5, tap) for tap in taps.taps_of(graph)]
        nodes = draft.editor.nodes
        for index, node in enumerate(nodes.values()):
            is_read = node.op in library.ITERATOR_READS or (node.op == "OptionalGetValue" and weights is not None)
            if is_read or library.callee_refs(node) or library.loop_stages(nodes, node):
                op = self._source.op(name, node.name)
                work.append((functions.op_position(op) if op is not None else index, node))
        left_out = LeftOut(draft.editor, graph) if work else None
        for _, item in sorted(work, key=lambda pair: pair[0]):
            assert left_out is not None
            if isinstance(item, Tap):
                self._tap(draft, graph, item, context, left_out)
            elif item not in left_out or self._may_revive(name, item, left_out):
                self._node(draft, item, context)
        return draft

    def _node(self, draft: Draft, node: NodeDef, context: _Context) -> None:
        inner = _Context(context.compiled, context.compiled, context.in_loop)
        if node.op in library.ITERATOR_READS:
            self._iterator(draft, node)
        elif node.op == "OptionalGetValue":
            # Keras reads its batches as optionals, which can be weighed only here.
            dtypes = map(tf.as_dtype, node.attr["output_types"].list.type)
            draft.weigh(BATCHES, list(map(Ref, library.output_names(node), dtypes)))
        elif node.op in library.CALLS:
            self._call(draft, node, context._replace(unused_outputs=draft.editor.unused_outputs_of(node)))
        elif node.op in library.BRANCHES:
            self._branch(draft, node, inner)
        elif node.op in library.LOOPS:
            self._loop(draft, node, inner._replace(in_loop=True))
        else:
            self._dataset_loop(draft, library.loop_stages(draft.editor.nodes, node))

    def _may_revive(self, function: str, node: NodeDef, left_out: LeftOut) -> bool:
        """Whether it is safe to tap a call, branch or loop whose results are not used.

        The taps in it would make it run.
        """
        op = self._source.op(function, node.name)
        graphs = [self._source.graph(ref.name) for ref in library.callee_refs(node)]
        if op is None or not graphs:
            return False
        # The copy of a called function leaves out its own unused ops.
        inside = []
        if node.op not in library.CALLS:
            inside = [inner for graph in filter(None, graphs) for inner in graph.get_operations()]
        is_safe = not any(left_out.may_raise(inner) for inner in inside if inner.inputs)
        if is_safe and left_out.make_safe([tensor.name for tensor in op.inputs], feeds_gradient=False):
            return True
        if any(map(taps.taps_of, graphs)):
            self._withheld.append(_MAY_RAISE)
        return False

    def _tap(self, draft: Draft, graph: FuncGraph, tap: Tap, context: _Context, left_out: LeftOut) -> None:
        editor, feeds_gradient = draft.editor, tap.channel != WATCHED
        takes_norms_first = context.in_loop and not context.compiled and self._has_large_norms(editor, graph, tap)
        for number in tap.numbers:
            if not left_out.make_safe(taps.tensor_names(number.operands), feeds_gradient):
                draft.scalars.append(editor.constant(taps.WITHHELD, tf.float64))
                self._withheld.append(_MAY_RAISE)
            elif takes_norms_first and number.how is Reduction.HALF_SQUARE:
                draft.scalars.append(taps.build_number_first(editor, graph, number))
            else:
                draft.scalars.append(taps.build_number(editor, graph, number, tap.position, context.compiled))
        names, refs, afterwards = taps.tensor_names(tap.tensors), [], None
        if left_out.make_safe(names, feeds_gradient):
            refs = [taps.build_tensor(editor, graph, item, tap.position) for item in tap.tensors]
        elif tap.channel == WATCHED:
            afterwards = Afterwards(editor, graph, left_out.revived_by(names), names)
            refs = afterwards.inputs
        else:
            self._withheld.append(_MAY_RAISE)
        if context.needs_shapes and any(ref.shape is None for ref in refs):
            self._withheld.append("a tensor in XLA control flow needs a static shape")
            refs, afterwards = [], None
        elif context.in_loop and tap.channel == GRADIENTS and bytes_of(refs) > self._channel_bytes:
            # Only the last round's would come out, and carrying them would hold two steps' gradients at all times.
            self._withheld.append("whole gradients in a loop do not fit the memory budget; norms are kept")
            refs = []
        elif context.compiled and any(ref.dtype in (tf.string, tf.variant, tf.resource) for ref in refs):
            self._withheld.append("XLA can return only numbers")
            refs, afterwards = [], None
        draft.add_tap(tap, refs, afterwards)

    def _has_large_norms(self, editor: Editor, graph: FuncGraph, tap: Tap) -> bool:
        """Whether a tap's gradients are too large to wait for their norms.

        Norms that wait make the optimizer copy each gradient in each round, and malloc retains many such copies.
        """
        operands = [number.operands[0] for number in tap.numbers if number.how is Reduction.HALF_SQUARE]
        return bytes_of(editor.ref(graph, name) for name in taps.tensor_names(operands)) > self._channel_bytes

    def _iterator(self, draft: Draft, node: NodeDef) -> None:
        if draft.layout.fixed:
            return
        dtypes = tuple(map(tf.as_dtype, node.attr["output_types"].list.type))
        optional = node.op.endswith("Optional")
        refs = [Ref(*pair) for pair in zip(library.output_names(node), [tf.variant] if optional else dtypes)]
        draft.add_batch(BatchRead(dtypes, optional), refs)

    def _call(self, draft: Draft, node: NodeDef, context: _Context) -> None:
        (callee,) = library.callee_refs(node)
        built = self._function(callee.name, context)
        if built:
            child, outputs = built
            callee.name = child.editor.name
            widths = list(map(child.layout.width, CHANNELS))
            self._adopt(draft, Nesting.CALL, [child], draft.editor.extend_node(node, outputs), widths)

    @staticmethod
    def _adopt(draft: Draft, what: Nesting, children: list[Draft], outputs: list[Ref], widths: list[int]) -> None:
        """The outputs are the numbers, so many tensors for each channel, and any weights."""
        draft.add_vector(outputs[0])
        rest = iter(outputs[1:])
        draft.add(what, [child.layout for child in children], [list(itertools.islice(rest, width)) for width in widths])
        for parts, weight in zip(draft.weights or (), rest):
            parts.append(weight)

    def _branch(self, draft: Draft, node: NodeDef, context: _Context) -> None:
        fixed, callees = draft.layout.fixed, library.callee_refs(node)
        children = [self._draft(callee.name, context) for callee in callees]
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
            outputs = [vector if fixed else vector._replace(shape=None), *itertools.chain(*channels)]
            outputs += child.total_weights()
            self._finish(child, outputs)
            callee.name = editor.name
        self._adopt(draft, Nesting.BRANCH, children, draft.editor.extend_node(node, outputs), list(map(len, channels)))

    @staticmethod
    def _branch_channel(branch: Draft, branches: list[Draft], channel: int) -> list[Ref]:
        """What one branch returns on a channel. All branches must return the same types."""
        if branch.layout.fixed:
            held = [(other, ref) for other in branches for ref in other.items[channel]]
            return [ref if other is branch else branch.editor.zeros_like(ref) for other, ref in held]
        if any(other.items[channel] for other in branches):
            return branch.channel(channel) or [branch.editor.add("OptionalNone", [], tf.variant, ())]
        return []

    def _loop(self, draft: Draft, node: NodeDef, context: _Context) -> None:
        condition, body_ref = library.callee_refs(node)
        body = self._draft(body_ref.name, context)
        if not body.layout.entries:
            return
        if any(tap.channel == GRADIENTS for tap in body.layout.taps()):
            # Taps wait for a round's own ops, so later rounds would pile up their gradients behind them.
            node.attr["parallel_iterations"].i = 1
        if context.compiled:
            initial, updated = loops.carry_last_round(draft.editor, body)
        else:
            initial, updated = loops.carry_every_round(draft.editor, body, self._channel_bytes)
        self._finish(body, updated)
        test = Editor(self._source.definition(condition.name))
        test.add_inputs(initial)
        self._definitions.append(test.definition)
        condition.name, body_ref.name = test.name, body.editor.name
        self._adopt_loop(draft, body, draft.editor.extend_node(node, initial, initial))

    def _adopt_loop(self, draft: Draft, body: Draft, final: list[Ref]) -> None:
        numbers, tensors, weights = loops.carried_out(draft.editor, body, final)
        self._adopt(draft, Nesting.LOOP, [body], [numbers, *tensors, *weights], list(map(body.layout.width, CHANNELS)))

    def _dataset_loop(self, draft: Draft, stages: list[NodeDef]) -> None:
        names = [library.stage_ref(node).name for node in stages]
        element = library.element_span(stages[0], self._source.definition(names[0]))
        body = self._draft(names[0], _Context(in_loop=True), element)
        editors = [body.editor, *(Editor(self._source.definition(name)) for name in names[1:])]
        final = loops.thread_through_dataset(draft.editor, stages, editors, body, self._channel_bytes)
        self._definitions += [editor.definition for editor in editors]
        self._adopt_loop(draft, body, final)
        draft.add_batch(END_OF_DATA, [])
