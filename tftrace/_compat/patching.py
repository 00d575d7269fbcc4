"""Applies patches and undoes them, also when another library has patched on top."""

import contextlib
from typing import Any, Callable

import wrapt

from tftrace._state.places import hide_own_frames

Hook = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


class _BoundWrapper(wrapt.BoundFunctionWrapper):
    # AutoGraph calls its own artifacts as they are. Any other wrapt wrapper makes it log a warning.
    autograph_info__ = None


class _Wrapper(wrapt.FunctionWrapper):
    autograph_info__ = None
    __bound_function_wrapper__ = _BoundWrapper


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        # While False, and after `undo`, every hook is passed by.
        self.enabled = True

    def wrap(self, owner: Any, name: str, hook: Hook) -> None:
        def dispatch(wrapped: Callable[..., Any], instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            try:
                return hook(wrapped, instance, args, kwargs) if self.enabled else wrapped(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        self.replace(owner, name, lambda original: _Wrapper(original, dispatch))

    def replace(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """For functions too hot for a wrapt wrapper. The replacement must stay harmless after `undo`."""
        original = vars(owner)[name]
        replacement = make(original)
        self._undo.callback(_remove, owner, name, original, replacement)
        setattr(owner, name, replacement)

    def undo(self) -> None:
        self.enabled = False
        self._undo.close()


def _remove(owner: Any, name: str, original: Any, replacement: Any) -> None:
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
