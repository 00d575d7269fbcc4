"""A short digest of a Python value, by which two processes can tell whether they hold the same."""

import hashlib
from typing import Any, Optional

import numpy as np

from tftrace._state.slots import CONTAINERS, MISSING, attributes_of, entries, is_a, is_scalar, unwrapped

_DEEPEST = 4
_MOST_VALUES = 10_000
_MOST_ARRAY_BYTES = 16 << 20
_MOST_ATTRIBUTES = 32


class _NotPlainError(Exception):
    """The value is too large, or holds something that is known only by its address."""


def fingerprint_of(value: object, is_surely_read: bool = True) -> Optional[str]:
    """A short digest of plain data, and None for any other value.

    Plain data is scalars, arrays, containers of those, or an object that has only those. Text that may not have been
    read is left out, because a short secret can be guessed from its digest.
    """
    if is_a(value, (str, bytes)):
        return _digest_of(repr(value).encode("utf-8", "backslashreplace")).hex() if is_surely_read else None
    try:
        return _Digester().digest(value, _DEEPEST).hex()
    except _NotPlainError:
        return None


class _Digester:
    """Digests one value, and counts its parts so as to give up on a large one."""

    def __init__(self) -> None:
        self._values_left = _MOST_VALUES
        self._bytes_left = _MOST_ARRAY_BYTES

    def digest(self, value: object, depth: int) -> bytes:
        self._values_left -= 1
        if self._values_left < 0 or depth < 0:
            raise _NotPlainError
        return _digest_of(self._content(unwrapped(value), depth))

    def _content(self, value: object, depth: int) -> bytes:
        if is_a(value, (str, bytes)):
            return b"text"
        if value is MISSING or (is_scalar(value) and type(value).__module__ == "builtins"):
            return (hex(value) if type(value) is int else repr(value)).encode("utf-8", "backslashreplace")
        if is_a(value, (np.ndarray, np.generic)):
            array = np.asarray(value)
            self._bytes_left -= array.nbytes
            if array.dtype.hasobject or self._bytes_left < 0:
                raise _NotPlainError
            return f"{array.dtype}{array.shape}".encode() + array.tobytes()
        if is_a(value, dict):
            return b"dict" + self._entries(value, depth)
        if is_a(value, (*CONTAINERS, tuple, frozenset)):
            parts = [self.digest(item, depth - 1) for item in entries(value)]
            # The order of a set differs from process to process.
            return b"items" + b"".join(sorted(parts) if is_a(value, (set, frozenset)) else parts)
        attributes = attributes_of(value)
        if not attributes or callable(value) or len(attributes) > _MOST_ATTRIBUTES:
            raise _NotPlainError
        if any(type(name) is not str or name.startswith("_") for name in attributes):
            # Private attributes tend to be caches and handles.
            raise _NotPlainError
        return b"object" + self._entries(attributes, depth)

    def _entries(self, mapping: Any, depth: int) -> bytes:
        pairs = dict.items(mapping)
        return b"".join(sorted(self._key(key, depth) + self.digest(item, depth - 1) for key, item in pairs))

    def _key(self, key: object, depth: int) -> bytes:
        return _digest_of(ascii(key).encode()) if type(key) is str else self.digest(key, depth - 1)


def _digest_of(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()
