"""Decides which code a replay may run. Whatever is not named here as harmless is refused."""

import dis
import enum
import functools
import io
import linecache
import os
import re
import sys
import threading
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, Optional

import numpy as np

from tftrace._compat import replaying
from tftrace._state import places, slots
from tftrace._state.caching import once_for_each
from tftrace._state.places import Owner, package_of
from tftrace._state.reach import Callee
from tftrace._state.slots import attributes_of, is_a
from tftrace._state.source import syntax
from tftrace._state.source.syntax import words

# Python modules that change nothing but their own caches.
_UNSCREENED = words(
    "tensorflow tftrace wrapt gast astunparse optree tree namex six typing_extensions ml_dtypes packaging "
    "abc codecs encodings enum importlib inspect linecache re sre_compile sre_parse traceback typing "
    "_bootlocale platform zipimport"
)
# Modules of the standard library that share nothing with other processes. Their lines are screened.
_HELPERS = words(
    "_collections_abc _py_warnings _pydatetime _strptime _weakrefset argparse ast base64 bisect calendar collections "
    "configparser contextlib copy copyreg dataclasses datetime decimal fnmatch fractions functools genericpath glob "
    "hashlib heapq json keyword locale logging ntpath numbers operator os pathlib posixpath pprint random reprlib "
    "secrets statistics string struct textwrap timeit tokenize types unittest uuid warnings weakref zipfile"
)
# The functions of the other modules that only look.
_LOOKING = words("current_thread main_thread current_process name ident is_alive is_set RLock")
# Native modules in which every function only computes, or changes an argument that `syntax.py` lists.
# An audit hook sees the files that they open.
_COMPUTING = words(
    "builtins abc binascii bisect blake2 cmath codecs collections contextvars datetime decimal functools hashlib heapq "
    "io itertools json math md5 operator random re sha1 sha2 sha256 sha512 sre stat statistics string struct time "
    "types typing unicodedata uuid warnings weakref zlib "
    "ml_dtypes msgspec numpy optree pydantic_core regex tree wrappers wrapt"
) | frozenset(replaying.COMPUTING_MODULES)
# These only compute too, and any of their functions may overwrite an array that it is given.
_OVERWRITING = words(
    "pandas._libs sklearn.metrics sklearn.preprocessing sklearn.utils scipy._lib scipy.fft scipy.integrate "
    "scipy.interpolate scipy.linalg scipy.ndimage scipy.optimize scipy.signal scipy.sparse scipy.spatial "
    "scipy.special scipy.stats"
)
_OF_THE_SYSTEM = words(
    "access cpu_count fspath getcwd getpid listdir lstat readlink scandir stat uname urandom "
    "_getfinalpathname _getfullpathname _getvolumepathname _findfirstfile _isdir"
)
_OF_TOKENIZERS = words(
    "decode decode_batch encode encode_batch get_vocab get_vocab_size id_to_token token_to_id get_added_tokens_decoder"
)
# In the other native modules, single functions and methods are trusted.
_COMPUTING_FUNCTIONS = {
    "posix": _OF_THE_SYSTEM,
    "nt": _OF_THE_SYSTEM,
    "winapi": words("LCMapStringEx"),
    "sys": words("_getframe _getframemodulename exc_info exception getrecursionlimit getsizeof intern is_finalizing"),
    "thread": words("allocate_lock get_ident get_native_id"),
    "asyncio": words("current_task get_name"),
    "google": words("ByteSize HasField IsInitialized ListFields SerializeToString WhichOneof get items keys values"),
    "tokenizers": _OF_TOKENIZERS,
}
# Its result is a module that no line has named, so what is then called on it cannot be checked.
_CONJURING = "builtins.__import__"
_GIVES_A_VALUE = re.compile(r"^\s*return\b\s*[^\s#]|\byield\b")


class Trust(enum.Enum):
    """How a replay treats the Python of one file."""

    # Its lines are screened, whoever calls it.
    SCREENED = enum.auto()
    # Its lines are screened when screened code calls it.
    HELPER = enum.auto()
    # Keras, and TensorFlow's tracking of attributes. Only their writes to Python state are followed.
    WRITES = enum.auto()
    # TensorFlow and what it runs on. Their effects are ops, and the sandbox sees those.
    UNSCREENED = enum.auto()
    # Screened code may not call it.
    REFUSED = enum.auto()
    # The part of TensorFlow that writes files without an op. No code may call it to write.
    WRITES_FILES = enum.auto()


@functools.cache
def trust_of(file: str) -> Trust:
    """Decides how a replay treats the Python of a file."""
    owner = places.owner_of(file)
    if owner is Owner.GENERATED:
        origin = places.generated_from(file)
        return Trust.REFUSED if origin and trust_of(origin) is Trust.REFUSED else Trust.SCREENED
    if owner is not Owner.PLUMBING:
        return Trust.WRITES if owner is Owner.KERAS else Trust.SCREENED
    if replaying.writes_files_natively(file):
        return Trust.WRITES_FILES
    if replaying.tracks_attributes(file):
        return Trust.WRITES
    name = module_of(file)
    if name in _UNSCREENED:
        return Trust.UNSCREENED
    if places.is_stdlib(file):
        return Trust.HELPER if name in _HELPERS else Trust.REFUSED
    return Trust.SCREENED if name != "google" and _has_unknown_native_code(name) else Trust.HELPER


def module_of(file: str) -> str:
    """Returns the top-level module or package of a file that is not the user's."""
    if file.startswith(places.PACKAGE_DIR):
        return "tftrace"
    if file.startswith("<frozen "):
        return file.removeprefix("<frozen ").rstrip(">").split(".")[0]
    top = package_of(file) or file.removeprefix(os.path.dirname(os.__file__) + os.sep).split(os.sep)[0]
    return top.removesuffix(".py")


def only_looks(function: str) -> bool:
    """Says whether a function of a refused module is known to change nothing."""
    return function in _LOOKING


def _lies_in(name: str, modules: frozenset[str]) -> bool:
    parts = name.lstrip("_").split(".")
    return any(".".join(parts[:count]) in modules for count in range(1, len(parts) + 1))


@functools.cache
def only_computes(full_name: str) -> bool:
    """Says whether a native function, class or method is trusted, by its module and its name."""
    top, name = full_name.lstrip("_").partition(".")[0], full_name.rpartition(".")[2]
    # `os.path` takes more of these from the system with each version of Python, most of all on Windows.
    asks_about_a_path = top in ("posix", "nt") and name.startswith("_path_")
    is_listed = _lies_in(full_name, _COMPUTING | _OVERWRITING) or name in _COMPUTING_FUNCTIONS.get(top, ())
    return asks_about_a_path or (is_listed and full_name != _CONJURING)


def is_function(kind: type) -> bool:
    """Says whether this is a type of native functions."""
    is_builtin = kind in (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
    return is_builtin or slots.is_cython_function(kind)


def module_of_function(function: Any) -> str:
    """Returns the name of the module that defines a native function."""
    if slots.is_cython_function(type(function)):
        # Its `__module__` may have been changed to the one under which it is published.
        return function.__globals__.get("__name__", "")
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    return getattr(function, "__module__", None) or getattr(owner, "__module__", "builtins")


@once_for_each
def is_unknown(kind: type) -> bool:
    """Says whether a class's native methods may do anything."""
    return not all(map(_is_known, slots.native_bases(kind))) or issubclass(kind, io.IOBase)


def _is_known(base: type) -> bool:
    # The base class of all that pybind11 makes, and the classes of compiled functions, do nothing by themselves.
    is_scaffold = str(base.__module__).startswith(("pybind11_builtins", "_cython")) or slots.is_cython_function(base)
    is_holder = issubclass(base, (*slots.HOLDING, threading.local))
    return is_scaffold or is_holder or only_computes(f"{base.__module__}.{base.__name__}")


def may_call_method(value: object, name: str, is_lasting: bool) -> bool:
    """Says whether a native method may be called on an object that no journal can put back."""
    bases = slots.native_bases(type(value))
    if is_unknown(type(value)):
        return all(_is_known(base) or only_computes(f"{base.__module__}.{name}") for base in bases)
    return not is_lasting or name not in syntax.CHANGING_METHODS or not slots.native_member(value, name)


def may_act_when_made(kind: type) -> bool:
    """Says whether making an instance of a native class may have an effect."""
    is_harmless = issubclass(kind, (BaseException, io.IOBase, type(threading.RLock()), type(threading.Lock())))
    return kind in slots.native_bases(kind) and is_unknown(kind) and not is_harmless


def first_output_among_arrays(callee: Callee, full_name: str) -> Optional[int]:
    """Returns the position from which an array that is given to a trusted native call may be written to.

    It returns None if there is none.
    """
    if is_a(callee.function, np.ufunc):
        return callee.function.nin
    if _lies_in(full_name, _OVERWRITING) or full_name == "fortran":
        return 0
    if not full_name.startswith("numpy"):
        return None
    receiver = callee.receiver
    function = callee.function if receiver is None else slots.native_member(receiver.value, receiver.member)
    # NumPy's native functions have no signature but the one in their documentation.
    if "out" not in re.findall(r"\w+", (function.__doc__ or "out")[:300]):
        return None
    return 2 if receiver is None else 1


def undecorated(function: FunctionType) -> FunctionType:
    """Returns the function inside any decorators."""
    while type(inner := (attributes_of(function) or {}).get("__wrapped__")) is FunctionType and inner is not function:
        function = inner
    return function


@once_for_each
def is_procedure(code: CodeType) -> bool:
    """Says whether the code is a function of TensorFlow's that returns nothing.

    Such a function is called for its effect alone, as those of `tf.config` are, and that effect need not be an op.
    """
    if not places.is_tensorflow(code.co_filename) or code.co_name.startswith(("__", "<")):
        return False
    lines = [line for _, line in dis.findlinestarts(code) if line and line > code.co_firstlineno]
    body = range(min(lines) - 1, max(lines) + 1) if lines else ()
    return bool(body) and not any(_GIVES_A_VALUE.search(linecache.getline(code.co_filename, line)) for line in body)


def _has_unknown_native_code(package: str) -> bool:
    inside = (module for name, module in list(sys.modules.items()) if name.startswith(f"{package}."))
    return package not in _COMPUTING and any(map(slots.is_native_module, inside))
