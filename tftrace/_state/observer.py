"""Works out, from the frames that run, which lasting Python state a function reads and writes."""

import builtins
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType, ModuleType
from typing import Any, Callable, Optional

import numpy as np

from tftrace._log.events import Location, StateAccess
from tftrace._state import impure, places, syntax
from tftrace._state.accesses import Access, Hop, Use, accesses_in, accesses_in_bytecode
from tftrace._state.aliases import guessed_reads
from tftrace._state.guards import Guard, Route
from tftrace._state.places import Owner, Spot
from tftrace._state.resolver import Reached, Resolver, Sequel
from tftrace._state.saved import Saved
from tftrace._state.scopes import Scopes
from tftrace._state.slots import CONTAINERS, MISSING, Slot, attributes_of, is_a, is_scalar, unwrapped

_MOST_READS = 20_000
# Keras keeps these for its own bookkeeping, and changes them as it runs.
_KERAS_BOOKKEEPING = {"built", "name", "stop_training", "stop_evaluating", "stop_predicting", "history", "compiled"}
_KERAS_PRIVATE_SETTINGS = {"_trainable": "trainable", "_learning_rate": "learning_rate"}
_COMPREHENSIONS = {"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<module>"}


@dataclass
class Touched:
    """One slot, with its value when it was first reached and every line that uses it."""

    reached: Reached
    before: Saved
    uses: list[tuple[Use, Spot]] = field(default_factory=list)
    keras_owner: Any = None

    def first(self, *wanted: Use) -> Optional[Spot]:
        return next((spot for use in wanted for found, spot in self.uses if found is use), None)


@dataclass(frozen=True)
class Write:
    route: Route
    before: Saved
    access: StateAccess


@dataclass(frozen=True)
class Impurity:
    source: str
    text: str
    spot: Spot
    # The generator, iterator or file that the call uses.
    receiver: Any


@dataclass
class _OpenFrame:
    resolver: Resolver
    accesses: tuple[Access, ...]
    file: str
    code: CodeType
    # Paths that wait for what a callee returns.
    waiting: list[tuple[Sequel, Access]] = field(default_factory=list)


class Observer:
    """Give it each frame as it starts and ends. It runs none of the user's code."""

    def __init__(self, roots: list[Any], converted: dict[CodeType, Any], for_guards: bool = True) -> None:
        self._for_guards = for_guards
        self.scopes = Scopes()
        for root in roots:
            self.scopes.mark_lasting(root)
        # AutoGraph's code -> the function that it stands for.
        self._converted = converted
        self.touched: dict[Any, Touched] = {}
        self.impurities: dict[tuple[str, Spot], Impurity] = {}
        self.functions: dict[tuple[str, str], Location] = {}
        self.on_touch: Optional[Callable[[Reached, Use, Spot], None]] = None
        # Keras objects as they were before the trace built them, which a failed trace leaves half done.
        self.unbuilt: dict[int, tuple[Route, Saved]] = {}
        self._open: dict[int, _OpenFrame] = {}
        self._keras_objects: dict[int, dict[str, Any]] = {}
        self._keras_seen: set[tuple[CodeType, int]] = set()

    def enter(self, frame: FrameType) -> None:
        code = frame.f_code
        first_argument = code.co_varnames[0] if code.co_argcount else None
        if code.co_name == "__init__" and first_argument:
            self.scopes.mark_created(frame.f_locals.get(first_argument))
        if places.owner_of(code.co_filename) is Owner.KERAS:
            if self._for_guards and first_argument == "self" and code.co_name != "__init__":
                self._read_keras_settings(code, frame.f_locals.get("self"), frame)
            return
        function = self._converted.get(code)
        source = function.__code__ if function else code
        generated_lambda = function is None and code.co_name == "<lambda>" and places.generated_from(code.co_filename)
        # dataclass and namedtuple write their methods with exec.
        boilerplate = code.co_filename == "<string>" and (code.co_name.startswith("__") or first_argument == "_cls")
        if code.co_name in _COMPREHENSIONS or generated_lambda or boilerplate:
            return
        file, line = places.line_inside(source)
        if places.owner_of(file) not in (Owner.USER, Owner.LIBRARY):
            return
        definitions = syntax.source_file(file).definitions(source.co_name, line)
        if not definitions and places.owner_of(source.co_filename) is Owner.GENERATED:
            return
        accesses = sum(map(accesses_in, definitions), ()) if definitions else accesses_in_bytecode(source)
        if (file, source.co_name) not in self.functions:
            self.functions[file, source.co_name] = places.locate_code(source)
        cells = self.scopes.cells(code, frame.f_locals, function)
        resolver = Resolver(frame, cells, _local_names(code) | _local_names(source), self.scopes)
        opened = self._open[id(frame)] = _OpenFrame(resolver, accesses, file, source)
        reached = [(access, list(resolver.follow(access.path))) for access in accesses]
        for access, found in reached:
            self._resolve(opened, access, found)
        if self._for_guards and places.owner_of(file) is Owner.USER:
            for access, guess in guessed_reads(resolver, accesses, [end for _, found in reached for end in found]):
                self._touch(
                    guess, Use.PRINT if access.use is Use.PRINT else Use.READ, (file, access.line, source.co_name)
                )

    def leave(self, frame: FrameType, returned: Any) -> None:
        """Locals that were set on the way, and what the frame returns, may lead to more lasting state."""
        opened = self._open.pop(id(frame), None)
        if opened is None:
            return
        resolver, at_entry = opened.resolver, opened.resolver.locals
        resolver.refresh()
        fresh = {name for name, value in resolver.locals.items() if at_entry.get(name, MISSING) is not value}
        for access in opened.accesses:
            if access.path.root in fresh:
                self._resolve(opened, access, resolver.follow(access.path))
        if self._open and self.scopes.is_lasting(returned):
            self._resume_caller(frame, opened.code, returned)

    def _resume_caller(self, frame: FrameType, callee: CodeType, returned: Any) -> None:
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
            if access.use is Use.CALL:
                self._check_call(opened.resolver, access, reached, spot)
            elif access.use is Use.ITERATE and reached.rest is None:
                self._check_iteration(reached, f"for ... in {reached.text}", spot)
            if not reached.foreign:
                self._touch(reached, access.use, spot)

    def _check_call(self, resolver: Resolver, access: Access, reached: Reached, spot: Spot) -> None:
        if reached.value is builtins.next and access.arguments and access.arguments[0]:
            for iterator in resolver.follow(access.arguments[0]):
                if iterator.rest is None:
                    self._check_iteration(iterator, f"next({iterator.text})", spot)
            return
        callee, receiver, name, text = reached.value, reached.holder, reached.name, reached.text
        if reached.rest is not None:
            callee, receiver, name = None, reached.value, str(reached.rest[1] or "get")
            text = f"{text}.{name}"
        source = impure.source_of_call(callee, receiver, name, bool(access.arguments))
        if source:
            self.impurities[text, spot] = Impurity(source, text, spot, getattr(callee, "__self__", receiver))

    def _check_iteration(self, reached: Reached, text: str, spot: Spot) -> None:
        if impure.is_python_iterator(reached.value):
            self.impurities[text, spot] = Impurity(impure.ITERATOR, text, spot, reached.value)

    def _touch(self, reached: Reached, use: Use, spot: Spot, keras_owner: Any = None) -> None:
        value = unwrapped(reached.value)
        has_contents = is_a(value, (*CONTAINERS, np.ndarray))
        if self.on_touch:
            self.on_touch(reached, use, spot)
        is_argument = not reached.route.hops and type(reached.slot.holder) is tuple
        if is_a(value, ModuleType) or (is_argument and not has_contents):
            return
        if use is Use.CALL and has_contents and reached.rest is None:
            return
        key = id(value) if is_argument else reached.slot.identity
        if key not in self.touched:
            if len(self.touched) >= _MOST_READS:
                return
            self.touched[key] = Touched(reached, Saved(reached.value), keras_owner=keras_owner)
        uses = self.touched[key].uses
        if len(uses) < 32 and (use, spot) not in uses:
            uses.append((use, spot))

    def _read_keras_settings(self, code: CodeType, owner: Any, frame: FrameType) -> None:
        attributes = attributes_of(owner)
        if not attributes or (code, id(owner)) in self._keras_seen or self.scopes.was_created(owner):
            return
        self._keras_seen.add((code, id(owner)))
        self.scopes.mark_lasting(owner)
        self._keras_objects[id(owner)] = attributes
        # A Keras 2 optimizer has no flag until it is built.
        built = attributes.get("built", attributes.get("_built", "_iterations" not in attributes))
        if built is False and id(owner) not in self.unbuilt:
            self.unbuilt[id(owner)] = Route(Slot((attributes,), 0)), Saved(attributes)
        for name in ("_trainable", *_names_in(code)):
            value = attributes.get(name, MISSING)
            if value is MISSING or (id(attributes), name) in self.touched:
                continue
            if callable(value):
                self.scopes.mark_lasting(value)
            is_private = name.startswith("_") and name not in _KERAS_PRIVATE_SETTINGS
            if is_private or name in _KERAS_BOOKKEEPING or not (_is_setting(value) or name == "optimizer"):
                continue
            shown = _KERAS_PRIVATE_SETTINGS.get(name, name)
            slot = Slot(attributes, name)
            reached = Reached(f"{_keras_name(owner, attributes)}.{shown}", shown, Route(slot), slot, value)
            spot = places.user_spot(places.stack(frame)) or (code.co_filename, code.co_firstlineno, code.co_name)
            self._touch(reached, Use.READ, spot, owner)

    def compiled_models(self) -> list[tuple[Route, Saved]]:
        """A later `compile` replaces a model's optimizer, loss and metrics, and a replay needs those of its trace."""
        models = [attributes for attributes in self._keras_objects.values() if attributes.get("optimizer") is not None]
        return [(Route(Slot((attributes,), 0)), Saved(attributes, depth=1)) for attributes in models]

    def conclude(
        self, is_graph_tensor: Callable[[Any], bool], staged_at: Callable[[Spot], Optional[Location]]
    ) -> tuple[list[Guard], list[Write]]:
        """What changed while the function ran is a write; the rest gets a guard."""
        guards, written = [], []
        for touched in self.touched.values():
            reached = touched.reached
            now = reached.route.save()
            if not now.equals(touched.before):
                written.append((touched, now))
                continue
            spot = touched.first(Use.READ, Use.ITERATE, Use.CALL, Use.MUTATE, Use.PRINT)
            # A slot that the function sets itself does not depend on what was there before.
            if spot and not touched.first(Use.WRITE):
                printed = all(use is Use.PRINT for use, _ in touched.uses)
                access = StateAccess(reached.text, now.describe(), places.locate(spot), only_printed=printed)
                guards.append(Guard(reached.route, now, access, reached.name, touched.keras_owner))
                guards[-1].reads = [at for use, at in touched.uses if use is not Use.PRINT][:3]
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
        now: Saved,
        is_graph_tensor: Callable[[Any], bool],
        staged_at: Callable[[Spot], Optional[Location]],
    ) -> Optional[Write]:
        spot = touched.first(Use.MUTATE, Use.WRITE) or touched.uses[0][1]
        holds_tensor = any(map(is_graph_tensor, now.leaves()))
        is_data = holds_tensor or is_scalar(now.value) or is_a(unwrapped(now.value), (*CONTAINERS, tuple, np.ndarray))
        builds_lazily = not is_data and (touched.before.value is None or touched.before.value is MISSING)
        if builds_lazily or places.owner_of(spot[0]) is not Owner.USER:
            return None
        access = StateAccess(
            touched.reached.text,
            now.describe(),
            places.locate(spot),
            before=touched.before.describe(),
            under=staged_at(spot),
            holds_tensor=holds_tensor,
            changed=not now.equals(touched.before),
            accumulates=touched.first(Use.MUTATE) is not None and not now.equals(touched.before),
            read_outside=self._read_outside(touched.reached.name),
        )
        return Write(touched.reached.route, touched.before, access)

    def _read_outside(self, name: str) -> Optional[Location]:
        files = {file for file, _ in self.functions if places.owner_of(file) is Owner.USER}
        for spot in syntax.mentions(sorted(files), name, writing=False):
            if (spot[0], spot[2]) not in self.functions and spot[2] not in ("__init__", "call", "build", "get_config"):
                return places.locate(spot)
        return None


def _local_names(code: CodeType) -> set[str]:
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


def _names_in(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if type(constant) is CodeType for name in _names_in(constant)]
    return [*code.co_names, *inner]


def _is_setting(value: Any) -> bool:
    if type(value) is np.ndarray:
        return not value.ndim
    return (
        is_scalar(value) or type(value).__name__ == "function" or (type(value) is tuple and all(map(is_scalar, value)))
    )


def _keras_name(owner: Any, attributes: dict[str, Any]) -> str:
    keys = ("_path", "name", "_name") if "Variable" in type(owner).__name__ else ("name", "_name")
    return next((attributes[key] for key in keys if type(attributes.get(key)) is str), type(owner).__name__)
