"""Applies patches and undoes them, also when another library has patched on top."""

import contextlib
from typing import Any, Callable, Optional, TypeVar

import wrapt

from tftrace._state.places import hide_own_frames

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
        """For functions too hot for a wrapt wrapper. The replacement must stay harmless after `undo`."""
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
