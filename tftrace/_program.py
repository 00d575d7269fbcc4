"""Runs a script or a module in this process as `python` would."""

import ast
import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import threading
import types
from pathlib import Path
from typing import Optional

from tftrace._state.places import PACKAGE_DIR


class Program:
    """A script or a module, to be run as Python itself would run it."""

    def __init__(self, argv: list[str], *, is_module: bool) -> None:
        """Raises OSError for a script that cannot be read."""
        self.argv = argv
        self._is_module = is_module
        self._source: Optional[bytes] = None
        # A directory or a zip file is run through the __main__.py inside it.
        if not is_module and pkgutil.get_importer(argv[0]) is None:
            self._source = Path(argv[0]).read_bytes()

    @property
    def name(self) -> str:
        return self.argv[0] if self._is_module else Path(self.argv[0]).resolve().stem

    def run(self) -> Optional[BaseException]:
        """Returns what ended the program, if not its last line. Its globals stay alive for a replay."""
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        try:
            self._execute(main)
        except BaseException as error:
            traceback = error.__traceback__
            while traceback and _is_before_the_program(traceback.tb_frame):
                traceback = traceback.tb_next
            return error.with_traceback(traceback)
        return None

    def _execute(self, main: types.ModuleType) -> None:
        target, *arguments = self.argv
        # Python's own entry for `-m`. The public functions of runpy discard the globals on return.
        run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
        if self._is_module:
            _enter(["-m", *arguments], os.getcwd())
            run_module(target)
        elif self._source is None:
            _enter(self.argv, os.path.abspath(target), needed=True)
            run_module("__main__", alter_argv=False)
        else:
            _enter(self.argv, os.path.dirname(os.path.realpath(target)))
            file = os.path.abspath(target)
            loader = importlib.machinery.SourceFileLoader("__main__", file)
            vars(main).update(__file__=file, __cached__=None, __loader__=loader)
            exec(loader.source_to_code(self._source, file), vars(main))


def _is_before_the_program(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename.startswith((PACKAGE_DIR, "<frozen importlib", ast.__file__))


def wait_for_threads() -> None:
    """Waits for the program's threads, since it is not over until they are."""
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        # Unlike joining them, this also tells idle thread pools to stop.
        threading._shutdown()  # type: ignore[attr-defined]


def _enter(argv: list[str], directory: str, *, needed: bool = False) -> None:
    sys.argv[:] = argv
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = directory
    elif needed:
        sys.path.insert(0, directory)
