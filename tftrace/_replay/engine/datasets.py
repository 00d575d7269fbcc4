"""Reads a dataset that a call reduces, where that leaves the user's pipeline and its sources as they were."""

from collections.abc import Container, Iterator, Sequence

import tensorflow as tf

from tftrace._compat import functions, internals, op_traits
from tftrace._compat.aliases import DType, NodeDef, Tensor
from tftrace._compat.replaying import OpCall
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._replay.engine.stops import Stop
from tftrace._witness.calls import Batch

_IGNORE_STATE = 1
# TensorFlow marks these stages as stateful, though one more pass over them changes nothing.
_REPEATABLE_STAGES = ("Tensor", "SparseTensorSlice", "Range", "TextLine", "TFRecord", "FixedLengthRecord")
_SHARED_STAGES = ("ShuffleDataset", "CacheDataset", "SnapshotDataset")


def elements_of(
    dataset: Tensor, dtypes: Sequence[DType], may_write: Container[str] = (), may_draw: bool = False
) -> Iterator[Batch]:
    """One pass over the dataset, without its shuffles and caches, which the user's own passes share.

    `may_write` names the functions whose variables the caller will put back. With `may_draw`, two passes may differ.
    """
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(input_dataset=dataset, external_state_policy=_IGNORE_STATE)
    except tf.errors.OpError:
        raise Stop("it reads through a dataset whose stages cannot be listed") from None
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    shared = [node for node in graph.node if node.op.startswith(_SHARED_STAGES)]
    for node in shared:
        _pass_through(node)
    # The other nodes at the top only make the pipeline's variables and tables again.
    nodes = [node for node in graph.node if "Dataset" in node.op]
    for function in graph.library.function:
        is_undone = function.signature.name in may_write
        nodes += [node for node in function.node_def if not (is_undone and op_traits.writes_variable(node.op))]
    for node in nodes:
        # Each pass has its own random kernels.
        is_own_draw = may_draw and op_traits.randomness_of_type(node.op) is op_traits.Randomness.KERNEL
        if not is_own_draw and not _is_repeatable(node.op):
            raise Stop(f"it reads through a dataset whose {node.op} would not give the same again")
    if shared:
        dataset = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return iter(tf.data.experimental.from_variant(dataset, tuple(tf.TensorSpec(None, dtype) for dtype in dtypes)))


def writing_functions(stage: OpCall) -> list[str]:
    """The names of those functions of a dataset op that write to variables, as one that numbers the rows does."""
    given = [stage.settings[attr.name] for attr in internals.op_def(stage.type).attr if attr.type == "func"]
    names = [tf.compat.as_str(getattr(function, "name", function)) for function in given]
    definitions = [Library.by_name(name).definition(name) for name in names]
    return [
        definition.signature.name
        for definition in definitions
        if any(op_traits.writes_variable(node.op) for node in definition.node_def)
    ]


def _is_repeatable(op_type: str) -> bool:
    if op_traits.keeps_random_state(op_type) or op_traits.leads_outside(op_type):
        return False
    if "Dataset" in op_type and op_type.startswith(_REPEATABLE_STAGES):
        return True
    # The functions that these run are in the graph's library too.
    runs_functions = op_type in (*library.CALLS, *library.BRANCHES, *library.LOOPS)
    return runs_functions or op_type == "Assert" or op_traits.only_reads(op_type) or not functions.is_stateful(op_type)


def _pass_through(node: NodeDef) -> None:
    node.op = "Identity"
    del node.input[1:]
    node.ClearField("attr")
    node.ClearField("experimental_type")
    node.attr["T"].type = tf.variant.as_datatype_enum
