"""Leaves out the fields that are marked as private, and writes something harmless in their place."""

import functools
import hashlib
import os
import re
import typing
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from tftrace._log import events
from tftrace._log.marks import CATEGORIES, DATA, WEIGHTS

# The one part of a source line that is kept, so that a log gives the same findings without its source.
IGNORE_COMMENT = re.compile(r"#\s*tftrace:\s*ignore\[([\w\s,-]{0,500})\]")
# Text that is kept in a private field, because it says what sort of thing was there and not its value.
_SORTS = frozenset({"", "random", "clock", "iterator"})
_TENSOR_TYPE = re.compile(r"(bool|string|(b?float|u?int|complex)[0-9]+)\[(\.\.\.|((None|[0-9]+)(, |(?=\])))*)\]")


def check_omit(omit: Iterable[str]) -> frozenset[str]:
    """The categories named by an `omit` argument, which may be one word."""
    if not isinstance(omit, Iterable):
        raise TypeError(f"omit must be a list of words from {', '.join(CATEGORIES)}, not {type(omit).__name__}")
    words = [omit] if isinstance(omit, str) else list(omit)
    for word in words:
        if word not in CATEGORIES:
            raise ValueError(f"cannot omit {word!r}; choose from {', '.join(CATEGORIES)}")
    return frozenset(words)


def holds_arrays(annotation: Any) -> bool:
    return annotation is np.ndarray or any(map(holds_arrays, typing.get_args(annotation)))


@functools.cache
def _omitted_fields(struct_type: type, omit: frozenset[str]) -> dict[str, Any]:
    """The fields to leave out, each with its type."""
    omitted = {}
    for field in msgspec.structs.fields(struct_type):
        if typing.get_origin(field.type) is typing.Annotated:
            annotation, *marks = typing.get_args(field.type)
        else:
            annotation, marks = field.type, [DATA, WEIGHTS] if holds_arrays(field.type) else []
        if omit.intersection(marks):
            omitted[field.name] = annotation
    return omitted


class Redactor:
    """Replaces private fields. Within one file, equal text gets the same placeholder."""

    def __init__(self, omit: frozenset[str]) -> None:
        self._omit = omit
        # Never written down, so a placeholder cannot be matched against guesses.
        self._key = os.urandom(16)

    def redact(self, struct_type: type, fields: dict[str, Any]) -> None:
        if not self._omit:
            return
        for name, annotation in _omitted_fields(struct_type, self._omit).items():
            if struct_type is events.Location:
                fields[name] = " ".join(match.group() for match in IGNORE_COMMENT.finditer(fields[name]))
            else:
                fields[name] = self._blank(fields[name], annotation)

    def _blank(self, value: Any, annotation: Any) -> Any:
        if type(None) in typing.get_args(annotation):
            return None
        if isinstance(value, str):
            return self._placeholder(value)
        if annotation == dict[str, str]:
            return {key: self._placeholder(text) for key, text in value.items()}
        return np.empty(0, np.float32) if isinstance(value, np.ndarray) else type(value)()

    def _placeholder(self, text: str) -> str:
        if text in _SORTS or _TENSOR_TYPE.fullmatch(text):
            return text
        digest = hashlib.blake2b(text.encode("utf-8", "backslashreplace"), key=self._key, digest_size=3)
        return f"<omitted {digest.hexdigest()}>"
