"""Decides, for an access that is about to be made, what to watch and whether it may be made at all."""

import builtins
import io
import socket
import threading
from collections.abc import Iterable
from types import CodeType, FunctionType, MemberDescriptorType, MethodDescriptorType, ModuleType
from typing import Any, Callable, Optional

import numpy as np

from tftrace._replay.limits import Stop
from tftrace._replay.ops.stand_ins import Playback
from tftrace._replay.sandbox import trust
from tftrace._replay.sandbox.quiet import NOWHERE
from tftrace._replay.sandbox.trust import Trust
from tftrace._replay.sandbox.undoing import Journal, Watch
from tftrace._state import impure, places, slots
from tftrace._state.places import Owner
from tftrace._state.reach import Callee, Found, Reach
from tftrace._state.scopes import Scopes
from tftrace._state.slots import MISSING, Slot, attributes_of, class_member, is_a, is_plain_key, unwrapped
from tftrace._state.source import syntax
from tftrace._state.source.paths import Access, Argument, Hop, Path, Use
from tftrace._state.source.statements import Statement

_ASKING_A_FILE = frozenset({"fileno", "getvalue", "isatty", "readable", "seekable", "tell", "writable"})
# These neither advance an iterator that they are given, nor write to a file, nor call a function.
_ONLY_LOOKING = (bool, callable, format, getattr, hasattr, id, isinstance, len, repr, setattr, str, type)
LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SECONDS_TO_WAIT = 1.0


class Screen:
    """What one run knows while it screens: its locks, and the procedures of TensorFlow's that it has to follow."""

    def __init__(self, journal: Journal, scopes: Scopes, playback: Playback) -> None:
        self.journal, self.scopes, self.playback = journal, scopes, playback
        self.locks = HeldLocks()
        # The modules whose frames need no look, and those that must not become such.
        self.passed_by: set[object] = set()
        self._procedures: dict[CodeType, object] = {}
        # By the id of each statement that has run: whether it has never needed a watch or a stop.
        self._is_harmless: dict[int, bool] = {}

    def pass_by(self, module: object) -> None:
        if module is not None and module not in self._procedures.values():
            self.passed_by.add(module)

    def expect(self, procedure: FunctionType) -> None:
        """Has a procedure of TensorFlow's screened when it starts.

        It is called through decorators, which are not followed.
        """
        module = self._procedures[procedure.__code__] = procedure.__globals__.get("__name__")
        self.passed_by.discard(module)

    def expects(self, code: CodeType) -> bool:
        return bool(self._procedures) and code in self._procedures

    def note_checked(self, statement: Statement, is_harmless: bool) -> None:
        self._is_harmless[id(statement)] = is_harmless and self._is_harmless.get(id(statement), True)

    def was_harmless(self, statement: Statement) -> bool:
        return self._is_harmless.get(id(statement), False)


class AccessCheck:
    """Checks the accesses of one statement, and collects the watches that they need. It raises `Stop`."""

    def __init__(self, screen: Screen, variable_slot: Callable[[str], Optional[Slot]], is_helper: bool = False) -> None:
        """A helper is trusted with iterators and files, since the line that gave them to it has been checked."""
        self._screen, self._variable_slot, self._is_helper = screen, variable_slot, is_helper
        self._journal, self._scopes = screen.journal, screen.scopes
        self.watches: list[Watch] = []
        # A statement is checked again as results come in, and takes each lock only once.
        self._lock_uses: set[tuple[int, str]] = set()

    def check(self, access: Access, reach: Reach) -> None:
        path = access.path
        if access.use is Use.CALL:
            changes = type(path.last_name) is str and path.last_name in syntax.CHANGING_METHODS
            for found in reach.possible(path, with_containers=changes):
                if found.member or callable(found.value):
                    self.call(reach, reach.callee(found, access.arguments), path)
        elif access.use is Use.WRITE:
            self._store(reach, path)
        elif access.use is Use.MUTATE:
            self._store(reach, path)
            for found in reach.possible(path, with_containers=True):
                self._change(found, path)
        else:
            follow = reach.possible if access.use is Use.ITERATE else reach.sure
            for found in follow(path):
                if found.is_lasting and not found.member:
                    # The line may hand a part of it to a local, which a later line then changes.
                    self._scopes.inside(found.value, True)
                if access.use is Use.ITERATE:
                    self._refuse_iterator(found, path)
        while reach.filled:
            self._change(reach.filled.pop(), path)

    # Writes.

    def _store(self, reach: Reach, path: Path) -> None:
        if not path.hops:
            if slot := self._variable_slot(path.root):
                self.watches += self._journal.watch_slot(slot, path.root)
            return
        hop, key = path.hops[-1]
        if hop is Hop.ATTRIBUTE:
            for holder in reach.possible(path.parent):
                self._set_attribute(holder, key, path)
        elif hop in (Hop.ITEM, Hop.COMPUTED_ITEM):
            key = key if hop is Hop.ITEM else reach.key(key)
            for holder in reach.possible(path.parent, with_containers=True):
                if holder.is_lasting and type(holder.value) is dict and is_plain_key(key):
                    self.watches += self._journal.watch_slot(Slot(holder.value, key), str(path))
                else:
                    self._change(holder, path.parent)

    def _set_attribute(self, holder: Found, name: object, path: Path) -> None:
        """Watches an attribute that may be set. `name` is MISSING where it is not known."""
        value, own = holder.value, attributes_of(holder.value)
        if not holder.is_lasting:
            return
        member = class_member(value, str(name))
        if self._is_helper and is_a(value, slots.DRAWING):
            # `gauss` keeps a part of the generator's state in an attribute.
            self._change(holder, path.parent)
        elif type(member) is MemberDescriptorType and "__slots__" in vars(member.__objclass__):
            self.watches += self._journal.watch_slot(Slot(value, member), str(path))
        elif is_a(value, type) and name is not MISSING:
            self.watches += self._journal.watch_slot(Slot(value, name), str(path))
        elif is_a(value, type) or _is_kept_natively(value, str(name)):
            raise Stop(f"it sets {path}, which cannot be put back")
        elif own is not None:
            watch_slot, watch = self._journal.watch_slot, self._journal.watch
            self.watches += watch(own, str(path)) if name is MISSING else watch_slot(Slot(own, name), str(path))
        if is_a(value, dict):
            # Its class may turn attributes into items.
            self._change(holder, path)

    def _change(self, found: Found, path: Path) -> None:
        """Watches an object that may be changed in place."""
        value = unwrapped(found.value)
        if not is_a(value, (*slots.HOLDING, *slots.DRAWING)):
            if trust.is_unknown(type(value)) and slots.native_member(value, "__setitem__"):
                raise _unknown_call(f"{type(value).__name__}.__setitem__")
            if trust.is_unknown(type(value)) and found.member and found.is_lasting:
                raise Stop(f"it sets {path}, which cannot be put back")
            return
        if is_a(value, np.ndarray) and not value.flags.writeable:
            return
        owners = slots.owners_of(value)
        if any(trust.is_unknown(type(owner)) for owner in owners):
            raise Stop("it may write to an array that lies in a file or in shared memory")
        if found.is_lasting or any(map(self._scopes.is_lasting, owners)):
            self.watches += self._journal.watch(value, str(path))

    def _change_arguments(self, reach: Reach, arguments: Iterable[Argument], only: Any = object) -> None:
        for argument in arguments:
            for found in reach.possible(argument.path, with_containers=True):
                if is_a(found.value, only):
                    self._change(found, argument.path)

    # Calls.

    def call(self, reach: Reach, callee: Callee, path: Path) -> None:
        callee = callee._replace(arguments=tuple(reach.spread_out(callee.arguments)))
        if callee.receiver is not None:
            self._refuse_stream(callee.receiver, callee.receiver.member or callee.function.__name__, path)
        if callee.is_python:
            self._call_python(reach, callee)
            return
        if callee.receiver is None:
            name = self._call_native_function(reach, callee, path)
        else:
            name = self._call_native_method(reach, callee.receiver, callee.arguments, path)
        self._change_outputs(reach, callee, name)
        if not any(callee.function is function for function in _ONLY_LOOKING):
            self._hand_over(reach, callee.arguments, even_candidates=callee.function is builtins.next)

    def _call_python(self, reach: Reach, callee: Callee) -> None:
        trusted = trust.trust_of(callee.function.__code__.co_filename)
        if trusted is Trust.UNSCREENED and callee.receiver is None:
            inner = trust.undecorated(callee.function)
            if trust.is_procedure(inner.__code__):
                self._screen.expect(inner)
        if trusted is not Trust.SCREENED:
            self._hand_over(reach, callee.arguments, is_followed=trusted is Trust.HELPER)

    def _call_native_function(self, reach: Reach, callee: Callee, path: Path) -> str:
        function, kind = callee.function, type(callee.function)
        name = str(getattr(function, "__name__", "")) if trust.is_function(kind) else kind.__name__
        if is_a(function, type):
            name = function.__name__
            is_trusted = not trust.may_act_when_made(function)
        elif kind is MethodDescriptorType:
            is_trusted = not trust.is_unknown(function.__objclass__)
            self._change_arguments(reach, callee.arguments[:1] if name in syntax.CHANGING_METHODS else ())
        elif trust.is_function(kind):
            name = f"{trust.module_of_function(function)}.{name}"
            is_trusted = trust.only_computes(name)
        else:
            is_trusted = not trust.is_unknown(kind)
        if not is_trusted:
            raise _unknown_call(name)
        if (function is builtins.setattr or function is builtins.delattr) and len(callee.arguments) > 1:
            attribute = reach.key(callee.arguments[1].path)
            for holder in reach.possible(callee.arguments[0].path):
                self._set_attribute(holder, attribute, callee.arguments[0].path)
        return name

    def _call_native_method(self, reach: Reach, receiver: Found, arguments: tuple[Argument, ...], path: Path) -> str:
        value, name = receiver.value, receiver.member
        if name in syntax.SETTING_BY_NAME:
            attribute = reach.key(arguments[0].path) if arguments else MISSING
            self._set_attribute(receiver._replace(member=""), attribute, path.parent)
        elif is_a(value, slots.DRAWING):
            self._change(receiver, path.parent)
        elif is_a(value, slots.HOLDING):
            if name in syntax.CHANGING_METHODS:
                self._change(receiver, path.parent)
        elif is_a(value, LOCKS):
            if (id(value), name) not in self._lock_uses:
                self._lock_uses.add((id(value), name))
                self._screen.locks.before_use(value, name)
        elif is_a(value, io.IOBase):
            if name.startswith("write") and impure.is_console(value) and path.last_name != name:
                # A progress bar took this method from the stream before the stream was muffled.
                raise Stop("it would write to the console")
            if not _is_harmless_on_file(receiver, name):
                raise _unknown_call(f"{type(value).__name__}.{name}")
        elif name not in vars(object) and not trust.may_call_method(value, name, receiver.is_lasting):
            raise _unknown_call(f"{type(value).__name__}.{name}")
        return f"{type(value).__module__}.{name}"

    def _change_outputs(self, reach: Reach, callee: Callee, full_name: str) -> None:
        """Watches the arguments that a trusted native function writes to."""
        name, arguments = full_name.rpartition(".")[2], callee.arguments
        self._change_arguments(reach, (argument for argument in arguments if argument.keyword == "out"))
        if name in syntax.CHANGING_FUNCTIONS:
            # The object comes first, or after a format.
            self._change_arguments(reach, arguments[: 2 if name == "pack_into" else 1])
        first_output = trust.first_output_among_arrays(callee, full_name)
        if first_output is not None:
            unplaced = (argument for argument in arguments[:first_output] if argument.is_spread)
            positional = (argument for argument in arguments[first_output:] if not (argument.keyword and first_output))
            self._change_arguments(reach, (*unplaced, *positional), only=np.ndarray)

    def _hand_over(
        self, reach: Reach, arguments: tuple[Argument, ...], is_followed: bool = False, even_candidates: bool = False
    ) -> None:
        """Checks the arguments of a call whose code is not screened.

        Code that is not screened may advance an iterator that it is given, write to a file, or call a function.
        """
        follow = reach.possible if even_candidates else reach.sure
        for argument in arguments:
            for found in follow(argument.path):
                if not found.member:
                    self._refuse_iterator(found, argument.path)
                    self._refuse_outlet(found, argument.path)
                if not is_followed and self._may_be_called(found):
                    others = tuple(other._replace(keyword="") for other in arguments if other is not argument)
                    callee = reach.callee(found, others)
                    if not callee.is_python:
                        self.call(reach, callee, argument.path)

    def _may_be_called(self, found: Found) -> bool:
        """Says whether a callee could call this argument.

        The body of a `py_function` is not called where its answer is played back.
        """
        playback = self._screen.playback
        if found.member:
            is_method = callable(slots.native_member(found.value, found.member)) and found.member != "__getitem__"
            return is_method and not playback.knows_method(found.value, found.member)
        return callable(found.value) and not is_a(found.value, (type, ModuleType)) and not playback.knows(found.value)

    # Iterators and files, whose use may itself be the finding.

    def _refuse_iterator(self, found: Found, path: Path) -> None:
        if self._is_helper or not found.is_lasting or found.member or impure.is_console(found.value):
            return
        if impure.is_python_iterator(found.value) and not _is_own_iterator(found.value) and not _is_outlet(found.value):
            raise Stop(f"it would advance {path}", impure.ITERATOR if found.is_sure else "")

    def _refuse_outlet(self, found: Found, path: Path) -> None:
        if not self._is_helper and found.is_lasting and _is_outlet(found.value):
            raise Stop(f"it uses {path}, which is open for writing", impure.OUTPUT if found.is_sure else "")

    def _refuse_stream(self, receiver: Found, method: str, path: Path) -> None:
        if not receiver.is_lasting or method in _ASKING_A_FILE or _is_own_iterator(receiver.value):
            return
        source = impure.source_of_call(None, receiver.value, method, True)
        if source in (impure.ITERATOR, impure.OUTPUT) and not self._is_helper and not _is_muffled(receiver.value):
            raise Stop(f"{path} cannot be undone", source if receiver.is_sure else "")
        self._refuse_outlet(receiver, path.parent)


def _unknown_call(name: str) -> Stop:
    return Stop(f"it calls {name}, which may have an effect that cannot be undone")


def _is_kept_natively(value: object, name: str) -> bool:
    if not is_a(value, np.ndarray) and not trust.is_unknown(type(value)):
        return False
    return attributes_of(value) is None or slots.native_member(value, name) is not None


def _is_own_iterator(value: object) -> bool:
    """Says whether the iterator's `__next__` is the user's Python, whose state the journal can put back."""
    code = getattr(class_member(value, "__next__"), "__code__", None)
    return code is not None and places.owner_of(code.co_filename) is Owner.USER


def _is_outlet(value: Any) -> bool:
    if is_a(value, io.IOBase):
        return not _is_muffled(value) and not value.closed and value.writable()
    return is_a(value, socket.socket) or type(value).__module__ in ("_csv", "csv", "sqlite3", "tempfile")


def _is_muffled(stream: object) -> bool:
    return impure.is_console(stream) or stream is NOWHERE or stream is NOWHERE.buffer


def _is_harmless_on_file(file: Found, method: str) -> bool:
    """Says whether a method may be called on a file.

    The run may use a file that it has opened for reading, or made in memory.
    """
    value = file.value
    if _is_muffled(value):
        return True
    is_own = not file.is_lasting and (is_a(value, (io.BytesIO, io.StringIO)) or value.closed or not value.writable())
    return is_own or method in _ASKING_A_FILE


class HeldLocks:
    """Keeps one run from waiting for a lock without end, and from leaving one held.

    A `with` block releases its own lock when the run is stopped, and `acquire` does not.
    """

    def __init__(self) -> None:
        self._acquired: list[Any] = []

    def before_use(self, lock: Any, method: str) -> None:
        """Notes a use of a lock, and raises Stop if it would block or release another's lock."""
        if method in ("acquire", "__enter__"):
            if not lock.acquire(timeout=_SECONDS_TO_WAIT):
                raise Stop("it would wait for a lock that is held")
            lock.release()
        if method == "acquire":
            self._acquired.append(lock)
        elif method == "release":
            if lock not in self._acquired:
                raise Stop("it would release a lock that it did not take")
            self._acquired.remove(lock)

    def release_all(self) -> None:
        while self._acquired:
            try:
                self._acquired.pop().release()
            except RuntimeError:
                # The line ended before it took the lock.
                continue
