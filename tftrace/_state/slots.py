"""Reads and writes Python state without running any of the user's code, and tells native objects from Python ones."""

import array
import enum
import functools
import gc
import os
import random
import sys
import threading
from collections import ChainMap, UserDict, deque
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from types import (
    BuiltinFunctionType,
    CellType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple, Optional, Union

import numpy as np
import wrapt

from tftrace._state import frameworks
from tftrace._state.caching import once_for_each

MISSING: object = type("Missing", (), {"__repr__": lambda self: "(not set)"})()
# Stands for an object that a trace read, and that the program has since let go.
FREED: object = type("Freed", (), {})()
SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, enum.Enum, range)
CONTAINERS = (list, dict, set, deque, bytearray)
# What a replay can put back: these hold values, and those hold a place in a random stream.
HOLDING = (*CONTAINERS, np.ndarray, array.array, memoryview)
DRAWING = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator, np.random.SeedSequence)
CACHED_FUNCTION = type(functools.cache(len))
_mro_of = vars(type)["__mro__"].__get__
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_a(value: object, classes: Union[type, tuple[type, ...]]) -> bool:
    """Whether a value is of these classes. `isinstance` would consult a user-defined `__class__`."""
    return issubclass(type(value), classes)


def is_scalar(value: object) -> bool:
    return issubclass(type(value), SCALARS)


def is_plain_key(key: object) -> bool:
    return is_scalar(key) or (type(key) is tuple and all(map(is_scalar, key)))


def unwrapped(value: Any) -> Any:
    """The container behind a mapping of the standard library, or a proxy that tf.Module or Keras 2 put around it."""
    if type(value).__name__ in frameworks.CONTAINER_PROXIES and is_a(value, wrapt.ObjectProxy.__mro__[-2]):
        return value.__wrapped__
    if type(value).__name__ == frameworks.LIST_PROXY and is_a(value, list):
        return vars(value).get(frameworks.LIST_PROXY_ITEMS, value)
    if type(value) is UserDict or type(value) is ChainMap:
        return vars(value).get("data", vars(value).get("maps"))
    return gc.get_referents(value)[0] if type(value) is MappingProxyType else value


def attributes_of(value: Any) -> Optional[dict[str, Any]]:
    """The object's own `__dict__`. None if it has none, or if code would have to run to get it."""
    if is_a(value, threading.local):
        return threading.local.__getattribute__(value, "__dict__")
    # This is not remembered by class, since Keras 2 exchanges the bases of a layer's class as it makes one.
    descriptor: Any = None
    for base in _mro_of(type(value)):
        if (descriptor := vars(base).get("__dict__")) is not None:
            break
    if not is_a(descriptor, (GetSetDescriptorType, MemberDescriptorType)):
        return None
    try:
        found = descriptor.__get__(value)
    except TypeError:
        # TensorFlow copies one class's namespace into another, whose instances that descriptor then refuses. So does
        # the class of a proxy for a dict.
        return None
    return found if is_a(found, dict) else None


class Slot(NamedTuple):
    """One place that holds a value: a dict entry, list item, closure cell, class attribute or `__slots__` member."""

    holder: Any
    key: Any

    @property
    def identity(self) -> tuple[int, object]:
        return id(self.holder), self.key

    def get(self) -> Any:
        holder, key = self
        try:
            if type(holder) is tuple:
                return holder[key]
            if type(holder) is CellType:
                return holder.cell_contents
            if is_a(holder, dict):
                return dict.get(holder, key, MISSING)
            if type(key) is MemberDescriptorType:
                return key.__get__(holder)
            if is_a(holder, type):
                return vars(holder).get(key, MISSING)
            return base_type(holder).__getitem__(holder, key)
        except (ValueError, AttributeError, IndexError):
            return MISSING

    def set(self, value: object) -> None:
        holder, key = self
        if self.get() is value:
            return
        if value is MISSING:
            self._delete()
        elif is_a(holder, dict):
            dict.__setitem__(holder, key, value)
        elif type(holder) is CellType:
            holder.cell_contents = value
        elif type(key) is MemberDescriptorType:
            key.__set__(holder, value)
        elif is_a(holder, type):
            type.__setattr__(holder, key, value)
        elif self.get() is not MISSING and not is_a(holder, tuple):
            base_type(holder).__setitem__(holder, key, value)

    def _delete(self) -> None:
        """Empties the slot. An item of a sequence stays, since taking it out would move the others."""
        holder, key = self
        if is_a(holder, dict):
            dict.pop(holder, key)
        elif type(holder) is CellType:
            del holder.cell_contents
        elif type(key) is MemberDescriptorType:
            key.__delete__(holder)
        elif is_a(holder, type):
            type.__delattr__(holder, key)


def _class_slot(value: Any, name: str) -> Optional[Slot]:
    for base in _mro_of(value if is_a(value, type) else type(value)):
        if name in vars(base):
            return Slot(base, name)
    return None


def class_member(value: object, name: str) -> Any:
    slot = _class_slot(value, name)
    return slot.get() if slot else MISSING


def attribute_slots(value: Any, name: str) -> list[Slot]:
    """The slots that decide `value.name`; the last one holds it. Empty where code would have to run."""
    own = attributes_of(value)
    if is_a(value, ModuleType):
        return [Slot(own, name)]
    if name == "__class__" or (own is not None and name == "__dict__"):
        return [Slot((own if name == "__dict__" else type(value),), 0)]
    if own is not None and (flag := _absl_flag(value, own, name)):
        return [flag]
    on_class = _class_slot(value, name)
    inherited = on_class.get() if on_class else MISSING
    if not is_a(value, type):
        if type(inherited) is MemberDescriptorType:
            return [Slot(value, inherited)]
        if is_a(value, tuple) and type(inherited).__name__ == "_tuplegetter":
            return [Slot(value, inherited.__reduce__()[1][0])]
        if hasattr(type(inherited), "__set__"):
            return []
    if own is None:
        if on_class:
            return [on_class]
        return [Slot(value, name)] if is_a(value, type) else []
    if name in own or on_class is None:
        # Attribute-style dicts answer from their items.
        is_item = name not in own and is_a(value, dict) and dict.__contains__(value, name)
        return [Slot(value if is_item else own, name)]
    return [Slot(own, name), on_class]


def _absl_flag(value: object, own: dict[str, Any], name: str) -> Optional[Slot]:
    """The slot behind `FLAGS.rate` or `RATE.value`.

    absl is part of TensorFlow's plumbing, whose frames are not followed.
    """
    kind = type(value).__name__
    if kind == frameworks.FLAG_HOLDER and name == "value":
        name = own.get(frameworks.FLAG_HOLDER_NAME, "")
        own = attributes_of(own.get(frameworks.FLAG_HOLDER_VALUES)) or {}
    elif kind != frameworks.FLAG_VALUES:
        return None
    flag = attributes_of(own.get(frameworks.FLAG_VALUES_TABLE, {}).get(name))
    return Slot(flag, frameworks.FLAG_VALUE) if flag else None


def item_slots(value: object, key: Any) -> list[Slot]:
    if value is os.environ and type(key) is str:
        return [Slot(vars(value)["_data"], os.environ.encodekey(key))]
    if is_a(value, dict) and is_plain_key(key):
        return [Slot(value, key)]
    if is_a(value, (list, tuple, deque)) and is_a(key, (int, np.integer)):
        return [Slot(value, int(key))]
    return []


def entries(container: Any) -> Iterator[object]:
    """The container's own iterator over its values, whatever a subclass overrides."""
    if is_a(container, dict):
        return iter(dict.values(container))
    return base_type(container).__iter__(container)


def base_type(container: object) -> Any:
    return next(base for base in (*CONTAINERS, tuple, frozenset) if is_a(container, base))


def length(container: object) -> int:
    return base_type(container).__len__(container)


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
    """The objects whose memory an array or a view shows, the first owner last."""
    owners = []
    while is_a(value, (np.ndarray, memoryview)):
        value = vars(np.ndarray)["base"].__get__(value) if is_a(value, np.ndarray) else value.obj
        owners += [] if value is None else [value]
    return owners
