"""Finds every object that a path may lead to, just before its line runs, without running any of the user's code.

A guard needs the one slot that a path surely names, and `resolver.py` finds that. A replay has to save all that a line
may change, so where a key or a result is not known, this gives every candidate.
"""

import builtins
import functools
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import (
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple, Optional

import numpy as np

from tftrace._state.scopes import Scopes, is_inert
from tftrace._state.slots import (
    CACHED_FUNCTION,
    CONTAINERS,
    DRAWING,
    MISSING,
    Slot,
    attribute_slots,
    attributes_of,
    class_member,
    is_a,
    is_plain_key,
    item_slots,
    native_bases,
    native_member,
    receiver_of,
    unwrapped,
)
from tftrace._state.source.paths import NO_ROOT, Argument, Hop, Path

# Native callables that only hand the call on to their `__wrapped__`.
_PASSING_ON = (CACHED_FUNCTION, type(np.sum))
_LOOKUPS = ("get", "pop", "setdefault", "__getitem__")


class Found(NamedTuple):
    """An object that a path may lead to."""

    value: Any
    # It was there before the run. Nothing that the run has made needs to be put back.
    is_lasting: bool
    # False for one of several candidates.
    is_sure: bool = True
    # The path leads to a native method or a native part of the value, and this is its name.
    member: str = ""
    slot: Optional[Slot] = None


class Callee(NamedTuple):
    """What a call comes to, once bound methods, partials and native wrappers are seen through."""

    # None for a native method, which is the `member` of the receiver.
    function: Any
    receiver: Optional[Found]
    arguments: tuple[Argument, ...]

    @property
    def is_python(self) -> bool:
        return type(self.function) is FunctionType


class _Parent(NamedTuple):
    """What `super()` gives."""

    instance: object


class Reach:
    """Follows paths from the names that one frame has at one moment."""

    def __init__(
        self, scopes: Scopes, variables: Mapping[str, object], module: dict[str, Any], returned: Sequence[object] = ()
    ) -> None:
        """`returned` is what Python functions have given the line so far. Each may be the result of any call on it."""
        self._scopes, self._variables, self._module, self._returned = scopes, variables, module, returned
        # Set when a path has gone through Python that may not have run yet.
        self.awaits_a_result = False
        # The defaultdicts that following a path would add to.
        self.filled: list[Found] = []

    def sure(self, path: Path) -> list[Found]:
        return self._follow(path, None)

    def possible(self, path: Path, with_containers: bool = False) -> list[Found]:
        """Returns every object that the path may lead to.

        Nested containers and arrays can be very many, so they are candidates only on request.
        """
        return self._follow(path, with_containers)

    def key(self, path: object) -> object:
        """Returns the value of an expression that picks an item or an attribute. It is MISSING if it is not known."""
        is_known = isinstance(path, Path) and (path.is_plain or path.hops[0][0] is Hop.CONSTANT)
        found = self.sure(path) if isinstance(path, Path) and is_known else []
        is_plain = len(found) == 1 and not found[0].member and is_plain_key(found[0].value)
        return found[0].value if is_plain else MISSING

    def _follow(self, path: Path, containers: Optional[bool]) -> list[Found]:
        """Follows a path. `containers` is None where no candidates are wanted at all."""
        found = [self._named(path.root)]
        for hop, key in path.hops:
            found = [end for start in found for end in self._hop(start, hop, key, containers)]
        return [end for end in found if end.value is not MISSING]

    def _named(self, name: str) -> Found:
        if name == NO_ROOT:
            return Found(MISSING, False)
        if name in self._variables:
            return self._found(self._variables[name], False)
        holder = self._module if name in self._module else vars(builtins)
        return self._found(holder.get(name, MISSING), True, slot=Slot(holder, name))

    def _found(self, value: object, is_held: bool, is_sure: bool = True, slot: Optional[Slot] = None) -> Found:
        """Wraps a value, and marks it as lasting where that is known.

        `is_held` says that lasting state holds the value.
        """
        if is_held and not self._scopes.was_created(value):
            self._scopes.mark_lasting(value)
        return Found(value, self._scopes.is_lasting(value), is_sure, "", slot)

    def _hop(self, start: Found, hop: Hop, key: Any, containers: Optional[bool]) -> Iterator[Found]:
        if hop is Hop.CONSTANT:
            yield self._found(key, False)
        elif hop is Hop.MODULE:
            name = importlib.util.resolve_name(key, self._module.get("__package__"))
            yield Found(sys.modules.get(name, MISSING), True)
        elif hop is Hop.RESULT:
            yield from self._result(start, key, containers)
        elif start.value is MISSING or is_inert(type(start.value)):
            return
        elif hop is Hop.ATTRIBUTE:
            yield from self._attribute(start, key)
        elif hop is Hop.EACH:
            yield from self._anything_in(start, containers)
            yield from self._from_python(start)
        else:
            yield from self._item(start, key if hop is Hop.ITEM else self.key(key), containers)

    def _attribute(self, start: Found, name: str) -> Iterator[Found]:
        value = start.value
        if type(value) is _Parent:
            if native_member(value.instance, name):
                yield self._found(value.instance, False)._replace(member=name)
            return
        slots = attribute_slots(value, name)
        held: Any = slots[-1].get() if slots else MISSING
        is_inherited = bool(slots) and is_a(slots[-1].holder, type) and not is_a(value, type)
        if is_inherited and type(held) is FunctionType:
            yield start._replace(value=MethodType(held, value), member="", slot=None)
        elif is_a(held, (staticmethod, classmethod)):
            bound = held.__func__ if is_a(held, staticmethod) else MethodType(held.__func__, value)
            yield self._found(bound, True, start.is_sure)
        elif held is not MISSING and not (is_inherited and hasattr(type(held), "__get__")):
            yield self._found(held, start.is_lasting or is_inherited, start.is_sure, slots[-1])
        else:
            inner = self._found(unwrapped(value), start.is_lasting, start.is_sure)
            if native_bases(type(inner.value)) or native_member(value, name):
                yield inner._replace(member=name)
            if type(value) not in (*CONTAINERS, tuple, np.ndarray) and not callable(held):
                yield from self._from_python(start)

    def _item(self, start: Found, key: object, containers: Optional[bool]) -> Iterator[Found]:
        holder = self._found(unwrapped(start.value), start.is_lasting, start.is_sure)
        slots = [] if key is MISSING else item_slots(holder.value, key)
        if is_a(holder.value, defaultdict) and not (slots and slots[0].get() is not MISSING):
            self.filled.append(holder)
        if slots:
            yield self._found(slots[0].get(), holder.is_lasting, start.is_sure, slots[0])
        elif is_a(holder.value, (*CONTAINERS, tuple)):
            yield from self._anything_in(holder, containers)
        elif native_bases(type(holder.value)):
            # An item of an array may be a view of it.
            yield holder._replace(member="__getitem__")
        if not start.is_sure and containers is not None:
            yield start
        if type(class_member(start.value, "__getitem__")) is FunctionType:
            yield from self._from_python(start)

    def _anything_in(self, start: Found, containers: Optional[bool]) -> Iterator[Found]:
        if containers is None or is_inert(type(start.value)):
            return
        yield start._replace(is_sure=False)
        inside = self._scopes.inside(start.value, start.is_lasting)
        values = inside.objects + inside.containers if containers else inside.objects
        for value in values:
            yield Found(value, self._scopes.is_lasting(value), False)

    def _from_python(self, start: Found) -> Iterator[Found]:
        self.awaits_a_result = True
        for value in self._returned:
            yield self._found(value, False, start.is_sure)

    def _result(self, start: Found, given: tuple[Argument, ...], containers: Optional[bool]) -> Iterator[Found]:
        function, receiver, arguments = callee = self.callee(start, given)
        first = arguments[0].path if arguments else None
        second = arguments[1].path if len(arguments) > 1 else None
        if function is builtins.super:
            yield Found(_Parent(self._variables.get("self", next(iter(self._variables.values()), None))), False)
        elif function is builtins.globals:
            yield self._found(self._module, True)
        elif function is builtins.type and first is not None:
            yield from (Found(type(each.value), True, each.is_sure) for each in self._follow(first, containers))
        elif function is builtins.getattr and first is not None:
            yield from self._attribute_by_name(first, self.key(second), containers)
            yield from self._made_from(arguments[2:], containers)
        elif function is builtins.vars and first is not None:
            yield from self._follow(first.then(Hop.ATTRIBUTE, "__dict__"), containers)
        elif receiver and receiver.member in _LOOKUPS and is_a(receiver.value, dict):
            yield from self._item(receiver._replace(member=""), self.key(first), containers)
            yield from self._made_from(arguments[1:], containers)
        else:
            if callee.is_python:
                yield from self._from_python(start)
            # A cache may hand back an earlier result, and a new object may hold what it was made from.
            if not callee.is_python or type(start.value) is CACHED_FUNCTION or is_a(start.value, type):
                yield from self._anything_in((receiver or start)._replace(member=""), containers)
                yield from self._made_from(arguments, containers)

    def _attribute_by_name(self, path: Path, name: object, containers: Optional[bool]) -> Iterator[Found]:
        for holder in self._follow(path, containers):
            if type(name) is str:
                yield from self._attribute(holder, name)
            elif containers is not None:
                own = [each for base in native_bases(type(holder.value)) for each in vars(base)]
                for each in (*(attributes_of(holder.value) or ()), *own):
                    if not each.startswith("__"):
                        yield from self._attribute(holder._replace(is_sure=False), each)

    def _made_from(self, arguments: tuple[Argument, ...], containers: Optional[bool]) -> Iterator[Found]:
        """Yields what a native call may return.

        Native code can hand back only what it was given, or something in that.
        """
        if containers is None:
            return
        for argument in arguments:
            for found in self._follow(argument.path, containers):
                if found.is_sure:
                    yield from self._anything_in(found, containers)
                else:
                    yield found

    def callee(self, found: Found, arguments: tuple[Argument, ...]) -> Callee:
        if found.member:
            return Callee(None, found, arguments)
        function, kind = found.value, type(found.value)
        if kind is functools.partial:
            bound = [Argument(Path.of_constant(value)) for value in function.args]
            named = [Argument(Path.of_constant(value), name) for name, value in function.keywords.items()]
            return self.callee(found._replace(value=function.func), (*bound, *arguments, *named))
        if kind in _PASSING_ON and kind is not FunctionType:
            return self.callee(found._replace(value=function.__wrapped__), arguments)
        if kind in (MethodDescriptorType, WrapperDescriptorType) and arguments:
            receivers = self.sure(arguments[0].path)
            if len(receivers) == 1 and not arguments[0].is_spread:
                return Callee(None, receivers[0]._replace(member=function.__name__), arguments[1:])
        instance = function.__self__ if kind in (MethodType, MethodWrapperType) else receiver_of(function)
        if instance is not None:
            receiver = self._found(instance, found.is_lasting, found.is_sure)
            inner = function.__func__ if kind is MethodType else None
            if type(inner) is FunctionType and not is_a(instance, DRAWING):
                return Callee(inner, receiver, arguments)
            return Callee(None, receiver._replace(member=getattr(function, "__name__", "__call__")), arguments)
        if kind is not FunctionType:
            method = class_member(function, "__init__" if is_a(function, type) else "__call__")
            if type(method) is FunctionType:
                return Callee(method, None if is_a(function, type) else found, arguments)
        return Callee(function, None, arguments)

    def spread_out(self, arguments: tuple[Argument, ...]) -> Iterator[Argument]:
        """Yields each `*args` and `**kwargs` as the arguments that it stands for, where those are known."""
        for argument in arguments:
            found = self.sure(argument.path) if argument.is_spread else []
            held = found[0].value if len(found) == 1 else None
            if type(held) is dict:
                yield from (Argument(Path.of_constant(value), str(name)) for name, value in list(held.items()))
            elif type(held) is tuple:
                yield from (Argument(Path.of_constant(value)) for value in held)
            else:
                yield argument
