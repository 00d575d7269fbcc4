"""What is inside tf.data pipelines and their iterators."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Callable, Optional

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.util import structure

from tftrace._compat import internals, tensors
from tftrace._compat.aliases import (
    ConcreteFunction,
    Dataset,
    DatasetFunction,
    DatasetIterator,
    Handle,
    Nest,
    Tensor,
    TensorSpec,
)
from tftrace._compat.functions import innermost
from tftrace._compat.internals import autograph_api
from tftrace._state.places import Owner, owner_of


def element_of(iterator: DatasetIterator, flat: list[Tensor]) -> Nest:
    """The tensors that an op read from the iterator, nested as the program sees them."""
    return structure.from_compatible_tensor_list(iterator.element_spec, flat)


def _stages(dataset: Dataset) -> list[Dataset]:
    found = [dataset]
    for current in found:
        found += [source for source in current._inputs() if not any(source is seen for seen in found)]
    return found


def functions_of(dataset: Dataset) -> Iterator[tuple[Optional[Dataset], DatasetFunction]]:
    """Each function wrapper of a pipeline, after the dataset that feeds it."""
    for stage in _stages(dataset):
        for wrapper in stage._functions():
            yield next(iter(stage._inputs()), None), wrapper


def concrete_of(wrapper: DatasetFunction) -> ConcreteFunction:
    return wrapper.function


def has_cache(dataset: Dataset) -> bool:
    return any("Cache" in type(stage).__name__ for stage in _stages(dataset))


def python_function(wrapper: DatasetFunction) -> Callable[..., list[Tensor]]:
    """The user's function of a `map` or `filter`, taking and giving flat tensors as its graph does."""

    def run(*flat: Tensor) -> list[Tensor]:
        element = structure.from_compatible_tensor_list(wrapper._input_structure, list(flat))
        function, status = wrapper._func, ag_ctx.Status.DISABLED
        if not tf.executing_eagerly():
            function, status = autograph_api.convert(recursive=True)(function), ag_ctx.Status.ENABLED
        with ag_ctx.ControlStatusCtx(status):
            result = function(*element) if type(element) is tuple else function(element)
        result = tuple(result) if type(result) is list else result
        result = structure.normalize_element(result)
        return structure.to_tensor_list(structure.type_spec_from_value(result), result)

    return run


def user_function(wrapper: DatasetFunction) -> Callable[..., Nest]:
    return wrapper._func


def is_user_stage(wrapper: DatasetFunction) -> bool:
    code = getattr(innermost(wrapper._func)[0], "__code__", None)
    traced = isinstance(wrapper.function, ConcreteFunction)
    return traced and code is not None and owner_of(code.co_filename) in (Owner.USER, Owner.LIBRARY)


def is_keras_stage(wrapper: DatasetFunction) -> bool:
    """Whether Keras wrote the function for a pipeline of its own.

    A layer that the user maps over a dataset does not count.
    """
    function, instance = innermost(wrapper._func)
    code = getattr(function, "__code__", None)
    return instance is None and code is not None and owner_of(code.co_filename) is Owner.KERAS


def input_specs(wrapper: DatasetFunction) -> list[TensorSpec]:
    return flat_specs(wrapper._input_structure)


def stage_parts(dataset: Dataset) -> tuple[str, list[Dataset], dict[str, Any]]:
    """The kind of a pipeline's stage, its inputs, and its attributes without their underscores."""
    attributes = {name.lstrip("_"): value for name, value in vars(dataset).items()}
    return type(dataset).__name__.lstrip("_"), dataset._inputs(), attributes


def iterator_parts(iterator: DatasetIterator) -> tuple[Handle, Optional[Dataset]]:
    """The handle and the dataset of a tf.data iterator."""
    return iterator._iterator_resource, vars(iterator).get("_dataset")


def private_iterator(batches: Sequence[Sequence[Tensor]], repeat: bool) -> DatasetIterator:
    """Makes an iterator over these flat batches, whatever their shapes."""
    specs = tuple(tf.TensorSpec(None, tensor.dtype) for tensor in batches[0])
    parts = [tf.data.Dataset.from_tensors(tuple(batch)) for batch in batches]
    for part in parts:
        part._structure = specs
    dataset = functools.reduce(tf.data.Dataset.concatenate, parts)
    return iter(dataset.repeat() if repeat else dataset)


def flat_specs(element_spec: Nest) -> list[TensorSpec]:
    return structure.get_flat_tensor_specs(element_spec)


def source_tensors(dataset: Dataset) -> list[Tensor]:
    """The data that a pipeline holds in memory."""
    return [tensor for stage in _stages(dataset) for tensor in vars(stage).get("_tensors", ())]


def bytes_held_by(dataset: Dataset) -> int:
    """The bytes of a dataset's data in memory, and of the tensors that its functions have captured."""
    captured = [tensor for _, wrapper in functions_of(dataset) for tensor in wrapper.function.captured_inputs]
    return sum(tensors.byte_size(each) for each in (*source_tensors(dataset), *captured) if tensors.is_eager(each))


def is_plain_iterator(value: object) -> bool:
    return type(value) is OwnedIterator


def empty_iterator(like: DatasetIterator) -> DatasetIterator:
    """Makes an iterator of the same type, with no dataset behind it."""
    specs = flat_specs(like.element_spec)
    dtypes = [spec.dtype.as_datatype_enum for spec in specs]
    attrs = ("output_types", dtypes, "output_shapes", [spec.shape for spec in specs])
    with tf.device(iterator_parts(like)[0].device):
        handles = internals.execute("AnonymousIteratorV3", [], attrs, 1)
    return OwnedIterator(components=handles, element_spec=like.element_spec)
