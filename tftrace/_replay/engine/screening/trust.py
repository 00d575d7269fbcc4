"""Which code a replay may run. Whatever is not named here as harmless is refused."""

import enum
import functools
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType
from typing import Optional

from tftrace._compat import replaying
from tftrace._state import places
from tftrace._state.installs import package_of
from tftrace._state.places import Owner
from tftrace._state.slots import attributes_of, is_a


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Python modules that change nothing but their own caches. Logging and warnings are muffled.
_UNSCREENED = words(
    "tensorflow tftrace absl wrapt gast astunparse google optree tree namex six typing_extensions ml_dtypes packaging "
    "abc codecs encodings enum importlib inspect linecache logging re sre_compile sre_parse traceback typing warnings "
    "_bootlocale locale platform zipimport"
)
# Modules of the standard library that share nothing with other threads or processes. Their lines are screened.
_HELPERS = words(
    "_collections_abc _pydatetime _strptime _weakrefset argparse ast base64 bisect calendar collections configparser "
    "contextlib copy copyreg dataclasses datetime decimal fnmatch fractions functools genericpath glob hashlib heapq "
    "json keyword ntpath numbers operator os pathlib posixpath pprint random reprlib secrets statistics string struct "
    "textwrap timeit tokenize types unittest uuid weakref zipfile"
)
# The functions of the other modules that only look.
_LOOKING = words("current_thread main_thread current_process name ident is_alive is_set RLock")
# Native code that changes nothing but the objects that it is given. An audit hook sees the files that it opens.
_PURE = words(
    "builtins abc binascii bisect blake2 cmath codecs collections contextvars datetime decimal functools hashlib heapq "
    "io itertools json math md5 operator random re sha1 sha2 sha256 sha512 sre stat statistics string struct time "
    "types typing unicodedata uuid warnings weakref zlib "
    "google ml_dtypes msgspec numpy optree pandas pydantic_core regex scipy sentencepiece sklearn tensorflow "
    "tensorflow_text tokenizers tree wrappers wrapt"
)
_OF_THE_SYSTEM = words("access cpu_count fspath getcwd getpid listdir lstat readlink scandir stat uname urandom")
_PURE_FUNCTIONS = {
    "posix": _OF_THE_SYSTEM | {"_path_normpath", "_path_splitroot_ex"},
    "nt": _OF_THE_SYSTEM,
    "sys": words("_getframe _getframemodulename exc_info exception getrecursionlimit getsizeof intern"),
    "thread": words("allocate_lock get_ident get_native_id"),
}


class Trust(enum.Enum):
    """How a replay treats the Python of one file."""

    # Its lines are screened, whoever calls it.
    SCREENED = enum.auto()
    # Its lines are screened when screened code calls it.
    HELPER = enum.auto()
    # TensorFlow, Keras and what they run on. Their effects are ops, and the sandbox sees those.
    UNSCREENED = enum.auto()
    # Screened code may not call it.
    REFUSED = enum.auto()
    # The part of TensorFlow that writes files without an op. No code may call it to write.
    WRITES_FILES = enum.auto()


@functools.cache
def trust_of(file: str) -> Trust:
    owner = places.owner_of(file)
    if owner is Owner.GENERATED:
        origin = places.generated_from(file)
        return Trust.REFUSED if origin and trust_of(origin) is Trust.REFUSED else Trust.SCREENED
    if owner is not Owner.PLUMBING:
        return Trust.UNSCREENED if owner is Owner.KERAS else Trust.SCREENED
    if replaying.writes_files_natively(file):
        return Trust.WRITES_FILES
    name = module_of(file)
    if name in _UNSCREENED:
        return Trust.UNSCREENED
    if places.is_stdlib(file):
        return Trust.HELPER if name in _HELPERS else Trust.REFUSED
    return Trust.SCREENED if _has_unknown_native_code(name) else Trust.HELPER


def module_of(file: str) -> str:
    """The top-level module or package that a file of TensorFlow, the standard library or a library belongs to."""
    if file.startswith(places.PACKAGE_DIR):
        return "tftrace"
    if file.startswith("<frozen "):
        return file.removeprefix("<frozen ").rstrip(">").split(".")[0]
    top = package_of(file) or file.removeprefix(os.path.dirname(os.__file__) + os.sep).split(os.sep)[0]
    return top.removesuffix(".py")


def only_looks(function: str) -> bool:
    return function in _LOOKING


def is_pure(module: Optional[str], function: str = "") -> bool:
    """For a native function or class, by the module that defines it."""
    top = str(module).split(".")[0].lstrip("_")
    return top in _PURE or function in _PURE_FUNCTIONS.get(top, ())


def is_native_module(module: object) -> bool:
    attributes = (attributes_of(module) if is_a(module, ModuleType) else None) or {}
    file = attributes.get("__file__")
    return (
        file.endswith(tuple(EXTENSION_SUFFIXES))
        if type(file) is str
        else attributes.get("__name__") in sys.builtin_module_names
    )


def _has_unknown_native_code(package: str) -> bool:
    inside = [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]
    return not is_pure(package) and any(map(is_native_module, inside))
