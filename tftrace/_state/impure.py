"""Recognises Python calls that answer differently each time."""

import datetime
import glob
import io
import os
import pathlib
import queue
import random
import sys
import weakref
from types import BuiltinFunctionType, MethodType
from typing import Optional

import numpy as np

from tftrace._state.frameworks import NUMPY_ITERATOR
from tftrace._state.places import Owner, owner_of
from tftrace._state.slots import is_a

RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_NOT_DRAWS = {"seed", "getstate", "setstate", "get_state", "set_state"}
_CLOCKS = {"time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime", "strftime", "localtime"}
_BY_MODULE = {
    "uuid": {"uuid1", "uuid4"},
    "posix": {"urandom"},
    "nt": {"urandom"},
    "secrets": {"randbelow", "token_bytes", "token_hex"},
    "timeit": {"default_timer"},
    "numpy.random": {"default_rng", "RandomState"},
    "random": {"Random"},
}
_PATH_LISTERS = (pathlib.Path.iterdir, pathlib.Path.glob, pathlib.Path.rglob)

RANDOM, CLOCK, ITERATOR, OUTPUT = "random", "clock", "iterator", "output"


def source_of_call(callee: object, receiver: object, name: str, has_arguments: bool) -> Optional[str]:
    """What `receiver.name(...)` draws on, given what it resolves to."""
    if is_a(callee, (MethodType, BuiltinFunctionType)):
        receiver, name = getattr(callee, "__self__", None), getattr(callee, "__name__", name)
    if is_a(receiver, RANDOM_GENERATORS):
        return None if name in _NOT_DRAWS else RANDOM
    if receiver is sys.modules["time"]:
        return CLOCK if name.removesuffix("_ns") in _CLOCKS else None
    if receiver is datetime.datetime or receiver is datetime.date:
        return CLOCK if name in ("now", "today", "utcnow") else None
    if is_a(receiver, io.IOBase) and not is_console(receiver):
        return _direction(name, takes="read", gives="write")
    if is_a(receiver, (queue.Queue, queue.SimpleQueue)):
        return _direction(name, takes="get", gives="put")
    if name in ("__next__", "send") and is_python_iterator(receiver):
        return ITERATOR
    for module, names in _BY_MODULE.items():
        if name in names and getattr(sys.modules.get(module), name, None) is callee:
            # A generator made from a seed repeats itself in both modes.
            return None if has_arguments and module.endswith("random") else RANDOM
    return None


def lists_a_folder(callee: object) -> bool:
    return any(callee is lister for lister in (os.listdir, os.scandir, os.walk, glob.glob, glob.iglob, *_PATH_LISTERS))


def is_generator(value: object) -> bool:
    return is_a(value, RANDOM_GENERATORS)


def generator_state(value: object) -> Optional[str]:
    """Describes a generator's state in text that changes with every draw.

    None for anything but a generator with a state.
    """
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return repr(random.Random.getstate(value))
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state(legacy=False))
    return repr(value.bit_generator.state) if isinstance(value, np.random.Generator) else None


def _direction(method: str, takes: str, gives: str) -> Optional[str]:
    """Tells from its name whether a method of a file or a queue takes something or gives it."""
    if method.startswith(takes):
        return ITERATOR
    return OUTPUT if method.startswith(gives) else None


def is_console(value: object) -> bool:
    """Whether a value is a standard stream.

    During a replay the standard streams are wrapped, and `muffles` is what they were.
    """
    current = sys.stdout, sys.stderr
    wrapped = [getattr(stream, "muffles", stream) for stream in current]
    # By identity, since `==` could run the user's code.
    return any(value is stream for stream in (*current, *wrapped, sys.__stdout__, sys.__stderr__))


def is_python_iterator(value: object) -> bool:
    """Whether a value is an iterator that Python advances. One of tf.data is advanced by the graph."""
    if is_a(value, weakref.ProxyTypes):
        return False
    advance = next((vars(base)["__next__"] for base in type(value).__mro__ if "__next__" in vars(base)), None)
    if advance is None:
        return False
    code = getattr(advance, "__code__", None)
    return code is None or owner_of(code.co_filename) is not Owner.PLUMBING or NUMPY_ITERATOR in type(value).__name__
