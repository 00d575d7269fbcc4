"""Tells native code, which cannot be followed, from Python."""

import array
import functools
import random
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType
from typing import Any, Optional

import numpy as np

from tftrace._state.caching import once_for_each
from tftrace._state.slots import CONTAINERS, attributes_of, is_a

# What a replay can put back: these hold values, and those hold a place in a random stream.
HOLDING = (*CONTAINERS, np.ndarray, array.array, memoryview)
DRAWING = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator, np.random.SeedSequence)
CACHED_FUNCTION = type(functools.cache(len))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


@once_for_each
def native_bases(kind: type) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__[:-1] if _is_native(base))


def is_open_class(kind: type) -> bool:
    """Whether it was made at run time and can be changed, as every class written in Python can."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _is_native(kind: type) -> bool:
    if not is_open_class(kind) or is_native_module(sys.modules.get(str(kind.__module__))):
        return True
    return any(type(member) is MethodDescriptorType and member.__objclass__ is kind for member in vars(kind).values())


def is_native_module(module: object) -> bool:
    attributes = (attributes_of(module) if is_a(module, ModuleType) else None) or {}
    file = attributes.get("__file__")
    if type(file) is str:
        return file.endswith(tuple(EXTENSION_SUFFIXES))
    return attributes.get("__name__") in sys.builtin_module_names


def is_cython_function(kind: type) -> bool:
    return kind.__name__ in ("cython_function_or_method", "fused_cython_function")


def native_member(value: object, name: str) -> object:
    """What a native base of its class has under this name, whatever a subclass puts over it. None if nothing."""
    return next((vars(base)[name] for base in (*native_bases(type(value)), object) if name in vars(base)), None)


def receiver_of(function: Any) -> Optional[object]:
    """The object that a native method is bound to. pybind11 binds a plain function to a record of its own."""
    receiver = function.__self__ if type(function) is BuiltinFunctionType else None
    is_record = type(receiver).__name__ == "PyCapsule" or "pybind11" in type(receiver).__name__
    return None if is_record or is_a(receiver, (ModuleType, type)) else receiver


def owners_of(value: Any) -> list[object]:
    """For an array or a view: the objects whose memory it shows, the first owner last."""
    owners = []
    while is_a(value, (np.ndarray, memoryview)):
        value = vars(np.ndarray)["base"].__get__(value) if is_a(value, np.ndarray) else value.obj
        owners += [] if value is None else [value]
    return owners
