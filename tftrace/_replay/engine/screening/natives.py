"""Sorts objects by their native part, whose code cannot be followed."""

import array
import io
import random
import sys
import threading
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, Optional

import numpy as np

from tftrace._replay.engine.screening.caching import once_for_each
from tftrace._replay.engine.screening.trust import is_native_module, is_pure
from tftrace._state.slots import CONTAINERS, class_member, is_a

# What a journal can put back: these hold values, and those hold a place in a random stream.
HOLDING = (*CONTAINERS, np.ndarray, array.array, memoryview, io.BytesIO, io.StringIO)
DRAWING = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator, np.random.SeedSequence)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


@once_for_each
def native_bases(kind: type) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__[:-1] if _is_native(base))


def _is_native(kind: type) -> bool:
    is_pythons = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    if not is_pythons or is_native_module(sys.modules.get(str(kind.__module__))):
        return True
    return any(type(member) is MethodDescriptorType and member.__objclass__ is kind for member in vars(kind).values())


@once_for_each
def is_unknown(kind: type) -> bool:
    """Its native methods may do anything."""
    if issubclass(kind, io.IOBase):
        return bool(native_bases(kind)) and not issubclass(kind, HOLDING)
    return not all(_is_known(base) for base in native_bases(kind))


def _is_known(base: type) -> bool:
    # The base class of all that pybind11 makes, and the classes of Cython's functions, do nothing by themselves.
    is_scaffold = str(base.__module__).startswith(("pybind11_builtins", "_cython")) or is_cython_function(base)
    return is_scaffold or issubclass(base, (*HOLDING, threading.local)) or is_pure(str(base.__module__))


def is_cython_function(kind: type) -> bool:
    return kind.__name__ in ("cython_function_or_method", "fused_cython_function")


def methods_among(kind: type, names: frozenset[str]) -> list[str]:
    return [name for base in native_bases(kind) for name in names if callable(vars(base).get(name))]


def receiver_of(function: Any) -> Optional[object]:
    """The object that a native method is bound to. pybind11 binds a plain function to a record of its own."""
    receiver = function.__self__ if type(function) is BuiltinFunctionType else None
    is_record = type(receiver).__name__ == "PyCapsule" or "pybind11" in type(receiver).__name__
    return None if is_record or is_a(receiver, (ModuleType, type)) else receiver


def may_act_when_made(kind: type) -> bool:
    is_harmless = issubclass(kind, (BaseException, io.IOBase, type(threading.RLock())))
    return kind in native_bases(kind) and is_unknown(kind) and not is_harmless


def is_native_iterator(value: object) -> bool:
    return type(class_member(value, "__next__")) is WrapperDescriptorType and not is_a(value, (type, *HOLDING))


def owners_of(value: Any) -> list[object]:
    """For an array or a view: the objects whose memory it shows, the first owner last."""
    owners = []
    while is_a(value, (np.ndarray, memoryview)):
        value = vars(np.ndarray)["base"].__get__(value) if is_a(value, np.ndarray) else value.obj
        owners += [] if value is None else [value]
    return owners


def is_in_outside_memory(value: object) -> bool:
    """Whether its bytes lie in a file, or in memory that another process or library may share."""
    return any(is_unknown(type(owner)) for owner in owners_of(value))
