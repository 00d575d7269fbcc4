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
from tftrace._log.marks import CATEGORIES, DATA, KEYED, PUBLIC, WORDS_STAY

# The one part of a source line that is kept, so that a log gives the same findings without its source.
IGNORE_COMMENT = re.compile(r"#\s*tftrace:\s*ignore\[([\w\s,-]{0,500})\]")
# Text that is kept in a private field, because it says what sort of thing was there and not its value.
_SORTS = frozenset({"", "random", "clock", "iterator"})
_TENSOR_TYPE = re.compile(r"(bool|string|(b?float|u?int|complex)[0-9]+)\[(\.\.\.|((None|[0-9]+)(, |(?=\])))*)\]")
# From the first bracket that holds no small index to the last: a key may have brackets and quotes in it.
_KEYS = re.compile(r"\[(?!(-?[0-9]{1,2}|\.\.\.)\]).*\]", re.DOTALL)
_WORD = re.compile(r"[A-Za-z_]+(8|16|32|64)?")


def check_omit(omit: Iterable[str]) -> frozenset[str]:
    """Returns the categories named by an `omit` argument, which may be one word."""
    if not isinstance(omit, Iterable):
        raise TypeError(f"omit must be a list of words from {', '.join(CATEGORIES)}, not {type(omit).__name__}")
    words = [omit] if isinstance(omit, str) else list(omit)
    for word in words:
        if word not in CATEGORIES:
            raise ValueError(f"cannot omit {word!r}; choose from {', '.join(CATEGORIES)}")
    return frozenset(words)


def holds_arrays(annotation: Any) -> bool:
    return annotation is np.ndarray or any(map(holds_arrays, typing.get_args(annotation)))


def _holds_values(annotation: Any) -> bool:
    """Tells whether a type can hold text or numbers of the user's.

    A struct does not count, as its fields have marks.
    """
    return annotation in (str, float, bytes, np.ndarray) or any(map(_holds_values, typing.get_args(annotation)))


@functools.cache
def _marked_fields(struct_type: type) -> dict[str, tuple[Any, frozenset[str]]]:
    """Returns the type and the marks of each field that is not public."""
    marked = {}
    for field in msgspec.structs.fields(struct_type):
        annotation = field.type
        # A field that could hold a value and has no mark is left out for every category.
        marks = list(CATEGORIES) if _holds_values(annotation) else []
        if typing.get_origin(field.type) is typing.Annotated:
            annotation, *marks = typing.get_args(field.type)
        if marks and PUBLIC not in marks:
            marked[field.name] = annotation, frozenset(marks)
    return marked


class Redactor:
    """Replaces private fields. Within one file, equal text gets the same placeholder."""

    def __init__(self, omit: frozenset[str]) -> None:
        self._omit = omit
        # Never written down, so a placeholder cannot be matched against guesses.
        self._key = os.urandom(16)

    def redact(self, struct_type: type, fields: dict[str, Any]) -> None:
        if not self._omit:
            return
        for name, (annotation, marks) in _marked_fields(struct_type).items():
            value = fields[name]
            if self._omit.isdisjoint(marks):
                if KEYED in marks and DATA in self._omit:
                    fields[name] = self._without_keys(value)
            elif struct_type is events.Location:
                fields[name] = " ".join(match.group() for match in IGNORE_COMMENT.finditer(value))
            elif WORDS_STAY in marks:
                fields[name] = {key: text for key, text in value.items() if _WORD.fullmatch(text)}
            else:
                fields[name] = self._blank(value, annotation)

    def _without_keys(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._without_keys, value))
        return value and _KEYS.sub(lambda match: f"[{self._placeholder(match.group())}]", value)

    def _blank(self, value: Any, annotation: Any) -> Any:
        if type(None) in typing.get_args(annotation):
            return None
        if isinstance(value, str):
            return self._placeholder(value)
        if annotation == dict[str, str]:
            return {self._without_keys(key): self._placeholder(text) for key, text in value.items()}
        return np.empty(0, np.float32) if isinstance(value, np.ndarray) else type(value)()

    def _placeholder(self, text: str) -> str:
        if text in _SORTS or _TENSOR_TYPE.fullmatch(text):
            return text
        digest = hashlib.blake2b(text.encode("utf-8", "backslashreplace"), key=self._key, digest_size=3)
        return f"<omitted {digest.hexdigest()}>"
