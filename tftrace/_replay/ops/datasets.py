"""Gets the elements of a dataset without a pass of the user's, which could reshuffle it or run its source."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, op_traits, pipelines
from tftrace._compat.aliases import Dataset, DType, NodeDef, Tensor, TensorSpec
from tftrace._compat.replaying import OpCall
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._replay.limits import Stop
from tftrace._witness.calls import Batch, size_of

_IGNORE_STATE = 1
# TensorFlow marks these stages as stateful, though one more pass over them changes nothing.
_REPEATABLE_STAGES = ("Tensor", "SparseTensorSlice", "Range", "TextLine", "TFRecord", "FixedLengthRecord")
_SHARED_STAGES = ("ShuffleDataset", "CacheDataset", "SnapshotDataset")
_SAME_ELEMENTS = ("Shuffle", "Repeat", "Prefetch", "Cache", "Take", "Skip", "Shard", "Options", "Filter", "Concatenate")
_MADE_UP_SIZE = 8
_MOST_READ = 32
# Reading a pipeline apart makes several copies of the data that it holds in memory.
_MOST_COPIED_BYTES = 64 << 20


def elements_of(
    dataset: Tensor, dtypes: Sequence[DType], may_write: Container[str] = (), may_draw: bool = False
) -> Iterator[Batch]:
    """Makes one pass over the dataset, without its shuffles and caches, which the user's own passes share.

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
    """Names the functions of a dataset op that write to variables, as one that numbers the rows does."""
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


def real_element(dataset: Optional[Dataset], specs: list[TensorSpec], index: int) -> Optional[list[Tensor]]:
    """Returns an element of the dataset without a pass of the user's.

    It returns None unless the pipeline starts from tensors in memory, or can be read apart.
    """
    element = _from_memory(dataset, index) or _read_apart(dataset, specs, index) or []
    fits = len(element) == len(specs) and all(spec.is_compatible_with(part) for spec, part in zip(specs, element))
    return element if fits else None


def made_up_element(specs: list[TensorSpec], index: int) -> list[Tensor]:
    """Makes up an element from random numbers."""
    generator = np.random.default_rng(index)
    return [_made_up(spec, generator) for spec in specs]


def _read_apart(dataset: Optional[Dataset], specs: list[TensorSpec], index: int) -> Optional[list[Tensor]]:
    dtypes = [spec.dtype for spec in specs]
    if dataset is None or [spec.dtype for spec in pipelines.flat_specs(dataset.element_spec)] != dtypes:
        return None
    if size_of(pipelines.source_tensors(dataset)) > _MOST_COPIED_BYTES:
        return None
    try:
        elements = elements_of(tf.data.experimental.to_variant(dataset), dtypes, may_draw=True)
        first = list(itertools.islice(elements, min(index, _MOST_READ) + 1))
    except (Stop, tf.errors.OpError):
        return None
    return list(first[-1]) if first else None


def _from_memory(dataset: Optional[Dataset], index: int) -> Optional[list[Tensor]]:
    if dataset is None:
        return None
    kind, inputs, attributes = pipelines.stage_parts(dataset)
    if kind == "TensorSliceDataset":
        rows = attributes["tensors"]
        if any(tensor.dtype == tf.variant for tensor in rows):
            return None
        return [tensor[index % len(tensor)] for tensor in rows]
    if kind == "TensorDataset":
        return list(attributes["tensors"])
    if kind == "RangeDataset":
        start, stop, step = (int(attributes[name]) for name in ("start", "stop", "step"))
        return [tf.constant(start + step * (index % max(1, (stop - start) // step)), dataset.element_spec.dtype)]
    if kind == "ZipDataset":
        zipped = []
        for source in inputs:
            part = _from_memory(source, index)
            if part is None:
                return None
            zipped += part
        return zipped
    if kind.startswith(_SAME_ELEMENTS):
        return _from_memory(inputs[0], index)
    if kind in ("BatchDataset", "ParallelBatchDataset"):
        size = int(attributes["batch_size"])
        batch = [_from_memory(inputs[0], index * size + offset) or [] for offset in range(size if size <= 256 else 0)]
        return [tf.stack(column) for column in zip(*batch)] or None
    if kind in ("MapDataset", "ParallelMapDataset"):
        element, function = _from_memory(inputs[0], index), attributes["map_func"].function
        return function(*element) if element is not None and not functions.has_state(function) else None
    return None


def _made_up(spec: TensorSpec, generator: np.random.Generator) -> Tensor:
    if spec.shape.rank is None or spec.dtype in (tf.string, tf.variant, tf.resource):
        raise Stop("no element of its dataset is at hand, and one of this type cannot be made up")
    shape = [_MADE_UP_SIZE if size is None else size for size in spec.shape]
    values = generator.uniform(0.1, 1, shape) if spec.dtype.is_floating else generator.integers(0, 2, shape)
    return tf.cast(values, spec.dtype)
