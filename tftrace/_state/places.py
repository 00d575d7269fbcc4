"""Tells whose code a file is, the user's or an installed package's, and which line of source a frame stands for."""

import csv
import dis
import enum
import functools
import glob
import itertools
import linecache
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Callable, Optional, TypeVar

from tftrace._log.events import Failure, Location
from tftrace._log.trace_problems import problem_of

INSTALL_DIRS = ("site-packages", "dist-packages")
# No project of a user's can have these names, so they count even when they are run from a checkout.
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")
# File, line and function, before the source text is looked up.
Spot = tuple[str, int, str]
# A file and a line number.
Line = tuple[str, int]
Function = TypeVar("Function", bound=Callable[..., object])

PACKAGE_DIR = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STDLIB_DIR = os.path.dirname(os.__file__) + os.sep
_SCRIPTS_DIR = sysconfig.get_path("scripts") + os.sep
KERAS_PACKAGES = {"keras", "tf_keras"}
# Packages that TensorFlow itself runs on, and tools that host a user's program.
_PLUMBING = {
    *("tensorflow", "numpy", "wrapt", "absl", "google", "optree", "tree", "gast", "astunparse", "ml_dtypes"),
    *("six.py", "typing_extensions.py", "packaging", "opt_einsum", "rich", "h5py", "msgspec", "namex", "tensorboard"),
    *("_pytest", "pytest", "pluggy", "xdist", "execnet", "hypothesis", "coverage", "IPython", "ipykernel", "tornado"),
    *("traitlets", "ipykernel_launcher.py", "debugpy", "_distutils_hack", "pkg_resources", "setuptools"),
}
# The file name of code that was given as text: to `exec`, or to `python -c`.
_FROM_TEXT = "<string>"
# The file and the name of each function that `entry_of_a_replay` marks.
_ENTRIES_OF_A_REPLAY: set[tuple[str, str]] = set()
_LONGEST_LINE = 300
_LONGEST_MESSAGE = 4000


def package_of(file: str) -> Optional[str]:
    """The name of the package's top folder, or of its only file. None for a file that no installed package has."""
    for name in _FRAMEWORKS:
        origin = getattr(sys.modules.get(name), "__file__", None)
        folder, base = os.path.split(str(origin))
        if base == "__init__.py" and file.startswith(folder + os.sep):
            return name
    parts = file.replace("\\", "/").split("/")
    for index in range(len(parts) - 2, -1, -1):
        if parts[index] in INSTALL_DIRS:
            return parts[index + 1]
    return None if file.startswith("<") else _package_on_the_path(os.path.abspath(file))


def _package_on_the_path(file: str) -> Optional[str]:
    """The installed package of a file outside `site-packages`.

    `pip install --target` may put packages beside the user's own files, so only its records tell them apart.
    """
    for entry in list(sys.path):
        folder = os.path.join(os.path.abspath(entry), "")
        if file.startswith(folder):
            top = file[len(folder) :].split(os.sep)[0]
            if top in _installed_in(folder):
                return top
    return None


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    names: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        try:
            with open(record, encoding="utf-8", newline="") as lines:
                names.update(row[0].split("/")[0] for row in csv.reader(lines) if row)
        except (OSError, ValueError, csv.Error):
            continue
    return frozenset(names)


class Owner(enum.Enum):
    """Says whose file a line is in.

    Plumbing is TensorFlow, the standard library and tftrace; generated code is AutoGraph's.
    """

    USER = enum.auto()
    LIBRARY = enum.auto()
    KERAS = enum.auto()
    PLUMBING = enum.auto()
    GENERATED = enum.auto()


class SavedSpot(tuple[str, int, str]):
    """A user's line from another process. Its text comes with it, and no file of this machine is read for it."""

    location: Location

    def __new__(cls, location: Location) -> "SavedSpot":
        spot = super().__new__(cls, (location.file, location.line, location.function))
        spot.location = location
        return spot


# AutoGraph's output: file -> line -> the line that it was made from.
_origins: dict[str, dict[int, Spot]] = {}


def register_generated(file: str, origins: dict[int, Spot]) -> None:
    _origins[file] = origins


def generated_from(file: str) -> Optional[str]:
    return next((spot[0] for spot in _origins.get(file, {}).values()), None)


@functools.cache
def owner_of(file: str) -> Owner:
    if "__autograph_generated_file" in file:
        return Owner.GENERATED
    if file.startswith((PACKAGE_DIR, "<frozen", "<embedded", "<__array_function__", _SCRIPTS_DIR)):
        return Owner.PLUMBING
    package = package_of(file)
    if package in KERAS_PACKAGES:
        return Owner.KERAS
    if package is not None:
        return Owner.PLUMBING if package in _PLUMBING else Owner.LIBRARY
    return Owner.PLUMBING if file.startswith(_STDLIB_DIR) or file.endswith(".pyx") else Owner.USER


def is_stdlib(file: str) -> bool:
    return file.startswith("<frozen") or (file.startswith(_STDLIB_DIR) and not any(d in file for d in INSTALL_DIRS))


@functools.cache
def is_tensorflow(file: str) -> bool:
    return owner_of(file) is Owner.PLUMBING and package_of(file) == "tensorflow"


def original(spot: Spot) -> Spot:
    """The line that AutoGraph made this one from, or the line itself."""
    lines = _origins.get(spot[0])
    if not lines:
        return spot
    for line in range(spot[1], 0, -1):
        if line in lines:
            return lines[line]
    return lines[min(lines)]


def exact_original(file: str, line: int) -> Optional[tuple[str, int]]:
    """The line of source that a generated line was made from. None for a line that AutoGraph added."""
    if file not in _origins:
        return file, line
    spot = _origins[file].get(line)
    return spot and spot[:2]


def line_inside(code: CodeType) -> tuple[str, int]:
    """Finds a line of a function's source.

    AutoGraph puts a decorator, which stands for no line, above a nested function.
    """
    lines = [line for _, line in dis.findlinestarts(code) if line] if code.co_filename in _origins else []
    exact = next(filter(None, (exact_original(code.co_filename, line) for line in reversed(lines))), None)
    return exact or original((code.co_filename, code.co_firstlineno, ""))[:2]


def locate(spot: Spot) -> Location:
    if isinstance(spot, SavedSpot):
        return spot.location
    file, line, function = spot
    return Location(file, line, function, linecache.getline(file, line).strip()[:_LONGEST_LINE])


def locate_code(code: CodeType) -> Location:
    """The `def` line of a function, below its decorators."""
    file, line, _ = original((code.co_filename, code.co_firstlineno, code.co_name))
    if linecache.getline(file, line).lstrip().startswith("@"):
        below = range(line, line + 30)
        line = next((n for n in below if linecache.getline(file, n).lstrip().startswith("def ")), line)
    return locate((file, line, code.co_name))


def stack(frame: Optional[FrameType]) -> Iterator[Spot]:
    """The lines of a frame and of its callers, innermost first."""
    while frame is not None:
        code = frame.f_code
        yield original((code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back


def replayed_stack(frame: FrameType) -> list[Spot]:
    """The stack as far as the frame at which the replay began."""
    return list(itertools.takewhile(lambda spot: not begins_a_replay(spot), stack(frame)))


def caller_spot(spots: Iterable[Spot]) -> Optional[Spot]:
    """The first line outside TensorFlow, the standard library and tftrace, whoever wrote it."""
    return next((spot for spot in spots if owner_of(spot[0]) is not Owner.PLUMBING), None)


def user_spot(spots: Iterable[Spot]) -> Optional[Spot]:
    """The first of the user's lines, or failing that, of a library built on TensorFlow."""
    fallback = made_method = None
    for spot in spots:
        if type(spot) is SavedSpot:
            return spot
        owner = owner_of(spot[0])
        if owner is Owner.USER and _may_be_made_method(spot):
            made_method = made_method or spot
        elif owner is Owner.USER:
            # Where the program itself is text, its own methods look the same as the made ones.
            return made_method if made_method and spot[0] == _FROM_TEXT else spot
        if begins_a_replay(spot):
            break
        if owner is Owner.LIBRARY and fallback is None:
            fallback = spot
    return fallback or made_method


def user_and_library_spots(frame: Optional[FrameType]) -> tuple[Optional[Spot], Optional[Spot]]:
    """The user's line, and the line of a library that it has led to, if it has."""
    spots = list(stack(frame))
    spot, caller = user_spot(spots), caller_spot(spots)
    is_inside = caller is not None and caller != spot and owner_of(caller[0]) is Owner.LIBRARY
    return spot, caller if is_inside else None


def is_called_directly(frame: Optional[FrameType], through: Collection[str]) -> bool:
    """Whether the user's code or a library has made this call, with only these modules or packages in between."""
    prefixes = tuple(f"{name}." for name in through)
    while frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
        frame = frame.f_back
    return frame is not None and owner_of(frame.f_code.co_filename) not in (Owner.PLUMBING, Owner.KERAS)


def entry_of_a_replay(function: Function) -> Function:
    """Marks a function in whose frame a replay begins, so that stacks are cut off there."""
    _ENTRIES_OF_A_REPLAY.add((function.__code__.co_filename, function.__code__.co_name))
    return function


def begins_a_replay(spot: Spot) -> bool:
    """Whether a replay began in this frame. Beyond it lies only the code that asked for an explanation."""
    return (spot[0], spot[2]) in _ENTRIES_OF_A_REPLAY


def _may_be_made_method(spot: Spot) -> bool:
    """Whether a line may be in a method that Python wrote.

    dataclass and namedtuple write their methods with `exec`. A namedtuple's `__new__` is a lambda.
    """
    file, _, function = spot
    return file == _FROM_TEXT and (function.startswith("__") or function == "<lambda>")


def user_location(spots: Iterable[Spot]) -> Optional[Location]:
    spot = user_spot(spots)
    return locate(spot) if spot else None


def here() -> Optional[Location]:
    """The user's line that led to the caller."""
    return user_location(stack(sys._getframe(1)))


def traceback_spots(traceback: Optional[TracebackType]) -> list[Spot]:
    """The lines of a traceback, innermost first."""
    spots = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        spots.append(original((code.co_filename, traceback.tb_lineno or 0, code.co_name)))
        traceback = traceback.tb_next
    return spots[::-1]


def failure_of(error: BaseException, location: Optional[Location] = None) -> Failure:
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be printed)"
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 4]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    name = type(error).__name__
    location = location or user_location(traceback_spots(error.__traceback__))
    return Failure(name, message, location, problem_of(name, message))


def hide_own_frames(error: BaseException) -> None:
    """Takes tftrace's frames out of an error's traceback.

    AutoGraph copies tracebacks into its messages, so a frame of ours would change the text too.
    """
    kept: list[TracebackType] = []
    link = error.__traceback__
    while link is not None:
        if not link.tb_frame.f_code.co_filename.startswith(PACKAGE_DIR):
            kept.append(link)
        link = link.tb_next
    if kept:
        for link, following in zip(kept, [*kept[1:], None]):
            link.tb_next = following
        error.__traceback__ = kept[0]
