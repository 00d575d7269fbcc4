"""Decides, for a line that is about to run, what to save and whether it may run at all."""

import io
from collections import defaultdict
from collections.abc import Iterable
from types import BuiltinFunctionType, FrameType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, Callable, Optional

import numpy as np

from tftrace._replay.engine.journal import Journal
from tftrace._replay.engine.quiet import NOWHERE
from tftrace._replay.engine.screening import natives, trust
from tftrace._replay.engine.screening.lines import CHANGING_FUNCTIONS, CHANGING_METHODS, LineFacts
from tftrace._replay.engine.screening.locks import LOCKS, HeldLocks
from tftrace._replay.engine.screening.reach import Reach, Reached
from tftrace._state import impure
from tftrace._state.places import Owner, owner_of
from tftrace._state.scopes import Scopes
from tftrace._state.slots import Slot, attributes_of, is_a

_ASKING_A_FILE = frozenset({"fileno", "isatty", "readable", "seekable", "tell", "writable"})
_ARRAY_OUTPUTS = frozenset({"tofile", "dump"})
# NumPy's functions can write to any array that they are given. One that is larger is copied only where that shows.
_SMALL_ARRAY_BYTES = 16 << 20


class Refusal(Exception):
    """The line may do something that cannot be undone."""


class Screen:
    """Lives for one run. Its methods raise `Refusal`."""

    def __init__(self, journal: Journal, scopes: Scopes, is_played_back: Callable[[object], bool]) -> None:
        self._journal, self._is_played_back = journal, is_played_back
        self._reach = Reach(scopes)
        self._locks = HeldLocks()

    def close(self) -> None:
        """Releases the locks that the run still holds, and lets go of all that it has reached."""
        self._locks.release_all()
        self._reach.forget()

    def line(self, frame: FrameType, line: LineFacts) -> LineFacts:
        """Returns the line with what its values have shown about it."""
        in_frame, in_module = frame.f_locals, frame.f_globals
        for name in line.stored_globals:
            self._journal.save_slot(Slot(in_module, name))
        names = (*line.locals, *frame.f_code.co_varnames[:1]) if "super" in line.globals else line.locals
        roots = [Reached(in_frame.get(name), False) for name in names]
        roots += [Reached(in_module.get(name), True) for name in line.globals]
        if "globals" in line.globals:
            roots.append(Reached(in_module, True))
        # The standard library advances the generator behind a context manager that TensorFlow has just made.
        is_helper = owner_of(frame.f_code.co_filename) is Owner.PLUMBING
        return self._check(roots, line._replace(iterates=False) if is_helper and line.iterates else line)

    def result(self, returned: object, is_lasting: bool, line: LineFacts) -> None:
        """What a function has returned to a line, which may go on to change it."""
        self._check([Reached(returned, is_lasting and is_a(returned, natives.HOLDING))], line)

    def call(self, function: object) -> None:
        """For a callable that TensorFlow is about to call."""
        self._check([Reached(function, True)], LineFacts())

    def _check(self, roots: list[Reached], line: LineFacts) -> LineFacts:
        if line.gets_by_name or line.sets_by_name:
            line = self._with_computed_names(roots, line)
        reached = list(self._reach.from_roots(roots, line))
        callees = [item.value for item in reached if callable(item.value)]
        if not CHANGING_FUNCTIONS.isdisjoint((*line.attributes, *map(_native_name, callees))):
            line = line._replace(changes_items=True, stored_keys=None)
        if any(map(_is_numpys, callees)):
            line = line._replace(calls_numpy=True)
        for value, is_lasting in reached:
            if id(value) in line.locks:
                continue
            if callable(value):
                self._check_callable(value, line)
            self._check_object(value, is_lasting, line)
            if is_lasting:
                self._check_lasting(value, line)
        locks = [id(item.value) for item in reached if is_a(item.value, LOCKS)]
        return line._replace(locks=line.locks.union(locks)) if locks else line

    def _check_lasting(self, value: Any, line: LineFacts) -> None:
        if line.stored_attributes or line.sets_by_name:
            self._save_attributes(value, line)
        if line.iterates and natives.is_native_iterator(value):
            raise Refusal("it would advance an iterator, which cannot be undone")
        if line.calls_numpy and is_a(value, np.ndarray) and _may_be_written_by_numpy(value, line):
            self._save_contents(value)

    def _with_computed_names(self, roots: list[Reached], line: LineFacts) -> LineFacts:
        """For `getattr` and `setattr`: any text that the line has may be the name, or a part of it."""
        held = [attributes_of(item.value) or {} for item in self._reach.from_roots(roots, line)]
        values = [*line.constants, *(root.value for root in roots)]
        values += [attributes.get(name) for attributes in held for name in line.attributes]
        names = frozenset(value for value in values if type(value) is str and value)
        if line.builds_text:
            names |= {str(name) for attributes in held for name in attributes if any(n in str(name) for n in names)}
        if line.sets_by_name:
            is_spelt_out = not line.builds_text and not names.isdisjoint(line.constants)
            line = line._replace(stored_attributes=line.stored_attributes | names, sets_by_name=not is_spelt_out)
        return line._replace(attributes=line.attributes | names)

    def _save_attributes(self, value: object, line: LineFacts) -> None:
        native = [
            name for base in natives.native_bases(type(value)) for name in line.stored_attributes & vars(base).keys()
        ]
        if native and natives.is_unknown(type(value)):
            raise Refusal(f"it sets {native[0]} of a {type(value).__name__}, which cannot be put back")
        self._journal.save_attributes(value, None if line.sets_by_name else line.stored_attributes)

    def _check_callable(self, function: Any, line: LineFacts) -> None:
        kind = type(function)
        if is_a(function, type):
            is_called = line.takes_items and "isinstance" not in line.globals and "issubclass" not in line.globals
            if is_called and natives.may_act_when_made(function):
                raise Refusal(_unknown_call(function.__name__))
        elif kind is MethodType and is_a(function.__self__, natives.DRAWING):
            self._journal.save_contents(function.__self__)
        elif kind is BuiltinFunctionType or natives.is_cython_function(kind):
            self._check_native_function(function)
        elif kind is MethodDescriptorType and natives.is_unknown(function.__objclass__):
            raise Refusal(_unknown_call(function.__qualname__))
        elif kind is not FunctionType and natives.is_unknown(kind) and not self._is_played_back(function):
            raise Refusal(_unknown_call(kind.__name__))

    def _check_native_function(self, function: Any) -> None:
        receiver, name = natives.receiver_of(function), function.__name__
        if receiver is None:
            module = function.__module__ or getattr(getattr(function, "__self__", None), "__module__", "builtins")
            if not trust.is_pure(module, name) and not self._is_played_back(function):
                raise Refusal(_unknown_call(f"{module}.{name}"))
        elif not self._is_played_back(function):
            if name.startswith("write") and impure.is_console(receiver):
                # A progress bar took this method from the stream before the stream was muffled.
                raise Refusal("it would write to the console")
            is_lasting = self._reach.is_lasting(function) or self._reach.is_lasting(receiver)
            self._check_object(receiver, is_lasting, LineFacts(attributes=frozenset({name})))

    def _check_object(self, value: Any, is_lasting: bool, line: LineFacts) -> None:
        kind = type(value)
        if not natives.native_bases(kind):
            return
        methods = natives.methods_among(kind, line.attributes)
        if is_a(value, natives.DRAWING):
            if is_lasting:
                self._journal.save_contents(value)
        elif is_a(value, LOCKS):
            if reason := self._locks.before_use(value, methods):
                raise Refusal(reason)
        elif is_a(value, natives.HOLDING):
            self._check_holder(value, is_lasting, methods, line)
        elif natives.is_unknown(kind):
            if line.changes_items and hasattr(kind, "__setitem__"):
                methods.append("__setitem__")
            self._refuse(value, [name for name in methods if not _is_harmless_on_file(value, name, is_lasting)])
        elif is_lasting:
            self._refuse(value, CHANGING_METHODS.intersection(methods))

    def _check_holder(self, value: Any, is_lasting: bool, methods: list[str], line: LineFacts) -> None:
        self._refuse(value, _ARRAY_OUTPUTS.intersection(methods))
        # Reading moves a stream on, and fills in a defaultdict.
        changes_when_read = is_a(value, io.IOBase) or (is_a(value, defaultdict) and line.takes_items)
        calls_a_change = changes_when_read or not CHANGING_METHODS.isdisjoint(methods)
        if not calls_a_change and not line.changes_items:
            return
        if is_a(value, dict) and line.stored_keys is not None and not calls_a_change:
            for key in line.stored_keys if is_lasting else ():
                self._journal.save_item(value, key)
        elif is_lasting or self._is_view_of_lasting(value):
            self._save_contents(value)

    def _is_view_of_lasting(self, value: object) -> bool:
        owners = natives.owners_of(value)
        return any(map(self._reach.is_lasting, owners)) or natives.is_in_outside_memory(value)

    def _save_contents(self, value: object) -> None:
        if natives.is_in_outside_memory(value):
            raise Refusal("it may write to an array that lies in a file or in shared memory")
        if not self._journal.save_contents(value):
            raise Refusal("it may write to an array that is too large to copy within memory_mb")

    def _refuse(self, value: object, methods: Iterable[str]) -> None:
        for name in methods:
            if not self._is_played_back(getattr(value, name, None)):
                raise Refusal(_unknown_call(f"{type(value).__name__}.{name}"))


def _unknown_call(name: str) -> str:
    return f"it calls {name}, which may have an effect that cannot be undone"


def _native_name(function: Any) -> Optional[str]:
    is_native = type(function) in (BuiltinFunctionType, MethodType) or natives.is_cython_function(type(function))
    return getattr(function, "__name__", None) if is_native else None


def _is_numpys(function: object) -> bool:
    return str(type(function).__module__).startswith("numpy")


def _may_be_written_by_numpy(array: np.ndarray, line: LineFacts) -> bool:
    is_named = "out" in line.constants or not line.attributes.isdisjoint(("at", "copyto", "put", "putmask", "place"))
    return is_named or (array.nbytes <= _SMALL_ARRAY_BYTES and not natives.is_in_outside_memory(array))


def _is_harmless_on_file(value: Any, method: str, is_lasting: bool) -> bool:
    """The console is muffled. A file that the run has opened for reading is its own."""
    if not is_a(value, io.IOBase):
        return False
    is_own = not is_lasting and (value.closed or not value.writable())
    return is_own or method in _ASKING_A_FILE or impure.is_console(value) or value in (NOWHERE, NOWHERE.buffer)
