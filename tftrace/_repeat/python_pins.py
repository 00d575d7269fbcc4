"""Pins the sources of chance outside TensorFlow: generators without a seed, the system's answers, and sets."""

import ast
import builtins
import contextlib
import ctypes
import datetime
import gc
import os
import pathlib
import random
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Callable, NamedTuple, Optional, TypeVar, Union

import numpy as np

from tftrace._log.chance import ChanceSource, Inlet
from tftrace._repeat.pins import Pins, Replacement, replace
from tftrace._state import places
from tftrace._state.places import PACKAGE_DIR, Owner

Generator = Union[random.Random, np.random.RandomState]
T = TypeVar("T")
# These hand the system's answer on to their callers.
_GO_BETWEENS = ("random", "secrets", "uuid")
HASH_SEED = Inlet(ChanceSource.HASH_SEED)
_HOOK = "__tftrace_made__"
_MAKERS = ("set", "frozenset", "hash")
_OPERATORS = [f"__{side}{name}__" for name in ("or", "and", "sub", "xor") for side in ("", "r")]
_DERIVING = (*_OPERATORS, "copy", "union", "intersection", "difference", "symmetric_difference")
_CLOCKS = [f"{name}{unit}" for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")]


class SetOrder(NamedTuple):
    """Stands for one of the orders that a hash seed could give."""

    salt: bytes
    # The second run takes the first run's order backwards, so that two sets never agree by luck.
    is_reversed: bool = False


def install(pins: Pins, shuffles_sets: bool) -> None:
    """Replaces these sources for the rest of the process. Call it before the script runs."""
    pins.look_past(__name__)
    _pin_generators(pins)
    _pin_system(pins)
    if shuffles_sets:
        _pin_sets(pins)


def _pin_generators(pins: Pins) -> None:
    """Pins the generators of Python and NumPy that have no seed."""
    python = _watch_global(pins, ChanceSource.PYTHON_RANDOM, random, random, "_inst")
    _watch_global(pins, ChanceSource.NUMPY_RANDOM, np.random, np.random.mtrand, "_rand")
    if hasattr(os, "register_at_fork"):
        # As Python does for its own.
        os.register_at_fork(after_in_child=python.seed)

    def numpy_seed(original: Callable[[int], int], bits: int) -> int:
        inlet = pins.inlet(ChanceSource.GENERATOR)
        return original(bits) if inlet is None else pins.seed(inlet, bits)

    original_seed = random.Random.seed

    def python_seed(self: random.Random, a: Optional[int] = None, version: int = 2) -> None:
        inlet = pins.direct_inlet(ChanceSource.GENERATOR, through=["random"]) if a is None else None
        original_seed(self, a if inlet is None else pins.seed(inlet, 128), version)

    # Under a NumPy without this private name, its generators remain a source that is not known.
    if hasattr(np.random.bit_generator, "randbits"):
        replace(np.random.bit_generator, "randbits", numpy_seed)
    python_seed.autograph_info__ = None  # type: ignore[attr-defined]
    random.Random.seed = python_seed  # type: ignore[method-assign, assignment]


def _watch_global(pins: Pins, source: ChanceSource, public: ModuleType, home: ModuleType, name: str) -> Generator:
    """Replaces a global generator with one of a watched subclass.

    Replacing the functions is not enough, since scikit-learn, for one, takes the object.
    """
    old = getattr(home, name)
    base, watcher = type(old), _GlobalGenerator(pins, source)
    methods = [each for each in dir(base) if not each.startswith("_") and callable(getattr(base, each))]
    new = type(base.__name__, (base,), {each: watcher.method(base, each) for each in methods})()
    setattr(home, name, new)
    for each, function in list(vars(public).items()):
        if getattr(function, "__self__", None) is old:
            setattr(public, each, getattr(new, function.__name__))
    return new


class _GlobalGenerator:
    """Seeds a global generator anew for each line that draws from it, until the program seeds it.

    That is as random as before, and lets the lines be pinned one by one.
    """

    def __init__(self, pins: Pins, source: ChanceSource) -> None:
        self._pins, self._source = pins, source
        self._is_seeded = False
        self._latest: Optional[Inlet] = None

    def method(self, base: type, name: str) -> Callable[..., object]:
        original = getattr(base, name)

        def watched(generator: Generator, *args: object, **kwargs: object) -> object:
            if name in ("seed", "setstate", "set_state"):
                self._is_seeded = any(value is not None for value in (*args[:1], *kwargs.values()))
                self._latest = None
            elif not self._is_seeded and not sys._getframe(1).f_code.co_filename.startswith(PACKAGE_DIR):
                self._seed_for_this_line(generator, base)
                # A program that has taken the state may put it back, and expects the same draws again.
                self._is_seeded = name in ("getstate", "get_state") and self._latest is not None
            elif self._latest is not None:
                self._pins.note_line(self._latest)
            return original(generator, *args, **kwargs)

        watched.__name__ = name
        watched.autograph_info__ = None  # type: ignore[attr-defined]
        return watched

    def _seed_for_this_line(self, generator: Generator, base: type[Generator]) -> None:
        inlet = self._pins.inlet(self._source)
        if inlet is not None and inlet != self._latest:
            self._latest = inlet
            base.seed(generator, self._pins.seed(inlet, 32))  # type: ignore[arg-type]


def _pin_system(pins: Pins) -> None:
    """Pins what a script learns from the system: the time, its process, random bytes, and the order of a folder."""
    real_process = os.getpid

    def ask(original: Callable[..., T], *args: object, **kwargs: object) -> T:
        natural, inlet = original(*args, **kwargs), pins.direct_inlet(ChanceSource.CLOCK, _GO_BETWEENS)
        return natural if inlet is None else pins.answer(inlet, natural)

    def send_signal(original: Callable[[int, int], None], process: int, number: int) -> None:
        """The id of an earlier run may belong to another program by now."""
        told = [use.answers[:1] for inlet, use in list(pins.uses.items()) if inlet.source is ChanceSource.CLOCK]
        original(real_process() if [process] in told else process, number)

    def list_names(original: Callable[..., list[str]], *args: object, **kwargs: object) -> list[str]:
        return in_pinned_order(pins, original(*args, **kwargs), os.fspath)

    def scan(original: Callable[..., "os._ScandirIterator[str]"], *args: object, **kwargs: object) -> "_Scan":
        with original(*args, **kwargs) as entries:
            return _Scan(in_pinned_order(pins, entries, lambda entry: entry.name))

    for owner, name in (*((time, name) for name in _CLOCKS), (os, "getpid"), (os, "urandom"), (random, "_urandom")):
        replace(owner, name, ask)
    for name in ("now", "utcnow"):
        _set_on_native_class(datetime.datetime, name, classmethod(Replacement(vars(datetime.datetime)[name], ask)))
    replace(os, "kill", send_signal)
    # Before Python 3.11, pathlib has its own references to the two functions.
    for lister in filter(None, (os, vars(pathlib).get("_normal_accessor"))):
        replace(lister, "listdir", list_names)
        replace(lister, "scandir", scan)
    # shutil asks this set what is safe.
    if os.supports_fd:
        os.supports_fd.update((os.listdir, os.scandir))


class _Scan(contextlib.AbstractContextManager):
    """Stands in for the result of `os.scandir`, for entries that have been read already."""

    def __init__(self, entries: list["os.DirEntry[str]"]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Scan":
        return self

    def __next__(self) -> "os.DirEntry[str]":
        return next(self._entries)

    def __exit__(self, *_: Optional[object]) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _set_on_native_class(owner: type, name: str, value: object) -> None:
    """Sets an attribute of a built-in class for good. A subclass in its place would break `isinstance` and pickling."""
    (attributes,) = gc.get_referents(vars(owner))
    attributes[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _pin_sets(pins: Pins) -> None:
    """Pins the order of the sets that the user's code makes.

    No hook sees a set being read, so the user's modules are compiled with a call around each expression that makes one.
    """
    usual_order = SetOrder(os.urandom(8))

    def arrange(inlet: Inlet, items: list[object]) -> list[object]:
        if len(items) < 2 or not all(map(_is_hashed_with_the_seed, items)):
            return items
        pins.note_line(inlet)
        salt, is_reversed = pins.only_answer(inlet, lambda: usual_order)
        items.sort(key=lambda item: (zlib.crc32(salt + ascii(item).encode()), ascii(item)), reverse=is_reversed)
        return items

    subclasses = {base: _arranging_subclass(base, arrange) for base in (set, frozenset)}

    def made(value: object) -> object:
        if type(value) is int:
            pins.note_line(HASH_SEED)
        inlet = pins.inlet(ChanceSource.SET) if type(value) in subclasses else None
        return value if inlet is None else subclasses[type(value)].made_at(inlet, value)  # type: ignore[attr-defined, index]

    setattr(builtins, _HOOK, made)
    _rewrite_the_users_modules()


def _is_hashed_with_the_seed(item: object) -> bool:
    if type(item) is tuple:
        are_plain = all(isinstance(part, (str, bytes, int, float)) for part in item)
        return are_plain and any(map(_is_hashed_with_the_seed, item))
    return isinstance(item, (str, bytes, os.PathLike))


def _arranging_subclass(base: type, arrange: Callable[[Inlet, list[object]], list[object]]) -> type:
    class Arranged(base):
        """A set that knows the line that made it. It prints and is pickled as a plain one."""

        inlet: Optional[Inlet] = None

        @classmethod
        def made_at(cls, inlet: Optional[Inlet], value: object) -> object:
            if not isinstance(value, base):
                return value
            made = cls(value)
            made.inlet = inlet
            return made

        def __iter__(self) -> Iterator[object]:
            items = list(super().__iter__())
            return iter(items if self.inlet is None else arrange(self.inlet, items))

        def __repr__(self) -> str:
            return repr(base(self))

        def __reduce__(self) -> tuple[type, tuple[list[object]]]:
            return base, (list(super().__iter__()),)

    def deriving(name: str) -> Callable[..., object]:
        return lambda self, *others: Arranged.made_at(self.inlet, getattr(base, name)(self, *others))

    for name in _DERIVING:
        setattr(Arranged, name, deriving(name))
    return Arranged


def _rewrite_the_users_modules() -> None:
    plain_code, plain_compile = SourceFileLoader.get_code, SourceFileLoader.source_to_code

    def source_to_code(loader: SourceFileLoader, source: bytes, path: str, *args: object, **kwargs: object) -> CodeType:
        if places.owner_of(path) is not Owner.USER:
            return plain_compile(loader, source, path, *args, **kwargs)  # type: ignore[arg-type]
        tree = ast.parse(source, path)
        _Rewriter().visit(tree)
        return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)

    def get_code(loader: SourceFileLoader, name: str) -> Optional[CodeType]:
        """The rewritten code must stay out of `__pycache__`."""
        if places.owner_of(loader.path) is not Owner.USER:
            return plain_code(loader, name)
        return source_to_code(loader, loader.get_data(loader.path), loader.path)

    SourceFileLoader.source_to_code, SourceFileLoader.get_code = source_to_code, get_code  # type: ignore[method-assign, assignment]


class _Rewriter(ast.NodeTransformer):
    """Wraps each expression that makes a set or a hash.

    It leaves alone lambdas, whose bytecode Keras may save, and decorated functions, which Numba may compile.
    """

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Lambda) or (isinstance(node, ast.FunctionDef) and node.decorator_list):
            return node
        self.generic_visit(node)
        calls_a_maker = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _MAKERS
        if isinstance(node, ast.expr) and (calls_a_maker or isinstance(node, (ast.Set, ast.SetComp))):
            return ast.copy_location(ast.Call(ast.Name(_HOOK, ast.Load()), [node], []), node)
        return node


def in_pinned_order(pins: Pins, items: Iterable[T], name_of: Callable[[T], str]) -> list[T]:
    """Returns a folder's entries in the order of the plan, or notes the order that they came in."""
    listed, inlet = list(items), pins.inlet(ChanceSource.FOLDER)
    if inlet is None or len(listed) < 2:
        return listed
    order = pins.answer(inlet, [os.path.basename(name_of(item)) for item in listed])
    place = {name: index for index, name in enumerate(order)}
    return sorted(listed, key=lambda item: place.get(os.path.basename(name_of(item)), len(place)))
