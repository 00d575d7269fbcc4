"""Turns events into lines of JSON and back. It works from the field types, so a new event needs nothing here."""

import enum
import hashlib
import math
import typing
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Optional

import msgspec
import numpy as np
from msgspec import Struct

from tftrace._log import chance, comparison, events, evidence, inference
from tftrace._log.disk import arrays
from tftrace._log.disk.privacy import Redactor, holds_arrays
from tftrace._log.events import Event, Gradient, GradientSite, OptimizerInfo
from tftrace._version import __version__

MAX_HEADER_BYTES = 4096
MAX_RECORD_BYTES = 256 * 2**20
MAX_VALUES = 4_000_000
MAX_DEPTH = 32

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def _event_types_in(*modules: ModuleType) -> Iterator[type[Event]]:
    for module in modules:
        for member in vars(module).values():
            is_an_event = isinstance(member, type) and issubclass(member, Event) and member is not Event
            if is_an_event and member.__module__ == module.__name__:
                yield member


def _shared_fields_of(event_type: type[Event]) -> Iterator[str]:
    """Yields the names of the fields whose type is a shared one, or a union with one."""
    for field in msgspec.structs.fields(event_type):
        options = typing.get_args(field.type) if typing.get_origin(field.type) is typing.Union else (field.type,)
        if any(option in SHARED_TYPES for option in options):
            yield field.name


EVENT_TYPES = tuple(_event_types_in(events, evidence, comparison, inference, chance))
FORMAT, VERSION = "tftrace", 3
END = b'{"end":true}\n'

# An event's field of one of these types is written once and referred to by number afterwards.
SHARED_TYPES: tuple[type[Struct], ...] = (GradientSite, OptimizerInfo)

_SHARED_BY_NAME = {shared.__name__: shared for shared in SHARED_TYPES}
_EVENTS_BY_NAME = {event_type.__name__: event_type for event_type in EVENT_TYPES}
_SHARED_FIELDS = {event_type: list(_shared_fields_of(event_type)) for event_type in EVENT_TYPES}
_ALREADY_PLAIN = frozenset({int, bool, bytes, type(None)})
_REMEMBERED_OBJECTS = 1024
_MAX_COUNT = 2**53


def exceeded(record: bytes) -> Optional[str]:
    """Says which limit a line of JSON passes, if any, without parsing it."""
    if len(record) > MAX_RECORD_BYTES:
        return f"the record is larger than {MAX_RECORD_BYTES // 2**20} MiB"
    if len(record) <= MAX_VALUES and record.count(b"[") + record.count(b"{") <= MAX_DEPTH:
        return None
    too_many = f"the record holds more than {MAX_VALUES:,} values"
    unescaped = record.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:
        return too_many
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    brackets = np.frombuffer(outside_strings.translate(None, _NOT_BRACKETS), np.uint8)
    if max(outside_strings.count(b","), len(brackets) // 2) > MAX_VALUES:
        return too_many
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.where(opens, 1, -1).cumsum().max(initial=0) > MAX_DEPTH:
        return f"the record is nested more than {MAX_DEPTH} levels deep"
    return None


def header(omit: frozenset[str]) -> bytes:
    return _line({"format": FORMAT, "version": VERSION, "tftrace": __version__, "omitted": sorted(omit)})


def without_arrays(event: Event) -> Optional[Event]:
    """Returns the event with its optional arrays taken out, or None if it has none."""
    emptied = {}
    for field in msgspec.structs.fields(event):
        if not field.required and holds_arrays(field.type) and getattr(event, field.name) is not None:
            emptied[field.name] = field.default_factory() if callable(field.default_factory) else field.default
    return msgspec.structs.replace(event, **emptied) if emptied else None


class Encoder:
    """Encodes the events of one file, in order."""

    def __init__(self, omit: frozenset[str]) -> None:
        self._redactor = Redactor(omit)
        self._numbers_by_digest: dict[bytes, int] = {}
        # Holds each object, so that its id is not given to another.
        self._numbers_by_id: dict[int, tuple[int, Struct]] = {}

    def encode(self, event: Event, room: float = math.inf) -> Optional[bytes]:
        """Gives the event's line, after any definitions that it needs. None if that passes `room` bytes or a limit."""
        fields = self._fields(event)
        definitions: dict[bytes, bytes] = {}
        referred, references = [], {}
        for name in _SHARED_FIELDS[type(event)]:
            if isinstance(fields[name], SHARED_TYPES):
                number = self._number(fields[name], definitions)
                referred.append((number, fields[name]))
                fields[name], references[name] = None, {"ref": number}
        line = _line({"event": type(event).__name__, **self._make_plain(fields), **references})
        lines = [*definitions.values(), line]
        if sum(map(len, lines)) > room or any(map(exceeded, lines)):
            return None
        # Only now is it certain that the definitions reach the file.
        for digest in definitions:
            self._numbers_by_digest[digest] = len(self._numbers_by_digest)
        if len(self._numbers_by_id) > _REMEMBERED_OBJECTS:
            self._numbers_by_id.clear()
        for number, shared in referred:
            self._numbers_by_id[id(shared)] = number, shared
        return b"".join(lines)

    def _number(self, shared: Struct, definitions: dict[bytes, bytes]) -> int:
        if id(shared) in self._numbers_by_id:
            return self._numbers_by_id[id(shared)][0]
        content = {"type": type(shared).__name__, "value": self._plain(shared)}
        digest = hashlib.blake2b(_line(content), digest_size=16).digest()
        if digest in self._numbers_by_digest:
            return self._numbers_by_digest[digest]
        definitions.setdefault(digest, b"")
        number = len(self._numbers_by_digest) + list(definitions).index(digest)
        definitions[digest] = _line({"define": number, **content})
        return number

    def _fields(self, struct: Struct) -> dict[str, Any]:
        fields = msgspec.structs.asdict(struct)
        self._redactor.redact(type(struct), fields)
        return fields

    def _plain(self, value: Any) -> Any:
        """Turns a value into what JSON can hold.

        The commonest types come first, as a stream encodes events at every step.
        """
        if isinstance(value, float):
            # JSON has no token for these, and msgspec would write null.
            return float(value) if math.isfinite(value) else str(float(value))
        if isinstance(value, (tuple, list, set, frozenset)):
            return [item if type(item) in _ALREADY_PLAIN else self._plain(item) for item in value]
        if isinstance(value, np.ndarray):
            return arrays.pack(value)
        if isinstance(value, Struct):
            config = value.__struct_config__
            tag = {config.tag_field: config.tag} if config.tag_field else {}
            return {**tag, **self._make_plain(self._fields(value))}
        if isinstance(value, enum.Enum):
            return value.value
        if isinstance(value, str):
            # A file name can hold lone surrogates, which UTF-8 cannot.
            return value if type(value) is str and value.isascii() else value.encode(errors="backslashreplace").decode()
        if isinstance(value, dict):
            return {self._plain(key): self._plain(item) for key, item in value.items()}
        return self._plain(value.item()) if isinstance(value, np.generic) else value

    def _make_plain(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Makes the values of a struct's fields plain, in place."""
        for name, value in fields.items():
            if type(value) not in _ALREADY_PLAIN:
                fields[name] = self._plain(value)
        return fields


class Decoder:
    """Decodes the records of one file, in order."""

    def __init__(self) -> None:
        self._shared: dict[int, Struct] = {}
        self.ended = False

    def decode(self, record: Any) -> Optional[Event]:
        """Returns the event in a parsed line, or None for the format's own records. Raises ValueError."""
        if not isinstance(record, dict):
            raise ValueError("a record must be a JSON object")
        if "event" in record:
            return self._event(record)
        if type(record.get("define")) is int:
            self._shared[record["define"]] = build(record.get("value"), _named(_SHARED_BY_NAME, record.get("type")))
        elif record.get("end") is True:
            self.ended = True
        else:
            raise ValueError("the record is neither an event nor a definition")
        return None

    def _event(self, record: dict[str, Any]) -> Event:
        event_type = _named(_EVENTS_BY_NAME, record["event"])
        for name in _SHARED_FIELDS[event_type]:
            reference = record.get(name)
            if isinstance(reference, dict) and "ref" in reference:
                if type(reference["ref"]) is not int or reference["ref"] not in self._shared:
                    raise ValueError(f"its {name} refers to a definition that is missing")
                record[name] = self._shared[reference["ref"]]
        event: Event = build(record, event_type)
        if not (0 <= event.step < _MAX_COUNT and 0 <= event.order < _MAX_COUNT and abs(event.time) < _MAX_COUNT):
            raise ValueError("its step, order or time is out of range")
        if isinstance(event, Gradient) and len(event.packed_norms) % 8:
            raise ValueError("its norms are cut short")
        return event


def _line(record: dict[str, Any]) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def _named(types: dict[str, Any], name: object) -> Any:
    if not isinstance(name, str) or name not in types:
        raise ValueError(f"tftrace {__version__} knows no record of type {name!r:.60}")
    return types[name]


def build(fields: Any, struct_type: type) -> Any:
    """Checks parsed JSON against a struct's type, and builds the struct. Raises ValueError."""
    try:
        # Lax conversion is what reads "nan" and "inf" as floats, and "3" as an integer key.
        return msgspec.convert(fields, struct_type, strict=False, dec_hook=lambda _, packed: arrays.unpack(packed))
    except (msgspec.ValidationError, OverflowError) as error:
        raise ValueError(f"{error!s:.200}") from None
