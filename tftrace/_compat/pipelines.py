"""What is inside tf.data pipelines and their iterators."""

import functools
from collections.abc import Iterator
from typing import Any, Callable, Optional

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.data.util import structure

from tftrace._compat.functions import innermost
from tftrace._compat.internals import ConcreteFunction, autograph_api
from tftrace._state.places import (
    Owner,
    owner_of,
)


def _stages(dataset: Any) -> list[Any]:
    found = [dataset]
    for current in found:
        found += [source for source in current._inputs() if not any(source is seen for seen in found)]
    return found


def functions_of(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """Each function wrapper of a pipeline, after the dataset that feeds it."""
    return (
        (next(iter(stage._inputs()), None), wrapper) for stage in _stages(dataset) for wrapper in stage._functions()
    )


def has_cache(dataset: Any) -> bool:
    return any("Cache" in type(stage).__name__ for stage in _stages(dataset))


def python_function(wrapper: Any) -> Callable[..., Any]:
    """The user's function of a `map` or `filter`, taking and giving flat tensors as its graph does."""

    def run(*flat: Any) -> list[Any]:
        element = structure.from_compatible_tensor_list(wrapper._input_structure, list(flat))
        function = wrapper._func if tf.executing_eagerly() else autograph_api.convert(recursive=True)(wrapper._func)
        with ag_ctx.ControlStatusCtx(ag_ctx.Status.DISABLED if tf.executing_eagerly() else ag_ctx.Status.ENABLED):
            result = function(*element) if type(element) is tuple else function(element)
        result = tuple(result) if type(result) is list else result
        result = structure.normalize_element(result)
        return structure.to_tensor_list(structure.type_spec_from_value(result), result)

    return run


def user_function(wrapper: Any) -> Any:
    return wrapper._func


def is_user_stage(wrapper: Any) -> bool:
    code = getattr(innermost(wrapper._func)[0], "__code__", None)
    traced = isinstance(wrapper.function, ConcreteFunction)
    return traced and code is not None and owner_of(code.co_filename) in (Owner.USER, Owner.LIBRARY)


def input_specs(wrapper: Any) -> list[Any]:
    return flat_specs(wrapper._input_structure)


def stage_parts(dataset: Any) -> tuple[str, list[Any], dict[str, Any]]:
    """A pipeline stage's kind, its inputs, and its attributes without their underscores."""
    attributes = {name.lstrip("_"): value for name, value in vars(dataset).items()}
    return type(dataset).__name__.lstrip("_"), dataset._inputs(), attributes


def iterator_parts(iterator: Any) -> tuple[Any, Optional[Any]]:
    """A tf.data iterator's handle and dataset."""
    return iterator._iterator_resource, vars(iterator).get("_dataset")


def private_iterator(batches: list[list[Any]], repeat: bool) -> Any:
    """An iterator over these flat batches, whatever their shapes."""
    specs = tuple(tf.TensorSpec(None, tensor.dtype) for tensor in batches[0])
    parts = [tf.data.Dataset.from_tensors(tuple(batch)) for batch in batches]
    for part in parts:
        part._structure = specs
    dataset = functools.reduce(tf.data.Dataset.concatenate, parts)
    return iter(dataset.repeat() if repeat else dataset)


def flat_specs(element_spec: Any) -> list[Any]:
    return structure.get_flat_tensor_specs(element_spec)
