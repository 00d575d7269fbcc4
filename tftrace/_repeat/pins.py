"""Holds the plan for one run of the script, and carries it out.

Each source of chance asks here. Its answer is noted, or replaced with the one that it gave in an earlier run.
"""

import functools
import hashlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Callable, NamedTuple, Optional, TypeVar, cast

from tftrace._deferred import is_importing_tensorflow
from tftrace._log.chance import ChanceSource, Inlet
from tftrace._log.events import Location
from tftrace._record import steps_recorded
from tftrace._state import places

# In the folder that the command makes for a run.
PLAN_FILE, USES_FILE, LOG_FILE = "plan", "uses", "run.tftrace"
T = TypeVar("T")
# A clock may be read at every step. A seed is made from one of its first answers.
_MOST_ANSWERS = 1000
_SEED_BYTES = 16
_MOST_LINES = 3
# The modules whose frames can stand between a caller and a pin. `Pins.look_past` adds those that install pins.
_WRAPPERS = (__name__, "tftrace._capture.comparison.chance", "tftrace._compat.patching", "wrapt")
_system_bytes = os.urandom
_located = functools.cache(places.locate)


class Plan(NamedTuple):
    """Tells one run how it is to go."""

    argv: list[str]
    is_module: bool
    # The answers of an earlier run, which each of these inlets gives again.
    answers: dict[Inlet, list[object]]
    # The inlets whose work is to be done one piece at a time.
    serial: frozenset[Inlet]
    # False where the user has fixed the hash seed, so that sets have one order.
    shuffles_sets: bool
    # The run is ended before this step, or before the first that begins after this time.
    last_step: Optional[int]
    last_time: float


@dataclass
class InletUse:
    """Says how one run used one inlet."""

    first_step: int
    answers: list[object] = field(default_factory=list)
    # Further lines that belong to it, such as those that go through a set.
    lines: dict[Location, None] = field(default_factory=dict)


class InletUses(NamedTuple):
    """Holds what a run leaves for the command, beside its log."""

    by_inlet: dict[Inlet, InletUse]
    # The step before which the run was ended. None if it ended by itself.
    cut_at: Optional[int]
    # Why there is no log.
    obstacle: str


class _ThreadState(threading.local):
    """Marks a thread that is finding out whose code a file is.

    That lists folders, which would ask for an inlet again.
    """

    is_busy = False


class Pins:
    """Answers for every replaced function, and notes each answer. It lives as long as the process."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._thread = plan, _ThreadState()
        self.uses: dict[Inlet, InletUse] = {}
        self._seeds_made: Counter[Inlet] = Counter()
        self._wrappers = list(_WRAPPERS)

    def look_past(self, module: str) -> None:
        """Names a module that installs pins, so that its frames are not taken for the caller's."""
        self._wrappers.append(module)

    def inlet(self, source: ChanceSource) -> Optional[Inlet]:
        """Returns the inlet at the user's line on the stack, or None while TensorFlow is being imported."""
        if self._thread.is_busy or is_importing_tensorflow():
            return None
        self._thread.is_busy = True
        try:
            spot, inside = places.user_and_library_spots(sys._getframe())
        finally:
            self._thread.is_busy = False
        return Inlet(source, spot and _located(spot), inside and _located(inside))

    def direct_inlet(self, source: ChanceSource, through: Collection[str] = ()) -> Optional[Inlet]:
        """Returns the inlet if the user's code or a library made the call itself, or through one of these modules."""
        return self.inlet(source) if places.is_called_directly(sys._getframe(), (*self._wrappers, *through)) else None

    def use(self, inlet: Inlet) -> InletUse:
        if inlet not in self.uses:
            self.uses[inlet] = InletUse(steps_recorded())
        return self.uses[inlet]

    def note_line(self, inlet: Inlet) -> None:
        """Notes the current line as a further one that this inlet serves."""
        lines = self.use(inlet).lines
        line = places.here() if len(lines) < _MOST_LINES else None
        if line is not None:
            lines[line] = None

    def answer(self, inlet: Inlet, natural: T) -> T:
        """Returns the next answer of the plan, or else the one that the source has just given."""
        answers, planned = self.use(inlet).answers, self._plan.answers.get(inlet, [])
        if len(answers) >= _MOST_ANSWERS:
            return natural
        answers.append(planned[len(answers)] if len(answers) < len(planned) else natural)
        return cast(T, answers[-1])

    def only_answer(self, inlet: Inlet, make: Callable[[], T]) -> T:
        """Returns the one answer of an inlet that has the same for a whole run. `make` gives it the first time."""
        answers = self.use(inlet).answers
        return cast(T, answers[0]) if answers else self.answer(inlet, make())

    def seed(self, inlet: Inlet, bits: int) -> int:
        """Returns a new seed at each call. All of an inlet's seeds follow from its one answer."""
        base = self.only_answer(inlet, lambda: _system_bytes(_SEED_BYTES))
        self._seeds_made[inlet] += 1
        digest = hashlib.shake_128(b"%b%d" % (base, self._seeds_made[inlet])).digest(bits // 8 + 1)
        return int.from_bytes(digest, "little") % (1 << bits)

    def is_serial(self, inlet: Inlet) -> bool:
        """Notes a use of the inlet, and tells whether the plan has it do one thing at a time."""
        self.use(inlet)
        return inlet in self._plan.serial


class Replacement:
    """Takes the place of a native function. As that does, it stays unbound in a class and is pickled by name."""

    # AutoGraph calls it as it is.
    autograph_info__ = None

    def __init__(self, original: Callable[..., object], hook: Callable[..., object]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._hook = original, hook

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._hook(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


def replace(owner: object, name: str, hook: Callable[..., object]) -> None:
    """Replaces a function for the rest of the process. `hook` takes the original, and then the arguments."""
    setattr(owner, name, Replacement(getattr(owner, name), hook))
