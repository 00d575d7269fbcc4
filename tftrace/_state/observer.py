"""Works out, from the frames that run, which lasting Python state a function reads and writes."""

import builtins
import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Callable, NamedTuple, Optional, cast

import numpy as np

from tftrace._log.events import Location, StateAccess
from tftrace._log.ledger import Account
from tftrace._state import impure, places
from tftrace._state.caching import once_for_each
from tftrace._state.fingerprints import fingerprint_of
from tftrace._state.guards import MOST_LINES, Guard, Route
from tftrace._state.keras_settings import KerasObjects
from tftrace._state.places import Owner, Spot
from tftrace._state.readers import TracedScopes, find_reader
from tftrace._state.resolver import Reached, Resolver, Sequel, guessed_reads, is_printer
from tftrace._state.saved import SavedValue
from tftrace._state.scopes import Scopes, Visits
from tftrace._state.slots import CONTAINERS, MISSING, is_a, is_scalar, unwrapped
from tftrace._state.source import statements, syntax
from tftrace._state.source.accesses import accesses_in
from tftrace._state.source.bindings import NameScope
from tftrace._state.source.paths import Access, Hop, Path, Use
from tftrace._state.source.statements import COMPREHENSIONS

_MOST_READS = 20_000


@dataclass
class Touched:
    """One slot, with its value when it was first reached and every line that uses it."""

    reached: Reached
    before: SavedValue
    uses: list[tuple[Use, Spot]] = field(default_factory=list)
    keras_owner: object = None
    # Some use of it lies in no branch, and so has been made.
    is_surely_used: bool = False

    def first(self, *wanted: Use) -> Optional[Spot]:
        return next((spot for use in wanted for found, spot in self.uses if found is use), None)


@dataclass(frozen=True)
class Write:
    """A slot that a trace changed, with what it held before."""

    route: Route
    before: SavedValue
    access: StateAccess


@dataclass(frozen=True)
class ImpureCall:
    """A call in a trace that answers differently each time, or writes outside the program."""

    source: str
    text: str
    spot: Spot
    # The generator, iterator or file that the call uses.
    receiver: object

    @property
    def is_users(self) -> bool:
        return places.owner_of(self.spot[0]) is Owner.USER


class _Source(NamedTuple):
    """What a function's source says, whichever frame runs it."""

    file: str
    is_library: bool
    definitions: list[syntax.Definition]
    accesses: tuple[Access, ...]


@dataclass
class _OpenFrame:
    """A frame of the user's that has started and not yet returned."""

    resolver: Resolver
    accesses: tuple[Access, ...]
    file: str
    code: CodeType
    # Paths that wait for what a callee returns.
    waiting: list[tuple[Sequel, Access]] = field(default_factory=list)
    printers: dict[Path, bool] = field(default_factory=dict)

    def is_printed(self, access: Access) -> bool:
        for callee in access.passed_to:
            if callee not in self.printers:
                self.printers[callee] = is_printer(self.resolver, callee)
            if self.printers[callee]:
                return True
        return False


class Observer:
    """Collects the lasting state that one run uses. It is given each frame, and runs none of the user's code."""

    def __init__(
        self,
        roots: list[object],
        converted: dict[CodeType, FunctionType],
        room: Account,
        for_guards: bool = True,
        is_keras_own: bool = False,
    ) -> None:
        """`room` is for the copies of the arrays that the code uses. `leave` is needed only `for_guards`."""
        self._room, self._for_guards = room, for_guards
        self.scopes = Scopes()
        for root in roots:
            self.scopes.mark_lasting(root)
        # AutoGraph's code -> the function that it stands for.
        self._converted = converted
        self.touched: dict[object, Touched] = {}
        self.impurities: dict[tuple[str, Spot], ImpureCall] = {}
        # The file and the name of each function that has run.
        self.functions: set[tuple[str, str]] = set()
        # The code whose accesses have been followed, by its id.
        self._followed: dict[int, CodeType] = {}
        self._open: dict[int, _OpenFrame] = {}
        # The frames of libraries that were passed by as they started, each with the code that it stands for.
        self._repeats: dict[int, CodeType] = {}
        self.keras = KerasObjects(with_private=is_keras_own)
        self._traced_scopes = TracedScopes()

    @functools.cached_property
    def _visits(self) -> Visits:
        """The frames seen so far. It is made late, since a nested trace is given the `scopes` of its outer one."""
        return Visits(self.scopes, lambda _: False)

    def enter(self, frame: FrameType) -> None:
        code = frame.f_code
        self.scopes.note_constructor(frame)
        if places.owner_of(code.co_filename) is Owner.KERAS:
            is_method = code.co_argcount and code.co_varnames[0] == "self"
            if self._for_guards and is_method and code.co_name != "__init__":
                self._read_keras_settings(code, frame.f_locals.get("self"), frame)
            return
        function = self._converted.get(code)
        generated_lambda = function is None and code.co_name == "<lambda>" and places.generated_from(code.co_filename)
        if code.co_name in COMPREHENSIONS or code.co_name == "<module>" or generated_lambda or is_boilerplate(code):
            return
        original = function.__code__ if function else code
        source = _source_of(original)
        if source is None:
            return
        if source.is_library and self._visits.is_repeat(frame, function):
            self._repeats[id(frame)] = original
        else:
            self._follow_accesses(frame, original, source)

    def _follow_accesses(self, frame: FrameType, original: CodeType, source: _Source) -> None:
        code, file, accesses = frame.f_code, source.file, source.accesses
        self.functions.add((file, original.co_name))
        local_names = _local_names(code) | _local_names(original)
        if source.is_library and id(original) in self._followed:
            # A fixed path from a global leads where it led in the first frame.
            accesses = tuple(each for each in accesses if each.path.root in local_names or not each.path.is_fixed)
        self._followed[id(original)] = original
        cells = self.scopes.cells(code, frame.f_locals, self._converted.get(code))
        resolver = Resolver(frame, cells, local_names, self.scopes)
        opened = _OpenFrame(resolver, accesses, file, original)
        if self._for_guards:
            # Nothing but `leave` lets the frame go, and with it the tensors of all its callers.
            self._open[id(frame)] = opened
        if not source.is_library:
            self._traced_scopes.globals[file] = frame.f_globals
            self._traced_scopes.cells.update((NameScope(file, definition), cells) for definition in source.definitions)
        reached = [(access, list(resolver.follow(access.path))) for access in accesses]
        for access, found in reached:
            self._resolve(opened, access, found)
        if self._for_guards and not source.is_library:
            ends = [end for _, found in reached for end in found]
            for access, guess in guessed_reads(resolver, accesses, ends):
                use = Use.PRINT if opened.is_printed(access) else Use.READ
                self._touch(guess, use, (file, access.line, original.co_name))

    def leave(self, frame: FrameType, returned: object) -> None:
        """Follows the locals that the frame has set, and what it returns. Both may lead to more lasting state."""
        original = self._repeats.pop(id(frame), None)
        if original is not None and not self._visits.is_repeat(frame, self._converted.get(frame.f_code)):
            self._follow_accesses(frame, original, cast(_Source, _source_of(original)))
        opened = self._open.pop(id(frame), None)
        if opened is not None:
            original = opened.code
            self._follow_new_locals(opened)
        if original is not None and self._open and self.scopes.is_lasting(returned):
            self._resume_caller(frame, original, returned)

    def _follow_new_locals(self, opened: _OpenFrame) -> None:
        resolver, at_entry = opened.resolver, opened.resolver.locals
        resolver.refresh()
        fresh = {name for name, value in resolver.locals.items() if at_entry.get(name, MISSING) is not value}
        for access in opened.accesses:
            if access.path.root in fresh:
                self._resolve(opened, access, resolver.follow(access.path))

    def _resume_caller(self, frame: FrameType, callee: CodeType, returned: object) -> None:
        caller = next(reversed(self._open.values()))
        waiting = [(sequel, access) for sequel, access in caller.waiting if sequel.code is callee]
        line = next((spot[1] for spot in places.stack(frame.f_back) if spot[0] == caller.file), 0) if waiting else 0
        running = syntax.statement_lines(caller.file, line) if line else ()
        for sequel, access in [pair for pair in waiting if pair[1].line in running] or waiting:
            self._resolve(caller, access, caller.resolver.resume(sequel, returned))

    def _resolve(self, opened: _OpenFrame, access: Access, found: Iterable[Reached]) -> None:
        spot = (opened.file, access.line, opened.code.co_name)
        for reached in found:
            if reached.sequel:
                opened.waiting.append((reached.sequel, access))
            if reached.rest and reached.rest[0] is Hop.RESULT:
                # The call is an access of its own.
                continue
            if reached.foreign and access.use is Use.READ:
                continue
            use = Use.PRINT if opened.is_printed(access) else access.use
            if use is Use.CALL:
                self._check_call(opened.resolver, access, reached, spot)
            elif use is Use.ITERATE and reached.rest is None:
                self._check_iteration(reached, f"for ... in {reached.text}", spot)
            if not reached.foreign:
                # A log shows the text of what is surely read, and the environment is where secrets are kept.
                is_sure = not (access.may_be_skipped or reached.is_one_of_many or reached.holder is os.environ)
                self._touch(reached, use, spot, is_sure=is_sure)

    def _check_call(self, resolver: Resolver, access: Access, reached: Reached, spot: Spot) -> None:
        if reached.value is builtins.next and access.arguments:
            for iterator in resolver.follow(access.arguments[0].path):
                if iterator.rest is None:
                    self._check_iteration(iterator, f"next({iterator.text})", spot)
            return
        callee, receiver, name, text = reached.value, reached.holder, reached.name, reached.text
        if reached.rest is not None:
            callee, receiver, name = None, reached.value, str(reached.rest[1] or "get")
            text = f"{text}.{name}"
        source = impure.source_of_call(callee, receiver, name, bool(access.arguments))
        if source:
            self.impurities[text, spot] = ImpureCall(source, text, spot, getattr(callee, "__self__", receiver))

    def _check_iteration(self, reached: Reached, text: str, spot: Spot) -> None:
        if impure.is_python_iterator(reached.value):
            self.impurities[text, spot] = ImpureCall(impure.ITERATOR, text, spot, reached.value)

    def _touch(self, reached: Reached, use: Use, spot: Spot, keras_owner: object = None, is_sure: bool = False) -> None:
        value = unwrapped(reached.value)
        has_contents = is_a(value, (*CONTAINERS, np.ndarray))
        is_argument = not reached.route.hops and type(reached.slot.holder) is tuple
        if is_a(value, ModuleType) or (is_argument and not has_contents):
            return
        if use is Use.CALL and has_contents and reached.rest is None:
            return
        key = id(value) if is_argument else reached.slot.identity
        if key not in self.touched:
            if len(self.touched) >= _MOST_READS:
                return
            self.touched[key] = Touched(reached, SavedValue(reached.value, room=self._room), keras_owner=keras_owner)
        self.touched[key].is_surely_used |= is_sure
        uses = self.touched[key].uses
        if len(uses) < 32 and (use, spot) not in uses:
            uses.append((use, spot))

    def _read_keras_settings(self, code: CodeType, owner: object, frame: FrameType) -> None:
        for reached in self.keras.settings_read(frame, owner, self.scopes):
            if reached.slot.identity not in self.touched:
                spot = places.user_spot(places.stack(frame)) or (code.co_filename, code.co_firstlineno, code.co_name)
                self._touch(reached, Use.READ, spot, owner, is_sure=True)

    def conclude(
        self, is_graph_tensor: Callable[[object], bool], staged_at: Callable[[Spot], Optional[Location]]
    ) -> tuple[list[Guard], list[Write]]:
        """What changed while the function ran is a write; the rest gets a guard."""
        guards, written = [], []
        for touched in self.touched.values():
            route = touched.reached.route
            now = touched.before if route.holds(touched.before) else route.save(self._room)
            if not now.equals(touched.before):
                written.append((touched, now))
                continue
            spot = touched.first(Use.READ, Use.ITERATE, Use.CALL, Use.MUTATE, Use.PRINT)
            # A slot that the function sets itself does not depend on what was there before.
            if spot and not touched.first(Use.WRITE):
                guards.append(_guard(touched, now, spot))
            elif touched.first(Use.WRITE) and is_scalar(now.value):
                written.append((touched, now))
        holders = {id(touched.reached.slot.holder) for touched, _ in written}
        writes = [
            self._write(touched, now, is_graph_tensor, staged_at)
            for touched, now in written
            if touched.keras_owner is None and id(unwrapped(now.value)) not in holders
        ]
        return guards, [write for write in writes if write]

    def _write(
        self,
        touched: Touched,
        now: SavedValue,
        is_graph_tensor: Callable[[object], bool],
        staged_at: Callable[[Spot], Optional[Location]],
    ) -> Optional[Write]:
        spot = touched.first(Use.MUTATE, Use.WRITE) or touched.uses[0][1]
        holds_tensor = any(map(is_graph_tensor, now.leaves()))
        is_data = holds_tensor or is_scalar(now.value) or is_a(unwrapped(now.value), (*CONTAINERS, tuple, np.ndarray))
        builds_lazily = not is_data and (touched.before.value is None or touched.before.value is MISSING)
        if builds_lazily or places.owner_of(spot[0]) is not Owner.USER:
            return None
        changed = not now.equals(touched.before)
        reader = find_reader(touched.reached, self._traced_scopes, holds_tensor)
        access = StateAccess(
            touched.reached.text,
            now.describe(touched.before, touched.is_surely_used),
            places.locate(spot),
            before=touched.before.describe(now, touched.is_surely_used and touched.first(Use.MUTATE) is not None),
            under=staged_at(spot),
            holds_tensor=holds_tensor,
            changed=changed,
            accumulates=touched.first(Use.MUTATE) is not None and changed,
            read_outside=reader.location if reader else None,
            reader_is_certain=reader is not None and reader.is_certain,
        )
        return Write(touched.reached.route, touched.before, access)


def is_boilerplate(code: CodeType) -> bool:
    """Whether the code is a method that dataclass or namedtuple wrote with `exec`."""
    return code.co_filename == "<string>" and (code.co_name.startswith("__") or code.co_varnames[:1] == ("_cls",))


def _source_of(code: CodeType) -> Optional[_Source]:
    """Reads a function's accesses. None for code that is neither the user's nor a library's."""
    known, origin = _sources_of(code), places.generated_from(code.co_filename)
    if origin not in known:
        known[origin] = _read_source(code)
    return known[origin]


@once_for_each
def _sources_of(_: CodeType) -> dict[Optional[str], Optional[_Source]]:
    """Holds a source for each file that the code has stood for. AutoGraph gives equal functions the same output."""
    return {}


def _read_source(code: CodeType) -> Optional[_Source]:
    file, line = places.line_inside(code)
    if places.owner_of(file) not in (Owner.USER, Owner.LIBRARY):
        return None
    is_library = places.owner_of(file) is Owner.LIBRARY
    definitions = syntax.source_around(file, line).definitions(code.co_name, line) if is_library else []
    definitions = definitions or syntax.source_file(file).definitions(code.co_name, line)
    if not definitions and places.owner_of(code.co_filename) is Owner.GENERATED:
        return None
    accesses = sum(map(accesses_in, definitions), ()) if definitions else statements.likely_accesses(code)
    return _Source(file, is_library, definitions, accesses)


def _guard(touched: Touched, value: SavedValue, spot: Spot) -> Guard:
    reached = touched.reached
    reads = [at for use, at in touched.uses if use is not Use.PRINT]
    access = StateAccess(
        reached.text,
        value.describe(shows_text=touched.is_surely_used),
        places.locate(spot),
        only_printed=not reads,
        fingerprint=fingerprint_of(value.value, touched.is_surely_used),
    )
    return Guard(
        reached.route, value, access, reached.name, touched.keras_owner, reads[:MOST_LINES], touched.is_surely_used
    )


def _local_names(code: CodeType) -> set[str]:
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
