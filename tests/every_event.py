"""One event of every type with every field filled in, made from the schema so that new types are tested too."""

import enum
import itertools
import typing

import msgspec
import numpy as np

from tftrace._log.causes import CAUSE_TYPES
from tftrace._log.disk.codec import EVENT_TYPES
from tftrace._log.evidence import Basis, Evidence

_SCALARS = {int: 1, float: 0.5, bool: True, bytes: np.ones(1).tobytes(), type(None): None}


def filled(annotation, name=""):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is str:
        return f"text of {name}"
    if annotation is np.ndarray:
        return np.array([[1234.5, 2.0]], np.float32)
    if origin in (typing.Union, typing.Annotated):
        return filled(arguments[0], name)
    if origin is dict:
        return {filled(arguments[0], "a key"): filled(arguments[1], name)}
    if origin in (tuple, list, set, frozenset):
        return origin(filled(argument, name) for argument in arguments if argument is not ...)
    if issubclass(annotation, enum.Enum):
        return list(annotation)[-1]
    if issubclass(annotation, msgspec.Struct):
        fields = msgspec.structs.fields(annotation)
        return annotation(**{f.name: filled(f.type, f"{annotation.__name__}.{f.name}") for f in fields})
    return _SCALARS[annotation]


def every_event():
    bases = itertools.cycle(typing.get_args(Basis))
    events = [filled(event_type) for event_type in EVENT_TYPES]
    events += [Evidence(filled(cause_type), filled(next(bases))) for cause_type in CAUSE_TYPES]
    return [msgspec.structs.replace(event, order=order) for order, event in enumerate(events)]
