"""Changes how TensorFlow treats single lines while a function is replayed or traced again."""

import contextlib
import functools
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from typing import Callable, Optional

from tftrace._compat import functions, internals, replaying
from tftrace._compat.aliases import FuncGraph, Nest
from tftrace._compat.patching import Args, Kwargs, Patches
from tftrace._replay.ops.interpreter import Turn
from tftrace._replay.sandbox.sandbox import Original
from tftrace._state import places
from tftrace._state.places import Line, Owner, Spot

# Each pass is traced, so a longer loop would take too long.
_MOST_PASSES = 256


def own_spot(stack: Iterable[Spot]) -> Optional[Spot]:
    """Returns the user's line, if it called TensorFlow directly: not through a library, and not for a gradient."""
    spots = list(stack)
    if any(function == replaying.TAPE_BACKWARD_FUNCTION for _, _, function in spots):
        return None
    spot = places.caller_spot(spots)
    if spot is None:
        return None
    file, _, _ = spot
    return spot if places.owner_of(file) is Owner.USER else None


class Unstaging:
    """Has Python run the tensor loops and branches on some lines as they are traced.

    They take the turns that an interpreted run of the real graph took, so the new graph fits that one call.
    """

    def __init__(self, lines: Collection[Line], turns: Iterable[Turn], is_replaying: Callable[[], bool]) -> None:
        self._is_replaying = is_replaying
        placed = ((own_spot(turn.step.stack()), turn) for turn in turns)
        self._all_turns = [(spot[:2], turn) for spot, turn in placed if spot and spot[:2] in lines]
        self._graph: Optional[FuncGraph] = None
        self._start_again()

    def _start_again(self) -> None:
        """Goes back to the first turn. A function that makes variables is traced twice."""
        self._turns: defaultdict[Line, deque[Turn]] = defaultdict(deque)
        for line, turn in self._all_turns:
            self._turns[line].append(turn)
        self._passes = 0
        self._used = False

    @property
    def was_complete(self) -> bool:
        """Says whether every turn that the graph took on those lines was taken in Python."""
        return self._used and not any(self._turns.values())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        patches = Patches()
        try:
            patches.wrap(replaying.COND.owner, replaying.COND.name, self._on_cond)
            patches.wrap(replaying.WHILE.owner, replaying.WHILE.name, self._on_while)
            patches.wrap(replaying.FOR_LOOKUP.owner, replaying.FOR_LOOKUP.name, self._on_lookup)
            yield
        finally:
            patches.undo()

    def _next_turn(self) -> Optional[Turn]:
        spot = _calling_spot() if self._is_replaying() else None
        if spot is None:
            return None
        graph = functions.outermost_graph(internals.default_graph())
        if graph is not self._graph and any(line == spot[:2] for line, _ in self._all_turns):
            self._graph = graph
            self._start_again()
        waiting = self._turns.get(spot[:2])
        if not waiting or self._passes + waiting[0].taken > _MOST_PASSES:
            return None
        self._passes += waiting[0].taken
        self._used = True
        return waiting.popleft()

    def _on_cond(self, wrapped: Original, _: object, args: Args, kwargs: Kwargs) -> Nest:
        turn = self._next_turn()
        return wrapped(*args, **kwargs) if turn is None else replaying.cond_branches(*args, **kwargs)[turn.taken]()

    def _on_while(self, wrapped: Original, _: object, args: Args, kwargs: Kwargs) -> Nest:
        turn = self._next_turn()
        return wrapped(*args, **kwargs) if turn is None else replaying.unrolled_loop(turn.taken, *args, **kwargs)

    def _on_lookup(self, wrapped: Original, registry: object, args: Args, kwargs: Kwargs) -> Nest:
        turn = self._next_turn() if replaying.is_for_over_a_dataset(registry, *args) else None
        if turn is None or turn.elements is None:
            return wrapped(*args, **kwargs)
        return functools.partial(replaying.unrolled_dataset_loop, turn.elements)


@contextlib.contextmanager
def array_writes_left_out(lines: Collection[Line], is_replaying: Callable[[], bool]) -> Iterator[None]:
    """Makes eager writes to a TensorArray on these lines leave the array as it was."""

    def on_write(wrapped: Original, array: object, args: Args, kwargs: Kwargs) -> Nest:
        spot = _calling_spot() if is_replaying() else None
        if spot is None or spot[:2] not in lines:
            return wrapped(*args, **kwargs)
        return replaying.without_effect_on_items(array, lambda: wrapped(*args, **kwargs))

    patches = Patches()
    try:
        for target in replaying.ARRAY_WRITES:
            patches.wrap(target.owner, target.name, on_write)
        yield
    finally:
        patches.undo()


def _calling_spot() -> Optional[Spot]:
    return own_spot(places.stack(sys._getframe()))
