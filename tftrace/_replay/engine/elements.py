"""Finds an input for a tf.data function without a pass of the user's, which could reshuffle it or run its source."""

import itertools
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, pipelines
from tftrace._compat.aliases import Dataset, Tensor, TensorSpec
from tftrace._replay.engine import datasets
from tftrace._replay.engine.stops import Stop
from tftrace._witness.calls import size_of

_SAME_ELEMENTS = ("Shuffle", "Repeat", "Prefetch", "Cache", "Take", "Skip", "Shard", "Options", "Filter", "Concatenate")
_MADE_UP_SIZE = 8
_MOST_READ = 32
# Reading a pipeline apart makes several copies of the data that it holds in memory.
_MOST_COPIED_BYTES = 64 << 20


def real_element(dataset: Optional[Dataset], specs: list[TensorSpec], index: int) -> Optional[list[Tensor]]:
    """None unless the pipeline starts from tensors in memory, or can be read apart."""
    element = _real(dataset, index) or _read_apart(dataset, specs, index) or []
    fits = len(element) == len(specs) and all(spec.is_compatible_with(part) for spec, part in zip(specs, element))
    return element if fits else None


def made_up_element(specs: list[TensorSpec], index: int) -> list[Tensor]:
    generator = np.random.default_rng(index)
    return [_made_up(spec, generator) for spec in specs]


def _read_apart(dataset: Optional[Dataset], specs: list[TensorSpec], index: int) -> Optional[list[Tensor]]:
    dtypes = [spec.dtype for spec in specs]
    if dataset is None or [spec.dtype for spec in pipelines.flat_specs(dataset.element_spec)] != dtypes:
        return None
    if size_of(pipelines.source_tensors(dataset)) > _MOST_COPIED_BYTES:
        return None
    try:
        elements = datasets.elements_of(tf.data.experimental.to_variant(dataset), dtypes, may_draw=True)
        first = list(itertools.islice(elements, min(index, _MOST_READ) + 1))
    except (Stop, tf.errors.OpError):
        return None
    return list(first[-1]) if first else None


def _real(dataset: Optional[Dataset], index: int) -> Optional[list[Tensor]]:
    if dataset is None:
        return None
    kind, inputs, attributes = pipelines.stage_parts(dataset)
    if kind == "TensorSliceDataset":
        rows = attributes["tensors"]
        return [tensor[index % len(tensor)] for tensor in rows] if all(t.dtype != tf.variant for t in rows) else None
    if kind == "TensorDataset":
        return list(attributes["tensors"])
    if kind == "RangeDataset":
        start, stop, step = (int(attributes[name]) for name in ("start", "stop", "step"))
        return [tf.constant(start + step * (index % max(1, (stop - start) // step)), dataset.element_spec.dtype)]
    if kind == "ZipDataset":
        parts = [_real(source, index) for source in inputs]
        return None if any(part is None for part in parts) else [tensor for part in parts for tensor in part or ()]
    if kind.startswith(_SAME_ELEMENTS):
        return _real(inputs[0], index)
    if kind in ("BatchDataset", "ParallelBatchDataset"):
        size = int(attributes["batch_size"])
        batch = [_real(inputs[0], index * size + offset) or [] for offset in range(size if size <= 256 else 0)]
        return [tf.stack(column) for column in zip(*batch)] or None
    if kind in ("MapDataset", "ParallelMapDataset"):
        element, function = _real(inputs[0], index), attributes["map_func"].function
        return function(*element) if element is not None and not functions.has_state(function) else None
    return None


def _made_up(spec: TensorSpec, generator: np.random.Generator) -> Tensor:
    if spec.shape.rank is None or spec.dtype in (tf.string, tf.variant, tf.resource):
        raise Stop("no element of its dataset is at hand, and one of this type cannot be made up")
    shape = [_MADE_UP_SIZE if size is None else size for size in spec.shape]
    values = generator.uniform(0.1, 1, shape) if spec.dtype.is_floating else generator.integers(0, 2, shape)
    return tf.cast(values, spec.dtype)
