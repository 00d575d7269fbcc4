"""Tells a recording when a module is first imported inside its block, so that it can patch that too."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Callable, Optional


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
    finder = _Finder(name, on_import)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(finder)
