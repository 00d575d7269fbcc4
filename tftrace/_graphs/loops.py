"""Carries tapped values out of loops, as extra loop variables."""

from typing import Optional

import tensorflow as tf

from tftrace._compat import internals
from tftrace._compat.aliases import NodeDef
from tftrace._graphs import library
from tftrace._graphs.draft import Draft
from tftrace._graphs.editor import Editor, Ref
from tftrace._graphs.taps import CHANNELS

_LOOP_BYTES = 64 << 20
_MOST_ROUNDS = 1024


def rounds_kept(body: Draft) -> int:
    return min(_MOST_ROUNDS, max(2, _LOOP_BYTES // max(1, body.bytes)))


def carry_last_round(outer: Editor, body: Draft) -> tuple[list[Ref], list[Ref]]:
    """Loop variables: the number of rounds, then the last round's numbers and tensors."""
    editor, one = body.editor, body.editor.constant([1.0], tf.float64)
    latest = [body.numbers(), *(ref for channel in CHANNELS for ref in body.channel(channel))]
    count = editor.add_inputs([one, *latest])[0]
    counted = editor.add("AddV2", [count, one], tf.float64, (1,), T=tf.float64)
    return [outer.zeros_like(ref) for ref in [one, *latest]], [counted, *latest]


def carry_every_round(outer: Editor, body: Draft, at: Optional[int] = None) -> tuple[list[Ref], list[Ref]]:
    """Loop variables: the place of the next round's tensors, a list of numbers, and a list for each channel."""
    editor, unknown = body.editor, outer.constant(-1, tf.int32)
    numbers = editor.concat([editor.constant([1.0], tf.float64), body.numbers()])
    wrapped = [ref for channel in CHANNELS for ref in body.channel(channel)]
    initial = [outer.constant(0, tf.int32)]
    for ref in [numbers, *wrapped]:
        attrs = {"element_dtype": ref.dtype, "shape_type": tf.int32}
        initial.append(outer.add("EmptyTensorList", [unknown, unknown], tf.variant, (), **attrs))
    place, vectors, *lists = editor.add_inputs(initial, at)
    following = editor.add("AddV2", [place, editor.constant(1, tf.int32)], tf.int32, (), T=tf.int32)
    updated = [
        editor.add("Minimum", [following, editor.constant(rounds_kept(body), tf.int32)], tf.int32, (), T=tf.int32),
        editor.add("TensorListPushBack", [vectors, numbers], tf.variant, (), element_dtype=tf.float64),
    ]
    for rounds, ref in zip(lists, wrapped):
        attrs = {"element_dtype": tf.variant, "resize_if_index_out_of_bounds": True}
        updated.append(editor.add("TensorListSetItem", [rounds, place, ref], tf.variant, (), **attrs))
    return initial, updated


def carried_out(outer: Editor, final: list[Ref], fixed: bool) -> list[Ref]:
    """The loop's numbers as one vector, then its tensors."""
    first, second, *tensors = final
    if fixed:
        return [outer.concat([first, second]), *tensors]
    inputs = [second, outer.constant([-1], tf.int32), outer.constant([], tf.int64)]
    rounds = outer.add("TensorListConcatV2", inputs, tf.float64, element_dtype=tf.float64, shape_type=tf.int32)
    return [outer.concat([rounds, outer.constant([0.0], tf.float64)]), *tensors]


def thread_through_dataset(outer: Editor, stages: list[NodeDef], editors: list[Editor], body: Draft) -> list[Ref]:
    """AutoGraph runs a `for` over a dataset as a scan, whose last element a reduce hands back."""
    scan, reduce = stages[0], stages[-1]
    state_count, element_count = len(scan.attr["Tstate"].list.type), len(scan.attr["output_types"].list.type)
    initial, updated = carry_every_round(outer, body, state_count)
    body.editor.add_outputs(updated, state_count)
    body.editor.add_outputs(updated)
    for predicate in editors[1:-1]:
        predicate.add_inputs(initial, element_count)
    reduced = len(reduce.attr["Tstate"].list.type)
    latest = editors[-1].add_inputs(initial, reduced + element_count)
    editors[-1].add_inputs(initial, reduced)
    editors[-1].add_outputs(latest)
    for node, editor in zip(stages, editors):
        library.stage_ref(node).name = editor.name
        node.ClearField("experimental_type")
        node.attr.pop(internals.OUTPUT_SHAPES_ATTR, None)
        if "Tstate" in node.attr:
            at = 1 + len(node.attr["Tstate"].list.type)
            node.input[:] = [*node.input[:at], *(ref.name for ref in initial), *node.input[at:]]
            node.attr["Tstate"].list.type.extend(ref.dtype.as_datatype_enum for ref in initial)
        node.attr["output_types"].list.type.extend(ref.dtype.as_datatype_enum for ref in initial)
        node.attr["output_shapes"].list.shape.extend(tf.TensorShape([]).as_proto() for _ in initial)
    return [ref._replace(name=name) for ref, name in zip(initial, library.output_names(reduce)[reduced:])]
