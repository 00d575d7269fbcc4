"""Keeps a Python value as it was at one moment: to compare it, to describe it and to put it back."""

import contextlib
import itertools
import math
import operator
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from types import FunctionType
from typing import Any, Callable, Optional, Protocol

import numpy as np

from tftrace._log.ledger import Account
from tftrace._state import frameworks
from tftrace._state.slots import (
    CONTAINERS,
    MISSING,
    attributes_of,
    base_type,
    entries,
    is_a,
    is_scalar,
    length,
    unwrapped,
)

MOST_ITEMS = 10_000
MOST_ARRAY_BYTES = 16 << 20
# An array of up to this size is copied without asking for room.
_SMALL_ARRAY_BYTES = 16 << 10
_MOST_CONTAINERS = 200
_DEEPEST = 4
# What a check on every call looks at; the rest waits for a thorough one.
_QUICK_ITEMS = 1024
_QUICK_BYTES = 64 << 10
_QUICK_ELEMENTS_OF_A_LARGER_ARRAY = 256
_MOST_SHOWN_ELEMENTS = 4096
_MOST_SHOWN_ITEMS = 4
_LONGEST_DESCRIPTION = 200
HIDDEN_TEXT = "<text>"
_PLAIN_DTYPES = ("bool", "uint8", "int32", "int64", "float32", "float64")
_BRACKETS = {dict: "{}", set: "{}", tuple: "()"}
_MOST_FIELDS = 4


class _DType(Protocol):
    """The part of a tf.DType that a description needs."""

    name: str


class _TensorLike(Protocol):
    """The part of a tensor that a description needs. This package does not import TensorFlow."""

    dtype: _DType
    shape: Sequence[int]

    def __buffer__(self, flags: int, /) -> memoryview: ...


class ShallowCopy:
    """A shallow copy of one container or array."""

    def __init__(self, container: Any, room: Optional[Account] = None) -> None:
        self.container = container
        self.copy: Any = None
        if is_a(container, np.ndarray):
            self._array = np.ndarray.view(container, np.ndarray)
            self._stride = 1
            if self._array.nbytes > _QUICK_BYTES:
                self._stride = self._array.size // _QUICK_ELEMENTS_OF_A_LARGER_ARRAY | 1
            self._sample = self._array_sample()
            is_large = self._array.nbytes > MOST_ARRAY_BYTES
            self.copy = None if is_large else _copy_within(room, self._array)
            # Without room for a copy, a change can still be seen, though not taken back.
            self._checksum = None if is_large or self.copy is not None else _checksum(self._array)
            self.bytes = self._array.nbytes if self.copy is not None else len(self._sample)
            self.seems_same: Callable[[], bool] = lambda: self._array_sample() == self._sample
            return
        base = base_type(container)
        size = length(container)
        first = list(itertools.islice(entries(container), _QUICK_ITEMS))
        # All that is known of a container too large to copy.
        self.outline = size, list(map(id, first))
        if size <= MOST_ITEMS:
            ordered = OrderedDict if is_a(container, OrderedDict) else dict
            self.copy = dict(ordered.items(container)) if base is dict else list(entries(container))
        self.bytes = 64 + (16 * size if self.copy is not None else 0)
        values: Any = dict.values if base is dict else base.__iter__
        self.seems_same = lambda: base.__len__(container) == size and all(map(operator.is_, values(container), first))

    def _array_sample(self) -> bytes:
        array = self._array
        return (array if self._stride == 1 else array.flat[:: self._stride]).tobytes()

    def comparable_array(self) -> object:
        return self._sample, self._checksum if self.copy is None else _checksum(self.copy)

    def is_same(self) -> bool:
        if not self.seems_same():
            return False
        if is_a(self.container, np.ndarray):
            if self.copy is None:
                return self._checksum is None or self._checksum == _checksum(self._array)
            return self._stride == 1 or self._array.tobytes() == self.copy.tobytes()
        if self.copy is None:
            return True
        if is_a(self.container, dict):
            held = self.container
            return all(dict.get(held, key, MISSING) is value for key, value in self.copy.items())
        return all(map(operator.is_, entries(self.container), self.copy))

    def restore(self) -> None:
        container = self.container
        if self.copy is None or self.is_same():
            return
        if is_a(container, np.ndarray):
            self._array[...] = self.copy
        elif is_a(container, dict):
            base: Any = OrderedDict if is_a(container, OrderedDict) else dict
            # Never emptied on the way: this may be a module's globals, which other threads read.
            for key in [key for key in dict.keys(container) if key not in self.copy]:
                base.__delitem__(container, key)
            for key, value in self.copy.items():
                base.__setitem__(container, key, value)
        else:
            base = base_type(container)
            base.clear(container)
            (base.update if base is set else base.extend)(container, self.copy)


def _copy_within(room: Optional[Account], array: np.ndarray) -> Optional[np.ndarray]:
    if room is None or array.nbytes <= _SMALL_ARRAY_BYTES:
        return array.copy()
    if not room.take(array.nbytes):
        return None
    copy = array.copy()
    weakref.finalize(copy, room.give_back, array.nbytes)
    return copy


def _checksum(array: np.ndarray) -> tuple[tuple[int, ...], int]:
    return array.shape, zlib.crc32(array.tobytes())


class SavedValue:
    """A value with the contents of the containers and arrays inside it."""

    def __init__(self, value: Any, depth: int = _DEEPEST, room: Optional[Account] = None) -> None:
        """The copies of arrays are taken from `room` for as long as they live."""
        self.value, self.room = value, room
        self._contents: dict[int, ShallowCopy] = {}
        if not is_scalar(value):
            self._collect(value, depth)
        self.contents = list(self._contents.values())
        self.bytes = 100 + sum(part.bytes for part in self.contents)

    def _collect(self, value: object, depth: int) -> None:
        value = unwrapped(value)
        if id(value) in self._contents or len(self._contents) >= _MOST_CONTAINERS:
            return
        if is_a(value, (*CONTAINERS, np.ndarray)):
            self._contents[id(value)] = ShallowCopy(value, self.room)
        if depth and is_a(value, (*CONTAINERS, tuple)):
            for item in itertools.islice(entries(value), _MOST_CONTAINERS):
                if not is_scalar(item):
                    self._collect(item, depth - 1)

    @property
    def complete(self) -> bool:
        return all(part.copy is not None for part in self.contents)

    def restore(self) -> None:
        for part in self.contents:
            part.restore()

    @contextlib.contextmanager
    def contents_put_back(self) -> Iterator[None]:
        now = SavedValue(self.value)
        try:
            self.restore()
            yield
        finally:
            now.restore()

    def equals(self, other: "SavedValue") -> bool:
        return self is other or self.comparable() == other.comparable()

    def comparable(self) -> object:
        return self._shape_of(self.value, _DEEPEST)

    def _shape_of(self, value: object, depth: int) -> object:
        """Turns a value into plain data that is equal for equal values, and calls no `__eq__` of the user's."""
        value = unwrapped(value)
        if is_scalar(value):
            return (type(value), repr(value)) if type(value).__module__ in ("builtins", "numpy") else id(value)
        part = self._contents.get(id(value))
        if part is not None and is_a(value, np.ndarray):
            return part.comparable_array()
        if part is not None and part.copy is None:
            return id(value), part.outline
        items = self._items(value)
        if items is None or not depth:
            return id(value)
        return [(self._shape_of(key, 1), self._shape_of(item, depth - 1)) for key, item in items]

    def _items(self, value: object) -> Optional[Collection[tuple[object, object]]]:
        """The keys and values as they were saved. None for what is no container, or was too large to copy."""
        part = self._contents.get(id(value))
        if part is not None and part.copy is not None:
            return part.copy.items() if is_a(value, dict) else [(None, item) for item in part.copy]
        return [(None, item) for item in itertools.islice(entries(value), MOST_ITEMS)] if is_a(value, tuple) else None

    def leaves(self) -> list[Any]:
        found = [self.value]
        for value in found:
            if len(found) < MOST_ITEMS and not is_a(value, np.ndarray):
                found += [item for _, item in self._items(unwrapped(value)) or ()]
        return found

    def plain_copy(self) -> object:
        """Copies the value as it was saved.

        It must be complete, and made of lists, tuples, dicts, arrays and scalars.
        """
        return self._copy_of(self.value, _DEEPEST)

    def _copy_of(self, value: object, depth: int) -> object:
        value = unwrapped(value)
        items = self._items(value) if depth and not is_a(value, np.ndarray) else None
        if items is None:
            part = self._contents.get(id(value))
            return part.copy.copy() if part is not None else value
        if is_a(value, dict):
            return {key: self._copy_of(item, depth - 1) for key, item in items}
        return base_type(value)(self._copy_of(item, depth - 1) for _, item in items)

    def describe(self, unlike: Optional["SavedValue"] = None, shows_text: bool = True) -> str:
        """Describes the value for display. The text is cut short, so equal descriptions do not mean equal values.

        Code that is handed a dict, a list or an object need not read all of it, and the rest may be a secret. So text
        inside one is left out, and so are a dict's items, apart from those in which it is `unlike` another.
        """
        value = unwrapped(self.value)
        items = self._items(value) if is_a(value, dict) and unlike is not None else None
        if items is None or unlike is None:
            return self._text(value, 2, shows_text)[:_LONGEST_DESCRIPTION]
        others = dict(unlike._items(unwrapped(unlike.value)) or ()) if is_a(unwrapped(unlike.value), dict) else {}
        differing = [
            f"{self._text(key, 1, True)}: {self._text(item, 1, shows_text)}"
            for key, item in items
            if self._shape_of(item, _DEEPEST) != unlike._shape_of(others.get(key, MISSING), _DEEPEST)
        ][:_MOST_SHOWN_ITEMS]
        rest = ["..."] if len(differing) < len(items) else []
        return f"{{{', '.join([*differing, *rest])}}}"[:_LONGEST_DESCRIPTION]

    def _text(self, value: Any, depth: int, shows_text: bool = False) -> str:
        value = unwrapped(value)
        part = self._contents.get(id(value))
        if value is MISSING or type(value) in (bool, int, float, complex, type(None), range):
            return repr(value)
        if type(value) in (str, bytes):
            return repr(value[:60]) if shows_text else HIDDEN_TEXT
        if is_a(value, np.generic):
            return str(value) if shows_text or not is_a(value, (str, bytes)) else HIDDEN_TEXT
        if is_a(value, np.ndarray):
            array = np.ndarray.view(value, np.ndarray) if part is None or part.copy is None else part.copy
            if array.dtype.kind in "OSUTV":
                return f"array of shape {array.shape}"
            return f"array {_array_text(array)}"
        if is_a(value, (*CONTAINERS, tuple)):
            items = self._items(value)
            if items is None or not depth or (is_a(value, dict) and items):
                return f"{base_type(value).__name__} of {length(value)} item{'' if length(value) == 1 else 's'}"
            shown = [self._text(item, depth - 1) for _, item in itertools.islice(items, _MOST_SHOWN_ITEMS)]
            shown += [f"... {len(items)} items"] if len(items) > _MOST_SHOWN_ITEMS else []
            brackets = _BRACKETS.get(base_type(value), "[]")
            return brackets[0] + ", ".join(shown) + brackets[1]
        attributes = attributes_of(value) or {}
        if str(type(value).__module__).startswith("tensorflow.") and (text := _tensorflow_text(value, attributes)):
            return text
        return f"<{type(value).__name__} {_name_of(value, attributes) or hex(id(value))}>"


def _name_of(value: Any, attributes: dict[str, object]) -> Optional[object]:
    """The name of a function, a member of an enum, or an object of Keras's or TensorFlow's. Other names are data."""
    if type(value) is FunctionType:
        return value.__name__
    packages = {str(base.__module__).partition(".")[0] for base in type(value).__mro__}
    if packages.isdisjoint(("enum", "keras", "tf_keras", "tensorflow")):
        return None
    return next((attributes[key] for key in ("_name_", "name", "_name") if type(attributes.get(key)) is str), None)


def _array_text(array: np.ndarray) -> str:
    return " ".join(np.array2string(array, precision=4, threshold=6, edgeitems=2).split())


def _tensorflow_text(value: _TensorLike, attributes: dict[str, object]) -> Optional[str]:
    """Describes a tensor or a named variable, and nothing else. Unnamed variables differ only in their addresses."""
    name = attributes.get(frameworks.VARIABLE_NAME)
    if type(name) is str and name != frameworks.UNNAMED_VARIABLE:
        return f"variable {name.partition(':')[0]}"
    kind = type(value).__name__
    if kind in frameworks.GRAPH_TENSORS:
        return f"symbolic {value.dtype.name} tensor of shape {value.shape}"
    if kind != frameworks.EAGER_TENSOR:
        return None
    if math.prod(value.shape) <= _MOST_SHOWN_ELEMENTS and value.dtype.name in _PLAIN_DTYPES:
        # The buffer is read directly, since `numpy()` would be recorded as the user's own conversion.
        with contextlib.suppress(BufferError, ValueError):
            return f"tensor {_array_text(np.asarray(memoryview(value)))}"
    return f"{value.dtype.name} tensor of shape {value.shape}"


def describe(value: object) -> str:
    return SavedValue(value).describe()


def described_apart(old: SavedValue, new: SavedValue) -> tuple[str, str]:
    """Describes two values so that a reader can see how they differ, though each description is cut short."""
    if fields := _fields_apart(old.value, new.value):
        return fields
    texts = old.describe(new), new.describe(old)
    if texts[0] != texts[1]:
        return texts
    for one, other in zip(old.leaves(), new.leaves()):
        parts = _elements_apart(_array_of(old, one), _array_of(new, other)) or _texts_apart(one, other)
        if parts:
            return f"{texts[0]} with {parts[0]}", f"{texts[1]} with {parts[1]}"
    return texts[0], f"another {texts[1]}"


def _fields_apart(one: object, other: object) -> Optional[tuple[str, str]]:
    """Describes two plain objects of one class, such as settings, by the numbers in which they differ."""
    first, second = attributes_of(one) or {}, attributes_of(other) or {}
    public = [name for name in first if name in second and not name.startswith("_")]
    numbers = [name for name in public if all(is_a(each[name], (int, float)) for each in (first, second))]
    names = [name for name in numbers if first[name] != second[name]][:_MOST_FIELDS]
    if type(one) is not type(other) or not names or callable(one):
        return None
    texts = (", ".join(f"{name}={describe(each[name])}" for name in names) for each in (first, second))
    return f"{type(one).__name__}({next(texts)})", f"{type(one).__name__}({next(texts)})"


def _array_of(saved: SavedValue, leaf: object) -> Optional[np.ndarray]:
    if is_a(leaf, np.ndarray):
        return next((part.copy for part in saved.contents if part.container is leaf), None)
    return np.asarray(leaf) if type(leaf).__name__ == frameworks.EAGER_TENSOR else None


def _elements_apart(one: Optional[np.ndarray], other: Optional[np.ndarray]) -> Optional[tuple[str, str]]:
    if one is None or other is None or object in (one.dtype, other.dtype):
        return None
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return f"shape {one.shape} of {one.dtype}", f"shape {other.shape} of {other.dtype}"
    differs = (one != other) & ((one == one) | (other == other))
    if not differs.any():
        return None
    index = tuple(map(int, np.unravel_index(np.argmax(differs), one.shape)))
    return f"{one[index]!s} at {list(index)}", f"{other[index]!s} at {list(index)}"


def _texts_apart(one: object, other: object) -> Optional[tuple[str, str]]:
    texts = describe(one), describe(other)
    return texts if one is not other and texts[0] != texts[1] else None
