"""Turns NumPy arrays into JSON data and back."""

import base64
import functools
import math
import re
import sys
from typing import Any

import numpy as np

MAX_AXES = 32
_MAX_ELEMENTS = 2**40
_NUMBERS = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_FIXED_TEXT = re.compile(r"\|S[1-9][0-9]{0,7}|<U[1-9][0-9]{0,7}")


def pack(array: np.ndarray) -> dict[str, Any]:
    array = _portable(array)
    if array.dtype.kind == "O":
        return {"dtype": "object", "shape": array.shape, "items": [_pack_item(item) for item in array.flat]}
    dtype = array.dtype.newbyteorder("<")
    name = dtype.str if dtype.kind in "SU" else _name_of(dtype)
    return {"dtype": name, "shape": array.shape, "base64": array.astype(dtype, copy=False).tobytes()}


def unpack(packed: Any) -> np.ndarray:
    """Rebuilds an array. It allocates no more than the record holds, whatever shape that claims. Raises ValueError."""
    if not isinstance(packed, dict):
        raise ValueError("an array must be an object")
    name, shape = packed.get("dtype"), packed.get("shape")
    if not isinstance(shape, list) or len(shape) > MAX_AXES or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"an array's shape must be a list of at most {MAX_AXES} sizes")
    if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise ValueError("an array's shape is impossibly large")
    if name == "object":
        return _unpack_items(packed.get("items"), shape)
    if not isinstance(name, str) or not (_NUMBERS.fullmatch(name) or _FIXED_TEXT.fullmatch(name)):
        raise ValueError("an array has an unknown dtype")
    dtype, data = np.dtype(name).newbyteorder("<"), _bytes_of(packed)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError("an array's data does not fit its shape")
    if dtype.kind == "U" and np.frombuffer(data, "<u4").max(initial=0) > sys.maxunicode:
        raise ValueError("an array of text holds something other than text")
    return np.frombuffer(data, dtype).astype(dtype.newbyteorder("=")).reshape(shape)


@functools.lru_cache(maxsize=64)
def _name_of(dtype: np.dtype) -> str:
    """Caches a dtype's name. NumPy works it out in Python each time, which takes longer than packing a small array."""
    return dtype.name


def _portable(array: np.ndarray) -> np.ndarray:
    """Returns the same values in a dtype that plain NumPy has on every machine."""
    dtype = array.dtype
    if dtype.names and len(dtype.names) == 1:  # TensorFlow's quantized integers
        return _portable(array[dtype.names[0]])
    if dtype.kind in "OSU" or _NUMBERS.fullmatch(_name_of(dtype)):
        return array
    if dtype.name.startswith(("int", "uint")):
        return array.astype(np.int8)
    if dtype.name.startswith(("bfloat", "float")):
        return array.astype(np.float32 if dtype.itemsize <= 4 else np.float64)
    if dtype.name.startswith("complex"):
        return array.astype(np.complex128)
    return np.array([str(item) for item in array.flat], object).reshape(array.shape)


def _pack_item(item: object) -> object:
    if isinstance(item, np.ndarray):  # a row of a ragged tensor
        return pack(item)
    if isinstance(item, bytes):
        return {"base64": bytes(item)}
    return str(item).encode("utf-8", "backslashreplace").decode()


def _unpack_items(items: Any, shape: list[int]) -> np.ndarray:
    if not isinstance(items, list) or len(items) != math.prod(shape):
        raise ValueError("an array's items do not fit its shape")
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        if isinstance(item, str):
            array[index] = item
        elif isinstance(item, dict) and "dtype" in item:  # a row of a ragged tensor
            array[index] = unpack(item)
        else:
            array[index] = _bytes_of(item)
    return array.reshape(shape)


def _bytes_of(packed: Any) -> bytes:
    if not isinstance(packed, dict) or not isinstance(packed.get("base64"), str):
        raise ValueError("an array's data is missing")
    return base64.b64decode(packed["base64"], validate=True)
