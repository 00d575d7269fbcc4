"""Carries tapped values out of loops, as extra loop variables."""

from typing import NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import internals
from tftrace._compat.aliases import DType, NodeDef
from tftrace._graphs import library
from tftrace._graphs.editor import Editor, Ref
from tftrace._graphs.twin.draft import Draft
from tftrace._graphs.twin.taps import CHANNELS

# What each round costs besides its tensors.
_BYTES_PER_ROUND = 4096


class LoopResult(NamedTuple):
    """What comes out of a loop."""

    numbers: Ref
    # Those of each channel in turn.
    tensors: list[Ref]
    # The bytes of each channel. Empty inside XLA.
    weights: list[Ref]


def carry_last_round(outer: Editor, body: Draft) -> tuple[list[Ref], list[Ref]]:
    """Adds loop variables for the number of rounds, and for the last round's numbers and tensors."""
    editor, one = body.editor, body.editor.constant([1.0], tf.float64)
    latest = [body.numbers(), *(ref for channel in CHANNELS for ref in body.channel(channel))]
    count = editor.add_inputs([one, *latest])[0]
    counted = editor.add("AddV2", [count, one], tf.float64, (1,), T=tf.float64)
    return [outer.zeros_like(ref) for ref in [one, *latest]], [counted, *latest]


def carry_every_round(
    outer: Editor, body: Draft, most_bytes: int, at: Optional[int] = None
) -> tuple[list[Ref], list[Ref]]:
    """Adds loop variables: a list of numbers, and for each channel its list, its next place in that, and its bytes.

    A channel moves on to a new place until it holds `most_bytes`. Later rounds then take each other's place.
    """
    editor, unknown = body.editor, outer.constant(-1, tf.int32)

    def empty_list(dtype: DType) -> Ref:
        return outer.add(
            "EmptyTensorList", [unknown, unknown], tf.variant, (), element_dtype=dtype, shape_type=tf.int32
        )

    def computed(op: str, first: Ref, second: Ref, dtype: Optional[DType] = None) -> Ref:
        return editor.add(op, [first, second], dtype or first.dtype, (), T=first.dtype)

    numbers = editor.concat([editor.constant([1.0], tf.float64), body.numbers()])
    filled = [(body.channel(channel), weight) for channel, weight in zip(CHANNELS, body.total_weights())]
    filled = [(wrapped, weight) for wrapped, weight in filled if wrapped]
    initial = [empty_list(tf.float64)]
    for _ in filled:
        initial += [empty_list(tf.variant), outer.constant(0, tf.int32), outer.constant(0.0, tf.float64)]
    vectors, *state = editor.add_inputs(initial, at)
    updated = [editor.add("TensorListPushBack", [vectors, numbers], tf.variant, (), element_dtype=tf.float64)]
    for (wrapped, weight), rounds, place, held in zip(filled, state[::3], state[1::3], state[2::3]):
        attrs = {"element_dtype": tf.variant, "resize_if_index_out_of_bounds": True}
        stored = editor.add("TensorListSetItem", [rounds, place, *wrapped], tf.variant, (), **attrs)
        total = computed("AddV2", held, computed("AddV2", weight, editor.constant(_BYTES_PER_ROUND, tf.float64)))
        fits = computed("LessEqual", total, editor.constant(most_bytes, tf.float64), tf.bool)
        updated += [stored, computed("AddV2", place, editor.cast(fits, tf.int32)), total]
    return initial, updated


def carried_out(outer: Editor, body: Draft, final: list[Ref]) -> LoopResult:
    first, *rest = final
    if body.layout.fixed:
        return LoopResult(outer.concat([first, rest[0]]), rest[1:], [])
    inputs = [first, outer.constant([-1], tf.int32), outer.constant([], tf.int64)]
    rounds = outer.add("TensorListConcatV2", inputs, tf.float64, element_dtype=tf.float64, shape_type=tf.int32)
    totals = iter(rest[2::3])
    weights = [next(totals) if body.layout.width(channel) else outer.constant(0.0, tf.float64) for channel in CHANNELS]
    return LoopResult(outer.concat([rounds, outer.constant([0.0], tf.float64)]), rest[::3], weights)


def thread_through_dataset(
    outer: Editor, stages: list[NodeDef], editors: list[Editor], body: Draft, most_bytes: int
) -> list[Ref]:
    """Carries every round out of a loop over a dataset.

    AutoGraph runs a `for` over a dataset as a scan, whose last element a reduce hands back.
    """
    scan, reduce = stages[0], stages[-1]
    state_count, element_count = len(scan.attr["Tstate"].list.type), len(scan.attr["output_types"].list.type)
    initial, updated = carry_every_round(outer, body, most_bytes, state_count)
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
