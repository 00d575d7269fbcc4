"""Applies patches and undoes them, also when another library has patched on top or a module is imported late."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any, Callable, Optional, TypeVar

import wrapt

from tftrace._state.places import PACKAGE_DIR, hide_own_frames

# What the patched function returns, and the arguments that it was given.
T = TypeVar("T")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Takes the original, the instance that it is bound to if any, and the arguments. It calls the original once.
Hook = Callable[[Callable[..., Any], Any, Args, Kwargs], Any]
# Makes a replacement from the original.
Replacer = Callable[[Any], object]


class _BoundWrapper(wrapt.BoundFunctionWrapper):
    """A patched method, bound to its instance."""

    # AutoGraph calls its own artifacts as they are. Any other wrapt wrapper makes it log a warning.
    autograph_info__ = None


class _Wrapper(wrapt.FunctionWrapper):
    """A patched function or method."""

    autograph_info__ = None
    __bound_function_wrapper__ = _BoundWrapper


class Patches:
    """The patches of one recording or replay, which are undone together, the last first."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        # While False, and after `undo`, every hook is passed by.
        self.enabled = True

    def wrap(self, owner: object, name: str, hook: Hook) -> None:
        # A copy of the wrapper can outlive `undo`, as in AutoGraph's own module. It must not keep the hook alive.
        held: Optional[Hook] = hook

        @self._undo.callback
        def let_go() -> None:
            nonlocal held
            held = None

        def dispatch(wrapped: Callable[..., T], instance: object, args: Args, kwargs: Kwargs) -> T:
            current = held if self.enabled else None
            try:
                return wrapped(*args, **kwargs) if current is None else current(wrapped, instance, args, kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        self.replace(owner, name, lambda original: _Wrapper(original, dispatch))

    def replace(self, owner: object, name: str, make: Replacer) -> None:
        """Replaces a function that is too hot for a wrapt wrapper. The replacement must stay harmless after `undo`."""
        original = vars(owner)[name]
        replacement = make(original)
        self._undo.callback(_remove, owner, name, original, replacement)
        setattr(owner, name, replacement)

    def undo(self) -> None:
        self.enabled = False
        self._undo.close()


def _remove(owner: object, name: str, original: Callable[..., object], replacement: object) -> None:
    above = vars(owner).get(name)
    if above is replacement:
        setattr(owner, name, original)
        return
    # A plain function on top cannot be relinked; ours then stays under it, switched off.
    while isinstance(above, wrapt.FunctionWrapper):
        if above.__wrapped__ is replacement:
            above.__wrapped__ = original
            return
        above = above.__wrapped__


class _Finder:
    """Finds one module as Python would, and calls back once it has run."""

    def __init__(self, name: str, on_import: Callable[[], None]) -> None:
        self._name, self._on_import = name, on_import

    def find_spec(
        self, name: str, path: Optional[Sequence[str]], target: Optional[ModuleType] = None
    ) -> Optional[importlib.machinery.ModuleSpec]:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        loader = spec.loader

        def run_and_tell(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            loader.exec_module(module)
            self._on_import()

        vars(loader)["exec_module"] = run_and_tell
        return spec


@contextlib.contextmanager
def after_import(name: str, on_import: Callable[[], None]) -> Iterator[None]:
    """Calls back when a module is first imported inside the block, so that it can be patched too."""
    finder = _Finder(name, on_import)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(finder)


def past_own_frames(warn: Callable[..., None]) -> Callable[..., None]:
    """Wraps `warnings.warn` so that its `stacklevel` does not count the frames of tftrace's patches."""

    def corrected(
        message: object, category: Optional[type] = None, stacklevel: int = 1, source: object = None, **rest: object
    ) -> None:
        try:
            warn(message, category, _level_from(sys._getframe(1), stacklevel), source, **rest)
        except BaseException as error:
            hide_own_frames(error)
            raise

    corrected.autograph_info__ = None  # type: ignore[attr-defined]
    corrected.__wrapped__ = warn  # type: ignore[attr-defined]
    return corrected


def _level_from(caller: FrameType, stacklevel: int) -> int:
    level, wanted = 2, stacklevel - 1
    frame: Optional[FrameType] = caller.f_back
    while wanted > 0 and frame is not None:
        file = frame.f_code.co_filename
        # Python itself does not count the frames of its import system.
        if not ("importlib" in file and "_bootstrap" in file):
            level += 1
            wanted -= not file.startswith(PACKAGE_DIR)
        frame = frame.f_back
    return level + max(wanted, 0)
