"""Finds what makes a new graph far larger than its code: a Python loop that was unrolled, or a large constant."""

import itertools
import sys
from collections import Counter, defaultdict
from typing import Optional

from tftrace._compat import functions, tensors
from tftrace._compat.aliases import Operation
from tftrace._log.events import LargeConstant, UnrolledLoop
from tftrace._state import places
from tftrace._state.places import Owner, Spot
from tftrace._state.source import syntax

_FEWEST_PASSES = 100
_FEWEST_OPS = 300
_SHARE_OF_FIRST_PASS_ONLY = 0.01
_LARGE_BYTES = 8 << 20
# Looking up where an op was written is slow, so a few are asked first whether they come from a loop.
_PROBED_OPS = 32


def large_constants(ops: list[Operation]) -> tuple[LargeConstant, ...]:
    found = []
    for op in ops:
        if op.type != "Const" or (op.outputs[0].shape.num_elements() or 0) * op.outputs[0].dtype.size < _LARGE_BYTES:
            continue
        # A constant that repeats one value is stored as that value.
        size = op.get_attr("value").ByteSize()
        if size >= _LARGE_BYTES:
            shape = tensors.static_shape(op.outputs[0])
            found.append(LargeConstant(shape, size, places.user_location(functions.op_stack(op))))
    return tuple(found)


def unrolled_loop(ops: list[Operation], inputs: int) -> Optional[UnrolledLoop]:
    """Finds the user's loop that made the most copies of its ops. Call it from where the function was traced.

    A loop over the graph's variables or `inputs` cannot be avoided, and does not count.
    """
    if len(ops) < _FEWEST_OPS:
        return None
    loops = _LoopFinder()
    if not any(loops.around(loops.stack_of(op)) for op in ops[:: len(ops) // _PROBED_OPS]):
        return None
    copies = Counter((loops.stack_of(op), op.type) for op in ops)
    by_loop: defaultdict[Spot, list[int]] = defaultdict(list)
    for (stack, _), count in copies.items():
        for loop in loops.around(stack):
            by_loop[loop].append(count)
    found = []
    for loop, counts in by_loop.items():
        passes = _passes(counts)
        if passes >= _FEWEST_PASSES and passes > 2 * inputs and sum(counts) >= _FEWEST_OPS:
            found.append(UnrolledLoop(passes, sum(counts), places.locate(loop)))
    return max(found, key=lambda each: each.passes, default=None)


def _passes(counts: list[int]) -> int:
    """How often a loop ran, given how many copies it made of each op.

    Each pass makes some op once. A few ops come only of the first pass, which captures variables and builds layers.
    """
    ordered, ignored = sorted(counts), _SHARE_OF_FIRST_PASS_ONLY * sum(counts)
    return next(count for count, total in zip(ordered, itertools.accumulate(ordered)) if total > ignored)


class _LoopFinder:
    """Tells which of the user's loops each op of one graph was written in."""

    def __init__(self) -> None:
        self._outside = {spot[:2] for spot in places.stack(sys._getframe())}
        self._loops: dict[Spot, list[Spot]] = {}

    def stack_of(self, op: Operation) -> tuple[Spot, ...]:
        """The user's lines inside the traced function, innermost first."""
        lines = (spot for spot in functions.op_stack(op) if places.owner_of(spot[0]) is Owner.USER)
        return tuple(itertools.takewhile(lambda spot: spot[:2] not in self._outside, lines))

    def around(self, stack: tuple[Spot, ...]) -> list[Spot]:
        for spot in stack:
            if spot not in self._loops:
                file, line, function = spot
                self._loops[spot] = [(file, first, function) for first in syntax.loops_around(file, line)]
        return list(dict.fromkeys(loop for spot in stack for loop in self._loops[spot]))
