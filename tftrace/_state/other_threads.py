"""Finds the Python state that the user's code on other threads may use."""

import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from tftrace._state import slots
from tftrace._state.frames import is_replica_thread
from tftrace._state.places import Owner, owner_of
from tftrace._state.reach import Callee, Reach
from tftrace._state.scopes import Scopes
from tftrace._state.slots import MISSING, Slot, attributes_of, is_a, item_slots, unwrapped
from tftrace._state.source.paths import Access, Hop, Use
from tftrace._state.source.statements import statements_of

_MOST_FUNCTIONS = 200


def _users_frames_elsewhere() -> Iterator[FrameType]:
    replicas = [each.ident for each in threading.enumerate() if is_replica_thread(each)]
    for thread, innermost in sys._current_frames().items():
        if thread != threading.get_ident() and thread not in replicas:
            yield from (frame for frame, _ in traceback.walk_stack(innermost) if _is_users_function(frame))


def _is_users_function(frame: FrameType) -> bool:
    """Says whether a frame runs a function of the user's.

    The top level of a script names everything, and on another thread it is only waiting.
    """
    return owner_of(frame.f_code.co_filename) is Owner.USER and frame.f_code.co_name != "<module>"


class OtherThreads:
    """Follows the functions that those threads are in, and the ones that they call. What it has found stays known."""

    def __init__(self) -> None:
        self._scopes = Scopes()
        self._slots: set[tuple[int, object]] = set()
        # By id: the containers and generators that are used whole, and those of which only some slots are.
        self._wholes: dict[int, object] = {}
        self._holders: dict[int, object] = {}
        self._followed: set[tuple[CodeType, frozenset[int]]] = set()

    def look(self) -> None:
        for frame in _users_frames_elsewhere():
            self._follow(frame.f_code, dict(frame.f_locals), frame.f_globals, {})

    def use_slot(self, slot: Slot) -> bool:
        return slot.identity in self._slots or id(slot.holder) in self._wholes

    def use(self, holder: object) -> bool:
        """Says whether another thread uses a container, an array or a generator."""
        keys = map(id, (holder, *slots.owners_of(holder)))
        return any(key in self._wholes or key in self._holders for key in keys)

    def _follow(
        self, code: CodeType, variables: dict[str, object], module: dict[str, Any], cells: Mapping[str, Slot]
    ) -> None:
        # One function may serve several threads, each with objects of its own.
        visit = code, frozenset(id(variables.get(name)) for name in (*code.co_varnames[:1], *code.co_freevars))
        if visit in self._followed or len(self._followed) >= _MOST_FUNCTIONS:
            return
        self._followed.add(visit)
        cells = cells or {name: Slot(cell, None) for name, cell in self._scopes.cells(code, variables, None).items()}
        reach = Reach(self._scopes, {**dict.fromkeys(code.co_varnames, MISSING), **variables}, module)
        statements = {statement.lines: statement for statement in statements_of(code).values()}
        for access in (access for statement in statements.values() for access in statement.accesses):
            if access.path.root in cells and not access.path.hops:
                self._note_slot(cells[access.path.root])
            self._note_access(reach, access)

    def _note_access(self, reach: Reach, access: Access) -> None:
        if access.path.hops and access.use in (Use.WRITE, Use.MUTATE):
            hop, key = access.path.hops[-1]
            for holder in (unwrapped(found.value) for found in reach.possible(access.path.parent)):
                if hop is Hop.ATTRIBUTE:
                    self._note_slot(Slot(attributes_of(holder), key))
                elif hop is Hop.ITEM and item_slots(holder, key):
                    self._note_slot(Slot(holder, key))
                else:
                    self._note_whole(holder)
        for found in reach.possible(access.path):
            if found.slot is not None:
                self._note_slot(found.slot)
            self._note_whole(found.value)
            if access.use is Use.CALL:
                self._follow_call(reach, reach.callee(found, access.arguments))

    def _follow_call(self, reach: Reach, callee: Callee) -> None:
        if callee.receiver is not None:
            self._note_whole(callee.receiver.value)
        if not callee.is_python or owner_of(callee.function.__code__.co_filename) is not Owner.USER:
            return
        code = callee.function.__code__
        cells = {name: Slot(cell, None) for name, cell in zip(code.co_freevars, callee.function.__closure__ or ())}
        variables = {name: slot.get() for name, slot in cells.items()}
        given = [callee.receiver.value] if callee.receiver else []
        for argument in callee.arguments:
            found = [] if argument.keyword or argument.is_spread else reach.sure(argument.path)
            given.append(found[0].value if found else MISSING)
        variables.update(zip(code.co_varnames[: code.co_argcount], given))
        self._follow(code, variables, callee.function.__globals__, cells)

    def _note_slot(self, slot: Slot) -> None:
        self._slots.add(slot.identity)
        self._holders[id(slot.holder)] = slot.holder

    def _note_whole(self, value: object) -> None:
        value = unwrapped(value)
        if is_a(value, (*slots.HOLDING, *slots.DRAWING)):
            self._wholes.update((id(each), each) for each in (value, *slots.owners_of(value)))
