"""A recording that begins when the user's own code has imported TensorFlow."""

import contextlib
import sys
from types import ModuleType
from typing import Any, Callable, Optional

import wrapt

import tftrace
from tftrace._logbook import Log

_PACKAGES = ("tensorflow", "keras", "tf_keras")


class DeferredRecording:
    """Begins a recording once the program has imported TensorFlow.

    Importing TensorFlow for the user would read its environment variables before they are set.
    """

    def __init__(self, on_begin: Optional[Callable[[], None]] = None, **options: Any) -> None:
        self._on_begin = on_begin
        self.log: Optional[Log] = None
        # Why recording could not begin. It is kept, because raising it would break the user's import.
        self.error: Optional[Exception] = None
        self._recording = tftrace.record(**options)
        self._stack = contextlib.ExitStack()
        self._waiting = True

    def start(self) -> None:
        if "tensorflow" in sys.modules:
            self._begin()
        else:
            # wrapt would call the hook at once for a package that is already there.
            for package in set(_PACKAGES) - set(sys.modules):
                wrapt.register_post_import_hook(self._after_import, package)

    def stop(self, error: Optional[BaseException] = None) -> None:
        """Leaves the block, as if `error` had been raised in it."""
        self._waiting = False
        if error is None:
            self._stack.close()
        else:
            self._stack.__exit__(type(error), error, error.__traceback__)

    def _after_import(self, module: ModuleType) -> None:
        """Begins the recording if all imports are done.

        Keras and TensorFlow import each other, and neither can be patched until both are whole.
        """
        if _is_importing(module):
            # Its code has all run. importlib clears this mark just after the hook, too late for the recorder.
            module.__spec__._initializing = False  # type: ignore[union-attr]
        if "tensorflow" in sys.modules and not is_importing_tensorflow():
            self._begin()

    def _begin(self) -> None:
        if not self._waiting:
            return
        self._waiting = False
        try:
            self.log = self._stack.enter_context(self._recording)
            if self._on_begin is not None:
                self._on_begin()
        except Exception as error:
            self.error = error


def is_importing_tensorflow() -> bool:
    return any(_is_importing(sys.modules.get(name)) for name in _PACKAGES)


def _is_importing(module: Optional[ModuleType]) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False)
