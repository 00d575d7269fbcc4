"""Ends long loops early, after the same number of passes in every mode.

A chain of a thousand steps would take minutes eagerly, and its rounding would grow until any two runs differed.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Callable, NamedTuple

from tftrace._compat import replaying
from tftrace._compat.aliases import Tensor
from tftrace._compat.patching import Patches
from tftrace._replay.engine.forcing import Forced, Switch, forcing
from tftrace._replay.engine.interpreter import Turn
from tftrace._replay.engine.sandbox import Sandbox
from tftrace._state import places
from tftrace._state.places import Spot
from tftrace._witness.calls import Batch

_ItemOf = Callable[[object, int], Tensor]


class ShortLoops(NamedTuple):
    """Every loop of a call's graph ends after so many passes."""

    passes: int
    # Where those loops were made.
    spots: tuple[Spot, ...] = ()

    @contextlib.contextmanager
    def in_eager_code(self, sandbox: Sandbox) -> Iterator[list[Switch]]:
        """Eagerly each is a Python loop: the statement that AutoGraph converted, or the one in `tf.while_loop`."""
        lines = {replaying.eager_while_line(), *(spot[:2] for spot in self.spots)}
        patches = Patches()
        try:
            patches.replace(*replaying.ARRAY_ITEM[:2], functools.partial(_sharing_zeros, sandbox.is_replaying_thread))
            with forcing([Forced(*line, most_passes=self.passes) for line in lines], sandbox) as switches:
                yield switches
        finally:
            patches.undo()


def _sharing_zeros(is_replaying: Callable[[], bool], original: _ItemOf) -> _ItemOf:
    """A loop that ends early leaves most of its TensorArrays unwritten, and each gap would cost ops of its own."""
    zeros: weakref.WeakKeyDictionary[object, Tensor] = weakref.WeakKeyDictionary()

    def item_of(array: object, index: int) -> Tensor:
        items = replaying.array_items(array)
        if items[index] is None and is_replaying():
            items[index] = zeros[array] = zeros[array] if array in zeros else original(array, index)
        return original(array, index)

    return item_of


def spots_of(turns: Iterable[Turn]) -> tuple[Spot, ...]:
    """The longest loop comes first."""
    loops = sorted((turn for turn in turns if turn.is_loop), key=lambda turn: -turn.taken)
    stacks = dict.fromkeys(turn.stack for turn in loops)
    outside = (places.caller_spot(stack()) for stack in stacks)
    return tuple(dict.fromkeys(filter(None, outside)))


def first_batches(batches: Sequence[Batch], count: int) -> tuple[Batch, ...]:
    """Ends each pass over a dataset after so many batches. Without an end in them, a loop's own count ends it."""
    if all(batches):
        return tuple(batches)
    kept, in_pass = [], 0
    for batch in batches:
        in_pass = in_pass + 1 if batch else 0
        if in_pass <= count:
            kept.append(batch)
    return tuple(kept)
