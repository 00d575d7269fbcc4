"""A tap on a loss that the function does not return makes ops run which the graph would have left out."""

import tensorflow as tf

from tftrace._compat.aliases import NodeDef
from tftrace._graphs import library
from tftrace._graphs.editor import Editor, Ref


def make_unneeded_lookups_safe(editor: Editor) -> None:
    """Wraps their indices round, so that a bad one cannot raise where the user's own graph does not."""
    for node in library.unneeded_nodes(editor.definition, ("GatherV2",)):
        if tf.as_dtype(node.attr["Tindices"].type) in (tf.int32, tf.int64):
            node.input[1] = _wrapped_indices(editor, node).name


def _wrapped_indices(editor: Editor, node: NodeDef) -> Ref:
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
